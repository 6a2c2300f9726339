"""The self-test of an exported file: short single-agent episodes, with turnlink's decisions as expected values."""

import ast
from typing import Any, NamedTuple

import numpy as np

from ....compiled.simd import LANE_COUNT
from ...policies import PolicyInput
from ...policies.action_masks import apply_action_mask, iter_output_masks
from ...policies.base import PREVIOUS_PREFIX
from .builder import (
    TEST_VECTOR_COUNT,
    ConstantTable,
    ProgramBuilder,
    find_default_choice_index,
    format_comment,
    indent_lines,
)
from .program import LAST_OUTPUTS_OFFSET, PolicyProgram
from .rule_lists import emit_conditional

TURNS_PER_EPISODE = 4
_EPISODE_COUNT = TEST_VECTOR_COUNT // TURNS_PER_EPISODE
_EMPTY_MASK_COUNT = 6  # the minimum per discrete output
# A fraction of an output's range, for values that turnlink computes in float32 and exported code in float64.
_APPROXIMATION_TOLERANCE = 1e-3
_NONFINITE_VECTOR_COUNT = 9
_NONFINITE_VALUES = (np.nan, np.inf, -np.inf)
# C89 has no literals for non-finite values. The table of inputs holds these codes, which are exact in float32.
_NAN_CODE = 2.0**126
_INFINITY_CODE = 2.0**127


class SelfTest(NamedTuple):
    """The tables of test vectors, and the IR function that returns the number of mismatches."""

    tables: dict[str, ConstantTable]
    function: ast.FunctionDef


class SelfTestVectors(NamedTuple):
    """Test inputs and expected results. The last axis indexes the vectors, with an episode's turns consecutive."""

    inputs: Any
    masks: Any
    outputs: Any
    rule_indices: Any


def build_self_test(program: PolicyProgram) -> SelfTest:
    """Generate test vectors for `program`, and the IR function that checks every entry point against them."""
    builder = program.builder
    test_vectors = generate_test_vectors(program)
    allowed = test_vectors.masks
    test_builder = ProgramBuilder(program.signature, builder.is_float32)
    test_builder.tables.clear()
    inputs = np.nan_to_num(test_vectors.inputs, nan=_NAN_CODE, posinf=_INFINITY_CODE, neginf=-_INFINITY_CODE)
    description = "The inputs of each test vector, with 2^126 for NaN and 2^127 for infinity."
    test_builder.add_table("TEST_INPUTS", description, inputs.T)
    test_builder.add_table("TEST_OUTPUTS", "The expected outputs, computed by turnlink.", test_vectors.outputs.T)
    test_builder.add_table("TEST_RULES", "The expected rule indices, or -1 if unchecked.", test_vectors.rule_indices)
    if builder.is_approximate:
        tolerances = _compute_tolerances(builder, test_vectors.outputs)
        test_builder.add_table("TEST_TOLERANCES", "The absolute tolerance of each output.", tolerances.T)
    body = [
        f"inputs: RealArray = zeros({max(len(builder.input_constants), 1)})",
        "outputs: RealArray = zeros(OUTPUTS)",
    ]
    if builder.choices:
        body.append(f"allowed: BoolArray = zeros({len(allowed)})")
    if program.declared_choices:
        test_builder.add_table("TEST_MASKS", "The mask of allowed choices of each test vector.", allowed.T)
    if "step" in program.entry_points:
        body.append("memory: DoubleArray = zeros(MEMORY)")
    body += [
        "zero: float = 0.0",
        "rule_index: int = 0",
        "mismatch_count: int = 0",
        f"for row in range({TEST_VECTOR_COUNT}):",
        *indent_lines(_emit_vector_check(program)),
        "return mismatch_count",
    ]
    description = "Return the number of values that differ from turnlink's. The rule index is reported as output -1."
    test_builder.add_function("self_test", description, body, ())
    return SelfTest(test_builder.tables, test_builder.functions["self_test"])


def _emit_vector_check(program: PolicyProgram) -> list[str]:
    """Return IR statements that check every entry point of `program` against the test vector at index `row`."""
    builder = program.builder
    body = [
        "for i in range(INPUTS):",
        "    inputs[i] = to_real(TEST_INPUTS[row][i])",
        f"    if inputs[i] == to_float64({_NAN_CODE}):",
        "        inputs[i] = divide(zero, zero)",
        f"    if abs(inputs[i]) == to_float64({_INFINITY_CODE}):",
        "        inputs[i] = divide(inputs[i], zero)",
    ]
    if builder.choices:
        is_allowed = "TEST_MASKS[row][i] != 0.0" if program.declared_choices else "True"
        body += [f"for i in range({len(builder.choices)}):", f"    allowed[i] = {is_allowed}"]
    if builder.is_approximate:
        tolerance = "TEST_TOLERANCES[row][i]"
    else:  # one to two units in the last place
        tolerance = "1.2e-7 * {} + 2e-45" if builder.is_float32 else "2.3e-16 * {}"
        tolerance = tolerance.format("abs(TEST_OUTPUTS[row][i])")
    assertions = [
        "for i in range(OUTPUTS):",
        f"    if not abs(outputs[i] - TEST_OUTPUTS[row][i]) <= {tolerance}:",
        "        report_mismatch(row, i, outputs[i], TEST_OUTPUTS[row][i])",
        "        mismatch_count += 1",
        "if TEST_RULES[row] >= 0.0 and rule_index != TEST_RULES[row]:",
        "    report_mismatch(row, -1, rule_index, TEST_RULES[row])",
        "    mismatch_count += 1",
    ]
    if "masked" in program.entry_points:
        body.append("rule_index = masked(inputs, allowed, outputs) if row % 2 == 1 else policy(inputs, outputs)")
        body += assertions
    elif "policy" in program.entry_points:
        body += ["rule_index = policy(inputs, outputs)", *assertions]
    if "step" in program.entry_points:
        mask_argument = "allowed, " if builder.choices else ""
        body += [
            *emit_conditional([f"row % {TURNS_PER_EPISODE} == 0"], ["for i in range(MEMORY):", "    memory[i] = 0.0"]),
            *(f"{builder.format_input(name)} = 0.0" for name in program.lagged_input_names),
            f"rule_index = step(memory, inputs, {mask_argument}outputs)",
            *assertions,
            format_comment(
                "Force a decision on the next turn. Store the expected outputs, so errors do not accumulate."
            ),
            "memory[0] = 1.0",
            "for i in range(OUTPUTS):",
            f"    memory[{LAST_OUTPUTS_OFFSET} + i] = to_real(TEST_OUTPUTS[row][i])",
        ]
    return body


def _sample_action_masks(builder: ProgramBuilder) -> Any:
    """Sample masks, indexed [choice, vector]. Odd vectors forbid some choices, and at times all of an output's."""
    allowed = builder.rng.random((len(builder.choices), TEST_VECTOR_COUNT)) < 0.5
    for _, _, output_mask in iter_output_masks(builder.signature, allowed):
        output_mask[:, builder.rng.choice(np.arange(1, TEST_VECTOR_COUNT, 2), _EMPTY_MASK_COUNT, replace=False)] = False
    allowed[:, ::2] = True
    allowed[[name in builder.signature.inferred_outputs for name, _ in builder.choices]] = True
    return allowed


def _allow_defaults_in_empty_masks(builder: ProgramBuilder, allowed: Any) -> Any:
    """Return the masks that a live policy receives when a simulator sends `allowed` (see `read_action_masks`)."""
    action_masks = allowed.copy()
    for _, output, output_mask in iter_output_masks(builder.signature, action_masks):
        output_mask[find_default_choice_index(output)] |= ~output_mask.any(axis=0)
    return action_masks


def _merge_input_samples(builder: ProgramBuilder) -> dict[str, Any]:
    """Merge the subpolicies' input samples. In each test vector, one randomly chosen subpolicy takes precedence."""
    merged = {name: np.zeros(TEST_VECTOR_COUNT) for name in builder.signature.inputs}
    for samples in builder.test_samples:
        merged |= samples
    source_indices = builder.rng.integers(max(len(builder.test_samples), 1), size=TEST_VECTOR_COUNT)
    for index, samples in enumerate(builder.test_samples):
        merged |= {name: np.where(source_indices == index, values, merged[name]) for name, values in samples.items()}
    return merged | builder.fixed_test_samples


def _sample_source_inputs(builder: ProgramBuilder) -> dict[str, Any]:
    """Sample the inputs that the caller supplies. Some are missing or infinite, especially those with indicators."""
    samples = _merge_input_samples(builder)
    inputs = builder.input_encoder.inputs
    sources = {name: np.zeros(TEST_VECTOR_COUNT) for name in builder.input_encoder.source_names}
    for entry, name in zip(inputs, builder.signature.inputs, strict=True):
        if not entry.is_indicator:
            sources[entry.source_name][:] = samples[name]
    indicated_names = [entry.source_name.removeprefix(PREVIOUS_PREFIX) for entry in inputs if entry.is_indicator]
    for candidates, run_length in ((sources, 1), (indicated_names, 2)):  # a run of 2 also reaches a lagged indicator
        if names := [name for name in candidates if name in sources and name not in builder.fixed_test_samples]:
            for index, row in enumerate(builder.rng.choice(TEST_VECTOR_COUNT, _NONFINITE_VECTOR_COUNT, replace=False)):
                value = _NONFINITE_VALUES[index % len(_NONFINITE_VALUES)]
                sources[builder.rng.choice(names)][row : row + run_length] = value
    return sources


def generate_test_vectors(program: PolicyProgram) -> SelfTestVectors:
    """Run the policy on sampled inputs and masks, and record its decisions."""
    builder = program.builder
    allowed = _sample_action_masks(builder)
    action_masks = _allow_defaults_in_empty_masks(builder, allowed)
    policy = program.policy
    signature = program.signature
    dtype = np.float32 if builder.is_float32 else np.float64
    samples = _sample_source_inputs(builder)
    inputs = np.zeros((len(builder.input_constants), TEST_VECTOR_COUNT), dtype)
    outputs = np.zeros((len(builder.output_constants), TEST_VECTOR_COUNT), dtype)
    rule_indices = np.full(TEST_VECTOR_COUNT, -1)
    memory = np.zeros((_EPISODE_COUNT, policy.memory_size), dtype)
    row_offsets = np.arange(_EPISODE_COUNT + 1, dtype=np.int32)
    zeros = np.zeros(_EPISODE_COUNT, np.int32)
    previous_values, history = dict[str, Any](), list[PolicyInput]()
    for turn in range(TURNS_PER_EPISODE):
        rows = slice(turn, None, TURNS_PER_EPISODE)
        current_values = {name: values[rows] for name, values in samples.items()}
        for name, source in program.lagged_inputs:
            if turn:
                current_values[name] = previous_values[source]
            elif source in signature.outputs:
                current_values[name] = np.full(_EPISODE_COUNT, signature.outputs[source].default)
            else:
                current_values[name] = current_values[source]
        input_matrix = np.zeros((len(signature.inputs), _EPISODE_COUNT + LANE_COUNT), dtype)
        for row, name in zip(input_matrix, signature.inputs, strict=True):
            row[:_EPISODE_COUNT] = current_values[name]
        mask = np.ascontiguousarray(action_masks[:, rows]) if builder.choices else None
        encoded_inputs = builder.input_encoder.encode_inputs(input_matrix)
        policy_input = PolicyInput(
            encoded_inputs, row_offsets, zeros, row_offsets[:-1], zeros + turn, zeros.astype(dtype), memory, mask
        )
        history.append(policy_input)
        decision = policy.compute_decisions(policy_input)
        outputs[:, rows] = apply_action_mask(signature, decision.outputs, mask)
        rule_indices[rows] = -1 if decision.rule_indices is None else decision.rule_indices
        extra_values = [
            extra_input.compute_value(history[0], policy_input) for extra_input in builder.extra_inputs.values()
        ]
        inputs[:, rows] = np.vstack([input_matrix[:, :_EPISODE_COUNT], *extra_values])
        previous_values = current_values | dict(zip(signature.outputs, outputs[:, rows], strict=True))
    return SelfTestVectors(inputs, allowed, outputs, rule_indices)


def _compute_tolerances(builder: ProgramBuilder, expected_outputs: Any) -> Any:
    """Return the absolute tolerance of each value of `expected_outputs`, which is indexed [output, vector]."""
    tolerances = np.zeros(expected_outputs.shape)
    for row, values, output in zip(tolerances, expected_outputs, builder.signature.outputs.values(), strict=True):
        row += 2 * np.spacing(np.abs(values))
        if not output.choices:
            magnitudes = np.abs(values, dtype=np.float64) if output.scale == "log" else np.inf
            row += _APPROXIMATION_TOLERANCE * np.minimum(output.high - output.low, magnitudes)
            if output.whole:  # a value near a half-integer may round either way
                row += 1
    return np.array([[float(f"{tolerance:.2g}") for tolerance in row] for row in tolerances])
