"""Transformations of a policy signature that several methods share."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ...bridge.protocol.description import Parameter
from ..policies import Signature
from ..policies.base import PREVIOUS_PREFIX, round_value_for_range


def add_lagged_inputs(signature: Signature, names: Collection[str], max_lag: int = 1) -> Signature:
    """Return `signature` with inputs for the values of `names` at each of the last `max_lag` decisions."""
    lagged_names = [PREVIOUS_PREFIX * lag + name for lag in range(1, max_lag + 1) for name in names]
    return replace(signature, inputs=tuple(dict.fromkeys([*signature.inputs, *lagged_names])))


def discretize_outputs(signature: Signature, level_count: int) -> Signature:
    """Return `signature` with each continuous output replaced by `level_count` choices, evenly spaced on its scale."""

    def discretize_parameter(output: Parameter) -> Parameter:
        if output.choices:
            return output
        values = output.denormalize_values(np.linspace(0, 1, level_count)).tolist()
        choices = [
            min(max(round_value_for_range(value, output.high - output.low), output.low), output.high)
            for value in values
        ]
        default_index = int(np.round(output.normalize_values(np.array(output.default)) * (level_count - 1)))
        return Parameter(choices[default_index], min(choices), max(choices), choices=tuple(dict.fromkeys(choices)))

    outputs = {name: discretize_parameter(output) for name, output in signature.outputs.items()}
    return replace(signature, outputs=outputs)
