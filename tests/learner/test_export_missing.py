"""Exports with missing readings, and of typed rules that do not declare their outputs."""

import math
import re
import runpy

import pytest

from tests.learner.test_export_decisions import export_to_python
from tests.support.policies import load_rule_text
from tests.support.toolchains import (
    run_c_source,
    run_command,
    run_self_tests,
)
from turnlink.learner import to_source

ENCODED_RULES = """
IF level.missing AND previous_level.missing THEN pump = 4
IF level.infinite < 0 THEN pump = 3
IF level < 1 THEN pump = 2
IF level.or_minus_2.5 < 0 THEN pump = 1
OTHERWISE pump = 0
"""
UNDECLARED_RULES = "IF x > 0 THEN gear = 5\nOTHERWISE gear = 1"
MASK_ERROR = "declare that parameter in a WITH outputs line"


def test_exported_agent_takes_raw_readings(tmp_path):
    module = export_to_python(tmp_path, load_rule_text(tmp_path, ENCODED_RULES, None))
    agent = module["Agent"]()
    readings = [5, None, math.nan, -math.inf, 0.5]
    assert module["INPUT_NAMES"] == ["level", "previous_level"]
    assert [agent.decide({"level": reading})["pump"] for reading in readings] == [0, 1, 4, 3, 2]


def test_self_test_detects_a_wrong_decision_for_a_missing_reading(tmp_path):
    source = to_source(load_rule_text(tmp_path, ENCODED_RULES, None), "policy.py")
    (tmp_path / "policy.py").write_text(source.replace("return 1.0 if x != x else 0.0", "return 0.0"))
    assert runpy.run_path(str(tmp_path / "policy.py"))["self_test"]() > 0


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["java", "js"])
def test_self_test_of_encoded_rules_passes(tmp_path, suffix):
    path = tmp_path / f"encoded_policy.{suffix}"
    path.write_text(to_source(load_rule_text(tmp_path, ENCODED_RULES + "WITH decide_every: 2", None), path))
    assert run_self_tests(tmp_path, suffix) == {"encoded_policy": "0 mismatches"}


@pytest.mark.slow
def test_c_self_test_of_encoded_rules_passes(tmp_path):
    source = to_source(load_rule_text(tmp_path, ENCODED_RULES, None), "policy.c")
    assert "0 mismatches" in run_c_source(tmp_path, source, "-DTURNLINK_SELF_TEST")


@pytest.mark.parametrize("allowed_choices", [[], [3], [3, 5]])
def test_undeclared_output_is_never_guessed_under_a_mask(tmp_path, allowed_choices):
    decide = export_to_python(tmp_path, load_rule_text(tmp_path, UNDECLARED_RULES, None))["decide"]
    assert decide({"x": 1}, {"gear": [1, 3]}) == {"gear": 1}
    with pytest.raises(ValueError, match=MASK_ERROR):
        decide({"x": 0}, {"gear": allowed_choices})


@pytest.mark.slow
def test_javascript_takes_null_and_rejects_an_undecidable_mask(tmp_path):
    (tmp_path / "policy.js").write_text(to_source(load_rule_text(tmp_path, UNDECLARED_RULES, None), "policy.js"))
    script = """const {decide} = require("./policy.js");
        console.log(decide({x: null}).gear);
        try { decide({x: 1}, {gear: []}) } catch (error) { console.log(error.message) }"""
    assert re.fullmatch(f"1\n.*{MASK_ERROR}\n", run_command(tmp_path, "node", "-e", script))


@pytest.mark.parametrize(
    ("declaration", "expected_speed"), [("", 6), ('WITH outputs.speed: {"default": 0, "low": 0, "high": 5}', 5)]
)
def test_computed_value_is_clipped_only_to_a_declared_range(tmp_path, declaration, expected_speed):
    module = export_to_python(tmp_path, load_rule_text(tmp_path, f"ALWAYS speed = 2 * x\n{declaration}", None))
    assert module["decide"]({"x": 3})["speed"] == expected_speed
