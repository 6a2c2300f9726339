"""Validity interval analysis (Abbass and Barlow, section 6.2), which proves ranges for a network's units.

Linear programs tighten each range, forwards and backwards. The solver's optimum is never used directly: each bound is
recomputed from the dual multipliers, which give a valid bound whatever their values, and is then widened by the
rounding error.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from ..bridge.protocol.step_data import Float64Array

_FLOAT64_TOLERANCE = 1e-12
# Status codes of `scipy.optimize.linprog`.
_STATUS_OPTIMAL = 0
_STATUS_INFEASIBLE = 2


class LayerWeights(NamedTuple):
    """A network's weights. Each row ends with its bias.

    Attributes:
        hidden_weights: The hidden units' weights on the inputs.
        output_weights: The output units' weights on the inputs and then the hidden units.
        rounding_error: A bound on the run-time error of a sigmoid, and on that of a preactivation relative to the sum
            of the magnitudes of its terms.
    """

    hidden_weights: Float64Array
    output_weights: Float64Array
    rounding_error: float = _FLOAT64_TOLERANCE


class ValidityIntervals(NamedTuple):
    """Proven ranges of the inputs and of the output units' preactivations, each indexed [unit, low or high]."""

    input_bounds: Float64Array
    preactivation_bounds: Float64Array


def _compute_lower_bound(
    cost: Float64Array, constraint_matrix: Float64Array, constraint_bounds: Float64Array, box: Float64Array
) -> float:
    """Return a lower bound of `cost @ z` for z in `box` with `constraint_matrix @ z <= constraint_bounds`.

    The bound is infinite if the constraints are proven infeasible.
    """
    multipliers = np.zeros(len(constraint_matrix))
    optimal_vertex = np.where(np.where(cost != 0, cost, constraint_matrix.sum(axis=0)) > 0, box[:, 0], box[:, 1])
    # If the best vertex of the box is feasible, it is the optimum and no solver is needed.
    if (constraint_matrix @ optimal_vertex > constraint_bounds).any():
        from scipy.optimize import linprog

        solution = linprog(cost, constraint_matrix, constraint_bounds, bounds=box)
        if solution.status == _STATUS_INFEASIBLE and _is_provably_infeasible(constraint_matrix, constraint_bounds, box):
            return math.inf
        if solution.status == _STATUS_OPTIMAL:
            multipliers = -solution.ineqlin.marginals
    return _compute_dual_bound(cost, constraint_matrix, constraint_bounds, box, multipliers)


def _is_provably_infeasible(
    constraint_matrix: Float64Array, constraint_bounds: Float64Array, box: Float64Array
) -> bool:
    """Minimize the constraint violation within `box`, and return whether the dual multipliers prove it positive."""
    from scipy.optimize import linprog

    zero_cost = np.zeros(len(box))
    solution = linprog(
        np.append(zero_cost, 1),
        np.column_stack([constraint_matrix, -np.ones(len(constraint_matrix))]),
        constraint_bounds,
        bounds=np.vstack([box, [0, math.inf]]),
    )
    if solution.status != _STATUS_OPTIMAL:
        return False
    return _compute_dual_bound(zero_cost, constraint_matrix, constraint_bounds, box, -solution.ineqlin.marginals) > 0


def _compute_dual_bound(
    cost: Float64Array,
    constraint_matrix: Float64Array,
    constraint_bounds: Float64Array,
    box: Float64Array,
    multipliers: Float64Array,
) -> float:
    """Return the Lagrangian dual bound of `cost @ z` for `multipliers`, lowered by a bound on its rounding error."""
    multipliers = multipliers.clip(0)
    reduced_costs = cost + multipliers @ constraint_matrix
    cost_magnitudes = np.abs(cost) + multipliers @ np.abs(constraint_matrix)
    magnitude = cost_magnitudes @ np.abs(box).max(axis=1) + multipliers @ np.abs(constraint_bounds)
    box_minimum = np.minimum(reduced_costs * box[:, 0], reduced_costs * box[:, 1]).sum()
    return float(box_minimum - multipliers @ constraint_bounds - _FLOAT64_TOLERANCE * magnitude)


def _build_constraints(weights: Float64Array, preactivation_bounds: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the matrix and bounds of the inequalities that keep each unit within its finite `preactivation_bounds`."""
    constraint_matrix = np.vstack([-weights[:, :-1], weights[:, :-1]])
    constraint_bounds = np.concatenate(
        [weights[:, -1] - preactivation_bounds[:, 0], preactivation_bounds[:, 1] - weights[:, -1]]
    )
    return constraint_matrix[np.isfinite(constraint_bounds)], constraint_bounds[np.isfinite(constraint_bounds)]


def propagate_intervals(
    layers: LayerWeights, input_bounds: Any, preactivation_bounds: Any = None, max_iterations: int = 3
) -> ValidityIntervals | None:
    """Return ranges that hold whenever the inputs and the output preactivations lie within the given bounds.

    Args:
        layers: The network's weights.
        input_bounds: The input ranges, indexed [input, low or high].
        preactivation_bounds: The ranges of the output units' preactivations. If None, only the forward pass runs, and
            `input_bounds` are sufficient for the returned preactivations. Otherwise the returned input ranges are
            necessary for these bounds, but need not be sufficient.
        max_iterations: The maximum number of pairs of forward and backward passes.

    Returns:
        The ranges, or None if the bounds are proven infeasible.
    """
    input_count = len(input_bounds)
    hidden_unit_count = len(layers.hidden_weights)
    input_box = np.array(input_bounds, np.float64).reshape(input_count, 2)
    box = np.vstack([input_box, np.tile([0.0, 1.0], (hidden_unit_count, 1))])
    if hidden_unit_count:
        hidden_weights = np.insert(layers.hidden_weights, [input_count] * hidden_unit_count, 0, axis=1)
    else:
        hidden_weights = layers.output_weights[:0]
    weights = np.vstack([hidden_weights, layers.output_weights])
    magnitudes = np.abs(weights[:, :-1]) @ np.abs(box).max(axis=1) + np.abs(weights[:, -1])
    preactivation_error = layers.rounding_error * magnitudes[:, None] * [-1, 1]
    output_error = preactivation_error[hidden_unit_count:]
    activation_error = layers.rounding_error * np.array([-1, 1])
    # Bounds on the exact preactivations, in addition to those that `box` implies.
    known_bounds = np.tile([-math.inf, math.inf], (len(weights), 1))
    if preactivation_bounds is not None:
        known_bounds[hidden_unit_count:] = np.array(preactivation_bounds, np.float64) + output_error
    constraint_matrix, constraint_bounds = _build_constraints(weights, known_bounds)

    def compute_range(cost: Float64Array) -> Float64Array:
        lower_bound = _compute_lower_bound(cost, constraint_matrix, constraint_bounds, box)
        upper_bound = -_compute_lower_bound(-cost, constraint_matrix, constraint_bounds, box)
        return np.array([lower_bound, upper_bound])

    def compute_preactivation_range(unit_index: int) -> Float64Array:
        exact_range = compute_range(weights[unit_index, :-1]) + weights[unit_index, -1]
        return np.asarray(exact_range + preactivation_error[unit_index])

    def tighten_bounds(variable_index: int, new_bounds: Float64Array) -> bool:
        """Intersect a row of `box` with `new_bounds`, and return whether the result is nonempty."""
        box[variable_index] = max(box[variable_index, 0], new_bounds[0]), min(box[variable_index, 1], new_bounds[1])
        return bool(box[variable_index, 0] <= box[variable_index, 1])

    for _ in range(1 if preactivation_bounds is None else max_iterations):
        previous_box = box.copy()
        for unit_index in range(hidden_unit_count):
            activation_range = expit(compute_preactivation_range(unit_index)) + activation_error
            if not tighten_bounds(input_count + unit_index, activation_range):
                return None
        for variable_index in reversed(range(len(box))) if preactivation_bounds is not None else ():
            if not tighten_bounds(variable_index, compute_range(np.eye(len(box))[variable_index])):
                return None
            if variable_index >= input_count:
                unit_index = variable_index - input_count
                activation_range = (box[variable_index] + activation_error).clip(0, 1)
                known_bounds[unit_index] = logit(activation_range) + preactivation_error[unit_index]
                constraint_matrix, constraint_bounds = _build_constraints(weights, known_bounds)
        if np.allclose(box, previous_box):
            break
    output_bounds = np.array([compute_preactivation_range(index) for index in range(hidden_unit_count, len(weights))])
    if not (output_bounds[:, 0] <= output_bounds[:, 1]).all():
        return None
    return ValidityIntervals(box[:input_count], output_bounds)
