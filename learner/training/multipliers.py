"""Scalarization of several criteria into the single score that a training method optimizes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .criterion import Criterion

_MAX_EXPONENT = 2.0  # the violation, in units of `scales`, above which a multiplier stops growing
# A member's mean is shrunk toward the batch mean, which has the weight of this many episodes.
_PRIOR_EPISODE_COUNT = 10


class LagrangeMultipliers(NamedTuple):
    """The parameters of the exponential method of multipliers, with one array element per criterion.

    A criterion's multiplier equals its weight when its mean is at its target, and grows by a factor of e for each scale
    by which the mean is below the target. This attracts a search to the targets even where the Pareto front is
    non-convex and a weighted sum would find only an extreme point. An infinite scale makes the multiplier constant.
    """

    criteria: tuple[Criterion, ...]
    weights: Float64Array
    targets: Float64Array
    scales: Float64Array

    def compute_lagrangian(self, means: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the Lagrangian of each row of `means`, indexed [row, criterion], and the multipliers at that row."""
        is_linear = np.isinf(self.scales)
        scales = np.where(is_linear, 1, self.scales)
        slack = means - self.targets
        violations = np.where(is_linear, 0, -slack / scales)
        derivatives = np.exp(violations.clip(max=_MAX_EXPONENT))
        exponential_terms = scales * (1 - derivatives * (1 + (violations - _MAX_EXPONENT).clip(0)))
        terms = np.where(is_linear, slack, exponential_terms)
        return (self.weights * terms).sum(axis=1), self.weights * derivatives

    def compute_scores(self, outcomes: Mapping[str, Float64Array], member_indices: Any = None) -> Float64Array:
        """Return each episode's score: the Lagrangian, linearized at the criterion means of its member.

        A member's mean score therefore converges to its Lagrangian. Without `member_indices`, each episode counts as a
        separate member, and so uses the batch means.
        """
        scores = np.column_stack([criterion.compute_scores(outcomes) for criterion in self.criteria])
        totals = scores.sum(axis=0) + _PRIOR_EPISODE_COUNT * self.targets
        means = (totals / (len(scores) + _PRIOR_EPISODE_COUNT))[None]
        if member_indices is not None:
            _, inverse_indices, episode_counts = np.unique(member_indices, return_inverse=True, return_counts=True)
            member_means = np.column_stack(
                [np.bincount(inverse_indices, criterion_scores) / episode_counts for criterion_scores in scores.T]
            )
            member_weights = ((episode_counts - 1) / (episode_counts - 1 + _PRIOR_EPISODE_COUNT))[:, None]
            means = (member_weights * member_means + (1 - member_weights) * means)[inverse_indices]
        lagrangian, multipliers = self.compute_lagrangian(means)
        return np.asarray(lagrangian + (multipliers * (scores - means)).sum(axis=1))
