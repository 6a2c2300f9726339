"""Estimation of Sobol indices from existing episodes, by fitting a metamodel to each outcome."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from ...bridge.protocol.step_data import Float64Array
from .basis import FactorBasis, FactorLevels
from .collinearity import detect_collinearity
from .design_points import DesignPoints
from .metamodel import fit_metamodel
from .sobol import SobolResult, compute_sobol_indices

MAX_FIT_POINTS = 40_000
_RELATIVE_TOLERANCE = 8 * np.finfo(float).eps  # an outcome with a smaller relative range counts as constant


class SobolAnalyzer:
    """The factor values of a set of episodes, preprocessed for the analysis of any of their outcomes.

    Args:
        factor_values: Each factor's value in each episode.
        max_point_count: The maximum number of distinct cases to fit.
        nonuniform_factors: The names of the factors that are sampled from a nonuniform distribution.

    Attributes:
        case_ids: Each episode's case index. Cases are numbered in pseudorandom order.
    """

    def __init__(
        self,
        factor_values: Mapping[str, NDArray[Any]],
        max_point_count: int = MAX_FIT_POINTS,
        nonuniform_factors: Container[str] = (),
    ) -> None:
        self._factor_names = list(factor_values)
        self._max_point_count = max_point_count
        self._factor_levels = [
            FactorLevels.from_column(column, name in nonuniform_factors) for name, column in factor_values.items()
        ]
        rng = np.random.default_rng(0)
        hashes = np.zeros(len(self._factor_levels[0].level_indices), np.uint64)
        # Sorting by hash groups equal cases and shuffles distinct ones, so any prefix is a random sample.
        for levels in self._factor_levels:
            hashes += rng.integers(2**64, size=256, dtype=np.uint64)[levels.level_indices]
            hashes = (hashes ^ (hashes >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        _, first_indices, self.case_ids = np.unique(hashes, return_index=True, return_inverse=True)
        self._case_level_indices = np.array([levels.level_indices[first_indices] for levels in self._factor_levels])
        self._thread_controller = ThreadpoolController()
        with self._thread_controller.limit(limits=1):  # multithreading would change the order of sums
            self._design_points = self._build_design_points(np.bincount(self.case_ids).astype(float))
            self._collinearity = detect_collinearity(self._design_points)

    @property
    def correlated_pairs(self) -> list[tuple[str, str, float]]:
        """The correlated pairs of factors, as (first name, second name, correlation), strongest first."""
        return [
            (self._factor_names[first], self._factor_names[second], correlation)
            for first, second, correlation in self._collinearity.correlated_pairs
        ]

    def _build_design_points(self, episode_counts: Float64Array) -> DesignPoints:
        """Build the design points of the cases with nonzero `episode_counts`, with zeros for the outcome."""
        bases = [
            FactorBasis(levels, np.bincount(level_indices, episode_counts).astype(float))
            for levels, level_indices in zip(self._factor_levels, self._case_level_indices, strict=True)
        ]
        rows = np.flatnonzero(episode_counts)[: self._max_point_count]
        return DesignPoints(bases, self._case_level_indices[:, rows], np.zeros(len(rows)), episode_counts[rows])

    def analyze_outcome(
        self, values: Float64Array, is_deterministic: bool = False, outcome_count: int = 1
    ) -> SobolResult:
        """Compute the Sobol indices of one outcome.

        Args:
            values: The outcome of each episode. NaN is ignored.
            is_deterministic: Whether the outcome is known to depend only on the factors, and not on the seed.
            outcome_count: The number of outcomes that are analyzed, for which the test for any effect is corrected.
        """
        if np.isinf(values).any():
            return SobolResult.create_empty("infinite", int(np.count_nonzero(~np.isnan(values))))
        is_finite = np.isfinite(values)
        values = values[is_finite] / 2  # halved, so that the range cannot overflow
        case_ids = self.case_ids[is_finite]
        if len(values) < 2:
            return SobolResult.create_empty("few", len(values))
        if np.ptp(values) <= _RELATIVE_TOLERANCE * np.abs(values).max():
            return SobolResult.create_empty("constant", len(values))
        values = (values - values.min()) / np.ptp(values)
        episode_counts = np.bincount(case_ids, minlength=self._case_level_indices.shape[1]).astype(float)
        rows = np.flatnonzero(episode_counts)[: self._max_point_count]
        training_values = values[case_ids <= rows[-1]]
        if not training_values.std():
            return SobolResult.create_empty("few", len(values))
        values = (values - training_values.mean()) / training_values.std()
        means = np.bincount(case_ids, values, len(episode_counts)) / np.maximum(episode_counts, 1)
        within_sums_of_squares = np.bincount(case_ids, (values - means[case_ids]) ** 2, len(episode_counts)).astype(
            float
        )
        with self._thread_controller.limit(limits=1):
            points = self._design_points if is_finite.all() else self._build_design_points(episode_counts)
            collinearity = self._collinearity if is_finite.all() else detect_collinearity(points)
            outcome_points = DesignPoints(points.bases, points.level_indices, means[rows], points.episode_counts)
            model = fit_metamodel(outcome_points, within_sums_of_squares[rows], is_deterministic, outcome_count)
            if model is None or model.prediction_mse >= 1:
                return SobolResult.create_empty("few" if model is None else "none", len(values))
            return compute_sobol_indices(self._factor_names, points.bases, model, collinearity, len(training_values))
