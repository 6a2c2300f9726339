"""The run time and memory that a job requests from a cluster, estimated from the simulator's measured cost."""

import math

from .. import result_paths
from .jobs import DESCRIBE_JOB, Job
from .plan import COST_FILE, ExecutionPlan
from .steps import STEPS_BY_NAME

_RUNTIME_SAFETY_FACTOR = 3  # episodes and nodes vary in speed, and the learner takes time too
_STARTUP_MINUTES = 10  # includes compiling the kernels
_DEFAULT_RUNTIME_MINUTES = 60  # `describe` runs a few episodes of unknown duration
LEARNER_MB = 1500
_MB_PER_TEST_EPISODE = 0.002


def estimate_runtime_minutes(plan: ExecutionPlan, job: Job, attempt: int) -> int:
    """Return the time limit of `job`, which doubles with each `attempt` after the first."""
    cost = plan.read_stored_result(COST_FILE)
    if job == DESCRIBE_JOB or cost is None:
        return _DEFAULT_RUNTIME_MINUTES << (attempt - 1)
    episode_count = max(plan.count_max_episodes([job], plan.read_stored_result(result_paths.SIMULATOR)), 1)
    simulation_seconds: float = math.ceil(episode_count / plan.worker_count) * cost["seconds"]
    return (_STARTUP_MINUTES + math.ceil(_RUNTIME_SAFETY_FACTOR * simulation_seconds / 60)) << (attempt - 1)


def estimate_memory_mb(plan: ExecutionPlan, job: Job, attempt: int) -> int:
    """Return the memory limit of `job`, which doubles with each `attempt` after the first."""
    study = plan.study
    step = STEPS_BY_NAME[job.step]
    worker_mb = (plan.read_stored_result(COST_FILE) or {}).get("megabytes", LEARNER_MB / 2)
    if step.reads_all_results:
        job_mb: float = _MB_PER_TEST_EPISODE * study.repeats * study.test_episodes * len(study.policy_names) + worker_mb
    else:
        job_mb = 2 * worker_mb * (plan.worker_count if step.runs_episodes else 1)
    return math.ceil(LEARNER_MB + job_mb) << (attempt - 1)
