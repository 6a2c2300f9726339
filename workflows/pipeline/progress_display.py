"""The progress bars of `turnlink study`.

Jobs run in other processes, possibly on other hosts, so each writes its `RunStatus` to a file. The process that owns
the terminal draws these, and prints Snakemake's and the jobs' output above them.
"""

import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..config.study import INTERNAL_DIRECTORY
from ..execution.progress import RunStatus
from ..execution.progress_bars import ProgressBars, open_progress_bars

STATUS_DIRECTORY_VARIABLE = "TURNLINK_STATUS_DIRECTORY"
"""The environment variable that tells jobs to write their status to this directory, instead of logging it."""

_POLL_INTERVAL_SECONDS = 0.25
_DRAIN_TIMEOUT_SECONDS = 2.0  # a process that outlives Snakemake may keep the pipe open


@contextmanager
def start_with_progress_bars(
    command: list[str], environment: dict[str, str], output_directory: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start Snakemake's `command`, and show its jobs' bars. The process must have exited when the block does."""
    with (
        tempfile.TemporaryDirectory(
            prefix="status-", dir=output_directory / INTERNAL_DIRECTORY, ignore_cleanup_errors=True
        ) as status_directory,
        open_progress_bars() as bars,
    ):
        process = subprocess.Popen(
            command,
            env=environment | {STATUS_DIRECTORY_VARIABLE: status_directory},
            stdout=subprocess.PIPE if sys.stdout.isatty() else None,
            stderr=subprocess.PIPE,
        )
        stop_event = threading.Event()
        threads = [
            threading.Thread(target=_forward_lines, args=(pipe, bars), daemon=True)
            for pipe in (process.stdout, process.stderr)
            if pipe
        ]
        threads.append(
            threading.Thread(target=_poll_statuses, args=(Path(status_directory), bars, stop_event), daemon=True)
        )
        for thread in threads:
            thread.start()
        try:
            yield process
        finally:
            stop_event.set()
            for thread in threads:
                thread.join(_DRAIN_TIMEOUT_SECONDS)
            process.wait()


def _forward_lines(pipe: IO[bytes], bars: ProgressBars) -> None:
    with pipe:
        for line in pipe:
            bars.print_line(line.decode(errors="replace").rstrip("\r\n"))


def _poll_statuses(status_directory: Path, bars: ProgressBars, stop_event: threading.Event) -> None:
    while not stop_event.wait(_POLL_INTERVAL_SECONDS):
        for path in sorted(status_directory.glob("*.json")):
            with suppress(OSError):  # on Windows, a job may be replacing the file
                bars.show_status(RunStatus(*json.loads(path.read_bytes())))
