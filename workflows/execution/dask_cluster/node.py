"""The Dask worker's side: copies of a simulator that outlive tasks, and the task that runs episodes on one of them."""

import logging
import pickle
import secrets
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
from distributed import get_worker
from distributed.utils import sync

from ....bridge import Coupling, InProcess
from ....bridge.errors import TurnlinkError
from ....bridge.protocol.sockets import receive_timeout_ms
from ....common import plugins
from ....learner.policies.user_function import FunctionReference, UserFunction
from ....learner.rollout.checkpointed_queue import CheckpointedEpisodeQueue
from ....learner.rollout.episode_runner import EpisodeRunner
from ....simulator.scenarios import ScenarioSet
from ...config.factories import trust_study_controllers
from ...provenance.simulator_files import SimulatorFiles
from ...provenance.user_code import UserCodeTracker
from ..concurrency_probe import launch_copy
from ..launcher import build_launch_config
from .messages import Chunk, ChunkResult, SessionConfig, deserialize_chunk
from .reference import PROBE_COPY_COUNT, validate_simulator_copy
from .versions import VersionMismatchError, get_code_versions, get_plugin_versions, validate_versions

_LEASE_POLL_SECONDS = 3.0
_RECEIVE_TIMEOUT_MS = 400  # each copy's threads wake up this often while they wait, and all of them share the GIL
_SCHEDULER_TIMEOUT_SECONDS = 60.0

_sessions: dict[str, _Session] = {}
_setup_lock = threading.Lock()  # guards `_sessions`, and the loading of user files, which changes `sys.modules`
_task_warnings: ContextVar[list[str] | None] = ContextVar("task_warnings", default=None)


class _WarningCollector(logging.Handler):
    """Collects the warnings of the current task, which its job then logs."""

    def emit(self, record: logging.LogRecord) -> None:
        if (warnings := _task_warnings.get()) is not None:
            warnings.append(record.getMessage())


logging.getLogger("turnlink").addHandler(_WarningCollector(logging.WARNING))


class _ChunkRunner(EpisodeRunner):
    """The runner of one chunk."""

    def create_chunk_queue(self, chunk: Chunk) -> CheckpointedEpisodeQueue:
        """Return a queue with the episodes of `chunk` at their `episode_indices`. Its other rows are never run."""
        rows = np.zeros(chunk.queue_size, np.intp)
        rows[chunk.episode_indices] = np.arange(len(chunk.episode_indices))
        schedule = chunk.schedule.select_rows(rows)
        recorder = self._create_recorder(chunk.policy, schedule, chunk.recording_mode)
        queue = self.create_queue(chunk.policy, schedule, recorder)
        queue.enqueue_episodes(chunk.episode_indices)
        return queue


class _Session:
    """The copies of one simulator in this process, at most one per thread. They stop when the run's lease ends."""

    def __init__(self, key: str, config: SessionConfig) -> None:
        self._key = key
        self._config = config
        self._worker = get_worker()
        self._lock = threading.Lock()
        self._idle_copies: list[Coupling] = []
        self._running_queues: set[CheckpointedEpisodeQueue] = set()
        self._is_closed = False
        self._functions: dict[tuple[int, FunctionReference], UserFunction] = {}
        self._tracker = UserCodeTracker(config.study).__enter__()
        self._refusal_reason = ""
        threading.Thread(target=self._close_after_lease, daemon=True).start()
        try:
            self._load_study()
        except (TurnlinkError, OSError) as error:
            self._refusal_reason = str(error)

    def _load_study(self) -> None:
        """Verify this host's files, and make the study's controllers and policy classes loadable."""
        study = self._config.study
        validate_versions(self._config.plugin_versions, get_plugin_versions(study))
        if study.simulator:
            validate_versions(self._config.reference.source_digests, SimulatorFiles(study).load_digests().digests)
        trust_study_controllers(study)
        for learner in study.all_learners:
            if plugins.is_file_reference(learner.method):
                plugins.load_class_from_file(learner.method)

    def run_chunk(self, chunk_data: bytes) -> ChunkResult:
        if self._refusal_reason:
            raise VersionMismatchError(self._refusal_reason)
        try:
            chunk = deserialize_chunk(chunk_data, self._load_function)
            coupling = self._acquire_copy()
        except TurnlinkError as error:
            self._refusal_reason = str(error)
            raise VersionMismatchError(self._refusal_reason) from error
        try:
            entry = self._run_episodes(coupling, chunk)
        except BaseException as error:
            coupling.close(str(error))  # it may still be running episodes
            raise
        with self._lock:
            self._idle_copies.append(coupling)
        if self._is_closed:
            self._close_idle_copies()
        is_deterministic = chunk.failure_handler.is_deterministic
        return ChunkResult(entry, is_deterministic, self._tracker.get_digests(), self._tracker.list_written_paths())

    def _run_episodes(self, coupling: Coupling, chunk: Chunk) -> dict[str, Any]:
        coupling.max_running_episodes = chunk.max_running_episodes
        runner = _ChunkRunner(
            coupling,
            chunk.decide_every,
            chunk.max_turns,
            assignment=chunk.assignment,
            failure_handler=chunk.failure_handler,
            reward=chunk.reward,
        )
        queue = runner.create_chunk_queue(chunk)
        self._running_queues.add(queue)
        try:
            if not self._is_closed:
                runner.finish_queue(queue, chunk.policy, chunk.recording_mode)
        finally:
            self._running_queues.remove(queue)
        if self._is_closed:
            raise TurnlinkError("the worker lost contact with the run, and stopped its simulators")
        return queue.export_episodes(chunk.episode_indices)

    def _load_function(self, reference: FunctionReference) -> UserFunction:
        """Load a controller once per thread, so that concurrent episodes do not share its global variables."""
        key = threading.get_ident(), reference
        if key not in self._functions:
            with _setup_lock:
                self._functions[key] = reference.load_function()
        return self._functions[key]

    def _acquire_copy(self) -> Coupling:
        """Return an idle copy, or else start one and verify it."""
        with self._lock:
            if self._idle_copies:
                return self._idle_copies.pop()
        study = self._config.study
        if not study.simulator:
            return InProcess(ScenarioSet(study.scenario or {}).create_simulator(study.batch))
        # The lower indices belong to the copies on the job's host.
        worker_index = max(study.simulator.workers, PROBE_COPY_COUNT) + self._allocate_copy_index()
        server = launch_copy(study, build_launch_config(study), worker_index)
        try:
            validate_simulator_copy(study, server, self._config.reference)
        except BaseException as error:
            server.close(str(error))
            raise
        return server

    def _allocate_copy_index(self) -> int:
        """Return an index that no other copy of the run has on any host: its position in a list on the scheduler."""
        token = secrets.token_hex(6)
        self._call_scheduler(self._worker.scheduler.set_metadata, keys=[self._config.lease_key, token], value=None)
        return list(self._call_scheduler(self._worker.scheduler.get_metadata, keys=[self._config.lease_key])).index(
            token
        )

    def _call_scheduler(self, method: Callable[..., Coroutine[Any, Any, Any]], **arguments: Any) -> Any:
        return sync(self._worker.loop, method, callback_timeout=_SCHEDULER_TIMEOUT_SECONDS, **arguments)

    def _close_after_lease(self) -> None:
        """Wait until the scheduler has forgotten the lease or is unreachable, and then stop all copies."""
        lease_key = self._config.lease_key
        with suppress(OSError, RuntimeError):  # the latter if the worker's event loop has closed
            while self._call_scheduler(self._worker.scheduler.get_task_status, keys=[lease_key])[lease_key]:
                time.sleep(_LEASE_POLL_SECONDS)
        with _setup_lock:
            _sessions.pop(self._key, None)
            self._tracker.__exit__()
        self._is_closed = True
        for queue in self._running_queues.copy():
            queue.unfinished_count = 0  # ends the event loop of its copy
        self._close_idle_copies()

    def _close_idle_copies(self) -> None:
        with self._lock:
            copies, self._idle_copies = self._idle_copies, []
        for coupling in copies:
            threading.Thread(target=coupling.close).start()  # each may take seconds to exit


def execute_task(code_versions: dict[str, str], session_key: str, config_data: bytes, chunk_data: bytes) -> bytes:
    """Run the serialized `Chunk` in the session `session_key`, which `config_data` starts if necessary.

    A job with another version of turnlink must be able to call this and to read the refusal. The arguments and the
    reply are therefore built-in types, and `code_versions` is compared before anything is deserialized.

    Returns:
        The pickled worker address, warnings, status and value. The value is a `ChunkResult` if the status is "ok", and
        a message if it is "refused" or "error".
    """
    warnings: list[str] = []
    reply: tuple[str, ChunkResult | str]
    try:
        validate_versions(code_versions, get_code_versions())
        with _setup_lock:
            if session_key not in _sessions:
                _sessions[session_key] = _Session(session_key, pickle.loads(config_data))
            session = _sessions[session_key]
        with _task_warnings.set(warnings), receive_timeout_ms.set(_RECEIVE_TIMEOUT_MS):
            reply = "ok", session.run_chunk(chunk_data)
    except VersionMismatchError as error:
        reply = "refused", str(error)
    except TurnlinkError as error:
        reply = "error", str(error)
    except Exception, SystemExit:  # a user's policy may call `sys.exit`
        reply = "error", traceback.format_exc()
    return pickle.dumps((get_worker().address, warnings, *reply))
