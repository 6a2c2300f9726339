"""Running one job: restoring its result from the job cache, or calling its step's handler."""

import logging
import os
import signal
import time
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from ...bridge.errors import TurnlinkError
from ..config.factories import trust_study_controllers
from ..config.study import Study
from ..execution.connection import SimulatorConnectionOptions
from ..execution.launcher import PoolAccess
from ..execution.stable_sources import run_with_stable_sources
from .episode_archive import EpisodeArchive
from .initialization import initialize_run_once
from .job_cache import JobCacheEntry, read_job_result
from .job_context import JobContext
from .jobs import Job
from .plan import CONCURRENCY_FILE, SETTINGS_FILE, ExecutionPlan
from .run_request import RunRequest
from .scheduling import get_job_priority, is_pool_shared
from .steps import STEPS_BY_NAME

log = logging.getLogger(__name__)

_CHECKPOINT_GRACE_SECONDS = 3.0


def create_job_context(request: RunRequest, step_name: str, wildcards: Mapping[str, str]) -> JobContext:
    """Create the context of a job. If Snakemake skipped the rule `settings`, initialize the run first."""
    initialize_run_once(request)
    output_directory = Path(request.output_directory)
    settings = read_job_result(output_directory / SETTINGS_FILE)
    plan = ExecutionPlan(Study.model_validate(settings["study"]), output_directory)
    trust_study_controllers(plan.study)
    job = Job.from_wildcards(step_name, wildcards, plan.study)
    pool = None
    if settings["relay"]:
        # Without episodes of its own, a job only probes the simulator, which takes a new process.
        is_shared = STEPS_BY_NAME[step_name].runs_episodes and is_pool_shared(plan)
        pool = PoolAccess(settings["relay"], get_job_priority(plan.study, job), is_shared)
    connection_options = SimulatorConnectionOptions(
        pool, core_count=1, concurrency_path=output_directory / CONCURRENCY_FILE, cluster=request.cluster_options
    )
    return JobContext(plan, job, connection_options)


def execute_job(request: RunRequest, context: JobContext) -> None:
    """Write the outputs of `context.job`, from the job cache if possible. Exit if the run ends in the meantime."""
    job, step, plan = context.job, context.step, context.plan
    start_watchdog = cache(partial(request.register_exit_callback, _terminate_job))
    if step.runs_episodes and plan.study.simulator is None:
        # The built-in simulator is forked only from a single-threaded process, and the watchdog is a thread.
        context.on_simulator_started = start_watchdog
    else:
        start_watchdog()
    if step.is_on_demand:
        step.load_handler()(context)
        return
    if step.runs_episodes:
        context.check_inputs_current()
    dependency_digest = plan.hash_dependencies(job)
    is_forced = plan.is_forced(job, request)
    if not is_forced and (entry := _find_reusable_entry(context, dependency_digest)):
        plan.job_cache.commit_entry(job, entry)
        return
    archive = EpisodeArchive(plan.output_directory)
    if step.runs_episodes:
        if not is_forced:
            archive.restore_checkpoint(job, context.episode_dependencies, context.checkpoint_path)
        _run_episode_handler(context)
        log.info("%s: done", job)
    else:
        step.load_handler()(context)
    entry = JobCacheEntry(dependency_digest, context.input_digests, context.output_digests, context.source_digests)
    plan.job_cache.commit_entry(job, entry)
    if step.runs_episodes:
        archive.store_checkpoint(job, context.episode_dependencies, context.checkpoint_path)


def _run_episode_handler(context: JobContext) -> None:
    """Call the handler of a job that runs episodes. Raise TurnlinkError if a source changes in the meantime."""
    handler = context.step.load_handler()

    def discard_episodes() -> None:
        context.checkpoint_path.unlink(missing_ok=True)
        context.output_digests.clear()

    with context.user_code_tracker as tracker:
        run_with_stable_sources(
            context.plan.study,
            partial(handler, context),
            discard_episodes,
            tracker.list_written_paths,
            context.simulator_info["follows_seed"],
            context.connection_options.pool,
        )
    try:
        context.check_inputs_current(tracker.get_edited_names())
    except TurnlinkError:
        discard_episodes()
        raise
    context.source_digests = tracker.get_digests()


def _find_reusable_entry(context: JobContext, dependency_digest: str) -> JobCacheEntry | None:
    job, plan = context.job, context.plan
    job_cache = plan.job_cache
    if context.step.is_reusable:
        entry = job_cache.find_matching_entry(job, dependency_digest, context.input_digests)
    else:
        entry = None if job in plan.find_pending_jobs() else job_cache.get_latest_entry(job)
    if entry is None or not all(job_cache.get_blob_path(digest).exists() for digest in entry.output_digests.values()):
        return None
    return None if plan.find_changed_sources(job, entry) else entry


def _terminate_job() -> None:
    """Raise SIGTERM so that the job flushes its checkpoint, and exit if the job is still running after a timeout."""
    signal.raise_signal(signal.SIGTERM)
    time.sleep(_CHECKPOINT_GRACE_SECONDS)
    os._exit(1)
