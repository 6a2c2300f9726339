"""The variables of an FMU's model description, as scalars that convert to parameters, factors and columns."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ...compatibility import Self
from ...errors import TurnlinkError, format_suggestion

RESERVED_NAMES = (
    *("id", "controlled", "team", "squad"),  # columns with a meaning in the protocol
    *("time", "reward", "start_time", "end_time", "total_cost", "terminated", "truncated"),
)
"""The names that get the prefix `fmu_` if a variable has one."""

_UNBOUNDED_FLOAT = 1e30  # tools write limits such as 1e60 or DBL_MAX for a missing bound
_UNBOUNDED_INTEGER = 2**31 - 1
_FLOAT_TYPES = ("Real", "Float32", "Float64")
_BOOLEAN_WORDS = {"false": 0, "true": 1, "no": 0, "yes": 1, "off": 0, "on": 1}


@dataclass(frozen=True)
class Variable:
    """A scalar variable, or one element of an array.

    Attributes:
        name: The name in turnlink. An element of an array has indices from 1, as in `u[1,2]`.
        type_name: The FMI type, such as "Real" or "UInt8".
        index: The index of this element in the flattened array, or 0 for a scalar.
        start_values: The start value of every element of the array.
        is_settable: Whether the variable can be set before the simulation starts.
        items: The value of each item of an enumeration, by name.
    """

    name: str
    value_reference: int
    type_name: str
    causality: str
    variability: str
    is_settable: bool
    index: int
    start_values: tuple[Any, ...]
    low: float
    high: float
    unit: str
    description: str
    items: dict[str, int]

    @property
    def is_float(self) -> bool:
        return self.type_name in _FLOAT_TYPES

    @property
    def is_numeric(self) -> bool:
        return self.type_name != "String"

    @property
    def is_controllable(self) -> bool:
        """Whether the variable can be set between steps."""
        is_tunable = (self.causality, self.variability) == ("parameter", "tunable")
        return self.is_numeric and (self.causality == "input" or is_tunable)

    @property
    def labels(self) -> dict[str, int]:
        """The values of a Boolean or an enumeration, by the words that denote them."""
        return _BOOLEAN_WORDS if self.type_name == "Boolean" else self.items

    def get_bounds(self) -> dict[str, float]:
        """Return those of `low` and `high` that are not merely the limits of the type."""
        limit = math.inf if self.is_float else _UNBOUNDED_INTEGER
        return {key: bound for key, bound in (("low", self.low), ("high", self.high)) if abs(bound) < limit}

    def parse_value(self, text: str) -> Any:
        """Return the value that `text` denotes. Raise TurnlinkError if the variable cannot have it."""
        if not self.is_numeric:
            return text
        values_by_lowercase = {label.lower(): value for label, value in self.labels.items()}
        try:
            value = float(self.labels.get(text, values_by_lowercase.get(text.strip().lower(), text)))
        except ValueError:
            value = math.nan
        if not self.contains_values(value):
            raise TurnlinkError(f"{text!r} is not {self.describe_domain()}")
        return value if self.is_float else int(value)

    def contains_values(self, values: Any) -> Any:
        """Return whether the variable can have each of `values`."""
        is_valid = np.isfinite(values) & (values >= self.low) & (values <= self.high)
        is_valid &= self.is_float or np.round(values) == values
        return is_valid & np.isin(values, list(self.items.values())) if self.items else is_valid

    def describe_domain(self) -> str:
        if self.type_name == "Boolean":
            return "true or false"
        if self.items:
            return f"one of {', '.join(self.items)}"
        if self.is_float and not self.get_bounds():
            return "a finite number"
        return f"{'a number' if self.is_float else 'an integer'} from {self.low:.15g} to {self.high:.15g}"

    def narrow_range(self, text: str) -> Self:
        """Return a copy with the range `text`, as LOW:HIGH. It must be within the declared range."""
        if text.count(":") != 1:
            raise TurnlinkError(f"expected LOW:HIGH, not {text!r}")
        low, high = map(self.parse_value, text.split(":"))
        if low > high:
            raise TurnlinkError(f"the lower bound of {text!r} exceeds its upper bound")
        items = {name: value for name, value in self.items.items() if low <= value <= high}
        return replace(self, low=low, high=high, items=items)

    def build_parameter_spec(self, start_value: float | None) -> dict[str, Any]:
        """Return the declaration as a parameter. Its default is `start_value`, or else the FMU's, within the range."""
        if len(self.get_bounds()) < 2:
            raise TurnlinkError(
                f"the input {self.name} has no finite range; add --range {self.name}=LOW:HIGH to let learners set it, "
                f"--set {self.name}=VALUE to hold it constant, or a column in --series"
            )
        default = min(max(self.start_values[self.index] if start_value is None else start_value, self.low), self.high)
        if self.labels or self.low == self.high:
            candidates: list[float] = list(self.labels.values()) if self.labels else [self.low]
            choices = sorted(filter(self.contains_values, set(candidates)))
            item_names = {value: name for name, value in self.items.items()}
            labels = {"labels": [item_names[int(choice)] for choice in choices]} if item_names else {}
            return {"default": default if default in choices else choices[0], "choices": choices, **labels}
        return {"default": default, "low": self.low, "high": self.high, "whole": not self.is_float}

    def build_factor_spec(self) -> dict[str, Any]:
        if self.type_name == "Boolean":
            return {"choices": [value for value in (False, True) if self.low <= value <= self.high]}
        if self.items:
            return {"choices": list(self.items)}
        return self.get_bounds() | {"whole": not self.is_float}

    def build_documentation(self) -> dict[str, Any]:
        """Return the entry in the description's `meanings`."""
        legend = ", ".join(f"{value} = {name}" for name, value in self.items.items())
        meaning = f"{self.description} ({legend})" if self.description and legend else self.description or legend
        return {"meaning": meaning, "unit": self.unit, **self.get_bounds()}


def read_variables(model_description: Any, directory: Path) -> dict[str, Variable]:
    """Return the variables of the FMU that is extracted in `directory`, except clocks, binary data and the time."""
    # FMPy does not parse `min` and `max` of unsigned integers.
    elements = ElementTree.parse(directory / "modelDescription.xml").iterfind("ModelVariables/*[@valueReference]")
    unsigned_attributes = {
        int(element.attrib["valueReference"]): element.attrib for element in elements if element.tag.startswith("UInt")
    }
    return {
        variable.name: variable
        for source in model_description.modelVariables
        if source.type not in ("Clock", "Binary") and source.causality != "independent"
        for variable in _iter_elements(source, unsigned_attributes.get(source.valueReference, {}))
    }


def _iter_elements(source: Any, xml_attributes: Mapping[str, str]) -> Iterator[Variable]:
    """Yield a variable for each element of FMPy's variable `source`."""

    def get_attribute(name: str) -> str:
        return getattr(source, name) or xml_attributes.get(name) or getattr(source.declaredType, name, None) or ""

    low, high = _get_range(source.type, get_attribute("min"), get_attribute("max"))
    all_items = getattr(source.declaredType, "items", ())
    items = {item.name: int(item.value) for item in all_items if low <= int(item.value) <= high}
    if items:
        low, high = min(items.values()), max(items.values())
    shape = source.shape or ()
    start_texts = [source.start or ""] if source.type == "String" else str(source.start or 0).split()
    start_values = tuple(_parse_start_value(source.type, text) for text in start_texts)
    start_values *= math.prod(shape) if len(start_values) == 1 else 1
    is_settable = source.causality == "input" or (
        source.initial in ("exact", "approx")
        and source.variability != "constant"
        and source.causality != "structuralParameter"
    )
    for index, indices in enumerate(np.ndindex(*shape)):
        name = source.name + (f"[{','.join(str(axis_index + 1) for axis_index in indices)}]" if shape else "")
        yield Variable(
            name=f"fmu_{name}" if name in RESERVED_NAMES else name,
            value_reference=source.valueReference,
            type_name=source.type,
            causality=source.causality,
            variability=source.variability,
            is_settable=is_settable,
            index=index,
            start_values=start_values,
            low=low,
            high=high,
            unit=get_attribute("unit"),
            description=get_attribute("description"),
            items=items,
        )


def _parse_start_value(type_name: str, text: str) -> Any:
    if type_name == "String":
        return text
    return float(text) if type_name in _FLOAT_TYPES else int(_BOOLEAN_WORDS.get(text.lower(), text))


def _get_range(type_name: str, min_text: str, max_text: str) -> tuple[float, float]:
    """Return the range of a variable of the type `type_name`, given its attributes, which may be empty."""
    if type_name == "Boolean":
        return 0, 1
    if type_name in (*_FLOAT_TYPES, "String"):
        low, high = float(min_text or "-inf"), float(max_text or "inf")
        return low if low > -_UNBOUNDED_FLOAT else -math.inf, high if high < _UNBOUNDED_FLOAT else math.inf
    limits = np.iinfo({"Integer": "int32", "Enumeration": "int64"}.get(type_name, type_name.lower()))
    return int(min_text or limits.min), int(max_text or limits.max)


def match_variables(pattern: str, candidates: Iterable[Variable], expected: str) -> list[Variable]:
    """Return the `candidates` that match `pattern`, in which * is any text. An array's name matches its elements.

    Raises:
        TurnlinkError: If none matches. `expected`, such as "input", describes the candidates.
    """
    candidates = list(candidates)
    regex = re.compile(re.escape(pattern).replace(r"\*", ".*") + r"(\[[\d,]+])?")
    if matches := [variable for variable in candidates if regex.fullmatch(variable.name)]:
        return matches
    suggestion = format_suggestion(pattern, (variable.name for variable in candidates))
    raise TurnlinkError(f"the FMU has no {expected} {pattern!r}; {suggestion}")
