"""Assembly of a policy's inputs from view inputs, context inputs, factors and lagged values."""

import numpy as np

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import FloatArray, IntArray, State
from ..policies.base import PREVIOUS_PREFIX, Signature
from ..policies.input_encoding import InputEncoder
from ..trajectories.schedule import Schedule
from ..views import ObservationBatch, View, create_view
from ..views.agent_columns import allocate_padded_array
from ..views.features import FeaturesView
from .context_inputs import ContextInputProvider

FACTOR_PREFIX = "factor."
"""Prefix of a factor input: `factor.x` is the episode's value of the numeric factor `x`."""


class PolicyInputBuilder:
    """Computes the inputs that `signature` names.

    The builder uses the first `memory_size` values of each agent's memory: a flag that the agent has decided before,
    and then its lagged (`previous_`) inputs. At an agent's first decision, a lagged output is the parameter's default
    and a lagged input is the current value.
    """

    def __init__(
        self, signature: Signature, description: Description, schedule: Schedule, assignment_index: int = 0
    ) -> None:
        factors = schedule.factors
        self.view: View = create_view(signature.view, description) if signature.view else FeaturesView(description, ())
        self._encoder = InputEncoder(signature.inputs, self.view.inputs)
        source_names = self._encoder.source_names
        factor_inputs = [
            name for name in source_names if name.startswith(FACTOR_PREFIX) and name not in self.view.inputs
        ]
        for name in (name.removeprefix(FACTOR_PREFIX) for name in factor_inputs):
            if name not in factors:
                raise TurnlinkError(f"the policy requires the factor {name!r}, which is not set in `factors`")
        self._description = description
        self._factor_names = [name.removeprefix(FACTOR_PREFIX) for name in factor_inputs]
        non_view_inputs = [name for name in source_names if name not in self.view.inputs]
        self._context_provider = ContextInputProvider(non_view_inputs, description, assignment_index)
        self.reload_schedule(schedule)
        current_inputs = [*self.view.inputs, *self._context_provider.input_names, *factor_inputs]
        outputs = list(signature.outputs)
        lagged_inputs: list[str] = []
        for name in source_names:
            base_name = name
            lag_chain: list[str] = []
            while base_name not in current_inputs and base_name.startswith(PREVIOUS_PREFIX):
                lag_chain = [base_name, *lag_chain]
                base_name = base_name.removeprefix(PREVIOUS_PREFIX)
            if base_name not in current_inputs and not (lag_chain and base_name in outputs):
                hint = format_suggestion(name, current_inputs)
                raise TurnlinkError(f"the {signature.view} view of {description.name} has no input {name!r}; {hint}")
            lagged_inputs += [lagged_name for lagged_name in lag_chain if lagged_name not in lagged_inputs]
        all_inputs = [*current_inputs, *lagged_inputs]
        self.memory_size = len(lagged_inputs) + bool(lagged_inputs)
        self._current_input_count = len(current_inputs)
        selected_indices = np.array([all_inputs.index(name) for name in source_names], np.intp)
        self._selected_indices = None if list(source_names) == all_inputs else selected_indices
        self._defaults = signature.defaults
        # The source of a lagged input is an input index, or the bitwise complement of an output index.
        base_names = [name.removeprefix(PREVIOUS_PREFIX) for name in lagged_inputs]
        self._lag_sources = [
            ~outputs.index(base_name) if base_name in outputs else all_inputs.index(base_name)
            for base_name in base_names
        ]

    def reload_schedule(self, schedule: Schedule) -> None:
        """Compute the values that depend only on the seeds and factors of `schedule`."""
        factor_columns = [schedule.factors[name] for name in self._factor_names]
        self._factor_values = np.array(factor_columns, self._description.precision)
        self._context_provider.load_schedule(schedule)

    def compute_observations(self, state: State) -> ObservationBatch:
        """Return the view's inputs for `state`, followed by the context inputs."""
        observations = self.view.compute_observations(state)
        if not self._context_provider.input_names:
            return observations
        view_input_count = len(observations.inputs)
        row_count = len(observations.agent_ids)
        inputs = allocate_padded_array(
            view_input_count + len(self._context_provider.input_names), row_count, observations.inputs.dtype
        )
        inputs[:view_input_count, :row_count] = observations.inputs[:, :row_count]
        self._context_provider.fill_inputs(inputs[view_input_count:, :row_count], state, observations)
        return observations._replace(inputs=inputs)

    def append_factors_and_lags(
        self, observations: ObservationBatch, episode_indices: IntArray, memory: FloatArray
    ) -> FloatArray:
        """Return the inputs of `observations`, followed by the factor inputs and the lagged inputs in `memory`."""
        if not self.memory_size and not len(self._factor_values):
            return observations.inputs
        observed_input_count = len(observations.inputs)
        current_input_count = self._current_input_count
        row_count = len(memory)
        inputs = allocate_padded_array(
            current_input_count + len(self._lag_sources), row_count, observations.inputs.dtype
        )
        inputs[:observed_input_count, :row_count] = observations.inputs[:, :row_count]
        inputs[current_input_count:, :row_count] = memory[:, 1 : self.memory_size].T
        if len(self._factor_values):
            inputs[observed_input_count:current_input_count, :row_count] = np.repeat(
                self._factor_values[:, episode_indices], np.diff(observations.episode_offsets), axis=1
            )
        if self.memory_size and len(new_agent_rows := np.flatnonzero(memory[:, 0] == 0)):
            for row, source in enumerate(self._lag_sources, current_input_count):
                inputs[row, new_agent_rows] = self._defaults[~source] if source < 0 else inputs[source, new_agent_rows]
        return inputs

    def select_inputs(self, inputs: FloatArray) -> FloatArray:
        """Select and encode the signature's inputs, in order, from the result of `append_factors_and_lags`."""
        sources = inputs if self._selected_indices is None else inputs.take(self._selected_indices, axis=0)
        return self._encoder.encode_inputs(sources)

    def store_lagged_values(self, inputs: FloatArray, outputs: FloatArray, memory: FloatArray) -> None:
        """Write to `memory` the `inputs` and `outputs` that the next decision reads as lagged inputs."""
        if self.memory_size:
            memory[:, 0] = 1
            for column, source in enumerate(self._lag_sources, 1):
                memory[:, column] = outputs[~source] if source < 0 else inputs[source, : len(memory)]
