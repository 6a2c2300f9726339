"""Progress bars on a real terminal, Ctrl-C, and the files in progress/."""

import re
import shlex
import shutil

import pandas as pd
import pytest

from tests.support.file_trees import write_files
from tests.support.processes import TURNLINK_COMMAND, posix_only, read_published_files, run_turnlink, wait_until
from tests.support.studies import run_study_once
from tests.support.terminal import start_in_terminal

pytestmark = pytest.mark.slow

# While the variable is set, episodes near the end of the budget are slow, so that Ctrl-C arrives during training.
SLOW_VARIABLE = "TURNLINK_TEST_SLOW_EPISODES"
PROJECT_FILES = {
    "model.py": f"""
import os, time
from turnlink.bridge import episodes
parameters = {{"x": {{"low": 0, "high": 1, "default": 0}}}}
for index, episode in enumerate(episodes(name="model", agents=["level"], parameters=parameters, outcomes=["cost"])):
    time.sleep(2 * (index > 70 and "{SLOW_VARIABLE}" in os.environ))
    episode.finish(cost=100 + 100 * abs(episode.decide(level=1)["x"][0] - 0.75))
""",
    "mine.txt": "ALWAYS x = 0.25",
    "study.yaml": """
simulator: {command: python model.py}
objective: {outcome: cost, direction: minimise}
baselines: {mine: mine.txt}
learners: {"[b]old": strategy}
rules: []
repeats: 1
test_episodes: 10
""",
}
BAR_PATTERN = re.compile(r"train \[b\]old.*━.* \d+ of 200.*\n  cost 1[\d.]+, best 1[\d.]+, baseline 150 \(mine\)")


@posix_only("pseudoterminals")
@pytest.mark.parametrize(
    ("command", "output_name"),
    [("train", "out/policy.json"), pytest.param("study", "out", marks=pytest.mark.extended)],
)
def test_terminal_shows_bars_and_ctrl_c_leaves_a_playable_policy(tmp_path, monkeypatch, command, output_name):
    project = tmp_path / "project"
    write_files(project, PROJECT_FILES)
    arguments = [command, "study.yaml", "--set", "budget=200", "--out"]
    monkeypatch.setenv(SLOW_VARIABLE, "1")
    with start_in_terminal(*TURNLINK_COMMAND, *arguments, output_name, cwd=project) as terminal:
        wait_until(lambda: BAR_PATTERN.search(terminal.read_screen()))
        screen_text = terminal.interrupt_process()
    monkeypatch.delenv(SLOW_VARIABLE)
    assert terminal.process.returncode == 130, screen_text
    assert not terminal.screen.cursor.hidden
    assert "━" not in screen_text
    assert "Traceback" not in screen_text
    play_arguments = shlex.split(screen_text.splitlines()[-1])[1:]
    assert f"The best policy so far is in {play_arguments[2]}." in screen_text
    assert play_arguments[3:] == ["--set", "budget=200"]
    run_turnlink(*play_arguments, "--out", tmp_path / "played.csv", cwd=project)
    assert pd.read_csv(tmp_path / "played.csv")["cost"].mean() <= 150

    messages = run_turnlink(*arguments, output_name, cwd=project).stderr
    assert "\x1b" not in messages
    assert re.search(r"train \[b\]old.*: \d+ episodes; cost 1.*, baseline 1", messages)
    run_turnlink(*arguments, tmp_path / output_name, cwd=project)
    resumed_files, expected_files = (read_published_files(path / "out") for path in (project, tmp_path))
    assert resumed_files.keys() == expected_files.keys()
    for name in expected_files.keys() - {"study.json", "report.html"}:  # these hold the path of the study's directory
        assert resumed_files[name] == expected_files[name], name


def test_study_writes_a_table_and_tensorboard_events_for_each_run(tmp_path_factory):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    directory = run_study_once("shop", tmp_path_factory)
    events = EventMultiplexer().AddRunsFromDirectory(str(directory / "progress")).Reload()
    assert set(events.Runs()) == {"adaptive-1", "fixed-1"}
    for run_name in events.Runs():
        table = pd.read_csv(directory / f"progress/{run_name}.csv")
        assert list(table) == ["episodes", "algorithm", "score", "best_score"]
        assert (table["episodes"].diff()[1:] > 0).all()
        assert (table["score"] > 0).all()
        assert table["best_score"].tolist() == table["score"].cummin().tolist()
        for tag in ("score", "best_score"):
            scalars = events.Scalars(run_name, tag)
            assert [scalar.step for scalar in scalars] == table["episodes"].tolist()
            assert [scalar.value for scalar in scalars] == pytest.approx(table[tag].tolist())


@pytest.mark.extended
def test_deleted_progress_directory_is_restored_from_the_cache(tmp_path, tmp_path_factory):
    directory = run_study_once("shop", tmp_path_factory)
    shutil.copytree(directory.parent, tmp_path / "copy")
    shutil.rmtree(tmp_path / "copy/out/progress")
    assert ": done" not in run_turnlink("study", "small.yaml", "--out", "out", cwd=tmp_path / "copy").stderr
    assert read_published_files(tmp_path / "copy/out/progress") == read_published_files(directory / "progress")
