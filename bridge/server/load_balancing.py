"""Distribution of queued episodes among connections."""

import math
from collections.abc import Collection

from ..protocol.step_data import StepRequest, StepResponse
from .connection import Connection
from .coupling import compute_free_capacity
from .episode_queue import EpisodeQueue

# At this batch size, a fast simulator's step takes several times as long as its message.
_MIN_SPLIT_BATCH_SIZE = 200


def build_next_request(
    connection: Connection,
    connections: Collection[Connection],
    queue: EpisodeQueue,
    response: StepResponse,
    max_running_count: int | None,
    min_process_count: int = 0,
) -> StepRequest | None:
    """Pass `response` to `queue`, and return the next request for `connection`, or None if there is no work for it.

    `connections` are all that may share `queue`, and together run at most `max_running_count` episodes. Lost episodes
    take precedence, and wait for an idle process: a crash ends all connections of a process, so it could not be
    attributed to an episode otherwise. Episodes are divided among at least `min_process_count` processes.
    """
    is_retry_due = response.running is None and bool(queue.retry_batches)
    free_capacity = 0
    if len(queue.queued_episodes) and not is_retry_due:
        free_capacity = compute_free_capacity(connection.hello.capacity, response)
        if free_capacity and any(sibling.is_retrying for sibling in connection.select_siblings(connections)):
            free_capacity = 0
        elif free_capacity > 1:
            free_capacity = min(
                free_capacity, _compute_episode_quota(connection, connections, queue, min_process_count)
            )
        free_capacity = _limit_start_count(free_capacity, connections, max_running_count)
    request = queue.process_response(response, free_capacity)
    if (
        is_retry_due
        and not any(len(sibling.assigned_episodes) for sibling in connection.select_siblings(connections))
        and (retry_capacity := _limit_start_count(connection.hello.capacity, connections, max_running_count)) > 0
    ):
        connection.is_retrying = True
        return queue.build_retry_request(retry_capacity)
    return request


def _limit_start_count(start_count: int, connections: Collection[Connection], max_running_count: int | None) -> int:
    if max_running_count is None or start_count <= 0:
        return start_count
    return min(start_count, max_running_count - sum(len(connection.assigned_episodes) for connection in connections))


def _compute_episode_quota(
    connection: Connection, connections: Collection[Connection], queue: EpisodeQueue, min_process_count: int
) -> int:
    """Return how many more episodes of `queue` may be assigned to `connection`.

    Each process gets an equal quota. A large quota is split among the connections of the process, so that the learner
    computes parameters for one batch while another is simulated.
    """
    process_connections = connection.select_siblings(connections)
    process_count = max(len({candidate.name for candidate in connections}), min_process_count)
    process_quota = connection_quota = math.ceil(queue.unfinished_count / process_count)
    if process_quota >= 2 * _MIN_SPLIT_BATCH_SIZE:
        connection_quota = math.ceil(process_quota / len(process_connections))
    process_assigned_count = sum(len(sibling.assigned_episodes) for sibling in process_connections)
    return min(connection_quota - len(connection.assigned_episodes), process_quota - process_assigned_count)
