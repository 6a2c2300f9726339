"""The penalty term of one enemy, friend or goal, and its lookup tables. Each SIMD lane holds one of the eight moves."""

from typing import Any

import numpy as np

from ...bridge.protocol.step_data import FloatArray
from ...compiled.jit import compile_inline, compile_kernel, to_int64
from ...compiled.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    compute_exp2,
    compute_log2,
    compute_maximum,
    compute_sqrt,
    load_vector,
    multiply_add,
    select_lanes,
    store_vector,
)
from .cells import MOVE_X, MOVE_Y
from .layout import WorldArrays

TABLE_RADIUS = 127
"""The largest offset along each axis that the tables cover."""
# The stride is 19 modulo 256, so that nearby rows map to different cache sets.
KEY_ROW_STRIDE = 2 * TABLE_RADIUS + 21
_TABLE_CENTER = (TABLE_RADIUS * KEY_ROW_STRIDE + TABLE_RADIUS) * LANE_COUNT
POWER_TABLE_SIZE = (2 * TABLE_RADIUS + 1) * KEY_ROW_STRIDE * LANE_COUNT
CHANGE_TABLE_SIZE = 2 * POWER_TABLE_SIZE  # each offset has eight logarithms and eight signs: one cache line


@compile_inline
def compute_move_distances(dx: Any, dy: Any) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Return the distance to a target at offset (`dx`, `dy`), the distance after each move, and their difference.

    The difference is computed from the integer squared distances, so it is exactly 0 when they are equal.
    """
    new_x = dx - load_vector(MOVE_X, 0)
    new_y = dy - load_vector(MOVE_Y, 0)
    old_squared = broadcast_scalar(dx * dx + dy * dy)
    new_squared = multiply_add(new_x, new_x, new_y * new_y)
    old_distance = compute_sqrt(old_squared)
    new_distance = compute_sqrt(new_squared)
    return old_distance, new_distance, (new_squared - old_squared) / (new_distance + old_distance)


@compile_inline
def compute_relative_change(dx: Any, dy: Any) -> tuple[SimdVector, SimdVector]:
    """Return log2|c| and sign(c), where c is each move's relative change in distance to a target at (`dx`, `dy`)."""
    old_distance, _, difference = compute_move_distances(dx, dy)
    change = difference / compute_maximum(old_distance, 1)
    return select_lanes(change == 0, 0, compute_log2(abs(change))), select_lanes(
        change > 0, 1, select_lanes(change < 0, -1, 0)
    )


@compile_inline
def compute_table_key(x: Any, y: Any) -> Any:
    """Return the table key of cell (`x`, `y`). The difference between two cells' keys indexes their offset's entry."""
    return (to_int64(y) * KEY_ROW_STRIDE + to_int64(x)) * LANE_COUNT


@compile_inline
def _get_change_index(key_offset: Any) -> Any:
    return 2 * (key_offset + _TABLE_CENTER)


@compile_kernel
def tabulate_changes(table: FloatArray) -> None:
    """Fill `table` with `compute_relative_change` for every offset within `TABLE_RADIUS`."""
    for dy in range(-TABLE_RADIUS, TABLE_RADIUS + 1):
        for dx in range(-TABLE_RADIUS, TABLE_RADIUS + 1):
            logarithm, sign = compute_relative_change(np.float32(dx), np.float32(dy))
            store_vector(table, _get_change_index(compute_table_key(dx, dy)), logarithm)
            store_vector(table, _get_change_index(compute_table_key(dx, dy)) + LANE_COUNT, sign)


@compile_inline
def look_up_distance_change(world: WorldArrays, key_offset: Any) -> tuple[SimdVector, SimdVector]:
    """Return the tabulated log2|c| and sign(c) for `key_offset`, a difference of two table keys."""
    change_index = _get_change_index(key_offset)
    return load_vector(world.change_table, change_index), load_vector(world.change_table, change_index + LANE_COUNT)


@compile_inline
def add_signed_power(total: SimdVector, change: tuple[SimdVector, SimdVector], exponent: Any) -> SimdVector:
    """Return `total + g(c)`, where g(c) = sign(c) * |c|**exponent and `change` is (log2|c|, sign(c)).

    A nonzero |c| is at least 2**-25 on any map, and `exponent` is at most 4, which keeps `compute_exp2` in its domain.
    """
    return multiply_add(compute_exp2(change[0] * exponent), change[1], total)


@compile_kernel
def tabulate_powers(change_table: FloatArray, exponents: FloatArray, power_tables: FloatArray) -> None:
    """Fill `power_tables` with sign(c) * |c|**r for each r in `exponents`, as computed by `add_signed_power`."""
    for table_index, r in enumerate(exponents):
        for offset in range(0, POWER_TABLE_SIZE, LANE_COUNT):
            change = load_vector(change_table, 2 * offset), load_vector(change_table, 2 * offset + LANE_COUNT)
            store_vector(
                power_tables, table_index * POWER_TABLE_SIZE + offset, add_signed_power(broadcast_scalar(0), change, r)
            )


@compile_inline
def look_up_signed_power(world: WorldArrays, key_offset: Any) -> SimdVector:
    """Return the tabulated sign(c) * |c|**r. `key_offset` is a table key difference plus the power table's offset."""
    return load_vector(world.power_tables, key_offset + _TABLE_CENTER)


@compile_inline
def compute_mana_change(dx: Any, dy: Any, distance_threshold: Any) -> SimdVector:
    """Return 100 times each move's change in one term of eq. 1.1 of Abbass and Barlow, for a target at (`dx`, `dy`)."""
    old_distance, new_distance, difference = compute_move_distances(dx, dy)
    direction = select_lanes(new_distance < distance_threshold, 1, -1)
    return multiply_add(
        direction, difference, 100 * (direction - select_lanes(old_distance < distance_threshold, 1, -1))
    )
