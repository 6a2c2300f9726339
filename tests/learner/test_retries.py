"""Transient failures leave results unchanged, and deterministic errors are reported after few attempts."""

import sys

import numpy as np
import pytest

from tests.support.processes import start_process
from turnlink.bridge import LaunchConfig, PeerError, SimulatorServer
from turnlink.bridge.server.retry_policy import EpisodeLoss, LossReason, RetryPolicy
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.rollout.failure_handler import FailureHandler
from turnlink.learner.trajectories.schedule import Schedule

pytestmark = pytest.mark.faulty

# A model with y = x that ignores its seed. Each episode takes one turn, and each connection runs `capacity` of them.
SIMULATOR_TEMPLATE = """
import os, sys, msgpack, zmq
def is_first_call():
    try:
        return not os.mkdir("marker")
    except FileExistsError:
        return False
def record_failure():
    with open("failures", "a") as log:
        log.write("x")
{on_start}
description = dict(agents=["s"], parameters=dict(p=dict(choices=[0])), factors=dict(x=dict()), outcomes=["y"])
hello = dict(type="hello", version=1, description=description, capacity={capacity}, process="model")
poller, batches = zmq.Poller(), dict()
for _ in range({connection_count}):
    socket = zmq.Context.instance().socket(zmq.REQ)
    socket.connect(os.environ["TURNLINK_ENDPOINT"])
    socket.send(msgpack.packb(hello | dict(token=os.environ.get("TURNLINK_TOKEN"))))
    poller.register(socket, zmq.POLLIN)
while True:
    for socket, _ in poller.poll():
        if (reply := msgpack.unpackb(socket.recv()))["type"] != "orders":
            os._exit(0)
        message = dict(type="turn")
        if batch := batches.pop(socket, None):
            x = batch["factors"]["x"]
            message["ended"] = dict(episode=batch["episode"], outcomes=dict(y=x))
            {on_end}
        if batch := reply.get("start"):
            batches[socket], count = batch, len(batch["episode"])
            message["running"] = dict(episode=batch["episode"], agent_count=[1] * count, agents=dict(s=[0] * count))
        socket.send(msgpack.packb(message))
"""
CRASH_ONCE = "if 2 in x and is_first_call(): os._exit(3)"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_command(on_end="", on_start="", capacity=1, connection_count=1):
    program = SIMULATOR_TEMPLATE.format(
        on_end=on_end, on_start=on_start, capacity=capacity, connection_count=connection_count
    )
    return [sys.executable, "-c", program]


def run_episodes(server, episode_count=4, fallback_outcomes=None):
    """Return y for the episodes with x = 0, 1 and so on, whose seeds are 100 + x."""
    schedule = Schedule(np.arange(episode_count, dtype=np.int32) + 100, {"x": np.arange(episode_count, dtype=float)})
    runner = EpisodeRunner(server, failure_handler=FailureHandler(fallback_outcomes, ("y",)))
    return runner.run_episodes(Constant(), schedule).outcomes["y"].tolist()


def launch_simulator(worker_count=1, **options):
    return SimulatorServer(launch_config=LaunchConfig(build_command(**options), worker_count), deadline=60)


@pytest.mark.parametrize("fallback_outcomes", [None, {"y": -99}])
@pytest.mark.parametrize(("worker_count", "capacity"), [(1, 1), (3, 1), (1, 4)])
def test_transient_crash_of_seed_independent_model_is_not_a_failure(worker_count, capacity, fallback_outcomes):
    with launch_simulator(worker_count, on_end=CRASH_ONCE, capacity=capacity) as server:
        assert run_episodes(server, 4, fallback_outcomes) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [1, 4])
def test_transient_crash_is_not_a_failure_beside_a_deterministic_one(capacity):
    with launch_simulator(on_end="if 0 in x or (2 in x and is_first_call()): os._exit(3)", capacity=capacity) as server:
        assert run_episodes(server, 4, {"y": -99}) == [-99, 1, 2, 3]


@pytest.mark.parametrize("worker_count", [1, 2])
def test_transient_crash_before_hello_is_not_a_failure(worker_count):
    with launch_simulator(worker_count, on_start="if is_first_call(): os._exit(3)") as server:
        assert run_episodes(server) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("os._exit(3)", "exited with status 3"),
        ("message = dict(type='error', message='singular matrix')", "reported an error: singular matrix"),
        ("message['ended']['outcomes'] = dict(y=['text'])", "ended.outcomes.y"),
        ("os.kill(os.getpid(), 9)", "signal 9|status 9"),
    ],
)
def test_deterministic_error_is_reported_after_three_attempts(tmp_path, statement, cause):
    with (
        launch_simulator(on_end=f"if 2 in x: record_failure(); {statement}") as server,
        pytest.raises(PeerError, match=rf"(?s)the episode with seed 102, x = 2.0 failed 3 times: .*({cause})"),
    ):
        run_episodes(server)
    assert len((tmp_path / "failures").read_text()) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("condition", "connection_count"), [("700 in x", 1), ("x", 2)])
def test_deterministic_error_in_large_batch_is_isolated_with_few_restarts(tmp_path, condition, connection_count):
    on_end = f"if {condition}: record_failure(); os._exit(3)"
    with (
        launch_simulator(on_end=on_end, capacity=1024, connection_count=connection_count) as server,
        pytest.raises(PeerError, match=r"the episode with seed (800, x = 700|100, x = 0).0 failed 3 times"),
    ):
        run_episodes(server, 1024)
    assert len((tmp_path / "failures").read_text()) <= 6


def test_loss_of_manually_started_simulator_names_cause_and_episode(caplog):
    command = build_command("if 2 in x: message = dict(type='error', message='singular matrix')")
    expected_text = "singular matrix, in the episode with seed 102, x = 2.0"
    with SimulatorServer(deadline=60) as server, start_process(*command, env={"TURNLINK_ENDPOINT": server.endpoint}):
        assert run_episodes(server, 2) == [0, 1]
        server._check_connect_timeout = lambda seconds, check=server._check_connect_timeout: check(seconds + 60)
        with pytest.raises(PeerError, match=f"no simulator connected.*{expected_text}"):
            run_episodes(server)
    assert expected_text in caplog.text


def count_attempts(retry_policy, turn_indices):
    """Return the number of crashes, on the successive `turn_indices`, after which an episode is abandoned."""
    losses = [EpisodeLoss(LossReason.CRASHED, "", turn_index) for turn_index in turn_indices]
    return next(count for count in range(1, len(losses) + 1) if retry_policy.find_abandon_reason(losses[:count]))


@pytest.mark.parametrize(("loss_counts", "expected_count"), [([], 3), ([1] + [0] * 200, 3), ([1, 0, 0] * 9, 8)])
def test_attempts_increase_with_rate_of_transient_failures(loss_counts, expected_count):
    retry_policy = RetryPolicy()
    for loss_count in loss_counts:
        retry_policy.record_completion(loss_count)
    assert count_attempts(retry_policy, [5] * 20) == expected_count


def test_crashes_on_different_turns_are_not_a_deterministic_error():
    assert count_attempts(RetryPolicy(), range(20)) == 8
