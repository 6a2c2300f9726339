"""Action masking: restricting a policy's discrete outputs to the choices that are currently allowed."""

from collections.abc import Iterator, Mapping

import numpy as np

from ...bridge.protocol.description import Description, Parameter
from ...bridge.protocol.step_data import BoolArray, FloatArray
from .base import Signature


def iter_output_masks(signature: Signature, action_mask: BoolArray) -> Iterator[tuple[int, Parameter, BoolArray]]:
    """Yield the index, the parameter and the rows of `action_mask` ([choice, row]) of each discrete output."""
    offset = 0
    for index, output in enumerate(signature.outputs.values()):
        if output.choices:
            yield index, output, action_mask[offset : offset + len(output.choices)]
            offset += len(output.choices)


def build_action_mask(
    signature: Signature, description: Description, parameter_masks: Mapping[str, BoolArray]
) -> BoolArray | None:
    """Convert the simulator's `parameter_masks` to the layout of `PolicyInput.action_mask`.

    In a row where every choice of an output is masked, all of its choices are marked as allowed. Return None if no
    output of `signature` has a mask.
    """
    if not parameter_masks.keys() & signature.outputs.keys():
        return None
    row_count = next(iter(parameter_masks.values())).shape[1]
    output_masks = []
    for name, output in signature.outputs.items():
        output_mask = np.ones((len(output.choices), row_count), bool)
        if name in parameter_masks:
            simulator_choices = description.parameters[name].choices
            output_mask = parameter_masks[name][[simulator_choices.index(choice) for choice in output.choices]]
        output_masks.append(output_mask | ~output_mask.any(axis=0))
    return np.vstack(output_masks)


def apply_action_mask(signature: Signature, outputs: FloatArray, action_mask: BoolArray | None) -> FloatArray:
    """Return `outputs` ([output, row]) with each masked choice replaced by the nearest allowed choice."""
    if action_mask is None:
        return outputs
    outputs = outputs.copy()
    for index, output, output_mask in iter_output_masks(signature, action_mask):
        outputs[index] = output.find_nearest_allowed_choices(outputs[index], output_mask)
    return outputs
