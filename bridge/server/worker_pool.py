"""Supervision of the simulator processes that the server launches."""

import secrets
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Container

from ..errors import PeerError
from .retry_policy import MIN_ATTEMPTS
from .worker import LaunchConfig, Worker

# How long a disconnected process, which may still be writing its files, has to exit or reconnect. Once one has failed
# to do so, the shorter timeout applies.
_FIRST_RECONNECT_TIMEOUT_SECONDS = 8.0
_RECONNECT_TIMEOUT_SECONDS = 1.0


class WorkerPool:
    """Keeps `worker_count` workers running, counting `initial_worker`, which has already started.

    Attributes:
        worker_count: Initially that of `launch_config`. A change affects only workers that have not been launched.
    """

    def __init__(
        self, launch_config: LaunchConfig, endpoint: str, timeout_seconds: float, initial_worker: Worker | None = None
    ) -> None:
        self._launch_config = launch_config
        self.worker_count = launch_config.worker_count
        self._endpoint = endpoint
        self._timeout_seconds = timeout_seconds
        self._active_workers = [initial_worker] if initial_worker else []
        # Removed workers are kept for a while, because a hello may be read after its sender has exited.
        self._removed_workers: deque[Worker] = deque(maxlen=4 * launch_config.worker_count)
        self._has_any_connected = False
        self._failed_launch_count = 0
        self._reconnect_timeout_seconds = _FIRST_RECONNECT_TIMEOUT_SECONDS
        self._scratch_directories: dict[int, str] = {}

    @property
    def name(self) -> str:
        return self._active_workers[0].name

    def find_worker_by_token(self, token: object) -> Worker | None:
        """Return the active or recently removed worker that has `token`, if any."""
        token_bytes = str(token).encode(errors="replace")
        workers = (*self._active_workers, *self._removed_workers)
        return next((worker for worker in workers if secrets.compare_digest(worker.token.encode(), token_bytes)), None)

    def supervise_workers(
        self, current_time: float, connected_workers: Container[Worker], requires_all_workers: bool = False
    ) -> None:
        """Replace the workers that have exited or have timed out while absent from `connected_workers`.

        Raises:
            PeerError: If no worker connects, or `MIN_ATTEMPTS` consecutive launches per worker fail. With
                `requires_all_workers`, also if one worker fails to start twice.
        """
        self._has_any_connected |= any(worker.has_connected for worker in self._active_workers)
        for worker in list(self._active_workers):
            if worker.has_exited:
                if requires_all_workers and self._is_repeated_launch_failure(worker):
                    raise PeerError(str(worker.build_exit_report("")))
                self._remove_worker(worker, current_time)
            elif worker in connected_workers:
                worker.last_seen_time = current_time
            elif current_time - worker.last_seen_time > (
                self._reconnect_timeout_seconds if worker.has_connected else self._timeout_seconds
            ):
                is_any_connected = any(active_worker in connected_workers for active_worker in self._active_workers)
                if not worker.has_connected and not is_any_connected:
                    description = f"has not sent a hello message within the deadline of {self._timeout_seconds:g} s"
                    raise PeerError(str(worker.build_exit_report(description)))
                self._reconnect_timeout_seconds = _RECONNECT_TIMEOUT_SECONDS
                self._remove_worker(worker, current_time)
        active_indices = {worker.index for worker in self._active_workers}
        for index in range(self.worker_count):
            if index not in active_indices:
                self._active_workers.append(self._launch_worker(index, current_time))

    def _is_repeated_launch_failure(self, worker: Worker) -> bool:
        """Return whether neither the exited `worker` nor the one that it replaced has started an episode."""
        predecessors = [removed for removed in self._removed_workers if removed.index == worker.index]
        return bool(predecessors) and not (worker.has_started_episode or predecessors[-1].has_started_episode)

    def terminate_starting_workers(self) -> None:
        for worker in self._active_workers:
            if not worker.has_connected:
                worker.managed_process.terminate_tree()

    def _launch_worker(self, index: int, current_time: float) -> Worker:
        """Launch a worker. It inherits the scratch directory of the worker that it replaces."""
        if index not in self._scratch_directories:
            self._scratch_directories[index] = tempfile.mkdtemp(prefix="turnlink-scratch-")
        return Worker(
            self._launch_config,
            self._endpoint,
            self._timeout_seconds,
            current_time,
            index=index,
            scratch_directory=self._scratch_directories[index],
        )

    def _remove_worker(self, worker: Worker, current_time: float) -> None:
        """Terminate `worker`, which must not overlap with its replacement, and count a launch that ran no episode."""
        worker.managed_process.terminate_tree()
        self._active_workers.remove(worker)
        self._removed_workers.append(worker)
        worker.removal_time = current_time
        self._failed_launch_count = 0 if worker.has_started_episode else self._failed_launch_count + 1
        if not self._has_any_connected and self._failed_launch_count > 1:  # a single failure may be transient
            raise PeerError(f"before sending a hello message, {worker.build_exit_report('')}")
        if self._failed_launch_count >= MIN_ATTEMPTS * self.worker_count:
            raise PeerError(
                f"{self._failed_launch_count} consecutive launches failed to start an episode; "
                f"most recently, {worker.build_exit_report('')}"
            )

    def close(self, timeout_seconds: float) -> list[str]:
        """Wait up to `timeout_seconds` for the workers to exit, then terminate them all.

        Returns:
            An error message for each connected worker that did not exit with status 0 in time.
        """
        end_time = time.monotonic() + timeout_seconds
        connected_workers = [worker for worker in self._active_workers if worker.has_connected]
        shutdown_errors = [
            str(worker.build_exit_report("did not exit after receiving 'stop'"))
            for worker in connected_workers
            if worker.managed_process.wait_for_exit(max(end_time - time.monotonic(), 0)) != 0
        ]
        for worker in self._active_workers:
            worker.managed_process.terminate_tree()
        for directory in self._scratch_directories.values():
            shutil.rmtree(directory, ignore_errors=True)
        return shutdown_errors
