"""Restriction of a local endpoint to the processes of the account that bound it.

ZeroMQ accepts connections itself, and labels each message only with the number of its file descriptor. By the time a
message is read, its connection may have closed, and a later one may have the same number.
"""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from .peer_accounts import is_peer_same_account

_TOKEN_HINT = "To admit it, set TURNLINK_TOKEN to the same secret for the learner and the simulator"
_OTHER_ACCOUNT_REFUSAL = f"the simulator does not run under the learner's user account. {_TOKEN_HINT}"
_UNKNOWN_ACCOUNT_REFUSAL = f"the simulator's user account cannot be determined (%s). {_TOKEN_HINT}"
_AMBIGUOUS_SENDER_REFUSAL = _UNKNOWN_ACCOUNT_REFUSAL % "the request may have come from another connection"
_TEARDOWN_SECONDS = 0.05  # the time that ZeroMQ's I/O thread gets to finish closing a connection
_REFUSAL_DELIVERY_SECONDS = 0.5  # from a refusal until its connection is closed
_MAX_SILENT_CONNECTIONS = 128  # without a limit, another account could exhaust this process's file descriptors


@dataclass
class _AcceptedConnection:
    """An open connection. Both times are by `time.monotonic`, and `shutdown_time` is finite after a refusal."""

    accept_time: float
    is_same_account: bool = False
    shutdown_time: float = math.inf


class AccountFilter:
    """Decides whether a request came from this account, and closes the connections of other accounts.

    Args:
        process_events: Calls `record_event` for each pending event of the ZeroMQ socket.
    """

    def __init__(self, process_events: Callable[[], None]) -> None:
        self._process_events = process_events
        self._connections: dict[int, _AcceptedConnection] = {}
        # When an unverified connection last closed, or None if all requests of such connections have been read.
        self._unverified_close_time: float | None = None

    def record_event(self, descriptor: int, is_open: bool) -> None:
        """Record that the connection `descriptor` was accepted if `is_open`, and otherwise that it has closed."""
        if is_open:
            self._connections[descriptor] = _AcceptedConnection(time.monotonic())
        elif (connection := self._connections.pop(descriptor, None)) is None or not connection.is_same_account:
            self._unverified_close_time = time.monotonic()

    def record_empty_queue(self, check_time: float) -> None:
        """Record that the ZeroMQ socket had no unread request at `check_time`."""
        if self._unverified_close_time is not None and check_time > self._unverified_close_time + _TEARDOWN_SECONDS:
            self._unverified_close_time = None

    def find_refusal(
        self, descriptors: Collection[int], is_exact: bool, probe_sender: Callable[[], bool]
    ) -> str | None:
        """Return the reason to refuse a request, or None if it came from this account.

        If another account may have sent it, that account's connections among `descriptors` are closed. A sender that
        is then still connected belongs to this account.

        Args:
            descriptors: The open connections from which the request may have come.
            is_exact: Whether ZeroMQ reported the request's descriptor. If not, any connection may have sent it.
            probe_sender: Returns whether the request's sender is shown to be still connected.
        """
        refusals = {
            descriptor: refusal for descriptor in descriptors if (refusal := self._verify_connection(descriptor))
        }
        if len(refusals) == len(descriptors):
            return next(iter(refusals.values()), _AMBIGUOUS_SENDER_REFUSAL)
        if not self._close_connections(refusals):
            return _AMBIGUOUS_SENDER_REFUSAL
        if (close_time := self._unverified_close_time) is None:
            return None
        if is_exact and (connection := self._connections.get(next(iter(descriptors)))):
            close_time = min(close_time, connection.accept_time)  # no later connection can have sent the request
        time.sleep(max(close_time + _TEARDOWN_SECONDS - time.monotonic(), 0))
        return None if probe_sender() else _AMBIGUOUS_SENDER_REFUSAL

    def _close_connections(self, descriptors: Iterable[int]) -> bool:
        """Close the connections `descriptors`, and return whether ZeroMQ has reported all as closed in time."""
        connections = {descriptor: self._connections.get(descriptor) for descriptor in descriptors}
        end_time = time.monotonic() + _REFUSAL_DELIVERY_SECONDS
        for descriptor, connection in connections.items():
            while connection and self._connections.get(descriptor) is connection:
                if time.monotonic() > end_time:
                    return False
                self._shut_down_socket(descriptor, connection)
                time.sleep(0.001)
                self._process_events()
        return True

    def close_refused_connections(self, admitted_descriptors: Collection[int]) -> None:
        """Close the connections that were refused, and the oldest silent ones of other accounts above the limit."""
        connections = {
            descriptor: connection
            for descriptor, connection in self._connections.items()
            if not connection.is_same_account and descriptor not in admitted_descriptors
        }
        for descriptor in list(connections)[:-_MAX_SILENT_CONNECTIONS]:
            if connections[descriptor].shutdown_time == math.inf and self._verify_connection(descriptor):
                connections[descriptor].shutdown_time = 0
        for descriptor, connection in connections.items():
            if connection.shutdown_time < time.monotonic():
                self._shut_down_socket(descriptor, connection)

    def _shut_down_socket(self, descriptor: int, connection: _AcceptedConnection) -> None:
        with contextlib.suppress(OSError), self._duplicate_socket(descriptor, connection) as peer_socket:
            peer_socket.shutdown(socket.SHUT_RDWR)

    def _verify_connection(self, descriptor: int) -> str | None:
        """Return None if `descriptor` is a connection from this account. Otherwise refuse it, and return the reason."""
        if (connection := self._connections.get(descriptor)) is None:
            return _AMBIGUOUS_SENDER_REFUSAL
        if connection.is_same_account:
            return None
        try:
            with self._duplicate_socket(descriptor, connection) as peer_socket:
                connection.is_same_account = is_peer_same_account(peer_socket)
            refusal = _OTHER_ACCOUNT_REFUSAL
        except OSError as error:
            refusal = _UNKNOWN_ACCOUNT_REFUSAL % error
        if connection.is_same_account:
            return None
        connection.shutdown_time = min(connection.shutdown_time, time.monotonic() + _REFUSAL_DELIVERY_SECONDS)
        return refusal

    @contextlib.contextmanager
    def _duplicate_socket(self, descriptor: int, connection: _AcceptedConnection) -> Iterator[socket.socket]:
        """Yield a duplicate of the socket of `connection`. Raise `OSError` if ZeroMQ has closed `descriptor`."""
        duplicate_descriptor = socket.dup(descriptor)
        try:
            self._process_events()  # ZeroMQ reports a disconnect before it closes the descriptor
            if self._connections.get(descriptor) is not connection:
                raise OSError("the connection has closed")
            peer_socket = socket.socket(fileno=duplicate_descriptor)
        except BaseException:
            socket.close(duplicate_descriptor)
            raise
        with peer_socket:
            yield peer_socket
