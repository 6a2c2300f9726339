"""Allocation of the arrays defined in `layout`, and resizing them while episodes are running."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import FloatArray
from ...compiled.simd import allocate_aligned_array
from .cases import CaseArrays
from .layout import (
    AGENT_DTYPE,
    AGENT_EXTRA_DTYPE,
    EPISODE_DTYPE,
    MESSAGE_DTYPE,
    REGIONS_PER_AXIS,
    SIDE_DTYPE,
    SIGHTING_DTYPE,
    SQUAD_DTYPE,
    TILING_THRESHOLD,
    ExtraArrays,
    WorldArrays,
)
from .links import ENEMY_COUNT
from .penalty_terms import CHANGE_TABLE_SIZE, POWER_TABLE_SIZE, tabulate_changes, tabulate_powers
from .positions import BLOCK_SIZE
from .settings import GridSettings

_MAX_POWER_TABLES = 4  # each takes 2 MB


def compute_map_bytes(cases: CaseArrays) -> int:
    """Return the size of the occupancy bitmap of the largest map in `cases`, including its border.

    One byte of padding is added, because the bitmap is read two bytes at a time.
    """
    return int(((cases.episode_records["map_width"] + 2) * (cases.episode_records["map_height"] + 2)).max()) // 8 + 2


@cache
def _get_change_table() -> FloatArray:
    table = allocate_aligned_array(CHANGE_TABLE_SIZE)
    tabulate_changes(table)
    return table


@lru_cache(maxsize=2)
def _get_power_tables(exponents: tuple[float, ...]) -> FloatArray:
    tables = allocate_aligned_array(len(exponents) * POWER_TABLE_SIZE)
    tabulate_powers(_get_change_table(), np.array(exponents, np.float32), tables)
    return tables


def _select_table_exponents(scenario: GridSettings) -> tuple[float, ...]:
    """Select the squads' values of `r` that get a power table.

    Uncontrolled squads have priority, because a learner cannot change their `r`, and then larger squads.
    """
    squads = sorted(scenario.squads.values(), key=lambda squad: (squad.is_controlled, -squad.count))
    return tuple(dict.fromkeys(squad.r for squad in squads))[:_MAX_POWER_TABLES]


def allocate_world(
    scenario: GridSettings,
    sample_cases: CaseArrays,
    slot_count: int,
    side_capacity: int,
    map_bytes: int,
    inbox_length: int,
) -> tuple[WorldArrays, ExtraArrays]:
    """Allocate zeroed arrays for a batch of episodes.

    Args:
        scenario: The scenario of the episodes.
        sample_cases: Any cases of `scenario`. Only the shapes of their arrays are used.
        slot_count: The maximum number of concurrent episodes.
        side_capacity: The maximum number of agents on one side of an episode.
        map_bytes: The size of one episode's occupancy bitmap.
        inbox_length: The number of entries in each agent's inbox, or 0 if there are no links.
    """
    squad_count = len(scenario.squads)
    terrain = scenario.terrain
    exponents = _select_table_exponents(scenario)
    agent_capacity = 2 * slot_count * side_capacity
    uses_tiles = side_capacity > TILING_THRESHOLD
    position_capacity = agent_capacity * (1 + uses_tiles) + BLOCK_SIZE
    world = WorldArrays(
        episodes=np.zeros(slot_count, EPISODE_DTYPE),
        squads=np.zeros(slot_count * squad_count, SQUAD_DTYPE),
        sides=np.zeros(2 * slot_count, SIDE_DTYPE),
        agents=np.zeros(agent_capacity, AGENT_DTYPE),
        positions=allocate_aligned_array(position_capacity).view(np.int32),
        table_keys=allocate_aligned_array(position_capacity).view(np.int32),
        tile_permutation=np.zeros(position_capacity * uses_tiles, np.uint32),
        tile_offsets=np.zeros(2 * agent_capacity * uses_tiles, np.uint32),
        occupancy=np.zeros(slot_count * map_bytes, np.uint8),
        change_table=_get_change_table(),
        power_tables=_get_power_tables(exponents),
        table_exponents=np.array(exponents, np.float32),
        squad_count=np.uint32(squad_count),
        side_capacity=np.uint32(side_capacity),
        map_bytes=np.uint32(map_bytes),
    )
    extras = ExtraArrays(
        agent_extras=np.zeros(agent_capacity, AGENT_EXTRA_DTYPE),
        trigger_states=np.zeros((slot_count * squad_count, *sample_cases.trigger_states.shape[2:])),
        waypoints=np.zeros((slot_count * squad_count, *sample_cases.waypoints.shape[2:])),
        terrain_properties=np.zeros((slot_count, *sample_cases.terrain_properties.shape[1:])),
        sightings=np.zeros((2 * slot_count, REGIONS_PER_AXIS**2), SIGHTING_DTYPE),
        sighting_weights=np.zeros(side_capacity, np.float32),
        best_regions=np.zeros(side_capacity, np.int32),
        links=np.zeros((slot_count, *sample_cases.links.shape[1:])),
        messages=np.zeros(agent_capacity if inbox_length else 0, MESSAGE_DTYPE),
        inboxes=np.zeros((agent_capacity if inbox_length else 0, inbox_length), MESSAGE_DTYPE),
        broadcasts=np.zeros((ENEMY_COUNT + 1, side_capacity + BLOCK_SIZE), np.int32),
        cell_types=terrain.cell_types if terrain else np.zeros((0, 0), np.uint8),
        wall_prefix_sums=terrain.wall_prefix_sums if terrain else np.zeros((0, 0), np.int32),
        wall_distances=terrain.wall_distances if terrain else np.zeros((0, 0), np.uint8),
    )
    return world, extras


def copy_world(old_arrays: tuple[WorldArrays, ExtraArrays], new_arrays: tuple[WorldArrays, ExtraArrays]) -> None:
    """Copy the running episodes from `old_arrays` to `new_arrays`, which are at least as large in every dimension."""
    (world, extras), (new_world, new_extras) = old_arrays, new_arrays
    slot_count = len(world.episodes)
    side_capacity = int(world.side_capacity)
    new_side_capacity = int(new_world.side_capacity)
    map_bytes = int(world.map_bytes)
    new_map_bytes = int(new_world.map_bytes)

    def copy_rows(
        source: NDArray[Any], target: NDArray[Any], row_count: int, row_length: int, new_row_length: int
    ) -> None:
        source_rows = source[: row_count * row_length].reshape(row_count, row_length)
        target[: row_count * new_row_length].reshape(row_count, new_row_length)[:, :row_length] = source_rows

    for source, target in (
        (world.episodes, new_world.episodes),
        (world.squads, new_world.squads),
        (world.sides, new_world.sides),
        (extras.trigger_states, new_extras.trigger_states),
        (extras.waypoints, new_extras.waypoints),
        (extras.terrain_properties, new_extras.terrain_properties),
        (extras.links, new_extras.links),
        (extras.sightings, new_extras.sightings),
    ):
        target[: len(source)] = source
    for source, target in (
        (world.agents, new_world.agents),
        (world.positions, new_world.positions),
        (world.table_keys, new_world.table_keys),
        (extras.agent_extras, new_extras.agent_extras),
    ):
        copy_rows(source, target, 2 * slot_count, side_capacity, new_side_capacity)
    if len(extras.messages):
        copy_rows(extras.messages, new_extras.messages, slot_count, 2 * side_capacity, 2 * new_side_capacity)
        # An inbox is a ring buffer, so a message's index depends on the inbox length.
        inbox_indices, entry_indices = np.nonzero(extras.inboxes["delivery_turn"])
        pending_messages = extras.inboxes[inbox_indices, entry_indices]
        inbox_indices += inbox_indices // (2 * side_capacity) * 2 * (new_side_capacity - side_capacity)
        new_entry_indices = pending_messages["delivery_turn"] % new_extras.inboxes.shape[1]
        new_extras.inboxes[inbox_indices, new_entry_indices] = pending_messages
    copy_rows(world.occupancy, new_world.occupancy, slot_count, map_bytes, new_map_bytes)
    origin_offsets = 8 * (new_map_bytes - map_bytes) * np.arange(slot_count, dtype=np.uint64)
    new_world.squads["origin_cell_index"][: len(world.squads)] += origin_offsets.repeat(world.squad_count)
