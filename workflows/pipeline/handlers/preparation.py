"""The handlers that run before training: probing the simulator and sampling the cases."""

import logging

from ....common.storage import to_json, write_json
from ... import result_paths
from ...config.cases import build_test_schedule, draw_training_cases
from ...tables import convert_columns_to_lists
from ..forecast import format_work_estimate
from ..job_context import JobContext
from ..plan import CONCURRENCY_FILE, COST_FILE
from ..simulator_probe import probe_simulator

log = logging.getLogger(__name__)


def describe_simulator(context: JobContext) -> None:
    """Probe the simulator, write its description and cost, and log an estimate of the remaining work."""
    plan = context.plan
    (context.output_directory / CONCURRENCY_FILE).unlink(missing_ok=True)  # it describes an earlier version
    previous_entry = plan.job_cache.get_latest_entry(context.job)
    simulator_info, cost, context.source_digests = probe_simulator(
        plan.study,
        context.output_directory,
        context.connection_options,
        previous_entry.source_digests if previous_entry else {},
    )
    # The documentation has a separate file, so that editing it invalidates only the report.
    if documentation := simulator_info.pop("words", None):
        context.write_file(result_paths.FIELD_DOCUMENTATION, to_json("results", {"result": documentation}))
    context.write_result("simulator", simulator_info)
    # The cost varies between runs and affects no result, so it bypasses the job cache.
    write_json(context.output_directory / COST_FILE, "results", {"result": cost})
    has_pool = context.connection_options.pool is not None
    local_cost = None if context.connection_options.cluster else cost  # a cluster's size may change at any time
    log.info("%s", format_work_estimate(plan, plan.find_pending_jobs(), simulator_info, local_cost, has_pool))


def sample_training_cases(context: JobContext) -> None:
    stages = [
        [{"size": cases.size, "factors": convert_columns_to_lists(cases.factors)} for cases in stage_cases]
        for stage_cases in draw_training_cases(context.study, context.description, context.job.repeat)
    ]
    context.write_result("cases", {"stages": stages})


def sample_test_cases(context: JobContext) -> None:
    schedule = build_test_schedule(context.study, context.description, context.job.repeat)
    context.write_result(
        "tests", {"seeds": schedule.seeds.tolist(), "factors": convert_columns_to_lists(schedule.factors)}
    )
