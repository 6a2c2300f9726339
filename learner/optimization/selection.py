"""Selection of the best of several policies from noisy scores.

There are three algorithms:

- `rank_by_successive_halving` spends its whole budget to rank many members of a population.
- `select_by_successive_elimination` stops as soon as one of a few candidates is significantly best.
- `select_first_near_best` plays all candidates equally and prefers earlier ones, such as simpler policies.

A small sample usually misses a rare failure, so the last two also replay episodes that have failed in the run.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, IntArray
from ..policies import Policy
from ..training.arena import Arena
from ..training.episodes import Episodes
from .failures import FailureHistory

type Candidates = Policy | Sequence[Policy]
"""The members of one population, which play in a single batch, or separate policies of any kinds."""

_MIN_EPISODES_PER_POLICY = 20  # with fewer, equal allocation wastes too many on poor candidates
_NEAR_BEST_MARGIN = 0.5  # in standard errors
_TARGET_BATCH_SIZE = 16  # episodes per batch, to keep up to 16 workers busy
_MIN_TEST_EPISODES = 3  # per candidate, before the first significance test
_CRITICAL_Z_SCORE = 3.0  # a false positive rate of about 1 in 700 tests
_TIE_EPISODE_FACTOR = 8  # discrete scores, such as rare wins, can tie by chance for many episodes
_MAX_REPLAY_FRACTION = 0.25  # of the budget


def rank_by_successive_halving(
    arena: Arena, population: Policy, episode_budget: int, survivor_count: int = 1, use_validation_cases: bool = False
) -> IntArray:
    """Return the member indices of `population`, best first, by successive halving.

    All members in a rung play the same episodes. Lower indices have priority in ties, and if `episode_budget` is too
    small to evaluate all members.

    Args:
        arena: Plays the episodes.
        population: The policy whose members are ranked.
        episode_budget: The maximum total number of episodes.
        survivor_count: The number of members at which halving stops.
        use_validation_cases: Whether to play validation cases instead of training cases.
    """
    remaining_budget = min(episode_budget, arena.remaining)
    ranking = np.arange(len(population), dtype=np.int32)
    total_scores = np.zeros(len(population))
    candidate_count = min(len(population), remaining_budget // 2)
    rung_count = math.ceil(math.log2(candidate_count / survivor_count)) if candidate_count > survivor_count else 0
    if arena.parallel_episodes:
        rung_count = min(rung_count, max(remaining_budget // arena.parallel_episodes, 1))
    for rung in range(rung_count):
        rung_budget = remaining_budget // (rung_count - rung)
        episodes_per_candidate = min(max(rung_budget // candidate_count, 1), remaining_budget // candidate_count)
        if episodes_per_candidate:
            member_indices = ranking[:candidate_count]
            scores = arena.compare(population.select(member_indices), episodes_per_candidate, use_validation_cases)
            total_scores[member_indices] += scores.sum(axis=1)
            ranking[:candidate_count] = member_indices[np.argsort(-total_scores[member_indices], kind="stable")]
        remaining_budget -= episodes_per_candidate * candidate_count
        candidate_count = max(-(-candidate_count // 2), survivor_count)
    return ranking


def select_by_successive_halving(arena: Arena, population: Policy, episode_budget: int) -> int:
    """Return the index of the member that `rank_by_successive_halving` ranks first on validation cases."""
    return int(rank_by_successive_halving(arena, population, episode_budget, use_validation_cases=True)[0])


def select_first_near_best(arena: Arena, candidates: Candidates, episode_budget: int) -> int:
    """Return the index of the first candidate whose validation mean is within half a standard error of the best.

    If `episode_budget` allows fewer than 20 episodes per candidate, successive elimination allocates them.
    """
    arena = arena.limit_budget(episode_budget)
    if arena.remaining < _MIN_EPISODES_PER_POLICY * len(candidates):
        return select_by_successive_elimination(arena, candidates, episode_budget, _NEAR_BEST_MARGIN)
    expected_losses = _estimate_losses_by_replay(arena, candidates)
    episode_count = arena.remaining // len(candidates)
    scores = _play_candidates(arena, candidates, arena.draw(episode_count, validation=True))
    failures = FailureHistory.from_arena(arena)
    mean_scores = failures.apply_min_losses(scores, expected_losses).mean(axis=1)
    clipped_scores = failures.clip_losses(scores)
    standard_errors = (clipped_scores[mean_scores.argmax()] - clipped_scores).std(axis=1) / episode_count**0.5
    return int(np.argmax(mean_scores.max() - mean_scores <= _NEAR_BEST_MARGIN * standard_errors))


def best_of(arena: Arena, policies: Sequence[Policy], episodes: int) -> Policy:
    """Return the first of `policies` whose validation mean is within half a standard error of the best.

    Args:
        arena: Plays the validation episodes.
        policies: Policies of any kinds, in order of preference.
        episodes: The maximum total number of episodes. With fewer than 20 per policy, successive elimination
            allocates them, and the margin favors only the first policy. With fewer than one per policy, only the
            first `episodes` policies are candidates.
    """
    return policies[select_first_near_best(arena, policies, episodes)]


def select_by_successive_elimination(
    arena: Arena,
    candidates: Candidates,
    episode_budget: int,
    incumbent_margin: float = 0,
    expected_losses: Float64Array | float = 0,
) -> int:
    """Return the index of the best candidate on validation cases, stopping once it is significantly best.

    Each rung doubles the episode count and then eliminates the candidates that are significantly worse than the best.
    If the remaining budget limits the size of a rung, the lower-scoring half is also eliminated. Lower indices have
    priority in ties, and if there are fewer episodes than candidates.

    Args:
        arena: Plays the validation episodes.
        candidates: A population, or a sequence of policies.
        episode_budget: The maximum total number of episodes.
        incumbent_margin: The number of standard errors by which a candidate must outscore candidate 0.
        expected_losses: A prior estimate of the mean score that each candidate loses to failures.
    """
    arena = arena.limit_budget(episode_budget)
    min_losses = np.maximum(expected_losses, _estimate_losses_by_replay(arena, candidates))
    episode_budget = arena.remaining
    min_test_episodes = _compute_first_rung_size(candidates, episode_budget)
    candidate_indices = np.arange(min(len(candidates), episode_budget), dtype=np.int32)
    scores = np.empty((len(candidate_indices), 0))
    best_index = 0
    while 1 < (candidate_count := len(candidate_indices)) <= episode_budget:
        target_count = max(min_test_episodes, scores.shape[1])
        max_count = max(episode_budget // candidate_count // math.ceil(math.log2(candidate_count)), 1)
        # Extend this rung if the remainder would be too small for another.
        episode_count = max_count if max_count < 1.5 * target_count else target_count
        episode_count = max(episode_count, arena.compute_batch_size(0, min_batch_count=1) // candidate_count)
        episodes = arena.draw(episode_count, validation=True)
        rung_scores = _play_candidates(arena, _select_subset(candidates, candidate_indices), episodes)
        scores = np.hstack([scores, rung_scores])
        episode_budget -= episode_count * candidate_count
        failures = FailureHistory.from_arena(arena)
        adjusted_scores = failures.apply_min_losses(scores, min_losses[candidate_indices])
        margin = incumbent_margin if candidate_indices[0] == 0 else 0
        ranking = _rank_candidates(adjusted_scores, failures.clip_losses(scores), margin)
        best_index = int(candidate_indices[ranking[0]])
        survivors = ranking[: math.ceil(len(ranking) / 2)] if episode_count >= max_count else ranking
        if scores.shape[1] >= min_test_episodes:
            is_eliminated = _compute_elimination_mask(adjusted_scores[survivors], min_test_episodes, failures)
            survivors = survivors[(survivors == ranking[0]) | ~is_eliminated]
        candidate_indices = candidate_indices[np.sort(survivors)]
        scores = scores[np.sort(survivors)]
        if arena.parallel_episodes and episode_budget < candidate_count:  # a rounding remainder is not worth a wait
            break
    return best_index


def compute_min_batch_size(budget: int) -> int:
    """Return `_TARGET_BATCH_SIZE`, reduced if necessary to divide `budget` episodes into at least four batches."""
    return max(min(_TARGET_BATCH_SIZE, budget // 4), 1)


def _compute_first_rung_size(candidates: Candidates, budget: int) -> int:
    """Return the number of episodes that each candidate plays before the first significance test."""
    if isinstance(candidates, Policy):
        min_episodes = math.ceil(compute_min_batch_size(budget) / 2)  # at least two members share each batch
    else:
        min_episodes = compute_min_batch_size(2 * budget // len(candidates))
    # A small sample can miss an important rare event, so the first rung grows with the budget.
    return max(_MIN_TEST_EPISODES, min_episodes, math.isqrt(budget // max(len(candidates), 2) // 2))


def _select_subset(candidates: Candidates, indices: IntArray) -> Candidates:
    return candidates.select(indices) if isinstance(candidates, Policy) else [candidates[index] for index in indices]


def _play_candidates(arena: Arena, candidates: Candidates, episodes: Episodes) -> Float64Array:
    """Play all candidates on `episodes`, and return scores indexed [candidate, episode]."""
    if isinstance(candidates, Policy):
        return arena.evaluate_population(candidates, episodes)
    return arena.evaluate_policies(candidates, episodes)


def _estimate_losses_by_replay(arena: Arena, candidates: Candidates) -> Float64Array:
    """Return each candidate's mean loss in the latest failed episodes, multiplied by the frequency of such episodes."""
    failures = FailureHistory.from_arena(arena)
    replay_count = int(_MAX_REPLAY_FRACTION * arena.remaining) // len(candidates)
    if len(candidates) == 1 or not (episodes := failures.episodes[:replay_count]):
        return np.zeros(len(candidates))
    scores = np.hstack([_play_candidates(arena, candidates, episode) for episode in episodes])
    return np.asarray(failures.frequency * failures.compute_losses(scores).mean(axis=1))


def _rank_candidates(scores: Float64Array, clipped_scores: Float64Array, incumbent_margin: float) -> IntArray:
    """Return the row indices of `scores`, indexed [candidate, episode], best first.

    `incumbent_margin` is in standard errors of `clipped_scores`, so that it does not excuse a catastrophic failure.
    """
    # The standard error assumes a true difference of 0, so a single outlier counts as one standard error.
    margins = incumbent_margin * np.linalg.norm(clipped_scores - clipped_scores[0], axis=1)
    adjusted_totals = (scores - scores[0]).sum(axis=1) - margins
    return np.argsort(-adjusted_totals, kind="stable").astype(np.int32)


def _compute_elimination_mask(
    scores: Float64Array, min_test_episodes: int, failures: FailureHistory
) -> NDArray[np.bool_]:
    """Return a mask of the rows of `scores` that are significantly worse than row 0 or conclusively equal to it.

    A difference is not significant if a few more failures of row 0, of the mean size in `failures`, would reverse it.
    """
    episode_count = scores.shape[1]
    score_differences = scores[0] - scores
    # Wallace's approximation of the Student's t quantile with the tail probability of _CRITICAL_Z_SCORE.
    critical_t = math.sqrt((episode_count - 1) * math.expm1(_CRITICAL_Z_SCORE**2 / (episode_count - 1)))
    margin_of_error = critical_t * score_differences.std(axis=1, ddof=1) / episode_count**0.5
    margin_of_error += failures.compute_max_unseen_loss(episode_count)
    are_ties_conclusive = (
        len(np.unique(scores[0])) > episode_count / 2 or episode_count >= _TIE_EPISODE_FACTOR * min_test_episodes
    )
    return np.asarray(
        np.where(score_differences.any(axis=1), score_differences.mean(axis=1) > margin_of_error, are_ties_conclusive)
    )
