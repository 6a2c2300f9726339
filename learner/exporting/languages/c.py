"""Code generator for C89 that needs no library, and rounds as turnlink does with any compiler options, even x87."""

import ast
import re
from typing import Any, ClassVar

from ..ir.builder import collect_names
from .base import CodeGenerator, sanitize_comment, wrap_text
from .c_primitives import C_PRIMITIVES
from .expressions import UNARY, collect_variable_types, get_array_size, get_type_name

_TURN_TEMPLATE = """
/* Call on each of an agent's turns, with `turn` counted from 0. Between decisions, `outputs` is not modified. */
void turnlink_turn(long turn, const $REAL *inputs, $REAL *outputs) {
    if (turn % TURNLINK_DECIDE_EVERY == 0) turnlink_policy(inputs, outputs);
}
"""

_MAIN_TEMPLATE = """
int main(void) {
    int mismatch_count = turnlink_self_test();
    printf("$VECTOR_COUNT vectors, %d mismatches\\n", mismatch_count);
    return mismatch_count != 0;
}
#endif
"""

# These are never const, because a function may pass them to another that writes to them.
_MUTABLE_ARGUMENTS = ("outputs", "memory")


class CGenerator(CodeGenerator):
    """Generator of a `.c` or `.h` file, whose identifiers start with `turnlink_` or `TURNLINK_`."""

    keywords: ClassVar = {**CodeGenerator.keywords, "True": "1", "False": "0", "None": "0"}
    builtin_names: ClassVar = {"to_float32": "turnlink_to_float32", "to_float64": "turnlink_to_float64"}
    primitives: ClassVar = C_PRIMITIVES
    has_float32_arrays = True

    def emit_file(self) -> list[str]:
        calls = "turnlink_policy()", "turnlink_step()"
        usage = self.describe_usage(*calls, "`allowed`, which is NULL or has a byte for each of turnlink_choices,")
        usage.append("Inputs and outputs are arrays, in the order of the constants below.")
        if not self.builder.is_float32:
            usage.append("Their element type is double, not float.")
        usage.append("To run the self-test: `cc -DTURNLINK_SELF_TEST this_file.c && ./a.out`.")
        return [
            *self.emit_header_comment(*usage),
            *self.emit_logic(),
            "",
            "#ifdef TURNLINK_SELF_TEST",
            "#include <stdio.h>",
            *self.emit_self_test(),
            "",
            *self.render_template(_MAIN_TEMPLATE),
        ]

    def emit_logic(self) -> list[str]:
        program = self.program
        inputs, outputs, *memory = self.get_constant_groups()
        lines = [""]
        for group in (inputs, outputs):
            lines += wrap_text(f"enum {{ {', '.join(name for name, _ in group)} }};")
        lines += [f"#define {name} {size}" for group in memory for name, size in group]
        lines.append(f"#define TURNLINK_DECIDE_EVERY {program.decision_interval}")
        if squads := program.signature.squads:
            squad_literals = (
                self.format_string_literal(squad) if isinstance(squad, str) else str(squad) for squad in squads
            )
            lines.append(f"#define TURNLINK_SQUADS {', '.join(squad_literals)}")
        return lines + self.emit_policy_code(
            self.render_template(_TURN_TEMPLATE) if program.is_stateless and program.decision_interval > 1 else []
        )

    def _format_type(self, type_name: str) -> str:
        """Return the C type for the IR type `type_name`, or the element type if it is an array."""
        element_types = {"RealArray": self.real_type, "DoubleArray": "double", "BoolArray": "unsigned char"}
        return ({"int": "int", "float": "double", "bool": "int", "None": "void"} | element_types)[type_name]

    def format_function_header(self, function: ast.FunctionDef) -> str:
        subscripts = (node for node in ast.walk(function) if isinstance(node, ast.Subscript))
        mutable_names = {
            *_MUTABLE_ARGUMENTS,
            *(ast.unparse(node.value) for node in subscripts if isinstance(node.ctx, ast.Store)),
        }
        arguments = []
        for node in function.args.args:
            type_name = get_type_name(node.annotation)
            c_type = self._format_type(type_name)
            if type_name.endswith("Array"):
                qualifier = "" if node.arg in mutable_names else "const "
                arguments.append(f"{qualifier}{c_type} *{node.arg}")
            else:
                arguments.append(f"{c_type} {node.arg}")
        linkage = "" if function.name in self.program.entry_points else "static "
        return_type = self._format_type(get_type_name(function.returns))
        return f"{linkage}{return_type} {self.format_function_name(function.name)}({', '.join(arguments) or 'void'})"

    def emit_prologue(self, function: ast.FunctionDef) -> list[str]:
        """Declare all variables first, as C89 requires, and cast unused arguments to void to avoid warnings."""
        declarations = (node for node in ast.walk(function) if isinstance(node, ast.AnnAssign) and node.value)
        array_sizes = {ast.unparse(node.target): get_array_size(node.value) for node in declarations if node.value}
        lines = []
        for name, type_name in collect_variable_types(function).items():
            size = array_sizes.get(name)
            array_suffix = f"[{self.format_expression(size)}] = {{0}}" if size else ""
            lines.append(f"{self._format_type(type_name)} {name}{array_suffix};")
        used_names = collect_names(function)
        return lines + [f"(void){node.arg};" for node in function.args.args if node.arg not in used_names]

    def emit_declaration(self, name: str, type_name: str, value: ast.expr) -> list[str]:
        return [] if get_array_size(value) else [f"{name} = {self.format_expression(value)};"]

    def emit_table(self, name: str, values: Any) -> list[str]:
        shape = f"[][{values.shape[1]}]" if values.ndim > 1 else "[]"
        return [
            f"static const double {self.format_constant_name(name)}{shape} = {{",
            *self.emit_table_rows(values, "{}"),
            "};",
        ]

    def format_identifier(self, name: str) -> str:
        return name

    def format_function_name(self, name: str) -> str:
        return f"turnlink_{name}"

    def format_constant_name(self, name: str) -> str:
        is_table = name in self.builder.tables or name.startswith("TEST_")
        return f"turnlink_{name.lower()}" if is_table else f"TURNLINK_{name}"

    def format_string_literal(self, text: str) -> str:
        """Return `text` as a UTF-8 string literal, with octal escapes for all but letters, digits and `_ .-`."""
        return '"' + re.sub(rb"[^\w .-]", lambda match: b"\\%03o" % match[0][0], text.encode()).decode() + '"'

    def emit_comment(self, text: str) -> list[str]:
        lines = [f"{' *' if index else '/*'} {line}" for index, line in enumerate(wrap_text(sanitize_comment(text)))]
        return [*lines[:-1], *(f"{line} */" for line in lines[-1:])]

    def translate_rounded_constant(self, rounding_function: str, constant: ast.expr) -> tuple[str, int]:
        """Cast `constant`, which removes the excess precision that it has on the x87."""
        c_type = "float" if rounding_function == "to_float32" else "double"
        return f"({c_type}){self.format_expression(constant)}", UNARY
