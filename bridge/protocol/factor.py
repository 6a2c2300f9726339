"""The declaration of a factor, and the validation of its values."""

from __future__ import annotations  # NumPy 1.21 types are not subscriptable at run time

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compatibility import Self
from ..errors import TurnlinkError
from .validation import (
    parse_dict,
    parse_flag,
    parse_list,
    parse_names,
    parse_number,
    require_valid_field,
)


@dataclass(frozen=True)
class Factor:
    """A simulator setting that may vary between episodes.

    Attributes:
        low: The inclusive lower bound of a numeric factor.
        high: The inclusive upper bound of a numeric factor.
        whole: Whether values are integers.
        choices: The allowed strings, numbers or booleans. Empty if any value in the range is allowed.
    """

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    choices: tuple[Any, ...] = ()

    @classmethod
    def from_dict(cls, data: object, field_path: str) -> Self:
        """Parse and validate the declaration `data`. Error messages refer to it as `field_path`."""
        entries = parse_dict(data, field_path)
        if "choices" in entries:
            choices_path = f"{field_path}.choices"
            raw_choices = parse_list(entries["choices"], choices_path)
            for choice in raw_choices:
                if isinstance(choice, str):
                    parse_names([choice], choices_path)
                elif not isinstance(choice, bool):
                    parse_number(choice, choices_path)
            factor = cls(choices=tuple(raw_choices))
            require_valid_field(len(np.unique(factor.levels)) == len(raw_choices), choices_path, "unique", raw_choices)
            return factor
        low = entries.get("low", -math.inf)
        high = entries.get("high", math.inf)
        low = low if low == -math.inf else parse_number(low, f"{field_path}.low")
        high = high if high == math.inf else parse_number(high, f"{field_path}.high")
        require_valid_field(low <= high, f"{field_path}.high", f"at least low ({low})", high)
        return cls(low, high, parse_flag(entries, "whole", False, field_path))

    def to_dict(self) -> dict[str, Any]:
        if self.choices:
            return {"choices": list(self.choices)}
        bounds = {"low": self.low, "high": self.high}
        return {key: value for key, value in bounds.items() if math.isfinite(value)} | {"whole": self.whole}

    @property
    def levels(self) -> NDArray[Any]:
        """The choices as a NumPy array. If any choice is a string, all are converted to strings."""
        return np.array(self.choices)

    def to_builtin_values(self, values: NDArray[Any]) -> list[Any]:
        """Convert `values` to Python values, restoring the declared type of each choice."""
        if not self.choices:
            return list(values.tolist())
        choices_by_level = dict(zip(self.levels.tolist(), self.choices, strict=True))
        return [choices_by_level[value] for value in values.tolist()]

    def validate_values(self, name: str, values: NDArray[Any], field_path: str = "factors") -> None:
        """Raise `TurnlinkError`, naming `field_path` and `name`, if any of `values` is invalid for this factor."""
        valid_mask = np.zeros(len(values), bool)
        if self.choices:
            expected = f"one of {', '.join(map(str, self.choices))}"
            if (values.dtype.kind == "U") == (self.levels.dtype.kind == "U"):
                valid_mask = np.isin(values, self.levels)
        else:
            expected = f"{'an integer' if self.whole else 'a number'} from {self.low:.15g} to {self.high:.15g}"
            if values.dtype.kind in "iuf":
                is_in_range = (values >= self.low) & (values <= self.high)
                valid_mask = is_in_range & ((not self.whole) | (values == values.round()))
        if not valid_mask.all():
            raise TurnlinkError(f"{field_path}.{name}: {values[~valid_mask].tolist()[0]!r} is not {expected}")
