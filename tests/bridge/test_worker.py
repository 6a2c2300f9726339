"""Tests of the choice between forking a worker and running its command.

Each learner is a new process, because the pytest process has several threads.
"""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.processes import run_turnlink

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


def run_learner(scenario):
    """Run a scenario of forking_learner.py with all warnings shown, and return its standard output."""
    command = [sys.executable, "-W", "always", "-m", "tests.support.forking_learner", scenario]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    return result.stdout.strip()


def test_single_threaded_learner_forks_worker():
    assert run_learner("single-threaded") == "fork fork fork"


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["python-thread", "native-thread", "wildcard-port"])
def test_command_is_run_when_fork_would_have_other_threads(scenario):
    assert run_learner(scenario) == "command command command"


def test_forked_worker_is_relaunched_with_command():
    assert run_learner("relaunch") == "fork command command"


def test_forked_worker_starts_only_after_endpoint_is_bound():
    assert run_learner("slow-bind") == "fork fork fork"


def test_forked_worker_is_killed_when_bind_fails():
    assert run_learner("failed-bind") == "child processes: 0"


def test_forked_worker_output_is_utf8_in_any_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONUTF8", "0")
    assert run_learner("non-ascii-output") == ascii("  | modèle")


# Before Python 3.15, the "error" filter makes os.fork discard its warning, so "always" is needed to see it.
@pytest.mark.slow
@pytest.mark.parametrize("warning_filter", ["error", "always"])
def test_train_command_on_built_in_study_emits_no_warning(tmp_path, warning_filter):
    arguments = "train", "evasion", "--set=budget=60", "--set=learners={adaptive: strategy}"
    environment = os.environ | {"PYTHONWARNINGS": warning_filter}
    result = run_turnlink(*arguments, "--out", tmp_path / "policy.json", env=environment)
    assert "Warning" not in result.stderr
    assert (tmp_path / "policy.json").is_file()
