"""Code generator for Python 3 that needs only the standard library."""

import ast
import inspect
import re
from collections.abc import Iterable
from typing import Any, ClassVar

from ..ir import primitives
from ..ir.builder import indent_lines
from .base import CodeGenerator, sanitize_comment, wrap_text
from .expressions import ATOM, COMPARISON

_ENTRY_POINTS_TEMPLATE = '''
def _to_input_list(inputs, skipped_names=()):
    values = [0.0 if name in skipped_names else inputs[name] for name in INPUT_NAMES]
    return [«is_float32:to_float32(»float("nan" if value is None else value)«is_float32:)» for value in values]


def _to_output_dict(outputs):«has_inferred_outputs:
    if any(value != value for value in outputs):
        raise ValueError("$MASK_ERROR")»
    return {
        name: int(value) if name in INTEGER_OUTPUT_NAMES else float(value)
        for name, value in zip(OUTPUT_NAMES, outputs)
    }
«has_choices:

def _build_mask(allowed):
    return [name not in (allowed or {}) or value in allowed[name] for name, value in zip(CHOICE_NAMES, CHOICES)]
»«is_stateless:

def decide(inputs«has_choices:, allowed=None»):
    """Make one decision. `inputs` and the result are dictionaries that map names to values."""
    outputs = zeros(OUTPUTS)
    «has_no_choices:policy»«has_choices:masked»(_to_input_list(inputs), «has_choices:_build_mask(allowed), »outputs)
    return _to_output_dict(outputs)
»«has_step:

class Agent:
    """The state of one agent in one episode. Call `decide` on each of the agent's turns."""

    def __init__(self):
        self.memory = zeros(MEMORY)

    def decide(self, inputs«has_choices:, allowed=None»):
        outputs = zeros(OUTPUTS)
        step(self.memory, _to_input_list(inputs, LAGGED_INPUT_NAMES), «has_choices:_build_mask(allowed), »outputs)
        return _to_output_dict(outputs)
»'''

_MAIN_TEMPLATE = """
if __name__ == "__main__":
    mismatch_count = self_test()
    print(f"$VECTOR_COUNT vectors, {mismatch_count} mismatches")
    raise SystemExit(1 if mismatch_count else 0)
"""


def _get_unannotated_source(function: Any) -> str:
    """Return the source of `function` without annotations, which older Python versions cannot evaluate."""
    header, _, body = inspect.getsource(function).rstrip().partition("\n")
    return re.sub(r": \w+| -> [^:]+", "", header) + "\n" + body


class PythonGenerator(CodeGenerator):
    """Generator of a `.py` module."""

    keywords: ClassVar = {"and": "and", "or": "or"}
    builtin_names: ClassVar = {"int": "int", "exp": "math.exp", "log": "math.log"}
    primitives: ClassVar = {
        name: _get_unannotated_source(function) for name, function in inspect.getmembers(primitives, inspect.isfunction)
    }
    statement_terminator = ""
    blank_lines = ("", "")
    list_template = "$NAME = [$ITEMS]"

    @property
    def integer_output_names(self) -> list[str]:
        """The outputs whose values are returned as `int`."""
        return [
            name
            for name, output in self.program.signature.outputs.items()
            if output.whole or (output.choices and not any(choice % 1 for choice in output.choices))
        ]

    def emit_file(self) -> list[str]:
        usage = self.describe_usage(
            "decide(inputs)", "Agent().decide(inputs)", "A second argument, as {name: [choices]},"
        )
        usage.append("Inputs and parameters are dictionaries. To run the self-test, run this file.")
        body = [
            *self.emit_logic(),
            *self.blank_lines,
            *self.emit_comment("The remaining code is the self-test, and may be deleted."),
            *self.emit_self_test(),
            *self.blank_lines,
            *self.render_template(_MAIN_TEMPLATE),
        ]
        imports = [
            f"import {name}"
            for name in ("array", "math")
            if any(f" {name}." in line or f"({name}." in line for line in body)
        ]
        return [*self.emit_header_comment(*usage), *([""] if imports else []), *imports, *body]

    def emit_logic(self) -> list[str]:
        constant_lines = []
        for group in self.get_constant_groups():
            constant_lines += ["", *(f"{name} = {value}" for name, value in group)]
        return [
            *constant_lines,
            "",
            *self.emit_name_lists(self.get_name_lists() | {"INTEGER_OUTPUT_NAMES": self.integer_output_names}),
            *self.emit_policy_code(self.render_template(_ENTRY_POINTS_TEMPLATE)),
        ]

    def format_function_header(self, function: ast.FunctionDef) -> str:
        return f"def {function.name}({', '.join(argument.arg for argument in function.args.args)})"

    def emit_declaration(self, name: str, type_name: str, value: ast.expr) -> list[str]:
        return [f"{name} = {self.format_expression(value)}"]

    def emit_table(self, name: str, values: Any) -> list[str]:
        return [f"{name} = [", *self.emit_table_rows(values, "[]"), "]"]

    def format_identifier(self, name: str) -> str:
        return name

    def format_string_literal(self, text: str) -> str:
        return ascii(text)

    def emit_comment(self, text: str) -> list[str]:
        # In the first two lines of a file, "coding:" would be read as an encoding declaration.
        return [f"# {line}" for line in wrap_text(re.sub(r"(?<=coding)(?=[:=])", " ", sanitize_comment(text)))]

    def emit_block(self, header: str, body_lines: Iterable[str]) -> list[str]:
        return [f"{header}:", *indent_lines(body_lines)]

    def emit_if_statement(self, condition_lines: list[str], body_lines: list[str]) -> list[str]:
        if len(condition_lines) > 1:
            return super().emit_if_statement(condition_lines, body_lines)
        return self.emit_block(f"if {condition_lines[0]}", body_lines)

    def emit_for_loop(self, variable_name: str, range_arguments: list[str], body_lines: list[str]) -> list[str]:
        return self.emit_block(f"for {variable_name} in range({', '.join(range_arguments)})", body_lines)

    def translate_logical_not(self, operand: ast.expr) -> tuple[str, int]:
        return f"not {self.format_expression(operand, ATOM)}", COMPARISON

    def format_null_check(self, name: str) -> str:
        return f"{name} is None"

    def format_conditional(self, condition_code: str, true_code: str, false_code: str) -> str:
        return f"{true_code} if {condition_code} else {false_code}"
