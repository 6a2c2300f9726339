"""Tests of score shaping in the built-in simulators."""

import pytest

from tests.support.scenarios import play_scenario


@pytest.mark.parametrize("name", ["assault", "breakthrough", "crossing", "standoff", "evasion"])
def test_score_exceeds_success_by_at_most_shaping_weight(name):
    outcomes = play_scenario(name, 500).outcomes
    shaping = outcomes["score"] - outcomes["success"]
    assert shaping.min() >= 0
    assert shaping.max() <= 0.05 + 1e-12
