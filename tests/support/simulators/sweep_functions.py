"""Simulators without parameters or turns. The command-line argument selects one."""

import math
import random
import sys

from turnlink.bridge import episodes


def simulate_depot(rng, load, crew, shift, covered):
    """Return outcomes in which `wait` is missing at low load, and `gain` collides with turnlink's own column."""
    wait = load + 2 * (shift == "night") + rng.gauss(0, 0.3)
    return {"wait": wait if load > 1 else None, "late": load > 3 and crew < 3, "gain": 7}


def simulate_wide(rng, **factors):
    """Return a noisy, a binary and a deterministic outcome, which depend on 10 of the 50 factors."""
    x = list(factors.values())
    smooth = sum(x[:10]) + 3 * math.sin(6 * x[0] * x[1])
    return {"y": smooth + rng.gauss(0, 1), "won": rng.random() < x[2] * x[3], "cost": math.exp(2 * x[4]) + x[5]}


SIMULATORS = {
    "depot": (
        simulate_depot,
        {
            "load": {"low": 0, "high": 5},
            "crew": {"low": 1, "high": 6, "whole": True},
            "shift": {"choices": ["day", "late", "night"]},
            "covered": {"choices": [False, True]},
        },
        ["wait", "late", "gain"],
    ),
    "wide": (simulate_wide, {f"x{index}": {"low": 0, "high": 1} for index in range(50)}, ["y", "won", "cost"]),
}

if __name__ == "__main__":
    function, factors, outcomes = SIMULATORS[sys.argv[1]]
    for episode in episodes(factors=factors if function is simulate_depot else list(factors), outcomes=outcomes):
        episode.finish(**function(random.Random(episode.seed), **episode.factors))
