"""Tests of the heartbeat thread, which services connections while the learner is busy."""

import importlib
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.faulty_sensor import make_faulty_sensor
from tests.support.processes import TOY_COMMAND, start_process, wait_until
from tests.support.relay import open_relayed_server
from tests.support.scripted_simulator import make_simulator_arena
from turnlink.bridge import LaunchConfig, PeerError, SimulatorServer
from turnlink.bridge.conformance.tracing import trace_episodes
from turnlink.learner.reinforcement.actor_critic_trainer import ActorCriticTrainer

DEADLINE_SECONDS = 3
CLIENT_PROGRAM = f"""
from turnlink.bridge import episodes
p = dict(default=0, low=0, high=1)
for episode in episodes(deadline={DEADLINE_SECONDS}, agents=["s"], parameters=dict(p=p), outcomes=["score"]):
    episode.decide(s=[1])
    episode.finish(score=episode.seed)
"""
CLIENT_COMMAND = [sys.executable, "-c", CLIENT_PROGRAM]


def can_run_episodes(server):
    """Run three episodes without a policy, whose first call could block on JIT compilation."""
    return len(set(trace_episodes(server, np.arange(3, dtype=np.int32), {}, 9))) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "open_server", [lambda: SimulatorServer(deadline=60), open_relayed_server], ids=["directly", "relayed"]
)
def test_simulator_does_not_time_out_while_learner_is_busy(open_server):
    with open_server() as server, start_process(*CLIENT_COMMAND, env={"TURNLINK_ENDPOINT": server.endpoint}) as process:
        assert can_run_episodes(server)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(DEADLINE_SECONDS + 2)
        assert can_run_episodes(server)


@pytest.mark.slow
def test_simulator_does_not_time_out_during_a_fit():
    importlib.import_module("turnlink.learner.reinforcement.soft_actor_critic")  # loading JAX holds the GIL
    arena = make_simulator_arena(make_faulty_sensor(0), 20)
    with (
        SimulatorServer(deadline=60) as server,
        start_process(*CLIENT_COMMAND, env={"TURNLINK_ENDPOINT": server.endpoint}),
    ):
        assert can_run_episodes(server)
        trainer = ActorCriticTrainer(arena, arena.remaining)
        end_time = time.monotonic() + DEADLINE_SECONDS + 1
        while time.monotonic() < end_time:
            trainer.imitate_guide(arena, None)
        assert can_run_episodes(server)


def test_error_on_heartbeat_thread_is_raised_by_next_run():
    with SimulatorServer(launch_config=LaunchConfig([*TOY_COMMAND, "version=7"])) as server:
        wait_until(lambda: server._worker_pool._active_workers[0].has_exited)
        with pytest.raises(PeerError, match="was refused: version is 7"):
            can_run_episodes(server)
