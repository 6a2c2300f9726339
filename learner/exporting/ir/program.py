"""The complete IR program of a policy: its decision functions, and the entry points that a simulator calls."""

import ast
import inspect
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ....bridge.errors import TurnlinkError
from ...policies import Policy, Signature, portable_power
from ...policies.base import PREVIOUS_PREFIX
from . import library
from .builder import ProgramBuilder, collect_names, find_default_choice_index, format_comment, format_number
from .rule_lists import emit_conditional
from .translation import translate_policy

# The number of turns until the next decision, or 0 before the first decision.
_COUNTDOWN_SLOT = "memory[0]"
# The index of the rule that fired at the last decision.
_LAST_RULE_SLOT = "memory[1]"
LAST_OUTPUTS_OFFSET = 2
"""The index in an agent's memory at which the outputs of its last decision start."""


class LaggedInput(NamedTuple):
    """A `previous_` input: the value of the output or input `source_name` at the previous decision."""

    name: str
    source_name: str


def find_lagged_inputs(signature: Signature) -> list[LaggedInput]:
    """Return the `previous_` inputs derivable from the inputs and outputs of `signature`, each after its source."""
    lags_by_name: dict[str, LaggedInput] = {}
    for name in signature.inputs:
        chain = []
        while name.startswith(PREVIOUS_PREFIX):
            chain.append(LaggedInput(name, name := name.removeprefix(PREVIOUS_PREFIX)))
        if name in signature.outputs or name in signature.inputs:
            lags_by_name |= {lag.name: lag for lag in reversed(chain)}
    return list(lags_by_name.values())


class _RoundingInserter(ast.NodeTransformer):
    """Rounds the result of each arithmetic operation to a double, so that no compiler can fuse or widen it."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        operation = ast.Call(ast.Name("divide"), [node.left, node.right]) if isinstance(node.op, ast.Div) else node
        return ast.Call(ast.Name("to_float64"), [operation])


@cache
def parse_library_functions() -> dict[str, ast.FunctionDef]:
    """Return the IR library's functions by name, each after those that it calls."""
    power_module = _RoundingInserter().visit(ast.parse(inspect.getsource(portable_power)))
    nodes = [*power_module.body, *ast.parse(inspect.getsource(library)).body]
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


def list_library_dependencies(tree: ast.AST) -> list[ast.FunctionDef]:
    """Return the library functions that `tree` calls directly or indirectly, each after those that it calls."""
    functions: list[ast.FunctionDef] = []
    used_names = collect_names(tree)
    for name, library_function in reversed(parse_library_functions().items()):
        if name in used_names:
            functions.insert(0, library_function)
            used_names |= collect_names(library_function)
    return functions


class PolicyProgram:
    """The IR program of `policy`.

    `entry_points` lists the functions that a simulator may call: a subset of `policy`, `masked` and `step`.
    """

    def __init__(self, policy: Policy, is_float32: bool) -> None:
        signature = policy.signature
        if not signature.outputs:
            raise TurnlinkError("the policy sets no parameters; export requires at least one output")
        self.policy = policy
        self.builder = ProgramBuilder(signature, is_float32)
        self.signature = replace(signature, inputs=self.builder.input_encoder.source_names)
        """The signature of the entry points, whose inputs are not encoded."""
        self.lagged_inputs = find_lagged_inputs(self.signature)
        self.decision_interval = signature.decide_every or 1
        builder = self.builder
        builder.allocate_memory(LAST_OUTPUTS_OFFSET + len(signature.outputs))
        self._choice_ranges = {
            name: builder.format_choice_range(name, output)
            for name, output in signature.outputs.items()
            if output.choices
        }
        self.entry_points: list[str] = []
        base_memory_size = builder.memory_size
        call = translate_policy(policy, builder)
        self.is_stateless = builder.memory_size == base_memory_size
        """Whether a decision depends only on the inputs."""
        call = self._add_decision_functions(call)
        if self.lagged_inputs or self.decision_interval > 1 or not self.is_stateless:
            self._add_step_function(call)

    @property
    def lagged_input_names(self) -> list[str]:
        """The names of the inputs that `step` fills in from the agent's memory."""
        return [lag.name for lag in self.lagged_inputs if lag.name in self.signature.inputs]

    @property
    def functions(self) -> list[ast.FunctionDef]:
        """The policy's functions and the library functions that they use, each after those that it calls."""
        groups = ([*list_library_dependencies(function), function] for function in self.builder.functions.values())
        return list(dict.fromkeys(function for group in groups for function in group))

    @property
    def declared_choices(self) -> dict[str, tuple[float, ...]]:
        """The choices of each discrete output whose definition is not inferred from the rules."""
        outputs, inferred_names = self.signature.outputs, self.signature.inferred_outputs
        return {name: outputs[name].choices for name in self._choice_ranges if name not in inferred_names}

    def _emit_action_mask(self) -> list[str]:
        """Return IR statements that compute `choice_mask` from `allowed`, if any output has choices."""
        if not self._choice_ranges:
            return []
        outputs = self.signature.outputs
        return [
            f"choice_mask: BoolArray = zeros({len(self.builder.choices)})",
            *(
                f"fill_choice_mask(allowed, {choice_range}, {find_default_choice_index(outputs[name])}, choice_mask)"
                for name, choice_range in self._choice_ranges.items()
            ),
        ]

    def _add_decision_functions(self, call_code: str) -> str:
        """Add the single-decision functions that wrap `call_code`, and return the IR call that `step` uses."""
        builder = self.builder
        mask_arguments = ["allowed"] if self._choice_ranges else []
        if mask_arguments:
            body = [*self._emit_action_mask(), f"rule_index: int = {call_code}"]
            for name, choice_range in self._choice_ranges.items():
                output = f"outputs[{builder.output_constants[name]}]"
                if name in self.signature.inferred_outputs:
                    body.append(f"{output} = require_allowed_choice(CHOICES, allowed, {choice_range}, {output})")
                else:
                    body.append(f"{output} = apply_choice_mask(CHOICES, choice_mask, {choice_range}, {output})")
            body.append("return rule_index")
        else:
            body = [f"return {call_code}"]
        description = "Make one decision: fill `outputs`, and return the 0-based index of the rule that fired, or -1."
        if not self.is_stateless:
            arguments = ["inputs", *mask_arguments, "memory", "outputs"]
            return builder.add_function("evaluate_policy", description, body, arguments)
        if mask_arguments:
            masked_description = "Make one decision under the mask `allowed`, which has a flag for each choice."
            call_code = builder.add_function("masked", masked_description, body, ["inputs", "allowed", "outputs"])
            body = ["return masked(inputs, None, outputs)"]
        unmasked_call = builder.add_function("policy", description, body, ["inputs", "outputs"])
        self.entry_points += ["policy", "masked"] if mask_arguments else ["policy"]
        return call_code if mask_arguments else unmasked_call

    def _add_step_function(self, call_code: str) -> None:
        """Add the entry point `step`, which wraps `call_code` with the decision interval and the lagged inputs."""
        builder, outputs = self.builder, self.signature.outputs
        last_output_slots = {
            name: f"memory[{LAST_OUTPUTS_OFFSET} + {constant}]" for name, constant in builder.output_constants.items()
        }
        lag_slots = {
            lag.name: last_output_slots.get(lag.source_name) or f"memory[{builder.allocate_memory(1)}]"
            for lag in self.lagged_inputs
        }
        lag_updates = [
            f"{lag_slots[lag.name]} = {lag_slots.get(lag.source_name) or builder.format_input(lag.source_name)}"
            for lag in self.lagged_inputs
            if lag.source_name not in last_output_slots
        ]
        body = []
        if self.decision_interval > 1:
            mask_conditions = []
            for name, choice_range in self._choice_ranges.items():
                index = f"find_nearest_choice(CHOICES, None, {choice_range}, {last_output_slots[name]})"
                is_inferred = name in self.signature.inferred_outputs
                mask_conditions.append(
                    f"allowed is None or allowed[{index}]" if is_inferred else f"choice_mask[{index}]"
                )
            repeat_statements = [
                f"{_COUNTDOWN_SLOT} -= 1.0",
                *(builder.format_output_assignment(name, last_output_slots[name]) for name in outputs),
                f"return int({_LAST_RULE_SLOT})",
            ]
            comment_text = "Between decisions, repeat the last outputs unless the mask now forbids one of them."
            body += [
                *self._emit_action_mask(),
                format_comment(comment_text),
                *emit_conditional([f"{_COUNTDOWN_SLOT} > 1.0", *mask_conditions], repeat_statements),
            ]
        if self.lagged_inputs:
            initializers = [
                f"{last_output_slots[lag.source_name]} = {format_number(outputs[lag.source_name].default)}"
                for lag in self.lagged_inputs
                if lag.source_name in last_output_slots
            ]
            body += [
                format_comment(
                    "On the first turn, a lagged output is its default and a lagged input its current value."
                ),
                *emit_conditional([f"{_COUNTDOWN_SLOT} == 0.0"], initializers + lag_updates),
                "effective_inputs: RealArray = zeros(INPUTS)",
                "for i in range(INPUTS):",
                "    effective_inputs[i] = inputs[i]",
                *(
                    f"effective_inputs[{builder.input_constants[name]}] = to_real({lag_slots[name]})"
                    for name in self.lagged_input_names
                ),
            ]
            call_code = call_code.replace("(inputs", "(effective_inputs")
        body += [
            f"rule_index: int = {call_code}",
            *reversed(lag_updates),
            "for i in range(OUTPUTS):",
            f"    memory[{LAST_OUTPUTS_OFFSET} + i] = outputs[i]",
            f"{_COUNTDOWN_SLOT} = {format_number(self.decision_interval)}",
            f"{_LAST_RULE_SLOT} = rule_index",
            "return rule_index",
        ]
        description = "Advance one agent by one turn. `memory` is that agent's state, all zeros at an episode's start."
        mask_arguments = ["allowed"] if self._choice_ranges else []
        builder.add_function("step", description, body, ["memory", "inputs", *mask_arguments, "outputs"])
        self.entry_points.append("step")
