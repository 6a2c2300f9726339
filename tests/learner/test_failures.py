"""Failure handling and checkpoint recovery: crashes, missing outcomes, and nondeterministic simulators."""

import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from tests.support.processes import run_turnlink
from tests.support.scenarios import make_schedule
from turnlink.bridge import LaunchConfig, Parameter, PeerError, SimulatorServer, TurnlinkError
from turnlink.learner import Constant, Signature
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.rollout.failure_handler import FailureHandler
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.workflows import load_study, train

pytestmark = pytest.mark.faulty

SIMULATOR_TEMPLATE = """
import json, os, random, sys, zmq, msgpack
socket = zmq.Context().socket(zmq.REQ)
socket.connect(os.environ["TURNLINK_ENDPOINT"])
def send_message(**message):
    socket.send(msgpack.packb(message))
    return reply if (reply := msgpack.unpackb(socket.recv()))["type"] == "orders" else os._exit(0)
parameters = {"p": {"default": 0, "low": 0, "high": 1}}
description = {"agents": ["x"], "parameters": parameters, "outcomes": ["success", "arrival"]}
reply = send_message(type="hello", version=1, token=os.environ["TURNLINK_TOKEN"], description=description)
while start := reply["start"]:
    seed = start["seed"][0]
    %s
    p = send_message(type="turn", running={"episode": start["episode"], "agent_count": [1], "agents": {"x": [draw]}})
    p, won = p["parameters"]["p"][0], draw < 0.8
    %s
    outcomes = {"success": [won], "arrival": [10 + p if won else None]}
    reply = send_message(type="turn", ended={"episode": start["episode"], "outcomes": outcomes})
"""
SEEDED = "draw = seed % 10 / 10"
UNSEEDED = "draw = random.random()"
CRASH_ON_LOSS = "won or os._exit(3)"


def run_simulator(draw_statement, final_statement, episode_count, failure_handler, policy=None, **options):
    """Launch `SIMULATOR_TEMPLATE` with the two statements inserted, and return the outcomes of its episodes."""
    command = [sys.executable, "-c", SIMULATOR_TEMPLATE % (draw_statement, final_statement)]
    with SimulatorServer(launch_config=LaunchConfig(command)) as server:
        runner = EpisodeRunner(server, failure_handler=failure_handler, **options)
        return runner.run_episodes(policy or Constant(), make_schedule(episode_count)).outcomes


def test_missing_outcome_is_an_error_only_if_required_without_a_fallback():
    failure_handler = FailureHandler(required_outcomes=("success",))
    outcomes = run_simulator(SEEDED, "", 10, failure_handler)
    assert outcomes["success"].mean() == 0.8
    assert np.isnan(outcomes["arrival"]).sum() == 2
    assert not failure_handler.retried_count
    with pytest.raises(TurnlinkError, match=r"seed 8 is missing the required outcome arrival.*on_failure"):
        run_simulator(SEEDED, "", 10, FailureHandler(required_outcomes=("arrival",)))
    assert run_simulator(SEEDED, "", 10, FailureHandler({"arrival": 60}, ("arrival",)))["arrival"].mean() == 20


def test_repeated_crash_names_the_episode_and_keeps_finished_episodes(tmp_path):
    message = r"(?s)the episode with seed 8 failed 3 times.*status 3.*on_failure: \{success"
    with closing(Checkpoint(tmp_path / "log", "")) as checkpoint, pytest.raises(PeerError, match=message):
        run_simulator(SEEDED, CRASH_ON_LOSS, 9, FailureHandler(required_outcomes=("success",)), checkpoint=checkpoint)
    restored_counts = []

    def record_progress(episode_count, is_restored):
        if is_restored:
            restored_counts.append(episode_count)

    with closing(Checkpoint(tmp_path / "log", "")) as checkpoint:
        run_simulator(SEEDED, "", 9, FailureHandler(), checkpoint=checkpoint, on_progress=record_progress)
    assert sum(restored_counts) == 8


def test_repeated_crash_gets_the_fallback_outcomes():
    failure_handler = FailureHandler({"success": 0}, ("success",))
    assert run_simulator(SEEDED, CRASH_ON_LOSS, 9, failure_handler)["success"].tolist() == [1] * 8 + [0]
    assert failure_handler.failed_count == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crash_call", "is_deterministic"), [("os._exit(3)", None), ("os._exit(0)", False), ("os.abort()", False)]
)
def test_crash_of_a_nondeterministic_simulator_is_not_retried(crash_call, is_deterministic, tmp_path):
    marker = repr(str(tmp_path / "crashed"))
    crash_once = f"os.path.exists({marker}) or os.mkdir({marker}) or {crash_call}"
    with pytest.raises(PeerError, match="cannot be retried"):
        run_simulator(UNSEEDED, crash_once, 6, FailureHandler(is_deterministic=is_deterministic))


def test_batch_crash_of_a_nondeterministic_simulator_is_not_retried():
    program = """
import os, numpy
from turnlink.bridge import Description, EndedEpisodes, StepResponse, run_batch_client
class BatchSimulator:
    settings = {"agents": ["x"], "parameters": {"p": {"choices": [0]}}, "outcomes": ["success"], "seeded": False}
    description, capacity = Description.from_dict(settings), 4
    def step(self, request):
        episodes = request.start.episode
        len(episodes) < 4 or os._exit(3)
        return StepResponse(None, EndedEpisodes(episodes, numpy.ones((1, len(episodes)))))
run_batch_client([BatchSimulator()])
"""
    with (
        pytest.raises(PeerError, match="an unidentified episode of a batch"),
        SimulatorServer(launch_config=LaunchConfig([sys.executable, "-c", program])) as server,
    ):
        EpisodeRunner(server, failure_handler=FailureHandler({"success": 0})).run_episodes(Constant(), make_schedule(4))


@pytest.mark.slow
def test_crash_of_a_nondeterministic_simulator_gets_the_fallback_outcomes():
    failure_handler = FailureHandler({"success": 0}, ("success",), is_deterministic=False)
    loss_count = 60 - run_simulator(UNSEEDED, CRASH_ON_LOSS, 60, failure_handler)["success"].sum()
    assert loss_count > 0
    assert failure_handler.failed_count == loss_count
    assert failure_handler.retried_count == loss_count


def test_checkpoint_does_not_restore_episodes_of_a_different_policy(tmp_path):
    for value in (0.25, 0.75):
        policy = Constant(Signature({"p": Parameter(0, 0, 1)}), np.array([value]))
        with closing(Checkpoint(tmp_path / "log", "")) as checkpoint:
            outcomes = run_simulator(SEEDED, "", 1, FailureHandler(), policy, checkpoint=checkpoint)
        assert outcomes["arrival"] == 10 + value


def test_training_discards_the_checkpoint_after_an_untracked_simulator_change(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(
        SIMULATOR_TEMPLATE % (SEEDED, "p, won = abs(p - float(os.environ['OPTIMUM'])), True")
    )
    settings = "objective: {outcome: arrival, direction: minimise}\nbudget: 100"
    (tmp_path / "s.yaml").write_text(f"simulator: {{command: [python, model.py]}}\n{settings}")
    for optimum in (0.2, 0.9):
        monkeypatch.setenv("OPTIMUM", str(optimum))
        policy = train(load_study(tmp_path / "s.yaml"), "fixed", checkpoint=tmp_path / ".log.checkpoint")
        assert policy.values[0, 0] == pytest.approx(optimum, abs=0.05)


@pytest.mark.slow
def test_report_states_failures_missing_outcomes_and_nondeterminism(tmp_path):
    (tmp_path / "model.py").write_text(SIMULATOR_TEMPLATE % (UNSEEDED, "seed % 32 != 2 or os._exit(3)"))
    (tmp_path / "mine.txt").write_text("IF x > 0.5 THEN p = 1\nOTHERWISE p = 0")
    settings = "budget: 20\nrepeats: 1\ntest_episodes: 32\non_failure: {success: 0}\nbaselines: {mine: mine.txt}"
    (tmp_path / "s.yaml").write_text(
        f"simulator: {{command: [python, model.py]}}\n{settings}\nlearners: {{adaptive: fixed}}"
    )
    run_turnlink("study", "s.yaml", cwd=tmp_path, allow_simulator_loss=True)
    episodes, comparison = (pd.read_csv(tmp_path / f"results/{name}.csv") for name in ("episodes", "comparison"))
    crashed_episodes = episodes[episodes["seed"] % 32 == 2]
    assert comparison["policy"].tolist() == ["untuned", "fixed", "mine", "adaptive"]
    assert len(crashed_episodes) > 0
    assert comparison["failed"].sum() == len(crashed_episodes)
    assert (crashed_episodes["success"] == 0).all()
    assert (episodes["arrival"].isna() == (episodes["success"] == 0)).all()
    report = (tmp_path / "results/report.html").read_text()
    assert "did not repeat episodes from their seeds" in report
    assert "failed in the test" in report
    assert "missing in " in report
    assert "found nothing better than a constant setting" in report
    assert "Adaptive agents" not in report
