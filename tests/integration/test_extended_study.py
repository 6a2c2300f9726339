"""Raising `budget` and `test_episodes` of a finished study, and pruning its earlier results."""

import sys

import numpy as np
import pytest

from tests.support.file_trees import write_files
from tests.support.processes import read_published_files, run_turnlink
from turnlink.bridge import TurnlinkError
from turnlink.learner.trajectories.schedule import sample_seeds
from turnlink.workflows import load_results, prune

pytestmark = pytest.mark.slow

PROBE_SEEDS = set(sample_seeds(np.random.default_rng(0), 1024, "train").tolist())
MODEL = """
import random
from turnlink.bridge import episodes

push = {"default": 0, "low": 0, "high": 1}
for episode in episodes(agents=["x"], parameters={"push": push}, outcomes=["score"]):
    with open("../played.log", "a") as log:
        print(episode.seed, file=log)
    x = random.Random(episode.seed).random()
    episode.finish(score=-abs(float(episode.decide(x=[x])["push"][0]) - x))
"""
STUDY = f"""
simulator: {{command: ['{sys.executable}', model.py]}}
learners: {{adaptive: strategy}}
rules: []
repeats: 1
budget: 200
test_episodes: 20
"""


def test_extension_plays_only_new_episodes_and_pruning_keeps_the_results(tmp_path):
    def run_study(*arguments):
        """Return the command's output and the seeds that the simulator played."""
        log_path.write_text("")
        result = run_turnlink("study", project / "study.yaml", "--out", output_directory, *arguments)
        return result.stdout + result.stderr, list(map(int, log_path.read_text().split()))

    project, output_directory, log_path = tmp_path / "project", tmp_path / "out", tmp_path / "played.log"
    write_files(project, {"model.py": MODEL, "study.yaml": STUDY})
    extension = ("--set", "budget=[200, 260]", "--set", "test_episodes=30")
    _, first_seeds = run_study()
    assert "set `budget: [200, 260]`" in run_study("--set", "budget=260", "--dry-run")[0]

    output, seeds = run_study(*extension)
    test_seeds = [seed for seed in seeds if seed % 4 == 2]
    assert "trains from the start" not in output
    training_seeds = {seed for seed in seeds if seed % 4 == 0} - PROBE_SEEDS
    assert 0 < len(training_seeds) <= 2 * 60  # of the learner and of `fixed`
    assert training_seeds.isdisjoint(first_seeds)
    assert len(set(test_seeds)) == 30
    assert len(test_seeds) <= 3 * 30 - 20  # `untuned` is unchanged, so it skips the earlier test episodes

    published_files = read_published_files(output_directory)
    byte_count = prune(output_directory, dry_run=True)
    assert byte_count > 0
    assert prune(output_directory) == byte_count
    assert prune(output_directory) == 0
    assert any(output_directory.glob(".turnlink/episodes/*"))
    run_turnlink("prune", output_directory, "--episodes")
    assert not any(output_directory.glob(".turnlink/episodes/*"))
    assert read_published_files(output_directory) == published_files
    assert len(load_results(output_directory).episodes) == 3 * 30
    assert "All results are up to date" in run_study(*extension)[0]


def test_pruning_refuses_a_directory_without_a_study(tmp_path):
    with pytest.raises(TurnlinkError, match="not the output directory of a study"):
        prune(tmp_path)
    assert not any(tmp_path.iterdir())


def test_train_command_extends_the_run_whose_episodes_it_kept(tmp_path):
    def count_training_episodes(*arguments):
        (tmp_path / "played.log").write_text("")
        run_turnlink("train", "study.yaml", "--out", "policy.json", *arguments, cwd=project)
        return len((tmp_path / "played.log").read_text().split())

    project = tmp_path / "project"
    write_files(project, {"model.py": MODEL, "study.yaml": STUDY})
    assert count_training_episodes("--keep-episodes") > 150
    assert count_training_episodes("--set", "budget=[200, 260]") < 100  # 60, a probe, and the checkpoint's verification
    assert not any(project.glob("*.checkpoint"))
