"""Nearly orthogonal Latin hypercubes: permutations of each factor's values that minimize pairwise correlations."""

import numpy as np
from threadpoolctl import threadpool_limits

from ...bridge.protocol.step_data import Float64Array, IntArray

_TARGET_CORRELATION = 0.005  # stopping criterion; a design counts as nearly orthogonal up to 0.05
_RESTART_CORRELATION = 0.03  # above this, a small design restarts from new random permutations
_MAX_STARTS = 8
_MAX_SORT_PASSES = 4
_MAX_SWAP_ROUNDS = 200
_SWAP_SAMPLE_SIZE = 128  # points sampled per step in the search for the best swap


def compute_min_point_count(factor_count: int) -> int:
    """Return the smallest design size that allows both small correlations and a metamodel fit."""
    return max(2 * factor_count + 3, 17)


def find_orthogonal_permutations(rng: np.random.Generator, columns: Float64Array) -> IntArray:
    """Search for a permutation of each factor's values that makes the factors nearly uncorrelated.

    `columns` is indexed [factor, point], with each factor in ascending order. The result has the same shape, and
    contains indices into each factor's values.
    """
    centered_columns = columns - columns.mean(axis=1, keepdims=True)
    norms = np.sqrt((centered_columns**2).sum(axis=1, keepdims=True))
    normalized_columns = centered_columns / np.where(norms > 0, norms, 1)
    factor_count, point_count = columns.shape
    candidates = []
    with threadpool_limits(1):  # multithreading would change the order of floating-point sums
        for _ in range(_MAX_STARTS if point_count <= _SWAP_SAMPLE_SIZE else 1):
            permutations = rng.permuted(np.tile(np.arange(point_count, dtype=np.int32), (factor_count, 1)), axis=1)
            _sort_by_residuals(normalized_columns, permutations)
            _apply_greedy_swaps(rng, normalized_columns, permutations)
            design = np.take_along_axis(normalized_columns, permutations, 1)
            max_correlation = np.abs(_compute_correlations(design)).max(initial=0)
            candidates.append((max_correlation, permutations))
            if max_correlation <= _RESTART_CORRELATION:
                break
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _compute_correlations(design: Float64Array) -> Float64Array:
    """Return the correlation matrix of the normalized rows of `design`, with a zero diagonal."""
    matrix = design @ design.T
    np.fill_diagonal(matrix, 0)
    return matrix


def _sort_by_residuals(normalized_columns: Float64Array, permutations: IntArray) -> None:
    """Reorder each factor by its residuals against the other factors, updating `permutations` in place.

    This converges quickly, but stalls on tied values.
    """
    design = np.take_along_axis(normalized_columns, permutations, 1)
    for _ in range(_MAX_SORT_PASSES):
        if np.abs(_compute_correlations(design)).max(initial=0) <= _TARGET_CORRELATION:
            return
        for factor_index, column in enumerate(design):
            slopes = design @ column
            slopes[factor_index] = 0
            permutations[factor_index, np.argsort(column - slopes @ design, kind="stable")] = np.arange(len(column))
            design[factor_index] = normalized_columns[factor_index, permutations[factor_index]]


def _apply_greedy_swaps(rng: np.random.Generator, normalized_columns: Float64Array, permutations: IntArray) -> None:
    """Repeatedly swap the two values of a factor that most reduce its squared correlations, in place."""
    design = np.take_along_axis(normalized_columns, permutations, 1)
    point_count = design.shape[1]
    for _ in range(_MAX_SWAP_ROUNDS):
        correlations = _compute_correlations(design)
        has_swapped = False
        if np.abs(correlations).max(initial=0) <= _TARGET_CORRELATION:
            return
        for factor_index in np.flatnonzero(np.abs(correlations).max(axis=1) > _TARGET_CORRELATION / 2):
            row_indices = rng.choice(point_count, min(point_count, _SWAP_SAMPLE_SIZE), replace=False)
            column = design[factor_index, row_indices]
            other_columns = np.delete(design[:, row_indices], factor_index, axis=0)
            gradient = np.delete(design @ design[factor_index], factor_index) @ other_columns
            gram_matrix = other_columns.T @ other_columns
            squared_distances = np.add.outer(gram_matrix.diagonal(), gram_matrix.diagonal()) - 2 * gram_matrix
            differences = np.subtract.outer(column, column)
            cost_deltas = differences * (differences * squared_distances - 2 * np.subtract.outer(gradient, gradient))
            if cost_deltas.min() < -1e-12:
                swap_indices = row_indices[list(np.unravel_index(cost_deltas.argmin(), cost_deltas.shape))]
                design[factor_index, swap_indices] = design[factor_index, swap_indices[::-1]]
                permutations[factor_index, swap_indices] = permutations[factor_index, swap_indices[::-1]]
                has_swapped = True
        if not has_swapped:
            return
