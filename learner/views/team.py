"""The `team` view of Abbass and Barlow (4.3). docs/views.md defines its inputs."""

import math
from typing import Any

import numpy as np

from ...bridge.errors import ProtocolError
from ...bridge.protocol.description import Description
from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray, State
from ...compiled.jit import compile_inline, compile_kernel, to_int64, to_uint64
from .agent_columns import CONTROLLED, ID, ColumnGatherer, allocate_padded_array, is_all_finite
from .base import ObservationBatch, View, require_columns
from .center_of_force import DiffusionBuffers, compute_trinomial_weights, find_center_quadrant, get_quadrant_index

# The number of cells along the longer side of a map. If cells of size 1 give a count outside the limits, the cell size
# is chosen to give the default count.
_MIN_CELLS = 4
_MAX_CELLS = 4096
_DEFAULT_CELLS = 64

_SOURCE_COLUMNS = ("team", "x", "y", "fire_range", "kill_probability", "width", "height", "flag_x", "flag_y")
TEAM, X, Y, FIRE_RANGE, KILL_PROBABILITY, MAP_WIDTH, MAP_HEIGHT, FLAG_X, FLAG_Y = range(
    ID + 1, ID + 1 + len(_SOURCE_COLUMNS)
)

_QUADRANTS = ("home", "left", "far", "right")  # clockwise around the flag, starting at the center of force
_QUADRANT_FEATURES = (
    "friends",
    "enemies",
    "friend_range",
    "enemy_range",
    "friend_kill",
    "enemy_kill",
    "enemy_projection",
)
_COUNT_OFFSET = 0
_RANGE_OFFSET = 2
_KILL_OFFSET = 4
_PROJECTION_OFFSET = 6
_FEATURES_PER_QUADRANT = len(_QUADRANT_FEATURES)
_ALIVE_OFFSET = 4 * _FEATURES_PER_QUADRANT


class TeamView(View):
    """A view with one row per episode, so that all controlled agents receive the same parameters."""

    inputs = (
        *(f"{quadrant}_{feature}" for quadrant in _QUADRANTS for feature in _QUADRANT_FEATURES),
        "friends_alive",
        "enemies_alive",
    )
    includes_previous_outputs = True

    def __init__(self, description: Description) -> None:
        require_columns(description, "team", _SOURCE_COLUMNS)
        self._gatherer = ColumnGatherer(description, _SOURCE_COLUMNS)
        self._periods = [description.periods.get(axis, 0) for axis in "xy"]
        self._buffer_capacity = (0, 0)  # (agents per episode, cells per side)
        self._buffers = compute_trinomial_weights(0), DiffusionBuffers.allocate_buffers(0, 0)

    def compute_observations(self, state: State) -> ObservationBatch:
        agent_columns = self._gatherer(state)
        episode_count = len(state.episode)
        incomplete_episodes = None if is_all_finite(agent_columns.columns) else _clear_geometry(*agent_columns)
        for axis, period in enumerate(self._periods):
            if period:
                _center_axis_on_flag(agent_columns.columns, axis, period)
        max_agent_count, max_side_length = _compute_buffer_sizes(*agent_columns)
        if max_side_length < 0:
            raise ProtocolError("agent position out of bounds; expected 0 <= x < width and 0 <= y < height")
        if max_agent_count > self._buffer_capacity[0] or max_side_length > self._buffer_capacity[1]:
            max_agent_count = max(max_agent_count, self._buffer_capacity[0])
            max_side_length = max(max_side_length, self._buffer_capacity[1])
            self._buffer_capacity = (max_agent_count, max_side_length)
            self._buffers = (
                compute_trinomial_weights(max_side_length // 2),
                DiffusionBuffers.allocate_buffers(max_agent_count, max_side_length),
            )
        inputs = allocate_padded_array(len(self.inputs), episode_count, agent_columns.columns.dtype)
        episode_offsets = np.empty(episode_count + 1, np.int32)
        agent_counts = np.empty(episode_count, np.int32)
        _compute_team_inputs(
            agent_columns.columns,
            agent_columns.episode_offsets,
            inputs,
            episode_offsets,
            agent_counts,
            np.empty((2, _ALIVE_OFFSET + 2)),
            *self._buffers,
        )
        if incomplete_episodes is not None:
            rows = episode_offsets[incomplete_episodes][np.diff(episode_offsets)[incomplete_episodes] > 0]
            inputs[:_ALIVE_OFFSET, rows] = np.nan
        return ObservationBatch(
            inputs, episode_offsets, np.zeros(episode_offsets[-1], inputs.dtype), agent_counts[: episode_offsets[-1]]
        )


def _clear_geometry(agent_columns: FloatArray, episode_offsets: IntArray) -> IntArray:
    """Give placeholder geometry to each episode with a non-finite value in `agent_columns`, and return its index."""
    episodes = np.arange(len(episode_offsets) - 1, dtype=np.int32).repeat(np.diff(episode_offsets))
    incomplete_episodes = np.unique(episodes[~np.isfinite(agent_columns[:, : len(episodes)]).all(axis=0)])
    rows = np.flatnonzero(np.isin(episodes, incomplete_episodes))
    agent_columns[X:, rows] = 0
    agent_columns[MAP_WIDTH : MAP_HEIGHT + 1, rows] = _MIN_CELLS
    return incomplete_episodes


def _center_axis_on_flag(agent_columns: FloatArray, axis: int, period: float) -> None:
    """Shift a periodic `axis` in place so that the flag is at its center (Abbass and Barlow, Eq. 4.2)."""
    center = period // 2 if period >= _MIN_CELLS else period / 2
    positions = (agent_columns[X + axis] - agent_columns[FLAG_X + axis] + center) % period
    # The remainder of a tiny negative number rounds to `period` itself.
    agent_columns[X + axis] = np.where(positions < period, positions, 0)
    agent_columns[FLAG_X + axis] = center
    agent_columns[MAP_WIDTH + axis] = period


@compile_inline
def _compute_grid_size(agent_columns: FloatArray, row_index: Any) -> tuple[float, int, int]:
    """Return the cell size, and the map's width and height in cells, for the episode that contains `row_index`."""
    side_length = np.float64(max(agent_columns[MAP_WIDTH, row_index], agent_columns[MAP_HEIGHT, row_index]))
    cell_size = 1.0 if _MIN_CELLS <= side_length <= _MAX_CELLS or side_length <= 0 else side_length / _DEFAULT_CELLS
    return (
        cell_size,
        math.ceil(agent_columns[MAP_WIDTH, row_index] / cell_size),
        math.ceil(agent_columns[MAP_HEIGHT, row_index] / cell_size),
    )


@compile_kernel
def _compute_buffer_sizes(agent_columns: FloatArray, episode_offsets: IntArray) -> tuple[int, int]:
    """Return the maximum agent count and map side length in cells. The length is -1 if an agent is out of bounds."""
    max_agent_count = max_side_length = 0
    is_in_bounds = True
    for episode in range(len(episode_offsets) - 1):
        start = to_uint64(episode_offsets[episode])
        end = to_uint64(episode_offsets[episode + 1])
        width = agent_columns[MAP_WIDTH, start]
        height = agent_columns[MAP_HEIGHT, start]
        for row in range(start, end):
            is_in_bounds &= (
                (agent_columns[X, row] >= 0)
                & (agent_columns[X, row] < width)
                & (agent_columns[Y, row] >= 0)
                & (agent_columns[Y, row] < height)
            )
        if end > start:
            _, column_count, row_count = _compute_grid_size(agent_columns, start)
            max_agent_count = max(max_agent_count, to_int64(end - start))
            max_side_length = max(max_side_length, column_count, row_count)
    return max_agent_count, max_side_length if is_in_bounds else -1


@compile_inline
def _find_home_quadrant(
    agent_columns: FloatArray,
    start_row: Any,
    end_row: Any,
    team_id: Any,
    trinomial_weights: Float64Array,
    buffers: DiffusionBuffers,
) -> Any:
    """Return the index of the quadrant that contains the center of force of team `team_id`."""
    cell_size, width, height = _compute_grid_size(agent_columns, start_row)
    agent_count = 0
    positions = buffers.positions
    for row in range(start_row, end_row):
        if agent_columns[TEAM, row] == team_id:
            positions[0, agent_count] = min(agent_columns[X, row] / cell_size, width - 1)
            positions[1, agent_count] = min(agent_columns[Y, row] / cell_size, height - 1)
            agent_count += 1
    map_geometry = (
        width,
        height,
        agent_columns[FLAG_X, start_row] / cell_size,
        agent_columns[FLAG_Y, start_row] / cell_size,
    )
    return find_center_quadrant(
        positions[0, :agent_count], positions[1, :agent_count], map_geometry, trinomial_weights, buffers
    )


@compile_inline
def _compute_quadrant_features(
    agent_columns: FloatArray,
    start_row: Any,
    end_row: Any,
    team_id: Any,
    home_quadrant_index: int,
    features: Float64Array,
    nearest_enemies: Float64Array,
) -> None:
    """Fill `features` with the view's inputs for the episode in the rows from `start_row` to `end_row`.

    `nearest_enemies` is a scratch buffer. At each quadrant's offset, it holds the squared distance, x and y of the
    enemy that is nearest to the flag.
    """
    for index in range(len(features)):
        features[index] = 0
        nearest_enemies[index] = math.inf
    friend_distance_squared = math.inf
    friend_x = friend_y = 0.0
    for row in range(start_row, end_row):
        x = np.float64(agent_columns[X, row] - agent_columns[FLAG_X, row])
        y = np.float64(agent_columns[Y, row] - agent_columns[FLAG_Y, row])
        offset = ((get_quadrant_index(x >= 0, y >= 0) - home_quadrant_index) & 3) * _FEATURES_PER_QUADRANT
        is_enemy = agent_columns[TEAM, row] != team_id
        features[offset + _COUNT_OFFSET + is_enemy] += 1
        features[offset + _RANGE_OFFSET + is_enemy] += agent_columns[FIRE_RANGE, row]
        features[offset + _KILL_OFFSET + is_enemy] += agent_columns[KILL_PROBABILITY, row]
        distance_squared = x * x + y * y
        if is_enemy and distance_squared < nearest_enemies[offset]:
            nearest_enemies[offset] = distance_squared
            nearest_enemies[offset + 1] = x
            nearest_enemies[offset + 2] = y
        if not is_enemy and distance_squared < friend_distance_squared:
            friend_distance_squared = distance_squared
            friend_x, friend_y = x, y
    for offset in range(0, _ALIVE_OFFSET, _FEATURES_PER_QUADRANT):
        for is_enemy in range(2):
            features[_ALIVE_OFFSET + is_enemy] += features[offset + _COUNT_OFFSET + is_enemy]
            inverse_count = 1 / max(features[offset + _COUNT_OFFSET + is_enemy], 1)
            features[offset + _RANGE_OFFSET + is_enemy] *= inverse_count
            features[offset + _KILL_OFFSET + is_enemy] *= inverse_count
        if features[offset + _COUNT_OFFSET + 1] and friend_distance_squared:
            dot_product = nearest_enemies[offset + 1] * friend_x + nearest_enemies[offset + 2] * friend_y
            features[offset + _PROJECTION_OFFSET] = abs(dot_product) / math.sqrt(friend_distance_squared)


@compile_kernel
def _compute_team_inputs(
    agent_columns: FloatArray,
    agent_offsets: IntArray,
    inputs: FloatArray,
    episode_offsets: IntArray,
    agent_counts: IntArray,
    feature_buffers: Float64Array,
    trinomial_weights: Float64Array,
    buffers: DiffusionBuffers,
) -> None:
    """Fill `inputs`, `episode_offsets` and `agent_counts` with one row per episode that has controlled agents."""
    output_row = episode_offsets[0] = 0
    for episode in range(len(episode_offsets) - 1):
        start = to_uint64(agent_offsets[episode])
        end = to_uint64(agent_offsets[episode + 1])
        controlled_count = 0
        team = agent_columns.dtype.type(0)
        for row in range(start, end):
            if agent_columns[CONTROLLED, row] != 0:
                team = team if controlled_count else agent_columns[TEAM, row]
                controlled_count += 1
        if controlled_count:
            rotation = _find_home_quadrant(agent_columns, start, end, team, trinomial_weights, buffers)
            _compute_quadrant_features(
                agent_columns, start, end, team, rotation, feature_buffers[0], feature_buffers[1]
            )
            for index in range(len(inputs)):
                inputs[index, output_row] = feature_buffers[0, index]
            agent_counts[output_row] = controlled_count
            output_row += 1
        episode_offsets[episode + 1] = output_row
