"""The last step of a training run, which compares its policies with the initial policy on validation cases."""

from collections.abc import Callable
from dataclasses import replace

from ..policies import Constant, Policy
from ..training.arena import Arena
from ..training.batch_sizes import compute_window_size
from .selection import select_by_successive_elimination

_SELECTION_BUDGET_FRACTION = 0.12  # a final selection is needed because a policy can degrade between iterations
_MAX_SELECTION_BUDGET_FRACTION = 0.3  # if the initial policy is a candidate too
_MAX_SELECTION_BUDGET = 1000  # enough to distinguish success rates a few percentage points apart
_MIN_EPISODES_PER_CANDIDATE = 4
_MAX_CANDIDATES = 5
_INCUMBENT_MARGIN = 1.0  # standard errors


def compute_selection_budget(arena: Arena) -> int:
    """Return the number of episodes of `arena.remaining` to reserve for `select_final_policy`."""
    budget = min(int(_SELECTION_BUDGET_FRACTION * arena.remaining), _MAX_SELECTION_BUDGET)
    min_budget = 2 * _MIN_EPISODES_PER_CANDIDATE
    if arena.start:
        return max(budget, min(min_budget + budget, int(_MAX_SELECTION_BUDGET_FRACTION * arena.remaining)))
    return budget if budget >= min_budget else 0


def count_candidates(arena: Arena) -> int:
    """Return how many policies the remaining episodes can compare with the initial policy, and at least 1."""
    return max(min(arena.remaining // _MIN_EPISODES_PER_CANDIDATE, _MAX_CANDIDATES) - len(arena.kept), 1)


def select_final_policy(arena: Arena, policies: list[Policy]) -> Policy:
    """Return the policy with the highest validation score among `policies` and the initial policy.

    An adaptive initial policy is replaced only by one that is better by a margin. Other ties go to the lower index.
    """
    incumbents = [policy for policy in arena.kept if not isinstance(policy, Constant)]
    candidates = list(dict.fromkeys([*incumbents, *policies[:1], *arena.kept, *policies[1:]]))
    if not candidates:
        return Constant(arena.signature)
    if not arena.parallel_episodes:  # rungs as large as the training window keep the same simulators busy
        arena = replace(arena, parallel_episodes=min(compute_window_size(arena.budget, None), arena.remaining // 2))
    margin = _INCUMBENT_MARGIN if incumbents else 0
    return candidates[select_by_successive_elimination(arena, candidates, arena.remaining, margin)]


def train_against_start(arena: Arena, train_policy: Callable[[Arena], Policy]) -> Policy:
    """Run `train_policy` without the initial policy, which it cannot use, and return the better of the two."""
    training_arena = arena.limit_budget(arena.remaining - compute_selection_budget(arena), start=None)
    return select_final_policy(arena, [train_policy(training_arena)])
