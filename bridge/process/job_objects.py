"""Process trees on Windows, as job objects that the kernel terminates when this process exits for any reason."""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_ntdll = ctypes.WinDLL("ntdll")
_kernel32.CreateJobObjectW.restype = wintypes.HANDLE

_EXTENDED_LIMIT_INFORMATION_CLASS = 9  # JobObjectExtendedLimitInformation
_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400
_CREATE_SUSPENDED = 0x4  # so that the process cannot start children before it is assigned to the job
# Detach the process from this console, so that it does not receive Ctrl-C.
_CONSOLE_ISOLATION_FLAGS = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
_KILLED_EXIT_STATUS = 128 + 9  # the status that a POSIX shell reports for SIGKILL


class _BasicLimitInformation(ctypes.Structure):
    """The Win32 structure JOBOBJECT_BASIC_LIMIT_INFORMATION, with unused fields grouped into arrays."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
    )


class _ExtendedLimitInformation(ctypes.Structure):
    """The Win32 structure JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with unused fields grouped into arrays."""

    _fields_ = (("basic", _BasicLimitInformation), ("counters", ctypes.c_uint64 * 6), ("memory", ctypes.c_size_t * 4))


def _check_win32_result(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class JobObject:
    """A job object that contains `command` and its descendants. `popen_options` are passed to `subprocess.Popen`."""

    def __init__(self, command: Sequence[str] | str, **popen_options: Any) -> None:
        self._job_handle = wintypes.HANDLE(_check_win32_result(_kernel32.CreateJobObjectW(None, None)))
        try:
            limits = _ExtendedLimitInformation(
                _BasicLimitInformation(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
            )
            limits_size = ctypes.sizeof(limits)
            _check_win32_result(
                _kernel32.SetInformationJobObject(
                    self._job_handle, _EXTENDED_LIMIT_INFORMATION_CLASS, ctypes.byref(limits), limits_size
                )
            )
            self.process = subprocess.Popen(
                command, creationflags=_CREATE_SUSPENDED | _CONSOLE_ISOLATION_FLAGS, **popen_options
            )
            self._assign_and_resume_process()
        except BaseException:
            _kernel32.CloseHandle(self._job_handle)
            raise

    def _assign_and_resume_process(self) -> None:
        handle = wintypes.HANDLE(int(self.process._handle))
        try:
            _check_win32_result(_kernel32.AssignProcessToJobObject(self._job_handle, handle))
            if status := _ntdll.NtResumeProcess(handle):
                raise ctypes.WinError(_ntdll.RtlNtStatusToDosError(status))
        except BaseException:
            self.process.kill()
            raise

    def request_termination(self) -> bool:
        """Return False, because Windows has no termination signal that every program handles."""
        return False

    def kill_processes(self) -> None:
        _kernel32.TerminateJobObject(self._job_handle, _KILLED_EXIT_STATUS)
        _kernel32.CloseHandle(self._job_handle)
