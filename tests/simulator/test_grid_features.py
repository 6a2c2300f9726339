"""Tests of the optional features of the grid world, through their effects on agent behavior."""

import numpy as np
import pytest
from PIL import Image

from tests.support.grid_scenarios import (
    PASSIVE_ENEMY,
    make_constant_policy,
    make_greedy_squad,
    trace_column,
    write_terrain,
)
from tests.support.policies import make_random_network
from tests.support.scenarios import (
    are_columns_equal,
    make_grid_scenario,
    make_runner,
    make_schedule,
    make_squad,
    make_stationary_squad,
    play_scenario,
)
from turnlink.bridge import TurnlinkError
from turnlink.learner import Constant
from turnlink.learner.training.arena import build_signature
from turnlink.learner.views import create_view
from turnlink.simulator import load_scenario

ALWAYS_HITS = {"fire_range": 6, "kill_probability": 1}
EAST_FLAG = {"flag": {"x": 19, "y": 10}}
TILED_SQUAD = {"enemy_weight": 1, "friend_weight": -0.2, "tau": 0.05, "spread": 40, "count": 300}
TILED_SCENARIO = {"map": {"width": 90, "height": 70}, "turns": 5}


@pytest.mark.parametrize(("move_range", "expected_x"), [(0, [2, 2, 2, 2]), (1, [2, 3, 4, 5]), (3, [2, 5, 8, 11])])
def test_move_range_sets_steps_per_turn(move_range, expected_x):
    scenario = make_grid_scenario(make_greedy_squad(), PASSIVE_ENEMY, turns=3, **EAST_FLAG)
    assert trace_column(scenario, **{"squads.s0.move_range": [move_range]}) == expected_x


def test_mean_steps_per_turn_equal_move_range_times_going(tmp_path):
    terrain = write_terrain(tmp_path, np.s_[:], going=0.2)
    squad = make_greedy_squad(move_range=1.5)
    scenario = make_grid_scenario(squad, PASSIVE_ENEMY, turns=10, terrain=terrain, **EAST_FLAG)
    assert play_scenario(scenario, 2000).outcomes["nearest_distance"].mean() == pytest.approx(17 - 3, abs=0.15)


def test_waypoints_are_visited_in_order():
    squad = make_greedy_squad(waypoints=[{"x": 2, "y": 13, "radius": 0}, {"x": 0, "y": 13, "radius": 1}])
    scenario = make_grid_scenario(squad, PASSIVE_ENEMY, turns=6, **EAST_FLAG)
    positions = list(zip(trace_column(scenario, "x"), trace_column(scenario, "y"), strict=True))
    assert positions[:6] == [(2, 10), (2, 11), (2, 12), (2, 13), (1, 13), (2, 12)]
    assert trace_column(scenario, "waypoints_left") == [2, 2, 2, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("hits_to_kill", "shots_per_turn", "expected_turns"), [(1, 1, 1), (5, 1, 5), (5, 2, 3), (1, 0, 30)]
)
def test_hits_to_kill_and_shots_per_turn_determine_turns_to_kill(hits_to_kill, shots_per_turn, expected_turns):
    shooter = make_stationary_squad("blue", 5, 5, **ALWAYS_HITS)
    scenario = make_grid_scenario(shooter, make_stationary_squad("red", 8, 5))
    factors = {"squads.s1.hits_to_kill": [hits_to_kill], "squads.s0.shots_per_turn": [shots_per_turn]}
    assert play_scenario(scenario, 1, **factors).outcomes["turns"].tolist() == [expected_turns]


def test_positive_friend_weight_attracts():
    squad = make_greedy_squad(8, flag_weight=0, friend_weight=1)
    scenario = make_grid_scenario(squad, make_stationary_squad("blue", 13, 10), PASSIVE_ENEMY, turns=3)
    assert trace_column(scenario) == [8, 9, 10, 11]


@pytest.mark.parametrize(("cluster", "expected_x"), [(1, 8), (2, 9)])
def test_friend_attracts_only_below_cluster_threshold(cluster, expected_x):
    squad = make_greedy_squad(8, flag_weight=0.01, friend_weight=1, goal="start")
    scenario = make_grid_scenario(squad, make_stationary_squad("blue", 13, 10), PASSIVE_ENEMY, turns=1)
    assert trace_column(scenario, **{"squads.s0.cluster": [cluster]})[1] == expected_x


@pytest.mark.parametrize(("advance", "expected_x"), [(1, 9), (2, 7)])
def test_goal_repels_below_advance_threshold(advance, expected_x):
    friend = make_stationary_squad("blue", 8, 13)
    scenario = make_grid_scenario(make_greedy_squad(8), friend, PASSIVE_ENEMY, turns=1, **EAST_FLAG)
    assert trace_column(scenario, policy=make_constant_policy(scenario, advance=advance))[1] == expected_x


@pytest.mark.parametrize(("combat", "expected_x"), [(-1, 9), (0, 7)])
def test_enemies_repel_below_combat_threshold(combat, expected_x):
    scenario = make_grid_scenario(
        make_greedy_squad(8, flag_weight=0, enemy_weight=1),
        make_stationary_squad("red", 12, 10),
        make_stationary_squad("red", 13, 10),
        turns=1,
    )
    assert trace_column(scenario, policy=make_constant_policy(scenario, combat=combat))[1] == expected_x


def test_shared_sighting_attracts_until_it_expires():
    spotter = make_stationary_squad("blue", 15, 12, sensor_range=2, **ALWAYS_HITS)
    hunter = make_greedy_squad(sensor_range=1, awareness_weight=5, flag_weight=0.01, goal="start")
    enemy = make_stationary_squad("red", 15, 10, hits_to_kill=2)
    scenario = make_grid_scenario(hunter, spotter, enemy, PASSIVE_ENEMY, turns=8, awareness_turns=4)
    assert trace_column(scenario, "sighting_freshness") == [0, 1, 0.75, 0.5, 0.25, 0, 0, 0, 0]
    assert trace_column(scenario)[:8] == [2, 2, 3, 4, 5, 6, 5, 4]
    assert set(trace_column(scenario, awareness_turns=[0])) == {2}


@pytest.mark.parametrize(
    ("event", "blue_settings", "red_settings", "expected_x"),
    [
        # An agent senses before it moves, so contact occurs on the moves that start at x = 4 and x = 5.
        ("contact", {"sensor_range": 2}, {}, [2, 3, 4, 5, 4, 3, 2]),
        ("shot_at", {}, {"fire_range": 2}, [2, 3, 4, 3, 2, 3, 4]),
        ("injured", {"hits_to_kill": 9}, {"fire_range": 2}, [2, 3, 4, 5, 5, 5, 5]),
        ("injured", {"hits_to_kill": 9}, {"fire_range": 2, "kill_probability": 1}, [2, 3, 4, 3, 2, 3, 4]),
        ("waypoint", {"waypoints": [{"x": 3, "y": 0, "radius": 0}]}, {}, [2, 3, 2, 1, 2, 3, 4]),
    ],
)
def test_trigger_overrides_parameters_for_its_duration(event, blue_settings, red_settings, expected_x):
    corridor = {"map": {"width": 20, "height": 1}, "flag": {"x": 19, "y": 0}, "turns": 6}
    scenario = make_grid_scenario(
        make_greedy_squad(2, 0, triggers={event: {"turns": 2, "flag_weight": -1}}, **blue_settings),
        make_stationary_squad("red", 6, 0, **red_settings),
        **corridor,
    )
    assert trace_column(scenario, policy=make_constant_policy(scenario, flag_weight=1)) == expected_x


def test_trigger_duration_can_be_set_by_parameter_or_factor():
    triggers = {"waypoint": {"turns": 1, "move_range": 0, "sensor_range": 9}}
    squad = make_greedy_squad(triggers=triggers, waypoints=[{"x": 3, "y": 10, "radius": 0}])
    scenario = make_grid_scenario(squad, PASSIVE_ENEMY, turns=6, **EAST_FLAG)
    factors = {"squads.s0.triggers.waypoint.turns": [2]}
    assert trace_column(scenario) == [2, 3, 3, 4, 5, 6, 7]
    assert trace_column(scenario, policy=make_constant_policy(scenario, waypoint_turns=3)) == [2, 3, 3, 3, 3, 4, 5]
    assert trace_column(scenario, "sensor_range", **factors) == [6, 9, 9, 6, 6, 6, 6]


def test_wall_blocks_movement(tmp_path):
    terrain = write_terrain(tmp_path, np.s_[:15, 6], wall=True)
    scenario = make_grid_scenario(make_greedy_squad(), PASSIVE_ENEMY, terrain=terrain, **EAST_FLAG)
    assert max(trace_column(scenario)) == 5


@pytest.mark.parametrize(("y", "is_visible"), [(10, False), (16, True)])
def test_wall_blocks_sensing_and_firing(tmp_path, y, is_visible):
    scenario = make_grid_scenario(
        make_stationary_squad("blue", 4, y, **ALWAYS_HITS),
        make_stationary_squad("red", 8, y, hits_to_kill=3),
        terrain=write_terrain(tmp_path, np.s_[:15, 6], wall=True),
    )
    assert play_scenario(scenario, 1).outcomes["success"][0] == is_visible
    assert trace_column(scenario, "seen", agent_id=1)[1] == is_visible


@pytest.mark.parametrize("property_name", ["cover", "concealment"])
@pytest.mark.parametrize(("probability", "tolerance"), [(0, 0), (0.75, 0.04), (1, 0)])
def test_cover_and_concealment_reduce_kill_rate(tmp_path, property_name, probability, tolerance):
    scenario = make_grid_scenario(
        make_stationary_squad("blue", 4, 10, **ALWAYS_HITS),
        make_stationary_squad("red", 8, 10),
        turns=1,
        terrain=write_terrain(tmp_path, np.s_[10, 8]),
    )
    factors = {f"terrain.legend.other.{property_name}": [probability] * 2000}
    kill_rate = play_scenario(scenario, 2000, **factors).outcomes["success"].mean()
    assert kill_rate == pytest.approx(1 - probability, abs=tolerance)


@pytest.mark.parametrize("mode", ["P", "RGBA", "L", "1"])
def test_terrain_is_independent_of_png_mode(tmp_path, mode):
    legend = {"open": {"colour": "white"}, "rock": {"colour": "#000", "wall": True}}
    terrain = write_terrain(tmp_path, np.s_[2, 3]) | {"legend": legend}
    red_channel = np.asarray(Image.open(terrain["image"]))[:, :, 0]
    Image.fromarray(np.where(red_channel, 255, 0).astype(np.uint8)).convert(mode).save(terrain["image"])
    scenario = make_grid_scenario(make_greedy_squad(), terrain=terrain)
    assert np.argwhere(scenario.terrain.wall_mask).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("squads", "settings", "expected_message"),
    [
        ([make_squad("blue", 0, 0, 5, 1)], {}, "s0.count: 5 agents exceed the 4 cells"),
        ([make_squad("blue", 5, 5, 5, 1), make_squad("red", 5, 5, 5, 1)], {}, "s1.count: 5 agents exceed"),
        (
            [make_squad("blue", 5, 5, 12, 3)],
            {"success": "all_at_flag", "flag": {"x": 9, "y": 9, "radius": 1}},
            "requires 6 agents at the flag, but its radius contains 5",
        ),
        ([make_greedy_squad(20)], {}, "start.x: 20 is out of bounds"),
        (
            [make_greedy_squad()],
            {"map": {"width": 5000, "height": 20}},
            "map.width: should be less than or equal to 2048, not 5000",
        ),
        ([PASSIVE_ENEMY], {}, "at least one blue agent"),
    ],
)
def test_infeasible_scenario_is_rejected(squads, settings, expected_message):
    with pytest.raises(TurnlinkError, match=expected_message):
        make_grid_scenario(*squads, **settings)


@pytest.mark.parametrize(
    ("squad", "settings", "expected_message"),
    [
        (make_squad("blue", 15, 15, 6, 1), EAST_FLAG, "exceed the 5 cells"),
        (make_greedy_squad(), {}, "flag: x = 17, y = 17 is a wall cell"),
        (make_greedy_squad(waypoints=[{"x": 16, "y": 16}]), EAST_FLAG, "waypoints.0: x = 16, y = 16 is a wall cell"),
        (make_greedy_squad(), {"map": {"width": 30, "height": 20}}, "20 by 20 pixels"),
    ],
)
def test_scenario_that_conflicts_with_terrain_is_rejected(tmp_path, squad, settings, expected_message):
    terrain = write_terrain(tmp_path, np.s_[15:, 15:], wall=True)
    with pytest.raises(TurnlinkError, match=expected_message):
        make_grid_scenario(squad, terrain=terrain, **settings)


def test_color_missing_from_legend_is_rejected(tmp_path):
    terrain = write_terrain(tmp_path, np.s_[15:, 15:]) | {"legend": {"open": {"colour": "white"}}}
    with pytest.raises(TurnlinkError, match=r"x = 15, y = 15 .* #008000, which is not in the legend"):
        make_grid_scenario(make_greedy_squad(), terrain=terrain)


def test_base_model_episodes_are_unchanged_in_batch_with_features():
    mixed_outcomes = play_scenario("assault", 40, **{"squads.guards.hits_to_kill": [1] * 39 + [3]}).outcomes
    base_outcomes = play_scenario("assault", 39).outcomes
    assert are_columns_equal({name: column[:39] for name, column in mixed_outcomes.items()}, base_outcomes)


@pytest.mark.parametrize("name", ["ambush", "valley"])
def test_outcomes_with_features_are_independent_of_batch_size(name):
    scenario = load_scenario(name, {"turns": 120})
    policy = make_random_network(build_signature(scenario.build_description(), ("r", "combat", "enemy_weight"), None))
    assert {"health", "waypoints_left", "sighting_distance", "trigger_turns_left"} <= set(policy.signature.inputs)
    schedule = make_schedule(8, **{f"squads.{list(scenario.squads)[-1]}.count": np.arange(8) * 5})
    outcomes = [make_runner(scenario, size).run_episodes(policy, schedule).outcomes for size in (3, 8)]
    assert are_columns_equal(*outcomes)


@pytest.mark.parametrize("move_range", [1, 2])
def test_tiled_outcomes_are_independent_of_batch_size(move_range):
    blue_squad = make_squad("blue", 30, 30, move_range=move_range, **TILED_SQUAD)
    red_squad = make_squad("red", 50, 40, move_range=move_range, **TILED_SQUAD)
    scenario = make_grid_scenario(blue_squad, red_squad, **TILED_SCENARIO)
    outcomes = [make_runner(scenario, size).run_episodes(Constant(), make_schedule(6)).outcomes for size in (1, 6)]
    assert are_columns_equal(*outcomes)


@pytest.mark.parametrize("move_range", [1, 2])
def test_tiled_search_finds_target_for_every_shooter_in_range(move_range):
    # Every shot hits and none kills, so red's health loss per turn is the number of shooters that found a target.
    blue_squad = make_squad("blue", 30, 30, move_range=move_range, fire_range=3.5, kill_probability=1, **TILED_SQUAD)
    red_squad = make_squad("red", 50, 40, move_range=move_range, hits_to_kill=1000, **TILED_SQUAD)
    scenario = make_grid_scenario(blue_squad, red_squad, **TILED_SCENARIO)
    states = play_scenario(scenario, 1, record="everything").frames.states
    description = scenario.build_description()
    view = create_view("agent", description)
    target_counts = view.compute_observations(states).inputs[view.inputs.index("targets"), : 300 * 6].reshape(6, 300)
    shooter_counts = (target_counts > 0).sum(axis=1)
    red_health = states.get_column(description, "health").reshape(6, 600)[:, 300:].sum(axis=1)
    assert (-np.diff(red_health)).tolist() == shooter_counts[1:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("blue_count", "red_count", "blue_kill_probability"), [(100, 60, 0.002), (200, 200, 0.004)])
def test_mean_survivors_follow_lanchester_square_law(blue_count, red_count, blue_kill_probability):
    unlimited_range = {"sensor_range": 99, "fire_range": 99, "spread": 9, "move_range": 0}
    scenario = make_grid_scenario(
        make_squad("blue", 9, 9, blue_count, kill_probability=blue_kill_probability, **unlimited_range),
        make_squad("red", 29, 9, red_count, kill_probability=0.002, **unlimited_range),
        map={"width": 40, "height": 20},
        turns=5000,
    )
    expected_survivors = (blue_count**2 - 0.002 / blue_kill_probability * red_count**2) ** 0.5
    assert play_scenario(scenario, 40).outcomes["blue_alive"].mean() == pytest.approx(expected_survivors, rel=0.04)
