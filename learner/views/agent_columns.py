"""Gathering of world, squad and agent columns into one array with a row per agent."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray, State
from ...compiled.jit import compile_kernel
from ...compiled.simd import LANE_COUNT, load_vector, store_vector

CONTROLLED, ID = 0, 1
"""The indices of the two columns with which every `AgentColumns.columns` begins."""

_WORLD, _SQUADS, _AGENTS, _CONSTANT, _ROW_INDEX = range(5)
_DEFAULT, _PERIOD = range(2)
# Below this row count, zeroing the whole array is faster than zeroing only its padding.
_FULL_CLEAR_ROW_LIMIT = 64


class AgentColumns(NamedTuple):
    """Selected columns of a state, broadcast to one row per agent."""

    columns: FloatArray  # [column, agent], padded for SIMD loads
    episode_offsets: IntArray  # the first agent of each episode, followed by the agent count


def allocate_padded_array(column_count: int, row_count: int, dtype: Any = np.float32) -> FloatArray:
    """Allocate a [column, row] array with `LANE_COUNT` extra rows of zeros, which SIMD accesses may overrun into.

    The first `row_count` rows may be uninitialized.
    """
    if row_count < _FULL_CLEAR_ROW_LIMIT:
        return np.zeros((column_count, row_count + LANE_COUNT), dtype)
    array = np.empty((column_count, row_count + LANE_COUNT), dtype)
    array[:, row_count:] = 0
    return array


class ColumnGatherer:
    """A callable that builds the `AgentColumns` of a state: `controlled`, `id`, and then `column_names`.

    A column that the simulator does not send is filled with its value in `defaults`, or with 0. A periodic value is
    reduced modulo its period, unless it is at most half a period below 0, because angles are commonly given either
    from -180 to 180 or from 0 to 360.
    """

    def __init__(
        self, description: Description, column_names: Sequence[str], defaults: Mapping[str, float] = {}
    ) -> None:
        self.column_names = ("controlled", "id", *column_names)
        fallback_sources = {name: (_ROW_INDEX if name == "id" else _CONSTANT, 0) for name in self.column_names}
        self._sources = np.array(
            [description.columns.get(name, fallback_sources[name]) for name in self.column_names], np.int32
        )
        defaults_and_periods = ({"controlled": 1, **defaults}, description.column_periods)
        self._defaults_and_periods = np.array(
            [[mapping.get(name, 0) for name in self.column_names] for mapping in defaults_and_periods], np.float64
        )

    def __call__(self, state: State) -> AgentColumns:
        columns = allocate_padded_array(len(self.column_names), state.agents.shape[1], state.agents.dtype)
        episode_offsets = np.empty(len(state.episode) + 1, np.int32)
        _gather_columns(*state[1:], self._sources, self._defaults_and_periods, columns, episode_offsets)
        return AgentColumns(columns, episode_offsets)


@compile_kernel
def is_all_finite(table: FloatArray) -> bool:
    """Return whether the two-dimensional `table` contains neither NaN nor infinity."""
    is_finite = True
    for column in range(table.shape[0]):
        for row in range(table.shape[1]):
            is_finite &= abs(table[column, row]) < np.inf
    return is_finite


@compile_kernel
def are_tables_finite(world: FloatArray, squads: FloatArray, agents: FloatArray) -> bool:
    """Return `is_all_finite` of a state's three tables, with the overhead of one call."""
    return is_all_finite(world) and is_all_finite(squads) and is_all_finite(agents)


@compile_kernel
def _gather_columns(
    squad_counts: IntArray,
    agent_counts: IntArray,
    world: FloatArray,
    squads: FloatArray,
    agents: FloatArray,
    column_sources: IntArray,
    defaults_and_periods: Float64Array,
    columns: FloatArray,
    episode_offsets: IntArray,
) -> None:
    """Fill `columns` and `episode_offsets` from a state. `column_sources` holds (table index, column index) pairs."""
    squad = episode_offsets[0] = 0
    for episode in range(len(squad_counts)):
        episode_offsets[episode + 1] = episode_offsets[episode]
        for _ in range(squad_counts[episode]):
            episode_offsets[episode + 1] += agent_counts[squad]
            squad += 1
    total_agent_count = episode_offsets[len(squad_counts)]
    for column in range(len(column_sources)):
        source_table = column_sources[column, 0]
        source_index = column_sources[column, 1]
        offset = column * columns.shape[1]
        if source_table == _AGENTS:
            for row in range(0, total_agent_count - LANE_COUNT + 1, LANE_COUNT):
                store_vector(columns, offset + row, load_vector(agents, source_index * total_agent_count + row))
            for row in range(total_agent_count - total_agent_count % LANE_COUNT, total_agent_count):
                columns[column, row] = agents[source_index, row]
        elif source_table == _SQUADS:
            for squad in range(len(agent_counts)):
                for row in range(0, agent_counts[squad], LANE_COUNT):
                    store_vector(columns, offset + row, squads[source_index, squad])
                offset += agent_counts[squad]
        elif source_table == _ROW_INDEX:
            for episode in range(len(squad_counts)):
                for row in range(episode_offsets[episode], episode_offsets[episode + 1]):
                    columns[column, row] = row - episode_offsets[episode]
        else:
            for episode in range(len(squad_counts)):
                value = (
                    world[source_index, episode] if source_table == _WORLD else defaults_and_periods[_DEFAULT, column]
                )
                for row in range(episode_offsets[episode], episode_offsets[episode + 1], LANE_COUNT):
                    store_vector(columns, offset + row, value)
        period = columns.dtype.type(defaults_and_periods[_PERIOD, column])
        if period > 0:
            for row in range(total_agent_count):
                if not -period / 2 <= columns[column, row] <= period:
                    columns[column, row] %= period
