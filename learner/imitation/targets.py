"""Encoding of parameter values as regression targets, and comparison of decisions."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.description import Parameter
from ...bridge.protocol.step_data import Float64Array
from ..policies import Signature

AGREEMENT_TOLERANCE = 0.1
"""Two values of a continuous parameter agree if they differ by at most this fraction of its range."""

_SCALING_EXPONENT = 6
NEAR_LOWER_BOUND_FRACTIONS = 1e-4, 0.05
"""The fractions of a range between which a value is near the lower bound, but distinct from it."""
# An output is power-scaled if more than this fraction of its values are near the lower bound.
_MIN_SKEWED_FRACTION = 0.05


class _PowerScaledParameter(Parameter):
    """A parameter whose normalized value is a root of the linear fraction, which expands the low end of its range."""

    def denormalize_values(self, fractions: NDArray[Any]) -> Float64Array:
        return super().denormalize_values(np.clip(fractions, 0, 1, dtype=np.float64) ** _SCALING_EXPONENT)

    def normalize_values(self, values: NDArray[Any]) -> Float64Array:
        return super().normalize_values(values) ** (1 / _SCALING_EXPONENT)


def apply_power_scaling(signature: Signature, outputs: Any) -> Signature:
    """Return `signature` with power scaling on each linear output whose values concentrate near its lower bound.

    The effect of such an output often depends on its order of magnitude. `outputs` holds the observed values, indexed
    [output, row].
    """
    parameters = dict(signature.outputs)
    for (name, output), values in zip(signature.outputs.items(), outputs, strict=True):
        if not output.choices and output.scale == "linear":
            fractions = output.normalize_values(values)
            min_fraction, max_fraction = NEAR_LOWER_BOUND_FRACTIONS
            if np.mean((fractions > min_fraction) & (fractions < max_fraction)) > _MIN_SKEWED_FRACTION:
                parameters[name] = _PowerScaledParameter(**vars(output))
    return replace(signature, outputs=parameters)


def compute_agreement_mask(signature: Signature, outputs: Any, reference_outputs: Any) -> Any:
    """Return the mask of the `outputs` that agree with `reference_outputs`. All arrays are indexed [output, row]."""
    differences = np.abs(signature.to_fractions(outputs.T) - signature.to_fractions(reference_outputs.T))
    return (differences <= [0 if output.choices else AGREEMENT_TOLERANCE for output in signature.outputs.values()]).T


def encode_targets(signature: Signature, outputs: Any) -> Float64Array:
    """Encode `outputs`, indexed [output, row], as targets indexed [row, unit].

    A continuous output becomes a fraction of its range, and a discrete one a one-hot vector.
    """
    columns = [
        np.eye(len(output.choices))[output.find_nearest_choice_indices(values)]
        if output.choices
        else output.normalize_values(values)[:, None]
        for output, values in zip(signature.outputs.values(), outputs, strict=True)
    ]
    return np.hstack(columns)


def decode_targets(signature: Signature, targets: Float64Array) -> tuple[float, ...]:
    """Return the parameter values nearest to `targets`, which is one row in the format of `encode_targets`."""
    values = []
    offset = 0
    for output in signature.outputs.values():
        output_targets = targets[offset : offset + (len(output.choices) or 1)]
        if output.choices:
            values.append(float(output.choices[int(output_targets.argmax())]))
        else:
            values.append(float(output.denormalize_values(output_targets)[0]))
        offset += len(output_targets)
    return tuple(values)
