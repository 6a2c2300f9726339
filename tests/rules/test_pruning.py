"""Removal of the rules that are worth nothing, and retention of all others."""

import numpy as np
import pytest

from tests.support.contextual_bandit import ContextualBandit
from tests.support.policies import load_rule_text
from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint, Objective
from turnlink.rules.pruning import prune_rules

GEAR = {"gear": {"choices": [0, 1, 2], "default": 0}}
RULES = "IF a > 0.5 THEN gear = 1; IF a < 0.25 THEN gear = 2; OTHERWISE gear = 0"


def prune_text(tmp_path, text, arena):
    """Prune the semicolon-separated rules in `text`, and return them in the same format."""
    return "; ".join(prune_rules(load_rule_text(tmp_path, text.replace("; ", "\n"), arena.signature), arena).lines())


def make_bandit_arena(compute_score, budget, seed=0):
    return make_simulator_arena(ContextualBandit(compute_score, agent_count=1), budget, seed)


def score_upper_half(a, b, push, gear):
    return b + (a > 0.5) * (gear == 1) - (a <= 0.5) * (gear == 1)


@pytest.mark.parametrize("seed", range(5))
def test_rule_that_changes_no_score_is_removed(tmp_path, seed):
    arena = make_bandit_arena(score_upper_half, 300, seed)
    assert prune_text(tmp_path, RULES, arena) in [f"IF a > 0.5 THEN gear = 1; OTHERWISE gear = {n}" for n in (0, 2)]
    assert len(arena.history.validation_batch_indices) == len(arena.history.measure_batches)


def test_harmful_rule_is_removed(tmp_path):
    arena = make_bandit_arena(lambda a, b, push, gear: score_upper_half(a, b, push, gear) - (gear == 2), 300)
    assert "gear = 2" not in prune_text(tmp_path, RULES, arena)


def test_one_of_two_interchangeable_rules_stays(tmp_path):
    text = "IF a > 0.5 THEN gear = 1; IF 2 * a > 1 THEN gear = 1; OTHERWISE gear = 0"
    assert prune_text(tmp_path, text, make_bandit_arena(score_upper_half, 3000)).count("gear = 1") == 1


@pytest.mark.parametrize("seed", range(5))
def test_rare_rule_and_rule_of_small_value_stay(tmp_path, seed):
    def compute_score(a, b, push, gear):
        return -1000.0 * (a > 0.995) * (gear != 1) + 0.001 * (a < 0.25) * (gear == 2) - (a > 0.25) * (gear == 2)

    text = RULES.replace("0.5", "0.995")
    assert prune_text(tmp_path, text, make_bandit_arena(compute_score, 160, seed)) == text


def test_rule_that_never_fires_in_many_episodes_is_removed(tmp_path):
    text = "IF a > 2 THEN gear = 2; IF a > 0.5 THEN gear = 1; OTHERWISE gear = 0"
    assert "gear = 2" not in prune_text(tmp_path, text, make_bandit_arena(score_upper_half, 1500))


def test_shadowed_rule_is_removed_without_episodes(tmp_path):
    text = "IF a > 0.5 THEN gear = 1; IF b < 0.1 AND a >= 0.7 THEN gear = 2; IF a > 0.4 THEN gear = 2"
    expected = "IF a > 0.5 THEN gear = 1; IF a > 0.4 THEN gear = 2; OTHERWISE gear = 0"
    assert prune_text(tmp_path, text, make_bandit_arena(score_upper_half, 0)) == expected


def test_rule_for_unfavorable_states_stays_if_the_simulator_ignores_its_seed(tmp_path):
    unseeded_rng = np.random.default_rng(0)

    def play_episode(rng):
        a = unseeded_rng.random()
        parameters = yield {"a": [a]}
        return -3.0 * (a > 0.5) + ((parameters["gear"][0] == 1) == (a > 0.5)), None

    arena = make_simulator_arena(ScriptedSimulator(play_episode, agents=["a"], parameters=GEAR), 600)
    text = "IF a > 0.5 THEN gear = 1; OTHERWISE gear = 0"
    assert prune_text(tmp_path, text, arena) == text


def test_rule_that_only_serves_a_constraint_stays(tmp_path):
    def play_episode(rng):
        a = rng.random()
        parameters = yield {"a": [a]}
        return (a, (a > 0.5) * (parameters["gear"][0] != 1)), None

    simulator = ScriptedSimulator(play_episode, agents=["a"], parameters=GEAR, outcomes=["score", "risk"])
    objective = Objective(success=None, constraints=(Constraint(Criterion("risk", is_maximized=False), 0.1),))
    arena = make_simulator_arena(simulator, 300).limit_budget(300, objective=objective)
    assert "gear = 1" in prune_text(tmp_path, "IF a > 0.5 THEN gear = 1; OTHERWISE gear = 0", arena)
