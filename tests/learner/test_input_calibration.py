"""Calibration of a trained network's recorded input ranges."""

import pytest

from tests.support.contextual_bandit import ContextualBandit, compute_threshold_score
from tests.support.policies import make_random_network
from tests.support.scripted_simulator import make_simulator_arena
from turnlink.learner.training.input_ranges import calibrate_input_ranges


def test_calibration_records_the_observed_input_ranges_with_two_percent_of_the_budget():
    arena = make_simulator_arena(ContextualBandit(compute_threshold_score, (5.0, 2.0)), 1000)
    network = calibrate_input_ranges(make_random_network(arena.signature), arena)
    assert network.scaling.input_ranges.ravel() == pytest.approx([5, 7, 0, 1], abs=0.05)
    assert arena.history.consumed_episode_count == 20
