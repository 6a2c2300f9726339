"""Neighbor search: finding the agents that each mover senses.

The search collects blocks of candidate positions, scans them for agents in range, and removes agents that are occluded
or concealed. The candidates are the whole side, or in a tiled episode the tiles that overlap the range.

Each stage runs for all movers before the next stage, and empty blocks are removed in a separate stage, because a CPU
may stall loads until the addresses of all earlier stores are known.
"""

from typing import Any

import numpy as np

from ...compiled.jit import Record, compile_inline, to_int64, to_uint64
from ...compiled.simd import count_bits, find_first_bit
from .cells import get_side_offset
from .layout import ExtraArrays, WorldArrays
from .move_batch import ALL_MOVERS, ENEMIES, FRIENDS, MoveBatch
from .positions import BLOCK_SIZE, SHORT_BLOCK_SIZE, scan_block, scan_short_block
from .tiles import find_tiles
from .visibility import filter_concealed_agents, filter_occluded_agents


@compile_inline
def _get_target_side(mover: Record, relation_offset: int) -> Any:
    """Return the index of the side of the mover's `ENEMIES` or `FRIENDS`, according to `relation_offset`."""
    return np.uint32(mover.side ^ (relation_offset == ENEMIES))


@compile_inline
def _append_range(entries: Any, entry_count: int, begin_index: int, end_index: int, mover_index: int) -> Any:
    """Append the unscanned index range [`begin_index`, `end_index`) to `entries`, and return the new entry count."""
    entry = entries[to_uint64(entry_count)]
    entry.length = end_index - begin_index
    entry.start_index = begin_index
    entry.mover_index = mover_index
    return entry_count + 1


@compile_inline
def _get_nonempty_mask(entries: Any, start_index: int, entry_count: int) -> Any:
    """Return a bitmask of the entries with a nonzero `mask` or `length`, among up to 64 from `start_index`."""
    nonempty_mask = 0
    for i in range(min(entry_count - start_index, BLOCK_SIZE)):
        nonempty_mask |= to_int64(entries[to_uint64(start_index + i)].mask != 0) << i
    return nonempty_mask


@compile_inline
def compact_blocks(blocks: Any, block_count: int) -> Any:
    """Remove the empty blocks from the first `block_count` of `blocks`, keeping the order, and return the new count."""
    nonempty_count = to_uint64(0)
    for start_index in range(0, block_count, BLOCK_SIZE):
        nonempty_mask = _get_nonempty_mask(blocks, start_index, block_count)
        while nonempty_mask:
            blocks[nonempty_count] = blocks[to_uint64(start_index + find_first_bit(nonempty_mask))]
            nonempty_mask &= nonempty_mask - 1
            nonempty_count += to_uint64(1)
    return to_int64(nonempty_count)


@compile_inline
def _collect_tile_ranges(
    world: WorldArrays, batch: MoveBatch, mover_indices: Any, mover_count: int, relation_offset: int
) -> Any:
    """Fill `batch.candidate_ranges` with one range per mover and row of tiles, and return the number of ranges.

    A mover in an untiled episode gets one range, which covers the whole target side.
    """
    range_count = 0
    for i in range(mover_count):
        mover = batch.movers[mover_indices[i]]
        find_tiles(world, _get_target_side(mover, relation_offset), mover)
    for i in range(mover_count):
        mover = batch.movers[mover_indices[i]]
        tile = mover.start_tile
        column_count = mover.tile_column_count
        row_stride = mover.tile_row_stride
        end_tile = mover.end_tile
        mover_index = mover_indices[i]
        if not mover.tile_row_count:
            side_index = _get_target_side(mover, relation_offset)
            range_count = _append_side_range(world, side_index, batch.candidate_ranges, range_count, mover_index)
        # The row count does not depend on the mover's position, which makes the loop's branch predictable.
        for _ in range(mover.tile_row_count):
            in_bounds_mask = -to_int64(tile < end_tile)
            begin_index = world.tile_offsets[to_uint64(tile & in_bounds_mask)]
            end_index = world.tile_offsets[to_uint64(tile + column_count & in_bounds_mask)]
            range_count = _append_range(
                batch.candidate_ranges, range_count, to_int64(begin_index), to_int64(end_index), mover_index
            )
            tile += row_stride
    return range_count


@compile_inline
def _append_side_range(world: WorldArrays, side_index: Any, entries: Any, entry_count: int, mover_index: int) -> Any:
    """Append the range of all living agents of side `side_index` to `entries`, and return the new entry count."""
    begin_index = get_side_offset(world, side_index)
    return _append_range(
        entries, entry_count, begin_index, begin_index + world.sides[side_index].alive_count, mover_index
    )


@compile_inline
def _collect_blocks(
    world: WorldArrays, batch: MoveBatch, mover_indices: Any, mover_count: int, relation_offset: int
) -> Any:
    """Fill `batch.neighbor_blocks` with the unscanned blocks that the movers must search, and return their count."""
    block_count = 0
    if not len(world.tile_permutation):  # without tiles, a side has at most two blocks
        for i in range(mover_count):
            side_index = _get_target_side(batch.movers[mover_indices[i]], relation_offset)
            block_count = _append_side_range(world, side_index, batch.neighbor_blocks, block_count, mover_indices[i])
        for i in range(mover_count if world.side_capacity > BLOCK_SIZE else 0):
            block = batch.neighbor_blocks[i]
            side_end = block.start_index + block.length
            _append_range(
                batch.neighbor_blocks, block_count, block.start_index + BLOCK_SIZE, side_end, block.mover_index
            )
            block_count += block.length > BLOCK_SIZE
        return block_count
    range_count = _collect_tile_ranges(world, batch, mover_indices, mover_count, relation_offset)
    for start_index in range(0, range_count, BLOCK_SIZE):
        nonempty_mask = _get_nonempty_mask(batch.candidate_ranges, start_index, range_count)
        while nonempty_mask:
            candidate_range = batch.candidate_ranges[to_uint64(start_index + find_first_bit(nonempty_mask))]
            begin_index = to_int64(candidate_range.start_index)
            end_index = candidate_range.start_index + candidate_range.length
            mover_index = candidate_range.mover_index
            block_count = _append_range(batch.neighbor_blocks, block_count, begin_index, end_index, mover_index)
            while (begin_index := begin_index + BLOCK_SIZE) < end_index:
                block_count = _append_range(batch.neighbor_blocks, block_count, begin_index, end_index, mover_index)
            nonempty_mask &= nonempty_mask - 1
    return block_count


@compile_inline
def _scan_blocks(world: WorldArrays, batch: MoveBatch, block_count: int, relation_offset: int) -> None:
    """Replace each block's `length` with the `mask` of its agents that are in range, excluding the mover itself."""
    for i in range(block_count):
        block = batch.neighbor_blocks[i]
        mover = batch.movers[block.mover_index]
        block_start = to_int64(block.start_index)
        if world.side_capacity == SHORT_BLOCK_SIZE:
            neighbor_mask = scan_short_block(
                world.positions, block_start, block.length, mover.position, mover.squared_radius
            )
        else:
            neighbor_mask = scan_block(world.positions, block_start, block.length, mover.position, mover.squared_radius)
        if relation_offset == FRIENDS:
            self_index = (
                mover.agent_index if block_start < len(world.agents) else world.tile_permutation[mover.agent_index]
            )
            self_offset = to_int64(self_index) - block_start
            neighbor_mask &= ~(to_int64(to_uint64(self_offset) < BLOCK_SIZE) << (self_offset & BLOCK_SIZE - 1))
        block.mask = neighbor_mask


@compile_inline
def _filter_hidden_agents(
    world: WorldArrays, extras: ExtraArrays, batch: MoveBatch, block_count: int, relation_offset: int
) -> None:
    """Remove concealed enemies, and all agents behind walls, from the masks of the neighbor blocks."""
    for i in range(block_count):
        block = batch.neighbor_blocks[i]
        mover = batch.movers[block.mover_index]
        block_start = to_int64(block.start_index)
        neighbor_mask = (
            filter_concealed_agents(world, extras, block_start, block.mask)
            if relation_offset == ENEMIES
            else block.mask
        )
        block.mask = filter_occluded_agents(
            world, extras, mover.position, mover.squared_radius, block_start, neighbor_mask
        )


@compile_inline
def init_mover(world: WorldArrays, mover: Record, squared_radius: Any, radius: Any) -> None:
    """Set the position, side and search radius of `mover`. `radius` is truncated to an integer number of cells."""
    mover.position = world.positions[mover.agent_index]
    mover.side = world.squads[mover.squad].side
    mover.squared_radius = squared_radius
    mover.radius = radius


@compile_inline
def find_neighbors(
    world: WorldArrays,
    extras: ExtraArrays | None,
    batch: MoveBatch,
    mover_indices: Any,
    mover_count: int,
    relation_offset: int,
) -> Any:
    """Fill `batch.neighbor_blocks` with the agents sensed by the first `mover_count` movers in `mover_indices`.

    `relation_offset` is `ENEMIES` or `FRIENDS`. Returns the number of blocks, none of which is empty.
    """
    candidate_count = _collect_blocks(world, batch, mover_indices, mover_count, relation_offset)
    _scan_blocks(world, batch, candidate_count, relation_offset)
    block_count = compact_blocks(batch.neighbor_blocks, candidate_count)
    if extras is not None and len(extras.cell_types):
        _filter_hidden_agents(world, extras, batch, block_count, relation_offset)
        block_count = compact_blocks(batch.neighbor_blocks, block_count)
    return block_count


@compile_inline
def find_agent_enemies(
    world: WorldArrays, extras: ExtraArrays | None, batch: MoveBatch, agent_index: Any, squared_radius: Any
) -> tuple[Any, Any]:
    """Find the enemies that one agent senses within `squared_radius`, and return the block count and the enemy count.

    This overwrites the first mover and the neighbor blocks of `batch`, so it must not be called during a move.
    """
    mover = batch.movers[0]
    mover.agent_index = agent_index
    mover.squad = world.agents[agent_index].squad
    init_mover(world, mover, squared_radius, np.sqrt(np.float32(squared_radius)))
    block_count = find_neighbors(world, extras, batch, ALL_MOVERS, 1, ENEMIES)
    enemy_count = 0
    for i in range(block_count):
        enemy_count += count_bits(batch.neighbor_blocks[i].mask)
    return block_count, enemy_count
