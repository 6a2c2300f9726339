"""The awareness map of a side: the latest enemy sighting in each region of the map."""

from typing import Any

import numpy as np

from ...compiled.jit import compile_inline, to_int64, to_uint64
from ...compiled.simd import find_first_bit
from .cells import get_agent_indices
from .layout import REGIONS_PER_AXIS, ExtraArrays, WorldArrays
from .positions import compute_squared_distance, unpack_x, unpack_y


@compile_inline
def _record_sightings(world: WorldArrays, extras: ExtraArrays, side_index: Any) -> None:
    """Add the enemies that side `side_index` sensed in the last turn to its awareness map."""
    episode = world.episodes[side_index >> 1]
    for enemy_index in get_agent_indices(world, np.uint32(side_index ^ 1)):
        if extras.agent_extras[enemy_index].last_sensed_turn == episode.turn:
            position = world.positions[enemy_index]
            row = np.uint32(unpack_y(position) * REGIONS_PER_AXIS) // episode.map_height
            column = np.uint32(unpack_x(position) * REGIONS_PER_AXIS) // episode.map_width
            region_index = np.uint32(row * REGIONS_PER_AXIS + column)
            extras.sightings[side_index, region_index].position = position
            extras.sightings[side_index, region_index].turn = episode.turn
            world.sides[side_index].sighting_mask |= 1 << to_int64(region_index)


@compile_inline
def update_awareness(world: WorldArrays, extras: ExtraArrays, side_index: Any) -> None:
    """Update the awareness map of side `side_index` after a turn, and select a sighting for each of its agents.

    An agent gets the unexpired sighting that maximizes `freshness / (squared distance + 1)`.
    """
    _record_sightings(world, extras, side_index)
    episode = world.episodes[side_index >> 1]
    region_mask = world.sides[side_index].sighting_mask
    agent_indices = get_agent_indices(world, side_index)
    weights = extras.sighting_weights
    best_regions = extras.best_regions
    start_index = to_uint64(agent_indices.start)
    alive_count = to_uint64(world.sides[side_index].alive_count)
    for agent_offset in range(alive_count):
        weights[agent_offset] = best_regions[agent_offset] = 0
    while region_mask:
        region_index = find_first_bit(region_mask)
        sighting = extras.sightings[side_index, to_uint64(region_index)]
        if sighting.turn + episode.awareness_turns > episode.turn:
            sighting.freshness = 1 - (episode.turn - sighting.turn) / episode.awareness_turns
            freshness = sighting.freshness
            position = sighting.position
            for agent_offset in range(alive_count):
                squared_distance = compute_squared_distance(world.positions[start_index + agent_offset], position)
                weight = freshness / np.float32(np.int32(squared_distance + 1))
                is_best = weight > weights[agent_offset]
                best_regions[agent_offset] = np.int32(region_index) if is_best else best_regions[agent_offset]
                weights[agent_offset] = max(weight, weights[agent_offset])
        else:
            world.sides[side_index].sighting_mask ^= 1 << region_index
        region_mask &= region_mask - 1
    has_sighting = np.float32(world.sides[side_index].sighting_mask != 0)
    for agent_offset in range(alive_count):
        agent_extra = extras.agent_extras[start_index + agent_offset]
        sighting = extras.sightings[side_index, np.uint32(best_regions[agent_offset])]
        agent_extra.sighting_position = sighting.position
        agent_extra.sighting_freshness = sighting.freshness * has_sighting
