"""Running a command on a pseudoterminal, and reading its screen through a terminal emulator."""

import contextlib
import os
import select
import subprocess
import sys

import pyte

from .processes import wait_until

_COLUMN_COUNT = 200
_ROW_COUNT = 40
_LOGIN_PROGRAM = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    """The controlling terminal of `process`."""

    def __init__(self, descriptor, process):
        self.process = process
        self.screen = pyte.Screen(_COLUMN_COUNT, _ROW_COUNT)
        self._stream = pyte.ByteStream(self.screen)
        self._descriptor = descriptor

    def read_screen(self):
        with contextlib.suppress(OSError):  # every process has closed the terminal
            while select.select([self._descriptor], [], [], 0)[0] and (data := os.read(self._descriptor, 2**16)):
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def interrupt_process(self):
        """Type Ctrl-C, and return the screen after the process has exited."""
        os.write(self._descriptor, b"\x03")
        wait_until(lambda: self.read_screen() is not None and self.process.poll() is not None)
        return self.read_screen()


@contextlib.contextmanager
def start_in_terminal(*command, cwd):
    """Yield the `Terminal` of `command`, and kill the command on exit."""
    primary, secondary = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(_COLUMN_COUNT), "LINES": str(_ROW_COUNT)}
    arguments = [sys.executable, "-c", _LOGIN_PROGRAM, *map(str, command)]
    with subprocess.Popen(arguments, stdin=secondary, cwd=cwd, env=environment) as process:
        os.close(secondary)
        try:
            yield Terminal(primary, process)
        finally:
            process.kill()
            os.close(primary)
