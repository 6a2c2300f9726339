"""ZeroMQ socket options and monitoring, shared by the client and the server."""

import ipaddress
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar

import zmq

from ..errors import TurnlinkError

DEFAULT_DEADLINE_SECONDS = 600.0
"""The default timeout for a message from the peer."""
POLL_INTERVAL_MS = 20
"""How long a receive call blocks before the peer's liveness is checked."""
receive_timeout_ms = ContextVar("receive_timeout_ms", default=POLL_INTERVAL_MS)
"""That interval for the sockets that this thread creates. A process with many servers raises it, to save CPU."""
LINGER_MS = 500
"""How long closing a socket waits for unsent messages.

It must be set before connecting, because a broken connection keeps its initial setting, and the default is infinite.
"""

# An unreachable host never closes its connections. Keepalive drops an idle one after 25 s, but does not run while data
# is unacknowledged, which TCP_MAXRT limits to 25 s. A message sent just before keepalive expires makes that 50 s.
_KEEPALIVE_OPTIONS = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 10,
    zmq.TCP_KEEPALIVE_INTVL: 5,
    zmq.TCP_KEEPALIVE_CNT: 3,
}
_MAX_RETRANSMISSION_MS = 25_000


def resolve_timeout_seconds(timeout_seconds: float | None) -> float:
    """Validate and return `timeout_seconds`. None selects TURNLINK_DEADLINE, or else the default."""
    value = (
        timeout_seconds
        if timeout_seconds is not None
        else os.environ.get("TURNLINK_DEADLINE", DEFAULT_DEADLINE_SECONDS)
    )
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise TurnlinkError(f"`deadline` (TURNLINK_DEADLINE) must be a positive number of seconds, not {value!r}")


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. No name is resolved."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def configure_socket(socket: zmq.Socket[bytes], endpoint: str) -> None:
    """Set the timeout, linger, IPv6 and TCP liveness options. Call this before `socket` binds or connects."""
    socket.set(zmq.RCVTIMEO, receive_timeout_ms.get())
    socket.set(zmq.LINGER, LINGER_MS)
    socket.set(zmq.IPV6, "[" in endpoint)
    for option, value in _KEEPALIVE_OPTIONS.items():
        socket.set(option, value)
    # TCP_MAXRT also drops a suspended peer whose receive buffer is full, and a loopback peer cannot become unreachable.
    if not is_loopback_host(endpoint.removeprefix("tcp://").rpartition(":")[0]):
        socket.set(zmq.TCP_MAXRT, _MAX_RETRANSMISSION_MS)


def create_monitor(socket: zmq.Socket[bytes], event_mask: int) -> zmq.Socket[bytes]:
    """Return a socket that receives the events of `socket` in `event_mask`. Clean up with `close_monitored_socket`.

    The event queue is unbounded, because ZeroMQ's I/O thread blocks while it cannot deliver an event.
    """
    socket.monitor("inproc://events", event_mask)
    monitor: zmq.Socket[bytes] = socket.context.socket(zmq.PAIR)
    monitor.set(zmq.RCVHWM, 0)
    monitor.connect("inproc://events")
    return monitor


def close_monitored_socket(socket: zmq.Socket[bytes], linger_ms: int) -> None:
    """Stop monitoring `socket`, then destroy its context. An event sent to a closed monitor would block forever."""
    if not socket.closed:
        socket.monitor(None, 0)
    socket.context.destroy(linger_ms)


def iter_monitor_events(monitor: zmq.Socket[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the type and value of each pending event on `monitor`, without blocking."""
    while monitor.poll(0):
        event = memoryview(monitor.recv_multipart()[0])
        yield event[:2].cast("H")[0], event[2:].cast("I")[0]
