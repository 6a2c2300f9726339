"""A learner starts only from a baseline that fits its view and its adapted parameters."""

import pytest

from tests.support.file_trees import write_files
from turnlink.learner import Constant, Signature
from turnlink.workflows import load_study, train
from turnlink.workflows.execution import training

AGENT_RULES = "IF enemies_seen > 2 THEN r = 0.1, alpha = 0"


def create_study(directory, rule_text, learner):
    settings = "scenario: assault\ncoupling: in-process\nadapt: [r, alpha]\nbudget: 40\nbaselines: {mine: mine.txt}"
    write_files(directory, {"mine.txt": rule_text, "study.yaml": f"{settings}\nlearners: {{adaptive: {learner}}}"})
    return load_study(directory / "study.yaml")


@pytest.mark.parametrize(
    ("rule_text", "view", "is_initial_policy"),
    [
        (AGENT_RULES, "agent", True),
        (AGENT_RULES, "team", False),
        ("ALWAYS r = 0.1", "team", True),
        (f"{AGENT_RULES}, tau = 0.5", "agent", False),
    ],
)
def test_only_a_compatible_baseline_is_the_initial_policy(tmp_path, monkeypatch, rule_text, view, is_initial_policy):
    initial_policies = []

    def record_initial_policy(learner, use_refinement, arena):
        initial_policies.append(arena.start)
        return Constant(Signature(arena.signature.outputs))

    monkeypatch.setattr(training, "_run_training_method", record_initial_policy)
    train(create_study(tmp_path, rule_text, f"{{view: {view}}}"), "adaptive")
    assert [policy is not None for policy in initial_policies] == [is_initial_policy]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "tree"])
def test_learner_trains_beside_a_baseline_on_another_view(tmp_path, method):
    signature = train(create_study(tmp_path, AGENT_RULES, f"{{method: {method}, view: team}}"), "adaptive").signature
    assert signature.view == "team" or not signature.inputs
