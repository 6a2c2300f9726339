"""The inputs of the `agent` view when a column that they are computed from is missing or infinite."""

from collections.abc import Callable

import numpy as np

from ...bridge.protocol.step_data import FloatArray, IntArray
from .agent_columns import CONTROLLED, ID, AgentColumns, allocate_padded_array
from .agent_inputs import (
    FIRE_RANGE,
    FIRST_EXTRA_COLUMN,
    REQUIRED_COLUMNS_BY_INPUT,
    SENSOR_RANGE,
    SOURCE_COLUMNS,
    TEAM,
    X,
    Y,
)

_UNLIMITED_RANGE = 1e18  # replaces an infinite range in the kernel; its square is finite in float32
_MIN_UNLIMITED_INPUT = 1e12  # a larger input was computed from `_UNLIMITED_RANGE`, possibly by averaging
# The columns of other agents that an input reads, apart from their positions.
_NEIGHBOR_COLUMNS_BY_INPUT = {
    "threats": "fire_range",
    "under_fire": "fire_range",
    "range_advantage": "fire_range",
    "kill_advantage": "kill_probability",
}


def compute_inputs_with_nonfinite_columns(
    agent_columns: AgentColumns, compute_inputs: Callable[[AgentColumns], tuple[FloatArray, IntArray]]
) -> tuple[FloatArray, IntArray]:
    """Return the result of `compute_inputs`, which needs finite columns, with NaN for each input that is unknown.

    An agent without a position is not sensed, and is left out of its team's centroid. An infinite range is unlimited.
    """
    offsets = agent_columns.episode_offsets
    columns = agent_columns.columns[:, : offsets[-1]].copy()
    episodes = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    has_unlimited_range = np.zeros(len(offsets) - 1, bool)
    for ranges in (columns[SENSOR_RANGE], columns[FIRE_RANGE]):
        has_unlimited_range[episodes[ranges == np.inf]] = True
        ranges[ranges == np.inf] = _UNLIMITED_RANGE
    is_unknown = ~np.isfinite(columns[:FIRST_EXTRA_COLUMN])
    columns[:FIRST_EXTRA_COLUMN][is_unknown] = 0

    has_position = ~(is_unknown[X] | is_unknown[Y])
    located_rows = np.flatnonzero(has_position)
    located_columns = allocate_padded_array(len(columns), len(located_rows), columns.dtype)
    located_columns[:, : len(located_rows)] = columns[:, located_rows]
    located_offsets = located_rows.searchsorted(offsets).astype(np.int32)
    located_inputs, output_offsets = compute_inputs(AgentColumns(located_columns, located_offsets))

    is_controlled = columns[CONTROLLED] != 0
    inputs = np.zeros((len(located_inputs), len(episodes)), columns.dtype)
    inputs[:, is_controlled & has_position] = located_inputs[:, : output_offsets[-1]]
    inputs[0] = columns[ID]
    inputs[1 + len(REQUIRED_COLUMNS_BY_INPUT) :] = columns[FIRST_EXTRA_COLUMN:]
    inputs_by_name = dict(zip(REQUIRED_COLUMNS_BY_INPUT, inputs[1:], strict=False))
    unknown_masks = dict(zip(SOURCE_COLUMNS, is_unknown[TEAM:], strict=True))
    for name, values in inputs_by_name.items():
        values[has_unlimited_range[episodes] & (np.abs(values) > _MIN_UNLIMITED_INPUT)] *= np.inf
        for column in (*REQUIRED_COLUMNS_BY_INPUT[name], *(() if name == "time_used" else ("x", "y", "sensor_range"))):
            values[unknown_masks[column]] = np.nan
        if name in _NEIGHBOR_COLUMNS_BY_INPUT:
            values[np.isin(episodes, episodes[unknown_masks[_NEIGHBOR_COLUMNS_BY_INPUT[name]]])] = np.nan
    turn, turn_limit = (columns[TEAM + SOURCE_COLUMNS.index(name)] for name in ("turn", "turns"))
    has_time = ~np.isnan(inputs_by_name["time_used"])
    np.copyto(inputs_by_name["time_used"], turn / np.where(turn_limit > 0, turn_limit, 1), where=has_time)
    _, team_indices, team_sizes = np.unique([episodes, columns[TEAM]], axis=1, return_inverse=True, return_counts=True)
    inputs_by_name["friends_alive"][:] = team_sizes[team_indices]
    inputs_by_name["enemies_alive"][:] = np.diff(offsets)[episodes] - team_sizes[team_indices]

    controlled_rows = np.flatnonzero(is_controlled)
    padded_inputs = allocate_padded_array(len(inputs), len(controlled_rows), inputs.dtype)
    padded_inputs[:, : len(controlled_rows)] = inputs[:, controlled_rows]
    return padded_inputs, controlled_rows.searchsorted(offsets).astype(np.int32)
