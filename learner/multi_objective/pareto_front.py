"""Construction of a Pareto front from trained policies, their interpolations and their mixtures."""

import numpy as np

from ..optimization.pareto import (
    compute_nondominated_mask,
    compute_ranges,
    find_neighbor_distances,
    find_supported_points,
    select_points_by_hypervolume,
)
from ..optimization.trainer import Trainer
from ..policies.composite import can_combine_policies
from ..policies.mixture import MixturePolicy
from ..training.history import ParetoFrontMember
from ..training.objective import MAX_PARETO_FRONT_SIZE
from .candidate_pool import CandidatePool
from .interpolation import interpolate_policies
from .scalarization import train_scalarized_policies

_FINAL_SELECTION_FRACTION = 0.12  # of the budget
_SCREENING_FRACTION = 0.05  # of the budget, to evaluate the result of each run
_MAX_FINAL_CANDIDATES = 18
_MAX_INTERPOLATIONS = 16
_MIN_EPISODES_PER_INTERPOLATION = 6
_MIN_GAP_WIDTH = 0.02  # normalized distance between neighbors, below which they are not interpolated
_MAX_MIXTURE_COMPONENTS = 8  # leaves capacity in the front for their mixtures
_MIXTURE_PROBABILITIES = np.arange(1, 20) / 20
_MIXTURE_PENALTY = 0.015  # fraction of each objective's range; favors single policies, which are easier to explain


def build_pareto_front(trainer: Trainer, pool: CandidatePool, allow_mixtures: bool) -> list[ParetoFrontMember]:
    """Train within the budget of `pool.arena`, and return the Pareto front, sorted best first by objective 0.

    With `allow_mixtures`, a member may be a random mixture of two policies.
    """
    arena = pool.arena
    selection_budget = int(_FINAL_SELECTION_FRACTION * arena.remaining)
    screening_budget = int(_SCREENING_FRACTION * arena.remaining)
    training_budget = arena.remaining - selection_budget - screening_budget
    verification_episode_count = selection_budget // MAX_PARETO_FRONT_SIZE
    if trainer.train_pareto_front:
        policies = trainer.train_pareto_front(arena.limit_budget(training_budget))
        for policy in policies:
            pool.add_candidate(policy, max(screening_budget // len(policies), 1))
    else:
        train_scalarized_policies(
            trainer, pool, training_budget, screening_budget, verification_episode_count, allow_mixtures
        )
    for policy in arena.kept:
        pool.add_candidate(policy, int(pool.episode_counts.max()))
    _interpolate_gaps(pool, arena.remaining // 2, verification_episode_count)
    final_candidates = _select_final_candidates(pool, verification_episode_count)
    episodes_per_candidate = (arena.remaining + pool.episode_counts[final_candidates].sum()) // len(final_candidates)
    for candidate_index in final_candidates:
        pool.evaluate_candidate(candidate_index, episodes_per_candidate)
    candidate_indices = pool.find_pareto_front(None, final_candidates)
    return sorted(
        _select_front_members(pool, candidate_indices, allow_mixtures),
        key=lambda member: tuple(-member.criterion_means),
    )


def _interpolate_gaps(pool: CandidatePool, episode_budget: int, verification_episode_count: int) -> None:
    """Evaluate midpoints of adjacent Pareto front members, widest gap first, within `episode_budget` episodes."""
    screening_episode_count = max(episode_budget // _MAX_INTERPOLATIONS, _MIN_EPISODES_PER_INTERPOLATION)
    visited_pairs = set[tuple[int, int]]()
    for _ in range(episode_budget // screening_episode_count):
        candidate_indices = pool.find_pareto_front(verification_episode_count)
        is_feasible = pool.compute_violations(verification_episode_count) == 0
        if len(pool.lower_bounds):
            # A constraint's boundary can cross a gap, so infeasible candidates are useful endpoints too.
            evaluated_indices = np.flatnonzero(pool.episode_counts)
            is_nondominated = compute_nondominated_mask(pool.objective_vectors[evaluated_indices])
            candidate_indices = sorted({*candidate_indices, *evaluated_indices[is_nondominated].tolist()})
        widths = {
            (candidate_indices[i], candidate_indices[j]): width
            for (i, j), width in find_neighbor_distances(pool.objective_vectors[candidate_indices]).items()
        }
        for pair in sorted(widths.keys() - visited_pairs, key=lambda index_pair: (-widths[index_pair], index_pair)):
            visited_pairs.add(pair)
            policy = interpolate_policies(pool.policies[pair[0]], pool.policies[pair[1]], 0.5)
            if policy is not None and widths[pair] > _MIN_GAP_WIDTH and is_feasible[list(pair)].any():
                pool.add_candidate(policy, screening_episode_count)
                break
        else:
            return


def _select_final_candidates(pool: CandidatePool, verification_episode_count: int) -> list[int]:
    """Return candidates from the first two non-dominated fronts, because more episodes may reorder them."""
    selected: list[int] = []
    remaining = np.flatnonzero(
        pool.episode_counts * (pool.compute_violations(verification_episode_count) == 0)
    ).tolist()
    for _ in range(2):
        if remaining and len(selected) < _MAX_FINAL_CANDIDATES:
            candidate_indices = pool.find_pareto_front(verification_episode_count, remaining)
            required_indices = [int(pool.primary_means[candidate_indices].argmax())]
            points = pool.objective_vectors[candidate_indices]
            point_indices = select_points_by_hypervolume(
                points, _MAX_FINAL_CANDIDATES - len(selected), required_indices
            )
            selected += [candidate_indices[index] for index in point_indices]
            remaining = [candidate_index for candidate_index in remaining if candidate_index not in candidate_indices]
    return selected or pool.find_pareto_front(verification_episode_count)


def _select_front_members(
    pool: CandidatePool, candidate_indices: list[int], allow_mixtures: bool
) -> list[ParetoFrontMember]:
    """Select by hypervolume among the non-dominated `candidate_indices` and mixtures of neighboring pairs.

    A mixture's means follow from its components' means, so it needs no episodes.
    """
    points = pool.objective_vectors[candidate_indices]
    primary_means = pool.primary_means[candidate_indices]
    if len(candidate_indices) == 1:
        scales = pool.criterion_scales[: len(pool.objectives)]
        return [ParetoFrontMember(pool.policies[candidate_indices[0]], points[0], scales, primary_means[0])]
    ranges = compute_ranges(points, pool.criterion_scales[: len(pool.objectives)])
    required_indices = [int(primary_means.argmax())]
    members = [
        ParetoFrontMember(pool.policies[candidate_index], points[index], ranges, primary_means[index])
        for index, candidate_index in enumerate(candidate_indices)
    ]
    if allow_mixtures:
        hull_indices = find_supported_points(points)
        hull_indices = [
            hull_indices[index] for index in select_points_by_hypervolume(points[hull_indices], _MAX_MIXTURE_COMPONENTS)
        ]
        pairs = [
            (members[hull_indices[i]], members[hull_indices[j]])
            for i, j in find_neighbor_distances(points[hull_indices])
            if can_combine_policies(members[hull_indices[i]].policy, members[hull_indices[j]].policy)
        ]
        mixtures = [
            _build_mixture_member(*pair, probability) for pair in pairs for probability in _MIXTURE_PROBABILITIES
        ]
        points = np.vstack([points, *(mixture.criterion_means - _MIXTURE_PENALTY * ranges for mixture in mixtures)])
        members = members + mixtures
        required_indices = required_indices + hull_indices
    return [members[index] for index in select_points_by_hypervolume(points, MAX_PARETO_FRONT_SIZE, required_indices)]


def _build_mixture_member(
    first_member: ParetoFrontMember, second_member: ParetoFrontMember, probability: float
) -> ParetoFrontMember:
    """Return the mixture that selects `first_member` with `probability`, and `second_member` otherwise."""
    probabilities = np.round([probability, 1 - probability], 2)
    means = probabilities[0] * first_member.criterion_means + probabilities[1] * second_member.criterion_means
    primary_mean = probabilities[0] * first_member.mean_score + probabilities[1] * second_member.mean_score
    return ParetoFrontMember(
        MixturePolicy([first_member.policy, second_member.policy], probabilities),
        means,
        first_member.criterion_ranges,
        primary_mean,
    )
