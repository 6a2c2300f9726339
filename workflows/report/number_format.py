"""Formatting of numbers of any magnitude, with a precision chosen from the differences that must be visible."""

import itertools
import math
import re
from collections.abc import Iterable

_MIN_DIGITS = 4
_RESOLUTION_DIGITS = 2  # The number of significant digits of `resolution` that are shown.
_MAX_DIGITS = 15
_MAX_DECIMALS = 6  # Beyond this, scientific notation is easier to read.
_ZERO_TOLERANCE = 1e-6  # A value below this fraction of `resolution` is rounding error, and is shown as 0.


def format_number(value: float, resolution: float = 0, min_digit_count: int = _MIN_DIGITS) -> str:
    """Format `value` with thousands separators, never rounding its integer part. NaN gives "".

    Args:
        value: The number to format.
        resolution: The smallest difference that must be visible, or 0 if there is none.
        min_digit_count: The minimum number of significant digits, before trailing zeros are removed.
    """
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if not value or abs(value) <= resolution * _ZERO_TOLERANCE < math.inf:
        return "0"
    exponent = math.floor(math.log10(abs(value)))
    if 0 < resolution < math.inf:
        min_digit_count = min(
            max(min_digit_count, exponent - math.floor(math.log10(resolution)) + _RESOLUTION_DIGITS), _MAX_DIGITS
        )
    if not -5 < exponent < _MAX_DIGITS:
        return f"{value:.{min_digit_count}g}"
    text = f"{value:,.{max(min_digit_count - 1 - exponent, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def compute_min_spacing(values: Iterable[float]) -> float:
    """Compute the smallest difference between distinct finite `values`, or 0 if there are fewer than two."""
    sorted_values = sorted({value for value in values if math.isfinite(value)})
    return min((high - low for low, high in itertools.pairwise(sorted_values)), default=0)


def compute_range_width(values: Iterable[float]) -> float:
    """Compute the maximum minus the minimum of the finite `values`, or 0 if there are none."""
    finite_values = [value for value in values if math.isfinite(value)]
    return max(finite_values, default=0) - min(finite_values, default=0)


def format_rounded(value: float, resolution: float) -> str:
    """Round `value` to the second significant digit of `resolution`, so that related numbers have equal decimals."""
    if 0 < resolution < math.inf and math.isfinite(value):
        decimals = _RESOLUTION_DIGITS - 1 - math.floor(math.log10(resolution))
        value = round(value, decimals)
        if 0 <= decimals <= _MAX_DECIMALS and abs(value) < 10 ** (_MAX_DIGITS - decimals):
            return f"{value:z,.{decimals}f}".replace("-", "\N{MINUS SIGN}")
    return re.sub("^-", "\N{MINUS SIGN}", format_number(value, resolution))
