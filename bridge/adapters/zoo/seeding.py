"""Seeding of the random number generators that `reset(seed=...)` does not reach."""

import random
import sys

import numpy as np

CONSTRUCTION_SEED = 0
"""The global seed under which an environment is imported and constructed, so that every process has the same one."""


def seed_global_generators(seed: int) -> None:
    """Seed the global generators of `random` and NumPy, and PyTorch's if it has been imported."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
