"""The form of extracted rules: computed values, and conditions on Boolean and categorical inputs."""

import numpy as np
import pytest

from tests.support.policies import load_rule_text
from tests.support.scenarios import make_schedule
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.learner import Condition, Network, Scaling
from turnlink.learner.imitation.discrete_inputs import express_with_levels
from turnlink.learner.loading.controllers import load_controller
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint, Objective
from turnlink.rules import extract_rules

AGENT_COUNT = 20
UNIT_RANGE = {"default": 0.5, "low": 0, "high": 1}


def make_tracking_arena(compute_target, budget, agent_count=AGENT_COUNT, seed=0):
    """Return an arena in which `p` should equal `compute_target(flag, mode, x, y)`."""

    def play_episode(rng):
        columns = {"flag": rng.integers(2, size=agent_count), "mode": rng.integers(3, size=agent_count)}
        columns |= {"x": rng.random(agent_count), "y": rng.random(agent_count)}
        parameters = yield columns
        return -np.abs(parameters["p"] - compute_target(**columns)).mean(), None

    simulator = ScriptedSimulator(play_episode, agents=["flag", "mode", "x", "y"], parameters={"p": UNIT_RANGE})
    return make_simulator_arena(simulator, budget, seed)


def assert_text_gives_the_same_decisions(tmp_path, result, arena):
    parsed_rules = load_rule_text(tmp_path, result.text, None)
    expected, actual = (
        arena.runner.run_episodes(rules, make_schedule(20), "decisions").turns
        for rules in (result.policy, parsed_rules)
    )
    assert np.array_equal(actual.outputs, expected.outputs)


@pytest.mark.parametrize("method", ["distil", "rulex"])
def test_rule_list_is_its_own_extraction(tmp_path, method):
    arena = make_tracking_arena(lambda flag, mode, x, y: np.where(x > 0.61803, y**0.5, 0.12345), 200)
    teacher = load_rule_text(tmp_path, "IF x > 0.61803 THEN p = sqrt(y)\nOTHERWISE p = 0.12345", arena.signature)
    result = extract_rules(teacher, arena, method)
    assert result.policy.rules == teacher.rules
    assert result.fidelity == 1


def test_rule_list_that_violates_a_constraint_is_not_tuned(tmp_path):
    objective = Objective(success=None, constraints=(Constraint(Criterion("score"), 1, text="score >= 1"),))
    arena = make_tracking_arena(lambda flag, mode, x, y: x, 300, 1).limit_budget(300, objective=objective)
    teacher = load_rule_text(tmp_path, "ALWAYS p = x", arena.signature)
    result = extract_rules(teacher, arena)
    assert result.policy.rules == teacher.rules
    assert result.notes == ("Validation cases did not show these rules to meet score >= 1 beyond chance.",)


@pytest.mark.parametrize(
    ("formula", "agent_count", "expected_rule_count"),
    [
        ("0.25 + 0.5 * x - 0.2 * y", 1, 1),
        ("flag * x + (1 - flag) * (1 - y)", AGENT_COUNT, 2),
        ("abs(2 * x - 1)", AGENT_COUNT, 2),
    ],
)
def test_distil_keeps_the_score_of_a_piecewise_linear_function(tmp_path, formula, agent_count, expected_rule_count):
    arena = make_tracking_arena(eval(f"lambda flag, mode, x, y: {formula}"), 40, agent_count)
    (tmp_path / "controller.py").write_text(f"def decide(flag, mode, x, y):\n    return {{'p': {formula}}}")
    result = extract_rules(load_controller(f"{tmp_path / 'controller.py'}:decide", arena.signature), arena)
    assert len(result.policy.rules) == expected_rule_count
    assert arena.runner.run_episodes(result.policy, make_schedule(100)).outcomes["score"].mean() > -0.005
    assert_text_gives_the_same_decisions(tmp_path, result, arena)


@pytest.mark.parametrize("method", ["distil", "boolean", "via", "rulex", "c-net"])
def test_boolean_and_categorical_inputs_have_conditions_of_their_own(tmp_path, method):
    arena = make_tracking_arena(lambda flag, mode, x, y: x + 0.5 * flag + 0.2 * mode > 1, 100)
    output_weights = 200 * np.array([[[0.5, 0.2, 1, 0, -1]]])
    teacher = Network(arena.signature, Scaling.create_identity(4), np.empty((1, 0, 5)), output_weights)
    result = extract_rules(teacher, arena, method)
    conditions = [condition for rule in result.policy.rules for condition in rule.conditions]
    flag_conditions = {str(condition) for condition in conditions if "flag" in condition.names}
    assert flag_conditions
    assert flag_conditions <= {"flag == 0", "flag == 1"}
    assert all(condition.names == ("mode",) for condition in conditions if "mode" in condition.names)
    assert all(condition.threshold % 1 == 0 for condition in conditions if "mode" in condition.names)
    assert_text_gives_the_same_decisions(tmp_path, result, arena)
    if method == "distil":
        assert result.fidelity > 0.95


@pytest.mark.parametrize(
    ("operator", "threshold", "expected"),
    [(">", 0.3, "gear == 0.5"), (">", 0.2, "gear >= 0.25"), ("<", 0.4, "gear <= 0.25"), ("<=", 0.2, "gear == 0.1")],
)
def test_condition_on_a_choice_names_one_of_its_values(operator, threshold, expected):
    assert str(express_with_levels(Condition.on("gear", operator, threshold), {"gear": (0.1, 0.25, 0.5)})) == expected
