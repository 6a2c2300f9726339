"""JSON Schemas for editors, and shell completion."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from tests.support.paths import EXAMPLES, ROOT
from tests.support.processes import TURNLINK_COMMAND, run_turnlink
from turnlink.bridge import TurnlinkError
from turnlink.common.settings import Settings
from turnlink.simulator import load_scenario
from turnlink.workflows import init, schema
from turnlink.workflows.api.schema import SCENARIO_SHORTHANDS, STUDY_SHORTHANDS
from turnlink.workflows.cli import editor_support
from turnlink.workflows.config.loader import read_study

SHORTHAND_STUDIES = [
    "scenario: [assault, standoff]\nadapt: r\nrules: via\nfactors:\nset: {turns: 50}\nlearning: movers",
    "scenario: assault\nlearners: {a: , b: strategy, c: {method: mlp, hidden_units: 2, files: a.txt}}\nbudget: 1e4",
    "scenario: assault\nfactors: {turns: 50, move_rule: mana, flag.x: {low: 1, high: 9, test: 12}}\nname: 2027",
    "scenario: assault\nobjective: turns\nconstraints: success >= 0.7",
    "scenario: assault\nopponent: guards",
    "scenario: assault\ntradeoff: [success, {outcome: turns, direction: minimize}]",
    "scenario: valley\nroles: {north: , south: [r], scouts: {who: {squad: scouts}}}\nopponent: [reserve]",
    "simulator: {command: python model.py 3, files: data, env: {N: 3}}\nadapt: []\ndesign: cases.csv",
    "simulator: {command: [python, model.py, 3]}\nstages: [{budget: 9, factors: {a: true}}]",
]
INVALID_STUDIES = [
    "budget: 100",
    "scenario: assault\nbugdet: 100",
    "scenario: assault\nbudget: 2",
    "scenario: assault\nfolder: here",
    "scenario: assault\nfactors: {turns: [1, 2]}",
    "scenario: assault\nfactors: {turns: {lo: 1, high: 2}}",
    "scenario: assault\nobjective: {direction: up}",
    "simulator: {command: python, workers: many}",
]


VALIDATORS = {kind: Draft7Validator(schema(kind)) for kind in ("study", "scenario")}


def list_schema_errors(text):
    settings = YAML(typ="safe").load(text)
    kind = "scenario" if settings.keys() & {"squads", "game"} else "study"
    return [error.message for error in VALIDATORS[kind].iter_errors(settings)]


def iter_subclasses(base_class):
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_schemas_accept_built_in_example_and_documented_files():
    files = [*ROOT.glob("*/built_in/*.yaml"), *ROOT.glob("*/*/built_in/*.yaml"), *EXAMPLES.glob("*/*.yaml")]
    texts = {path: path.read_text(encoding="utf-8") for path in [*files, *ROOT.glob("tests/data/ford/*.yaml")]}
    for page in ROOT.glob("docs/*.md"):
        for index, text in enumerate(re.findall(r"^```yaml\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)):
            if re.search("^(scenario|simulator|squads|game):", text, re.M):
                texts[page, index] = text
    assert len(files) > 30
    assert not {name: errors for name, text in texts.items() if (errors := list_schema_errors(text))}


def test_schemas_are_valid_draft_7():
    for validator in VALIDATORS.values():
        Draft7Validator.check_schema(validator.schema)


@pytest.mark.parametrize("text", SHORTHAND_STUDIES)
def test_schema_and_loader_accept_shorthand_study(text, tmp_path):
    (tmp_path / "cases.csv").write_text("a\n1\n2\n")
    (tmp_path / "s.yaml").write_text(text)
    read_study(tmp_path / "s.yaml")
    assert not list_schema_errors(text)


@pytest.mark.parametrize("text", INVALID_STUDIES)
def test_schema_and_loader_reject_invalid_study(text, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(TurnlinkError):
        read_study(tmp_path / "s.yaml")
    assert list_schema_errors(text)


@pytest.mark.parametrize(
    ("old", "new", "expected_error"),
    [
        ("count: 12", "count: -1", "less than the minimum"),
        ("sensor_range", "sensor_rnage", "'sensor_rnage' was unexpected"),
        ("turns:", "game: evasion\nturns:", "'squads'"),
        ("goal: flag", "links: {movers: }", None),
    ],
)
def test_schema_and_loader_agree_on_scenario(old, new, expected_error, tmp_path):
    text = (EXAMPLES / "starter/scenario.yaml").read_text().replace(old, new)
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(TurnlinkError) if expected_error else nullcontext():
        load_scenario(tmp_path / "s.yaml")
    if expected_error:
        assert expected_error in " ".join(list_schema_errors(text))
    else:
        assert not list_schema_errors(text)


def test_every_model_with_shorthand_has_shorthand_schema():
    models = {model for model in iter_subclasses(Settings) if hasattr(model, "_expand_shorthand")}
    assert models
    assert models <= (STUDY_SHORTHANDS | SCENARIO_SHORTHANDS).keys()


@pytest.mark.parametrize(("kind", "name"), [("scenario", "assault"), ("study", "arms-race"), ("example", "starter")])
def test_completion_lists_built_in_names(kind, name):
    assert name in editor_support._list_built_in_names(kind)


def test_completion_pattern_without_matches_raises(monkeypatch):
    monkeypatch.setitem(editor_support._BUILT_IN_PATTERNS, "study", "missing/*.yaml")
    with pytest.raises(FileNotFoundError, match="no built-in study matches"):
        editor_support._list_built_in_names("study")


def test_init_modelines_reference_current_schemas(tmp_path):
    for path, kind in zip(init(tmp_path), ("study", "scenario"), strict=True):
        schema_name = re.match(r"# yaml-language-server: \$schema=(.*)", path.read_text())[1]
        assert json.loads((tmp_path / schema_name).read_text()) == schema(kind)
    assert run_turnlink("schema", "scenario").stdout == (tmp_path / schema_name).read_text()


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completion(tmp_path):
    (tmp_path / "assault-2.yaml").touch()
    expected_completions = {
        "prev": "preview",
        "study as": "assault assault-2.yaml",
        "simulate --set a=1 evasion-": "evasion-hard",
        "study my": "files",
        "preview assault --po": "--policy",
        "preview assault --policy a": "files",
        "init --example java": "java javascript",
    }
    script = 'eval "$(turnlink completion bash)"; compopt() { COMPREPLY=(files); }\n'
    for arguments in expected_completions:
        script += f"COMP_WORDS=(turnlink {arguments}); COMP_CWORD={len(arguments.split())}; COMPREPLY=()\n"
        script += '_turnlink_completion turnlink; echo "${COMPREPLY[*]}"\n'
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True).splitlines() == [
        *expected_completions.values()
    ]


def test_help_and_completion_skip_slow_imports():
    completion_environment = {
        "_TURNLINK_COMPLETE": "bash_complete",
        "COMP_WORDS": "turnlink study --set a=1 a",
        "COMP_CWORD": "4",
    }
    for arguments, environment, expected_output in (
        (["--help"], {}, "preview"),
        ([], completion_environment, "assault"),
    ):
        command = [sys.executable, "-X", "importtime", *TURNLINK_COMMAND[1:], *arguments]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
        imported_modules = set(re.findall(r"\| +(\w+)$", result.stderr, re.M))
        assert expected_output in result.stdout
        assert "click" in imported_modules
        assert not imported_modules & {"numpy", "pydantic", "zmq", "jinja2"}
