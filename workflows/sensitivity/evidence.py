"""A test of whether a metamodel found any effect, which does not assume normally distributed noise."""

import math

import numpy as np
from scipy.special import gammaln, ndtri

from ...bridge.protocol.step_data import Float64Array
from .design_points import DesignPoints
from .term_selection import TermSelection

_MIN_RESIDUAL_FRACTION = 1e-12  # of the variance; a smaller residual is rounding error


def compute_robust_evidence(points: DesignPoints, selection: TermSelection) -> float:
    """Return the evidence for the terms of `selection`, as a chi-square statistic net of their penalties.

    Least squares finds strong evidence in skewed noise, by fitting a few outliers. That evidence therefore counts only
    as far as one of two statistics confirms it, neither of which an outlier can increase.
    """
    if not selection.terms:
        return 0
    predictions = selection.coefficients @ points.evaluate_terms([(), *selection.terms]) / points.sqrt_weights
    degrees_of_freedom = points.point_count - len(selection.coefficients)
    chi_square = max(
        _compute_rank_chi_square(points.outcome_means, predictions, degrees_of_freedom),
        _compute_quartile_chi_square(points.outcome_means, predictions, degrees_of_freedom),
    )
    return min(selection.penalized_chi_square, chi_square - selection.penalty)


def _compute_rank_chi_square(values: Float64Array, predictions: Float64Array, degrees_of_freedom: int) -> float:
    """Return the likelihood-ratio statistic of the correlation of van der Waerden's normal scores."""
    (scores, tie_counts), (predicted_scores, _) = map(_compute_normal_scores, (values, predictions))
    if not (np.ptp(scores) and np.ptp(predicted_scores)):
        return 0
    explained_fraction = max(np.corrcoef(scores, predicted_scores)[0, 1], 0) ** 2
    # A perfect fit is one of the distinct permutations of `values`, which are few if most values are tied.
    log_permutation_count = gammaln(len(values) + 1) - gammaln(tie_counts + 1).sum()
    chi_square = -degrees_of_freedom * math.log(max(1 - explained_fraction, _MIN_RESIDUAL_FRACTION))
    return float(min(chi_square, 2 * log_permutation_count * math.sqrt(explained_fraction)))


def _compute_quartile_chi_square(values: Float64Array, predictions: Float64Array, degrees_of_freedom: int) -> float:
    """Return the likelihood-ratio statistic with the total variance estimated from the quartile nearer the median.

    Ranks cannot show that a fit to a few points is nearly exact, but this statistic can.
    """
    robust_std = np.diff(np.quantile(values, [0.25, 0.5, 0.75], method="lower")).min() / ndtri(0.75)
    residual_variance = max(np.mean((values - predictions) ** 2), _MIN_RESIDUAL_FRACTION * values.var())
    return degrees_of_freedom * math.log(max(robust_std**2 / residual_variance, 1))


def _compute_normal_scores(values: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the normal quantile of each value's midrank, and the count of each distinct value."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    midranks = counts.cumsum() - (counts - 1) / 2
    return ndtri(midranks / (len(values) + 1))[indices], counts.astype(float)
