"""The building blocks of the `boolean`, `c-net` and `rulex` extractors."""

import math

import numpy as np
import pytest
from scipy.special import expit

from tests.support.policies import MIXED_SIGNATURE, query_policy
from turnlink.learner import Condition, Rule, RuleList
from turnlink.rules.extractors.boolean import find_prime_implicants
from turnlink.rules.extractors.cnet import compute_linear_threshold, sparsify_split
from turnlink.rules.extractors.rulex import absorb_negations, eliminate_redundant_bounds, find_excluded_value


def test_prime_implicants_match_the_worked_example_of_abbass_and_barlow():
    result = find_prime_implicants([5, -1, -2, -3], -1.5)
    assert result.implicants == [((0, True), (3, False)), ((0, True), (2, False), (1, False))]
    assert result.is_complete
    # The sets of the last three inputs that inhibit the unit while the first input is active.
    inhibiting_sets = find_prime_implicants([1, 2, 3], 1.5 - 5).implicants
    assert inhibiting_sets == [((2, True), (1, True)), ((2, True), (0, True))]


def test_implicant_search_is_incomplete_at_the_literal_limit():
    result = find_prime_implicants([1] * 8, -5.5)
    assert result.implicants == []
    assert not result.is_complete


def test_implicant_search_is_incomplete_at_the_step_limit():
    assert not find_prime_implicants([1] * 8, -2.5, max_steps=10).is_complete


def test_linear_threshold_accounts_for_the_bias():
    assert expit(compute_linear_threshold(0.3, 2.0) + 2.0) == pytest.approx(0.3)


def test_sparsify_split_drops_a_negligible_term():
    inputs = np.random.default_rng(0).normal(size=(3, 2000))
    weights, _ = sparsify_split(np.array([2, 0.01, -1]), 0.2, inputs, 0.97)
    assert weights.tolist() == [1, 0, -0.5]


def test_excluded_value_is_found_only_if_it_is_unique():
    assert find_excluded_value({1, 2, 3}, {0, 1, 2, 3}) == 0
    assert find_excluded_value({1, 2}, {0, 1, 2, 3}) is None


def test_bounds_that_exclude_no_row_are_eliminated():
    inputs = np.array([np.arange(100), np.arange(100) % 2], np.float32)
    assert eliminate_redundant_bounds({0: (40, 99), 1: (0, 1)}, inputs) == {0: (40, math.inf)}


def test_negation_is_absorbed_only_by_an_earlier_rule_without_other_conditions():
    is_near = Condition.on("d", "<=", 3)
    is_zero = Condition.on("n", "<=", 0)
    is_nonzero = Condition.on("n", "!=", 0)
    assert absorb_negations([Rule((is_zero,), (0,)), Rule((is_near, is_nonzero), (1,))])[1].conditions == (is_near,)
    assert absorb_negations([Rule((is_zero, is_near), (0,)), Rule((is_nonzero,), (1,))])[1].conditions == (is_nonzero,)


def test_negated_condition_matches_every_other_value():
    policy = RuleList(MIXED_SIGNATURE, [[Rule((Condition.on("speed", "!=", 2),), (0, 1, 1)), Rule((), (0, 1, 9))]])
    assert query_policy(policy, [[1, 2, 3]] * 3).rule_indices.tolist() == [0, 1, 0]
