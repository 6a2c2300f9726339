"""The comparison of a policy's test episodes with the bound of a constraint."""

import math
from collections.abc import Iterable

from ...learner.multi_objective.constraint_check import ConstraintCheck
from ...learner.training.objective import Constraint
from ..statistics import estimate_mean, is_binary_outcome
from .clusters import EpisodeClusters, PolicyOutcomes


def check_constraints(
    constraints: Iterable[Constraint], outcomes: PolicyOutcomes, clusters: EpisodeClusters, is_trained: bool = False
) -> list[ConstraintCheck]:
    """Estimate the mean that each of `constraints` bounds. `is_trained` is as in `estimate_mean`.

    An outcome that was always 0 is treated as the rate of an event, and any other constant as exact.
    """
    checks = []
    for constraint in constraints:
        values = outcomes[constraint.criterion.outcome]
        is_binary = is_binary_outcome(values, is_success=True)
        cluster_ids = clusters.find_ids(constraint.criterion.outcome, outcomes)
        mean, *limits, episode_count = estimate_mean(values, True, is_trained, is_binary, cluster_ids=cluster_ids)
        ci_low, ci_high = (mean if math.isnan(limit) else limit for limit in limits)
        checks.append(ConstraintCheck(constraint, mean, ci_low, ci_high, episode_count))
    return checks
