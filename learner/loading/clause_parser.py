"""Parsers for the clauses of a text rule: the conditions after IF, and the assignments after THEN."""

import ast
import math
import re
from collections.abc import Iterable

from ...bridge.errors import TurnlinkError
from ...bridge.expressions import Expression, is_bare_identifier
from ..policies.rule_list import OPERATOR_SWAP_TABLE, Condition

ASSIGNMENT_PATTERN = re.compile(r"(?:`([^`]+)`|([^\W\d][\w.]*))\s*(?:==?|:=?)\s*(.+)")
"""Matches `name = value`. The groups are a quoted name, a bare name and the value."""

LABEL_PATTERN = r'(?<!\w)"(?:[^"\\]|\\.)*"'
"""Matches the label of a choice, which is a JSON string."""

QUOTED_PATTERN = rf"`[^`]*`|{LABEL_PATTERN}"
"""Matches a name in backticks or a label, within which no character has a special meaning."""

_OPERATORS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_CONSTANT_KEY = ""  # the key of the constant term in a mapping from input names to weights
_BOOLEAN_LITERALS = {"true": 1.0, "false": 0.0}


def quote_names(text: str, names: Iterable[str]) -> str:
    """Return `text` with backticks around each of `names` that is not a valid bare identifier."""
    names_to_quote = sorted((name for name in names if not is_bare_identifier(name)), key=len, reverse=True)
    if not names_to_quote:
        return text
    name_pattern = build_keyword_pattern("|".join(map(re.escape, names_to_quote)))
    return re.sub(f"({QUOTED_PATTERN})|({name_pattern})", _quote_match, text)


def _quote_match(match: re.Match[str]) -> str:
    return match[1] or f"`{match[2]}`"


def split_top_level_text(text: str, separator_pattern: str) -> list[str]:
    """Split `text` at the case-insensitive regex `separator_pattern`, outside parentheses and quoted text."""
    parts = []
    depth = start = 0
    for match in re.finditer(rf"{QUOTED_PATTERN}|(\()|(\))|({separator_pattern})", text, re.IGNORECASE):
        if match[1]:
            depth += 1
        elif match[2]:
            depth -= 1
        elif match[3] and depth == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def strip_comment(line: str) -> str:
    """Return `line` without its comment and its surrounding whitespace."""
    return split_top_level_text(line, r"(?<!\S)(?:#|//)")[0]


def build_keyword_pattern(keyword: str) -> str:
    """Return a regular expression that matches `keyword`, except as part of a longer name."""
    return rf"(?<![\w.])(?:{keyword})(?![\w.])"


def _parse_expression(text: str) -> Expression:
    """Parse `text`, in which `true` and `false` mean 1 and 0."""
    pattern = rf"(`[^`]*`)|{build_keyword_pattern('|'.join(_BOOLEAN_LITERALS))}"
    return Expression(re.sub(pattern, _replace_boolean_literal, text, flags=re.IGNORECASE))


def _replace_boolean_literal(match: re.Match[str]) -> str:
    return match[1] or f"{_BOOLEAN_LITERALS[match[0].lower()]:g}"


def split_conditions(text: str) -> tuple[list[str], bool]:
    """Return the operands of the outermost AND or OR of `text`, and whether that operator is OR."""
    if len(operands := split_top_level_text(text, build_keyword_pattern("or"))) > 1:
        return operands, True
    return split_top_level_text(text, build_keyword_pattern("and")), False


def parse_conditions(text: str) -> tuple[Condition | Expression, ...]:
    """Parse `text` into a conjunction of conditions.

    A linear comparison becomes a `Condition`, so that printed rules use the same arithmetic as when they were scored.
    """
    operands, is_disjunction = split_conditions(text)
    parts = [text] if is_disjunction else operands
    return tuple(condition for part in parts for condition in _extract_linear_conditions(_parse_expression(part)))


def _extract_linear_conditions(expression: Expression) -> list[Condition | Expression]:
    """Return one `Condition` per operator of a chained linear comparison, or `[expression]` for anything else."""
    if not isinstance(tree := expression.tree, ast.Compare):
        return [expression]
    operands = [_parse_linear_terms(operand, expression.names) for operand in (tree.left, *tree.comparators)]
    conditions: list[Condition | Expression] = []
    for left, operator_node, right in zip(operands, tree.ops, operands[1:], strict=False):
        if left is None or right is None:
            return [expression]
        operator = _OPERATORS[type(operator_node)]
        if left.keys() == {_CONSTANT_KEY}:
            left, operator, right = right, operator.translate(OPERATOR_SWAP_TABLE), left
        terms = _add_scaled_terms(left, right, -1)
        threshold = 0.0 - terms.pop(_CONSTANT_KEY, 0.0)
        if not all(map(math.isfinite, (threshold, *terms.values()))):
            raise TurnlinkError(f"{expression.text!r} contains a number that overflows float64")
        conditions.append(Condition(tuple(terms.items()), operator, threshold))
    return conditions


def _add_scaled_terms(left: dict[str, float], right: dict[str, float], weight: float) -> dict[str, float]:
    """Return the linear combination `left + weight * right`."""
    return {name: left.get(name, 0.0) + weight * right.get(name, 0.0) for name in left | right}


def _parse_linear_terms(node: ast.expr, names: tuple[str, ...]) -> dict[str, float] | None:
    """Return the weight of each input and the constant term of `node`, or None if it is not linear."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return {_CONSTANT_KEY: float(number)}
        case ast.Name(id=name):
            return {names[int(name[1:])]: 1.0}
        case ast.UnaryOp(op=ast.USub(), operand=operand) if operand_terms := _parse_linear_terms(operand, names):
            return _add_scaled_terms({}, operand_terms, -1)
        case ast.BinOp(left=left_node, op=operator_node, right=right_node):
            left = _parse_linear_terms(left_node, names)
            right = _parse_linear_terms(right_node, names)
            if not left or not right:
                return None
            if isinstance(operator_node, ast.Add | ast.Sub):
                return _add_scaled_terms(left, right, 1 if isinstance(operator_node, ast.Add) else -1)
            for factor, terms in ((left, right), (right, left)):
                if isinstance(operator_node, ast.Mult) and factor.keys() == {_CONSTANT_KEY}:
                    return _add_scaled_terms({}, terms, factor[_CONSTANT_KEY])
    return None


def split_assignments(text: str) -> list[str]:
    """Return each `name = value` of `text`, or nothing if it is `the defaults`."""
    if re.fullmatch(r"(the\s+)?defaults?", text, re.IGNORECASE):
        return []
    return split_top_level_text(text, rf"[,;]|{build_keyword_pattern('and')}(?=\s*(?:`[^`]*`|[\w.]+)\s*=(?!=))")


def parse_assignments(text: str) -> dict[str, float | Expression]:
    """Parse `name = value, ...`. A value that reads no input is evaluated to a float."""
    values: dict[str, float | Expression] = {}
    for assignment in split_assignments(text):
        if not (match := ASSIGNMENT_PATTERN.fullmatch(assignment)):
            raise TurnlinkError(f"expected NAME = VALUE, with a point as the decimal separator, not {assignment!r}")
        if (name := match[1] or match[2]) in values:
            raise TurnlinkError(f"the parameter {name} is assigned twice in one rule")
        expression = _parse_expression(match[3])
        values[name] = expression if expression.names else float(expression({}))
    return values
