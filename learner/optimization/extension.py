"""Continuing a finished training run with a further phase of episodes."""

from collections.abc import Callable

from ..policies import Policy
from ..training.arena import Arena
from .selection import select_by_successive_elimination

_COMPARISON_FRACTION = 0.12  # of a phase's budget
_MIN_COMPARISON_EPISODES = 8
_INCUMBENT_MARGIN = 1.0  # standard errors


def extend_training(train_policy: Callable[[Arena], Policy], arena: Arena) -> Policy:
    """Return the result of `train_policy`, which continues from the earlier phases' policy `arena.start`.

    A phase that is shorter than the earlier ones selects its result on less evidence, so that result must also beat
    `arena.start`. With constraints or a trade-off, the earlier candidates and their scores are retained instead.
    """
    assert arena.start
    if arena.objective.constraints or arena.objective.tradeoff:
        return train_policy(arena)
    if arena.remaining >= arena.history.consumed_episode_count:
        return train_policy(arena)
    comparison_budget = max(int(_COMPARISON_FRACTION * arena.remaining), _MIN_COMPARISON_EPISODES)
    if arena.remaining <= comparison_budget:
        return arena.start
    policies = list(dict.fromkeys([arena.start, train_policy(arena.limit_budget(arena.remaining - comparison_budget))]))
    return policies[select_by_successive_elimination(arena, policies, arena.remaining, _INCUMBENT_MARGIN)]
