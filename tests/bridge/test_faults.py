"""Tests of recovery from simulator processes that crash, hang, send invalid messages or start first."""

import contextlib
import logging
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import zmq

from tests.support.policies import make_random_network
from tests.support.processes import (
    IS_WINDOWS,
    NEW_PROCESS_GROUP,
    TOY_COMMAND,
    TURNLINK_COMMAND,
    filter_live_processes,
    find_free_endpoint,
    press_ctrl_c,
    run_turnlink,
    start_process,
    wait_until,
)
from tests.support.scenarios import are_columns_equal, make_schedule
from turnlink.bridge import LaunchConfig, Parameter, PeerError, SimulatorServer
from turnlink.bridge.server.episode_queue import EpisodeQueue
from turnlink.learner import Constant, Signature, save_policy
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.rollout.policy_executor import PolicyExecutor

pytestmark = pytest.mark.faulty

POLICY = make_random_network(Signature({"push": Parameter(0, 0, 1)}, "features", ("signal", "previous_push")))
SIGNAL_IGNORING_PROGRAM = """
import signal, subprocess, time
subprocess.Popen(%s)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
time.sleep(500)
"""


def run_toy_episodes(*faults, episode_count=30, worker_count=1, deadline=60, **options):
    with SimulatorServer(
        launch_config=LaunchConfig([*TOY_COMMAND, *faults], worker_count), deadline=deadline
    ) as server:
        return EpisodeRunner(server, **options).run_episodes(POLICY, make_schedule(episode_count), "decisions")


@pytest.fixture(scope="module")
def reference_result():
    return run_toy_episodes()


def get_process_with_children(process):
    """Include the children, because a virtual environment's python.exe on Windows is only a launcher."""
    return [*psutil.Process(process.pid).children(), psutil.Process(process.pid)]


def has_established_connection(process):
    members = get_process_with_children(process)
    return any(connection.status == "ESTABLISHED" for member in members for connection in member.net_connections())


@contextlib.contextmanager
def start_toy_manually(server, *faults):
    with start_process(*TOY_COMMAND, *faults, env={"TURNLINK_ENDPOINT": server.endpoint}) as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "worker_count", "crash_count"),
    [("transient-crashes={}", 1, 9), ("transient-crashes={}", 3, 9), ("once", 2, 0), ("slow=0.002", 3, 0)],
)
def test_results_are_independent_of_crashes_exits_and_worker_count(
    reference_result, fault, worker_count, crash_count, tmp_path
):
    result = run_toy_episodes(fault.format(tmp_path), worker_count=worker_count)
    assert len(list(tmp_path.iterdir())) >= crash_count  # probe episodes may crash too
    assert are_columns_equal(result.outcomes, reference_result.outcomes)
    assert are_columns_equal(result.turns._asdict(), reference_result.turns._asdict())


def test_repeated_crash_raises_with_exit_status_and_output(caplog):
    with pytest.raises(PeerError, match=r"(?s)3 times.*toy.py\W? \W?crash.*exited with status 3.*injected crash"):
        run_toy_episodes("crash")
    assert "will be retried" in caplog.text


def test_exit_before_hello_raises_with_exit_status_and_output():
    message = r"(?s)before sending a hello message.*status 1.*No module named nothing_here"
    with (
        pytest.raises(PeerError, match=message),
        SimulatorServer(launch_config=LaunchConfig([sys.executable, "-m", "nothing_here"])) as server,
    ):
        _ = server.description


@pytest.mark.slow
def test_unresponsive_simulator_times_out():
    with pytest.raises(PeerError, match="unresponsive past the deadline of 3 s"):
        run_toy_episodes("slow=100", deadline=3)


@pytest.mark.slow
def test_deadline_applies_per_message_and_not_per_run():
    assert len(run_toy_episodes("slow=0.5", episode_count=2, deadline=3).outcomes["score"]) == 2


def test_episode_exceeding_max_turns_raises():
    with pytest.raises(PeerError, match="has not ended after 50 turns"):
        run_toy_episodes("endless", max_turns=50)


@pytest.mark.slow
@pytest.mark.parametrize("action", ["kill", "suspend"])
def test_episodes_of_killed_or_suspended_simulator_are_reassigned(reference_result, caplog, tmp_path, action):
    log = tmp_path / "log"
    with (
        SimulatorServer(deadline=6) as server,
        start_toy_manually(server, "slow=0.05", f"log={log}") as faulty_process,
        contextlib.ExitStack() as stack,
    ):

        def inject_fault():
            wait_until(log.exists)
            time.sleep(0.12)
            for process in get_process_with_children(faulty_process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    getattr(process, action)()
            stack.enter_context(start_toy_manually(server))

        (fault_thread := threading.Thread(target=inject_fault)).start()
        result = EpisodeRunner(server).run_episodes(POLICY, make_schedule(30))
        fault_thread.join()
    assert are_columns_equal(result.outcomes, reference_result.outcomes)
    assert ("has disconnected" if action == "kill" else "unresponsive past the deadline") in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "running.agents.id is nan in row 0"),
        ("invalid-msgpack", "expected one msgpack map"),
        ("huge", "over the limit of 16,777,216"),
        ("version=2", "version is 2, but this learner supports version 1"),
        ("unknown-episode", "episode 99 is not assigned to this connection"),
        ("errors", "description.outcomes differs"),
    ],
)
def test_invalid_message_gets_error_reply_without_affecting_results(reference_result, fault, message):
    with SimulatorServer() as server, start_toy_manually(server, "slow=0.003"):
        runner = EpisodeRunner(server)
        assert server.description.name == "toy"
        with start_toy_manually(server, fault) as faulty_process:
            while faulty_process.poll() is None:
                assert are_columns_equal(
                    runner.run_episodes(POLICY, make_schedule(30)).outcomes, reference_result.outcomes
                )
            assert message in faulty_process.stdout.read()


def test_client_without_token_is_rejected():
    with (
        SimulatorServer(launch_config=LaunchConfig(TOY_COMMAND)) as server,
        start_toy_manually(server) as unauthorized_process,
    ):
        while unauthorized_process.poll() is None:
            EpisodeRunner(server).run_episodes(POLICY, make_schedule(20))
        assert "invalid token" in unauthorized_process.stdout.read()


def test_multipart_request_is_rejected(reference_result):
    with (
        SimulatorServer(launch_config=LaunchConfig(TOY_COMMAND)) as server,
        zmq.Context() as context,
        context.socket(zmq.REQ) as client,
    ):
        client.connect(server.endpoint)
        client.send_multipart([b"a", b"b", b"c"])
        while not client.poll(0):
            result = EpisodeRunner(server).run_episodes(POLICY, make_schedule(30))
            assert are_columns_equal(result.outcomes, reference_result.outcomes)
        assert b"expected one frame" in client.recv()


@pytest.mark.slow
def test_simulator_started_before_learner_detects_its_exit(tmp_path):
    endpoint = find_free_endpoint()
    signature = Signature({"turn": Parameter(0, 0, 45, choices=(0, 45))}, "features", ("distance",))
    save_policy(make_random_network(signature), tmp_path / "p")
    with start_process(*TURNLINK_COMMAND, "simulator", "evasion", "--connect", endpoint) as simulator:
        time.sleep(1.5)
        with start_process(*TURNLINK_COMMAND, "serve", tmp_path / "p", "--bind", endpoint) as learner:
            wait_until(lambda: has_established_connection(learner))
            time.sleep(0.5)
        assert simulator.wait(60) == 1
        assert f"the learner at {endpoint} disconnected" in simulator.stdout.read()


def test_client_times_out_without_learner():
    arguments = "simulator", "evasion", "--connect", find_free_endpoint(), "--deadline", 0.3
    assert "was not reachable within the deadline" in run_turnlink(*arguments, expect_failure=True).stderr


@pytest.mark.slow
@pytest.mark.parametrize("action", ["interrupt", "terminate", "kill"])
@pytest.mark.parametrize("command", ["train", "study"])
def test_descendants_exit_when_command_is_stopped(tmp_path, action, command):
    (tmp_path / "ignore_signals.py").write_text(SIGNAL_IGNORING_PROGRAM % ascii([*TOY_COMMAND, "slow=0.01", "log=log"]))
    (tmp_path / "s.yaml").write_text(
        "simulator: {command: python ignore_signals.py, workers: 2}\nlearners: {adaptive: }"
    )
    with start_process(
        *TURNLINK_COMMAND, command, "s.yaml", "--out", "out", cwd=tmp_path, **NEW_PROCESS_GROUP
    ) as process:
        wait_until((tmp_path / "log").exists)
        list_descendants = psutil.Process(process.pid).children
        descendants = wait_until(lambda: len(children := list_descendants(recursive=True)) >= 6 and children)
        if action == "interrupt" and IS_WINDOWS:
            press_ctrl_c(process)
        elif action == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            getattr(process, action)()
        assert process.wait(60) != 0
        wait_until(lambda: not filter_live_processes(descendants), 30)


@pytest.mark.slow
def test_hanging_episode_is_logged_and_abandoned_after_two_timeouts(caplog, monkeypatch):
    monkeypatch.setattr("turnlink.bridge.server.simulator_server._INITIAL_IDLE_LOG_SECONDS", 2)
    caplog.set_level(logging.INFO, "turnlink.bridge.server.simulator_server")
    with (
        pytest.raises(PeerError, match="the episode with seed 3 hung twice"),
        SimulatorServer(launch_config=LaunchConfig([*TOY_COMMAND, "hangs=3"], 2), deadline=5) as server,
    ):
        EpisodeRunner(server).run_episodes(Constant(), make_schedule(8))
    assert "has not responded for 2 s, in the episode with seed 3" in caplog.text
    assert caplog.text.count("past the deadline") == 1  # the second timeout is raised instead of logged


def test_decide_every_applies_to_simulator_without_holds():
    turns = run_toy_episodes(decide_every=3).turns
    assert np.unique(turns.turn).tolist() == [0, 3]


def test_serve_sets_factors(tmp_path):
    endpoint = find_free_endpoint()
    save_policy(POLICY, tmp_path / "p")
    with start_process(*TOY_COMMAND, f"log={tmp_path}/log", env={"TURNLINK_ENDPOINT": endpoint}):
        table = run_turnlink("serve", tmp_path / "p", "--bind", endpoint, "--episodes", 2, "--set", "Level=0.25").stdout
    assert table.startswith("episode,seed,level,")
    assert (tmp_path / "log").read_text().count(" 0.25\n") == 2


def test_serve_forever_creates_new_queues_for_different_simulators():
    served_outcomes = []

    def create_queue(description):
        served_outcomes.append(description.outcomes)
        if min(served_outcomes.count(outcomes) for outcomes in (("error",), ("score", "success"))) > 3:
            raise KeyboardInterrupt
        return EpisodeQueue(
            make_schedule(2).seeds, {}, PolicyExecutor(POLICY, description, make_schedule(2)), len(description.outcomes)
        )

    with (
        SimulatorServer() as server,
        start_toy_manually(server),
        start_toy_manually(server, "errors"),
        pytest.raises(KeyboardInterrupt),
    ):
        server.serve_forever(create_queue)
