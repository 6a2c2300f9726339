"""A simulator whose sensor may give a missing or infinite reading."""

import math

from tests.support.scripted_simulator import ScriptedSimulator

TURN_COUNT = 8
OFFSET = 1000


def make_faulty_sensor(fault_value=math.nan, first_faulty_episode=0, **options):
    """Return a simulator that rewards `guess` = 2 for a faulty reading, and otherwise whether it is high or low.

    A policy that cannot tell a faulty reading from a real one scores at most 0.7.
    """
    started_count = 0

    def run_episode(rng):
        nonlocal started_count
        fault_probability = 0.3 * (started_count >= first_faulty_episode)
        started_count += 1
        total = reward = 0
        for _ in range(TURN_COUNT):
            value, is_faulty = rng.random(), rng.random() < fault_probability
            parameters = yield {"reading": [fault_value if is_faulty else OFFSET + value], "reward": [reward]}
            reward = int(parameters["guess"][0] == (2 if is_faulty else value > 0.5))
            total += reward
        return total / TURN_COUNT, {"reading": [math.nan], "reward": [reward]}

    parameters = {"guess": {"choices": [0, 1, 2]}}
    description = {"agents": ["reading", "reward"], "reward": "reward", "parameters": parameters}
    return ScriptedSimulator(run_episode, **description, **options)
