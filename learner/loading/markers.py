"""The markers of tunable numbers in typed rules: `tune(value, low, high)`, optionally followed by options."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...bridge.errors import TurnlinkError, prefix_errors
from ...bridge.protocol.description import Parameter
from ..policies.base import format_number
from .clause_parser import QUOTED_PATTERN, strip_comment

_MARKER_PATTERN = re.compile(rf"{QUOTED_PATTERN}|(?<![\w.])(tune\s*\(\s*)(?:([^(),]*?)\s*,([^()]*)\))?", re.IGNORECASE)
_NAME_PATTERN = re.compile(r"name\s*=\s*(\w+)", re.IGNORECASE)
_MINUS_TABLE = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_FLAGS = ("integer", "log")


class Marker(NamedTuple):
    """One occurrence of `tune(...)`.

    Attributes:
        name: The name of its number. Markers with the same name share one value.
        domain: The bounds of the number, with its present value as the default.
        start: The offset of the present value in the text.
        end: The offset after the present value.
    """

    name: str
    domain: Parameter
    start: int
    end: int


def build_domain(value: float, low: float, high: float, flags: Sequence[str] = ()) -> Parameter:
    """Validate and return the domain of a tunable number. `flags` may contain `integer` and `log`."""
    for flag in flags:
        if flag not in _FLAGS:
            raise TurnlinkError(f"unknown option {flag!r}; expected integer or log")
    if not (low < high and math.isfinite(high - low)):
        raise TurnlinkError(f"expected finite bounds with low < high, got {low:g} and {high:g}")
    if not low <= value <= high:
        raise TurnlinkError(f"the present value {value:g} is outside the bounds {low:g} to {high:g}")
    if "log" in flags and low <= 0:
        raise TurnlinkError(f"log requires a lower bound above 0, got {low:g}")
    if "integer" in flags and any(number % 1 for number in (value, low, high)):
        raise TurnlinkError(f"integer requires an integer value and bounds, got {value:g}, {low:g} and {high:g}")
    return Parameter(value, low, high, "log" if "log" in flags else "linear", whole="integer" in flags)


def _parse_marker(match: re.Match[str]) -> tuple[str | None, Parameter]:
    """Return the explicit name, if any, and the domain of the marker that `match` found."""
    arguments = [match[2] or "", *(argument.strip() for argument in (match[3] or "").split(","))]
    try:
        value, low, high = (float(argument.translate(_MINUS_TABLE)) for argument in arguments[:3])
    except ValueError:
        raise TurnlinkError(
            f"expected tune(VALUE, LOW, HIGH) with three numbers on one line, got {match.string[match.start() :]!r}"
        ) from None
    name_matches = {option: _NAME_PATTERN.fullmatch(option) for option in arguments[3:]}
    flags = [option.lower() for option, name_match in name_matches.items() if not name_match]
    with prefix_errors(match[0]):
        domain = build_domain(value, low, high, flags)
    return next((name_match[1] for name_match in name_matches.values() if name_match), None), domain


def find_markers(lines: Sequence[str]) -> list[Marker]:
    """Return the markers outside comments in `lines`, which include their line endings.

    A marker without `name=` is named after its position, as in `line 3, number 2`.
    """
    markers: list[Marker] = []
    domains: dict[str, Parameter] = {}
    offset = 0
    for line_number, line in enumerate(lines, 1):
        indent = len(line) - len(line.lstrip())
        matches = [match for match in _MARKER_PATTERN.finditer(strip_comment(line)) if match[1]]
        for ordinal, match in enumerate(matches, 1):
            with prefix_errors(f"line {line_number}"):
                name, domain = _parse_marker(match)
                name = name or f"line {line_number}" + (f", number {ordinal}" if len(matches) > 1 else "")
                if domains.setdefault(name, domain) != domain:
                    raise TurnlinkError(f"{match[0]} differs from an earlier marker with name={name}")
            markers.append(Marker(name, domain, offset + indent + match.start(2), offset + indent + match.end(2)))
        offset += len(line)
    return markers


def remove_markers(line: str) -> str:
    """Return the rule `line` with each marker replaced by its present value."""

    def format_value(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        value = _parse_marker(match)[1].default
        return f"({format_number(value)})" if value < 0 else format_number(value)

    return _MARKER_PATTERN.sub(format_value, line)


def replace_marker_values(text: str, markers: Sequence[Marker], values: Mapping[str, float]) -> str:
    """Return `text` with the present value of each of its `markers` replaced from `values`, if it differs."""
    for name, domain, start, end in reversed(markers):
        if values[name] != domain.default:
            text = text[:start] + format_number(values[name]) + text[end:]
    return text
