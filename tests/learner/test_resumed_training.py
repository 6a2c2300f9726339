"""Training with a checkpoint, and resuming from it."""

import importlib
import inspect
import pkgutil

import numpy as np
import pytest

import turnlink.learner
import turnlink.rules
from tests.support.processes import TOY_COMMAND, TURNLINK_COMMAND, run_turnlink, start_process, wait_until
from turnlink.learner import Policy
from turnlink.learner.policies.serialization import serialize_policy
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.workflows import load_study, train


def find_policy_classes():
    """Return every concrete subclass of `Policy` in the learner and rules packages."""
    policy_classes = set()
    for package in (turnlink.learner, turnlink.rules):
        for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if ".stable_baselines." in module_info.name:  # needs an extra, and returns a `DeepNetwork`
                continue
            classes = inspect.getmembers(importlib.import_module(module_info.name), inspect.isclass)
            policy_classes.update(cls for _, cls in classes if Policy in cls.__mro__ and not inspect.isabstract(cls))
    return policy_classes


@pytest.mark.slow
@pytest.mark.parametrize("method_name", ["strategy", pytest.param("q-learning", marks=pytest.mark.extended)])
def test_killed_run_resumes_to_identical_policy_without_replaying_all_episodes(tmp_path, method_name):
    episode_log = tmp_path / "log"
    fast_command = [*TOY_COMMAND, f"log={episode_log}"]
    slow_command = [*fast_command, "slow=0.003"]
    (tmp_path / "study.yaml").write_text(
        f"simulator: {{command: {slow_command}}}\nbudget: 400\nlearners: {{adaptive: {method_name}}}"
    )
    run_turnlink(
        "train", "study.yaml", "--out", "expected.json", f"--set=simulator.command={fast_command}", cwd=tmp_path
    )
    full_episode_count = len(episode_log.read_text().splitlines())

    episode_log.write_text("")
    with start_process(*TURNLINK_COMMAND, "train", "study.yaml", "--out", "resumed.json", cwd=tmp_path):
        wait_until(lambda: episode_log.read_text().count("\n") > 330)
    with (tmp_path / ".resumed.json.checkpoint").open("ab") as checkpoint_file:
        checkpoint_file.write(b"\x93\xc4\x10half a write")

    episode_log.write_text("")
    run_turnlink("train", "study.yaml", "--out", "resumed.json", cwd=tmp_path)
    assert (tmp_path / "resumed.json").read_bytes() == (tmp_path / "expected.json").read_bytes()
    assert len(episode_log.read_text().splitlines()) < full_episode_count - 100
    assert not list(tmp_path.glob(".*checkpoint"))


def test_checkpoint_entries_of_another_identity_are_ignored(tmp_path):
    for identity, expected_entry_count in (("a", 0), ("a", 1), ("b", 0)):
        checkpoint = Checkpoint(tmp_path / "log", identity)
        key = checkpoint.create_key(b"episodes")
        assert len(checkpoint.pop_entries(key)) == expected_entry_count
        checkpoint.add_entry(key, {"x": np.arange(3)})
        checkpoint.close()


@pytest.mark.parametrize("method_name", ["tree", "mlp", "hmm"])
def test_imitation_method_with_teacher_trains_and_resumes_with_checkpoint(tmp_path, method_name):
    learners = {"expert": "strategy", "student": {"method": method_name, "teacher": "expert"}}
    study = load_study("evasion", {"coupling": "in-process", "budget": 200, "learners": learners})
    expected = serialize_policy(train(study, "student"))
    checkpoint_path = tmp_path / "checkpoint"
    assert serialize_policy(train(study, "student", checkpoint=checkpoint_path)) == expected
    assert checkpoint_path.stat().st_size > 0
    assert serialize_policy(train(study, "student", checkpoint=checkpoint_path)) == expected


def test_every_policy_class_has_kind_for_checkpoint_keys():
    kinds = {cls.__name__: getattr(cls, "kind", None) for cls in find_policy_classes()}
    assert kinds.keys() >= {"SignatureAdapter", "ExplorationPolicy", "_PerturbedPolicy"}
    assert [name for name, kind in kinds.items() if not isinstance(kind, str)] == []
