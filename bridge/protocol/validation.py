"""Parsers for the entries of a description. Each names the invalid entry, `field_path`, in its `ProtocolError`."""

import reprlib
from collections.abc import Mapping
from enum import EnumMeta
from typing import Any

import numpy as np

from ..errors import ProtocolError

MAX_NAME_COUNT = 8192
MAX_MAGNITUDE = float(np.finfo(np.float32).max)
"""The limit on every number, which keeps squares and sums finite in float64."""


def to_builtin(value: Any) -> Any:
    """Convert a NumPy value, range or dict view to built-in types, and an enum class to a list of member names."""
    if isinstance(value, EnumMeta):
        return list(value.__members__)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, range | type({}.keys()) | type({}.values())) else value


def require_valid_field(is_valid: bool, field_path: str, expected: str, actual: object) -> None:
    """Raise "`field_path` must be `expected`, not `actual`" as a `ProtocolError`, unless `is_valid`."""
    if not is_valid:
        raise ProtocolError(f"{field_path} must be {expected}, not {reprlib.repr(actual)}", "description")


def parse_dict(mapping: Any, field_path: str) -> dict[Any, Any]:
    """Return `mapping` as a dict of built-in values, without the entries that are None."""
    require_valid_field(isinstance(mapping, Mapping), field_path, "a map", mapping)
    return {to_builtin(key): to_builtin(value) for key, value in mapping.items() if value is not None}


def parse_named_dict(value: object, field_path: str) -> dict[str, Any]:
    """Parse `value` like `parse_dict`, and check that its keys are valid names."""
    entries = parse_dict(value, field_path)
    parse_names(list(entries), field_path)
    return entries


def parse_list(value: Any, field_path: str) -> list[Any]:
    is_valid = isinstance(value, list | tuple) and 0 < len(value) <= MAX_NAME_COUNT
    require_valid_field(is_valid, field_path, f"a list of 1 to {MAX_NAME_COUNT} entries", value)
    return list(map(to_builtin, value))


def parse_names(names: list[Any], field_path: str) -> tuple[str, ...]:
    """Check that `names` are unique, printable strings, and return them as a tuple."""
    require_valid_field(len(names) <= MAX_NAME_COUNT, field_path, f"at most {MAX_NAME_COUNT} names", len(names))
    seen_names = set()
    for name in names:
        is_valid = isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()
        require_valid_field(is_valid, field_path, "names of 1 to 200 printable characters", name)
        if name in seen_names:
            raise ProtocolError(f"{field_path} must be unique names, but {name!r} is repeated", "description")
        seen_names.add(name)
    return tuple(names)


def parse_number(value: Any, field_path: str) -> Any:
    is_valid = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= MAX_MAGNITUDE
    require_valid_field(is_valid, field_path, "a finite number", value)
    return value


def parse_flag(entries: dict[Any, Any], key: str, default: bool, field_path: str) -> bool:
    value = entries.get(key, default)
    require_valid_field(isinstance(value, bool), f"{field_path}.{key}", "true or false", value)
    return bool(value)
