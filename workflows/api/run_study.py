"""`turnlink study`: running a whole study through Snakemake."""

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from ...bridge.errors import TurnlinkError
from ...common.extras import require_extra
from ..pipeline.slurm import detect_slurm_arguments

log = logging.getLogger(__name__)

SNAKEFILE = str(Path(__file__).parent.parent / "pipeline/study.smk")
PROFILES_DIRECTORY = Path(__file__).parent.parent / "pipeline/profiles"

_MAX_ATTEMPTS = 3  # a study restarts if its files are edited while it runs
_UNLIMITED_CORES = 100_000  # Snakemake limits each job's threads to --cores, even on a cluster
_CANCEL_TIMEOUT_SECONDS = 15  # for Snakemake to cancel its jobs, including those on a cluster
_LOCAL_EXECUTORS = ("local", "dryrun", "touch")
_RESERVED_OPTIONS = {  # the Snakemake options that turnlink sets, and what to use instead
    "config": "--set",
    "configfile": "the STUDY argument",
    "directory": "--out",
    "snakefile": "the workflow as a Snakemake module",
}


def run_study(
    study: str | Path,
    out: str | Path = "results",
    cores: int | None = None,
    overrides: Mapping[str, Any] = {},
    snakemake: Sequence[str] = (),
    slurm: bool = False,
    scheduler: str | None = None,
) -> Path:
    """Run the jobs of a study that are missing or out of date, and return the path of its report.

    Args:
        study: The path of a study file, or the name of a built-in study.
        out: The output directory.
        cores: The number of cores to use. The default is all of them, or no limit on a cluster.
        overrides: Settings that replace those of the study.
        snakemake: Extra command-line arguments for Snakemake, such as an executor's.
        slurm: Whether to submit the jobs to Slurm.
        scheduler: The address of a Dask scheduler, whose workers then run the episodes.

    Raises:
        TurnlinkError: If the study is invalid or a job fails.
    """
    from ..execution.dask_cluster.connection import acquire_lease
    from ..execution.progress_files import update_progress_directory
    from ..pipeline import relay_process
    from ..pipeline.console import read_summary
    from ..pipeline.initialization import initialize_run
    from ..pipeline.jobs import REPORT_JOB
    from ..pipeline.paths import EDIT_MARKER
    from ..pipeline.plan import ExecutionPlan
    from ..pipeline.run_request import RunRequest

    if slurm:
        require_extra("snakemake_executor_plugin_slurm", "slurm", "`slurm`")
    arguments = _build_snakemake_arguments(snakemake, cores, slurm)
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        request = RunRequest.for_current_process(study, overrides, Path(out), quiet=not snakemake)
        request = request._replace(is_on_cluster=slurm, scheduler=scheduler)
        plan = ExecutionPlan.from_request(request)
        cluster_lease = acquire_lease(plan.study, options) if (options := request.cluster_options) else None
        heartbeat_stop_event = request.start_heartbeat()
        exit_code = 0
        try:
            # Extra arguments such as --dry-run may forbid any change, so with them the workflow initializes the run.
            if snakemake or initialize_run(request, plan):
                environment = request.to_environment()
                exit_code = _run_snakemake(
                    environment, plan.output_directory, arguments, request.release_lock, request.quiet
                )
        finally:
            heartbeat_stop_event.set()
            request.release_lock()
            relay_process.wait_for_relays()
            if cluster_lease:
                cluster_lease.close()
        if not exit_code:
            break
        edit_marker = plan.output_directory / EDIT_MARKER
        is_manually_started = plan.study.simulator and plan.study.simulator.endpoint  # it has been told to stop
        if attempt == _MAX_ATTEMPTS or is_manually_started or not edit_marker.exists():
            raise TurnlinkError(
                f"the study {plan.study.name} failed with exit status {exit_code}; rerun the command to resume"
            )
        edit_marker.unlink()
        log.info("Running the study again with the changed files.")
    if REPORT_JOB not in plan.find_pending_jobs():
        update_progress_directory(plan.output_directory / "progress")
        log.info("%s", read_summary(plan.output_directory))
    return plan.output_directory / "report.html"


def _build_snakemake_arguments(extra_arguments: Sequence[str], core_count: int | None, is_slurm: bool) -> list[str]:
    """Return the profile and core count, followed by `extra_arguments`, which therefore take precedence."""
    executor = "slurm" if is_slurm else "local"
    job_count = None
    if extra_arguments:
        options = _parse_snakemake_arguments(extra_arguments)
        executor = options.executor or executor
        core_count = core_count or options.cores
        job_count = options.jobs
    default_cores = (job_count or "all") if executor in _LOCAL_EXECUTORS else _UNLIMITED_CORES
    profile_arguments = ["--profile", str(PROFILES_DIRECTORY / "slurm"), *detect_slurm_arguments()] if is_slurm else []
    return [*profile_arguments, "--cores", str(core_count or default_cores), *extra_arguments]


def _parse_snakemake_arguments(arguments: Sequence[str]) -> Any:
    """Return the options that Snakemake's `arguments` and the profiles that they name specify."""
    from snakemake.cli import get_argument_parser

    options = get_argument_parser().parse_args(list(arguments))
    for name, alternative in _RESERVED_OPTIONS.items():
        if getattr(options, name):
            raise TurnlinkError(f"Snakemake's option --{name} is set by turnlink; use {alternative} instead")
    if options.profile and "none" not in options.profile:
        # A profile's options are appended to the arguments, so they must not follow a `--`.
        options = get_argument_parser(options.profile).parse_args(list(takewhile("--".__ne__, arguments)))
    return options


def _run_snakemake(
    environment: dict[str, str],
    output_directory: Path,
    arguments: list[str],
    release_lock: Callable[[], None],
    is_quiet: bool,
) -> int:
    """Run Snakemake and return its exit status. It shares this process group, so it receives Ctrl-C and Ctrl-Z.

    If `is_quiet`, Snakemake prints no progress of its own, so a terminal shows progress bars.
    """
    from ...bridge.process.commands import to_mapped_drive_path
    from ...common.settings import read_settings
    from ..execution.progress_bars import is_interactive_terminal
    from ..pipeline.progress_display import start_with_progress_bars

    working_directory = str(to_mapped_drive_path(output_directory))  # on Windows, jobs start through cmd.exe
    command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", SNAKEFILE, "--directory", working_directory]
    command += ["--config", "study=given", "out=.", "--workflow-profile", "none"]  # Snakemake would log a profile
    default_profile = read_settings(PROFILES_DIRECTORY / "default/config.yaml")
    command += [f"--{key}" if value is True else f"--{key}={value}" for key, value in default_profile.items()]
    command += arguments
    if not _is_writable_directory(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")):
        environment = environment | {"XDG_CACHE_HOME": str(output_directory / ".snakemake/cache")}
    environment = os.environ | environment
    with (
        start_with_progress_bars(command, environment, output_directory)
        if is_quiet and is_interactive_terminal()
        else subprocess.Popen(command, env=environment)
    ) as process:
        try:
            return process.wait()
        finally:
            release_lock()  # the jobs exit when the lock is released, and then Snakemake does
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_CANCEL_TIMEOUT_SECONDS)
            finally:  # a second signal may end the wait
                process.kill()


def _is_writable_directory(directory: Path) -> bool:
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    return existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)
