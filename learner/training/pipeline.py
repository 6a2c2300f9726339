"""A fixed window of episodes in flight, so that simulators keep running while a method fits its model."""

import math
from collections import deque

from ..policies import Policy
from ..rollout.episode_runner import PendingBatch
from .arena import Arena
from .episodes import EpisodeResults


class EpisodePipeline[ContextT]:
    """Recorded training batches that are consumed in submission order, so that results do not depend on timing.

    Attributes:
        window_size: The limit on `pending_count`, which a single batch may exceed.
        pending_count: The number of episodes that were submitted and not yet consumed.
    """

    def __init__(self, window_size: int) -> None:
        self.window_size = window_size
        self.pending_count = 0
        self._batches = deque[tuple[PendingBatch[EpisodeResults], ContextT]]()

    def has_capacity(self, episode_count: int, max_pending_count: float = math.inf) -> bool:
        return not self._batches or self.pending_count + episode_count <= min(self.window_size, max_pending_count)

    def submit_batch(self, arena: Arena, population: Policy, episode_count: int, context: ContextT) -> None:
        """Start one new episode for each of the `episode_count` members of `population`."""
        if self.window_size:
            batch = arena.submit_episodes(population, episode_count, range(episode_count), record=True)
        else:
            results = arena.play(population, episode_count, range(episode_count), record=True)
            batch = PendingBatch(lambda: results)
        self._batches.append((batch, context))
        self.pending_count += episode_count

    def consume_oldest_batch(self) -> tuple[EpisodeResults, ContextT]:
        """Wait for the oldest batch, and return its results and the `context` that it was submitted with."""
        batch, context = self._batches.popleft()
        results = batch.wait_for_result()
        self.pending_count -= len(results.score)
        return results, context
