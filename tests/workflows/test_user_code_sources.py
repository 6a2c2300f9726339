"""Which files count as the sources of a user's controller or training method."""

import pytest

from tests.support.file_trees import write_files
from turnlink.common.plugins import load_class_from_file
from turnlink.workflows import load_study
from turnlink.workflows.provenance.user_code import UserCodeTracker, find_changed_sources

STUDY = "scenario: assault\nopponent: {learner: 'method.py:A'}"
METHOD = """
import os, sqlite3
from pathlib import Path

import numpy as np

class A:
    def train(self, directory):
        {}
"""


def run_method(tmp_path, statement, files):
    write_files(tmp_path / "project", {"study.yaml": STUDY, "method.py": METHOD.format(statement)} | files)
    study = load_study(tmp_path / "project/study.yaml")
    with UserCodeTracker(study) as tracker:
        load_class_from_file(study.opponent.learner.method)().train(study.folder)
    return tracker


@pytest.mark.parametrize(
    ("statement", "edited_name", "expected"),
    [
        ("np.memmap(directory / ('lev' + 'el'), np.uint8)", "level", "level"),
        ("(directory / '..' / ('lev' + 'el')).read_text()", "../level", "../level"),
        ("sqlite3.connect(directory / 'level').close()", "level", "level"),
        ("list((directory / 'data').glob('*'))", "data/new", "data"),
    ],
)
def test_edit_is_a_change(tmp_path, statement, edited_name, expected):
    tracker = run_method(tmp_path, statement, {"level": "1", "../level": "1", "data/old": "1"})
    digests = tracker.get_digests()
    assert find_changed_sources(digests, tmp_path / "project") == []
    write_files(tmp_path / "project", {edited_name: "2"})
    assert expected in find_changed_sources(digests, tmp_path / "project")


def test_output_is_not_a_source(tmp_path):
    tracker = run_method(tmp_path, "(path := directory / 'count').write_text(path.read_text() + '1')", {"count": "1"})
    assert tracker.get_edited_names() == []
    assert "count" not in tracker.get_digests()


def test_edit_after_a_read_is_reported(tmp_path):
    tracker = run_method(tmp_path, "(directory / 'level').read_text()", {"level": "1"})
    write_files(tmp_path / "project", {"level": "2"})
    assert tracker.get_edited_names() == ["level"]
