"""Child processes that cannot outlive this process, and the interpretation of their exit statuses."""

import math
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .commands import build_popen_arguments

if sys.platform == "win32":
    from .job_objects import JobObject as ProcessTree
else:
    from .process_groups import ProcessGroup as ProcessTree

_EXTERNAL_KILL_SIGNALS = (1, 2, 9, 15)  # SIGHUP, SIGINT, SIGKILL and SIGTERM
_STATUS_CONTROL_C_EXIT = 0xC000013A  # Windows: Ctrl-C
_STATUS_STOP_PROCESS = 0xFFFFFFFF  # Windows: PowerShell's Stop-Process
_WINDOWS_STATUS_DESCRIPTIONS = {
    0xC0000005: "access violation",
    0xC000007B: "a required DLL is for another architecture",
    0xC0000094: "division by zero",
    0xC00000FD: "stack overflow",
    0xC0000135: "a required DLL was not found",
    0xC0000409: "aborted",
    _STATUS_CONTROL_C_EXIT: "interrupted",
}


class ManagedProcess:
    """A child process that is terminated together with all its descendants.

    Args:
        command: The command to run or, on POSIX, a function to call in a `ForkedProcess`.
        **popen_options: Passed to `subprocess.Popen`. `env` and `cwd` also determine where the executable is found.
    """

    def __init__(self, command: Sequence[str] | Callable[[], None], **popen_options: Any) -> None:
        if not callable(command):
            command, popen_options["cwd"], popen_options["env"] = build_popen_arguments(
                command, popen_options.get("cwd"), popen_options["env"]
            )
        self._process_tree = ProcessTree(command, **popen_options)
        self._is_terminated = False
        self.process = self._process_tree.process

    def wait_for_exit(self, timeout_seconds: float) -> int | None:
        """Return the exit status, or None if the process is still running after `timeout_seconds`."""
        end_time = time.monotonic() + timeout_seconds
        sleep_seconds = 0.0005
        while (status := self.process.poll()) is None and time.monotonic() < end_time:
            time.sleep(sleep_seconds := min(2 * sleep_seconds, 0.02))
        return status

    def terminate_tree(self, grace_seconds: float = 0.5) -> None:
        """Send SIGTERM to the process tree where that is supported, and kill it after at most `grace_seconds`."""
        if self._is_terminated:
            return
        if self.process.poll() is None and self._process_tree.request_termination():
            self.wait_for_exit(grace_seconds)
        self._is_terminated = True
        self._process_tree.kill_processes()
        self.wait_for_exit(math.inf)


def is_single_threaded() -> bool:
    """Return whether this process is known to have one OS thread. `threading` does not count native threads."""
    try:
        return len(list(Path("/proc/self/task").iterdir())) == 1
    except OSError:  # only Linux has this directory
        return False


def is_external_kill(status: int) -> bool:
    """Return whether `status` means that the process was killed. A shell reports signal N as status 128 + N."""
    return (
        -status in _EXTERNAL_KILL_SIGNALS
        or status - 128 in _EXTERNAL_KILL_SIGNALS
        or status in (_STATUS_CONTROL_C_EXIT, _STATUS_STOP_PROCESS)
    )


def describe_exit_status(status: int) -> str:
    """Format `status` as a phrase that follows the name of the process, such as "exited with status 3"."""
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    if status in _WINDOWS_STATUS_DESCRIPTIONS:
        return f"exited with status 0x{status:X} ({_WINDOWS_STATUS_DESCRIPTIONS[status]})"
    return f"exited with status {status}" if status < 2**31 else f"exited with status 0x{status:X}"
