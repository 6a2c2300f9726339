"""Pareto front approximation by scalarization: one run per extreme point, then runs that target the widest gaps."""

from collections import Counter

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..methods.fixed import find_best_constant
from ..optimization.pareto import compute_ranges, find_neighbor_distances, find_supported_points
from ..optimization.trainer import Trainer
from ..policies import Policy
from ..training.multipliers import LagrangeMultipliers
from .candidate_pool import CandidatePool, compute_score_scales
from .interpolation import interpolate_policies
from .run_scheduler import RunScheduler, compute_run_count

MULTIPLIER_WIDTH_FRACTION = 0.15
"""The scale of an objective's Lagrange multiplier, as a fraction of the front's range in that objective."""

_EXTREME_POINTS_FRACTION = 0.5  # of the training episodes
_DEFAULT_RUN_COUNT = 5  # runs that target gaps
_MAX_RUN_COUNT = 8
_MIN_BUDGET_FOR_PROBE = 2000  # probe episodes estimate how hard each objective is to optimize
_PROBE_FRACTION = 0.04
_MAX_PROBE_EPISODES = 1000
_PROBE_SEARCH_FRACTION = 0.8  # of the probe episodes, to find a constant; the remainder evaluate it
_MIN_BUDGET_WEIGHT = 0.1  # added to each objective's ratio of within-policy to pooled standard deviation
_MIN_BISECTION_GAP = 0.4  # normalized distance; a search reaches the middle of a narrower gap from either endpoint
_MAX_BISECTION_STEPS = 6
_BISECTION_TOLERANCE = 0.15


def train_scalarized_policies(
    trainer: Trainer,
    pool: CandidatePool,
    training_budget: int,
    screening_budget: int,
    verification_episode_count: int,
    allow_mixtures: bool,
) -> None:
    """Train policies along the Pareto front, and add them to `pool`.

    Args:
        trainer: Performs each run.
        pool: Supplies the arena and receives the policies.
        training_budget: The total number of training episodes.
        screening_budget: The total number of validation episodes for the results.
        verification_episode_count: The episode count for which confidence margins are computed.
        allow_mixtures: Whether the final front may contain mixtures.
    """
    arena = pool.arena
    objective_count = len(pool.objectives)
    reserved_episodes = arena.remaining - training_budget - screening_budget
    run_count = compute_run_count(
        trainer, int((1 - _EXTREME_POINTS_FRACTION) * training_budget), _DEFAULT_RUN_COUNT, _MAX_RUN_COUNT
    )
    scheduler = RunScheduler(
        trainer, pool, screening_budget // (run_count + objective_count), verification_episode_count
    )
    budget_weights = _estimate_budget_weights(pool, training_budget)
    run_budgets = (
        budget_weights
        / budget_weights.sum()
        * (_EXTREME_POINTS_FRACTION if run_count else 1)
        * (arena.remaining - reserved_episodes - screening_budget)
    )
    objective_weights = np.diag(1 / scheduler.constraint_multipliers.criterion_scales[:objective_count])
    for criterion, weights, run_budget in zip(pool.objectives, objective_weights, run_budgets, strict=True):
        # A run without multipliers can use the reward, which reflects only the unconstrained primary objective.
        is_primary_objective = criterion == arena.objective.criterion and not len(pool.lower_bounds)
        multipliers = None if is_primary_objective else scheduler.constraint_multipliers.build_multipliers(weights)
        scheduler.train_candidate(int(run_budget), multipliers)
    attempt_counts = Counter[tuple[int, int]]()
    for remaining_runs in range(run_count, 0, -1):
        initial_policy, multipliers = _plan_next_run(scheduler, attempt_counts, allow_mixtures)
        scheduler.train_candidate(
            (arena.remaining - reserved_episodes) // remaining_runs - scheduler.screening_episode_count,
            multipliers,
            initial_policy,
        )


def _estimate_budget_weights(pool: CandidatePool, training_budget: int) -> Float64Array:
    """Return the relative training budget of each objective's extreme point.

    The weight is low if the score of the objective's best constant policy has a low variance across episodes.
    """
    arena = pool.arena
    scores = []
    if training_budget < _MIN_BUDGET_FOR_PROBE:
        return np.ones(len(pool.objectives))
    probe_budget = min(int(_PROBE_FRACTION * training_budget / len(pool.objectives)), _MAX_PROBE_EPISODES)
    search_budget = int(_PROBE_SEARCH_FRACTION * probe_budget)
    for criterion in pool.objectives:
        single_objective = arena.objective._replace(
            multipliers=LagrangeMultipliers((criterion,), np.ones(1), np.zeros(1), np.full(1, np.inf))
        )
        constant = find_best_constant(arena.limit_budget(search_budget, objective=single_objective))
        outcomes = arena.play(constant, probe_budget - search_budget).outcomes
        scores.append([scored_criterion.compute_scores(outcomes) for scored_criterion in pool.objectives])
    score_array = np.array(scores)  # [constant, objective, episode]
    within_policy_std = score_array.std(axis=2).diagonal()
    pooled_scales = compute_score_scales(np.hstack(list(score_array)))
    is_constant = np.ptp(score_array, axis=(0, 2)) == 0  # for example, if no constant ever wins
    return np.asarray(_MIN_BUDGET_WEIGHT + np.where(is_constant, 1, within_policy_std / pooled_scales))


def _plan_next_run(
    scheduler: RunScheduler, attempt_counts: Counter[tuple[int, int]], allow_mixtures: bool
) -> tuple[Policy, LagrangeMultipliers]:
    """Return the initial policy and multipliers of a run that targets the widest gap in the front.

    Each attempt, counted in `attempt_counts`, lowers a gap's priority. The first attempt targets the midpoint. With
    `allow_mixtures`, the next two improve the endpoints, since the midpoint was no better than their mixture.
    """
    pool = scheduler.pool
    candidate_indices = scheduler.pool.find_pareto_front(scheduler.verification_episode_count)
    objective_ranges = compute_ranges(
        pool.objective_vectors[candidate_indices], pool.criterion_scales[: len(pool.objectives)]
    )
    if allow_mixtures:
        supported_indices = find_supported_points(pool.objective_vectors[candidate_indices])
        candidate_indices = [candidate_indices[index] for index in supported_indices]
    widths = {
        (candidate_indices[i], candidate_indices[j]): width
        for (i, j), width in find_neighbor_distances(pool.objective_vectors[candidate_indices]).items()
    }
    pair = max(
        widths,
        key=lambda index_pair: widths[index_pair] / (1 + attempt_counts[index_pair]),
        default=(candidate_indices[0], candidate_indices[0]),
    )
    attempt_count = attempt_counts[pair]
    points = pool.objective_vectors[list(pair)]
    attempt_counts[pair] += 1
    endpoints = [pool.policies[candidate_index] for candidate_index in pair]
    weights = _compute_normal_weights(*(points / objective_ranges)) / objective_ranges
    if allow_mixtures and attempt_count % 3:
        return endpoints[attempt_count % 3 - 1], scheduler.constraint_multipliers.build_multipliers(weights)
    midpoint_policy = (
        _bisect_policies(scheduler, endpoints, points, objective_ranges)
        if widths.get(pair, 0) > _MIN_BISECTION_GAP
        else None
    )
    initial_policy = midpoint_policy or max(
        endpoints, key=lambda policy: scheduler.cumulative_episode_counts.get(policy, 0)
    )
    return initial_policy, scheduler.constraint_multipliers.build_multipliers(
        weights, points.mean(axis=0), MULTIPLIER_WIDTH_FRACTION * objective_ranges
    )


def _compute_normal_weights(first_point: Float64Array, second_point: Float64Array) -> Float64Array:
    """Return positive weights under which two non-dominated points have about the same weighted sum."""
    difference = second_point - first_point
    total_increase = difference.clip(0).sum()
    total_decrease = -difference.clip(max=0).sum()
    weights = np.where(
        difference > 0, total_decrease, np.where(difference < 0, total_increase, (total_increase + total_decrease) / 2)
    )
    return np.asarray(weights / weights.sum() + 0.02) if weights.any() else np.ones(len(difference))


def _bisect_policies(
    scheduler: RunScheduler, endpoints: list[Policy], points: Float64Array, objective_ranges: Float64Array
) -> Policy | None:
    """Return an interpolation of `endpoints` whose objectives are about halfway between `points`, by bisection.

    Two policies are often separated by a discontinuity in the objectives, which a local search would not cross. Returns
    None if the endpoints cannot be interpolated or no episodes remain.
    """
    temporary_pool = CandidatePool(scheduler.pool.arena)
    first, second = points / objective_ranges
    low = 0.0
    high = 1.0
    policy = None
    for _ in range(min(_MAX_BISECTION_STEPS, scheduler.screening_episode_count, scheduler.pool.arena.remaining)):
        fraction = (low + high) / 2
        if (policy := interpolate_policies(endpoints[0], endpoints[1], fraction)) is None:
            break
        candidate_index = temporary_pool.add_candidate(
            policy, max(scheduler.screening_episode_count // _MAX_BISECTION_STEPS, 1)
        )
        point = temporary_pool.objective_vectors[candidate_index] / objective_ranges
        projection = ((point - first) * (second - first)).sum() / ((second - first) ** 2).sum()
        if abs(projection - 0.5) < _BISECTION_TOLERANCE:
            break
        low, high = (fraction, high) if projection < 0.5 else (low, fraction)
    return policy
