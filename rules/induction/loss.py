"""The imitation loss: the cost, on each turn, of an action that differs from the teacher's."""

from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.policies import Network
from ...learner.policies.action_masks import iter_output_masks
from ...learner.trajectories.turns import Turns
from ..networks import compute_output_preactivations
from .clause_search import FIXED_POINT_SCALE
from .loss_config import LossConfig

# The weight of a continuous output on a no-op turn. It is nonzero to determine the value if all turns are no-ops.
_NO_OP_WEIGHT = 1e-6
# The quantile of a network's margins above which the cost of a wrong choice saturates.
_MARGIN_QUANTILE = 0.5


class ScoredAction(NamedTuple):
    """Parameter values, with their cost on each turn and the mask of the turns on which they are allowed."""

    values: tuple[float, ...]
    row_costs: Float64Array
    allowed_mask: Any


class ImitationLoss:
    """The loss on `turns`, as a weighted sum over the outputs.

    A continuous output costs its squared error, as a fraction of its range. A wrong choice costs at most 1.
    """

    def __init__(self, dataset: ImitationDataset, turns: Turns, loss_config: LossConfig) -> None:
        signature = dataset.target_signature if loss_config.uses_power_scaling else dataset.signature
        self._outputs = list(signature.outputs.values())
        self._row_count = turns.row_count
        self._output_weights = (loss_config.output_weights / loss_config.output_weights.max()) ** 2
        choice_count = sum(len(output.choices) for output in self._outputs)
        action_mask = turns.allowed if turns.allowed.size else np.ones((choice_count, turns.row_count), bool)
        self._action_masks = {index: output_mask for index, _, output_mask in iter_output_masks(signature, action_mask)}
        # For a discrete output, the costs indexed [choice, row]. For a continuous one, the teacher's normalized values.
        self._cost_tables: list[Float64Array] = []
        preactivations = None
        if loss_config.uses_margins and isinstance(dataset.teacher, Network):
            preactivations = compute_output_preactivations(dataset.teacher, turns.inputs)
        for index, (output, values) in enumerate(zip(self._outputs, turns.outputs, strict=True)):
            if not output.choices:
                self._cost_tables.append(output.normalize_values(values))
            elif preactivations is None:
                teacher_choice_indices = output.find_nearest_choice_indices(values)
                self._cost_tables.append(1.0 * (np.arange(len(output.choices))[:, None] != teacher_choice_indices))
            else:
                self._cost_tables.append(_compute_margin_costs(preactivations[index], self._action_masks[index]))
        non_default_masks = [turns.outputs[index] != self._outputs[index].default for index in self._action_masks]
        self._continuous_output_weights = (
            np.where(np.any(non_default_masks, axis=0), 1, _NO_OP_WEIGHT)
            if loss_config.ignores_no_op_continuous_outputs and non_default_masks
            else np.ones(turns.row_count)
        )

    def find_best_action(self, row_selector: Any) -> ScoredAction:
        """Return the action with the lowest total cost on `row_selector`, a mask or a sequence of row indices."""
        row_selector = np.flatnonzero(row_selector) if np.asarray(row_selector).dtype == bool else row_selector
        choice_indices = {
            index: int(self._cost_tables[index].take(row_selector, axis=1).sum(axis=1).argmin())
            for index in self._action_masks
        }
        has_non_default_choice = any(
            self._outputs[index].choices[choice_index] != self._outputs[index].default
            for index, choice_index in choice_indices.items()
        )
        range_weights = (
            self._continuous_output_weights[row_selector] if has_non_default_choice else np.ones(len(row_selector))
        )
        values = (
            output.choices[choice_indices[index]]
            if output.choices
            else output.denormalize_values((table[row_selector] * range_weights).sum() / range_weights.sum())
            for index, (output, table) in enumerate(zip(self._outputs, self._cost_tables, strict=True))
        )
        return self.score_action(tuple(map(float, values)))

    def score_action(self, values: tuple[float, ...]) -> ScoredAction:
        """Compute the cost of the action `values` on every turn."""
        cost = np.zeros(self._row_count)
        allowed_mask = np.ones(self._row_count, bool)
        for index, (output, table, value) in enumerate(zip(self._outputs, self._cost_tables, values, strict=True)):
            if output.choices:
                choice_index = output.choices.index(value)
                cost += self._output_weights[index] * table[choice_index]
                allowed_mask &= self._action_masks[index][choice_index]
            else:
                squared_errors = (table - output.normalize_values(np.array(value))) ** 2
                cost += self._output_weights[index] * self._continuous_output_weights * squared_errors
        return ScoredAction(values, np.rint(cost * FIXED_POINT_SCALE), allowed_mask)


def _compute_margin_costs(logits: Float64Array, action_mask: Any) -> Float64Array:
    """Return each choice's margin below the best allowed one, mapped to [0, 1]. Arrays are indexed [choice, row]."""
    margins = np.where(action_mask, logits, -np.inf).max(axis=0) - logits
    if not (positive_margins := margins[action_mask & (margins > 0)]).size:
        return np.where(action_mask, 0.0, 1.0)
    return np.where(action_mask, np.tanh(margins / np.quantile(positive_margins, _MARGIN_QUANTILE)), 1)
