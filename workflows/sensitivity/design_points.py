"""The cases to which a metamodel is fitted, and the evaluation of its terms at them.

A term is a product of one basis function for each of a few factors. Every basis function has mean 0, so a term belongs
entirely to the interaction of its factors. Sobol indices therefore follow from the coefficients without sampling.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ...bridge.protocol.step_data import Float64Array
from .basis import FactorBasis, LevelIndexArray

Term = tuple[tuple[int, int], ...]
"""(factor index, basis function index) pairs, sorted by factor. The empty term is the intercept."""


class DesignPoints:
    """Distinct cases and their mean outcomes, weighted by episode count.

    Attributes:
        bases: The basis of each factor.
        level_indices: The level of each factor at each point, indexed [factor, point].
        outcome_means: The mean outcome of each point.
        episode_counts: The number of episodes of each point.
        weighted_outcomes: `outcome_means` multiplied by `sqrt_weights`, for weighted least squares.
    """

    def __init__(
        self,
        bases: Sequence[FactorBasis],
        level_indices: LevelIndexArray,
        outcome_means: Float64Array,
        episode_counts: Float64Array,
    ) -> None:
        self.bases = bases
        self.level_indices = level_indices
        self.outcome_means = outcome_means
        self.episode_counts = episode_counts
        self.point_count = len(outcome_means)
        self.sqrt_weights = np.sqrt(episode_counts)
        self.weighted_outcomes = self.sqrt_weights * outcome_means

    def select_points(self, indices: Any) -> DesignPoints:
        return DesignPoints(
            self.bases, self.level_indices[:, indices], self.outcome_means[indices], self.episode_counts[indices]
        )

    def evaluate_terms(self, terms: Sequence[Term]) -> Float64Array:
        """Return the values of `terms`, indexed [term, point] and multiplied by `sqrt_weights`."""
        columns = np.empty((len(terms), self.point_count))
        for column, term in zip(columns, terms, strict=True):
            column[:] = self.sqrt_weights
            for factor, function_index in term:
                column *= self.bases[factor].function_values[function_index].take(self._intp_level_indices[factor])
        return columns

    @cached_property
    def _intp_level_indices(self) -> Any:
        return self.level_indices.astype(np.intp)

    def sum_columns_by_level(self, columns: Float64Array) -> list[Float64Array]:
        """Sum `columns` over the points at each level. Returns one array per factor, indexed [level, column]."""
        return np.split(self._indicator_matrix @ np.ascontiguousarray(columns.T), self._level_offsets[1:-1])

    @cached_property
    def _level_offsets(self) -> Any:
        return np.cumsum([0, *(len(basis.level_weights) for basis in self.bases)])

    @cached_property
    def _indicator_matrix(self) -> Any:
        row_indices = (self.level_indices.T + self._level_offsets[:-1].astype(np.int32)).ravel()
        column_starts = np.arange(0, len(row_indices) + 1, len(self.bases), dtype=np.int32)
        return sparse.csc_array(
            (np.ones(len(row_indices)), row_indices, column_starts), (self._level_offsets[-1], self.point_count)
        )


def build_main_effect_terms(
    bases: Sequence[FactorBasis], max_degree: int, factor_indices: Iterable[int] | None = None
) -> list[Term]:
    """Return the single-factor terms of degree at most `max_degree` for `factor_indices` (default: all factors)."""
    selected_factors = range(len(bases)) if factor_indices is None else factor_indices
    return [
        ((factor, function_index),)
        for factor in selected_factors
        for function_index in bases[factor].get_low_order_indices(max_degree)
    ]
