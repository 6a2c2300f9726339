"""Candidate policies and their validation scores in every objective and constraint."""

from statistics import NormalDist
from typing import Any

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..optimization.pareto import compute_nondominated_mask
from ..policies import Policy
from ..training.arena import Arena
from ..training.policy_equality import find_equal_policy
from .constraint_check import ConstraintCheck

# The probability that a constraint fails on the test episodes. Selection among close candidates raises it to about 5%.
_SIGNIFICANCE_LEVEL = 0.025
# Margins allow for the sampling error of a test of this size. The study's test size must not affect training.
_ASSUMED_TEST_EPISODES = 2000


class CandidatePool:
    """Candidate policies, each evaluated on a prefix of one shared sequence of validation episodes.

    Arrays have one row per policy. Their columns are `criteria`: the `objectives` and then the constraints, signed so
    that higher is better. `lower_bounds` holds the constraints' bounds with the same signs.
    """

    def __init__(self, arena: Arena) -> None:
        objective = arena.objective
        self.arena = arena
        self.objectives = objective.tradeoff or (objective.criterion,)
        self.criteria = (*self.objectives, *(constraint.criterion for constraint in objective.constraints))
        self.lower_bounds = np.array(
            [constraint.criterion.sign * constraint.bound for constraint in objective.constraints]
        )
        self.policies: list[Policy] = []
        self._scores: list[Float64Array] = []  # [criterion, episode]
        self._objective_scores: list[Float64Array] = []  # in the primary objective
        self._episodes = arena.draw(0, validation=True)

    def __len__(self) -> int:
        return len(self.policies)

    def add_candidate(self, policy: Policy, episode_count: int) -> int:
        """Add `policy` unless it is a duplicate, evaluate it up to `episode_count` episodes, and return its index."""
        index = find_equal_policy(self.policies, policy)
        if index is None:
            index = len(self)
            self.policies.append(policy)
            self._scores.append(np.empty((len(self.criteria), 0)))
            self._objective_scores.append(np.empty(0))
        self.evaluate_candidate(index, episode_count)
        return index

    def evaluate_candidate(self, candidate_index: int, episode_count: int) -> None:
        """Evaluate candidate `candidate_index` on up to `episode_count` episodes in total, within the budget."""
        completed_count = len(self._objective_scores[candidate_index])
        if (episode_count := min(episode_count, completed_count + self.arena.remaining)) <= completed_count:
            return
        if (missing_count := episode_count - self._episodes.size) > 0:
            existing_episodes = self._episodes
            new_episodes = self.arena.draw(missing_count, validation=True)
            self._episodes = existing_episodes._replace(
                case=np.append(existing_episodes.case, new_episodes.case),
                seed=np.append(existing_episodes.seed, new_episodes.seed),
            )
        episodes = self._episodes.take(slice(completed_count, episode_count))
        outcomes = self.arena.play(self.policies[candidate_index], episodes).outcomes
        self._scores[candidate_index] = np.hstack(
            [self._scores[candidate_index], [criterion.compute_scores(outcomes) for criterion in self.criteria]]
        )
        self._objective_scores[candidate_index] = np.append(
            self._objective_scores[candidate_index], self.arena.objective.criterion.compute_scores(outcomes)
        )

    @property
    def episode_counts(self) -> Any:
        return np.array([len(scores) for scores in self._objective_scores])

    @property
    def criterion_means(self) -> Float64Array:
        """The mean validation scores, indexed [candidate, criterion]."""
        return _compute_control_variate_means(self._scores)

    @property
    def objective_vectors(self) -> Float64Array:
        return self.criterion_means[:, : len(self.objectives)]

    @property
    def primary_means(self) -> Float64Array:
        """The means of the primary objective, which in a trade-off need not be among `objectives`."""
        return _compute_control_variate_means([scores[None] for scores in self._objective_scores])[:, 0]

    @property
    def standard_deviations(self) -> Float64Array:
        """The standard deviations over each policy's episodes, or over all policies' if it has fewer than two."""
        pooled_std = self._pooled_scores.std(axis=1) if self._pooled_scores.size else np.zeros(len(self.criteria))
        return np.array([scores.std(axis=1, ddof=1) if scores.shape[1] > 1 else pooled_std for scores in self._scores])

    @property
    def criterion_scales(self) -> Float64Array:
        """A positive scale for each criterion, by which differences are normalized."""
        return compute_score_scales(self._pooled_scores)

    @property
    def _pooled_scores(self) -> Float64Array:
        return np.hstack([np.empty((len(self.criteria), 0)), *self._scores])

    @property
    def constraint_slack(self) -> Float64Array:
        """Each mean's signed distance from each constraint's bound, which is positive on the feasible side."""
        return np.asarray(self.criterion_means[:, len(self.objectives) :] - self.lower_bounds)

    def compute_confidence_margins(self, episode_count: int | None = None) -> Float64Array:
        """Return the slack needed for each constraint to hold with statistical significance.

        If `episode_count` is given, assume that every policy has played at least that many episodes.
        """
        constraint_columns = slice(len(self.objectives), None)
        sample_sizes = self.episode_counts if episode_count is None else np.maximum(self.episode_counts, episode_count)
        sample_sizes = sample_sizes.clip(1)[:, None]
        z_quantile = NormalDist().inv_cdf(1 - _SIGNIFICANCE_LEVEL / max(len(self.lower_bounds), 1))
        # Fisher's expansion of the Student's t quantile.
        t_quantile = z_quantile * (1 + (z_quantile**2 + 1) / (4 * np.maximum(sample_sizes - 1, 1)))
        # A binary outcome uses the variance at its bound, because a sample of only successes has zero variance.
        rates = np.abs(self.lower_bounds).clip(max=1)
        is_binary = np.isin(np.abs(self._pooled_scores[constraint_columns]), (0, 1)).all(axis=1)
        standard_deviations = np.where(
            is_binary, np.sqrt(rates * (1 - rates)), self.standard_deviations[:, constraint_columns]
        )
        scaled_deviations = np.where(is_binary, z_quantile, t_quantile) * standard_deviations
        return np.asarray(scaled_deviations * np.sqrt(1 / sample_sizes + 1 / _ASSUMED_TEST_EPISODES))

    def compute_violations(self, episode_count: int | None = None) -> Float64Array:
        """Return each policy's total normalized shortfall from the confidence margins, which is 0 if it is feasible."""
        violations = self.compute_confidence_margins(episode_count) - self.constraint_slack
        is_strict = np.array([constraint.is_strict for constraint in self.arena.objective.constraints], bool)
        violations = np.where((violations == 0) & is_strict, np.finfo(float).eps, violations.clip(0))
        return np.asarray((violations / self.criterion_scales[len(self.objectives) :]).sum(axis=1))

    def check_constraints(self, candidate_index: int) -> list[ConstraintCheck]:
        """Return each constraint's validation result for the candidate at `candidate_index`."""
        constraints = self.arena.objective.constraints
        signs = np.array([constraint.criterion.sign for constraint in constraints])
        means = (signs * self.criterion_means[candidate_index, len(self.objectives) :]).tolist()
        outcome_names = [constraint.criterion.outcome for constraint in constraints]
        means = list(map(self.arena.history.infinity_replacer.restore_mean, outcome_names, means, strict=True))
        margins = self.compute_confidence_margins()[candidate_index].tolist()
        episode_count = int(self.episode_counts[candidate_index])
        return [
            ConstraintCheck(constraint, mean, mean - margin, mean + margin, episode_count)
            for constraint, mean, margin in zip(constraints, means, margins, strict=True)
        ]

    def find_best_index(self, episode_count: int | None = None) -> int:
        """Return the index of the feasible candidate with the best primary mean, or else of the least infeasible."""
        return int(np.lexsort([-self.primary_means, self.compute_violations(episode_count)])[0])

    def find_pareto_front(self, episode_count: int | None, candidate_indices: list[int] | None = None) -> list[int]:
        """Return the indices of the feasible, non-dominated candidates, or else of the least infeasible one.

        `episode_count` is as in `compute_confidence_margins`. `candidate_indices` defaults to all evaluated candidates.
        """
        indices = np.flatnonzero(self.episode_counts) if candidate_indices is None else np.array(candidate_indices, int)
        indices = indices[(self.episode_counts[indices] > 0) & (self.compute_violations(episode_count)[indices] == 0)]
        if not len(indices):
            return [self.find_best_index(episode_count)]
        front_indices: list[int] = indices[compute_nondominated_mask(self.objective_vectors[indices])].tolist()
        return front_indices


def _compute_control_variate_means(scores: list[Float64Array]) -> Float64Array:
    """Return the means of each candidate's `scores`, indexed [criterion, episode], or -inf if it has none.

    The first episodes may be easier or harder than average for all candidates. The candidate with the most episodes
    serves as a control variate that corrects the other means for this.
    """
    reference_scores = max(scores, key=lambda candidate_scores: candidate_scores.shape[1])
    means = []
    for candidate_scores in scores:
        if not candidate_scores.size:
            means.append(np.full(len(candidate_scores), -np.inf))
            continue
        control_scores = reference_scores[:, : candidate_scores.shape[1]]
        centered = control_scores - control_scores.mean(axis=1, keepdims=True)
        sum_of_squares = (centered**2).sum(axis=1)
        slopes = (centered * candidate_scores).sum(axis=1) / np.where(sum_of_squares > 0, sum_of_squares, np.inf)
        means.append(
            candidate_scores.mean(axis=1)
            + slopes.clip(0, 1) * (reference_scores.mean(axis=1) - control_scores.mean(axis=1))
        )
    return np.array(means)


def compute_score_scales(scores: Float64Array) -> Float64Array:
    """Return the standard deviation of each row of `scores`. For a constant row, return its magnitude, or 1 if 0."""
    if not scores.size:
        return np.ones(len(scores))
    magnitudes = np.abs(scores[:, 0])
    return np.where(np.ptp(scores, axis=1) > 0, scores.std(axis=1), np.where(magnitudes > 0, magnitudes, 1))
