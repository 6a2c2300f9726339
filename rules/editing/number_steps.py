"""The alternative values that a search tries for one number in a rule."""

import re

import numpy as np

from ...bridge.protocol.description import Parameter
from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.rounding import round_output_value, round_to_scale
from ...learner.loading.clause_parser import build_keyword_pattern, parse_assignments
from ...learner.policies import Signature
from ...learner.policies.base import format_number, round_to_significant_digits
from .edits import PLACEHOLDER

_RANGE_STEPS = np.array([0.03, 0.07, 0.15, 0.3, 0.6, 1])  # fractions of a parameter's or a marker's range
_STD_STEPS = np.array([0.05, 0.12, 0.25, 0.5, 1, 2])  # standard deviations of the inputs in the clause
_COEFFICIENT_RATIOS = np.array([1.15, 1.4, 2, 3])
_SEPARATOR_PATTERN = re.compile(build_keyword_pattern("and|or|then"), re.IGNORECASE)
_COEFFICIENT_PATTERN = re.compile(rf"[*/]\s*{PLACEHOLDER}|{PLACEHOLDER}\s*[*/]")


def list_alternative_numbers(
    number: str, template: str, domain: Parameter | None, signature: Signature, inputs: Float64Array
) -> list[list[str]]:
    """Return rounded alternatives to `number`: the lower ones and the higher ones, each nearest first.

    Args:
        number: The text of a number, `true` or `false`.
        template: The clause or rule that contains it, with `PLACEHOLDER` at its position.
        domain: Its bounds, if it has a `tune(...)` marker.
        signature: The inputs and outputs that the clause may name.
        inputs: A sample of those inputs, indexed [input, row].
    """
    if number.lower() in ("true", "false"):
        return [["false" if number.lower() == "true" else "true"]]
    value = parse_assignments(f"value = {number}")["value"]
    assert isinstance(value, float)
    clause = next(part for part in _SEPARATOR_PATTERN.split(template) if PLACEHOLDER in part)
    if domain := domain or _find_assigned_output(clause, signature):
        fractions = domain.normalize_values(np.array(value)) + np.append(-_RANGE_STEPS, _RANGE_STEPS)
        steps = domain.choices or domain.denormalize_values(fractions.clip(0, 1)).tolist()
        values = [round_output_value(domain, step) for step in steps]
    elif value and _COEFFICIENT_PATTERN.search(clause):
        ratios = np.append(_COEFFICIENT_RATIOS, 1 / _COEFFICIENT_RATIOS)
        values = [round_to_significant_digits(value * ratio, 2) for ratio in ratios]
    else:
        is_read = [bool(re.search(build_keyword_pattern(re.escape(name)), clause)) for name in signature.inputs]
        values = _step_threshold(value, inputs[np.array(is_read, bool)])
    ordered_values = sorted(set(values), key=lambda other: abs(other - value))
    return [[format_number(other) for other in ordered_values if sign * (other - value) > 0] for sign in (-1, 1)]


def _find_assigned_output(clause: str, signature: Signature) -> Parameter | None:
    """Return the output whose whole value is the placeholder in `clause`, if any."""
    for name, output in signature.outputs.items():
        if re.search(rf"(?<![\w.]){re.escape(name)}`?\s*(?:==?|:=?)\s*{PLACEHOLDER}\s*(?:,|$)", clause):
            return output
    return None


def _step_threshold(value: float, inputs: Float64Array) -> list[float]:
    """Return values around `value` on the scale of `inputs`, indexed [input, row]. They are integers if all are."""
    scale = float(inputs.std(axis=1).max(initial=0)) or abs(value) or 1.0
    steps = scale * np.append(-_STD_STEPS, _STD_STEPS)
    if inputs.size and not value % 1 and not (inputs % 1).any():
        return [value + step for step in (-1, 1, *steps.round().tolist())]
    return [round_to_scale(value + step, 5 * abs(step)) for step in steps]
