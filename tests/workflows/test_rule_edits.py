"""`turnlink extract --start`: the measured gain of each edit, and invalid starting points."""

import html
import re

import pytest
from click.testing import CliRunner

from tests.support.processes import run_turnlink
from turnlink.bridge import TurnlinkError
from turnlink.workflows import extract, load_study
from turnlink.workflows.cli.studies import extract_rules

SIMULATOR = """
import random
from turnlink.bridge import episodes

parameters = {"p": {"default": 0, "low": 0, "high": 1}, "q": {"default": 0, "choices": [0, 1]}}
for episode in episodes(agents=["x"], parameters=parameters, outcomes=["cost"]):
    rng = random.Random(episode.seed)
    decision = episode.decide(x=[rng.random()])
    episode.finish(cost=100 * rng.random() - 8 * float(decision["p"][0]) - 3 * float(decision["q"][0]))
"""
METHOD = """
from turnlink.learner.loading.rule_text import RuleTextParser


class FixedRules:
    def train(self, arena):
        return RuleTextParser("IF x > 0.1 THEN p = 1, q = 1").build_policy(arena.signature)
"""
FILES = {
    "sim.py": SIMULATOR,
    "mine.txt": "# Since 1998\nALWAYS p = 0.25, q = 0  # cautious\n",
    "teacher.txt": "ALWAYS p = 1, q = 1",
    "slow.txt": "ALWAYS p = 0\nWITH decide_every: 3",
    "control.py": "def decide(x):\n    return {'p': x}",
    "study.yaml": """
simulator: {command: [python, sim.py]}
objective: {outcome: cost, direction: minimize}
baselines: {mine: mine.txt}
budget: 100
test_episodes: 20
""",
}

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def write_files(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)


def test_command_prints_paired_gains_and_saves_the_edited_text(tmp_path):
    result = CliRunner().invoke(extract_rules, ["study.yaml", "teacher.txt", "--start", "mine", "--out", "new.txt"])
    assert result.exception is None
    assert (tmp_path / "new.txt").read_text(encoding="utf-8") == "# Since 1998\nALWAYS p = 1, q = 1  # cautious\n"
    # Without pairing, the noise would put the lower limits far below 0.
    assert re.search(r'# 1. line 2: change "p = 0.25" to "p = 1"\n# +gain 6 \(95% interval: [1-6]', result.stdout)
    assert re.search(r'# 2. line 2: change "q = 0" to "q = 1"\n# +gain 3 \(95% interval: [1-3]', result.stdout)
    assert "Together: gain 9 " in result.stdout
    assert "the decrease in cost" in result.stdout


@pytest.mark.extended
def test_optimal_rules_are_returned_unchanged():
    result = extract(load_study("study.yaml"), "control.py:decide", start="teacher.txt")
    assert result.edits == ()
    assert result.text == FILES["teacher.txt"]
    assert "No edit improved your rules" in result.format_summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "control.py:decide"}, "cannot start from control.py:decide, because only rules can be edited"),
        ({"start": "slow.txt"}, "slow.txt has decide_every 3, but the policy has 1"),
        ({"start": "mine.txt", "method": "via"}, "via cannot start from rules"),
        ({"method": "edit"}, "edit needs rules; expected --start FILE"),
    ],
)
def test_invalid_start_is_rejected(options, message):
    study = load_study("study.yaml").model_copy(update={"baselines": {}})
    with pytest.raises(TurnlinkError, match=message):
        extract(study, "teacher.txt", **options)


@pytest.mark.extended
def test_study_edits_its_typed_baseline_again_after_the_file_changes(tmp_path):
    (tmp_path / "method.py").write_text(METHOD, encoding="utf-8")
    settings = "learners: {adaptive: 'method.py:FixedRules'}\nrules: [edit]\nrepeats: 1\n"
    (tmp_path / "study.yaml").write_text(FILES["study.yaml"] + settings, encoding="utf-8")
    for comment in ("# First", "# Second"):
        (tmp_path / "mine.txt").write_text(f"{comment}\nALWAYS p = 0.25, q = 1\n", encoding="utf-8")
        run_turnlink("study", "study.yaml", "--out", "out", cwd=tmp_path)
        text = (tmp_path / "out/rules/adaptive-1-edit.txt").read_text(encoding="utf-8")
        assert text == f"{comment}\nALWAYS p = 1, q = 1\n"
    report = html.unescape((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert 'line 2: change "p = 0.25" to "p = 1"' in report
