"""Initialization of episodes, including the placement of their agents."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import IntArray
from ...compiled.jit import Record, compile_inline, compile_kernel, to_int64, to_uint64
from ...compiled.random import RandomBits, draw_bits, to_bounded_int
from .cells import get_cell_index, get_side_offset, get_squad_indices, read_occupancy_triple, toggle_occupancy
from .layout import (
    BLUE,
    CONTACT,
    EXPIRY_TURN,
    INJURED,
    MANA,
    RED,
    SHOT_AT,
    TILING_THRESHOLD,
    TO_FLAG,
    TURNS,
    WAYPOINT,
    ExtraArrays,
    WorldArrays,
)
from .links import clear_messages
from .penalty_terms import POWER_TABLE_SIZE, TABLE_RADIUS, compute_table_key
from .positions import pack_position
from .triggers import update_derived_fields
from .waypoints import set_waypoint

_PLACEMENT_STREAM, _SIMULATION_STREAM = 0, 1


@compile_inline
def reset_slot(world: WorldArrays, slot_index: Any, wall_bitmap: NDArray[np.uint8]) -> None:
    """Remove all agents from slot `slot_index`, and reset its occupancy bitmap to `wall_bitmap` plus the border."""
    episode = world.episodes[slot_index]
    squad = world.squads[slot_index * world.squad_count]
    width = to_int64(episode.map_width)
    height = to_int64(episode.map_height)
    for byte_index in range(to_int64(world.map_bytes)):
        world.occupancy[to_uint64(slot_index * world.map_bytes + byte_index)] = (
            wall_bitmap[byte_index] if byte_index < len(wall_bitmap) else 0
        )
    for x in range(-1, width + 1):
        toggle_occupancy(world, get_cell_index(squad, x, -1))
        toggle_occupancy(world, get_cell_index(squad, x, height))
    for y in range(height):
        toggle_occupancy(world, get_cell_index(squad, -1, y))
        toggle_occupancy(world, get_cell_index(squad, width, y))
    world.sides[2 * slot_index + BLUE].alive_count = world.sides[2 * slot_index + RED].alive_count = 0


@compile_inline
def init_squad(world: WorldArrays, squad: Record, episode: Record, slot_index: Any) -> None:
    """Compute the fields of `squad` that are derived from its settings, its `episode` and its `slot_index`."""
    squad.side = 2 * slot_index + squad.team
    squad.alive_count = squad.count
    squad.row_stride = episode.map_width + 2
    squad.origin_cell_index = slot_index * to_int64(world.map_bytes) * 8 + squad.row_stride + 1
    goal_x = episode.flag_x if squad.goal == TO_FLAG else squad.start_x
    goal_y = episode.flag_y if squad.goal == TO_FLAG else squad.start_y
    squad.goal_position = pack_position(goal_x, goal_y)
    squad.goal_key = compute_table_key(goal_x, goal_y)
    squad.is_map_tabulated = max(episode.map_width, episode.map_height) <= TABLE_RADIUS + 1 and squad.move_rule != MANA
    squad.tie_margin = 100 * squad.precision if squad.move_rule == MANA else 0
    squad.table_exponent = np.nan
    for table_index, r in enumerate(world.table_exponents):
        if r == np.float32(squad.r):
            squad.table_exponent = r
            squad.power_table_offset = table_index * POWER_TABLE_SIZE
    update_derived_fields(squad)


@compile_inline
def sample_coordinate(random_bits: RandomBits, center: Any, max_offset: Any, map_size: Any) -> Any:
    """Sample a coordinate uniformly from those within `max_offset` of `center` and in [0, `map_size`)."""
    low = max(to_int64(center) - to_int64(max_offset), 0)
    return low + to_bounded_int(random_bits, min(to_int64(center + max_offset + 1), to_int64(map_size)) - low)


@compile_inline
def spawn_agent(world: WorldArrays, episode: Record, squad_index: Any, rng_key: RandomBits) -> Any:
    """Add an agent to the squad on a uniformly random free cell of its start square, and return the agent's index.

    The rejection sampling terminates because `validate_feasibility` guarantees a free cell.
    """
    squad = world.squads[squad_index]
    rng_counter = 0
    while True:
        x_bits = draw_bits(rng_key, rng_counter)
        y_bits = draw_bits(rng_key, rng_counter + 1)
        x = sample_coordinate(x_bits, squad.start_x, squad.start_spread, episode.map_width)
        y = sample_coordinate(y_bits, squad.start_y, squad.start_spread, episode.map_height)
        if not read_occupancy_triple(world, get_cell_index(squad, x, y)) & 1:
            break
        rng_counter += 2
    toggle_occupancy(world, get_cell_index(squad, x, y))
    side = world.sides[squad.side]
    agent_index = to_uint64(get_side_offset(world, squad.side) + side.alive_count)
    world.positions[agent_index] = pack_position(x, y)
    world.table_keys[agent_index] = compute_table_key(x, y)
    agent = world.agents[agent_index]
    agent.id = side.alive_count + world.sides[squad.side ^ 1].alive_count
    agent.squad = squad_index
    agent.is_killed = 0
    agent.r = squad.r
    agent.alpha = squad.alpha
    agent.tau = min(squad.tau, 1e30)
    agent.enemy_weight = squad.enemy_weight
    agent.friend_weight = squad.friend_weight
    agent.flag_weight = squad.flag_weight
    side.alive_count += 1
    return agent_index


@compile_inline
def init_agent_extras(world: WorldArrays, extras: ExtraArrays, agent_index: Any) -> None:
    """Initialize the optional state of a new agent from its squad's settings."""
    squad_index = world.agents[agent_index].squad
    agent_extra = extras.agent_extras[agent_index]
    squad = world.squads[squad_index]
    trigger_states = extras.trigger_states
    agent_extra.awareness_weight = squad.awareness_weight
    agent_extra.advance = squad.advance
    agent_extra.cluster = squad.cluster
    agent_extra.combat = squad.combat
    agent_extra.message_weight = squad.enemy_weight if math.isnan(squad.message_weight) else squad.message_weight
    agent_extra.health = squad.hits_to_kill
    agent_extra.sighting_freshness = agent_extra.last_sensed_turn = 0
    set_waypoint(world, extras, agent_index, 0)
    if len(extras.messages):
        clear_messages(world, extras, agent_index)
    if trigger_states.shape[1] > 1:
        agent_extra.waypoint_turns = trigger_states[squad_index, WAYPOINT, TURNS]
        agent_extra.contact_turns = trigger_states[squad_index, CONTACT, TURNS]
        agent_extra.shot_at_turns = trigger_states[squad_index, SHOT_AT, TURNS]
        agent_extra.injured_turns = trigger_states[squad_index, INJURED, TURNS]
        for event in range(trigger_states.shape[1]):
            trigger_states[squad_index, event, EXPIRY_TURN] = 0


@compile_kernel
def start_episodes(
    world: WorldArrays,
    extras: ExtraArrays,
    slot_indices: IntArray,
    episode_records: NDArray[Any],
    squad_records: NDArray[Any],
    seeds: IntArray,
    wall_bitmap: NDArray[np.uint8],
) -> None:
    """Start one episode in each of `slot_indices`. Placement and simulation use separate random streams.

    Args:
        world: The arrays of the base model.
        extras: The arrays of the optional features. The trigger states and waypoints of `slot_indices` must be set.
        slot_indices: The free slot for each case.
        episode_records: The episode record of each case.
        squad_records: The squad records, indexed by case and squad.
        seeds: The seed of each case.
        wall_bitmap: The terrain's walls in the layout of the occupancy bitmap, or an empty array.
    """
    for case_index, slot_index in enumerate(slot_indices):
        world.episodes[slot_index] = episode_records[case_index]
        episode = world.episodes[slot_index]
        for case_squad_index, squad_index in enumerate(get_squad_indices(world, slot_index)):
            world.squads[squad_index] = squad_records[case_index, case_squad_index]
            init_squad(world, world.squads[squad_index], episode, slot_index)
        reset_slot(world, slot_index, wall_bitmap)
        root_key = draw_bits(0, seeds[case_index])
        episode.rng_key = draw_bits(root_key, _SIMULATION_STREAM)
        for case_squad_index, squad_index in enumerate(get_squad_indices(world, slot_index)):
            squad_key = draw_bits(draw_bits(root_key, _PLACEMENT_STREAM), case_squad_index)
            for member_index in range(squad_records[case_index, case_squad_index].count):
                agent_index = spawn_agent(world, episode, squad_index, draw_bits(squad_key, member_index))
                init_agent_extras(world, extras, agent_index)
        blue_side = world.sides[2 * slot_index + BLUE]
        red_side = world.sides[2 * slot_index + RED]
        episode.initial_blue_count = blue_side.alive_count
        episode.initial_red_count = red_side.alive_count
        is_tiled = max(blue_side.alive_count, red_side.alive_count) > TILING_THRESHOLD
        episode.is_tiled = blue_side.is_tiled = red_side.is_tiled = is_tiled
        blue_side.sighting_mask = red_side.sighting_mask = 0
