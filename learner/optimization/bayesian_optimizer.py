"""Batch Bayesian optimization of constant policies by Thompson sampling."""

import math

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..policies import Constant, Signature
from ..training.arena import Arena
from .constant_space import ConstantSearchSpace
from .failures import FailureHistory
from .gaussian_process import GaussianProcess
from .risk_model import RiskModel

_GROUP_SIZE = 4  # constants that share episodes: enough to cancel case effects, few enough to vary the cases
_LOCAL_CANDIDATE_COUNT = 270  # per batch, sampled near the best constants
_GLOBAL_CANDIDATE_COUNT = 130  # per batch, sampled from the whole space
_ELITE_COUNT = 12
_REEVALUATION_FRACTION = 0.15  # of a batch, for the constants with the highest observed scores
_POSTERIOR_STD_SCALE = 1.3  # the Gaussian process is smoother than most simulators, and so overconfident
_MIN_STEP_SIZE = 0.01  # noise hides the effect of smaller steps
_MIN_NOISELESS_STEP_SIZE = 0.001
_SCORE_RELATIVE_TOLERANCE = 1e-14  # allows for the rounding error of a mean
_REPLAY_FRACTION = 0.25  # of a batch, for constants that repeat a failed episode
# The limit on the mean loss to failures, in ranges of the typical scores. It outweighs any typical advantage, but lets
# the typical scores decide among constants that are almost certainly safe.
_MAX_MEAN_LOSS = 1.5


def drop_duplicate_rows(values: Float64Array) -> Float64Array:
    """Return the first occurrence of each row of `values`, in the original order."""
    return values[np.sort(np.unique(values, axis=0, return_index=True)[1])]


class BayesianOptimizer:
    """Evaluates constant policies and suggests the next batch from a Gaussian process surrogate.

    `scores` holds the mean score of each evaluation. A policy may be evaluated several times.

    A Gaussian process treats a rare failure as noise. Therefore, once one constant has both failed and succeeded, it
    fits only the typical scores, and a `RiskModel` predicts the mean loss to failures.
    """

    def __init__(self, arena: Arena, signature: Signature, space: ConstantSearchSpace) -> None:
        self.arena = arena
        self._signature = signature
        self._space = space
        self._surrogate = GaussianProcess(space.categorical_feature_mask, arena.rng)
        self._is_fitted = False
        self._values = np.empty((0, len(signature.outputs)))
        self.scores = np.empty(0)
        self._episode_counts, self._group_ids = np.empty((2, 0), np.int32)
        self._has_observed_noise = False
        self._risk_model: RiskModel | None = None
        self._failures = FailureHistory([])
        self._failure_loss = 0.0
        # For each episode: the index in `_values`, and the score.
        self._evaluation_indices = np.empty(0, np.intp)
        self._episode_scores = np.empty(0)
        self._replay_values = self._values
        self._replay_scores = np.empty(0)

    def evaluate_constants(self, values: Float64Array, repeat_count: int) -> None:
        """Play each row of `values` for `repeat_count` episodes in one batch, dropping rows that exceed the budget."""
        values = self.arena.rng.permutation(values[: self.arena.remaining // repeat_count])
        # Without noise there are no case effects to cancel, and distinct episodes are likelier to reveal a failure.
        # Binary scores can seem noiseless by chance.
        group_size = 1 if self.is_noiseless and len(set(self.scores)) > 2 else _GROUP_SIZE
        group_ids = np.arange(len(values), dtype=np.int32) // group_size
        episode_indices = (repeat_count * group_ids[:, None] + np.arange(repeat_count)).ravel()
        episodes = self.arena.draw(episode_indices[-1] + 1).take(episode_indices)
        member_indices = np.repeat(np.arange(len(values)), repeat_count)
        results = self.arena.play(Constant(self._signature, values), episodes, member_indices)
        scores = results.score.reshape(-1, repeat_count)
        self._group_ids = np.append(self._group_ids, len(self._group_ids) + group_ids)
        self._evaluation_indices = np.append(self._evaluation_indices, len(self._values) + member_indices)
        self._episode_scores = np.append(self._episode_scores, results.score)
        self._values = np.vstack([self._values, values])
        self.scores = np.append(self.scores, scores.mean(axis=1))
        self._episode_counts = np.append(self._episode_counts, np.full(len(values), repeat_count, np.int32))
        self._has_observed_noise |= bool(np.ptp(scores, axis=1).any())
        self._update_failures()

    def replay_failure(self, values: Float64Array) -> None:
        """Play the first rows of `values` and a space-filling sample on a failed episode, to find which of them fail.

        Does nothing without a risk model, or once `len(values)` replays have reproduced no failure.
        """
        replay_count = min(math.ceil(_REPLAY_FRACTION * len(values)), self.arena.remaining - 1)
        is_useful = len(self._replay_scores) < len(values) or self._failures.compute_losses(self._replay_scores).any()
        if not (self._risk_model and replay_count > 0 and is_useful):
            return
        samples = self._space.sample_latin_hypercube(replay_count // 2 + 1)
        values = np.vstack([values[: replay_count // 2], samples])[:replay_count]
        episode = self._failures.episodes[self.arena.rng.integers(len(self._failures.episodes))]
        scores = self.arena.evaluate_population(Constant(self._signature, values), episode)
        self._replay_values = np.vstack([self._replay_values, values])
        self._replay_scores = np.append(self._replay_scores, scores)
        self._update_failures()

    def retest_failed_constant(self) -> None:
        """Play one failed constant on a new episode, unless failures are already known to be intermittent."""
        if len(values := self._select_unconfirmed_failure()) and self.arena.remaining:
            self.evaluate_constants(values, 1)

    def predict_failure_losses(self, values: Float64Array) -> Float64Array:
        """Return the mean score that each row of `values` is expected to lose to intermittent failures."""
        if not self._risk_model:
            return np.zeros(len(values))
        return self._failure_loss * self._risk_model.predict_failure_rates(self._space.to_unit_cube(values))

    @property
    def is_noiseless(self) -> bool:
        """Whether scores differ between constant policies, but not between repeated evaluations of one policy."""
        if self._has_observed_noise or self._risk_model or len(set(self.scores)) < 2:
            return False
        _, first_indices, inverse_indices = np.unique(self._values, axis=0, return_index=True, return_inverse=True)
        has_repeats = self._episode_counts.sum() > len(first_indices)
        first_scores = self.scores[first_indices][inverse_indices]
        return bool(has_repeats and np.allclose(self.scores, first_scores, rtol=_SCORE_RELATIVE_TOLERANCE, atol=0))

    def select_elites(self) -> Float64Array:
        """Return the values of the best constant policies, sorted by posterior mean, or by score if noiseless."""
        estimated_scores = self.scores if self.is_noiseless else self._predict_scores(self._values)
        return drop_duplicate_rows(self._values[np.argsort(-estimated_scores, kind="stable")])[:_ELITE_COUNT]

    def rank_constants_by_observed_score(self, use_z_scores: bool) -> Float64Array:
        """Return the values of the evaluated constant policies, in descending order of observed score.

        With `use_z_scores`, rank by the z-score of the excess over the median. Otherwise rank by the mean excess,
        shrunk toward zero.
        """
        values, first_indices, inverse_indices = np.unique(self._values, axis=0, return_index=True, return_inverse=True)
        scores = self._compute_typical_scores() - self.predict_failure_losses(self._values)
        excess_scores = np.bincount(inverse_indices, self._episode_counts * (scores - np.median(scores)))
        episode_counts = np.bincount(inverse_indices, self._episode_counts)
        ranking_scores = excess_scores / (
            np.sqrt(episode_counts) if use_z_scores else episode_counts + self._episode_counts[-1]
        )
        return np.asarray(values[np.lexsort([first_indices, -ranking_scores])])

    def suggest_constants(self, batch_size: int) -> Float64Array:
        """Return the next batch of constant policy values: the incumbent, re-evaluations and Thompson samples."""
        elites = self.select_elites()
        is_noiseless = self.is_noiseless
        reevaluation_count = 0 if is_noiseless else int(_REEVALUATION_FRACTION * batch_size)
        reevaluated = self.rank_constants_by_observed_score(use_z_scores=False)[:reevaluation_count]
        incumbents = drop_duplicate_rows(np.vstack([elites[0], reevaluated, self._select_unconfirmed_failure()]))
        incumbents = incumbents[:batch_size]
        min_step_size = _MIN_NOISELESS_STEP_SIZE if is_noiseless else _MIN_STEP_SIZE
        neighbors = self._space.sample_neighbors(np.vstack([incumbents, elites]), _LOCAL_CANDIDATE_COUNT, min_step_size)
        candidates = drop_duplicate_rows(
            np.vstack([incumbents, elites, neighbors, self._space.sample_latin_hypercube(_GLOBAL_CANDIDATE_COUNT)])
        )
        selected_indices = list(range(len(incumbents)))
        sample_count = min(batch_size, len(candidates)) - len(incumbents)
        features = self._space.compute_features(candidates)
        surrogate = self._fit_surrogate()
        losses = self.predict_failure_losses(candidates) / surrogate.score_scale
        for posterior_sample in surrogate.sample_posterior(features, sample_count, _POSTERIOR_STD_SCALE) - losses:
            posterior_sample[selected_indices] = -np.inf
            selected_indices.append(int(posterior_sample.argmax()))
        return candidates[selected_indices]

    def _predict_scores(self, values: Float64Array) -> Float64Array:
        """Return the posterior mean score of each row of `values`, in standardized units."""
        surrogate = self._fit_surrogate()
        losses = self.predict_failure_losses(values) / surrogate.score_scale
        return surrogate.predict_mean(self._space.compute_features(values)) - losses

    def _compute_typical_scores(self) -> Float64Array:
        """Return `scores` without the losses that the risk model predicts."""
        if not self._risk_model:
            return self.scores
        typical_scores = np.maximum(self._episode_scores, self._failures.min_typical_score)
        return np.bincount(self._evaluation_indices, typical_scores) / self._episode_counts

    def _select_unconfirmed_failure(self) -> Float64Array:
        """Return at most one failed constant to evaluate again, as a test of whether failures are intermittent.

        It is the one nearest to the constants that succeeded.
        """
        has_failed = np.zeros(len(self._values), bool)
        has_failed[self._evaluation_indices[self._episode_scores < self._failures.min_typical_score]] = True
        if self._risk_model or has_failed.all() or not has_failed.any():
            return self._values[:0]
        points = self._space.to_unit_cube(self._values)
        distances = np.linalg.norm(points[has_failed, None] - points[~has_failed], axis=2).min(axis=1)
        return np.asarray(self._values[has_failed][[distances.argmin()]])

    def _update_failures(self) -> None:
        """Find the failures in all episodes, and fit the risk model if they are intermittent."""
        self._is_fitted = False
        self._failures = failures = FailureHistory.from_arena(self.arena)
        if not failures.episodes:
            self._risk_model = None
            return
        values = np.vstack([self._values[self._evaluation_indices], self._replay_values])
        scores = np.append(self._episode_scores, self._replay_scores)
        is_failure = scores < failures.min_typical_score
        if set(map(bytes, values[is_failure])).isdisjoint(map(bytes, values[~is_failure])):
            self._risk_model = None
            return
        is_replay = np.arange(len(scores)) >= len(self._episode_scores)
        self._risk_model = self._risk_model or RiskModel(self._space.categorical_mask, self.arena.rng)
        self._risk_model.fit_observations(self._space.to_unit_cube(values), is_failure, is_replay)
        max_loss = (
            _MAX_MEAN_LOSS * failures.typical_range * (~is_replay).sum() / max(int(is_failure[~is_replay].sum()), 1)
        )
        self._failure_loss = min(failures.mean_loss, max_loss)

    def _fit_surrogate(self) -> GaussianProcess:
        if not self._is_fitted:
            features = self._space.compute_features(self._values)
            scores = self._compute_typical_scores()
            self._surrogate.fit_observations(features, scores, self._episode_counts, self._group_ids)
            self._is_fitted = True
        return self._surrogate
