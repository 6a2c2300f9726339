"""The `about` and `meanings` entries of a description. They appear in the report and affect no result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..compatibility import Self
from ..errors import format_suggestion
from .validation import parse_dict, parse_number, require_valid_field

_MAX_TEXT_LENGTH = 2000


class FieldDocumentation(NamedTuple):
    """Documentation of a column, parameter, factor or outcome.

    Attributes:
        meaning: A description of the value.
        unit: The unit of measurement.
        low: The lower bound, if known.
        high: The upper bound, if known.
    """

    meaning: str = ""
    unit: str = ""
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_dict(cls, value: object, field_path: str) -> Self:
        """Parse the entry at `field_path`. A string `value` is shorthand for `{"meaning": value}`."""
        require_valid_field(
            isinstance(value, str | dict), field_path, f"a string, or a map of {', '.join(cls._fields)}", value
        )
        entries = parse_dict({"meaning": value} if isinstance(value, str) else value, field_path)
        meaning, unit = (parse_text(entries.get(key, ""), f"{field_path}.{key}") for key in ("meaning", "unit"))
        low, high = (
            parse_number(entries[key], f"{field_path}.{key}") if key in entries else None for key in ("low", "high")
        )
        require_valid_field(
            low is None or high is None or low <= high, f"{field_path}.high", f"at least low ({low})", high
        )
        return cls(meaning, unit, low, high)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value not in ("", None)}


def iter_meanings_warnings(description: dict[str, Any]) -> Iterator[str]:
    """Yield a warning for each name or key in the `meanings` of a valid `description` that may be misspelled."""
    groups = ("parameters", "factors", "outcomes")
    qualified_names = [f"{group}.{name}" for group in groups for name in description.get(group) or ()]
    sections = (*groups, "world", "squads", "agents", "vectors", "categories")
    declared_names = [name for section in sections for name in description.get(section) or ()]
    for vector, length in (description.get("vectors") or {}).items():
        declared_names += [f"{vector}_{index}" for index in range(length)]
    for name, documentation in (description.get("meanings") or {}).items():
        if name not in (*declared_names, *qualified_names):
            suggestion = format_suggestion(name, declared_names)
            yield f"{name} is not declared, so it is unused unless a view has an input of that name; {suggestion}"
        for key in documentation if isinstance(documentation, dict) else ():
            if key not in FieldDocumentation._fields:
                yield f"{name}.{key} is ignored; {format_suggestion(key, FieldDocumentation._fields)}"


def parse_text(value: Any, field_path: str) -> str:
    """Validate the string `value`, and collapse its whitespace so that a multi-line docstring can be passed."""
    require_valid_field(isinstance(value, str), field_path, "a string", value)
    text = " ".join(value.split())
    require_valid_field(len(text) <= _MAX_TEXT_LENGTH, field_path, f"at most {_MAX_TEXT_LENGTH} characters long", text)
    return text
