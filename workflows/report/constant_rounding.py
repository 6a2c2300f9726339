"""The rounding of a policy's constants for display."""

import numpy as np

from ...bridge.protocol.description import Parameter
from ...learner.policies import Constant, Policy
from ...learner.policies.composite import CompositePolicy
from .number_format import format_number

_SIGNIFICANT_DIGITS = 3
_RANGE_DIVISOR = 10  # A linear range that is narrow for its magnitude gets more digits, to resolve this many parts.


def round_constants(policy: Policy) -> Policy:
    """Return `policy` with the values of every `Constant` in it rounded. The result is for display only."""
    if isinstance(policy, CompositePolicy):
        return policy.copy_with_policies([round_constants(subpolicy) for subpolicy in policy.policies])
    if isinstance(policy, Constant):
        values = map(_round_value, policy.signature.outputs.values(), policy.values[0].tolist(), strict=True)
        return Constant(policy.signature, np.array(list(values), np.float64))
    return policy


def _round_value(parameter: Parameter, value: float) -> float:
    if parameter.choices or parameter.whole:
        return value
    resolution = 0 if parameter.scale == "log" else (parameter.high - parameter.low) / _RANGE_DIVISOR
    rounded_value = float(format_number(value, resolution, _SIGNIFICANT_DIGITS).replace(",", ""))
    return min(max(rounded_value, parameter.low), parameter.high)
