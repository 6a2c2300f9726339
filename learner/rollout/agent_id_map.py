"""Renumbering of each episode's agents in order of first appearance, so that results do not depend on their ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import TABLE_NAMES, Description
from ...bridge.protocol.step_data import FloatArray, IntArray, State
from ...compiled.jit import compile_inline, compile_kernel, to_int64
from ...compiled.random import draw_bits

_EPISODE_DTYPE = np.dtype(
    [
        ("attempt", "i8"),  # unique to each start of each episode, and 0 while the episode is not running
        ("turn", "i8"),
        ("agent_count", "i8"),  # the number of distinct agents so far
        ("identity_count", "i8"),  # ids below this map to themselves, and need no hash table entry
    ]
)
_ENTRY_DTYPE = np.dtype(
    [
        ("attempt", "i8"),  # 0 marks an empty slot
        ("episode", "i8"),
        ("id", "f8"),
        ("agent_index", "i8"),
        ("last_seen_turn", "i8"),
    ]
)
# The layout of the counter array: the number of hash table entries, a logical clock that advances once per episode
# state, and then the clock value at which each agent index was last seen, which detects duplicate ids.
_ENTRY_COUNT_SLOT, _CLOCK_SLOT, _FIRST_TIMESTAMP_SLOT = range(3)
_UNCHANGED, _RENUMBERED, _CAPACITY_EXCEEDED = -1, -2, -3


class AgentIdMap:
    """A map from the simulator's agent ids to consecutive indices within each episode.

    Ids that differ from their index are stored in one open-addressing hash table for all episodes. Entries of ended
    episodes are removed when the table is resized.
    """

    def __init__(self, description: Description, episode_count: int) -> None:
        self._description = description
        self._table_index, self._column_index = description.columns["id"]
        self._episode_records = np.zeros(episode_count, _EPISODE_DTYPE)
        self._entries = np.zeros(2, _ENTRY_DTYPE)
        self._counters = np.zeros(_FIRST_TIMESTAMP_SLOT, np.int64)
        self._attempt_count = 0

    def begin_episodes(self, episode_indices: IntArray) -> None:
        _reset_episodes(self._episode_records, episode_indices, self._attempt_count)
        self._attempt_count += len(episode_indices)

    def end_episodes(self, episode_indices: IntArray) -> None:
        self._episode_records["attempt"][episode_indices] = 0

    def remap_ids(self, state: State) -> State:
        """Return `state` with agent indices in its `id` column. Raise TurnlinkError if an episode repeats an id."""
        description = self._description
        ids = state.agents[self._column_index].copy() if self._table_index == 2 else state.get_column(description, "id")
        kernel_arguments = (
            state.episode,
            state.squad_count,
            state.agent_count,
            description.births,
            description.reuses_ids,
        )
        while (
            status := _remap_ids(self._episode_records, self._entries, self._counters, ids, *kernel_arguments)
        ) == _CAPACITY_EXCEEDED:
            self._resize_table(len(ids))
        if status == _UNCHANGED:
            return state
        if status != _RENUMBERED:
            raise self._build_duplicate_id_error(state, status)
        table = getattr(state, TABLE_NAMES[self._table_index]).copy()
        row_indices = np.arange(table.shape[1])
        if self._table_index == 0:
            row_indices = state.broadcast_to_agents(row_indices)
        elif self._table_index == 1:
            row_indices = row_indices.repeat(state.agent_count)
        table[self._column_index, row_indices] = ids
        return state._replace(**{TABLE_NAMES[self._table_index]: table})

    def _resize_table(self, agent_count: int) -> None:
        """Rebuild the hash table without stale entries, with capacity for `agent_count` more agents."""
        entries = self._entries
        episode_records = self._episode_records[entries["episode"]]
        is_live = (entries["attempt"] > 0) & (entries["attempt"] == episode_records["attempt"])
        if self._description.reuses_ids:
            is_live &= entries["last_seen_turn"] == episode_records["turn"]
        self._counters[_ENTRY_COUNT_SLOT] = np.count_nonzero(is_live)
        min_capacity = int(4 * (self._counters[_ENTRY_COUNT_SLOT] + agent_count))
        self._entries = np.zeros(1 << min_capacity.bit_length(), _ENTRY_DTYPE)
        if is_live.any():
            _insert_entries(self._entries, entries[is_live])
        required_size = _FIRST_TIMESTAMP_SLOT + 2 * (self._episode_records["agent_count"].max() + agent_count)
        self._counters = np.pad(self._counters, (0, max(required_size - len(self._counters), 0)))

    def _build_duplicate_id_error(self, state: State, row_index: int) -> TurnlinkError:
        ids = state.get_column(self._description, "id")
        episodes = state.broadcast_to_agents(state.episode)
        first_row, second_row = np.flatnonzero(ids[episodes == episodes[row_index]] == ids[row_index])[:2]
        id_text = f", {ids[row_index]:.0f}" if ids[row_index] % 1 == 0 else ""
        return TurnlinkError(
            f"{self._description.name} sent duplicate ids: the agents in rows {first_row} and {second_row} of an "
            f"episode have the same id{id_text}. Ids must be unique within an episode"
        )


@compile_kernel
def _reset_episodes(episode_records: NDArray[Any], episode_indices: IntArray, attempt_count: int) -> None:
    for index in range(len(episode_indices)):
        episode = episode_records[episode_indices[index]]
        episode.attempt = attempt_count + index + 1
        episode.turn = episode.agent_count = episode.identity_count = 0


@compile_inline
def _find_slot(entries: NDArray[Any], attempt_id: int, agent_id: float) -> Any:
    """Return the slot that holds (`attempt_id`, `agent_id`), or the empty slot for it, by linear probing."""
    bits = to_int64(np.float64(agent_id + 0.0).view(np.int64))  # adding 0.0 normalizes -0.0
    slot = to_int64(draw_bits(draw_bits(attempt_id, bits >> 32), bits)) & (len(entries) - 1)
    while entries[slot].attempt and (entries[slot].attempt != attempt_id or entries[slot].id != agent_id):
        slot = (slot + 1) & (len(entries) - 1)
    return slot


@compile_kernel
def _insert_entries(entries: NDArray[Any], live_entries: NDArray[Any]) -> None:
    for index in range(len(live_entries)):
        entries[_find_slot(entries, live_entries[index].attempt, live_entries[index].id)] = live_entries[index]


@compile_inline
def _get_or_assign_index(
    episode_record: Any, episode_index: int, agent_id: float, reuses_ids: bool, entries: NDArray[Any], counters: Any
) -> Any:
    """Return the index of `agent_id` in `episode_record`, assigning the next free index to a new agent.

    If `reuses_ids`, an id that was absent on the previous turn denotes a new agent.
    """
    if not reuses_ids:
        if agent_id == episode_record.identity_count == episode_record.agent_count:
            episode_record.identity_count = episode_record.agent_count = episode_record.agent_count + 1
        if 0 <= agent_id < episode_record.identity_count and agent_id == to_int64(agent_id):
            return to_int64(agent_id)
    entry = entries[_find_slot(entries, episode_record.attempt, agent_id)]
    if not entry.attempt or (reuses_ids and entry.last_seen_turn < episode_record.turn - 1):
        counters[_ENTRY_COUNT_SLOT] += not entry.attempt
        entry.attempt = episode_record.attempt
        entry.episode = episode_index
        entry.id = agent_id
        entry.agent_index = episode_record.agent_count
        episode_record.agent_count += 1
    entry.last_seen_turn = episode_record.turn
    return entry.agent_index


@compile_kernel
def _remap_ids(
    episode_records: NDArray[Any],
    entries: NDArray[Any],
    counters: NDArray[np.int64],
    agent_ids: FloatArray,
    episode_indices: IntArray,
    squad_counts: IntArray,
    agent_counts: IntArray,
    has_births: bool,
    reuses_ids: bool,
) -> int:
    """Replace `agent_ids` in place by agent indices.

    Return `_UNCHANGED`, `_RENUMBERED`, the row of a duplicate id, or `_CAPACITY_EXCEEDED`, in which case nothing has
    been modified.
    """
    max_agent_count = 0
    for episode_index in episode_indices:
        max_agent_count = max(max_agent_count, episode_records[episode_index].agent_count)
    required_counter_count = _FIRST_TIMESTAMP_SLOT + max_agent_count + len(agent_ids)
    required_slot_count = 2 * (counters[_ENTRY_COUNT_SLOT] + len(agent_ids))
    if required_counter_count > len(counters) or required_slot_count > len(entries):
        return _CAPACITY_EXCEEDED
    status = _UNCHANGED
    squad = end = 0
    for index in range(len(episode_indices)):
        episode = episode_records[episode_indices[index]]
        start = end
        for _ in range(squad_counts[index]):
            end += agent_counts[squad]
            squad += 1
        episode.turn += 1
        # Without births, all agents appear on the first turn, so an identity mapping stays one.
        if not has_births and 0 < episode.identity_count == episode.agent_count:
            continue
        counters[_CLOCK_SLOT] += 1
        for row in range(start, end):
            agent_index = _get_or_assign_index(
                episode, episode_indices[index], np.float64(agent_ids[row]), reuses_ids, entries, counters
            )
            if counters[_FIRST_TIMESTAMP_SLOT + agent_index] == counters[_CLOCK_SLOT]:
                return row
            counters[_FIRST_TIMESTAMP_SLOT + agent_index] = counters[_CLOCK_SLOT]
            if agent_index != agent_ids[row]:
                agent_ids[row] = agent_index
                status = _RENUMBERED
    return status
