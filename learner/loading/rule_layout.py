"""The positions of the clauses and numbers in typed rules, and changes to the text that keep comments and layout."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...bridge.expressions import is_bare_identifier
from ...bridge.protocol.description import Parameter
from .clause_parser import QUOTED_PATTERN, build_keyword_pattern, split_assignments, split_conditions, strip_comment
from .markers import find_markers
from .rule_text import RuleTextParser, split_rule

# The first three alternatives consume digits that must not change: those of a marker, an exponent and a name.
_TOKEN_PATTERN = re.compile(
    r"tune\s*\([^()]*\)|\*\*\s*\(?-?[\d.]+|(?!(?:true|false)(?![\w.]))[^\W\d][\w.]*"
    r"|(?P<number>true|false|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)",
    re.IGNORECASE,
)
_UNARY_MINUS_PATTERN = re.compile(
    rf"(?:^|[^\w.)\s]|{build_keyword_pattern('if|and|or|not')})\s*[-\N{{MINUS SIGN}}\N{{EN DASH}}]$", re.IGNORECASE
)
_DROPPED_RULE_PREFIX = "# dropped: "


class Span(NamedTuple):
    """The offsets `start` to `end` in the text of the rule at `rule_index`, after its lines are joined."""

    rule_index: int
    start: int
    end: int

    def has_overlap(self, other: Span) -> bool:
        return self.rule_index == other.rule_index and self.start < other.end and other.start < self.end


class NumberToken(NamedTuple):
    """The offsets of a number in a clause. For the value of a `tune(...)` marker, also its domain and explicit name."""

    start: int
    end: int
    domain: Parameter | None = None
    name: str | None = None


class RuleSpans(NamedTuple):
    """The parts of one typed rule.

    Attributes:
        line_number: The number of its first line.
        text: Its lines, joined and without comments.
        conditions: The operands of its outermost AND or OR.
        is_disjunction: Whether that operator is OR.
        action: The text after THEN, OTHERWISE or ALWAYS.
        assignments: Each `name = value` in `action`.
    """

    line_number: int
    text: str
    conditions: list[Span]
    is_disjunction: bool
    action: Span
    assignments: list[Span]


class RuleLayout:
    """The rules of `parser` as spans of text. `names` are those of the available inputs and outputs."""

    def __init__(self, parser: RuleTextParser, names: Iterable[str]) -> None:
        self.parser = parser
        self._lines = parser.text.splitlines(keepends=True)
        self._newline = "\r\n" if "\r\n" in parser.text else "\n"
        special_names = sorted((name for name in names if not is_bare_identifier(name)), key=len, reverse=True)
        patterns = [QUOTED_PATTERN, *(build_keyword_pattern(re.escape(name)) for name in special_names)]
        self._special_name_pattern = re.compile("|".join(patterns))
        self.rules = [self._locate_clauses(index, *rule_line) for index, rule_line in enumerate(parser.rule_lines)]

    def mask_names(self, text: str) -> str:
        """Return `text` with underscores over each name that needs backticks, and zeros over each label."""
        return self._special_name_pattern.sub(lambda match: ("0" if match[0][0] == '"' else "_") * len(match[0]), text)

    def get_text(self, span: Span) -> str:
        return self.rules[span.rule_index].text[span.start : span.end]

    def _locate_clauses(self, rule_index: int, line_number: int, text: str) -> RuleSpans:
        masked_text = self.mask_names(text)

        def locate_parts(parts: Sequence[str], offset: int) -> list[Span]:
            spans = []
            for part in parts:
                start = re.compile(rf"(?<!\w){re.escape(part)}").search(masked_text, offset)
                offset = (start.start() if start else masked_text.index(part, offset)) + len(part)
                spans.append(Span(rule_index, offset - len(part), offset))
            return spans

        prefix, condition_text, assignment_text = split_rule(masked_text)
        operands, is_disjunction = split_conditions(condition_text) if condition_text else ([], False)
        *conditions, action = locate_parts([*operands, assignment_text], len(prefix))
        assignments = locate_parts(split_assignments(assignment_text), action.start)
        conditions = [] if condition_text == "POSSIBLE" else conditions
        return RuleSpans(line_number, text, conditions, is_disjunction, action, assignments)

    def find_numbers(self, clause: str) -> list[NumberToken]:
        """Return the labels of `clause` and its numbers other than exponents, with any unary sign."""
        masked_clause = self.mask_names(clause)
        tokens = [
            NumberToken(marker.start, marker.end, marker.domain, None if " " in marker.name else marker.name)
            for marker in find_markers([masked_clause])
        ]
        for match in _TOKEN_PATTERN.finditer(masked_clause):
            if match["number"]:
                is_negative = bool(_UNARY_MINUS_PATTERN.search(masked_clause[: match.start()]))
                tokens.append(NumberToken(match.start() - is_negative, match.end()))
        return sorted(tokens, key=lambda token: token.start)

    def _iter_segments(self, rule_index: int) -> Iterator[tuple[int, int, int]]:
        """Yield the index of each line of a rule, and the start and end of its code in the rule's text."""
        rule = self.rules[rule_index]
        offset = 0
        for line_index in range(rule.line_number - 1, len(self._lines)):
            if offset < len(rule.text) and (length := len(strip_comment(self._lines[line_index]))):
                yield line_index, offset, offset + length
                offset += length + 1

    def find_line_number(self, span: Span) -> int:
        """Return the number of the line on which `span` starts."""
        return next(index + 1 for index, _, end in self._iter_segments(span.rule_index) if span.start <= end)

    def _find_insertion_line(self, rule_index: int) -> int:
        """Return the index of the line at which the comments above a rule start, or the one after the last rule."""
        if rule_index >= len(self.rules):
            return max(self._iter_segments(len(self.rules) - 1))[0] + 1
        line_index = self.rules[rule_index].line_number - 1
        while line_index and self._lines[line_index - 1].strip() and not strip_comment(self._lines[line_index - 1]):
            line_index -= 1
        return line_index

    def format_text(
        self,
        replacements: Iterable[tuple[Span, str]] = (),
        dropped_indices: Collection[int] = (),
        new_rules: Iterable[tuple[int, str]] = (),
    ) -> str:
        """Return the text with changes. Everything else, including every comment, stays as it is.

        Args:
            replacements: New texts for spans that do not overlap.
            dropped_indices: The indices of the rules to comment out.
            new_rules: The index of the rule that each new rule precedes, and its text. A later one is put first.
        """
        lines = list(self._lines)
        indents = [len(line) - len(line.lstrip()) for line in lines]
        for span, new_text in sorted(replacements, reverse=True):
            for line_index, start, end in reversed(list(self._iter_segments(span.rule_index))):
                if start <= span.end and span.start <= end:
                    line, shift = lines[line_index], indents[line_index] - start
                    line = line[: max(span.start, start) + shift] + new_text + line[min(span.end, end) + shift :]
                    lines[line_index] = line if line.strip() else ""
                    new_text = ""
        for rule_index in dropped_indices:
            for line_index, _, _ in self._iter_segments(rule_index):
                lines[line_index] = _DROPPED_RULE_PREFIX + lines[line_index]
        if not self.parser.text.endswith(("\n", "\r")):
            lines[-1] += self._newline
        lines.append("")
        for rule_index, text in sorted(new_rules, key=lambda new_rule: -new_rule[0]):
            neighbor_index = self.rules[min(rule_index, len(self.rules) - 1)].line_number - 1
            indent = self._lines[neighbor_index][: indents[neighbor_index]]
            line_index = self._find_insertion_line(rule_index)
            lines[line_index] = indent + text + self._newline + lines[line_index]
        text = "".join(lines)
        return text if self.parser.text.endswith(("\n", "\r")) else text.removesuffix(self._newline)
