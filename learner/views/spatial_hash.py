"""Spatial hashing for the `agent` view, which keeps the cost per agent independent of the number of agents.

A small episode whose controlled agents are contiguous and on one team is processed in place, by brute force. Any other
episode is copied once per controlled team and sorted by class (controlled friends, other friends, enemies) and then by
square tile, with tiles at least as large as the sensor range. The neighbors of `LANE_COUNT` consecutive agents in a row
of tiles then lie in nine index ranges (three classes by three rows), plus up to nine across a periodic boundary.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import FloatArray, IntArray
from ...compiled.jit import compile_inline, compile_kernel, to_int64, to_uint64
from ...compiled.simd import LANE_COUNT
from .agent_columns import CONTROLLED, allocate_padded_array
from .agent_inputs import (
    SENSOR_RANGE,
    TEAM,
    Periods,
    X,
    Y,
    compute_lane_inputs,
    compute_team_mean_inputs,
    compute_team_statistics,
)

_MAX_BRUTE_FORCE_AGENTS = 96
_AGENT_CLASS_COUNT = 3


class SpatialHashBuffers(NamedTuple):
    """Scratch arrays for `compute_agent_inputs`."""

    sorted_columns: FloatArray
    sorted_inputs: FloatArray
    controlled_ranks: IntArray  # each agent's index among its episode's controlled agents; -1 if done or uncontrolled
    source_indices: IntArray  # the original agent index of each sorted row
    tile_indices: IntArray  # each agent's flat (class, tile) index
    tile_offsets: IntArray  # the first sorted row of each (class, tile)
    neighbor_ranges: IntArray  # (start, end) pairs of sorted rows

    @classmethod
    def allocate_buffers(cls, column_count: int, input_count: int, agent_count: int, dtype: Any) -> Self:
        """Allocate buffers for episodes of up to `agent_count` agents."""
        index_arrays = (
            np.zeros(size, np.int32)
            for size in (agent_count, agent_count, agent_count, _AGENT_CLASS_COUNT * (agent_count + 1) + 2, (18, 2))
        )
        return cls(
            allocate_padded_array(column_count, agent_count, dtype),
            allocate_padded_array(input_count, agent_count, dtype),
            *index_arrays,
        )


@compile_inline
def _find_controlled_row_range(agent_columns: FloatArray, start_row: int, end_row: int) -> tuple[Any, Any, bool]:
    """Return the first controlled row, the controlled count, and whether they are contiguous and on one team."""
    first_row = end_row
    last_row = start_row
    controlled_count = 0
    for row in range(to_uint64(start_row), to_uint64(end_row)):
        if agent_columns[CONTROLLED, row] != 0:
            first_row = min(first_row, to_int64(row))
            last_row = to_int64(row)
            controlled_count = controlled_count + 1
    is_contiguous = last_row - first_row < controlled_count
    for row in range(to_uint64(first_row), to_uint64(first_row + controlled_count)):
        is_contiguous &= agent_columns[TEAM, row] == agent_columns[TEAM, first_row]
    return first_row, controlled_count, is_contiguous


@compile_inline
def _get_period(periods: Periods, axis: int) -> Any:
    if periods is None:
        return 0.0
    return periods[axis]


@compile_inline
def _compute_tile_index(position: Any, origin: Any, tile_size: Any, tile_count: int, period: Any) -> int:
    """Return the tile index of `position` on one axis. If it is periodic, the last tile takes the remainder."""
    return min(int(position % period / tile_size), tile_count - 1) if period else int((position - origin) / tile_size)


@compile_inline
def _sort_agents_into_tiles(
    agent_columns: FloatArray, start_row: int, end_row: int, team_id: Any, periods: Periods, buffers: SpatialHashBuffers
) -> tuple[int, int]:
    """Counting-sort the rows from `start_row` to `end_row` by agent class and tile, into `buffers.sorted_columns`.

    Return the number of columns and rows of the tile grid.
    """
    left = np.inf
    right = -np.inf
    bottom = np.inf
    top = -np.inf
    tile_size = 1e-30
    for row in range(start_row, end_row):
        left = min(left, agent_columns[X, row])
        right = max(right, agent_columns[X, row])
        bottom = min(bottom, agent_columns[Y, row])
        top = max(top, agent_columns[Y, row])
        tile_size = max(
            tile_size, abs(agent_columns[SENSOR_RANGE, row]) * 1.0001 if agent_columns[CONTROLLED, row] else 0
        )
    x_period, y_period = _get_period(periods, 0), _get_period(periods, 1)
    left, right = (0.0, x_period) if x_period else (left, right)
    bottom, top = (0.0, y_period) if y_period else (bottom, top)
    tile_size = max(tile_size, (right - left + top - bottom) / (end_row - start_row))
    while (np.floor((right - left) / tile_size) + 1) * (np.floor((top - bottom) / tile_size) + 1) > end_row - start_row:
        tile_size *= 1.5
    column_count = max(int((right - left) / tile_size) + (x_period == 0), 1)
    row_count = max(int((top - bottom) / tile_size) + (y_period == 0), 1)
    tile_offsets = buffers.tile_offsets
    for tile in range(_AGENT_CLASS_COUNT * column_count * row_count + 2):
        tile_offsets[tile] = 0
    for row in range(start_row, end_row):
        agent_class = 2 if agent_columns[TEAM, row] != team_id else agent_columns[CONTROLLED, row] == 0
        tile_row = _compute_tile_index(agent_columns[Y, row], bottom, tile_size, row_count, y_period)
        tile_column = _compute_tile_index(agent_columns[X, row], left, tile_size, column_count, x_period)
        tile = (agent_class * row_count + tile_row) * column_count + tile_column
        buffers.tile_indices[row - start_row] = tile
        tile_offsets[tile + 2] += 1
    for tile in range(2, _AGENT_CLASS_COUNT * column_count * row_count + 2):
        tile_offsets[tile] += tile_offsets[tile - 1]
    for agent in range(end_row - start_row):
        buffers.source_indices[tile_offsets[buffers.tile_indices[agent] + 1]] = agent
        tile_offsets[buffers.tile_indices[agent] + 1] += 1
    for column in range(len(agent_columns)):
        for row in range(end_row - start_row):
            buffers.sorted_columns[column, row] = agent_columns[
                column, np.uint32(start_row + buffers.source_indices[row])
            ]
    return column_count, row_count


@compile_inline
def _get_adjacent_tile_range(first_tile: Any, last_tile: Any, tile_count: int, period: Any) -> tuple[Any, Any]:
    """Return the half-open range from `first_tile` to `last_tile`, extended by one tile on each side.

    On a periodic axis, the range may extend past one end of the grid.
    """
    if not period:
        return max(first_tile - 1, 0), min(last_tile + 2, tile_count)
    return (0, tile_count) if last_tile - first_tile + 3 >= tile_count else (first_tile - 1, last_tile + 2)


@compile_inline
def _find_neighbor_ranges(
    buffers: SpatialHashBuffers, start_row: int, column_count: int, row_count: int, periods: Periods
) -> tuple[Any, int]:
    """Fill `buffers.neighbor_ranges` for up to `LANE_COUNT` agents at `start_row`, within one row of tiles.

    Return the number of agents covered and the number of ranges.
    """
    tile_row, left = divmod(buffers.tile_indices[buffers.source_indices[start_row]], column_count)
    agent_count = min(LANE_COUNT, buffers.tile_offsets[(tile_row + 1) * column_count] - start_row)
    range_count = 0
    right = buffers.tile_indices[buffers.source_indices[start_row + agent_count - 1]] - tile_row * column_count
    left, right = _get_adjacent_tile_range(left, right, column_count, _get_period(periods, 0))
    bottom, top = _get_adjacent_tile_range(tile_row, tile_row, row_count, _get_period(periods, 1))
    for agent_class in range(_AGENT_CLASS_COUNT):
        for neighbor_tile_row in range(bottom, top):
            wrapped_tile_row = neighbor_tile_row if periods is None else neighbor_tile_row % row_count
            first_tile = (agent_class * row_count + wrapped_tile_row) * column_count
            buffers.neighbor_ranges[range_count, 0] = buffers.tile_offsets[first_tile + max(left, 0)]
            buffers.neighbor_ranges[range_count, 1] = buffers.tile_offsets[first_tile + min(right, column_count)]
            range_count += 1
            if left < 0 or right > column_count:
                wrapped_tile = first_tile + (column_count - 1 if left < 0 else 0)
                buffers.neighbor_ranges[range_count, 0] = buffers.tile_offsets[wrapped_tile]
                buffers.neighbor_ranges[range_count, 1] = buffers.tile_offsets[wrapped_tile + 1]
                range_count += 1
    return agent_count, range_count


@compile_inline
def _compute_inputs_for_team(
    agent_columns: FloatArray,
    episode_start_row: int,
    episode_end_row: int,
    team_start_row: int,
    team_end_row: int,
    grid_shape: Any,
    periods: Periods,
    inputs: FloatArray,
    output_row: int,
    buffers: SpatialHashBuffers,
) -> None:
    """Compute the inputs of the rows from `team_start_row` to `team_end_row`, and store them at `output_row`.

    The episode occupies the rows from `episode_start_row` to `episode_end_row`. `grid_shape` is the result of
    `_sort_agents_into_tiles`, or (0, 0) if the rows are unsorted.
    """
    team_statistics = compute_team_statistics(
        agent_columns, episode_start_row, episode_end_row, agent_columns[TEAM, team_start_row], periods
    )
    row = team_start_row
    agent_count = LANE_COUNT
    range_count = 1
    buffers.neighbor_ranges[0, 0], buffers.neighbor_ranges[0, 1] = episode_start_row, episode_end_row
    while row < team_end_row:
        if grid_shape[0]:
            agent_count, range_count = _find_neighbor_ranges(buffers, row, grid_shape[0], grid_shape[1], periods)
        compute_lane_inputs(
            agent_columns,
            buffers.neighbor_ranges,
            range_count,
            row,
            team_statistics,
            periods,
            inputs,
            output_row + row - team_start_row,
        )
        row += agent_count
    compute_team_mean_inputs(inputs, output_row, output_row + team_end_row - team_start_row)


@compile_kernel
def compute_agent_inputs(
    agent_columns: FloatArray,
    agent_offsets: IntArray,
    periods: Periods,
    inputs: FloatArray,
    episode_offsets: IntArray,
    buffers: SpatialHashBuffers,
) -> int:
    """Fill `inputs` and `episode_offsets` with one row per controlled agent.

    Return 0 on success. If an episode does not fit in `buffers`, return its agent count, so that the caller can retry
    with larger buffers.
    """
    episode_offsets[0] = 0
    for episode in range(len(episode_offsets) - 1):
        start = to_int64(agent_offsets[episode])
        end = to_int64(agent_offsets[episode + 1])
        output_row = to_int64(episode_offsets[episode])
        row, controlled_count, is_contiguous = _find_controlled_row_range(agent_columns, start, end)
        episode_offsets[episode + 1] = output_row + controlled_count
        is_brute_force = is_contiguous and end - start <= _MAX_BRUTE_FORCE_AGENTS
        if not is_brute_force and end - start > len(buffers.controlled_ranks):
            return end - start
        rank = 0
        for agent in range(0 if is_brute_force else end - start):
            buffers.controlled_ranks[agent] = rank if agent_columns[CONTROLLED, start + agent] else -1
            rank += agent_columns[CONTROLLED, start + agent] != 0
        while controlled_count:
            source = agent_columns
            target = inputs
            row_bounds = (start, end, row, row + controlled_count, output_row)
            grid_shape = (0, 0)
            team_size = controlled_count
            if not is_brute_force:
                while buffers.controlled_ranks[row - start] < 0:
                    row += 1
                grid_shape = _sort_agents_into_tiles(
                    agent_columns, start, end, agent_columns[TEAM, row], periods, buffers
                )
                team_size = to_int64(buffers.tile_offsets[grid_shape[0] * grid_shape[1]])
                source = buffers.sorted_columns
                target = buffers.sorted_inputs
                row_bounds = (0, end - start, 0, team_size, 0)
            _compute_inputs_for_team(
                source,
                row_bounds[0],
                row_bounds[1],
                row_bounds[2],
                row_bounds[3],
                grid_shape,
                periods,
                target,
                row_bounds[4],
                buffers,
            )
            controlled_count -= team_size
            if not is_brute_force:
                for column in range(len(inputs)):
                    for sorted_row in range(team_size):
                        controlled_rank = buffers.controlled_ranks[np.uint32(buffers.source_indices[sorted_row])]
                        inputs[column, np.uint32(output_row + controlled_rank)] = target[column, sorted_row]
                for sorted_row in range(team_size):
                    buffers.controlled_ranks[buffers.source_indices[sorted_row]] = -1
    return 0
