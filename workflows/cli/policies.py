"""Commands that operate on a policy, without a simulator."""

from pathlib import Path

import click

from ... import workflows as api
from .options import FILE_TYPE, controller_option, create_output_option, write_output, write_table


@click.command("show")
@click.argument("policy", type=FILE_TYPE)
def show_policy(policy: Path) -> None:
    """Print a policy as readable text."""
    from ...learner.loading.controllers import Controller

    click.echo(Controller(policy).format_text(), nl=False)


def _parse_ranges(
    context: click.Context, option: click.Parameter, arguments: tuple[str, ...]
) -> dict[str, tuple[float, float]]:
    ranges = {}
    for argument in arguments:
        name, _, range_text = argument.rpartition("=")
        low, separator, high = range_text.partition(":")
        try:
            ranges[name] = (float(low or "-inf"), float(high or "inf")) if separator else (float(low), float(low))
            if not name or "nan" in range_text.lower():
                raise ValueError
        except ValueError:
            raise click.BadParameter(f"expected NAME=LOW:HIGH or NAME=VALUE, not {argument!r}") from None
    return ranges


@click.command("ask")
@click.argument("policy", type=FILE_TYPE)
@click.argument("ranges", nargs=-1, metavar="[NAME=LOW:HIGH]...", callback=_parse_ranges)
def query_network(policy: Path, ranges: dict[str, tuple[float, float]]) -> None:
    """Prove bounds on a network's decisions.

    Given input ranges, print the possible parameter values. Given parameter ranges too, print the input ranges that
    they imply.
    """
    from ...learner.loading.controllers import load_controller
    from ...rules.networks import require_network
    from ...rules.proofs import answer

    click.echo("\n".join(answer(require_network(load_controller(policy), "ask"), ranges)))


@click.command("export")
@click.argument("policy", type=FILE_TYPE)
@create_output_option("A .c, .py, .java, .js, .mjs or .onnx file.  [default: C, to standard output]")
@click.option("--doubles/--floats", default=None, help="Floating-point precision.  [default: by language and view]")
@click.option("--study", help="For ONNX, the study whose simulator gives the units.  [default: the policy's own]")
def export_policy(policy: Path, output_path: Path | None, doubles: bool | None, study: str | None) -> None:
    """Write a policy as a single C, Python, Java or JavaScript source file, or as an ONNX model."""
    from ...common.storage import open_atomic_writer
    from ...learner.exporting.export import ONNX_SUFFIX, to_onnx, to_source
    from ...learner.loading.controllers import load_controller

    loaded_policy = load_controller(policy)
    if output_path and output_path.suffix.lower() == ONNX_SUFFIX:
        from ..api.policy_documentation import find_policy_meanings

        meanings = find_policy_meanings(loaded_policy.signature, policy, api.load_study(study) if study else None)
        model = to_onnx(loaded_policy, doubles, meanings)
        with open_atomic_writer(output_path) as file:
            file.write(model)
    elif study:
        raise click.UsageError(f"--study requires an --out file with the extension {ONNX_SUFFIX}")
    else:
        write_output(to_source(loaded_policy, output_path or "policy.c", doubles), output_path)


@click.command("playback")
@click.argument("recording", type=FILE_TYPE)
@click.argument("policy")
@click.option("--decide-every", type=click.IntRange(1), help="Turns between decisions.  [default: the policy's own]")
@click.option("--study", help="The study whose simulator defines a table's columns.  [default: the policy's inputs]")
@create_output_option("CSV file for the decisions.  [default: standard output]")
@controller_option
def replay_recording(
    recording: Path, policy: str, decide_every: int | None, study: str | None, output_path: Path | None
) -> None:
    """Run a policy on a recording or a logged table, without a simulator."""
    from ...learner.loading.controllers import Controller

    loaded_study = api.load_study(study) if study else None
    write_table(api.playback(recording, Controller(policy), decide_every, loaded_study), output_path)
