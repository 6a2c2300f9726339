"""The parameters of one run of a study, and its lock on the output directory."""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from ...bridge.errors import TurnlinkError
from ...common.file_locks import acquire_file_lock
from ...common.storage import retry_on_permission_error, write_text
from ..config.study import INTERNAL_DIRECTORY, WORK_DIRECTORY
from ..execution.dask_cluster.connection import ClusterOptions
from ..provenance.fingerprints import hash_json

_POLL_INTERVAL_SECONDS = 0.2
_HEARTBEAT_INTERVAL_SECONDS = 10.0
_HEARTBEAT_TIMEOUT_SECONDS = 120.0  # allows for the attribute cache of a network file system


def _get_environment_variable_name(output_directory: Path) -> str:
    return f"TURNLINK_RUN_{hash_json(str(output_directory.resolve()))}"


def _get_process_start_time(pid: int) -> float | None:
    """Return the start time of the live process `pid`, which distinguishes it from a later process with that ID."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            # On Linux, the creation time shifts with the boot time when the system clock is set.
            boot_time_offset = psutil.boot_time() if psutil.LINUX else 0
            return round(process.create_time() - boot_time_offset, 1)
    return None


class RunRequest(NamedTuple):
    """One run of a study. Jobs receive it in an environment variable, because Snakemake reparses --config values.

    Attributes:
        study: The path of the study file, or the name of a built-in study.
        overrides: New values for the study's settings, by dotted path.
        token: A random identifier of the run.
        host: The host name of the process that owns the run. `pid` and `process_start_time` identify that process.
        quiet: Whether Snakemake's log output is suppressed, because `turnlink study` reports the result.
        learners_with_inputs: `ExecutionPlan.learners_with_inputs`, once the study has been validated.
        forced_targets: The steps and output files whose jobs run even if their results are up to date.
        is_on_cluster: Whether jobs are submitted to a cluster, where each launches its own simulators.
        scheduler: The address of the Dask scheduler whose workers run the episodes.
    """

    study: str
    overrides: dict[str, Any]
    cwd: str
    output_directory: str
    token: str
    host: str
    pid: int
    process_start_time: float | None
    quiet: bool = False
    learners_with_inputs: list[str] | None = None
    forced_targets: Sequence[str] = ()
    is_on_cluster: bool = False
    scheduler: str | None = None

    @classmethod
    def for_current_process(
        cls, study: str | Path, overrides: Mapping[str, Any], output_directory: Path, quiet: bool = False
    ) -> Self:
        return cls(
            study=str(study),
            overrides=json.loads(json.dumps(dict(overrides), default=str)),
            cwd=str(Path.cwd()),
            output_directory=str(output_directory.resolve()),
            token=secrets.token_hex(8),
            host=socket.gethostname(),
            pid=os.getpid(),
            process_start_time=_get_process_start_time(os.getpid()),
            quiet=quiet,
        )

    @classmethod
    def from_environment(cls, output_directory: Path) -> Self | None:
        """Return the request of the run that started this process, or None if there is none."""
        serialized_request = os.environ.get(_get_environment_variable_name(output_directory))
        request = cls(*json.loads(serialized_request)) if serialized_request else None
        return None if request and request.is_local and request.pid == os.getpid() else request

    def to_environment(self) -> dict[str, str]:
        return {_get_environment_variable_name(Path(self.output_directory)): json.dumps(self)}

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def cluster_options(self) -> ClusterOptions | None:
        if self.scheduler is None:
            return None
        return ClusterOptions(self.scheduler, self.token, Path(self.output_directory, WORK_DIRECTORY, "reference.json"))

    @property
    def _lock_path(self) -> Path:
        return Path(self.output_directory, INTERNAL_DIRECTORY, "claim.json")

    def _is_owner_alive(self) -> bool:
        start_time = _get_process_start_time(self.pid)
        if start_time is None or self.process_start_time is None:
            return False
        return abs(start_time - self.process_start_time) < 2  # the reported boot time drifts

    def _read_lock_holder(self) -> Self | None:
        with contextlib.suppress(FileNotFoundError):
            return type(self)(*json.loads(retry_on_permission_error(self._lock_path.read_bytes)))
        return None

    def acquire_lock(self) -> None:
        """Lock the output directory against other runs, until this run ends or its owner dies.

        A run on another host counts as alive until its heartbeat has stopped for `_HEARTBEAT_TIMEOUT_SECONDS`.
        """
        self._lock_path.parent.mkdir(parents=True, exist_ok=True)
        self._lock_path.parent.chmod(0o700)  # jobs' settings include the simulator's environment
        with acquire_file_lock(self._lock_path.with_suffix(".lock")):
            holder = self._read_lock_holder()
            if (
                holder
                and holder.token != self.token
                and holder.output_directory == self.output_directory
                and holder.is_running()
            ):
                raise TurnlinkError(
                    f"another study is running in {self.output_directory} (process {holder.pid}); "
                    "wait until it finishes, or specify another output directory"
                )
            if holder and holder.token != self.token and not holder.is_local and self._has_recent_heartbeat():
                raise TurnlinkError(
                    f"another study is running in {self.output_directory} (process {holder.pid} on {holder.host}); "
                    f"wait until it finishes, or for {_HEARTBEAT_TIMEOUT_SECONDS:.0f} s if it was killed"
                )
            write_text(self._lock_path, json.dumps(self))

    def _has_recent_heartbeat(self) -> bool:
        clock_path = self._lock_path.with_suffix(".clock")
        clock_path.touch()  # the hosts' clocks may differ from that of the file system
        return clock_path.stat().st_mtime - self._lock_path.stat().st_mtime < _HEARTBEAT_TIMEOUT_SECONDS

    def start_heartbeat(self) -> threading.Event:
        """Start a thread that shows other hosts that this run is alive, until the returned event is set."""
        stop_event = threading.Event()

        def touch_lock_file() -> None:
            while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
                with contextlib.suppress(OSError):
                    if self.has_lock():
                        os.utime(self._lock_path)

        threading.Thread(target=touch_lock_file, daemon=True).start()
        return stop_event

    def release_lock(self) -> None:
        if self.has_lock():
            retry_on_permission_error(self._lock_path.unlink)

    def has_lock(self) -> bool:
        holder = self._read_lock_holder()
        return holder is not None and holder.token == self.token

    def is_running(self) -> bool:
        return self.is_local and self._is_owner_alive() and self.has_lock()

    def register_exit_callback(self, callback: Callable[[], None], has_started: bool = True) -> None:
        """Start a thread that calls `callback` when the run ends. Do nothing if the run's owner is on another host.

        If `has_started` is false, the thread first waits until the run has acquired its lock.
        """

        def poll_run_status() -> None:
            while not has_started and self._is_owner_alive() and not self.has_lock():
                time.sleep(_POLL_INTERVAL_SECONDS)
            while self.is_running():
                time.sleep(_POLL_INTERVAL_SECONDS)
            callback()

        if self.is_local:
            threading.Thread(target=poll_run_status, daemon=True).start()
