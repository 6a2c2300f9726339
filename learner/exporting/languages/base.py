"""The base class of the code generators, which translates IR statements and assembles the sections of a file."""

import ast
import json
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

from ..ir.builder import TEST_VECTOR_COUNT, ConstantTable, indent_lines
from ..ir.operators import OPERATOR_SYMBOLS
from ..ir.program import PolicyProgram
from ..ir.self_test import TURNS_PER_EPISODE, build_self_test
from .expressions import COMPARISON, ExpressionGenerator, collect_variable_types, get_type_name

MAX_LINE_LENGTH = 110
"""The length at which comments, tables and conditions of the generated code are wrapped."""

_MASK_ERROR_MESSAGE = "the mask forbids the rules' choice; declare that parameter in a WITH outputs line"


def sanitize_comment(text: str) -> str:
    """Return `text` as ASCII that cannot end a comment or a script tag, or start an escape, in any target language."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)|(?<=<)(?=[/!])", " ", re.sub(r"[^ -\[\]-~]", "_", text))


def wrap_text(text: str, width: int = MAX_LINE_LENGTH) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def format_numbers(values: Any) -> list[str]:
    """Format each of `values` as the shortest literal that round-trips in its dtype."""
    literals = (str(value + 0).removesuffix(".0") if abs(value) < 1e9 else str(value) for value in values)
    return [literal.replace("nan", "NaN").replace("inf", "Infinity") for literal in literals]


class CodeGenerator(ExpressionGenerator, ABC):
    """Base class of the generators that translate `program` to a source file, by default with C syntax.

    A subclass implements `emit_file` and overrides the syntax that differs. An `emit_` method returns lines of code.
    """

    statement_terminator = ";"
    blank_lines: tuple[str, ...] = ("",)
    list_template = ""
    """The definition of a constant list, with the placeholders `$TYPE`, `$NAME` and `$ITEMS`."""

    def __init__(self, program: PolicyProgram, file_stem: str = "") -> None:
        super().__init__(program.builder.is_float32)
        self.program = program
        self.builder = program.builder
        self.file_stem = file_stem
        self.real_type = "float" if self.builder.is_float32 else "double"
        self._emitted_primitives: set[str] = set()

    @abstractmethod
    def emit_file(self) -> list[str]:
        """Return the lines of the complete source file."""

    @abstractmethod
    def emit_logic(self) -> list[str]:
        """Return the constants, functions and entry points of the policy, without its self-test."""

    @abstractmethod
    def format_function_header(self, function: ast.FunctionDef) -> str:
        """Return the signature of `function`, without the opening brace."""

    @abstractmethod
    def emit_declaration(self, name: str, type_name: str, value: ast.expr) -> list[str]:
        """Return the declaration of the variable `name`, of the IR type `type_name`, initialized to `value`."""

    @abstractmethod
    def emit_table(self, name: str, values: Any) -> list[str]:
        """Return the definition of the constant table `name`, whose `values` have one or two dimensions."""

    def format_loop_variable(self, name: str) -> str:
        """Return the variable `name` as it appears in the initializer of a `for` loop."""
        return name

    def format_string_literal(self, text: str) -> str:
        """Return `text` as an ASCII string literal that cannot end a script tag."""
        return json.dumps(text).replace("<", "\\u003c")

    def emit_comment(self, text: str) -> list[str]:
        return [f"// {line}" for line in wrap_text(sanitize_comment(text))]

    def emit_block(self, header: str, body_lines: Iterable[str]) -> list[str]:
        return [f"{header} {{", *indent_lines(body_lines), "}"]

    # File sections.

    def emit_header_comment(self, *usage_sentences: str) -> list[str]:
        """Return the comment that describes the policy and its inputs, including `usage_sentences`."""
        program, signature = self.program, self.program.signature
        view_clause = f", over inputs of the {signature.view} view" if signature.inputs else ""
        sentences = [
            f"A turnlink policy of the kind {program.policy.kind}{view_clause}. It has no dependencies.",
            *usage_sentences,
        ]
        if signature.squads:
            sentences.append(f"It was trained for the squads {', '.join(map(str, signature.squads))}.")
        if program.decision_interval > 1:
            sentences.append(f"It was trained to decide every {program.decision_interval} turns.")
        if any(name.startswith("previous_") for name in signature.inputs):
            sentences.append("An input named previous_X is the value of X at the agent's last decision.")
        if signature.inputs:
            sentences.append("Pass NaN for a missing reading.")
        if signature.inferred_outputs:
            sentences.append(
                f"No WITH outputs line declares {', '.join(signature.inferred_outputs)}, so a computed value is not "
                "clipped, and a mask that forbids the last rule's choice is an error (in C, NaN)."
            )
        sentences += [
            f"The input {name} is {extra_input.description}." for name, extra_input in self.builder.extra_inputs.items()
        ]
        return self.emit_comment(" ".join(sentences))

    def describe_usage(self, decide_call: str, step_call: str, mask_argument: str) -> list[str]:
        """Return the sentences that explain how to call the policy.

        Args:
            decide_call: The language's call for one stateless decision.
            step_call: Its call for one turn of an agent with memory.
            mask_argument: Its description of the mask argument, as the subject of a sentence.
        """
        program = self.program
        state_items = {
            "the decision interval": program.decision_interval > 1,
            "the policy's state": not program.is_stateless,
            f"the inputs {', '.join(program.lagged_input_names)}": program.lagged_input_names,
        }
        state_description = " and ".join(description for description, applies in state_items.items() if applies)
        sentences = []
        if program.is_stateless:
            sentences.append(f"{decide_call} makes one decision.")
        if state_description:
            sentences.append(f"{step_call} advances one agent by one turn, and tracks {state_description}.")
        if self.builder.choices:
            sentences.append(f"{mask_argument} specifies the currently allowed choices.")
        return sentences

    def get_constant_groups(self) -> list[list[tuple[str, int]]]:
        """Return groups of (name, value): the input indices and count, the same for outputs, and any memory size."""
        name_groups = (
            [*self.builder.input_constants.values(), "INPUTS"],
            [*self.builder.output_constants.values(), "OUTPUTS"],
        )
        groups = [
            [(self.format_constant_name(name), index) for index, name in enumerate(group_names)]
            for group_names in name_groups
        ]
        if "step" in self.program.entry_points:
            groups.append([(self.format_constant_name("MEMORY"), self.builder.memory_size)])
        return groups

    def get_name_lists(self) -> dict[str, list[str]]:
        """Return the lists of names that the name-based entry points use, by identifier."""
        name_lists = {
            "INPUT_NAMES": list(self.builder.input_constants),
            "OUTPUT_NAMES": list(self.builder.output_constants),
        }
        if self.builder.choices:
            name_lists["CHOICE_NAMES"] = [name for name, _ in self.builder.choices]
        if "step" in self.program.entry_points:
            name_lists["LAGGED_INPUT_NAMES"] = self.program.lagged_input_names
        return name_lists

    def emit_name_lists(self, name_lists: Mapping[str, list[str]]) -> list[str]:
        return [
            line
            for identifier, names in name_lists.items()
            for line in self.emit_list(identifier, "String", list(map(self.format_string_literal, names)))
        ]

    def emit_list(self, identifier: str, element_type: str, item_codes: list[str]) -> list[str]:
        """Return the definition of the constant list `identifier`. Only Java declares its `element_type`."""
        prefix, suffix = self.list_template.replace("$NAME", identifier).replace("$TYPE", element_type).split("$ITEMS")
        single_line = prefix + ", ".join(item_codes) + suffix
        if len(single_line) <= MAX_LINE_LENGTH:
            return [single_line]
        return [prefix, *indent_lines(f"{code}," for code in item_codes), suffix]

    def render_template(self, template: str) -> list[str]:
        """Return the lines of `template`, with placeholders such as `$REAL` substituted.

        A section `«FLAG:text»`, which may be nested, is replaced by its text if the flag is true and otherwise removed.
        """
        program = self.program
        flags = {
            "has_choices": bool(self.builder.choices),
            "has_no_choices": not self.builder.choices,
            "has_step": "step" in program.entry_points,
            "is_stateless": program.is_stateless,
            "is_float32": self.is_float32,
            "has_inferred_outputs": bool(program.signature.inferred_outputs),
            "has_declared_choices": bool(program.declared_choices),
            "has_inferred_choices": any(name not in program.declared_choices for name, _ in self.builder.choices),
            "has_interval": program.decision_interval > 1,
            "has_lags": bool(program.lagged_inputs),
            "has_no_lags": not program.lagged_inputs,
        }
        while "«" in template:
            template = re.sub(r"«(\w+):([^«»]*)»", lambda match: match[2] if flags[match[1]] else "", template)
        substitutions = {
            "$MASK_ERROR": _MASK_ERROR_MESSAGE,
            "$REAL": self.real_type,
            "$VECTOR_COUNT": TEST_VECTOR_COUNT,
            "$TURN_COUNT": TURNS_PER_EPISODE,
            "$DECIDE_EVERY": program.decision_interval,
        }
        for placeholder, value in substitutions.items():
            template = template.replace(placeholder, str(value))
        return template.strip("\n").split("\n")

    def emit_policy_code(self, entry_point_lines: list[str]) -> list[str]:
        """Return the policy's tables and functions, followed by the language-specific `entry_point_lines`."""
        return self.emit_definitions(self.builder.tables, self.program.functions, trailing_lines=entry_point_lines)

    def emit_self_test(self) -> list[str]:
        self_test = build_self_test(self.program)
        return self.emit_definitions(self_test.tables, [self_test.function])

    def emit_definitions(
        self,
        tables: Mapping[str, ConstantTable],
        functions: list[ast.FunctionDef],
        leading_blocks: Sequence[Sequence[str]] = (),
        trailing_lines: Sequence[str] = (),
    ) -> list[str]:
        """Return `leading_blocks`, `tables`, the primitives that are first used here, `functions`, `trailing_lines`."""
        function_blocks = [*map(self.emit_function, functions), trailing_lines]
        table_blocks = [
            [*self.emit_comment(description), *self.emit_table(name, values)]
            for name, (description, values) in tables.items()
        ]
        blocks = (*leading_blocks, *table_blocks, *function_blocks)
        code = _strip_comments("\n".join(line for block in blocks for line in block))
        primitive_blocks: list[list[str]] = []
        for name, definition in reversed(list(self.primitives.items())):
            if name not in self._emitted_primitives and re.search(rf"(?<![\w.]){name}\(", code):
                self._emitted_primitives.add(name)
                primitive_blocks.insert(0, definition.split("\n"))
                code += "\n" + definition
        return [
            line
            for block in (*leading_blocks, *table_blocks, *primitive_blocks, *function_blocks)
            if block
            for line in (*self.blank_lines, *block)
        ]

    def emit_table_rows(self, values: Any, brackets: str) -> list[str]:
        """Return the elements of a table, without its outer brackets. The pair `brackets` encloses each row."""
        if values.ndim == 1:
            return indent_lines(wrap_text(", ".join(format_numbers(values))))
        row_codes = [f"{brackets[0]}{', '.join(format_numbers(row))}{brackets[1]}," for row in values]
        if rows_per_line := MAX_LINE_LENGTH // (max(map(len, row_codes)) + 1):
            return indent_lines(map(" ".join, batched(row_codes, rows_per_line, strict=False)))
        rows = map(wrap_text, row_codes)
        return indent_lines(f" {line}" if index else line for row in rows for index, line in enumerate(row))

    # Statements.

    def emit_function(self, function: ast.FunctionDef) -> list[str]:
        """Return the definition of `function`, preceded by its docstring as a comment."""
        docstring = ast.get_docstring(function)
        comment_text = " ".join((docstring or "").split())
        comment_text = re.sub(r"(?<=`)\w+", lambda match: self.format_identifier(match[0]), comment_text)
        argument_types = {argument.arg: get_type_name(argument.annotation) for argument in function.args.args}
        self._variable_types = collect_variable_types(function) | argument_types
        body = [*self.emit_prologue(function), *self.emit_statements(function.body[1 if docstring else 0 :])]
        return [*self.emit_comment(comment_text), *self.emit_block(self.format_function_header(function), body)]

    def emit_prologue(self, function: ast.FunctionDef) -> list[str]:
        """Return the lines that precede the statements of `function`."""
        return []

    def emit_statements(self, nodes: list[ast.stmt]) -> list[str]:
        return [line for node in nodes for line in self.emit_statement(node)]

    def emit_statement(self, node: ast.stmt) -> list[str]:
        match node:
            case ast.Expr(value=ast.Constant(value=str() as text)):
                return self.emit_comment(text)
            case ast.Expr(value=call):
                return [self.format_expression(call) + self.statement_terminator]
            case ast.Return(value=ast.expr() as value):
                return [f"return {self.format_expression(value)}{self.statement_terminator}"]
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=ast.expr() as value):
                return self.emit_declaration(self.format_identifier(name), get_type_name(annotation), value)
            case ast.Assign(targets=[target], value=value):
                is_float32 = self._has_float32_type(target)
                code = self.format_as_float32(value) if is_float32 else self.format_expression(value)
                return [f"{self.format_expression(target)} = {code}{self.statement_terminator}"]
            case ast.AugAssign(target=target, op=operator, value=value):
                symbol = OPERATOR_SYMBOLS[type(operator)]
                code = self.format_expression(value)
                return [f"{self.format_expression(target)} {symbol}= {code}{self.statement_terminator}"]
            case ast.If(test=test, body=body, orelse=[]):
                return self.emit_if_statement(self._wrap_condition(test), self.emit_statements(body))
            case ast.While(test=test, body=body):
                return self.emit_block(f"while ({self.format_expression(test)})", self.emit_statements(body))
            case ast.For(target=ast.Name(id=name), iter=ast.Call(args=arguments), body=body):
                range_arguments = [self.format_expression(argument) for argument in arguments]
                return self.emit_for_loop(self.format_identifier(name), range_arguments, self.emit_statements(body))
        raise ValueError(f"unsupported statement in the IR: {ast.unparse(node)}")

    def _wrap_condition(self, condition: ast.expr) -> list[str]:
        """Return `condition` as one line, or with one line for each operand of a long `and` or `or`."""
        single_line = self.format_expression(condition)
        if len(single_line) < MAX_LINE_LENGTH or not isinstance(condition, ast.BoolOp):
            return [single_line]
        operator = self._format_boolean_operator(condition)
        operands = [self.format_expression(operand, COMPARISON) for operand in condition.values]
        return [operands[0], *(f"        {operator} {operand}" for operand in operands[1:])]

    def emit_if_statement(self, condition_lines: list[str], body_lines: list[str]) -> list[str]:
        *leading_lines, last_line = ("if (" + "\n".join(condition_lines) + ")").split("\n")
        return [*leading_lines, *self.emit_block(last_line, body_lines)]

    def emit_for_loop(self, variable_name: str, range_arguments: list[str], body_lines: list[str]) -> list[str]:
        start = range_arguments[0] if len(range_arguments) > 1 else "0"
        initializer = f"{self.format_loop_variable(variable_name)} = {start}"
        header = f"for ({initializer}; {variable_name} < {range_arguments[-1]}; {variable_name}++)"
        return self.emit_block(header, body_lines)


def _strip_comments(code: str) -> str:
    return re.sub(r"(?m)^\s*(?:#|//|/\*|\* ).*$", "", code)
