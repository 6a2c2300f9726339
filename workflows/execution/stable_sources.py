"""Running episodes so that all of them see one version of an external simulator's files."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ...bridge.errors import TurnlinkError
from ...common.storage import to_relative_path
from ..config.study import Study
from ..provenance.simulator_outputs import OutputSession, to_name_pattern
from .launcher import ConcurrencyError, PoolAccess, copy_with_single_worker, launch_simulator, pause_pool
from .sizing import build_probe_schedule, trace_schedule

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 5
_EXTRA_EPISODE_INDICES = range(64, 1024)  # new episodes, because a simulator may write a file only once per case
_IDLE_SECONDS = 1.0  # a file that changes while no simulator runs is not an output


def run_with_stable_sources[ResultT](
    study: Study,
    run_episodes: Callable[[], ResultT],
    discard_episodes: Callable[[], None] = lambda: None,
    list_written_paths: Callable[[], list[Path]] = list,
    is_seeded: bool = False,
    pool: PoolAccess | None = None,
) -> ResultT:
    """Call `run_episodes` until the simulator's sources stay unchanged throughout a call, and return its result.

    A file that changes in launch after launch is an output of the simulator. Any other change is a user's edit.

    Args:
        study: The study.
        run_episodes: A function that connects to the simulator, runs episodes and disconnects.
        discard_episodes: A function that deletes what an invalid call has stored.
        list_written_paths: A function that returns the files that this process has written.
        is_seeded: As in `SimulatorSources.find_changed_names`.
        pool: The study's pool, which is paused while changed files are attributed to the simulator or to the user.
    """
    if not study.simulator:
        return run_episodes()
    with closing(OutputSession(study)) as session:

        def poll_changes() -> list[str]:
            written_names = (to_relative_path(path, session.files.directory) for path in list_written_paths())
            return session.accept_outputs(session.poll_changes(), set(map(to_name_pattern, written_names)))

        def filter_relevant_names(names: list[str]) -> list[str]:
            return [
                name for name in names if name in session.sources or not is_seeded or session.files.is_reachable(name)
            ]

        def poll_edits() -> list[str]:
            if not (changed_names := poll_changes()):
                return []
            with pause_pool(pool):
                return _remove_outputs(study, session, sorted({*changed_names, *poll_changes()}))

        for _ in range(_MAX_ATTEMPTS):
            try:
                result = run_episodes()
            except ConcurrencyError:
                changed_names = poll_edits()
            except BaseException:
                if filter_relevant_names(poll_changes()):
                    discard_episodes()
                raise
            else:
                if not (changed_names := filter_relevant_names(poll_edits())):
                    return result
                log.info("%s changed while episodes ran, so they run again.", changed_names[0])
            discard_episodes()
    raise TurnlinkError(
        f"the files in {study.simulator.cwd} changed during each of {_MAX_ATTEMPTS} attempts, most recently "
        f"{changed_names[:3]}; set `cwd` to a directory that only the simulator uses"
    )


def run_probe_episode(study: Study, episode_index: int = 0) -> None:
    """Launch one copy of the study's command, and run the probe episode at `episode_index`."""
    with launch_simulator(copy_with_single_worker(study)) as server:
        schedule = build_probe_schedule(study, server.description, episode_index + 1)
        trace_schedule(study, server, schedule.select_rows(slice(episode_index, None)))


def _remove_outputs(study: Study, session: OutputSession, changed_names: list[str]) -> list[str]:
    """Return `changed_names` without the outputs of the simulator, which short extra launches identify."""
    assert study.simulator
    recent_names = changed_names
    for _ in range(_MAX_ATTEMPTS):
        if patterns := session.find_recurring_patterns(recent_names):
            time.sleep(_IDLE_SECONDS)
            idle_names = session.poll_changes()
            patterns.difference_update(*map(session.list_patterns, idle_names))
            changed_names = session.accept_outputs(sorted({*changed_names, *idle_names}), patterns)
        if not study.simulator.command or set(recent_names).isdisjoint(changed_names):
            break
        with suppress(TurnlinkError):  # only its files matter
            run_probe_episode(study, secrets.choice(_EXTRA_EPISODE_INDICES))
        recent_names = session.poll_changes()
        changed_names = sorted({*changed_names, *recent_names})
    return changed_names
