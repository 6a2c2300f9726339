"""The translation of step declarations into the directives of Snakemake rules."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import ancient
from snakemake.utils import update_config

from ...bridge.errors import TurnlinkError
from ...bridge.process.commands import format_shell_command
from ...common.process import configure_console_logging
from ...common.settings import parse_override_value
from ...common.storage import to_relative_path
from .. import result_paths
from ..config.loader import read_study_settings
from ..config.study import Study, slugify
from ..execution.dask_cluster.connection import acquire_lease
from . import resources, scheduling
from .console import ConsoleReporter
from .initialization import initialize_run_once
from .jobs import Job
from .paths import LOG_DIRECTORY, RUN_MARKER, SETTINGS_STAMP
from .plan import CONCURRENCY_FILE, COST_FILE, SETTINGS_FILE, ExecutionPlan
from .run_request import RunRequest
from .step_definition import Step, get_wildcard_values
from .steps import STEPS

DEFAULT_STUDY = "assault"
JOB_MODULE = "turnlink.workflows.pipeline.run_job"
SIMULATOR_RESOURCE = "turnlink_simulator"
"""The Snakemake resource that limits how many jobs use an external simulator at once."""
_SIMULATOR_UNITS = 10_000  # the amount of that resource, which the jobs that may run at once divide among themselves


class _WorkflowConfig(Study):
    """The types of a main workflow's config keys: a study's settings, its file, output directory and scheduler."""

    study: str
    out: str
    scheduler: str


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Print a `TurnlinkError` and exit, because Snakemake would add a traceback."""
    try:
        yield
    except TurnlinkError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


@_exit_on_error()
def read_config(configfiles: Sequence[str | Path], config_arguments: Sequence[str]) -> dict[str, Any]:
    """Build a module's config for a main workflow: the last --configfile is the study, and --config overrides it.

    Both are parsed again, because Snakemake's own config has lost their text: it reads `on` as True and `010` as 8.

    Args:
        configfiles: The files of --configfile.
        config_arguments: The KEY=VALUE arguments of --config. A mapping is merged into that of the files.
    """
    layers = [read_study_settings(Path(file), str(file), _WorkflowConfig) for file in configfiles]
    for argument in config_arguments:
        key, _, text = argument.partition("=")
        layers.append({key.lower(): parse_override_value(key, text, f"--config {argument}", _WorkflowConfig)})
    config: dict[str, Any] = {}
    for layer in layers:
        update_config(config, layer)
    if configfiles and "study" not in config:
        del layers[len(configfiles) - 1]  # the study's own settings are not overrides
    overrides = {key: value for key, value in config.items() if any(key in layer for layer in layers)}
    study = overrides.pop("study", str(configfiles[-1]) if configfiles else DEFAULT_STUDY)
    scheduler = overrides.pop("scheduler", None)
    return {"study": study, "out": overrides.pop("out", None) or "results", "scheduler": scheduler, "set": overrides}


class SnakemakeAdapter:
    """An adapter that converts a study's steps to the values of the Snakemake directives in study.smk.

    Parsing the workflow writes no result and starts no process.

    Args:
        config: The module's config.
        workflow: Snakemake's `Workflow`.
    """

    def __init__(self, config: Mapping[str, Any], workflow: Any) -> None:
        self._workflow = workflow
        for log_path in workflow.logger_manager.get_logfile():
            Path(log_path).chmod(0o600)  # Snakemake logs its command line, which may include values of `env`
        workflow.register_resource(SIMULATOR_RESOURCE, _SIMULATOR_UNITS)
        self._output_directory = Path(str(config.get("out", "results")))
        self._prefix = "" if self._output_directory == Path() else f"{self._output_directory.as_posix()}/"
        request = RunRequest.from_environment(self._output_directory)
        request = request or RunRequest.for_current_process(
            config["study"], config.get("set", {}), self._output_directory
        )._replace(scheduler=config.get("scheduler"))
        with _exit_on_error():
            self._plan = ExecutionPlan.from_request(request)
            learners_with_inputs = self._plan.learners_with_inputs
        self._request = request._replace(learners_with_inputs=learners_with_inputs)
        os.environ.update(self._request.to_environment())
        self._study = self._plan.study
        self._pool_decisions: dict[tuple[int, ...], bool] = {}
        self.console = ConsoleReporter(request, self._plan)
        if request.quiet:
            logging.getLogger("snakemake.logging").addFilter(self.console.filter_log_record)

    def start_fork_server(self) -> None:
        from .fork_server import start_fork_server

        start_fork_server(preload_extraction=bool(self._plan.learners_with_inputs and self._study.rules))

    def get_wildcard_constraints(self) -> dict[str, str]:
        """Return, for each wildcard, a regular expression that matches exactly its values in the study."""
        return {
            wildcard: "|".join(re.escape(slugify(str(value))) for value in values) or "(?!)"
            for wildcard, values in get_wildcard_values(self._study).items()
        }

    def to_file_pattern(self, path: str, step: Step | None = None) -> str:
        """Convert `path`, which is relative to the output directory, to a Snakemake file pattern for `step`."""
        if step and "learner" in step.wildcards:
            path = path.replace("{policy}", "{learner}")
        return self._prefix.replace("{", "{{").replace("}", "}}") + path

    def get_inputs(self, step: Step) -> dict[str, Any]:
        """Return the patterns and input functions of the `input` directive, by role."""

        def get_settings_file(wildcards: Any) -> Any:
            # Snakemake's metadata is lost when a directory is copied, so the job cache decides what is out of date.
            path = self._prefix + SETTINGS_STAMP
            return path if self._create_job(step, wildcards) in self._pending_jobs else ancient(path)

        def create_input_function(role: str) -> Callable[[Any], list[str]]:
            return lambda wildcards: [
                self._prefix + name for name in self._plan.get_input_files(self._create_job(step, wildcards))[role]
            ]

        inputs: dict[str, Any] = {"settings": get_settings_file}
        for role, source in step.inputs.items():
            inputs[role] = (
                self.to_file_pattern(source, step) if isinstance(source, str) else create_input_function(role)
            )
        if step.reads_all_results:
            inputs["results"] = create_input_function("results")
        return inputs

    def get_outputs(self, step: Step) -> dict[str, str]:
        return {role: self.to_file_pattern(path, step) for role, path in step.get_output_patterns(self._study).items()}

    def get_log_pattern(self, step: Step) -> str:
        """Return the pattern of the log file, whose stem equals `Job.name`."""
        stem = "-".join([step.name, *(f"{{{wildcard}}}" for wildcard in step.wildcards)])
        return self.to_file_pattern(f"{LOG_DIRECTORY}/{stem}.log")

    def create_threads_function(self, step: Step) -> Callable[[Any], int]:
        """Return the `threads` function. Snakemake calls it again when a job is ready, and so after `describe`."""

        def get_thread_count(wildcards: Any) -> int:
            simulator = self._study.simulator
            if simulator is None or not step.runs_episodes:  # a built-in simulator shares its learner's core
                return 1
            if self._request.scheduler:
                return int(self._is_on_cluster)
            return 0 if self._is_pool_shared() else simulator.workers  # a job mostly waits for the pool

        return get_thread_count

    def _is_pool_shared(self) -> bool:
        """Return whether jobs share the pool. The answer changes only when a probe has written its file."""
        paths = (self._plan.output_directory / name for name in (result_paths.SIMULATOR, COST_FILE, CONCURRENCY_FILE))
        probe_times = tuple(path.stat().st_mtime_ns if path.exists() else 0 for path in paths)
        if probe_times not in self._pool_decisions:
            self._pool_decisions[probe_times] = scheduling.is_pool_shared(self._plan)
        return self._pool_decisions[probe_times] and not self._is_on_cluster

    @property
    def _is_on_cluster(self) -> bool:
        return bool(self._request.is_on_cluster or self._workflow.non_local_exec)

    def get_resources(self, step: Step) -> Mapping[str, Callable[[Any, int], int]]:
        """Return the values and functions of the `resources` directive."""

        def get_memory_mb(wildcards: Any, attempt: int) -> int:
            return resources.estimate_memory_mb(self._plan, self._create_job(step, wildcards), attempt)

        def get_runtime_minutes(wildcards: Any, attempt: int) -> int:
            return resources.estimate_runtime_minutes(self._plan, self._create_job(step, wildcards), attempt)

        def get_simulator_units(wildcards: Any, attempt: int) -> int:
            uses_dask = bool(self._request.scheduler)
            if step.name in ("describe", "compare") or not (uses_dask or self._is_pool_shared()):
                return _SIMULATOR_UNITS
            job_count = scheduling.count_concurrent_jobs(self._study, self._workflow.cores, uses_dask)
            return 0 if step.is_local else _SIMULATOR_UNITS // job_count

        # A job waits for the simulator in Snakemake's queue, where neither `deadline` nor a time limit applies. The
        # steps that sample cases wait there too, or training could take the simulator before the baselines' tests.
        uses_simulator = step.runs_episodes or step.name in ("describe", "compare", "training_cases", "test_cases")
        simulator_resources = (
            {SIMULATOR_RESOURCE: get_simulator_units} if self._study.simulator and uses_simulator else {}
        )
        if step.is_local:
            return simulator_resources
        return {"mem_mb": get_memory_mb, "runtime": get_runtime_minutes, **simulator_resources}

    def create_command_function(self, step_name: str) -> Callable[[Any, Any], str]:
        """Return a parameter function for a job's shell command, without the final argument, the log path."""

        # Snakemake does not track a parameter whose function takes `output`, so another Python path reruns nothing.
        def format_command(wildcards: Any, output: Any) -> str:
            assignments = [f"{name}={value}" for name, value in wildcards.items()]
            arguments = [str(self._output_directory), step_name, *assignments]
            command = format_shell_command([sys.executable, "-P", "-m", JOB_MODULE, *arguments])
            # Ctrl-C during interpreter startup would print a traceback. The job restores the handler afterwards.
            return command if sys.platform == "win32" else f"trap '' INT; {command}"

        return format_command

    def create_priority_function(self, step: Step) -> Callable[[Any], int]:
        return lambda wildcards: scheduling.get_job_priority(self._study, self._create_job(step, wildcards))

    def create_dependency_function(self, step: Step) -> Callable[[Any], dict[str, Any]]:
        return lambda wildcards: self._plan.get_dependencies(self._create_job(step, wildcards))

    def get_run_marker(self, wildcards: Any) -> list[str]:
        """Return the run marker's path if jobs or a simulator probe are pending. This is an input function."""
        return [self._prefix + RUN_MARKER] if self._has_work else []

    def get_run_token(self, wildcards: Any) -> str:
        """Return the token of the latest run with pending jobs or a simulator probe, which may be the current run."""
        previous_settings = self._plan.read_stored_result(SETTINGS_FILE)
        return self._request.token if self._has_work or not previous_settings else str(previous_settings["run"])

    @cached_property
    def _pending_jobs(self) -> set[Job]:
        """The jobs that are out of date or forced. Snakemake evaluates this only if a target depends on the study."""
        workflow = self._workflow
        if workflow.is_main_process:
            self._request = self._request._replace(
                forced_targets=self._list_forced_targets(), is_on_cluster=self._is_on_cluster
            )
            os.environ.update(self._request.to_environment())
            if workflow.executor_plugin and not (workflow.dryrun or workflow.touch):
                self._prepare_execution()
        plan = self._plan
        jobs = {*plan.find_pending_jobs(), *(job for job in plan.jobs if plan.is_forced(job, self._request))}
        # If the rule `settings` runs, Snakemake follows only the inputs that are not ancient, and ignores forced jobs.
        # If it does not run, Snakemake sees no reason to run a job unless that job is forced.
        workflow.dag.forcefiles.update(self._prefix + name for job in jobs for name in plan.output_files_by_job[job])
        return jobs

    def _prepare_execution(self) -> None:
        if self._request.pid == os.getpid():
            self._request.start_heartbeat()
            if cluster_options := self._request.cluster_options:
                with _exit_on_error():
                    self._cluster_lease = acquire_lease(self._study, cluster_options)  # held until this process exits
        if self._study.simulator:  # its probe episodes decide which jobs Snakemake has to plan
            configure_console_logging()
            with _exit_on_error():
                initialize_run_once(self._request)

    def _list_forced_targets(self) -> list[str]:
        """Return the steps and output files that --force, --forcerun or --forceall select."""
        settings = self._workflow.dag_settings
        # A user's workflow may rename the rules, so they are identified by their log files.
        log_prefix = self.to_file_pattern(f"{LOG_DIRECTORY}/")
        log_patterns = (str(pattern) for rule in self._workflow.dag.forcerules for pattern in rule.log)
        step_names = {re.split(r"[-.]", pattern.removeprefix(log_prefix))[0] for pattern in log_patterns}
        targets = [*settings.forcerun, *(settings.targets if settings.forcetargets else ())]
        return [
            *(step.name for step in STEPS if step.name in step_names),
            *(to_relative_path(target, self._output_directory) for target in targets),
        ]

    @property
    def _has_work(self) -> bool:
        """Whether jobs are pending, or an external simulator has to be probed for changes."""
        return bool(self._pending_jobs or self._study.simulator)

    def _create_job(self, step: Step, wildcards: Any) -> Job:
        return Job.from_wildcards(step.name, dict(wildcards.items()), self._study)
