"""Code generators that write a rule list as one short function, in the languages that pass values by name."""

import ast
from abc import abstractmethod
from typing import ClassVar

import numpy as np

from ..ir.builder import ConstantTable, indent_lines
from ..ir.program import PolicyProgram, list_library_dependencies
from ..ir.self_test import generate_test_vectors
from .base import MAX_LINE_LENGTH, CodeGenerator, format_numbers
from .expressions import ATOM, get_float_literal
from .java import JavaGenerator
from .javascript import EsModuleGenerator, JavaScriptGenerator
from .python import PythonGenerator
from .rule_templates import JAVA_TEMPLATES, JAVASCRIPT_TEMPLATES, PYTHON_TEMPLATES, RuleTemplates

_FLOAT32_MAX = float(np.finfo(np.float32).max)  # the bound of a computed output without a declared range


def _is_float32_max(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value == _FLOAT32_MAX


class RuleFunctionGenerator(CodeGenerator):
    """Mixin that replaces a generator's array-based code by `rule_function`, from `build_rule_function`."""

    templates: ClassVar[RuleTemplates]
    constant_template = "{} = {}"
    array_brackets = "[]"
    result_brackets = "{", "}"
    """The code before and after the entries of the result of `decide`."""

    def __init__(self, program: PolicyProgram, file_stem: str, rule_function: ast.Module) -> None:
        super().__init__(program, file_stem)
        self._rule_function = rule_function

    @abstractmethod
    def format_result_entry(self, name: str, value: ast.expr) -> str:
        """Return the entry of the result of `decide` that sets the output `name` to `value`."""

    def emit_statement(self, node: ast.stmt) -> list[str]:
        if not (isinstance(node, ast.Return) and isinstance(node.value, ast.Dict)):
            return super().emit_statement(node)
        entries = list(map(self.format_result_entry, self.program.signature.outputs, node.value.values, strict=True))
        prefix, suffix = f"return {self.result_brackets[0]}", self.result_brackets[1] + self.statement_terminator
        if len(single_line := prefix + ", ".join(entries) + suffix) <= MAX_LINE_LENGTH:
            return [single_line]
        return [prefix, *indent_lines([*(f"{entry}," for entry in entries[:-1]), entries[-1]]), suffix.strip()]

    def translate_expression(self, node: ast.expr) -> tuple[str, int]:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return self.format_string_literal(node.value), ATOM
        if _is_float32_max(node):
            return "FLOAT32_MAX", ATOM
        return super().translate_expression(node)

    def emit_logic(self) -> list[str]:
        entry_points = self.render_template(self.templates.entry_points)
        rules_index = entry_points.index("$RULES")
        entry_points[rules_index : rules_index + 1] = indent_lines(self.emit_statements(self._rule_function.body))
        return self.emit_definitions(
            {},
            list_library_dependencies(self._rule_function),
            leading_blocks=[entry_points, self._emit_constants(), self.render_template(self.templates.helpers)],
        )

    def _emit_constants(self) -> list[str]:
        program, signature = self.program, self.program.signature
        name_lists = {"INPUT_NAMES": list(signature.inputs), "OUTPUT_NAMES": list(signature.outputs)}
        if program.lagged_inputs:
            name_lists["LAGGED_INPUT_NAMES"] = [lag.name for lag in program.lagged_inputs]
        if program.decision_interval > 1 and signature.choices:
            name_lists["MASKED_NAMES"] = list(dict(signature.choices))
        lines = self.emit_name_lists(name_lists)
        if program.declared_choices:
            choice_lists = (
                ", ".join(format_numbers(np.array(program.declared_choices.get(name, ()), np.float64)))
                for name in signature.outputs
            )
            lines += self.emit_list("CHOICES", "double[]", [text.join(self.array_brackets) for text in choice_lists])
        if program.declared_choices or "step" in program.entry_points:
            lines += self.emit_list("DEFAULTS", "double", format_numbers(signature.defaults))
        if any(map(_is_float32_max, ast.walk(self._rule_function))):
            lines.append(self.constant_template.format("FLOAT32_MAX", _FLOAT32_MAX))
        return lines

    def emit_self_test(self) -> list[str]:
        vectors = generate_test_vectors(self.program)
        masks = vectors.masks[[name in self.program.declared_choices for name, _ in self.builder.choices]]
        description = f"For each vector: the inputs, {'a flag for each choice, ' * len(masks[:1])}turnlink's outputs."
        table = ConstantTable(description, np.vstack([vectors.inputs, masks, vectors.outputs]).T.ravel())
        return self.emit_definitions(
            {"TEST_VECTORS": table}, [], trailing_lines=self.render_template(self.templates.self_test)
        )


class PythonRuleGenerator(RuleFunctionGenerator, PythonGenerator):
    templates = PYTHON_TEMPLATES

    def format_result_entry(self, name: str, value: ast.expr) -> str:
        code = self.format_expression(value)
        literal = get_float_literal(value)
        if name in self.integer_output_names:
            code = f"int({code})" if literal is None else str(int(literal))
        elif literal is None and name in self.program.declared_choices:  # an integral entry of CHOICES is an int
            code = f"float({code})"
        return f"{self.format_string_literal(name)}: {code}"

    def emit_self_test(self) -> list[str]:
        return ['NaN, Infinity = float("nan"), float("inf")', *super().emit_self_test()]


class JavaScriptRuleGenerator(RuleFunctionGenerator, JavaScriptGenerator):
    templates = JAVASCRIPT_TEMPLATES
    constant_template = "const {} = {};"
    result_brackets = "{ ", " }"

    def format_result_entry(self, name: str, value: ast.expr) -> str:
        key = name if name.isascii() and name.isidentifier() else self.format_string_literal(name)
        if name == "__proto__":  # unless it is computed, this key sets the prototype
            key = '["__proto__"]'
        return f"{key}: {self.format_expression(value)}"


class EsModuleRuleGenerator(JavaScriptRuleGenerator, EsModuleGenerator):
    """Generator of a `.mjs` file."""


class JavaRuleGenerator(RuleFunctionGenerator, JavaGenerator):
    templates = JAVA_TEMPLATES
    constant_template = "private static final double {} = {};"
    array_brackets = "{}"
    result_brackets = "toOutputs(", ")"

    def format_result_entry(self, name: str, value: ast.expr) -> str:
        return self.format_expression(value)
