"""Launching one simulator process, either as a command or as a fork of this process."""

import math
import os
import secrets
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ..client.connection import ClientConnection
from ..errors import TurnlinkError
from ..process.commands import format_shell_command, merge_environments
from ..process.managed_process import ManagedProcess, describe_exit_status, is_external_kill, is_single_threaded
from .pipe_proxy import decode_output_line, run_pipe_proxy

WORKER_INDEX_VARIABLE = "TURNLINK_WORKER_INDEX"
SCRATCH_DIRECTORY_VARIABLE = "TURNLINK_SCRATCH_DIRECTORY"

_IN_FLIGHT_GRACE_SECONDS = 0.5  # how long a message may still be in transit after its sender has exited
_TERMINATION_GRACE_SECONDS = 0.1  # how long a dropped process has to print the error that it received
_PYTHON_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8:backslashreplace",  # before Python 3.15, pipes on Windows use the ANSI code page
}


@dataclass(frozen=True)
class LaunchConfig:
    """The configuration for launching a simulator.

    Attributes:
        command: The program and its arguments.
        worker_count: The number of processes to run concurrently.
        cwd: The working directory. Defaults to that of this process.
        env: Additional environment variables.
        use_pipe: Whether the simulator exchanges JSON lines on its standard input and output.
        name: The simulator's name in messages. Defaults to its command line.
        fork_target: A function equivalent to `command`. Where `fork_worker` can do so safely, the first worker calls
            it in a fork of this process, which saves the import time of `command`.
    """

    command: Sequence[str]
    worker_count: int = 1
    cwd: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    use_pipe: bool = False
    name: str | None = None
    fork_target: Callable[[], None] | None = None


@dataclass(frozen=True)
class ExitReport:
    """A summary of why a simulator stopped, with the last lines of its output."""

    summary: str
    output_lines: Sequence[str] = ()

    def __str__(self) -> str:
        output_text = "".join(f"\n  | {line}" for line in self.output_lines)
        return self.summary + (f". Its last output:{output_text}" if output_text else "")


class Worker:
    """One simulator process, which authenticates its connections with `token`.

    Args:
        launch_config: How to start the process.
        endpoint: The server's endpoint.
        timeout_seconds: The client's timeout for each reply.
        current_time: The current time on the server's `Stopwatch`.
        fork_target: A function to call in a fork of this process, instead of the command. See `fork_worker`.
        index: The worker's index in its pool. `launch_config.env` may override it.
        scratch_directory: A directory that no other running worker uses.
    """

    def __init__(
        self,
        launch_config: LaunchConfig,
        endpoint: str,
        timeout_seconds: float,
        current_time: float,
        fork_target: Callable[[], None] | None = None,
        index: int = 0,
        scratch_directory: str = "",
    ) -> None:
        self.index = index
        self.token = secrets.token_hex(16)
        self.has_connected = False
        self.has_started_episode = False
        """Whether it has been assigned an episode. Later failures count against episodes, not against launches."""
        self.last_seen_time = current_time
        self.removal_time = math.inf
        self._output_lines: deque[str] = deque(maxlen=15)
        protocol_environment = {
            "TURNLINK_ENDPOINT": endpoint,
            "TURNLINK_TOKEN": self.token,
            "TURNLINK_DEADLINE": f"{timeout_seconds:g}",
        }
        worker_environment = {WORKER_INDEX_VARIABLE: str(index), SCRATCH_DIRECTORY_VARIABLE: scratch_directory}
        environment = merge_environments(
            _PYTHON_ENVIRONMENT,
            os.environ,
            worker_environment,
            launch_config.env,
            protocol_environment,
            {"TURNLINK_KEYS": ""},
        )
        command_line = format_shell_command(launch_config.command)
        try:
            self.managed_process = ManagedProcess(
                fork_target or launch_config.command,
                cwd=launch_config.cwd,
                env=environment,
                stdin=subprocess.PIPE if launch_config.use_pipe else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if launch_config.use_pipe else subprocess.STDOUT,
            )
        except OSError as error:
            raise TurnlinkError(f"cannot start the simulator `{command_line}`: {error}") from None
        process = self.managed_process.process
        simulator_name = launch_config.name or f"the simulator `{command_line[:200]}`"
        self.name = f"{simulator_name} (process {process.pid})"
        self._reader_thread = threading.Thread(
            target=self._read_output, args=[process.stderr or process.stdout], daemon=True
        )
        self._reader_thread.start()
        if launch_config.use_pipe:
            arguments = process, ClientConnection(endpoint), self.token, self._record_output
            threading.Thread(target=run_pipe_proxy, args=arguments, daemon=True).start()

    def is_grace_period_over(self, current_time: float) -> bool:
        """Return whether the worker was removed from its pool more than `_IN_FLIGHT_GRACE_SECONDS` ago."""
        return current_time - self.removal_time > _IN_FLIGHT_GRACE_SECONDS

    @property
    def has_exited(self) -> bool:
        return self.managed_process.process.poll() is not None

    @property
    def voluntary_exit_status(self) -> int | None:
        """The exit status, or None if the process is still running or was killed externally."""
        status = self.managed_process.process.poll()
        return None if status is None or is_external_kill(status) else status

    def terminate_process(self) -> None:
        """Terminate the process after a short grace period, so that the pool replaces it."""
        self.managed_process.wait_for_exit(_TERMINATION_GRACE_SECONDS)
        self.managed_process.terminate_tree(_TERMINATION_GRACE_SECONDS)

    def _read_output(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(500):
                self._record_output(line)

    def _record_output(self, line: bytes) -> None:
        self._output_lines.append(decode_output_line(line[:500]).rstrip())

    def build_exit_report(self, running_description: str, timeout_seconds: float = 0) -> ExitReport:
        """Report the exit status, or `running_description` if the process still runs after `timeout_seconds`."""
        status = self.managed_process.wait_for_exit(timeout_seconds)
        if status is not None:
            self._reader_thread.join(0.2)
        description = running_description if status is None else describe_exit_status(status)
        return ExitReport(f"{self.name} {description}", tuple(self._output_lines.copy()))


@contextmanager
def fork_worker(launch_config: LaunchConfig | None, endpoint: str, timeout_seconds: float) -> Iterator[Worker | None]:
    """Fork a worker that calls `launch_config.fork_target` once the block, which must bind `endpoint`, has finished.

    Binding starts ZeroMQ's I/O threads, and forking a multithreaded process can deadlock the child, so the fork must
    come first. The child waits for the block because a connection attempt before the bind would fail, and cost a
    reconnect interval. If the block raises, the child is killed.

    Yields:
        The worker, or None if there is no `fork_target`, `endpoint` has a wildcard that only binding resolves, or this
        process has other threads. The caller then runs the command instead.
    """
    has_wildcard = "*" in endpoint or endpoint.endswith(":0")
    if not launch_config or not launch_config.fork_target or has_wildcard or not is_single_threaded():
        yield None
        return
    worker = Worker(launch_config, endpoint, timeout_seconds, current_time=0.0, fork_target=launch_config.fork_target)
    child_stdin = worker.managed_process.process.stdin
    assert child_stdin
    with child_stdin:  # closing it unblocks the child
        try:
            yield worker
        except BaseException:
            worker.managed_process.terminate_tree(grace_seconds=0)
            raise
