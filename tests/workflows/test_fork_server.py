"""The fork server and its client."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.processes import filter_live_processes, start_process, wait_until
from turnlink.workflows.pipeline import fork_server
from turnlink.workflows.pipeline.fork_client import ADDRESS_VARIABLE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fork server runs only on Linux")

# The server passes each job to `run_job`, so preloading this module substitutes the job.
STUB_JOB_MODULE = """
import os, sys, time

def run_job(arguments):
    print(os.getpid(), len(os.listdir("/proc/self/task")), flush=True)
    time.sleep(float(arguments[0]))
    sys.exit(7)

sys.modules["__main__"].run_job = run_job
"""
THREAD_MODULE = "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
CLIENT_PROGRAM = """
import sys
from turnlink.workflows.pipeline.fork_client import delegate_job
print(delegate_job(sys.argv[1:]))
"""


@contextlib.contextmanager
def start_server(directory, module_source):
    """Start a fork server that preloads `module_source`, and yield it with the environment for its clients."""
    (directory / "preloaded.py").write_text(module_source)
    with tempfile.TemporaryDirectory() as socket_directory:
        socket_path = Path(socket_directory, "jobs")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(socket_path))
            listener.listen()
            command = [sys.executable, "-m", fork_server.__name__, listener.fileno(), "preloaded"]
            options = {"cwd": directory, "stdin": subprocess.PIPE, "pass_fds": [listener.fileno()]}
            with start_process(*command, **options) as server:
                listener.close()
                yield server, {ADDRESS_VARIABLE: f"{os.getpgrp()} {socket_path}"}


def run_client(environment):
    with start_process(sys.executable, "-c", CLIENT_PROGRAM, 0, env=environment) as client:
        return client.stdout.read().split()


def test_forked_job_is_single_threaded_and_returns_its_exit_status(tmp_path):
    with start_server(tmp_path, STUB_JOB_MODULE) as (_, environment):
        _, thread_count, exit_status = run_client(environment)
    assert thread_count == "1"
    assert exit_status == "7"


def test_forked_job_exits_when_its_client_is_killed(tmp_path):
    with start_server(tmp_path, STUB_JOB_MODULE) as (_, environment):
        with start_process(sys.executable, "-c", CLIENT_PROGRAM, 60, env=environment) as client:
            job_process = psutil.Process(int(client.stdout.readline().split()[0]))
            assert filter_live_processes([job_process])
        wait_until(lambda: not filter_live_processes([job_process]), 10)


def test_server_with_a_second_thread_declines_to_fork(tmp_path):
    with start_server(tmp_path, STUB_JOB_MODULE + THREAD_MODULE) as (server, environment):
        assert run_client(environment) == ["None"]
        assert server.poll() is None


def test_unknown_preload_module_fails_the_server_and_the_client_takes_the_job(tmp_path):
    with start_server(tmp_path, "import turnlink.workflows.missing") as (server, environment):
        assert run_client(environment) == ["None"]
        assert "No module named 'turnlink.workflows.missing'" in server.stdout.read()
        assert server.wait() == 1


@pytest.mark.slow
def test_preload_modules_exist_and_start_no_thread(tmp_path):
    imports = "".join(f"import {name}\n" for name in fork_server.list_preload_modules(preload_extraction=True))
    with start_server(tmp_path, imports + STUB_JOB_MODULE) as (_, environment):
        assert run_client(environment)[1:] == ["1", "7"]
