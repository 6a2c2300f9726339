"""The adapters' commands. Both `turnlink` and `python -m turnlink.bridge.adapters` provide them.

Tab completion imports this module, so each command imports its adapter only when it runs.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click

from ..errors import TurnlinkError

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_POSITIVE_TYPE = click.FloatRange(0, min_open=True)
_INPUT_FILE_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)
_STUDY_PARAMETERS = ("study_path", "factor_ranges", "endpoint")  # these are omitted from a written study's command

connect_option = click.option("--connect", "endpoint", metavar="ENDPOINT", help="[default: $TURNLINK_ENDPOINT]")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def adapter_commands() -> None:
    """Run a model as a learner's client."""


def _parse_assignments(context: click.Context, option: click.Parameter, assignments: tuple[str, ...]) -> dict[str, str]:
    texts = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator or not name.strip():
            raise click.BadParameter(f"expected {option.metavar}, not {assignment!r}")
        texts[name.strip()] = text
    return texts


def _parse_yaml_assignments(
    context: click.Context, option: click.Parameter, assignments: tuple[str, ...]
) -> dict[str, Any]:
    if context.resilient_parsing or not assignments:
        return {}
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    values = {}
    for name, text in _parse_assignments(context, option, assignments).items():
        try:
            values[name] = YAML(typ="safe", pure=True).load(text)
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            problem = getattr(error, "problem", None) or error
            raise TurnlinkError(f"{option.opts[0]} {name}={text}: cannot be parsed as YAML: {problem}") from None
    return values


def _parse_meanings(context: click.Context, option: click.Parameter, assignments: tuple[str, ...]) -> dict[str, Any]:
    """Parse NAME=TEXT `assignments`. Only a text that starts with a brace is YAML."""
    texts = _parse_assignments(context, option, assignments)
    map_assignments = tuple(f"{name}={text}" for name, text in texts.items() if text.startswith("{"))
    return texts | _parse_yaml_assignments(context, option, map_assignments)


def _create_assignment_option(flag: str, name: str, metavar: str, help_text: str, is_yaml: bool = False) -> _Decorator:
    """Return a repeatable NAME=VALUE option, which passes a dictionary as the parameter `name`."""
    callback = _parse_yaml_assignments if is_yaml else _parse_assignments
    return click.option(flag, name, multiple=True, metavar=metavar, callback=callback, help=help_text)


def _require_package(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise click.ClickException(f"this command requires the package {name}: {sys.executable} -m pip install {name}")


_ENVIRONMENT_OPTIONS = (
    click.option("--limit", type=_POSITIVE_TYPE, help="Bound for unbounded actions.  [default: 10]"),
    click.option(
        "--max-episode-steps", type=click.IntRange(1, 10_000_000), help="Truncate each episode after this many steps."
    ),
    _create_assignment_option("--set", "arguments", "NAME=VALUE", "Pass an argument to the environment.", is_yaml=True),
    _create_assignment_option("--option", "reset_options", "NAME=VALUE", "Pass an option to reset.", is_yaml=True),
    _create_assignment_option(
        "--factor",
        "factors",
        "NAME=DOMAIN",
        "Declare an argument or option as a factor, with a list of choices or {low, high, whole}.",
        is_yaml=True,
    ),
    click.option(
        "--outcome",
        "info_keys",
        multiple=True,
        metavar="KEY",
        help="Report this key of info.  [default: those that occur in probe episodes]",
    ),
    click.option("--about", metavar="TEXT", help="Describe the environment, for reports."),
    click.option(
        "--meaning",
        "meanings",
        multiple=True,
        metavar="NAME=TEXT",
        callback=_parse_meanings,
        help="Describe an observation, action, factor or outcome, with text or {meaning, unit, low, high}.",
    ),
    _create_assignment_option("--labels", "labels", "NAME=LIST", "Name the choices of an action.", is_yaml=True),
    connect_option,
)


def _add_environment_options(command: Callable[..., None]) -> Callable[..., None]:
    for add_option in reversed(_ENVIRONMENT_OPTIONS):
        command = add_option(command)
    return command


def _run_environment_client(library: str, name: str, endpoint: str | None, **options: Any) -> None:
    _require_package(library)
    from .zoo import client, environments

    client_options = client.ClientOptions(**{key: value for key, value in options.items() if value is not None})
    create_environment = (
        partial(environments.make_gymnasium_env, name, max_steps=client_options.max_episode_steps)
        if library == "gymnasium"
        else partial(environments.make_pettingzoo_env, name)
    )
    client.run_client(create_environment, client_options, name, endpoint=endpoint)


@adapter_commands.command("pettingzoo")
@click.argument("module")
@click.option("--control", default="", metavar="REGEX", help="The agents that learn.  [default: all]")
@_add_environment_options
def run_pettingzoo_client(module: str, **options: Any) -> None:
    """Run a PettingZoo environment as a learner's client.

    MODULE is a registered environment id, or a module with a function parallel_env or env, which may be in the
    working directory.
    """
    _run_environment_client("pettingzoo", module, **options)


@adapter_commands.command("gymnasium")
@click.argument("name", metavar="ID")
@_add_environment_options
def run_gymnasium_client(name: str, **options: Any) -> None:
    """Run a Gymnasium environment as a learner's client.

    ID is a registered id such as CartPole-v1, or MODULE:ID or MODULE:CLASS for a custom environment.
    """
    _run_environment_client("gymnasium", name, **options)


def _iter_study_arguments(context: click.Context, study_directory: Path) -> Iterator[list[str]]:
    """Yield the command line of `context` in groups of arguments, with paths relative to `study_directory`."""
    is_standalone = context.find_root().command is adapter_commands
    yield [*([sys.executable, "-m", str(__package__)] if is_standalone else ["turnlink"]), str(context.command.name)]
    for parameter in context.command.params:
        value = context.params[str(parameter.name)]
        if parameter.name in _STUDY_PARAMETERS or value is None or value is False:
            continue
        flag = parameter.opts[:1] if isinstance(parameter, click.Option) else []
        if isinstance(value, dict):
            yield from ([*flag, f"{name}={text}"] for name, text in value.items())
        elif isinstance(value, tuple):
            yield from ([*flag, text] for text in value)
        elif isinstance(value, Path):
            path = value if value.is_absolute() else Path(os.path.relpath(value, study_directory))
            yield [*flag, path.as_posix()]
        elif isinstance(value, float):
            yield [*flag, repr(value).removesuffix(".0")]
        else:
            yield flag if value is True else [*flag, value]


@adapter_commands.command("fmu")
@click.argument("path", metavar="FILE", type=_INPUT_FILE_TYPE)
@click.option(
    "--step", "step_size", type=_POSITIVE_TYPE, metavar="SECONDS", help="Time between decisions.  [default: the FMU's]"
)
@click.option("--start", "start_time", type=float, metavar="SECONDS", help="Start time.  [default: the FMU's, or 0]")
@click.option("--stop", "stop_time", type=float, metavar="SECONDS", help="Stop time.  [default: the FMU's]")
@click.option("--tolerance", type=_POSITIVE_TYPE, help="The solver's relative tolerance.  [default: the FMU's]")
@click.option(
    "--input", "input_patterns", multiple=True, metavar="NAME", help="A variable that learners set.  [default: inputs]"
)
@click.option(
    "--output",
    "output_patterns",
    multiple=True,
    metavar="NAME",
    help="A variable that learners observe.  [default: outputs]",
)
@click.option(
    "--factor",
    "factor_patterns",
    multiple=True,
    metavar="NAME",
    help="A variable that a study may vary.  [default: parameters]",
)
@_create_assignment_option("--range", "ranges", "NAME=LOW:HIGH", "Supply or narrow a variable's range.")
@_create_assignment_option("--set", "start_values", "NAME=VALUE", "Set a parameter, or hold an input constant.")
@click.option("--series", "series_path", type=_INPUT_FILE_TYPE, help="A CSV or xlsx file of inputs over time.")
@click.option("--cost", metavar="EXPRESSION", help="A cost per second, whose integral is the outcome total_cost.")
@click.option("--final-cost", metavar="EXPRESSION", help="A cost at the end of an episode, added to total_cost.")
@_create_assignment_option("--integral", "integrals", "NAME=EXPRESSION", "Report a time integral as an outcome.")
@click.option("--until", metavar="EXPRESSION", help="Terminate an episode when this condition holds.")
@click.option("--seed-parameter", metavar="NAME", help="The parameter that receives each episode's seed.")
@click.option("--isolate", "is_isolated", is_flag=True, help="Run each episode in a new process.")
@click.option(
    "--write-study",
    "study_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Check the options and write a study that minimizes total_cost, instead of connecting.",
)
@_create_assignment_option("--vary", "factor_ranges", "NAME=LOW:HIGH", "A factor that the written study varies.")
@connect_option
def run_fmu_client(
    study_path: Path | None, factor_ranges: dict[str, str], endpoint: str | None, **options: Any
) -> None:
    """Run a co-simulation FMU (FMI 2 or 3) as a learner's client, or write a study for it.

    Options that take a NAME may be repeated. In a variable's name, * matches any text.
    """
    if factor_ranges and not study_path:
        raise click.UsageError("--vary requires --write-study; in an existing study, edit `factors`")
    _require_package("fmpy")
    from .fmu.client import open_client
    from .fmu.interface import FmuOptions
    from .fmu.study_file import write_study

    with open_client(FmuOptions(**options)) as client:
        if study_path:
            arguments = _iter_study_arguments(click.get_current_context(), study_path.parent)
            write_study(study_path, client, list(arguments), factor_ranges)
            click.echo(study_path)
        elif endpoint or "TURNLINK_ENDPOINT" in os.environ:
            client.run_episodes(endpoint)
        else:
            raise click.UsageError("no learner is given; expected --write-study FILE, or --connect ENDPOINT")
