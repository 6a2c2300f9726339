"""The message after Ctrl-C, which says how to resume and how to play the best policies so far."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from .options import SET_ASSIGNMENTS_KEY

_SECRET_PATTERN = re.compile(r"(?i)\benv\b")  # a simulator's environment may hold passwords


@contextmanager
def report_interruption(
    subject: str, study: str, list_policy_paths: Callable[[], Iterable[Path]], bind_endpoint: str | None = None
) -> Iterator[None]:
    """On Ctrl-C in the block, print the message and exit with status 130.

    Args:
        subject: What the same command resumes, such as `the study`.
        study: The STUDY argument.
        list_policy_paths: Returns the files that may hold a best policy so far. Only those that the block wrote count.
        bind_endpoint: The `--bind` option, if the simulator is not the study's.
    """

    def read_modification_times() -> dict[Path, int]:
        times = {}
        for path in sorted(list_policy_paths()):
            with suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime_ns
        return times

    initial_times = read_modification_times()
    try:
        yield
    except KeyboardInterrupt:
        click.echo(f"Interrupted. Run the same command to resume {subject}.", err=True)
        for path, modification_time in read_modification_times().items():
            if modification_time != initial_times.get(path):
                command = _format_play_command(study, path, bind_endpoint)
                click.echo(f"The best policy so far is in {path}. To play it:\n  {command}", err=True)
        sys.exit(130)


def _format_play_command(study: str, policy_path: Path, bind_endpoint: str | None) -> str:
    from ...bridge.process.commands import format_shell_command

    if bind_endpoint:
        return format_shell_command(["turnlink", "serve", str(policy_path), "--bind", bind_endpoint])
    arguments = ["turnlink", "evaluate", study, str(policy_path)]
    for assignment in click.get_current_context().meta.get(SET_ASSIGNMENTS_KEY, ()):
        is_secret = _SECRET_PATTERN.search(assignment)
        arguments += ["--set", f"{assignment.partition('=')[0]}=..." if is_secret else assignment]
    return format_shell_command(arguments)
