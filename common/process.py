"""Process-wide setup for turnlink's own processes: logging, BLAS threads, signals and stream encodings."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import sysconfig
from pathlib import Path
from types import FrameType


def configure_console_logging() -> None:
    """Send turnlink's log messages of level INFO and above to standard error."""
    logger = logging.getLogger("turnlink")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def limit_blas_threads() -> None:
    """Limit BLAS to one thread. This must be called before NumPy is imported.

    More threads would compete with other jobs for cores, and change the order of floating-point sums.
    """
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ[variable] = "1"


_is_turnlink_process = False


def can_fork() -> bool:
    """Return whether forking is safe: only in turnlink's own processes, whose threads and locks are known."""
    return _is_turnlink_process and sys.platform == "linux"


def initialize_process() -> None:
    """Configure a process that turnlink owns. Never call this in a user's program."""
    global _is_turnlink_process
    _is_turnlink_process = True
    limit_blas_threads()
    gc.set_threshold(100_000)  # imports create many long-lived objects, and later work creates few
    atexit.register(gc.freeze)  # skips the garbage collection at exit
    signal.signal(signal.SIGTERM, _handle_sigterm)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.default_int_handler)
    else:
        signal.signal(signal.SIGTSTP, _handle_sigtstp)
    _configure_stream_encoding()
    configure_console_logging()


def _configure_stream_encoding() -> None:
    """Make stdout and stderr accept any character.

    Before Python 3.15, redirected streams on Windows default to a legacy code page; consoles accept Unicode regardless.
    UTF-8 mode does not make the error handler redundant: file names can contain lone surrogates.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")


def _handle_sigtstp(signal_number: int, frame: FrameType | None) -> None:
    from ..bridge.process.process_groups import suspend_with_children

    suspend_with_children()


def _handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
    sys.exit(128 + signal_number)


def build_path_environment() -> dict[str, str]:
    """Return a simulator's `PATH` variable, on which `python` is this interpreter even if not activated."""
    # The two directories differ in a conda environment on Windows.
    python_directories = dict.fromkeys([str(Path(sys.executable).parent), sysconfig.get_path("scripts")])
    return {"PATH": os.pathsep.join([*python_directories, os.environ.get("PATH", os.defpath)])}


def count_available_cores() -> int:
    return os.process_cpu_count() or 1
