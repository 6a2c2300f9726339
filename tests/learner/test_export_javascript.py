"""Exported JavaScript as an entry point, an imported module and a classic script."""

import json

import pytest

from tests.support.export_policies import inject_output_error, make_extreme_rules
from tests.support.toolchains import SELF_TEST_FAILURE_PATTERN, SELF_TEST_SUCCESS, run_command
from turnlink.learner import (
    to_source,
)


def write_node_package(directory, package_type, file_name):
    """Write a package.json with `package_type`, export `make_extreme_rules` as `file_name`, and return its path."""
    (directory / "package.json").write_text(json.dumps({"type": package_type}))
    path = directory / file_name
    path.write_text(to_source(make_extreme_rules(), path))
    return path


PRINT_DECISION_JS = "console.log(turnlink.decide({now: 2e9, leak: 0}).count);"
EXPECTED_DECISION_OUTPUT = "3\n"


@pytest.mark.parametrize("package_type", ["commonjs", "module"])
@pytest.mark.parametrize("file_name", ["policy.js", "policy.mjs"])
def test_node_runs_the_self_test_of_its_entry_point(tmp_path, package_type, file_name):
    path = write_node_package(tmp_path, package_type, file_name)
    assert run_command(tmp_path, "node", file_name) == SELF_TEST_SUCCESS
    inject_output_error(path)
    assert SELF_TEST_FAILURE_PATTERN.search(run_command(tmp_path, "node", file_name, expected_status=1))


def test_js_self_test_runs_in_a_module_package_however_the_entry_point_is_named(tmp_path):
    path = write_node_package(tmp_path, "module", "é #1 (copy).js")
    (tmp_path / "link.js").symlink_to(path)
    for entry_point in (path, path.stem, "link.js"):
        assert run_command(tmp_path, "node", entry_point) == SELF_TEST_SUCCESS, entry_point


@pytest.mark.parametrize(
    ("package_type", "file_name", "import_statement"),
    [
        ("commonjs", "policy.js", 'const turnlink = require("./policy.js");'),
        ("module", "policy.js", 'import "./policy.js";'),
        ("module", "policy.mjs", 'import turnlink from "./policy.mjs";'),
        ("module", "policy.mjs", 'import { decide } from "./policy.mjs"; const turnlink = { decide };'),
    ],
)
def test_importing_javascript_does_not_run_the_self_test(tmp_path, package_type, file_name, import_statement):
    write_node_package(tmp_path, package_type, file_name)
    (tmp_path / "main.js").write_text(import_statement + PRINT_DECISION_JS)
    assert run_command(tmp_path, "node", "main.js") == EXPECTED_DECISION_OUTPUT


def test_js_self_test_does_not_run_when_evaluated_code_imports_its_argument(tmp_path):
    path = write_node_package(tmp_path, "module", "policy.js")
    script = f"import(require('url').pathToFileURL(process.argv[1])).then(() => {{ {PRINT_DECISION_JS} }})"
    assert run_command(tmp_path, "node", "-e", script, path) == EXPECTED_DECISION_OUTPUT


def test_js_defines_a_global_as_a_classic_script(tmp_path):
    write_node_package(tmp_path, "commonjs", "policy.js")
    # Like a page, a new context has no `module`, `require` or `process`.
    script = f"""const page = {{console}};
        require("vm").runInNewContext(require("fs").readFileSync("policy.js", "utf8"), page);
        const turnlink = page.turnlink;
        {PRINT_DECISION_JS}"""
    assert run_command(tmp_path, "node", "-e", script) == EXPECTED_DECISION_OUTPUT
