"""Copying of examples by `turnlink init`."""

import pytest

from turnlink.bridge import TurnlinkError
from turnlink.workflows import init, load_study


@pytest.mark.parametrize("example", ["command", "learner", "Python", "mesa", "pettingzoo", "fmu"])
def test_copied_example_loads(tmp_path, example):
    assert load_study(init(tmp_path, example)[0]).learners


def test_starter_scenario_equals_built_in_assault(tmp_path):
    study = load_study(init(tmp_path / "new")[0])
    assert study.scenario["scenario"] == load_study("assault").scenario["assault"]


def test_init_does_not_overwrite_existing_files(tmp_path):
    init(tmp_path)
    with pytest.raises(TurnlinkError, match="already exists"):
        init(tmp_path)
