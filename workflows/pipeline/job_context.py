"""The interface through which a step's handler reads its inputs, writes its outputs and runs episodes."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.protocol.description import Description
from ...common.storage import to_json
from ...learner.trajectories.schedule import CaseTable, Schedule
from .. import result_paths
from ..config.sides import build_two_sided_study
from ..config.study import INTERNAL_DIRECTORY, Study
from ..execution.connection import CheckpointOptions, SimulatorConnectionOptions, open_episode_runner
from ..provenance.fingerprints import hash_file
from ..provenance.user_code import UserCodeTracker
from ..tables import convert_columns_to_arrays
from .job_cache import read_job_result
from .jobs import Job
from .paths import CHECKPOINT_DIRECTORY, EDIT_MARKER
from .plan import ExecutionPlan
from .steps import STEPS_BY_NAME

if TYPE_CHECKING:
    from ...learner.policies import Policy
    from ...learner.rollout.episode_runner import EpisodeRunner


class JobContext:
    """The state of one running job. File names are relative to the output directory.

    Attributes:
        files_by_role: The file names of the declared inputs and outputs, by their role (key) in the `Step`.
        input_digests: The digest of each file that the job has read, by name.
        output_digests: The digest of each file that the job has written, by name.
        source_digests: The digest of each of the job's sources, as in `JobCacheEntry`.
        user_code_tracker: The record of the files that user code reads while the handler runs.
        on_simulator_started: Called each time `open_episode_runner` has connected to its simulator.
    """

    def __init__(self, plan: ExecutionPlan, job: Job, connection_options: SimulatorConnectionOptions) -> None:
        self.plan = plan
        self.job = job
        self.step = STEPS_BY_NAME[job.step]
        self.output_directory = plan.output_directory
        self.connection_options = connection_options
        self.checkpoint_path = self.output_directory / CHECKPOINT_DIRECTORY / job.name
        self.on_simulator_started: Callable[[], None] = lambda: None
        self.input_digests: dict[str, str] = {}
        self.output_digests: dict[str, str] = {}
        self.source_digests: dict[str, str] = {}
        self.user_code_tracker = UserCodeTracker(plan.study)
        input_files = plan.get_input_files(job)
        self.files_by_role = input_files | plan.get_output_files(job)
        for names in input_files.values():
            for name in names:
                self.register_input(name)

    def get_file_name(self, file_role: str) -> str:
        """Return the name of the only input or output file with the key `file_role`."""
        (name,) = self.files_by_role[file_role]
        return name

    def register_input(self, name: str) -> Path:
        """Record the digest of the file `name`, which the job is about to read, and return its path."""
        path = self.output_directory / name
        if name not in self.input_digests:
            self.input_digests[name] = hash_file(path)
        return path

    def check_inputs_current(self, edited_names: Sequence[str] = ()) -> None:
        """Raise TurnlinkError if there are `edited_names`, or if any result that the job builds on is out of date."""
        pending_jobs = self.plan.find_pending_jobs(self.plan.list_ancestors(self.job))
        if edited_names or pending_jobs:
            (self.output_directory / EDIT_MARKER).touch()
            causes = [*edited_names, *self.plan.list_changed_sources(pending_jobs)]
            cause = causes[0] if causes else f"an input of the job {pending_jobs[0]}"
            raise TurnlinkError(
                f"{cause} changed while the study ran, so its results would mix two versions; run the study again"
            )

    def read_result(self, file_role: str) -> dict[str, Any]:
        return read_job_result(self.output_directory / self.get_file_name(file_role))

    def write_file(self, name: str, content: str | bytes) -> None:
        """Store `content` in the job cache. The file `name` is replaced only after the whole job has succeeded."""
        data = content.encode() if isinstance(content, str) else content
        self.output_digests[name] = self.plan.job_cache.store_blob(data)

    def write_result(self, file_role: str, result: dict[str, Any]) -> None:
        self.write_file(self.get_file_name(file_role), to_json("results", {"result": result}))

    def write_policy(self, name: str, policy: Policy) -> None:
        from ...learner.policies.serialization import serialize_policy

        self.write_file(name, to_json("policy", serialize_policy(policy), indent=1))

    def write_arrays(self, file_role: str, save_arrays: Callable[[Path], None]) -> None:
        """Write the `.npz` sidecar file of the output `file_role`, by calling `save_arrays` with a temporary path."""
        self.write_named_arrays(result_paths.get_arrays_path(self.get_file_name(file_role)), save_arrays)

    def write_named_arrays(self, name: str, save_arrays: Callable[[Path], None]) -> None:
        """Write the `.npz` file `name`, by calling `save_arrays` with a temporary path."""
        with tempfile.TemporaryDirectory(dir=self.output_directory / INTERNAL_DIRECTORY) as temporary_directory:
            temporary_path = Path(temporary_directory, "saved.npz")
            save_arrays(temporary_path)
            self.write_file(name, temporary_path.read_bytes())

    @cached_property
    def simulator_info(self) -> dict[str, Any]:
        """The result of the step `describe`."""
        return read_job_result(self.register_input(result_paths.SIMULATOR))

    @property
    def episode_dependencies(self) -> list[Any]:
        """The values that invalidate the job's stored episodes. A larger `budget` or `test_episodes` does not."""
        policy_digests = [self.input_digests[name] for name in self.plan.get_input_files(self.job).get("policy", [])]
        settings = self.plan.get_dependencies(self.job) | {"budget": None}
        return [self.simulator_info["identity"], settings, policy_digests]

    @cached_property
    def study(self) -> Study:
        """The study, with its automatic episode counts resolved."""
        return self.plan.study.resolve_episode_counts(self.simulator_info["decisions"])

    @cached_property
    def description(self) -> Description:
        return Description.from_dict(self.simulator_info["description"])

    def load_input_policy(self, file_role: str) -> Policy:
        from ...learner.loading.policy_files import load_policy

        return load_policy(self.output_directory / self.get_file_name(file_role))

    def load_teachers(self) -> list[Policy]:
        """Load the teacher's policy at the end of each phase of its training. The list is empty without a teacher."""
        from ...learner.loading.policy_files import load_policy
        from ..execution.training import read_phase_policies

        if not self.files_by_role.get("teacher"):
            return []
        policy_path, history_path = (self.output_directory / name for name in self.files_by_role["teacher"])
        return read_phase_policies(read_job_result(history_path), load_policy(policy_path))

    def load_evaluated_policy(self, runner: EpisodeRunner) -> Policy:
        """Load the policy `job.policy`: from the input `policy` if it was trained, and from the study otherwise."""
        from ..execution.baselines import load_untrained_baselines

        if self.files_by_role["policy"]:
            return self.load_input_policy("policy")
        return load_untrained_baselines(self.study, runner.coupling.description)[self.job.policy]

    def load_test_schedule(self) -> Schedule:
        stored_schedule = self.read_result("tests")
        return Schedule(
            np.array(stored_schedule["seeds"], np.int32), convert_columns_to_arrays(stored_schedule["factors"])
        )

    def load_stage_cases(self) -> list[tuple[CaseTable, CaseTable]]:
        """Load the training and validation cases of each stage."""

        def to_case_table(stored_cases: dict[str, Any]) -> CaseTable:
            return CaseTable(stored_cases["size"], convert_columns_to_arrays(stored_cases["factors"]))

        stages = self.read_result("cases")["stages"]
        return [(to_case_table(training), to_case_table(validation)) for training, validation in stages]

    @contextmanager
    def open_episode_runner(self, include_opponent: bool = False) -> Iterator[EpisodeRunner]:
        """Connect to the simulator, with a checkpoint.

        With `include_opponent`, the squads of the study's opponent are controlled too.
        """
        study = build_two_sided_study(self.study) if include_opponent else self.study
        episode_count = self.plan.count_max_episodes([self.job], self.simulator_info)
        checkpoint_options = CheckpointOptions(self.checkpoint_path, self.episode_dependencies)
        with open_episode_runner(
            study, str(self.job), episode_count, checkpoint_options, self.connection_options, self.user_code_tracker
        ) as runner:
            self.on_simulator_started()
            if study.simulator and (differences := runner.coupling.description.find_differing_keys(self.description)):
                raise TurnlinkError(f"the simulator's {differences[0]} changed during the run; rerun the study")
            if not self.simulator_info["follows_seed"]:
                runner.failure_handler.is_deterministic = False
            yield runner


def get_failure_counts(runner: EpisodeRunner) -> dict[str, int]:
    """Return the numbers of retried and failed episodes, under the result keys `retried` and `failed`."""
    return {"retried": runner.failure_handler.retried_count, "failed": runner.failure_handler.failed_count}
