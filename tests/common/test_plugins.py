"""Parsing of `file.py:name` references."""

import pytest

from turnlink.bridge import TurnlinkError
from turnlink.common.plugins import load_class_from_file, split_reference


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("method.py:Climber", ("method.py", "Climber")),
        ("C:/study/method.py:Climber", ("C:/study/method.py", "Climber")),
        ("C:/study/policy.json", ("C:/study/policy.json", "")),
        ("method.py", ("method.py", "")),
    ],
)
def test_split_reference_splits_only_after_python_file(reference, expected):
    assert split_reference(reference) == expected


def test_class_reference_without_python_file_is_rejected():
    with pytest.raises(TurnlinkError, match=r"expected FILE\.py:CLASS"):
        load_class_from_file("notes.txt:Climber")
