"""Tests that a peer whose host becomes unreachable is noticed within a minute, even with data unacknowledged."""

import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.support.namespaces import PrivateNetwork
from tests.support.processes import posix_only, start_process
from turnlink.bridge.security import make_keys

SERVER_SOURCE = """
import sys
from pathlib import Path
from turnlink.bridge.server.listener import Listener

listener = Listener(sys.argv[1], Path(sys.argv[2], "learner"))
while not (envelope := listener.receive_message()):
    pass
listener.send_message(envelope[0], b"reply")
print("connected", flush=True)
input()
listener.send_message(envelope[0], b"unacknowledged")
while not listener.pop_disconnected_peers():
    listener.receive_message()
listener.close()
"""

CLIENT_SOURCE = """
import sys
from pathlib import Path
from turnlink.bridge import PeerError
from turnlink.bridge.client.connection import ClientConnection

connection = ClientConnection(sys.argv[1], keys_directory=Path(sys.argv[2], "simulator"))
connection.send_message(b"request")
while not connection.poll_reply():
    pass
print("connected", flush=True)
input()
connection.send_message(b"unacknowledged")
try:
    while True:
        connection.poll_reply()
except PeerError:
    connection.close()
"""


@pytest.mark.slow
@pytest.mark.extended
@posix_only("network namespaces")
def test_both_sides_notice_unreachable_peer_with_unacknowledged_data(tmp_path):
    make_keys(tmp_path, ["simulator"])
    with PrivateNetwork(2) as network, ExitStack() as stack:
        endpoint = f"tcp://{network.hosts[0].ip_address}:5555"
        processes = [
            stack.enter_context(
                start_process(*host.prefix, sys.executable, "-c", source, endpoint, tmp_path, stdin=subprocess.PIPE)
            )
            for host, source in zip(network.hosts, (SERVER_SOURCE, CLIENT_SOURCE), strict=True)
        ]
        for process in processes:
            assert process.stdout.readline() == "connected\n"
        network.disconnect_host(network.hosts[1])
        for process in processes:
            print(file=process.stdin, flush=True)
        _, running_processes = psutil.wait_procs([psutil.Process(process.pid) for process in processes], timeout=60)
        assert not running_processes
        assert [process.stdout.read() for process in processes] == ["", ""]
