"""One episode of a recording, arranged in the frames and rows that the viewer displays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ....bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray, State
from ....learner.rollout.recording import Recording
from ....learner.trajectories.recorder import MAX_DECISION_BYTES
from ....learner.trajectories.turns import Turns


@dataclass(frozen=True)
class EpisodeReplay:
    """One episode under one policy. A frame is the state at one turn, and a row is one agent in one frame.

    Attributes:
        recording: The recording that contains the episode.
        episode_index: The index of the episode in `recording`.
        frame_turns: The turn of each frame.
        states: The state of each frame.
        outputs: The policy's outputs, indexed [output, row].
    """

    recording: Recording
    episode_index: int
    frame_turns: IntArray
    states: State
    outputs: FloatArray

    @classmethod
    def from_recording(cls, recording: Recording, episode_index: int) -> Self:
        states, _, outputs = recording.frames
        frame_mask = states.episode == episode_index
        return cls(
            recording,
            episode_index,
            frame_turns=np.arange(np.count_nonzero(frame_mask), dtype=np.int32),
            states=states.filter_episodes(frame_mask),
            outputs=outputs[:, states.broadcast_to_agents(frame_mask)],
        )

    def downsample_frames(self, max_rows: int) -> Self:
        """Keep evenly spaced frames and the last frame, so that at most about `max_rows` rows remain."""
        stride = self.row_count // max(max_rows, 1) + 1
        if stride == 1:
            return self
        frame_mask = (self.frame_turns % stride == 0) | (self.frame_turns == self.frame_turns[-1])
        return replace(
            self,
            frame_turns=self.frame_turns[frame_mask],
            states=self.states.filter_episodes(frame_mask),
            outputs=self.outputs[:, self.states.broadcast_to_agents(frame_mask)],
        )

    @property
    def frame_count(self) -> int:
        return len(self.frame_turns)

    @property
    def row_count(self) -> int:
        return len(self.frame_indices)

    @cached_property
    def has_final_state(self) -> bool:
        """Whether the last frame is the state after the episode's last turn, in which no decision is made."""
        states, is_final, _ = self.recording.frames
        return bool(is_final[states.episode == self.episode_index].any())

    @property
    def end_turn(self) -> int:
        """The turn at which the episode ends. It is valid only for a replay that has not been downsampled."""
        return self.frame_count - 1 if self.has_final_state else self.frame_count

    @property
    def is_truncated(self) -> bool:
        """Whether the recording exceeded `MAX_DECISION_BYTES` before the episode ended."""
        frames, turns = self.recording.frames, self.recording.turns
        byte_count = sum(array.nbytes for array in (frames.states.agents, frames.outputs, turns.inputs, turns.outputs))
        return byte_count > MAX_DECISION_BYTES and not self.has_final_state

    @cached_property
    def frame_indices(self) -> IntArray:
        """The frame index of each row."""
        return self.states.broadcast_to_agents(np.arange(self.frame_count))

    @cached_property
    def frame_offsets(self) -> NDArray[np.intp]:
        """The index of the first row of each frame, followed by `row_count`."""
        return np.searchsorted(self.frame_indices, np.arange(self.frame_count + 1))

    def has_column(self, name: str) -> bool:
        return name in self.recording.description.columns

    def get_column(self, name: str) -> Float64Array:
        """Return the value of the state column `name` in each row."""
        return self.states.get_column(self.recording.description, name).astype(np.float64)

    @cached_property
    def agent_ids(self) -> NDArray[np.int64]:
        """The `id` of each row or, if the simulator has no such column, the row's index within its frame."""
        if self.has_column("id"):
            return self.get_column("id").astype(np.int64)
        return np.arange(self.row_count) - self.frame_offsets[self.frame_indices]

    @cached_property
    def controlled_mask(self) -> BoolArray:
        """Whether the policy controls the agent of each row."""
        return self.states.get_controlled_mask(self.recording.description)

    @cached_property
    def decision_mask(self) -> BoolArray:
        """Whether a decision applies to each row: its agent is controlled, and it is not in the final state."""
        final_state_mask = (self.frame_indices == self.frame_count - 1) & self.has_final_state
        return np.asarray(self.controlled_mask & ~final_state_mask)

    @cached_property
    def decisions(self) -> Turns:
        return self.recording.turns.select_rows(self.recording.turns.episode == self.episode_index)

    def forward_fill(self, decision_values: Any) -> Float64Array:
        """Return, for each row, the element of `decision_values` for the decision that applies to it, or else NaN."""
        return np.asarray(np.append(decision_values.astype(np.float64), np.nan)[self._latest_decision_indices])

    @cached_property
    def _latest_decision_indices(self) -> NDArray[np.intp]:
        """For each row, the index in `decisions` of its agent's latest decision, or -1 if no decision applies."""
        decisions = self.decisions
        # The `team` view makes one decision for all agents, which is recorded under agent 0.
        row_agent_ids = np.zeros_like(self.agent_ids) if self.recording.signature.view == "team" else self.agent_ids
        # Packing (agent, turn) into one integer lets a single binary search serve all agents.
        decision_keys = decisions.agent.astype(np.int64) << 32 | decisions.turn
        row_keys = row_agent_ids << 32 | self.frame_turns[self.frame_indices]
        sort_order = np.argsort(decision_keys)
        sorted_indices = np.searchsorted(decision_keys[sort_order], row_keys, side="right") - 1
        # The appended sentinels are selected by index -1, which means that no decision precedes the row.
        decision_indices = np.append(sort_order, -1)[sorted_indices]
        same_agent_mask = np.append(decisions.agent, -1)[decision_indices] == row_agent_ids
        return np.where(self.decision_mask & same_agent_mask, decision_indices, -1)
