"""Text settings keep their spelling, whether they come from a study file, --set or Snakemake's --config."""

import json

import pytest

from turnlink.bridge import TurnlinkError
from turnlink.common.settings import parse_overrides
from turnlink.workflows.api.run_study import _build_snakemake_arguments
from turnlink.workflows.config.loader import read_study
from turnlink.workflows.config.study import Study
from turnlink.workflows.pipeline.workflow import read_config

LITERALS = [
    "3.10",
    "007",
    "1e3",
    "true",
    "False",
    "2027-01-08",
    "2027-13-45",
    "null",
    "~",
    "0x1F",
    "1_000",
    "+1",
    ".inf",
]


def load_text(directory, text, *assignments):
    (path := directory / "study.yaml").write_text(text)
    return read_study(path, json.loads(json.dumps(parse_overrides(assignments, Study))))


@pytest.mark.parametrize("literal", LITERALS)
def test_study_file_keeps_arguments_and_environment(tmp_path, literal):
    study = load_text(tmp_path, f"Simulator: {{command: [run, {literal}], ENV: {{{literal}: {literal}}}}}")
    assert study.simulator.command == ["run", literal]
    assert study.simulator.env == {literal: literal}


def test_names_and_paths_are_text_and_aliased_numbers_stay_numeric(tmp_path):
    text = """
        name: 1.10
        seed: &seed 007
        simulator: {<<: {command: [run, *seed]}, cwd: 2027, files: 1.50}
        learners: {010: {rate: 0.10}}
        factors: {day: {choices: [2027-01-08, 1.50]}}
        reward: null
    """
    study = load_text(tmp_path, text)
    assert study.name == "1.10"
    assert study.seed == 7
    assert study.simulator.command == ["run", "007"]
    assert study.simulator.cwd.name == "2027"
    assert study.simulator.files[0].name == "1.50"
    assert study.learners["010"].options == {"rate": 0.1}
    assert study.factors["day"].choices == ["2027-01-08", 1.5]
    assert study.reward is None


@pytest.mark.parametrize("literal", [*LITERALS, "", "a: b", "a #b", '{"a": 1}', "[1]", "*.txt", " a "])
def test_set_keeps_environment_value(tmp_path, literal):
    study = load_text(tmp_path, "simulator: {command: run, env: {A.B: x}}", f"simulator.env.a.b={literal}")
    assert study.simulator.env == {"A.B": "x", "a.b": literal}


@pytest.mark.parametrize(
    "assignment",
    [
        "simulator.command.1=3.10",
        "simulator.command.1='3.10'",
        "simulator.command=run 3.10",
        "simulator.command=[run, 3.10]",
        "simulator={command: [run, 3.10]}",
    ],
)
def test_set_keeps_argument(tmp_path, assignment):
    assert load_text(tmp_path, "simulator: {command: [run, x]}", assignment).simulator.command == ["run", "3.10"]


def test_set_replaces_column_of_space_separated_design_without_numbers(tmp_path):
    (tmp_path / "design.txt").write_text("scenario move_rule\nassault boltzmann\ncrossing acceptance\n")
    study = load_text(tmp_path, "scenario: [assault, crossing]\ndesign: design.txt", "move_rule=acceptance")
    assert study.design == {"scenario": ["assault", "crossing"]}


def test_snakemake_config_merges_without_rewriting_other_values(tmp_path):
    (path := tmp_path / "study.yaml").write_text("budget: 50\nfactors: {a: {choices: [on, off]}, b: 010}")
    config = read_config([path], ["factors={c: 0.5}", "out=007", "name=1.10"])
    assert config["out"] == "007"
    assert config["set"] == {"factors": {"a": {"choices": ["on", "off"]}, "b": 10, "c": 0.5}, "name": "1.10"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "is_slurm", "expected"),
    [
        (["--cores", "1"], False, "1"),
        (["-nc3"], False, "3"),
        (["-j", "3"], False, "3"),
        (["--executor", "local"], False, "all"),
        (["-e", "local"], True, "all"),
        (["--profile", "profile"], False, "5"),
        ([], True, "100000"),
    ],
)
def test_core_count_follows_snakemake_arguments(tmp_path, monkeypatch, arguments, is_slurm, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "profile").mkdir()
    (tmp_path / "profile/config.yaml").write_text("cores: 5")
    result = _build_snakemake_arguments(arguments, None, is_slurm)
    assert result[result.index("--cores") :] == ["--cores", expected, *arguments]


def test_snakemake_config_after_turnlink_study_is_rejected():
    with pytest.raises(TurnlinkError, match="use --set instead"):
        _build_snakemake_arguments(["--config", "budget=50"], None, False)
