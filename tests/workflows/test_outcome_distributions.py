"""Quantiles, paired win rates, and the tests of whether they contradict the mean."""

import numpy as np
import pytest

from turnlink.learner.training.objective import Objective
from turnlink.workflows.analysis.distributions import PairedScores, compute_quantiles
from turnlink.workflows.execution.worst_episodes import rank_worst_episodes


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, 2, np.nan, 3, 4], [1, 2.5, 4]), ([-np.inf, 2, np.inf], [-np.inf, 2, np.inf]), ([np.nan], [np.nan] * 3)],
)
def test_quantiles_skip_missing_values_and_keep_infinities(values, expected):
    np.testing.assert_array_equal(compute_quantiles(np.array(values), [0, 0.5, 1]), expected)


def test_rates_count_equal_infinities_as_ties_and_skip_missing_values():
    scores = PairedScores(np.array([[2, 2, -np.inf, 0, np.nan]]), np.array([[1, 1, -np.inf, 1, 1]]))
    assert scores.compute_rates() == (0.5, 0.25, 0.25)
    assert scores.estimate_win_rate(is_trained=False).mean == 0.5


@pytest.mark.parametrize(
    ("case_count", "replication_count", "win_rate"), [(20, 1, 0.71), (200, 1, 0.97), (20, 10, 0.71)]
)
def test_win_rate_interval_covers_the_true_rate(case_count, replication_count, win_rate):
    wins = np.random.default_rng(0).random((300, 1, case_count)) < win_rate
    cluster_ids = np.arange(case_count).repeat(replication_count)[None]
    estimates = [
        PairedScores(scores, np.full_like(scores, 0.5), cluster_ids).estimate_win_rate(is_trained=False)
        for scores in wins.repeat(replication_count, axis=-1).astype(float)
    ]
    assert np.mean([estimate.ci_low <= win_rate <= estimate.ci_high for estimate in estimates]) >= 0.93


def test_equal_heavy_tailed_policies_rarely_contradict_their_means():
    alarms = []
    for scores, reference_scores in -np.random.default_rng(0).lognormal(0, 1.5, (300, 2, 1, 100)):
        pair = PairedScores(scores, reference_scores)
        mean_gain = (scores - reference_scores).mean()
        alarms.append(pair.contradicts_win_rate(mean_gain) or pair.contradicts_median(mean_gain))
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize("step", [1, -1])
def test_rare_large_losses_contradict_the_mean_in_either_order(step):
    scores, reference_scores = [np.array([[-1.0] * 71 + [-50.0] * 29]), np.full((1, 100), -4.0)][::step]
    pair = PairedScores(scores, reference_scores)
    mean_gain = (scores - reference_scores).mean()
    assert pair.contradicts_win_rate(mean_gain)
    assert pair.contradicts_median(mean_gain)
    assert not pair.contradicts_win_rate(-mean_gain)
    assert not pair.contradicts_median(-mean_gain)


def test_worst_episodes_are_ranked_by_the_measure_and_then_by_the_score():
    outcomes = {"success": np.array([1.0, 0, 0, 1]), "score": np.array([0.0, 5, 3, 9])}
    assert rank_worst_episodes(Objective(), outcomes).tolist() == [2, 1, 0, 3]
    assert rank_worst_episodes(Objective("score", False, None), outcomes).tolist() == [3, 1, 2, 0]
