"""The termination conditions and outcomes of an episode."""

import math
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array, IntArray
from ...compiled.jit import compile_inline, compile_kernel, to_int64
from ...compiled.simd import count_bits
from .cells import get_side_offset
from .layout import ALL_AT_FLAG, ANY_AT_FLAG, BLUE, DESTROY_ENEMY, EXCHANGE_RATIO, RED, WorldArrays
from .positions import BLOCK_SIZE, pack_position, scan_block, to_squared_radius, unpack_x, unpack_y
from .settings import FLOAT_TOLERANCE


@compile_inline
def count_agents_at_flag(world: WorldArrays, slot_index: Any) -> Any:
    """Count the blue agents within the flag's radius in the episode at `slot_index`."""
    episode = world.episodes[slot_index]
    start_index = get_side_offset(world, 2 * slot_index + BLUE)
    agent_count = 0
    end_index = start_index + world.sides[2 * slot_index + BLUE].alive_count
    flag_position = pack_position(episode.flag_x, episode.flag_y)
    squared_radius = to_squared_radius(episode.flag_radius)
    for block_start in range(start_index, end_index, BLOCK_SIZE):
        at_flag_mask = scan_block(world.positions, block_start, end_index - block_start, flag_position, squared_radius)
        agent_count += count_bits(at_flag_mask)
    return agent_count


@compile_inline
def update_termination(world: WorldArrays, slot_index: Any) -> None:
    """Evaluate the success criterion of the episode at `slot_index`, and set `has_succeeded` and `has_ended`."""
    episode = world.episodes[slot_index]
    blue_count = to_int64(world.sides[2 * slot_index + BLUE].alive_count)
    red_count = to_int64(world.sides[2 * slot_index + RED].alive_count)
    is_finished = episode.turn >= episode.turns
    if episode.success == ANY_AT_FLAG:
        is_success = count_agents_at_flag(world, slot_index) > 0
    elif episode.success == ALL_AT_FLAG:
        is_success = (
            blue_count + FLOAT_TOLERANCE >= episode.min_survivors * episode.initial_blue_count
            and count_agents_at_flag(world, slot_index) == blue_count
        )
    elif episode.success == EXCHANGE_RATIO:
        is_finished = is_finished or red_count == 0
        red_losses = episode.initial_red_count - red_count
        blue_losses = max(episode.initial_blue_count - blue_count, 1)
        is_success = is_finished and red_losses + FLOAT_TOLERANCE >= episode.min_exchange * blue_losses
    else:
        is_success = red_count == 0
    episode.has_succeeded = is_success and blue_count > 0
    episode.has_ended = is_success or is_finished or blue_count == 0


@compile_inline
def compute_flag_distances(world: WorldArrays, slot_index: Any, diagonal: float) -> tuple[float, float, float]:
    """Return the minimum, maximum and mean distance of blue agents to the flag, each `diagonal` if none is alive."""
    episode = world.episodes[slot_index]
    start_index = get_side_offset(world, 2 * slot_index + BLUE)
    alive_count = world.sides[2 * slot_index + BLUE].alive_count
    if alive_count == 0:
        return diagonal, diagonal, diagonal
    min_distance = diagonal
    max_distance = 0.0
    total_distance = 0.0
    for agent_index in range(start_index, start_index + alive_count):
        dx = np.float64(unpack_x(world.positions[agent_index])) - episode.flag_x
        dy = np.float64(unpack_y(world.positions[agent_index])) - episode.flag_y
        distance = math.sqrt(dx * dx + dy * dy)
        min_distance = min(min_distance, distance)
        max_distance = max(max_distance, distance)
        total_distance += distance
    return min_distance, max_distance, total_distance / alive_count


@compile_kernel
def compute_outcomes(
    world: WorldArrays, slot_indices: IntArray, shaping_weight: float, episode_ids: IntArray, outcomes: Float64Array
) -> None:
    """Fill `episode_ids` and `outcomes` for the ended episodes at `slot_indices`. Rows follow `settings.OUTCOMES`."""
    for column, slot_index in enumerate(slot_indices):
        episode = world.episodes[slot_index]
        episode_ids[column] = episode.id
        blue_count = np.float64(world.sides[2 * slot_index + BLUE].alive_count)
        red_count = np.float64(world.sides[2 * slot_index + RED].alive_count)
        diagonal = math.sqrt(episode.map_width * episode.map_width + episode.map_height * episode.map_height)
        min_distance, max_distance, mean_distance = compute_flag_distances(world, slot_index, diagonal)
        survivor_fraction = blue_count / episode.initial_blue_count
        destroyed_fraction = 1 - red_count / max(episode.initial_red_count, 1)
        if episode.success == ANY_AT_FLAG:
            progress = (2 * (1 - min_distance / diagonal) + survivor_fraction) / 3
        elif episode.success == ALL_AT_FLAG:
            progress = (1 - mean_distance / diagonal) * survivor_fraction
        elif episode.success == DESTROY_ENEMY:
            progress = destroyed_fraction * (1 + survivor_fraction) / 2
        else:
            progress = destroyed_fraction * (1 + 2 * survivor_fraction) / 3
        success = np.float64(episode.has_succeeded)
        counts = (blue_count, red_count, np.float64(episode.turn), np.float64(episode.agent_steps))
        values = (
            success,
            success + shaping_weight * progress,
            *counts,
            min_distance,
            max_distance,
            mean_distance,
            blue_count / max(red_count, 1.0),
        )
        for row, value in enumerate(values):
            outcomes[row, column] = value
