"""Exported policies, compiled and run with the real toolchain of each language."""

import ast
import json
import re
import sys

import pytest
from click.testing import CliRunner

from tests.support.export_policies import PROPORTIONAL_RULES, inject_output_error, make_extreme_rules, make_policies
from tests.support.policies import (
    MIXED_RULES,
    load_rule_text,
)
from tests.support.toolchains import (
    C_BUILD_OPTIONS,
    SELF_TEST_FAILURE_PATTERN,
    SELF_TEST_SUCCESS,
    STRICT_C_COMMAND,
    run_c_source,
    run_command,
    run_self_tests,
)
from turnlink.bridge import TurnlinkError
from turnlink.learner import (
    Constant,
    save_policy,
    to_c,
    to_source,
)
from turnlink.workflows.cli.policies import export_policy

PRECISION_SENSITIVE_POLICIES = [
    "linear_rules",
    "decision_interval",
    "reorder_rule",
    "expressions",
    "extreme_rules",
    "extreme_network",
    "classifier_system",
    "hmm",
]
"""These are compiled with each of `C_BUILD_OPTIONS`."""


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """A directory with every policy exported to every language."""
    directory = tmp_path_factory.mktemp("exports")
    for name, policy in make_policies(directory).items():
        for suffix in ("c", "py", "java", "js", "mjs"):
            path = directory / f"{name}_policy.{suffix}"
            path.write_text(to_source(policy, path), "ascii")
    return directory


@pytest.mark.slow
def test_self_tests_pass_in_c(export_directory, tmp_path):
    paths = {path.stem.removesuffix("_policy"): path for path in sorted(export_directory.glob("*_policy.c"))}
    assert set(PRECISION_SENSITIVE_POLICIES) <= paths.keys()
    for name, path in paths.items():
        for options in C_BUILD_OPTIONS if name in PRECISION_SENSITIVE_POLICIES else C_BUILD_OPTIONS[:1]:
            assert run_c_source(tmp_path, path.read_text(), "-DTURNLINK_SELF_TEST", *options) == SELF_TEST_SUCCESS, name


def test_c_uses_doubles_only_for_policies_that_need_them(export_directory):
    names = {path.stem for path in export_directory.glob("*_policy.c") if "(const double *inputs" in path.read_text()}
    assert names == {"extreme_network_policy", "extreme_random_policy", "extreme_rules_policy"}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["py", "java", "js", "mjs"])
def test_self_tests_pass_in_other_languages(export_directory, suffix):
    summaries = run_self_tests(export_directory, suffix)
    assert len(summaries) > 25
    assert summaries == dict.fromkeys(summaries, "0 mismatches")


def test_exported_python_has_valid_syntax_for_python_3_8(export_directory):
    sources = [path.read_text() for path in export_directory.glob("*_policy.py")]
    assert any("def compute_power" in source for source in sources)
    for source in sources:
        ast.parse(source, feature_version=(3, 8))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["c", "py", "java", "js", "mjs"])
def test_self_test_detects_a_small_error_in_a_large_value(tmp_path, suffix):
    save_policy(make_extreme_rules(), tmp_path / "policy.json")
    path = tmp_path / f"extreme-rules.{suffix}"
    assert CliRunner().invoke(export_policy, [str(tmp_path / "policy.json"), "--out", str(path)]).exit_code == 0
    inject_output_error(path)
    if suffix == "c":
        run_command(tmp_path, *STRICT_C_COMMAND, "-DTURNLINK_SELF_TEST", path.name, "-o", "policy")
        command = [tmp_path / "policy"]
    else:
        command = [{"py": sys.executable, "java": "java", "js": "node", "mjs": "node"}[suffix], path]
    assert SELF_TEST_FAILURE_PATTERN.search(run_command(tmp_path, *command, expected_status=1))


def test_mjs_has_the_same_named_and_default_exports(export_directory):
    script = """import turnlink, * as namespace from "./decision_interval_policy.mjs";
        console.log(JSON.stringify([Object.keys(namespace), Object.keys(turnlink)]));"""
    output = run_command(export_directory, "node", "--input-type=module", "-e", script)
    named_exports, default_members = json.loads(output)
    expected_names = {"decide", "Agent", "INPUT_NAMES", "OUTPUT_NAMES", "selfTest"}
    assert set(named_exports) == expected_names | {"default"}
    assert set(default_members) == expected_names


@pytest.mark.parametrize(
    ("suffix", "max_function_length", "max_logic_length"),
    [("py", 15, 55), ("js", 18, 65), ("mjs", 18, 65), ("java", 18, 75), ("c", 28, 115)],
)
def test_four_rules_are_one_short_function(tmp_path, suffix, max_function_length, max_logic_length):
    source = to_source(load_rule_text(tmp_path, PROPORTIONAL_RULES, None), f"policy.{suffix}")
    logic, _ = re.split(r"(?m)^ *(?:#|//) The (?:remaining code is the )?self-test.*|#ifdef TURNLINK_SELF_TEST", source)
    (function,) = (block for block in logic.split("\n\n") if "> 8.5" in block)
    assert "> 1.2" in function.replace("(float)", "")
    assert len(function.strip().splitlines()) <= max_function_length
    assert len(logic.strip().splitlines()) <= max_logic_length


def test_rules_work_without_the_self_test(tmp_path):
    source = to_source(load_rule_text(tmp_path, PROPORTIONAL_RULES, None), "policy.py")
    namespace = {}
    exec(source[: source.index("# The remaining code is the self-test")], namespace)
    assert namespace["decide"]({"level": 7, "price": 50, "inflow": 0}) == {"pump": 1, "valve": 0.4}


def test_unknown_suffix_is_rejected():
    with pytest.raises(TurnlinkError, match=r"extension in policy.rs; expected one of .c, .h, .py, .java, .js, .mjs"):
        to_source(MIXED_RULES, "policy.rs")


def test_policy_without_outputs_is_rejected():
    with pytest.raises(TurnlinkError, match="sets no parameters"):
        to_c(Constant())


def test_float32_is_rejected_for_a_policy_that_needs_float64():
    with pytest.raises(TurnlinkError, match="float32 is not precise enough"):
        to_source(make_extreme_rules(), "policy.py", doubles=False)


def test_lagged_output_without_a_known_default_is_rejected(tmp_path):
    with pytest.raises(TurnlinkError, match="previous_mode is initialized to the default"):
        load_rule_text(tmp_path, "IF previous_mode == 1 THEN mode = 0\nELSE mode = 1", None)
