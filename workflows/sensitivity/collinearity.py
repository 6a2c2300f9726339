"""Detection of correlated factors, which can arise in a user's design table or when an outcome is partly missing."""

import math
from typing import NamedTuple

import numpy as np

from ...bridge.protocol.step_data import BoolArray
from .design_points import DesignPoints, build_main_effect_terms

_MIN_CORRELATION = 0.3  # weaker correlations are never reported
_STRONG_CORRELATION = 0.9  # stronger correlations are reported for any sample size
_COLLINEAR_R_SQUARED = 0.95  # a factor is collinear if the others explain this fraction of its variance
_MAX_POINTS = 4000
_MAX_CHOICES = 12


class Collinearity(NamedTuple):
    """The dependencies between factors, which are identified by index.

    Attributes:
        correlated_pairs: (first factor, second factor, correlation), strongest first.
        collinear_factor_indices: The factors for which R^2 against other factors exceeds `_COLLINEAR_R_SQUARED`.
    """

    correlated_pairs: list[tuple[int, int, float]]
    collinear_factor_indices: list[int]

    def find_confounded_factors(self, is_significant: BoolArray) -> list[int]:
        """Return the collinear factors, and those of strongly correlated pairs in which neither `is_significant`."""
        correlated_factors = {
            factor
            for *pair, correlation in self.correlated_pairs
            if abs(correlation) >= _STRONG_CORRELATION and not is_significant[pair].any()
            for factor in pair
        }
        return sorted(correlated_factors.union(self.collinear_factor_indices))


def detect_collinearity(points: DesignPoints) -> Collinearity:
    """Find correlated and collinear factors, from pairwise correlations and variance inflation factors.

    Quadratic terms are included, because one factor may depend on the magnitude of another.
    """
    points = points.select_points(slice(_MAX_POINTS))
    terms = [term for term in build_main_effect_terms(points.bases, 2) if term[0][1] < _MAX_CHOICES]
    factors = np.array([term[0][0] for term in terms], int)
    is_linear = np.array([term[0][1] == 0 or not points.bases[term[0][0]].is_numeric for term in terms], bool)
    columns = points.evaluate_terms(terms)
    columns -= np.outer(columns @ points.sqrt_weights / points.episode_counts.sum(), points.sqrt_weights)
    columns /= np.maximum(np.linalg.norm(columns, axis=1, keepdims=True), 1e-100)
    correlations = columns @ columns.T
    threshold = min(max(_MIN_CORRELATION, 4 / math.sqrt(points.point_count)), _STRONG_CORRELATION)
    is_correlated = (
        (np.abs(correlations) >= threshold) & (factors[:, None] < factors) & (is_linear[:, None] | is_linear)
    )
    max_correlations: dict[tuple[int, int], float] = {}
    term_pairs = sorted(np.argwhere(is_correlated).tolist(), key=lambda pair: -abs(correlations[pair[0], pair[1]]))
    for row, column in term_pairs:
        factor_pair = (int(factors[row]), int(factors[column]))
        max_correlations.setdefault(factor_pair, round(float(correlations[row, column]), 2))
    collinear_factors = {
        factor
        for pair, correlation in max_correlations.items()
        if correlation**2 > _COLLINEAR_R_SQUARED
        for factor in pair
    }
    if 2 * is_linear.sum() <= points.point_count:  # with fewer points, the others fit any factor by chance
        linear_correlations = correlations[np.ix_(is_linear, is_linear)]
        variance_inflation = np.linalg.inv(linear_correlations + 1e-9 * np.eye(len(linear_correlations))).diagonal()
        linear_factors = factors[is_linear]
        linear_bases = [points.bases[factor] for factor in linear_factors]
        is_scalar = np.array([basis.is_numeric or basis.level_count == 2 for basis in linear_bases], bool)
        is_inflated = variance_inflation > 1 / (1 - _COLLINEAR_R_SQUARED)
        collinear_factors |= set(linear_factors[is_inflated & is_scalar].tolist())
    correlated_pairs = [(*pair, correlation) for pair, correlation in max_correlations.items()]
    return Collinearity(correlated_pairs, sorted(collinear_factors))
