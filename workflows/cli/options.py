"""Options and output helpers shared by the commands."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

FILE_TYPE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)
COUNT_TYPE = click.IntRange(1, 10_000_000)
SET_ASSIGNMENTS_KEY = "turnlink.set"
"""The key in `click.Context.meta` of the arguments of a study's `--set`, as typed."""


def parse_set_option(context: click.Context, option: click.Parameter, assignments: tuple[str, ...]) -> dict[str, Any]:
    if context.resilient_parsing:  # tab completion must not pay for importing pydantic
        return {}
    from ...common.settings import parse_overrides

    return parse_overrides(assignments)


def _parse_study_overrides(
    context: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, Any]:
    if context.resilient_parsing or not assignments:
        return {}
    from ...common.settings import parse_overrides
    from ..config.study import Study

    context.meta[SET_ASSIGNMENTS_KEY] = assignments
    return parse_overrides(assignments, Study)


def _trust_controllers(context: click.Context, option: click.Parameter, controllers: tuple[str, ...]) -> None:
    for controller in () if context.resilient_parsing else controllers:
        from ...learner.loading.policy_files import trust_controller

        trust_controller(controller)


def _validate_writable_path(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Reject an unwritable output `path` before the command does any work."""
    if path is not None and not (path.exists() and os.access(path, os.W_OK)):
        existing_ancestor = next(parent for parent in path.absolute().parents if parent.exists())
        if path.exists() or not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
            raise click.BadParameter(f"the output path {path} is not writable")
    return path


def create_output_option(
    help_text: str, is_required: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return the `--out` option, which passes a writable file as the parameter `output_path`."""
    return click.option(
        "--out", "output_path", type=FILE_TYPE, required=is_required, callback=_validate_writable_path, help=help_text
    )


set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="PATH=VALUE",
    callback=_parse_study_overrides,
    help="Override a setting.",
)
controller_option = click.option(
    "--controller",
    multiple=True,
    metavar="FILE.py:FUNCTION",
    expose_value=False,
    callback=_trust_controllers,
    help="A function that a saved policy may call. May be repeated.",
)
seed_option = click.option("--seed", type=click.IntRange(0), default=1, show_default=True)
repeat_option = click.option(
    "--repeat", type=click.IntRange(1), default=1, show_default=True, help="The repeat whose cases to use."
)
batch_option = click.option("--batch", type=click.IntRange(1, 65_536), help="Number of episodes to run at once.")
record_option = click.option(
    "--record", type=FILE_TYPE, callback=_validate_writable_path, help="Write every turn to this .npz file."
)
keys_option = click.option("--keys", type=DIRECTORY_TYPE, help="This side's key directory, from `turnlink keys`.")
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run the episodes on this Dask cluster, as in tls://HOST:8786."
)
deadline_option = click.option("--deadline", type=float, help="Response timeout in seconds.  [default: 600]")


def write_output(text: str, output_path: Path | None) -> None:
    """Write `text` to `output_path`, or to standard output if it is None."""
    from ...common.storage import write_text

    if output_path is None:
        click.echo(text, nl=False)
    else:
        write_text(output_path, text)


def write_table(table: dict[str, Any], output_path: Path | None) -> None:
    from ..tables import to_csv

    write_output(to_csv(table), output_path)
