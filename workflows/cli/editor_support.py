"""Commands for editor and shell integration: JSON Schemas and tab completion."""

import json
from pathlib import Path
from typing import Literal

import click
from click.shell_completion import CompletionItem, get_completion_class

from ... import workflows as api
from .options import create_output_option, write_output

# Built-in files are located by path, because importing their loaders would slow down every completion.
_PACKAGE_ROOT = Path(__file__).parents[2]
_BUILT_IN_PATTERNS = {
    "scenario": "simulator/built_in/*.scenario.yaml",
    "study": "workflows/config/built_in/*.study.yaml",
    "example": "examples/[!_.]*",
}
_COMPLETED_PARAMETERS = (*_BUILT_IN_PATTERNS, "policy", "policies", "command")


@click.command("schema")
@click.argument("kind", type=click.Choice(["study", "scenario"]))
@create_output_option("File for the schema.  [default: standard output]")
def write_schema(kind: Literal["study", "scenario"], output_path: Path | None) -> None:
    """Write the JSON Schema of study or scenario files, for an editor."""
    write_output(json.dumps(api.schema(kind), indent=1) + "\n", output_path)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> None:
    """Print the tab completion script for a shell.

    For bash, put this in ~/.bashrc: eval "$(turnlink completion bash)"
    """
    completion_class = get_completion_class(shell)
    assert completion_class
    click.echo(completion_class(context.find_root().command, {}, "turnlink", "_TURNLINK_COMPLETE").source())


def _list_built_in_names(kind: str) -> set[str]:
    """Return the names of the built-in scenarios, studies or examples. The set is empty for any other `kind`."""
    if kind not in _BUILT_IN_PATTERNS:
        return set()
    names = {path.name.split(".")[0] for path in _PACKAGE_ROOT.glob(_BUILT_IN_PATTERNS[kind])}
    if not names:
        raise FileNotFoundError(f"no built-in {kind} matches {_PACKAGE_ROOT / _BUILT_IN_PATTERNS[kind]}")
    return names


class _FileOrNameParamType(click.types.StringParamType):
    """A string parameter that completes to a file, or to a built-in name of the given `kind`."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        """Return click's completions for the prefix `incomplete`.

        Shells cannot mix file and word completion, so file names are returned as words.
        """
        names = _list_built_in_names(self._kind)
        if not any(name.startswith(incomplete) for name in names):
            return [CompletionItem(incomplete, type="file")]
        if self._kind != "example":
            names |= {f"{path.name}/" if path.is_dir() else path.name for path in Path().glob("[!.]*")}
        return [CompletionItem(name) for name in sorted(names) if name.startswith(incomplete)]


def enable_argument_completion(command: click.Command) -> None:
    """Add completion to the string parameters of `command`; click only completes paths and choices."""
    for parameter in command.params:
        if parameter.name in _COMPLETED_PARAMETERS and parameter.type is click.STRING:
            parameter.type = _FileOrNameParamType(parameter.name)
