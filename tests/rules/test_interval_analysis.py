"""Validity interval analysis on the worked examples of Abbass and Barlow, as corrected in docs/rules.md."""

import math

import numpy as np
import pytest
from scipy.special import expit, logit

from turnlink.rules.interval_analysis import LayerWeights, propagate_intervals
from turnlink.rules.proofs import round_range_outward

EXAMPLE_UNIT = LayerWeights(np.empty((0, 3)), np.array([[4.0, 4, -6]]))
HIGH_ACTIVATION_BOUNDS = [[logit(0.8), math.inf]]


def compute_min_activation(input_bounds):
    return expit(propagate_intervals(EXAMPLE_UNIT, input_bounds).preactivation_bounds[0, 0])


def test_forward_pass_matches_the_worked_example():
    preactivations = propagate_intervals(EXAMPLE_UNIT, [[0, 0.2], [0.8, 1]]).preactivation_bounds[0]
    assert preactivations == pytest.approx([-2.8, -1.2])
    assert round_range_outward(expit(preactivations), 4) == (0.05732, 0.2315)
    assert round_range_outward(expit(preactivations))[1] == 0.232


def test_backward_pass_gives_necessary_but_not_sufficient_ranges():
    assert compute_min_activation([[0, 1], [0.8, 1]]) == pytest.approx(0.0573, abs=1e-4)
    necessary_ranges = propagate_intervals(EXAMPLE_UNIT, [[0, 1], [0.8, 1]], HIGH_ACTIVATION_BOUNDS).input_bounds
    assert necessary_ranges.ravel() == pytest.approx([0.84657, 1, 0.84657, 1], abs=1e-5)
    assert compute_min_activation([[0.8465, 1], [0.8, 1]]) == pytest.approx(0.642, abs=1e-3)
    assert compute_min_activation([[0.9233, 1], [0.9233, 1]]) >= 0.8


def test_backward_pass_detects_infeasible_bounds():
    assert propagate_intervals(EXAMPLE_UNIT, [[0, 0.5], [0, 1]], HIGH_ACTIVATION_BOUNDS) is None
