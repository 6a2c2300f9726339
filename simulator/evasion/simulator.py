"""The dynamics of the evasion game. The paper specifies none; docs/evasion.md defines those implemented here."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.errors import ProtocolError
from ...bridge.protocol.step_data import (
    EndedEpisodes,
    EpisodeStarts,
    Float64Array,
    FloatArray,
    IntArray,
    State,
    StepRequest,
    StepResponse,
)
from ...compiled.jit import Record, compile_inline, compile_kernel, to_int64
from ...compiled.random import RandomBits, draw_bits, to_bounded_int, to_uniform
from ..scoring import SHAPING_WEIGHT
from .settings import DISTANCE_UNIT, OUTCOMES, SENSORS, SPEED_UNIT, EvasionSettings

BEARING_STEP = math.radians(18)
MAX_STEERING_ANGLE = math.radians(70)
TURNING_LOSS = 0.4  # the fraction of its speed that the pursuer loses per radian steered
DRAG = 0.01  # the speed that the pursuer loses per turn
BLAST_RADIUS = 0.65
RUNNING, CAUGHT, ESCAPED = range(3)

_SETTING_NAMES = [name for name in EvasionSettings.model_fields if name != "game"]
# (x, y) is the pursuer's position relative to the evader. Headings are in radians.
_STATE_FIELDS = ("id", "seed", "x", "y", "evader_heading", "pursuer_heading", "current_pursuer_speed", "turn", "status")
_EPISODE_DTYPE = np.dtype([(name, "f8") for name in (*_SETTING_NAMES, *_STATE_FIELDS)])


@compile_inline
def wrap_angle(angle: float) -> float:
    """Wrap `angle` to [-pi, pi)."""
    return angle - 2 * math.pi * math.floor(angle / (2 * math.pi) + 0.5)


@compile_inline
def perturb_value(value: float, max_relative_deviation: float, random_bits: RandomBits) -> Any:
    """Multiply `value` by a uniform random factor that differs from 1 by at most `max_relative_deviation`."""
    return value * (1 + max_relative_deviation * (2 * to_uniform(random_bits) - 1))


@compile_kernel
def start_episodes(episode_records: NDArray[Any]) -> None:
    """Sample the pursuer's initial position and speed from each episode's seed, and aim the pursuer at the evader."""
    for index in range(len(episode_records)):
        episode = episode_records[index]
        rng_key = draw_bits(0, to_int64(episode.seed))
        bearing_steps = int(episode.bearing_steps)
        bearing_index = to_bounded_int(draw_bits(rng_key, 0), min(2 * bearing_steps + 1, 20))
        bearing = math.pi + BEARING_STEP * (bearing_index - bearing_steps)
        distance = perturb_value(episode.distance, episode.distance_spread, draw_bits(rng_key, 1))
        episode.x = distance * math.cos(bearing)
        episode.y = distance * math.sin(bearing)
        episode.pursuer_heading = bearing - math.pi
        initial_speed = perturb_value(episode.pursuer_speed, episode.speed_spread, draw_bits(rng_key, 2))
        episode.current_pursuer_speed = initial_speed


@compile_inline
def advance_episode(episode: Record, turn_degrees: float, evader_speed: float) -> None:
    """Advance `episode` by one turn, in which the evader turns by `turn_degrees` and flies at `evader_speed`."""
    episode.evader_heading += math.radians(turn_degrees)
    heading_error = wrap_angle(math.atan2(-episode.y, -episode.x) - episode.pursuer_heading)
    steering_angle = min(max(heading_error, -MAX_STEERING_ANGLE), MAX_STEERING_ANGLE)
    episode.pursuer_heading += steering_angle
    pursuer_speed = episode.current_pursuer_speed * (1 - TURNING_LOSS * abs(steering_angle)) - DRAG
    episode.current_pursuer_speed = pursuer_speed
    dx = pursuer_speed * math.cos(episode.pursuer_heading) - evader_speed * math.cos(episode.evader_heading)
    dy = pursuer_speed * math.sin(episode.pursuer_heading) - evader_speed * math.sin(episode.evader_heading)
    closest_approach_time = min(max(-(episode.x * dx + episode.y * dy) / max(dx * dx + dy * dy, 1e-300), 0.0), 1.0)
    episode.turn += 1
    if math.hypot(episode.x + closest_approach_time * dx, episode.y + closest_approach_time * dy) < BLAST_RADIUS:
        episode.status = CAUGHT
        return
    episode.x += dx
    episode.y += dy
    if pursuer_speed < 1 or episode.turn >= episode.turns:
        episode.status = ESCAPED


@compile_kernel
def run_turns(
    episode_records: NDArray[Any], turn_degrees: FloatArray, evader_speeds: FloatArray, turn_count: int
) -> None:
    """Advance each episode by `turn_count` turns, or until it ends, at constant `turn_degrees` and `evader_speeds`."""
    for index in range(len(episode_records)):
        for _ in range(turn_count):
            advance_episode(episode_records[index], np.float64(turn_degrees[index]), np.float64(evader_speeds[index]))
            if episode_records[index].status != RUNNING:
                break


@compile_kernel
def write_observations(
    episode_records: NDArray[Any],
    shaping_weight: float,
    episode_ids: IntArray,
    sensors: FloatArray,
    outcomes: Float64Array,
) -> None:
    """Fill `episode_ids`, `sensors` and `outcomes`, whose rows follow `SENSORS` and `OUTCOMES`, for each episode."""
    for index in range(len(episode_records)):
        episode = episode_records[index]
        episode_ids[index] = episode.id
        sensors[0, index] = math.hypot(episode.x, episode.y) / DISTANCE_UNIT
        sensors[1, index] = wrap_angle(math.atan2(episode.y, episode.x) - episode.evader_heading) / math.pi
        sensors[2, index] = episode.current_pursuer_speed / SPEED_UNIT
        has_escaped = episode.status == ESCAPED
        outcomes[0, index] = has_escaped
        outcomes[1, index] = has_escaped + shaping_weight * (1 if has_escaped else episode.turn / episode.turns)
        outcomes[2, index] = episode.turn


class EvasionSimulator:
    """A simulator that runs up to `capacity` episodes of the evasion game as one batch."""

    def __init__(self, scenario: EvasionSettings, capacity: int) -> None:
        self.description = scenario.build_description()
        self.capacity = capacity
        self._default_row = np.array(
            [getattr(scenario, name) if name in _SETTING_NAMES else 0 for name in _EPISODE_DTYPE.names or ()], float
        )
        # One float64 row per episode, because NumPy copies these faster than structured records.
        self._episodes = np.empty((0, len(self._default_row)))

    def step(self, request: StepRequest) -> StepResponse:
        ended = None
        if len(self._episodes):
            if request.values.shape[1] != len(self._episodes):
                raise ProtocolError(
                    f"received parameters for {request.values.shape[1]} agents, expected {len(self._episodes)}"
                )
            parameter_values = dict(zip(request.parameters, request.values, strict=True))
            run_turns(
                _view_as_records(self._episodes),
                parameter_values["turn"],
                parameter_values["speed"],
                request.decide_every,
            )
            if (ended_mask := _view_as_records(self._episodes)["status"] != RUNNING).any():
                state, outcomes = _build_state_and_outcomes(self._episodes[ended_mask])
                ended = EndedEpisodes(state.episode, outcomes, state if request.last_state else None)
                self._episodes = self._episodes[~ended_mask]
        if request.start is not None:
            self._start_episodes(request.start)
        return StepResponse(_build_state_and_outcomes(self._episodes)[0] if len(self._episodes) else None, ended)

    def _start_episodes(self, starts: EpisodeStarts) -> None:
        self.description.validate_factors(starts.factors)
        new_episodes = np.repeat(self._default_row[None], len(starts.episode), axis=0)
        for name, values in {**starts.factors, "id": starts.episode, "seed": starts.seed}.items():
            _view_as_records(new_episodes)[name] = values
        start_episodes(_view_as_records(new_episodes))
        self._episodes = np.concatenate([self._episodes, new_episodes])


def _view_as_records(episode_rows: Float64Array) -> NDArray[Any]:
    return episode_rows.reshape(-1).view(_EPISODE_DTYPE)


def _build_state_and_outcomes(episode_rows: Float64Array) -> tuple[State, Float64Array]:
    episode_count = len(episode_rows)
    episode_ids = np.empty(episode_count, np.int32)
    sensors = np.empty((len(SENSORS), episode_count), np.float32)
    outcomes = np.empty((len(OUTCOMES), episode_count))
    write_observations(_view_as_records(episode_rows), SHAPING_WEIGHT, episode_ids, sensors, outcomes)
    ones = np.ones(episode_count, np.int32)  # each episode has one squad of one agent
    empty_table = sensors[:0]
    return State(episode_ids, ones, ones, empty_table, empty_table, sensors), outcomes
