"""A summary of a rule list in one sentence."""

import re
from collections.abc import Sequence

from .rule_sets import FormattedRule, FormattedRuleSet

_MAX_QUOTED_RULES = 3
_MAX_SENTENCE_LENGTH = 320
_MAX_LISTED_NAMES = 5


def describe_tactic(rule_set: FormattedRuleSet) -> str:
    """Return a clause that quotes a short `rule_set`, or else its most frequent action and its most important rule."""
    rules = rule_set.rules
    parameter_names = list(rule_set.policy.signature.outputs)
    if len(rules) <= _MAX_QUOTED_RULES:
        clauses = [f"{_format_condition(rule)}, set {_get_action(rule)}" for rule in rules[:-1]]
        text = "; else ".join(clauses) + f"{'; otherwise' if clauses else 'always'} set {_get_action(rules[-1])}"
        if len(text) <= _MAX_SENTENCE_LENGTH:
            return text
    frequent_rule = max(rules, key=lambda rule: rule.firing_fraction)
    key_rules = [rule for rule in rules if rule.is_important and rule.condition and rule is not frequent_rule]
    key_rule = max(key_rules, key=lambda rule: rule.importance, default=None)
    number = rules.index(frequent_rule) + 1
    frequent_text = f"on {frequent_rule.firing_rate} of turns (rule {number}), set {_get_action(frequent_rule)}"
    key_text = ""
    if key_rule:
        frequent_assignments = _split_assignments(frequent_rule, parameter_names)
        changes = [item for item in _split_assignments(key_rule, parameter_names) if item not in frequent_assignments]
        number = rules.index(key_rule) + 1
        condition = _format_condition(key_rule) + (" and no earlier rule holds" if number > 1 else "")
        key_text = f"; but {condition} (rule {number}), set {', '.join(changes) or 'the same'}"
    if key_rule and frequent_rule.firing_rate and len(text := frequent_text + key_text) <= _MAX_SENTENCE_LENGTH:
        return text
    input_names = dict.fromkeys(name for rule in rule_set.policy.rules for name in rule.iter_input_names())
    text = f"set {_format_names(parameter_names)} from {_format_names(list(input_names)) or 'no input'}"
    if frequent_rule.firing_rate and len(frequent_text) <= _MAX_SENTENCE_LENGTH / 2:
        text += f"; {frequent_text}"
    return text


def _format_condition(rule: FormattedRule) -> str:
    return rule.condition.replace("IF ", "if ", 1).replace(" AND ", " and ")


def _get_action(rule: FormattedRule) -> str:
    """Return the assignments of `rule` without their keyword, which is THEN or OTHERWISE."""
    return rule.action.partition(" ")[2]


def _split_assignments(rule: FormattedRule, parameter_names: Sequence[str]) -> list[str]:
    """Split the action of `rule` at the commas that precede a parameter. An expression may contain other commas."""
    return re.split(f", (?=(?:{'|'.join(map(re.escape, parameter_names))}) = )", _get_action(rule))


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names[_MAX_LISTED_NAMES:])
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count else "")
