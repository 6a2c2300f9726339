"""Calibration of a trained policy's input ranges, on the last episodes of a training run."""

import copy

import numpy as np

from ..policies import DeepNetwork, Network, Policy
from .arena import Arena

_BUDGET_DIVISOR = 50  # reserving 2% of the budget has a negligible effect on training
_MAX_CALIBRATION_EPISODES = 200
_MIN_BUDGET = 20


def compute_calibration_budget(budget: int) -> int:
    """Return the number of episodes of `budget` to reserve for `calibrate_input_ranges`."""
    return min(max(budget // _BUDGET_DIVISOR, 1), _MAX_CALIBRATION_EPISODES) if budget >= _MIN_BUDGET else 0


def calibrate_input_ranges(policy: Policy, arena: Arena) -> Policy:
    """Play `policy` and, if it is a network, return a copy that stores the observed input ranges.

    Proofs about the network assume these ranges. Any other policy is returned unchanged.
    """
    episode_count = min(compute_calibration_budget(arena.budget), arena.remaining)
    if not episode_count or not policy.signature.inputs:
        return policy
    inputs = arena.play(policy, episode_count, record=True).turns.inputs
    if not isinstance(policy, Network | DeepNetwork) or not inputs.size:
        return policy
    input_ranges = np.column_stack([inputs.min(axis=1), inputs.max(axis=1)]).astype(np.float64)
    policy = copy.copy(policy)
    policy.scaling = policy.scaling._replace(input_ranges=input_ranges)
    return policy
