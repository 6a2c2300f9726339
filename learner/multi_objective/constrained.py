"""Constrained policy optimization with Lagrange multipliers."""

import numpy as np

from ..optimization.trainer import Trainer
from ..training.multipliers import LagrangeMultipliers
from .candidate_pool import CandidatePool
from .interpolation import interpolate_policies
from .run_scheduler import RunScheduler, compute_run_count

_FINAL_SELECTION_FRACTION = 0.2  # of the budget
_SCREENING_FRACTION = 0.05  # of the budget, to evaluate the result of each run
_REFINEMENT_FRACTION = 0.4  # of the training episodes, for the runs after the first
_REPAIR_FRACTION = 0.25  # of the episodes that are left if no candidate is feasible
_DEFAULT_RUN_COUNT = 3  # excluding the first run
_MAX_RUN_COUNT = 6
_VERIFIED_CANDIDATE_COUNT = 4  # candidates that the final selection can afford to verify fully
_MIN_RELIABLE_SCREENING_EPISODES = 30  # fewer can miss the rare episodes that violate a constraint
_MAX_VERIFICATION_EPISODES = 20_000  # more would barely reduce the confidence margin
_MAX_EXCESS_VIOLATION = 0.5  # a run whose normalized violation exceeds the smallest by more is not continued
_MIN_INTERPOLATION_FRACTION = 0.1  # a smaller step would be indistinguishable from its endpoint
# A step to the confidence margin fails verification half the time. With budget for fewer attempts, it stops shorter.
_MIN_ATTEMPT_COUNT = 2
_LAST_ATTEMPT_MARGIN_FACTOR = 1.5
_MIN_RETEST_GAIN = 1.0  # in standard deviations of one episode's objective
_MAX_INTERPOLATION_STEPS = 12  # between a feasible policy and a better, infeasible one


def optimize_constrained(trainer: Trainer, pool: CandidatePool, stop_when_feasible: bool = False) -> int:
    """Run `trainer` repeatedly within the budget of `pool.arena`, and return the selected index in `pool`.

    With `stop_when_feasible`, return the first candidate that is verified to satisfy the constraints.
    """
    arena = pool.arena
    selection_budget = int(_FINAL_SELECTION_FRACTION * arena.remaining)
    screening_budget = int(_SCREENING_FRACTION * arena.remaining)
    verification_count = min(max(selection_budget // _VERIFIED_CANDIDATE_COUNT, 2), _MAX_VERIFICATION_EPISODES)
    if trainer.train_constrained:
        training_arena = arena.limit_budget(arena.remaining - selection_budget - screening_budget)
        policies = [*arena.kept, *trainer.train_constrained(training_arena)]
        screening_count = max(screening_budget // len(policies), 1)
        for policy in policies:
            pool.add_candidate(policy, screening_count)
        return select_final_candidate(pool, screening_count, verification_count)
    refinement_budget = int(_REFINEMENT_FRACTION * (arena.remaining - selection_budget - screening_budget))
    run_count = compute_run_count(trainer, refinement_budget, _DEFAULT_RUN_COUNT, _MAX_RUN_COUNT)
    scheduler = RunScheduler(trainer, pool, screening_budget // (run_count + 1), verification_count)
    constraint_multipliers = scheduler.constraint_multipliers
    run_budget = refinement_budget // run_count if run_count else 0
    objective_multipliers = arena.objective.multipliers or LagrangeMultipliers(
        pool.objectives, 1 / constraint_multipliers.criterion_scales[:1], np.zeros(1), np.full(1, np.inf)
    )
    # Rewards train much faster than scores but ignore the constraints, so the first run is unconstrained.
    initial_multipliers = (
        None
        if arena.rewarded and run_count
        else constraint_multipliers.extend_objective_multipliers(objective_multipliers)
    )
    candidate_index = scheduler.train_candidate(
        arena.remaining - selection_budget - screening_budget - run_count * run_budget, initial_multipliers
    )
    for _ in range(run_count):
        if stop_when_feasible and not pool.compute_violations(verification_count)[candidate_index]:
            pool.evaluate_candidate(candidate_index, verification_count)
            if not pool.compute_violations()[candidate_index]:
                return candidate_index
        violations = pool.compute_violations(verification_count)
        is_unconstrained = (
            initial_multipliers is None
            and scheduler.screening_episode_count >= _MIN_RELIABLE_SCREENING_EPISODES
            and not violations.any()
        )
        start_index = (
            candidate_index
            if violations[candidate_index] <= violations.min() + _MAX_EXCESS_VIOLATION
            else pool.find_best_index(verification_count)
        )
        candidate_index = scheduler.train_candidate(
            min(run_budget, arena.remaining // 2),
            None if is_unconstrained else constraint_multipliers.extend_objective_multipliers(objective_multipliers),
            pool.policies[start_index],
        )
    for policy in arena.kept:
        pool.add_candidate(policy, scheduler.screening_episode_count)
    best_index = select_final_candidate(pool, scheduler.screening_episode_count, verification_count)
    can_refine = trainer.refine_policy and run_count and arena.remaining >= 2 * verification_count
    if not (can_refine and pool.compute_violations()[best_index]):
        return best_index
    # Verification ends early if no candidate is feasible. A short run then supplies one to interpolate toward.
    scheduler.train_candidate(
        int(_REPAIR_FRACTION * arena.remaining),
        constraint_multipliers.extend_objective_multipliers(objective_multipliers),
        pool.policies[best_index],
    )
    return select_final_candidate(pool, scheduler.screening_episode_count, verification_count)


def select_final_candidate(pool: CandidatePool, screening_episode_count: int, verification_episode_count: int) -> int:
    """Verify the best candidates on `verification_episode_count` episodes each, and return the selected index.

    While the best candidate has constraint slack, interpolate toward higher-scoring, infeasible candidates. Each
    interpolated policy is first evaluated on `screening_episode_count` episodes.
    """
    step_count = 0
    while pool.arena.remaining:
        best_index = pool.find_best_index(verification_episode_count)
        if (episode_count := pool.episode_counts[best_index]) < verification_episode_count:
            pool.evaluate_candidate(best_index, min(2 * episode_count + 1, verification_episode_count))
        elif (challenger_index := _find_challenger(pool, best_index, verification_episode_count)) is not None:
            pool.evaluate_candidate(
                challenger_index, min(2 * pool.episode_counts[challenger_index] + 1, verification_episode_count)
            )
        elif step_count < _MAX_INTERPOLATION_STEPS and _try_add_interpolated_candidate(
            pool, best_index, screening_episode_count, verification_episode_count
        ):
            step_count += 1
        elif (index := _find_narrowly_rejected(pool, best_index)) is not None:
            pool.evaluate_candidate(index, pool.episode_counts[index] + pool.arena.remaining)
        else:
            break
    return _select_verified_candidate(pool, verification_episode_count)


def _find_challenger(pool: CandidatePool, best_index: int, verification_episode_count: int) -> int | None:
    """Return the index of the unverified candidate that outscores `best_index` and is most likely feasible, or None.

    The candidate must be within one standard error of the confidence margins, and verifiable within the budget.
    """
    episode_counts = pool.episode_counts
    constraint_columns = slice(len(pool.objectives), None)
    standard_errors = (
        pool.standard_deviations[:, constraint_columns]
        * np.sqrt((1 / episode_counts.clip(1) - 1 / verification_episode_count).clip(0))[:, None]
    )
    margins = pool.compute_confidence_margins(verification_episode_count)
    optimistic_slack = (
        (pool.constraint_slack + standard_errors - margins) / pool.criterion_scales[constraint_columns]
    ).min(axis=1)
    is_eligible = (
        (optimistic_slack >= 0)
        & (pool.primary_means > pool.primary_means[best_index])
        & (episode_counts < verification_episode_count)
    )
    is_eligible &= verification_episode_count - episode_counts <= pool.arena.remaining
    return int(np.where(is_eligible, optimistic_slack, -np.inf).argmax()) if is_eligible.any() else None


def _find_narrowly_rejected(pool: CandidatePool, best_index: int) -> int | None:
    """Return the best candidate that far outscores `best_index` and that the remaining episodes may verify, or None.

    A second test raises the chance of accepting an infeasible policy, so a small gain does not justify one.
    """
    gains = pool.primary_means - pool.primary_means[best_index]
    for index in np.argsort(-gains, kind="stable").tolist():
        if not gains[index] > _MIN_RETEST_GAIN * pool.standard_deviations[best_index, 0]:
            break
        if not pool.compute_violations(pool.episode_counts[index] + pool.arena.remaining)[index]:
            return int(index)
    return None


def _select_verified_candidate(pool: CandidatePool, verification_episode_count: int) -> int:
    """Return the index of the best candidate feasible on its episodes, or else of the most likely feasible."""
    best_index = pool.find_best_index()
    return best_index if not pool.compute_violations()[best_index] else pool.find_best_index(verification_episode_count)


def _try_add_interpolated_candidate(
    pool: CandidatePool, best_index: int, screening_episode_count: int, verification_episode_count: int
) -> bool:
    """Add the best predicted interpolation of candidate `best_index` and another. Return whether `pool` grew.

    Means are assumed to vary linearly. From a feasible candidate, step as far as the constraints allow. From an
    infeasible one, step to the middle of the feasible interval.
    """
    margins = pool.compute_confidence_margins(verification_episode_count)
    if pool.arena.remaining < _MIN_ATTEMPT_COUNT * verification_episode_count:
        margins = _LAST_ATTEMPT_MARGIN_FACTOR * margins
    surplus = pool.constraint_slack - margins
    objective_means = pool.primary_means
    is_feasible = not pool.compute_violations(verification_episode_count)[best_index]
    best_surplus = surplus[best_index]
    proposals = []
    for candidate_index in np.flatnonzero(pool.episode_counts):
        surplus_delta = surplus[candidate_index] - best_surplus
        with np.errstate(all="ignore"):
            max_fraction = np.where(surplus_delta < 0, -best_surplus / surplus_delta, 1).min(initial=1)
            min_fraction = np.where(
                best_surplus < 0, np.where(surplus_delta > 0, -best_surplus / surplus_delta, np.inf), 0
            ).max()
        # Slack that is within sampling error of zero does not justify a step.
        has_enough_slack = (best_surplus > margins[best_index] / 2)[surplus[candidate_index] < 0].all()
        improvement = objective_means[candidate_index] - objective_means[best_index]
        if is_feasible and has_enough_slack and improvement > 0 and max_fraction < 1:
            proposals.append((max_fraction * improvement, max_fraction, candidate_index))
        elif not is_feasible and min_fraction < max_fraction:
            proposals.append((max_fraction - min_fraction, (min_fraction + max_fraction) / 2, candidate_index))
    for _, fraction, candidate_index in sorted(proposals, reverse=True):
        pool_size = len(pool)
        fraction = float(np.clip(fraction, _MIN_INTERPOLATION_FRACTION, 1 - _MIN_INTERPOLATION_FRACTION))
        policy = interpolate_policies(pool.policies[best_index], pool.policies[candidate_index], fraction)
        if policy is not None and pool.add_candidate(policy, screening_episode_count) == pool_size:
            return True
    return False
