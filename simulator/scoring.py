"""The score shaping that all built-in simulators share."""

SHAPING_WEIGHT = 0.05
"""The weight in `score = success + SHAPING_WEIGHT * progress`, where progress is in [0, 1].

A policy with a higher mean score therefore has a success rate that is lower by at most this much. Kernels take the
weight as an argument, because their cache is not invalidated by edits to this directory.
"""
