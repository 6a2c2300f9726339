"""A one-decision simulator with a known Pareto front. It runs as an external process or in process.

The agent observes `price` and sets `effort`. An episode succeeds with probability sqrt(effort) and costs effort *
price. A constant policy with a 70% success rate therefore costs at least 0.49, and a policy that reads the price can
cost less.
"""

import numpy as np

from turnlink.bridge import Description
from turnlink.bridge.protocol.step_data import EndedEpisodes, State, StepResponse

DESCRIPTION = {
    "name": "dial",
    "agents": ["price"],
    "parameters": {"effort": {"default": 0.1, "low": 0, "high": 1}},
    "outcomes": ["success", "cost"],
}
PRICES = (0.4, 1.6)


def hash_to_uniform(seeds, stream):
    """Map each of `seeds` to a pseudo-random number in [0, 1). Each `stream` gives a different mapping."""
    mixed = (seeds.astype(np.uint64) * np.uint64(2 * stream + 0x9E3779B97F4A7C15)) >> np.uint64(20)
    return ((mixed * mixed) >> np.uint64(16) & np.uint64(0xFFFFFF)) / 2**24


class DialSimulator:
    """Succeeds with probability `effort ** power`. With `power` above 1, the Pareto front is non-convex."""

    capacity = 4096

    def __init__(self, power=0.5):
        self.description = Description.from_dict(DESCRIPTION)
        self._power = power
        self._running = None

    def step(self, request):
        ended_episodes = state = None
        if self._running:
            episodes, seeds, prices = self._running
            effort = request.values[0].astype(float) if request.parameters else np.full(len(seeds), 0.1)
            is_success = hash_to_uniform(seeds, 1) < effort**self._power
            ended_episodes = EndedEpisodes(episodes, np.array([is_success, effort * prices], float))
        self._running = None
        if request.start:
            episodes, seeds = (np.array(column) for column in request.start[:2])
            prices = np.where(hash_to_uniform(seeds, 12345) < 0.5, *PRICES)
            self._running = (episodes, seeds, prices)
            ones = np.ones(len(seeds), np.int32)
            empty_table = np.empty((0, len(seeds)), np.float32)
            state = State(episodes, ones, ones, empty_table, empty_table, prices[None].astype(np.float32))
        return StepResponse(state, ended_episodes)


if __name__ == "__main__":
    from turnlink.bridge.client.batch_client import run_batch_client

    run_batch_client([DialSimulator()])
