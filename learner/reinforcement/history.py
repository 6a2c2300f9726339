"""Selection of the earlier inputs and outputs that a policy needs, where the current inputs hide part of the state.

If the inputs were the whole state, nothing earlier could improve a prediction of the next inputs or the reward. This
module therefore fits those to the current inputs and actions, and looks for lagged values that explain the residuals.
"""

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..policies.network import Scaling
from .replay_buffer import Transitions

MAX_HISTORY_LENGTH = 4
"""The number of earlier decisions that are candidates."""

_MAX_ROWS = 3000
_MAX_VALUES = 4_000_000  # in the candidates' terms, which limits the rows if there are many inputs
_MIN_ROWS = 30
_MAX_RANDOM_FEATURES = 200
_ROWS_PER_RANDOM_FEATURE = 6
_MAX_INTERACTIONS = 4  # action columns by which a candidate is multiplied: a cue matters only through the action
_MIN_EXPLAINED_FRACTIONS = (0.02, 0.1)  # of a target's variance; the lower one applies if little remains unexplained
_MIN_F_STATISTIC = 15.0  # far above the usual thresholds, because consecutive rows are correlated
_RIDGE = 1e-8


def select_history(transitions: Transitions, current_count: int, rng: np.random.Generator) -> list[int]:
    """Return the indices of the useful inputs among those after the first `current_count`, by forward selection."""
    candidate_count = transitions.inputs.shape[1] - current_count
    max_row_count = min(_MAX_ROWS, _MAX_VALUES // max(candidate_count * (1 + _MAX_INTERACTIONS), 1))
    rows = rng.permutation(np.flatnonzero(transitions.successor_mask))[:max_row_count]
    if len(rows) < max(_MIN_ROWS, 3 * current_count) or not candidate_count:
        return []
    inputs = transitions.inputs[rows].astype(np.float64)
    changes = transitions.inputs[rows + 1, :current_count] - inputs[:, :current_count]
    targets = _standardize_columns(np.column_stack([changes, np.nan_to_num(transitions.rewards[rows])]))
    current_inputs, candidates = np.hsplit(_standardize_columns(inputs), [current_count])
    actions = _standardize_columns(
        np.hstack([np.tanh(transitions.continuous_actions[rows]), transitions.one_hot_actions[rows]])
    )
    multipliers = np.column_stack([np.ones(len(rows)), actions[:, :_MAX_INTERACTIONS]])
    terms = candidates.T[:, :, None] * multipliers  # [candidate, row, term]
    basis = _build_regressors(np.hstack([current_inputs, actions]), rng)
    basis = np.hstack([basis, (current_inputs[:, :, None] * multipliers[:, None, 1:]).reshape(len(rows), -1)])
    # [candidate, target]: whether the candidate is the previous value of the input whose change is the target
    is_velocity = np.zeros((candidate_count, current_count + 1), bool)
    next_candidates = transitions.inputs[rows + 1, current_count:]
    for index in range(current_count):
        is_velocity[:, index] = (next_candidates == inputs[:, [index]]).all(axis=0)
    total_squares = np.square(targets).sum(axis=0)
    free_row_count = len(rows)
    selected_indices: list[int] = []
    while len(selected_indices) < current_count + MAX_HISTORY_LENGTH:
        directions, singular_values, _ = np.linalg.svd(basis, full_matrices=False)
        directions = directions[:, singular_values > _RIDGE * len(rows) ** 0.5]
        free_row_count -= directions.shape[1]
        targets = targets - directions @ (directions.T @ targets)
        terms = terms - directions @ (directions.T @ terms)
        explained_squares = _compute_explained_squares(terms, targets)
        residual_squares = np.square(targets).sum(axis=0) - explained_squares
        noise_variances = residual_squares / max(free_row_count - terms.shape[2], 1)
        min_squares = np.clip(2 * residual_squares, *np.multiply.outer(_MIN_EXPLAINED_FRACTIONS, total_squares))
        if selected_indices:
            # Under random actions, one hidden velocity can nearly determine another. Under a trained policy it may not.
            min_squares[is_velocity] = 0
        is_significant = explained_squares > np.maximum(
            min_squares, _MIN_F_STATISTIC * terms.shape[2] * noise_variances
        )
        if free_row_count < _MIN_ROWS / 2 or not is_significant.any():
            break
        if not selected_indices:
            is_velocity &= is_significant
        best_index = int((explained_squares * is_significant).sum(axis=1).argmax())
        selected_indices.append(current_count + best_index)
        basis = terms[best_index]
    return sorted(selected_indices)


def _standardize_columns(values: Float64Array) -> Float64Array:
    return Scaling.of(values.T).standardize_inputs(values.T)


def _build_regressors(columns: Float64Array, rng: np.random.Generator) -> Float64Array:
    """Return a constant, `columns`, and random ReLU features of them, which approximate any smooth function."""
    row_count, column_count = columns.shape
    feature_count = min(row_count // _ROWS_PER_RANDOM_FEATURE, _MAX_RANDOM_FEATURES)
    weights = rng.standard_normal((column_count, feature_count)) / max(column_count, 1) ** 0.5
    features = np.maximum(columns @ weights + rng.standard_normal(feature_count), 0)
    return np.column_stack([np.ones(row_count), columns, features])


def _compute_explained_squares(terms: Float64Array, targets: Float64Array) -> Float64Array:
    """Return the sum of squares of each target that each candidate's `terms` explain, indexed [candidate, target]."""
    transposed_terms = terms.transpose(0, 2, 1)
    gram_matrices = transposed_terms @ terms + _RIDGE * len(targets) * np.eye(terms.shape[2])
    products = transposed_terms @ targets
    return np.asarray((products * np.linalg.solve(gram_matrices, products)).sum(axis=1))
