"""Search for the linear condition that maximizes the total gain of the rows that it selects."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .split_kernels import compute_partial_correlations, find_best_input_split, find_best_threshold

FIXED_POINT_SCALE = 2**20
"""Gains are multiplied by this and rounded to integers, so that sums are exact and rounding errors break no ties."""

# The number of inputs tried as the next term of a sum.
_CANDIDATE_INPUT_COUNT = 4
# The standard deviations tried for that term, relative to that of the existing sum.
_RELATIVE_SLOPES = np.array([0.25, 0.5, 1, 2])
# Ordered by the size of the change, because the first wins a tie.
_WEIGHT_MULTIPLIERS = np.array([1, 0.98, 1.02, 0.94, 1.06, 0.85, 1.18, 0.68, 1.45])
_MAX_SUBSAMPLE_ROWS = 700
# The distance from the threshold, in standard deviations, within which rows determine the next term.
_KERNEL_BANDWIDTH = 0.7


class LinearClause(NamedTuple):
    """The condition that a weighted sum of standardized inputs is at most `threshold`."""

    input_indices: tuple[int, ...]
    weights: tuple[float, ...]
    threshold: float

    @property
    def complexity(self) -> int:
        """The description length: 1 for the first term and 2 for each additional term."""
        return 2 * len(self.input_indices) - 1

    def compute_sum(self, inputs: Any) -> Any:
        """Return the weighted sum for each row of `inputs`, which is indexed [input, row]."""
        weighted_sum = self.weights[0] * inputs[self.input_indices[0]]
        for index, weight in zip(self.input_indices[1:], self.weights[1:], strict=True):
            weighted_sum += weight * inputs[index]
        return weighted_sum

    def compute_mask(self, inputs: Any) -> Any:
        return self.compute_sum(inputs) <= self.threshold


def _select_best_sum(sums: Any, gains: Float64Array) -> int:
    """Return the index of the one of `sums`, indexed [sum, row], whose best split has the highest gain."""
    return find_best_threshold(sums, sums.argsort(axis=1), gains)[0]


class ClauseSearch:
    """A greedy search for clauses over standardized `inputs`, indexed [input, row].

    A clause's gain is reduced by `complexity_penalty` for each unit of its complexity. The inputs in
    `categorical_mask` are never terms of a sum.
    """

    def __init__(self, inputs: Float64Array, categorical_mask: Any, complexity_penalty: float) -> None:
        self.inputs = np.ascontiguousarray(inputs)
        self.complexity_penalty = complexity_penalty
        sorted_indices = inputs.argsort(axis=1, kind="stable")
        sorted_inputs = np.take_along_axis(inputs, sorted_indices, axis=1)
        self._sorted_indices = sorted_indices.astype(np.uint32, order="C")
        self._split_mask = np.ascontiguousarray(np.diff(sorted_inputs, append=sorted_inputs[:, -1:]) > 0)
        self._has_splits = bool(self._split_mask.any())
        self._categorical_mask = categorical_mask
        self._numeric_split_mask = self._split_mask & ~categorical_mask[:, None]
        self._numeric_input_count = int(self._numeric_split_mask.any(axis=1).sum())

    def find_best_clause(
        self, gains: Float64Array, max_terms: int, initial_clause: LinearClause | None = None
    ) -> tuple[LinearClause | None, float]:
        """Find the clause with the highest penalized gain.

        Args:
            gains: The integer-valued gain of selecting each row.
            max_terms: The maximum number of terms in the clause's sum.
            initial_clause: A clause that is also a candidate, and a starting point for others.

        Returns:
            The clause, or None if selecting all rows is best, and its penalized gain.
        """
        row_indices = np.flatnonzero(gains != 0)
        nonzero_gains = gains[row_indices]
        total_gain = float(nonzero_gains.sum())
        positive_gain = float(np.maximum(nonzero_gains, 0).sum())
        if len(row_indices) < 2 or not self._has_splits or positive_gain - total_gain <= self.complexity_penalty:
            return None, total_gain

        def optimize_threshold(clause: LinearClause) -> tuple[LinearClause, float]:
            """Return `clause` with its best threshold, and the resulting gain."""
            sums = clause.compute_sum(self.inputs).take(row_indices)[None]
            _, threshold, split_gain = find_best_threshold(sums, sums.argsort(axis=1), nonzero_gains)
            return clause._replace(threshold=threshold), split_gain

        @cache
        def get_subsample() -> tuple[Float64Array, Float64Array]:
            sample_indices = row_indices[:: math.ceil(len(row_indices) / _MAX_SUBSAMPLE_ROWS)]
            return self.inputs.take(sample_indices, axis=1), gains[sample_indices]

        def find_single_input_clause(split_mask: Any) -> tuple[LinearClause, float]:
            input_index, weight = find_best_input_split(self._sorted_indices, split_mask, gains.astype(np.int64))
            return optimize_threshold(LinearClause((input_index,), (weight,), 0.0))

        candidates = [find_single_input_clause(self._split_mask)]
        if initial_clause and len(initial_clause.input_indices) > 1:
            candidates += [
                optimize_threshold(_optimize_weights(initial_clause, *get_subsample())),
                optimize_threshold(_drop_weakest_term(initial_clause)),
            ]
        clause = candidates[0][0]
        max_terms = min(max_terms, self._numeric_input_count)
        if max_terms > 1 and self._categorical_mask[clause.input_indices[0]]:
            clause = find_single_input_clause(self._numeric_split_mask)[0]
        for _ in range(max_terms - 1):
            if positive_gain - max(split_gain for _, split_gain in candidates) <= 2 * self.complexity_penalty:
                break
            candidates.append(optimize_threshold(_add_best_term(clause, self._categorical_mask, *get_subsample())))
            clause = candidates[-1][0]
        if initial_clause:
            candidates.insert(0, (initial_clause, float((gains * initial_clause.compute_mask(self.inputs)).sum())))
        penalized_candidates = [
            (None, total_gain),
            *((clause, split_gain - self.complexity_penalty * clause.complexity) for clause, split_gain in candidates),
        ]
        return max(penalized_candidates, key=lambda candidate: candidate[1])


def _add_best_term(clause: LinearClause, categorical_mask: Any, inputs: Any, gains: Float64Array) -> LinearClause:
    """Extend `clause` by the best of the numeric inputs that are most correlated with `gains` near its threshold."""
    weighted_sum = clause.compute_sum(inputs)
    std = weighted_sum.std() or 1.0
    kernel_weights = 1 / (1 + ((weighted_sum - clause.threshold) / (_KERNEL_BANDWIDTH * std)) ** 2) ** 2
    row_weights = kernel_weights * np.abs(gains)
    row_weights /= row_weights.sum()
    centered_sum = weighted_sum - (weighted_sum * row_weights).sum()
    correlations = np.empty(len(inputs))
    compute_partial_correlations(inputs, centered_sum, row_weights, gains, correlations)
    candidate_indices = [
        int(input_index)
        for input_index in np.argsort(-np.abs(correlations), kind="stable")
        if input_index not in clause.input_indices and not categorical_mask[input_index]
    ][:_CANDIDATE_INPUT_COUNT]
    candidate_inputs = inputs[candidate_indices]
    candidate_stds = candidate_inputs.std(axis=1)
    unit_slopes = -np.copysign(std / np.where(candidate_stds > 0, candidate_stds, 1), correlations[candidate_indices])
    slopes = unit_slopes[:, None] * _RELATIVE_SLOPES
    candidate_sums = weighted_sum + slopes[:, :, None] * candidate_inputs[:, None]
    best_index = _select_best_sum(candidate_sums.reshape(slopes.size, -1), gains)
    input_index = candidate_indices[best_index // len(_RELATIVE_SLOPES)]
    slope = float(slopes.flat[best_index])
    extended_clause = LinearClause((*clause.input_indices, input_index), (*clause.weights, slope), 0.0)
    return _optimize_weights(extended_clause, inputs, gains)


def _drop_weakest_term(clause: LinearClause) -> LinearClause:
    """Return `clause` without the term of smallest absolute weight, and with a threshold of 0."""
    term_index = int(np.abs(clause.weights).argmin())
    return LinearClause(
        clause.input_indices[:term_index] + clause.input_indices[term_index + 1 :],
        clause.weights[:term_index] + clause.weights[term_index + 1 :],
        0.0,
    )


def _optimize_weights(clause: LinearClause, inputs: Any, gains: Float64Array) -> LinearClause:
    """Run one pass of coordinate search on the weights. Only ratios matter, so the first of two weights is fixed."""
    for term_index in range(len(clause.input_indices) - 1, 0 if len(clause.input_indices) == 2 else -1, -1):
        weights = list(clause.weights)
        sum_deltas = (_WEIGHT_MULTIPLIERS[:, None] - 1) * weights[term_index] * inputs[clause.input_indices[term_index]]
        best_index = _select_best_sum(clause.compute_sum(inputs) + sum_deltas, gains)
        weights[term_index] *= float(_WEIGHT_MULTIPLIERS[best_index])
        clause = clause._replace(weights=tuple(weights))
    return clause
