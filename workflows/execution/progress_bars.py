"""Progress bars for training runs, on a terminal. Importing this module does not import rich."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .progress import RunStatus, format_duration

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.live import Live

_MAX_BAR_WIDTH = 30


def is_interactive_terminal() -> bool:
    """Return whether standard error is a terminal that can redraw lines."""
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


class ProgressBars:
    """A bar and a line of scores for each unfinished run. Create it with `open_progress_bars`."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._statuses: dict[str, RunStatus] = {}

    def show_status(self, status: RunStatus) -> None:
        """Add or update the bar with the label of `status`, or remove it if the run has finished."""
        if self._statuses.get(status.label) != status:
            self._statuses[status.label] = status
            self._live.update(self._render_bars(self._live.console), refresh=True)

    def print_line(self, line: str) -> None:
        """Print `line` above the bars."""
        self._live.console.out(line, highlight=False)

    def _render_bars(self, console: Console) -> RenderableType:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        lines: list[RenderableType] = []
        for status in self._statuses.values():
            if not status.is_finished:
                bar_width = min(console.width // 5, _MAX_BAR_WIDTH)
                count_text = f"{status.completed_count:,} of {status.total_count:,}"
                if status.remaining_seconds is not None:
                    count_text += f", about {format_duration(status.remaining_seconds)} left"
                grid = Table.grid(padding=(0, 1))
                bar = ProgressBar(status.total_count, status.completed_count, bar_width)
                grid.add_row(Text(status.label), bar, Text(count_text))
                lines += [grid, Text(f"  {status.scores_text}")]
        return Group(*lines)


@contextmanager
def open_progress_bars() -> Iterator[ProgressBars]:
    """Show bars on standard error, with this process's log messages above them. No thread is started."""
    from rich.console import Console
    from rich.live import Live

    terminal = sys.stderr
    handlers = [
        handler
        for handler in logging.getLogger("turnlink").handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is terminal
    ]
    console = Console(file=terminal, force_terminal=True, highlight=False, markup=False, emoji=False)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()) as live:
        console.show_cursor(True)  # it would stay hidden if this process were suspended or killed
        for handler in handlers:
            handler.setStream(sys.stderr)
        try:
            yield ProgressBars(live)
        finally:
            for handler in handlers:
                handler.setStream(terminal)
