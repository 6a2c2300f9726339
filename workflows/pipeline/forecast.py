"""The estimate of how long the pending jobs of a study take."""

import math
from typing import Any

from ..execution.progress import format_duration
from ..execution.training_plan import estimate_running_episode_count
from .jobs import DESCRIBE_JOB, Job
from .plan import ExecutionPlan
from .scheduling import should_share_pool

_JOB_STARTUP_SECONDS = 1.5
# The launches that only run probe episodes: two in `describe`, and one in `compare`.
_PROBE_LAUNCH_COUNTS = {"describe": 2, "compare": 1}
_PROBE_EPISODE_COUNT = 2  # per launch, for a simulator that is slow enough for them to matter


def format_work_estimate(
    plan: ExecutionPlan,
    jobs: list[Job],
    simulator_info: dict[str, Any] | None,
    cost: dict[str, float] | None,
    has_pool: bool = True,
) -> str:
    """Describe the number of `jobs`, their episode count and, if the simulator's `cost` is known, their duration."""
    if not jobs:
        return "All results are up to date."
    episode_count = plan.count_max_episodes(jobs, simulator_info)
    workload = f"{len(jobs)} jobs will run up to {episode_count:,} episodes."
    if not episode_count or cost is None:
        return workload
    is_shared = has_pool and should_share_pool(plan, simulator_info, cost)
    seconds = estimate_seconds(plan, jobs, simulator_info, cost, is_shared)
    is_minute_coarse = 100 <= seconds < 600
    duration = f"{seconds / 60:.1f} min" if is_minute_coarse else format_duration(seconds)
    condition = "with one job at a time"
    if is_shared and plan.study.simulator and plan.study.simulator.command:
        condition = f"on {plan.worker_count} worker(s)"
    elif is_shared:
        condition = "on one simulator"
    return f"{workload} At {cost['seconds']:.2g} s each, expect about {duration} {condition}."


def estimate_seconds(
    plan: ExecutionPlan, jobs: list[Job], simulator_info: dict[str, Any] | None, cost: dict[str, float], is_shared: bool
) -> float:
    """Return the wall time of `jobs`, which run one at a time unless `is_shared`.

    Jobs that share the pool take as long as their episodes occupy all workers, or as their longest chain if that is
    longer.
    """
    start_seconds = cost.get("start_seconds", 0.0)
    launch_count = sum(_PROBE_LAUNCH_COUNTS.get(job.step, 0) for job in jobs) if plan.study.simulator else 0
    if DESCRIBE_JOB in jobs and plan.worker_count > 1:
        launch_count += 1  # the concurrency probe
    probe_seconds = launch_count * (start_seconds + _PROBE_EPISODE_COUNT * cost["seconds"])
    episode_counts = {job: plan.count_max_episodes([job], simulator_info) for job in jobs}
    job_seconds = {
        job: _JOB_STARTUP_SECONDS
        + math.ceil(episode_count / _count_usable_workers(plan, job, simulator_info)) * cost["seconds"]
        for job, episode_count in episode_counts.items()
    }
    if not is_shared:
        return probe_seconds + sum(job_seconds.values()) + start_seconds * sum(map(bool, episode_counts.values()))
    end_times: dict[Job, float] = {}
    file_times: dict[str, float] = {}
    for job in filter(job_seconds.__contains__, plan.jobs):
        input_times = (file_times.get(name, 0) for names in plan.get_input_files(job).values() for name in names)
        end_times[job] = max(input_times, default=0) + job_seconds[job]
        file_times |= dict.fromkeys(plan.output_files_by_job[job], end_times[job])
    busy_seconds = sum(episode_counts.values()) * cost["seconds"] / plan.worker_count
    idle_seconds = _JOB_STARTUP_SECONDS * len({job.step for job in jobs if not episode_counts[job]})
    return probe_seconds + max(busy_seconds + idle_seconds, *end_times.values())


def _count_usable_workers(plan: ExecutionPlan, job: Job, simulator_info: dict[str, Any] | None) -> int:
    if job.step not in ("train", "search_constants") or not simulator_info:
        return plan.worker_count
    study = plan.study.resolve_episode_counts(simulator_info["decisions"])
    has_reward = bool(study.reward or simulator_info["description"].get("reward"))
    return max(min(plan.worker_count, estimate_running_episode_count(study, job.learner_name, has_reward)), 1)
