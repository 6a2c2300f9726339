"""`hmm`: hidden Markov models trained by imitation. The labels determine the states, so fitting is counting."""

from dataclasses import dataclass

import numpy as np

from ...bridge.protocol.step_data import Float64Array, IntArray
from ..imitation.dataset import ImitationDataset
from ..policies import Signature
from ..policies.base import PREVIOUS_PREFIX
from ..policies.hidden_markov import STATE_NAMES, HiddenMarkovPolicy, HmmParameters, compute_features
from ..training.arena import Arena
from ..trajectories.turns import Turns
from .dagger import DaggerMethod
from .signatures import add_lagged_inputs

_STATE_BIN_EDGES = (-0.35, -0.05, 0.05, 0.35)  # changes of a parameter, as fractions of its range
_PRIOR_STATE_DELTAS = np.array([-0.7, -0.2, 0, 0.2, 0.7])


def _compute_target_deltas(signature: Signature, turns: Turns) -> Float64Array:
    """Return each output's change since the previous decision, as a fraction of its range, indexed [output, row]."""
    previous_outputs = turns.inputs[[signature.inputs.index(PREVIOUS_PREFIX + name) for name in signature.outputs]]
    return np.asarray((signature.to_fractions(turns.outputs.T) - signature.to_fractions(previous_outputs.T)).T)


def _fit_emission_model(features: Float64Array, state_indices: IntArray) -> Float64Array:
    """Fit Gaussian emissions with a shared covariance (linear discriminant analysis).

    Returns the linear coefficients of each state's log density, indexed [state, feature], with the intercept last.
    """
    feature_mean = features.mean(axis=0)
    feature_std = features.std(axis=0)
    inverse_std = np.divide(1, feature_std, out=np.zeros_like(feature_std), where=np.ptp(features, axis=0) > 0)
    standardized = (features - feature_mean) * inverse_std
    state_counts = np.bincount(state_indices, minlength=len(STATE_NAMES))
    state_means = np.eye(len(STATE_NAMES))[state_indices].T @ standardized / np.maximum(state_counts, 1)[:, None]
    residuals = standardized - state_means[state_indices]
    covariance = residuals.T @ residuals / len(residuals) + 1e-3 * np.eye(len(feature_mean))
    coefficients = np.linalg.solve(covariance, state_means.T).T
    intercepts = (
        -0.5 * (coefficients * state_means).sum(axis=1)
        - coefficients * inverse_std @ feature_mean
        - 1e3 * (state_counts == 0)
    )
    return np.column_stack([coefficients * inverse_std, intercepts])


@dataclass
class HmmMethod(DaggerMethod):
    """Fits one hidden Markov model per output by DAgger. Each hidden state is a bin of the output's delta."""

    def build_signature(self, arena: Arena) -> Signature:
        return add_lagged_inputs(arena.signature, arena.signature.outputs)

    def fit_student(self, dataset: ImitationDataset) -> HiddenMarkovPolicy:
        signature = dataset.signature
        latest_turns = dataset.latest_turns
        state_count = len(STATE_NAMES)
        features = compute_features(signature, dataset.turns.inputs)
        trajectory_ids = latest_turns.compute_trajectory_ids()
        order = np.argsort(trajectory_ids, kind="stable")
        has_predecessor = np.diff(trajectory_ids[order], prepend=-1) == 0
        chains = []
        for target_deltas, latest_deltas in zip(
            _compute_target_deltas(signature, dataset.turns),
            _compute_target_deltas(signature, latest_turns),
            strict=True,
        ):
            states = np.digitize(target_deltas, _STATE_BIN_EDGES).astype(np.int32)
            state_sequence = np.digitize(latest_deltas[order], _STATE_BIN_EDGES)
            delta_sums = np.bincount(states, target_deltas, state_count) + _PRIOR_STATE_DELTAS
            mean_deltas = delta_sums / (np.bincount(states, minlength=state_count) + 1)
            initial_counts = np.bincount(state_sequence[~has_predecessor], minlength=state_count) + 1.0
            transition_indices = (state_count * np.roll(state_sequence, 1) + state_sequence)[has_predecessor]
            transition_counts = np.bincount(transition_indices, minlength=state_count**2) + 1.0
            transition_counts = transition_counts.reshape(state_count, state_count)
            state_deltas = mean_deltas * (_PRIOR_STATE_DELTAS != 0)
            initial_probabilities = initial_counts / initial_counts.sum()
            transition_matrix = transition_counts / transition_counts.sum(axis=1)[:, None]
            emission_weights = _fit_emission_model(features, states)
            chains.append((state_deltas, initial_probabilities, transition_matrix, emission_weights))
        return HiddenMarkovPolicy(signature, HmmParameters(*map(np.array, zip(*chains, strict=True))))
