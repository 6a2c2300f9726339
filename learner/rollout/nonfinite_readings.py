"""Tracking of the columns in which a simulator sends missing or infinite readings."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import IntArray, State
from ..views.agent_columns import are_tables_finite

_MISSING_FLAG = 1
_INFINITE_FLAG = 2


class NonfiniteColumn(NamedTuple):
    """A column that has had a missing or an infinite reading."""

    name: str
    kind: Literal["missing", "infinite"]


class NonfiniteReadingTracker:
    """Records which columns had missing or infinite readings in each of `episode_count` episodes.

    Attributes:
        flags: Bit flags, indexed [column, episode].
        has_nonfinite_reading: Whether any state passed to `add_state` had such a reading.
    """

    def __init__(self, description: Description, episode_count: int) -> None:
        self.flags = np.zeros((len(description.columns), episode_count), np.uint8)
        self.has_nonfinite_reading = False

    def begin_episodes(self, episode_indices: IntArray) -> None:
        if self.has_nonfinite_reading:
            self.flags[:, episode_indices] = 0

    def add_state(self, state: State) -> None:
        if are_tables_finite(state.world, state.squads, state.agents):
            return
        self.has_nonfinite_reading = True
        row_episodes = state.episode, state.episode.repeat(state.squad_count), state.broadcast_to_agents(state.episode)
        column_offset = 0
        for table, episodes in zip((state.world, state.squads, state.agents), row_episodes, strict=True):
            for flag, mask in ((_MISSING_FLAG, np.isnan(table)), (_INFINITE_FLAG, np.isinf(table))):
                column_indices, row_indices = mask.nonzero()
                self.flags[column_offset + column_indices, episodes[row_indices]] |= flag
            column_offset += len(table)


def find_nonfinite_columns(description: Description, flags: NDArray[np.uint8]) -> set[NonfiniteColumn]:
    """Return the observable columns that `flags`, indexed [column, episode], marks in any episode."""
    if not flags.any():
        return set()
    column_flags = dict(zip(description.columns, np.bitwise_or.reduce(flags, axis=1).tolist(), strict=True))
    return {
        column
        for name in description.observable_columns
        for column, flag in (
            (NonfiniteColumn(name, "missing"), _MISSING_FLAG),
            (NonfiniteColumn(name, "infinite"), _INFINITE_FLAG),
        )
        if column_flags[name] & flag
    }
