"""The `boolean` extractor (Abbass and Barlow, section 6.1), which finds each unit's prime implicants."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.rounding import round_output_value, round_to_scale
from ...learner.policies import Network, RuleList
from ...learner.policies.base import format_number
from ..base import ExtractorOutput
from ..boxes import Box, build_box_conditions, compute_box_mask, fit_rules_from_boxes
from ..networks import compute_hidden_activations, compute_unscaled_weights, obtain_network, split_units_by_output

MAX_CONDITIONS = 4
MAX_INPUTS = 8
"""The number of inputs that are binarized for each unit. Its weaker inputs are fixed at their means."""
MAX_STEPS = 2000
MAX_RULES = 16
_MAX_DISPLAYED_BOXES = 3

type BooleanLiteral = tuple[int, bool]
"""The index of a binarized input, and whether it is active."""


class ImplicantSearchResult(NamedTuple):
    """The implicants found, and whether the search finished within its limits."""

    implicants: list[tuple[BooleanLiteral, ...]]
    is_complete: bool


def find_prime_implicants(
    weights: Sequence[float], bias: float, max_literals: int = MAX_CONDITIONS, max_steps: int = MAX_STEPS
) -> ImplicantSearchResult:
    """Find the minimal sets of literals that make a unit's preactivation positive for all values of its other inputs.

    Args:
        weights: The unit's weights on inputs that are 0 or 1.
        bias: The unit's bias.
        max_literals: The maximum size of an implicant.
        max_steps: The maximum number of nodes that the depth-first search visits.
    """
    sorted_indices = sorted((i for i, weight in enumerate(weights) if weight), key=lambda i: -abs(weights[i]))
    implicants: list[tuple[BooleanLiteral, ...]] = []
    is_complete = True
    stack = [(0, bias + sum(min(weight, 0) for weight in weights), tuple[BooleanLiteral, ...]())]
    while stack and (max_steps := max_steps - 1) >= 0:
        start_index, min_preactivation, literals = stack.pop()
        if min_preactivation > 0:
            implicants.append(literals)
        elif min_preactivation + sum(abs(weights[i]) for i in sorted_indices[start_index:]) > 0:
            is_complete &= len(literals) < max_literals
            for position in range(len(sorted_indices) - 1, start_index - 1, -1) if len(literals) < max_literals else ():
                index = sorted_indices[position]
                literal = index, weights[index] > 0
                stack.append((position + 1, min_preactivation + abs(weights[index]), (*literals, literal)))
    return ImplicantSearchResult(implicants, is_complete and not stack)


class BooleanExtractor:
    """An extractor that binarizes a network's inputs and hidden units, and turns prime implicants into rules."""

    def extract(self, dataset: ImitationDataset) -> ExtractorOutput:
        dataset.select_target_signature()
        network, network_notes = obtain_network(dataset, "boolean")
        inputs = dataset.turns.inputs
        hidden_weights = compute_unscaled_weights(network, network.hidden_weights[0])
        activations = np.vstack([inputs, compute_hidden_activations(hidden_weights, inputs)])
        self._dataset = dataset
        self._notes = list[str]()
        # An input is active above its mean, and a hidden unit at an activation of at least 0.5.
        self._thresholds = [
            math.floor(mean) + 1 if is_integer else round_to_scale(mean, std)
            for mean, std, is_integer in zip(
                inputs.mean(axis=1, dtype=float), dataset.input_scales, dataset.integer_input_mask, strict=True
            )
        ]
        active_mask = activations >= np.array([*self._thresholds, *[0.5] * len(hidden_weights)], inputs.dtype)[:, None]
        means = activations.mean(axis=1)
        deviations = activations - means[:, None]
        self._conditional_means = means + [
            (deviations * mask).sum(axis=1) / np.maximum(mask.sum(axis=1), 1) for mask in (~active_mask, active_mask)
        ]
        self._active_mask = active_mask
        self._hidden_unit_boxes = dict[BooleanLiteral, list[Box]]()
        for unit_index, weights in enumerate(hidden_weights):
            for is_active, sign in ((True, 1), (False, -1)):
                proposition = f"hidden unit {unit_index + 1} is {'on' if is_active else 'off'}"
                literal = len(inputs) + unit_index, is_active
                self._hidden_unit_boxes[literal] = self._find_firing_boxes(proposition, sign * weights)
        boxes = [
            box
            for proposition, weights in _iter_output_propositions(network)
            for box in self._find_firing_boxes(proposition, weights)
        ]
        rules = fit_rules_from_boxes(dataset, boxes, MAX_RULES)
        heading = f"By unit, with its {MAX_INPUTS} strongest inputs read as on or off and the rest at their means:"
        notes = (heading, *self._notes) if self._notes else ()
        return ExtractorOutput(RuleList(dataset.signature, [rules]), (*network_notes, *notes))

    def _find_firing_boxes(self, proposition: str, weights: Float64Array) -> list[Box]:
        """Return input boxes in which the preactivation for `weights` is positive, and add a note on `proposition`.

        A literal on a hidden unit is replaced by that unit's boxes.
        """
        inputs = self._dataset.turns.inputs
        input_count = len(weights) - 1
        inactive_means, active_means = self._conditional_means[:, :input_count]
        mean_differences = active_means - inactive_means
        active_fractions = self._active_mask[:input_count].mean(axis=1)
        binary_weights = weights[:-1] * mean_differences * ((active_fractions > 0) & (active_fractions < 1))
        term_stds = np.abs(binary_weights) * np.sqrt(active_fractions * (1 - active_fractions))
        binary_weights[np.argsort(-term_stds)[MAX_INPUTS:]] = 0
        means = inactive_means + active_fractions * mean_differences
        bias = weights[-1] + weights[:-1] @ means - binary_weights @ active_fractions
        search_result = find_prime_implicants(binary_weights.tolist(), bias)
        box_combinations = (
            itertools.islice(itertools.product(*map(self._expand_literal, implicant)), 50)
            for implicant in search_result.implicants
        )
        boxes = [_intersect_boxes(combination) for combination in itertools.chain(*box_combinations)]
        ranked_coverage = sorted(
            ((compute_box_mask(box, inputs).mean(), index) for index, box in enumerate(boxes)), reverse=True
        )
        boxes = [boxes[index] for coverage, index in ranked_coverage[:60] if coverage]
        self._add_note(proposition, boxes, search_result.is_complete)
        return boxes

    def _add_note(self, proposition: str, boxes: list[Box], is_complete: bool) -> None:
        """Add a note that lists the maximal `boxes` in which `proposition` holds."""
        maximal_boxes: list[Box] = []
        for box in boxes:
            if not any(_is_subset(box, other_box) for other_box in maximal_boxes):
                maximal_boxes = [other_box for other_box in maximal_boxes if not _is_subset(other_box, box)]
                maximal_boxes.append(box)
        limit_notice = (
            f" The search hit its bound of {MAX_CONDITIONS} conditions or {MAX_STEPS} steps, so more may exist."
        )
        if maximal_boxes == [{}]:
            self._notes.append(f"  {proposition} whatever those inputs are.")
        elif maximal_boxes:
            input_names = self._dataset.signature.inputs
            omitted_count = len(maximal_boxes) - _MAX_DISPLAYED_BOXES
            condition_text = "; or ".join(
                " AND ".join(map(str, build_box_conditions(input_names, box)))
                for box in maximal_boxes[:_MAX_DISPLAYED_BOXES]
            )
            if omitted_count > 0:
                condition_text += f", or in {omitted_count} more {'way' if omitted_count == 1 else 'ways'}"
            self._notes.append(f"  {proposition} if {condition_text}.{'' if is_complete else limit_notice}")
        elif not is_complete:
            self._notes.append(f"  No way was found in which {proposition}.{limit_notice}")

    def _expand_literal(self, literal: BooleanLiteral) -> list[Box]:
        """Return input boxes in which `literal`, on an input or a hidden unit, holds."""
        index, is_active = literal
        if index >= len(self._thresholds):
            return self._hidden_unit_boxes[literal][:5]
        threshold = self._thresholds[index]
        if is_active:
            return [{index: (threshold, math.inf)}]
        return [{index: (-math.inf, threshold - 1 if self._dataset.integer_input_mask[index] else threshold)}]


def _intersect_boxes(boxes: Sequence[Box]) -> Box:
    intersection: Box = {}
    for index, (low, high) in itertools.chain(*(box.items() for box in boxes)):
        current_bounds = intersection.get(index, (low, high))
        intersection[index] = max(low, current_bounds[0]), min(high, current_bounds[1])
    return intersection


def _is_subset(box: Box, outer_box: Box) -> bool:
    return _intersect_boxes([box, outer_box]) == box


def _iter_output_propositions(network: Network) -> Iterator[tuple[str, Float64Array]]:
    """Yield propositions about the outputs, each with weights whose preactivation is positive where it holds."""
    weight_blocks = split_units_by_output(network, compute_unscaled_weights(network, network.output_weights[0]))
    for (name, output), output_weights in zip(network.signature.outputs.items(), weight_blocks, strict=True):
        if output.choices:
            for choice, weights in zip(output.choices, output_weights - output_weights.mean(axis=0), strict=True):
                yield f"{name} = {format_number(choice)} is favoured", weights
        else:
            midpoint = format_number(round_output_value(output, float(output.denormalize_values(np.array(0.5)))))
            yield f"{name} is above {midpoint}", output_weights[0]
            yield f"{name} is below {midpoint}", -output_weights[0]
