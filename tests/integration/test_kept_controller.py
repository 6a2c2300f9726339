"""A study whose Python controller is optimal, and must therefore be the learner's result."""

import json

import pandas as pd
import pytest

from tests.support.processes import run_turnlink, write_toy_study

STUDY_SETTINGS = """
baselines: {mine: mine.py:decide}
learners: {adaptive: strategy}
stages: [{budget: 40}]
budget: 100
rule_episodes: 20
repeats: 1
test_episodes: 20
"""


@pytest.mark.slow
def test_optimal_controller_is_the_result_of_a_study_that_can_move(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "mine.py").write_text("def decide(signal):\n    return signal\n", encoding="utf-8")
    write_toy_study(project, extra_settings=STUDY_SETTINGS)
    run_turnlink("study", "toy.yaml", "--out", "out", "--cores", 1, cwd=project)
    project = project.rename(tmp_path / "moved")
    policy_path = project / "out/policies/adaptive-1.json"
    assert json.loads(policy_path.read_bytes())["kind"] == "function"
    report = (project / "out/report.html").read_text(encoding="utf-8")
    assert "found nothing better than the study" in report

    run_turnlink("evaluate", "moved/toy.yaml", policy_path, "--out", "new.csv", cwd=tmp_path)
    assert pd.read_csv(tmp_path / "new.csv")["score"].min() > -1e-6
    result = run_turnlink("train", "moved/toy.yaml", "--out", "trained.json", cwd=tmp_path)
    assert "nothing better than your controller 'mine'" in result.stderr
    assert (tmp_path / "trained.json").read_bytes() == policy_path.read_bytes()

    (project / "mine.py").write_text("def decide(signal):\n    return 1 - signal\n", encoding="utf-8")
    result = run_turnlink("evaluate", "moved/toy.yaml", policy_path, cwd=tmp_path, expect_failure=True)
    assert "has changed since the policy was saved" in result.stderr
