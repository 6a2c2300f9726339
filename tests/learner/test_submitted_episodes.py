"""Submitted episodes run while the learner is busy, and several batches share the simulators."""

import itertools
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from tests.learner.test_retries import CRASH_ONCE, build_command
from tests.support.processes import wait_until
from tests.support.threaded_simulator import make_runner_arena, serve_in_thread
from turnlink.bridge import LaunchConfig, SimulatorServer
from turnlink.learner import Constant
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.rollout.failure_handler import FailureHandler
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.learner.trajectories.schedule import Schedule

TIMEOUT_SECONDS = 60


def create_constant(arena, push):
    return Constant(arena.signature, np.array([push]))


def play_one_turn(episode):
    return episode.decide(x=[0])["push"][0]


def test_submitted_episodes_run_before_they_are_awaited():
    ended_count = threading.Semaphore(0)
    switch_interval_seconds = sys.getswitchinterval()
    with serve_in_thread(play_one_turn, agents=["x"]) as runner:
        runner.on_progress = lambda count, is_restored: count and ended_count.release(count)
        arena = make_runner_arena(runner, 5)
        batches = [arena.submit_episodes(create_constant(arena, push), 2) for push in (0.25, 0.75)]
        for _ in range(4):
            assert ended_count.acquire(timeout=TIMEOUT_SECONDS)
        assert arena.remaining == 1
        assert not arena.history.measure_batches
        assert batches[1].wait_for_result().score.tolist() == [0.75, 0.75]
        assert arena.play(create_constant(arena, 0.5), 1).score.tolist() == [0.5]
        assert batches[0].wait_for_result().score.tolist() == [0.25, 0.25]
        assert batches[0].wait_for_result() is batches[0].wait_for_result()
    assert sys.getswitchinterval() == pytest.approx(switch_interval_seconds, rel=0.01)


def test_later_batches_run_in_order_while_a_straggler_is_running():
    last_batch_started = threading.Event()
    ended_pushes = []

    def play_episode(episode):
        push = play_one_turn(episode)
        if push == 0:
            assert last_batch_started.wait(TIMEOUT_SECONDS)
        ended_pushes.append(push)
        if push == 1:
            last_batch_started.set()
        return push

    with serve_in_thread(play_episode, thread_count=2, agents=["x"]) as runner:
        arena = make_runner_arena(runner, 4)
        policies = [create_constant(arena, push) for push in (0, 0.25, 0.5, 1)]
        assert arena.evaluate_policies(policies, arena.draw(1)).ravel().tolist() == [0, 0.25, 0.5, 1]
    assert ended_pushes == [0.25, 0.5, 1, 0]


def test_limit_applies_to_all_batches_together():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def play_episode(episode):
        barrier.wait()
        return play_one_turn(episode)

    with serve_in_thread(play_episode, thread_count=3, agents=["x"]) as runner:
        arena = make_runner_arena(runner, 4)
        connections = runner.coupling._connections.values()
        with runner.coupling.limit_running_episodes(2):
            with runner.coupling.pause_submissions():
                batches = [arena.submit_episodes(create_constant(arena, 1), 1) for _ in range(4)]
                assigned_count = sum(len(connection.assigned_episodes) for connection in connections)
            scores = [batch.wait_for_result().score.item() for batch in batches]
    assert assigned_count == 2
    assert scores == [1] * 4


@pytest.mark.parametrize("error_type", [ValueError, SystemExit])
def test_policy_error_on_the_background_thread_is_raised_by_the_wait(error_type):
    was_called = threading.Event()

    class FailingPolicy(Constant):
        def compute_decisions(self, policy_input):
            was_called.set()
            raise error_type("policy failure")

    def run_failing_policy():
        with serve_in_thread(play_one_turn, agents=["x"]) as runner:
            arena = make_runner_arena(runner, 1)
            batch = arena.submit_episodes(FailingPolicy(arena.signature), 1)
            assert was_called.wait(TIMEOUT_SECONDS)
            batch.wait_for_result()

    with pytest.raises(error_type, match="policy failure"):
        run_failing_policy()


def test_batch_that_was_never_awaited_is_restored_from_the_checkpoint(tmp_path):
    episode_numbers = itertools.count()

    def play_episode(episode):
        play_one_turn(episode)
        return next(episode_numbers)

    with serve_in_thread(play_episode, agents=["x"]) as runner:
        for awaited_index, expected_scores in ((1, [2, 3]), (0, [0, 1])):
            with closing(Checkpoint(tmp_path / "checkpoint", "")) as runner.checkpoint:
                arena = make_runner_arena(runner, 4)
                batches = [arena.submit_episodes(create_constant(arena, 1), 2) for _ in range(2)]
                assert batches[awaited_index].wait_for_result().score.tolist() == expected_scores


@pytest.mark.faulty
def test_crash_of_a_process_with_several_batches_loses_no_episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch_config = LaunchConfig(build_command(on_end=CRASH_ONCE, connection_count=3))
    with SimulatorServer(launch_config=launch_config, deadline=TIMEOUT_SECONDS) as server:
        runner = EpisodeRunner(server, failure_handler=FailureHandler(None, ("y",)))
        wait_until(lambda: len(server._connections) == 3)
        with server.pause_submissions():
            rollouts = [
                runner.submit_episodes(Constant(), Schedule(np.array([100 + x], np.int32), {"x": np.array([x], float)}))
                for x in (2, 3, 4, 5)
            ]
        assert [rollout.wait_for_result().outcomes["y"].item() for rollout in rollouts] == [2, 3, 4, 5]
    assert runner.failure_handler.retried_count >= 2
