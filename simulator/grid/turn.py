"""The turn loop. It interleaves the moves of a window of active episodes, so that each batch has independent movers."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import IntArray
from ...compiled.jit import Record, compile_inline, compile_kernel, to_int64, to_uint64
from ...compiled.random import draw_bits, to_bounded_int
from ...compiled.simd import find_first_bit
from .awareness import update_awareness
from .cells import get_side_offset, get_squad_indices
from .combat import fire_shots, remove_dead_agents
from .layout import BLUE, RED, ExtraArrays, WorldArrays, make_record_dtype
from .links import receive_messages, send_messages
from .move_batch import MAX_BATCH_SIZE, MoveBatch
from .movement import move_batch_one_step
from .positions import SHORT_BLOCK_SIZE, scan_short_block, to_squared_radius
from .termination import update_termination
from .terrain_effects import apply_terrain_effects
from .tiles import sort_into_tiles
from .triggers import update_trigger_states

ACTIVE_EPISODE_DTYPE = make_record_dtype(u4="slot moved_count agent_count", i4="squared_separation")
"""An episode in the window.

In a tiled episode, two agents move independently if their squared distance exceeds `squared_separation`. In an untiled
episode it is 0, and agents move one at a time.
"""

_MAX_WINDOW_AGENTS = 8192  # a larger window would not fit in the CPU cache


@compile_inline
def begin_turn(
    world: WorldArrays, extras: ExtraArrays | None, active_episode: Record, move_order: NDArray[np.uint32]
) -> None:
    """Prepare a turn of `active_episode`: shuffle its living agents into `move_order`, and update tiles and terrain."""
    slot_index = active_episode.slot
    episode = world.episodes[slot_index]
    episode.turn_rng_key = draw_bits(episode.rng_key, episode.turn)
    max_sensor_range = 0.0
    max_steps = 1
    for squad_index in get_squad_indices(world, slot_index):
        squad = world.squads[squad_index]
        squad.turn_rng_key = episode.turn_rng_key
        max_sensor_range = max(max_sensor_range, squad.sensor_range)
        max_steps = max(max_steps, math.ceil(squad.move_range))
    blue_count = to_int64(world.sides[2 * slot_index + BLUE].alive_count)
    side_offset = get_side_offset(world, 2 * slot_index)
    active_episode.moved_count = 0
    active_episode.agent_count = blue_count + world.sides[2 * slot_index + RED].alive_count
    active_episode.squared_separation = to_squared_radius(max_sensor_range + 3 * max_steps) if episode.is_tiled else 0
    episode.agent_steps += active_episode.agent_count
    random_bits = to_uint64(0)
    rng_key = episode.turn_rng_key
    red_offset = to_int64(world.side_capacity) - blue_count
    # An inside-out Fisher-Yates shuffle. Each 64-bit draw serves two ranks, and uses an odd counter because the
    # agents' own draws use the even ones.
    for rank in range(to_int64(active_episode.agent_count)):
        random_bits = random_bits << to_uint64(32) if rank & 1 else draw_bits(rng_key, rank + 1)
        swap_index = to_uint64(to_bounded_int(random_bits, rank + 1))
        move_order[rank] = move_order[swap_index]
        move_order[swap_index] = side_offset + rank + (red_offset if rank >= blue_count else 0)
    for team in range(2):
        if episode.is_tiled:
            sort_into_tiles(world, np.uint32(2 * slot_index + team), max_steps)
        if extras is not None:
            apply_terrain_effects(world, extras, np.uint32(2 * slot_index + team))


@compile_inline
def load_next_positions(
    world: WorldArrays,
    batch: MoveBatch,
    active_episode: Record,
    move_order: NDArray[np.uint32],
    start_index: int,
    max_mover_count: int,
) -> None:
    """Copy a tiled episode's next `max_mover_count` agent positions to `batch.next_positions[start_index:]`."""
    moved_count = to_int64(active_episode.moved_count)
    for mover_offset in range(min(max_mover_count, to_int64(active_episode.agent_count) - moved_count)):
        agent_index = move_order[to_uint64(moved_count + mover_offset)]
        batch.next_positions[to_uint64(start_index + mover_offset)] = world.positions[agent_index]


@compile_inline
def add_independent_movers(
    batch: MoveBatch,
    active_episode: Record,
    move_order: NDArray[np.uint32],
    start_index: int,
    max_mover_count: int,
    batch_size: int,
) -> Any:
    """Append a tiled episode's next agents to `batch`, up to the first within `squared_separation` of an earlier one.

    Their positions must be in `batch.next_positions[start_index:]`. Returns the new batch size.
    """
    moved_count = to_int64(active_episode.moved_count)
    squared_separation = active_episode.squared_separation
    max_mover_count = min(max_mover_count, to_int64(active_episode.agent_count) - moved_count)
    conflict_mask = 1 << max_mover_count
    for mover_offset in range(max_mover_count):
        position = batch.next_positions[to_uint64(start_index + mover_offset)]
        neighbor_mask = scan_short_block(batch.next_positions, start_index, mover_offset, position, squared_separation)
        conflict_mask |= to_int64(neighbor_mask != 0) << mover_offset
    for mover_offset in range(max_mover_count):
        agent_index = move_order[to_uint64(moved_count + mover_offset)]
        batch.movers[to_uint64(batch_size + mover_offset)].agent_index = agent_index
    active_episode.moved_count = moved_count + find_first_bit(conflict_mask)
    return batch_size + find_first_bit(conflict_mask)


@compile_inline
def fill_batch(
    world: WorldArrays,
    batch: MoveBatch,
    active_episodes: NDArray[Any],
    episode_count: int,
    move_orders: NDArray[np.uint32],
) -> Any:
    """Fill `batch` with the next independent movers of the first `episode_count` records of `active_episodes`.

    Returns the batch size, which is 0 once all agents have moved.
    """
    batch_size = 0
    max_mover_count = min(MAX_BATCH_SIZE // episode_count, SHORT_BLOCK_SIZE)
    for window_index in range(episode_count if len(world.tile_permutation) else 0):
        if active_episodes[window_index].squared_separation:
            load_next_positions(
                world,
                batch,
                active_episodes[window_index],
                move_orders[window_index],
                window_index * max_mover_count,
                max_mover_count,
            )
    for window_index in range(episode_count):
        active_episode = active_episodes[window_index]
        if active_episode.squared_separation:
            batch_size = add_independent_movers(
                batch,
                active_episode,
                move_orders[window_index],
                window_index * max_mover_count,
                max_mover_count,
                batch_size,
            )
        else:
            batch.movers[to_uint64(batch_size)].agent_index = move_orders[window_index, active_episode.moved_count]
            batch.movers[to_uint64(batch_size)].window_index = window_index
            has_next_mover = active_episode.moved_count < active_episode.agent_count
            batch_size += has_next_mover
            active_episode.moved_count += has_next_mover
    return batch_size


@compile_inline
def finish_turn(world: WorldArrays, extras: ExtraArrays | None, slot_index: Any, batch: MoveBatch) -> None:
    """Run the phases that follow movement: messages, firing, triggers, awareness and the termination check."""
    episode = world.episodes[slot_index]
    casualty_mask = 0
    if extras is not None:
        send_messages(world, extras, slot_index, batch)
    for team in range(2):
        any_killed = fire_shots(world, extras, np.uint32(2 * slot_index + team), episode.turn_rng_key, batch)
        casualty_mask |= any_killed << (team ^ 1)
    for team in range(2):
        if casualty_mask >> team & 1:
            remove_dead_agents(world, extras, np.uint32(2 * slot_index + team))
    episode.turn += 1
    if extras is not None:
        update_trigger_states(world, extras, slot_index)
        for team in range(2 if episode.awareness_turns else 0):
            update_awareness(world, extras, np.uint32(2 * slot_index + team))
        for team in range(2 if len(extras.messages) else 0):
            receive_messages(world, extras, np.uint32(2 * slot_index + team))
    update_termination(world, slot_index)


@compile_kernel
def run_turns(
    world: WorldArrays,
    extras: ExtraArrays | None,
    slot_indices: IntArray,
    turn_count: int,
    batch: MoveBatch,
    active_episodes: NDArray[Any],
    move_orders: NDArray[np.uint32],
) -> None:
    """Advance each episode in `slot_indices` by `turn_count` turns, or until it ends.

    Args:
        world: The arrays of the base model.
        extras: The arrays of the optional features, or None to run the base model.
        slot_indices: The slots of the running episodes.
        turn_count: The maximum number of turns to run.
        batch: Scratch space for the movers.
        active_episodes: Scratch space for `MAX_BATCH_SIZE` records of `ACTIVE_EPISODE_DTYPE`.
        move_orders: Scratch space for the move order of each episode in `active_episodes`.
    """
    active_count = admitted_count = agent_count = 0
    while active_count or admitted_count < len(slot_indices):
        while active_count < MAX_BATCH_SIZE and agent_count < _MAX_WINDOW_AGENTS and admitted_count < len(slot_indices):
            episode = world.episodes[slot_indices[admitted_count]]
            episode.pause_turn = episode.turn + turn_count
            active_episodes[active_count].slot = slot_indices[admitted_count]
            active_count += 1
            admitted_count += 1
            agent_count = agent_count + episode.initial_blue_count + episode.initial_red_count
        for index in range(active_count):
            begin_turn(world, extras, active_episodes[index], move_orders[index])
        batch_size = 0
        while batch_size := batch_size or fill_batch(world, batch, active_episodes, active_count, move_orders):
            batch_size = move_batch_one_step(world, extras, batch, batch_size)
            if not len(world.tile_permutation):
                # Requeue the movers with steps remaining, so that they join the next full batch.
                for index in range(batch_size):
                    active_episodes[batch.movers[index].window_index].moved_count -= 1
                batch_size = 0
        continuing_count = agent_count = 0
        for index in range(active_count):
            slot_index = active_episodes[continuing_count].slot = active_episodes[index].slot
            finish_turn(world, extras, slot_index, batch)
            if (
                not world.episodes[slot_index].has_ended
                and world.episodes[slot_index].turn < world.episodes[slot_index].pause_turn
            ):
                continuing_count += 1
                agent_count += active_episodes[index].agent_count
        active_count = continuing_count
