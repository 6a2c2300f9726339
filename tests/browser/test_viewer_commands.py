"""The commands `replay` and `preview`, which write a page that contains only the viewer."""

import json
import sys

import pandas as pd
import pytest

from tests.support.browser import PHONE_WIDTH
from tests.support.paths import EXAMPLES
from tests.support.processes import run_turnlink
from tests.support.viewer import Viewer
from turnlink import workflows as api
from turnlink.bridge import TurnlinkError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("study_name", ["grid", "shop"])
def test_replay_command_shows_the_row_with_its_baseline_and_rules(study_name, study_directory, visit, tmp_path):
    episodes = pd.read_csv(study_directory(study_name) / "episodes.csv")
    row = episodes[episodes["policy"] == "adaptive"].iloc[-5]
    run_turnlink("replay", study_directory(study_name), row.name + 1, "--out", tmp_path / "replay.html")
    viewer = Viewer(visit(tmp_path / "replay.html"))
    assert viewer.root.locator(".pane h3").all_text_contents() == ["fixed", "adaptive", "adaptive, as rules by distil"]
    assert f"seed {row['seed']}," in viewer.root.locator(".case-description").inner_text()
    outcome_name, displayed_value = viewer.get_outcome(1)
    assert displayed_value == pytest.approx(row[outcome_name], rel=1e-3)
    viewer.page.keyboard.press("ArrowRight")  # A standalone viewer handles keys without the focus.
    assert viewer.turn == 1


def test_preview_command_shows_a_study_of_an_external_simulator(visit, tmp_path):
    (tmp_path / "constant.txt").write_text("ALWAYS r = 0.5\n")
    options = ["--out", "page.html", "--policy", "constant.txt", "--episodes", 2]
    options += ["--set", "factors.guards={choices: [9]}"]
    run_turnlink("preview", EXAMPLES / "python/skirmish.study.yaml", *options, cwd=tmp_path)
    viewer = Viewer(visit(tmp_path / "page.html", PHONE_WIDTH))
    assert viewer.locate_in_pane(".agent-counts li").all_inner_texts() == ["team 0 4 of 4", "team 1 9 of 9"]
    assert viewer.get_text("h3") == "constant.txt"
    assert viewer.get_trace_value("r") == 0.5
    assert viewer.get_trace_value("r", 0) == 1
    assert viewer.get_control("episode").locator("option").count() == 2
    assert {path.name for path in tmp_path.iterdir()} == {"constant.txt", "page.html"}


def test_preview_of_a_misspelled_scenario_suggests_the_correct_name():
    with pytest.raises(TurnlinkError, match="assault"):
        api.preview("asault")


def test_preview_rejects_too_many_episodes():
    with pytest.raises(TurnlinkError, match="expected 1 to 8, got 9"):
        api.preview("assault", 9)


def test_preview_rejects_a_simulator_that_reports_only_outcomes(tmp_path):
    simulator_source = (
        "from turnlink.bridge import episodes\n"
        "for episode in episodes(agents=['a'], outcomes=['y']): episode.finish(y=1)"
    )
    study_path = tmp_path / "study.yaml"
    study_path.write_text(json.dumps({"simulator": {"command": [sys.executable, "-c", simulator_source]}, "adapt": []}))
    with pytest.raises(TurnlinkError, match="it reported only outcomes"):
        api.preview(study_path)
