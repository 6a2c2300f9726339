"""Progress messages for long runs."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

log = logging.getLogger(__name__)

BEST_POLICY_SUFFIX = ".best-so-far.json"
EVENT_FILE_NAME = "events.out.tfevents.0.turnlink"

_MIN_REPORT_SECONDS = 5.0  # no message is logged while the elapsed or the remaining time is shorter


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes, hours or days, depending on its magnitude."""
    for max_seconds, unit_seconds, unit in ((100, 1, "s"), (6000, 60, "min"), (172_800, 3600, "h")):
        if seconds < max_seconds:
            return f"{seconds / unit_seconds:.{unit == 'h':d}f} {unit}"
    return f"{seconds / 86_400:.1f} days"


class RunStatus(NamedTuple):
    """A snapshot of a run, for display. `remaining_seconds` is None until the episode rate is known."""

    label: str
    completed_count: int
    total_count: int
    remaining_seconds: float | None
    scores_text: str
    is_finished: bool = False

    def format_line(self) -> str:
        total_text = "" if self.is_finished else f" of {self.total_count:,}"
        line = f"{self.label}: {self.completed_count:,}{total_text} episodes"
        if self.remaining_seconds is not None:
            line += f", about {format_duration(self.remaining_seconds)} left"
        return f"{line}; {self.scores_text}" if self.scores_text else line


class ProgressLogger:
    """A callback that takes the number of newly finished episodes, and logs progress at growing intervals.

    `format_scores` returns the text that ends each message.
    """

    def __init__(self, label: str, total_count: int, format_scores: Callable[[], str] = str) -> None:
        self._label = label
        self._total_count = total_count
        self._format_scores = format_scores
        self._completed_count = 0
        self._first_sample: tuple[float, int] | None = None  # time and count when the first episodes finished
        self._elapsed_seconds = 0.0
        self._remaining_seconds: float | None = None
        self._next_report_seconds = _MIN_REPORT_SECONDS

    def __call__(self, episode_count: int, from_checkpoint: bool = False) -> None:
        self.add_episodes(episode_count, from_checkpoint)
        self.log_status_if_due()

    def add_episodes(self, episode_count: int, from_checkpoint: bool) -> None:
        """Count `episode_count` finished episodes, and update the estimate of the remaining time."""
        self._completed_count += episode_count
        if from_checkpoint:
            if episode_count:
                self._first_sample = self._remaining_seconds = None
            return
        now = time.monotonic()
        self._first_sample = self._first_sample or (now, self._completed_count)
        self._elapsed_seconds = elapsed_seconds = now - self._first_sample[0]
        measured_count = self._completed_count - self._first_sample[1]
        # The first episodes may include the time to import a library.
        is_rate_stable = measured_count >= 2 and (10 * measured_count >= self._total_count or elapsed_seconds > 8)
        remaining_count = self._total_count - self._completed_count
        has_estimate = is_rate_stable and remaining_count > 0
        self._remaining_seconds = remaining_count * elapsed_seconds / measured_count if has_estimate else None

    def get_status(self) -> RunStatus:
        return RunStatus(
            self._label, self._completed_count, self._total_count, self._remaining_seconds, self._format_scores()
        )

    def log_status_if_due(self) -> None:
        elapsed_seconds = self._elapsed_seconds
        if elapsed_seconds >= self._next_report_seconds and self._remaining_seconds is not None:
            if self._remaining_seconds > _MIN_REPORT_SECONDS:
                log.info("%s", self.get_status().format_line())
            self._next_report_seconds = elapsed_seconds + min(max(elapsed_seconds / 2, 2 * _MIN_REPORT_SECONDS), 300)
