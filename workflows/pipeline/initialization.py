"""The initialization of a run, which precedes all of its jobs."""

import logging
from itertools import chain
from pathlib import Path

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...common.file_locks import acquire_file_lock
from ...common.storage import to_relative_path, write_json
from .. import result_paths
from ..config.study import INTERNAL_DIRECTORY, PUBLISHED_NAMES, Study
from ..config.validation import validate_against_simulator
from ..execution.connection import SimulatorConnectionOptions
from ..execution.launcher import PoolAccess
from ..provenance.fingerprints import hash_file, resolve_reference_files
from . import legacy_results, relay_process
from .budget_notice import format_budget_notice
from .forecast import format_work_estimate
from .job_cache import read_job_result
from .jobs import DESCRIBE_JOB, REPORT_JOB, Job
from .paths import EDIT_MARKER, SETTINGS_STAMP
from .plan import COST_FILE, SETTINGS_FILE, ExecutionPlan
from .run_request import RunRequest
from .simulator_probe import is_simulator_unchanged, is_verifiable

log = logging.getLogger(__name__)


def initialize_run(request: RunRequest, plan: ExecutionPlan) -> list[Job]:
    """Validate and lock the output directory, check the simulator for changes, and write the settings file.

    Returns:
        The jobs that the run has to execute.
    """
    study = plan.study
    output_directory = plan.output_directory
    learners_with_inputs = plan.learners_with_inputs  # validates the study
    if output_directory.exists() and not output_directory.is_dir():
        raise TurnlinkError(f"the output path {output_directory} is a file; expected a directory")
    study_source = _validate_output_directory(plan)
    request.acquire_lock()
    (output_directory / EDIT_MARKER).unlink(missing_ok=True)
    if not plan.read_stored_result(SETTINGS_FILE) and legacy_results.read_legacy_study_name(output_directory):
        log.info("%s", legacy_results.RERUN_NOTICE)
    legacy_results.import_legacy_files(plan.job_cache)
    plan.job_cache.check_files_overwritable(_list_output_files(plan))

    pending_jobs = plan.find_pending_jobs()
    relay_address = relay_process.start_relay(request, study) if study.simulator and study.simulator.endpoint else None
    connection_options = SimulatorConnectionOptions(PoolAccess(relay_address) if relay_address else None)
    if change := _find_simulator_change(plan, pending_jobs, connection_options):
        log.info("%s, so all jobs run again.", change)
        plan.job_cache.invalidate_job(DESCRIBE_JOB)
        pending_jobs = plan.jobs
    elif changed_names := plan.list_changed_sources(pending_jobs):
        log.info("%s has changed.", changed_names[0])

    if budget_notice := format_budget_notice(plan):
        log.warning("%s", budget_notice)

    pending_jobs = [*{*pending_jobs, *(job for job in plan.jobs if plan.is_forced(job, request))}]
    if (
        study.simulator
        and study.simulator.command
        and pending_jobs
        and not (request.is_on_cluster or request.scheduler)
    ):
        relay_address = relay_process.start_relay(request, study)

    settings = {
        "run": request.token,
        "study": study.dump_settings(),
        "sensing": learners_with_inputs,
        "relay": relay_address,
        "depends_on": plan.study_fingerprint,
        "source": study_source,
    }
    write_json(output_directory / SETTINGS_FILE, "results", {"result": settings})
    (output_directory / SETTINGS_STAMP).touch()  # Snakemake may have skipped the rule `settings`
    if DESCRIBE_JOB not in pending_jobs:  # otherwise `describe` logs the estimate after timing the simulator
        simulator_info = plan.read_stored_result(result_paths.SIMULATOR)
        cost = None if request.scheduler else plan.read_stored_result(COST_FILE)
        log.info("%s", format_work_estimate(plan, pending_jobs, simulator_info, cost, relay_address is not None))
    return pending_jobs


def initialize_run_once(request: RunRequest) -> None:
    """Call `initialize_run`, unless another process has already initialized the run."""

    def is_initialized() -> bool:
        settings_path = Path(request.output_directory, SETTINGS_FILE)
        return settings_path.exists() and read_job_result(settings_path)["run"] == request.token

    if is_initialized():
        return
    Path(request.output_directory, INTERNAL_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(Path(request.output_directory, INTERNAL_DIRECTORY, "begin.lock")):
        if not is_initialized():
            initialize_run(request, ExecutionPlan.from_request(request))


def _find_simulator_change(
    plan: ExecutionPlan, pending_jobs: list[Job], connection_options: SimulatorConnectionOptions
) -> str | None:
    """Return why the results of an external simulator cannot be reused although its files are unchanged, if so."""
    if not plan.study.simulator or DESCRIBE_JOB in pending_jobs:
        return None
    simulator_info = plan.read_stored_result(result_paths.SIMULATOR)
    assert simulator_info
    if pending_jobs:
        validate_against_simulator(plan.study, Description.from_dict(simulator_info["description"]))
    report_entry = plan.job_cache.get_latest_entry(REPORT_JOB)
    simulator_digest = hash_file(plan.output_directory / result_paths.SIMULATOR)
    has_finished = report_entry and report_entry.input_digests.get(result_paths.SIMULATOR) == simulator_digest
    if has_finished and not is_verifiable(plan.study, simulator_info["follows_seed"]):  # an interrupted run resumes
        return "The manually started simulator follows no seed and has no `files` that could show it to be unchanged"
    if not is_simulator_unchanged(plan.study, plan.output_directory, connection_options):
        return "The simulator no longer reproduces its probe episodes"
    return None


def _list_output_files(plan: ExecutionPlan) -> list[str]:
    """Return the files that the study is known to write or remove, without duplicates."""
    top_level_files = [name for name in PUBLISHED_NAMES if "." in name]
    previous_outputs = plan.job_cache.iter_output_names(plan.jobs)
    return list(dict.fromkeys(chain(top_level_files, *plan.output_files_by_job.values(), previous_outputs)))


def _validate_output_directory(plan: ExecutionPlan) -> str:
    """Raise TurnlinkError if the study would replace another study's results or its own input files.

    Returns:
        The path of the study file relative to the output directory, or the name of a built-in study.
    """
    study, output_directory = plan.study, plan.output_directory
    source = to_relative_path(study.source, output_directory) if Path(study.source).is_absolute() else study.source
    previous_settings = plan.read_stored_result(SETTINGS_FILE)
    if previous_settings and source == "study.json":
        source = previous_settings["source"]
    if previous_settings:
        previous_name = previous_settings["study"]["name"]
        previous_source = previous_settings["source"]
    else:
        previous_name = legacy_results.read_legacy_study_name(output_directory)
        previous_source = None
    has_results = any(output_directory.glob("policies/*.json")) or (output_directory / "report.html").exists()
    if previous_name is not None and has_results and not _is_same_study(plan, previous_name, previous_source, source):
        raise TurnlinkError(
            f"{output_directory} contains the results of another study, {previous_name}, which would be overwritten. "
            "Specify another output directory, with --out or Snakemake's --config out="
        )
    for path in _list_input_files(study):
        if path.is_relative_to(output_directory) and path.relative_to(output_directory).parts[0] in PUBLISHED_NAMES:
            raise TurnlinkError(
                f"the input file {path} would be overwritten by the study's results; specify another output directory"
            )
    return source


def _is_same_study(plan: ExecutionPlan, previous_name: str, previous_source: str | None, source: str) -> bool:
    """Return whether the study has the previous run's file or settings, or its name if that file no longer exists."""
    if source == previous_source or (previous_source is None and source == "study.json"):
        return True
    previous_settings = plan.read_stored_result(SETTINGS_FILE)
    if previous_settings and previous_settings["depends_on"] == plan.study_fingerprint:
        return True
    if previous_name != plan.study.name:
        return False
    if previous_source is None:
        return True
    was_file = Path(previous_source).suffix != ""
    return was_file and not (plan.output_directory / previous_source).exists()


def _list_input_files(study: Study) -> list[Path]:
    teachers = [learner.teacher for learner in study.learners.values() if learner.teacher]
    logs = [str(learner.data) for learner in study.all_learners if learner.data]
    references = [*teachers, *logs, *study.controller_references, *map(str, study.playing.values())]
    return [file for reference in references for file in resolve_reference_files(reference)]
