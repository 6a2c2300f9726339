"""A simulator's connection to the learner."""

import contextlib
import math
import os
import socket
from pathlib import Path

import zmq

from ..compatibility import Self
from ..errors import PeerError, ProtocolError, TurnlinkError
from ..protocol.serialization import Message, pack_error_message, pack_message, unpack_message
from ..protocol.sockets import (
    LINGER_MS,
    POLL_INTERVAL_MS,
    close_monitored_socket,
    configure_socket,
    create_monitor,
    iter_monitor_events,
    resolve_timeout_seconds,
)
from ..protocol.stopwatch import Stopwatch
from ..security import configure_curve_client, validate_endpoint

_HANDSHAKE_FAILURE_EVENTS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
# The number of disconnects before any handshake between two probes of the endpoint. They take about half a second.
_DISCONNECTS_PER_PROBE = 25


class ClientConnection:
    """A request-reply connection to the learner, with at most one outstanding request.

    A learner that has exited is detected immediately, and an unresponsive one after `timeout_seconds`.
    """

    @classmethod
    def from_environment(cls, endpoint: str | None, timeout_seconds: float | None, keys_directory: Path | None) -> Self:
        """Connect, using TURNLINK_ENDPOINT, TURNLINK_DEADLINE and TURNLINK_KEYS for the arguments that are None."""
        if endpoint is None and (endpoint := os.environ.get("TURNLINK_ENDPOINT")) is None:
            raise TurnlinkError("TURNLINK_ENDPOINT is not set; expected an endpoint such as tcp://127.0.0.1:5555")
        if keys_directory is None and (keys_variable := os.environ.get("TURNLINK_KEYS")):
            keys_directory = Path(keys_variable)
        return cls(endpoint, resolve_timeout_seconds(timeout_seconds), keys_directory)

    def __init__(
        self,
        endpoint: str,
        timeout_seconds: float = math.inf,
        keys_directory: Path | None = None,
        socket_type: int = zmq.REQ,
    ) -> None:
        self.endpoint = validate_endpoint(endpoint, keys_directory)
        self.timeout_seconds = timeout_seconds
        self.is_awaiting_reply = False
        self._owner_pid = os.getpid()
        # The global context is unusable in a forked child, which does not inherit its I/O threads.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.socket = self._context.socket(socket_type)
        self._monitor = create_monitor(
            self.socket, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILURE_EVENTS
        )
        self._has_connected = False
        self._last_probe_succeeded = False
        self._early_disconnect_count = 0
        self._idle_stopwatch: Stopwatch | None = None
        try:
            configure_socket(self.socket, self.endpoint)
            self.socket.set(zmq.SNDTIMEO, POLL_INTERVAL_MS)
            self.socket.set(zmq.RECONNECT_IVL, 20)
            if keys_directory is not None:
                configure_curve_client(self.socket, keys_directory)
            self.socket.connect(self.endpoint)
        except (zmq.ZMQError, TurnlinkError) as error:
            self.close()
            raise TurnlinkError(f"cannot connect to {self.endpoint}: {error}") from None

    @property
    def is_forked_copy(self) -> bool:
        """Whether this process is a fork of the owner. Using the socket there would break the parent's connection."""
        return os.getpid() != self._owner_pid

    def send_message(self, data: bytes, zmq_flags: int = 0) -> None:
        self._idle_stopwatch = None
        while True:
            try:
                self.socket.send(data, zmq_flags)
                break
            except zmq.Again:  # ZeroMQ does not reconnect after a rejected handshake, so it cannot queue the data
                self.check_learner_alive()
        self.is_awaiting_reply = True

    def poll_reply(self) -> bytes | None:
        """Return the reply, or None if it does not arrive within `POLL_INTERVAL_MS`."""
        try:
            data = self.socket.recv()
        except zmq.Again:
            self.check_learner_alive()
            return None
        self.is_awaiting_reply = False
        return data

    def send_and_receive(self, message: Message) -> Message | None:
        """Send `message`, and return the reply as `parse_reply` does."""
        self.send_message(pack_message(message))
        while (data := self.poll_reply()) is None:
            pass
        return self.parse_reply(data)

    def parse_reply(self, data: bytes) -> Message | None:
        """Unpack `data`. Return an `orders` message, return None for `stop`, and raise for any other type."""
        reply = unpack_message(data)
        if reply["type"] == "orders":
            return reply
        if reply["type"] == "error":
            raise PeerError(f"the learner at {self.endpoint} reported an error: {reply.get('message')}")
        if reply["type"] != "stop":
            raise ProtocolError(
                f"the learner at {self.endpoint} sent the message type {reply['type']!r}; "
                "expected 'orders', 'stop' or 'error'"
            )
        return None

    def check_learner_alive(self) -> None:
        """Raise `PeerError` if the learner has disconnected, rejected this client, or exceeded `timeout_seconds`."""
        for event, _ in iter_monitor_events(self._monitor):
            self._has_connected |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            is_disconnected = event == zmq.EVENT_DISCONNECTED
            if event & _HANDSHAKE_FAILURE_EVENTS or (
                is_disconnected and not self._has_connected and self._is_rejected_by_learner()
            ):
                raise PeerError(
                    f"the learner at {self.endpoint} refused the connection: CURVE authentication failed; "
                    "expected learner and simulator keys from the same `turnlink keys` directory"
                )
            if is_disconnected and self._has_connected and not self.socket.poll(POLL_INTERVAL_MS):
                raise PeerError(f"the learner at {self.endpoint} disconnected")
        self._idle_stopwatch = self._idle_stopwatch or Stopwatch()
        if self._idle_stopwatch.get_elapsed_seconds() > self.timeout_seconds:
            problem = "did not respond" if self._has_connected else "was not reachable"
            raise PeerError(
                f"the learner at {self.endpoint} {problem} within the deadline of {self.timeout_seconds:g} s"
            )

    def _is_rejected_by_learner(self) -> bool:
        """Count a disconnect before any handshake, and return whether mismatched CURVE keys are the cause.

        A tunnel whose remote end is down also disconnects, but only a learner sends a ZMTP greeting first.
        """
        self._early_disconnect_count += 1
        if self._early_disconnect_count % _DISCONNECTS_PER_PROBE:
            return False
        previous_probe_succeeded = self._last_probe_succeeded
        self._last_probe_succeeded = _is_zmtp_server(self.endpoint)
        return previous_probe_succeeded and self._last_probe_succeeded

    def close(self, error: BaseException | None = None) -> None:
        """Close the connection. If `error` stopped the simulator, report it to the learner first."""
        if self.is_forked_copy:
            return
        self._has_connected |= any(
            event == zmq.EVENT_HANDSHAKE_SUCCEEDED for event, _ in iter_monitor_events(self._monitor)
        )
        if isinstance(error, Exception) and not isinstance(error, PeerError) and not self.is_awaiting_reply:
            cause = str(error) if isinstance(error, TurnlinkError) else f"{type(error).__name__}: {error}"
            with contextlib.suppress(zmq.Again):
                self.socket.send(pack_error_message(cause[:2000]))
        close_monitored_socket(self.socket, LINGER_MS if self._has_connected else 0)


def _is_zmtp_server(endpoint: str) -> bool:
    """Return whether the server at `endpoint`, which accepts connections, is a ZeroMQ socket."""
    if endpoint.startswith("ipc://"):
        return True
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    with (
        contextlib.suppress(OSError),
        socket.create_connection((host.strip("[]"), int(port)), timeout=1) as probe_socket,
    ):
        return probe_socket.recv(1) == b"\xff"
    return False
