"""Rollouts: running episodes with a policy, over any coupling."""
