"""Files that commit b7cddb8 wrote in version 2 of each stored format. They must never be regenerated."""

import json
import shutil
import tarfile
from contextlib import closing

import msgpack
import numpy as np
import pandas as pd
import pytest

from tests.support.paths import ROOT
from turnlink.common import plugins
from turnlink.learner import Recording, load_policy, save_policy
from turnlink.learner.trajectories.checkpoint import Checkpoint
from turnlink.learner.trajectories.turns import Turns
from turnlink.workflows import load_results, load_study, replay, train

SAMPLE_DIRECTORY = ROOT / "tests/data/version_2"
POLICY_FILES = sorted((SAMPLE_DIRECTORY / "policies").iterdir())


def read_checkpoint_entries(path):
    """Return the key and the encoded arrays of each entry, using msgpack alone."""
    with path.open("rb") as file:
        records = [record for record in msgpack.Unpacker(file) if isinstance(record, list)]
    return [(key, msgpack.unpackb(body)) for key, body, _ in records]


def extract_sample_study(name, directory):
    with tarfile.open(SAMPLE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory)
    return directory / name


def test_every_released_policy_kind_has_a_sample():
    released_kinds = set(plugins.list_plugin_names("policy kind")) - {"deep-network", "function"}
    assert {load_policy(path).kind for path in POLICY_FILES} == released_kinds


@pytest.mark.parametrize("path", POLICY_FILES, ids=lambda path: path.name)
def test_stored_policy_makes_the_same_decisions(path):
    expected = json.loads((SAMPLE_DIRECTORY / "decisions.json").read_text())[path.name]
    playback = Recording.load(SAMPLE_DIRECTORY / "recording.npz").replay_states_to_policy(load_policy(path))
    assert playback.turns.outputs.tolist() == expected


@pytest.mark.parametrize("path", POLICY_FILES, ids=lambda path: path.name)
def test_stored_policy_is_saved_with_the_same_content(path, tmp_path):
    save_policy(load_policy(path), tmp_path / path.name)
    parse = json.loads if path.suffix == ".json" else bytes
    assert parse((tmp_path / path.name).read_bytes()) == parse(path.read_bytes())


def test_stored_recording_is_saved_with_the_same_arrays(tmp_path):
    Recording.load(SAMPLE_DIRECTORY / "recording.npz").save(tmp_path / "saved.npz")
    with np.load(SAMPLE_DIRECTORY / "recording.npz") as expected, np.load(tmp_path / "saved.npz") as actual:
        assert actual.files == expected.files
        for key in expected.files:
            np.testing.assert_array_equal(actual[key], expected[key], strict=True)


def test_stored_checkpoint_yields_every_episode(tmp_path):
    path = shutil.copyfile(SAMPLE_DIRECTORY / "training.checkpoint", tmp_path / "checkpoint")
    keys = dict(read_checkpoint_entries(path))
    with closing(Checkpoint(path, "any identity")) as checkpoint:
        entries = [entry for key in keys for entry in checkpoint.pop_entries(key)]
    assert sum(len(entry["episodes"]) for entry in entries) == 27
    assert sum(Turns.from_arrays(entry).row_count for entry in entries if "turns.episode" in entry) > 0


def test_new_checkpoint_has_the_stored_array_keys(tmp_path):
    def get_array_keys(path):
        return {name for _, arrays in read_checkpoint_entries(path) for name in arrays}

    study = load_study("assault", {"budget": 30, "learners.adaptive": {"method": "strategy"}})
    train(study, "adaptive", checkpoint=tmp_path / "checkpoint")
    assert get_array_keys(tmp_path / "checkpoint") == get_array_keys(SAMPLE_DIRECTORY / "training.checkpoint")


@pytest.mark.parametrize(("name", "extra_table"), [("opponent", "crossplay"), ("front", "front")])
def test_stored_results_directory_gives_its_published_tables(name, extra_table, tmp_path):
    directory = extract_sample_study(name, tmp_path)
    results = load_results(directory)
    for table in ("episodes", "comparison", "outcomes", "rules", extra_table):
        expected = pd.read_csv(directory / f"{table}.csv")
        actual = getattr(results, table)
        assert list(actual.columns)[: len(expected.columns)] == list(expected.columns)  # later columns are appended
        # Confidence limits are not stored, and are recomputed with the current method.
        for column in expected.select_dtypes("number").filter(regex="^(?!(.*_)?(low|high)$)"):
            np.testing.assert_allclose(actual[column].astype(float), expected[column], rtol=1e-5)


@pytest.mark.parametrize("name", ["opponent", "front"])
def test_stored_results_directory_replays_an_episode(name, tmp_path):
    """`replay` raises unless the stored policy reproduces the stored outcomes."""
    assert "<!doctype html>" in replay(extract_sample_study(name, tmp_path), 1)
