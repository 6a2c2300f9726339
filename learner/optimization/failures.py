"""Detection of failures: episodes whose scores are far below all others, and so may be too rare for a small sample."""

from typing import NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ..training.arena import Arena
from ..training.episodes import Episodes

_MIN_GAP_RATIO = 4  # the gap above the failures, divided by the range of the scores above that gap
# A small sample measures more frequent losses well enough, unless their mean exceeds both this many ranges and twice
# the magnitude of the typical scores. The wins of a win-or-lose score can have a tiny range.
_MAX_RARE_FREQUENCY = 0.1
_CATASTROPHIC_LOSS_RATIO = 1000
_MAX_NOISE_RATIO = 30  # the part of a loss beyond this many ranges is never attributed to noise
_UNSEEN_FAILURE_COUNT = 3  # the upper 95% confidence limit of the expected count, if a sample has no failures
_MAX_EPISODE_COUNT = 4  # failed episodes that are kept for replay


def _find_typical_range(scores: Float64Array) -> tuple[float, float]:
    """Return the lowest typical score and the range of the typical scores, or `(-inf, inf)` if all scores are typical.

    The typical scores extend from the maximum to the first gap below the median that exceeds `_MIN_GAP_RATIO` times
    their range. If they are all equal, their magnitude replaces the range, so that a binary score has no failures.
    """
    lower_half = np.sort(scores)[: len(scores) // 2 + 1]
    best_score = scores.max(initial=-np.inf)
    typical_ranges = np.where(lower_half[1:] < best_score, best_score - lower_half[1:], abs(best_score) or 1)
    gap_indices = np.flatnonzero(np.diff(lower_half) > _MIN_GAP_RATIO * typical_ranges)
    if not len(gap_indices):
        return -np.inf, np.inf
    return float(lower_half[gap_indices[-1] + 1]), float(typical_ranges[gap_indices[-1]])


class FailureHistory(NamedTuple):
    """The failures of all policies in a training run so far.

    Attributes:
        episodes: The last few distinct episodes in which a policy failed, latest first, each as a batch of one.
        frequency: The fraction of the distinct episodes in which a policy failed.
        mean_loss: The mean distance of a failure's score below `min_typical_score`, or 0 if there are no failures.
        min_typical_score: The lowest score that is not a failure.
        typical_range: The range of the scores that are not failures.
    """

    episodes: list[Episodes]
    frequency: float = 0
    mean_loss: float = 0
    min_typical_score: float = -np.inf
    typical_range: float = np.inf

    @classmethod
    def from_arena(cls, arena: Arena) -> Self:
        """Find the failures in `arena.history`. With Lagrange multipliers, scores are not comparable, so none count."""
        scored_batches = [
            batch
            for batch in arena.history.scored_batches
            if batch.runner is arena.runner
            and batch.training_cases is arena.train
            and batch.objective.criterion == arena.objective.criterion
            and not batch.objective.multipliers
        ]
        if arena.objective.multipliers or not scored_batches:
            return cls([])
        batches = [batch.episodes for batch in scored_batches]
        scores = np.concatenate([batch.scores for batch in scored_batches])
        min_typical_score, typical_range = _find_typical_range(scores)
        if not len(failure_indices := np.flatnonzero(scores < min_typical_score)):
            return cls([])
        cases = np.concatenate([batch.case for batch in batches])
        seeds = np.concatenate([batch.seed for batch in batches])
        is_validation = np.concatenate([np.full(batch.size, batch.validation) for batch in batches])
        index_by_seed = {seeds[index]: index for index in failure_indices}
        frequency = len(index_by_seed) / len(np.unique(seeds))
        mean_loss = min_typical_score - float(scores[failure_indices].mean())
        is_catastrophic = mean_loss > max(_CATASTROPHIC_LOSS_RATIO * typical_range, 2 * abs(min_typical_score))
        if frequency > _MAX_RARE_FREQUENCY and not is_catastrophic:
            return cls([])
        episodes = [
            Episodes(cases[[index]], seeds[[index]], bool(is_validation[index]))
            for index in list(index_by_seed.values())[: -_MAX_EPISODE_COUNT - 1 : -1]
        ]
        return cls(episodes, frequency, mean_loss, min_typical_score, typical_range)

    def clip_losses(self, scores: Float64Array) -> Float64Array:
        """Return `scores` with limited losses, for a standard error that a catastrophic failure does not inflate."""
        return np.maximum(scores, self.min_typical_score - _MAX_NOISE_RATIO * self.typical_range)

    def apply_min_losses(self, scores: Float64Array, min_losses: Float64Array) -> Float64Array:
        """Return `scores`, with each row lowered by the part of its element of `min_losses` that it does not show.

        That part is limited to what a sample of this size can miss by chance.
        """
        unseen_losses = min_losses - self.compute_losses(scores).mean(axis=1)
        return np.asarray(scores - unseen_losses.clip(0, self.compute_max_unseen_loss(scores.shape[1]))[:, None])

    def compute_max_unseen_loss(self, episode_count: int) -> float:
        """Return the upper confidence limit of the mean loss, if `episode_count` episodes have no failure."""
        return _UNSEEN_FAILURE_COUNT * self.mean_loss / episode_count

    def compute_losses(self, scores: Float64Array) -> Float64Array:
        """Return the loss of each of `scores`, by the criterion that found these failures."""
        return np.asarray(np.maximum(self.min_typical_score - scores, 0))
