"""Serialization of episodes to state tables, and assignment of parameters to agents in the same order."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import FloatArray, IntArray
from ...compiled.jit import Record, compile_inline, compile_kernel, to_int64, to_uint64
from .cells import get_side_offset, get_squad_indices
from .layout import CONCEALMENT, COVER, EXPIRY_TURN, SPEED_FACTOR, ExtraArrays, WorldArrays
from .links import get_inbox_index
from .positions import compute_squared_distance, unpack_x, unpack_y
from .terrain_effects import get_terrain_property


@compile_kernel
def partition_slots(
    episode_records: NDArray[Any], slot_indices: IntArray, running_slots: IntArray, ended_slots: IntArray
) -> int:
    """Partition `slot_indices` into `running_slots` and `ended_slots`, and return the number of ended episodes."""
    ended_count = 0
    for slot_index, slot in enumerate(slot_indices):
        running_slots[slot_index - ended_count] = ended_slots[ended_count] = slot
        ended_count += episode_records[slot].has_ended != 0
    return ended_count


@compile_kernel
def count_agents(
    episode_records: NDArray[Any],
    squad_records: NDArray[Any],
    slot_indices: IntArray,
    episode_ids: IntArray,
    squad_counts: IntArray,
    squad_sizes: IntArray,
) -> int:
    """Fill `episode_ids`, `squad_counts` and `squad_sizes` for `slot_indices`, and return the living agent count."""
    squads_per_episode = len(squad_records) // len(episode_records)
    agent_count = 0
    for episode_index, slot in enumerate(slot_indices):
        episode_ids[episode_index] = episode_records[slot].id
        squad_counts[episode_index] = squads_per_episode
        for squad_index in range(squads_per_episode):
            squad_row = episode_index * squads_per_episode + squad_index
            squad_sizes[squad_row] = squad_records[slot * squads_per_episode + squad_index].alive_count
            agent_count += squad_sizes[squad_row]
    return agent_count


@compile_inline
def get_squad_range(world: WorldArrays, squad: Record, team_offsets: tuple[int, int]) -> tuple[range, tuple[int, int]]:
    """Return the indices of the living agents of `squad`, and the `team_offsets` for the next squad.

    `team_offsets` holds the numbers of blue and red agents in the preceding squads of the episode.
    """
    start_index = to_uint64(get_side_offset(world, squad.side) + team_offsets[squad.team])
    alive_count = to_int64(squad.alive_count)
    next_offsets = (
        (team_offsets[0], team_offsets[1] + alive_count)
        if squad.team
        else (team_offsets[0] + alive_count, team_offsets[1])
    )
    return range(start_index, start_index + squad.alive_count), next_offsets


@compile_kernel
def write_state_tables(
    world: WorldArrays,
    slot_indices: IntArray,
    episode_table: FloatArray,
    squad_table: FloatArray,
    agent_table: FloatArray,
) -> None:
    """Fill the tables for `slot_indices`. Their rows follow `WORLD_COLUMNS`, `SQUAD_COLUMNS` and `AGENT_COLUMNS`."""
    squad_row = agent_row = to_uint64(0)
    for row, slot in enumerate(slot_indices):
        episode = world.episodes[slot]
        team_offsets = (0, 0)
        episode_values = (
            episode.turn,
            episode.turns,
            episode.map_width,
            episode.map_height,
            episode.flag_x,
            episode.flag_y,
        )
        for column, value in enumerate(episode_values):
            episode_table[column, row] = value
        for squad_index in get_squad_indices(world, slot):
            squad = world.squads[squad_index]
            squad_table[0, squad_row] = squad.team
            squad_table[1, squad_row] = squad.controlled
            squad_table[2, squad_row] = squad.sensor_range
            squad_table[3, squad_row] = squad.fire_range
            squad_table[4, squad_row] = squad.kill_probability
            squad_table[5, squad_row] = unpack_x(squad.goal_position)
            squad_table[6, squad_row] = unpack_y(squad.goal_position)
            squad_row += to_uint64(1)
            agent_indices, team_offsets = get_squad_range(world, squad, team_offsets)
            for agent_index in agent_indices:
                agent_table[0, agent_row] = world.agents[agent_index].id
                agent_table[1, agent_row] = unpack_x(world.positions[agent_index])
                agent_table[2, agent_row] = unpack_y(world.positions[agent_index])
                agent_row += to_uint64(1)


@compile_kernel
def write_extra_columns(
    world: WorldArrays, extras: ExtraArrays, slot_indices: IntArray, agent_table: FloatArray
) -> None:
    """Fill `agent_table` with the `EXTRA_COLUMNS` that precede `MESSAGE_COLUMNS`, for the agents of `slot_indices`."""
    row = 0
    for slot in slot_indices:
        episode = world.episodes[slot]
        team_offsets = (0, 0)
        diagonal = math.hypot(episode.map_width, episode.map_height)
        for squad_index in get_squad_indices(world, slot):
            squad = world.squads[squad_index]
            remaining_turns = 0.0
            if squad.trigger_state:
                remaining_turns = extras.trigger_states[squad_index, squad.trigger_state, EXPIRY_TURN] - episode.turn
            agent_indices, team_offsets = get_squad_range(world, squad, team_offsets)
            for agent_index in agent_indices:
                agent_extra = extras.agent_extras[agent_index]
                position = world.positions[agent_index]
                sighting_distance = diagonal
                if agent_extra.sighting_freshness:
                    sighting_distance = math.sqrt(compute_squared_distance(position, agent_extra.sighting_position))
                values = (
                    np.float64(unpack_x(agent_extra.goal_position)),
                    np.float64(unpack_y(agent_extra.goal_position)),
                    np.float64(squad.waypoint_count - agent_extra.waypoint_index),
                    np.float64(0 < agent_extra.last_sensed_turn == episode.turn),
                    get_terrain_property(extras, slot, position, SPEED_FACTOR),
                    get_terrain_property(extras, slot, position, COVER),
                    get_terrain_property(extras, slot, position, CONCEALMENT),
                    np.float64(agent_extra.health),
                    sighting_distance,
                    np.float64(agent_extra.sighting_freshness),
                    remaining_turns,
                )
                for column in range(len(values)):
                    agent_table[column, row] = values[column]
                row += 1


@compile_kernel
def write_message_columns(
    world: WorldArrays, extras: ExtraArrays, slot_indices: IntArray, agent_table: FloatArray
) -> None:
    """Fill `agent_table` with the `MESSAGE_COLUMNS` for the agents of `slot_indices`."""
    row = 0
    for slot in slot_indices:
        episode = world.episodes[slot]
        team_offsets = (0, 0)
        diagonal = math.hypot(episode.map_width, episode.map_height)
        for squad_index in get_squad_indices(world, slot):
            squad = world.squads[squad_index]
            agent_indices, team_offsets = get_squad_range(world, squad, team_offsets)
            for agent_index in agent_indices:
                message = extras.messages[get_inbox_index(world, agent_index)]
                position = world.positions[agent_index]
                goal = extras.agent_extras[agent_index].goal_position
                squared_enemy_distance = compute_squared_distance(position, message.position)
                squared_goal_distance = compute_squared_distance(position, goal)
                distance = math.sqrt(squared_enemy_distance)
                norm_product = math.sqrt(squared_enemy_distance * squared_goal_distance)
                squared_enemy_to_goal = compute_squared_distance(message.position, goal)
                # By the law of cosines.
                dot_product = (squared_enemy_distance + squared_goal_distance - squared_enemy_to_goal) / 2
                agent_table[0, row] = distance if message.freshness else diagonal
                agent_table[1, row] = dot_product / norm_product if message.freshness and norm_product else 0
                agent_table[2, row] = message.enemy_count if message.freshness else 0
                agent_table[3, row] = message.freshness
                agent_table[4, row] = episode.turn - message.sent_turn
                row += 1


@compile_kernel
def set_parameters(
    world: WorldArrays,
    slot_indices: IntArray,
    base_parameters: FloatArray,
    extra_parameters: FloatArray,
    field_indices: IntArray,
    values: FloatArray,
) -> int:
    """Assign parameter values to the controlled agents.

    Args:
        world: The arrays of the base model.
        slot_indices: The slots of the running episodes.
        base_parameters: `world.agents` viewed as a float32 matrix.
        extra_parameters: `extras.agent_extras` viewed as a float32 matrix.
        field_indices: For each parameter, its column `i` in `base_parameters`, or `~i` for `extra_parameters`.
        values: The values, indexed by parameter and controlled agent.

    Returns:
        The number of controlled agents, which the caller must compare with `values.shape[1]`.
    """
    row = 0
    for slot in slot_indices:
        team_offsets = (0, 0)
        for squad_index in get_squad_indices(world, slot):
            squad = world.squads[squad_index]
            agent_indices, team_offsets = get_squad_range(world, squad, team_offsets)
            if squad.controlled and row + squad.alive_count <= values.shape[1]:
                for column, field_index in enumerate(field_indices):
                    for value_index, agent_index in enumerate(agent_indices, row):
                        value = values[column, to_uint64(value_index)]
                        if field_index >= 0:
                            base_parameters[agent_index, np.uint32(field_index)] = value
                        else:
                            extra_parameters[agent_index, ~field_index] = value
            row += squad.alive_count if squad.controlled else 0
    return row
