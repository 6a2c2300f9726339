"""The interface of a training method: the checks of `check_method`, and the hooks of `Method`."""

import pytest
from threadpoolctl import threadpool_limits

from tests.support.paths import EXAMPLES, ROOT
from turnlink.bridge import TurnlinkError
from turnlink.common import plugins
from turnlink.workflows import check_method, load_study, train


def load_custom_study(class_name, teacher_class_name=None, **settings):
    """Load a study whose learner `custom` is a class in custom_methods.py, and whose only output ranges from 0 to 1."""
    path = ROOT / "tests/support/custom_methods.py"
    learners = {"custom": {"method": f"{path}:{class_name}"}}
    if teacher_class_name:
        learners["custom"]["teacher"] = "expert"
        learners["expert"] = {"method": f"{path}:{teacher_class_name}"}
    defaults = {"coupling": "in-process", "budget": 100, "adapt": ["r"], "learners": learners}
    return load_study("assault", defaults | settings)


def train_constant(study):
    return train(study, "custom").values.item()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        *(name for name in plugins.list_plugin_names("method") if name not in ("actor-critic", "sb3", "tune")),
        pytest.param("actor-critic", marks=pytest.mark.extended),
        f"{EXAMPLES}/learner/climber.py:Climber",
    ],
    ids=lambda name: name[-12:],
)
def test_check_method_accepts_every_shipped_method(method):
    assert len(check_method(method)) == 6


@pytest.mark.parametrize(
    ("train_body", "error_pattern"),
    [
        ("return Constant(arena.signature, arena.signature.at(np.random.rand(3)))", "only from arena.rng"),
        ("arena.play(Constant(), arena.draw(arena.budget + 1))", "requested 20 episodes, but `arena.remaining` is 19"),
        ("return 3", "must return a policy"),
        ("return Constant(arena.signature, np.array([7, 0, 1]))", "r must be from 0 to 1, not 7"),
        ("return {}['key']", r"(?s)Bad failed:\n  File .*bad.py., line 4, in train\n[^\n]*\n[ ~^]*\n?KeyError: 'key'$"),
        (
            "return Network.from_vectors(arena.signature, Scaling.create_identity(24), 0, np.full(75, np.nan))",
            "returned: output must contain only finite float32 values",
        ),
    ],
)
def test_check_method_rejects_invalid_method(tmp_path, train_body, error_pattern):
    (tmp_path / "bad.py").write_text(
        f"import numpy as np\nfrom turnlink.learner import *\nclass Bad:\n def train(self, arena): {train_body}"
    )
    with pytest.raises(TurnlinkError, match=error_pattern):
        check_method(f"{tmp_path}/bad.py:Bad")


def test_method_runs_single_threaded_regardless_of_caller_limit(tmp_path):
    (tmp_path / "threads.py").write_text(
        "from threadpoolctl import threadpool_info\nfrom turnlink.learner import Constant\n"
        "class ThreadCheck:\n def train(self, arena):\n"
        "  assert {pool['num_threads'] for pool in threadpool_info()} == {1}\n"
        "  return Constant(arena.signature)"
    )
    study = load_study("evasion", {"coupling": "in-process", "learners": {"a": f"{tmp_path}/threads.py:ThreadCheck"}})
    with threadpool_limits(2):
        assert train(study).kind == "constant"


@pytest.mark.parametrize("settings", [{}, {"constraints": ["success > 0.1"]}], ids=["unconstrained", "constrained"])
def test_plain_class_with_only_train_is_a_method(settings):
    assert train_constant(load_custom_study("PlainMethod", **settings)) == 0.25


@pytest.mark.parametrize("class_name", ["PlainMethod", "TeacherCopyingMethod"])
def test_method_that_accepts_teacher_receives_it(class_name):
    assert train_constant(load_custom_study(class_name, "OpenLoopMethod")) == 1


def test_subclass_rejects_teacher_by_default():
    with pytest.raises(TurnlinkError, match="teacher"):
        load_custom_study("BudgetReportingMethod", "OpenLoopMethod")


def test_validate_signature_is_called_when_study_loads():
    with pytest.raises(TurnlinkError, match=r"rejected the outputs \['r'\] of \w+"):
        load_custom_study("SignatureRejectingMethod")


@pytest.mark.parametrize(("class_name", "expected"), [("BudgetReportingMethod", "agent"), ("TeamViewMethod", "team")])
def test_preferred_view_overrides_default_view(class_name, expected):
    assert train(load_custom_study(class_name)).signature.view == expected


@pytest.mark.parametrize(("class_name", "expected"), [("BudgetReportingMethod", 98), ("OpenLoopMethod", 100)])
def test_calibration_episodes_are_reserved_only_if_method_uses_inputs(class_name, expected):
    assert 100 * train_constant(load_custom_study(class_name)) == pytest.approx(expected)


def test_create_trainer_replaces_train_under_constraints():
    assert train_constant(load_custom_study("CustomTrainerMethod")) == 0.25
    assert train_constant(load_custom_study("CustomTrainerMethod", constraints=["success > 0.1"])) == 0.75
