"""Commands that run, serve or check a simulator."""

import logging
import sys
from pathlib import Path
from typing import Any

import click

from ... import workflows as api
from ...bridge.adapters.commands import (  # noqa: F401, `main` registers every command of this module
    connect_option,
    run_fmu_client,
    run_gymnasium_client,
    run_pettingzoo_client,
)
from ...common.process import build_path_environment
from .options import (
    COUNT_TYPE,
    DIRECTORY_TYPE,
    batch_option,
    controller_option,
    create_output_option,
    deadline_option,
    keys_option,
    parse_set_option,
    record_option,
    seed_option,
    set_option,
    write_output,
    write_table,
)

_decide_every_option = click.option(
    "--decide-every", type=COUNT_TYPE, help="Turns between decisions.  [default: the policy's own, or 1]"
)


@click.command("simulate")
@click.argument("scenario")
@click.option("--episodes", type=COUNT_TYPE, default=100, show_default=True)
@seed_option
@click.option("--policy", metavar="POLICY", help="Run this policy instead of the scenario's parameters.")
@_decide_every_option
@create_output_option("CSV file for the outcomes.  [default: standard output]")
@record_option
@batch_option
@set_option
@controller_option
def simulate_scenario(scenario: str, policy: str | None, output_path: Path | None, **options: Any) -> None:
    """Run episodes of a scenario in this process."""
    from ...learner.loading.controllers import Controller

    write_table(api.simulate(scenario, policy=Controller(policy) if policy else None, **options), output_path)


@click.command("preview")
@click.argument("scenario")
@create_output_option("HTML file for the page.", is_required=True)
@click.option("--episodes", type=int, default=4, show_default=True, help="At most 8.")
@seed_option
@click.option("--policy", "policies", multiple=True, metavar="POLICY", help="Also show this policy. May be repeated.")
@set_option
@controller_option
def write_preview(scenario: str, output_path: Path, policies: tuple[str, ...], **options: Any) -> None:
    """Write an HTML page that replays a few episodes, without training.

    SCENARIO may also be a study, including one with an external simulator.
    """
    from ...learner.loading.controllers import Controller

    write_output(api.preview(scenario, policies={name: Controller(name) for name in policies}, **options), output_path)
    click.echo(output_path)


@click.command("simulator")
@click.argument("scenario")
@connect_option
@batch_option
@deadline_option
@keys_option
@set_option
def run_simulator(scenario: str, **options: Any) -> None:
    """Run a built-in simulator as a learner's client."""
    api.run_simulator(scenario, **options)


@click.command("serve")
@click.argument("policy")
@click.option("--bind", "endpoint", required=True, metavar="ENDPOINT", help="For example, tcp://127.0.0.1:5555.")
@click.option("--episodes", type=COUNT_TYPE, help="Stop after this many episodes.  [default: never]")
@seed_option
@_decide_every_option
@create_output_option("With --episodes, a CSV file for the outcomes.  [default: standard output]")
@record_option
@deadline_option
@keys_option
@click.option(
    "--set", "factors", multiple=True, metavar="FACTOR=VALUE", callback=parse_set_option, help="Set a factor."
)
@controller_option
def serve_policy(policy: str, output_path: Path | None, **options: Any) -> None:
    """Serve a policy to any simulator that connects.

    POLICY is a policy file, printed rules (.txt) or FILE.py:FUNCTION.
    """
    from ...learner.loading.controllers import Controller

    if (output_path or options["record"]) and not options["episodes"]:
        raise click.UsageError("--out and --record require --episodes")
    write_table(api.serve(Controller(policy), **options), output_path)


@click.command("check", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--pipe", is_flag=True, help="The simulator uses JSON lines on standard input and output.")
@deadline_option
@click.option("--max-turns", type=COUNT_TYPE, default=10_000, show_default=True, help="Maximum turns per episode.")
def check_conformance(command: tuple[str, ...], pipe: bool, **limits: Any) -> None:
    """Run the protocol conformance checks on a simulator."""
    from ...bridge import LaunchConfig
    from ...bridge.conformance.checker import check_simulator

    # The check results report every problem. Only the progress messages about a slow simulator are logged.
    for handler in logging.getLogger("turnlink").handlers:
        handler.addFilter(lambda record: record.levelno < logging.WARNING)
    check_results = check_simulator(LaunchConfig(command, env=build_path_environment(), use_pipe=pipe), **limits)
    click.echo("\n".join(map(str, check_results)))
    sys.exit(any(check_result.passed is False for check_result in check_results))


@click.command("keys")
@click.argument("directory", metavar="DIRECTORY", type=DIRECTORY_TYPE)
@click.argument("simulators", nargs=-1)
def generate_keys(directory: Path, simulators: tuple[str, ...]) -> None:
    """Generate CURVE keys for simulators on other machines.

    Pass DIRECTORY/learner to --keys. Copy each simulator's directory to its machine, and set TURNLINK_KEYS to its path.
    """
    from ...bridge.security import make_keys

    simulator_names = simulators or ("simulator",)
    make_keys(directory, simulator_names)
    click.echo("\n".join(str(directory / name) for name in ("learner", *simulator_names)))
