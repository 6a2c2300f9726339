"""The settings of `tune` learners and tuned baselines."""

from pathlib import Path

import pytest

from turnlink.bridge import TurnlinkError
from turnlink.simulator.scenarios import ScenarioSet
from turnlink.workflows import load_study
from turnlink.workflows.config.serialization import deserialize_settings, serialize_study
from turnlink.workflows.config.sides import build_sides
from turnlink.workflows.pipeline.jobs import Job
from turnlink.workflows.pipeline.plan import ExecutionPlan

RULES = "ALWAYS r = tune(0.5, 0, 1)\n"
LEARNERS = {"adaptive": "strategy", "tuned": {"method": "tune", "policy": "mine.txt"}}


@pytest.fixture
def study_path(tmp_path):
    (tmp_path / "mine.txt").write_text(RULES, encoding="utf-16")
    (tmp_path / "plain.txt").write_text("ALWAYS r = 0.5  # tune(0.5, 0, 1)\n", encoding="utf-8")
    path = tmp_path / "study.yaml"
    path.write_text("scenario: assault\nbaselines: {mine: mine.txt, plain: plain.txt}\n", encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ["mine-tuned"]),
        ({"learners": LEARNERS}, ["mine-tuned"]),
        ({"learners": {"tuned": {"method": "tune", "policy": "mine"}}}, []),
        ({"tune_baselines": []}, []),
        ({"adapt": []}, []),
    ],
)
def test_baselines_with_markers_are_tuned(study_path, overrides, expected):
    assert list(load_study(study_path, overrides).tuned_baselines) == expected


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"tune_baselines": ["min"]}, "unknown baseline 'min'"),
        ({"tune_baselines": ["plain"]}, "plain-tuned.*no number to tune"),
        ({"learners": {"mine-tuned": "strategy"}}, "reserved for a tuned baseline"),
        ({"learners": {"tuned": "tune"}}, "learners.tuned: .*policy"),
        ({"learners": {"tuned": {"method": "tune", "policy": "absent.txt"}}}, "absent.txt cannot be read"),
    ],
)
def test_invalid_settings_are_rejected(study_path, overrides, error_pattern):
    with pytest.raises(TurnlinkError, match=error_pattern):
        load_study(study_path, overrides)


def test_editing_tuned_file_invalidates_training(study_path):
    def hash_training_job():
        study = load_study(study_path, {"learners": LEARNERS, "baselines": {}})
        return ExecutionPlan(study, Path()).hash_dependencies(Job("train", "tuned", 1))

    original_digest = hash_training_job()
    study_path.with_name("mine.txt").write_text(RULES.replace("0.5", "0.6"), encoding="utf-16")
    assert hash_training_job() != original_digest


def test_tuned_baseline_is_a_learner_against_an_opponent(study_path):
    study = load_study(study_path, {"opponent": "guards"})
    learning_side, _ = build_sides(study, ScenarioSet(study.scenario).build_description())
    assert "mine-tuned" in learning_side.study.trained_learners


def test_saved_settings_have_relative_policy_path(study_path):
    settings = serialize_study(load_study(study_path, {"learners": LEARNERS}), study_path.parent)
    assert settings["learners"]["tuned"]["policy"] == "mine.txt"
    assert Path(deserialize_settings(settings, study_path.parent)["learners"]["tuned"]["policy"]).is_absolute()
