"""The ranking of baselines, and the gain over all of them."""

from types import SimpleNamespace

import numpy as np
import pytest

from turnlink.learner.multi_objective.constraint_check import ConstraintCheck
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint
from turnlink.workflows.analysis.baseline_selection import estimate_gain_over_baselines, rank_baselines
from turnlink.workflows.statistics import estimate_gain

STUDY = SimpleNamespace(tuned_baselines={}, is_sweep=False, baselines={"mine": "mine.txt"})
CONSTRAINT = Constraint(Criterion("load", False), 1)


def test_users_controller_wins_a_tie():
    assert rank_baselines(STUDY, {"mine": (1,), "fixed": (1,), "untuned": (2,)}.get) == ["untuned", "mine", "fixed"]


@pytest.mark.parametrize(
    ("loads", "expected_names"),
    [
        ({"mine": 2, "fixed": 0, "untuned": 0}, ["fixed", "untuned"]),
        ({"mine": 1.05, "fixed": 0, "untuned": 2}, ["fixed", "mine"]),
        ({"mine": 2.05, "fixed": 3, "untuned": 2}, ["untuned", "mine"]),
        ({"mine": np.inf, "fixed": 3, "untuned": 2}, ["untuned"]),
    ],
)
def test_only_clearly_less_feasible_baselines_are_omitted(loads, expected_names):
    def check_constraints(name):
        return [ConstraintCheck(CONSTRAINT, loads[name], loads[name] - 0.1, loads[name] + 0.1, 100)]

    scores = {"mine": (3,), "fixed": (2,), "untuned": (1,)}
    assert rank_baselines(STUDY, scores.get, check_constraints) == expected_names


def test_gain_is_not_significant_unless_it_is_against_every_baseline():
    noise = np.random.default_rng(0).normal(size=(1, 100))
    noise -= noise.mean()
    outcomes = {"learner": 0 * noise + 1, "fixed": 0.1 * noise + 0.9, "mine": 5 * noise + 0.8}

    def estimate_difference(name, baseline_name, tail_probability):
        return estimate_gain(outcomes[name], outcomes[baseline_name], tail_probability=tail_probability)

    assert estimate_gain_over_baselines("learner", ["fixed"], estimate_difference).ci_low > 0
    gain = estimate_gain_over_baselines("learner", ["fixed", "mine"], estimate_difference)
    assert gain.gain == pytest.approx(0.1)
    assert gain.ci_low < 0
