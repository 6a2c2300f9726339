"""Line-of-sight and concealment filters for neighbor masks."""

from typing import Any

from ...compiled.jit import compile_inline, to_int64, to_uint64
from ...compiled.simd import find_first_bit
from .layout import ExtraArrays, WorldArrays
from .positions import BLOCK_SIZE, scan_block, unpack_x, unpack_y
from .terrain import count_walls
from .tiles import resolve_agent_index

_count_walls = compile_inline(count_walls)


@compile_inline
def _has_line_of_sight(extras: ExtraArrays, position: Any, target_position: Any) -> bool:
    """Return whether the line from `position` to `target_position` crosses no wall.

    The line has one cell per step along its longer axis, with halves rounded up. The distance field is used to skip
    steps that cannot reach a wall.
    """
    x = unpack_x(position)
    y = unpack_y(position)
    target_x = unpack_x(target_position)
    target_y = unpack_y(target_position)
    left = to_uint64(min(x, target_x))
    right = to_uint64(max(x, target_x) + 1)
    bottom = to_uint64(min(y, target_y))
    top = to_uint64(max(y, target_y) + 1)
    if not _count_walls(extras.wall_prefix_sums, left, right, bottom, top):
        return True
    step_count = max(abs(target_x - x), abs(target_y - y))
    step = 1
    while step < step_count:
        cell_x = int(x + (target_x - x) * step / step_count + 0.5)
        cell_y = int(y + (target_y - y) * step / step_count + 0.5)
        wall_distance = extras.wall_distances[to_uint64(cell_y), to_uint64(cell_x)]
        if not wall_distance:
            return False
        step += wall_distance
    return True


@compile_inline
def filter_occluded_agents(
    world: WorldArrays,
    extras: ExtraArrays,
    position: Any,
    squared_radius: Any,
    block_start_index: int,
    neighbor_mask: int,
) -> Any:
    """Return `neighbor_mask` without the agents that a wall hides from `position`.

    Bit i is the agent at `block_start_index + i`. Agents no farther than the nearest wall are visible without a test.
    """
    wall_distance = to_int64(extras.wall_distances[to_uint64(unpack_y(position)), to_uint64(unpack_x(position))])
    squared_wall_distance = wall_distance * wall_distance
    if squared_wall_distance > squared_radius:
        return neighbor_mask
    nearby_mask = scan_block(world.positions, block_start_index, BLOCK_SIZE, position, squared_wall_distance)
    remaining_mask = neighbor_mask & ~nearby_mask
    while remaining_mask:
        neighbor_position = world.positions[to_uint64(block_start_index + find_first_bit(remaining_mask))]
        is_occluded = not _has_line_of_sight(extras, position, neighbor_position)
        neighbor_mask ^= (remaining_mask & -remaining_mask) * is_occluded
        remaining_mask &= remaining_mask - 1
    return neighbor_mask


@compile_inline
def filter_concealed_agents(world: WorldArrays, extras: ExtraArrays, block_start_index: int, neighbor_mask: int) -> Any:
    """Return `neighbor_mask` without the agents concealed this turn. Bit i is agent `block_start_index + i`."""
    remaining_mask = neighbor_mask
    while remaining_mask:
        neighbor_index = resolve_agent_index(world, block_start_index + find_first_bit(remaining_mask))
        neighbor_mask ^= (remaining_mask & -remaining_mask) * extras.agent_extras[neighbor_index].is_concealed
        remaining_mask &= remaining_mask - 1
    return neighbor_mask
