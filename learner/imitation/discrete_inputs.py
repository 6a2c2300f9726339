"""Detection of Boolean and categorical inputs, and the form of the conditions on them."""

import operator
from typing import Any

import numpy as np

from ..policies import Condition, Signature
from ..policies.base import PREVIOUS_PREFIX

# A simulator can send a category as a plain integer, so an integer input with this few values may be one.
_MAX_CATEGORY_COUNT = 5
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

type InputLevels = dict[str, tuple[float, ...]]
"""The possible values of some inputs, in ascending order, by input name."""


def find_input_levels(signature: Signature, inputs: Any) -> InputLevels:
    """Return the values of each Boolean input, and of each input that is the previous value of a discrete output.

    An input is Boolean if it has exactly two integer values in `inputs`, which is indexed [input, row].
    """
    levels = {}
    for name, values in zip(signature.inputs, inputs, strict=True):
        output = signature.outputs.get(name.removeprefix(PREVIOUS_PREFIX)) if name.startswith(PREVIOUS_PREFIX) else None
        if output and output.choices:
            levels[name] = tuple(sorted(map(float, {*output.choices, output.default})))
        elif len(integers := _find_category_codes(values)) == 2:
            levels[name] = integers
    return levels


def compute_categorical_mask(signature: Signature, inputs: Any) -> Any:
    """Return the mask of the inputs that may be categories, and are therefore never terms of a weighted sum."""
    levels = find_input_levels(signature, inputs)
    named_columns = zip(signature.inputs, inputs, strict=True)
    return np.array([name in levels or bool(_find_category_codes(values)) for name, values in named_columns], bool)


def _find_category_codes(values: Any) -> tuple[float, ...]:
    """Return the distinct `values` if they are at most `_MAX_CATEGORY_COUNT` integers, and otherwise nothing."""
    if not (values == values.round()).all():
        return ()
    distinct_values = np.unique(values)
    return tuple(map(float, distinct_values)) if len(distinct_values) <= _MAX_CATEGORY_COUNT else ()


def express_with_levels(condition: Condition, levels: InputLevels) -> Condition:
    """Rewrite an inequality on one input of `levels` with one of its values: `flag > 0.4` becomes `flag == 1`."""
    if len(condition.terms) != 1 or condition.operator not in _COMPARISONS:
        return condition
    ((name, weight),) = condition.terms
    compare = _COMPARISONS[condition.operator]
    values = levels.get(name, ())
    matches = [value for value in values if compare(weight * value, condition.threshold)]
    if len(matches) in (0, len(values)):
        return condition
    if len(matches) == 1:
        return Condition.on(name, "==", matches[0])
    return Condition.on(name, "<=", matches[-1]) if matches[0] == values[0] else Condition.on(name, ">=", matches[0])
