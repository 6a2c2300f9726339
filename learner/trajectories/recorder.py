"""Recording of decisions, rewards and states while episodes run."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray, State, concatenate_rows
from ..policies import Decision, PolicyInput, Signature
from .checkpoint import NamedArrays
from .reward_accumulator import ENTRY_DTYPE, SEGMENT_LENGTH, RewardAccumulator, StateRows
from .reward_function import RewardFunction, get_agent_ids
from .turns import StateFrames, Turns, deserialize_state, serialize_state

RecordingMode = Literal["decisions", "everything", "sample"]
"""What to record.

- `decisions`: as many decisions as fit in `MAX_DECISION_BYTES`, and no states.
- `everything`: all decisions and states. Exceeding the size limit is an error.
- `sample`: all decisions and states until a smaller size limit is reached.
"""

MAX_DECISION_BYTES = 96 << 20
"""The size limit of a recorder's decisions, divided equally among its episodes. Peak memory is up to 4 times this."""

# The lower bound on an episode's quota, which ensures that at least one segment fits.
_MIN_ENTRIES_PER_EPISODE = 2 * SEGMENT_LENGTH
_MAX_BYTES_BY_MODE = {"everything": 2 << 30, "sample": 96 << 20}  # for the modes that record states
# The fields of `Turns` that the recorder stores. `RewardAccumulator` stores the others.
_COLUMN_NAMES = ("agent", "inputs", "outputs", "rule", "allowed")
# Turns are processed together once they have this many rows, because a small turn costs as much as a large one.
_BUFFERED_ROW_COUNT = 2048


class _DecisionRows(NamedTuple):
    """The decisions on one or more states. The fields from `agent_ids` on are the columns `_COLUMN_NAMES`."""

    turn_indices: IntArray
    row_counts: IntArray
    agent_ids: Float64Array
    inputs: FloatArray
    outputs: FloatArray
    rule_indices: IntArray
    action_mask: BoolArray

    @classmethod
    def from_decision(cls, policy_input: PolicyInput, decision: Decision, should_copy: bool) -> Self:
        """Select the rows. `should_copy` protects them from a view or a policy that reuses its arrays."""
        row_count = len(policy_input.agent_ids)
        offsets = policy_input.episode_offsets
        copy = should_copy or None
        return cls(
            policy_input.turn_indices,
            offsets[1:] - offsets[:-1],
            np.array(policy_input.agent_ids, np.float64),
            np.array(policy_input.inputs[:, :row_count], copy=copy),
            np.array(decision.outputs, copy=copy),
            np.full(row_count, -1, np.int32) if decision.rule_indices is None else decision.rule_indices.copy(),
            np.empty((0, row_count), bool) if policy_input.action_mask is None else policy_input.action_mask,
        )


class TrajectoryRecorder:
    """Collects the decisions, rewards and optionally the states of `episode_count` episodes.

    On each turn, call `add_decisions` if any decisions were made, and then `add_state`. `size_bytes` is the size of the
    inputs, outputs and agent states recorded so far.
    """

    def __init__(
        self,
        description: Description,
        signature: Signature,
        episode_count: int,
        mode: RecordingMode,
        reward_function: RewardFunction | None = None,
    ) -> None:
        self.records_states = mode != "decisions"
        self.reward_function = reward_function
        self.size_bytes = 0
        self._description = description
        self._output_count = len(signature.outputs)
        self._mode = mode
        # The action mask takes one byte per choice, which is a quarter of a float32.
        values_per_row = len(signature.inputs) + self._output_count + len(signature.choices) // 4
        row_bytes = values_per_row * np.dtype(description.precision).itemsize + ENTRY_DTYPE.itemsize
        max_entries_per_episode = (
            2**31
            if self.records_states
            else max(MAX_DECISION_BYTES // row_bytes // max(episode_count, 1), _MIN_ENTRIES_PER_EPISODE)
        )
        self._accumulator = RewardAccumulator(episode_count, max_entries_per_episode)
        self._accumulator.is_team_reward = reward_function is not None and reward_function.is_team_reward
        # Above this entry count, the entries that exceed their episode's quota are dropped.
        self._compaction_threshold = max_entries_per_episode * episode_count * 5 // 4
        self._columns: dict[str, NDArray[Any]] = {
            name: getattr(Turns.create_empty(signature), name) for name in _COLUMN_NAMES
        }
        self._pending_decisions: tuple[PolicyInput, Decision] | None = None
        self._buffered_turns: list[tuple[State, bool, _DecisionRows | None]] = []  # the flag marks a final state
        self._buffered_row_count = 0
        self._states: list[tuple[int, State]] = []
        self._logical_time = 0
        # A state from before its episode's start time belongs to a failed attempt.
        self._start_times = np.zeros(episode_count, np.int64)
        self._store_state(State.create_empty(description), None)

    def start_episodes(self, episode_indices: IntArray) -> None:
        """Begin a new attempt at `episode_indices`, which invalidates the data of their earlier attempts."""
        self._process_buffered_turns()
        self._logical_time += 1
        self._start_times[episode_indices] = self._logical_time
        self._accumulator.start_episodes(episode_indices)
        if self.reward_function:
            self.reward_function.clear_episodes(episode_indices)

    def end_episodes(self, episode_indices: IntArray) -> None:
        self._process_buffered_turns()
        self._accumulator.end_episodes(episode_indices)
        if self.reward_function:
            self.reward_function.clear_episodes(episode_indices)

    def add_decisions(self, policy_input: PolicyInput, decision: Decision, is_team_decision: bool = False) -> None:
        """Record the decisions on the next state of `add_state`.

        `is_team_decision` means that each row applies to a whole team, and so receives the team's reward.
        """
        if is_team_decision and self.reward_function and not self._accumulator.is_team_reward:
            self._process_buffered_turns()
            self._accumulator.is_team_reward = True
        self._pending_decisions = policy_input, decision

    def add_state(self, state: State, outputs: FloatArray | None) -> None:
        """Record `state` and its rewards.

        `outputs` is indexed [output, controlled agent], or is None for the episodes' final state.
        """
        decisions, self._pending_decisions = self._pending_decisions, None
        if self.records_states and not self._has_capacity():
            return
        self._buffered_row_count += state.agents.shape[1] + len(state.episode)
        # The size limit of recorded states is checked on every turn.
        is_deferred = not self.records_states and self._buffered_row_count < _BUFFERED_ROW_COUNT
        rows = _DecisionRows.from_decision(*decisions, should_copy=is_deferred) if decisions else None
        self._buffered_turns.append((state, outputs is None, rows))
        if not is_deferred:
            self._process_buffered_turns()
            self._store_state(state, outputs)

    def _has_capacity(self) -> bool:
        """Return whether the size is within the mode's limit. In mode `everything`, raise TurnlinkError if not."""
        if self.size_bytes > _MAX_BYTES_BY_MODE[self._mode] and self._mode == "everything":
            raise TurnlinkError(f"the recording size of {self.size_bytes:,} bytes exceeds 2 GB; record fewer episodes")
        return self.size_bytes <= _MAX_BYTES_BY_MODE[self._mode]

    def _process_buffered_turns(self) -> None:
        """Compute the rewards of the buffered turns, and store their sampled decisions."""
        if not self._buffered_turns:
            return
        states, final_flags, turn_decisions = zip(*self._buffered_turns, strict=True)
        self._buffered_turns, self._buffered_row_count = [], 0
        state_counts = [len(state.episode) for state in states]
        episode_indices = np.concatenate([state.episode for state in states], dtype=np.int32)
        turn_indices, row_counts = np.zeros((2, len(episode_indices)), np.int32)
        columns = [np.empty(0)]
        if decisions := list(filter(None, turn_decisions)):
            has_decisions = np.repeat(list(map(bool, turn_decisions)), state_counts)
            fields = map(concatenate_rows, zip(*decisions, strict=True))
            turn_indices[has_decisions], row_counts[has_decisions], *columns = fields
        agent_ids = columns[0]
        retained_rows = self._accumulator.add_states(
            episode_indices,
            np.repeat(final_flags, state_counts),
            *self._compute_rewards(states),
            turn_indices,
            StateRows(row_counts, agent_ids),
        )
        columns[0] = agent_ids.astype(np.int32)
        rows = slice(None) if len(retained_rows) == len(agent_ids) else retained_rows
        self._append_columns([column[..., rows] for column in columns])
        if self._accumulator.entry_count > self._compaction_threshold:
            self._compact_columns()

    def _compute_rewards(self, states: Sequence[State]) -> tuple[Float64Array, StateRows | None]:
        """Return the `rewards` and `reward_rows` of `RewardAccumulator.add_states`."""
        if self.reward_function is None:
            return np.empty(0), None
        state = State.concatenate_states(states)
        if self._accumulator.is_team_reward:
            return np.array(self.reward_function.compute_team_rewards(state)), None
        agent_counts = np.bincount(state.broadcast_to_agents(np.arange(len(state.episode))), None, len(state.episode))
        rows = StateRows(agent_counts.astype(np.int32), get_agent_ids(self._description, state))
        return np.array(self.reward_function.compute_agent_rewards(state)), rows

    def _append_columns(self, columns: list[NDArray[Any]]) -> None:
        """Store `columns`, in the order of `_COLUMN_NAMES`, for the accumulator's newest entries."""
        end = self._accumulator.entry_count
        start = end - len(columns[0])
        if start == end:
            return
        for name, new_values in zip(_COLUMN_NAMES, columns, strict=True):
            column = self._columns[name]
            if column.shape[-1] < end:
                dtype = np.result_type(column, new_values)
                self._columns[name] = np.empty((*new_values.shape[:-1], len(self._accumulator.entries)), dtype)
                if start:
                    self._columns[name][..., :start] = column[..., :start]
            self._columns[name][..., start:end] = new_values
        self.size_bytes += columns[1].nbytes + columns[2].nbytes

    def _compact_columns(self) -> None:
        """Compact the accumulator's entries, and remove the same rows from the columns."""
        entry_count = self._accumulator.entry_count
        retained_indices = self._accumulator.compact_entries()
        if len(retained_indices) < entry_count:
            for column in self._columns.values():
                for row in np.atleast_2d(column):
                    row[: len(retained_indices)] = row[retained_indices]

    def _store_state(self, state: State, outputs: FloatArray | None) -> None:
        """Store `state`, with `outputs` as extra agent columns and an is-final flag as an extra world column."""
        if self.records_states:
            agent_outputs = np.full(
                (self._output_count, state.agents.shape[1]), np.nan, getattr(outputs, "dtype", np.float32)
            )
            if outputs is not None:
                agent_outputs[:, state.get_controlled_mask(self._description)] = outputs
            is_final = np.full((1, len(state.episode)), outputs is None, np.float32)
            state = state._replace(
                world=np.vstack([state.world, is_final]), agents=np.vstack([state.agents, agent_outputs])
            )
            self._states.append((self._logical_time, state))
            self.size_bytes += state.agents.nbytes

    def _sort_rows_by_episode(
        self, row_episode_indices: IntArray, row_mask: Any, selected_episode_indices: IntArray | None
    ) -> Any:
        """Return the indices of the rows in `row_mask`, stably sorted by `row_episode_indices`.

        Unless `selected_episode_indices` is None, rows of other episodes are excluded.
        """
        rows = np.flatnonzero(
            row_mask
            if selected_episode_indices is None
            else row_mask & np.isin(row_episode_indices, selected_episode_indices)
        )
        key_dtype = np.uint16 if len(self._start_times) <= 1 << 16 else np.int32  # NumPy radix-sorts uint16
        return rows[np.argsort(row_episode_indices[rows].astype(key_dtype), kind="stable")]

    def get_turns(self, episode_indices: IntArray | None = None) -> Turns:
        """Return the decisions of the finished `episode_indices`, or of all episodes if None."""
        self._process_buffered_turns()
        self._compact_columns()
        entries = self._accumulator.entries[: self._accumulator.entry_count]
        rows = self._sort_rows_by_episode(entries["episode"], np.ones(len(entries), bool), episode_indices)
        fields = {name: entries[name][rows] for name in Turns._fields if name not in _COLUMN_NAMES}
        return Turns(**fields, **{name: column.take(rows, axis=-1) for name, column in self._columns.items()})

    def _concatenate_states(self, episode_indices: IntArray | None = None) -> State:
        """Return the states of the latest attempt at `episode_indices` (all if None), sorted by episode and turn."""
        timestamps, batches = map(list, zip(*self._states, strict=True))
        states = State.concatenate_states(batches)
        is_current_attempt = (
            np.repeat(timestamps, [len(batch.episode) for batch in batches]) >= self._start_times[states.episode]
        )
        return states.take_episodes(self._sort_rows_by_episode(states.episode, is_current_attempt, episode_indices))

    def get_frames(self) -> StateFrames:
        """Return all recorded states, with the outputs that their agents received."""
        states = self._concatenate_states()
        column_count = len(self._description.expanded_columns[2])
        simulator_states = states._replace(world=states.world[:-1], agents=states.agents[:column_count])
        return StateFrames(simulator_states, states.world[-1] != 0, states.agents[column_count:])

    def export_episodes(self, episode_indices: IntArray) -> NamedArrays:
        """Return the recorded data of the finished `episode_indices`, for `restore_episodes`."""
        states = serialize_state(self._concatenate_states(episode_indices)) if self.records_states else {}
        return self.get_turns(episode_indices).to_arrays() | states

    def restore_episodes(self, arrays: NamedArrays) -> None:
        """Add the episodes in `arrays`, a result of `export_episodes`."""
        turns = Turns.from_arrays(arrays)
        self._accumulator.restore_entries(turns.episode, turns.turn, turns.reward, turns.wait, turns.left)
        self._append_columns([getattr(turns, name) for name in _COLUMN_NAMES])
        if self.records_states:
            self._states.append((self._logical_time, deserialize_state(arrays)))
