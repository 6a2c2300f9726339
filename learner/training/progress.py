"""The score of a training run so far, and its best policy so far. Tracking them never affects training."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..policies import Constant, Policy
from ..policies.transient import TransientPolicy
from .objective import Objective
from .progress_row import ProgressRow

_MAX_ROW_COUNT = 50  # approximate; `TrainingProgress.finish_run` may add one more
_MIN_ROW_EPISODES = 5
_MARGIN = 2.0  # standard errors


class _Estimate(NamedTuple):
    """The mean score of some episodes, signed so that higher is better, and the constraints that their means meet."""

    satisfied_count: int
    mean: float
    episode_count: int

    def get_sort_key(self, standard_deviation: float = 0) -> tuple[int, float]:
        """Return a key that orders by `satisfied_count`, and then by a lower confidence bound of `mean`."""
        bound = self.mean - _MARGIN * standard_deviation / math.sqrt(self.episode_count)
        return self.satisfied_count, -math.inf if math.isnan(bound) else bound


class _Candidate(NamedTuple):
    """A single-member policy and its estimate. `algorithm` is None unless a method has recommended the policy."""

    policy: Policy
    estimate: _Estimate
    algorithm: str | None = None


class TrainingProgress:
    """Summarizes the episodes of a training run in rows, and selects its best policy so far.

    The candidate of a row is the policy that the method last recommended in it, or else its best played member.

    Args:
        objective: The study's objective. Without one, nothing is tracked.
        episode_budget: The expected number of episodes, which sets the number in a row.
        algorithm: The label of episodes that are played outside `label_algorithm`.

    Attributes:
        rows: The rows so far. They depend only on the sequence of batches, and not on timing.
        best_policy: The best single-member policy so far, or None until a row has had a candidate.
        on_row_added: Called after a row is appended to `rows`.
    """

    def __init__(self, objective: Objective | None = None, episode_budget: int = 0, algorithm: str = "") -> None:
        self.rows: list[ProgressRow] = []
        self.on_row_added: Callable[[], None] = lambda: None
        self._constraints = objective.constraints if objective else ()
        self._criteria = [objective.criterion, *(bound.criterion for bound in self._constraints)] if objective else []
        self._row_size = max(math.ceil(episode_budget / _MAX_ROW_COUNT), _MIN_ROW_EPISODES)
        self._algorithm = self._last_algorithm = algorithm
        self._episode_count = 0
        self._stage_key: tuple[object, ...] = ()
        # These arrays hold signed scores, indexed [criterion, episode].
        self._pending_scores = self._previous_scores = np.empty((len(self._criteria), 0))
        self._played_candidates: list[_Candidate] = []
        self._recommended_policy: Policy | None = None
        self._best_estimate: _Estimate | None = None
        self._incumbent: _Candidate | None = None
        self.best_policy: Policy | None = None

    def begin_stage(self, *stage_key: object) -> None:
        """Stop comparing with earlier rows, unless `stage_key` has the same objects as in the previous call."""
        if list(map(id, stage_key)) != list(map(id, self._stage_key)):
            self._discard_pending_episodes()
            self._previous_scores = self._pending_scores
            self._best_estimate = self._incumbent = None
        self._stage_key = stage_key

    @contextmanager
    def label_algorithm(self, algorithm: str) -> Iterator[None]:
        """Attribute the episodes that the block plays to `algorithm`."""
        outer_algorithm, self._algorithm = self._algorithm, algorithm
        try:
            yield
        finally:
            self._algorithm = outer_algorithm

    def recommend_policy(self, policy: Policy) -> None:
        """Make the single-member `policy` the candidate of the current row."""
        self._start_algorithm()
        self._recommended_policy = policy

    def add_episodes(
        self,
        outcomes: Mapping[str, Float64Array],
        policy: Policy | None = None,
        member_indices: Any = None,
        complete_policy: Callable[[Policy], Policy] = lambda policy: policy,
    ) -> None:
        """Add a batch of finished episodes.

        Args:
            outcomes: The true outcomes of each episode.
            policy: The population that played, if its members may be candidates.
            member_indices: The member that played each episode. The default is member 0.
            complete_policy: Converts a member of `policy` to a policy for the whole side.
        """
        scores = np.array([criterion.compute_scores(outcomes) for criterion in self._criteria], np.float64)
        if not scores.size:
            return
        self._start_algorithm()
        self._episode_count += scores.shape[1]
        self._pending_scores = np.hstack([self._pending_scores, scores])
        if policy is not None and self._recommended_policy is None and not isinstance(policy, TransientPolicy):
            member_index, estimate = self._find_best_member(scores, member_indices)
            member = policy.select([member_index]) if len(policy) > 1 else policy
            self._played_candidates.append(_Candidate(complete_policy(member), estimate))
        if self._pending_scores.shape[1] >= self._row_size:
            self._append_row(self._pending_scores)

    def finish_run(self) -> None:
        """Add a row for any remaining episodes. They are too few for a mean, so it includes some earlier ones."""
        if self._pending_scores.size:
            self._append_row(np.hstack([self._previous_scores, self._pending_scores])[:, -self._row_size :])

    def _start_algorithm(self) -> None:
        """Keep the episodes and candidates of different algorithms out of one row."""
        if self._algorithm != self._last_algorithm:
            self._discard_pending_episodes()
            self._last_algorithm = self._algorithm

    def _discard_pending_episodes(self) -> None:
        self._pending_scores = self._pending_scores[:, :0]
        self._played_candidates = []
        self._recommended_policy = None

    def _find_best_member(self, scores: Float64Array, member_indices: Any = None) -> tuple[int, _Estimate]:
        """Return the index and estimate of the best member in `scores`, which is indexed [criterion, episode]."""
        member_indices = np.zeros(scores.shape[1], int) if member_indices is None else np.asarray(member_indices)
        members, inverse_indices, counts = np.unique(member_indices, return_inverse=True, return_counts=True)
        means, *constraint_means = (np.bincount(inverse_indices, row) / counts for row in scores)
        satisfied_counts = np.zeros(len(members), int)
        for constraint, signed_means in zip(self._constraints, constraint_means, strict=True):
            satisfied_counts += signed_means >= constraint.criterion.sign * constraint.bound
        index = np.lexsort([-means, -satisfied_counts])[0]
        return int(members[index]), _Estimate(int(satisfied_counts[index]), float(means[index]), int(counts[index]))

    def _append_row(self, scores: Float64Array) -> None:
        estimate = self._find_best_member(scores)[1]
        best_estimate = self._best_estimate = max(self._best_estimate or estimate, estimate, key=_Estimate.get_sort_key)
        finite_scores = scores[0, np.isfinite(scores[0])]
        standard_deviation = float(finite_scores.std()) if finite_scores.size else 0
        candidate = self._select_new_incumbent(estimate, best_estimate, standard_deviation)
        # A stage often begins by probing constants, which must not replace the previous stage's policy.
        has_inherited_policy = not self._incumbent and not isinstance(self.best_policy, Constant | None)
        if candidate and not (has_inherited_policy and isinstance(candidate.policy, Constant)):
            self._incumbent, self.best_policy = candidate, candidate.policy
        score, best_score = (self._criteria[0].sign * entry.mean + 0.0 for entry in (estimate, best_estimate))
        self.rows.append(ProgressRow(self._episode_count, self._last_algorithm, score, best_score))
        self._previous_scores = scores
        self._discard_pending_episodes()
        self.on_row_added()

    def _select_new_incumbent(
        self, estimate: _Estimate, best_estimate: _Estimate, standard_deviation: float
    ) -> _Candidate | None:
        """Return the candidate of the row with `estimate` if it replaces the incumbent, and otherwise None."""
        incumbent = self._incumbent
        if self._recommended_policy is not None:
            candidate = _Candidate(self._recommended_policy, estimate, self._last_algorithm)
            if incumbent and incumbent.algorithm not in (None, candidate.algorithm):
                return candidate if estimate.get_sort_key() > incumbent.estimate.get_sort_key() else None
            # A later recommendation rests on more episodes, so only a significantly worse row rejects it.
            is_accepted = estimate.get_sort_key() >= best_estimate.get_sort_key(math.sqrt(2) * standard_deviation)
            return candidate if is_accepted or not incumbent else None
        candidates = self._played_candidates[::-1]  # the latest wins a tie
        if incumbent and incumbent.algorithm is None:
            candidates.append(incumbent)
        elif incumbent and estimate.get_sort_key() < best_estimate.get_sort_key():
            return None  # one member's noisy score cannot reject a recommendation
        return max(candidates, key=lambda entry: entry.estimate.get_sort_key(standard_deviation), default=None)
