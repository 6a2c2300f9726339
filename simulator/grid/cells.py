"""The occupancy bitmap, and index arithmetic for `WorldArrays`."""

from typing import Any

import numpy as np

from ...compiled.jit import Record, compile_inline, to_int64, to_uint64
from .layout import WorldArrays

# The offsets of the eight moves in SIMD lane order, followed by the zero offset of `STAY`.
MOVE_X = np.array([-1, 0, 1, -1, 1, -1, 0, 1, 0], np.float32)
MOVE_Y = np.array([-1, -1, -1, 0, 0, 1, 1, 1, 0], np.float32)
STAY = 8


@compile_inline
def get_side_offset(world: WorldArrays, side_index: Any) -> Any:
    """Return the index of the first agent of side `side_index`."""
    return to_int64(side_index) * to_int64(world.side_capacity)


@compile_inline
def get_agent_indices(world: WorldArrays, side_index: Any) -> range:
    """Return the indices of the living agents of side `side_index`."""
    start_index = get_side_offset(world, side_index)
    return range(to_uint64(start_index), to_uint64(start_index + world.sides[side_index].alive_count))


@compile_inline
def get_squad_indices(world: WorldArrays, slot_index: Any) -> range:
    return range(to_uint64(slot_index) * world.squad_count, to_uint64(slot_index + 1) * world.squad_count)


@compile_inline
def copy_position(world: WorldArrays, source_index: Any, target_index: Any) -> None:
    """Copy a packed position and its table key from `source_index` to `target_index`."""
    world.table_keys[target_index] = world.table_keys[source_index]
    world.positions[target_index] = world.positions[source_index]


@compile_inline
def get_cell_index(squad: Record, x: Any, y: Any) -> Any:
    """Return the bit index of cell (`x`, `y`) in the occupancy bitmap, for the episode of `squad`.

    The border cells, at -1 and at the map's width and height, are valid arguments.
    """
    return to_int64(squad.origin_cell_index) + to_int64(y) * to_int64(squad.row_stride) + to_int64(x)


@compile_inline
def toggle_occupancy(world: WorldArrays, cell_index: int) -> None:
    world.occupancy[to_uint64(cell_index >> 3)] ^= np.uint8(1 << (cell_index & 7))


@compile_inline
def read_occupancy_triple(world: WorldArrays, cell_index: int) -> Any:
    """Return the three occupancy bits of the cell at `cell_index` and the two cells to its right."""
    byte_index = to_uint64(cell_index >> 3)
    low_byte = to_int64(world.occupancy[byte_index])
    high_byte = to_int64(world.occupancy[byte_index + to_uint64(1)])
    return ((low_byte | high_byte << 8) >> (cell_index & 7)) & 7


@compile_inline
def get_free_move_mask(world: WorldArrays, squad: Record, cell_index: int) -> Any:
    """Return a bitmask of the eight moves from `cell_index`, set where the destination is unoccupied."""
    row_stride = to_int64(squad.row_stride)
    middle_row = read_occupancy_triple(world, cell_index - 1)
    lower_row = read_occupancy_triple(world, cell_index - row_stride - 1)
    upper_row = read_occupancy_triple(world, cell_index + row_stride - 1)
    occupied_mask = lower_row | (middle_row & 1) << 3 | (middle_row & 4) << 2 | upper_row << 5
    return occupied_mask ^ 0xFF
