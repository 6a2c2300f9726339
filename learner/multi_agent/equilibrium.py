"""Nash equilibria of two-player matrix games."""

import numpy as np

from ...bridge.protocol.step_data import Float64Array

_QUANTIZATION_LEVELS = 200  # probabilities are multiples of 1/200; a finer resolution would only fit noise


def solve_nash_equilibrium(
    row_payoffs: Float64Array, column_payoffs: Float64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the row and column players' mixed strategies, given their payoffs indexed [row, column].

    A general-sum game can have several equilibria. This returns the one that is best for the column player.
    """
    from scipy.optimize import Bounds, LinearConstraint, milp  # slow to import, and most runs have no opponent

    row_payoffs = _normalize_payoffs(row_payoffs)
    column_payoffs = _normalize_payoffs(column_payoffs)
    row_count, column_count = row_payoffs.shape
    is_zero_sum = np.allclose(row_payoffs, 1 - column_payoffs)
    policy_count = row_count + column_count
    # Variables: each policy's probability, each policy's support indicator, and each player's best payoff.
    payoffs = np.block(
        [[np.zeros((row_count, row_count)), row_payoffs], [column_payoffs.T, np.zeros((column_count, column_count))]]
    )
    side_indicator = np.repeat(np.eye(2), [row_count, column_count], axis=0)
    identity = np.eye(policy_count)
    zeros = np.zeros((policy_count, policy_count))
    constraints = [
        # Each player's probabilities sum to 1.
        LinearConstraint(np.hstack([side_indicator.T, 0 * side_indicator.T, np.zeros((2, 2))]), 1, 1),
        # No policy exceeds its player's best payoff.
        LinearConstraint(np.hstack([-payoffs, zeros, side_indicator]), 0),
    ]
    cost = np.zeros(2 * policy_count + 2)
    if is_zero_sum:
        # The sum of the best payoffs is minimal exactly at an equilibrium, so a linear program suffices.
        cost[-2:] = 1
    else:
        cost[-1] = -1
        # A policy in the support attains the best payoff.
        constraints.append(LinearConstraint(np.hstack([-payoffs, identity, side_indicator]), ub=1))
        # A policy outside the support has probability 0.
        constraints.append(LinearConstraint(np.hstack([identity, -identity, 0 * side_indicator]), ub=0))
    integrality = np.repeat([False, not is_zero_sum, False], [policy_count, policy_count, 2])
    solution = milp(cost, constraints=constraints, integrality=integrality, bounds=Bounds(0, 1)).x
    return _quantize_probabilities(solution[:row_count]), _quantize_probabilities(solution[row_count:policy_count])


def _normalize_payoffs(payoffs: Float64Array) -> Float64Array:
    return np.asarray((payoffs - payoffs.min()) / (np.ptp(payoffs) or 1))


def _quantize_probabilities(probabilities: Float64Array) -> Float64Array:
    """Round `probabilities` to multiples of `1 / _QUANTIZATION_LEVELS` that sum to 1."""
    cumulative_levels = np.rint(np.cumsum(probabilities.clip(0)) / probabilities.clip(0).sum() * _QUANTIZATION_LEVELS)
    return np.asarray(np.diff(cumulative_levels, prepend=0) / _QUANTIZATION_LEVELS)
