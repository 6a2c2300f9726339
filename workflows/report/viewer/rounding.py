"""Rounding of recorded values, which keeps the viewer's payload small."""

import math
from typing import Any

import numpy as np

from ....bridge.protocol.description import Parameter

_RANGE_DIGITS = 4  # significant digits of a column's range, which is finer than a screen's resolution
_FLOAT32_DIGITS = 7
_LOG_SCALE_DIGITS = 3


def round_for_json(values: Any, default_range_width: float = 0) -> list[float | None]:
    """Round `values` relative to the width of their range, and replace non-finite values with None.

    If all finite values are equal, `default_range_width` is used as the width. If that is 0 too, they keep float32
    precision.
    """
    values = np.asarray(values, np.float64)
    finite_values = values[np.isfinite(values)]
    range_width = (np.ptp(finite_values) if len(finite_values) else 0) or default_range_width
    unique_values, inverse_indices = np.unique(values, return_inverse=True)
    if range_width:
        decimals = _RANGE_DIGITS - 1 - math.floor(math.log10(range_width))
        rounded_values = [round(value, decimals) for value in unique_values.tolist()]
    else:
        rounded_values = [
            float(f"{value:.{_FLOAT32_DIGITS}g}") if value % 1 else value for value in unique_values.tolist()
        ]
    json_values = [_to_json_number(value) for value in rounded_values]
    return list(np.array(json_values, object)[inverse_indices])


def round_parameter_values(parameter: Parameter, values: Any) -> list[float | None]:
    """Round the `values` of `parameter`, and replace NaN with None.

    Choices and integers stay exact. On a log scale, each value keeps `_LOG_SCALE_DIGITS` significant digits.
    """
    unique_values, inverse_indices = np.unique(values.astype(np.float64), return_inverse=True)
    finite_values = unique_values[np.isfinite(unique_values)]
    if parameter.choices or parameter.whole:
        rounded_values = [float(value) for value in parameter.to_builtin_values(finite_values)]
    elif parameter.scale == "log":
        rounded_values = [float(f"{value:.{_LOG_SCALE_DIGITS}g}") for value in finite_values]
    else:
        return round_for_json(values, parameter.high - parameter.low)
    # `np.unique` sorts NaN last, so it maps to the appended None.
    return list(np.array([*rounded_values, None], object)[inverse_indices.clip(max=len(rounded_values))])


def _to_json_number(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return value if value % 1 else int(value)
