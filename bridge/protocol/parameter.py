"""The declaration of a parameter, and the conversions of its values."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compatibility import Self
from .validation import (
    parse_dict,
    parse_flag,
    parse_list,
    parse_names,
    parse_number,
    require_valid_field,
)

_MIN_FLOAT32_STEP_COUNT = 2**16  # the resolution that float32 must provide over a parameter's range
_MIN_FLOAT32_STEP = 1e-18  # the square of a smaller step would underflow float32


def _clip_values(values: NDArray[Any], low: float, high: float) -> NDArray[np.float64]:
    """Return `np.clip` in float64, without the overhead of its Python wrapper."""
    return np.asarray(np.minimum(np.maximum(values, low, dtype=np.float64), high))


def _parse_labels(data: object, field_path: str, choices: tuple[float, ...]) -> tuple[str, ...]:
    labels = parse_names(parse_list(data, field_path), field_path)
    expected = f"a list of one string per choice ({len(choices)} in all)"
    require_valid_field(len(labels) == len(choices), field_path, expected, data)
    return labels


@dataclass(frozen=True)
class Parameter:
    """A per-agent value that the learner sets: a number in a range, or one of several numeric choices.

    Attributes:
        default: The value used when no policy sets the parameter.
        low: The inclusive lower bound.
        high: The inclusive upper bound.
        scale: "linear" or "log".
        choices: The allowed values. Empty if any value in the range is allowed.
        whole: Whether values are integers.
        labels: The name of each choice, or () if the choices have no names. Equality ignores them.
    """

    default: float
    low: float
    high: float
    scale: str = "linear"
    choices: tuple[float, ...] = ()
    whole: bool = False
    labels: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def from_dict(cls, data: object, field_path: str) -> Self:
        """Parse and validate the declaration `data`. Error messages refer to it as `field_path`."""
        entries = parse_dict(data, field_path)
        if "choices" in entries:
            choices_path = f"{field_path}.choices"
            raw_choices = parse_list(entries["choices"], choices_path)
            has_strings = any(isinstance(choice, str) for choice in raw_choices)
            require_valid_field(not has_strings, choices_path, "numbers, with any names in `labels`", raw_choices)
            choices = tuple(
                choice if type(choice) is bool else parse_number(choice, choices_path) for choice in raw_choices
            )
            default = entries.get("default", choices[0])
            require_valid_field(default in choices, f"{field_path}.default", "one of the choices", default)
            labels = _parse_labels(entries["labels"], f"{field_path}.labels", choices) if "labels" in entries else ()
            return cls(default, min(choices), max(choices), choices=choices, labels=labels)
        require_valid_field(
            "labels" not in entries, f"{field_path}.labels", "omitted without `choices`", entries.get("labels")
        )
        numbers = {key: parse_number(entries.get(key), f"{field_path}.{key}") for key in ("default", "low", "high")}
        default, low, high = numbers.values()
        scale = entries.get("scale", "linear")
        is_integer = parse_flag(entries, "whole", False, field_path)
        require_valid_field(scale in ("linear", "log"), f"{field_path}.scale", "'linear' or 'log'", scale)
        require_valid_field(low < high, f"{field_path}.high", f"above low ({low})", high)
        require_valid_field(scale == "linear" or low > 0, f"{field_path}.low", "above 0 on a log scale", low)
        for key, number in numbers.items():
            is_valid = not is_integer or (number % 1 == 0 and abs(number) <= 2**53)
            require_valid_field(is_valid, f"{field_path}.{key}", "an integer up to 2**53", number)
        return cls(default, low, high, scale, whole=is_integer)

    def to_dict(self) -> dict[str, Any]:
        if self.choices:
            labels = {"labels": list(self.labels)} if self.labels else {}
            return {"default": self.default, "choices": list(self.choices), **labels}
        entries = {"default": self.default, "low": self.low, "high": self.high, "scale": self.scale}
        return entries | {"whole": True} if self.whole else entries

    def get_label(self, value: float) -> str | None:
        """Return the label of the choice `value`, or None if it has none."""
        return self.labels[self.choices.index(value)] if self.labels and value in self.choices else None

    @property
    def fits_float32(self) -> bool:
        """Whether float32 has enough resolution for this parameter's values."""
        max_magnitude = max(abs(self.low), abs(self.high))
        resolution = (self.high - self.low) / _MIN_FLOAT32_STEP_COUNT
        if self.choices:
            resolution = float(np.diff(np.unique(np.array(self.choices, float))).min(initial=math.inf)) / 2
        elif self.whole:
            resolution = min(resolution, 1)
        min_magnitude = self.low if self.scale == "log" else resolution
        return resolution >= max_magnitude * 2.0**-24 and min_magnitude >= _MIN_FLOAT32_STEP

    def denormalize_values(self, fractions: NDArray[Any]) -> NDArray[np.float64]:
        """Map `fractions` in [0, 1] to values in the range, or to choices in their declared order."""
        fractions = _clip_values(fractions, 0, 1)
        if self.choices:
            choice_indices = np.minimum(fractions * len(self.choices), len(self.choices) - 1).astype(int)
            return np.asarray(np.array(self.choices, np.float64)[choice_indices])
        if self.scale == "log":
            values = self.low * (self.high / self.low) ** fractions
        else:
            values = self.low + (self.high - self.low) * fractions
        return _clip_values(np.rint(values) if self.whole else values, self.low, self.high)

    def normalize_values(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Map `values` to fractions in [0, 1]. This is the inverse of `denormalize_values`."""
        if self.choices:
            return (self.find_nearest_choice_indices(values) + 0.5) / len(self.choices)
        values = _clip_values(values, self.low, self.high)
        if self.scale == "log":
            return np.asarray(np.log(values / self.low) / math.log(self.high / self.low))
        return np.asarray((values - self.low) / (self.high - self.low))

    def find_nearest_choice_indices(self, values: NDArray[Any]) -> NDArray[np.intp]:
        return np.asarray(np.abs(np.subtract.outer(values, np.array(self.choices, np.float64))).argmin(axis=-1))

    def find_nearest_allowed_choices(
        self, values: NDArray[Any], allowed_mask: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """Return the nearest allowed choice to each of `values`, breaking ties by declaration order.

        `allowed_mask` is indexed [choice, value].
        """
        choices = np.array(self.choices, np.float64)
        distances = np.abs(choices[:, None] - choices[self.find_nearest_choice_indices(values)])
        return np.asarray(choices[np.where(allowed_mask, distances, np.inf).argmin(axis=0)])

    def to_builtin_values(self, values: NDArray[Any]) -> list[float]:
        """Convert `values` to Python numbers, rounded to the nearest choice or clipped to [`low`, `high`]."""
        if self.choices:
            try:
                return [self.choices[self.choices.index(value)] for value in values.tolist()]
            except ValueError:
                return [self.choices[index] for index in self.find_nearest_choice_indices(values).tolist()]
        clipped = _clip_values(values, self.low, self.high)
        return list((np.rint(clipped).astype(np.int64) if self.whole else clipped).tolist())
