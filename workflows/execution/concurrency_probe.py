"""The test of whether several copies of a simulator can run at once.

They cannot if they overwrite the same file, if one fails to start while another runs, as with a single licence, or if
they compute other episodes together than alone.
"""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from ...bridge import LaunchConfig, SimulatorServer
from ...bridge.conformance.tracing import ABANDONED_TRACE
from ...bridge.errors import TurnlinkError
from ...bridge.server.relay_protocol import pause_relay
from ...bridge.server.relayed_server import RelayedServer
from ...bridge.server.worker import WORKER_INDEX_VARIABLE
from ...learner.trajectories.schedule import Schedule
from ..config.study import Study
from ..provenance.fingerprints import hash_bytes
from ..provenance.simulator_files import SimulatorFiles
from ..provenance.simulator_outputs import to_name_pattern
from .sizing import build_probe_schedule, trace_schedule

_MAX_EPISODES = 16
_SERIAL_SECONDS = 0.5
_CONCURRENT_SECONDS = 1.0
# A copy that takes longer to connect, relative to one that starts alone, is assumed to be waiting for a licence.
_MIN_START_TIMEOUT_SECONDS = 10.0
_START_TIMEOUT_FACTOR = 3
_LOG_NAME_PATTERN = re.compile(r"(?i)(?<![a-z])log(?![a-z])")


class ConcurrencyResult(NamedTuple):
    """The result of `probe_concurrency`.

    Attributes:
        conflict: Why the copies cannot run at once, or an empty string if they can.
        safe_patterns: The name patterns of the files that the copies write without a conflict.
        has_episode_files: Whether each episode writes a file of its own. Jobs that run the same test episodes would
            share those files, so they must not run at once.
    """

    conflict: str
    safe_patterns: list[str]
    has_episode_files: bool = False


class SerialRun(NamedTuple):
    """The episodes of one copy that ran alone, and its files before it, after its first episode and after its last."""

    schedule: Schedule
    traces: list[str]
    is_seeded: bool
    start_seconds: float
    snapshots: list[SimulatorFiles]


def probe_concurrency(
    study: Study,
    launch: LaunchConfig,
    scan_files: Callable[[], SimulatorFiles],
    relay_address: str | None = None,
    serial_runs: Sequence[SerialRun] = (),
) -> tuple[ConcurrencyResult, SimulatorServer | None]:
    """Run two copies one after the other, and then `launch.worker_count` copies at once.

    Args:
        study: The study.
        launch: How to launch the copies.
        scan_files: Returns a snapshot of the simulator's files.
        relay_address: A relay without workers. It launches the copies that run at once, and keeps them afterwards.
        serial_runs: Earlier runs that replace the first copies: one result of `run_serially`, or two runs for which
            `are_free_of_conflicts` holds.

    Returns:
        The result and, if the copies that ran at once passed the test, their open server. The caller must close it.
    """
    first_run, second_run = _complete_serial_runs(study, launch, scan_files, serial_runs)
    first_names, second_names = map(_list_run_outputs, (first_run, second_run))
    conflict, server = next(_iter_file_conflicts(first_names, *second_run.snapshots), ""), None
    if not conflict:
        conflict, server = _run_concurrently(study, launch, relay_address, first_run, second_run)
    safe_patterns = sorted(set(map(to_name_pattern, first_names | second_names)))
    has_episode_files = bool(second_names - _find_written_names(*second_run.snapshots[:2]))
    return ConcurrencyResult(conflict, safe_patterns, has_episode_files), server


def are_free_of_conflicts(first_run: SerialRun, second_run: SerialRun) -> bool:
    """Return whether two runs of the same episodes rule out a file conflict: both only append, to the same files."""
    first_names = _list_run_outputs(first_run)
    has_conflict = any(_iter_file_conflicts(first_names, *second_run.snapshots))
    return not has_conflict and first_names == _list_run_outputs(second_run)


def find_append_only_outputs(
    before: SimulatorFiles, started: SimulatorFiles, after: SimulatorFiles
) -> ConcurrencyResult | None:
    """Return the result for copies that ran at once, or None unless their episodes only appended to existing files.

    `started` is the snapshot after the copies have connected, and before their first episodes.
    """
    names = _find_written_names(before, after)
    appended_names = _find_written_names(started, after) & started.statuses.keys()
    if names - appended_names or any(_iter_file_conflicts(names, before, started, after)):
        return None
    return ConcurrencyResult("", sorted(set(map(to_name_pattern, names))))


def _list_run_outputs(run: SerialRun) -> set[str]:
    return _find_written_names(run.snapshots[0], run.snapshots[-1])


def find_late_conflict(before: SimulatorFiles, after: SimulatorFiles, safe_patterns: list[str]) -> str:
    """Return a conflict over a file that no probe episode wrote, given snapshots around a concurrent run."""
    for name in sorted(_find_written_names(before, after)):
        is_suspect = to_name_pattern(name) not in safe_patterns and not _has_log_name(name)
        if is_suspect and (_is_overwritten(name, before, after) if name in before.statuses else after.is_named(name)):
            return f"they write {name}"
    return ""


def open_server(
    study: Study, launch: LaunchConfig, relay_address: str | None = None, priority: int = 0
) -> SimulatorServer:
    """Launch `launch.worker_count` copies, or lease them with `priority` from the relay at `relay_address`."""
    if relay_address:
        return RelayedServer(relay_address, launch.worker_count, priority, study.deadline)
    return SimulatorServer(launch_config=launch, deadline=study.deadline)


def launch_copy(study: Study, launch: LaunchConfig, worker_index: int) -> SimulatorServer:
    """Launch only the copy that has `worker_index`."""
    launch = replace(launch, worker_count=1, env={**launch.env, WORKER_INDEX_VARIABLE: str(worker_index)})
    return open_server(study, launch)


def _complete_serial_runs(
    study: Study, launch: LaunchConfig, scan_files: Callable[[], SimulatorFiles], serial_runs: Sequence[SerialRun]
) -> Sequence[SerialRun]:
    """Return two runs. If the first copy only appends to files in every episode, it stands for the second too."""
    if len(serial_runs) == 2:
        return serial_runs
    is_current = serial_runs and serial_runs[0].snapshots[-1].statuses == scan_files().statuses
    first_run = serial_runs[0] if is_current else run_serially(study, launch, scan_files)
    before, after_first, after_last = first_run.snapshots
    has_only_logs = _find_written_names(before, after_first) == _find_written_names(after_first, after_last)
    if has_only_logs and are_free_of_conflicts(first_run, first_run):
        return first_run, first_run
    return first_run, run_serially(study, launch, scan_files, worker_index=1)


def run_serially(
    study: Study, launch: LaunchConfig, scan_files: Callable[[], SimulatorFiles], worker_index: int = 0
) -> SerialRun:
    """Run episodes on one copy. Each copy has its own seeds, so a file that is named after a seed is not shared."""
    snapshots = [scan_files().load_digests()]
    start_time = time.monotonic()
    with launch_copy(study, launch, worker_index) as server:
        description = server.description
        start_seconds = time.monotonic() - start_time
        schedule = build_probe_schedule(study, description, 2 * _MAX_EPISODES).select_rows(slice(worker_index, None, 2))
        traces = trace_schedule(study, server, schedule.select_rows(slice(1)))
        snapshots.append(scan_files().load_digests())
        end_time = time.monotonic() + _SERIAL_SECONDS
        while len(traces) < 2 or (len(traces) < _MAX_EPISODES and time.monotonic() < end_time):
            traces += trace_schedule(study, server, schedule.select_rows(slice(len(traces), len(traces) + 1)))
        snapshots.append(scan_files())
    return SerialRun(schedule.select_rows(slice(len(traces))), traces, description.seeded, start_seconds, snapshots)


def _find_written_names(before: SimulatorFiles, after: SimulatorFiles) -> set[str]:
    return {name for name, _ in after.statuses.items() - before.statuses.items()}


def _iter_file_conflicts(
    other_copy_names: set[str], before: SimulatorFiles, after_first: SimulatorFiles, after_last: SimulatorFiles
) -> Iterator[str]:
    """Yield the conflicts between one copy's snapshots and the files that another copy wrote."""
    for name in sorted(other_copy_names & _find_written_names(before, after_last)):
        # A file that is truncated at startup and then grows is a log.
        is_log = _has_log_name(name) or name in _find_written_names(after_first, after_last)
        if _is_overwritten(name, after_first, after_last) or (not is_log and _is_overwritten(name, before, after_last)):
            yield f"they overwrite {name}"
    added_or_removed_names = (after_first.statuses.keys() ^ after_last.statuses.keys()) | (
        after_first.directory_times.keys() ^ after_last.directory_times.keys()
    )
    replaced_names = {
        name
        for name, status in after_last.statuses.items()
        if status.inode != after_first.statuses.get(name, status).inode
    }
    explained_directories = {PurePosixPath(name).parent.as_posix() for name in added_or_removed_names | replaced_names}
    for name, _ in sorted(after_last.directory_times.items() - after_first.directory_times.items()):
        if name in after_first.directory_times and name not in explained_directories:
            yield f"they create and delete files in {after_last.directory / name}"


def _has_log_name(name: str) -> bool:
    return bool(_LOG_NAME_PATTERN.search(PurePosixPath(name).name))


def _is_overwritten(name: str, before: SimulatorFiles, after: SimulatorFiles) -> bool:
    """Return whether the file `name` was written between the snapshots, other than by appending to it."""
    old_status, new_status = before.statuses.get(name), after.statuses.get(name)
    if not old_status or not new_status or old_status == new_status or not old_status.size + new_status.size:
        return False
    if new_status.size <= old_status.size:
        return True
    try:
        with (after.directory / name).open("rb") as file:
            return hash_bytes(file.read(old_status.size)) != before.digests[name]
    except OSError:
        return True


def _run_concurrently(
    study: Study, launch: LaunchConfig, relay_address: str | None, first_run: SerialRun, second_run: SerialRun
) -> tuple[str, SimulatorServer | None]:
    """Repeat the episodes of both runs on copies that run at once. Return any conflict, and any open server."""
    copy_count = launch.worker_count
    start_seconds = max(first_run.start_seconds, second_run.start_seconds)
    start_timeout_seconds = _MIN_START_TIMEOUT_SECONDS + _START_TIMEOUT_FACTOR * copy_count * start_seconds
    with ExitStack() as stack:
        server = open_server(study, launch, relay_address)
        stack.callback(server.close)  # a normal stop lets a copy release its licence
        try:
            with server.require_all_workers(start_timeout_seconds):
                serial_runs = [first_run] if first_run is second_run else [first_run, second_run]
                is_reproducible = _can_repeat_episodes(study, server, serial_runs, copy_count)
        except TurnlinkError as error:
            return f"one fails while another runs: {error}", None
        if is_reproducible:
            stack.pop_all()
            return "", server
    with pause_relay(relay_address) if relay_address else nullcontext(), launch_copy(study, launch, 0) as server:
        is_reproducible_alone = _can_repeat_episodes(study, server, [first_run], 1)
    return "they compute other episodes together than alone" if is_reproducible_alone else "", None


def _can_repeat_episodes(study: Study, server: SimulatorServer, serial_runs: list[SerialRun], copy_count: int) -> bool:
    """Run the episodes of `serial_runs` in rounds, and return whether a seeded simulator reproduces them.

    A round repeats an episode only if there are more copies than episodes, because its files may be named by its seed.
    """
    expected_traces = np.concatenate([run.traces for run in serial_runs])
    schedule = Schedule.concatenate_rows([run.schedule for run in serial_runs])
    completed_rows = np.flatnonzero(expected_traces != ABANDONED_TRACE).astype(np.int32)
    end_time = time.monotonic() + _CONCURRENT_SECONDS
    round_size = copy_count
    while len(completed_rows) and time.monotonic() < end_time:
        rows = np.resize(completed_rows, round_size)
        traces = trace_schedule(study, server, schedule.select_rows(rows))
        if serial_runs[0].is_seeded and traces != expected_traces[rows].tolist():
            return False
        round_size = max(min(2 * round_size, len(completed_rows)), copy_count)
    return True
