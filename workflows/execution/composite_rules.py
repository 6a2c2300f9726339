"""Rule extraction for mixtures and role-based policies, which combines the rules of their components in one list."""

from collections.abc import Callable

import numpy as np

from ...learner.multi_agent.role_training import build_teammate_assignment
from ...learner.policies import Policy, RuleList
from ...learner.policies.composite import CompositePolicy, convert_to_rule_list
from ...learner.policies.mixture import MixturePolicy, build_mixture
from ...learner.policies.roles import RoleBasedPolicy
from ...learner.training.arena import Arena
from ...rules import ExtractorOutput

_MIN_COMPONENT_PROBABILITY = 0.05  # a less probable component of a mixture would only lengthen the rule list

type RuleFitter = Callable[[Policy, Arena], ExtractorOutput]


def extract_composite_rules(policy: CompositePolicy, arena: Arena, extract_component_rules: RuleFitter) -> RuleList:
    """Extract one rule list from `policy`, calling `extract_component_rules` for each non-composite component."""
    rules = _extract_rules_recursively(policy, arena, extract_component_rules)
    signature = policy.signature
    return rules.copy_with_training_metadata(signature.decide_every, signature.squads, signature.team)


def _extract_rules_recursively(policy: Policy, arena: Arena, extract_component_rules: RuleFitter) -> RuleList:
    if rules := convert_to_rule_list(policy):
        return rules
    if not isinstance(policy, CompositePolicy):
        return extract_component_rules(policy, arena.limit_budget(arena.remaining, signature=policy.signature)).rules
    if isinstance(policy, MixturePolicy) and policy.weights.min() < _MIN_COMPONENT_PROBABILITY <= policy.weights.max():
        pruned_weights = np.where(policy.weights < _MIN_COMPONENT_PROBABILITY, 0, policy.weights)
        return _extract_rules_recursively(
            build_mixture(policy.policies, pruned_weights / pruned_weights.sum()), arena, extract_component_rules
        )
    components = list(policy.policies)
    for index, component in enumerate(components):
        pending_count = sum(convert_to_rule_list(pending_component) is None for pending_component in components[index:])
        component_arena = arena.limit_budget(arena.remaining // max(pending_count, 1))
        if isinstance(policy, RoleBasedPolicy):
            teammates = build_teammate_assignment(policy.copy_with_policies(components), index)
            runner = arena.runner.copy_with_assignment((*arena.runner.assignment, *teammates))
            component_arena = component_arena.limit_budget(component_arena.remaining, runner=runner)
        components[index] = _extract_rules_recursively(component, component_arena, extract_component_rules)
    return _extract_rules_recursively(policy.copy_with_policies(components), arena, extract_component_rules)
