"""A uniform grid of tiles, which makes the cost of neighbor search per agent independent of the size of a side.

At the start of each turn, a copy of the side's positions is sorted by tile in row-major order. The tiles of one row
that overlap a search range are then a contiguous range of the copy. Penalty terms are summed in the order of the copy,
so that order affects the last bit of the results.
"""

from typing import Any

import numpy as np

from ...compiled.jit import Record, compile_inline, to_int64, to_uint64
from .cells import copy_position, get_agent_indices, get_side_offset
from .layout import WorldArrays
from .positions import unpack_x, unpack_y
from .settings import MAX_MAP_SIZE


@compile_inline
def _fit_tiles(world: WorldArrays, side_index: Any) -> None:
    """Fit a grid to the side's bounding box, with at most about one tile per agent. Tiles are twice as high as wide."""
    side = world.sides[side_index]
    left = bottom = np.uint16(MAX_MAP_SIZE)
    right = top = np.uint16(0)
    for agent_index in get_agent_indices(world, side_index):
        x = np.uint16(unpack_x(world.positions[agent_index]))
        y = np.uint16(unpack_y(world.positions[agent_index]))
        left, right = min(left, x), max(right, x)
        bottom, top = min(bottom, y), max(top, y)
    side.left = min(left, right)
    side.bottom = min(bottom, top)
    side.tile_shift = 1
    while side.tile_shift == 1 or side.column_count * side.row_count > side.alive_count + 8:
        side.tile_shift += 1
        side.column_count = (to_int64(right) - side.left >> side.tile_shift) + 1
        side.row_count = (to_int64(top) - side.bottom >> side.tile_shift + 1) + 1


@compile_inline
def sort_into_tiles(world: WorldArrays, side_index: Any, max_displacement: int) -> None:
    """Copy the side's positions in tile order, by counting sort. Agents may then move `max_displacement` cells."""
    _fit_tiles(world, side_index)
    side = world.sides[side_index]
    tile_base = 2 * get_side_offset(world, side_index)
    agent_indices = get_agent_indices(world, side_index)
    side.max_displacement = max_displacement
    left = to_int64(side.left)
    bottom = to_int64(side.bottom)
    shift = to_int64(side.tile_shift)
    column_count = to_int64(side.column_count)
    end_tile = tile_base + column_count * to_int64(side.row_count) + 2
    for tile_index in range(to_uint64(tile_base), to_uint64(end_tile)):
        world.tile_offsets[tile_index] = 0
    # `tile_permutation` temporarily holds each agent's tile index.
    for agent_index in agent_indices:
        position = world.positions[agent_index]
        row = (unpack_y(position) - bottom) >> (shift + 1)
        column = (unpack_x(position) - left) >> shift
        world.tile_permutation[agent_index] = tile_base + 1 + row * column_count + column
    for agent_index in agent_indices:
        world.tile_offsets[to_uint64(world.tile_permutation[agent_index] + 1)] += 1
    prefix_sum = len(world.agents) + get_side_offset(world, side_index)
    for tile_index in range(to_uint64(tile_base), to_uint64(end_tile)):
        prefix_sum += world.tile_offsets[tile_index]
        world.tile_offsets[tile_index] = prefix_sum
    for agent_index in agent_indices:
        tile_index = to_uint64(world.tile_permutation[agent_index])
        sorted_index = world.tile_offsets[tile_index]
        world.tile_offsets[tile_index] = sorted_index + 1
        world.tile_permutation[sorted_index] = agent_index
        world.tile_permutation[agent_index] = sorted_index
        copy_position(world, agent_index, sorted_index)


@compile_inline
def find_tiles(world: WorldArrays, side_index: Any, mover: Record) -> None:
    """Store in `mover` the rectangle of the side's tiles that overlaps its search range.

    `tile_row_count` is an upper bound that does not depend on the mover's position. It is 0 for an untiled side.
    """
    side = world.sides[side_index]
    tile_base = 2 * get_side_offset(world, side_index)
    search_radius = to_int64(mover.radius) + side.max_displacement
    shift = to_int64(side.tile_shift)
    x = unpack_x(mover.position) - side.left
    y = unpack_y(mover.position) - side.bottom
    column_count = to_int64(side.column_count)
    row_count = to_int64(side.row_count)
    left = max(x - search_radius >> shift, 0)
    right = min((x + search_radius >> shift) + 1, column_count)
    bottom = max(y - search_radius >> shift + 1, 0)
    top = min((y + search_radius >> shift + 1) + 1, row_count)
    mover.start_tile = tile_base + bottom * column_count + left
    mover.end_tile = tile_base + top * column_count * (left < right)
    mover.tile_column_count = right - left
    mover.tile_row_stride = column_count
    mover.tile_row_count = min((2 * search_radius - 1 >> shift + 1) + 2, row_count) * side.is_tiled


@compile_inline
def resolve_agent_index(world: WorldArrays, position_index: Any) -> Any:
    """Return the index of the agent whose position, or its sorted copy, is at `position_index`."""
    if position_index < len(world.agents):
        return to_uint64(position_index)
    return to_uint64(world.tile_permutation[to_uint64(position_index)])
