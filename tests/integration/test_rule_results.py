"""What a study and `turnlink extract` state about rules: shares, fidelity, and losses against other policies."""

import html
import re

import numpy as np
import pytest

from tests.support.policies import make_random_network, query_policy
from tests.support.processes import run_turnlink
from tests.support.scenarios import make_scenario_arena
from tests.support.studies import run_study_once
from turnlink.learner import load_policy
from turnlink.learner.loading.controllers import Controller
from turnlink.workflows import extract, load_study
from turnlink.workflows.execution.rule_extraction import ExtractionTask

pytestmark = pytest.mark.slow

SIMULATOR = """
import random
from turnlink.bridge import episodes

for episode in episodes(agents=["x"], parameters={"p": {"default": 0.5, "low": 0, "high": 1}}, outcomes=["score"]):
    x = random.Random(episode.seed).random()
    episode.finish(score=-abs(float(episode.decide(x=[x])["p"][0]) - x))
"""
PLUGINS = """
import numpy as np
from turnlink.learner import Network, Scaling


class KeepStart:
    def train(self, arena):
        return arena.start


class Sigmoid:
    def train(self, arena):
        weights = np.array([[[5, -2.5]]])
        return Network(arena.signature, Scaling.create_identity(1), np.empty((1, 0, 2)), weights)
"""
STUDY = """
simulator: {command: [python, sim.py]}
baselines: {mine: mine.txt}
learners: {adaptive: "plugins.py:KeepStart", network: "plugins.py:Sigmoid"}
rules: [distil, boolean]
repeats: 1
budget: 20
test_episodes: 400
"""


def write_study(directory):
    files = {"sim.py": SIMULATOR, "plugins.py": PLUGINS, "mine.txt": "ALWAYS p = x", "study.yaml": STUDY}
    for name, text in files.items():
        (directory / name).write_text(text)
    return directory / "study.yaml"


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """The directory of a finished study whose main policy is `ALWAYS p = x`, and its output."""
    directory = tmp_path_factory.mktemp("rule_results")
    process = run_turnlink("study", write_study(directory), "--out", directory / "out")
    return directory, process.stdout + process.stderr


@pytest.mark.xdist_group("rule_results")
@pytest.mark.extended
class TestStudyWithComputedValues:
    def test_policy_is_not_called_a_constant(self, finished_study):
        directory, output = finished_study
        assert "found nothing better than the study's own controller “mine”, whose agents averaged" in output
        assert "ended with a constant" not in (directory / "out/report.html").read_text(encoding="utf-8")

    def test_policy_is_its_own_rule_list(self, finished_study):
        text = (finished_study[0] / "out/rules/adaptive-1-distil.txt").read_text(encoding="utf-8")
        assert text.startswith("ALWAYS p = x   (100% of turns)")

    def test_worse_list_has_warnings_wherever_it_is_printed(self, finished_study):
        directory, output = finished_study
        text_path = directory / "out/rules/network-1-boolean.txt"
        warnings = re.findall("^# Warning: (.*)", text_path.read_text(encoding="utf-8"), re.MULTILINE)
        assert [warning.partition(":")[0] for warning in warnings] == [
            "These rules are worse than their policy",
            "These rules are worse than the baseline mine",
        ]
        assert load_policy(text_path).rules == load_policy(text_path.with_suffix(".json")).rules
        arguments = "study.yaml", "out/policies/network-1.json", "--method", "boolean", "--out", "a.txt"
        extract_output = run_turnlink("extract", *arguments, cwd=directory).stdout
        report = html.unescape((directory / "out/report.html").read_text(encoding="utf-8"))
        for warning in warnings:
            assert warning in output
            assert warning in report.partition('id="section-rules"')[2]
            assert warning in extract_output
            assert warning in (directory / "a.txt").read_text(encoding="utf-8")


def test_shares_and_fidelity_are_accurate_at_the_smallest_budget(tmp_path):
    (tmp_path / "steps.py").write_text("def decide(x):\n    return {'p': 0.2 if x < 0.5 else 0.8}")
    study = load_study(write_study(tmp_path), {"rule_episodes": 10, "test_episodes": 1000})
    result = extract(study, Controller(f"{tmp_path / 'steps.py'}:decide"), "rulex")
    inputs = np.linspace(0, 1, 1000)[None]
    decision = query_policy(result.policy, inputs)
    expected_fractions = np.bincount(decision.rule_indices, minlength=len(result.policy.rules)) / 1000
    expected_fidelity = np.mean(np.abs(decision.outputs - np.where(inputs < 0.5, 0.2, 0.8)) <= 0.1)
    assert result.firing_fractions == pytest.approx(expected_fractions, abs=0.07)
    assert result.fidelity == pytest.approx(expected_fidelity, abs=0.07)


def test_rules_do_not_depend_on_the_test_episodes():
    studies = [load_study("evasion", {"budget": 300, "test_episodes": n, "coupling": "in-process"}) for n in (5, 90)]
    network = make_random_network(make_scenario_arena("evasion", 0, ("turn", "speed")).signature)
    first, second = (extract(study, network).policy.rules for study in studies)
    assert first == second


@pytest.mark.parametrize(
    ("policy_path", "text_path"),
    [
        ("policies/adaptive-1.json", "rules/adaptive-1-distil.txt"),
        ("opponents/adaptive-1-best.json", "opponents/adaptive-1-rules-distil.txt"),
    ],
)
def test_extract_uses_the_opponents_of_the_study(tmp_path_factory, policy_path, text_path):
    directory = run_study_once("opponent", tmp_path_factory)
    result = extract(load_study(directory.parent / "small.yaml"), Controller(directory / policy_path))
    assert result.text == (directory / text_path).read_text(encoding="utf-8")


def test_extract_trains_an_opponent_for_a_policy_outside_a_study(tmp_path, monkeypatch):
    opponents = []
    assign_learner_side = ExtractionTask.assign_learner_side

    def record_opponent(task, double_oracle, opponent):
        opponents.append(opponent)
        return assign_learner_side(task, double_oracle, opponent)

    monkeypatch.setattr(ExtractionTask, "assign_learner_side", record_opponent)
    (tmp_path / "tactic.txt").write_text("IF enemies_seen > 2 THEN r = 0.1, alpha = 0")
    opponent = {"learning": ["guards"], "learner": "fixed"}
    settings = {"opponent": opponent, "adapt": [], "budget": 30, "test_episodes": 10, "coupling": "in-process"}
    extract(load_study("assault", settings), Controller(tmp_path / "tactic.txt"))
    assert [policy.signature.squads for policy in opponents] == [("guards",)]
