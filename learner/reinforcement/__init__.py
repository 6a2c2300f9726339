"""Reinforcement learning from recorded decisions: off-policy actor-critic, and parameter perturbation."""
