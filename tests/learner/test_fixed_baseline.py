"""The search for the best constant policy, on synthetic score functions."""

import numpy as np
import pytest

from tests.support.formula_runner import UNIT_PARAMETER, make_formula_arena
from turnlink.bridge import Parameter
from turnlink.learner import Constant, Signature
from turnlink.learner.methods.fixed import find_best_constant
from turnlink.workflows import load_study, train

BINARY_PARAMETER = Parameter(0, 0, 1, choices=(0, 1))


def find_best_values(compute_score, budget, *outputs, seed=0):
    return find_best_constant(make_formula_arena(compute_score, budget, *outputs, seed=seed)).values[0]


def test_search_finds_isolated_optimum_at_corner():
    def compute_score(values, noise, case_effect):
        is_optimum = (values.T == [1, 0, 0, 1]).all(axis=1)
        return noise < np.where(is_optimum, 0.9, 0.5 - 0.3 * np.abs(values[0] - 0.4))

    assert find_best_values(compute_score, 2000, *[UNIT_PARAMETER] * 4).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(("low", "optimum"), [(0, 0.001), (-1, -0.002)])
def test_search_finds_optimum_near_zero(low, optimum):
    def compute_score(values, noise, case_effect):
        ratios = values[0] / optimum
        return noise < np.where((ratios > 1 / 3) & (ratios < 3), 0.8, 0.3 + 0.1 * values[0])

    assert 1 / 3 < find_best_values(compute_score, 1000, Parameter(1, low, 1), UNIT_PARAMETER)[0] / optimum < 3


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-15), (-1e12, 1e3)])
def test_search_is_invariant_to_scale_offset_and_case_effects(offset, scale):
    def compute_score(values, noise, case_effect):
        return offset + scale * (100 * case_effect + 0.02 * noise - ((values[0] - offset) / scale - 0.7) ** 2)

    (value,) = find_best_values(compute_score, 300, Parameter(offset, offset, offset + scale))
    assert (value - offset) / scale == pytest.approx(0.7, abs=0.05)


def test_noiseless_search_is_accurate_and_stops_early():
    def compute_score(values, noise, case_effect):
        return -(((values[0] - 137) / 100) ** 2) - (values[1] != 4) - (values[2] - 0.3) ** 2

    outputs = Parameter(0, 0, 500, whole=True), Parameter(1, 1, 9, choices=(9, 1, 4)), UNIT_PARAMETER
    arena = make_formula_arena(compute_score, 60_000, *outputs)
    assert find_best_constant(arena).values[0] == pytest.approx([137, 4, 0.3], abs=0.005)
    assert sum(arena.runner.batch_sizes) < 700
    assert min(arena.runner.batch_sizes) >= 16


@pytest.mark.parametrize(("budget", "max_episodes"), [(30, 8), (2000, 50)])
def test_large_difference_between_two_choices_needs_few_episodes(budget, max_episodes):
    arena = make_formula_arena(lambda values, noise, _: 10 * values[0] + noise, budget, BINARY_PARAMETER)
    assert find_best_constant(arena).values.tolist() == [[1]]
    assert sum(arena.runner.batch_sizes) <= max_episodes


@pytest.mark.parametrize("seed", range(10))
def test_rare_wins_are_not_treated_as_tie(seed):
    def compute_score(values, noise, case_effect):
        return case_effect < 0.03 * values[0]

    assert find_best_values(compute_score, 2000, BINARY_PARAMETER, seed=seed).tolist() == [1]


@pytest.mark.parametrize("budget", [0, 1, 2, 3, 5, 9, 20, 70])
@pytest.mark.parametrize(
    "output",
    [UNIT_PARAMETER, Parameter(0, 0, 2, choices=(0, 1, 2)), Parameter(0, 0, 20, whole=True)],
    ids=["continuous", "categorical", "integer"],
)
def test_search_returns_valid_value_within_small_budget(output, budget):
    arena = make_formula_arena(lambda values, noise, _: values[0] + noise, budget, output)
    assert output.low <= find_best_constant(arena).values.item() <= output.high
    assert sum(arena.runner.batch_sizes) <= budget


@pytest.mark.parametrize("source", ["start", "history"])
def test_known_constant_is_candidate_and_result_is_added_to_history(source):
    def compute_score(values, noise, case_effect):
        return noise + (values[0] == 0.123456) - values[1] / 9

    known_constant = Constant(Signature({"p0": UNIT_PARAMETER}), np.array([0.123456]))
    start = known_constant if source == "start" else None
    arena = make_formula_arena(compute_score, 200, UNIT_PARAMETER, UNIT_PARAMETER, start=start)
    if source == "history":
        arena.history.constants.append(known_constant)
    best_constant = find_best_constant(arena)
    assert best_constant.values[0, 0] == 0.123456
    assert arena.history.constants[-1] is best_constant


def test_search_rejects_hyperparameters_whose_covariance_is_singular():
    settings = {"turns": 8, "coupling": "in-process", "budget": 150, "learners": {"a": "strategy"}}
    assert len(train(load_study("assault", settings))) == 1
