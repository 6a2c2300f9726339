"""Tests of `Listener` against real sockets."""

import socket
from contextlib import closing

import pytest
import zmq

from tests.support.processes import get_port, wait_until
from turnlink.bridge.server.listener import Listener


@pytest.fixture
def connected_peer():
    """Yield a listener, a connected DEALER socket, and the routing id of that socket."""
    with closing(Listener("tcp://127.0.0.1:*")) as listener, zmq.Context() as context:
        peer = context.socket(zmq.DEALER)
        peer.rcvtimeo = 30_000
        peer.linger = 0
        peer.rcvhwm = 1
        with peer, peer.connect(listener.endpoint):
            peer.send_multipart([b"", b"hello"])
            yield listener, peer, wait_until(listener.receive_message)[0]


def test_peer_that_reads_replies_is_not_reported_as_disconnected(connected_peer):
    listener, peer, routing_id = connected_peer
    for index in range(3000):  # without polling, which would refresh the socket's count of queued replies
        listener.send_message(routing_id, b"%d" % index)
        assert peer.recv_multipart() == [b"", b"%d" % index]
    assert listener.pop_disconnected_peers() == []


def test_reply_queue_is_bounded_and_keeps_final_reply(connected_peer):
    listener, peer, routing_id = connected_peer
    for _ in range(500):
        listener.send_message(routing_id, bytes(1 << 20))
    listener.send_message(routing_id, b"final")
    assert wait_until(listener.pop_disconnected_peers) == [routing_id]
    queued_count = 0
    while (
        wait_until(lambda: listener.pop_disconnected_peers() or peer.poll(0)) and peer.recv_multipart()[1] != b"final"
    ):
        queued_count += 1
    assert queued_count < 50


@pytest.mark.slow
@pytest.mark.timeout(60)
@pytest.mark.extended
def test_close_returns_when_reply_races_with_disconnect():
    # Raw ZMTP over a plain socket, which can disconnect immediately after the request.
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    ready = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03REQ"
    request = b"\x01\x00\x00\x01x"
    for attempt in range(1500):  # about 1% of attempts trigger the race
        listener = Listener("tcp://127.0.0.1:*")
        with socket.create_connection(("127.0.0.1", get_port(listener.endpoint))) as peer:
            peer.sendall(greeting)
            peer.recv(len(greeting) + 43, socket.MSG_WAITALL)
            peer.sendall(ready + request)
            sender, data = wait_until(listener.receive_message)
        sum(range(attempt % 30 * 30))  # a variable delay of a few microseconds
        listener.send_message(sender, b"final")
        listener.close()
        assert data == b"x"
        assert listener.socket.closed
