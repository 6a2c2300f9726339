"""The rule list policy (decision list): IF ... THEN rules, of which the first that matches sets the outputs."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from ...bridge.expressions import Expression
from ...bridge.protocol.description import Parameter
from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from ...compiled.jit import compile_kernel
from ...compiled.simd import LANE_COUNT
from .base import (
    Decision,
    Policy,
    PolicyInput,
    Signature,
    find_lagged_output,
    format_number,
    format_output_value,
    read_finite_array,
    validate_output_values,
)
from .portable_power import compute_power
from .rule_matching import EQUAL, LESS_EQUAL, NOT_EQUAL, match_rules_float32, match_rules_float64

OPERATORS = {"<=": LESS_EQUAL, "<": LESS_EQUAL, ">=": LESS_EQUAL, ">": LESS_EQUAL, "==": EQUAL, "!=": NOT_EQUAL}
OPERATOR_SWAP_TABLE = str.maketrans("<>", "><")

type LinearTerms = tuple[tuple[str, float], ...]
"""The (input name, weight) pairs of a weighted sum."""


def format_linear_terms(terms: LinearTerms) -> str:
    """Format the weighted sum `terms`, as in `x - 2 * y`."""
    parts = []
    for name, weight in terms:
        coefficient_text = "" if abs(weight) == 1 else f"{format_number(abs(weight))} * "
        parts.append(f"{'-' if weight < 0 else '+'} {coefficient_text}{name}")
    return " ".join(parts).removeprefix("+ ") or "0"


class Condition(NamedTuple):
    """A comparison of a weighted sum of inputs with a threshold. `operator` is a key of `OPERATORS`.

    Attributes:
        terms: The (input name, weight) pairs of the weighted sum.
        operator: The comparison operator, such as `<=`.
        threshold: The right-hand side of the comparison.
    """

    terms: LinearTerms
    operator: str
    threshold: float

    @classmethod
    def on(cls, name: str, operator: str, threshold: float) -> Self:
        """Create a condition that compares the single input `name` with `threshold`, using `operator`."""
        return cls(((name, 1.0),), operator, threshold)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.terms)

    def __str__(self) -> str:
        """Format the condition, with subtracted terms on the right-hand side, as in `position <= 3 * rate + 2`."""
        if len(self.terms) < 2 or self.terms[0][1] != 1 or self.terms[1][1] > 0:
            return f"{format_linear_terms(self.terms)} {self.operator} {format_number(self.threshold)}"
        right_side = format_linear_terms(tuple((name, -weight) for name, weight in self.terms[1:]))
        if self.threshold:
            right_side += f" {'-' if self.threshold < 0 else '+'} {format_number(abs(self.threshold))}"
        return f"{self.terms[0][0]} {self.operator} {right_side}"


class Rule(NamedTuple):
    """A conjunction of `conditions`, and one value per output to set if it is true.

    A condition or value may be an `Expression` of the inputs. An expression condition is true where it is nonzero.
    """

    conditions: tuple[Condition | Expression, ...]
    values: tuple[float | Expression, ...]

    @property
    def linear_conditions(self) -> tuple[Condition, ...]:
        """The conditions that are not expressions."""
        return tuple(condition for condition in self.conditions if isinstance(condition, Condition))

    def iter_input_names(self) -> Iterator[str]:
        """Yield the names of the inputs that the conditions and values read, possibly with duplicates."""
        for clause in (*self.conditions, *self.values):
            if isinstance(clause, Condition | Expression):
                yield from clause.names


def project_output_values(output: Parameter, values: Float64Array) -> Float64Array:
    """Return the nearest valid value of `output` for each of `values`, or its default for NaN."""
    clipped = values.clip(output.low, output.high)
    if output.choices:
        clipped = np.array(output.choices, np.float64)[output.find_nearest_choice_indices(clipped)]
    return np.where(np.isnan(values), output.default, np.rint(clipped) if output.whole else clipped)


def evaluate_rule_expression(
    expression: Expression, inputs: Mapping[str, Any], node: ast.expr | None = None
) -> Float64Array:
    """Evaluate `expression`, or its subexpression `node`, on `inputs` with the same arithmetic as exported code."""
    return expression.evaluate(node or expression.tree, inputs, _compute_broadcast_powers)


def _compute_broadcast_powers(bases: Float64Array, exponents: Float64Array) -> Float64Array:
    bases, exponents = np.broadcast_arrays(bases, exponents)
    powers = np.empty(bases.shape)
    _fill_powers(bases.flatten(), exponents.flatten(), powers.reshape(-1))
    return powers


@compile_kernel
def _fill_powers(bases: Float64Array, exponents: Float64Array, powers: Float64Array) -> None:
    for index in range(len(powers)):
        powers[index] = compute_power(bases[index], exponents[index])


class RuleList(Policy):
    """A decision list, in which the first matching rule sets the outputs.

    A rule that sets a masked choice is skipped, unless it is the last rule.

    Args:
        signature: The inputs and outputs.
        members: One sequence of rules per population member. Each ends with a default rule, which has no conditions.
        requires_float64: Whether exported code must read the inputs as float64.
        source_text: For tuned rules, the user's text with the tuned numbers. Derived rule lists do not inherit it.
    """

    kind = "rules"

    def __init__(
        self,
        signature: Signature,
        members: Sequence[Sequence[Rule]],
        requires_float64: bool = False,
        source_text: str | None = None,
    ) -> None:
        self.signature = signature
        self.members = [tuple(rules) for rules in members]
        self.requires_float64 = requires_float64
        self.source_text = source_text
        if not all(member and not member[-1].conditions for member in self.members):
            raise ValueError("each member must end with a default rule, which has no conditions")
        self._all_rules = [rule for member in self.members for rule in member]
        self._rule_offsets = np.cumsum([0, *map(len, self.members)], dtype=np.int32)
        conditions = [condition for rule in self._all_rules for condition in rule.conditions]
        used_inputs = {name for rule in self._all_rules for name in rule.iter_input_names()}
        if unknown_inputs := used_inputs - set(signature.inputs):
            raise ValueError(f"unknown input {min(unknown_inputs)!r} in a rule; expected any of {signature.inputs}")
        used_operators = {condition.operator for condition in conditions if isinstance(condition, Condition)}
        if unknown_operators := used_operators - OPERATORS.keys():
            raise ValueError(f"operator must be one of {' '.join(OPERATORS)}, not {min(unknown_operators)!r}")
        self._condition_expressions = list(
            dict.fromkeys(condition for condition in conditions if isinstance(condition, Expression))
        )
        self._member_condition_expressions = [
            {condition for rule in member for condition in rule.conditions if isinstance(condition, Expression)}
            for member in self.members
        ]
        self._value_expressions: dict[int, list[tuple[int, Expression]]] = {}  # by rule index, with the output index
        self._values = np.tile(signature.defaults[:, None], len(self._all_rules))
        for rule_index, rule in enumerate(self._all_rules):
            for output_index, value in zip(range(len(self._values)), rule.values, strict=True):
                if isinstance(value, Expression):
                    self._value_expressions.setdefault(rule_index, []).append((output_index, value))
                else:
                    self._values[output_index, rule_index] = value
        validate_output_values(signature, self._values.T)
        self._array_cache: dict[Any, tuple[Any, ...]] = {}

    @property
    def rules(self) -> tuple[Rule, ...]:
        """The rules of the first member."""
        return self.members[0]

    def drop_unused_inputs(self) -> Self:
        """Return a copy whose signature has only the inputs that some rule reads."""
        used_inputs = {name for rule in self._all_rules for name in rule.iter_input_names()}
        inputs = tuple(name for name in self.signature.inputs if name in used_inputs)
        return type(self)(replace(self.signature, inputs=inputs), self.members, self.requires_float64)

    def extend_signature(self, signature: Signature) -> RuleList:
        """Return the first member under `signature`, whose additional outputs take their defaults."""
        rules = []
        for rule in self.rules:
            values = dict(zip(self.signature.outputs, rule.values, strict=True))
            all_values = tuple(values.get(name, output.default) for name, output in signature.outputs.items())
            rules.append(Rule(rule.conditions, all_values))
        return RuleList(signature, [rules], self.requires_float64)

    def compute_fingerprint(self) -> bytes:
        arrays = (self._rule_offsets, *self._get_kernel_arrays(np.dtype(np.float64), has_mask=False))
        expressions = (self._condition_expressions, self._value_expressions)
        return b"".join(array.tobytes() for array in arrays) + repr(expressions).encode()

    def _format_condition(self, condition: Condition | Expression, is_conjunct: bool) -> str:
        """Format `condition`, with a label if it tests the previous choice. A conjunct may need parentheses."""
        match condition:
            case Condition(((name, 1),), "==" | "!=" as operator, threshold):
                if output := find_lagged_output(name, self.signature.outputs):
                    return f"{name} {operator} {format_output_value(output, threshold)}"
            case Expression(tree=ast.BoolOp()) if is_conjunct:
                return f"({condition})"
        return str(condition)

    def lines(self) -> list[str]:
        lines = []
        for rule_number, rule in enumerate(self.rules, 1):
            conditions = [self._format_condition(condition, len(rule.conditions) > 1) for condition in rule.conditions]
            values = (
                f"{name} = {value if isinstance(value, Expression) else format_output_value(output, value)}"
                for (name, output), value in zip(self.signature.outputs.items(), rule.values, strict=True)
            )
            prefix = (
                f"IF {' AND '.join(conditions) or 'POSSIBLE'} THEN" if rule_number < len(self.rules) else "OTHERWISE"
            )
            lines.append(f"{prefix} {', '.join(values) or 'the defaults'}")
        return lines if len(lines) > 1 else [lines[0].replace("OTHERWISE", "ALWAYS", 1)]

    def __len__(self) -> int:
        return len(self.members)

    def select(self, member_indices: Any) -> Self:
        return type(self)(self.signature, [self.members[index] for index in member_indices], self.requires_float64)

    def _get_kernel_arrays(self, dtype: np.dtype[Any], has_mask: bool) -> tuple[Any, ...]:
        if (dtype, has_mask) not in self._array_cache:
            self._array_cache[dtype, has_mask] = self._build_kernel_arrays(dtype, has_mask)
        return self._array_cache[dtype, has_mask]

    def _build_kernel_arrays(self, dtype: np.dtype[Any], has_mask: bool) -> tuple[Any, ...]:
        """Compile the rules to the tables that the matching kernels read, for inputs of `dtype`.

        Each condition becomes a test `sum <= limit`, `sum == limit` or `sum != limit`. Expression
        conditions and, if `has_mask`, the action mask are read as extra inputs (see `_build_extended_inputs`).

        Returns:
            The offset of each rule's first test, the tests, their terms, and the values indexed [output, rule].
        """
        input_keys = (*self.signature.inputs, *self._condition_expressions, *self.signature.choices)
        input_indices = {key: index for index, key in enumerate(input_keys)}
        terms: list[tuple[int, float]] = []
        tests, operators, thresholds = [], [], []
        test_offsets = [0]
        for next_rule_index, rule in enumerate(self._all_rules, 1):
            conditions: list[Any] = list(rule.conditions)
            if has_mask and next_rule_index not in self._rule_offsets:  # a default rule is never masked
                assignments = zip(self.signature.outputs, rule.values, strict=True)
                conditions += [assignment for assignment in assignments if assignment in input_indices]
            for condition in conditions:
                condition_terms, operator, threshold = (
                    condition if isinstance(condition, Condition) else (((condition, 1.0),), "!=", 0.0)
                )
                tests.append((len(terms), len(terms) + len(condition_terms), 0, OPERATORS[operator]))
                for key, weight in condition_terms:
                    terms.append((input_indices[key], -weight if ">" in operator else weight))
                operators.append(operator)
                thresholds.append(threshold)
            test_offsets.append(len(tests))
        test_dtype = [("term_start", "u4"), ("term_end", "u4"), ("limit", dtype), ("comparison", "u4")]
        test_table = np.array(tests, test_dtype)
        test_table["limit"] = self._compute_limits(operators, np.array(thresholds, np.float64), dtype)
        term_table = np.array(terms, [("input_index", "u4"), ("weight", dtype)])
        return np.array(test_offsets, np.int32), test_table, term_table, self._values.astype(dtype)

    @staticmethod
    def _compute_limits(operators: Sequence[str], thresholds: Float64Array, dtype: np.dtype[Any]) -> Any:
        """Convert `thresholds`, one per operator, to limits of `dtype`, so that every inequality becomes `<=`.

        The threshold of `>` and `>=` is negated, and that of a strict inequality is then lowered to the next float.
        """
        limits = np.where([">" in operator for operator in operators], -thresholds, thresholds).astype(dtype)
        return np.where(["=" in operator for operator in operators], limits, np.nextafter(limits, dtype.type(-np.inf)))

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        inputs = policy_input.inputs
        test_offsets, tests, terms, values = self._get_kernel_arrays(inputs.dtype, policy_input.action_mask is not None)
        if self._condition_expressions or policy_input.action_mask is not None:
            inputs = self._build_extended_inputs(policy_input)
        matched_rules = np.empty(policy_input.row_count + LANE_COUNT, np.float32)
        match_rules: Any = match_rules_float32 if inputs.dtype == np.float32 else match_rules_float64
        match_rules(
            inputs,
            policy_input.episode_offsets,
            policy_input.member_indices,
            self._rule_offsets,
            test_offsets,
            tests,
            terms,
            matched_rules,
        )
        rule_indices = matched_rules[: policy_input.row_count].astype(np.int32)
        member_offsets = policy_input.broadcast_to_rows(self._rule_offsets[policy_input.member_indices])
        global_rule_indices = rule_indices + member_offsets
        outputs = values.take(global_rule_indices, axis=1)
        if self._value_expressions:
            self._fill_computed_values(inputs, global_rule_indices, outputs)
        return Decision(outputs, rule_indices)

    def _fill_computed_values(self, inputs: FloatArray, global_rule_indices: IntArray, outputs: FloatArray) -> None:
        """Evaluate the value expressions of the rules that matched, each on its own rows, into `outputs`."""
        parameters = list(self.signature.outputs.values())
        for rule_index in self._value_expressions.keys() & global_rule_indices.tolist():
            row_indices = np.flatnonzero(global_rule_indices == rule_index)
            columns = dict(zip(self.signature.inputs, inputs[:, row_indices], strict=False))
            for output_index, expression in self._value_expressions[rule_index]:
                computed_values = evaluate_rule_expression(expression, columns)
                outputs[output_index, row_indices] = project_output_values(parameters[output_index], computed_values)

    def _build_extended_inputs(self, policy_input: PolicyInput) -> FloatArray:
        """Return the inputs, followed by the truth value of each expression condition and by the action mask."""
        columns = dict(zip(self.signature.inputs, policy_input.inputs[:, : policy_input.row_count], strict=False))
        members = set(policy_input.member_indices.tolist())
        used_expressions = set().union(*(self._member_condition_expressions[member] for member in members))
        expression_results = [
            expression in used_expressions and np.abs(evaluate_rule_expression(expression, columns)) > 0
            for expression in self._condition_expressions
        ]
        rows = [
            *columns.values(),
            *expression_results,
            *(() if policy_input.action_mask is None else policy_input.action_mask),
        ]
        extended_inputs = np.zeros((len(rows), policy_input.row_count + LANE_COUNT), policy_input.inputs.dtype)
        for index, row in enumerate(rows):
            extended_inputs[index, : policy_input.row_count] = row
        return extended_inputs

    def to_dict(self) -> dict[str, Any]:
        def serialize_condition(condition: Condition | Expression) -> Any:
            if isinstance(condition, Expression):
                return condition.text
            return {"terms": dict(condition.terms), "operator": condition.operator, "threshold": condition.threshold}

        def serialize_rule(rule: Rule) -> dict[str, Any]:
            values = (value.text if isinstance(value, Expression) else value for value in rule.values)
            return {
                "if": list(map(serialize_condition, rule.conditions)),
                "then": dict(zip(self.signature.outputs, values, strict=True)),
            }

        data: dict[str, Any] = {"rules": [serialize_rule(rule) for rule in self.rules]}
        if self.requires_float64:
            data["doubles"] = True
        if self.source_text:
            data["text"] = self.source_text
        return data

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        def parse_condition(entry: Any) -> Condition | Expression:
            if isinstance(entry, str):
                return Expression(entry)
            terms = tuple((name, float(read_finite_array(entry["terms"], name))) for name in entry["terms"])
            return Condition(terms, entry["operator"], float(read_finite_array(entry, "threshold")))

        def parse_value(assignments: dict[str, Any], name: str) -> float | Expression:
            if isinstance(assignments[name], str):
                return Expression(assignments[name])
            return float(read_finite_array(assignments, name))

        rules = [
            Rule(
                tuple(map(parse_condition, rule["if"])),
                tuple(parse_value(rule["then"], name) for name in signature.outputs),
            )
            for rule in data["rules"]
        ]
        return cls(signature, [rules], bool(data.get("doubles")), str(data.get("text", "")) or None)
