"""`turnlink init`: copying of an example as the start of a project."""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Literal

from ...bridge.errors import TurnlinkError, format_suggestion
from ...common.storage import write_text
from .schema import schema

_SOURCE_SUFFIXES = (".c", ".csv", ".h", ".java", ".json", ".mjs", ".mo", ".mos", ".py", ".yaml")


def init(directory: Path | str = ".", example: str = "starter") -> list[Path]:
    """Copy an example into `directory`. The default is a commented study and its scenario.

    The first line of each YAML file refers editors to a JSON Schema, which is written to the same directory.

    Returns:
        The paths of the example's files, with the study file first.

    Raises:
        TurnlinkError: If `example` is unknown, or one of its files already exists in `directory`.
    """
    examples = {
        resource.name: resource
        for resource in files("turnlink.examples").iterdir()
        if not resource.name.startswith("_")
    }
    if example.lower() not in examples:
        raise TurnlinkError(f"unknown example {example!r}; {format_suggestion(example, sorted(examples))}")
    resources_by_target = {Path(directory, resource.name): resource for resource in examples[example.lower()].iterdir()}
    target_paths = sorted(
        path for path in resources_by_target if path.suffix in _SOURCE_SUFFIXES and path.name != "package-lock.json"
    )
    for path in target_paths:
        if os.path.lexists(path):
            raise TurnlinkError(f"{path} already exists; expected a directory without the example's files")
    for path in target_paths:
        text = resources_by_target[path].read_text(encoding="utf-8")
        write_text(path, _write_schema_and_get_modeline(path) + text if path.suffix == ".yaml" else text)
    return sorted(target_paths, key=lambda path: not path.name.endswith("study.yaml"))


def _write_schema_and_get_modeline(path: Path) -> str:
    """Write the schema for the YAML file `path` unless it exists, and return the comment that refers to it."""
    kind: Literal["study", "scenario"] = "study" if path.name.endswith("study.yaml") else "scenario"
    if not os.path.lexists(schema_path := path.with_name(f"{kind}.schema.json")):
        write_text(schema_path, json.dumps(schema(kind), indent=1) + "\n")
    return f"# yaml-language-server: $schema={schema_path.name}\n"
