"""The server through which a job runs episodes on the simulators of a `Relay`."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgpack

from ..errors import PeerError, ProtocolError
from ..protocol.codec import Codec, HelloMessage
from ..protocol.serialization import STOP_MESSAGE, Message, pack_error_message, unpack_message
from ..protocol.step_data import StepResponse
from .connection import Connection
from .episode_queue import EpisodeQueue
from .leases import Demand
from .relay_protocol import NO_LEASE, Kind, RelayConnection
from .simulator_server import MAX_CONNECTIONS, SimulatorServer
from .transport import Envelope
from .worker import ExitReport, Worker

# A connection that has been held for longer is released when its episodes end, so that the relay can apply priorities.
_LEASE_SECONDS = 0.1
_FINAL_REPLY_PREFIXES = (STOP_MESSAGE, pack_error_message("")[:-1])


class _RelayTransport:
    """A `Transport` whose peer ids are the lease ids of a relay.

    Attributes:
        process_count: The number of simulator processes that are connected to the relay.
        first_hello_data: The hello of the first of them.
        new_leases: For each lease whose hello is being handled, whether it has run an episode, and its worker.
        terminated_tokens: The tokens of the workers that this job has terminated.
    """

    def __init__(self, address: str) -> None:
        self.connection = RelayConnection(address)
        self.endpoint = self.connection.simulator_endpoint
        self.process_count = 0
        self.first_hello_data: bytes | None = None
        self.new_leases: dict[bytes, tuple[bool, Worker | None]] = {}
        self.terminated_tokens: set[str] = set()
        self._unread_messages: deque[tuple[int, bytes, bytes]] = deque()
        self._disconnected_peers: list[bytes] = []

    def receive_message(self, blocking: bool = True) -> Envelope | None:
        if not (blocking or self.has_unread_messages()):
            return None
        message = self._unread_messages.popleft() if self._unread_messages else self.connection.receive_from_relay()
        if message is None:
            return None
        kind, lease_id, payload = message
        if kind in (Kind.TURN, Kind.INVALID_FRAMING):
            return lease_id, payload if kind == Kind.TURN else None
        if kind == Kind.LEASE:
            hello_data, has_run_episode, worker_identity = msgpack.unpackb(payload)
            if worker_identity and worker_identity[0] in self.terminated_tokens:  # the lease was already in transit
                self.connection.send_to_relay(Kind.FINAL_REPLY, lease_id, pack_error_message("the process was dropped"))
                return None
            self.new_leases[lease_id] = has_run_episode, worker_identity and _RemoteWorker(self, *worker_identity)
            return lease_id, hello_data
        if kind == Kind.DISCONNECTED:
            self._disconnected_peers.append(lease_id)
        elif kind == Kind.STATUS:
            self.process_count, self.first_hello_data = msgpack.unpackb(payload)
        elif kind == Kind.FAILURE:
            raise PeerError(payload.decode())
        return None

    def has_unread_messages(self) -> bool:
        return bool(self._unread_messages or self.connection.socket.poll(0))

    def send_message(self, peer_id: bytes, data: bytes) -> None:
        kind = Kind.FINAL_REPLY if data.startswith(_FINAL_REPLY_PREFIXES) else Kind.TURN
        self.connection.send_to_relay(kind, peer_id, data)

    def call_relay(self, kind: Kind, payload: bytes) -> bytes:
        """Send a request, and return the payload of its reply. Other messages are kept for `receive_message`."""
        self.connection.send_to_relay(kind, NO_LEASE, payload)
        while not (message := self.connection.receive_from_relay()) or message[0] != kind:
            if message:
                self._unread_messages.append(message)
        return message[2]

    def pop_disconnected_peers(self) -> list[bytes]:
        disconnected_peers, self._disconnected_peers = self._disconnected_peers, []
        return disconnected_peers

    def close(self) -> None:
        self.connection.close()


class _RemoteWorker(Worker):
    """A proxy for a worker of the relay, with the members that a `SimulatorServer` uses."""

    def __init__(self, transport: _RelayTransport, token: str, name: str) -> None:
        self.token = token
        self.name = name
        self.removal_time = math.inf  # the relay reports the connections of a removed worker as closed
        self._transport = transport
        self._exit_status: int | None = None

    @property
    def voluntary_exit_status(self) -> int | None:
        """The status as of the last call of `build_exit_report`."""
        return self._exit_status

    def terminate_process(self) -> None:
        self._transport.terminated_tokens.add(self.token)
        self._transport.connection.send_to_relay(Kind.TERMINATE, NO_LEASE, self.token.encode())

    def build_exit_report(self, running_description: str, timeout_seconds: float = 0) -> ExitReport:
        request = msgpack.packb((self.token, running_description, timeout_seconds))
        summary, lines, self._exit_status = msgpack.unpackb(self._transport.call_relay(Kind.EXIT_REPORT, request))
        return ExitReport(summary, lines)


class RelayedServer(SimulatorServer):
    """A `SimulatorServer` that leases connections from a relay while it has episodes for them.

    Args:
        address: The relay's `address`.
        worker_count: The most workers that the relay may run, or 0 if simulators are started manually.
        priority: As in `Demand`.
        deadline: As in `SimulatorServer`.
    """

    def __init__(self, address: str, worker_count: int = 0, priority: int = 0, deadline: float | None = None) -> None:
        self._transport = _RelayTransport(address)
        self._priority = priority
        self._demand = Demand(max_worker_count=worker_count or 1)
        self._holds_while_waiting = False
        self._max_capacity = 0
        self._queue: EpisodeQueue | None = None
        self._lease_end_times: dict[bytes, float] = {}
        super().__init__(self._transport, None, deadline)
        self._worker_count = worker_count

    def get_capacity(self) -> tuple[int, int] | None:
        """Return the capacity of all workers. A caller relies on it, so the relay is told that this job may need it."""
        self._holds_while_waiting = True
        return (self._worker_count, self._max_capacity) if self._worker_count and self._max_capacity else None

    def close(self, error_message: str | None = None) -> None:
        self._heartbeat_thread.stop_thread()
        try:
            for connection in self._list_idle_connections():
                self._release_connection(connection)
            super().close(error_message)
        except PeerError:  # the relay has failed or exited, which must not mask the job's own error
            self._transport.close()

    def _run_event_loop(self, should_continue: Callable[[], bool]) -> None:
        with self._heartbeat_thread.pause_callback():
            self._next_check_time = 0.0
            self._update_demand()
            super()._run_event_loop(should_continue)

    def run_episodes(self, queue: EpisodeQueue) -> None:
        with self._heartbeat_thread.pause_callback():
            self._queue = queue
            try:
                super().run_episodes(queue)
            finally:
                self._queue = None
            self._update_demand()

    def _authenticate_peer(self, peer_id: bytes, message: Message) -> Worker | None:
        return self._transport.new_leases[peer_id][1]

    def _accept_connection(self, peer_id: bytes, message: Message) -> Connection:
        try:
            connection = super()._accept_connection(peer_id, message)
        finally:
            has_run_episode, _ = self._transport.new_leases.pop(peer_id)
        connection.has_completed_episode = has_run_episode
        self._max_capacity = max(self._max_capacity, connection.hello.capacity)
        lease_seconds = math.inf if self._requires_all_workers else _LEASE_SECONDS
        self._lease_end_times[peer_id] = time.monotonic() + lease_seconds
        return connection

    def _get_start_limits(self, connection: Connection, response: StepResponse) -> tuple[int | None, int]:
        is_ending = response.running is None and time.monotonic() > self._lease_end_times[connection.peer_id]
        process_count = self._worker_count or self._transport.process_count
        return 0 if is_ending else self.max_running_episodes, process_count

    def _has_spare_simulators(self) -> bool:
        held_count = len({connection.name for connection in self._connections.values()})
        return bool(self._worker_count) or self._transport.process_count > max(held_count, 1)

    def _dispatch_request(self, connection: Connection, response: StepResponse) -> None:
        super()._dispatch_request(connection, response)
        if response.running is None or response.ended is not None:
            self._update_demand()

    def _run_health_checks(self) -> None:
        super()._run_health_checks()
        # Otherwise a job could not prepare its episodes until another job's episode has ended.
        if self._codec is None and (hello_data := self._transport.first_hello_data):
            with suppress(ProtocolError):  # it is reported when the connection is leased
                hello = HelloMessage.from_message(unpack_message(hello_data))
                self._codec, self._max_capacity = Codec(hello.description), hello.capacity
        self._update_demand()

    def _check_connect_timeout(self, idle_seconds: float) -> None:
        """Apply the timeout only while no manually started simulator exists. The relay supervises its workers."""
        if self._worker_count or self._transport.process_count:
            self._last_connected_time = self._now
        else:
            super()._check_connect_timeout(idle_seconds)

    def _list_idle_connections(self) -> list[Connection]:
        return [
            connection
            for connection in self._connections.values()
            if connection.is_awaiting_reply and not len(connection.assigned_episodes)
        ]

    def _count_startable_episodes(self) -> int:
        queues = self._submissions.queues
        if self._queue and not self._submissions.has_pending_episodes():
            queues = [self._queue]
        waiting_count = sum(len(queue.queued_episodes) + len(queue.retry_batches) for queue in queues)
        if self.max_running_episodes is None:
            return waiting_count
        running_count = sum(len(connection.assigned_episodes) for connection in self._connections.values())
        return max(min(waiting_count, self.max_running_episodes - running_count), 0)

    def _update_demand(self) -> None:
        """Tell the relay how many connections this job can use, and release those that are unused or have expired."""
        startable_count = self._count_startable_episodes()
        idle_connections = self._list_idle_connections()
        demand = self._demand._replace(
            connection_count=len(self._connections) - len(idle_connections) + startable_count,
            priority=self._priority,
            holds_while_waiting=self._holds_while_waiting,
        )
        if self._requires_all_workers:
            demand = demand._replace(connection_count=MAX_CONNECTIONS)
        elif self._codec is None:
            demand = demand._replace(connection_count=1)
        if demand != self._demand:
            self._demand = demand
            self._transport.connection.send_to_relay(Kind.DEMAND, NO_LEASE, msgpack.packb(demand))
        # The demand precedes the releases, so that the relay does not return a connection that is no longer needed.
        busy_names = {connection.name for connection in self._connections.values() if len(connection.assigned_episodes)}
        for connection in idle_connections:
            is_expired = time.monotonic() > self._lease_end_times[connection.peer_id]
            if (is_expired and connection.name not in busy_names) or not (
                startable_count or self._requires_all_workers
            ):
                self._release_connection(connection)

    def _release_connection(self, connection: Connection) -> None:
        del self._connections[connection.peer_id]
        del self._lease_end_times[connection.peer_id]
        self._transport.connection.send_to_relay(Kind.RELEASE, connection.peer_id)
