"""Reporting a training run as it runs: its status for the console, its progress table and its best policy so far."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ...common.storage import write_text
from ...learner.loading.policy_files import save_policy
from ...learner.policies import Policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.progress import TrainingProgress
from ...learner.training.progress_row import ProgressRow
from ..config.factories import build_objective
from ..config.study import Study
from .progress import BEST_POLICY_SUFFIX, ProgressLogger, RunStatus
from .progress_files import format_progress_table
from .squad_assignment import attach_training_metadata
from .training_plan import count_training_episodes, get_learner

log = logging.getLogger(__name__)

_UPDATE_INTERVAL_SECONDS = 1.0


class ProgressOutputs(NamedTuple):
    """The destinations of a run's progress.

    Attributes:
        write_rows: Stores all rows so far.
        best_policy_path: The file of the best policy so far. It is deleted when training finishes.
        show_status: Updates a progress bar. Without it, the status is logged as plain lines.
        policy_path: The file to which the caller will save the trained policy, if it is known.
    """

    write_rows: Callable[[Sequence[ProgressRow]], None] = lambda rows: None
    best_policy_path: Path | None = None
    show_status: Callable[[RunStatus], None] | None = None
    policy_path: Path | None = None

    @classmethod
    def for_policy_file(cls, policy_path: Path) -> ProgressOutputs:
        """Return the outputs of `turnlink train`, which are files in the directory of `policy_path`."""
        table_path = policy_path.with_suffix(".progress.csv")
        return cls(
            lambda rows: write_text(table_path, format_progress_table(rows).decode()),
            policy_path.with_suffix(BEST_POLICY_SUFFIX),
            policy_path=policy_path,
        )


def _format_score(score: float) -> str:
    return f"{score:,.0f}" if 1000 <= abs(score) < 1e12 else f"{score:.4g}"


class TrainingMonitor:
    """Passes the progress of one learner's training to `outputs`.

    Args:
        study: The study, with its episode counts resolved.
        learner_name: The name of one of the study's learners, or `fixed`.
        label: The prefix of progress messages.
        runner: The runner of the training episodes.
        outputs: The destinations of the progress.
        get_baseline_scores: Returns the mean of the objective for each baseline that is known so far, by name.
    """

    def __init__(
        self,
        study: Study,
        learner_name: str,
        label: str,
        runner: EpisodeRunner,
        outputs: ProgressOutputs,
        get_baseline_scores: Callable[[], dict[str, float]],
    ) -> None:
        self._study = study
        self._runner = runner
        self._outputs = outputs
        self._get_baseline_scores = get_baseline_scores
        objective = build_objective(study, runner.coupling.description)
        self._criterion = objective.criterion
        algorithm = get_learner(study, learner_name).method.rpartition(":")[2]  # a path would vary between machines
        self._progress = TrainingProgress(objective, study.budget, algorithm)
        self._logger = ProgressLogger(label, count_training_episodes(study), self._format_scores)
        self._next_update_time = -math.inf
        self._written_row_count = -1
        self._saved_policy: Policy | None = None

    @contextmanager
    def track_run(self) -> Iterator[TrainingProgress]:
        """Yield the tracker for the run's arenas. The files are current when the block exits, even by Ctrl-C."""
        self._delete_best_policy()
        self._runner.on_progress = self._count_episodes
        self._progress.on_row_added = self._handle_new_row
        try:
            yield self._progress
        except KeyboardInterrupt, SystemExit:
            self._progress.on_row_added = lambda: None
            self._write_rows()
            self._progress.finish_run()  # adds the last candidates, in a row that is not written
            self._save_best_policy()
            raise
        self._progress.finish_run()
        self._write_rows()
        self._delete_best_policy()
        status = self._logger.get_status()._replace(remaining_seconds=None, is_finished=True)
        if self._outputs.show_status:
            self._outputs.show_status(status)
        log.info("%s", status.format_line())

    def _count_episodes(self, episode_count: int, from_checkpoint: bool) -> None:
        self._logger.add_episodes(episode_count, from_checkpoint)
        if not self._outputs.show_status:
            self._logger.log_status_if_due()
        self._update_outputs_if_due()

    def _handle_new_row(self) -> None:
        if len(self._progress.rows) == 1:
            self._next_update_time = -math.inf
        self._update_outputs_if_due()

    def _update_outputs_if_due(self) -> None:
        if time.monotonic() < self._next_update_time:
            return
        self._save_best_policy()
        self._write_rows()
        if self._outputs.show_status:
            self._outputs.show_status(self._logger.get_status())
        self._next_update_time = time.monotonic() + _UPDATE_INTERVAL_SECONDS

    def _write_rows(self) -> None:
        if len(rows := self._progress.rows) != self._written_row_count:
            self._outputs.write_rows(rows)
            self._written_row_count = len(rows)

    def _save_best_policy(self) -> None:
        policy, path = self._progress.best_policy, self._outputs.best_policy_path
        if path is None or policy is None or policy is self._saved_policy:
            return
        try:
            save_policy(attach_training_metadata(policy, self._study, self._runner), path)
        except Exception as error:
            # A user's method may play a policy that cannot be serialized. Only its result has to be serializable.
            log.debug("cannot save the best policy so far to %s: %s", path, error)
        self._saved_policy = policy

    def _delete_best_policy(self) -> None:
        if self._outputs.best_policy_path:
            self._outputs.best_policy_path.unlink(missing_ok=True)

    def _format_scores(self) -> str:
        """Format the latest and best scores, and that of the best known baseline or else of the first row."""
        rows = self._progress.rows
        parts = []
        baseline_scores = self._get_baseline_scores()
        if rows:
            parts = [f"{self._criterion.outcome} {_format_score(rows[-1].score)}"]
            parts.append(f"best {_format_score(rows[-1].best_score)}")
            baseline_scores = baseline_scores or {"first episodes": rows[0].score}
        if baseline_scores:
            name = max(baseline_scores, key=lambda name: self._criterion.sign * baseline_scores[name])
            parts.append(f"baseline {_format_score(baseline_scores[name])} ({name})")
        return ", ".join(parts)
