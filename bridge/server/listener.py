"""The server's ROUTER socket, with the detection of disconnected peers that ZeroMQ does not provide."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import zmq

from ..errors import TurnlinkError
from ..protocol.serialization import MAX_MESSAGE_BYTES, pack_error_message
from ..protocol.sockets import LINGER_MS, close_monitored_socket, configure_socket, create_monitor, iter_monitor_events
from ..security import check_ipc_path_available, configure_curve_server, validate_endpoint
from .account_filter import AccountFilter
from .handshake import parse_hello_deadline
from .transport import HEARTBEAT_MESSAGE, Envelope

logger = logging.getLogger(__name__)

_SEND_MORE_FLAGS = int(zmq.SNDMORE | zmq.DONTWAIT)
_NONBLOCKING_FLAGS = int(zmq.DONTWAIT)
_send_frame = zmq.backend.Socket.send  # bypasses pyzmq's checks for draft socket types
# How long to wait for a disconnected peer's last request to be read, while other peers keep the socket busy.
_DISCONNECT_GRACE_SECONDS = 0.2
# The maximum number of queued replies per peer. A peer that alternates requests and replies has at most one.
_DEFAULT_BACKLOG = 8
# A REQ socket discards a reply with a request id that it did not send, so sending one only tests the connection.
_PROBE_REQUEST_ID = bytes(4)


class Listener:
    """A `Transport` on a ROUTER socket that is bound to `endpoint`, with CURVE if `keys_directory` is given.

    Without CURVE, a peer is admitted if `has_valid_token` accepts its first request, or if it runs under this process's
    user account. Any other peer gets an error reply and is disconnected, and the caller never sees it.

    No reply to a responsive peer is dropped. A peer with `max_queued_replies` unread replies is reported as
    disconnected, and receives the most recent reply if it resumes reading.
    """

    def __init__(
        self,
        endpoint: str,
        keys_directory: Path | None = None,
        has_valid_token: Callable[[bytes | memoryview], bool] = lambda data: False,
        max_queued_replies: int = _DEFAULT_BACKLOG,
    ) -> None:
        endpoint = validate_endpoint(endpoint, keys_directory)
        check_ipc_path_available(endpoint)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.socket = self._context.socket(zmq.ROUTER)
        self._monitor = create_monitor(self.socket, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._stop_authenticator: Callable[[], None] = lambda: None
        self._has_valid_token = has_valid_token
        self._account_filter = AccountFilter(self._process_monitor_events) if keys_directory is None else None
        self._logged_refusals: set[str] = set()
        self._open_descriptors: set[int] = set()  # one per open connection
        self._candidate_descriptors: dict[bytes, set[int]] = {}  # the descriptors that may belong to each peer
        self._unresolved_peers: set[bytes] = set()
        self._disconnect_times: dict[bytes, float] = {}
        self._unsent_replies: dict[bytes, bytes] = {}
        self._held_hellos: dict[bytes, bytes] = {}  # each replaces its peer's answer to a probing heartbeat
        self._last_drain_time = 0.0
        self._owner_pid = os.getpid()
        try:
            configure_socket(self.socket, endpoint)
            self.socket.set(zmq.ROUTER_MANDATORY, 1)
            self.socket.set(zmq.RCVHWM, 2)
            self.socket.set(zmq.SNDHWM, max_queued_replies)
            # ZeroMQ silently disconnects above this size, so it is well above the limit that gets an error reply.
            self.socket.set(zmq.MAXMSGSIZE, 4 * MAX_MESSAGE_BYTES)
            if keys_directory is not None:
                self._stop_authenticator = configure_curve_server(self.socket, keys_directory)
            self.socket.bind(endpoint)
        except (zmq.ZMQError, TurnlinkError) as error:
            self.close()
            raise TurnlinkError(f"cannot listen on {endpoint}: {error}") from None
        self.endpoint = self.socket.get_string(zmq.LAST_ENDPOINT)

    def receive_message(self, blocking: bool = True) -> Envelope | None:
        receive_frame = self.socket.recv
        start_time = time.monotonic()
        try:
            peer_id = receive_frame(0 if blocking else _NONBLOCKING_FLAGS)
        except zmq.Again:
            self._last_drain_time = start_time
            return None
        frame = delimiter_frame = receive_frame(0, False)
        data = None
        if delimiter_frame.more:
            frame = receive_frame(0, False)
            if not frame.more and not len(delimiter_frame):
                data = frame.buffer
        while frame.more:
            frame = receive_frame(0, False)
        if peer_id not in self._candidate_descriptors:
            is_admitted = self._admit_peer(peer_id, delimiter_frame, data)
            return (peer_id, data) if is_admitted and peer_id not in self._held_hellos else None
        if peer_id in self._unresolved_peers and len(self._candidate_descriptors[peer_id]) == 1:
            self._resolve_peer_descriptor(peer_id)
        return peer_id, self._held_hellos.pop(peer_id, data)

    def has_unread_messages(self) -> bool:
        self._maintain_connections()
        return bool(self.socket.poll(0))

    def send_message(self, peer_id: bytes, data: bytes) -> None:
        if not self._try_send_message(peer_id, data):
            self._disconnect_times.setdefault(peer_id, time.monotonic())

    def _try_send_message(self, peer_id: bytes, data: bytes, request_id: bytes | None = None) -> bool:
        """Send `data` without blocking. Return False if `peer_id` is unreachable or its queue is full."""
        socket = self.socket
        try:
            try:
                _send_frame(socket, peer_id, _SEND_MORE_FLAGS)
            except zmq.Again:
                # The socket's count of queued replies may be stale. Reading zmq.EVENTS updates it.
                socket.get(zmq.EVENTS)
                _send_frame(socket, peer_id, _SEND_MORE_FLAGS)
        except zmq.Again:
            self._unsent_replies[peer_id] = data
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        if request_id:
            _send_frame(socket, request_id, _SEND_MORE_FLAGS)
        _send_frame(socket, b"", _SEND_MORE_FLAGS)
        _send_frame(socket, data, _NONBLOCKING_FLAGS)
        return True

    def pop_disconnected_peers(self) -> list[bytes]:
        """Return the newly disconnected peers. Each is reported only after its last request could have been read."""
        self._maintain_connections()
        for peer_id in list(self._unsent_replies):
            self._try_send_message(peer_id, self._unsent_replies.pop(peer_id))
        cutoff_time = max(self._last_drain_time, time.monotonic() - _DISCONNECT_GRACE_SECONDS)
        disconnected_peers = [
            peer_id for peer_id, disconnect_time in self._disconnect_times.items() if disconnect_time < cutoff_time
        ]
        for peer_id in disconnected_peers:
            del self._disconnect_times[peer_id]
            self._candidate_descriptors.pop(peer_id, None)
            self._unresolved_peers.discard(peer_id)
            self._held_hellos.pop(peer_id, None)
        return disconnected_peers

    def _maintain_connections(self) -> None:
        """Process the pending connection events, and close the connections of refused peers."""
        self._process_monitor_events()
        if self._account_filter:
            check_time = time.monotonic()
            if not self.socket.poll(0):
                self._account_filter.record_empty_queue(check_time)
            self._account_filter.close_refused_connections(set().union(*self._candidate_descriptors.values()))

    def _admit_peer(self, peer_id: bytes, frame: zmq.Frame, data: bytes | memoryview | None) -> bool:
        """Register or refuse the new `peer_id`, whose request has `frame` and `data`. Return whether it is admitted."""
        self._process_monitor_events()
        try:
            descriptors = self._open_descriptors & {int(frame.get(zmq.SRCFD))}
            is_resolved = True
        except zmq.ZMQError:  # frames from an old library, such as JeroMQ 0.3, have no source descriptor
            resolved_descriptors = (
                other_descriptors
                for other_peer, other_descriptors in self._candidate_descriptors.items()
                if other_peer not in self._unresolved_peers
            )
            descriptors = self._open_descriptors.difference(*resolved_descriptors)
            is_resolved = False
        # Registering first lets the account filter's event processing update the descriptors.
        self._candidate_descriptors[peer_id] = descriptors
        if self._account_filter and not (data is not None and self._has_valid_token(data)):
            probe_sender = partial(self._probe_peer, peer_id, is_resolved, data)
            if refusal := self._account_filter.find_refusal(list(descriptors), is_resolved, probe_sender):
                self._refuse_peer(peer_id, refusal)
                return False
        if not is_resolved:
            self._unresolved_peers.add(peer_id)
        self._exclude_descriptors(set(), [peer_id])
        if peer_id in self._unresolved_peers and len(self._candidate_descriptors[peer_id]) == 1:
            self._resolve_peer_descriptor(peer_id)
        return True

    def _refuse_peer(self, peer_id: bytes, refusal: str) -> None:
        """Forget `peer_id`, and send it the error message `refusal`, which is logged only once."""
        del self._candidate_descriptors[peer_id]
        self._disconnect_times.pop(peer_id, None)
        self._try_send_message(peer_id, pack_error_message(refusal))
        if refusal not in self._logged_refusals:
            self._logged_refusals.add(refusal)
            logger.warning("a connection to %s was refused: %s", self.endpoint, refusal)

    def _probe_peer(self, peer_id: bytes, is_resolved: bool, data: bytes | memoryview | None) -> bool:
        """Return whether `peer_id`, whose first request is `data`, is still connected. Only sending can show that."""
        self.socket.get(zmq.EVENTS)  # applies pending disconnects
        if is_resolved:
            return self._try_send_message(peer_id, b"", _PROBE_REQUEST_ID)
        # An old library fails on a request id, so it gets a heartbeat instead.
        if data is None or not parse_hello_deadline(data) or not self._try_send_message(peer_id, HEARTBEAT_MESSAGE):
            return False
        self._held_hellos[peer_id] = bytes(data)
        return True

    def _resolve_peer_descriptor(self, peer_id: bytes) -> None:
        """Assign `peer_id` its only remaining candidate descriptor, and exclude that for all unresolved peers."""
        self._unresolved_peers.remove(peer_id)
        self._exclude_descriptors(self._candidate_descriptors[peer_id], self._unresolved_peers)

    def _exclude_descriptors(self, descriptors: set[int], peer_ids: Iterable[bytes]) -> None:
        """Remove `descriptors` from the candidates of `peer_ids`. A peer without candidates has disconnected."""
        for peer_id in peer_ids:
            self._candidate_descriptors[peer_id] -= descriptors
            if not self._candidate_descriptors[peer_id]:
                self._disconnect_times.setdefault(peer_id, time.monotonic())

    def _process_monitor_events(self) -> None:
        for event, descriptor in iter_monitor_events(self._monitor):
            if self._account_filter:
                self._account_filter.record_event(descriptor, is_open=event == zmq.EVENT_ACCEPTED)
            if event == zmq.EVENT_ACCEPTED:
                self._open_descriptors.add(descriptor)
            else:
                self._open_descriptors.discard(descriptor)
                self._exclude_descriptors({descriptor}, self._candidate_descriptors)

    def close(self) -> None:
        if os.getpid() != self._owner_pid:  # a forked child must not close the parent's socket
            return
        self._stop_authenticator()
        close_monitored_socket(self.socket, LINGER_MS)
