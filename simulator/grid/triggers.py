"""Trigger states, which override a squad's settings for some turns after an event."""

import math
from typing import Any

import numpy as np

from ...compiled.jit import Record, compile_inline
from ...compiled.random import to_bernoulli_threshold
from .cells import get_squad_indices
from .layout import (
    DEFAULT_STATE,
    EXPIRY_TURN,
    FIRE_RANGE,
    KILL_PROBABILITY,
    MANA,
    MOVE_RANGE,
    SENSOR_RANGE,
    SHOTS_PER_TURN,
    ExtraArrays,
    WorldArrays,
)
from .penalty_terms import TABLE_RADIUS
from .positions import to_squared_radius


@compile_inline
def update_derived_fields(squad: Record) -> None:
    """Recompute the fields of `squad` that depend on its sensor range, fire range and kill probability."""
    squad.squared_sensor_radius = to_squared_radius(squad.sensor_range)
    squad.sensor_radius = math.sqrt(squad.squared_sensor_radius)
    squad.is_range_tabulated = squad.sensor_range <= TABLE_RADIUS and squad.move_rule != MANA
    squad.hit_threshold = to_bernoulli_threshold(squad.kill_probability)
    squad.squared_fire_radius = to_squared_radius(min(squad.fire_range, squad.sensor_range))


@compile_inline
def get_effective_value(
    extras: ExtraArrays | None, squad_index: Any, state_index: Any, column_index: int, agent_value: Any
) -> Any:
    """Return the override at `column_index` of trigger state `state_index`, or `agent_value` if there is none."""
    if extras is None:
        return agent_value
    if state_index == DEFAULT_STATE:
        return agent_value
    override_value = extras.trigger_states[squad_index, state_index, column_index]
    return agent_value if math.isnan(override_value) else np.float32(override_value)


@compile_inline
def has_trigger(squad: Record, event_index: int) -> bool:
    return bool(squad.trigger_mask >> event_index & 1)


@compile_inline
def activate_trigger(world: WorldArrays, extras: ExtraArrays, agent_index: Any, event_index: int) -> None:
    """Activate the trigger for `event_index`, if the agent's squad has one.

    The trigger takes effect on the next turn, and lasts for the duration in this agent's parameters.
    """
    squad_index = world.agents[agent_index].squad
    if has_trigger(world.squads[squad_index], event_index):
        agent_extra = extras.agent_extras[agent_index]
        duration_turns = (
            agent_extra.waypoint_turns,
            agent_extra.contact_turns,
            agent_extra.shot_at_turns,
            agent_extra.injured_turns,
        )[event_index - 1]
        expiry_turn = world.episodes[world.squads[squad_index].side >> 1].turn + 1 + np.rint(duration_turns)
        previous_expiry_turn = extras.trigger_states[squad_index, event_index, EXPIRY_TURN]
        extras.trigger_states[squad_index, event_index, EXPIRY_TURN] = max(previous_expiry_turn, expiry_turn)


@compile_inline
def _get_capability(extras: ExtraArrays, squad_index: Any, state_index: int, column_index: int) -> Any:
    """Return the capability at `column_index` of trigger state `state_index`, or else that of the default state."""
    value = extras.trigger_states[squad_index, state_index, column_index]
    return extras.trigger_states[squad_index, DEFAULT_STATE, column_index] if math.isnan(value) else value


@compile_inline
def update_trigger_states(world: WorldArrays, extras: ExtraArrays, slot_index: Any) -> None:
    """Apply the highest-priority active trigger of each squad of slot `slot_index`, and update its capabilities."""
    for squad_index in get_squad_indices(world, slot_index):
        squad = world.squads[squad_index]
        state_index = DEFAULT_STATE
        for event_index in range(1, extras.trigger_states.shape[1]):
            is_active = extras.trigger_states[squad_index, event_index, EXPIRY_TURN] > world.episodes[slot_index].turn
            state_index = event_index if is_active else state_index
        if state_index != squad.trigger_state:
            squad.trigger_state = state_index
            squad.sensor_range = _get_capability(extras, squad_index, state_index, SENSOR_RANGE)
            squad.fire_range = _get_capability(extras, squad_index, state_index, FIRE_RANGE)
            squad.kill_probability = _get_capability(extras, squad_index, state_index, KILL_PROBABILITY)
            squad.move_range = _get_capability(extras, squad_index, state_index, MOVE_RANGE)
            squad.shots_per_turn = _get_capability(extras, squad_index, state_index, SHOTS_PER_TURN)
            update_derived_fields(squad)
