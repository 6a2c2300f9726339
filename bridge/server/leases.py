"""A relay's records of its simulators and jobs, and the policy that matches them."""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .worker import Worker


class Demand(NamedTuple):
    """What a job asks of a relay.

    Attributes:
        connection_count: How many connections the job can use now, including those that it holds.
        priority: A job gets a connection only if the demand of all jobs with a higher priority is met.
        max_worker_count: The most workers that may run at once. The lowest value of any job applies from then on.
        holds_while_waiting: Whether the job may suspend episodes until it gets further connections. Two such jobs
            could deadlock, so they are served one after the other.
    """

    connection_count: int = 0
    priority: int = 0
    max_worker_count: int = 1
    holds_while_waiting: bool = False


@dataclass(eq=False)
class RelayJob:
    """The relay's state for one job.

    Attributes:
        clients: The connections that the job holds, by lease id.
        workers: Each worker that the job has held, by token. The job may ask for its exit report after the lease.
        process_count: The number of simulator processes that the job was last told.
    """

    peer_id: bytes
    demand: Demand = field(default_factory=Demand)
    clients: dict[bytes, "RelayClient"] = field(default_factory=dict)
    workers: dict[str, Worker] = field(default_factory=dict)
    process_count: int = 0


@dataclass(eq=False)
class RelayClient:
    """The relay's state for one connection of a simulator.

    Attributes:
        process_key: A value that all connections of one process share.
        job: The job that holds the connection, under `lease_id`.
        is_in_use: Whether `job` has sent orders, so that episodes may be running.
        has_run_episode: Whether any job has sent orders.
        is_retired: Whether another connection of its worker has ended, so that it gets no further lease.
        wait_start_time: When its pending request arrived, by `time.monotonic`, or None while the simulator is busy.
        heartbeat_time: When the relay last sent it a heartbeat, by the relay's `Stopwatch`.
    """

    peer_id: bytes
    hello_data: bytes
    worker: Worker | None
    process_key: object
    heartbeat_interval_seconds: float = math.inf
    job: RelayJob | None = None
    lease_id: bytes = b""
    is_in_use: bool = False
    has_run_episode: bool = False
    is_retired: bool = False
    wait_start_time: float | None = field(default_factory=time.monotonic)
    heartbeat_time: float = 0.0


def iter_matches(
    jobs: Collection[RelayJob], clients: Collection[RelayClient]
) -> Iterator[tuple[RelayJob, RelayClient]]:
    """Yield each job with a free client for it. The caller must record each lease before taking the next pair.

    Jobs of equal priority get equal shares, so that none is left to finish alone. All connections of a process serve
    one job, because a crash ends them all.
    """
    free_clients = [
        client for client in clients if not (client.job or client.is_retired or client.wait_start_time is None)
    ]
    jobs_by_process = {client.process_key: client.job for client in clients if client.job}
    candidate_jobs = list(jobs)
    while free_clients and (
        candidate_jobs := [job for job in candidate_jobs if len(job.clients) < job.demand.connection_count]
    ):
        job = min(candidate_jobs, key=lambda job: (-job.demand.priority, len(job.clients)))
        usable_clients = (client for client in free_clients if jobs_by_process.get(client.process_key, job) is job)
        if client := min(usable_clients, key=lambda client: client.process_key in jobs_by_process, default=None):
            free_clients.remove(client)
            jobs_by_process[client.process_key] = job
            yield job, client
        else:
            candidate_jobs.remove(job)
