"""The identifier of a job."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from ..config.study import Study, slugify


class Job(NamedTuple):
    """The identifier of a job: a step name and Snakemake wildcard values. An unused wildcard is empty or 0.

    Attributes:
        step: The name of the step.
        policy: The name of the policy or learner, not slugified.
        repeat: The 1-based number of the repeat.
        method: The name of the rule extractor, not slugified.
        number: The sequence number of an exploiter, a population member or a Pareto front member.
        series: The name of a table that a training method logged, or of a population's side.
    """

    step: str
    policy: str = ""
    repeat: int = 0
    method: str = ""
    number: int = 0
    series: str = ""

    @classmethod
    def from_wildcards(cls, step_name: str, wildcards: Mapping[str, str], study: Study) -> Self:
        """Create the job from `wildcards` as they appear in file names."""
        names_by_slug = {"": ""} | {slugify(name): name for name in (*study.policy_names, *study.rules)}
        return cls(
            step_name,
            policy=names_by_slug[wildcards.get("learner") or wildcards.get("policy", "")],
            repeat=int(wildcards.get("repeat", 0)),
            method=names_by_slug[wildcards.get("method", "")],
            number=int(wildcards.get("number", 0)),
            series=wildcards.get("series", ""),
        )

    @property
    def name(self) -> str:
        """The file name stem of the job's log, checkpoint and cache entry."""
        return "-".join(str(part) for part in (self.step, *self._get_path_fields().values()) if part)

    @property
    def learner_name(self) -> str:
        """The learner of a training job. `search_constants` has no `policy`, and trains `fixed`."""
        return self.policy or "fixed"

    def format_path(self, pattern: str) -> str:
        """Fill in the fields of the path `pattern` with this job's values."""
        return pattern.format_map(self._get_path_fields())

    def _get_path_fields(self) -> dict[str, str | int]:
        return {
            "policy": self.policy and slugify(self.policy),
            "repeat": self.repeat,
            "method": self.method and slugify(self.method),
            "number": self.number,
            "series": self.series,
        }

    def __str__(self) -> str:
        parts = (self.step.replace("_", " "), self.policy, self.method, self.number, self.series)
        label = " ".join(str(part) for part in parts if part)
        return f"{label}, repeat {self.repeat}" if self.repeat else label


DESCRIBE_JOB = Job("describe")
REPORT_JOB = Job("report")
