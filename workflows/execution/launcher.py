"""Launching the copies of an external simulator so that they cannot corrupt one another."""

import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ...bridge import LaunchConfig, SimulatorServer
from ...bridge.errors import TurnlinkError
from ...bridge.process.commands import merge_environments
from ...bridge.server.relay_protocol import pause_relay
from ...common.process import build_path_environment
from ...common.storage import read_json, write_json
from ..config.study import Study
from ..provenance.fingerprints import fingerprint_simulator, hash_json
from ..provenance.simulator_outputs import OutputSession, acquire_directory_lock
from .concurrency_probe import (
    ConcurrencyResult,
    SerialRun,
    find_late_conflict,
    open_server,
    probe_concurrency,
    run_serially,
)
from .training_plan import estimate_running_episode_count, get_learner

log = logging.getLogger(__name__)

_LOCK_LOG_SECONDS = 5.0
_METHODS_WITH_KNOWN_BATCHES = {"auto", "actor-critic", "strategy", "fixed"}

_late_conflicts: set[str] = set()
"""The `_hash_launch_settings` of each study in which this process has found a conflict after the probe."""


class ConcurrencyError(TurnlinkError):
    """Concurrent copies of a simulator shared a file, so their episodes are invalid. Later launches start one copy."""


class PoolAccess(NamedTuple):
    """A job's access to the pool of simulators that the jobs of a study share.

    Attributes:
        address: The address of the pool's relay.
        priority: The job's priority in the pool.
        is_shared: Whether the job runs its episodes on the pool's copies. Otherwise it pauses the pool and launches its
            own. A manually started simulator is always shared.
    """

    address: str
    priority: int = 0
    is_shared: bool = False


def pause_pool(pool: PoolAccess | None) -> AbstractContextManager[None]:
    """Return a context manager within which no other job of the study runs a simulator."""
    return pause_relay(pool.address) if pool else nullcontext()


def limit_workers(study: Study, max_worker_count: int) -> Study:
    """Return a copy of `study` that launches at most `max_worker_count` copies of its simulator."""
    if not study.simulator:
        return study
    simulator = study.simulator.model_copy(update={"workers": min(study.simulator.workers, max_worker_count)})
    return study.model_copy(update={"simulator": simulator})


def count_usable_workers(study: Study, learner_names: Sequence[str]) -> int:
    """Return how many copies a command that trains `learner_names` in turn can use, whether or not it gets a reward."""
    methods = {get_learner(study, name).method for name in learner_names}
    if study.opponent or not methods <= _METHODS_WITH_KNOWN_BATCHES:
        return study.parallel_episodes or sys.maxsize
    cases = product(learner_names, (False, True))
    return max(1, *(estimate_running_episode_count(study, name, has_reward) for name, has_reward in cases))


def copy_with_single_worker(study: Study) -> Study:
    return limit_workers(study, 1)


def read_concurrency_result(study: Study, path: Path | None) -> ConcurrencyResult | None:
    """Return the result that `launch_simulator` has stored at `path` for the study's settings, if any."""
    stored = read_json(path, "results")["result"] if path and path.exists() else {}
    if stored.get("settings") != _hash_launch_settings(study):
        return None
    return ConcurrencyResult(stored["conflict"], stored["safe_patterns"], stored.get("episode_files", False))


def _store_concurrency_result(study: Study, path: Path | None, result: ConcurrencyResult) -> None:
    if result.conflict:
        log.warning("Running one copy of the simulator at a time, because %s", result.conflict)
    if path:
        stored = {"settings": _hash_launch_settings(study), "conflict": result.conflict}
        stored_files = {"safe_patterns": result.safe_patterns, "episode_files": result.has_episode_files}
        write_json(path, "results", {"result": stored | stored_files})


def _hash_launch_settings(study: Study) -> str:
    assert study.simulator
    return hash_json([fingerprint_simulator(study), os.fspath(study.simulator.cwd), study.simulator.workers])


def _acquire_launch_lock(directory: Path) -> ExitStack:
    timer = threading.Timer(_LOCK_LOG_SECONDS, log.info, ["waiting for another command's simulator in %s", directory])
    timer.start()
    try:
        return acquire_directory_lock(directory, "launch")
    finally:
        timer.cancel()
        timer.join()


def build_launch_config(study: Study) -> LaunchConfig:
    simulator = study.simulator
    assert simulator
    assert simulator.command
    environment = merge_environments(build_path_environment(), simulator.env)
    return LaunchConfig(simulator.command, simulator.workers, simulator.cwd, environment, simulator.pipe)


class PoolLauncher:
    """The `Launcher` of a study's relay. Like `launch_simulator`, it locks `cwd` and records the outputs."""

    def __init__(self, study: Study) -> None:
        self._study = study

    @contextmanager
    def open_session(self, worker_count: int) -> Iterator[LaunchConfig]:
        assert self._study.simulator
        lock = _acquire_launch_lock(self._study.simulator.cwd) if worker_count == 1 else nullcontext()
        with lock, closing(OutputSession(self._study)) as self._session:
            yield replace(build_launch_config(self._study), worker_count=worker_count)

    def poll_source_changes(self) -> bool:
        return bool(self._session.poll_changes())


def resolve_concurrency(
    study: Study, result_path: Path | None, pool: PoolAccess | None = None, serial_runs: Sequence[SerialRun] = ()
) -> ConcurrencyResult | None:
    """Return the result of the concurrency probe, which runs unless `result_path` has it, or None for a single copy."""
    with ExitStack() as stack:
        return _probe_if_necessary(study, result_path, pool, serial_runs, stack)[0]


def _probe_if_necessary(
    study: Study, result_path: Path | None, pool: PoolAccess | None, serial_runs: Sequence[SerialRun], stack: ExitStack
) -> tuple[ConcurrencyResult | None, SimulatorServer | None]:
    """Return what `resolve_concurrency` does, and any server of the probe, which `stack` closes."""
    simulator = study.simulator
    assert simulator
    if simulator.workers == 1 or _hash_launch_settings(study) in _late_conflicts:
        return None, None
    server = None
    # After a conflict, the pool's single copy holds the launch lock. It may take it while a job waits for the probe.
    with acquire_directory_lock(result_path, "probe") if result_path else nullcontext():
        if not (result := read_concurrency_result(study, result_path)):
            with _acquire_launch_lock(simulator.cwd), closing(OutputSession(study)) as session:
                launch = build_launch_config(study)
                result, server = probe_concurrency(
                    study, launch, session.scan_files, pool and pool.address, serial_runs
                )
                if server:
                    stack.enter_context(server)
            _store_concurrency_result(study, result_path, result)
    return None if result.conflict else result, server


def run_first_copy(study: Study) -> SerialRun:
    """Run the first step of the concurrency probe, whose result `launch_simulator` accepts."""
    assert study.simulator
    with _acquire_launch_lock(study.simulator.cwd), closing(OutputSession(study)) as session:
        return run_serially(study, build_launch_config(study), session.scan_files)


@contextmanager
def launch_simulator(
    study: Study,
    result_path: Path | None = None,
    has_other_writers: bool = False,
    pool: PoolAccess | None = None,
    serial_runs: Sequence[SerialRun] = (),
) -> Iterator[SimulatorServer]:
    """Launch `workers` copies of the study's command, or one copy if they would conflict.

    A single copy holds a lock on its working directory, which other commands wait for before they launch theirs.

    Args:
        study: The study.
        result_path: The file in which the jobs of a study share the result of the concurrency probe.
        has_other_writers: Whether the caller may write files too, so that a late conflict is only a warning.
        pool: The pool that provides the copies, if this is a job of a study.
        serial_runs: As in `probe_concurrency`.

    Raises:
        ConcurrencyError: On exit, if the copies wrote a shared file that no probe episode wrote.
    """
    simulator = study.simulator
    assert simulator
    with ExitStack() as stack:
        server_stack = stack.enter_context(ExitStack())
        result = probe_server = None
        if pool:
            result = resolve_concurrency(study, result_path, pool)
            if not pool.is_shared or (result and result.has_episode_files):
                stack.enter_context(pause_pool(pool))
                pool = None
        if not pool:  # after a pause too, because an earlier job may have found a conflict since
            result, probe_server = _probe_if_necessary(study, result_path, None, serial_runs, server_stack)
        if result and not probe_server:
            _acquire_launch_lock(simulator.cwd).close()  # waits for another command's single copy
        elif not result and not pool:  # a pool takes the lock itself
            stack.enter_context(_acquire_launch_lock(simulator.cwd))
        session = stack.enter_context(closing(OutputSession(study)))
        if result:
            stack.enter_context(_detect_late_conflict(study, session, result, result_path, has_other_writers))
        launch = replace(build_launch_config(study), worker_count=simulator.workers if result else 1)
        with server_stack:  # the copies exit before their files are examined
            yield probe_server or server_stack.enter_context(
                open_server(study, launch, pool.address, pool.priority) if pool else open_server(study, launch)
            )


@contextmanager
def _detect_late_conflict(
    study: Study, session: OutputSession, result: ConcurrencyResult, result_path: Path | None, has_other_writers: bool
) -> Iterator[None]:
    """Record and raise a conflict over a file that was written during the block, and that `result` does not cover."""
    files_before = session.scan_files().load_digests()

    def find_conflict() -> str:
        return find_late_conflict(files_before, session.scan_files(), result.safe_patterns)

    try:
        yield
    except Exception:  # a conflict may be the cause
        if has_other_writers or not (conflict := find_conflict()):
            raise
    else:
        conflict = find_conflict()
    if conflict and has_other_writers:
        log.warning("Unless another program wrote that file, the simulator's copies conflict: %s", conflict)
    elif conflict:
        if not result_path:
            _late_conflicts.add(_hash_launch_settings(study))
        _store_concurrency_result(study, result_path, ConcurrencyResult(conflict, []))
        raise ConcurrencyError(f"the copies of the simulator conflict, because {conflict}; set `workers` to 1")
