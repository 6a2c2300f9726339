"""Estimates of means and gains, with 95% confidence intervals. docs/results.md has the method and its coverage.

Each confidence limit is Gaffke's bound over the clusters of a sample: a quantile of the mean of the sample and one
pseudo-observation, under uniform Dirichlet weights. If the outcome's range is known, the pseudo-observation is the end
of that range, which for a rate gives the Clopper-Pearson interval. Otherwise it is extrapolated from the sample's
skewness, and the interval is at least as wide as Student's t interval.

NaN is a missing value. Where the data cannot support a confidence limit, it is NaN or, for a gain, may be infinite.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

from ..bridge.protocol.step_data import Float64Array

TAIL_PROBABILITY = 0.025
"""The probability that the true value lies beyond one limit of a 95% confidence interval."""

# The distance of the pseudo-observation from the mean, relative to that of the most extreme observation, is
# min(coefficient * skewness ** exponent, maximum), where skewness is that of the sample mean. The constants are
# calibrated by simulation on lognormal samples; benchmarks/intervals.py also checks other distributions.
_EXTRAPOLATION_COEFFICIENT = 20.0
_EXTRAPOLATION_EXPONENT = 1.5
_MAX_EXTRAPOLATION = 10.0
# A smaller sample cannot reveal its skewness, so each observation that it lacks raises the minimum relative distance.
_MIN_SKEWNESS_COUNT = 10
_EXTRAPOLATION_PER_MISSING_OBSERVATION = 0.75
_RELATIVE_TOLERANCE = 8 * np.finfo(float).eps  # a smaller relative deviation is rounding error
_RATE_RANGE = (0.0, 1.0)
_NEGATED_RATE_RANGE = (-1.0, 0.0)
_RATE_DIFFERENCE_RANGE = (-1.0, 1.0)


class GainEstimate(NamedTuple):
    """A difference of means and its 95% confidence interval."""

    gain: float
    ci_low: float
    ci_high: float


class MeanEstimate(NamedTuple):
    """A mean and its 95% confidence interval. `episode_count` is the number of episodes that have a value."""

    mean: float
    ci_low: float
    ci_high: float
    episode_count: int


_MISSING_GAIN = GainEstimate(math.nan, math.nan, math.nan)


class _Sample(NamedTuple):
    """The entries of `values`, indexed [repeat, episode], that `mask` selects. Equal `cluster_ids` form one cluster."""

    values: Float64Array
    mask: Any
    cluster_ids: Any

    @classmethod
    def select(cls, values: Float64Array, mask: Any = True, cluster_ids: Any = None) -> _Sample:
        """Create the sample of the non-NaN `values` in `mask`. The arguments are as in `estimate_mean`."""
        return cls(values, mask & ~np.isnan(values), cluster_ids)

    @property
    def selected_values(self) -> Float64Array:
        return np.asarray(self.values[self.mask])

    def compute_cluster_deviations(self) -> Float64Array:
        """Return each cluster's total deviation from the mean, divided by the mean cluster size."""
        deviations = self.selected_values - self.selected_values.mean()
        if self.cluster_ids is None:
            return np.asarray(deviations)
        cluster_ids = self.cluster_ids[self.mask]
        totals = np.bincount(cluster_ids, deviations)[np.bincount(cluster_ids) > 0]
        return np.asarray(totals * (len(totals) / len(deviations)))

    def compute_repeat_means(self) -> Float64Array:
        has_values = self.mask.any(axis=1)
        return np.asarray(np.mean(self.values[has_values], axis=1, where=self.mask[has_values]))

    def compute_repeat_margin(self, tail_probability: float) -> float:
        """Return the half-width of Student's t interval over the repeats' means, or 0 for one repeat."""
        standard_error, degrees_of_freedom = compute_standard_error(self.compute_repeat_means())
        return float(stdtrit(degrees_of_freedom, 1 - tail_probability) * standard_error) if degrees_of_freedom else 0

    def _compute_outlier_distances(self) -> Any:
        """Return the size of the low and high outliers among all `values`, which those in `mask` may lack by chance."""
        all_finite = self._replace(mask=np.isfinite(self.values))
        if np.array_equal(all_finite.mask, self.mask) or not np.ptp(
            deviations := all_finite.compute_cluster_deviations()
        ):
            return 0
        scale, _, extents, distances = _extrapolate_tails(deviations)
        return scale * np.minimum(distances, extents)

    def compute_margins(
        self,
        value_range: tuple[float, float] | None,
        event_size: float,
        is_trained: bool,
        tail_probability: float = TAIL_PROBABILITY,
        magnitude: float = 0,
    ) -> Float64Array:
        """Return the distances from the mean to its lower and upper confidence limits. All values must be finite.

        Args:
            value_range: The smallest and largest possible value, or None if they are unknown.
            event_size: The assumed size of an unobserved deviation if all clusters are equal.
            is_trained: Whether to widen the margins to those of Student's t interval over the repeats' means.
            tail_probability: The probability that the true mean lies beyond one limit.
            magnitude: The largest operand from which the values were computed, which determines their rounding error.
        """
        mean = float(self.selected_values.mean())
        deviations = self.compute_cluster_deviations()
        if value_range:
            margins = compute_margins(deviations, (value_range[0] - mean, value_range[1] - mean), tail_probability)
        elif len(deviations) < 2:
            return np.full(2, math.nan)
        elif np.ptp(deviations) <= _RELATIVE_TOLERANCE * max(abs(mean), magnitude):
            margins = np.full(2, event_size * (1 - tail_probability ** (1 / len(deviations))))
        else:
            margins = compute_margins(deviations, None, tail_probability, self._compute_outlier_distances())
        return np.maximum(margins, self.compute_repeat_margin(tail_probability)) if is_trained else margins


def compute_margins(
    deviations: Float64Array,
    deviation_range: tuple[Any, Any] | None = None,
    tail_probability: float = TAIL_PROBABILITY,
    min_distances: Any = 0,
) -> Float64Array:
    """Return the distances from a mean to its lower and upper confidence limits, indexed [limit, ...].

    Args:
        deviations: The deviations of independent observations from their mean, indexed [..., observation]. They must
            not all be 0 unless `deviation_range` is given.
        deviation_range: The smallest and largest possible deviation, or None if they are unknown.
        tail_probability: The probability that the true mean lies beyond one limit.
        min_distances: The minimum distances from the mean to the low and high pseudo-observations.
    """
    count = deviations.shape[-1]
    if deviation_range:
        extents = np.array([-deviations.min(axis=-1), deviations.max(axis=-1)])
        distances = np.maximum(extents, [-deviation_range[0], deviation_range[1]])
        return _compute_gaffke_margins(count, (deviations**2).mean(axis=-1), extents, distances, tail_probability)
    scale, variance, extents, distances = _extrapolate_tails(deviations)
    distances = np.maximum(distances, min_distances / scale)
    gaffke_margins = _compute_gaffke_margins(count, variance, extents, distances, tail_probability)
    student_margin = stdtrit(count - 1, 1 - tail_probability) * np.sqrt(variance / (count - 1))
    return np.asarray(scale * np.fmax(gaffke_margins * (distances > 0), student_margin))


def _extrapolate_tails(deviations: Float64Array) -> tuple[Any, Any, Float64Array, Float64Array]:
    """Return a scale and, in its units, the `variance`, `extents` and `distances` of `_compute_gaffke_margins`.

    The scale prevents overflow and underflow of the moments.
    """
    count = deviations.shape[-1]
    scale = np.abs(deviations).max(axis=-1)
    deviations = deviations / np.expand_dims(scale, -1)
    squares = deviations * deviations
    variance = squares.mean(axis=-1)
    extents = np.array([-deviations.min(axis=-1), deviations.max(axis=-1)])
    mean_skewness = (squares * deviations).mean(axis=-1) / variance**1.5 / math.sqrt(count)
    factors = _EXTRAPOLATION_COEFFICIENT * np.maximum([-mean_skewness, mean_skewness], 0) ** _EXTRAPOLATION_EXPONENT
    min_factor = _EXTRAPOLATION_PER_MISSING_OBSERVATION * (_MIN_SKEWNESS_COUNT - count)
    return scale, variance, extents, extents * np.clip(factors, min_factor, _MAX_EXTRAPOLATION)


def _compute_gaffke_margins(
    count: int, variance: Any, extents: Float64Array, distances: Float64Array, tail_probability: float
) -> Float64Array:
    """Return the margins of Gaffke's bounds, from the beta distribution with the weighted mean's first two moments.

    Args:
        count: The number of observations.
        variance: Their variance, with the divisor `count`.
        extents: The distances from their mean to their minimum and maximum, indexed [limit, ...].
        distances: The distance from their mean to each limit's pseudo-observation, indexed [limit, ...].
        tail_probability: The probability that the true mean lies beyond one limit.
    """
    shifts = distances / (count + 1)
    weighted_variances = ((count * variance + distances**2) / (count + 1) - shifts**2) / (count + 2)
    origins = extents[::-1]
    widths = origins + np.maximum(distances, extents)
    with np.errstate(divide="ignore", invalid="ignore"):  # the variance is 0 if all values are at the limit
        fractions = (origins + shifts) / widths
        concentrations = fractions * (1 - fractions) * widths**2 / weighted_variances - 1
        quantiles = betaincinv(fractions * concentrations, (1 - fractions) * concentrations, 1 - tail_probability)
    return np.where(weighted_variances > 0, quantiles * widths - origins, 0)


def assign_block_clusters(shape: tuple[int, ...], block_size: int) -> NDArray[np.intp] | None:
    """Return cluster ids of `shape` for runs of `block_size` consecutive episodes, or None if `block_size` is 1."""
    return np.arange(math.prod(shape)).reshape(shape) // block_size if block_size > 1 else None


def is_binary_outcome(values: Float64Array, is_success: bool = False) -> bool:
    """Return whether all non-NaN `values` are 0 or 1.

    All-zero `values` could be counts, so they are binary only if `is_success` is true.
    """
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all() and (is_success or (values == 1).any()))


def estimate_mean(
    values: Float64Array,
    mask: Any = True,
    is_trained: bool = False,
    is_binary: bool = False,
    cluster_ids: Any = None,
) -> MeanEstimate:
    """Estimate the mean of `values`.

    One infinite value makes the mean infinite, and infinite values of both signs make it NaN. A non-binary outcome that
    never varied has no interval, because the size of an unobserved deviation is unknown.

    Args:
        values: Outcomes, indexed [repeat, episode].
        mask: Selects the episodes to include; broadcast to the shape of `values`.
        is_trained: Whether to widen the interval to cover Student's t interval over the repeats' means.
        is_binary: Whether `values` are known to be between 0 and 1.
        cluster_ids: A nonnegative integer for each episode, equal for those that count as one sample.
    """
    sample = _Sample.select(values, mask, cluster_ids)
    selected_values = sample.selected_values
    if not (episode_count := len(selected_values)):
        return MeanEstimate(math.nan, math.nan, math.nan, 0)
    if np.isinf(selected_values).any():
        mean = float(selected_values.min()) + float(selected_values.max())
        return MeanEstimate(mean, mean, mean, episode_count)
    mean = float(selected_values.mean())
    margins = sample.compute_margins(_RATE_RANGE if is_binary else None, math.nan, is_trained)
    limits = np.clip(mean + margins * [-1, 1], *(_RATE_RANGE if is_binary else (None, None)))
    return MeanEstimate(mean, float(limits[0]), float(limits[1]), episode_count)


def subtract_outcomes(values: Float64Array, baseline_values: Float64Array) -> Float64Array:
    """Return `values - baseline_values`, where equal infinities are a tie."""
    differences = np.zeros(np.broadcast_shapes(values.shape, baseline_values.shape))
    return np.subtract(values, baseline_values, out=differences, where=values != baseline_values)


def estimate_gain(
    values: Float64Array,
    baseline_values: Float64Array,
    is_paired: bool = True,
    mask: Any = True,
    is_binary: bool = False,
    cluster_ids: Any = None,
    tail_probability: float = TAIL_PROBABILITY,
) -> GainEstimate:
    """Estimate the mean of `values - baseline_values`.

    The interval over the repeats' gains covers the variance of training, but a small sample can underestimate that
    variance. The interval over the episodes is therefore a lower bound on the width.

    Args:
        values: Outcomes, indexed [repeat, episode].
        baseline_values: The baseline's outcomes, with the same shape.
        is_paired: Whether both arrays come from the same episodes.
        mask: Selects the episodes to include; broadcast to the shape of `values`.
        is_binary: Whether the outcomes are known to be between 0 and 1 or, if they are negated, -1 and 0.
        cluster_ids: As in `estimate_mean`.
        tail_probability: The probability that the true gain lies beyond one limit.
    """
    differences = _Sample.select(subtract_outcomes(values, baseline_values), mask, cluster_ids)
    if not differences.mask.any():
        return _MISSING_GAIN
    samples = [differences._replace(values=sample_values) for sample_values in (values, baseline_values)]
    if np.isinf(differences.selected_values).any():
        ranks, baseline_ranks = _rank_infinities(values, baseline_values)
        return _scale_to_infinity(
            estimate_gain(
                ranks, baseline_ranks, is_paired, differences.mask, True, differences.cluster_ids, tail_probability
            )
        )
    gain = float(differences.compute_repeat_means().mean())
    if is_paired or any(np.isinf(sample.selected_values).any() for sample in samples):
        finite_values = _concatenate_finite_values(samples)
        magnitude = float(np.abs(finite_values).max(initial=0))
        event_size = abs(gain) if abs(gain) > _RELATIVE_TOLERANCE * magnitude else _compute_range_width(finite_values)
        value_range = _RATE_DIFFERENCE_RANGE if is_binary else None
        margins = differences.compute_margins(value_range, event_size, False, tail_probability, magnitude)
    else:
        margins = _combine_independent_margins(samples, is_binary, False, tail_probability)
    margins = np.maximum(margins, differences.compute_repeat_margin(tail_probability))
    return GainEstimate(gain, float(gain - margins[0]), float(gain + margins[1]))


def estimate_unpaired_gain(
    values: Float64Array,
    baseline_values: Float64Array,
    is_trained: bool,
    cluster_ids: tuple[Any, Any] = (None, None),
    is_success: bool = False,
) -> GainEstimate:
    """Estimate the difference in means of two independent samples of any sizes.

    `values` and `baseline_values` are indexed [repeat, episode]. `cluster_ids` has an entry for each. Those
    entries and `is_trained` are as in `estimate_mean`, and `is_success` is as in `is_binary_outcome`.
    """
    samples = list(map(_Sample.select, (values, baseline_values), (True, True), cluster_ids, strict=True))
    if not all(sample.mask.any() for sample in samples):
        return _MISSING_GAIN
    if any(np.isinf(sample.selected_values).any() for sample in samples):
        ranks, baseline_ranks = _rank_infinities(values, baseline_values)
        return _scale_to_infinity(estimate_unpaired_gain(ranks, baseline_ranks, is_trained, cluster_ids))
    gain = float(samples[0].selected_values.mean() - samples[1].selected_values.mean())
    is_binary = is_binary_outcome(np.append(values, baseline_values), is_success)
    margins = _combine_independent_margins(samples, is_binary, is_trained, TAIL_PROBABILITY)
    return GainEstimate(gain, float(gain - margins[0]), float(gain + margins[1]))


def _combine_independent_margins(
    samples: Sequence[_Sample], is_binary: bool, is_trained: bool, tail_probability: float
) -> Float64Array:
    """Return the margins of the difference of two means, by the method of variance estimates recovery (MOVER)."""
    finite_values = _concatenate_finite_values(samples)
    event_size = _compute_range_width(finite_values)
    rate_range = _NEGATED_RATE_RANGE if (finite_values < 0).any() else _RATE_RANGE
    margins, baseline_margins = (
        sample.compute_margins(rate_range if is_binary else None, event_size, is_trained, tail_probability)
        for sample in samples
    )
    return np.asarray(np.hypot(margins, baseline_margins[::-1]))


def _concatenate_finite_values(samples: Sequence[_Sample]) -> Float64Array:
    values = np.concatenate([sample.selected_values for sample in samples])
    return np.asarray(values[np.isfinite(values)])


def _compute_range_width(values: Float64Array) -> float:
    """Return the maximum minus the minimum of `values`, or infinity if there are no two different values."""
    return (float(np.ptp(values)) if len(values) else 0) or math.inf


def _rank_infinities(values: Float64Array, baseline_values: Float64Array) -> list[Float64Array]:
    """Replace -inf, finite values and inf by their ranks, scaled so that they range from 0 to 1. NaN is kept."""
    signs = [np.sign(sample_values) * np.isinf(sample_values) for sample_values in (values, baseline_values)]
    all_signs = np.append(*signs)
    return [(sign - np.nanmin(all_signs)) / (np.nanmax(all_signs) - np.nanmin(all_signs) or 1) for sign in signs]


def _scale_to_infinity(rate_gain: GainEstimate) -> GainEstimate:
    """Convert a gain in the rate of infinite outcomes to the gain in the outcome, which has the same sign."""
    gain = rate_gain.gain * math.inf if rate_gain.gain else 0.0
    return GainEstimate(
        gain, math.inf if rate_gain.ci_low > 0 else -math.inf, -math.inf if rate_gain.ci_high < 0 else math.inf
    )


def compute_finite_std(values: Float64Array) -> float:
    """Return the standard deviation of the finite `values`, or 0 if there are none."""
    finite_values = values[np.isfinite(values)]
    return float(finite_values.std()) if len(finite_values) else 0.0


def compute_standard_error(values: Float64Array, block_size: int = 1) -> tuple[float, int]:
    """Return the standard error of the mean of `values[mask]`, and its degrees of freedom.

    Each run of `block_size` consecutive values is one cluster. Fewer than two clusters give (NaN, 0).
    """
    cluster_ids = assign_block_clusters(values.shape, block_size)
    deviations = _Sample.select(values, cluster_ids=cluster_ids).compute_cluster_deviations()
    if (cluster_count := len(deviations)) < 2:
        return math.nan, 0
    scale = float(np.ptp(deviations))  # prevents overflow and underflow of the squares
    scaled_std = float((deviations / scale).std(ddof=1)) if scale else 0.0
    return scale * scaled_std / math.sqrt(cluster_count), cluster_count - 1
