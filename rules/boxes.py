"""Axis-aligned boxes in input space, and their conversion to rule lists by sequential covering."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..learner.imitation.dataset import ImitationDataset
from ..learner.imitation.rounding import round_output_values, round_to_scale
from ..learner.imitation.simplification import merge_bounds_to_equalities
from ..learner.imitation.targets import decode_targets
from ..learner.policies import Condition, Rule

type Box = dict[int, tuple[float, float]]
"""For each bounded input's index, its inclusive lower and upper bounds, either of which may be infinite."""


def round_box(dataset: ImitationDataset, box: Box) -> Box:
    """Round the bounds of `box`, and drop those that exclude no turn of `dataset`."""
    rounded_box = {}
    for index, (low, high) in box.items():
        values = dataset.turns.inputs[index]
        is_integer = dataset.integer_input_mask[index]
        std = dataset.input_scales[index]
        if low <= float(values.min()):
            low = -math.inf
        elif is_integer:
            low = math.ceil(low)
        else:
            low = round_to_scale(low, std)
        if high >= float(values.max()):
            high = math.inf
        elif is_integer:
            high = math.floor(high)
        else:
            high = round_to_scale(high, std)
        if (low, high) != (-math.inf, math.inf):
            rounded_box[index] = low, high
    return rounded_box


def compute_box_mask(box: Box, inputs: Any) -> Any:
    """Return the mask of the rows of `inputs`, indexed [input, row], that lie in `box`."""
    mask = np.ones(inputs.shape[1], bool)
    for index, (low, high) in box.items():
        mask &= (inputs[index] >= inputs.dtype.type(low)) & (inputs[index] <= inputs.dtype.type(high))
    return mask


def build_box_conditions(input_names: Sequence[str], box: Box) -> tuple[Condition, ...]:
    """Return a condition for each finite bound of `box`, with equal bounds merged into an equality."""
    conditions = [
        Condition.on(input_names[index], operator, bound)
        for index, value_range in box.items()
        for operator, bound in zip((">=", "<="), value_range, strict=True)
        if math.isfinite(bound)
    ]
    return merge_bounds_to_equalities(conditions)


def fit_sequential_covering(
    dataset: ImitationDataset, candidates: Sequence[tuple[tuple[Condition, ...], Any]], max_rules: int
) -> list[Rule]:
    """Build an ordered rule list by sequential covering.

    Each step selects the candidate that most reduces the squared error on the uncovered turns, relative to the variance
    within it. The new rule sets the mean of the teacher's outputs on the turns that it covers.

    Args:
        dataset: The labeled turns.
        candidates: Pairs of conditions and the mask of the turns of `dataset` on which they hold.
        max_rules: The maximum number of rules, including the unconditional last one.
    """
    targets = dataset.targets
    uncovered_mask = np.ones(dataset.turns.row_count, bool)
    rules = list[Rule]()
    masks = np.array([mask for _, mask in candidates], np.float32).reshape(len(candidates), len(uncovered_mask))

    def compute_mean_action(row_mask: Any) -> tuple[float, ...]:
        mean_values = decode_targets(dataset.target_signature, targets[row_mask].mean(axis=0))
        return round_output_values(dataset.signature, mean_values)

    while len(rules) < max_rules - 1 and len(masks):
        residuals = ((targets - targets[uncovered_mask].mean(axis=0)) * uncovered_mask[:, None]).astype(np.float32)
        covered_counts = masks @ uncovered_mask.astype(np.float32)
        uncovered_count = uncovered_mask.sum()
        squared_residual_sums = ((masks @ residuals) ** 2).sum(axis=1)
        error_reductions = (
            squared_residual_sums * uncovered_count / np.maximum(covered_counts * (uncovered_count - covered_counts), 1)
        )
        # Later rules cannot correct a covered turn, so candidates with a high variance are penalized.
        divisors = np.maximum(covered_counts, 1)
        variances = (masks @ (residuals**2).sum(axis=1) - squared_residual_sums / divisors) / divisors
        is_eligible = (covered_counts >= 0.005 * len(uncovered_mask)) & (covered_counts < uncovered_count)
        scores = np.where(is_eligible, error_reductions / (np.maximum(variances, 0) + 0.02), 0)
        if scores.max() <= 1e-6:
            break
        conditions, mask = candidates[int(scores.argmax())]
        rules.append(Rule(conditions, compute_mean_action(mask & uncovered_mask)))
        uncovered_mask &= ~mask
    return [*rules, Rule((), compute_mean_action(uncovered_mask))]


def fit_rules_from_boxes(dataset: ImitationDataset, boxes: Sequence[Box], max_rules: int) -> list[Rule]:
    """Fit at most `max_rules` rules by sequential covering, with each bounded box in `boxes` as a candidate."""
    input_names = dataset.signature.inputs
    inputs = dataset.turns.inputs
    candidates = [(build_box_conditions(input_names, box), compute_box_mask(box, inputs)) for box in boxes if box]
    return fit_sequential_covering(dataset, candidates, max_rules)
