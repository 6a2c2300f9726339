"""The documentation that the shipped examples send, and the adapters' options that supply it."""

import re
from importlib.util import find_spec

import click
import pytest

from tests.support.paths import EXAMPLES
from turnlink.bridge import TurnlinkError
from turnlink.bridge.adapters.commands import run_gymnasium_client
from turnlink.bridge.protocol.field_documentation import iter_meanings_warnings
from turnlink.workflows import load_study
from turnlink.workflows.execution.connection import connect_simulator
from turnlink.workflows.report.glossary import Glossary

# The fixture `client` builds the first four, and the FMU has its own test because its build is slow.
SEPARATELY_TESTED_EXAMPLES = ("c", "java", "javascript", "python", "fmu")
STUDY_PATHS = {path.parent.name: path for path in sorted(EXAMPLES.glob("*/*study.yaml"))}
OPTIONAL_PACKAGES = {"sumo": "libsumo", "pettingzoo": "mpe2"}


def find_undocumented_names(study):
    """Return what the report of `study` could not describe, and the warnings about its simulator's `meanings`."""
    with connect_simulator(study.model_copy(update={"coupling": "in-process"})) as coupling:
        description = coupling.description
    glossary = Glossary(study, description)
    entries = {
        **{f"column {name}": glossary.describe_input(name, "features") for name in description.observable_columns},
        **{f"parameter {name}": glossary.describe_parameter(name) for name in description.parameters},
        **{f"factor {name}": glossary.describe_factor(name) for name in study.factors or ()},
        **{f"outcome {name}": glossary.describe_outcome(name) for name in description.outcomes},
    }
    return [
        *([] if glossary.simulator_summary else ["about"]),
        *(name for name, entry in entries.items() if not entry.meaning or entry.meaning.endswith("counting from 0")),
        *(f"labels of {name}" for name, spec in description.parameters.items() if spec.choices and not spec.labels),
        *iter_meanings_warnings(description.to_dict() | description.get_documentation()),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in STUDY_PATHS if name not in SEPARATELY_TESTED_EXAMPLES])
def test_example_documents_every_name(name):
    if (package := OPTIONAL_PACKAGES.get(name)) and not find_spec(package):
        pytest.skip(f"the example needs {package}")
    assert find_undocumented_names(load_study(STUDY_PATHS[name])) == []


@pytest.mark.slow
def test_language_client_documents_every_name(client):
    assert find_undocumented_names(client) == []


def test_modelica_example_documents_every_public_variable():
    source = (EXAMPLES / "fmu/Room.mo").read_text(encoding="utf-8")
    declarations = re.findall(r"^ *(?:model|parameter|input|output) .*", source, re.M)
    assert declarations
    assert [line for line in declarations if not re.search(r' "[^"]+";?$', line)] == []


def test_meaning_option_parses_only_maps_as_yaml():
    arguments = ["CartPole-v1", "--meaning", "action=yes: 1 # [a]", "--meaning", "score={meaning: b, unit: m}"]
    meanings = run_gymnasium_client.make_context("gymnasium", arguments).params["meanings"]
    assert meanings == {"action": "yes: 1 # [a]", "score": {"meaning": "b", "unit": "m"}}


@pytest.mark.parametrize(
    ("option", "value", "error_pattern"),
    [
        ("--labels", "acton=[a, b]", "--labels acton: no such action.*action"),
        ("--labels", "action=[a]", r"action\.labels.*one string per choice"),
        ("--meaning", "action", "expected NAME=TEXT"),
        ("--meaning", "action={low: x}", r"meanings\.action\.low"),
    ],
)
def test_invalid_documentation_option_is_rejected(option, value, error_pattern):
    with pytest.raises((TurnlinkError, click.BadParameter), match=error_pattern):
        run_gymnasium_client.main(["CartPole-v1", option, value], standalone_mode=False)
