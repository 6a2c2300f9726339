"""The progress of a training job: its files in progress/, and the baselines' scores that it is shown with."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np

from ...common.storage import write_text
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.criterion import evaluate_outcome
from ...learner.training.progress import TrainingProgress
from ...learner.training.progress_row import ProgressRow
from .. import result_paths
from ..config.factories import build_objective
from ..execution.progress import RunStatus
from ..execution.progress_files import format_progress_table, read_progress_table, write_event_file
from ..execution.training_monitor import ProgressOutputs, TrainingMonitor
from . import paths
from .job_cache import read_job_result
from .job_context import JobContext
from .jobs import Job
from .progress_display import STATUS_DIRECTORY_VARIABLE


@contextmanager
def track_training_job(context: JobContext, runner: EpisodeRunner) -> Iterator[TrainingProgress]:
    """Yield the tracker of the job's training run, and add its final table to the job's outputs."""
    job = context.job._replace(policy=context.job.learner_name)
    table_name = job.format_path(paths.PROGRESS_TABLE)

    def write_rows(rows: Sequence[ProgressRow]) -> None:
        context.plan.job_cache.publish_file(table_name, format_progress_table(rows))
        write_event_file(context.output_directory / job.format_path(paths.PROGRESS_EVENTS), rows)

    status_directory = os.environ.get(STATUS_DIRECTORY_VARIABLE)
    outputs = ProgressOutputs(
        write_rows,
        context.output_directory / job.format_path(paths.BEST_POLICY_SO_FAR),
        partial(_write_status, Path(status_directory, f"{context.job.name}.json")) if status_directory else None,
    )
    get_baseline_scores = _BaselineScores(context).read_scores
    monitor = TrainingMonitor(context.study, job.policy, str(context.job), runner, outputs, get_baseline_scores)
    with monitor.track_run() as progress:
        yield progress
    context.write_file(table_name, format_progress_table(progress.rows))


def _write_status(path: Path, status: RunStatus) -> None:
    write_text(path, json.dumps(status))


class _BaselineScores:
    """Reads the baselines' scores from other jobs' results. They are only displayed, and so are not inputs."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._plan = context.plan
        self._outcome_name = build_objective(context.study, context.description).outcome
        self._read_cached_score = cache(lambda job, entry_text: self._read_score(job))

    def read_scores(self) -> dict[str, float]:
        """Return the score of each baseline that has an up-to-date result in this repeat, or else in the first."""
        study = self._context.study
        scores = {}
        for name in [] if study.opponent else (*study.baselines, *study.tuned_baselines, "fixed", "untuned"):
            for job in self._iter_source_jobs(name):
                entry = self._plan.job_cache.get_latest_entry(job)
                if entry and (score := self._read_cached_score(job, repr(entry))) is not None:
                    scores[name] = score
                    break
        return scores

    def _iter_source_jobs(self, baseline_name: str) -> Iterator[Job]:
        for repeat in dict.fromkeys([self._context.job.repeat, 1]):
            yield Job("evaluate", baseline_name, repeat)
            yield (
                Job("search_constants", "", repeat) if baseline_name == "fixed" else Job("train", baseline_name, repeat)
            )

    def _read_score(self, job: Job) -> float | None:
        """Return the test mean of an `evaluate` job or the last score of a training job. None if it is out of date."""
        plan = self._plan
        if job not in plan.output_files_by_job or plan.find_pending_jobs([*plan.list_ancestors(job), job]):
            return None
        if job.step != "evaluate":
            table_name = job._replace(policy=job.learner_name).format_path(paths.PROGRESS_TABLE)
            rows = read_progress_table(plan.output_directory / table_name)
            return rows[-1].score if rows else None
        stored_outcomes = read_job_result(plan.output_directory / job.format_path(result_paths.EVALUATION))["outcomes"]
        outcomes = {name: np.array(values, np.float64) for name, values in stored_outcomes.items()}
        with np.errstate(invalid="ignore"):  # infinities of both signs have no mean
            return float(evaluate_outcome(outcomes, self._outcome_name).mean())
