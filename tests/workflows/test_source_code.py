"""Which edits to turnlink's own code invalidate trained policies and checkpoints."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.paths import ROOT
from turnlink.workflows.provenance.source_code import (
    NON_TRAINING_PATHS,
    PACKAGES,
    hash_python_tokens,
    hash_source_code,
    list_source_files,
)

SOURCE = '''"""The module."""
import math

LIMIT = 3  # a comment
"""The attribute."""


def format_area(radius):
    """The function."""
    if radius > LIMIT:
        radius = LIMIT
        radius -= 1
    return f"{math.pi * radius**2:.{LIMIT}f} {{m}} {"#"!r}" + str(
        """an argument"""
    )
'''
PRINT_DIGESTS = """
import json, pathlib
from turnlink.workflows.config.loader import load_study
from turnlink.workflows.execution.connection import CheckpointOptions
from turnlink.workflows.pipeline.jobs import Job
from turnlink.workflows.pipeline.plan import ExecutionPlan
from turnlink.workflows.provenance import source_code

tokenized = []
hash_tokens = source_code.hash_python_tokens
source_code.hash_python_tokens = lambda source: tokenized.append(source) or hash_tokens(source)
study = load_study("evasion", {"learners": {}})
plan = ExecutionPlan(study, pathlib.Path())
jobs = [Job("describe"), Job("search_constants", repeat=1), Job("extract", "a", 1, "distil"), Job("report")]
digests = {job.step: plan.hash_dependencies(job) for job in jobs}
digests["checkpoint"] = CheckpointOptions(pathlib.Path(), []).compute_identity(study)
print(json.dumps([digests, len(tokenized)]))
"""
PRINT_TRAINING_MODULES = """
import sys
from turnlink.common import plugins
from turnlink.workflows.execution import baselines, evaluation, learner_training
from turnlink.workflows.pipeline.steps import STEPS_BY_NAME
from turnlink.learner.loading import controllers, policy_files, rule_text

for name in ("describe", "train", "choose_fixed", "evaluate", "attack"):
    STEPS_BY_NAME[name].load_handler()
for plugin_type in ("method", "view", "policy kind"):
    for name in plugins.list_plugin_names(plugin_type):
        plugins.load_plugin(plugin_type, name)
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("turnlink.")), sep="\\n")
"""
ALL_DIGESTS = {"describe", "search_constants", "extract", "report", "checkpoint"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("The module.", "Two\nlines."),
        ("The attribute.", "Edited."),
        ('    """The function."""\n', ""),
        ("  # a comment", ""),
        ("    if radius", "\n    # a new comment\n    if radius"),
        ("\n", "\r\n"),
    ],
)
def test_token_digest_ignores_comments_docstrings_and_line_endings(old, new):
    assert old in SOURCE
    assert hash_python_tokens(SOURCE.replace(old, new).encode()) == hash_python_tokens(SOURCE.encode())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 3", "= 4"),
        ("        radius -= 1", "    radius -= 1"),
        ("an argument", "another argument"),
        ("{{m}}", "{m}"),
        ('"#"!r', '"#"!s'),
        ('"""The function."""', 'f"{radius.pop()}"'),
        ("import math", "import math ("),
    ],
)
def test_token_digest_changes_with_the_code(old, new):
    assert hash_python_tokens(SOURCE.replace(old, new).encode()) != hash_python_tokens(SOURCE.encode())


def test_token_digest_is_the_same_on_every_python_version():
    assert hash_python_tokens(SOURCE.encode()) == "6d9f0377612dc579"


@pytest.mark.parametrize("source_path", ["missing", "learner/missing.py", "learn", "workflows/execution/train"])
def test_unknown_source_path_raises(source_path):
    with pytest.raises(FileNotFoundError, match=source_path):
        hash_source_code(source_path)
    with pytest.raises(FileNotFoundError, match=source_path):
        hash_source_code("learner", exclude=(source_path,))


def test_every_package_is_hashed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert set(PACKAGES) == set(project["tool"]["setuptools"]["package-dir"].values()) - {"examples"}


def test_every_module_that_training_imports_is_hashed():
    module_paths = subprocess.check_output([sys.executable, "-c", PRINT_TRAINING_MODULES], text=True).splitlines()
    hashed_names = [*list_source_files(*PACKAGES, exclude=NON_TRAINING_PATHS), *list_source_files("simulator")]
    assert set(module_paths) <= {str(ROOT / name) for name in hashed_names}


def compute_digests(directory):
    """Return the digests that a copy of turnlink in `directory` computes, and the number of files it tokenized."""
    return json.loads(subprocess.check_output([sys.executable, "-c", PRINT_DIGESTS], cwd=directory))


@pytest.mark.xdist_group("source copy")
class TestEditedCopy:
    @pytest.fixture(scope="class")
    @staticmethod
    def copy_directory(tmp_path_factory):
        """A directory with a copy of turnlink, which takes precedence over the installed one."""
        directory = tmp_path_factory.mktemp("source")
        for package in PACKAGES:
            shutil.copytree(ROOT / package, directory / "turnlink" / package, ignore=shutil.ignore_patterns("*.nb?"))
        return directory

    @pytest.fixture(scope="class")
    @staticmethod
    def original_digests(copy_directory):
        return compute_digests(copy_directory)[0]

    @pytest.mark.slow
    def test_digests_do_not_depend_on_the_location(self, original_digests, tmp_path):
        assert compute_digests(tmp_path)[0] == original_digests

    @pytest.mark.slow
    def test_unchanged_files_are_not_tokenized_again(self, copy_directory, original_digests):
        compute_digests(copy_directory)
        assert compute_digests(copy_directory)[1] == 0

    @pytest.mark.slow
    def test_corrupt_cache_is_rebuilt(self, copy_directory, original_digests):
        for cache_path in copy_directory.rglob("source-digests-*.json"):
            cache_path.write_text('{"truncated')
        digests, tokenized_count = compute_digests(copy_directory)
        assert digests == original_digests
        assert tokenized_count > 100

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("name", "appended_text", "expected"),
        [
            ("learner/training/arena.py", '# A comment.\n"""A docstring."""', set()),
            ("simulator/scenarios.py", "# A comment.", set()),
            ("learner/exporting/export.py", "X = 1", {"report"}),
            ("workflows/report/page.py", "X = 1", {"report"}),
            ("rules/extraction.py", "X = 1", {"extract", "report"}),
            ("simulator/scenarios.py", "X = 1", {"describe", "checkpoint", "report"}),
            ("learner/training/arena.py", "X = 1", ALL_DIGESTS),
            ("workflows/result_paths.py", "X = 1", ALL_DIGESTS),
            ("bridge/expressions.py", "X = 1", ALL_DIGESTS),
            ("workflows/new_module.py", "X = 1", ALL_DIGESTS),
        ],
    )
    def test_edit_changes_only_the_dependent_digests(
        self, copy_directory, original_digests, name, appended_text, expected
    ):
        path = copy_directory / "turnlink" / name
        with path.open("a", encoding="utf-8") as file:
            print(appended_text, file=file)
        try:
            digests, _ = compute_digests(copy_directory)
        finally:
            path.unlink()
            if (ROOT / name).exists():
                shutil.copy2(ROOT / name, path)
        assert {key for key in digests if digests[key] != original_digests[key]} == expected
