"""Translation of rule lists to the IR, with turnlink's rounding, so that inputs on a threshold compare alike."""

import ast
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from ....bridge.expressions import Expression
from ....bridge.protocol.description import Parameter
from ...policies import Condition, Rule, RuleList
from ...policies.rule_list import evaluate_rule_expression
from .builder import TEST_VECTOR_COUNT, ProgramBuilder, format_comment, format_number, indent_lines
from .operators import OPERATOR_SYMBOLS

_FUNCTION_NAMES = {"min": "minimum", "max": "maximum"}
MAX_RULES_PER_FUNCTION = 50  # Java limits the size of a method
# The input values between which a comparison's threshold is searched.
_SEARCH_GRID = np.concatenate([-np.logspace(18, -18, 145), [0], np.logspace(-18, 18, 145)])
# Each round divides an interval into 64, so this many leave two adjacent doubles.
_SEARCH_ROUND_COUNT = 10


def translate_rule_list(policy: RuleList, builder: ProgramBuilder) -> str:
    """Add the functions that evaluate `policy` to `builder`, and return the expression that calls the first."""
    builder.requires_float64 |= policy.requires_float64
    builder.check_threshold_precision(_iter_thresholds(policy))
    builder.test_samples.append(_sample_boundary_inputs(policy, builder))
    blocks = []
    for index, (rule, line) in enumerate(zip(policy.rules, policy.lines(), strict=True)):
        conditions = [translate_condition(builder, condition) for condition in rule.conditions]
        conditions += [f"choice_mask[{builder.choices.index(pair)}]" for pair in list_required_choices(policy, index)]
        branch_body = [*_emit_rule_assignments(builder, policy, rule), f"return {builder.rule_offset + index}"]
        blocks.append(
            [
                format_comment(f"{builder.rule_offset + index + 1}. {line}"),
                *(emit_conditional(conditions, branch_body) if conditions else branch_body),
            ]
        )
        if not conditions:
            break
    call = ""
    for start in reversed(range(0, len(blocks), MAX_RULES_PER_FUNCTION)):
        body = [line for block in blocks[start : start + MAX_RULES_PER_FUNCTION] for line in block]
        description = "Apply the first rule whose conditions hold, and return its 0-based index."
        call = builder.add_function("evaluate_rules", description, [*body, f"return {call}"] if call else body)
    return call


def list_required_choices(policy: RuleList, rule_index: int) -> list[tuple[str, Any]]:
    """Return the (output name, choice) pairs that the mask must allow for the rule at `rule_index` to fire."""
    if rule_index == len(policy.rules) - 1:
        return []
    outputs = policy.signature.outputs
    assignments = zip(outputs, policy.rules[rule_index].values, strict=True)
    return [(name, value) for name, value in assignments if value in outputs[name].choices]


def emit_conditional(conditions: list[str], body_lines: list[str]) -> list[str]:
    """Return an IR `if` statement that runs `body_lines` if all `conditions` hold."""
    return [f"if {' and '.join(f'({condition})' for condition in conditions)}:", *indent_lines(body_lines)]


def _iter_thresholds(policy: RuleList) -> Iterator[float]:
    """Yield the thresholds of the linear conditions of `policy`, and the constants in its expressions."""
    for rule in policy.rules:
        for element in (*rule.conditions, *rule.values):
            if isinstance(element, Condition):
                yield element.threshold
            elif isinstance(element, Expression):
                yield from (ast.literal_eval(node) for node in ast.walk(element.tree) if isinstance(node, ast.Constant))


def translate_condition(builder: ProgramBuilder, condition: Condition | Expression) -> str:
    """Return the boolean IR expression for `condition`."""
    if isinstance(condition, Expression):
        translator = _ExpressionTranslator(builder, condition)
        if _is_boolean_expression(condition.tree):
            return translator.translate_boolean(condition.tree)
        return f"abs({translator}) > 0.0"
    weighted_sum = ""
    for name, weight in condition.terms:
        term = builder.format_input(name)
        if abs(weight) != 1:
            term = f"to_real({format_number(abs(weight))}) * {term}"
            # turnlink uses a fused multiply-add in float32, but rounds the product in float64.
            term = term if builder.is_float32 else f"to_float64({term})"
        if weighted_sum or abs(weight) != 1:
            sign = "-" if weight < 0 else "+" if weighted_sum else ""
            weighted_sum = f"to_real({builder.extract_long_expression(weighted_sum)} {sign} {term})"
        else:
            weighted_sum = f"-{term}" if weight < 0 else term
    return f"{weighted_sum or '0.0'} {condition.operator} to_real({format_number(condition.threshold)})"


def _emit_rule_assignments(builder: ProgramBuilder, policy: RuleList, rule: Rule) -> Iterator[str]:
    """Yield the IR statements that set each output to its value in `rule`."""
    for (name, output), rule_value in zip(policy.signature.outputs.items(), rule.values, strict=True):
        value = translate_rule_value(builder, output, rule_value)
        if output.choices and isinstance(rule_value, Expression):
            value = f"CHOICES[find_nearest_choice(CHOICES, None, {builder.format_choice_range(name, output)}, {value})]"
        yield builder.format_output_assignment(name, value)


def translate_rule_value(builder: ProgramBuilder, output: Parameter, rule_value: float | Expression) -> str:
    """Return the IR expression for `rule_value`, within the range of `output` but not yet rounded to a choice."""
    if not isinstance(rule_value, Expression):
        return format_number(rule_value)
    default_and_bounds = ", ".join(map(format_number, (output.default, output.low, output.high)))
    value = f"clip_or_default({_ExpressionTranslator(builder, rule_value)}, {default_and_bounds})"
    return f"rint({value})" if output.whole else value


def _is_boolean_expression(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare | ast.BoolOp) or (
        isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    )


class _ExpressionTranslator:
    """Translator of a rule's `Expression` to the IR, with explicit conversions between numbers and booleans."""

    def __init__(self, builder: ProgramBuilder, expression: Expression) -> None:
        self._builder = builder
        self._expression = expression

    def __str__(self) -> str:
        return self.translate_numeric(self._expression.tree)

    def translate_boolean(self, node: ast.expr) -> str:
        """Return `node` as a boolean IR expression. A number is true if it is not 0."""
        match node:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return f"(not {self.translate_boolean(operand)})"
            case ast.Compare(left=left, ops=operators, comparators=comparators):
                operand_codes = list(map(self.translate_numeric, (left, *comparators)))
                comparisons = (
                    f"{operand_codes[index]} {OPERATOR_SYMBOLS[type(operator)]} {operand_codes[index + 1]}"
                    for index, operator in enumerate(operators)
                )
                return f"({' and '.join(comparisons)})"
            case ast.BoolOp(op=operator, values=operands):
                separator = " and " if isinstance(operator, ast.And) else " or "
                return f"({separator.join(map(self.translate_boolean, operands))})"
        return f"({self.translate_numeric(node)} != 0.0)"

    def translate_numeric(self, node: ast.expr) -> str:
        """Return `node` as a float IR expression. A boolean becomes 1 or 0."""
        return self._builder.extract_long_expression(self._translate_operation(node))

    def _translate_operation(self, node: ast.expr) -> str:
        translate = self.translate_numeric
        if _is_boolean_expression(node):
            return f"(1.0 if {self.translate_boolean(node)} else 0.0)"
        match node:
            case ast.Constant(value=constant):
                return f"to_float64({format_number(constant)})"
            case ast.Name(id=name):
                return self._builder.format_input(self._expression.names[int(name[1:])])
            case ast.UnaryOp(op=operator, operand=operand):
                return f"(-{translate(operand)})" if isinstance(operator, ast.USub) else translate(operand)
            case ast.BinOp(left=left, op=ast.Pow() | ast.Div() as operator, right=right):
                function_name = "compute_power" if isinstance(operator, ast.Pow) else "divide"
                return f"to_float64({function_name}({translate(left)}, {translate(right)}))"
            case ast.BinOp(left=left, op=operator, right=right):
                return f"to_float64({translate(left)} {OPERATOR_SYMBOLS[type(operator)]} {translate(right)})"
            case ast.Call(func=ast.Name(id=name), args=[argument]):
                return f"{name}({translate(argument)})"
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return reduce(
                    lambda left_code, right_code: self._builder.extract_long_expression(
                        f"{_FUNCTION_NAMES[name]}({left_code}, {right_code})"
                    ),
                    map(translate, arguments),
                )
        raise ValueError(f"cannot export {ast.unparse(node)} in the expression {self._expression}")


def sample_value_near_threshold(threshold: float, builder: ProgramBuilder, direction: int = 0) -> Any:
    """Sample a value that differs from `threshold` by one ulp, by half its magnitude or by 1.

    `direction` is the sign of the difference. If it is 0, the sign is sampled from -1, 0 and 1.
    """
    rounded_threshold: Any = np.float32(threshold) if builder.is_float32 else np.float64(threshold)
    offsets = abs(np.spacing(rounded_threshold)), abs(rounded_threshold) / 2, 1
    sign = direction or builder.rng.integers(-1, 2)
    return float(rounded_threshold) + sign * float(offsets[builder.rng.integers(len(offsets))])


def _sample_boundary_inputs(policy: RuleList, builder: ProgramBuilder) -> dict[str, Any]:
    """Sample test inputs. Each vector targets one rule, and its other inputs lie near other rules' thresholds."""
    rng, input_names = builder.rng, policy.signature.inputs
    samples = (10 * rng.standard_normal((len(input_names), TEST_VECTOR_COUNT))).round(2)
    conditions = [condition for rule in policy.rules for condition in rule.linear_conditions]
    for vector_index, sample in enumerate(samples.T):
        target_rule = policy.rules[vector_index // 2 % len(policy.rules)]
        target_conditions = target_rule.linear_conditions
        other_conditions = [conditions[index] for index in rng.permutation(len(conditions))[: 2 * len(input_names)]]
        for condition in (*other_conditions, *target_conditions):
            if condition.terms and condition.terms[0][1]:
                (leading_name, weight), *remaining_terms = condition.terms
                remaining_sum = sum(factor * sample[input_names.index(name)] for name, factor in remaining_terms)
                boundary = (condition.threshold - remaining_sum) / weight
                satisfying_direction = {"<": -1, ">": 1}.get(condition.operator[0], 0) * (1 if weight > 0 else -1)
                direction = satisfying_direction if condition in target_conditions and rng.random() < 0.7 else 0
                sample[input_names.index(leading_name)] = sample_value_near_threshold(boundary, builder, direction)
        if comparisons := list(_iter_comparisons(target_rule)):
            expression, left, right = comparisons[rng.integers(len(comparisons))]
            inputs = dict(zip(input_names, sample, strict=True))
            sample[:] = list((inputs | _sample_comparison_boundary(expression, left, right, inputs, builder)).values())
    return dict(zip(input_names, samples, strict=True))


def _iter_comparisons(rule: Rule) -> Iterator[tuple[Expression, ast.expr, ast.expr]]:
    """Yield the expression, the left operand and the right operand of each comparison in the expressions of `rule`."""
    for expression in (clause for clause in (*rule.conditions, *rule.values) if isinstance(clause, Expression)):
        for node in ast.walk(expression.tree):
            if isinstance(node, ast.Compare):
                yield from ((expression, *operands) for operands in pairwise([node.left, *node.comparators]))


def _sample_comparison_boundary(
    expression: Expression, left: ast.expr, right: ast.expr, inputs: dict[str, Any], builder: ProgramBuilder
) -> dict[str, float]:
    """Return a new value for one of `inputs`, at which a change of one ulp alters the order of `left` and `right`.

    Both are nodes of `expression`. The result is empty if the search finds no such value.
    """
    rng = builder.rng
    dtype = np.float32 if builder.is_float32 else np.float64
    inputs = {name: dtype(inputs[name]) for name in expression.names}
    for name in rng.permutation(expression.names).tolist():
        candidates = _SEARCH_GRID.astype(dtype)
        for _ in range(_SEARCH_ROUND_COUNT):
            differences = evaluate_rule_expression(
                expression, inputs | {name: candidates}, ast.BinOp(left, ast.Sub(), right)
            )
            signs = np.broadcast_to(np.sign(differences), candidates.shape)
            if not len(crossing_indices := np.flatnonzero(np.abs(np.diff(signs)) > 0)):
                break
            interval = candidates[rng.choice(crossing_indices) :][:2]
            candidates = np.linspace(interval[0], interval[1], 65, dtype=dtype)
        else:
            return {name: float(rng.choice(interval))}
    return {}
