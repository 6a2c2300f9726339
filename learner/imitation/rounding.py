"""Rounding of rules' numbers for readability. Rules are rounded before evaluation, so scores match the printed text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...bridge.protocol.description import Parameter
from ..policies import Condition, Signature
from ..policies.rule_list import LinearTerms
from .targets import NEAR_LOWER_BOUND_FRACTIONS

# The fraction of rows that rounding may move to the other side of a threshold.
_MAX_MISCLASSIFIED_FRACTION = 0.003
# Decimal digits below the range of a sum. Smaller differences are treated as rounding error.
_MAX_DIGITS = 9
# A fraction of the rounding scale. Rows this close to a threshold could fall on either side of it.
_BOUNDARY_TOLERANCE = 1e-4


def round_to_scale(value: float, scale: float) -> float:
    """Round `value` to the power of ten between `scale` / 100 and `scale` / 10. A `scale` of 0 leaves it unchanged."""
    return round(float(value), 1 - math.floor(math.log10(scale))) + 0.0 if scale > 0 else float(value)


def compute_weighted_sum(terms: LinearTerms, input_names: Sequence[str], inputs: Any) -> Any:
    """Return the weighted sum `terms` for each row of `inputs`, which is indexed [input, row]."""
    return sum(weight * inputs[input_names.index(name)].astype(np.float64) for name, weight in terms)


def round_threshold(threshold: float, sorted_values: Any, below_count: int) -> float:
    """Round `threshold` to the fewest digits that leave approximately `below_count` of `sorted_values` below it."""
    scale = float(sorted_values[-1] - sorted_values[0])
    misclassified_counts = dict[float, int]()
    if not scale:
        return float(threshold)
    for _ in range(_MAX_DIGITS):
        step = 10.0 ** (math.floor(math.log10(scale)) - 1)
        # If many values equal the nearest rounded number, an adjacent one may separate them correctly.
        for rounded in (round_to_scale(threshold + shift, scale) for shift in (0, step, -step)):
            tolerance = _BOUNDARY_TOLERANCE * scale
            min_below_count, max_below_count = sorted_values.searchsorted([rounded - tolerance, rounded + tolerance])
            misclassified_count = max(below_count - min_below_count, max_below_count - below_count)
            misclassified_counts.setdefault(rounded, misclassified_count)
            if misclassified_count <= _MAX_MISCLASSIFIED_FRACTION * len(sorted_values):
                return rounded
        scale /= 10
    return min(misclassified_counts, key=misclassified_counts.__getitem__)


def to_integer_condition(condition: Condition) -> Condition:
    """Rewrite an inequality on an integer-valued sum with an inclusive integer threshold: `> 2` becomes `>= 3`."""
    terms, operator, threshold = condition
    max_integer_below = math.floor(threshold) if operator in ("<=", ">") else math.ceil(threshold) - 1
    if "<" in operator:
        return Condition(terms, "<=", max_integer_below)
    return Condition(terms, ">=", max_integer_below + 1)


def round_condition(condition: Condition, input_names: Sequence[str], inputs: Any) -> Condition:
    """Round the threshold of `condition`, approximately preserving its split of `inputs`, indexed [input, row]."""
    terms, operator, threshold = condition
    sums = compute_weighted_sum(terms, input_names, inputs)
    if not (sums % 1).any():
        return to_integer_condition(condition)
    below_count = np.count_nonzero(sums <= threshold if operator in ("<=", ">") else sums < threshold)
    return Condition(terms, operator, round_threshold(threshold, np.sort(sums), int(below_count)))


def round_output_value(output: Parameter, value: float) -> float:
    """Round `value` to a precision derived from the range and scale of `output`, and clip it to that range."""
    if output.choices:
        return value
    range_width = output.high - output.low
    offset = value - output.low
    if output.scale == "log":
        scale = value * min(math.log(output.high / output.low), 1)
    # The margin leaves a value that was rounded to exactly the lower fraction unchanged by a second rounding.
    elif 0.95 * NEAR_LOWER_BOUND_FRACTIONS[0] < offset / range_width < NEAR_LOWER_BOUND_FRACTIONS[1]:
        # Keep one significant digit of the offset, for the reason given in `apply_power_scaling`.
        scale = 10 * offset
    else:
        scale = range_width / 7
    rounded = round_to_scale(value, scale)
    return float(min(max(round(rounded) if output.whole else rounded, output.low), output.high))


def round_output_values(signature: Signature, values: Sequence[Any]) -> tuple[float, ...]:
    return tuple(map(round_output_value, signature.outputs.values(), values, strict=True))
