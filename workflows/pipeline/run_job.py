"""The program that Snakemake runs for each job.

Usage: python -m turnlink.workflows.pipeline.run_job OUTPUT_DIRECTORY STEP [WILDCARD=VALUE]... LOG_FILE

Slow modules are imported inside `run_job`, because this process usually only passes the job to the fork server.
"""

import errno
import logging
import signal
import sys
import time
import traceback
from pathlib import Path

from ...common.process import initialize_process
from .fork_client import delegate_job

log = logging.getLogger("turnlink")


def run_job(arguments: list[str]) -> None:
    """Run the job that the command-line `arguments` specify in this process. Raise SystemExit if it fails."""
    initialize_process()
    output_directory, step_name, *assignments, log_path = arguments
    wildcards = dict(assignment.split("=", 1) for assignment in assignments)
    file_handler = logging.FileHandler(log_path, encoding="utf-8")
    log.addHandler(file_handler)

    def write_to_log_file(text: str) -> None:
        file_handler.emit(logging.makeLogRecord({"msg": text}))

    logging.raiseExceptions = False  # report a full disk once, not for every log record
    write_to_log_file(f"started on {time.ctime()}")
    from ...bridge.errors import TurnlinkError
    from . import dispatch
    from .initialization import initialize_run_once
    from .run_request import RunRequest

    error_prefix = "" if step_name == "settings" else f"{step_name}: "
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        request = RunRequest.from_environment(Path(output_directory))
        if request is None:
            raise TurnlinkError(f"no study is running in {output_directory}; only Snakemake can run this command")
        if step_name == "settings":
            initialize_run_once(request)
        else:
            context = dispatch.create_job_context(request, step_name, wildcards)
            error_prefix = f"{context.job}: "
            dispatch.execute_job(request, context)
        write_to_log_file("done")
    except KeyboardInterrupt, SystemExit:
        write_to_log_file("interrupted")
        sys.exit(130)
    except Exception as error:
        write_to_log_file(traceback.format_exc().rstrip())
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            cause = "the job ran out of memory"
        elif isinstance(error, TurnlinkError | OSError):
            cause = str(error)
        else:
            cause = f"the job failed with {type(error).__name__}; see {file_handler.baseFilename}"
        log.error("Error: %s%s", error_prefix, cause)
        sys.exit(1)


if __name__ == "__main__":
    if (exit_status := delegate_job(sys.argv[1:])) is not None:
        sys.exit(exit_status)
    run_job(sys.argv[1:])
