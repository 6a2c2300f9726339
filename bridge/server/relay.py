"""A relay that shares one set of simulators among the jobs of a study.

Each job is a separate process. The relay binds the simulators' endpoint for the whole study, leases each connection to
a job that has episodes waiting, and forwards the messages of both. The job validates them and handles failures, as if
the simulator were its own: see `RelayedServer`.
"""

import itertools
import logging
import math
import secrets
import time
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Protocol

import msgpack
import zmq

from ..errors import ProtocolError, TurnlinkError
from ..protocol.serialization import STOP_MESSAGE, pack_error_message, unpack_message
from ..protocol.sockets import POLL_INTERVAL_MS, resolve_timeout_seconds
from ..protocol.stopwatch import Stopwatch
from .handshake import authenticate_hello, has_valid_token, parse_hello_deadline
from .leases import Demand, RelayClient, RelayJob, iter_matches
from .listener import Listener
from .relay_protocol import HEADER, NO_LEASE, Kind
from .shutdown import send_final_replies
from .simulator_server import EPHEMERAL_LOCAL_ENDPOINT
from .transport import HEARTBEAT_MESSAGE
from .worker import LaunchConfig
from .worker_pool import WorkerPool

logger = logging.getLogger(__name__)

# How long simulators have to exit between episodes, and when the study is interrupted during one.
_STOP_TIMEOUT_SECONDS = 5.0
_INTERRUPT_TIMEOUT_SECONDS = 0.2
# Unused workers are stopped after this time, because another command may be waiting for their lock or licence.
_IDLE_TIMEOUT_SECONDS = 30.0


class Launcher(Protocol):
    """The source of the workers of a relay."""

    def open_session(self, worker_count: int) -> AbstractContextManager[LaunchConfig]:
        """Return a context manager within which up to `worker_count` workers may run."""

    def poll_source_changes(self) -> bool:
        """Return whether the workers of the open session may be running outdated code or data."""


class Relay:
    """Accepts simulators on `endpoint` and jobs on `address`.

    Args:
        endpoint: The endpoint to bind for simulators.
        keys_directory: The CURVE keys of that endpoint.
        launcher: Provides workers, which start when jobs first need them. If None, simulators are started manually.
        deadline: As in `SimulatorServer`.
    """

    def __init__(
        self,
        endpoint: str = EPHEMERAL_LOCAL_ENDPOINT,
        keys_directory: Path | None = None,
        launcher: Launcher | None = None,
        deadline: float | None = None,
    ) -> None:
        self._launcher = launcher
        self._deadline = resolve_timeout_seconds(deadline)
        self._token = secrets.token_hex(16)
        self._worker_pool: WorkerPool | None = None
        self._simulator_listener = Listener(
            endpoint, keys_directory, lambda data: has_valid_token(data, self._worker_pool)
        )
        # A limit of 0 means unlimited. The queue is still bounded, at one request per client.
        self._job_listener = Listener(EPHEMERAL_LOCAL_ENDPOINT, None, self._is_job_token, max_queued_replies=0)
        self.endpoint = self._simulator_listener.endpoint
        self.address = f"{self._job_listener.endpoint} {self._token} {self.endpoint}"
        self._poll_items = [(self._simulator_listener.socket, zmq.POLLIN), (self._job_listener.socket, zmq.POLLIN)]
        self._clients: dict[bytes, RelayClient] = {}
        self._final_replies: dict[bytes, bytes] = {}  # repeated for any further request of a dropped client
        self._jobs: dict[bytes, RelayJob] = {}
        self._pausing_jobs: list[RelayJob] = []
        self._holding_jobs: list[RelayJob] = []  # those with `holds_while_waiting`, of which the first is served
        self._lease_numbers = itertools.count(1)
        self._session = ExitStack()
        self._max_worker_count: int | None = None
        self._is_pause_confirmed = False
        self._is_restart_due = False
        self._stopwatch = Stopwatch()
        self._last_active_time = 0.0  # stopwatch time
        self._next_check_time = 0.0

    def forward_messages(self) -> None:
        """Wait up to `POLL_INTERVAL_MS`, forward at most one message in each direction, and check the connections."""
        ready_sockets = dict(zmq.zmq_poll(self._poll_items, POLL_INTERVAL_MS))
        # A listener reports a disconnect promptly only after a read has found its socket empty.
        is_check_due = time.monotonic() > self._next_check_time
        if (is_check_due or self._simulator_listener.socket in ready_sockets) and (
            envelope := self._simulator_listener.receive_message(blocking=False)
        ):
            self._handle_client_message(*envelope)
        if self._job_listener.socket in ready_sockets:
            self._read_job_message()
        if is_check_due:
            self._next_check_time = time.monotonic() + POLL_INTERVAL_MS / 1000
            now = self._stopwatch.get_elapsed_seconds()
            self._check_connections(now)
            self._supervise_workers(now)
            self._grant_leases()

    def _handle_client_message(self, peer_id: bytes, data: bytes | memoryview | None) -> None:
        if (client := self._clients.get(peer_id)) is None:
            self._accept_client(peer_id, data)
        elif client.wait_start_time is not None:
            self._drop_client(client, "a request was sent before the previous reply arrived")
        else:
            client.wait_start_time = time.monotonic()
            if client.job:
                kind = Kind.INVALID_FRAMING if data is None else Kind.TURN
                self._send_to_job(client.job, kind, client.lease_id, data or b"")

    def _accept_client(self, peer_id: bytes, data: bytes | memoryview | None) -> None:
        """Authenticate a new peer. Each job that it serves validates the rest of its hello."""
        if peer_id in self._final_replies or (self._launcher and not self._worker_pool):
            self._simulator_listener.send_message(peer_id, self._final_replies.get(peer_id, STOP_MESSAGE))
            return
        try:
            if data is None:
                raise ProtocolError("invalid message framing; expected one frame, sent from a REQ socket")
            message = unpack_message(data)
            worker = authenticate_hello(message, self._worker_pool)
        except ProtocolError as error:
            self._simulator_listener.send_message(peer_id, pack_error_message(str(error)))
            logger.warning("a connection was refused: %s", error)
            return
        if worker:
            worker.has_connected = True
        process_key = worker or str(message.get("process") or peer_id)
        heartbeat_interval_seconds = (parse_hello_deadline(data) or math.inf) / 2
        self._clients[peer_id] = RelayClient(peer_id, bytes(data), worker, process_key, heartbeat_interval_seconds)
        self._grant_leases()

    def _is_job_token(self, data: bytes | memoryview) -> bool:
        return secrets.compare_digest(data, self._token.encode())

    def _read_job_message(self) -> bool:
        """Handle one unread message of a job, and return whether there was one."""
        if envelope := self._job_listener.receive_message(blocking=False):
            self._handle_job_message(envelope[0], bytes(envelope[1] or b""))
        return envelope is not None

    def _handle_job_message(self, peer_id: bytes, data: bytes) -> None:
        if (job := self._jobs.get(peer_id)) is None:
            if self._is_job_token(data):
                self._jobs[peer_id] = RelayJob(peer_id)
                # The job tracks the simulator's files from now on, but the workers have read them earlier.
                if self._launcher and self._worker_pool and self._launcher.poll_source_changes():
                    self._is_restart_due = True
            return
        kind, lease_id = HEADER.unpack_from(data)
        payload = data[HEADER.size :]
        if lease_id == NO_LEASE:
            self._handle_job_request(job, kind, payload)
        elif (client := job.clients.get(lease_id)) is None:  # the client has disconnected in the meantime
            return
        elif kind == Kind.TURN:
            client.wait_start_time = None
            client.is_in_use = client.has_run_episode = True
            if client.worker:
                client.worker.has_started_episode = True
            self._simulator_listener.send_message(client.peer_id, payload)
            return
        elif kind == Kind.RELEASE or (payload == STOP_MESSAGE and not client.is_in_use):
            self._end_lease(client)
        else:
            self._remove_client(client, payload)
        self._grant_leases()

    def _handle_job_request(self, job: RelayJob, kind: int, payload: bytes) -> None:
        """Handle a message of `job` that belongs to no lease."""
        if kind == Kind.DEMAND:
            job.demand = Demand(*msgpack.unpackb(payload))
            if job.demand.holds_while_waiting and job not in self._holding_jobs:
                self._holding_jobs.append(job)
            if job.demand.max_worker_count < (self._max_worker_count or math.inf):
                self._max_worker_count = job.demand.max_worker_count
                self._is_restart_due = self._worker_pool is not None
        elif kind == Kind.PAUSE:
            self._pausing_jobs.append(job)
        elif kind == Kind.TERMINATE:
            job.workers[payload.decode()].terminate_process()
        else:
            token, *arguments = msgpack.unpackb(payload)
            report = job.workers[token].build_exit_report(*arguments)
            result = report.summary, report.output_lines, job.workers[token].voluntary_exit_status
            self._send_to_job(job, Kind.EXIT_REPORT, NO_LEASE, msgpack.packb(result, unicode_errors="replace"))

    def _send_to_job(self, job: RelayJob, kind: Kind, lease_id: bytes, payload: bytes | memoryview = b"") -> None:
        self._job_listener.send_message(job.peer_id, HEADER.pack(kind, lease_id) + payload)

    def _list_served_jobs(self) -> list[RelayJob]:
        """Return the jobs that may get further connections."""
        if self._pausing_jobs or self._is_restart_due:
            return [job for job in self._holding_jobs[:1] if job.clients]
        return [job for job in self._jobs.values() if job not in self._holding_jobs[1:]]

    def _grant_leases(self) -> None:
        process_count = len({client.process_key for client in self._clients.values()})
        for job in self._jobs.values():
            if job.process_count != process_count:
                job.process_count = process_count
                hello_data = next((client.hello_data for client in self._clients.values()), None)
                self._send_to_job(job, Kind.STATUS, NO_LEASE, msgpack.packb((process_count, hello_data)))
        for job, client in iter_matches(self._list_served_jobs(), self._clients.values()):
            client.job = job
            client.lease_id = next(self._lease_numbers).to_bytes(len(NO_LEASE), "little")
            job.clients[client.lease_id] = client
            if worker := client.worker:
                job.workers[worker.token] = worker
            lease = client.hello_data, client.has_run_episode, worker and (worker.token, worker.name)
            self._send_to_job(job, Kind.LEASE, client.lease_id, msgpack.packb(lease, unicode_errors="replace"))

    def _end_lease(self, client: RelayClient) -> None:
        if client.job:
            del client.job.clients[client.lease_id]
        client.job = None
        client.is_in_use = False

    def _remove_client(self, client: RelayClient, final_reply: bytes) -> None:
        self._end_lease(client)
        del self._clients[client.peer_id]
        for sibling in self._clients.values():  # their process is failing too, and would lose any new episode
            sibling.is_retired |= client.worker is not None and sibling.worker is client.worker
        self._final_replies[client.peer_id] = final_reply
        self._simulator_listener.send_message(client.peer_id, final_reply)

    def _drop_client(self, client: RelayClient, error_message: str) -> None:
        """Remove `client`, and report the loss to the job that holds it."""
        if client.job:
            self._send_to_job(client.job, Kind.DISCONNECTED, client.lease_id)
        self._remove_client(client, pack_error_message(error_message))

    def _check_connections(self, now: float) -> None:
        """Remove the clients and jobs that have disconnected, and send heartbeats to free clients."""
        disconnected_peers = self._simulator_listener.pop_disconnected_peers()
        for client in list(self._clients.values()):
            if client.peer_id in disconnected_peers or (client.worker and client.worker.is_grace_period_over(now)):
                self._drop_client(client, "the connection was lost")
            elif client.job:
                continue
            elif client.is_retired:
                self._drop_client(client, "another connection of this process was lost")
            elif client.wait_start_time is None:
                if now - client.heartbeat_time > self._deadline:
                    self._drop_client(client, "the deadline was exceeded")
            elif time.monotonic() - client.wait_start_time > client.heartbeat_interval_seconds:
                client.wait_start_time = None
                client.heartbeat_time = now
                self._simulator_listener.send_message(client.peer_id, HEARTBEAT_MESSAGE)
        for peer_id in disconnected_peers:
            self._final_replies.pop(peer_id, None)
        # A job releases its connections just before it exits. Unread releases would make them look abandoned.
        while self._read_job_message():
            pass
        for peer_id in self._jobs.keys() & self._job_listener.pop_disconnected_peers():
            self._remove_job(self._jobs.pop(peer_id))

    def _remove_job(self, job: RelayJob) -> None:
        for client in list(job.clients.values()):
            if client.is_in_use:
                self._remove_client(client, pack_error_message("a job of the study exited unexpectedly"))
            else:
                self._end_lease(client)
        if job in self._pausing_jobs[:1]:
            self._is_pause_confirmed = False
        for queue in (self._pausing_jobs, self._holding_jobs):
            if job in queue:
                queue.remove(job)

    def _supervise_workers(self, now: float) -> None:
        """Stop the workers if that is due, or else launch as many as the jobs can use, and replace failed ones."""
        is_any_leased = any(job.clients for job in self._jobs.values())
        demand_count = sum(job.demand.connection_count for job in self._list_served_jobs())
        if is_any_leased or demand_count or (self._jobs and self._max_worker_count != 1):
            self._last_active_time = now
        is_idle = now - self._last_active_time > _IDLE_TIMEOUT_SECONDS
        if not is_any_leased and (self._pausing_jobs or self._is_restart_due or is_idle):
            self._stop_workers()
            if self._pausing_jobs and not self._is_pause_confirmed:
                self._is_pause_confirmed = True
                self._send_to_job(self._pausing_jobs[0], Kind.PAUSE, NO_LEASE)
            return
        try:
            if self._launcher and self._max_worker_count and demand_count and not self._worker_pool:
                launch_config = self._session.enter_context(self._launcher.open_session(self._max_worker_count))
                self._worker_pool = WorkerPool(launch_config, self.endpoint, self._deadline)
                self._worker_pool.worker_count = 0
            if worker_pool := self._worker_pool:
                worker_pool.worker_count = max(worker_pool.worker_count, min(demand_count, self._max_worker_count or 0))
                connected_workers = {client.worker for client in self._clients.values() if client.worker}
                worker_pool.supervise_workers(now, connected_workers)
        except (TurnlinkError, OSError) as error:
            for job in self._jobs.values():
                if job.demand.connection_count:
                    job.demand = job.demand._replace(connection_count=0)
                    self._send_to_job(job, Kind.FAILURE, NO_LEASE, str(error).encode(errors="replace"))
            self._stop_workers()

    def _stop_workers(self) -> None:
        if self._worker_pool:
            self._stop_simulators()
        self._is_restart_due = False

    def _stop_simulators(self) -> None:
        """Send `stop` to all simulators, and wait until the workers among them have exited."""
        clients = list(self._clients.values())
        is_interrupted = any(client.is_in_use for client in clients)
        timeout_seconds = _INTERRUPT_TIMEOUT_SECONDS if is_interrupted else _STOP_TIMEOUT_SECONDS
        waiting_peers = {client.peer_id for client in clients if client.wait_start_time is not None}
        busy_peers = self._clients.keys() - waiting_peers
        send_final_replies(self._simulator_listener, waiting_peers, busy_peers, lambda _: STOP_MESSAGE, timeout_seconds)
        for client in clients:
            self._end_lease(client)
        self._clients.clear()
        with self._session:
            if worker_pool := self._worker_pool:
                self._worker_pool = None
                worker_pool.close(timeout_seconds)
        # A worker that was still starting may have sent its hello in the meantime.
        send_final_replies(self._simulator_listener, (), (), lambda _: STOP_MESSAGE, timeout_seconds)

    def close(self) -> None:
        """Stop the simulators, and close the sockets."""
        self._stop_simulators()
        self._simulator_listener.close()
        self._job_listener.close()
