"""Arithmetic expressions written by users: names, numbers, + - * / **, comparisons and logical operators.

Expressions are parsed with `ast` and interpreted; they are never executed as Python. A name with characters other than
letters, digits, underscores and dots is quoted with backticks.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from .errors import TurnlinkError, format_suggestion
from .protocol.step_data import Float64Array

MAX_EXPRESSION_LENGTH = 2000

_IDENTIFIER_PATTERN = re.compile(r"`([^`]+)`|(?<![\w.])([^\W\d][\w.]*)(\s*\()?")
_LOGICAL_KEYWORDS = ("and", "or", "not")
_UNICODE_OPERATOR_TABLE = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{MULTIPLICATION SIGN}": "*", "≤": "<=", "≥": ">=", "≠": "!="}
)
_SINGLE_EQUALS_PATTERN = re.compile(r"(?<![<>=!])=(?![<>=])")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
}
_UNARY_FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": np.abs, "sqrt": np.sqrt}
# With np.minimum and np.maximum, the choice between 0 and -0 would depend on the CPU.
_VARIADIC_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda a, b: np.where((a < b) | np.isnan(a), a, b),
    "max": lambda a, b: np.where((a > b) | np.isnan(a), a, b),
}


def is_bare_identifier(name: str) -> bool:
    """Return whether `name` can appear in an expression without backticks."""
    return bool(re.fullmatch(r"[^\W\d][\w.]*", name)) and name.lower() not in _LOGICAL_KEYWORDS


def quote_identifier(name: str) -> str:
    """Return `name`, quoted with backticks if an expression requires them."""
    return name if is_bare_identifier(name) else f"`{name}`"


class Expression:
    """A parsed expression, callable on scalars or arrays. Comparisons evaluate to 1 or 0.

    Attributes:
        text: The source text.
        names: The variables that the expression reads, in order of first use.
        tree: The syntax tree, in which `names[i]` is spelled `_i`.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        if len(self.text) > MAX_EXPRESSION_LENGTH:
            raise TurnlinkError(
                f"the expression has {len(self.text):,} characters; expected at most {MAX_EXPRESSION_LENGTH:,}"
            )
        name_indices: dict[str, int] = {}

        def replace_identifier(match: re.Match[str]) -> str:
            quoted_name, bare_name, call_parenthesis = match.groups()
            if call_parenthesis or (bare_name and bare_name.lower() in _LOGICAL_KEYWORDS):
                return match[0].lower()
            return f" _{name_indices.setdefault(quoted_name or bare_name, len(name_indices))} "

        python_source = _IDENTIFIER_PATTERN.sub(replace_identifier, self.text).translate(_UNICODE_OPERATOR_TABLE)
        python_source = _SINGLE_EQUALS_PATTERN.sub("==", python_source)
        self.names = tuple(name_indices)
        try:
            self.tree = ast.parse(" ".join(python_source.split()), mode="eval").body
            self(dict.fromkeys(self.names, 1.0))
        except (SyntaxError, ValueError, KeyError, OverflowError, RecursionError, MemoryError):
            raise TurnlinkError(
                f"{self.text!r} is not a valid expression; expected names, numbers, + - * / **, comparisons, "
                f"and, or, not, parentheses and the functions {', '.join(_UNARY_FUNCTIONS | _VARIADIC_FUNCTIONS)}"
            ) from None

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def validate_names(self, known_names: Iterable[str], name_type: str) -> None:
        """Raise `TurnlinkError` for a variable not in `known_names`. `name_type`, such as "column", labels it."""
        known_names = list(known_names)
        for name in self.names:
            if name not in known_names:
                raise TurnlinkError(f"no {name_type} {name!r} exists; {format_suggestion(name, known_names)}")

    def rename_variables(self, get_new_name: Callable[[str], str]) -> Expression:
        """Return a copy in which each variable `name` is replaced by `get_new_name(name)`."""

        def replace_identifier(match: re.Match[str]) -> str:
            quoted_name, bare_name, call_parenthesis = match.groups()
            name = quoted_name or bare_name
            if call_parenthesis or name not in self.names or get_new_name(name) == name:
                return match[0]
            return quote_identifier(get_new_name(name))

        return Expression(_IDENTIFIER_PATTERN.sub(replace_identifier, self.text))

    def extract_subexpression(self, node: ast.expr) -> Expression:
        """Return `node`, which is built from nodes of `tree`, as a separate expression."""
        return Expression(
            re.sub(r"\b_(\d+)\b", lambda match: quote_identifier(self.names[int(match[1])]), ast.unparse(node))
        )

    def __call__(self, values: Mapping[str, Any]) -> Float64Array:
        """Evaluate on `values`, a scalar or array per variable. Invalid arithmetic (1 / 0) gives inf or NaN."""
        if type(self.tree) is ast.Name:
            return np.asarray(values[self.names[0]], np.float64)
        return self.evaluate(self.tree, values)

    def evaluate(
        self, node: ast.expr, values: Mapping[str, Any], power: Callable[..., Any] = operator.pow
    ) -> Float64Array:
        """Evaluate `node`, which is built from nodes of `tree`, on `values`. The function `power` computes `**`."""
        with np.errstate(all="ignore"):
            return self._evaluate_node(node, [np.asarray(values[name], np.float64) for name in self.names], power)

    def _evaluate_node(self, node: ast.expr, columns: list[Float64Array], power: Callable[..., Any]) -> Float64Array:
        def evaluate_nodes(*nodes: ast.expr) -> list[Float64Array]:
            return [self._evaluate_node(child, columns, power) for child in nodes]

        match node:
            case ast.Constant(value=int() | float() as number):
                result: Any = number
            case ast.Name(id=name):
                result = columns[int(name[1:])]
            case ast.UnaryOp(op=op, operand=operand):
                result = _OPERATORS[type(op)](*evaluate_nodes(operand))
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                result = power(*evaluate_nodes(left, right))
            case ast.BinOp(left=left, op=op, right=right):
                result = _OPERATORS[type(op)](*evaluate_nodes(left, right))
            case ast.Compare(left=left, ops=ops, comparators=comparators):
                operand_values = evaluate_nodes(left, *comparators)
                comparisons = (_OPERATORS[type(op)](*operand_values[index : index + 2]) for index, op in enumerate(ops))
                result = reduce(operator.and_, comparisons)
            case ast.BoolOp(op=op, values=operands):
                result = reduce(_OPERATORS[type(op)], evaluate_nodes(*operands))
            case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]):
                result = _UNARY_FUNCTIONS[name](*evaluate_nodes(argument))
            case ast.Call(func=ast.Name(id=name), args=[_, _, *_] as arguments, keywords=[]):
                result = reduce(_VARIADIC_FUNCTIONS[name], evaluate_nodes(*arguments))
            case _:
                raise ValueError
        return np.asarray(result, np.float64)
