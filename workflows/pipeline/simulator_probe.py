"""Probe episodes, which determine a simulator's cost and whether it is deterministic.

A digest (trace) of each probe episode is stored. Running the episodes again detects changes that no file of the project
shows, such as an upgraded library.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from ...bridge import Coupling
from ...common.storage import write_json
from ...learner.trajectories.schedule import Schedule
from ..config.study import WORK_DIRECTORY, Study
from ..config.validation import validate_against_simulator
from ..execution.concurrency_probe import SerialRun, are_free_of_conflicts
from ..execution.connection import SimulatorConnectionOptions, connect_simulator
from ..execution.launcher import copy_with_single_worker, resolve_concurrency
from ..execution.sizing import build_probe_schedule, measure_decisions_per_episode, trace_schedule
from ..execution.stable_sources import run_with_stable_sources
from ..provenance.fingerprints import fingerprint_simulator, hash_json
from ..provenance.simulator_files import SimulatorFiles
from ..provenance.simulator_outputs import SimulatorSources
from .job_cache import read_job_result

log = logging.getLogger(__name__)

_MIN_PROBE_EPISODES = 2
_MAX_PROBE_EPISODES = 64  # enough to detect nondeterminism that amounts to one random bit per episode
_PROBE_SECONDS = 2.0
_LEARNER_OVERHEAD_FACTOR = 3.0  # the duration of a built-in episode with a learner, relative to one without
_PROBE_RECORD_FILE = f"{WORK_DIRECTORY}/trials.json"


class SimulatorProbeResult(NamedTuple):
    """The result of `probe_simulator`.

    Attributes:
        simulator_info: The simulator's description, identity digest, determinism and decisions per episode.
        cost: The `seconds` per episode and the `megabytes` per worker. For an external simulator, also its
            `start_seconds`, and the `server_seconds` of CPU that this process spends on an episode's messages.
        source_digests: The digest of each source of the simulator.
    """

    simulator_info: dict[str, Any]
    cost: dict[str, float]
    source_digests: dict[str, str]


def probe_simulator(
    study: Study,
    output_directory: Path | None,
    connection_options: SimulatorConnectionOptions,
    previous_digests: Mapping[str, str] = {},
) -> SimulatorProbeResult:
    """Run probe episodes on the study's simulator.

    With `output_directory`, also test an external simulator for determinism, compare its traces with those stored in
    that directory, and store the new ones. `previous_digests` are the sources that the previous probe found.
    """
    if not study.simulator:
        return _probe_built_in_simulator(study)
    pool = connection_options.pool
    can_start_pool = bool(pool and study.simulator.command and study.simulator.workers > 1)
    concurrent_study, study = study, copy_with_single_worker(study)
    scan_files = (lambda: SimulatorSources(study).files) if can_start_pool else None
    simulator_info, cost, probe_record, serial_runs = run_with_stable_sources(
        study, lambda: _run_probe_episodes(study, connection_options, output_directory is not None, scan_files)
    )
    if output_directory is None:
        return SimulatorProbeResult(simulator_info, cost, {})
    sources = SimulatorSources(study)
    has_changed = sources.find_changed_names(previous_digests, probe_record["follows"])
    source_digests = sources.digests if has_changed or not previous_digests else dict(previous_digests)
    identity = hash_json([fingerprint_simulator(study), simulator_info["description"], source_digests])
    revision = _store_probe_record(study, output_directory, connection_options, identity, probe_record)
    simulator_info |= {"follows_seed": probe_record["follows"], "identity": hash_json([identity, revision])}
    if serial_runs and are_free_of_conflicts(*serial_runs):  # otherwise the first job runs the whole probe
        result_path = connection_options.concurrency_path
        run_with_stable_sources(
            study, lambda: resolve_concurrency(concurrent_study, result_path, pool, serial_runs), pool=pool
        )
    return SimulatorProbeResult(simulator_info, cost, source_digests)


def _run_probe_episodes(
    study: Study,
    connection_options: SimulatorConnectionOptions,
    should_repeat: bool,
    scan_files: Callable[[], SimulatorFiles] | None,
) -> tuple[dict[str, Any], dict[str, float], dict[str, Any], list[SerialRun]]:
    """Run probe episodes on one simulator process and, if `should_repeat`, again on a second.

    Returns:
        The simulator's information and its cost. If `should_repeat`, the record of the episodes, and if there is also
        a `scan_files`, the two runs in the form that the concurrency probe takes.
    """
    snapshots: list[SimulatorFiles] = []

    def take_snapshot() -> None:
        if scan_files:
            snapshots.append(scan_files())

    take_snapshot()
    launch_time = time.monotonic()
    with connect_simulator(study, connection_options) as coupling:
        description = coupling.description
        start_seconds = time.monotonic() - launch_time
        schedule = build_probe_schedule(study, description, _MAX_PROBE_EPISODES)
        start_cpu_seconds = time.process_time()
        traces, seconds_per_episode = _trace_episodes_with_time_limit(study, coupling, schedule)
        cost = {
            "seconds": seconds_per_episode,
            "start_seconds": start_seconds,
            "server_seconds": (time.process_time() - start_cpu_seconds) / len(traces),
        }
        decisions_per_episode = measure_decisions_per_episode(study, coupling) if study.unsized else 0
        cost["megabytes"] = _measure_memory_mb(psutil.Process().children(recursive=True))
    validate_against_simulator(study, description)
    simulator_info: dict[str, Any] = {"description": description.to_dict(), "decisions": decisions_per_episode}
    if not should_repeat:
        return simulator_info, cost, {}, []
    schedule = schedule.select_rows(slice(len(traces)))
    take_snapshot()
    # A new simulator process and the reverse order expose state that persists between episodes.
    with connect_simulator(study, connection_options) as coupling:
        reversed_schedule = schedule.select_rows(slice(None, None, -1))
        reversed_traces = trace_schedule(study, coupling, reversed_schedule.select_rows(slice(1)))
        take_snapshot()
        reversed_traces += trace_schedule(study, coupling, reversed_schedule.select_rows(slice(1, None)))
        take_snapshot()
        is_reproducible = reversed_traces[::-1] == traces and description.seeded
        is_noiseless = (
            is_reproducible and not description.parameters and _is_seed_independent(study, coupling, schedule, traces)
        )
    if description.seeded and not is_reproducible:
        log.warning(
            "%s does not reproduce an episode from its seed, so episodes are treated as unpaired", description.name
        )
    factors = {name: column.tolist() for name, column in schedule.factors.items()}
    probe_record = {"seeds": schedule.seeds.tolist(), "factors": factors, "traces": traces, "follows": is_reproducible}
    simulator_info |= {"noiseless": True} if is_noiseless else {}
    probe_record["words"] = simulator_info["words"] = description.get_documentation()
    probe_record["description"] = hash_json(description.to_dict())
    serial_runs = [
        SerialRun(schedule, traces, description.seeded, start_seconds, snapshots[:2]),
        SerialRun(reversed_schedule, reversed_traces, description.seeded, start_seconds, snapshots[1:]),
    ]
    return simulator_info, cost, probe_record, serial_runs if scan_files else []


def is_verifiable(study: Study, is_reproducible: bool) -> bool:
    """Return whether any file or probe episode can reveal a change to the study's simulator."""
    return is_reproducible or not study.simulator or bool(study.simulator.command or study.simulator.files)


def _is_seed_independent(study: Study, coupling: Coupling, schedule: Schedule, traces: list[str]) -> bool:
    """Return whether the factors alone determine an episode. A metamodel's residuals are then model error only."""
    if len(traces) < _MAX_PROBE_EPISODES:
        return False
    reseeded_schedule = schedule._replace(seeds=np.roll(schedule.seeds, 1))
    return all(
        trace_schedule(study, coupling, reseeded_schedule.select_rows(episode_slice)) == traces[episode_slice]
        for episode_slice in (slice(2), slice(2, None))
    )


def _store_probe_record(
    study: Study,
    output_directory: Path,
    connection_options: SimulatorConnectionOptions,
    identity: str,
    probe_record: dict[str, Any],
) -> str:
    """Store `probe_record`, and return a revision that changes when the traces change but `identity` does not."""
    record_path = output_directory / _PROBE_RECORD_FILE
    records_by_identity = read_job_result(record_path)["by_identity"] if record_path.exists() else {}
    revision = ""
    if previous_record := records_by_identity.get(identity):
        is_unchanged = previous_record["follows"] == probe_record["follows"] and is_verifiable(
            study, probe_record["follows"]
        )
        if is_unchanged and previous_record["follows"]:
            with connect_simulator(study, connection_options) as coupling:
                is_unchanged = _can_reproduce_traces(study, coupling, previous_record)
        revision = previous_record["epoch"]
        if not is_unchanged:
            revision = hash_json([revision, probe_record["traces"]])
    records_by_identity[identity] = probe_record | {"epoch": revision}
    write_json(record_path, "results", {"result": {"identity": identity, "by_identity": records_by_identity}})
    return revision


def _probe_built_in_simulator(study: Study) -> SimulatorProbeResult:
    """Measure the cost of a built-in simulator. Its settings and turnlink's code determine everything else."""
    from ...learner.policies import Constant
    from ...learner.rollout.episode_runner import EpisodeRunner

    with connect_simulator(study.model_copy(update={"coupling": "in-process"})) as coupling:
        description = coupling.description
        runner = EpisodeRunner(coupling, max_turns=study.max_turns)
        for episode_count in (1, 8, 64, 512):  # the first iteration loads the kernels
            start_time = time.monotonic()
            runner.run_episodes(Constant(), build_probe_schedule(study, description, episode_count))
            if (elapsed_seconds := time.monotonic() - start_time) > _PROBE_SECONDS / 10 and episode_count > 1:
                break
    simulator_info = {"description": description.to_dict(), "follows_seed": True, "decisions": 0}
    cost = {
        "seconds": _LEARNER_OVERHEAD_FACTOR * elapsed_seconds / episode_count,
        "megabytes": _measure_memory_mb([psutil.Process()]),
    }
    return SimulatorProbeResult(simulator_info | {"identity": hash_json(fingerprint_simulator(study))}, cost, {})


def is_simulator_unchanged(
    study: Study, output_directory: Path, connection_options: SimulatorConnectionOptions
) -> bool:
    """Return whether the external simulator reproduces the description and traces stored in `output_directory`."""
    assert study.simulator
    if not (output_directory / _PROBE_RECORD_FILE).exists():
        return False
    stored_records = read_job_result(output_directory / _PROBE_RECORD_FILE)
    probe_record = stored_records["by_identity"][stored_records["identity"]]
    with connect_simulator(copy_with_single_worker(study), connection_options) as coupling:
        if hash_json(coupling.description.to_dict()) != probe_record["description"]:
            return False
        # Changed documentation reruns `describe` and the report. The other jobs are restored from the job cache.
        if coupling.description.get_documentation() != probe_record.get("words", {}):
            return False
        return not probe_record["follows"] or _can_reproduce_traces(study, coupling, probe_record)


def _can_reproduce_traces(study: Study, coupling: Coupling, probe_record: dict[str, Any]) -> bool:
    factors = {name: np.array(column) for name, column in probe_record["factors"].items()}
    schedule = Schedule(np.array(probe_record["seeds"], np.int32), factors)
    traces, _ = _trace_episodes_with_time_limit(study, coupling, schedule, min_episode_count=1)
    return bool(traces == probe_record["traces"][: len(traces)])


def _trace_episodes_with_time_limit(
    study: Study, coupling: Coupling, schedule: Schedule, min_episode_count: int = _MIN_PROBE_EPISODES
) -> tuple[list[str], float]:
    """Trace episodes of `schedule` for about `_PROBE_SECONDS`. Return the traces and the seconds per episode."""
    traces: list[str] = []
    start_time = time.monotonic()
    while len(traces) < len(schedule.seeds) and (
        len(traces) < min_episode_count or time.monotonic() < start_time + _PROBE_SECONDS
    ):
        batch_size = 1 + len(traces) // 2
        traces += trace_schedule(study, coupling, schedule.select_rows(slice(len(traces), len(traces) + batch_size)))
    return traces, (time.monotonic() - start_time) / len(traces)


def _measure_memory_mb(processes: list[psutil.Process]) -> float:
    total_bytes = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total_bytes += process.memory_info().rss
    return total_bytes / 2**20
