"""Per-agent state that persists between turns."""

from typing import Any

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.step_data import FloatArray, IntArray
from ...compiled.jit import compile_kernel

_MAX_ELEMENT_COUNT = 1 << 28


class AgentMemory:
    """Storage for `row_size` values per agent of each running episode, initially 0.

    Each running episode occupies a slot, which is reused after it ends. Within a slot, rows are indexed by agent id.
    """

    def __init__(self, episode_count: int, row_size: int, dtype: Any) -> None:
        self._episode_slots = np.full(episode_count, -1, np.int32)
        self._free_slots = np.empty(0, np.int32)
        self._storage = np.zeros((0, 1, row_size), dtype)

    def begin_episodes(self, episode_indices: IntArray) -> None:
        """Assign a zeroed slot to each of `episode_indices`, releasing the slot of any earlier attempt."""
        self.end_episodes(episode_indices[self._episode_slots[episode_indices] >= 0])
        if (missing_slot_count := len(episode_indices) - len(self._free_slots)) > 0:
            new_slots = len(self._storage) + np.arange(missing_slot_count, dtype=np.int32)
            self._free_slots = np.concatenate([self._free_slots, new_slots])
            self._storage = np.pad(self._storage, ((0, missing_slot_count), (0, 0), (0, 0)))
        self._episode_slots[episode_indices] = self._free_slots[: len(episode_indices)]
        self._free_slots = self._free_slots[len(episode_indices) :]
        self._storage[self._episode_slots[episode_indices]] = 0

    def end_episodes(self, episode_indices: IntArray) -> None:
        self._free_slots = np.concatenate([self._free_slots, self._episode_slots[episode_indices]])
        self._episode_slots[episode_indices] = -1

    def read_rows(self, episode_indices: IntArray, episode_offsets: IntArray, agent_ids: FloatArray) -> FloatArray:
        """Return a copy of the rows of `agent_ids`, which `episode_offsets` partitions among `episode_indices`."""
        rows = np.empty((len(agent_ids), self._storage.shape[2]), self._storage.dtype)
        if not _copy_rows(self._storage, self._episode_slots, episode_indices, episode_offsets, agent_ids, rows, False):
            self._grow_storage(agent_ids)
            _copy_rows(self._storage, self._episode_slots, episode_indices, episode_offsets, agent_ids, rows, False)
        return rows

    def write_rows(
        self, episode_indices: IntArray, episode_offsets: IntArray, agent_ids: FloatArray, rows: FloatArray
    ) -> None:
        """Store `rows`, which `read_rows` returned for the same agents."""
        _copy_rows(self._storage, self._episode_slots, episode_indices, episode_offsets, agent_ids, rows, True)

    def _grow_storage(self, agent_ids: FloatArray) -> None:
        slot_count, capacity, row_size = self._storage.shape
        max_capacity = _MAX_ELEMENT_COUNT // (slot_count * row_size)
        if len(invalid_ids := agent_ids[(agent_ids < 0) | (agent_ids >= max_capacity) | (agent_ids % 1 != 0)]):
            raise TurnlinkError(
                f"cannot allocate memory for agent id {invalid_ids[0]:g}: with {slot_count:,} concurrent episodes, "
                f"ids must be integers from 0 to {max_capacity - 1:,}"
            )
        new_capacity = min(max(int(agent_ids.max()) + 1, 2 * capacity), max_capacity)
        self._storage = np.pad(self._storage, ((0, 0), (0, new_capacity - capacity), (0, 0)))


@compile_kernel
def _copy_rows(
    storage: FloatArray,
    episode_slots: IntArray,
    episode_indices: IntArray,
    episode_offsets: IntArray,
    agent_ids: FloatArray,
    rows: FloatArray,
    is_write: bool,
) -> bool:
    """Copy `rows` to `storage` if `is_write`, and otherwise the reverse. Return False at an out-of-range id."""
    for index in range(len(episode_indices)):
        slot = np.uint32(episode_slots[episode_indices[index]])
        for row in range(np.uint32(episode_offsets[index]), np.uint32(episode_offsets[index + 1])):
            if not 0 <= agent_ids[row] < storage.shape[1] or agent_ids[row] != np.floor(agent_ids[row]):
                return False
            for column in range(rows.shape[1]):
                if is_write:
                    storage[slot, np.uint32(agent_ids[row]), column] = rows[row, column]
                else:
                    rows[row, column] = storage[slot, np.uint32(agent_ids[row]), column]
    return True
