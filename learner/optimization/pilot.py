"""Pilot episodes, from which a method estimates the distribution of its inputs."""

import numpy as np

from ..policies import Constant, Signature
from ..training.arena import Arena
from ..training.episodes import EpisodeResults


def compute_pilot_budget(arena: Arena) -> int:
    """Return 1% of the remaining episodes, clipped to between 4 and 200 and to the remaining budget."""
    return min(max(arena.remaining // 100, 4), 200, arena.remaining)


def pilot(arena: Arena, signature: Signature, constant: Constant | None = None) -> EpisodeResults:
    """Run and record pilot episodes with random constant policies, to sample the input distribution.

    Args:
        arena: Plays the episodes: 1% of its remaining budget, from 4 to 200.
        signature: The inputs to record and the outputs to set.
        constant: If given, the constant policy that replaces the random one in every second episode.
    """
    episode_count = compute_pilot_budget(arena)
    values = signature.at(arena.rng.random((max(episode_count, 1), len(signature.outputs))))
    if constant is not None:
        values[::2] = constant.values[0]
    return arena.play(Constant(signature, values), episode_count, np.arange(episode_count), record=True)
