"""Quantiles of an outcome, and comparisons of two policies that do not depend on the size of rare outcomes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..statistics import MeanEstimate, estimate_gain, estimate_mean

QUANTILES = {
    "min": 0,
    "p01": 0.01,
    "p05": 0.05,
    "p25": 0.25,
    "median": 0.5,
    "p75": 0.75,
    "p95": 0.95,
    "p99": 0.99,
    "max": 1,
}
"""The probability of each quantile in outcomes.csv, by column name."""


def compute_quantiles(values: Float64Array, probabilities: Sequence[float]) -> Float64Array:
    """Return the sample quantiles of the non-NaN `values`: interpolated, or next to an infinity the nearest value."""
    if not len(values := values[~np.isnan(values)]):
        return np.full(len(probabilities), np.nan)
    with np.errstate(invalid="ignore"):
        quantiles = np.quantile(values, probabilities)
    if np.isfinite(quantiles).all():
        return quantiles
    return np.where(np.isfinite(quantiles), quantiles, np.quantile(values, probabilities, method="nearest"))


def compute_median(values: Float64Array) -> float:
    return float(compute_quantiles(values, [0.5])[0])


class PairedScores(NamedTuple):
    """The scores of two policies on the same test cases, indexed [repeat, episode] and signed so that higher is better.

    Attributes:
        cluster_ids: As in `estimate_mean`.
    """

    scores: Float64Array
    reference_scores: Float64Array
    cluster_ids: Any = None

    @property
    def valid_mask(self) -> Any:
        """The episodes in which both policies have a score."""
        return ~(np.isnan(self.scores) | np.isnan(self.reference_scores))

    def compute_rates(self) -> tuple[float, float, float]:
        """Return the fractions of episodes that the first policy won, tied and lost, or NaN if there are none."""
        episode_count = int(self.valid_mask.sum()) or np.nan
        win_count, tie_count, loss_count = (
            int(compare(self.scores, self.reference_scores).sum()) for compare in (np.greater, np.equal, np.less)
        )
        return win_count / episode_count, tie_count / episode_count, loss_count / episode_count

    def estimate_win_rate(self, is_trained: bool) -> MeanEstimate:
        """Estimate the probability that the first policy is strictly better. `is_trained` is as in `estimate_mean`."""
        wins = (self.scores > self.reference_scores).astype(float)
        return estimate_mean(wins, self.valid_mask, is_trained, is_binary=True, cluster_ids=self.cluster_ids)

    def contradicts_win_rate(self, mean_gain: float) -> bool:
        """Return whether the policy with the worse mean wins significantly more episodes, by a sign test."""
        return self._is_rate_difference_opposed(
            mean_gain, self.scores > self.reference_scores, self.scores < self.reference_scores
        )

    def contradicts_median(self, mean_gain: float) -> bool:
        """Return whether the policy with the worse mean has a significantly better median, by a paired median test."""
        median, reference_median = compute_median(self.scores), compute_median(self.reference_scores)
        if not (median < reference_median if mean_gain > 0 else median > reference_median):
            return False
        # The pooled median of a discrete outcome can equal one of the medians, so their midpoint is the threshold.
        threshold = (np.nan_to_num([median, reference_median]) / 2).sum()
        return self._is_rate_difference_opposed(mean_gain, self.scores > threshold, self.reference_scores > threshold)

    def _is_rate_difference_opposed(self, mean_gain: float, events: Any, reference_events: Any) -> bool:
        """Return whether the rate of `events` differs significantly from the reference's, against `mean_gain`.

        Repeats are pooled, so the result describes the policies that were tested, and not further training runs.
        """
        rate_gain = estimate_gain(
            events.reshape(1, -1).astype(float),
            reference_events.reshape(1, -1).astype(float),
            mask=self.valid_mask.reshape(1, -1),
            is_binary=True,
            cluster_ids=None if self.cluster_ids is None else self.cluster_ids.reshape(1, -1),
        )
        return (mean_gain > 0 and rate_gain.ci_high < 0) or (mean_gain < 0 and rate_gain.ci_low > 0)
