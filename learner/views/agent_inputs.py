"""SIMD kernels that compute the inputs of the `agent` view, for `LANE_COUNT` agents at a time."""

import math
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import FloatArray, IntArray
from ...compiled.jit import compile_inline, to_uint64
from ...compiled.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    cast_to_array_dtype,
    compute_minimum,
    compute_sqrt,
    load_vector,
    multiply_add,
    round_lanes,
    select_lanes,
    store_vector,
)
from .agent_columns import ID

SOURCE_COLUMNS = (
    "team",
    "x",
    "y",
    "sensor_range",
    "fire_range",
    "kill_probability",
    "goal_x",
    "goal_y",
    "seen",
    "turn",
    "turns",
)
TEAM, X, Y, SENSOR_RANGE, FIRE_RANGE, KILL_PROBABILITY, GOAL_X, GOAL_Y, SEEN, TURN, TURNS, FIRST_EXTRA_COLUMN = range(
    ID + 1, ID + 2 + len(SOURCE_COLUMNS)
)

_GOAL_COLUMNS = ("goal_x", "goal_y")
# The columns that each input needs in addition to team, x, y and sensor_range.
REQUIRED_COLUMNS_BY_INPUT = {
    "enemies_seen": (),
    "friends_seen": (),
    "nearest_enemy": (),
    "enemy_distance": (),
    "friends_alive": (),
    "enemies_alive": (),
    "team_distance": (),
    "team_toward_enemy": (),
    "goal_distance": _GOAL_COLUMNS,
    "enemy_toward_goal": _GOAL_COLUMNS,
    "team_toward_goal": _GOAL_COLUMNS,
    "targets": ("fire_range",),
    "threats": ("fire_range",),
    "range_advantage": ("fire_range",),
    "kill_advantage": ("kill_probability",),
    "time_used": ("turn", "turns"),
    "in_contact": (),
    "under_fire": ("fire_range",),
    "enemies_ahead": _GOAL_COLUMNS,
    "nearest_toward_goal": _GOAL_COLUMNS,
    "friends_near": ("fire_range",),
    "team_spread": (),
    "team_in_contact": (),
    "lead": (),
}
_BUILT_IN_INPUT_COUNT = len(REQUIRED_COLUMNS_BY_INPUT)
# Row 0 of the input array holds the agent ids.
_INPUT_ROWS = {name: row for row, name in enumerate(REQUIRED_COLUMNS_BY_INPUT, 1)}
NEAREST_ENEMY_ROW = _INPUT_ROWS["nearest_enemy"]
IN_CONTACT_ROW = _INPUT_ROWS["in_contact"]
TEAM_DISTANCE_ROW = _INPUT_ROWS["team_distance"]
TEAM_SPREAD_ROW = _INPUT_ROWS["team_spread"]
TEAM_IN_CONTACT_ROW = _INPUT_ROWS["team_in_contact"]
LEAD_ROW = _INPUT_ROWS["lead"]
# Below this sensor range, a no-contact distance of range + 1 would be far larger than any sensed distance.
_SMALL_SENSOR_RANGE = 0.01

type Periods = Any
"""The periods of x and y, with 0 for a non-periodic axis, or None if neither axis is periodic."""


@compile_inline
def _load_column_lanes(agent_columns: FloatArray, column_index: int, start_row: int) -> SimdVector:
    return load_vector(agent_columns, column_index * agent_columns.shape[1] + start_row)


@compile_inline
def _compute_norm(dx: SimdVector, dy: SimdVector) -> SimdVector:
    return compute_sqrt(multiply_add(dx, dx, dy * dy))


@compile_inline
def _compute_projection(
    dx: SimdVector, dy: SimdVector, direction_x: SimdVector, direction_y: SimdVector, direction_norm: SimdVector
) -> SimdVector:
    """Return the dot product of (`dx`, `dy`) and the direction, divided by `direction_norm`, or 0 if that is 0."""
    return select_lanes(direction_norm > 0, multiply_add(dx, direction_x, dy * direction_y) / direction_norm, 0)


@compile_inline
def _wrap_offset(offset: SimdVector, periods: Periods, axis: int) -> SimdVector:
    """Return the shortest offset that is equivalent to `offset` on `axis` (minimum image convention)."""
    if periods is None:
        return offset
    return offset - round_lanes(offset / periods[axis]) * periods[axis] if periods[axis] else offset


@compile_inline
def _compute_circular_mean(
    agent_columns: FloatArray, start_row: int, end_row: int, team_id: Any, axis: int, period: float
) -> float:
    """Return the mean position of team `team_id` on a periodic `axis`, unwrapped around its mean direction."""
    cosine_sum = sine_sum = total = agent_count = 0.0
    for row in range(start_row, end_row):
        if agent_columns[TEAM, row] == team_id:
            angle = 2 * math.pi * agent_columns[X + axis, row] / period
            cosine_sum = cosine_sum + math.cos(angle)
            sine_sum = sine_sum + math.sin(angle)
    mean_direction_position = math.atan2(sine_sum, cosine_sum) * period / (2 * math.pi)
    for row in range(start_row, end_row):
        if agent_columns[TEAM, row] == team_id:
            position = agent_columns[X + axis, row]
            total += position - period * np.rint((position - mean_direction_position) / period)
            agent_count += 1
    return total / agent_count


@compile_inline
def compute_team_statistics(
    agent_columns: FloatArray, start_row: int, end_row: int, team_id: Any, periods: Periods
) -> tuple[Any, Any, Any, Any, Any, Any]:
    """Compute statistics of team `team_id` and its enemies over the rows from `start_row` to `end_row`.

    Returns:
        The team size, the enemy count, the x and y of the team's centroid, and the enemies' mean fire range and mean
        kill probability.
    """
    friend_count = enemy_count = 0
    x = y = fire_range_sum = kill_probability_sum = 0.0
    for row in range(to_uint64(start_row), to_uint64(end_row)):
        if agent_columns[TEAM, row] == team_id:
            friend_count = friend_count + 1
            x = x + agent_columns[X, row]
            y = y + agent_columns[Y, row]
        else:
            enemy_count = enemy_count + 1
            fire_range_sum = fire_range_sum + agent_columns[FIRE_RANGE, row]
            kill_probability_sum = kill_probability_sum + agent_columns[KILL_PROBABILITY, row]
    x, y = x / friend_count, y / friend_count
    if periods is not None:
        x = _compute_circular_mean(agent_columns, start_row, end_row, team_id, 0, periods[0]) if periods[0] else x
        y = _compute_circular_mean(agent_columns, start_row, end_row, team_id, 1, periods[1]) if periods[1] else y
    return (
        friend_count,
        enemy_count,
        x,
        y,
        fire_range_sum / max(enemy_count, 1),
        kill_probability_sum / max(enemy_count, 1),
    )


@compile_inline
def compute_lane_inputs(
    agent_columns: FloatArray,
    neighbor_ranges: IntArray,
    range_count: int,
    start_row: int,
    team_statistics: Any,
    periods: Periods,
    inputs: FloatArray,
    output_row: int,
) -> None:
    """Compute the inputs of the `LANE_COUNT` agents at `start_row`, and store them in `inputs` at `output_row`.

    All lanes are treated as members of the first agent's team. The first `range_count` (start, end) pairs in
    `neighbor_ranges` must cover every agent within their sensor ranges.
    """
    x = _load_column_lanes(agent_columns, X, start_row)
    y = _load_column_lanes(agent_columns, Y, start_row)
    sensor_range = _load_column_lanes(agent_columns, SENSOR_RANGE, start_row)
    team = agent_columns[TEAM, start_row]
    fire_range = _load_column_lanes(agent_columns, FIRE_RANGE, start_row)
    sensor_range_squared = sensor_range * sensor_range
    fire_range_squared = fire_range * fire_range
    goal_dx = _wrap_offset(_load_column_lanes(agent_columns, GOAL_X, start_row) - x, periods, 0)
    goal_dy = _wrap_offset(_load_column_lanes(agent_columns, GOAL_Y, start_row) - y, periods, 1)
    zero = cast_to_array_dtype(agent_columns, broadcast_scalar(0))
    enemy_count = friend_count = near_friend_count = target_count = threat_count = ahead_count = zero
    enemy_dx_sum = enemy_dy_sum = nearest_goal_dot = zero
    nearest_distance_squared = zero + np.inf
    for range_index in range(range_count):
        for neighbor in range(np.uint32(neighbor_ranges[range_index, 0]), np.uint32(neighbor_ranges[range_index, 1])):
            dx = _wrap_offset(agent_columns[X, neighbor] - x, periods, 0)
            dy = _wrap_offset(agent_columns[Y, neighbor] - y, periods, 1)
            distance_squared = multiply_add(dx, dx, dy * dy)
            if agent_columns[TEAM, neighbor] == team:
                friend_count += select_lanes(distance_squared <= sensor_range_squared, 1, 0)
                near_friend_count += select_lanes(distance_squared <= fire_range_squared, 1, 0)
            elif agent_columns[SEEN, neighbor] != 0:
                is_visible = select_lanes(distance_squared <= sensor_range_squared, 1, 0)
                enemy_count = enemy_count + is_visible
                enemy_dx_sum = multiply_add(is_visible, dx, enemy_dx_sum)
                enemy_dy_sum = multiply_add(is_visible, dy, enemy_dy_sum)
                target_count += select_lanes(distance_squared <= fire_range_squared, is_visible, 0)
                neighbor_fire_range = agent_columns[FIRE_RANGE, neighbor]
                threat_count += select_lanes(
                    distance_squared <= neighbor_fire_range * neighbor_fire_range, is_visible, 0
                )
                goal_dot = multiply_add(dx, goal_dx, dy * goal_dy)
                ahead_count += select_lanes(goal_dot > 0, is_visible, 0)
                nearest_goal_dot = select_lanes(distance_squared < nearest_distance_squared, goal_dot, nearest_goal_dot)
                nearest_distance_squared = compute_minimum(nearest_distance_squared, distance_squared)
    friends_alive, enemies_alive, center_x, center_y, enemy_fire_range, enemy_kill_probability = team_statistics
    team_dx = _wrap_offset(center_x - x, periods, 0)
    team_dy = _wrap_offset(center_y - y, periods, 1)
    goal_distance = _compute_norm(goal_dx, goal_dy)
    enemy_offset_norm = _compute_norm(enemy_dx_sum, enemy_dy_sum)
    in_contact = enemy_count > 0
    no_contact_margin = select_lanes(
        sensor_range < _SMALL_SENSOR_RANGE, select_lanes(sensor_range > 0, sensor_range, 1), 1
    )
    no_contact_distance = sensor_range + no_contact_margin
    turn_limit = _load_column_lanes(agent_columns, TURNS, start_row)
    norm_product = compute_sqrt(nearest_distance_squared) * goal_distance
    # The id, and then the inputs in the order of `REQUIRED_COLUMNS_BY_INPUT`, except for the team means.
    values = (
        _load_column_lanes(agent_columns, ID, start_row),
        enemy_count,
        friend_count - 1,
        select_lanes(in_contact, compute_sqrt(nearest_distance_squared), no_contact_distance),
        select_lanes(in_contact, enemy_offset_norm / enemy_count, no_contact_distance),
        zero + friends_alive,
        zero + enemies_alive,
        _compute_norm(team_dx, team_dy),
        _compute_projection(team_dx, team_dy, enemy_dx_sum, enemy_dy_sum, enemy_offset_norm),
        goal_distance,
        _compute_projection(goal_dx, goal_dy, enemy_dx_sum, enemy_dy_sum, enemy_offset_norm * goal_distance),
        _compute_projection(team_dx, team_dy, goal_dx, goal_dy, goal_distance),
        target_count,
        threat_count,
        fire_range - enemy_fire_range,
        _load_column_lanes(agent_columns, KILL_PROBABILITY, start_row) - enemy_kill_probability,
        _load_column_lanes(agent_columns, TURN, start_row) / select_lanes(turn_limit > 0, turn_limit, 1),
        select_lanes(in_contact, 1, zero),
        compute_minimum(threat_count, 1),
        ahead_count,
        select_lanes(in_contact, select_lanes(norm_product > 0, nearest_goal_dot / norm_product, 0), 0),
        near_friend_count - 1,
    )
    for index in range(len(values)):
        store_vector(inputs, index * inputs.shape[1] + output_row, values[index])
    for column in range(FIRST_EXTRA_COLUMN, len(agent_columns)):
        input_index = 1 + _BUILT_IN_INPUT_COUNT + column - FIRST_EXTRA_COLUMN
        store_vector(
            inputs, input_index * inputs.shape[1] + output_row, _load_column_lanes(agent_columns, column, start_row)
        )


@compile_inline
def compute_team_mean_inputs(inputs: FloatArray, start_row: int, end_row: int) -> None:
    """Fill the inputs `team_spread`, `team_in_contact` and `lead`, which depend on means over a team.

    The team's controlled agents occupy the rows from `start_row` to `end_row`.
    """
    team_distance_sum = contact_sum = nearest_enemy_sum = inputs.dtype.type(0)
    for row in range(to_uint64(start_row), to_uint64(end_row)):
        team_distance_sum = team_distance_sum + inputs[TEAM_DISTANCE_ROW, row]
        contact_sum = contact_sum + inputs[IN_CONTACT_ROW, row]
        nearest_enemy_sum = nearest_enemy_sum + inputs[NEAREST_ENEMY_ROW, row]
    inverse_count = inputs.dtype.type(1) / inputs.dtype.type(end_row - start_row)
    for row in range(start_row, end_row, LANE_COUNT):
        store_vector(inputs, TEAM_SPREAD_ROW * inputs.shape[1] + row, team_distance_sum * inverse_count)
        store_vector(inputs, TEAM_IN_CONTACT_ROW * inputs.shape[1] + row, contact_sum * inverse_count)
        lead = nearest_enemy_sum * inverse_count - _load_column_lanes(inputs, NEAREST_ENEMY_ROW, row)
        store_vector(inputs, LEAD_ROW * inputs.shape[1] + row, lead)
