"""Gymnasium's CartPole and Pendulum without their velocities, for `few_episodes.py`."""

import gymnasium


def select_observations(environment_id, indices):
    environment = gymnasium.make(environment_id)
    full_space = environment.observation_space
    space = gymnasium.spaces.Box(full_space.low[indices], full_space.high[indices])
    return gymnasium.wrappers.TransformObservation(environment, lambda observation: observation[indices], space)


def create_cartpole():
    return select_observations("CartPole-v1", [0, 2])


def create_pendulum():
    return select_observations("Pendulum-v1", [0, 1])
