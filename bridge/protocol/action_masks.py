"""Action masks, which restrict the choices of a parameter for each agent."""

import numpy as np

from .description import Description
from .step_data import BoolArray, FloatArray, State


def read_action_masks(description: Description, state: State) -> dict[str, BoolArray]:
    """Return the mask of each masked parameter, indexed [choice, controlled agent].

    If `state` allows an agent no choice, the parameter's default is allowed.
    """
    masks = {}
    controlled_mask = state.get_controlled_mask(description)
    for name, column in description.masks.items():
        parameter = description.parameters[name]
        components = description.expand_column(column)
        allowed_mask = np.array(
            [state.get_column(description, component)[controlled_mask] != 0 for component in components]
        )
        allowed_mask[parameter.choices.index(parameter.default)] |= ~allowed_mask.any(axis=0)
        masks[name] = allowed_mask
    return masks


def apply_action_masks(
    description: Description, masks: dict[str, BoolArray], parameter_names: tuple[str, ...], values: FloatArray
) -> None:
    """Replace each masked choice in `values`, indexed [parameter, agent], by the nearest allowed one, in place."""
    for row, name in enumerate(parameter_names):
        if name in masks:
            values[row] = description.parameters[name].find_nearest_allowed_choices(values[row], masks[name])
