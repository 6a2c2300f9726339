"""Inference of a reward from the inputs whose sums over an episode predict its score."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .replay_buffer import ReplayBuffer, Transitions

_MAX_ERROR_RATIO = 0.9  # an added input must reduce the prediction error to this fraction
# Scores count as discrete, like wins and losses, unless more than half of this many are distinct. Discrete scores
# produce spurious fits.
_DISTINCT_SCORE_SAMPLE_SIZE = 20
_MIN_LEVERAGE_COMPLEMENT = 1e-6
_MIN_EPISODES_PER_INPUT = 4  # fewer would produce spurious fits


class LinearRewardModel(NamedTuple):
    """The reward `intercept + weights @ (next_inputs - input_mean)`.

    `explained_variance` is the fraction of the score variance that it predicts in leave-one-out cross-validation.
    """

    input_mean: Float64Array
    weights: Float64Array
    intercept: float
    explained_variance: float

    def predict_rewards(self, transitions: Transitions) -> Float64Array:
        """Return the reward of each transition, or NaN if its next inputs are not stored."""
        input_indices = np.flatnonzero(self.weights)
        centered_inputs = transitions.inputs[:, input_indices] - self.input_mean[input_indices]
        state_rewards = centered_inputs @ self.weights[input_indices] + self.intercept
        return np.where(transitions.successor_mask, np.roll(state_rewards, -1), np.nan)

    def format_expression(self, input_names: Sequence[str]) -> str:
        """Return the reward as an expression of `input_names`, up to an additive constant."""
        terms = [f"{weight:.3g} * {name}" for name, weight in zip(input_names, self.weights, strict=True) if weight]
        return " + ".join(terms).replace("+ -", "- ") or f"{self.intercept:.3g}"


def fit_reward_model(buffer: ReplayBuffer, scores: Float64Array) -> LinearRewardModel:
    """Fit a sparse reward model by forward selection on the leave-one-out error of the episodes' `scores`."""
    decision_counts = buffer.decision_counts
    input_mean = decision_counts @ buffer.input_means / max(decision_counts.sum(), 1)
    features = np.column_stack(
        [(buffer.input_means - input_mean) * decision_counts[:, None], decision_counts - decision_counts.mean()]
    )
    feature_stds = features.std(axis=0)
    candidate_columns = [column for column in range(len(input_mean)) if np.ptp(buffer.input_means[:, column]) > 0]
    # Down-weight outliers, which can score 100 times worse than the rest: the fit must rank the good episodes.
    regrets = scores.max() - scores
    median_regret = np.median(regrets)
    if not median_regret or 2 * len(np.unique(scores)) <= min(len(scores), _DISTINCT_SCORE_SAMPLE_SIZE):
        return LinearRewardModel(input_mean, np.zeros(len(input_mean)), 0.0, 0.0)
    sample_weights = 1 / np.maximum(regrets / median_regret, 1)
    design_matrix = (
        np.column_stack([features / np.where(feature_stds > 0, feature_stds, 1), np.ones(len(scores))])
        * sample_weights[:, None]
    )
    target = -regrets / median_regret * sample_weights

    def fit_least_squares(columns: list[int]) -> tuple[float, Float64Array]:
        """Return the leave-one-out mean squared error and the weights of a fit to `columns` and an intercept."""
        pseudoinverse = np.linalg.pinv(submatrix := design_matrix[:, [*columns, -1]])
        leverage_complement = 1 - np.einsum("ij,ji->i", submatrix, pseudoinverse)
        weights = pseudoinverse @ target
        # An episode with leverage 1 determines a weight by itself, so the other episodes cannot predict it.
        has_full_leverage = leverage_complement < _MIN_LEVERAGE_COMPLEMENT
        leave_one_out_residuals = np.where(
            has_full_leverage,
            target - np.median(target),
            (target - submatrix @ weights) / leverage_complement.clip(_MIN_LEVERAGE_COMPLEMENT),
        )
        return float(np.mean(leave_one_out_residuals**2)), weights

    selected_columns = [len(input_mean)] if feature_stds[-1] else []
    error = fit_least_squares(selected_columns)[0]
    while candidate_columns and len(selected_columns) < len(scores) // _MIN_EPISODES_PER_INPUT and error > 1e-12:
        best_error, best_column = min(
            (fit_least_squares([*selected_columns, column])[0], column) for column in candidate_columns
        )
        if best_error > _MAX_ERROR_RATIO * error:
            break
        error = best_error
        selected_columns.append(best_column)
        candidate_columns.remove(best_column)
    weights = np.zeros(len(feature_stds))
    weights[selected_columns] = (
        fit_least_squares(selected_columns)[1][:-1] * median_regret / feature_stds[selected_columns]
    )
    return LinearRewardModel(input_mean, weights[:-1], float(weights[-1]), 1 - error / fit_least_squares([])[0])
