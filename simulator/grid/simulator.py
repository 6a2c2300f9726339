"""The `Simulator` implementation of the grid world."""

from functools import cache

import numpy as np

from ...bridge.errors import ProtocolError
from ...bridge.protocol.step_data import EndedEpisodes, EpisodeStarts, IntArray, State, StepRequest, StepResponse
from ..scoring import SHAPING_WEIGHT
from . import placement, state, termination, turn
from .allocation import allocate_world, compute_map_bytes, copy_world
from .cases import CaseArrays, CaseBuilder
from .feasibility import validate_feasibility
from .layout import BLUE, EXTRA_PARAMETERS, RED
from .move_batch import MAX_BATCH_SIZE, MoveBatch
from .positions import SHORT_BLOCK_SIZE
from .settings import (
    AGENT_COLUMNS,
    BASE_PARAMETER_RANGES,
    EXTRA_COLUMNS,
    MESSAGE_COLUMNS,
    OUTCOMES,
    SQUAD_COLUMNS,
    WORLD_COLUMNS,
    GridSettings,
)

_AGENTS_PER_BATCH = 49_152
_MAP_BYTES_PER_BATCH = 1 << 26


class GridSimulator:
    """A simulator that runs up to `capacity` episodes of `scenario` as one batch.

    The default `capacity` is derived from the scenario's agent count and map size.
    """

    def __init__(self, scenario: GridSettings, capacity: int | None = None) -> None:
        self.description = scenario.build_description()
        self._scenario = scenario
        self._case_builder = CaseBuilder(scenario)
        terrain = scenario.terrain
        sample_cases = self._case_builder.build_cases({}, 1)
        agent_count = sum(squad.count for squad in scenario.squads.values())
        capacity_by_agents = _AGENTS_PER_BATCH // max(agent_count, 24)
        capacity_by_map_size = _MAP_BYTES_PER_BATCH // compute_map_bytes(sample_cases)
        self.capacity = capacity or max(min(capacity_by_agents, capacity_by_map_size), 1)
        self._world, self._extras = allocate_world(scenario, sample_cases, 0, 0, 0, 0)
        padded_wall_mask = np.pad(terrain.wall_mask, 1) if terrain else np.zeros(0, bool)
        self._wall_bitmap = np.packbits(padded_wall_mask, bitorder="little")
        self._is_base_model = not scenario.enabled_features  # cleared once a case or a parameter needs the extras
        self._extra_column_indices = [row for row, name in enumerate(EXTRA_COLUMNS) if name in self.description.agents]
        self._running_slots: IntArray = np.empty(0, np.int32)
        self._free_slots: IntArray = np.empty(0, np.int32)

    def step(self, request: StepRequest) -> StepResponse:
        """Advance the running episodes, start those in `request.start`, and return the running and ended episodes."""
        ended = self._advance_episodes(request) if len(self._running_slots) else None
        if request.start is not None:
            self._start_episodes(request.start)
        return StepResponse(self._build_state(self._running_slots) if len(self._running_slots) else None, ended)

    def _advance_episodes(self, request: StepRequest) -> EndedEpisodes | None:
        """Apply the parameters in `request`, run `request.decide_every` turns, and return any episodes that ended."""
        world = self._world
        slot_indices = self._running_slots
        if request.parameters:
            field_indices, is_base_model = _get_field_indices(request.parameters)
            self._is_base_model &= is_base_model
            expected_count = state.set_parameters(
                world, slot_indices, self._parameter_views[0], self._parameter_views[1], field_indices, request.values
            )
            if expected_count != request.values.shape[1]:
                raise ProtocolError(
                    f"received parameters for {request.values.shape[1]} agents, expected {expected_count}"
                )
        extras = None if self._is_base_model else self._extras
        turn.run_turns(world, extras, slot_indices, request.decide_every, *self._scratch_buffers)
        running_slots = np.empty_like(slot_indices)
        ended_slots = np.empty_like(slot_indices)
        ended_count = state.partition_slots(world.episodes, slot_indices, running_slots, ended_slots)
        if not ended_count:
            return None
        self._running_slots = running_slots[: len(slot_indices) - ended_count]
        ended_slots = ended_slots[:ended_count]
        self._free_slots = np.concatenate([ended_slots, self._free_slots])
        episode_ids = np.empty(ended_count, np.int32)
        outcomes = np.empty((len(OUTCOMES), ended_count))
        termination.compute_outcomes(world, ended_slots, SHAPING_WEIGHT, episode_ids, outcomes)
        return EndedEpisodes(episode_ids, outcomes, self._build_state(ended_slots) if request.last_state else None)

    def _start_episodes(self, starts: EpisodeStarts) -> None:
        episode_count = len(starts.episode)
        self.description.validate_factors(starts.factors)
        cases = self._case_builder.build_cases(starts.factors, episode_count)
        validate_feasibility(self._scenario, cases)
        self._is_base_model = self._is_base_model and cases.is_base_model
        cases.episode_records["id"] = starts.episode
        self._ensure_capacity(cases)
        self._free_slots.sort()
        slot_indices = self._free_slots[:episode_count]
        self._free_slots = self._free_slots[episode_count:]
        extras = self._extras
        targets = extras.trigger_states, extras.waypoints, extras.terrain_properties, extras.links
        for target, source in zip(targets, cases[2:], strict=True):
            target.reshape(len(self._world.episodes), *source.shape[1:])[slot_indices] = source
        seeds = np.array(starts.seed, np.int32)
        placement.start_episodes(
            self._world, extras, slot_indices, cases.episode_records, cases.squad_records, seeds, self._wall_bitmap
        )
        self._running_slots = np.sort(np.concatenate([self._running_slots, slot_indices]))

    def _ensure_capacity(self, cases: CaseArrays) -> None:
        """Reallocate the arrays if they are too small to add `cases`, preserving the running episodes."""
        world = self._world
        squad_sizes = cases.squad_records["count"]
        teams = cases.squad_records["team"][0]
        max_side_size = max(int(squad_sizes[:, teams == team].sum(axis=1).max()) for team in (BLUE, RED))
        current_sizes = (
            len(world.episodes),
            int(world.side_capacity),
            int(world.map_bytes),
            self._extras.inboxes.shape[1],
        )
        required_sizes = (
            len(self._running_slots) + len(squad_sizes),
            -(-max_side_size // SHORT_BLOCK_SIZE) * SHORT_BLOCK_SIZE,
            compute_map_bytes(cases),
            cases.inbox_length,
        )
        slot_count, side_capacity, map_byte_count, inbox_length = map(max, current_sizes, required_sizes, strict=True)
        if (slot_count, side_capacity, map_byte_count, inbox_length) == current_sizes:
            return
        new_arrays = allocate_world(self._scenario, cases, slot_count, side_capacity, map_byte_count, inbox_length)
        if len(self._running_slots):
            copy_world((world, self._extras), new_arrays)
        self._world, self._extras = new_arrays
        self._free_slots = np.concatenate([self._free_slots, np.arange(current_sizes[0], slot_count, dtype=np.int32)])
        self._parameter_views = [
            records.view(np.float32).reshape(len(records), -1)
            for records in (new_arrays[0].agents, new_arrays[1].agent_extras)
        ]
        self._scratch_buffers = (
            MoveBatch.allocate_buffers(side_capacity),
            np.zeros(MAX_BATCH_SIZE, turn.ACTIVE_EPISODE_DTYPE),
            np.zeros((MAX_BATCH_SIZE, 2 * side_capacity + 1), np.uint32),
        )

    def _build_state(self, slot_indices: IntArray) -> State:
        world = self._world
        episode_count = len(slot_indices)
        squad_count = len(slot_indices) * int(self._world.squad_count)
        index_arrays = (
            np.empty(episode_count, np.int32),
            np.empty(episode_count, np.int32),
            np.empty(squad_count, np.int32),
        )
        agent_count = state.count_agents(world.episodes, world.squads, slot_indices, *index_arrays)
        tables = [
            np.empty((len(WORLD_COLUMNS), episode_count), np.float32),
            np.empty((len(SQUAD_COLUMNS), squad_count), np.float32),
            np.empty((len(AGENT_COLUMNS) + len(self._extra_column_indices), agent_count), np.float32),
        ]
        state.write_state_tables(world, slot_indices, *tables)
        if self._extra_column_indices:
            extra_table = np.empty((len(EXTRA_COLUMNS), agent_count), np.float32)
            state.write_extra_columns(world, self._extras, slot_indices, extra_table)
            if len(self._extras.messages):
                state.write_message_columns(world, self._extras, slot_indices, extra_table[-len(MESSAGE_COLUMNS) :])
            tables[2][len(AGENT_COLUMNS) :] = extra_table[self._extra_column_indices]
        return State(*index_arrays, tables[0], tables[1][: len(self.description.squads)], tables[2])


@cache
def _get_field_indices(parameter_names: tuple[str, ...]) -> tuple[IntArray, bool]:
    """Return the field index of each parameter, and whether all parameters belong to the base model.

    An index `i >= 0` is a field of `AGENT_DTYPE`. A negative index is field `~i` of `AGENT_EXTRA_DTYPE`.
    """
    field_indices = np.array(
        [
            list(BASE_PARAMETER_RANGES).index(name) if name in BASE_PARAMETER_RANGES else ~EXTRA_PARAMETERS.index(name)
            for name in parameter_names
        ],
        np.int32,
    )
    return field_indices, bool(field_indices.min() >= 0)
