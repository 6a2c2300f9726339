"""Greedy fitting of a rule list: rules are added one at a time, and each is refitted with the others fixed."""

from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .clause_search import ClauseSearch, LinearClause
from .loss import ImitationLoss, ScoredAction

MAX_RULES = 8
MAX_CLAUSES = 4
# The gain required of each condition, as a fraction of the cost of the best constant action.
_COMPLEXITY_PENALTY_FRACTION = 0.002
# The number of rules tried beyond `MAX_RULES`, each of which may replace the weakest rule.
_MAX_REPLACEMENTS = 3
_CANDIDATES_PER_RULE = 4
# The weight of negative gains for each successive clause of a new rule, since the first cannot exclude all such rows.
_NEGATIVE_GAIN_WEIGHTS = (0.3, 0.6, 1)


class StandardizedRule(NamedTuple):
    """A rule that sets the output `values` if all `clauses`, which test standardized inputs, hold."""

    clauses: tuple[LinearClause, ...]
    values: tuple[float, ...]


type StandardizedRuleList = tuple[StandardizedRule, ...]


class _ScoredRule(NamedTuple):
    """A rule with its cost on each row, and the mask of the rows on which it matches and is allowed."""

    clauses: tuple[LinearClause, ...]
    action: ScoredAction
    match_mask: Any


class RuleListFitter:
    """A greedy fitter of a rule list, which runs on construction and stores the result in `standardized_rules`.

    Args:
        inputs: The standardized inputs, indexed [input, row].
        categorical_mask: The mask of the inputs that a clause may test only on their own.
        loss: The loss over the same rows.
        max_terms: The maximum number of terms in a clause.
        rng: The generator that samples the seed rows of new rules.
        initial_rules: The rules to start from. If empty, fitting starts from the best constant action.
    """

    def __init__(
        self,
        inputs: Float64Array,
        categorical_mask: Any,
        loss: ImitationLoss,
        max_terms: int,
        rng: np.random.Generator,
        initial_rules: StandardizedRuleList = (),
    ) -> None:
        self._inputs = np.ascontiguousarray(inputs)
        self._loss = loss
        self._max_terms = max_terms
        self._rng = rng
        self._all_rows_mask = np.ones(inputs.shape[1], bool)
        self._rules = [_ScoredRule((), loss.find_best_action(self._all_rows_mask), self._all_rows_mask)]
        self._clause_search = ClauseSearch(inputs, categorical_mask, _COMPLEXITY_PENALTY_FRACTION * self.total_cost)
        if initial_rules:
            self._rules = [self._build_rule(rule.clauses, loss.score_action(rule.values)) for rule in initial_rules]
            self._refit_all_rules(max_terms)
        for _ in range(MAX_RULES + _MAX_REPLACEMENTS - len(self._rules)):
            if self.total_cost > 0 and self._try_add_rule():
                self._refit_all_rules(1)
                if len(self._rules) > MAX_RULES:
                    self._drop_weakest_rule()
        for _ in range(2):
            self._refit_all_rules(max_terms)

    @property
    def standardized_rules(self) -> StandardizedRuleList:
        return tuple(StandardizedRule(rule.clauses, rule.action.values) for rule in self._rules)

    @property
    def total_cost(self) -> float:
        return float(_compute_row_costs(self._rules).sum())

    def _drop_weakest_rule(self) -> None:
        """Remove the rule, other than the last, whose removal increases the cost least."""
        rules = self._rules
        ablated_lists = (rules[:rule_index] + rules[rule_index + 1 :] for rule_index in range(len(rules) - 1))
        self._rules = min(ablated_lists, key=lambda ablated_rules: _compute_row_costs(ablated_rules).sum())

    def _build_rule(self, clauses: Any, action: ScoredAction) -> _ScoredRule:
        return _ScoredRule(tuple(clauses), action, self._compute_match_mask(clauses) & action.allowed_mask)

    def _compute_match_mask(self, clauses: Any) -> Any:
        return reduce(and_, (clause.compute_mask(self._inputs) for clause in clauses), self._all_rows_mask)

    def _compute_reachable_mask(self, rule_index: int) -> Any:
        """Return the mask of the rows that no rule before `rule_index` matches."""
        return ~reduce(or_, (rule.match_mask for rule in self._rules[:rule_index]), ~self._all_rows_mask)

    def _try_add_rule(self) -> bool:
        """Grow candidate rules from rows sampled by cost, and insert the best if its penalized gain is positive.

        Return whether a rule was inserted.
        """
        row_costs = _compute_row_costs(self._rules)
        seed_rows = self._rng.choice(len(row_costs), _CANDIDATES_PER_RULE, p=row_costs / row_costs.sum())
        candidates = []
        for candidate_index, seed_row in enumerate(seed_rows):
            if candidate_index % 2:
                rule_index = 0
            else:
                rule_index = next(index for index, rule in enumerate(self._rules) if rule.match_mask[seed_row])
            reachable_mask = self._compute_reachable_mask(rule_index)
            action = self._loss.find_best_action([seed_row])
            clauses = list[LinearClause]()
            for negative_gain_weight in _NEGATIVE_GAIN_WEIGHTS:
                gains = (row_costs - action.row_costs) * (reachable_mask & self._build_rule(clauses, action).match_mask)
                weighted_gains = np.where(gains < 0, np.rint(negative_gain_weight * gains), gains)
                if clause := self._clause_search.find_best_clause(weighted_gains, 1)[0]:
                    clauses.append(clause)
            rule = self._refit_rule(self._build_rule(clauses, action), reachable_mask, row_costs, 1)
            candidates.append((self._compute_penalized_gain(rule, reachable_mask, row_costs), rule_index, rule))
        _, rule_index, rule = max(candidates, key=lambda candidate: candidate[0])
        reachable_mask = self._compute_reachable_mask(rule_index)
        rule = self._refit_rule(rule, reachable_mask, row_costs, self._max_terms)
        is_improvement = self._compute_penalized_gain(rule, reachable_mask, row_costs) > 0
        if is_improvement:
            self._rules.insert(rule_index, rule)
        return is_improvement

    def _compute_penalized_gain(self, rule: _ScoredRule, reachable_mask: Any, fallback_costs: Float64Array) -> float:
        """Return the cost reduction of `rule` from `fallback_costs` on the reachable rows, minus its penalty."""
        penalty = self._clause_search.complexity_penalty * (1 + sum(clause.complexity for clause in rule.clauses))
        return float(((fallback_costs - rule.action.row_costs) * (reachable_mask & rule.match_mask)).sum()) - penalty

    def _refit_rule(
        self, rule: _ScoredRule, reachable_mask: Any, fallback_costs: Float64Array, max_terms: int
    ) -> _ScoredRule:
        """Refit the action and then each clause of `rule`. A row that it does not match costs `fallback_costs`."""
        action = rule.action
        if (row_mask := reachable_mask & rule.match_mask).any():
            action = self._loss.find_best_action(row_mask)
        gains = (fallback_costs - action.row_costs) * (reachable_mask & action.allowed_mask)
        clauses = list(rule.clauses)
        for initial_clause in [*rule.clauses, None]:
            if initial_clause:
                clauses.remove(initial_clause)
            if len(clauses) < MAX_CLAUSES:
                masked_gains = gains * self._compute_match_mask(clauses)
                if best_clause := self._clause_search.find_best_clause(masked_gains, max_terms, initial_clause)[0]:
                    clauses.append(best_clause)
        return self._build_rule(clauses, action)

    def _refit_all_rules(self, max_terms: int) -> None:
        """Refit the rules from last to first, and remove those that become unreachable or have no positive gain."""
        rules = self._rules
        for rule_index in reversed(range(len(rules))):
            reachable_mask = self._compute_reachable_mask(rule_index)
            if rule_index == len(rules) - 1:
                if reachable_mask.any():
                    rules[rule_index] = rules[rule_index]._replace(action=self._loss.find_best_action(reachable_mask))
                continue
            fallback_costs = _compute_row_costs(rules[rule_index + 1 :])
            rules[rule_index] = self._refit_rule(rules[rule_index], reachable_mask, fallback_costs, max_terms)
            if rules[rule_index].match_mask[reachable_mask].all():
                rules[rule_index:] = [_ScoredRule((), rules[rule_index].action, self._all_rows_mask)]
            elif self._compute_penalized_gain(rules[rule_index], reachable_mask, fallback_costs) <= 0:
                del rules[rule_index]


def _compute_row_costs(rules: list[_ScoredRule]) -> Float64Array:
    """Return each row's cost under the first of `rules` that matches it."""
    row_costs = rules[-1].action.row_costs
    for rule in reversed(rules[:-1]):
        row_costs = np.where(rule.match_mask, rule.action.row_costs, row_costs)
    return row_costs
