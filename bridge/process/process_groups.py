"""Process trees on POSIX, as process groups that are suspended, resumed and killed together with this process."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

# The watchdog reads a process group id, waits for EOF on its stdin, and then kills the group. The kernel closes the
# pipe however this process exits, so all descendants are killed even after a SIGKILL.
_WATCHDOG_COMMAND = ["/bin/sh", "-c", 'read group && { read _; kill -s KILL -- "-$group"; }']

_process_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


class ForkedProcess:
    """A fork of this process, with the subset of the `subprocess.Popen` interface that `ManagedProcess` needs.

    The child blocks until the parent closes `stdin`, and then calls `function`. Its standard output and standard error
    both go to `stdout`. Forking is safe only while this process has a single thread.
    """

    stderr = None

    def __init__(self, function: Callable[[], None], environment: Mapping[str, str]) -> None:
        import multiprocessing  # deferred, because most importers of the bridge never fork

        child_input_fd, parent_write_fd = os.pipe()
        parent_read_fd, child_output_fd = os.pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run_child, args=(function, environment, child_input_fd, child_output_fd)
        )
        self._process.start()
        os.close(child_input_fd)
        os.close(child_output_fd)
        self.pid = self._process.pid or 0
        self.stdin: IO[bytes] = os.fdopen(parent_write_fd, "wb")
        self.stdout: IO[bytes] = os.fdopen(parent_read_fd, "rb")

    @staticmethod
    def _run_child(function: Callable[[], None], environment: Mapping[str, str], input_fd: int, output_fd: int) -> None:
        os.setsid()
        gc.freeze()  # finalizers of inherited objects must not close descriptors whose numbers will be reused
        os.dup2(input_fd, 0)
        os.dup2(output_fd, 1)
        os.dup2(output_fd, 2)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the parent's sockets, file locks and pipes
        # The default encoding depends on the locale and on the Python version, but the parent expects UTF-8.
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, encoding="utf-8", errors="backslashreplace")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ.update(environment)
        os.read(0, 1)  # blocks until EOF
        function()

    def poll(self) -> int | None:
        return self._process.exitcode


class ProcessGroup:
    """A process group that contains `command` and its descendants.

    Args:
        command: The command to run, or a function to call in a `ForkedProcess`.
        **popen_options: Passed to `subprocess.Popen`. Only `env` applies to a function.
    """

    def __init__(self, command: Sequence[str] | Callable[[], None], **popen_options: Any) -> None:
        devnull_options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._watchdog = subprocess.Popen(
            _WATCHDOG_COMMAND, stdin=subprocess.PIPE, bufsize=0, start_new_session=True, **devnull_options
        )
        try:
            self.process: subprocess.Popen[bytes] | ForkedProcess = (
                ForkedProcess(command, popen_options["env"])
                if callable(command)
                else subprocess.Popen(command, start_new_session=True, **popen_options)
            )
        except BaseException:
            self._watchdog.communicate()
            raise
        assert self._watchdog.stdin
        self._watchdog.stdin.write(b"%d\n" % self.process.pid)
        _process_groups.add(self)

    def send_signal(self, signal_number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal_number)

    def request_termination(self) -> bool:
        """Send SIGTERM to the group, and return True to indicate that graceful termination is supported."""
        self.send_signal(signal.SIGTERM)
        return True

    def kill_processes(self) -> None:
        _process_groups.discard(self)
        if self.process.poll() is None:
            os.kill(self.process.pid, signal.SIGKILL)  # a forked child may not have called setsid yet
        self.send_signal(signal.SIGKILL)
        self._watchdog.kill()  # a forked child may hold the watchdog's stdin open
        self._watchdog.communicate()


def suspend_with_children() -> None:
    """Suspend this process and its process groups, which Ctrl-Z does not reach. Resume them all on SIGCONT."""
    process_groups = list(_process_groups)
    for process_group in process_groups:
        process_group.send_signal(signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    for process_group in process_groups:
        process_group.send_signal(signal.SIGCONT)
