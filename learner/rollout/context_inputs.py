"""Inputs that do not come from a view: the episode's random draw, agent labels, and default parameter values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Columns, Float64Array, State
from ..policies.composite import DEFAULT_VALUE_PREFIX, EPISODE_DRAW_INPUT
from ..policies.sampling import sample_episode_uniforms
from ..trajectories.schedule import Schedule
from ..trajectories.squads import get_agent_squad_indices
from ..views import ObservationBatch
from .agent_groups import compute_label_mask, parse_label


class DefaultValueTable:
    """A lookup table of the values that agents have for `parameter_names` when no policy sets them.

    A value comes from a factor if there is one, then from the squad's default, and then from the parameter's default.
    """

    def __init__(self, description: Description, factors: Columns, parameter_names: Sequence[str]) -> None:
        self._description = description
        default_values = [_get_default_values(description, factors, name) for name in parameter_names]
        self._per_squad_names = [name for name in parameter_names if name in description.squad_defaults]
        squad_count = min((len(description.squad_defaults[name]) for name in self._per_squad_names), default=1)
        # Indexed [parameter, episode, squad].
        self._table = np.array(np.broadcast_arrays(*(values[:, :squad_count] for values in default_values)))

    def __call__(self, state: State) -> Float64Array:
        """Return the default values for the agents of `state`, indexed [parameter, agent]."""
        description = self._description
        _, episode_count, squad_count = self._table.shape
        has_agent_squad_column = description.columns.get("squad", (1,))[0] == 2
        lookup_state = state
        if not has_agent_squad_column:
            # All agents of a squad have the same values, so one lookup per squad is enough.
            lookup_state = state._replace(agent_count=np.ones(len(state.agent_count), np.int32))
        flat_indices = lookup_state.broadcast_to_agents(state.episode * (squad_count if episode_count > 1 else 0))
        if self._per_squad_names:
            squad_indices = get_agent_squad_indices(description, lookup_state).astype(np.int32)
            if ((squad_indices < 0) | (squad_indices >= squad_count)).any():
                raise TurnlinkError(
                    f"{description.name} sent a squad index outside the range 0 to {squad_count - 1}, "
                    f"for which squad_defaults.{self._per_squad_names[0]} has no value"
                )
            flat_indices += squad_indices
        values = self._table.reshape(len(self._table), -1).take(flat_indices, axis=1)
        return values if has_agent_squad_column else values.repeat(state.agent_count, axis=1)


def _get_default_values(description: Description, factors: Columns, parameter_name: str) -> Float64Array:
    """Return the defaults of `parameter_name`, indexed [episode, squad]. A constant axis has length 1."""
    if parameter_name not in description.squad_defaults:
        return np.array(factors.get(parameter_name, [description.parameters[parameter_name].default]), np.float64)[
            :, None
        ]
    squad_values: list[Any] = [[value] for value in description.squad_defaults[parameter_name]]
    for squad_index, squad_name in enumerate(description.squad_names):
        for path in (parameter_name, f"triggers.{parameter_name.removesuffix('_turns')}.turns"):
            squad_values[squad_index] = factors.get(f"squads.{squad_name}.{path}", squad_values[squad_index])
    return np.array(np.broadcast_arrays(*squad_values), np.float64).T


class ContextInputProvider:
    """A provider of the inputs that no view computes: labels, default values and a per-episode random number.

    Call `load_schedule` before `fill_inputs`.

    Args:
        requested_input_names: The inputs that the policy reads. `input_names` lists those that this class computes.
        description: The simulator's description.
        assignment_index: The index of the random stream, so that different mixture policies are sampled independently.
    """

    def __init__(self, requested_input_names: Sequence[str], description: Description, assignment_index: int) -> None:
        self._description = description
        self._assignment_index = assignment_index
        self._episode_draws = np.empty(0)
        self._default_table: DefaultValueTable | None = None
        self._defaulted_parameters = [
            name for name in description.parameters if DEFAULT_VALUE_PREFIX + name in requested_input_names
        ]
        self._labels = {name: label for name in requested_input_names if (label := parse_label(description, name))}
        self._per_agent_names = [*(DEFAULT_VALUE_PREFIX + name for name in self._defaulted_parameters), *self._labels]
        self.input_names = [
            *self._per_agent_names,
            *([EPISODE_DRAW_INPUT] if EPISODE_DRAW_INPUT in requested_input_names else []),
        ]

    def load_schedule(self, schedule: Schedule) -> None:
        """Compute the values that depend only on the seeds and factors of `schedule`."""
        if EPISODE_DRAW_INPUT in self.input_names:
            self._episode_draws = sample_episode_uniforms(schedule.seeds, self._assignment_index)
        if self._defaulted_parameters:
            self._default_table = DefaultValueTable(self._description, schedule.factors, self._defaulted_parameters)

    def fill_inputs(self, inputs: Any, state: State, observations: ObservationBatch) -> None:
        """Write the context inputs into `inputs`, indexed [input, row] in the order of `input_names`."""
        if EPISODE_DRAW_INPUT in self.input_names:
            row_counts = observations.episode_offsets[1:] - observations.episode_offsets[:-1]
            inputs[-1] = self._episode_draws.take(state.episode).repeat(row_counts)
        if not self._per_agent_names:
            return
        columns: list[Any] = [self._default_table(state)] if self._default_table else []
        columns += [compute_label_mask(self._description, state, *label)[None] for label in self._labels.values()]
        values = np.concatenate(columns).compress(state.get_controlled_mask(self._description), axis=1)
        if observations.agent_counts is not None:
            agent_values = values
            values = values[:, np.cumsum(observations.agent_counts) - observations.agent_counts]
            is_inconsistent = (agent_values != values.repeat(observations.agent_counts, axis=1)).any(axis=1)
            if is_inconsistent.any():
                name = self._per_agent_names[is_inconsistent.argmax()]
                raise TurnlinkError(f"input {name} differs within a team, but the view requires one value per team")
        inputs[: len(values)] = values
