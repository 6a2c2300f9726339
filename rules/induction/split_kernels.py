"""Compiled inner loops of the clause search. Gains are integer-valued, so their sums are exact."""

import math
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...compiled.jit import compile_kernel

# A standardized input whose residual has a smaller standard deviation adds no information to a sum.
_MIN_RESIDUAL_STD = 1e-6


@compile_kernel
def find_best_input_split(sorted_indices: Any, split_mask: Any, gains: Any) -> tuple[int, float]:
    """Find the single-input split with the highest gain on one of its sides.

    Args:
        sorted_indices: The row indices sorted by each input, indexed [input, position].
        split_mask: Whether a split is valid after each of those positions.
        gains: The integer gain of each row.

    Returns:
        The input's index, and a weight of 1 if the selected rows are below the split or -1 if they are above it.
    """
    total_gain = gains.sum()
    sentinel = 1 << 62
    max_gain = -sentinel
    min_gain = sentinel
    max_gain_index = 0
    min_gain_index = 0
    for input_index in range(len(sorted_indices)):
        cumulative_gain, input_max_gain, input_min_gain = 0, -sentinel, sentinel
        for position in range(sorted_indices.shape[1]):
            cumulative_gain += gains[sorted_indices[input_index, position]]
            invalid_split_penalty = 0 if split_mask[input_index, position] else sentinel
            input_max_gain = max(input_max_gain, cumulative_gain - invalid_split_penalty)
            input_min_gain = min(input_min_gain, cumulative_gain + invalid_split_penalty)
        if input_max_gain > max_gain:
            max_gain, max_gain_index = input_max_gain, input_index
        if input_min_gain < min_gain:
            min_gain, min_gain_index = input_min_gain, input_index
    return (max_gain_index, 1.0) if max_gain >= total_gain - min_gain else (min_gain_index, -1.0)


@compile_kernel
def find_best_threshold(sums: Float64Array, sorted_indices: Any, gains: Float64Array) -> tuple[int, float, float]:
    """Find the sum and threshold that maximize the gain of the rows at or below the threshold.

    Args:
        sums: The candidate sums, indexed [sum, row].
        sorted_indices: The row indices that sort each sum.
        gains: The gain of each row.

    Returns:
        The sum's index, the threshold, which is midway between two distinct adjacent values, and the gain.
    """
    best_index, best_position, best_gain = 0, 0, -math.inf
    for sum_index in range(len(sums)):
        cumulative_gain = 0.0
        values = sums[sum_index]
        row_indices = sorted_indices[sum_index]
        for position in range(len(row_indices) - 1):
            cumulative_gain += gains[np.uint32(row_indices[position])]
            if cumulative_gain > best_gain and values[row_indices[position + 1]] > values[row_indices[position]]:
                best_index = sum_index
                best_position = position
                best_gain = cumulative_gain
    value_below = sums[best_index, sorted_indices[best_index, best_position]]
    value_above = sums[best_index, sorted_indices[best_index, best_position + 1]]
    return best_index, (value_below + value_above) / 2, best_gain


@compile_kernel
def compute_partial_correlations(
    inputs: Float64Array,
    covariate: Float64Array,
    row_weights: Float64Array,
    gains: Float64Array,
    correlations: Float64Array,
) -> None:
    """Fill `correlations` with each input's partial correlation with the sign of `gains`, up to a common factor.

    `inputs` is indexed [input, row]. The centered `covariate` is regressed out, and `row_weights` sum to 1.
    """
    covariate_variance = 0.0
    for row in range(len(row_weights)):
        covariate_variance += covariate[row] ** 2 * row_weights[row]
    for input_index in range(len(inputs)):
        values = inputs[input_index]
        mean = 0.0
        slope = 0.0
        residual_variance = 0.0
        covariance = 0.0
        for row in range(len(row_weights)):
            mean += values[row] * row_weights[row]
            slope += values[row] * covariate[row] * row_weights[row]
        slope /= covariate_variance if covariate_variance else 1.0
        for row in range(len(row_weights)):
            residual = values[row] - mean - covariate[row] * slope
            residual_variance += residual * residual * row_weights[row]
            covariance += residual * math.copysign(row_weights[row], gains[row])
        residual_std = math.sqrt(residual_variance)
        correlations[input_index] = covariance / residual_std if residual_std > _MIN_RESIDUAL_STD else 0.0
