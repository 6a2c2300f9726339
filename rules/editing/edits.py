"""Edits to typed rules. Each refers to the user's original text, so that a later change can revise an earlier one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...bridge.expressions import quote_identifier
from ...bridge.protocol.description import Parameter
from ...learner.loading.clause_parser import ASSIGNMENT_PATTERN
from ...learner.loading.labels import resolve_labels
from ...learner.loading.markers import remove_markers
from ...learner.loading.rule_layout import RuleLayout, Span
from ...learner.loading.rule_text import RuleTextParser
from ...learner.policies import RuleList, Signature

PLACEHOLDER = "\0"
"""Stands for `Edit.content` in a template."""


class Edit(NamedTuple):
    """One change to the text. Templates contain `PLACEHOLDER`.

    Attributes:
        description_template: A sentence that tells the user what to change.
        content: The new text whose numbers a search may vary.
        replacements: The template that replaces each span.
        clause_template: The condition or assignment that `content` is part of.
        domain: The bounds of `content`, if it is the value of a `tune(...)` marker.
        original_content: The number that `content` replaces, if any.
        dropped_index: The index of the rule that is dropped, if any.
        insertion_index: The index of the rule before which `content` is added as a rule, if any.
    """

    description_template: str
    content: str = ""
    replacements: tuple[tuple[Span, str], ...] = ()
    clause_template: str = PLACEHOLDER
    domain: Parameter | None = None
    original_content: str | None = None
    dropped_index: int | None = None
    insertion_index: int | None = None

    @property
    def description(self) -> str:
        return self.description_template.replace(PLACEHOLDER, self.content)

    def conflicts_with(self, other: Edit) -> bool:
        """Return whether both edits change the same text."""
        spans, other_spans = ([span for span, _ in edit.replacements] for edit in (self, other))
        return (
            any(span.has_overlap(other_span) for span in spans for other_span in other_spans)
            or any(span.rule_index == other.dropped_index for span in spans)
            or any(span.rule_index == self.dropped_index for span in other_spans)
        )


type Edits = tuple[Edit, ...]


def append_edit(edits: Edits, new_edit: Edit) -> Edits:
    """Return `edits` followed by `new_edit`, without those that it supersedes."""
    return (*(edit for edit in edits if not edit.conflicts_with(new_edit)), new_edit)


class EditableRules:
    """The typed rules `text`, and the edits that they admit. `signature` has all inputs and outputs of their view.

    Every `rule_index` refers to the original text.
    """

    def __init__(self, text: str, signature: Signature) -> None:
        self.layout = RuleLayout(RuleTextParser(text), (*signature.inputs, *signature.outputs))
        self._signature = signature

    def build_policy(self, edits: Edits) -> RuleList:
        """Parse the text after `edits`, which is the result's `source_text`. Raise TurnlinkError if it is invalid."""
        text = self.layout.format_text(
            [
                (span, template.replace(PLACEHOLDER, edit.content))
                for edit in edits
                for span, template in edit.replacements
            ],
            [edit.dropped_index for edit in edits if edit.dropped_index is not None],
            [(edit.insertion_index, edit.content) for edit in edits if edit.insertion_index is not None],
        )
        policy = RuleTextParser(text).build_policy(self._signature)
        policy.source_text = text
        return policy

    def locate_rules(self, edits: Edits) -> tuple[dict[int, int], dict[int, int]]:
        """Map original rule indices to those after `edits`. An implicit default rule counts as the last rule.

        Returns:
            The new index of each rule that is not dropped, and the index that a rule added before each rule would have.
        """
        rule_indices, insertion_indices = {}, {}
        new_index = 0
        for rule_index in range(len(self.layout.rules) + (not self.layout.parser.has_default_rule)):
            insertion_indices[rule_index] = new_index
            new_index += sum(edit.insertion_index == rule_index for edit in edits)
            if all(edit.dropped_index != rule_index for edit in edits):
                rule_indices[rule_index] = new_index
                new_index += 1
        return rule_indices, insertion_indices

    def _format_location(self, rule_index: int, offset: int = 0) -> str:
        return f"line {self.layout.find_line_number(Span(rule_index, offset, offset))}"

    def list_number_edits(self) -> list[Edit]:
        """Return an edit per number or label, which does not change it yet. Markers with one name share an edit."""
        edits: dict[object, Edit] = {}
        for rule in self.layout.rules:
            for clause_span in (*rule.conditions, *rule.assignments):
                clause = self.layout.get_text(clause_span)
                for start, end, domain, name in self.layout.find_numbers(clause):
                    span = clause_span._replace(start=clause_span.start + start, end=clause_span.start + end)
                    before, after = clause[:start], clause[end:]
                    if domain:
                        before, after = re.sub(r"(?i)tune\s*\(\s*$", "", before), after.partition(")")[2]
                    template = remove_markers(before) + PLACEHOLDER + remove_markers(after)
                    number = clause[start:end]
                    location = self._format_location(span.rule_index, span.start)
                    description = f'{location}: change "{template.replace(PLACEHOLDER, number)}" to "{template}"'
                    if number.startswith('"'):
                        signatures = self.layout.parser.list_signatures(self._signature)
                        number = re.split(r"[\s=:]", resolve_labels(clause[:end], signatures))[-1]
                    description += f", and every other marker with name={name}" if name in edits else ""
                    replacements = edits[name].replacements if name in edits else ()
                    edits[name or span] = Edit(
                        description, number, (*replacements, (span, PLACEHOLDER)), template, domain, number
                    )
        return list(edits.values())

    def create_drop_rule_edit(self, rule_index: int) -> Edit:
        rule = self.layout.rules[rule_index]
        return Edit(
            f'{self._format_location(rule_index)}: drop the rule "{remove_markers(rule.text)}"',
            dropped_index=rule_index,
        )

    def iter_drop_condition_edits(self, rule_index: int) -> Iterator[Edit]:
        """Yield an edit that drops each condition of a rule, if it has several."""
        rule = self.layout.rules[rule_index]
        for index, span in enumerate(rule.conditions if len(rule.conditions) > 1 else ()):
            if index:
                replacement = span._replace(start=rule.conditions[index - 1].end), ""
            else:  # the prefix moves to the second condition, which may be on another line
                replacement = Span(rule_index, 0, rule.conditions[1].start), rule.text[: span.start]
            condition = remove_markers(self.layout.get_text(span))
            location = self._format_location(rule_index, span.start)
            yield Edit(f'{location}: drop the condition "{condition}"', "", (replacement,))

    def create_add_condition_edit(self, rule_index: int, condition: str) -> Edit:
        """Return the edit that adds `condition` to a rule that already has one."""
        rule = self.layout.rules[rule_index]
        start, end = (
            Span(rule_index, offset, offset) for offset in (rule.conditions[0].start, rule.conditions[-1].end)
        )
        suffix = f" {self._match_case('AND')} {PLACEHOLDER}"
        replacements = ((start, "("), (end, f"){suffix}")) if rule.is_disjunction else ((end, suffix),)
        return Edit(f'{self._format_location(rule_index)}: add the condition "{PLACEHOLDER}"', condition, replacements)

    def create_add_rule_edit(self, rule_index: int, conditions: list[str], assignments: list[str]) -> Edit:
        """Return the edit that adds a rule before the one at `rule_index`, or at the end."""
        if_keyword, and_keyword, then_keyword = map(self._match_case, ("IF", " AND ", "THEN"))
        text = f"{if_keyword} {and_keyword.join(conditions)} {then_keyword} {', '.join(assignments)}"
        is_last = rule_index == len(self.layout.rules)
        location = "at the end" if is_last else f"before {self._format_location(rule_index)}"
        return Edit(f'{location}: add the rule "{PLACEHOLDER}"', text, insertion_index=rule_index)

    def create_set_value_edit(self, rule_index: int, output_name: str, value: str) -> Edit:
        """Return the edit that makes a rule, or the implicit default rule, assign `value` to `output_name`."""
        template = f"{quote_identifier(output_name)} = {PLACEHOLDER}"
        if rule_index == len(self.layout.rules):
            text = f"{self._match_case('OTHERWISE')} {template.replace(PLACEHOLDER, value)}"
            return Edit(f'at the end: add the rule "{PLACEHOLDER}"', text, insertion_index=rule_index + 1)
        rule = self.layout.rules[rule_index]
        location = self._format_location(rule_index, rule.action.start)
        for span in rule.assignments:
            text = self.layout.get_text(span)
            match = ASSIGNMENT_PATTERN.fullmatch(self.layout.mask_names(text))
            if match and text[: match.end(2)].strip("`") == output_name:
                replacement = span._replace(start=span.start + match.start(3)), PLACEHOLDER
                description = f'{location}: change "{remove_markers(text)}" to "{template}"'
                return Edit(description, value, (replacement,), template)
        end = rule.action._replace(start=rule.action.end)
        replacement = (end, f", {template}") if rule.assignments else (rule.action, template)
        return Edit(f'{location}: also set "{template}"', value, (replacement,), template)

    def _match_case(self, keyword: str) -> str:
        """Return `keyword` in lowercase if the user's first rule has no uppercase keyword."""
        first_rule = self.layout.rules[0]
        prefix = first_rule.text[: (*first_rule.conditions, first_rule.action)[0].start]
        return keyword.lower() if prefix.islower() else keyword
