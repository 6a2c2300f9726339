"""Real Dask clusters in subprocesses, and network namespaces in which to run them."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.paths import ROOT
from tests.support.processes import wait_until

SCHEDULER_COMMAND = [sys.executable, "-m", "distributed.cli.dask_scheduler"]
WORKER_COMMAND = [sys.executable, "-m", "distributed.cli.dask_worker", "--no-nanny", "--memory-limit", "0"]
_DASHBOARD_OPTIONS = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Event(NamedTuple):
    """A line of a log of gated.py."""

    pid: int
    parent_pid: int
    worker_index: int


def write_gated_study(directory, settings, **environment):
    """Write a project for a copy of gated.py, which logs its events in `directory`. Return the study's path."""
    (project_directory := directory / "project").mkdir()
    (directory / "project-events").mkdir()
    shutil.copy(Path(__file__).parent / "simulators/gated.py", project_directory)
    simulator = {"command": ["python", "-S", "gated.py"], "pipe": True, "env": environment}
    (project_directory / "study.yaml").write_text(f"simulator: {json.dumps(simulator)}\n{settings}\n")
    return project_directory / "study.yaml"


def read_events(directory, name):
    """Return the `starts`, `episodes` or `blocked` episodes of the study that was written to `directory`."""
    path = directory / f"project-events/{name}.log"
    return [Event(*map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


class DaskCluster(contextlib.ExitStack):
    """A scheduler and its workers, which are killed on exit. Their logs are written to `directory`.

    Args:
        directory: An existing directory.
        host: The scheduler's IP address.
        prefix: The command that enters the scheduler's network namespace.
        environment: Extra variables for all processes, such as those of `create_tls_environment`.
    """

    def __init__(self, directory, host="127.0.0.1", prefix=(), environment=None):
        super().__init__()
        self._directory = directory
        self._environment = os.environ | (environment or {})
        self._process_count = 0
        path = directory / "scheduler.json"
        options = ["--host", host, "--port", 0, "--scheduler-file", path]
        self.scheduler, _ = self._start_process([*prefix, *SCHEDULER_COMMAND, *options], {})
        wait_until(lambda: path.exists() and path.read_text().endswith("}"))
        self.address = json.loads(path.read_text())["address"]

    def _start_process(self, command, environment):
        self._process_count += 1
        log_path = self._directory / f"dask-{self._process_count}.log"
        arguments = [*map(str, command), *_DASHBOARD_OPTIONS]
        with log_path.open("w") as log_file:
            process = psutil.Popen(
                arguments, env=self._environment | environment, cwd=self._directory, stderr=log_file, stdout=log_file
            )
        self.callback(_kill_process, process)
        return process, log_path

    def start_worker(self, thread_count, host="127.0.0.1", prefix=(), environment=None):
        """Start a worker, wait until the scheduler knows it, and return its process."""
        options = [self.address, "--host", host, "--nthreads", thread_count, "--local-directory", self._directory]
        process, log_path = self._start_process([*prefix, *WORKER_COMMAND, *options], environment or {})
        wait_until(lambda: "Registered to" in log_path.read_text() or process.poll() is not None)
        assert process.poll() is None, log_path.read_text()
        return process


def _kill_process(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
    process.wait()


def read_documented_block(language):
    """Return the first code block of `language` in docs/clusters.md."""
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs/clusters.md").read_text(encoding="utf-8"))[1]


def create_tls_environment(directory):
    """Create the documented TLS settings under `directory`, and return the variable that selects them."""
    environment = os.environ | {"HOME": str(directory)}
    subprocess.run(["bash", "-ec", read_documented_block("bash")], env=environment, check=True, capture_output=True)
    return {"DASK_CONFIG": str(directory / ".config/dask")}
