"""A replay buffer of bounded size for the transitions of a training run."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from ..training.episodes import EpisodeResults
from .action_space import HybridActionSpace

_MAX_STORED_VALUES = 12_000_000  # about 300 MB, including working copies
_ROW_OVERHEAD_VALUES = 12  # storage per transition, in addition to its inputs and actions
_SEGMENT_LENGTH = 32  # consecutive transitions that are kept or dropped together


class Transitions(NamedTuple):
    """Transitions, one per row. Each agent's transitions are contiguous and in time order."""

    inputs: FloatArray  # [row, input]
    continuous_actions: FloatArray  # [row, continuous output]
    one_hot_actions: NDArray[np.bool_]  # [row, choice]
    action_mask: NDArray[np.bool_]  # [row, choice]
    rewards: Float64Array
    episode_indices: IntArray
    successor_mask: NDArray[np.bool_]  # whether the next row is the agent's next decision
    last_decision_mask: NDArray[np.bool_]  # whether this is the agent's last decision
    remaining_turn_counts: IntArray  # turns until the episode's last decision
    last_cycle_mask: NDArray[np.bool_]  # whether this and all simultaneous or later decisions are their agents' last
    wait_turn_counts: IntArray  # turns until the agent's next decision, or 0
    turn_ids: NDArray[np.int64]  # equal for the decisions of the same episode and turn
    guide_actions: FloatArray  # like `continuous_actions`, for the decision that the guide would have made
    guide_choices: NDArray[np.bool_]


class ReplayBuffer:
    """Stores transitions, and each episode's outcomes, length in turns, decision count, total reward and mean inputs.

    Transitions are subsampled as needed, so that `episode_capacity` episodes fit in the buffer.
    """

    def __init__(self, action_space: HybridActionSpace, episode_capacity: int, rng: np.random.Generator) -> None:
        input_count = len(action_space.signature.inputs)
        self.signature = action_space.signature
        self._action_space = action_space
        self._rng = rng
        self._row_capacity = _MAX_STORED_VALUES // (input_count + len(action_space.unit_order) + _ROW_OVERHEAD_VALUES)
        self._episode_capacity = episode_capacity
        self._chunks: list[Transitions] = []
        self.scores = np.empty(0)
        self.episode_lengths = np.empty(0)
        self.outcomes: dict[str, Float64Array] = {}
        self.reward_sums = np.empty(0)
        self.decision_counts = np.empty(0)
        self.input_means = np.empty((0, input_count))

    @property
    def row_count(self) -> int:
        return sum(len(chunk.episode_indices) for chunk in self._chunks)

    @property
    def transitions(self) -> Transitions:
        if len(self._chunks) > 1:
            self._chunks = [Transitions(*map(np.concatenate, zip(*self._chunks, strict=True)))]
        return self._chunks[0]

    def extend_capacity(self, episode_capacity: int) -> None:
        """Raise the episode capacity, dropping random segments if the stored episodes exceed their new row quota."""
        self._episode_capacity = episode_capacity
        row_quota = self._row_capacity * len(self.scores) // episode_capacity
        if self.row_count > row_quota:
            row_mask = self._sample_segments(self.row_count, row_quota)
            transitions = self.transitions
            transitions = transitions._replace(successor_mask=transitions.successor_mask & np.roll(row_mask, -1))
            self._chunks = [Transitions._make(column[row_mask] for column in transitions)]

    def _sample_segments(self, row_count: int, row_quota: int) -> NDArray[np.bool_]:
        """Return a mask of at most `row_quota` of `row_count` rows, in random segments."""
        segment_mask = self._rng.permutation(-(-row_count // _SEGMENT_LENGTH)) < row_quota // _SEGMENT_LENGTH
        return segment_mask.repeat(_SEGMENT_LENGTH)[:row_count]

    def add_episodes(self, results: EpisodeResults, guide_outputs: FloatArray) -> None:
        """Add the recorded episodes of `results`, dropping random segments if they exceed their quota of rows.

        `guide_outputs` has the layout of `results.turns.outputs`.
        """
        turns = results.turns
        episode_count = len(results.score)
        episode_offset = len(self.scores)
        inputs = turns.inputs[: self.input_means.shape[1]]  # the initial policy may have recorded extra inputs
        decision_counts = np.bincount(turns.episode, minlength=episode_count)
        episode_lengths = np.zeros(episode_count)
        episode_lengths[turns.episode] = turns.turn + turns.left + 1
        input_sums = np.array([np.bincount(turns.episode, column, episode_count) for column in inputs])
        input_sums = input_sums.reshape(-1, episode_count)
        self.scores = np.append(self.scores, results.score)
        self.episode_lengths = np.append(self.episode_lengths, episode_lengths)
        self.outcomes = {name: np.append(self.outcomes.get(name, []), new) for name, new in results.outcomes.items()}
        reward_sums = np.bincount(turns.episode, np.nan_to_num(turns.reward), episode_count)
        self.reward_sums = np.append(self.reward_sums, reward_sums)
        self.decision_counts = np.append(self.decision_counts, decision_counts)
        self.input_means = np.vstack([self.input_means, (input_sums / decision_counts.clip(1)).T])

        row_indices = np.argsort(turns.compute_trajectory_ids(), kind="stable")
        free_row_count = self._row_capacity - self.row_count
        remaining_episodes = max(self._episode_capacity - episode_offset, episode_count, 1)
        row_quota = free_row_count * episode_count // remaining_episodes
        if len(row_indices) > row_quota:
            row_indices = row_indices[self._sample_segments(len(row_indices), row_quota)]
        if len(row_indices):
            continuous_actions, one_hot_actions = self._action_space.encode_outputs(turns.outputs[:, row_indices])
            guide_actions, guide_choices = self._action_space.encode_outputs(guide_outputs[:, row_indices])
            action_mask = turns.allowed.T[row_indices] if len(turns.allowed) else np.ones_like(one_hot_actions)
            has_successor = turns.successors()[row_indices] == np.append(row_indices[1:], -2)
            # Agents that act in sequence make their last decisions on different turns.
            last_cycle_starts = np.zeros(episode_count, turns.turn.dtype)
            np.maximum.at(last_cycle_starts, turns.episode, np.where(turns.wait > 0, turns.turn + 1, 0))
            chunk = Transitions(
                inputs=inputs.T[row_indices],
                continuous_actions=continuous_actions,
                one_hot_actions=one_hot_actions,
                action_mask=action_mask,
                rewards=turns.reward[row_indices],
                episode_indices=turns.episode[row_indices] + episode_offset,
                successor_mask=has_successor,
                last_decision_mask=turns.wait[row_indices] == 0,
                remaining_turn_counts=turns.left[row_indices],
                last_cycle_mask=(turns.turn >= last_cycle_starts[turns.episode])[row_indices],
                wait_turn_counts=turns.wait[row_indices],
                turn_ids=(turns.episode[row_indices].astype(np.int64) + episode_offset) << 32 | turns.turn[row_indices],
                guide_actions=guide_actions,
                guide_choices=guide_choices,
            )
            self._chunks.append(chunk)
