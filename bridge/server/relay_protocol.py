"""The messages between a `Relay` and its jobs, and a job's connection to the relay.

A message is a `HEADER`, which holds a `Kind` and a lease id, followed by a payload. A simulator's own messages are
payloads as they are, so that forwarding neither decodes nor encodes them. Other payloads are msgpack arrays.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import IntEnum

import zmq

from ..client.connection import ClientConnection
from ..errors import PeerError

HEADER = struct.Struct("B8s")
NO_LEASE = bytes(8)

_CONNECT_TIMEOUT_SECONDS = 60.0


class Kind(IntEnum):
    """The type of a message."""

    # In both directions:
    TURN = 0  # a simulator's request, or the orders that answer it
    PAUSE = 1  # asks the relay to stop its simulators until the job disconnects, and confirms that it has
    EXIT_REPORT = 2  # the arguments of `Worker.build_exit_report`, and its result
    # From a job:
    DEMAND = 3  # a `Demand`
    RELEASE = 4  # ends a lease between episodes
    FINAL_REPLY = 5  # ends a lease with a `stop` or `error` reply
    TERMINATE = 6  # terminates the worker that has the given token
    # From the relay:
    LEASE = 7  # the hello, whether the simulator has run an episode, and its worker's token and name
    INVALID_FRAMING = 8  # replaces a request that has not the format of a REQ socket
    DISCONNECTED = 9  # ends a lease
    STATUS = 10  # the number of connected simulator processes, and the hello of the first
    FAILURE = 11  # why no simulator can be launched


class RelayConnection(ClientConnection):
    """A job's connection to the relay at `address`, which is `Relay.address`."""

    def __init__(self, address: str) -> None:
        job_endpoint, token, self.simulator_endpoint = address.split(" ", 2)
        super().__init__(job_endpoint, _CONNECT_TIMEOUT_SECONDS, socket_type=zmq.DEALER)
        self._send_frame(token.encode())

    def check_learner_alive(self) -> None:
        """Raise `PeerError` if the relay has exited. A connected job waits for its turn without a timeout."""
        try:
            super().check_learner_alive()
        except PeerError as error:
            raise PeerError("the process that runs the study's simulators has exited") from error
        if self._has_connected:
            self.timeout_seconds = math.inf

    def _send_frame(self, data: bytes) -> None:
        self.send_message(b"", zmq.SNDMORE)
        self.send_message(data)

    def send_to_relay(self, kind: Kind, lease_id: bytes = NO_LEASE, payload: bytes = b"") -> None:
        self._send_frame(HEADER.pack(kind, lease_id) + payload)

    def receive_from_relay(self) -> tuple[int, bytes, bytes] | None:
        """Return the kind, lease id and payload of the next message, or None after `POLL_INTERVAL_MS` without one."""
        if self.poll_reply() is None:  # the delimiter frame
            return None
        data = self.socket.recv()
        kind, lease_id = HEADER.unpack_from(data)
        return kind, lease_id, data[HEADER.size :]


@contextmanager
def pause_relay(address: str) -> Iterator[None]:
    """Wait until the relay's episodes have ended and its workers have exited. It serves no job during the block."""
    with closing(RelayConnection(address)) as connection:
        connection.send_to_relay(Kind.PAUSE)
        while not (message := connection.receive_from_relay()) or message[0] != Kind.PAUSE:
            pass
        yield
