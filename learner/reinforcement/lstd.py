"""A team's state-value function, learned from episode scores by least-squares temporal difference (LSTD)."""

from typing import NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray
from ..policies.network import Scaling
from ..training.episodes import EpisodeResults

_RANDOM_FEATURE_COUNT = 128  # random ReLU features per agent, and as many per team
_INPUT_CLIP = 5  # standard deviations
_FORGETTING_FACTOR = 0.98  # per iteration, because older data came from a slightly different policy
_RIDGE_PENALTY = 1e-3  # per segment


class EpisodeSegments(NamedTuple):
    """Episodes divided into segments of a fixed number of turns, with one row per segment."""

    episode_indices: np.ndarray
    segment_indices: np.ndarray  # within its episode
    mean_inputs: Float64Array  # [segment, input]: standardized means over the decisions, with a final column of ones
    initial_inputs: FloatArray  # [decision, input]: the same encoding, for the first turn of each segment
    initial_decision_counts: np.ndarray  # the number of rows of `initial_inputs` in each segment
    successor_mask: BoolArray  # whether the next row is the next segment of the same episode
    last_segment_mask: BoolArray
    terminal_scores: Float64Array  # the episode's score in its last segment, otherwise 0

    @classmethod
    def from_results(cls, results: EpisodeResults, scaling: Scaling, segment_length: int) -> Self:
        """Divide the recorded turns of `results` into segments of `segment_length` turns."""
        turns = results.turns
        segment_indices = turns.turn // segment_length
        start_rows = np.flatnonzero(
            (np.diff(turns.episode, prepend=-1) != 0) | (np.diff(segment_indices, prepend=-1) != 0)
        )
        row_counts = np.diff(start_rows, append=turns.row_count)
        episode = turns.episode[start_rows]
        input_means = np.add.reduceat(turns.inputs, start_rows, axis=1, dtype=np.float64) / row_counts
        is_initial_turn = turns.turn == turns.turn[start_rows].repeat(row_counts)
        is_last_recorded = np.diff(episode, append=-1) != 0
        is_last = is_last_recorded & (
            (turns.turn + turns.left)[start_rows] // segment_length == segment_indices[start_rows]
        )
        mean_inputs, initial_inputs = (
            np.column_stack(
                [scaling.standardize_inputs(raw_inputs).clip(-_INPUT_CLIP, _INPUT_CLIP), np.ones(raw_inputs.shape[1])]
            )
            for raw_inputs in (input_means, turns.inputs[:, is_initial_turn])
        )
        initial_decision_counts = np.add.reduceat(is_initial_turn, start_rows, dtype=int)
        score = np.where(is_last, results.score[episode], 0)
        return cls(
            episode,
            segment_indices[start_rows],
            mean_inputs,
            initial_inputs.astype(np.float32),
            initial_decision_counts,
            ~is_last_recorded,
            is_last,
            score,
        )

    def compute_team_means(self, values: FloatArray) -> Float64Array:
        """Return the mean of `values` in each segment. `values` has one row per row of `initial_inputs`."""
        start_rows = np.cumsum(self.initial_decision_counts) - self.initial_decision_counts
        return np.asarray(np.add.reduceat(values, start_rows) / self.initial_decision_counts[:, None])

    @property
    def agent_deviations(self) -> Float64Array:
        """The difference between each row of `initial_inputs` and the mean of its team."""
        team_means = self.compute_team_means(self.initial_inputs)
        return self.initial_inputs - team_means.repeat(self.initial_decision_counts, axis=0)


class LstdValueFunction:
    """A value function that is linear in random features, fitted by LSTD (Bradtke and Barto, 1996)."""

    def __init__(self, input_count: int, rng: np.random.Generator) -> None:
        self._projections = (
            rng.standard_normal((2, input_count + 1, _RANDOM_FEATURE_COUNT)) / max(input_count, 1) ** 0.5
        ).astype(np.float32)
        self._projections[:, -1] = rng.standard_normal((2, _RANDOM_FEATURE_COUNT)) / 2**0.5
        feature_count = input_count + 1 + 2 * _RANDOM_FEATURE_COUNT
        self._a_matrix = np.zeros((feature_count, feature_count))
        self._b_vector = np.zeros(feature_count)
        self._effective_sample_size = 0.0
        self._penalty_mask = np.diag(np.arange(feature_count) != input_count)  # the intercept is not penalized
        self.weights = np.zeros(feature_count)

    def update_weights(self, segments: EpisodeSegments) -> Float64Array:
        """Add `segments` to the fit, and return each segment's features minus those of its successor."""
        team_means = segments.compute_team_means(
            np.hstack([segments.initial_inputs, np.maximum(segments.initial_inputs @ self._projections[0], 0)])
        )
        features = np.hstack(
            [team_means, np.maximum(team_means[:, : segments.initial_inputs.shape[1]] @ self._projections[1], 0)]
        )
        feature_differences: Float64Array = features - np.roll(features, -1, axis=0) * segments.successor_mask[:, None]
        # Ignore segments whose successor was not recorded.
        feature_differences[~segments.successor_mask & ~segments.last_segment_mask] = 0
        self._a_matrix = _FORGETTING_FACTOR * self._a_matrix + features.T @ feature_differences
        self._b_vector = _FORGETTING_FACTOR * self._b_vector + features.T @ segments.terminal_scores
        self._effective_sample_size = _FORGETTING_FACTOR * self._effective_sample_size + len(features)
        penalty = (1 + _RIDGE_PENALTY * self._effective_sample_size) * (
            self._penalty_mask + 1e-12 * np.eye(len(self.weights))
        )
        self.weights = np.linalg.solve(self._a_matrix + penalty, self._b_vector)
        return feature_differences
