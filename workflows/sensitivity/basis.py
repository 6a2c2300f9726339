"""Discretization of a factor into at most 256 levels, and basis functions of its effect over those levels."""

import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array

LevelIndexArray = NDArray[np.uint8]

_MAX_LEVELS = 256  # discretizing a smooth effect to 256 levels loses about 1e-4 of its variance
_MAX_DEGREE = 24
_MAX_POWER = 2  # of the value of a nonuniform factor
_KNOT_COUNT = 64  # knots of hinge functions, and of the step functions used in screening
_MAX_RANK_DEVIATION = 0.4  # polynomials are ill-conditioned if positions deviate more from their scaled ranks
# Each penalty is twice the logarithm of the effective number of independent functions in the family.
_STEP_PENALTY = 7.0
_HINGE_PENALTY = 6.0


def is_numeric(column: NDArray[Any]) -> bool:
    return column.dtype.kind in "iuf"


class FactorLevels(NamedTuple):
    """A discretized factor.

    Attributes:
        level_indices: Each episode's level index.
        positions: Each level's position in [0, 1], or None for a categorical factor.
        linear_positions: For a nonuniform factor, each level's value scaled linearly to [0, 1].
        tail_weight: For a nonuniform factor, the fraction of the episodes that one extreme case has.
    """

    level_indices: LevelIndexArray
    positions: Float64Array | None
    linear_positions: Float64Array | None = None
    tail_weight: float = 0

    @classmethod
    def from_column(cls, column: NDArray[Any], is_nonuniform: bool = False) -> Self:
        """Discretize `column`, merging numbers by quantile and the rarest categories into one level.

        If `is_nonuniform`, `column` is a sample of a distribution. Its sparse tails can cause much of an outcome's
        variance, so a level is limited in width as well as in probability.
        """
        values, value_indices, counts = np.unique(column, return_inverse=True, return_counts=True)
        if not is_numeric(column):
            frequency_ranks = np.argsort(np.argsort(-counts, kind="stable"))
            return cls(np.minimum(frequency_ranks, _MAX_LEVELS - 1).astype(np.uint8)[value_indices], None)
        ranks = (counts.cumsum() - counts / 2) / len(column)
        linear_positions = _normalize_sorted_values(values / 2)  # halved, so that the range cannot overflow
        level_indices = np.arange(len(values))
        if len(values) > _MAX_LEVELS:
            coordinates = (ranks + linear_positions) / 2 if is_nonuniform else ranks
            level_indices = np.unique((coordinates * _MAX_LEVELS).astype(int), return_inverse=True)[1]

        def average_by_level(positions: Float64Array) -> Float64Array:
            return np.bincount(level_indices, positions * counts) / np.bincount(level_indices, counts)

        episode_levels = level_indices.astype(np.uint8)[value_indices]
        if not is_nonuniform:
            return cls(episode_levels, average_by_level(_compute_positions(values, ranks)))
        # Polynomials in the value itself would diverge between the few cases of a tail.
        return cls(
            episode_levels, average_by_level(ranks), average_by_level(linear_positions), counts.min() / len(column)
        )


def _compute_positions(values: NDArray[Any], ranks: Float64Array) -> Float64Array:
    """Scale sorted `values` to [0, 1]: linearly or logarithmically if that is near uniform, else by rank."""
    ranks = _normalize_sorted_values(ranks)
    linear = values.astype(np.float64) / 2  # halved, so that the range cannot overflow
    candidates = [
        _normalize_sorted_values(candidate) for candidate in ([linear, np.log(linear)] if linear[0] > 0 else [linear])
    ]
    best = min(candidates, key=lambda candidate: np.abs(candidate - ranks).max())
    return best if np.abs(best - ranks).max() < _MAX_RANK_DEVIATION and (np.diff(best) > 0).all() else ranks


def _normalize_sorted_values(sorted_values: Float64Array) -> Float64Array:
    """Apply min-max normalization, which maps `sorted_values` to [0, 1]."""
    return np.asarray((sorted_values - sorted_values[0]) / ((sorted_values[-1] - sorted_values[0]) or 1))


class FactorBasis:
    """The basis functions of one factor, each with mean 0 and variance 1 over the episodes.

    A numeric factor has orthogonal polynomials, step functions and hinge functions. A categorical factor has an
    indicator function per level. For a nonuniform factor, these are functions of its rank, which fit an unbounded
    effect poorly in the tails, so the first two powers of its value are added.

    Args:
        levels: The discretized factor.
        episode_counts: The number of episodes at each level.

    Attributes:
        level_weights: The fraction of the episodes at each level.
        function_values: The value of each basis function, indexed [function, level].
        penalties: Each function's selection penalty as a chi-square, which corrects for multiple comparisons.
        family_index_ranges: The index range in `function_values` of each type of function.
        screening_indices: For each family, the subset of functions used to screen candidate terms.
        coordinates: Each level's coordinate for distances: its position, or the index of a category.
        power_indices: The index range in `function_values` of the powers of a nonuniform factor's value.
        tail_weight: See `FactorLevels`.
    """

    def __init__(self, levels: FactorLevels, episode_counts: Float64Array) -> None:
        positions = levels.positions
        self.tail_weight = levels.tail_weight
        self.power_indices = range(0)
        observed_levels = np.flatnonzero(episode_counts)
        self.level_count = level_count = len(observed_levels)
        self.level_weights = episode_counts / episode_counts.sum()
        self.is_numeric = positions is not None
        self.coordinates: Float64Array = np.arange(len(episode_counts), dtype=float) if positions is None else positions
        families: list[tuple[Float64Array, Any]]
        if positions is None:
            indicator_count = level_count if level_count > 2 else level_count - 1
            families = [(np.eye(level_count)[:indicator_count], 2 * math.log(max(level_count - 1, 1)))]
        else:
            families = _build_numeric_basis(
                _normalize_sorted_values(positions[observed_levels]), self.level_weights[observed_levels]
            )
            if levels.linear_positions is not None and level_count > 2:
                function_count = sum(len(rows) for rows, _ in families)
                self.power_indices = range(function_count, function_count + _MAX_POWER)
                linear_positions = _normalize_sorted_values(levels.linear_positions[observed_levels])
                families.append(_build_polynomials(linear_positions, self.level_weights[observed_levels], _MAX_POWER))
        self.function_values = np.zeros((sum(len(rows) for rows, _ in families), len(episode_counts)))
        self.function_values[:, observed_levels] = _standardize_rows(
            np.concatenate([rows for rows, _ in families]), self.level_weights[observed_levels]
        )
        self.penalties = np.concatenate([np.broadcast_to(penalty, len(rows)) for rows, penalty in families])
        offsets = np.cumsum([0, *(len(rows) for rows, _ in families)]).tolist()
        self.family_index_ranges = [range(start, end) for start, end in itertools.pairwise(offsets) if end > start]
        self.screening_indices = [
            np.array(family[:: max(len(family) // _KNOT_COUNT, 1) if self.is_numeric else 1])
            for family in self.family_index_ranges
        ]

    def get_low_order_indices(self, max_degree: int) -> range:
        """Return the indices of the polynomials up to `max_degree`, or of a categorical factor's full basis."""
        return range(min(max_degree, self.level_count - 1) if self.is_numeric else self.level_count - 1)

    @property
    def spanning_indices(self) -> range:
        """The indices of a set of functions that spans every possible effect of the factor."""
        if self.is_numeric and self.level_count > _MAX_DEGREE + 1:
            return self.family_index_ranges[1]
        return range(self.level_count - 1)

    def get_adjacent_knot_indices(self, function_index: int) -> list[int]:
        """Return the indices of the step or hinge functions whose knots are near that of `function_index`."""
        if not self.is_numeric or function_index in self.family_index_ranges[0] or function_index in self.power_indices:
            return []
        family = next(family for family in self.family_index_ranges if function_index in family)
        return [function_index + offset for offset in (-4, -2, -1, 1, 2, 4) if function_index + offset in family]


def _build_polynomials(positions: Float64Array, weights: Float64Array, max_degree: int) -> tuple[Float64Array, Any]:
    """Return (function values, penalties) for the polynomials in `positions` that are orthonormal under `weights`."""
    sqrt_weights = np.sqrt(weights)[:, None]
    legendre = np.polynomial.legendre.legvander(2 * positions - 1, max_degree)
    polynomials = (np.linalg.qr(sqrt_weights * legendre)[0] / sqrt_weights).T[1:]
    return polynomials, 2.5 * np.log(np.arange(1, max_degree + 1))


def _build_numeric_basis(positions: Float64Array, weights: Float64Array) -> list[tuple[Float64Array, Any]]:
    """Return (function values, penalties) for the polynomial, step and hinge families over `positions`."""
    level_count = len(positions)
    families = [_build_polynomials(positions, weights, min(_MAX_DEGREE, level_count - 1))]
    if level_count > 2:
        families.append((1 - np.tri(level_count)[:-1], min(_STEP_PENALTY, 1 + 2 * math.log(level_count))))
    if level_count > 4:
        knots = positions[1:-1] if level_count <= _KNOT_COUNT else np.arange(1, _KNOT_COUNT) / _KNOT_COUNT
        families.append((np.abs(positions - knots[:, None]), _HINGE_PENALTY))
    return families


def _standardize_rows(rows: Float64Array, weights: Float64Array) -> Float64Array:
    centered = rows - (rows @ weights)[:, None]
    return np.asarray(centered / np.sqrt(centered**2 @ weights)[:, None])
