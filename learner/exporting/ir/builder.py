"""The builder that accumulates a program's constants, tables, functions and agent memory layout."""

import ast
import math
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ....bridge.errors import TurnlinkError
from ....bridge.protocol.description import Parameter
from ....bridge.protocol.step_data import Float64Array
from ...policies import PolicyInput, Signature
from ...policies.input_encoding import EncodedInput, InputEncoder
from ...policies.precision import needs_float64

TEST_VECTOR_COUNT = 64
"""The number of decisions that the self-test checks."""

# The scale assumed for an input of which only a threshold is known. It accepts float32 for thresholds below a million.
_ASSUMED_INPUT_SCALE = 256
_MAX_PARENTHESIS_COUNT = 30  # per subexpression; C89 guarantees only 32 levels of nesting
_ARGUMENT_TYPES = {
    "inputs": "RealArray",
    "allowed": "BoolArray | None",
    "choice_mask": "BoolArray",
    "memory": "DoubleArray",
    "outputs": "RealArray",
}


class ConstantTable(NamedTuple):
    """A constant array of the exported file. `values` has one or two dimensions, and is float32 if that suffices."""

    description: str
    values: Any


class ExtraInput(NamedTuple):
    """An input that turnlink computes internally, but that the caller of exported code must supply.

    `compute_value` receives the policy inputs of the episode's first turn and of the current turn.
    """

    description: str
    compute_value: Callable[[PolicyInput, PolicyInput], Any]


def format_number(value: Any) -> str:
    """Return the IR expression for the float `value`, which may be infinite."""
    return repr(float(value) + 0.0) if math.isfinite(value) else f"divide({math.copysign(1, value)}, 0.0)"


def format_comment(text: str) -> str:
    """Return the IR statement for a comment, which is a string literal."""
    return repr(text)


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, with the suffix `_2`, `_3` and so on if it is in `used_names`."""
    return next(
        candidate
        for suffix in range(1, 2**31)
        if (candidate := name if suffix == 1 else f"{name}_{suffix}") not in used_names
    )


def _add_index_constant(constants: dict[str, str], prefix: str, name: str) -> None:
    """Map `name` in `constants` to a unique upper-case identifier that starts with `prefix`."""
    identifier = prefix + re.sub(r"[^A-Z0-9]", "_", name.upper())
    while identifier in constants.values():
        identifier += "_"
    constants[name] = identifier


class ProgramBuilder:
    """Mutable state of an IR program under construction.

    With `is_float32`, inputs and outputs are 32-bit floats, and `to_real` rounds to that precision.
    """

    def __init__(self, signature: Signature, is_float32: bool) -> None:
        self.signature = signature
        self.is_float32 = is_float32
        self.requires_float64 = not all(output.fits_float32 for output in signature.outputs.values())
        self.input_constants: dict[str, str] = {}
        """For each input name, the identifier of its index constant. `output_constants` is the same for outputs."""
        self.output_constants: dict[str, str] = {}
        self.input_encoder = InputEncoder(signature.inputs)
        """The caller supplies its `source_names`, from which the program computes the encoded inputs."""
        for name in self.input_encoder.source_names:
            _add_index_constant(self.input_constants, "IN_", name)
        for name in signature.outputs:
            _add_index_constant(self.output_constants, "OUT_", name)
        self.extra_inputs: dict[str, ExtraInput] = {}
        self.choices = signature.choices
        self.tables: dict[str, ConstantTable] = {}
        if self.choices:
            choice_values = [choice for _, choice in self.choices]
            self.add_table("CHOICES", "The choices of all discrete parameters, concatenated.", choice_values)
        self.functions: dict[str, ast.FunctionDef] = {}
        self.memory_size = 0
        self.rule_offset = 0
        """The number of rules of a composite policy that precede the rule list being translated."""
        self.test_samples: list[Mapping[str, Float64Array]] = []
        """For each sub-policy, `TEST_VECTOR_COUNT` values of each input, chosen to exercise it."""
        self.fixed_test_samples: dict[str, Any] = {}
        """Samples of the inputs that have a restricted domain. They override `test_samples`."""
        self.is_approximate = False
        """Whether turnlink computes some values with lower precision than the exported code."""
        self.rng = np.random.default_rng(0)

    def format_input(self, input_name: str) -> str:
        """Return the IR expression that reads the input `input_name`."""
        if input_name in self.input_constants:
            return f"inputs[{self.input_constants[input_name]}]"
        source_name, encoding, fill_value = EncodedInput.from_name(input_name)
        source = self.format_input(source_name)
        if encoding == "filled":
            return f"finite_or_default({source}, to_real({format_number(fill_value)}))"
        return f"indicate_{encoding}({source})"

    def add_extra_input(self, name: str, extra_input: ExtraInput) -> str:
        """Register `extra_input` under `name` if it is new, and return the expression that reads it."""
        name = _make_unique_name(name, (*self.signature.inputs, *self.input_encoder.source_names))
        if name not in self.extra_inputs:
            _add_index_constant(self.input_constants, "IN_", name)
            self.extra_inputs[name] = extra_input
        return self.format_input(name)

    def format_output_assignment(self, output_name: str, value_code: str) -> str:
        return f"outputs[{self.output_constants[output_name]}] = {value_code}"

    def get_choice_range(self, output_name: str, output: Parameter) -> tuple[int, int]:
        """Return the offset and the count of the choices of `output_name` in `CHOICES`."""
        expected_choices = self.signature.outputs[output_name].choices
        if output.choices != expected_choices:
            raise TurnlinkError(
                f"cannot export sub-policies with different choices for {output_name}: "
                f"expected {list(expected_choices)}, got {list(output.choices)}"
            )
        return self.choices.index((output_name, output.choices[0])), len(output.choices)

    def format_choice_range(self, output_name: str, output: Parameter) -> str:
        """Return the result of `get_choice_range` as two arguments of a call."""
        return ", ".join(map(str, self.get_choice_range(output_name, output)))

    def add_table(self, name: str, description: str, values: Any) -> str:
        """Add a constant table, and return its name, which is `name` made unique."""
        values = np.asarray(values, np.float32 if getattr(values, "dtype", None) == np.float32 else np.float64)
        if not values.size:  # C does not allow empty arrays
            values = np.zeros([max(length, 1) for length in values.shape])
        self.tables[name := _make_unique_name(name, self.tables)] = ConstantTable(description, values)
        return name

    def allocate_memory(self, element_count: int) -> int:
        """Reserve `element_count` elements of the agent's memory, and return the index of the first."""
        self.memory_size += element_count
        return self.memory_size - element_count

    def check_threshold_precision(self, thresholds: Iterable[float]) -> None:
        """Set `requires_float64` if `thresholds` imply inputs that are too large for float32 to resolve."""
        magnitudes = np.abs([threshold for threshold in thresholds if threshold])
        self.check_input_precision(magnitudes, np.minimum(magnitudes, _ASSUMED_INPUT_SCALE))

    def check_input_precision(self, center: Any, scale: Any) -> None:
        """Set `requires_float64` if float32 cannot resolve inputs that vary by `scale` around `center`."""
        self.requires_float64 |= bool(np.any(needs_float64(center, scale)))

    def add_function(
        self,
        name: str,
        docstring: str,
        body_lines: list[str],
        argument_names: Iterable[str] | None = None,
        return_type: str = "int",
    ) -> str:
        """Add an IR function, and return the expression that calls it.

        Args:
            name: The function's name, which is made unique.
            docstring: The function's docstring.
            body_lines: The IR statements of its body.
            argument_names: Keys of `_ARGUMENT_TYPES`. By default, those that `body_lines` uses.
            return_type: The IR type of its result.
        """
        source = "\n".join([f"def _() -> {return_type}:", *indent_lines([format_comment(docstring), *body_lines])])
        try:
            tree = ast.parse(source).body[0]
        except SyntaxError, RecursionError, MemoryError:
            raise TurnlinkError(f"cannot export {name}: an expression exceeds the parser's size limit") from None
        assert isinstance(tree, ast.FunctionDef)
        if argument_names is None:
            used_names = collect_names(tree)
            argument_names = (argument for argument in _ARGUMENT_TYPES if argument in used_names)
        argument_names = list(argument_names)
        tree.args.args = [
            ast.arg(argument, ast.parse(_ARGUMENT_TYPES[argument], mode="eval").body) for argument in argument_names
        ]
        tree.name = _make_unique_name(name, self.functions)
        self.functions[tree.name] = tree
        return f"{tree.name}({', '.join(argument_names)})"

    def extract_long_expression(self, code: str) -> str:
        """Return the float expression `code`, or the call of a new function that computes it if it is long.

        Applied to each operand, this bounds the nesting depth, which parsers and compilers limit.
        """
        if code.count("(") <= _MAX_PARENTHESIS_COUNT:
            return code
        description = "Evaluate part of a long expression."
        return self.add_function("evaluate_subexpression", description, [f"return {code}"], return_type="float")


def find_default_choice_index(output: Parameter) -> int:
    """Return the index in `output.choices` of the choice that an agent gets if every choice is masked."""
    return int(output.find_nearest_choice_indices(np.array(output.default)))


def collect_names(tree: ast.AST) -> set[str]:
    """Return the names of all variables, constants and functions that `tree` refers to."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def format_denormalization(builder: ProgramBuilder, output_name: str, output: Parameter, fraction_code: str) -> str:
    """Return the IR equivalent of `output.denormalize_values` for `fraction_code`, whose value is in [0, 1]."""
    low, high = format_number(output.low), format_number(output.high)
    if output.choices:
        choice_offset, choice_count = builder.get_choice_range(output_name, output)
        choice_index = f"int(minimum(to_float64({fraction_code} * {choice_count}.0), {choice_count - 1}.0))"
        return f"CHOICES[{choice_offset} + {choice_index}]"
    if output.scale == "log":
        value = f"{low} * exp({format_number(math.log1p((output.high - output.low) / output.low))} * {fraction_code})"
    else:
        value = f"{f'{low} + ' if output.low else ''}{format_number(output.high - output.low)} * {fraction_code}"
    return f"clip({f'rint({value})' if output.whole else value}, {low}, {high})"


def emit_array(array_name: str, values: Iterable[str], extra_capacity: int = 0) -> list[str]:
    """Return IR statements that declare a `DoubleArray` of `values`, followed by `extra_capacity` zeros."""
    lines = [f"{array_name}[{index}] = {value}" for index, value in enumerate(values)]
    return [f"{array_name}: DoubleArray = zeros({max(len(lines) + extra_capacity, 1)})", *lines]


def add_gaussian_samples(builder: ProgramBuilder, input_names: Any, centers: Any, scales: Any) -> None:
    """Add normally distributed test samples for `input_names`. `centers` broadcasts to [input, vector]."""
    values = centers + scales[:, None] * builder.rng.standard_normal((len(input_names), TEST_VECTOR_COUNT))
    builder.test_samples.append(dict(zip(input_names, values, strict=True)))
