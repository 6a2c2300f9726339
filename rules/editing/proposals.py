"""Candidate edits, ranked without playing by how much closer they bring the rules to the teacher's decisions."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...bridge.errors import TurnlinkError
from ...bridge.expressions import quote_identifier
from ...bridge.protocol.step_data import Float64Array
from ...learner.imitation.dataset import ImitationDataset
from ...learner.imitation.discrete_inputs import express_with_levels, find_input_levels
from ...learner.imitation.rounding import round_condition, round_output_value, round_output_values, round_to_scale
from ...learner.imitation.targets import decode_targets, encode_targets
from ...learner.policies import Condition, RuleList
from ...learner.policies.base import format_number, round_to_significant_digits
from ..induction.clause_search import FIXED_POINT_SCALE, ClauseSearch
from .edits import PLACEHOLDER, Edit, EditableRules, Edits, append_edit
from .number_steps import list_alternative_numbers

MAX_EDITS = 5

_SAMPLE_ROWS = 2000
_MAX_VARIED_NUMBERS = 24  # per round
_NEW_RULE_SEEDS = 8
_MAX_NEW_CONDITIONS = 2
_MIN_REGRESSION_ROWS = 10
_MIN_CORRELATION = 0.5  # between an input and the teacher's output, for a computed value
_CONDITION_PENALTY_FRACTION = 0.02  # of the total imitation error
_GUIDED_FRACTION = 2 / 3  # of the candidates; the others are sampled, because imitation predicts the score poorly
_WORD_DISCOUNT = 0.99  # a gain is multiplied by this for each word that edits add to the text


class Candidate(NamedTuple):
    """The user's rules after `edits`.

    Attributes:
        edits: All edits, including those that are already accepted.
        rules: The edited rules.
        errors: The imitation error on each sampled turn.
        outputs: The decision on each sampled turn, indexed [output, row].
        rule_indices: The rule that fires on each sampled turn.
    """

    edits: Edits
    rules: RuleList
    errors: Float64Array
    outputs: Any
    rule_indices: Any

    @property
    def length_discount(self) -> float:
        """A factor below 1 by which a gain is reduced, so that the shorter of two similar edits is preferred."""
        return _WORD_DISCOUNT ** sum(len(edit.content.split()) for edit in self.edits)


class EditProposer:
    """A generator of candidates that differ from the accepted `edits` in one edit, on a sample of `dataset`."""

    def __init__(self, editable_rules: EditableRules, edits: Edits, dataset: ImitationDataset) -> None:
        self._editable_rules = editable_rules
        self._edits = edits
        self._signature = dataset.signature
        self._rng = dataset.arena.rng
        self._turns = dataset.turns.sample_rows(_SAMPLE_ROWS, self._rng)
        self._inputs = self._turns.inputs.astype(np.float64)
        self._targets = encode_targets(self._signature, self._turns.outputs)
        self._input_levels = find_input_levels(self._signature, dataset.turns.inputs)
        self._categorical_mask = dataset.categorical_input_mask
        self._current = self._build_candidate(edits)
        penalty = _CONDITION_PENALTY_FRACTION * FIXED_POINT_SCALE * float(self._current.errors.sum())
        self._clause_search = ClauseSearch(self._inputs, self._categorical_mask, penalty)

    def propose_candidates(self, count: int, excluded_texts: Container[str | None]) -> list[Candidate]:
        """Return up to `count` candidates that all decide differently, and whose texts are not in `excluded_texts`."""
        candidates_by_outputs = {self._current.outputs.tobytes(): self._current}
        candidates = [
            *self._iter_number_changes(excluded_texts),
            *self._build_valid_candidates(self._iter_other_edits()),
        ]
        for candidate in sorted(candidates, key=lambda candidate: -candidate.length_discount):
            candidates_by_outputs.setdefault(candidate.outputs.tobytes(), candidate)
        _, *candidates = candidates_by_outputs.values()
        candidates = [candidate for candidate in candidates if candidate.rules.source_text not in excluded_texts]
        gains = np.array([self._compute_imitation_gain(candidate) for candidate in candidates])
        order = np.argsort(-gains, kind="stable")
        guided_count = min(round(_GUIDED_FRACTION * count), int((gains > 0).sum()))
        indices = [*order[:guided_count], *self._rng.permutation(order[guided_count:])]
        return [candidates[index] for index in indices[:count]]

    def _compute_imitation_gain(self, candidate: Candidate) -> float:
        return float((self._current.errors - candidate.errors).sum()) * candidate.length_discount

    def _compute_errors(self, outputs: Any) -> Float64Array:
        """Return the squared error on each turn of `outputs`, which is indexed [output, row] or has a single row."""
        return np.asarray(((encode_targets(self._signature, outputs) - self._targets) ** 2).sum(axis=1))

    def _build_candidate(self, edits: Edits) -> Candidate:
        rules = self._editable_rules.build_policy(edits)
        decision = self._turns.query_policy(rules.extend_signature(self._signature))
        return Candidate(edits, rules, self._compute_errors(decision.outputs), decision.outputs, decision.rule_indices)

    def _build_valid_candidates(self, edit_lists: Iterable[Edits]) -> list[Candidate]:
        """Return a candidate for each of `edit_lists` that is not too long, and leaves every value in its range."""
        candidates = []
        for edits in edit_lists:
            if len(edits) <= MAX_EDITS:
                with suppress(TurnlinkError):
                    candidates.append(self._build_candidate(edits))
        return candidates

    def _iter_number_changes(self, excluded_texts: Container[str | None]) -> Iterator[Candidate]:
        """Vary the numbers of the user's text and of the accepted edits, and yield a few values in each direction."""
        edits = self._edits
        unchanged_numbers = [
            number_edit
            for number_edit in self._editable_rules.list_number_edits()
            if not any(map(number_edit.conflicts_with, edits))
        ]
        numbers = [
            (index, edit, token)
            for index, edit in (*enumerate(edits), *((len(edits), edit) for edit in unchanged_numbers))
            for token in self._editable_rules.layout.find_numbers(edit.content)
            if index < MAX_EDITS
        ]
        for number_index in np.sort(self._rng.permutation(len(numbers))[:_MAX_VARIED_NUMBERS]):
            index, edit, token = numbers[number_index]
            content_template = edit.content[: token.start] + PLACEHOLDER + edit.content[token.end :]
            template = edit.clause_template.replace(PLACEHOLDER, content_template)
            number = edit.content[token.start : token.end]
            for alternatives in list_alternative_numbers(number, template, edit.domain, self._signature, self._inputs):
                contents = (content_template.replace(PLACEHOLDER, alternative) for alternative in alternatives)
                edit_lists = (
                    (*edits[:index], edit._replace(content=content), *edits[index + 1 :])
                    for content in contents
                    if content != edit.original_content
                )
                steps = self._build_valid_candidates(edit_lists)
                yield from self._select_steps([step for step in steps if step.rules.source_text not in excluded_texts])

    def _select_steps(self, steps: list[Candidate]) -> list[Candidate]:
        """Return a random one of `steps` that changes a decision, and the one that improves imitation most, if any."""
        steps = [step for step in steps if not np.array_equal(step.outputs, self._current.outputs)]
        if not steps:
            return []
        best_step = max(steps, key=self._compute_imitation_gain)
        random_step = steps[self._rng.integers(len(steps))]
        return [best_step, random_step] if self._compute_imitation_gain(best_step) > 0 else [random_step]

    def _iter_other_edits(self) -> Iterator[Edits]:
        """Yield the edit lists that revert an accepted edit or change the structure of the rules."""
        editable_rules, edits = self._editable_rules, self._edits
        typed_rules = editable_rules.layout.rules
        rule_indices, insertion_indices = editable_rules.locate_rules(edits)
        yield from (edits[:index] + edits[index + 1 :] for index in range(len(edits)))
        for rule_index, current_index in rule_indices.items():
            fired_mask = self._current.rule_indices == current_index
            new_edits = list(self._iter_value_edits(rule_index, fired_mask))
            if rule_index < len(typed_rules) and typed_rules[rule_index].conditions:
                yield from (append_edit(edits, edit) for edit in editable_rules.iter_drop_condition_edits(rule_index))
                drop_edits = append_edit(edits, editable_rules.create_drop_rule_edit(rule_index))
                # Every prefix of the edits is measured, so one typed rule must remain even without the added ones.
                if len(rule_indices.keys() - {len(typed_rules)}) > 1:
                    yield drop_edits
                fallback_errors = self._compute_fallback_errors(current_index)
                if condition := self._fit_condition((fallback_errors - self._current.errors) * fired_mask):
                    new_edits.insert(0, editable_rules.create_add_condition_edit(rule_index, condition[0]))
            yield from (append_edit(edits, edit) for edit in new_edits)
        yield from ((*edits, edit) for edit in self._iter_new_rules(insertion_indices))

    def _compute_fallback_errors(self, current_index: int) -> Float64Array:
        """Return the imitation errors of the current rules without the one at `current_index`."""
        rules = self._current.rules.extend_signature(self._signature).rules
        other_rules = RuleList(self._signature, [rules[:current_index] + rules[current_index + 1 :]])
        return self._compute_errors(self._turns.query_policy(other_rules).outputs)

    def _fit_condition(self, gains: Float64Array) -> tuple[str, Any] | None:
        """Return the text and the row mask of the one-input condition whose rows have the largest total `gains`."""
        if not (clause := self._clause_search.find_best_clause(np.rint(FIXED_POINT_SCALE * gains), 1)[0]):
            return None
        (input_index,), (weight,), threshold = clause
        name = self._signature.inputs[input_index]
        condition = Condition.on(name, "<=" if weight > 0 else ">", weight * threshold)
        condition = round_condition(condition, self._signature.inputs, self._inputs[:, gains != 0])
        _, operator, threshold = express_with_levels(condition, self._input_levels)
        return f"{quote_identifier(name)} {operator} {format_number(threshold)}", clause.compute_mask(self._inputs)

    def _fit_action(self, row_mask: Any) -> tuple[float, ...]:
        """Return the rounded constant outputs that imitate the teacher best on the turns in `row_mask`."""
        values = decode_targets(self._signature, self._targets[row_mask].mean(axis=0))
        return round_output_values(self._signature, values)

    def _iter_value_edits(self, rule_index: int, fired_mask: Any) -> Iterator[Edit]:
        """Yield edits that set each output of a rule to the teacher's typical value, or to a linear function."""
        if not fired_mask.any():
            return
        for output_index, (name, value) in enumerate(
            zip(self._signature.outputs, self._fit_action(fired_mask), strict=True)
        ):
            for value_text in filter(None, (format_number(value), self._fit_linear_value(output_index, fired_mask))):
                edit = self._editable_rules.create_set_value_edit(rule_index, name, value_text)
                # A marked constant is changed as a number, which keeps its marker and respects its bounds.
                replaced_text = "".join(self._editable_rules.layout.get_text(span) for span, _ in edit.replacements)
                if not any(token.domain for token in self._editable_rules.layout.find_numbers(replaced_text)):
                    yield edit

    def _fit_linear_value(self, output_index: int, row_mask: Any) -> str | None:
        """Regress a continuous output on its most correlated input, where the teacher's value is not at a bound."""
        output = list(self._signature.outputs.values())[output_index]
        values = self._turns.outputs[output_index].astype(np.float64)
        row_mask = row_mask & (values > output.low) & (values < output.high)
        if output.choices or row_mask.sum() < _MIN_REGRESSION_ROWS or not np.ptp(values[row_mask]):
            return None
        inputs, values = self._inputs[:, row_mask], values[row_mask]
        covariances = ((inputs - inputs.mean(axis=1, keepdims=True)) * (values - values.mean())).mean(axis=1)
        input_stds = np.where(self._categorical_mask | (np.ptp(inputs, axis=1) == 0), np.inf, inputs.std(axis=1))
        correlations = np.abs(covariances) / input_stds / values.std()
        if correlations.max(initial=0) < _MIN_CORRELATION:
            return None
        index = int(correlations.argmax())
        slope = round_to_significant_digits(covariances[index] / input_stds[index] ** 2, 2)
        intercept = round_to_scale(values.mean() - slope * inputs[index].mean(), (output.high - output.low) / 7)
        term = f"{format_number(slope)} * {quote_identifier(self._signature.inputs[index])}"
        return f"{term} {'-' if intercept < 0 else '+'} {format_number(abs(intercept))}" if intercept else term

    def _iter_new_rules(self, insertion_indices: dict[int, int]) -> Iterator[Edit]:
        """Grow rules from turns sampled by imitation error, each inserted first or before the rule that fired."""
        errors, fired_indices = self._current.errors, self._current.rule_indices
        if not errors.any():
            return
        for seed_number, seed_row in enumerate(self._rng.choice(len(errors), _NEW_RULE_SEEDS, p=errors / errors.sum())):
            fired_index = 0 if seed_number % 2 else fired_indices[seed_row]
            rule_index = max(index for index, new_index in insertion_indices.items() if new_index <= fired_index)
            row_mask = fired_indices >= insertion_indices[rule_index]
            action = self._fit_action([seed_row])
            conditions = []
            for _ in range(_MAX_NEW_CONDITIONS):
                gains = (errors - self._compute_errors(np.array(action)[:, None])) * row_mask
                if not (condition := self._fit_condition(gains)) or not (row_mask & condition[1]).any():
                    break
                conditions.append(condition[0])
                row_mask &= condition[1]
                action = self._fit_action(row_mask)
                assignments = [
                    f"{quote_identifier(name)} = {format_number(value)}"
                    for (name, output), value in zip(self._signature.outputs.items(), action, strict=True)
                    if name in self._current.rules.signature.outputs
                    or value != round_output_value(output, output.default)
                ]
                yield self._editable_rules.create_add_rule_edit(rule_index, conditions, assignments)
