"""The server that runs episodes on any number of simulator processes. connection.py lists their states."""

import logging
import os
import reprlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ..errors import PeerError, ProtocolError, TurnlinkError
from ..protocol.codec import Codec, HelloMessage
from ..protocol.description import Description
from ..protocol.serialization import STOP_MESSAGE, Message, pack_error_message, pack_message, unpack_message
from ..protocol.sockets import POLL_INTERVAL_MS, resolve_timeout_seconds
from ..protocol.step_data import IntArray, StepRequest, StepResponse
from ..protocol.stopwatch import Stopwatch
from .connection import Connection
from .coupling import Coupling
from .episode_queue import EpisodeQueue
from .handshake import authenticate_hello, has_valid_token
from .heartbeat import HeartbeatThread
from .listener import Listener
from .load_balancing import build_next_request
from .retry_policy import EpisodeLoss, LossReason, RetryPolicy
from .shutdown import send_final_replies
from .submitted_queues import SubmittedQueues, group_episodes_by_queue
from .transport import Envelope, Transport
from .worker import ExitReport, LaunchConfig, Worker, fork_worker
from .worker_pool import WorkerPool

logger = logging.getLogger(__name__)

EPHEMERAL_LOCAL_ENDPOINT = "tcp://127.0.0.1:*"
MAX_CONNECTIONS = 1024

_INITIAL_IDLE_LOG_SECONDS = 10.0  # a longer wait for a simulator is logged, and the threshold then doubles
# How long simulators have to exit after a `stop` reply, and after an `error` reply.
_STOP_TIMEOUT_SECONDS = 5.0
_ERROR_STOP_TIMEOUT_SECONDS = 0.2
# These limits keep a continuous stream of requests from blocking the learner, or the restart of a worker.
_MAX_IDLE_SERVICE_SECONDS = 0.05
_MAX_SUPERVISION_DELAY_SECONDS = 1.0
_LOSS_REASONS_BY_RULE = {"ends": LossReason.HUNG, "runs": LossReason.CRASHED}


class SimulatorServer(Coupling):
    """A coupling to simulators in other processes. Episodes that are lost with a simulator are run again.

    Args:
        endpoint: The ZeroMQ endpoint to bind, or an open transport.
        launch_config: How to launch the simulators. If None, the server waits for manually started ones.
        deadline: The timeout for each simulator message, in seconds. Defaults to TURNLINK_DEADLINE, or else 600.
        keys_directory: The learner's CURVE keys, which are required unless `endpoint` is local.
        inspect_message: Called with each received message. If given, the server raises on the first protocol
            violation or crash instead of recovering.

    Attributes:
        endpoint: The bound endpoint, with any wildcard port resolved.
        shutdown_errors: After `close`, a message for each launched simulator that did not exit cleanly.
    """

    def __init__(
        self,
        endpoint: str | Transport = EPHEMERAL_LOCAL_ENDPOINT,
        launch_config: LaunchConfig | None = None,
        deadline: float | None = None,
        keys_directory: Path | None = None,
        inspect_message: Callable[[Message, Description], None] | None = None,
    ) -> None:
        self._deadline = resolve_timeout_seconds(deadline)
        self._inspect_message = inspect_message
        self._is_strict = inspect_message is not None  # whether a failure raises
        self._requires_all_workers = False
        self._worker_count = launch_config.worker_count if launch_config else 0
        self.shutdown_errors: list[str] = []
        forked_worker = None
        self._listener: Transport
        if isinstance(endpoint, str):
            with fork_worker(launch_config, endpoint, self._deadline) as forked_worker:
                self._listener = Listener(
                    endpoint, keys_directory, lambda data: has_valid_token(data, self._worker_pool)
                )
        else:
            self._listener = endpoint
        self.endpoint = self._listener.endpoint
        self._worker_pool: WorkerPool | None = None
        if launch_config:
            self._worker_pool = WorkerPool(launch_config, self.endpoint, self._deadline, forked_worker)
        self._connections: dict[bytes, Connection] = {}
        self._dropped_peer_replies: dict[bytes, bytes] = {}  # the error reply for each dropped peer
        self._codec: Codec | None = None
        self._submissions = SubmittedQueues()
        self._get_queue: Callable[[Connection], EpisodeQueue | None] = self._submissions.select_queue
        self._retry_policy = RetryPolicy()
        self._last_loss_text = ""
        self._is_serving = False
        self._accepted_count = 0
        self._owner_pid = os.getpid()
        self._stopwatch = Stopwatch()
        self._now = 0.0  # stopwatch time
        self._last_connected_time = 0.0  # stopwatch time
        self._idle_log_threshold_seconds = _INITIAL_IDLE_LOG_SECONDS
        self._next_check_time = 0.0
        self._supervision_due_time = _MAX_SUPERVISION_DELAY_SECONDS  # stopwatch time
        self._deferred_messages: deque[Envelope] = deque()
        self._heartbeat_thread = HeartbeatThread(
            self._service_idle_connections, self._service_submitted_queues, self._submissions.has_pending_episodes
        )
        try:
            if self._worker_pool:
                with self._heartbeat_thread.pause_callback():
                    self._worker_pool.supervise_workers(self._now, set())
        except BaseException:
            self.close()
            raise

    @property
    def description(self) -> Description:
        if self._codec is None:
            self._run_event_loop(lambda: self._codec is None)
        assert self._codec
        return self._codec.description

    def get_capacity(self) -> tuple[int, int] | None:
        capacities = [connection.hello.capacity for connection in list(self._connections.values())]
        return (self._worker_count, max(capacities)) if self._worker_count and capacities else None

    @contextmanager
    def require_all_workers(self, timeout_seconds: float) -> Iterator[None]:
        """Wait until every worker is connected. Within the block, a worker's failure raises instead of being retried.

        Raises:
            PeerError: If a worker fails to start, or has not connected after `timeout_seconds`.
        """
        end_time = time.monotonic() + timeout_seconds

        def count_missing_workers() -> int:
            return self._worker_count - len({connection.name for connection in self._connections.values()})

        with self._heartbeat_thread.pause_callback():
            self._is_strict = self._requires_all_workers = True
            try:
                self._run_event_loop(lambda: count_missing_workers() > 0 and time.monotonic() < end_time)
                if missing_count := count_missing_workers():
                    if self._worker_pool:  # they would otherwise take the licence that a stopped worker releases
                        self._worker_pool.terminate_starting_workers()
                    raise PeerError(f"{missing_count} worker(s) had not connected after {timeout_seconds:.0f} s")
                yield
            finally:
                self._is_strict = self._inspect_message is not None
                self._requires_all_workers = False

    def run_episodes(self, queue: EpisodeQueue) -> None:
        with self._heartbeat_thread.pause_callback():
            if queue in self._submissions.queues:
                self._run_event_loop(queue.has_pending_episodes)
                self._submissions.queues.remove(queue)
                return
            if self._submissions.queues:
                self._run_event_loop(self._submissions.has_pending_episodes)
            self._get_queue = lambda connection: queue
            try:
                self._run_event_loop(queue.has_pending_episodes)
            finally:
                self._get_queue = self._submissions.select_queue

    def submit_episodes(self, queue: EpisodeQueue) -> None:
        with self._heartbeat_thread.pause_callback():
            self._submissions.queues.append(queue)
            self._run_event_loop(lambda: False)  # starts episodes on the waiting connections
        self._heartbeat_thread.wake_thread()

    def pause_submissions(self) -> AbstractContextManager[None]:
        return self._heartbeat_thread.pause_callback()

    def cancel_submissions(self) -> None:
        with self._heartbeat_thread.pause_callback(discard_error=True):
            self._submissions.remove_all_queues()

    def serve_forever(self, create_queue: Callable[[Description], EpisodeQueue]) -> NoReturn:
        """Run episodes until interrupted, with a separate queue for each connection.

        `create_queue` is called with a connection's description whenever that connection needs a new queue, so the
        simulators may have different descriptions.
        """
        queues: dict[Connection, EpisodeQueue] = {}

        def get_queue(connection: Connection) -> EpisodeQueue:
            if connection not in queues or not queues[connection].unfinished_count:
                for closed_connection in queues.keys() - self._connections.values():
                    del queues[closed_connection]
                try:
                    queues[connection] = create_queue(connection.hello.description)
                except TurnlinkError as error:
                    raise ProtocolError(str(error), "description") from error
            return queues[connection]

        self._heartbeat_thread.stop_thread()
        self._get_queue = get_queue
        self._is_serving = True
        while True:
            self._run_event_loop(lambda: True)

    def close(self, error_message: str | None = None) -> None:
        if os.getpid() != self._owner_pid:  # a forked child must not stop the parent's simulators
            return
        self._heartbeat_thread.stop_thread()
        final_reply = STOP_MESSAGE if error_message is None else pack_error_message(error_message)
        timeout_seconds = _STOP_TIMEOUT_SECONDS if error_message is None else _ERROR_STOP_TIMEOUT_SECONDS
        waiting_peers = {peer_id for peer_id, connection in self._connections.items() if connection.is_awaiting_reply}
        waiting_peers.update(peer_id for peer_id, _ in self._deferred_messages)
        send_final_replies(
            self._listener,
            waiting_peers,
            busy_peer_ids=self._connections.keys() - waiting_peers,
            get_reply=lambda peer_id: self._dropped_peer_replies.get(peer_id, final_reply),
            timeout_seconds=timeout_seconds,
        )
        if self._worker_pool:
            self.shutdown_errors = self._worker_pool.close(timeout_seconds)
        self._listener.close()

    def _run_event_loop(self, should_continue: Callable[[], bool]) -> None:
        """Handle requests and run periodic health checks while `should_continue()` is true."""
        with self._heartbeat_thread.pause_callback():
            self._now = self._last_connected_time = self._stopwatch.get_elapsed_seconds()
            self._dispatch_to_waiting_connections()
            while self._deferred_messages and should_continue():
                self._handle_message(*self._deferred_messages.popleft())
            receive_message = self._listener.receive_message
            monotonic = time.monotonic
            while should_continue():
                if envelope := receive_message():
                    self._handle_message(*envelope)
                if monotonic() > self._next_check_time and should_continue():
                    self._run_health_checks()

    def _service_submitted_queues(self) -> None:
        """Handle the unread requests, and run any due health check, while the learner is busy."""
        while self._submissions.queues and not self._heartbeat_thread.is_pause_requested:
            if envelope := self._listener.receive_message(blocking=False):
                self._handle_message(*envelope)
            if time.monotonic() > self._next_check_time:
                self._run_health_checks()
            if not envelope:
                return

    def _service_idle_connections(self) -> None:
        """Send heartbeats to idle simulators while the learner is busy. Defer messages that report episodes."""
        if self._inspect_message:
            return
        end_time = time.monotonic() + _MAX_IDLE_SERVICE_SECONDS
        while time.monotonic() < end_time and self._listener.has_unread_messages():
            if not (envelope := self._listener.receive_message(blocking=False)):
                continue
            connection = self._connections.get(envelope[0])
            if not (connection and len(connection.assigned_episodes)):
                self._handle_message(*envelope)
            elif all(peer_id != connection.peer_id for peer_id, _ in self._deferred_messages):  # ignore duplicates
                self._deferred_messages.append(envelope)
        for connection in self._connections.values():
            if connection.is_awaiting_reply:
                self._send_heartbeat_if_due(connection)

    def _handle_message(self, peer_id: bytes, data: bytes | memoryview | None) -> None:
        """Validate the request `data` from `peer_id`, and reply if there is work. Handle any `ProtocolError`."""
        connection = self._connections.get(peer_id)
        if connection is None and peer_id in self._dropped_peer_replies:
            self._listener.send_message(peer_id, self._dropped_peer_replies[peer_id])
            return
        try:
            if data is None:
                raise ProtocolError("invalid message framing; expected one frame, sent from a REQ socket")
            message = unpack_message(data)
            if connection is not None and not connection.is_awaiting_reply and message["type"] == "turn":
                if self._inspect_message:
                    self._inspect_message(message, connection.hello.description)
                response = connection.codec.decode_response(message)
                connection.record_response(response)
            elif message["type"] == "error":
                raise ProtocolError(f"the simulator reported an error: {str(message.get('message'))[:2000]}", "runs")
            elif connection is None:
                connection = self._accept_connection(peer_id, message)
                response = StepResponse()
                if self._inspect_message:
                    self._inspect_message(message, connection.hello.description)
            else:
                message_type = reprlib.repr(message["type"])
                raise ProtocolError(
                    f"expected one 'turn' message after each reply, not a message of type {message_type}"
                )
            self._dispatch_request(connection, response)
            if connection.is_awaiting_reply:
                connection.wait_start_time = time.monotonic()
        except ProtocolError as error:
            self._handle_protocol_error(peer_id, error)

    def _authenticate_peer(self, peer_id: bytes, message: Message) -> Worker | None:
        return authenticate_hello(message, self._worker_pool)

    def _has_spare_simulators(self) -> bool:
        """Return whether losing all current connections leaves a way to continue, other than a manual start."""
        return self._worker_pool is not None or self._is_serving

    def _get_start_limits(self, connection: Connection, response: StepResponse) -> tuple[int | None, int]:
        """Return the arguments `max_running_count` and `min_process_count` of `build_next_request`."""
        return self.max_running_episodes, 0

    def _accept_connection(self, peer_id: bytes, message: Message) -> Connection:
        """Validate the hello `message`, and register `peer_id`. An invalid hello from a worker raises `PeerError`."""
        worker = self._authenticate_peer(peer_id, message)
        if len(self._connections) >= MAX_CONNECTIONS:
            raise ProtocolError(f"the learner has reached its limit of {MAX_CONNECTIONS} connections", "size")
        try:
            hello = HelloMessage.from_message(message)
            if self._codec is None or self._is_serving:
                self._codec = Codec(hello.description)
            elif differing_keys := self._codec.description.find_differing_keys(hello.description):
                raise ProtocolError(
                    f"description.{differing_keys[0]} differs from that of the first simulator", "description"
                )
        except ProtocolError as error:
            if worker is None:
                raise
            self._listener.send_message(peer_id, pack_error_message(str(error)))
            raise PeerError(f"{worker.name} was refused: {error}") from error
        if worker:
            worker.has_connected = True
        self._accepted_count += 1
        connection = self._connections[peer_id] = Connection(peer_id, hello, self._codec, worker, self._accepted_count)
        return connection

    def _dispatch_request(self, connection: Connection, response: StepResponse) -> None:
        """Pass `response` to the queue, and send the next request to the waiting `connection` if there is work."""
        if (queue := self._get_queue(connection)) is None:
            return
        if response.ended is not None:
            self._retry_policy.record_completion(len(queue.losses.get(int(response.ended.episode[0]), ())))
        connections = [connection] if self._is_serving else self._connections.values()
        if request := build_next_request(
            connection, connections, queue, response, *self._get_start_limits(connection, response)
        ):
            self._send_request(connection, request)
        elif self._is_serving or (response.running is None and self._submissions.release_connection(connection, queue)):
            self._dispatch_request(connection, StepResponse())  # `_get_queue` provides the next queue
        else:
            connection.deferred_state = response.running

    def _send_request(self, connection: Connection, request: StepRequest) -> None:
        connection.record_request(request, self._now)
        message = connection.codec.encode_request(request, connection.hello.binary)
        self._listener.send_message(connection.peer_id, pack_message(message))

    def _dispatch_to_waiting_connections(self) -> None:
        for connection in list(self._connections.values()):
            if connection.is_awaiting_reply and connection.peer_id in self._connections:
                try:
                    self._dispatch_request(connection, StepResponse(connection.deferred_state))
                except ProtocolError as error:
                    self._handle_protocol_error(connection.peer_id, error)

    def _handle_protocol_error(self, peer_id: bytes, error: ProtocolError) -> None:
        if (connection := self._connections.get(peer_id)) is None or self._is_strict:
            self._listener.send_message(peer_id, pack_error_message(str(error)))
            if self._is_strict:
                raise error
            logger.warning("a connection was refused: %s", error)
        else:
            reason = _LOSS_REASONS_BY_RULE.get(error.rule, LossReason.INVALID_MESSAGE)
            self._drop_connection(connection, reason, ExitReport(f"{connection.name} was dropped: {error}"), str(error))

    def _drop_connection(
        self, connection: Connection, reason: LossReason, exit_report: ExitReport, peer_message: str
    ) -> None:
        """Remove `connection`, send it the error `peer_message`, requeue its episodes and terminate a failed worker."""
        is_failure = reason is not LossReason.CLEAN_EXIT
        dropped_connections = [connection]
        if is_failure and (connection.worker or reason is LossReason.HUNG):
            dropped_connections = connection.select_siblings(self._connections.values())
        for dropped_connection in dropped_connections:
            del self._connections[dropped_connection.peer_id]
            reply = self._dropped_peer_replies[dropped_connection.peer_id] = pack_error_message(peer_message)
            self._listener.send_message(dropped_connection.peer_id, reply)
        if connection.worker and is_failure:
            connection.worker.terminate_process()
        busy_connections = [dropped for dropped in dropped_connections if len(dropped.assigned_episodes)]
        lost_episodes = {} if self._is_serving else group_episodes_by_queue(busy_connections, self._get_queue)
        if lost_episodes and self._is_strict and is_failure:
            raise PeerError(str(exit_report))
        for queue, episodes in lost_episodes.items():
            is_turn_repeatable = connection.hello.description.seeded and reason is not LossReason.INVALID_MESSAGE
            turn_index = max(dropped.turn_count for dropped in busy_connections)
            loss = EpisodeLoss(reason, str(exit_report), turn_index if is_turn_repeatable else None)
            queue.handle_lost_episodes(episodes, loss, self._retry_policy)
            queue.has_batch_failure |= len(lost_episodes) > 1 and bool(queue.failure_causes)
        if is_failure:
            self._log_loss(exit_report, lost_episodes)

    def _log_loss(self, exit_report: ExitReport, lost_episodes: dict[EpisodeQueue, IntArray]) -> None:
        """Warn of a failed simulator, and keep the summary for the error that follows if no other connects."""
        episodes_text = " and ".join(queue.describe_episodes(episodes) for queue, episodes in lost_episodes.items())
        summary = exit_report.summary + (f", in {episodes_text}" if lost_episodes else "")
        self._last_loss_text = f"; previously, {summary}"
        if retry_count := sum(len(episodes) for queue, episodes in lost_episodes.items() if queue.retry_batches):
            summary += f"; {retry_count} episode(s) will be retried"
        if not (self._connections or self._has_spare_simulators()):
            summary += f"; waiting up to {self._deadline:g} s for another simulator"
        logger.warning("%s", replace(exit_report, summary=summary))

    def _run_health_checks(self) -> None:
        """Handle closed connections, exited workers and timeouts, and then reassign lost episodes."""
        self._now = self._stopwatch.get_elapsed_seconds()
        self._next_check_time = time.monotonic() + POLL_INTERVAL_MS / 1000
        disconnected_peers = self._listener.pop_disconnected_peers()
        orphaned_peers = [
            peer_id
            for peer_id, connection in self._connections.items()
            if connection.worker and connection.worker.is_grace_period_over(self._now)
        ]
        for peer_id in disconnected_peers + orphaned_peers:
            if connection := self._connections.get(peer_id):
                reason, exit_report = connection.classify_disconnect()
                self._drop_connection(connection, reason, exit_report, "the connection was lost")
        for peer_id in disconnected_peers:
            self._dropped_peer_replies.pop(peer_id, None)
        # An exited worker's hello message may be unread, so supervision waits a while for an empty queue.
        if self._worker_pool and (self._now > self._supervision_due_time or not self._listener.has_unread_messages()):
            self._supervision_due_time = self._now + _MAX_SUPERVISION_DELAY_SECONDS
            connected_workers = {connection.worker for connection in self._connections.values() if connection.worker}
            self._worker_pool.supervise_workers(self._now, connected_workers, self._requires_all_workers)
        for connection in list(self._connections.values()):
            if connection.peer_id in self._connections:
                self._check_connection_timeout(connection)
        if self._connections or self._is_serving:
            self._last_connected_time = self._now
        else:
            self._check_connect_timeout(self._now - self._last_connected_time)
        if not self._is_serving and any(connection.is_awaiting_reply for connection in self._connections.values()):
            self._dispatch_to_waiting_connections()

    def _check_connection_timeout(self, connection: Connection) -> None:
        """Send a heartbeat to a waiting `connection`, or drop a busy one that has exceeded the deadline.

        Raises:
            PeerError: If the last manually started simulator has timed out.
        """
        idle_seconds = self._now - connection.last_reply_time
        if connection.is_awaiting_reply:
            self._send_heartbeat_if_due(connection)
        elif idle_seconds > self._deadline:
            exit_report = connection.build_exit_report(
                f"has been unresponsive past the deadline of {self._deadline:g} s"
            )
            is_last_process = len(connection.select_siblings(self._connections.values())) == len(self._connections)
            if is_last_process and not self._has_spare_simulators():
                raise PeerError(f"{exit_report}{self._describe_assigned_episodes(connection)}")
            self._drop_connection(connection, LossReason.HUNG, exit_report, "the deadline was exceeded")
        elif self._should_log_idle_time(idle_seconds):
            episodes_text = self._describe_assigned_episodes(connection)
            logger.info("%s has not responded for %.0f s%s", connection.name, idle_seconds, episodes_text)

    def _send_heartbeat_if_due(self, connection: Connection) -> None:
        """Send an empty request to `connection` once it has waited for half of its own deadline."""
        if connection.deferred_state is not None:  # an empty request would advance its episodes
            return
        if connection.hello.deadline and time.monotonic() - connection.wait_start_time > connection.hello.deadline / 2:
            self._send_request(connection, StepRequest())

    def _describe_assigned_episodes(self, connection: Connection) -> str:
        episodes = connection.assigned_episodes
        if not len(episodes) or (queue := self._get_queue(connection)) is None:
            return ""
        return f", in {queue.describe_episodes(episodes)}"

    def _check_connect_timeout(self, idle_seconds: float) -> None:
        """Log or raise after `idle_seconds` without any connection. A worker pool enforces its own timeout."""
        if idle_seconds > self._deadline and not self._worker_pool:
            raise PeerError(
                f"no simulator connected to {self.endpoint} within the deadline of {self._deadline:g} s"
                + self._last_loss_text
            )
        if self._should_log_idle_time(idle_seconds):
            wait_target = (
                f"{self._worker_pool.name} to connect" if self._worker_pool else f"a simulator at {self.endpoint}"
            )
            logger.info("waiting for %s (%.0f s elapsed)", wait_target, idle_seconds)

    def _should_log_idle_time(self, idle_seconds: float) -> bool:
        if should_log := idle_seconds > self._idle_log_threshold_seconds:
            self._idle_log_threshold_seconds *= 2
        return should_log
