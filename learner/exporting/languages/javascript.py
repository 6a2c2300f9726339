"""Code generators for JavaScript: a script that is also a CommonJS module, and an ES module."""

import ast
from typing import Any, ClassVar

from ..ir.builder import indent_lines
from .base import CodeGenerator
from .expressions import get_array_size

_ENTRY_POINTS_TEMPLATE = """
function toInputArray(inputs, skippedNames) {
    return INPUT_NAMES.map((name) => {
        const value = skippedNames.includes(name) ? 0 : inputs[name];
        if (value === null) return NaN;
        if (typeof value !== "number" && typeof value !== "boolean") {
            throw new TypeError(`the input ${name} must be a number, got ${typeof value}`);
        }
        return «is_float32:toFloat32(»Number(value)«is_float32:)»;
    });
}

function toOutputObject(outputs) {«has_inferred_outputs:
    if (outputs.some(Number.isNaN)) {
        throw new RangeError("$MASK_ERROR");
    }»
    return Object.fromEntries(OUTPUT_NAMES.map((name, i) => [name, outputs[i]]));
}
«has_choices:
function buildMask(allowed) {
    const lists = new Map(Object.entries(allowed || {}));
    return CHOICE_NAMES.map((name, i) => !lists.has(name) || Array.from(lists.get(name), Number).includes(CHOICES[i]));
}
»«is_stateless:
// Make one decision. `inputs` and the result are objects that map names to values.
function decide(inputs«has_choices:, allowed») {
    const outputs = zeros(OUTPUTS);
    «has_no_choices:policy»«has_choices:masked»(toInputArray(inputs, []), «has_choices:buildMask(allowed), »outputs);
    return toOutputObject(outputs);
}
»«has_step:
// The state of one agent in one episode. Call `decide` on each of the agent's turns.
class Agent {
    constructor() {
        this.memory = zeros(MEMORY);
    }

    decide(inputs«has_choices:, allowed») {
        const outputs = zeros(OUTPUTS);
        step(this.memory, toInputArray(inputs, LAGGED_INPUT_NAMES), «has_choices:buildMask(allowed), »outputs);
        return toOutputObject(outputs);
    }
}
»"""

_EXPORTS_TEMPLATE = "{ «is_stateless:decide, »«has_step:Agent, »INPUT_NAMES, OUTPUT_NAMES, selfTest }"

_SCRIPT_MAIN_TEMPLATE = """
(() => {
    // Return whether node runs this file as its entry point, in a package with "type": "module".
    // `import.meta.main` cannot be used, because it is a syntax error in a script and in CommonJS.
    function isMainEsModule() {
        if (!globalThis.process?.getBuiltinModule) return false;
        // With these options, argv[1] is an argument of the evaluated code and not an entry point.
        if (process.execArgv.some((option) => /^(-e|-p|-pe|--eval|--print)(=|$)/.test(option))) return false;
        const [fs, modules, util] = ["fs", "module", "util"].map((name) => process.getBuiltinModule(name));
        try {
            const fileUrl = new URL(util.getCallSites()[0].scriptName);
            const entryPath = modules.createRequire(fileUrl).resolve(process.argv[1]);
            return fs.realpathSync(entryPath) === fs.realpathSync(fileUrl);
        } catch {
            return false; // This code or the entry point is not a file.
        }
    }

    // The top-level `this` is undefined in an ES module.
    const isCommonJs = typeof module === "object" && this !== undefined;
    if (isCommonJs) {
        module.exports = turnlink;
    } else {
        globalThis.turnlink = turnlink;
    }
    if (isCommonJs ? require.main === module : isMainEsModule()) {
        const mismatchCount = turnlink.selfTest();
        console.log(`$VECTOR_COUNT vectors, ${mismatchCount} mismatches`);
        process.exitCode = mismatchCount ? 1 : 0;
    }
})();
"""

_MODULE_MAIN_TEMPLATE = """
if (import.meta.main) {
    const mismatchCount = selfTest();
    console.log(`$VECTOR_COUNT vectors, ${mismatchCount} mismatches`);
    process.exitCode = mismatchCount ? 1 : 0;
}
"""

_PRIMITIVES = {
    "zeros": """\
function zeros(count) {
    return new Array(count).fill(0);
}""",
    "toFloat32": """\
// Round `x` to the nearest 32-bit float.
function toFloat32(x) {
    return Math.fround(x);
}""",
    "rint": """\
// Round `x` to the nearest integer, with ties to even.
function rint(x) {
    return Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}""",
    "reportMismatch": """\
function reportMismatch(vectorIndex, outputIndex, actual, expected) {
    console.log(`vector ${vectorIndex}, output ${outputIndex}: expected ${expected}, got ${actual}`);
}""",
}


class JavaScriptGenerator(CodeGenerator):
    """Generator of a `.js` file, which defines `turnlink` for `require()` or as a global."""

    builtin_names: ClassVar = {name: f"Math.{name}" for name in ("abs", "sqrt", "exp", "log")} | {
        "int": "Math.trunc",
    }
    primitives: ClassVar = _PRIMITIVES
    list_template = "const $NAME = [$ITEMS];"

    def emit_file(self) -> list[str]:
        body = ['"use strict";', *self._emit_declarations(), "", f"return {self._format_exports()};"]
        return [
            *self._emit_usage_comment("Load this file with require() or a script tag."),
            "",
            "const turnlink = (() => {",
            *indent_lines(body),
            "})();",
            "",
            *self.render_template(_SCRIPT_MAIN_TEMPLATE),
        ]

    def _emit_usage_comment(self, loading_instructions: str) -> list[str]:
        calls = "turnlink.decide(inputs)", "new turnlink.Agent().decide(inputs)"
        return self.emit_header_comment(
            *self.describe_usage(*calls, "A second argument, as {name: [choices]},"),
            f"Inputs and parameters are objects. {loading_instructions}",
            "To run the self-test, run this file with node.",
        )

    def _emit_declarations(self) -> list[str]:
        return [*self.emit_logic(), "", *self.emit_comment("The self-test."), *self.emit_self_test()]

    def emit_logic(self) -> list[str]:
        lines = []
        for group in self.get_constant_groups():
            lines += ["", *(f"const {name} = {value};" for name, value in group)]
        return [
            *lines,
            "",
            *self.emit_name_lists(self.get_name_lists()),
            *self.emit_policy_code(self.render_template(_ENTRY_POINTS_TEMPLATE)),
        ]

    def _format_exports(self) -> str:
        return self.render_template(_EXPORTS_TEMPLATE)[0]

    def format_function_header(self, function: ast.FunctionDef) -> str:
        arguments = ", ".join(self.format_identifier(argument.arg) for argument in function.args.args)
        return f"function {self.format_function_name(function.name)}({arguments})"

    def emit_declaration(self, name: str, type_name: str, value: ast.expr) -> list[str]:
        return [f"{'const' if get_array_size(value) else 'let'} {name} = {self.format_expression(value)};"]

    def emit_table(self, name: str, values: Any) -> list[str]:
        return [f"const {name} = [", *self.emit_table_rows(values, "[]"), "];"]

    def format_loop_variable(self, name: str) -> str:
        return f"let {name}"


class EsModuleGenerator(JavaScriptGenerator):
    """Generator of a `.mjs` file: an ES module with named exports, and a default export that holds all of them."""

    def emit_file(self) -> list[str]:
        return [
            *self._emit_usage_comment(
                "This is an ES module. Import its default export as turnlink, or import by name."
            ),
            *self._emit_declarations(),
            "",
            f"export {self._format_exports()};",
            f"export default {self._format_exports()};",
            "",
            *self.render_template(_MODULE_MAIN_TEMPLATE),
        ]
