"""Packed positions and SIMD range queries on them. A position is an int32 with x in its low 16 bits and y above."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...bridge.protocol.step_data import IntArray
from ...compiled.jit import compile_inline, to_int64
from ...compiled.simd import LANE_COUNT
from .settings import FLOAT_TOLERANCE

SHORT_BLOCK_SIZE = 16
"""The number of positions that `scan_short_block` tests. `side_capacity` is a multiple of it."""
BLOCK_SIZE = 64
"""The number of positions that `scan_block` tests."""

_COORDINATE_BITS = 16


@compile_inline
def pack_position(x: Any, y: Any) -> Any:
    return (to_int64(y) << _COORDINATE_BITS) + to_int64(x)


@compile_inline
def unpack_x(position: Any) -> Any:
    return to_int64(position) & (1 << _COORDINATE_BITS) - 1


@compile_inline
def unpack_y(position: Any) -> Any:
    return to_int64(position) >> _COORDINATE_BITS


@compile_inline
def compute_squared_distance(position: Any, other_position: Any) -> Any:
    dx = unpack_x(other_position) - unpack_x(position)
    dy = unpack_y(other_position) - unpack_y(position)
    return dx * dx + dy * dy


@compile_inline
def to_squared_radius(distance: Any) -> Any:
    """Return the largest integer squared distance that is within `distance`, inclusive."""
    return np.int32(math.floor(min(distance, 4096.0) ** 2 + FLOAT_TOLERANCE))


def _make_range_intrinsic(block_size: int) -> Any:
    """Create a numba intrinsic that tests `block_size` positions and returns a bitmask of those in range.

    The intrinsic's arguments are `(positions, start_index, center, squared_radius)`.
    """
    int32_type = ir.IntType(32)
    int64_type = ir.IntType(64)
    int32_vector_type = ir.VectorType(int32_type, LANE_COUNT)
    int16_vector_type = ir.VectorType(ir.IntType(_COORDINATE_BITS), 2 * LANE_COUNT)

    def emit_range_test(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def select_lanes(vector: Any, lanes: Any) -> Any:
            return builder.shuffle_vector(vector, vector, ir.Constant(int32_vector_type, list(lanes)))

        def broadcast_scalar(scalar: Any) -> Any:
            vector = builder.insert_element(ir.Constant(int32_vector_type, None), scalar, int32_type(0))
            return select_lanes(vector, [0] * LANE_COUNT)

        array, start_index, center, squared_radius = values
        base_pointer = builder.gep(context.make_array(signature.args[0])(context, builder, array).data, [start_index])
        in_range_mask = int64_type(0)
        for lane_offset in range(0, block_size, LANE_COUNT):
            pointer = builder.gep(base_pointer, [int64_type(lane_offset)])
            positions = builder.load(builder.bitcast(pointer, int16_vector_type.as_pointer()), align=4)
            deltas = builder.sub(positions, builder.bitcast(broadcast_scalar(center), int16_vector_type))
            # LLVM compiles this pattern to one instruction that multiplies and adds pairs of 16-bit integers.
            extended_deltas = builder.sext(deltas, ir.VectorType(int32_type, 2 * LANE_COUNT))
            squares = builder.mul(extended_deltas, extended_deltas)
            x_squares = select_lanes(squares, range(0, 2 * LANE_COUNT, 2))
            y_squares = select_lanes(squares, range(1, 2 * LANE_COUNT, 2))
            squared_distances = builder.add(x_squares, y_squares)
            exclusive_bound = broadcast_scalar(builder.add(squared_radius, int32_type(1)))
            is_in_range = builder.icmp_signed("<", squared_distances, exclusive_bound)
            lane_mask = builder.zext(builder.bitcast(is_in_range, ir.IntType(LANE_COUNT)), int64_type)
            in_range_mask = builder.or_(in_range_mask, builder.shl(lane_mask, int64_type(lane_offset)))
        return in_range_mask

    def type_range_test(context: Any, positions: Any, start_index: Any, center: Any, squared_radius: Any) -> Any:
        return types.int64(types.int32[::1], types.int64, types.int32, types.int32), emit_range_test

    return intrinsic(type_range_test)


_short_block_intrinsic = _make_range_intrinsic(SHORT_BLOCK_SIZE)
_block_intrinsic = _make_range_intrinsic(BLOCK_SIZE)


@compile_inline
def make_low_bitmask(bit_count: int) -> Any:
    """Return a mask of the lowest `bit_count` bits, with `bit_count` clamped to [0, 64]."""
    return -1 if bit_count >= BLOCK_SIZE else (1 << max(bit_count, 0)) - 1


@compile_inline
def scan_short_block(
    positions: IntArray, start_index: int, position_count: int, center: Any, squared_radius: Any
) -> Any:
    """Like `scan_block`, but for a `position_count` of at most `SHORT_BLOCK_SIZE`."""
    in_range_mask = _short_block_intrinsic(positions, to_int64(start_index), np.int32(center), np.int32(squared_radius))
    return in_range_mask & (1 << to_int64(position_count)) - 1


@compile_inline
def scan_block(positions: IntArray, start_index: int, position_count: int, center: Any, squared_radius: Any) -> Any:
    """Return a bitmask of the `position_count` positions from `start_index` within `squared_radius` of `center`.

    Only the first `BLOCK_SIZE` positions are tested. A full block is always read, so `positions` must be padded.
    """
    in_range_mask = _block_intrinsic(positions, to_int64(start_index), np.int32(center), np.int32(squared_radius))
    return in_range_mask & make_low_bitmask(to_int64(position_count))
