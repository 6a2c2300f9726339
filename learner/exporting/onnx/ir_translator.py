"""Translation of scalar IR code to ONNX operators that process a whole batch.

ONNX models thereby share their arithmetic with the other exports, including the algorithm of `**`.
"""

import ast
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper

from ..ir.builder import ProgramBuilder
from ..ir.program import parse_library_functions
from .graph import GraphBuilder, Tensor, describe_tensor

_OPERATOR_NAMES: dict[type, str] = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    ast.Lt: "Less",
    ast.LtE: "LessOrEqual",
    ast.Gt: "Greater",
    ast.GtE: "GreaterOrEqual",
    ast.Eq: "Equal",
    ast.And: "And",
    ast.Or: "Or",
}
_PRIMITIVE_OPERATORS = {"abs": "Abs", "exp": "Exp", "rint": "Round", "sqrt": "Sqrt"}

type Scope = dict[str, Any]
"""The value of each IR variable: a tensor or a NumPy constant."""


class IrTranslator:
    """Translator of the IR code of `builder` to nodes of `graph`, which compute with the element type `dtype`.

    Both branches of a conditional are computed for every row. The argument `is_active` flags the rows whose result is
    used, so that a loop terminates even if it would not for the others.

    Args:
        graph: The graph that receives the nodes.
        builder: The source of the input constants, and of the functions that are not in the IR's library.
        inputs: The tensor of each input that the caller supplies, by name.
        dtype: The element type of all IR floats.
    """

    def __init__(self, graph: GraphBuilder, builder: ProgramBuilder, inputs: Mapping[str, Tensor], dtype: Any) -> None:
        self._graph = graph
        self._builder = builder
        self._dtype = dtype
        self._inputs = {
            constant: inputs[name] if dtype == graph.dtype else graph.add_cast(inputs[name], dtype)
            for name, constant in builder.input_constants.items()
        }

    def translate_code(self, code: str, **variables: Any) -> Any:
        """Return the tensor or constant for the IR expression `code`, which may read the inputs and `variables`."""
        return self._translate_expression(ast.parse(code, mode="eval").body, variables | {"inputs": None}, np.True_)

    def _translate_expression(self, node: ast.expr, scope: Scope, is_active: Any) -> Any:
        add_node = self._graph.add_node
        translate = partial(self._translate_expression, scope=scope, is_active=is_active)
        match node:
            case ast.Constant(value=float() as value):
                return self._dtype(value)
            case ast.Name(id=name):
                return scope[name]
            case ast.Subscript(value=ast.Name(id="inputs"), slice=ast.Name(id=constant)):
                return self._inputs[constant]
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return add_node("Not", translate(operand))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                value = translate(operand)
                return add_node("Neg", value) if isinstance(value, str) else -value
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return self._translate_division(translate(left), translate(right))
            case ast.Compare(left=left, ops=[ast.NotEq()], comparators=[right]):
                return add_node("Not", add_node("Equal", translate(left), translate(right)))
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                operands = translate(left), translate(right)
                if isinstance(op, ast.Eq) and not any(isinstance(operand, str) for operand in operands):
                    return operands[0] == operands[1]  # reduces `x ** 2` to one multiplication
                return add_node(_OPERATOR_NAMES[type(op)], *operands)
            case ast.BoolOp(op=boolean_operator, values=values):
                return reduce(partial(add_node, _OPERATOR_NAMES[type(boolean_operator)]), map(translate, values))
            case ast.IfExp(test=test, body=true_value, orelse=false_value):
                return self._select_value(translate(test), translate(true_value), translate(false_value))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return self._translate_call(name, list(map(translate, arguments)), is_active)
        raise ValueError(f"unsupported expression in the IR: {ast.unparse(node)}")

    def _translate_division(self, numerator: Any, denominator: Any) -> Tensor:
        # onnxruntime rewrites `1 / x * y` as `y / x`, which rounds differently, if the numerator is a constant.
        if isinstance(denominator, str):
            numerator = self._graph.add_node("Expand", numerator, self._graph.add_node("Shape", denominator))
        return self._graph.add_node("Div", numerator, denominator)

    def _select_value(self, condition: Any, true_value: Any, false_value: Any) -> Tensor:
        return self._graph.select_value(condition, true_value, false_value, self._dtype)

    def _translate_call(self, name: str, arguments: list[Any], is_active: Any) -> Any:
        graph = self._graph
        if name in _PRIMITIVE_OPERATORS:
            return graph.add_node(_PRIMITIVE_OPERATORS[name], *arguments)
        if name == "divide":
            return self._translate_division(*arguments)
        if name in ("to_real", "to_float64"):
            (value,) = arguments
            if name == "to_float64" or self._dtype == graph.dtype:
                return value
            if isinstance(value, str):
                return graph.add_cast(graph.add_cast(value, graph.dtype), self._dtype)
            return self._dtype(graph.dtype(value))
        function = self._builder.functions.get(name) or parse_library_functions()[name]
        scope = {argument.arg: value for argument, value in zip(function.args.args, arguments, strict=True)}
        return self._translate_statements(function.body, scope, is_active)

    def _translate_statements(self, statements: list[ast.stmt], scope: Scope, is_active: Any) -> Any:
        """Apply the assignments of `statements` to `scope`, and return the value that they return, if any."""
        add_node = self._graph.add_node
        for index, statement in enumerate(statements):
            match statement:
                case ast.Expr(value=ast.Constant()):
                    pass
                case ast.Return(value=ast.expr() as value):
                    return self._translate_expression(value, scope, is_active)
                case (
                    ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                    | ast.Assign(targets=[ast.Name(id=name)], value=value)
                ):
                    scope[name] = self._translate_expression(value, scope, is_active)
                case ast.If(test=test, body=[ast.Return()] as body, orelse=[]):
                    condition = self._translate_expression(test, scope, is_active)
                    if isinstance(condition, str):
                        true_value = self._translate_statements(body, scope, add_node("And", is_active, condition))
                        is_active = add_node("And", is_active, add_node("Not", condition))
                        false_value = self._translate_statements(statements[index + 1 :], scope, is_active)
                        return self._select_value(condition, true_value, false_value)
                    if condition:
                        return self._translate_statements(body, scope, is_active)
                case ast.While():
                    self._translate_loop(statement, scope, is_active)
                case _:
                    raise ValueError(f"unsupported statement in the IR: {ast.unparse(statement)}")
        return None

    def _translate_loop(self, loop: ast.While, scope: Scope, is_active: Any) -> None:
        """Add a Loop node that runs until the condition of `loop` is false in every active row."""
        graph = self._graph

        def find_running_rows(loop_scope: Scope) -> Tensor:
            condition = self._translate_expression(loop.test, loop_scope, is_active)
            return graph.expand_to_batch(graph.add_node("And", is_active, condition))

        stores = (node for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        states = {name: graph.create_name(name) for name in sorted({node.id for node in stores})}
        with graph.collect_nodes() as nodes:
            body_scope = scope | states
            is_running = find_running_rows(body_scope)
            self._translate_statements(loop.body, body_scope, is_running)
            next_states = {
                name: self._select_value(is_running, body_scope[name], state) for name, state in states.items()
            }
            should_continue = graph.reduce_any(find_running_rows(scope | next_states), keepdims=False)
        body_inputs = [
            describe_tensor(graph.create_name("iteration"), np.int64, []),
            describe_tensor(graph.create_name("condition"), bool, []),
            *(describe_tensor(state, self._dtype, None) for state in states.values()),
        ]
        body_outputs = [
            describe_tensor(should_continue, bool, []),
            *(describe_tensor(state, self._dtype, None) for state in next_states.values()),
        ]
        body = helper.make_graph(nodes, graph.create_name("loop_body"), body_inputs, body_outputs)
        initial_states = [graph.expand_to_batch(scope[name]) for name in states]
        final_states = graph.add_multi_output_node("Loop", len(states), "", np.True_, *initial_states, body=body)
        scope.update(zip(states, final_states, strict=True))
