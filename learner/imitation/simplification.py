"""Simplification of fitted rules, which removes everything that changes no decision on the training turns."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ...bridge.expressions import Expression
from ..policies import Condition, Rule, RuleList, Signature
from ..policies.action_masks import iter_output_masks
from ..policies.base import round_to_significant_digits
from ..policies.rule_list import OPERATOR_SWAP_TABLE, LinearTerms
from ..trajectories.turns import Turns
from .discrete_inputs import express_with_levels, find_input_levels
from .rounding import compute_weighted_sum, round_condition, round_output_value, round_to_scale

# A term is dropped if its standard deviation is at most this fraction of the largest term's.
_MIN_RELATIVE_TERM_STD = 1e-3
_WEIGHT_DIGITS = 3
# A threshold is kept if it is already rounded to this fraction of its sum's standard deviation.
_THRESHOLD_SCALE_FRACTION = 1e-2


def simplify_rules(rules: Sequence[Rule], signature: Signature, turns: Turns) -> list[Rule]:
    """Round the numbers of `rules`, and remove the terms, conditions and rules that affect none of `turns`."""
    levels = find_input_levels(signature, turns.inputs)

    @cache
    def simplify_condition(condition: Condition | Expression) -> Condition | Expression:
        if isinstance(condition, Expression) or condition.operator in ("==", "!="):
            return condition
        return express_with_levels(_simplify_condition(condition, signature.inputs, turns.inputs), levels)

    def round_rule_values(values: Sequence[Any]) -> tuple[float | Expression, ...]:
        return tuple(
            value if isinstance(value, Expression) or value == output.default else round_output_value(output, value)
            for output, value in zip(signature.outputs.values(), values, strict=True)
        )

    rounded_rules = [
        Rule(tuple(map(simplify_condition, rule.conditions)), round_rule_values(rule.values)) for rule in rules
    ]
    return [
        rule._replace(conditions=merge_bounds_to_equalities(rule.conditions))
        for rule in _RulePruner(signature, turns).prune_rules(rounded_rules)
    ]


def merge_bounds_to_equalities(conditions: Sequence[Any]) -> tuple[Any, ...]:
    """Replace each pair such as `x >= 3` and `x <= 3` in `conditions` by `x == 3`."""

    def has_both_bounds(condition: Any) -> bool:
        return isinstance(condition, Condition) and all(
            condition._replace(operator=operator) in conditions for operator in ("<=", ">=")
        )

    return tuple(
        dict.fromkeys(
            condition._replace(operator="==") if has_both_bounds(condition) else condition for condition in conditions
        )
    )


def _simplify_condition(condition: Condition, input_names: Sequence[str], inputs: Any) -> Condition:
    """Drop the negligible terms of `condition`, normalize its first weight to 1, and round its numbers."""
    terms, operator, threshold = condition
    term_stds = {term: compute_weighted_sum((term,), input_names, inputs).std() for term in terms}
    max_std = max(term_stds.values(), default=0)
    if not (significant_terms := [term for term in terms if term_stds[term] > _MIN_RELATIVE_TERM_STD * max_std]):
        return condition  # the sum is constant, so the condition will be pruned
    leading_name, leading_weight = max(
        significant_terms, key=lambda term: (term == terms[0] and term[1] == 1, abs(term[1]) == 1, term_stds[term])
    )
    normalized_terms = (
        (name, round_to_significant_digits(weight / leading_weight, _WEIGHT_DIGITS))
        for name, weight in significant_terms
    )
    simplified_terms: LinearTerms = (
        (leading_name, 1.0),
        *(term for term in normalized_terms if term[0] != leading_name),
    )
    sums = compute_weighted_sum(simplified_terms, input_names, inputs)
    threshold = threshold / leading_weight + 0.0
    if set(simplified_terms) != {(name, weight / leading_weight) for name, weight in terms}:
        threshold += float(np.median(sums - compute_weighted_sum(terms, input_names, inputs) / leading_weight))
    if leading_weight < 0:
        operator = operator.translate(OPERATOR_SWAP_TABLE)
    simplified = Condition(simplified_terms, operator, threshold)
    if (sums % 1).any() and round_to_scale(threshold, _THRESHOLD_SCALE_FRACTION * sums.std()) == threshold:
        return simplified
    return round_condition(simplified, input_names, inputs)


class _RulePruner:
    """Greedy removal of the rules and conditions that change no decision on `turns`."""

    def __init__(self, signature: Signature, turns: Turns) -> None:
        self._signature = signature
        self._turns = turns
        self._all_rows_mask = np.ones(turns.row_count, bool)
        self._get_condition_mask = cache(self._evaluate_condition)

    def prune_rules(self, rules: list[Rule]) -> list[Rule]:
        """Prune `rules` to a fixed point, since one removal can make another rule or condition redundant."""
        while (pruned_rules := self._run_pruning_pass(rules)) != rules:
            rules = pruned_rules
        return rules

    def _run_pruning_pass(self, rules: list[Rule]) -> list[Rule]:
        """Make one pass over `rules`, removing each rule and condition that is redundant given the others."""
        distinct_actions = dict.fromkeys(rule.values for rule in rules)
        action_ids = {values: action_id for action_id, values in enumerate(distinct_actions)}
        # For each rule, last first, the actions of the rules after it. Those are not yet pruned when it is examined.
        id_dtype = np.min_scalar_type(len(action_ids))
        fallback_actions = [np.full(self._turns.row_count, action_ids[rules[-1].values], id_dtype)]
        for rule in rules[-2:0:-1]:
            rule_mask = self._compute_rule_mask(rule)
            fallback_actions.append(np.where(rule_mask, action_ids[rule.values], fallback_actions[-1]))
        retained_rules = list[Rule]()
        unmatched_mask = self._all_rows_mask
        # The lengths differ if there is only one rule.
        for rule, fallback_action in zip(rules[:-1], reversed(fallback_actions), strict=False):
            affected_mask = unmatched_mask & (fallback_action != action_ids[rule.values])
            if not (affected_count := np.count_nonzero(affected_mask & self._compute_rule_mask(rule))):
                continue
            for index in reversed(range(len(rule.conditions))):
                generalized_rule = rule._replace(conditions=rule.conditions[:index] + rule.conditions[index + 1 :])
                if np.count_nonzero(affected_mask & self._compute_rule_mask(generalized_rule)) == affected_count:
                    rule = generalized_rule
            if not (unmatched_mask := unmatched_mask & ~self._compute_rule_mask(rule)).any():
                return [*retained_rules, Rule((), rule.values)]
            retained_rules.append(rule)
        return [*retained_rules, rules[-1]]

    def _compute_rule_mask(self, rule: Rule) -> Any:
        """Return the mask of the turns on which the conditions of `rule` hold and its choices are allowed."""
        masks = [self._all_rows_mask, *map(self._get_condition_mask, rule.conditions)]
        for index, output, allowed in iter_output_masks(self._signature, self._turns.allowed):
            if allowed.size and rule.values[index] in output.choices:
                masks.append(allowed[output.choices.index(rule.values[index])])
        return np.logical_and.reduce(masks)

    def _evaluate_condition(self, condition: Condition | Expression) -> Any:
        """Return the mask of the turns on which `condition` holds, with the same rounding as in a running policy."""
        signature = Signature({}, self._signature.view, condition.names)
        indicator_policy = RuleList(signature, [[Rule((condition,), ()), Rule((), ())]])
        unmasked_turns = self._turns._replace(allowed=np.empty((0, 0), bool))
        return unmasked_turns.query_policy(indicator_policy, self._signature.inputs).rule_indices == 0
