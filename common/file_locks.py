"""File locks that the operating system releases when their process exits or is killed."""

import errno
from contextlib import ExitStack
from pathlib import Path

import filelock

_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def acquire_file_lock(path: Path, blocking: bool = True, is_reentrant: bool = False) -> ExitStack:
    """Acquire the lock at `path`, and hold it until the returned context manager is closed.

    On a file system that does not support locks, this succeeds without excluding other processes. If
    `is_reentrant`, a thread that holds the lock may acquire it again.

    Raises:
        TimeoutError: If `blocking` is false and the lock is already held.
    """
    exit_stack = ExitStack()
    try:
        exit_stack.enter_context(
            filelock.FileLock(path, blocking=blocking, fallback_to_soft=False, is_singleton=is_reentrant)
        )
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    return exit_stack
