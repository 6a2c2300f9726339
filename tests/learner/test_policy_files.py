"""Validation and backward compatibility of policy files."""

import json

import pytest

from tests.support.paths import ROOT
from tests.support.policies import MIXED_SIGNATURE, make_random_network
from turnlink.bridge import TurnlinkError
from turnlink.learner import Recording, load_policy, save_policy


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 99}, "has version 99"),
        ({"format": "other"}, "not a turnlink policy"),
        ({"kind": "netwrok"}, "did you mean 'network'"),
        ({"centre": [1]}, "centre has the shape"),
        ({"spread": [1, 1, float("nan")]}, "spread must contain only finite"),
        ({"kind": "rules"}, "'rules' is missing"),
        ({"kind": "constant", "values": {"gain": 7, "heat": 1, "gear": 1}}, "gain must be from -2 to 3, not 7"),
        ({"inputs": 3}, "not iterable"),
    ],
)
def test_invalid_policy_file_raises_a_descriptive_error(tmp_path, overrides, message):
    save_policy(make_random_network(MIXED_SIGNATURE), path := tmp_path / "policy.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(TurnlinkError, match=f"policy.json.*{message}"):
        load_policy(path)


@pytest.mark.parametrize("path", sorted((ROOT / "tests/data/version_1").glob("*.json")), ids=lambda path: path.stem)
def test_version_1_policy_file_gives_the_stored_decisions(path):
    policy = load_policy(path)
    recording = Recording.load(ROOT / "tests/data/version_1/evasion.npz")
    expected = json.loads(path.read_text())["decided"]
    assert recording.replay_states_to_policy(policy).turns.outputs.tolist() == expected
