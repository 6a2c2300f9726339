"""Loading of methods, views, policy kinds and extractors, from entry points (built-in ones too) or user files."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from ..bridge.errors import TurnlinkError, format_suggestion
from .usage_hints import describe_misuse

_ENTRY_POINT_GROUPS = {"method": "methods", "view": "views", "policy kind": "policies", "extractor": "extractors"}


_get_entry_points = cache(entry_points)


def list_plugin_names(plugin_type: str) -> list[str]:
    return sorted(_get_entry_points().select(group=f"turnlink.{_ENTRY_POINT_GROUPS[plugin_type]}").names)


def get_entry_point(plugin_type: str, name: str) -> EntryPoint:
    """Return the entry point `name` of `plugin_type`: "method", "view", "policy kind" or "extractor"."""
    for entry_point in _get_entry_points().select(group=f"turnlink.{_ENTRY_POINT_GROUPS[plugin_type]}", name=name):
        return entry_point
    if plugin_type == "method" and (message := describe_misuse("method", name)):
        raise TurnlinkError(message)
    hint = (
        f"the class name is missing, expected {name}:CLASS"
        if name.endswith(".py")
        else format_suggestion(name, list_plugin_names(plugin_type))
    )
    raise TurnlinkError(f"unknown {plugin_type} {name!r}; {hint}")


@cache
def load_plugin(plugin_type: str, name: str) -> Any:
    """Import and return the installed plugin `name` of `plugin_type`."""
    return get_entry_point(plugin_type, name).load()


def is_file_reference(name: str) -> bool:
    """Return whether `name` refers to a class in a user's file rather than to an installed plugin."""
    return ":" in name


def split_reference(reference: str) -> tuple[str, str]:
    """Split `file.py:name` into the file and the name. Any other `reference` is a file with an empty name."""
    file_name, _, object_name = reference.rpartition(":")
    return (file_name, object_name) if file_name.endswith(".py") else (reference, "")


def transform_reference_path(reference: str, transform_path: Callable[[str], str]) -> str:
    """Apply `transform_path` to the file in `reference`, which is a path or `file.py:name`."""
    file_name, object_name = split_reference(reference)
    return f"{transform_path(file_name)}:{object_name}" if object_name else transform_path(file_name)


def load_class_from_file(reference: str) -> Any:
    """Import and return the class named by `reference`, which has the form `path/to/file.py:Class`.

    This executes the file, so `reference` must come from a study file, never from a policy or other stored data.
    """
    file_name, class_name = split_reference(reference)
    if not class_name:
        raise TurnlinkError(
            describe_misuse("method", reference) or f"invalid class reference {reference!r}; expected FILE.py:CLASS"
        )
    path = Path(file_name).resolve()
    if not path.is_file():
        raise TurnlinkError(f"file not found: {file_name}")
    module_name = "turnlink_user_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))
        try:
            # Bypass the bytecode cache, whose timestamp check can miss an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[module_name]
            raise TurnlinkError(f"{file_name} cannot be imported:{format_user_traceback(error)}") from error
    classes = {key: value for key, value in vars(sys.modules[module_name]).items() if isinstance(value, type)}
    if class_name not in classes:
        method_class_names = [key for key, value in classes.items() if hasattr(value, "train")]
        raise TurnlinkError(
            f"{file_name} has no class {class_name!r}; {format_suggestion(class_name, method_class_names)}"
        )
    return classes[class_name]


def format_user_traceback(error: Exception) -> str:
    """Format `error` with its traceback, omitting the turnlink frames that precede the user's code."""
    user_traceback = error.__traceback__
    while user_traceback and user_traceback.tb_frame.f_globals.get("__name__", "").startswith("turnlink."):
        user_traceback = user_traceback.tb_next
    lines = traceback.format_tb(user_traceback or error.__traceback__) + traceback.format_exception_only(error)
    return "\n" + "".join(lines).rstrip()
