"""The encodings through which a training run sees inputs that have been missing or infinite."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from ...bridge.protocol.step_data import FloatArray
from ..policies.base import PREVIOUS_PREFIX, Signature, round_value_for_range
from ..policies.input_encoding import EncodedInput
from ..rollout.nonfinite_readings import NonfiniteColumn


class InputEncodings:
    """The fill value and the indicators that replace each input that has been missing or infinite.

    Attributes:
        known_columns: The non-finite columns that the encodings take into account.
    """

    def __init__(self) -> None:
        self.known_columns: set[NonfiniteColumn] = set()
        self._fill_values: dict[str, float] = {}
        self._indicators: set[EncodedInput] = set()

    def adopt_fill_values(self, input_names: Iterable[str]) -> None:
        """Reuse the fill values in `input_names`, so that a method can continue from a policy that reads them."""
        for entry in map(EncodedInput.from_name, input_names):
            if entry.encoding == "filled":
                self._fill_values.setdefault(entry.source_name, entry.fill_value)

    def add_samples(self, input_names: Iterable[str], inputs: FloatArray, columns: Collection[NonfiniteColumn]) -> None:
        """Encode each input that is one of `columns`, or is not finite in the samples `inputs` ([input, row]).

        Its fill value is the rounded median of its finite samples, and never changes afterwards.
        """
        self.known_columns.update(columns)
        for name, values in zip(input_names, inputs, strict=True):
            column_name = name
            while column_name.startswith(PREVIOUS_PREFIX):
                column_name = column_name.removeprefix(PREVIOUS_PREFIX)
            for indicator in (EncodedInput(name, "missing"), EncodedInput(name, "infinite")):
                is_in_columns = (name, indicator.encoding) in columns or (column_name, indicator.encoding) in columns
                if is_in_columns or indicator.encode_values(values).any():
                    self._indicators.add(indicator)
                    self._fill_values.setdefault(name, _compute_fill_value(values))

    def encode_signature(self, signature: Signature) -> Signature:
        """Return `signature` with each encoded input replaced by its filled value and its indicators."""
        if not self._indicators:
            return signature
        input_names: list[str] = []
        for name in signature.inputs:
            indicator_names = sorted(entry.name for entry in self._indicators if entry.source_name == name)
            value_name = EncodedInput(name, "filled", self._fill_values[name]).name if indicator_names else name
            input_names += [value_name, *indicator_names]
        return replace(signature, inputs=tuple(dict.fromkeys(input_names)))


def _compute_fill_value(values: FloatArray) -> float:
    if not len(finite_values := values[np.isfinite(values)].astype(np.float64)):
        return 0
    median = float(np.quantile(finite_values, 0.5, method="lower"))
    return round_value_for_range(median, float(np.ptp(finite_values)))


def impute_inputs(inputs: FloatArray) -> FloatArray:
    """Return `inputs` ([input, row]) with each non-finite value replaced by the input's finite mean, or by 0."""
    if (is_finite := np.isfinite(inputs)).all():
        return inputs
    means = inputs.sum(axis=1, dtype=np.float64, where=is_finite) / is_finite.sum(axis=1).clip(1)
    return np.where(is_finite, inputs, means[:, None].astype(inputs.dtype))
