"""Diagnostics for the training budget and the number of repeats."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ...bridge.protocol.step_data import Float64Array
from ..statistics import GainEstimate, compute_standard_error

_TAIL_DIVISOR = 3  # The tail of a learning curve is the last third of its points.
_MIN_TAIL_POINTS = 4
# A run with fewer episodes has points of only a few episodes each. Its tail is its last half, and its initial level is
# the mean of its first quarter instead of its first point.
_SHORT_RUN_EPISODES = 400
# An improvement over the tail is negligible below the larger of these fractions: of the total improvement, and of the
# measure's standard deviation.
_TOLERANCE_OF_IMPROVEMENT = 0.1
_TOLERANCE_OF_STD = 0.04
_PLATEAU_TOLERANCE_FACTOR = 3  # For a plateau, the confidence interval must exclude this multiple of the tolerance.
_MAX_REPEATS = 100


class ConvergenceStatus(NamedTuple):
    """Whether a learning curve has reached a plateau.

    Attributes:
        state: "levelled" for a plateau, "rising" for a significant improvement, or "unknown" if inconclusive.
        tail_improvement: The change in the measure over the tail of training, signed so that higher is better. None
            if the curve has too few points or is not finite.
        total_improvement: The change over all of training.
    """

    state: Literal["levelled", "rising", "unknown"]
    tail_improvement: GainEstimate | None = None
    total_improvement: GainEstimate | None = None


class GainPrecision(NamedTuple):
    """The precision of an estimated gain.

    Attributes:
        is_significant: Whether the confidence interval excludes 0.
        dominant_noise_source: The source of variation that determines the width of the interval.
        required_repeat_count: The number of repeats at which the observed gain would be significant. None if it is
            already significant, or if the number exceeds `_MAX_REPEATS`.
    """

    is_significant: bool
    dominant_noise_source: Literal["repeats", "episodes"]
    required_repeat_count: int | None


def assess_convergence(
    learning_curves: list[dict[str, Any]], objective_sign: int, measure_std: float
) -> ConvergenceStatus:
    """Assess convergence by least-squares regression on the tail of each repeat's learning curve.

    Args:
        learning_curves: One curve for each repeat, with the lists `episodes` and `measure`.
        objective_sign: 1 if the measure is maximized, and -1 if it is minimized.
        measure_std: The standard deviation of the measure over the test episodes.
    """
    curves = []
    tails = []
    level_changes = []
    for curve in learning_curves:
        times = np.array(curve["episodes"], float)
        values = objective_sign * np.array(curve["measure"], float)
        is_short = times.max(initial=0) < _SHORT_RUN_EPISODES
        if len(values) < (_MIN_TAIL_POINTS if is_short else 2 * _MIN_TAIL_POINTS):
            return ConvergenceStatus("unknown")
        tail_length = max(len(values) // (2 if is_short else _TAIL_DIVISOR), _MIN_TAIL_POINTS)
        if not np.isfinite(tail := values[-tail_length:]).all():
            return ConvergenceStatus("unknown")
        finite_mask = np.isfinite(values)
        curves.append((times[finite_mask], values[finite_mask]))
        tails.append((times[-tail_length:], tail))
        level_changes.append(tail.mean() - values[finite_mask][: len(values) // 4 if is_short else 1].mean())
    estimate, total_estimate = _estimate_trend(tails), _estimate_trend(curves)
    tolerance = max(_TOLERANCE_OF_IMPROVEMENT * float(np.mean(level_changes)), _TOLERANCE_OF_STD * measure_std)
    if estimate.ci_low > 0 and estimate.gain > tolerance:
        return ConvergenceStatus("rising", estimate, total_estimate)
    is_plateau = estimate.ci_high <= _PLATEAU_TOLERANCE_FACTOR * tolerance
    return ConvergenceStatus("levelled" if is_plateau else "unknown", estimate, total_estimate)


def _estimate_trend(curves: list[tuple[Float64Array, Float64Array]]) -> GainEstimate:
    """Estimate the mean change from the start to the end of the least-squares lines of `curves`, (times, values)."""
    slopes = []
    slope_variance_sum = 0.0
    degrees_of_freedom = 0
    for raw_times, values in curves:
        deviations = values - values.mean()
        # Scaling the times to a range of 1 makes the slope equal to the change.
        times = (raw_times - raw_times.mean()) / np.ptp(raw_times)
        slopes.append((times * deviations).sum() / (times**2).sum())
        slope_variance_sum += ((deviations - slopes[-1] * times) ** 2).sum() / (len(times) - 2) / (times**2).sum()
        degrees_of_freedom += len(times) - 2
    mean_slope = float(np.mean(slopes))
    margin = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(slope_variance_sum) / len(curves)
    return GainEstimate(mean_slope, mean_slope - margin, mean_slope + margin)


def assess_precision(differences: Float64Array, gain: GainEstimate, block_size: int) -> GainPrecision:
    """Assess the precision of `gain`.

    Args:
        differences: The policy's measure minus the baseline's, indexed [repeat, episode].
        gain: The gain that was estimated from `differences`.
        block_size: The number of consecutive episodes that replicate one case.
    """
    is_significant = gain.ci_low > 0 or gain.ci_high < 0
    if not np.isfinite(differences).all():
        return GainPrecision(is_significant, "episodes", None)
    repeat_count = len(differences)
    episode_std = compute_standard_error(differences, block_size=block_size)[0] * math.sqrt(repeat_count)
    repeat_std = (
        compute_standard_error(differences.mean(axis=1))[0] * math.sqrt(repeat_count) if repeat_count > 1 else 0
    )
    candidate_counts = np.arange(max(repeat_count + 1, 3), _MAX_REPEATS + 1)
    scaled_margins = stdtrit(candidate_counts - 1, 0.975) * max(episode_std, repeat_std)
    sufficient_counts = candidate_counts[scaled_margins < abs(gain.gain) * np.sqrt(candidate_counts)]
    required_repeat_count = None if is_significant or not len(sufficient_counts) else int(sufficient_counts[0])
    is_repeat_noise_dominant = repeat_count > 1 and stdtrit(repeat_count - 1, 0.975) * repeat_std > 2 * episode_std
    return GainPrecision(is_significant, "repeats" if is_repeat_noise_dominant else "episodes", required_repeat_count)
