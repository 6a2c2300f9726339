"""Tests of client connections under tunnels, forks, signals and suspension."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests.support.processes import (
    TOY_COMMAND,
    TURNLINK_COMMAND,
    find_free_endpoint,
    get_port,
    posix_only,
    start_process,
    wait_until,
)
from tests.support.scenarios import make_schedule
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.bridge.client.connection import ClientConnection
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner

DESCRIPTION = {"agents": ["s"], "parameters": {"p": {"default": 0.5, "low": 0, "high": 1}}, "outcomes": ["score"]}


@contextlib.contextmanager
def open_tunnel(remote_endpoint):
    """Forward TCP connections to `remote_endpoint` like `ssh -L`: accept all, and close those that it refuses.

    Yields the local endpoint, and a growing list of the sockets that were closed.
    """
    closed_sockets = []

    def copy_stream(source, sink):
        with contextlib.suppress(OSError), sink:
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        with contextlib.suppress(OSError):
            while client_socket := server.accept()[0]:
                try:
                    remote_socket = socket.create_connection(("127.0.0.1", get_port(remote_endpoint)))
                except ConnectionRefusedError:
                    client_socket.close()
                    closed_sockets.append(client_socket)
                    continue
                for socket_pair in ((client_socket, remote_socket), (remote_socket, client_socket)):
                    threading.Thread(target=copy_stream, args=socket_pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}", closed_sockets
        with contextlib.suppress(OSError):  # only Linux needs, and allows, a shutdown to interrupt accept()
            server.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_client_retries_through_tunnel_until_server_starts(client):
    endpoint = find_free_endpoint()
    simulator = client.simulator
    with (
        open_tunnel(endpoint) as (tunnel_endpoint, closed_sockets),
        start_process(*simulator.command, cwd=simulator.cwd, env={"TURNLINK_ENDPOINT": tunnel_endpoint}) as process,
    ):
        start_time = time.monotonic()
        wait_until(
            lambda: (len(closed_sockets) > 20 and time.monotonic() > start_time + 3) or process.poll() is not None
        )
        with SimulatorServer(endpoint, deadline=20) as server:
            assert len(EpisodeRunner(server).run_episodes(Constant(), make_schedule(2)).outcomes["score"]) == 2
        assert process.wait(30) == 0


@pytest.mark.slow
def test_connection_closes_with_many_unread_monitor_events():
    with open_tunnel(find_free_endpoint()) as (tunnel_endpoint, closed_sockets):
        connection = ClientConnection(tunnel_endpoint)
        connection.socket.disconnect(tunnel_endpoint)
        connection.socket.reconnect_ivl = 1  # each attempt produces a monitor event
        connection.socket.connect(tunnel_endpoint)
        wait_until(lambda: len(closed_sockets) > 2500, 60)
        connection.close()
    assert connection.socket.closed


@posix_only("forks")
@pytest.mark.parametrize("fork_position", ["before", "after"])
def test_exit_of_forked_simulator_child_keeps_connection_open(fork_position):
    fork_code = "    if not (pid := os.fork()): sys.exit()\n    os.waitpid(pid, 0)\n"
    episode_code = "    episode.decide(s=[1])\n    episode.finish(score=episode.seed)\n"
    program = f"import os, sys\nfrom turnlink.bridge import episodes\nfor episode in episodes(**{DESCRIPTION}):\n"
    program += fork_code + episode_code if fork_position == "before" else episode_code + fork_code
    with SimulatorServer(launch_config=LaunchConfig([sys.executable, "-c", program]), deadline=20) as server:
        scores = EpisodeRunner(server).run_episodes(Constant(), make_schedule(5)).outcomes["score"]
    assert scores.tolist() == [0, 1, 2, 3, 4]
    assert not server.shutdown_errors


@posix_only("forks")
def test_exit_of_forked_learner_child_keeps_server_running():
    program = f"""
import os, sys, numpy
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.bridge.conformance.tracing import trace_episodes
with SimulatorServer(launch_config=LaunchConfig({TOY_COMMAND}), deadline=20) as server:
    first_traces = trace_episodes(server, numpy.arange(3, dtype="i4"), {{}}, 9)
    if not (pid := os.fork()): sys.exit()
    os.waitpid(pid, 0)
    print(first_traces == trace_episodes(server, numpy.arange(3, dtype="i4"), {{}}, 9))
"""
    # The program forks on purpose while ZeroMQ's I/O threads run, which Python warns about.
    with start_process(sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", program) as process:
        assert process.stdout.read() == "True\n"


@pytest.mark.slow
@posix_only("signals")
def test_client_tolerates_signals_and_suspension(client):
    simulator = client.simulator
    with SimulatorServer(deadline=60) as server:
        environment = {"TURNLINK_ENDPOINT": server.endpoint, "TURNLINK_DEADLINE": "4"}
        with start_process(*simulator.command, cwd=simulator.cwd, env=environment) as process:
            assert server.description
            # Each signal interrupts a blocking call, and the last pause exceeds the deadline.
            for pause_seconds in [0.001] * 150 + [4.5]:
                process.send_signal(signal.SIGSTOP)
                time.sleep(pause_seconds)
                process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
            time.sleep(0.2)
            assert len(EpisodeRunner(server).run_episodes(Constant(), make_schedule(2)).outcomes["score"]) == 2


@pytest.mark.slow
@posix_only("Ctrl-Z")
@pytest.mark.parametrize("command", ["train", pytest.param("study", marks=pytest.mark.extended)])
def test_ctrl_z_suspends_all_processes_without_causing_timeout(tmp_path, command):
    simulator = {"command": [*TOY_COMMAND, "slow=0.003", f"log={tmp_path}/log"], "workers": 2}
    settings = "budget: 150\nrepeats: 1\ntest_episodes: 5\nrules: []\nlearners: {adaptive: strategy}\ndeadline: 8"
    (tmp_path / "s.yaml").write_text(f"simulator: {simulator}\n{settings}")

    def is_process_tree_stopped(pid):
        """Ignore the watchdog processes, which only block on a pipe."""
        try:
            processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            statuses = {process.status() for process in processes if "read _" not in " ".join(process.cmdline())}
        except psutil.NoSuchProcess:
            return False
        return statuses <= {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}

    with start_process(*TURNLINK_COMMAND, command, "s.yaml", "--out", "out", cwd=tmp_path, process_group=0) as process:
        wait_until(lambda: (tmp_path / "log").exists() and len((tmp_path / "log").read_text().splitlines()) > 60)
        os.killpg(process.pid, signal.SIGTSTP)
        wait_until(lambda: is_process_tree_stopped(process.pid), 20)
        time.sleep(9)
        os.killpg(process.pid, signal.SIGCONT)
        output = process.stdout.read()
        assert process.wait() == 0, output
        assert "deadline" not in output
        assert "will be retried" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_client_and_server_enable_tcp_keepalive(client):
    simulator = client.simulator
    with (
        SimulatorServer() as server,
        start_process(*simulator.command, cwd=simulator.cwd, env={"TURNLINK_ENDPOINT": server.endpoint}),
    ):
        assert server.description

        def read_tcp_timers():
            """Return the active timer of each established socket of the server's port. Timer 2 is keepalive."""
            tables = "".join(Path("/proc/net", name).read_text() for name in ("tcp", "tcp6"))
            rows = (line.split() for line in tables.splitlines() if f":{get_port(server.endpoint):04X} " in line)
            return [row[5][:2] for row in rows if row[3] == "01"]

        wait_until(lambda: read_tcp_timers() == ["02", "02"], 10)
