"""Which jobs of a study share its pool of simulators, how many at once, and in which order."""

from functools import cache
from typing import Any

import psutil

from .. import result_paths
from ..config.study import Study
from ..execution.launcher import read_concurrency_result
from .jobs import Job
from .plan import CONCURRENCY_FILE, COST_FILE, ExecutionPlan
from .resources import LEARNER_MB
from .steps import STEPS, STEPS_BY_NAME

_MAX_RELAY_OVERHEAD = 0.1  # relative to the duration of an episode
_SNAKEMAKE_EXTRA_JOBS = 5  # its local executor runs at most this many jobs more than it has cores


def get_job_priority(study: Study, job: Job) -> int:
    """Return the priority of `job`. The first repeat tests its baselines first, for the progress display."""
    baseline_jobs = (Job("evaluate", name, 1) for name in study.baselines or ["untuned"])
    if job in {Job("test_cases", repeat=1), *baseline_jobs}:
        return 1 + max(step.priority for step in STEPS)
    return STEPS_BY_NAME[job.step].priority


def is_pool_shared(plan: ExecutionPlan) -> bool:
    """Return whether local jobs run at once on the pool's simulators, going by the results of `describe`."""
    cost = plan.read_stored_result(COST_FILE)
    return should_share_pool(plan, plan.read_stored_result(result_paths.SIMULATOR), cost)


def should_share_pool(
    plan: ExecutionPlan, simulator_info: dict[str, Any] | None, cost: dict[str, float] | None
) -> bool:
    """Return whether sharing the pool is safe, and faster than jobs that take turns to launch their own copies.

    Relaying an episode's messages takes about as much CPU as serving them. That must be little beside the episode, or
    else less than the start-up time that it saves.
    """
    simulator = plan.study.simulator
    if not simulator or not simulator.command:
        return simulator is not None
    concurrency = read_concurrency_result(plan.study, plan.output_directory / CONCURRENCY_FILE)
    if not cost or "server_seconds" not in cost or (concurrency and concurrency.has_episode_files):
        return False
    if cost["server_seconds"] <= _MAX_RELAY_OVERHEAD * cost["seconds"]:
        return True
    jobs = [job for job in plan.output_files_by_job if STEPS_BY_NAME[job.step].runs_episodes]
    return cost["server_seconds"] * plan.count_max_episodes(jobs, simulator_info) <= cost["start_seconds"] * len(jobs)


def count_concurrent_jobs(study: Study, core_count: int, uses_dask: bool = False) -> int:
    """Return how many jobs may share the pool at once. Two more than its copies fill the gaps that fitting leaves."""
    assert study.simulator
    job_count = min(core_count + _SNAKEMAKE_EXTRA_JOBS, _get_available_memory_mb() // LEARNER_MB)
    has_local_copies = study.simulator.command and not uses_dask
    return max(min(job_count, study.simulator.workers + 2) if has_local_copies else job_count, 1)


@cache
def _get_available_memory_mb() -> int:
    """Return the memory that was available at the first call, which precedes the jobs that it is meant for."""
    return int(psutil.virtual_memory().available) >> 20
