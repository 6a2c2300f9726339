"""Tests that a local endpoint admits only its own user account, or a peer that has the token."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zmq

from tests.support.processes import (
    IS_WINDOWS,
    TOY_COMMAND,
    TURNLINK_COMMAND,
    find_free_endpoint,
    get_port,
    start_process,
    wait_until,
)
from tests.support.relay import open_relayed_server
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.bridge.conformance import check_simulator
from turnlink.bridge.conformance.tracing import TraceRecorder, trace_episodes
from turnlink.bridge.server import peer_accounts
from turnlink.bridge.server.episode_queue import EpisodeQueue
from turnlink.bridge.server.listener import Listener

# Its arguments are the account, "same" or "other" (nobody), and a behavior. "plain" is a conforming REQ client.
CLIENT_PROGRAM = """
import os, socket, sys, time, msgpack, zmq, encodings.idna
account, behavior = sys.argv[1:]
if account == "other":
    os.setuid(65534)
endpoint = os.environ["TURNLINK_ENDPOINT"]
if behavior == "silent":
    sockets = [socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) for _ in range(5)]
    while sockets[0].recv(100):
        pass
    sys.exit("disconnected")
description = {"factors": {}, "outcomes": ["score"]}
hello = msgpack.packb(dict(type="hello", version=1, description=description, token=os.environ.get("TURNLINK_TOKEN")))
client = zmq.Context().socket(zmq.REQ if behavior == "plain" else zmq.DEALER)
client.ipv6 = "[" in endpoint
client.connect(endpoint)
if behavior != "plain":
    client.send_multipart([b"", hello])
    while behavior == "repeat":
        client.send_multipart([b"", hello])
        time.sleep(0.001)
    client.context.destroy(linger=60_000)
    sys.exit()
client.send(hello)
while (reply := msgpack.unpackb(client.recv()))["type"] == "orders":
    outcomes = {"score": [int(account == "other")]}
    client.send(msgpack.packb({"type": "turn", "ended": {"episode": reply["start"]["episode"], "outcomes": outcomes}}))
sys.exit(reply.get("message"))
"""
CLIENT_COMMAND = [sys.executable, "-W", "ignore", "-c", CLIENT_PROGRAM]
REFUSAL = "does not run under the learner's user account. To admit it, set TURNLINK_TOKEN"


def can_change_uid():
    command = [sys.executable, "-S", "-c", "import os; os.setuid(65534)"]
    return not IS_WINDOWS and os.geteuid() == 0 and subprocess.run(command, capture_output=True).returncode == 0


needs_other_account = pytest.mark.skipif(not can_change_uid(), reason="the uid cannot be changed")


def start_client(endpoint, account, behavior="plain"):
    return start_process(*CLIENT_COMMAND, account, behavior, env={"TURNLINK_ENDPOINT": endpoint})


def run_episodes(server):
    """Return the scores of three episodes: 0 from this account's client, and 1 from the other account's."""
    queue = EpisodeQueue(np.arange(3, dtype=np.int32), {}, TraceRecorder(server.description, {}, 3, 9), 1)
    server.run_episodes(queue)
    return queue.outcomes[0].tolist()


@pytest.fixture(params=["tcp", "tcp6", "process-table", "ipc", "abstract", "relay"])
def server(request, tmp_path, monkeypatch):
    """Yield a server for manually started simulators, on each kind of endpoint."""
    kind = request.param
    if (kind == "abstract" and sys.platform != "linux") or (kind == "ipc" and IS_WINDOWS):
        pytest.skip(f"no {kind} endpoints on this platform")
    if kind == "tcp6":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("no IPv6 loopback address")
    if kind == "process-table":  # as on macOS and Windows
        monkeypatch.setattr(peer_accounts, "_query_tcp_socket_uid", lambda source, destination: None)
    monkeypatch.chdir(tmp_path)
    endpoints = {"tcp6": "tcp://[::1]:*", "ipc": "ipc://socket", "abstract": f"ipc://@test-{secrets.token_hex(8)}"}
    endpoint = endpoints.get(kind, "tcp://127.0.0.1:*")
    with open_relayed_server() if kind == "relay" else SimulatorServer(endpoint, deadline=60) as opened_server:
        if kind == "ipc":
            tmp_path.chmod(0o755)
            Path("socket").chmod(0o777)
        yield opened_server


def test_same_account_needs_no_token(server):
    with start_client(server.endpoint, "same"):
        assert run_episodes(server) == [0, 0, 0]


@needs_other_account
def test_other_account_is_refused_with_reason(server, caplog):
    with start_client(server.endpoint, "other") as other_process:
        assert REFUSAL in other_process.stdout.read()
    assert REFUSAL in caplog.text
    with start_client(server.endpoint, "same"):
        assert run_episodes(server) == [0, 0, 0]


@needs_other_account
@pytest.mark.parametrize("open_server", [SimulatorServer, open_relayed_server])
def test_token_admits_other_account(open_server, monkeypatch):
    monkeypatch.setenv("TURNLINK_TOKEN", "shared secret")
    with open_server() as server, start_client(server.endpoint, "other"):
        assert run_episodes(server) == [1, 1, 1]


@needs_other_account
def test_launched_simulator_may_run_under_other_account():
    with SimulatorServer(launch_config=LaunchConfig([*CLIENT_COMMAND, "other", "plain"])) as server:
        assert run_episodes(server) == [1, 1, 1]


@needs_other_account
def test_other_account_cannot_fail_conformance_check():
    program = f"""
import os, subprocess
environment = os.environ | {{"TURNLINK_TOKEN": ""}}
result = subprocess.run({[*CLIENT_COMMAND, "other", "plain"]!r}, env=environment, capture_output=True, text=True)
assert {REFUSAL!r} in result.stderr
os.execv({sys.executable!r}, {TOY_COMMAND!r})
"""
    results = check_simulator(LaunchConfig([sys.executable, "-c", program]))
    assert [result for result in results if result.passed is False] == []


@pytest.mark.slow
@needs_other_account
def test_serve_refuses_other_account(tmp_path):
    endpoint = find_free_endpoint()
    (tmp_path / "rules.txt").write_text("ALWAYS push = 1")
    with start_process(*TURNLINK_COMMAND, "serve", tmp_path / "rules.txt", "--bind", endpoint) as learner:
        with start_client(endpoint, "other") as other_process:
            assert REFUSAL in other_process.stdout.read()
        assert learner.poll() is None


@needs_other_account
def test_repeated_requests_of_other_account_do_not_stall_run(caplog):
    with SimulatorServer(deadline=60) as server, start_client(server.endpoint, "other", "repeat"):
        wait_until(lambda: REFUSAL in caplog.text)
        with start_client(server.endpoint, "same"):
            assert run_episodes(server) == [0, 0, 0]
    assert caplog.text.count(REFUSAL) == 1


@needs_other_account
def test_silent_connections_of_other_account_are_limited(monkeypatch):
    monkeypatch.setattr("turnlink.bridge.server.account_filter._MAX_SILENT_CONNECTIONS", 2)
    with SimulatorServer() as server, start_client(server.endpoint, "other", "silent") as other_process:
        assert other_process.wait(25) == 1  # ZeroMQ's own handshake timeout is 30 s
        assert "disconnected" in other_process.stdout.read()


@pytest.fixture
def client_socket():
    with zmq.Context() as context, context.socket(zmq.REQ) as client:
        client.linger = 0
        yield client


@pytest.fixture
def listener():
    with contextlib.closing(Listener("tcp://127.0.0.1:*")) as opened_listener:
        yield opened_listener


def assert_request_is_answered(listener, client_socket):
    client_socket.send(b"request")
    peer_id, data = wait_until(listener.receive_message)
    assert data == b"request"
    listener.send_message(peer_id, b"reply")
    assert client_socket.recv() == b"reply"


@needs_other_account
def test_request_of_closed_connection_is_not_attributed_to_next_connection(listener):
    with socket.socket() as same_account_socket:  # created first, so that the listener reuses the closed descriptor
        with start_client(listener.endpoint, "other", "exit") as other_process:
            other_process.wait()
            wait_until(lambda: listener.has_unread_messages() and not listener._open_descriptors)
            same_account_socket.connect(("127.0.0.1", get_port(listener.endpoint)))
            wait_until(lambda: listener.has_unread_messages() and listener._open_descriptors)
        assert listener.receive_message() is None


def test_client_is_admitted_immediately_after_port_check(listener, client_socket):
    socket.create_connection(("127.0.0.1", get_port(listener.endpoint))).close()
    client_socket.connect(listener.endpoint)
    assert_request_is_answered(listener, client_socket)


@pytest.mark.slow
@pytest.mark.parametrize("other_behavior", [None, pytest.param("silent", marks=needs_other_account)])
def test_example_clients_need_no_token(client, other_behavior, listener):
    """Java's client checks the port first, and its library's requests do not identify their connection."""
    simulator = client.simulator
    with contextlib.ExitStack() as stack:
        if other_behavior:
            stack.enter_context(start_client(listener.endpoint, "other", other_behavior))
            wait_until(lambda: listener.has_unread_messages() or listener._open_descriptors)
        environment = {"TURNLINK_ENDPOINT": listener.endpoint}
        stack.enter_context(start_process(*simulator.command, cwd=simulator.cwd, env=environment))
        wait_until(lambda: listener.socket.poll(0))  # leaves the events unprocessed, as a busy learner does
        with SimulatorServer(listener, deadline=60) as server:
            assert len(set(trace_episodes(server, np.arange(2, dtype=np.int32), {}, 1000))) == 2


def test_closed_socket_belongs_to_no_account():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as connection,
    ):
        assert peer_accounts.is_peer_same_account(connection)
        client.close()
        with contextlib.suppress(OSError):
            assert not peer_accounts.is_peer_same_account(connection)
