"""Translation of IR expressions, and the helpers that inspect IR nodes."""

import ast
import re
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from ..ir.operators import OPERATOR_SYMBOLS

# Operator precedence levels, lowest first.
CONDITIONAL, OR, AND, COMPARISON, ADDITIVE, MULTIPLICATIVE, UNARY, ATOM = range(8)


class ExpressionGenerator:
    """The part of a code generator that translates IR expressions. The default syntax is that of C.

    A `translate_` method returns code with its precedence level, and a `format_` method returns code alone.
    """

    keywords: ClassVar[Mapping[str, str]] = {
        "and": "&&",
        "or": "||",
        "not": "!",
        "True": "true",
        "False": "false",
        "None": "null",
    }
    builtin_names: ClassVar[Mapping[str, str]] = {}
    """The language's names for the IR primitives that it provides under another name."""
    primitives: ClassVar[Mapping[str, str]] = {}
    """Source of the other primitives, by their name in the generated code. Each may call only earlier ones."""
    has_float32_arrays = False
    """Whether a `RealArray` can have float32 elements, which need casts."""

    def __init__(self, is_float32: bool) -> None:
        self.is_float32 = is_float32
        self._variable_types: dict[str, str] = {}
        """The IR types of the variables and arguments of the function that is being translated."""

    def format_identifier(self, name: str) -> str:
        """Convert the snake_case IR `name` to the language's convention, by default camelCase."""
        return re.sub(r"_(\w)", lambda match: match[1].upper(), name)

    def format_function_name(self, name: str) -> str:
        return self.format_identifier(name)

    def format_constant_name(self, name: str) -> str:
        return name

    def format_expression(self, node: ast.expr, min_precedence: int = CONDITIONAL) -> str:
        """Return the code for `node`, in parentheses if its precedence is below `min_precedence`."""
        code, precedence = self.translate_expression(node)
        return code if precedence >= min_precedence else f"({code})"

    def translate_expression(self, node: ast.expr) -> tuple[str, int]:
        """Return the code for `node`, and the precedence of its outermost operator."""
        match node:
            case ast.Constant(value=value):
                return self.keywords.get(repr(value), repr(value)), ATOM
            case ast.Name(id=name):
                return self.format_constant_name(name) if name.isupper() else self.format_identifier(name), ATOM
            case ast.Subscript(value=array, slice=index):
                return f"{self.format_expression(array)}[{self.format_expression(index)}]", ATOM
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self.translate_logical_not(operand)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return f"-{self.format_expression(operand, ATOM)}", UNARY
            case ast.BinOp(left=left, op=operator, right=right):
                return self._translate_binary_operation(left, type(operator), right)
            case ast.Compare(left=left, ops=[ast.Is()]):
                return self.format_null_check(self.format_expression(left)), COMPARISON
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                left_code = self.format_expression(left, ADDITIVE)
                right_code = self.format_expression(right, ADDITIVE)
                return f"{left_code} {OPERATOR_SYMBOLS[type(comparison)]} {right_code}", COMPARISON
            case ast.BoolOp(op=boolean_operator, values=operands):
                operand_codes = (self.format_expression(child, COMPARISON) for child in operands)
                code = f" {self._format_boolean_operator(node)} ".join(operand_codes)
                return code, AND if isinstance(boolean_operator, ast.And) else OR
            case ast.IfExp(test=test, body=true_value, orelse=false_value):
                operand_codes = (self.format_expression(child, OR) for child in (test, true_value, false_value))
                return self.format_conditional(*operand_codes), CONDITIONAL
            case ast.Call(func=ast.Name(id="to_real"), args=arguments):
                return self.translate_call("to_float32" if self.is_float32 else "to_float64", arguments)
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return self.translate_call(name, arguments)
        raise ValueError(f"unsupported expression in the IR: {ast.unparse(node)}")

    def _format_boolean_operator(self, node: ast.BoolOp) -> str:
        return self.keywords["and" if isinstance(node.op, ast.And) else "or"]

    def translate_logical_not(self, operand: ast.expr) -> tuple[str, int]:
        return f"!{self.format_expression(operand, ATOM)}", UNARY

    def format_null_check(self, name: str) -> str:
        return f"{name} == {self.keywords['None']}"

    def format_conditional(self, condition_code: str, true_code: str, false_code: str) -> str:
        return f"{condition_code} ? {true_code} : {false_code}"

    def _translate_binary_operation(self, left: ast.expr, operator: type, right: ast.expr) -> tuple[str, int]:
        """Translate an arithmetic operation. IR arithmetic is in float64, so two float32 operands are widened."""
        precedence = ADDITIVE if operator in (ast.Add, ast.Sub) else MULTIPLICATIVE
        left_code = self.format_expression(left, precedence)
        right_code = self.format_expression(right, precedence + 1)
        if self._has_float32_type(left) and self._has_float32_type(right):
            left_code = f"(double){self.format_expression(left, UNARY)}"
        return f"{left_code} {OPERATOR_SYMBOLS[operator]} {right_code}", precedence

    def _has_float32_type(self, node: ast.expr) -> bool:
        """Return whether the code for `node` may have type float32 in the target language."""
        if not (self.has_float32_arrays and self.is_float32):
            return False
        match node:
            case ast.Subscript(value=ast.Name(id=name)):
                return self._variable_types.get(name) == "RealArray"
            case ast.Call(func=ast.Name(id="to_real" | "to_float32"), args=[argument]):
                return (value := get_float_literal(argument)) is not None and not _is_exactly_representable(value)
            case ast.Call(func=ast.Name(id="to_float64" | "abs"), args=arguments):
                return all(map(self._has_float32_type, arguments))
            case ast.UnaryOp(operand=operand):
                return self._has_float32_type(operand)
        return False

    def format_as_float32(self, node: ast.expr) -> str:
        """Return the code for `node` with type float32, as a suffixed literal or with a cast where needed."""
        if (value := get_float_literal(node)) is not None:
            return f"{np.float32(value)!s}f"
        if self._has_float32_type(node):
            return self.format_expression(node)
        return f"(float){self.format_expression(node, UNARY)}"

    def translate_call(self, name: str, arguments: list[ast.expr]) -> tuple[str, int]:
        """Translate a call of the IR function `name`, inlining the primitives that need no call in the language."""
        value = get_float_literal(arguments[0]) if arguments else None
        if name in ("to_float32", "to_float64") and value is not None:
            if _is_exactly_representable(value):
                return self.translate_expression(arguments[0])
            return self.translate_rounded_constant(name, arguments[0])
        if name == "to_float64" and name not in self.builtin_names:
            return self.translate_expression(arguments[0])
        if name == "divide" and ("divide" not in self.primitives or get_float_literal(arguments[1])):
            return self._translate_binary_operation(arguments[0], ast.Div, arguments[1])
        if name == "int" and name not in self.builtin_names:
            return f"(int){self.format_expression(arguments[0], UNARY)}", UNARY
        function_name = self.builtin_names.get(name) or self.format_function_name(name)
        return f"{function_name}({', '.join(map(self.format_expression, arguments))})", ATOM

    def translate_rounded_constant(self, rounding_function: str, constant: ast.expr) -> tuple[str, int]:
        """Translate `to_float32` or `to_float64` applied to a `constant` whose value may depend on the precision."""
        if rounding_function == "to_float64":
            return self.translate_expression(constant)
        if self.has_float32_arrays:
            return self.format_as_float32(constant), UNARY
        return f"{self.format_function_name(rounding_function)}({self.format_expression(constant)})", ATOM


def _is_exactly_representable(value: float) -> bool:
    """Return whether `value` is a multiple of 1/256 below 2**16, so that its literal is exact in every precision."""
    return abs(value) < 2**16 and value * 256 % 1 == 0


def get_float_literal(node: ast.expr) -> float | None:
    """Return the value of `node` if it is a float literal, possibly negated or in `to_float64`, and otherwise None."""
    match node:
        case ast.Constant(value=float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=float() as value)):
            return -value
        case ast.Call(func=ast.Name(id="to_float64"), args=[argument]):
            return get_float_literal(argument)
    return None


def get_type_name(annotation: ast.expr | None) -> str:
    """Return the IR type that `annotation` names, without `| None`, since every array is nullable."""
    return ast.unparse(annotation).removesuffix(" | None") if annotation else "None"


def get_array_size(value: ast.expr) -> ast.expr | None:
    """Return the argument of `value` if it is a call of `zeros`, and otherwise None."""
    match value:
        case ast.Call(func=ast.Name(id="zeros"), args=[size]):
            return size
    return None


def collect_variable_types(function: ast.FunctionDef) -> dict[str, str]:
    """Return the IR type of each local variable and loop variable of `function`."""
    variable_types = {}
    for node in ast.walk(function):
        match node:
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation):
                variable_types[name] = get_type_name(annotation)
            case ast.For(target=ast.Name(id=name)):
                variable_types[name] = "int"
    return variable_types
