"""The files and messages of a training run, for each kind of method."""

import itertools
import logging
import math

import pytest

from tests.support.faulty_sensor import OFFSET, make_faulty_sensor
from tests.support.paths import EXAMPLES
from tests.support.scenarios import make_schedule
from turnlink.bridge import InProcess
from turnlink.learner import load_policy
from turnlink.learner.policies.roles import RoleBasedPolicy
from turnlink.learner.rollout.episode_runner import EpisodeRunner
from turnlink.learner.trajectories.schedule import CaseTable
from turnlink.workflows import load_study, train
from turnlink.workflows.config.study import Study
from turnlink.workflows.execution.progress_files import read_progress_table
from turnlink.workflows.execution.training import run_training
from turnlink.workflows.execution.training_monitor import ProgressOutputs, TrainingMonitor

pytestmark = pytest.mark.slow

BEST_CONSTANT_SCORE = 0.35  # on the faulty sensor


def interrupt_after(monkeypatch, episode_count):
    """Raise KeyboardInterrupt when a batch is due after a run has finished `episode_count` episodes."""
    run_next_episodes = EpisodeRunner.run_next_episodes
    batch_sizes = []

    def run_or_interrupt(runner, queue, batch_size, *arguments):
        if sum(batch_sizes) >= episode_count:
            monkeypatch.undo()
            raise KeyboardInterrupt
        batch_sizes.append(batch_size)
        run_next_episodes(runner, queue, batch_size, *arguments)

    monkeypatch.setattr(EpisodeRunner, "run_next_episodes", run_or_interrupt)


def train_on_faulty_sensor(directory, learner, budget, baseline_scores=dict):
    study = Study.model_validate({"simulator": {"command": ["unused"]}, "budget": budget, "learners": {"a": learner}})
    runner = EpisodeRunner(InProcess(make_faulty_sensor()))
    outputs = ProgressOutputs.for_policy_file(directory / "policy.json")
    with TrainingMonitor(study, "a", "train a", runner, outputs, baseline_scores).track_run() as progress:
        return run_training(study, "a", 1, runner, [(CaseTable(),) * 2], progress=progress)


@pytest.mark.parametrize(
    ("method", "budget", "algorithm"),
    [
        ("strategy", 1500, "strategy"),
        ("tune", 60, "tune"),
        (f"{EXAMPLES / 'learner/climber.py'}:Climber", 1200, "Climber"),
        pytest.param("auto", 100, "actor-critic", marks=pytest.mark.extended),
    ],
    ids=["strategy", "tune", "user's", "auto"],
)
def test_interrupted_run_leaves_a_trained_policy_that_handles_missing_readings(
    tmp_path, monkeypatch, method, budget, algorithm
):
    learner = {"method": method}
    if method == "tune":
        threshold = f"tune({OFFSET - 1}, {OFFSET - 1}, {OFFSET + 1})"
        (tmp_path / "rules.txt").write_text(f"IF reading > {threshold} THEN guess = 1\nELSE guess = 0")
        learner["policy"] = str(tmp_path / "rules.txt")
    interrupt_after(monkeypatch, 0.7 * budget)
    with pytest.raises(KeyboardInterrupt):
        train_on_faulty_sensor(tmp_path, learner, budget)
    policy = load_policy(tmp_path / "policy.best-so-far.json")
    scores = EpisodeRunner(InProcess(make_faulty_sensor())).run_episodes(policy, make_schedule(100)).outcomes["score"]
    assert scores.mean() > BEST_CONSTANT_SCORE + 0.15
    assert policy.signature.decide_every == 1
    assert read_progress_table(tmp_path / "policy.progress.csv")[-1].algorithm == algorithm


def test_plain_lines_show_the_best_baseline(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("turnlink.workflows.execution.progress._MIN_REPORT_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("turnlink"), "propagate", True)
    caplog.set_level(logging.INFO, "turnlink")
    result = train_on_faulty_sensor(tmp_path, "strategy", 200, lambda: {"weak": 0.1, "mine": 0.25})
    rows = read_progress_table(tmp_path / "policy.progress.csv")
    scores_text = f"score {rows[-1].score:.4g}, best {rows[-1].best_score:.4g}, baseline 0.25 (mine)"
    assert caplog.messages[-1] == f"train a: {result.history['episodes']} episodes; {scores_text}"
    assert " of 200 episodes, about " in caplog.messages[0]
    assert caplog.messages[0].endswith("baseline 0.25 (mine)")
    assert rows[-1].episodes == result.history["episodes"]
    assert [row.best_score for row in rows] == list(itertools.accumulate((row.score for row in rows), max))
    assert not (tmp_path / "policy.best-so-far.json").exists()


@pytest.mark.parametrize("episode_count", [15, 130], ids=["joint constants", "second role"])
def test_best_policy_of_a_study_with_roles_controls_every_role(tmp_path, monkeypatch, episode_count):
    settings = {"set": {"turns": 5}, "coupling": "in-process", "budget": 200, "learners": {"adaptive": "strategy"}}
    study = load_study("valley", settings | {"roles": {"north": ["r"], "south": ["tau"]}})
    interrupt_after(monkeypatch, episode_count)
    with pytest.raises(KeyboardInterrupt):
        train(study, progress=tmp_path / "policy.json")
    policy = load_policy(tmp_path / "policy.best-so-far.json")
    assert isinstance(policy, RoleBasedPolicy)
    assert [list(role_policy.signature.outputs) for role_policy in policy.policies] == [["r"], ["tau"]]
    assert math.isfinite(read_progress_table(tmp_path / "policy.progress.csv")[-1].score)
