"""Tests of the report's descriptions of how grid agents move under each rule."""

import pytest

from tests.support.scenarios import make_grid_scenario, make_runner, make_schedule, make_squad, make_stationary_squad
from turnlink.learner.policies import Rule, RuleList
from turnlink.learner.policies.rule_list import Condition
from turnlink.learner.rollout.recording import Recording
from turnlink.learner.training.arena import build_signature
from turnlink.workflows.report.rule_movement import describe_movement_by_rule

PARAMETERS = ("r", "tau", "enemy_weight", "flag_weight")


def describe_rules(*rules, is_enemy_sensed=True, view="agent"):
    """Play `rules` with the goal far to the east and a passive enemy to the north, and describe the movement."""
    blue = make_squad("blue", 30, 30, count=3, spread=2, sensor_range=60 if is_enemy_sensed else 3)
    settings = {"map": {"width": 80, "height": 80}, "flag": {"x": 78, "y": 30}, "turns": 14}
    runner = make_runner(make_grid_scenario(blue, make_stationary_squad("red", 30, 58), **settings))
    policy = RuleList(build_signature(runner.coupling.description, PARAMETERS, view), [rules])
    return describe_movement_by_rule(Recording.from_rollout(runner, policy, make_schedule(12), "sample"))


@pytest.mark.parametrize(
    ("values", "is_enemy_sensed", "expected_text"),
    [
        ((1, 0.001, 0, 1), False, "With no enemy in sight, agents make straight for the goal (1.0 cells a turn)."),
        ((1, 0.03, 0, 1), False, "drift towards the goal"),  # The attraction, about 1/40, is as large as `tau`.
        ((0, 0.03, 0, 1), False, "make straight for the goal"),  # With `r` = 0 the attraction does not decay.
        ((1, 1, 0, 1), False, "mill about"),
        ((1, 0.001, 3, 0), True, "With enemies in sight, agents rush at them"),
        ((1, 0.001, -3, 0), True, "With enemies in sight, agents move away from them"),
        ((1, 0.001, 0, 1), True, "With enemies in sight, agents make straight for the goal"),
    ],
)
def test_description_matches_the_movement_that_the_parameters_cause(values, is_enemy_sensed, expected_text):
    assert expected_text in describe_rules(Rule((), values), is_enemy_sensed=is_enemy_sensed)[0]


def test_each_rule_is_described_from_its_turns_and_an_unfired_rule_is_omitted():
    unfired_rule = Rule((Condition.on("time_used", ">", 2),), (1, 1, 0, 1))
    first_half_rule = Rule((Condition.on("time_used", "<", 0.5),), (1, 0.001, 3, 0))
    descriptions = describe_rules(unfired_rule, first_half_rule, Rule((), (1, 0.001, -3, 0)))
    assert list(descriptions) == [1, 2]
    assert "rush at them" in descriptions[1]
    assert "move away from them" in descriptions[2]


def test_rule_of_the_team_view_is_described():
    assert "rush at them" in describe_rules(Rule((), (1, 0.001, 3, 0)), view="team")[0]
