"""The console output of a run: a line for each job, the cause of a failure, and the final summary."""

import logging
import os
import signal
import sys
import time
from pathlib import Path
from types import FrameType

from ...common.process import configure_console_logging
from ...common.storage import to_relative_path
from ..execution.progress_files import update_progress_directory
from .jobs import REPORT_JOB
from .paths import LOG_DIRECTORY, RUN_MARKER
from .plan import SUMMARY_FILE, ExecutionPlan
from .run_request import RunRequest

log = logging.getLogger(__name__)

_FINAL_LOG_PREFIXES = ("done", "Error", "interrupted")  # the log of a killed job has none of these
_VERBOSE_FLAGS = ("--verbose", "-p", "--printshellcmds", "--logger")  # these enable Snakemake's own log output
_KILLED_MESSAGE = "was killed without an error message; likely causes are an out-of-memory kill or a cluster time limit"
_INTERRUPT_DELAY_SECONDS = 1.0  # Snakemake usually exits by itself once its jobs have


class ConsoleReporter:
    """The implementation of the workflow's `onstart`, `onsuccess` and `onerror` handlers."""

    def __init__(self, request: RunRequest, plan: ExecutionPlan) -> None:
        self._request = request
        self._plan = plan
        self._start_time = time.time()
        self._has_failed = False

    def filter_log_record(self, record: logging.LogRecord) -> bool:
        """Keep only Snakemake's warnings and errors. In quiet mode, drop those that repeat a job's own error."""
        self._has_failed |= getattr(record, "event", None) == "job_error" or "CalledProcessError" in str(record.msg)
        return record.levelno >= logging.WARNING and not (self._has_failed and self._request.quiet)

    def handle_start(self, snakemake_logger: logging.Logger) -> None:
        """Configure logging, and make Snakemake exit with the process that owns the run."""
        configure_console_logging()
        if not set(_VERBOSE_FLAGS).intersection(sys.argv):
            snakemake_logger.addFilter(self.filter_log_record)
        if self._request.pid != os.getpid():  # Snakemake must exit when `turnlink study`, which started it, does
            signal.signal(signal.SIGINT, _handle_first_interrupt)
            self._request.register_exit_callback(_interrupt_after_delay, has_started=self._request.quiet)

    def handle_success(self) -> None:
        """Finalize the run. If `snakemake` was invoked directly, also print the summary of a finished study."""
        self._finalize_run()
        if self._request.pid == os.getpid() and REPORT_JOB not in self._plan.find_pending_jobs():
            output_directory = self._plan.output_directory
            update_progress_directory(output_directory / "progress")
            report_path = Path(to_relative_path(output_directory / "report.html"))
            log.info("%s\n%s", read_summary(output_directory), report_path)

    def handle_error(self) -> None:
        """Report the jobs that were killed, unless the whole run was interrupted, and finalize the run."""
        if self._request.is_running():
            self._report_killed_jobs()
        self._finalize_run()

    def _report_killed_jobs(self) -> None:
        for job in self._plan.jobs:
            log_path = self._plan.output_directory / LOG_DIRECTORY / f"{job.name}.log"
            has_started = log_path.exists() and log_path.stat().st_mtime > self._start_time - 1
            if has_started and not _has_final_log_entry(log_path):
                log.error("Error: %s %s", job, _KILLED_MESSAGE)
                with log_path.open("a", encoding="utf-8") as file:
                    print(f"Error: this job {_KILLED_MESSAGE}", file=file)

    def _finalize_run(self) -> None:
        # Without the marker, the next run that has work executes the rule `settings` again.
        (self._plan.output_directory / RUN_MARKER).unlink(missing_ok=True)
        if self._request.pid == os.getpid():
            self._request.release_lock()


def read_summary(output_directory: Path) -> str:
    return (output_directory / SUMMARY_FILE).read_text(encoding="utf-8")


def _has_final_log_entry(log_path: Path) -> bool:
    return any(
        line.startswith(_FINAL_LOG_PREFIXES)
        for line in log_path.read_text(encoding="utf-8", errors="replace").splitlines()
    )


def _interrupt_after_delay() -> None:
    time.sleep(_INTERRUPT_DELAY_SECONDS)
    signal.raise_signal(signal.SIGINT)


def _handle_first_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt once. A second one would stop Snakemake from cancelling a cluster's jobs."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt
