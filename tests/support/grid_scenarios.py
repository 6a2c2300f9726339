"""Building blocks for grid world tests that follow one agent on the default 20 x 20 map of `make_grid_scenario`."""

import numpy as np
from PIL import Image

from tests.support.scenarios import make_squad, make_stationary_squad, play_scenario
from turnlink.learner import Constant, Signature

PASSIVE_ENEMY = make_stationary_squad("red", 0, 19, sensor_range=0)
"""A red agent in a corner, which prevents `destroy_enemy` from ending the episode."""


def make_greedy_squad(x=2, y=10, **settings):
    """Return the settings of a blue squad that always takes the move with the lowest penalty."""
    return make_squad("blue", x, y, **({"tau": 0} | settings))


def write_terrain(directory, cells, **properties):
    """Write a terrain image to `directory`, and return the `terrain` settings for it.

    The cells selected by the [y, x] index `cells` have the terrain type `other`, with the given `properties`.
    """
    pixels = np.full((20, 20, 3), 255, np.uint8)
    pixels[::-1][cells] = 0, 128, 0
    Image.fromarray(pixels).save(directory / "map.png")
    return {
        "image": str(directory / "map.png"),
        "legend": {"open": {"colour": "white"}, "other": {"colour": "green", **properties}},
    }


def make_constant_policy(scenario, **values):
    parameters = scenario.build_description().parameters
    return Constant(Signature({name: parameters[name] for name in values}), np.array(list(values.values()), float))


def trace_column(scenario, column="x", agent_id=0, policy=None, **factors):
    """Run one episode, and return one agent's value of `column` in each state."""
    states = play_scenario(scenario, 1, policy, "everything", **factors).frames.states
    description = scenario.build_description()
    return states.get_column(description, column)[states.get_column(description, "id") == agent_id].tolist()
