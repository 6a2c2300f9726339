"""Tests of the grid world's base model, against the reference implementation and independently computed results."""

import random
from pathlib import Path

import numpy as np
import pytest

from tests.support.reference_grid import MOVES, Agent, ReferenceGrid
from tests.support.scenarios import (
    DEFAULT_PARAMETERS,
    are_columns_equal,
    make_grid_scenario,
    make_runner,
    make_schedule,
    make_squad,
    make_stationary_squad,
    play_scenario,
)
from turnlink.bridge import EpisodeStarts, StepRequest
from turnlink.compiled.jit import _hash_sources, compile_kernel
from turnlink.compiled.simd import LANE_COUNT, store_vector
from turnlink.learner import Constant, Signature
from turnlink.simulator import grid, load_scenario
from turnlink.simulator.grid.move_batch import MoveBatch
from turnlink.simulator.grid.movement import accumulate_weights, prepare_move_selection


def compile_grid_kernel(function):
    """Compile `function` with `compile_kernel`, and also invalidate its cache when the grid package changes."""
    function.__qualname__ += "_" + _hash_sources(Path(grid.__file__).parent)
    return compile_kernel(function)


@compile_grid_kernel
def compute_cumulative_weights(world, batch, total_weights):
    prepare_move_selection(world, None, batch, 1)
    store_vector(total_weights, 0, accumulate_weights(batch, 0))


def compute_kernel_probabilities(simulator, agent_index):
    """Return the kernel's probability for each of `MOVES`, for the agent at `agent_index`."""
    batch = MoveBatch.allocate_buffers(int(simulator._world.side_capacity))
    total_weights = np.zeros(LANE_COUNT, np.float32)
    batch.movers["agent_index"][0] = agent_index
    compute_cumulative_weights(simulator._world, batch, total_weights)
    cumulative_weights = batch.penalties[: LANE_COUNT * LANE_COUNT : LANE_COUNT]
    return np.diff([0, *cumulative_weights, total_weights[0]]) / total_weights[0]


def sample_squad_settings(rng, move_rule):
    return {
        "r": rng.choice([0, 1, rng.random()]),
        "alpha": rng.choice([0, 1, rng.random()]),
        "tau": rng.choice([0, 0.001, 0.02, 1, 1e-30, 1e30]),
        "enemy_weight": rng.choice([0, 1, rng.uniform(-3, 3)]),
        "friend_weight": rng.choice([0, 0, rng.uniform(-3, 3)]),
        "flag_weight": rng.choice([0, 1, rng.uniform(0, 3)]),
        "sensor_range": rng.choice([1, 2.5, 5, 100]),
        "goal": rng.choice(["flag", "start"]),
        "move_rule": move_rule,
        "precision": rng.choice([0, 0.004]),
        "threshold": rng.choice([None, 3.5]),
    }


@pytest.mark.slow
@pytest.mark.parametrize("move_rule", ["boltzmann", "acceptance", "mana"])
def test_move_probabilities_match_reference(move_rule):
    rng = random.Random(move_rule)
    for seed in range(60):
        map_size, squad_size = rng.choice([(7, 9), (12, 20), (150, 6)])
        squads = []
        for team in ("blue", "red"):
            settings = sample_squad_settings(rng, move_rule)
            if settings["tau"] == 1e-30 and seed % 2:
                settings["tau"] = 0
            squads.append(make_squad(team, map_size // 2, map_size // 2, squad_size, map_size, **settings))
        flag = {"x": map_size - 2, "y": 1}
        scenario = make_grid_scenario(*squads, map={"width": map_size, "height": map_size}, flag=flag)
        simulator = scenario.create_simulator(1)
        _, x, y = simulator.step(StepRequest(start=EpisodeStarts(np.array([0]), np.array([seed]), {}))).running.agents
        # The kernel must treat tau = 1e-30 as greedy, without letting rounding errors break ties.
        reference_squads = [
            squad.model_copy(update={"tau": 0}) if squad.tau == 1e-30 else squad for squad in scenario.squads.values()
        ]
        agents = [Agent(reference_squads[i // squad_size], (int(x[i]), int(y[i]))) for i in range(2 * squad_size)]
        for agent_id, agent in enumerate(agents):
            probabilities = ReferenceGrid(scenario, agents=agents).compute_move_probabilities(agent)
            expected = [probabilities.get((agent.cell[0] + dx, agent.cell[1] + dy), 0) for dx, dy in MOVES]
            agent_index = agent_id // squad_size * simulator._world.side_capacity + agent_id % squad_size
            actual = compute_kernel_probabilities(simulator, agent_index)
            assert actual == pytest.approx(expected, abs=2e-3), (seed, agent_id, agent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("success", "move_rule"),
    [
        ("any_at_flag", "acceptance"),
        ("all_at_flag", "boltzmann"),
        ("exchange_ratio", "mana"),
        ("destroy_enemy", "boltzmann"),
    ],
)
def test_mean_outcomes_match_reference(success, move_rule):
    red_capabilities = {"fire_range": 9, "sensor_range": 2.5, "kill_probability": 0.2}
    scenario = make_grid_scenario(
        make_squad("blue", 1, 1, 3, 2, fire_range=3, kill_probability=0.3, enemy_weight=0.5, r=0.5, tau=0.05),
        make_squad("red", 5, 5, 4, 2, enemy_weight=1, goal="start", tau=0.3, **red_capabilities),
        make_squad("blue", 2, 0, 1, 1, fire_range=2, kill_probability=0.5, friend_weight=1, tau=0.1),
        map={"width": 10, "height": 9},
        flag={"x": 8, "y": 7, "radius": 2},
        turns=12,
        success=success,
        move_rule=move_rule,
    )
    reference_episodes = [ReferenceGrid(scenario, seed).run_episode() for seed in range(600)]
    outcomes = play_scenario(scenario, 20_000).outcomes
    assert 0.05 < outcomes["success"].mean() < 0.95
    for name in reference_episodes[0]:
        reference_mean = np.mean([episode[name] for episode in reference_episodes])
        standard_error = outcomes[name].std() / 600**0.5
        assert reference_mean == pytest.approx(outcomes[name].mean(), abs=4 * standard_error), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_means"),
    [
        ("assault", {"success": 0.264, "turns": 39.3, "red_alive": 4.72}),
        ("breakthrough", {"success": 0.298, "turns": 103.5}),
    ],
)
def test_built_in_scenarios_match_independent_implementation(name, expected_means):
    outcomes = play_scenario(name, 20_000).outcomes
    for outcome, expected_mean in expected_means.items():
        standard_error = outcomes[outcome].std() / 10_000**0.5
        assert outcomes[outcome].mean() == pytest.approx(expected_mean, abs=4 * standard_error)


def test_firing_is_simultaneous_and_mutual_destruction_is_failure():
    always_hits = {"fire_range": 5, "kill_probability": 1}
    blue_squad = make_stationary_squad("blue", 0, 0, **always_hits)
    red_squad = make_stationary_squad("red", 3, 4, **always_hits)
    outcomes = play_scenario(make_grid_scenario(blue_squad, red_squad), 5).outcomes
    assert outcomes["blue_alive"].tolist() == [0] * 5
    assert outcomes["red_alive"].tolist() == [0] * 5
    assert outcomes["success"].tolist() == [0] * 5
    assert outcomes["turns"].tolist() == [1] * 5
    assert np.isfinite(list(outcomes.values())).all()


@pytest.mark.parametrize(
    ("fire_range", "sensor_range", "is_killed"), [(5, 5, True), (4.99, 9, False), (9, 4.99, False)]
)
def test_target_must_be_within_inclusive_fire_and_sensor_ranges(fire_range, sensor_range, is_killed):
    scenario = make_grid_scenario(
        make_stationary_squad("blue", 0, 0, fire_range=fire_range, sensor_range=sensor_range, kill_probability=1),
        make_stationary_squad("red", 3, 4),
    )
    assert play_scenario(scenario, 1).outcomes["success"][0] == is_killed


def test_placement_is_uniform_on_start_square_clipped_to_map():
    scenario = make_grid_scenario(make_squad("blue", 0, 19, 2, 2), turns=1)
    frames = play_scenario(scenario, 4500, record="everything").frames
    _, x, y = frames.states.filter_episodes(~frames.final_mask).agents
    cells, counts = np.unique(x * 100 + y, return_counts=True)
    assert cells.tolist() == [100 * x + y for x in range(3) for y in (17, 18, 19)]
    assert np.abs(counts - 1000).max() < 120


def test_outcomes_are_independent_of_batch_with_varying_squad_and_map_sizes():
    rng = np.random.default_rng(0)
    scenario = load_scenario("assault")
    factors = {
        "squads.guards.count": np.sort(rng.integers(0, 50, 60)),
        "map.width": np.sort(rng.integers(60, 200, 60)),
        "move_rule": rng.choice(["mana", "boltzmann"], 60),
    }
    schedule = make_schedule(60, **factors)
    outcomes = {size: make_runner(scenario, size).run_episodes(Constant(), schedule).outcomes for size in (1, 7, 100)}
    assert are_columns_equal(outcomes[1], outcomes[7])
    assert are_columns_equal(outcomes[1], outcomes[100])

    single_case = load_scenario("assault", {name: column[41].item() for name, column in factors.items()})
    single_outcomes = make_runner(single_case).run_episodes(Constant(), make_schedule(60).select_rows([41])).outcomes
    assert are_columns_equal(single_outcomes, {name: column[[41]] for name, column in outcomes[1].items()})


def test_policy_parameters_are_equivalent_to_scenario_settings():
    scenario = load_scenario("assault")
    parameters = scenario.build_description().parameters
    policy = Constant(Signature({name: parameters[name] for name in DEFAULT_PARAMETERS}), np.array([0.25, 0.5, 0.125]))
    overrides = {"squads.movers.r": 0.25, "squads.movers.alpha": 0.5, "squads.movers.tau": 0.125}
    expected_outcomes = play_scenario(load_scenario("assault", overrides), 50).outcomes
    assert are_columns_equal(play_scenario(scenario, 50, policy).outcomes, expected_outcomes)
