"""Tests of endpoint validation and CURVE authentication."""

import pytest

from tests.support.processes import IS_WINDOWS, TURNLINK_COMMAND, posix_only, run_turnlink, start_process
from turnlink.bridge import PeerError, SimulatorServer, TurnlinkError
from turnlink.bridge.client.connection import ClientConnection


def build_client_arguments(server, deadline):
    return "simulator", "evasion", "--connect", server.endpoint, "--deadline", deadline


def assert_client_is_rejected(*arguments):
    assert "refused the connection" in run_turnlink(*arguments, expect_failure=True).stderr


@pytest.mark.parametrize("endpoint", ["tcp://0.0.0.0:*", "tcp://*:*", "tcp://[::]:*"])
def test_non_loopback_endpoint_requires_keys(endpoint):
    with pytest.raises(TurnlinkError, match="requires CURVE keys"):
        SimulatorServer(endpoint)


@posix_only("ipc endpoints")
def test_ipc_path_in_use_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("user data")
    with pytest.raises(TurnlinkError, match="exists and is not a socket"):
        SimulatorServer("ipc://notes")
    with SimulatorServer("ipc://socket"), pytest.raises(TurnlinkError, match="already in use by another process"):
        SimulatorServer("ipc://socket")
    assert (tmp_path / "notes").read_text() == "user data"


def test_curve_accepts_only_allowed_keys(tmp_path):
    run_turnlink("keys", tmp_path, "lab", "revoked")
    (tmp_path / "learner/allowed/revoked.key").unlink()
    if not IS_WINDOWS:
        assert (tmp_path / "lab/own.key_secret").stat().st_mode & 0o077 == 0
    with SimulatorServer(keys_directory=tmp_path / "learner") as server:
        arguments = build_client_arguments(server, deadline=60)
        assert_client_is_rejected(*arguments)
        assert_client_is_rejected(*arguments, "--keys", tmp_path / "revoked")
        with start_process(*TURNLINK_COMMAND, *arguments, env={"TURNLINK_KEYS": str(tmp_path / "lab")}):
            assert server.description.name == "evasion game"


@pytest.mark.slow
def test_client_with_wrong_server_key_is_rejected_before_deadline(tmp_path):
    for name in ("expected", "unrelated"):
        run_turnlink("keys", tmp_path / name)
    with SimulatorServer(keys_directory=tmp_path / "expected/learner") as server:
        arguments = build_client_arguments(server, deadline=100)
        assert_client_is_rejected(*arguments, "--keys", tmp_path / "unrelated/simulator")


@pytest.mark.slow
def test_running_server_applies_changes_to_allowed_keys(tmp_path):
    run_turnlink("keys", tmp_path, "revoked")
    with SimulatorServer(keys_directory=tmp_path / "learner") as server:
        (tmp_path / "learner/allowed/revoked.key").unlink()
        arguments = build_client_arguments(server, deadline=20)
        assert_client_is_rejected(*arguments, "--keys", tmp_path / "revoked")
        run_turnlink("keys", tmp_path, "new")
        with start_process(*TURNLINK_COMMAND, *arguments, "--keys", tmp_path / "new"):
            assert server.description.name == "evasion game"


@pytest.mark.parametrize("use_revoked_key", [False, True])
def test_rejection_before_first_request_raises_on_send(tmp_path, use_revoked_key):
    run_turnlink("keys", tmp_path, "lab", "revoked")
    (tmp_path / "learner/allowed/revoked.key").unlink()
    with SimulatorServer(keys_directory=tmp_path / "learner") as server:
        for _ in range(5):
            connection = ClientConnection(server.endpoint, 20, tmp_path / "revoked" if use_revoked_key else None)
            assert connection._monitor.poll(20_000)
            connection.socket.poll(100)  # lets the socket process the disconnect
            with pytest.raises(PeerError, match="refused the connection"):
                connection.send_and_receive({"type": "hello"})
            connection.close()
