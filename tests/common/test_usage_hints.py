"""Errors for a name or file that is given where another kind is expected."""

import re

import pytest

from tests.support.policies import MIXED_RULES
from turnlink.bridge import TurnlinkError
from turnlink.learner import load_policy, save_policy
from turnlink.workflows import load_study

FMU_COMMAND = "turnlink fmu tank.fmu --step SECONDS --stop SECONDS"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A working directory with a file of each kind that the tests misuse."""
    monkeypatch.chdir(tmp_path)
    for name in ("model.zip", "model.onnx", "model.pt", "model.pkl", "plant.xlsx", "tank.fmu"):
        (tmp_path / name).write_bytes(b"PK\x03\x04\x00\xff")
    (tmp_path / "plant.csv").write_text("episode,level\n1,2\n")
    (tmp_path / "other.yaml").write_text("scenario: assault\n")
    (tmp_path / "model.py").write_text("import sys\n")
    save_policy(MIXED_RULES, tmp_path / "policy.json")


@pytest.mark.parametrize(
    ("settings", "expected_hint"),
    [
        ("learners: {a: {method: 'stable_baselines3:PPO'}}", "{method: sb3, algorithm: PPO}"),
        ("learners: {a: {method: stable_baselines3.SAC}}", "{method: sb3, algorithm: SAC}"),
        ("learners: {a: {method: 'stable_baselines3:A2C'}}", "PPO}, or SAC, TD3 or DQN"),
        ("learners: {a: ppo}", "learners.a: ppo is not a turnlink method; use a learner {method: sb3, algorithm: PPO}"),
        ("learners: {a: CMA-ES}", "`method: strategy`"),
        ("learners: {a: 'package.module:Learner'}", "FILE.py:CLASS"),
        ("learners: {a: policy.json}", "`baselines`"),
        ("learners: {a: {method: tree, teacher: plant.csv}}", "`data: FILE`"),
        ("learners: {a: {method: tune, policy: model.zip}}", "{method: sb3"),
        ("baselines: {a: plant.csv}", "`data: FILE`"),
        ("baselines: {a: plant.xlsx}", "`data: FILE`"),
        ("baselines: {a: dqn}", "{method: sb3, algorithm: DQN}"),
        ("baselines: {a: model.onnx}", "FILE.py:FUNCTION"),
        ("baselines: {a: model.pt}", "FILE.py:FUNCTION"),
        ("baselines: {a: model.pkl}", "FILE.py:FUNCTION"),
        ("baselines: {a: other.yaml}", "turnlink train"),
        ("scenario: tank.fmu", FMU_COMMAND),
        ("scenario: CartPole-v1", "turnlink gymnasium CartPole-v1"),
        ("simulator: tank.fmu", FMU_COMMAND),
        ("simulator: {fmu: tank.fmu}", FMU_COMMAND),
        ("simulator: {command: tank.fmu}", FMU_COMMAND),
        ("simulator: CartPole-v1", "turnlink gymnasium CartPole-v1"),
        ("simulator: {env: ALE/Pong-v5}", "turnlink gymnasium ALE/Pong-v5"),
        ("simulator: {command: mpe2.simple_v3}", "turnlink pettingzoo mpe2.simple_v3"),
        ("simulator: python model.py", "`simulator: {command: ...}`"),
    ],
)
def test_wrong_setting_gets_a_hint(tmp_path, settings, expected_hint):
    scenario = "" if settings.startswith(("scenario", "simulator")) else "scenario: assault\n"
    (tmp_path / "study.yaml").write_text(scenario + settings)
    with pytest.raises(TurnlinkError, match=re.escape(expected_hint)):
        load_study("study.yaml")


@pytest.mark.parametrize(
    ("name", "expected_hint"),
    [
        ("tank.fmu", FMU_COMMAND),
        ("CartPole-v1", "turnlink gymnasium CartPole-v1"),
        ("model.py", "`simulator: {command: ...}`"),
        ("plant.csv", "`data: FILE`"),
        ("policy.json", "turnlink evaluate STUDY POLICY"),
    ],
)
def test_wrong_study_gets_a_hint(name, expected_hint):
    with pytest.raises(TurnlinkError, match=re.escape(expected_hint)):
        load_study(name)


def test_valid_file_is_accepted_with_any_suffix():
    save_policy(MIXED_RULES, "valid.pkl")
    assert load_policy("valid.pkl").rules == MIXED_RULES.rules


def test_error_in_a_users_method_is_not_replaced(tmp_path):
    (tmp_path / "study.yaml").write_text("scenario: assault\nlearners: {a: 'model.py:PPO'}")
    with pytest.raises(TurnlinkError, match="has no class 'PPO'"):
        load_study("study.yaml")
