"""The simulator as observed on the job's host, with which every copy on a Dask worker is compared."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ....bridge import Coupling, Description, LaunchConfig
from ....bridge.conformance.tracing import ABANDONED_TRACE
from ....bridge.errors import TurnlinkError
from ....common.file_locks import acquire_file_lock
from ....common.storage import read_json, write_json
from ....simulator.scenarios import ScenarioSet
from ...config.study import Study
from ...provenance.fingerprints import fingerprint_simulator, hash_json
from ...provenance.libraries import LIBRARY_PREFIX
from ...provenance.simulator_files import STUDY_FILE_DIGEST, SimulatorFiles
from ...provenance.simulator_outputs import OutputSession, acquire_directory_lock
from ..concurrency_probe import find_append_only_outputs, find_late_conflict, launch_copy, probe_concurrency
from ..launcher import ConcurrencyError, build_launch_config
from ..sizing import build_probe_schedule, trace_schedule
from .versions import VersionMismatchError

PROBE_COPY_COUNT = 2

_START_TIMEOUT_SECONDS = 10.0  # for the second probe copy, once the first has connected
_BUILT_IN_EPISODE_SECONDS = 0.005  # only determines the smallest chunk


class SimulatorReference(NamedTuple):
    """The properties of a simulator on the job's host.

    Attributes:
        description: Its description, in the wire format.
        capacity: The number of episodes that one copy runs at once.
        episode_seconds: The duration of its first probe episode.
        trace: The digest of that episode, or an empty string if the simulator does not reproduce it.
        source_digests: The digest of each file that it may read and the version of each library, by name.
        conflict: This and the remaining attributes are those of `ConcurrencyResult`.
    """

    description: dict[str, Any]
    capacity: int
    episode_seconds: float
    trace: str = ""
    source_digests: dict[str, str] = {}  # noqa: RUF012
    conflict: str = ""
    safe_patterns: list[str] = []  # noqa: RUF012
    has_episode_files: bool = False


class _ReferenceCache(NamedTuple):
    """The reference that the jobs of one run share in the file `path`, or in this process if that is None."""

    key: str
    path: Path | None

    def read_reference(self) -> SimulatorReference | None:
        stored = read_json(self.path, "results")["result"] if self.path and self.path.exists() else _process_cache
        return SimulatorReference(*stored[self.key]) if self.key in stored else None

    def store_reference(self, reference: SimulatorReference) -> None:
        if self.path:
            write_json(self.path, "results", {"result": {self.key: list(reference)}})
        else:
            _process_cache[self.key] = reference


_process_cache: dict[str, SimulatorReference] = {}
_late_conflicts: dict[str, list[str]] = {}
"""The conflicts that this process has found after the probe, by `_ReferenceCache.key`."""


@contextmanager
def open_reference(study: Study, run_id: str, cache_path: Path | None) -> Iterator[SimulatorReference]:
    """Yield the reference of the study's simulator, which is probed once per run and version.

    Raises:
        TurnlinkError: If copies of the simulator cannot run at once.
        ConcurrencyError: On exit, if the copies wrote a shared file that no probe episode wrote.
    """
    if not study.simulator:
        simulator = ScenarioSet(study.scenario or {}).create_simulator(study.batch)
        yield SimulatorReference(simulator.description.to_wire_dict(), simulator.capacity, _BUILT_IN_EPISODE_SECONDS)
        return
    cache = _ReferenceCache(hash_json([run_id, fingerprint_simulator(study)]), cache_path)
    with closing(OutputSession(study)) as session:
        with acquire_file_lock(cache_path.with_suffix(".lock")) if cache_path else nullcontext():
            reference = cache.read_reference()
            files_before = session.scan_files().load_digests()
            if not reference or not reference.source_digests.items() <= files_before.digests.items():
                cache.store_reference(reference := _probe_reference(study, session))
                files_before = session.scan_files().load_digests()
        late_conflicts = _late_conflicts.setdefault(cache.key, [])
        # The first occurrence may have been a user's edit.
        if conflict := reference.conflict or next(
            (text for text in late_conflicts if late_conflicts.count(text) > 1), ""
        ):
            raise TurnlinkError(
                f"copies of the simulator cannot run at once on a cluster, because {conflict}; write "
                "temporary files to TURNLINK_SCRATCH_DIRECTORY, or run without `scheduler`"
            )
        is_exclusive = cache_path and reference.has_episode_files
        with acquire_directory_lock(study.simulator.cwd, "episode-files") if is_exclusive else nullcontext():
            yield reference
        if conflict := find_late_conflict(files_before, session.scan_files(), reference.safe_patterns):
            late_conflicts.append(conflict)
            raise ConcurrencyError(f"the copies of the simulator conflict, because {conflict}")


def _probe_reference(study: Study, session: OutputSession) -> SimulatorReference:
    """Run one episode on two copies at once, and then the slower concurrency probe unless they evidently coexist."""
    assert study.simulator
    launch_config = replace(build_launch_config(study), worker_count=PROBE_COPY_COUNT)
    snapshots: list[SimulatorFiles] = []  # before the copies start, before the episode, and after they have exited

    def take_snapshot() -> None:
        snapshots.append(session.scan_files().load_digests())

    with acquire_directory_lock(study.simulator.cwd, "launch"):
        take_snapshot()
        barrier = threading.Barrier(PROBE_COPY_COUNT, take_snapshot, _START_TIMEOUT_SECONDS)
        with ThreadPoolExecutor(PROBE_COPY_COUNT) as executor:
            futures = [
                executor.submit(_probe_copy, study, launch_config, index, barrier) for index in range(PROBE_COPY_COUNT)
            ]
        take_snapshot()
        traces = {None if future.exception() else future.result().trace for future in futures}
        is_consistent = len(traces) == 1 and None not in traces and not barrier.broken
        result = find_append_only_outputs(*snapshots) if is_consistent else None
        if result is None:
            result, server = probe_concurrency(study, launch_config, session.scan_files)
            if server:
                server.close()
            take_snapshot()
    if result.conflict:
        return SimulatorReference({}, 0, 0.0, conflict=result.conflict)
    reference, _ = (future.result() for future in futures)
    return reference._replace(
        trace=reference.trace if len(traces) == 1 else "",
        source_digests=_select_source_digests(session, snapshots[0], snapshots[-1]),
        safe_patterns=result.safe_patterns,
        has_episode_files=result.has_episode_files,
    )


def _select_source_digests(session: OutputSession, before: SimulatorFiles, after: SimulatorFiles) -> dict[str, str]:
    """Return the digests of the libraries, and of the files that the simulator can find and has never written."""
    return {
        name: digest
        for name, digest in after.digests.items()
        if digest != STUDY_FILE_DIGEST and digest == session.sources.get(name)
        if name.startswith(LIBRARY_PREFIX)
        or (after.is_reachable(name) and before.statuses.get(name) == after.statuses[name])
    }


def _probe_copy(
    study: Study, launch_config: LaunchConfig, worker_index: int, barrier: threading.Barrier
) -> SimulatorReference:
    with launch_copy(study, launch_config, worker_index) as server:
        try:
            description = server.description
        except TurnlinkError:
            barrier.abort()
            raise
        with suppress(threading.BrokenBarrierError):  # the other copy may be waiting for this one's licence
            barrier.wait()
        _, capacity = server.get_capacity() or (1, 1)
        start_time = time.perf_counter()
        trace = _trace_probe_episode(study, server)
        episode_seconds = time.perf_counter() - start_time
    is_comparable = description.seeded and trace != ABANDONED_TRACE
    return SimulatorReference(description.to_wire_dict(), capacity, episode_seconds, trace if is_comparable else "")


def _trace_probe_episode(study: Study, coupling: Coupling) -> str:
    return trace_schedule(study, coupling, build_probe_schedule(study, coupling.description, 1))[0]


def validate_simulator_copy(study: Study, coupling: Coupling, reference: SimulatorReference) -> None:
    """Raise VersionMismatchError unless the copy at `coupling` has the description and the trace of `reference`."""
    if differing_keys := coupling.description.find_differing_keys(Description.from_dict(reference.description)):
        raise VersionMismatchError(f"it has another version of the simulator, whose `{differing_keys[0]}` differs")
    if reference.trace and _trace_probe_episode(study, coupling) != reference.trace:
        raise VersionMismatchError(
            "its simulator computes another episode from the same seed. It has another version or CPU type, its copies "
            "interfere with one another, or it should declare `seeded: false`"
        )
