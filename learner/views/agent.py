"""The `agent` view. docs/views.md defines its inputs."""

import numpy as np

from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import FloatArray, IntArray, State
from .agent_columns import AgentColumns, ColumnGatherer, allocate_padded_array, is_all_finite
from .agent_inputs import FIRST_EXTRA_COLUMN, REQUIRED_COLUMNS_BY_INPUT, SOURCE_COLUMNS
from .base import ObservationBatch, View, require_columns
from .nonfinite_geometry import compute_inputs_with_nonfinite_columns
from .spatial_hash import SpatialHashBuffers, compute_agent_inputs

_EXCLUDED_COLUMNS = ("squad", "width", "height", "flag_x", "flag_y")


class AgentView(View):
    """A view with one row per controlled agent, computed from the sensor data of the agent and its team."""

    def __init__(self, description: Description) -> None:
        require_columns(description, "agent", ("x", "y", "team", "sensor_range"))
        column_aliases = {} if "goal_x" in description.columns else {"goal_x": "flag_x", "goal_y": "flag_y"}
        source_columns = [column_aliases.get(name, name) for name in SOURCE_COLUMNS]
        available_columns = {
            name for name, source in zip(SOURCE_COLUMNS, source_columns, strict=True) if source in description.columns
        }
        extra_columns = sorted(
            description.observable_columns - {*SOURCE_COLUMNS, *_EXCLUDED_COLUMNS, *REQUIRED_COLUMNS_BY_INPUT}
        )
        available_inputs = [
            name
            for name, required_columns in REQUIRED_COLUMNS_BY_INPUT.items()
            if available_columns.issuperset(required_columns)
        ]
        self.inputs = (*available_inputs, *extra_columns)
        # Row 0 of the kernel's output holds the agent ids.
        row_indices = np.array([1 + (*REQUIRED_COLUMNS_BY_INPUT, *extra_columns).index(name) for name in self.inputs])
        self._input_row_indices = row_indices if len(available_inputs) < len(REQUIRED_COLUMNS_BY_INPUT) else None
        self._gatherer = ColumnGatherer(description, [*source_columns, *extra_columns], {"seen": 1, "turns": 1})
        self._input_row_count = 1 + len(REQUIRED_COLUMNS_BY_INPUT) + len(extra_columns)
        self._buffers = SpatialHashBuffers.allocate_buffers(
            FIRST_EXTRA_COLUMN + len(extra_columns), self._input_row_count, 0, description.precision
        )
        periods = tuple(float(description.periods.get(axis, 0)) for axis in "xy")
        # With None, numba compiles a kernel without the wrapping code.
        self._periods = periods if any(periods) else None

    def compute_observations(self, state: State) -> ObservationBatch:
        agent_columns = self._gatherer(state)
        if is_all_finite(agent_columns.columns[:FIRST_EXTRA_COLUMN]):
            inputs, episode_offsets = self._compute_inputs(agent_columns)
        else:
            inputs, episode_offsets = compute_inputs_with_nonfinite_columns(agent_columns, self._compute_inputs)
        agent_ids = inputs[0, : episode_offsets[-1]]
        view_inputs = inputs[1:] if self._input_row_indices is None else inputs.take(self._input_row_indices, axis=0)
        return ObservationBatch(view_inputs, episode_offsets, agent_ids)

    def _compute_inputs(self, agent_columns: AgentColumns) -> tuple[FloatArray, IntArray]:
        """Return the ids and all inputs of the controlled agents, and the first row of each episode."""
        agent_count = int(agent_columns.episode_offsets[-1])
        inputs = allocate_padded_array(self._input_row_count, agent_count, agent_columns.columns.dtype)
        episode_offsets = np.empty_like(agent_columns.episode_offsets)
        if self._buffers.sorted_inputs.dtype != inputs.dtype:
            self._buffers = SpatialHashBuffers.allocate_buffers(
                len(agent_columns.columns), self._input_row_count, 0, inputs.dtype
            )
        while required_capacity := compute_agent_inputs(
            *agent_columns, self._periods, inputs, episode_offsets, self._buffers
        ):
            self._buffers = SpatialHashBuffers.allocate_buffers(
                len(agent_columns.columns), self._input_row_count, 2 * required_capacity, inputs.dtype
            )
        return inputs, episode_offsets
