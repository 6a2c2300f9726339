"""The text format of rules: a formatter, and a parser that also accepts common hand-written variants."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...bridge.errors import TurnlinkError, format_suggestion, prefix_errors
from ...bridge.expressions import Expression, is_bare_identifier
from ...bridge.protocol.description import Parameter
from ..policies.base import PREVIOUS_PREFIX, Policy, Signature, validate_output_values
from ..policies.rule_list import Condition, Rule, RuleList
from ..policies.serialization import deserialize_signature, serialize_signature
from .clause_parser import (
    build_keyword_pattern,
    parse_assignments,
    parse_conditions,
    quote_names,
    split_top_level_text,
    strip_comment,
)
from .labels import resolve_labels
from .markers import find_markers, remove_markers

# Rule numbers and bullets are ignored: the line order determines the rule order.
_NUMBERING_PATTERN = r"(?:(?:rule\s*)?\(?\d+(?:\.\d+|[a-z])?(?:[.):]\s*|\s+)|[-*•]\s+)?"
_IF_PATTERN = build_keyword_pattern(r"(?:(?:else|otherwise),?\s+|el)?if")
_RULE_PREFIX_PATTERN = re.compile(
    rf"{_NUMBERING_PATTERN}(?:({_IF_PATTERN})|{build_keyword_pattern('otherwise|else|always')}[,:]?)", re.IGNORECASE
)
_WITH_LINE_PATTERN = re.compile(r"with\s+(\w+)(?:\.(.+?))?\s*:\s*(.+)", re.IGNORECASE)
_CONTINUATION_PATTERN = re.compile(build_keyword_pattern("then|and|or"), re.IGNORECASE)
_INCOMPLETE_LINE_PATTERN = re.compile(
    rf"(?:{build_keyword_pattern('then|and|or|otherwise|else|always')}|[,:])$", re.IGNORECASE
)
# Matches a THEN clause that is detached from its rule, but not the notes that the `boolean` extractor prints.
_ASSIGNMENT_PATTERN = re.compile(r"[\w.]+\s*=(?!.* if )")
_RULE_SUFFIX_PATTERN = re.compile(r"(?:\s*\((?:under )?[\d.]+ ?% of turns\))?[.;]?$")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _ParsedRule(NamedTuple):
    """A parsed rule whose `values` hold only the outputs that its text assigns."""

    line_number: int
    conditions: tuple[Condition | Expression, ...]
    values: dict[str, float | Expression]

    def iter_input_names(self) -> Iterator[str]:
        return Rule(self.conditions, tuple(self.values.values())).iter_input_names()


def format_signature_directives(policy: Policy) -> list[str]:
    """Return the WITH lines that declare the parts of the signature that the rules of `policy` do not imply."""
    signature = policy.signature
    entries = serialize_signature(signature)
    default_entries = serialize_signature(Signature())
    outputs = entries.pop("outputs")
    if all(map(is_bare_identifier, signature.inputs)):
        del entries["inputs"]
    entries = {key: value for key, value in entries.items() if value != default_entries.get(key)}
    if isinstance(policy, RuleList) and policy.requires_float64:
        entries["doubles"] = True
    for name, output in outputs.items():
        entries[f"outputs.{name}"] = {key: value for key, value in output.items() if value != "linear"}
    return [
        f"WITH {key}: {value if key == 'view' else json.dumps(value, ensure_ascii=False)}"
        for key, value in entries.items()
    ]


def renumber_rules(lines: Sequence[str]) -> list[str]:
    """Return `lines` with the rules renumbered from 1. A single rule gets no number."""
    rule_line_indices = [index for index, line in enumerate(lines) if _RULE_PREFIX_PATTERN.match(line)]
    numbered_lines = list(lines)
    width = len(str(len(rule_line_indices)))
    for rule_number, index in enumerate(rule_line_indices, 1):
        unnumbered_line = re.sub(f"^{_NUMBERING_PATTERN}", "", lines[index], flags=re.IGNORECASE)
        numbered_lines[index] = (
            f"{rule_number:>{width}}. {unnumbered_line}" if len(rule_line_indices) > 1 else unnumbered_line
        )
    return numbered_lines


def format_policy(policy: Policy) -> str:
    """Return a description of `policy`. If it consists of rules, `RuleTextParser` parses it to an equivalent policy."""
    lines = policy.lines()
    with_lines = format_signature_directives(policy) if _RULE_PREFIX_PATTERN.match(lines[0]) else []
    return join_paragraphs(renumber_rules(lines), with_lines)


def get_source_text(policy: Policy) -> str | None:
    """Return the user's text of tuned rules, or None if `policy` has none or no longer agrees with it."""
    if isinstance(policy, RuleList) and policy.source_text:
        with suppress(TurnlinkError):
            parsed_policy = RuleTextParser(policy.source_text).build_policy(policy.signature)
            if parsed_policy.to_dict()["rules"] == policy.to_dict()["rules"]:
                return policy.source_text
    return None


def serialize_policy_text(policy: Policy) -> str:
    """Return the user's text or else `format_policy(policy)`. Raise TurnlinkError if that is not a list of rules."""
    if source_text := get_source_text(policy):
        return source_text
    text = format_policy(policy)
    try:
        RuleTextParser(text).build_policy()
    except TurnlinkError:
        raise TurnlinkError(f"a {policy.kind} policy cannot be saved as rules; use a .json path") from None
    return text


def format_warnings(warnings: Sequence[str]) -> str:
    """Return `warnings` as comment lines, to precede the text of a rule list."""
    return "".join(f"# Warning: {' '.join(warning.split())}\n" for warning in warnings)


def join_paragraphs(*paragraphs: Sequence[str]) -> str:
    """Join the non-empty `paragraphs`, each a sequence of lines, with blank lines between them."""
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


class RuleTextParser:
    """A parser for the rules and WITH lines in `text`.

    After the default rule and a blank line, other text is ignored as notes. The constructor validates the line
    structure, and `build_policy` parses the clauses.

    Attributes:
        text: The text as written.
        rule_lines: The first line number of each rule, and its text without comments and line breaks.
        has_default_rule: Whether the last rule is OTHERWISE or ALWAYS.
        markers: The `tune(...)` markers in the rules. `build_policy` uses their present values.
    """

    def __init__(self, text: str) -> None:
        self.rule_lines: list[tuple[int, str]] = []
        self._with_lines: list[str] = []
        self._settings = serialize_signature(Signature())
        self.has_default_rule = in_notes = False
        self.text = text
        lines_before_notes = text.splitlines(keepends=True)
        for line_number, line in _iter_logical_lines(text):
            with prefix_errors(f"line {line_number}"):
                if not line:
                    if in_notes := self.has_default_rule:
                        del lines_before_notes[line_number:]
                elif setting_match := _WITH_LINE_PATTERN.fullmatch(line):
                    self._apply_setting(*setting_match.groups())
                    self._with_lines.append(line)
                elif prefix_match := _RULE_PREFIX_PATTERN.match(line):
                    if self.has_default_rule:
                        raise TurnlinkError("this rule is unreachable, because it follows OTHERWISE or ALWAYS")
                    self.has_default_rule = not prefix_match[1]
                    self.rule_lines.append((line_number, line))
                elif not in_notes or _ASSIGNMENT_PATTERN.match(line):
                    raise TurnlinkError(f"expected IF, OTHERWISE, ALWAYS or a # comment, not {line!r}")
        if not self.rule_lines:
            raise TurnlinkError("the file contains no rules; expected at least one IF or ALWAYS line")
        self.markers = find_markers(lines_before_notes)

    @property
    def view(self) -> str | None:
        """The view that a WITH line declares, or None."""
        view: str | None = self._settings["view"]
        return view

    def format_text(self) -> str:
        """Return the rules and WITH lines as written, but renumbered and without comments or notes."""
        return join_paragraphs(renumber_rules([line for _, line in self.rule_lines]), self._with_lines)

    def _apply_setting(self, key: str, output_name: str | None, value_text: str) -> None:
        """Store the value of a `WITH key: value` or `WITH outputs.name: value` line."""
        key = key.lower()
        valid_keys = serialize_signature(Signature()).keys() | {"decide_every", "squads", "team", "doubles"}
        if key not in valid_keys or bool(output_name) != (key == "outputs"):
            suggestion = format_suggestion(key, sorted(valid_keys - {"outputs"}))
            raise TurnlinkError(f"invalid WITH key {key!r}; {suggestion}")
        try:
            value = value_text if key == "view" else json.loads(value_text)
        except ValueError as error:
            raise TurnlinkError(f"the value of {key} must be JSON, got {value_text!r}: {error}") from None
        if output_name:
            self._settings[key][output_name] = value
        else:
            self._settings[key] = value

    def list_signatures(self, target_signature: Signature | None) -> list[Signature]:
        """Return `target_signature`, if any, followed by the signature that the WITH lines declare."""
        view = self.view or (target_signature and target_signature.view) or "features"
        declared_signature = deserialize_signature(self._settings | {"view": view})
        return [target_signature, declared_signature] if target_signature else [declared_signature]

    def build_policy(self, target_signature: Signature | None = None) -> RuleList:
        """Return a rule list whose signature has only the inputs and outputs that the rules use.

        Args:
            target_signature: The available inputs and outputs. If None, each output is defined by its WITH line, or
                else inferred from the values that the rules assign to it.

        Raises:
            TurnlinkError: If a rule is invalid, or an output cannot be inferred.
        """
        try:
            signatures = self.list_signatures(target_signature)
            declared_signature = signatures[-1]
            names = [name for signature in signatures for name in (*signature.inputs, *signature.outputs)]
            parsed_rules = [
                _parse_rule(line_number, quote_names(remove_markers(line), names), signatures)
                for line_number, line in self.rule_lines
            ]
            if not self.has_default_rule:
                parsed_rules.append(_ParsedRule(parsed_rules[-1].line_number, (), {}))
            outputs = (
                _select_assigned_outputs(parsed_rules, target_signature.outputs)
                if target_signature
                else _infer_outputs(parsed_rules, declared_signature.outputs)
            )
            rules = [_build_rule(parsed_rule, outputs) for parsed_rule in parsed_rules]
            used_inputs = dict.fromkeys(name for rule in rules for name in rule.iter_input_names())
            inferred_outputs = tuple(
                name for name in outputs if not target_signature and name not in declared_signature.outputs
            )
            return RuleList(
                replace(
                    declared_signature, outputs=outputs, inputs=tuple(used_inputs), inferred_outputs=inferred_outputs
                ),
                [rules],
                bool(self._settings.get("doubles")),
            )
        except (TypeError, ValueError) as error:
            raise TurnlinkError(str(error)) from None


def _iter_logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, line) pairs, with comments removed and continuation lines joined.

    A rule may continue on the next line after a comma, or before or after THEN, AND or OR.
    """
    start_line_number, pending_line = 0, ""
    for line_number, raw_line in enumerate(text.replace("\N{NO-BREAK SPACE}", " ").splitlines(), 1):
        line = strip_comment(raw_line)
        if raw_line.strip() and not line:
            continue
        if (
            line
            and _RULE_PREFIX_PATTERN.match(pending_line)
            and (_CONTINUATION_PATTERN.match(line) or _INCOMPLETE_LINE_PATTERN.search(pending_line))
        ):
            pending_line += f" {line}"
        else:
            yield start_line_number, pending_line
            start_line_number, pending_line = line_number, line
    yield start_line_number, pending_line


def split_rule(line: str) -> tuple[str, str | None, str]:
    """Split the rule `line` into its prefix, its conditions (None for a default rule) and its assignments."""
    prefix_match = _RULE_PREFIX_PATTERN.match(line)
    assert prefix_match
    body = _RULE_SUFFIX_PATTERN.sub("", line[prefix_match.end() :]).strip()
    if len(split_top_level_text(body, " ~ ")) > 1:
        raise TurnlinkError("cannot parse the ~ operator of a classifier system; use its .json policy file instead")
    if not prefix_match[1]:
        return prefix_match[0], None, body
    if len(clauses := split_top_level_text(body, rf",?\s*{build_keyword_pattern('then')}:?")) != 2:
        raise TurnlinkError(f"expected IF conditions THEN values, with balanced parentheses; got {line!r}")
    return prefix_match[0], clauses[0], clauses[1]


def _parse_rule(line_number: int, line: str, signatures: Sequence[Signature]) -> _ParsedRule:
    with prefix_errors(f"line {line_number}"):
        _, condition_text, assignment_text = split_rule(resolve_labels(line, signatures))
        conditions = () if condition_text in (None, "POSSIBLE") else parse_conditions(str(condition_text))
        return _ParsedRule(line_number, conditions, parse_assignments(assignment_text))


def _select_assigned_outputs(
    parsed_rules: list[_ParsedRule], available_outputs: Mapping[str, Parameter]
) -> dict[str, Parameter]:
    """Return the `available_outputs` that some rule assigns. Raise TurnlinkError if a rule assigns another name."""
    for rule in parsed_rules:
        for name in rule.values:
            if name not in available_outputs:
                hint = format_suggestion(name, available_outputs)
                raise TurnlinkError(f"line {rule.line_number}: unknown parameter {name!r}; {hint}")
    return {
        name: output for name, output in available_outputs.items() if any(name in rule.values for rule in parsed_rules)
    }


def _infer_outputs(parsed_rules: list[_ParsedRule], declared_outputs: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """Return a parameter for each assigned name, from `declared_outputs` or inferred from the assigned values."""
    outputs = {}
    input_names = {name for rule in parsed_rules for name in rule.iter_input_names()}
    for name in dict.fromkeys(name for rule in parsed_rules for name in rule.values):
        values = [rule.values.get(name) for rule in parsed_rules]
        constants = sorted({value for value in values if isinstance(value, float)})
        if name in declared_outputs:
            outputs[name] = declared_outputs[name]
        elif None in values:
            line_number = parsed_rules[values.index(None)].line_number
            raise TurnlinkError(
                f"line {line_number}: {name} is not assigned on every path, and its default value is "
                f"unknown without a simulator; assign {name} in every rule, and end with OTHERWISE"
            )
        elif any(input_name.endswith(PREVIOUS_PREFIX + name) for input_name in input_names):
            raise TurnlinkError(
                f"{PREVIOUS_PREFIX}{name} is initialized to the default of {name}, which is unknown without a "
                f'simulator; add a line such as WITH outputs.{name}: {{"default": 0, "low": 0, "high": 1}}'
            )
        elif any(isinstance(value, Expression) for value in values):
            outputs[name] = Parameter(0, -_FLOAT32_MAX, _FLOAT32_MAX)
        else:
            outputs[name] = Parameter(constants[-1], constants[0], constants[-1], choices=tuple(constants))
    return outputs


def _build_rule(parsed_rule: _ParsedRule, outputs: Mapping[str, Parameter]) -> Rule:
    """Convert `parsed_rule` to a `Rule`, validating its constants and using defaults for omitted `outputs`."""
    values: list[Any] = [parsed_rule.values.get(name, output.default) for name, output in outputs.items()]
    for (name, output), value in zip(outputs.items(), values, strict=True):
        if not isinstance(value, Expression):
            try:
                validate_output_values(Signature({name: output}), np.array([value], np.float64))
            except ValueError as error:
                raise TurnlinkError(f"line {parsed_rule.line_number}: {error}") from None
    return Rule(parsed_rule.conditions, tuple(values))
