"""Parsing of a study's `objective`, `constraints` and `tradeoff` against the simulator's outcomes."""

import ast
import itertools
import math
from collections.abc import Iterator

from ...bridge.errors import TurnlinkError, format_suggestion
from ...bridge.expressions import Expression
from ...bridge.protocol.description import Description
from ...learner.training.criterion import Criterion
from ...learner.training.objective import Constraint
from .cases import match_name
from .sections import ObjectiveConfig

BLUE_TEAM_OUTCOMES = ("score", "success")
"""The outcomes of a built-in scenario that measure the blue team's result, and that the red team minimizes."""

MAX_OBJECTIVES = 4  # a Pareto front of 12 policies cannot cover more dimensions
MAX_CONSTRAINTS = 8

_COMPARISON_OPERATORS = {ast.GtE: (True, False), ast.Gt: (True, True), ast.LtE: (False, False), ast.Lt: (False, True)}
"""(is_lower_bound, is_strict) for each operator."""


def _parse_outcome_expression(text: str, description: Description) -> Expression:
    """Parse `text` as an expression of outcomes, and normalize their names to `description.outcomes`."""
    outcomes = description.outcomes
    expression = Expression(text).rename_variables(lambda name: match_name(name, outcomes))
    for name in expression.names:
        if name not in outcomes:
            raise TurnlinkError(f"{description.name} has no outcome {name!r}; {format_suggestion(name, outcomes)}")
    if not expression.names:
        raise TurnlinkError(f"{text!r} references no outcome; {description.name} reports {', '.join(outcomes)}")
    return expression


def _get_outcome_name(expression: Expression) -> str:
    """Return the column name for `expression`: the outcome's name if it is a single outcome, else its text."""
    return expression.names[0] if isinstance(expression.tree, ast.Name) else " ".join(expression.text.splitlines())


def parse_criterion(
    objective_config: ObjectiveConfig, description: Description, is_red_team: bool = False
) -> Criterion:
    """Parse an outcome or expression, and its direction.

    The default direction is to maximize, except for `BLUE_TEAM_OUTCOMES` when `is_red_team` is true.
    """
    outcomes = description.outcomes
    if not objective_config.outcome:
        raise TurnlinkError("`outcome` is required, for example {outcome: turns, direction: minimise}")
    if (outcome := match_name(objective_config.outcome, outcomes)) not in outcomes:
        outcome = _get_outcome_name(_parse_outcome_expression(objective_config.outcome, description))
    if objective_config.direction:
        return Criterion(outcome, objective_config.direction == "maximise")
    return Criterion(outcome, not (is_red_team and outcome in BLUE_TEAM_OUTCOMES))


def parse_tradeoff(
    objective_configs: list[ObjectiveConfig], description: Description, is_red_team: bool
) -> tuple[Criterion, ...]:
    """Parse the objectives of a multi-objective study, which must have distinct outcomes."""
    if len(objective_configs) > MAX_OBJECTIVES:
        raise TurnlinkError(
            f"expected at most {MAX_OBJECTIVES} objectives, got {len(objective_configs)}; "
            "specify the others as `constraints`"
        )
    if any(objective_config.success for objective_config in objective_configs):
        raise TurnlinkError("the key `success` is not allowed in a `tradeoff` entry; set it under `objective`")
    criteria = tuple(
        parse_criterion(objective_config, description, is_red_team) for objective_config in objective_configs
    )
    outcome_names = [criterion.outcome for criterion in criteria]
    if len(set(outcome_names)) < len(outcome_names):
        raise TurnlinkError(f"{max(outcome_names, key=outcome_names.count)!r} is listed twice")
    return criteria


def parse_constraints(texts: list[str], description: Description) -> tuple[Constraint, ...]:
    """Parse `texts` into one constraint per bound: `0.2 <= x <= 0.4` and `x >= 1 and y >= 2` give two each."""
    parsed_constraints: list[Constraint] = []
    for text in texts:
        expression = _parse_outcome_expression(text, description)
        parsed_constraints += _iter_constraints(expression, expression.tree)
    constraints = tuple(dict.fromkeys(parsed_constraints))
    if len(constraints) > MAX_CONSTRAINTS:
        raise TurnlinkError(f"expected at most {MAX_CONSTRAINTS} bounds, got {len(constraints)}")
    for lower, upper in itertools.permutations(constraints, 2):
        upper_criterion = Criterion(lower.criterion.outcome, is_maximized=False)
        are_opposite_bounds = lower.criterion.is_maximized and upper.criterion == upper_criterion
        if are_opposite_bounds and lower.bound >= upper.bound:
            raise TurnlinkError(
                f"{lower.text} and {upper.text} conflict; the lower bound must be less than the upper bound"
            )
    return constraints


def _iter_constraints(expression: Expression, node: ast.expr) -> Iterator[Constraint]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        for operand in node.values:
            yield from _iter_constraints(expression, operand)
    elif isinstance(node, ast.Compare) and all(type(operator) in _COMPARISON_OPERATORS for operator in node.ops):
        for (left, right), operator in zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True):
            yield _parse_comparison(expression, left, operator, right)
    else:
        raise TurnlinkError(
            f"{expression.text!r} is not a bound on a mean; use >= or <=, as in success >= 0.7 or 0.4 <= load <= 0.6. "
            "For the fraction of episodes in which a condition holds, write (blue_alive > 0) >= 0.9"
        )


def _parse_comparison(expression: Expression, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Constraint:
    is_lower_bound, is_strict = _COMPARISON_OPERATORS[type(operator)]
    text = expression.extract_subexpression(ast.Compare(left, [operator], [right])).text
    if expression.extract_subexpression(left).names and expression.extract_subexpression(right).names:
        left, right = ast.BinOp(left, ast.Sub(), right), ast.Constant(0)
    elif expression.extract_subexpression(right).names:
        left, right, is_lower_bound = right, left, not is_lower_bound
    quantity = expression.extract_subexpression(left)
    bound = float(expression.extract_subexpression(right)({}))
    if not quantity.names or not math.isfinite(bound):
        raise TurnlinkError(f"{text!r} must compare an outcome with a number or with other outcomes")
    return Constraint(Criterion(_get_outcome_name(quantity), is_lower_bound), bound, is_strict, text)
