"""The jobs of a study, derived from the step declarations, and which of them are out of date."""

from collections.abc import Iterable
from functools import cache, cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Self

from ...bridge.protocol.description import Description
from .. import result_paths
from ..config.cases import count_test_episodes
from ..config.factories import create_training_method
from ..config.loader import read_study
from ..config.study import WORK_DIRECTORY, Study
from ..config.validation import validate_study
from ..execution.launcher import read_concurrency_result
from ..provenance.fingerprints import hash_json
from ..provenance.simulator_outputs import SimulatorSources
from ..provenance.user_code import find_changed_sources
from .fingerprinter import StudyFingerprinter
from .job_cache import JobCache, JobCacheEntry, read_job_result
from .jobs import DESCRIBE_JOB, REPORT_JOB, Job
from .run_request import RunRequest
from .steps import STEPS, STEPS_BY_NAME

SETTINGS_FILE = f"{WORK_DIRECTORY}/settings.json"
COST_FILE = f"{WORK_DIRECTORY}/cost.json"
CONCURRENCY_FILE = f"{WORK_DIRECTORY}/concurrency.json"
SUMMARY_FILE = f"{WORK_DIRECTORY}/answer.txt"


class ExecutionPlan:
    """The job graph of a study and its state in an output directory. It never writes to that directory."""

    def __init__(self, study: Study, output_directory: Path) -> None:
        self.study = study
        self.output_directory = output_directory
        self.job_cache = JobCache(output_directory)
        fingerprinter = StudyFingerprinter(study)
        self._get_dependencies = cache(lambda job: STEPS_BY_NAME[job.step].compute_dependencies(fingerprinter, job))

    @classmethod
    def from_request(cls, request: RunRequest) -> Self:
        plan = cls(read_study(request.study, request.overrides, Path(request.cwd)), Path(request.output_directory))
        if request.learners_with_inputs is not None:
            plan.learners_with_inputs = request.learners_with_inputs
        return plan

    @cached_property
    def learners_with_inputs(self) -> list[str]:
        """The learners whose policies have inputs, and from which rules can therefore be extracted.

        Computing this validates the study and imports its methods, which is slow. The previous run's value is reused
        if the settings and the code are unchanged.
        """
        previous_settings = self.read_stored_result(SETTINGS_FILE)
        if (
            previous_settings
            and previous_settings["study"] == self.study.dump_settings()
            and previous_settings["depends_on"] == self.study_fingerprint
        ):
            return list(previous_settings["sensing"])
        validate_study(self.study)
        return [name for name, learner in self.study.learners.items() if create_training_method(learner).uses_inputs]

    @property
    def study_fingerprint(self) -> dict[str, Any]:
        """A value that changes with any setting or code that affects a result."""
        return self.get_dependencies(REPORT_JOB)

    def get_dependencies(self, job: Job) -> dict[str, Any]:
        """Return the settings and code digests that determine the result of `job`. Input files are not included."""
        return self._get_dependencies(job._replace(repeat=0, number=0))

    def hash_dependencies(self, job: Job) -> str:
        return hash_json(self.get_dependencies(job))

    @cached_property
    def output_files_by_job(self) -> dict[Job, list[str]]:
        """The declared outputs of every job of the study, in the order of `STEPS`."""
        jobs = (job for step in STEPS for job in step.list_jobs(self.study, self.learners_with_inputs))
        return {job: list(chain(*self.get_output_files(job).values())) for job in jobs}

    @cached_property
    def jobs(self) -> list[Job]:
        """The jobs of the study in topological order: each follows the jobs that write its inputs."""
        return self._sort_with_ancestors(self.output_files_by_job)

    def list_ancestors(self, job: Job) -> list[Job]:
        """Return the jobs on whose results `job` depends, in topological order."""
        return self._sort_with_ancestors([job])[:-1]

    def _sort_with_ancestors(self, jobs: Iterable[Job]) -> list[Job]:
        producers = {name: job for job, names in self.output_files_by_job.items() for name in names}
        sorted_jobs: dict[Job, None] = {}

        def visit_job(job: Job) -> None:
            if job not in sorted_jobs:
                for name in chain(*self.get_input_files(job).values()):
                    visit_job(producers[name])
                sorted_jobs[job] = None

        for job in jobs:
            visit_job(job)
        return list(sorted_jobs)

    def get_input_files(self, job: Job) -> dict[str, list[str]]:
        """Return the declared inputs of `job` by role, relative to the output directory."""
        step = STEPS_BY_NAME[job.step]
        files_by_role = step.get_input_files(self.study, job)
        if step.extraction_roles and job.policy not in self.learners_with_inputs:
            files_by_role |= {role: [] for role in step.extraction_roles}
        if step.reads_all_results:
            earlier_jobs = takewhile(lambda other_job: other_job.step != job.step, self.output_files_by_job)
            files_by_role["results"] = [name for other in earlier_jobs for name in self.output_files_by_job[other]]
        return files_by_role

    def get_output_files(self, job: Job) -> dict[str, list[str]]:
        """Return the declared outputs of `job` by role, relative to the output directory."""
        patterns = STEPS_BY_NAME[job.step].get_output_patterns(self.study)
        return {role: [job.format_path(pattern)] for role, pattern in patterns.items()}

    def find_pending_jobs(self, jobs: list[Job] | None = None) -> list[Job]:
        """Return those of `jobs`, by default all, whose results are missing or out of date, in topological order."""
        jobs = self.jobs if jobs is None else jobs
        return self.job_cache.find_pending_jobs(jobs, self.hash_dependencies, self.find_changed_sources)

    def is_forced(self, job: Job, request: RunRequest) -> bool:
        """Return whether `request` demands that `job` runs even if its result is up to date."""
        return not {job.step, *chain(*self.get_output_files(job).values())}.isdisjoint(request.forced_targets)

    def find_changed_sources(self, job: Job, entry: JobCacheEntry) -> list[str]:
        """Return the names of the sources that have changed since the run of `job` that `entry` records."""
        if job != DESCRIBE_JOB or not self.study.simulator:
            return find_changed_sources(entry.source_digests, self.study.folder)
        is_seeded = (self.read_stored_result(result_paths.SIMULATOR) or {}).get("follows_seed", False)
        return SimulatorSources(self.study).find_changed_names(entry.source_digests, is_seeded)

    def list_changed_sources(self, jobs: Iterable[Job]) -> list[str]:
        """Return the names of the sources that have changed since the latest runs of `jobs`."""
        entries = ((job, self.job_cache.get_latest_entry(job)) for job in jobs)
        return [name for job, entry in entries if entry for name in self.find_changed_sources(job, entry)]

    def read_stored_result(self, name: str) -> dict[str, Any] | None:
        """Read the result file `name` in the output directory, or return None if it does not exist."""
        path = self.output_directory / name
        return read_job_result(path) if path.exists() else None

    def count_max_episodes(self, jobs: list[Job], simulator_info: dict[str, Any] | None) -> int:
        """Return the maximum number of episodes that `jobs` run. `simulator_info` is the result of `describe`."""
        study = self.study
        test_episode_count = study.test_episodes
        if simulator_info:
            study = study.resolve_episode_counts(simulator_info["decisions"])
            test_episode_count = count_test_episodes(study, Description.from_dict(simulator_info["description"]))
        return sum(
            count_episodes(study, job, test_episode_count)
            for job in jobs
            if (count_episodes := STEPS_BY_NAME[job.step].count_episodes)
        )

    @property
    def worker_count(self) -> int:
        """The number of simulator processes of one job."""
        if not self.study.simulator:
            return 1
        concurrency = read_concurrency_result(self.study, self.output_directory / CONCURRENCY_FILE)
        return 1 if concurrency and concurrency.conflict else self.study.simulator.workers
