"""Reconstruction of absolute trajectories. The simulator stores only the rocket's position relative to the plane."""

from collections.abc import Mapping

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .settings import DISTANCE_UNIT, SPEED_UNIT
from .simulator import MAX_STEERING_ANGLE


def reconstruct_trajectories(
    sensors: Mapping[str, Float64Array], turn_degrees: Float64Array, speeds: Float64Array, is_caught: bool
) -> tuple[Float64Array, dict[str, Float64Array]]:
    """Compute the positions of the plane and the rocket. The plane starts at the origin, heading along the x axis.

    Args:
        sensors: The value of each of `SENSORS` in each state.
        turn_degrees: The plane's change of heading between consecutive states.
        speeds: The plane's speed between consecutive states.
        is_caught: Whether the plane was caught in the last turn. The simulator does not advance the rocket's position
            in that turn, so the last state is replaced by the closest approach.

    Returns:
        The positions, indexed by state, then plane or rocket, then x or y; and the sensors at those positions.
    """
    heading = np.radians(np.cumsum(np.append(0, turn_degrees)))
    plane = np.cumsum(np.append(0, speeds) * np.exp(1j * heading))
    distances, bearings = sensors["distance"].copy(), sensors["bearing"].copy()
    rocket = plane + DISTANCE_UNIT * distances * np.exp(1j * (heading + np.pi * bearings))
    if is_caught:
        offset = plane[-2] - rocket[-2]
        previous_step = rocket[-2] - rocket[-3] if len(rocket) > 2 else offset
        steering_angle = np.clip(np.angle(offset / previous_step), -MAX_STEERING_ANGLE, MAX_STEERING_ANGLE)
        rocket_heading = np.angle(previous_step) + steering_angle
        rocket_step = SPEED_UNIT * sensors["pursuer_speed"][-1] * np.exp(1j * rocket_heading)
        plane_step = plane[-1] - plane[-2]
        turn_fraction = np.clip((offset / (rocket_step - plane_step)).real, 0, 1) if rocket_step != plane_step else 0
        plane[-1] = plane[-2] + turn_fraction * plane_step
        rocket[-1] = rocket[-2] + turn_fraction * rocket_step
        distances[-1] = abs(rocket[-1] - plane[-1]) / DISTANCE_UNIT
        bearings[-1] = np.angle((rocket[-1] - plane[-1]) * np.exp(-1j * heading[-1])) / np.pi
    positions = np.stack([plane, rocket], axis=1)
    return np.stack([positions.real, positions.imag], axis=2), {**sensors, "distance": distances, "bearing": bearings}
