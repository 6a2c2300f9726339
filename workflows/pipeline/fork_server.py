"""A process that imports the libraries once and forks a child for each job.

The imports take a job one or two seconds, which is about a third of the default study's run time. Where no fork server
is running, as on a cluster or in a user's workflow, each job runs in the process that Snakemake starts. `fork_client`
describes the protocol.

Usage: python -m turnlink.workflows.pipeline.fork_server SOCKET_DESCRIPTOR MODULE...
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from ...bridge.process.managed_process import is_single_threaded
from ...common.process import limit_blas_threads
from .fork_client import ADDRESS_VARIABLE, STANDARD_DESCRIPTORS
from .run_job import run_job


def list_preload_modules(preload_extraction: bool) -> list[str]:
    """Return the names of the modules to import, in the order in which a study needs them."""
    return [
        "turnlink.workflows.pipeline.dispatch",
        "turnlink.workflows.execution.learner_training",
        "turnlink.workflows.execution.evaluation",
        "turnlink.learner.views.agent",
        "turnlink.simulator.grid.simulator",
        "scipy.optimize",
        *(["turnlink.rules", "sklearn.tree"] if preload_extraction else []),
        "turnlink.workflows.report.page",
    ]


def start_fork_server(preload_extraction: bool) -> None:
    """Start a fork server for the jobs that this process launches. The server exits when this process does."""
    if sys.platform != "linux":  # elsewhere, forking a process that has loaded these libraries is unsafe
        return
    socket_path = Path(tempfile.mkdtemp(prefix="turnlink-"), "jobs")  # only this user can access the directory
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.bind(str(socket_path))
        except OSError:  # the path is too long for a socket
            socket_path.parent.rmdir()
            return
        server.listen(socket.SOMAXCONN)
        arguments = [str(server.fileno()), *list_preload_modules(preload_extraction)]
        command = [sys.executable, "-P", "-m", __name__, *arguments]
        # pandas imports PyArrow if it is installed, and PyArrow's allocator starts a thread by default.
        environment = {"JE_ARROW_MALLOC_CONF": "background_thread:false"} | dict(os.environ)
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[server.fileno()], env=environment)
    os.environ[ADDRESS_VARIABLE] = f"{os.getpgrp()} {socket_path}"
    atexit.register(_stop_fork_server, process, socket_path.parent)


def _stop_fork_server(process: subprocess.Popen[bytes], socket_directory: Path) -> None:
    with process:
        process.kill()
    shutil.rmtree(socket_directory, ignore_errors=True)


def _serve_requests(server: socket.socket, pending_modules: list[str]) -> None:
    """Fork a job for each client until standard input closes. Import `pending_modules` while no client is waiting."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, _reap_children)
    gc.disable()
    while True:
        readable, _, _ = select.select([sys.stdin, server], [], [], 0 if pending_modules else None)
        if sys.stdin in readable:
            break
        if not readable:
            importlib.import_module(pending_modules.pop(0))
            continue
        with server.accept()[0] as connection:
            # If an imported library has started a thread, forking is unsafe, and the client runs the job itself.
            if is_single_threaded() and os.fork() == 0:
                server.close()
                _run_forked_job(connection)
    shutil.rmtree(Path(server.getsockname()).parent)


def _reap_children(signal_number: int, frame: object) -> None:
    """Wait for finished jobs, so that their CPU time is attributed to the study."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _run_forked_job(connection: socket.socket) -> NoReturn:
    """Adopt the client's streams, directory and environment, run its job, and send it the exit status."""
    exit_status = 1
    try:
        gc.freeze()
        gc.enable()
        *stream_descriptors, pipe_descriptor = socket.recv_fds(connection, 1, len(STANDARD_DESCRIPTORS) + 1)[1]
        for received_descriptor, standard_descriptor in zip(stream_descriptors, STANDARD_DESCRIPTORS, strict=True):
            os.dup2(received_descriptor, standard_descriptor)
            os.close(received_descriptor)
        arguments, cwd, environment = json.loads(connection.makefile("rb").readline())
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _kill_on_pipe_close(pipe_descriptor)
        connection.send(b"\0")
        run_job(arguments)
        exit_status = 0
    except SystemExit as system_exit:
        exit_status = system_exit.code if isinstance(system_exit.code, int) else 1
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            connection.send(bytes([exit_status]))
        os._exit(exit_status)


def _kill_on_pipe_close(read_descriptor: int) -> None:
    """Make the kernel kill this process when the client, which holds the pipe's write end, exits.

    Signal-driven I/O needs no thread, so the job can still fork its simulator.
    """
    import fcntl  # unavailable on Windows

    fcntl.fcntl(read_descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(read_descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_descriptor, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([read_descriptor], [], [], 0)[0]:  # the client has already exited
        signal.raise_signal(signal.SIGKILL)


if __name__ == "__main__":
    limit_blas_threads()
    socket_descriptor, first_module, *remaining_modules = sys.argv[1:]
    importlib.import_module(first_module)  # every job needs it
    _serve_requests(socket.socket(fileno=int(socket_descriptor)), remaining_modules)
