"""The entry point for training with `constraints` or a `tradeoff`."""

from collections.abc import Callable

from threadpoolctl import threadpool_limits

from ..methods.base import Method
from ..optimization.trainer import Trainer
from ..policies import Policy
from ..training.arena import Arena
from .candidate_pool import CandidatePool
from .constrained import optimize_constrained
from .constraint_check import ConstraintCheck
from .pareto_front import build_pareto_front


def train_multi_objective_policy(
    arena: Arena,
    train_policy: Callable[[Arena], Policy],
    method: Method | None = None,
    allow_mixtures: bool = True,
    on_constraints_checked: Callable[[list[ConstraintCheck]], None] | None = None,
) -> Policy:
    """Return the best feasible policy in the primary objective, or else the one with the smallest violation.

    Sets `arena.history.meets_constraints`. For a trade-off, also sets `arena.history.pareto_front`, which includes the
    returned policy.

    Args:
        arena: Plays the episodes and supplies the objective.
        train_policy: Performs one single-objective run.
        method: If given, its `create_trainer` may supply routines that replace `train_policy`.
        allow_mixtures: Whether the Pareto front may contain mixtures of policies.
        on_constraints_checked: Receives the returned policy's validation result in each constraint.
    """
    objective = arena.objective
    history = arena.history
    if not objective.constraints and not objective.tradeoff:
        return train_policy(arena)
    trainer = (method and method.create_trainer(arena)) or Trainer(train_policy)
    pool = arena.take_earlier_search(CandidatePool) or CandidatePool(arena)
    pool.arena = arena
    arena.save_search(pool)
    # multithreading would change the order of floating-point sums
    with threadpool_limits(1):
        if objective.tradeoff:
            history.pareto_front = build_pareto_front(trainer, pool, allow_mixtures)
            pure_members = [member for member in history.pareto_front if member.policy in pool.policies]
            policy = max(pure_members, key=lambda member: member.mean_score).policy
        else:
            policy = pool.policies[optimize_constrained(trainer, pool)]
    policy_index = pool.policies.index(policy)
    history.meets_constraints = not pool.compute_violations()[policy_index]
    if on_constraints_checked:
        on_constraints_checked(pool.check_constraints(policy_index))
    return policy
