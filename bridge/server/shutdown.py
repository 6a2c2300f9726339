"""Delivery of the final reply to each peer when the server closes."""

import time
from collections.abc import Callable, Iterable

from .transport import Transport


def send_final_replies(
    transport: Transport,
    waiting_peer_ids: Iterable[bytes],
    busy_peer_ids: Iterable[bytes],
    get_reply: Callable[[bytes], bytes],
    timeout_seconds: float,
) -> None:
    """Send `get_reply(peer_id)` to every peer, including new peers whose first request is still unread.

    A REQ socket discards a reply that arrives before its request is sent. Replies are therefore sent to
    `waiting_peer_ids` immediately, and to `busy_peer_ids` after their next request, or after `timeout_seconds`.
    """
    end_time = time.monotonic() + timeout_seconds
    pending_peers = set(busy_peer_ids)
    for peer_id in waiting_peer_ids:
        transport.send_message(peer_id, get_reply(peer_id))
    while time.monotonic() < end_time and (pending_peers or transport.has_unread_messages()):
        if envelope := transport.receive_message():
            peer_id = envelope[0]
            transport.send_message(peer_id, get_reply(peer_id))
            pending_peers.discard(peer_id)
        pending_peers.difference_update(transport.pop_disconnected_peers())
    for peer_id in pending_peers:
        transport.send_message(peer_id, get_reply(peer_id))
