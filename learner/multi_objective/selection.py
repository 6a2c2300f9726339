"""Selection of the best of several policies, subject to the objective's constraints."""

from collections.abc import Sequence

import numpy as np

from ..optimization.selection import select_by_successive_elimination
from ..policies import Policy
from ..training.arena import Arena
from .candidate_pool import CandidatePool


def select_best_feasible_index(
    arena: Arena, policies: Sequence[Policy], episode_budget: int, verified_index: int | None = None
) -> int:
    """Return the index of the best feasible policy, or else of the one with the smallest violation.

    Without constraints, this is `select_by_successive_elimination`.

    Args:
        arena: Plays the validation episodes and supplies the objective.
        policies: The candidates. Ties are resolved in favor of the lower index.
        episode_budget: The maximum total number of episodes.
        verified_index: The index of a previously verified policy, which is exempt from the confidence margins. It is
            feasible if its means satisfy the bounds or, if no policy satisfies the margins, do not violate the bounds
            significantly.
    """
    episodes_per_policy = min(episode_budget, arena.remaining) // len(policies)
    if not arena.objective.constraints or len(policies) == 1:
        return select_by_successive_elimination(arena, policies, episode_budget)
    if not episodes_per_policy:
        return verified_index or 0
    pool = CandidatePool(arena)
    indices = [pool.add_candidate(policy, episodes_per_policy) for policy in policies]
    violations = pool.compute_violations()
    if verified_index is not None:
        tolerance = pool.compute_confidence_margins()[indices[verified_index]] if violations.all() else 0
        if (pool.constraint_slack[indices[verified_index]] >= -tolerance).all():
            violations[indices[verified_index]] = 0
    return int(np.lexsort([-pool.primary_means[indices], violations[indices]])[0])
