"""`train` and `evaluate` state whether each constraint held."""

import math

import pytest

from tests.support.processes import run_turnlink
from turnlink.learner.multi_objective.constraint_check import ConstraintCheck
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint
from turnlink.workflows.execution.constraint_messages import format_constraint_check

SIMULATOR_SOURCE = """
from turnlink.bridge import episodes

parameters = {"effort": {"low": 0, "high": 1, "default": 0.5}}
for episode in episodes(agents=["x"], parameters=parameters, outcomes=["score", "load"]):
    episode.finish(score=float(episode.decide(x=[0])["effort"][0]), load=0.25)
"""
STUDY_TEXT = """
simulator: {command: [python, simulator.py]}
constraints: [load <= 0.1, 2 * load >= 0.4]
budget: 100
"""


@pytest.mark.slow
def test_train_and_evaluate_report_each_constraint(tmp_path):
    (tmp_path / "simulator.py").write_text(SIMULATOR_SOURCE)
    (tmp_path / "study.yaml").write_text(STUDY_TEXT)
    training = run_turnlink("train", "study.yaml", "--learner", "fixed", "--out", "policy.json", cwd=tmp_path)
    assert "fixed: the constraint load <= 0.1 was violated: the mean was 0.25 in" in training.stderr
    assert "fixed: the constraint 2 * load >= 0.4 held: the mean was 0.5 in" in training.stderr
    evaluation = run_turnlink("evaluate", "study.yaml", "policy.json", "--episodes", 5, cwd=tmp_path)
    assert evaluation.stderr.splitlines()[-2:] == [
        "policy.json: the constraint load <= 0.1 was violated: the mean was 0.25 in 5 test episodes",
        "policy.json: the constraint 2 * load >= 0.4 held: the mean was 0.5 in 5 test episodes",
    ]


@pytest.mark.parametrize(
    ("estimate", "expected_text"),
    [
        ((0.5, 0.4, 0.6, 9), "held: the mean was 0.5 in 9 test episodes"),
        ((0.9, 0.7, 1.1, 9), "held: the mean was 0.9 in 9 test episodes, which is within sampling error of the bound"),
        ((1.00001, 1.00001, 1.00001, 9), "was violated: the mean was 1.00001 in 9 test episodes"),
        ((math.inf, math.inf, math.inf, 0), "was not checked: the budget left no test episodes"),
    ],
)
def test_message_claims_only_what_the_estimate_shows(estimate, expected_text):
    check = ConstraintCheck(Constraint(Criterion("load", False), 1, text="load <= 1"), *estimate)
    assert format_constraint_check("policy", check, "test") == f"policy: the constraint load <= 1 {expected_text}"
