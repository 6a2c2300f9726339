"""Encoded inputs, which represent a reading that may be missing (NaN) or infinite by finite numbers.

An encoded input is defined by its name alone: that of its source, followed by a suffix. A policy of any kind can
therefore read one, and policies with different fill values can be combined.

- `x.missing` is 1 where `x` is NaN, and otherwise 0.
- `x.infinite` is the sign of `x` where it is infinite, and otherwise 0.
- `x.or_2.5` is `x` where it is finite, and otherwise the fill value 2.5. A negative one is written `x.or_minus_2.5`.
"""

import re
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from ...bridge.protocol.step_data import FloatArray

_NAME_PATTERN = re.compile(r"(.+)\.(?:(missing)|(infinite)|or_(minus_)?(\d+(?:\.\d+)?))")


class EncodedInput(NamedTuple):
    """An input as a function of the input `source_name`. With the `encoding` "raw", it is that input itself."""

    source_name: str
    encoding: Literal["raw", "filled", "missing", "infinite"] = "raw"
    fill_value: float = 0

    @classmethod
    def from_name(cls, name: str) -> Self:
        if not (match := _NAME_PATTERN.fullmatch(name)):
            return cls(name)
        source_name, missing_suffix, infinite_suffix, minus_sign, digits = match.groups()
        if missing_suffix or infinite_suffix:
            return cls(source_name, "missing" if missing_suffix else "infinite")
        return cls(source_name, "filled", -float(digits) if minus_sign else float(digits))

    @property
    def name(self) -> str:
        if self.encoding == "filled":
            digits = np.format_float_positional(abs(self.fill_value), trim="-")
            return f"{self.source_name}.or_{'minus_' if self.fill_value < 0 else ''}{digits}"
        return self.source_name if self.encoding == "raw" else f"{self.source_name}.{self.encoding}"

    @property
    def is_indicator(self) -> bool:
        return self.encoding in ("missing", "infinite")

    def encode_values(self, source_values: FloatArray) -> FloatArray:
        match self.encoding:
            case "filled":
                return np.where(np.isfinite(source_values), source_values, self.fill_value)
            case "missing":
                return np.isnan(source_values).astype(source_values.dtype)
            case "infinite":
                return np.where(np.isinf(source_values), np.sign(source_values), 0)
        return source_values


class InputEncoder:
    """Converts between the inputs `input_names` and their sources. Names in `raw_names` are never parsed as encoded.

    Attributes:
        inputs: The definition of each of `input_names`.
        source_names: The distinct sources, in order of first use.
    """

    def __init__(self, input_names: Sequence[str], raw_names: Container[str] = ()) -> None:
        self.inputs = [
            EncodedInput(name) if name in raw_names else EncodedInput.from_name(name) for name in input_names
        ]
        indices = {name: index for index, name in enumerate(dict.fromkeys(entry.source_name for entry in self.inputs))}
        self.source_names = tuple(indices)
        self._source_indices = [indices[entry.source_name] for entry in self.inputs]
        self._is_identity = self.source_names == tuple(input_names)

    def encode_inputs(self, sources: FloatArray) -> FloatArray:
        """Return the inputs, indexed [input, row], for `sources`, indexed [source, row]."""
        if self._is_identity:
            return sources
        rows = zip(self.inputs, self._source_indices, strict=True)
        return np.array([entry.encode_values(sources[index]) for entry, index in rows], sources.dtype)

    def decode_inputs(self, inputs: FloatArray) -> FloatArray:
        """Invert `encode_inputs`. A source of which `inputs` has only indicators is 0 where it is finite."""
        sources = np.zeros((len(self.source_names), inputs.shape[1]), inputs.dtype)
        rows = zip(self.inputs, self._source_indices, inputs, strict=True)
        for entry, index, values in sorted(rows, key=lambda row: row[0].is_indicator):
            if not entry.is_indicator:
                sources[index] = values
            else:
                special_values = np.nan if entry.encoding == "missing" else np.copysign(np.inf, values)
                sources[index] = np.where(values != 0, special_values, sources[index])
        return sources


class InputConverter:
    """Computes the inputs `target_names` from `available_names`, which may encode their sources differently."""

    def __init__(self, available_names: Sequence[str], target_names: Sequence[str]) -> None:
        self._available_encoder = InputEncoder(available_names)
        self._target_encoder = InputEncoder(target_names)
        self._source_indices = list(map(self._available_encoder.source_names.index, self._target_encoder.source_names))
        indices = {name: index for index, name in enumerate(available_names)}
        self._copied_rows = [(row, indices[name]) for row, name in enumerate(target_names) if name in indices]
        self._is_selection = len(self._copied_rows) == len(target_names)

    def convert_inputs(self, inputs: FloatArray) -> FloatArray:
        """Return the target inputs for the available `inputs`. Both are indexed [input, row]."""
        if self._is_selection:
            return inputs[[available_row for _, available_row in self._copied_rows]]
        targets = self._target_encoder.encode_inputs(
            self._available_encoder.decode_inputs(inputs)[self._source_indices]
        )
        for target_row, available_row in self._copied_rows:
            targets[target_row] = inputs[available_row]
        return targets
