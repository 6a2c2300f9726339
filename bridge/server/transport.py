"""The interface through which the server exchanges messages with simulators."""

from typing import Protocol

from ..protocol.serialization import pack_message

HEARTBEAT_MESSAGE = pack_message({"type": "orders", "parameters": {}})
"""Empty orders, which a simulator that has declared a deadline answers with an empty turn."""

Envelope = tuple[bytes, bytes | memoryview | None]
"""A peer's routing id and its message. The message is None unless it has the single-frame format of a REQ socket."""


class Transport(Protocol):
    """Carries messages between the server and its peers. Implemented by `Listener` and for a relay."""

    endpoint: str
    """The endpoint that simulators connect to."""

    def receive_message(self, blocking: bool = True) -> Envelope | None:
        """Return the next request, or None if there is none. If `blocking`, wait up to `POLL_INTERVAL_MS` for one."""

    def has_unread_messages(self) -> bool:
        """Return whether any received message is waiting to be read."""

    def send_message(self, peer_id: bytes, data: bytes) -> None:
        """Send the reply `data` to `peer_id`. An unreachable peer is reported by `pop_disconnected_peers`."""

    def pop_disconnected_peers(self) -> list[bytes]:
        """Return the peers that have disconnected since the previous call."""

    def close(self) -> None:
        """Close the underlying socket."""
