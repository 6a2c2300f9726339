"""Code generator for Java 8 or later."""

import ast
import re
from typing import Any, ClassVar

import numpy as np

from ..ir.builder import indent_lines
from .base import CodeGenerator, format_numbers, wrap_text
from .expressions import get_array_size, get_type_name

# Larger tables are stored as strings, because a static initializer is limited to 64 kB of bytecode.
_MAX_TABLE_LITERALS = 100
# A string constant is also limited to 64 kB.
_MAX_LINES_PER_STRING = 400

_RESERVED_NAMES = """
    abstract assert boolean break byte case catch char class const continue default do double else enum extends false
    final finally float for goto if implements import instanceof int interface long native new null package permits
    private protected public record return sealed short static strictfp super switch synchronized this throw throws
    transient true try var void volatile while yield Agent Arrays Collection Double IllegalArgumentException
    LinkedHashMap Map Math Number SelfTest String System
"""

_ENTRY_POINTS_TEMPLATE = """
private static $REAL[] toInputArray(Map<String, ? extends Number> inputs, String[] skippedNames) {
    $REAL[] values = new $REAL[INPUTS];
    for (int i = 0; i < INPUTS; i++) {
        if (inputs.get(INPUT_NAMES[i]) != null) {
            values[i] = inputs.get(INPUT_NAMES[i]).$REALValue();
        } else if (inputs.containsKey(INPUT_NAMES[i])) {
            values[i] = «is_float32:(float) »Double.NaN;
        } else if (!Arrays.asList(skippedNames).contains(INPUT_NAMES[i])) {
            throw new IllegalArgumentException("the input " + INPUT_NAMES[i] + " is missing");
        }
    }
    return values;
}

private static Map<String, Double> toOutputMap($REAL[] outputs) {
    Map<String, Double> outputMap = new LinkedHashMap<>();
    for (int i = 0; i < OUTPUTS; i++) {«has_inferred_outputs:
        if (Double.isNaN(outputs[i])) {
            throw new IllegalArgumentException("$MASK_ERROR");
        }»
        outputMap.put(OUTPUT_NAMES[i], «is_float32:(double)»outputs[i]);
    }
    return outputMap;
}
«has_choices:
private static boolean[] buildMask(Map<String, double[]> allowed) {
    boolean[] mask = new boolean[CHOICES.length];
    for (int i = 0; i < mask.length; i++) {
        double choice = CHOICES[i];
        double[] allowedChoices = allowed == null ? null : allowed.get(CHOICE_NAMES[i]);
        mask[i] = allowedChoices == null
                || Arrays.stream(allowedChoices).anyMatch(x -> «is_float32:(float)»x == «is_float32:(float)»choice);
    }
    return mask;
}
»«is_stateless:
// Make one decision. `inputs` and the result map names to values.
public static Map<String, Double> decide(
        Map<String, ? extends Number> inputs«has_choices:, Map<String, double[]> allowed») {
    $REAL[] outputs = new $REAL[OUTPUTS];
    $REAL[] inputArray = toInputArray(inputs, new String[0]);
    «has_no_choices:policy»«has_choices:masked»(inputArray, «has_choices:buildMask(allowed), »outputs);
    return toOutputMap(outputs);
}
«has_choices:
public static Map<String, Double> decide(Map<String, ? extends Number> inputs) { return decide(inputs, null); }
»»«has_step:
// The state of one agent in one episode. Call `decide` on each of the agent's turns.
public static final class Agent {
    private final double[] memory = new double[MEMORY];
«has_choices:
    public Map<String, Double> decide(Map<String, ? extends Number> inputs) { return decide(inputs, null); }
»
    public Map<String, Double> decide(
            Map<String, ? extends Number> inputs«has_choices:, Map<String, double[]> allowed») {
        $REAL[] outputs = new $REAL[OUTPUTS];
        step(memory, toInputArray(inputs, LAGGED_INPUT_NAMES), «has_choices:buildMask(allowed), »outputs);
        return toOutputMap(outputs);
    }
}
»"""

_MAIN_TEMPLATE = """
public static void main(String[] arguments) {
    int mismatchCount = SelfTest.selfTest();
    System.out.println("$VECTOR_COUNT vectors, " + mismatchCount + " mismatches");
    if (mismatchCount != 0) {
        System.exit(1);
    }
}
"""

_PRIMITIVES = {
    "toFloat32": """\
// Round `x` to the nearest 32-bit float.
private static double toFloat32(double x) {
    return (float)x;
}""",
    "parseNumbers": """\
private static double[] parseNumbers(String... texts) {
    return Arrays.stream(String.join("", texts).trim().split(" ")).mapToDouble(Double::parseDouble).toArray();
}""",
    "splitRows": """\
private static double[][] splitRows(int rowLength, double[] values) {
    double[][] table = new double[values.length / rowLength][];
    Arrays.setAll(table, row -> Arrays.copyOfRange(values, row * rowLength, (row + 1) * rowLength));
    return table;
}""",
    "reportMismatch": """\
private static void reportMismatch(int vectorIndex, int outputIndex, double actual, double expected) {
    String location = "vector " + vectorIndex + ", output " + outputIndex;
    System.out.println(location + ": expected " + expected + ", got " + actual);
}""",
}


class JavaGenerator(CodeGenerator):
    """Generator of a `.java` file: one class, named after the file, or `Policy` if that name is not valid."""

    builtin_names: ClassVar = {name: f"Math.{name}" for name in ("abs", "sqrt", "exp", "log", "rint")}
    primitives: ClassVar = _PRIMITIVES
    has_float32_arrays = True
    list_template = "public static final $TYPE[] $NAME = {$ITEMS};"

    @property
    def class_name(self) -> str:
        is_identifier = re.fullmatch(r"[A-Za-z]\w*", self.file_stem, re.ASCII)
        return self.file_stem if is_identifier and self.file_stem not in _RESERVED_NAMES.split() else "Policy"

    def emit_file(self) -> list[str]:
        class_name = self.class_name
        calls = f"{class_name}.decide(inputs)", f"new {class_name}.Agent().decide(inputs)"
        usage = self.describe_usage(*calls, "A second argument, which is null or maps names to choices,")
        usage.append("Inputs and parameters are maps.")
        body = [
            *self.emit_logic()[1:],
            "",
            *self.emit_comment("The remaining code is the self-test, and may be deleted."),
            *self.emit_block("private static final class SelfTest", self.emit_self_test()[1:]),
            "",
            *self.render_template(_MAIN_TEMPLATE),
        ]
        # The fallback class cannot be public, because a public class must have the name of its file.
        access_modifier = "public " if class_name == self.file_stem else ""
        return [
            *self.emit_header_comment(*usage, f"To run the self-test, compile this file and run `java {class_name}`."),
            "",
            *(f"import java.util.{name};" for name in ("Arrays", "LinkedHashMap", "Map")),
            "",
            *self.emit_block(f"{access_modifier}final class {class_name}", body),
        ]

    def emit_logic(self) -> list[str]:
        lines = ["", *self.emit_comment("The public methods that take arrays with these indices are faster.")]
        for group in self.get_constant_groups():
            lines += [*(f"public static final int {name} = {value};" for name, value in group), ""]
        return [
            *lines,
            *self.emit_name_lists(self.get_name_lists()),
            *self.emit_policy_code(self.render_template(_ENTRY_POINTS_TEMPLATE)),
        ]

    def _format_type(self, type_name: str) -> str:
        array_types = {"RealArray": f"{self.real_type}[]", "DoubleArray": "double[]", "BoolArray": "boolean[]"}
        return ({"int": "int", "float": "double", "bool": "boolean", "None": "void"} | array_types)[type_name]

    def format_function_header(self, function: ast.FunctionDef) -> str:
        arguments = ", ".join(
            f"{self._format_type(get_type_name(argument.annotation))} {self.format_identifier(argument.arg)}"
            for argument in function.args.args
        )
        access_modifier = "public" if function.name in self.program.entry_points else "private"
        return_type = self._format_type(get_type_name(function.returns))
        return f"{access_modifier} static {return_type} {self.format_function_name(function.name)}({arguments})"

    def emit_declaration(self, name: str, type_name: str, value: ast.expr) -> list[str]:
        java_type = self._format_type(type_name)
        if size := get_array_size(value):
            return [f"{java_type} {name} = new {java_type.removesuffix('[]')}[{self.format_expression(size)}];"]
        return [f"{java_type} {name} = {self.format_expression(value)};"]

    def emit_table(self, name: str, values: Any) -> list[str]:
        declaration = f"{'public' if name == 'CHOICES' else 'private'} static final double{'[]' * values.ndim} {name} ="
        if values.size <= _MAX_TABLE_LITERALS and np.isfinite(values).all():
            return [f"{declaration} {{", *self.emit_table_rows(values, "{}"), "};"]
        lines = [
            f'"{line} "'
            for row in values.reshape(-1, values.shape[-1])
            for line in wrap_text(" ".join(format_numbers(row)))
        ]
        concatenated_lines = [
            line + (" +" if line_number % _MAX_LINES_PER_STRING else ",")
            for line_number, line in enumerate(lines[:-1], 1)
        ]
        parser_call = f"splitRows({values.shape[1]}, parseNumbers(" if values.ndim > 1 else "parseNumbers("
        return [
            f"{declaration} {parser_call}",
            *indent_lines([*concatenated_lines, lines[-1] + ")" * values.ndim + ";"]),
        ]

    def format_loop_variable(self, name: str) -> str:
        return f"int {name}"
