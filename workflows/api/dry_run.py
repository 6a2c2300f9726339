"""`turnlink study --dry-run`."""

from pathlib import Path

from .. import result_paths
from ..config.study import Study
from ..execution.connection import SimulatorConnectionOptions
from ..pipeline.budget_notice import format_budget_notice
from ..pipeline.forecast import format_work_estimate
from ..pipeline.plan import ExecutionPlan
from ..pipeline.simulator_probe import is_simulator_unchanged, probe_simulator


def dry_run(study: Study, out: Path | str) -> str:
    """Describe the pending jobs of `study` without running them.

    The simulator is probed to estimate the duration, unless it is started manually.

    Args:
        study: The study, from `load_study`.
        out: The output directory.
    """
    plan = ExecutionPlan(study, Path(out))
    return "\n".join(filter(None, [format_budget_notice(plan), _estimate_work(plan)]))


def _estimate_work(plan: ExecutionPlan) -> str:
    study = plan.study
    jobs = plan.find_pending_jobs()
    if study.simulator and study.simulator.endpoint:
        return format_work_estimate(plan, jobs, plan.read_stored_result(result_paths.SIMULATOR), None)
    if study.simulator and not is_simulator_unchanged(study, plan.output_directory, SimulatorConnectionOptions()):
        jobs = plan.jobs
    if not jobs:
        return format_work_estimate(plan, jobs, None, None)
    probe_result = probe_simulator(study, None, SimulatorConnectionOptions())
    return format_work_estimate(plan, jobs, probe_result.simulator_info, probe_result.cost)
