"""The queues that a server runs concurrently, and the assignment of connections to them."""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import numpy as np

from ..protocol.step_data import IntArray
from .connection import Connection
from .episode_queue import NO_EPISODES, EpisodeQueue


def group_episodes_by_queue(
    connections: Iterable[Connection], get_queue: Callable[[Connection], EpisodeQueue | None]
) -> dict[EpisodeQueue, IntArray]:
    """Return the sorted indices of the episodes that are assigned to `connections`, for each queue."""
    episodes: dict[EpisodeQueue, IntArray] = {}
    for connection in connections:
        if queue := get_queue(connection):
            episodes[queue] = np.sort(np.concatenate([episodes.get(queue, NO_EPISODES), connection.assigned_episodes]))
    return episodes


class SubmittedQueues:
    """The queues that were submitted and not yet awaited, oldest first.

    Episode ids and parameter names belong to a queue, so a connection runs episodes of only one queue at a time.
    """

    def __init__(self) -> None:
        self.queues: list[EpisodeQueue] = []
        self._assigned_queues = WeakKeyDictionary[Connection, EpisodeQueue]()

    def has_pending_episodes(self) -> bool:
        return any(queue.unfinished_count for queue in self.queues.copy())  # another thread may change the list

    def select_queue(self, connection: Connection) -> EpisodeQueue | None:
        """Return the queue of `connection`. If it has none, assign it the oldest one with episodes to start."""
        queue = self._assigned_queues.get(connection)
        if queue is None and (queue := self._find_oldest_startable_queue()):
            self._assigned_queues[connection] = queue
        return queue

    def release_connection(self, connection: Connection, queue: EpisodeQueue) -> bool:
        """Unassign the idle `connection` from `queue`, and return whether another queue has episodes for it."""
        self._assigned_queues.pop(connection, None)
        return self._find_oldest_startable_queue() not in (None, queue)

    def remove_all_queues(self) -> None:
        self.queues.clear()
        self._assigned_queues.clear()

    def _find_oldest_startable_queue(self) -> EpisodeQueue | None:
        return next((queue for queue in self.queues if len(queue.queued_episodes) or queue.retry_batches), None)
