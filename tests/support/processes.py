"""Helpers for tests that start turnlink and simulators as subprocesses."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

TOY_COMMAND = [sys.executable, str(Path(__file__).parent / "simulators/toy.py")]
TURNLINK_COMMAND = [sys.executable, "-m", "turnlink.workflows"]
ADAPTERS_COMMAND = [os.environ.get("TURNLINK_TEST_ADAPTERS_PYTHON", sys.executable), "-m", "turnlink.bridge.adapters"]
"""CI sets the variable to a Python 3.10 with only the standalone bridge and the adapters' libraries."""
SNAKEMAKE_COMMAND = [sys.executable, "-m", "snakemake"]
TINY_STUDY_SETTINGS = "budget: 60\nrepeats: 1\ntest_episodes: 20\nlearners: {adaptive: strategy}\n"
SIMULATOR_LOSS_PATTERN = re.compile("will be retried|was dropped|has disconnected|past the deadline|was refused")
"""Matches the warnings about a lost simulator, which a successful run never prints."""

IS_WINDOWS = sys.platform == "win32"
NEW_PROCESS_GROUP = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"process_group": 0}
"""The `Popen` options that a process needs for `press_ctrl_c`."""
_CTRL_C_PROGRAM = """
import ctypes, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def posix_only(reason):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"not on Windows: {reason}")


def windows_only(reason):
    return pytest.mark.skipif(not IS_WINDOWS, reason=f"only on Windows: {reason}")


def press_ctrl_c(process):
    """Send Ctrl-C to the whole process group of `process`, as a terminal does."""
    if IS_WINDOWS:
        subprocess.run([sys.executable, "-c", _CTRL_C_PROGRAM, str(process.pid)], check=True, **NEW_PROCESS_GROUP)
    else:
        os.killpg(process.pid, signal.SIGINT)


def run_turnlink(*arguments, expect_failure=False, allow_simulator_loss=False, **options):
    """Run the turnlink CLI, check its exit status and standard error, and return the `CompletedProcess`."""
    result = subprocess.run([*TURNLINK_COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)
    assert bool(result.returncode) == expect_failure, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    if not (expect_failure or allow_simulator_loss):
        assert not SIMULATOR_LOSS_PATTERN.search(result.stderr), result.stderr
    return result


@contextlib.contextmanager
def start_process(*command, env=None, **options):
    """Start `command` with `env` added to the environment and stderr merged into stdout. Kill it on exit."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    with subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def write_toy_study(directory, *faults, extra_settings=TINY_STUDY_SETTINGS, **simulator):
    """Write a study that launches toy.py with the arguments `faults`, and return its path."""
    settings = json.dumps({"command": [*TOY_COMMAND, *faults], **simulator}, ensure_ascii=False)
    (directory / "toy.yaml").write_text(f"simulator: {settings}\n{extra_settings}", encoding="utf-8")
    return directory / "toy.yaml"


def read_published_files(directory):
    """Return the content of each file in the results `directory` by relative path, excluding top-level dotfiles."""
    files = (path for path in directory.rglob("*") if path.is_file())
    paths_by_name = {path.relative_to(directory).as_posix(): path for path in files}
    return {name: path.read_bytes() for name, path in paths_by_name.items() if not name.startswith(".")}


def find_free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


def wait_until(condition, timeout_seconds=600 if IS_WINDOWS else 120):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.02)
    return result


def get_port(endpoint):
    return int(endpoint.rpartition(":")[2])


def filter_live_processes(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))
