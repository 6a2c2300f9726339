"""Translation of a rule list to the body of one short function, which reads and returns values by name.

This extends the IR with string literals, with a dictionary of outputs as the result, and with calls of the functions
`read_input`, `is_allowed`, `require_allowed` and `select_choice`, which each language defines in its template.
"""

import ast
import inspect
import keyword
import re
from itertools import count

from ....bridge.expressions import Expression
from ...policies import Rule, RuleList
from . import primitives
from .builder import ProgramBuilder, format_number
from .program import PolicyProgram, parse_library_functions
from .rule_lists import (
    MAX_RULES_PER_FUNCTION,
    emit_conditional,
    list_required_choices,
    translate_condition,
    translate_rule_value,
)

# The keywords of Java and JavaScript that Python lacks, and the names that the function itself uses.
_RESERVED_NAMES = """
    abstract arguments boolean byte case catch char const debugger default delete do double enum eval export extends
    false final float function goto implements instanceof int interface let long native new null package private
    protected public short static strictfp super switch synchronized this throw throws transient true typeof var void
    volatile abs allowed exp inputs is_allowed log math read_input require_allowed select_choice to_outputs
"""


class _VariableBuilder(ProgramBuilder):
    """A builder that reads each input from a local variable."""

    def __init__(self, policy: RuleList, is_float32: bool) -> None:
        super().__init__(policy.signature, is_float32)
        self.variable_names: dict[str, str] = {}
        function_names = [*parse_library_functions(), *dict(inspect.getmembers(primitives, inspect.isfunction))]
        # Underscores are ignored, because camelCase removes them.
        self._used_names = {
            name.replace("_", "") for name in (*_RESERVED_NAMES.split(), *keyword.kwlist, *function_names)
        }

    def format_input(self, input_name: str) -> str:
        if input_name not in self.input_constants:
            return super().format_input(input_name)
        if input_name not in self.variable_names:
            stem = re.sub(r"^(?![a-z])", "input_", "_".join(re.findall(r"[a-z0-9]+", input_name.lower()))).rstrip("_")
            candidates = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
            variable_name = next(name for name in candidates if name.replace("_", "") not in self._used_names)
            self._used_names.add(variable_name.replace("_", ""))
            self.variable_names[input_name] = variable_name
        return self.variable_names[input_name]


def build_rule_function(program: PolicyProgram) -> ast.Module | None:
    """Return the statements that apply the rules of `program`, or None unless it is a rule list of moderate size."""
    policy = program.policy
    if not isinstance(policy, RuleList) or len(policy.rules) > MAX_RULES_PER_FUNCTION:
        return None
    builder = _VariableBuilder(policy, program.builder.is_float32)
    body = []
    for rule_index, rule in enumerate(policy.rules):
        required_choices = dict(list_required_choices(policy, rule_index))
        conditions = [translate_condition(builder, condition) for condition in rule.conditions]
        conditions += [
            f"is_allowed(allowed, {name!r}, {format_number(choice)})" for name, choice in required_choices.items()
        ]
        statement = f"return {_format_outputs(builder, rule, set(required_choices))}"
        body += emit_conditional(conditions, [statement]) if conditions else [statement]
        if not conditions:
            break
    if builder.functions:  # an expression is too long for one statement
        return None
    declarations = [
        f"{variable_name}: float = read_input(inputs, {input_name!r})"
        for input_name, variable_name in builder.variable_names.items()
    ]
    return ast.parse("\n".join([*declarations, *body]))


def _format_outputs(builder: ProgramBuilder, rule: Rule, checked_names: set[str]) -> str:
    """Return the dictionary of the values of `rule`. The mask is applied to each output not in `checked_names`."""
    entries = []
    for (name, output), rule_value in zip(builder.signature.outputs.items(), rule.values, strict=True):
        value = translate_rule_value(builder, output, rule_value)
        if output.choices and name not in checked_names:
            if isinstance(rule_value, Expression):
                value = f"select_choice(None, {name!r}, {value})"
            function_name = "require_allowed" if name in builder.signature.inferred_outputs else "select_choice"
            value = f"{function_name}(allowed, {name!r}, {value})"
        entries.append(f"{name!r}: {value}")
    return f"{{{', '.join(entries)}}}"
