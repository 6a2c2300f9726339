"""Conversion of rule lists over standardized inputs to rounded rules in the simulator's units."""

from collections.abc import Iterable, Sequence

from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.rounding import compute_weighted_sum, round_condition, round_output_values
from ...learner.policies import Condition, Rule, RuleList
from ...learner.policies.base import round_to_significant_digits
from .clause_search import LinearClause
from .fitting import StandardizedRuleList


class RuleConverter:
    """A converter of standardized rules, which takes its input scaling and rounding from `dataset`."""

    def __init__(self, dataset: ImitationDataset) -> None:
        self._dataset = dataset

    def build_rule_list(self, standardized_lists: Sequence[StandardizedRuleList]) -> RuleList:
        """Return a population with one rounded member for each of `standardized_lists`."""
        rule_lists = [
            [Rule(self._convert_clauses(rule.clauses), rule.values) for rule in standardized_rules]
            for standardized_rules in standardized_lists
        ]
        return RuleList(self._dataset.signature, list(map(self.round_rules, rule_lists)))

    def round_rules(self, rules: Sequence[Rule]) -> list[Rule]:
        """Round the thresholds and values of `rules`, and drop conditions that hold on every turn."""
        signature = self._dataset.signature
        return [
            Rule(
                self._drop_tautologies(map(self._round_condition, rule.linear_conditions)),
                round_output_values(signature, rule.values),
            )
            for rule in rules
        ]

    def _drop_tautologies(self, conditions: Iterable[Condition]) -> tuple[Condition, ...]:
        """Drop the `conditions` that hold on every turn, unless that would leave none."""
        input_names = self._dataset.signature.inputs
        inputs = self._dataset.turns.inputs

        def is_tautology(condition: Condition) -> bool:
            sums = compute_weighted_sum(condition.terms, input_names, inputs)
            return bool(
                sums.max() < condition.threshold if "<" in condition.operator else sums.min() > condition.threshold
            )

        all_conditions = tuple(conditions)
        return tuple(condition for condition in all_conditions if not is_tautology(condition)) or all_conditions

    def _convert_clauses(self, clauses: Sequence[LinearClause]) -> tuple[Condition, ...]:
        """Convert `clauses`, shortest first. Of several with the same weighted sum, keep the lowest threshold."""
        tightest_clauses = {clause[:2]: clause for clause in sorted(clauses, key=lambda clause: -clause.threshold)}
        sorted_clauses = sorted(tightest_clauses.values(), key=lambda clause: (len(clause.input_indices), clause))
        return tuple(map(self._convert_clause, sorted_clauses))

    def _convert_clause(self, clause: LinearClause) -> Condition:
        """Return `clause` in the simulator's units, scaled so that its largest standardized term has a weight of 1."""
        center = self._dataset.input_centers
        std = self._dataset.input_scales
        input_names = self._dataset.signature.inputs
        terms = sorted(zip(clause.input_indices, clause.weights, strict=True), key=lambda term: -abs(term[1]))
        scale_factor = std[terms[0][0]] / terms[0][1]
        unscaled_terms = [
            (index, round_to_significant_digits(weight * scale_factor / std[index], 2)) for index, weight in terms
        ]
        threshold = float(
            clause.threshold * scale_factor + sum(weight * center[index] for index, weight in unscaled_terms)
        )
        return Condition(
            tuple((input_names[index], weight) for index, weight in unscaled_terms),
            "<=" if scale_factor > 0 else ">",
            threshold,
        )

    def _round_condition(self, condition: Condition) -> Condition:
        return round_condition(condition, self._dataset.signature.inputs, self._dataset.turns.inputs)
