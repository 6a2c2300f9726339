"""Tests of communication links, against a reference implementation of docs/communications.md and in exact cases."""

import math
from collections import defaultdict, namedtuple

import numpy as np
import pytest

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
from turnlink.learner.training.arena import build_signature
from turnlink.learner.views import create_view
from turnlink.simulator import load_scenario

AgentState = namedtuple("AgentState", "id squad cell")
Message = namedtuple("Message", "sent_turn enemy_cell enemy_count delivery_turn")
MESSAGE_INPUTS = ("message_distance", "message_toward_goal", "message_enemies", "message_freshness", "message_age")
SPOTTERS_LINK = "squads.spotters.links.hunters"


def compute_broadcasts(scenario, agents):
    """Map each agent that senses an enemy to the cell of the nearest enemy and the number of enemies sensed."""
    broadcasts = {}
    for sender in agents:
        squad = scenario.squads[sender.squad]
        enemy_cells = [agent.cell for agent in agents if scenario.squads[agent.squad].team != squad.team]
        if sensed_cells := [cell for cell in enemy_cells if math.dist(cell, sender.cell) <= squad.sensor_range]:
            broadcasts[sender] = min(sensed_cells, key=lambda cell: math.dist(cell, sender.cell)), len(sensed_cells)
    return broadcasts


def iter_reference_inputs(scenario, frames):
    """Yield the `MESSAGE_INPUTS` of each agent in each of `frames`, assuming no deaths and no message loss."""
    inboxes = defaultdict(list)
    retained_messages = {}
    flag = (scenario.flag.x, scenario.flag.y)
    for turn, agents in enumerate(frames):
        broadcasts = compute_broadcasts(scenario, agents) if turn else {}
        for sender, (enemy_cell, enemy_count) in broadcasts.items():
            for receiver in agents:
                link = scenario.squads[sender.squad].links.get(receiver.squad)
                if link and receiver != sender and math.dist(receiver.cell, sender.cell) <= link.range:
                    priority = -turn, math.dist(enemy_cell, receiver.cell), sender.id
                    message = Message(turn, enemy_cell, enemy_count, turn + link.delay)
                    inboxes[receiver.id, message.delivery_turn].append((priority, message))
        for receiver in agents:
            retention_turns = scenario.squads[receiver.squad].message_turns
            message = retained_messages.get(receiver.id)
            if deliveries := inboxes[receiver.id, turn]:
                _, new_message = min(deliveries)
                is_expired = not message or turn >= message.delivery_turn + retention_turns
                if is_expired or new_message.sent_turn >= message.sent_turn:
                    message = retained_messages[receiver.id] = new_message
            age = turn - (message.sent_turn if message else 0)
            if message and turn < message.delivery_turn + retention_turns:
                enemy_offset = np.subtract(message.enemy_cell, receiver.cell)
                goal_offset = np.subtract(flag, receiver.cell)
                cosine = enemy_offset @ goal_offset / (math.hypot(*enemy_offset) * math.hypot(*goal_offset) or 1)
                freshness = 1 - (turn - message.delivery_turn) / retention_turns
                yield math.hypot(*enemy_offset), cosine, message.enemy_count, freshness, age
            else:
                yield math.hypot(scenario.map.width, scenario.map.height), 0, 0, 0, age


def make_linked_scenario(hunter_settings=None, turns=6, **settings):
    """Build a scenario with a hunter at x = 2, an enemy at x = 15, and a spotter 13 cells from the hunter.

    Only the spotter senses the enemy, and it has a link to the hunter.
    """
    hunter = make_greedy_squad(**{"sensor_range": 1, "flag_weight": 0.01, "goal": "start"} | (hunter_settings or {}))
    spotter = make_stationary_squad("blue", 14, 15, controlled=False, links={"s0": {}})
    enemy = make_stationary_squad("red", 15, 10)
    return make_grid_scenario(hunter, spotter, enemy, PASSIVE_ENEMY, turns=turns, **settings)


@pytest.mark.parametrize(("squad_size", "map_size", "turns"), [(5, 24, 40), (50, 60, 8)], ids=["untiled", "tiled"])
def test_message_inputs_match_reference(squad_size, map_size, turns):
    def make_noisy_squad(team, sensor_range, **settings):
        center = map_size // 2
        return make_squad(team, center, center, squad_size, center, sensor_range=sensor_range, tau=5, **settings)

    scenario = make_grid_scenario(
        make_noisy_squad("blue", 4, links={"s0": {"range": 7}, "s2": {"range": 9.5, "delay": 3}}, message_turns=2),
        make_noisy_squad("red", 5, links={"s1": {"delay": 1}}),
        make_noisy_squad("blue", 2, links={"s0": {"delay": 5}, "s2": {"range": 5, "delay": 3}}, message_turns=4),
        make_noisy_squad("blue", 3, links={"s2": {"range": 6, "delay": 1}}),
        map={"width": map_size, "height": map_size},
        turns=turns,
    )
    states = play_scenario(scenario, 1, record="everything").frames.states
    description = scenario.build_description()
    rows = np.column_stack([states.get_column(description, name) for name in ("id", "x", "y")]).astype(int)
    frames = [
        [AgentState(agent_id, f"s{agent_id // squad_size}", (x, y)) for agent_id, x, y in frame_rows]
        for frame_rows in rows.reshape(turns + 1, -1, 3).tolist()
    ]
    inputs = np.column_stack([states.get_column(description, name) for name in MESSAGE_INPUTS])
    has_message = inputs[:, MESSAGE_INPUTS.index("message_freshness")] > 0
    assert 0.1 < has_message.mean() < 0.9
    np.testing.assert_allclose(inputs, list(iter_reference_inputs(scenario, frames)), atol=1e-5)


def test_message_attracts_receiver_after_delay():
    scenario = make_linked_scenario({"message_weight": 5})
    assert trace_column(scenario) == [2, 2, 3, 4, 5, 6, 7]
    assert trace_column(scenario, **{"squads.s1.links.s0.delay": [3]}) == [2, 2, 2, 2, 2, 3, 4]


@pytest.mark.parametrize(("setting", "value", "expected_x"), [("range", 12.99, 2), ("range", 13, 7), ("loss", 1, 2)])
def test_message_is_received_only_if_in_range_and_not_lost(setting, value, expected_x):
    scenario = make_linked_scenario({"message_weight": 5})
    assert trace_column(scenario, **{f"squads.s1.links.s0.{setting}": [value]})[-1] == expected_x


def test_message_weight_defaults_to_enemy_weight():
    assert trace_column(make_linked_scenario({"enemy_weight": 3}))[-1] == 7
    assert trace_column(make_linked_scenario(), **{"squads.s0.enemy_weight": [3]})[-1] == 7


def test_squad_setting_overrides_message_weight():
    assert trace_column(make_linked_scenario({"enemy_weight": 3, "message_weight": 0}))[-1] == 2


def test_policy_overrides_message_weight():
    scenario = make_linked_scenario()
    assert trace_column(scenario, policy=make_constant_policy(scenario, message_weight=-3))[-1] == 0


def test_trigger_overrides_message_weight():
    triggers = {"waypoint": {"turns": 3, "message_weight": 0}}
    scenario = make_linked_scenario({"enemy_weight": 3, "waypoints": [{"x": 2, "y": 10}], "triggers": triggers})
    assert trace_column(scenario) == [2, 2, 2, 2, 2, 3, 4]


def test_occluded_enemy_is_not_reported(tmp_path):
    terrain = write_terrain(tmp_path, np.s_[12, 10:], wall=True)
    assert trace_column(make_linked_scenario({"message_weight": 5}, terrain=terrain))[-1] == 2


def test_losses_match_rate_are_independent_per_receiver_and_are_nested_across_rates():
    scenario = make_linked_scenario({"count": 2, "spread": 1, "move_range": 0}, turns=2000)

    def compute_received_mask(loss):
        factors = {"squads.s1.links.s0.loss": [loss]}
        return np.array([trace_column(scenario, "message_age", agent_id, **factors)[1:] for agent_id in (0, 1)]) == 0

    low_loss_mask = compute_received_mask(0.3)
    high_loss_mask = compute_received_mask(0.6)
    assert low_loss_mask.mean() == pytest.approx(0.7, abs=0.025)
    assert high_loss_mask.mean() == pytest.approx(0.4, abs=0.025)
    assert low_loss_mask.all(axis=0).mean() == pytest.approx(0.7**2, abs=0.035)
    assert (low_loss_mask >= high_loss_mask).all()


def test_link_with_zero_message_weight_does_not_change_outcomes():
    scenario = load_scenario("assault", {"squads.movers.links.movers.loss": 0.5, "squads.movers.message_weight": 0})
    assert are_columns_equal(play_scenario(scenario, 30).outcomes, play_scenario("assault", 30).outcomes)


def test_message_inputs_factors_and_parameters_require_link():
    linked_description = load_scenario("assault", {"squads.movers.links.movers.loss": 0.5}).build_description()
    base_description = load_scenario("assault").build_description()
    linked_inputs = set(create_view("agent", linked_description).inputs)
    base_inputs = set(create_view("agent", base_description).inputs)
    assert linked_inputs - base_inputs == set(MESSAGE_INPUTS)
    assert not [name for name in base_description.factors if "message" in name]
    assert not [name for name in base_description.parameters if "message" in name]


def test_messages_in_transit_are_preserved_when_arrays_are_resized():
    scenario = load_scenario("spotters")
    policy = make_random_network(build_signature(scenario.build_description(), ("message_weight",), None))
    factors = {
        f"{SPOTTERS_LINK}.delay": 3 + np.arange(12),
        "squads.hunters.count": 6 + 3 * np.arange(12),
        "turns": 30 + 17 * np.arange(12) % 40,
    }
    schedule = make_schedule(12, **factors)
    outcomes = [make_runner(scenario, size).run_episodes(policy, schedule).outcomes for size in (3, 12)]
    assert are_columns_equal(*outcomes)


@pytest.mark.parametrize(("setting", "degraded_value"), [("range", 5), ("delay", 20), ("loss", 0.95)])
def test_degraded_link_reduces_success_rate_in_spotters(setting, degraded_value):
    factors = {f"{SPOTTERS_LINK}.{setting}": [degraded_value] * 200}
    default_rate = play_scenario("spotters", 200).outcomes["success"].mean()
    degraded_rate = play_scenario("spotters", 200, **factors).outcomes["success"].mean()
    assert degraded_rate < default_rate - 0.15


@pytest.mark.parametrize(
    ("links", "expected_message"),
    [
        ({"hunter": {}}, "links: unknown squad 'hunter'.*hunters"),
        ({"raiders": {}}, "raiders is not blue"),
        ({"hunters": {"delay": 101}}, "links.hunters.delay: should be less than or equal to 100"),
        ({"hunters": {"loss": 20}}, "links.hunters.loss"),
        ({"range": 20, "delay": 2}, "links: expected a mapping keyed by receiving squad"),
    ],
)
def test_invalid_link_is_rejected(links, expected_message):
    with pytest.raises(TurnlinkError, match=expected_message):
        load_scenario("spotters", {"squads.spotters.links": links})
