"""The `rulex` extractor (Abbass and Barlow, section 6.3), which imitates a policy with local response units."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.decision_tree import fit_tree, iter_leaf_regions
from ...learner.policies import Condition, Rule, RuleList
from ...learner.policies.network import Scaling
from ..base import ExtractorOutput
from ..boxes import Box, build_box_conditions, compute_box_mask, fit_sequential_covering, round_box

MAX_UNITS = 16
_RIDGE_SLOPE = 8.0
_ACTIVATION_SLOPE = 8.0
_TRAINING_STEPS = 250
_BATCH_SIZE = 256


class LocalResponseUnits(NamedTuple):
    """A layer of units, each a sigmoid of the sum of one ridge function for each input.

    A ridge is sigmoid(k(x - c + b)) - sigmoid(k(x - c - b)), and is stored as its edges c - b and c + b.
    """

    lower_edges: Float64Array  # [unit, input]
    upper_edges: Float64Array
    output_weights: Float64Array  # [unit, target]

    def compute_responses(self, inputs: Float64Array) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return the units' responses and each ridge's lower and upper sigmoid, for `inputs` indexed [row, input]."""
        lower_sigmoids, upper_sigmoids = (
            expit(_RIDGE_SLOPE * (inputs[:, None, :] - edge)) for edge in (self.lower_edges, self.upper_edges)
        )
        ridge_sums = (lower_sigmoids - upper_sigmoids).sum(axis=2)
        responses = expit(_ACTIVATION_SLOPE * (ridge_sums - (inputs.shape[1] - 0.5)))
        return responses, lower_sigmoids, upper_sigmoids


def fit_units(
    units: LocalResponseUnits, inputs: Float64Array, targets: Float64Array, rng: np.random.Generator
) -> LocalResponseUnits:
    """Train `units` in place with Adam, on the squared error between their weighted sum and `targets`."""
    moments = [[np.zeros_like(parameters), np.zeros_like(parameters)] for parameters in units]
    for step in range(1, _TRAINING_STEPS + 1):
        batch_indices = rng.integers(len(inputs), size=_BATCH_SIZE)
        response, lower_sigmoids, upper_sigmoids = units.compute_responses(inputs[batch_indices])
        error = response @ units.output_weights - targets[batch_indices]
        preactivation_gradient = (error @ units.output_weights.T * response * (1 - response))[:, :, None]
        gradients = (
            -(preactivation_gradient * lower_sigmoids * (1 - lower_sigmoids)).sum(axis=0),
            (preactivation_gradient * upper_sigmoids * (1 - upper_sigmoids)).sum(axis=0),
            response.T @ error,
        )
        for parameters, gradient, (first_moment, second_moment) in zip(units, gradients, moments, strict=True):
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient**2 - second_moment)
            parameters -= 0.01 * first_moment / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-3)
    return units


def find_excluded_value(allowed_values: set[float], possible_values: set[float]) -> float | None:
    """Return the only element of `possible_values - allowed_values` if multiple values are allowed, else None."""
    excluded_values = possible_values - allowed_values
    return excluded_values.pop() if len(excluded_values) == 1 and len(allowed_values) > 1 else None


def eliminate_redundant_bounds(box: Box, inputs: Any) -> Box:
    """Drop bounds of `box` while it covers at most 2% more rows of `inputs` than it did originally."""
    covered_count = compute_box_mask(box, inputs).sum()
    for index in list(box):
        for relaxed_bounds in ((-math.inf, box[index][1]), (box[index][0], math.inf), (-math.inf, math.inf)):
            if compute_box_mask(box | {index: relaxed_bounds}, inputs).sum() <= 1.02 * covered_count:
                box = box | {index: (min(relaxed_bounds[0], box[index][0]), max(relaxed_bounds[1], box[index][1]))}
    return {index: bounds for index, bounds in box.items() if bounds != (-math.inf, math.inf)}


def absorb_negations(rules: list[Rule]) -> list[Rule]:
    """Drop each `!=` condition whose excluded value is always matched by an earlier rule.

    This applies if the earlier rule's conditions are implied by equality with that value and the remaining conditions.
    """
    simplified_rules: list[Rule] = []
    for rule in rules:
        conditions = set(rule.conditions)
        for negation in [condition for condition in rule.linear_conditions if condition.operator == "!="]:
            equality_conditions = {negation._replace(operator=operator) for operator in ("<=", ">=", "==")}
            implied_conditions = (conditions - {negation}) | equality_conditions
            if any(set(previous_rule.conditions) <= implied_conditions for previous_rule in simplified_rules):
                conditions.remove(negation)
        retained_conditions = tuple(condition for condition in rule.conditions if condition in conditions)
        simplified_rules.append(rule._replace(conditions=retained_conditions))
    return simplified_rules


class RulexExtractor:
    """An extractor that fits local response units to any policy, and converts each unit to a box."""

    def extract(self, dataset: ImitationDataset) -> ExtractorOutput:
        if isinstance(dataset.teacher, RuleList):
            return ExtractorOutput(dataset.teacher)
        dataset.select_target_signature()
        inputs = dataset.turns.inputs
        scaling = Scaling.of(inputs)
        standardized_inputs = scaling.standardize_inputs(inputs)
        # The units are initialized from a tree's leaves, because a ridge far from every turn has no gradient.
        tree = fit_tree(dataset.target_signature, standardized_inputs, dataset.targets, MAX_UNITS, 5)
        leaf_boxes = [bounds for bounds, _ in iter_leaf_regions(tree)]
        lower_edges = np.tile(standardized_inputs.min(axis=0) - 1, (len(leaf_boxes), 1))
        upper_edges = np.tile(standardized_inputs.max(axis=0) + 1, (len(leaf_boxes), 1))
        for unit_index, bounds in enumerate(leaf_boxes):
            for index, (lower_bound, upper_bound) in bounds.items():
                lower_edges[unit_index, index] = max(lower_bound, lower_edges[unit_index, index])
                upper_edges[unit_index, index] = min(upper_bound, upper_edges[unit_index, index])
        targets = dataset.targets - dataset.targets.mean(axis=0)
        units = LocalResponseUnits(lower_edges, upper_edges, np.empty(0))
        responses = units.compute_responses(standardized_inputs)[0]
        units = units._replace(output_weights=np.linalg.lstsq(responses, targets, rcond=1e-3)[0])
        units = fit_units(units, standardized_inputs, targets, dataset.arena.rng)
        candidates = []
        standardized_edges = np.stack([units.lower_edges, units.upper_edges], axis=2)
        for edges in standardized_edges * scaling.scale[:, None] + scaling.center[:, None]:
            box = round_box(dataset, dict(enumerate(map(tuple, edges.tolist()))))
            if compute_box_mask(box, inputs).any() and (box := eliminate_redundant_bounds(box, inputs)):
                conditions = (
                    self._build_input_conditions(dataset, index, value_range) for index, value_range in box.items()
                )
                candidates.append((sum(conditions, ()), compute_box_mask(box, inputs)))
        rules = absorb_negations(fit_sequential_covering(dataset, candidates, MAX_UNITS))
        residuals = units.compute_responses(standardized_inputs)[0] @ units.output_weights - targets
        explained_variance = max(1 - (residuals**2).sum() / max((targets**2).sum(), 1e-12), 0)
        note = (
            f"{len(leaf_boxes)} local response units explained {explained_variance:.0%} of the variance in the outputs."
        )
        return ExtractorOutput(RuleList(dataset.signature, [rules]), (note,))

    def _build_input_conditions(
        self, dataset: ImitationDataset, input_index: int, value_range: tuple[float, float]
    ) -> tuple[Condition, ...]:
        """Return conditions for `value_range`, as a negation if it excludes one of at most five observed values."""
        values = dataset.turns.inputs[input_index]
        possible_values = set(np.unique(values).tolist())
        allowed_values = {value for value in possible_values if value_range[0] <= value <= value_range[1]}
        excluded_value = find_excluded_value(allowed_values, possible_values) if len(possible_values) <= 5 else None
        if excluded_value is not None:
            # The string is the shortest decimal that round-trips in the input's dtype.
            threshold = float(str(values.dtype.type(excluded_value)))
            return (Condition.on(dataset.signature.inputs[input_index], "!=", threshold),)
        return build_box_conditions(dataset.signature.inputs, {input_index: value_range})
