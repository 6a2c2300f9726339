"""Estimation of lack of fit without replications: it is correlated between nearby points, whereas noise is not."""

import math

import numpy as np
from scipy.spatial import KDTree

from ...bridge.protocol.step_data import Float64Array
from .design_points import DesignPoints
from .term_selection import TermSelection

_MIN_RELATIVE_WEIGHT = 0.02  # a factor counts in distances if its weight exceeds this fraction of the largest
_MAX_ACTIVE_FACTORS = 6
_MAX_POINTS = 3000
_NEIGHBOR_COUNT = 4
_Z_THRESHOLD = 2.5  # standard errors, for a single test
_MULTIPLE_TEST_Z_THRESHOLD = 4.0  # standard errors, for one test per factor
_MAX_EXTRAPOLATION_RATIO = 3.0  # limits the covariance at distance 0, relative to the nearest neighbor's


def estimate_marginal_lack_of_fit(points: DesignPoints, residuals: Float64Array) -> Float64Array:
    """Return, per factor, the lag-1 autocovariance of `residuals` sorted by it, or 0 if not significant."""
    covariances = np.zeros(len(points.bases))
    for factor, level_indices in enumerate(points.level_indices):
        sorted_residuals = residuals[np.argsort(level_indices, kind="stable")]
        products = sorted_residuals[1:] * sorted_residuals[:-1]
        if products.mean() > _MULTIPLE_TEST_Z_THRESHOLD * products.std() / math.sqrt(len(products)):
            covariances[factor] = products.mean()
    return covariances


def estimate_joint_lack_of_fit(points: DesignPoints, selection: TermSelection, residuals: Float64Array) -> float:
    """Extrapolate the covariance of `residuals` between nearest neighbors to distance 0.

    Returns 0 if the covariance with the nearest neighbor is not significant.
    """
    weights = np.zeros(len(points.bases))
    for term, coefficient in zip(selection.terms, selection.coefficients[1:], strict=True):
        weights[[factor for factor, _ in term]] += coefficient**2
    active_factors = [
        candidate
        for candidate in np.argsort(-weights, kind="stable")[:_MAX_ACTIVE_FACTORS]
        if weights[candidate] > _MIN_RELATIVE_WEIGHT * weights.max()
    ]
    coordinates = np.array(
        [points.bases[factor_index].coordinates[points.level_indices[factor_index]] for factor_index in active_factors]
    ).T
    # Without jitter, coincident points would all share one neighbor and slow down the search.
    coordinates += np.random.default_rng(0).random(coordinates.shape) * 1e-6
    neighbor_ranks = list(range(2, _NEIGHBOR_COUNT + 2))  # rank 1 is the point itself
    distances, neighbor_indices = KDTree(coordinates).query(coordinates[:_MAX_POINTS], neighbor_ranks)
    products = residuals[:_MAX_POINTS, None] * residuals[neighbor_indices]
    covariances = products.mean(axis=0)
    mean_distances = distances.mean(axis=0)
    if covariances[0] <= _Z_THRESHOLD * products[:, 0].std() * math.sqrt(2 / len(products)):  # many pairs count twice
        return 0
    intercept = np.polyfit(mean_distances, covariances, 1)[1]
    return float(np.clip(intercept, covariances[0], _MAX_EXTRAPOLATION_RATIO * covariances[0]))
