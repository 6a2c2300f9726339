"""The class with which `steps.py` declares a step."""

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from ..config.study import Study
from ..provenance.libraries import get_numerical_library_versions
from ..provenance.source_code import hash_source_code, hash_training_code
from .fingerprinter import StudyFingerprinter
from .jobs import Job

type InputFunction = Callable[[Study, Job], list[str]]
type FingerprintFunction = Callable[[StudyFingerprinter, Job], dict[str, Any]]


def get_wildcard_values(study: Study) -> dict[str, Collection[Any]]:
    """Return the values that each wildcard can take in `study`. The wildcard `series` is unconstrained."""
    return {
        "learner": [*study.learners, *study.tuned_baselines],
        "policy": study.policy_names,
        "repeat": range(1, study.repeats + 1),
        "method": study.rules,
        "number": max(map(study.get_exploiter_numbers, study.policy_names), key=len),
    }


@dataclass(frozen=True, kw_only=True)
class Step:
    """A step of the pipeline, from which its Snakemake rule, its jobs, their order and their cache keys are derived.

    Attributes:
        name: The name of the Snakemake rule.
        description: The text that `snakemake --list-rules` prints.
        handler: The function that runs a job, as `module:function` relative to this package. It takes a `JobContext`.
            It is named as text so that parsing the workflow does not import it.
        wildcards: The wildcards, in the order of the fields of `Job`. The step has one job for each combination of
            their values. `learner` and `policy` both fill the field `{policy}` of a path pattern.
        condition: A predicate that returns whether the study includes a job.
        requires_policy_inputs: Whether the study includes a job only if its learner's policy has inputs.
        is_on_demand: Whether the step runs only when its output is requested. It then has no cache entry.
        inputs: By role, a path pattern or a function that returns paths.
        extraction_roles: The roles of `inputs` that are empty unless rules are extracted from the job's policy.
        reads_all_results: Whether the outputs of all steps declared earlier are inputs too.
        outputs: By role, the pattern of a file that every job writes. A handler may write more files.
        output_conditions: For the output roles that only some studies have, whether a study has them.
        setting_keys: The keys of `StudyFingerprinter.settings` that determine a job's result.
        fingerprint_functions: Functions that return any other values that determine the result. The values must be
            small, JSON-serializable, free of absolute paths, and independent of the job's `repeat` and `number`.
        source_paths: The source code that determines the result, in addition to what `hash_training_code` covers.
        is_reusable: Whether its dependencies and declared inputs identify a result, so that any earlier run's can be
            restored. If false, only the latest result is reused, and only while it is up to date.
        count_episodes: A function that returns the maximum number of episodes of a job, given the test episode count of
            a repeat. None if the step opens no episode runner.
        priority: The Snakemake priority.
        is_local: Whether jobs run on the submitting host of a cluster.
    """

    name: str
    description: str
    handler: str

    wildcards: tuple[str, ...] = ()
    condition: Callable[[Study, Job], bool] = lambda study, job: True
    requires_policy_inputs: bool = False
    is_on_demand: bool = False

    inputs: Mapping[str, str | InputFunction] = field(default_factory=dict)
    extraction_roles: tuple[str, ...] = ()
    reads_all_results: bool = False
    outputs: Mapping[str, str]
    output_conditions: Mapping[str, Callable[[Study], bool]] = field(default_factory=dict)

    setting_keys: tuple[str, ...] = ()
    fingerprint_functions: tuple[FingerprintFunction, ...] = ()
    source_paths: tuple[str, ...] = ()
    is_reusable: bool = True

    count_episodes: Callable[[Study, Job, int], int] | None = None
    priority: int = 0
    is_local: bool = False

    @property
    def runs_episodes(self) -> bool:
        return self.count_episodes is not None

    @property
    def handler_module(self) -> str:
        return f"{__package__}.{self.handler.partition(':')[0]}"

    def load_handler(self) -> Callable[[Any], None]:
        module = importlib.import_module(self.handler_module)
        handler: Callable[[Any], None] = getattr(module, self.handler.partition(":")[2])
        return handler

    def list_jobs(self, study: Study, learners_with_inputs: Collection[str]) -> list[Job]:
        """Return the jobs that this step has in `study`."""
        if self.is_on_demand:
            return []
        values_by_wildcard = get_wildcard_values(study)
        if self.requires_policy_inputs:
            values_by_wildcard["learner"] = learners_with_inputs
        field_names = ["policy" if wildcard == "learner" else wildcard for wildcard in self.wildcards]
        combinations: Iterable[tuple[Any, ...]] = product(*(values_by_wildcard[name] for name in self.wildcards))
        jobs = (Job(self.name, **dict(zip(field_names, values, strict=True))) for values in combinations)
        return [job for job in jobs if self.condition(study, job)]

    def get_input_files(self, study: Study, job: Job) -> dict[str, list[str]]:
        """Return the paths of `job`'s `inputs`, by role."""
        return {
            role: [job.format_path(source)] if isinstance(source, str) else source(study, job)
            for role, source in self.inputs.items()
        }

    def get_output_patterns(self, study: Study) -> dict[str, str]:
        """Return the `outputs` that `study` has, by role."""
        return {
            role: pattern
            for role, pattern in self.outputs.items()
            if role not in self.output_conditions or self.output_conditions[role](study)
        }

    def compute_dependencies(self, fingerprinter: StudyFingerprinter, job: Job) -> dict[str, Any]:
        """Return the settings and code digests that determine the result of `job`. Input files are not included."""
        dependencies = {key: fingerprinter.settings[key] for key in self.setting_keys}
        for compute_fingerprint in self.fingerprint_functions:
            dependencies |= compute_fingerprint(fingerprinter, job)
        code_digests = [hash_training_code(), hash_source_code(*self.source_paths)]
        return dependencies | {"code": code_digests, "libraries": get_numerical_library_versions()}
