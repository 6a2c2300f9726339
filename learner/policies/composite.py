"""The base class of policies that route each row to one of several subpolicies."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...bridge.expressions import Expression
from ...bridge.protocol.step_data import IntArray
from .base import Decision, Policy, PolicyInput, Signature
from .constant import Constant
from .delegation import SubpolicyAdapter
from .rule_list import Condition, Rule, RuleList
from .serialization import serialize_policy

EPISODE_DRAW_INPUT = "episode.draw"
"""The name of an input that is a uniform random number in [0, 1), constant throughout an episode."""
DEFAULT_VALUE_PREFIX = "usual."
"""Prefix of a default-value input: `usual.x` is the agent's value of parameter `x` when no policy sets it."""


class CompositePolicy(Policy):
    """A policy that delegates each row to one subpolicy.

    Its inputs and outputs are the unions of those of the subpolicies. An output that the selected subpolicy does not
    set gets the agent's default value.

    Args:
        policies: The subpolicies. They must use the same view and have the same number of members.
        selector_input_names: The names of the additional inputs that `select_policy_indices` reads.
        allows_unassigned_rows: Whether a row may be assigned to no subpolicy.
    """

    def __init__(
        self, policies: Sequence[Policy], selector_input_names: Sequence[str], allows_unassigned_rows: bool
    ) -> None:
        self.policies = list(policies)
        signatures = [policy.signature for policy in policies]
        views = {policy.signature.view for policy in policies if _reads_view(policy)} or {"features"}
        if len(views) > 1:
            view_names = " and ".join(sorted(map(str, views)))
            raise ValueError(f"all subpolicies must use the same view, got {view_names}")
        outputs = {name: output for child in signatures for name, output in child.outputs.items()}
        self._defaulted_outputs = [
            name for name in outputs if allows_unassigned_rows or any(name not in child.outputs for child in signatures)
        ]
        inputs = [*(name for child in signatures for name in child.inputs), *selector_input_names]
        inputs += [DEFAULT_VALUE_PREFIX + name for name in self._defaulted_outputs]
        self.signature = Signature(outputs, views.pop(), tuple(dict.fromkeys(inputs)))
        self.memory_size = sum(policy.memory_size for policy in policies)
        self.shared_memory_size = sum(policy.shared_memory_size for policy in policies)
        shared_columns = iter(range(self.shared_memory_size))
        private_columns = iter(range(self.shared_memory_size, self.memory_size))
        self._adapters = []
        for child in policies:
            columns = [
                next(shared_columns if column < child.shared_memory_size else private_columns)
                for column in range(child.memory_size)
            ]
            self._adapters.append(SubpolicyAdapter(child, self.signature, np.array(columns, np.int32)))

    @abstractmethod
    def select_policy_indices(self, policy_input: PolicyInput) -> IntArray:
        """Return the index of each row's subpolicy, or `len(self.policies)` for an unassigned row."""

    @abstractmethod
    def get_selection_conditions(self, policy_index: int) -> tuple[Condition | Expression, ...]:
        """Return the conditions that select the subpolicy at `policy_index` if no earlier one is selected."""

    @abstractmethod
    def copy_with_policies(self, policies: Sequence[Policy]) -> Self:
        """Return a composite with the same selection logic and `policies` as its subpolicies."""

    def __len__(self) -> int:
        return len(self.policies[0])

    def select(self, member_indices: Any) -> Self:
        return self.copy_with_policies([policy.select(member_indices) for policy in self.policies])

    def get_input_column(self, policy_input: PolicyInput, input_name: str) -> Any:
        """Return the value of the input `input_name` in each row, without padding."""
        return policy_input.inputs[self.signature.inputs.index(input_name), : policy_input.row_count]

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        output_names = list(self.signature.outputs)
        policy_indices = self.select_policy_indices(policy_input)
        outputs = np.empty((len(output_names), policy_input.row_count), policy_input.inputs.dtype)
        for name in self._defaulted_outputs:
            outputs[output_names.index(name)] = self.get_input_column(policy_input, DEFAULT_VALUE_PREFIX + name)
        rule_offsets = self._rule_offsets
        rule_indices = None if rule_offsets is None else rule_offsets[policy_indices]
        for policy_index, adapter in enumerate(self._adapters):
            if not adapter.has_outputs:
                continue
            row_indices = (policy_indices == policy_index).nonzero()[0].astype(np.int32)
            if len(row_indices):
                child_rule_indices = adapter.fill_outputs(policy_input, row_indices, outputs)
                if rule_indices is not None and child_rule_indices is not None:
                    rule_indices[row_indices] += child_rule_indices
        return Decision(outputs, rule_indices)

    @cached_property
    def _rule_lists(self) -> list[RuleList] | None:
        """The subpolicies as rule lists, or None if any of them cannot be converted."""
        rule_lists = list(map(convert_to_rule_list, self.policies))
        return [rule_list for rule_list in rule_lists if rule_list] if all(rule_lists) else None

    @cached_property
    def _rule_offsets(self) -> IntArray | None:
        """The index of each subpolicy's first rule in the flattened rule list, followed by the rule count."""
        if not self._rule_lists:
            return None
        return np.cumsum([0, *(len(rule_list.rules) for rule_list in self._rule_lists)], dtype=np.int32)

    def flatten_to_rule_list(self) -> RuleList | None:
        """Return a single rule list that gives the same outputs if no choice is masked.

        Return None unless every subpolicy can be converted by `convert_to_rule_list`.
        """
        if self._rule_lists is None:
            return None
        default_expressions = {name: Expression(f"`{DEFAULT_VALUE_PREFIX}{name}`") for name in self.signature.outputs}
        rules = []
        for policy_index, rule_list in enumerate(self._rule_lists):
            for rule in rule_list.rules:
                values = default_expressions | dict(zip(rule_list.signature.outputs, rule.values, strict=True))
                conditions = (*self.get_selection_conditions(policy_index), *rule.conditions)
                rules.append(Rule(conditions, tuple(values.values())))
        if rules[-1].conditions:
            rules.append(Rule((), tuple(default_expressions.values())))
        requires_float64 = any(rule_list.requires_float64 for rule_list in self._rule_lists)
        return RuleList(self.signature, [rules], requires_float64).drop_unused_inputs()

    def lines(self) -> list[str]:
        rule_list = self.flatten_to_rule_list()
        return rule_list.lines() if rule_list else super().lines()

    def compute_fingerprint(self) -> bytes:
        metadata = [
            (self.get_selection_conditions(policy_index), child.kind, child.signature)
            for policy_index, child in enumerate(self.policies)
        ]
        return repr(metadata).encode() + b"".join(policy.compute_fingerprint() for policy in self.policies)

    def to_dict(self) -> dict[str, Any]:
        return {"policies": list(map(serialize_policy, self.policies))}

    def apply_stored_signature(self, signature: Signature) -> Self:
        """Return a copy with the training metadata of `signature`, whose inputs and outputs must match this one's."""
        if (signature.inputs, list(signature.outputs)) != (self.signature.inputs, list(self.signature.outputs)):
            raise ValueError(
                "inputs and outputs must match those of the subpolicies: "
                f"expected {list(self.signature.inputs)} and {list(self.signature.outputs)}, "
                f"got {list(signature.inputs)} and {list(signature.outputs)}"
            )
        return self.copy_with_training_metadata(signature.decide_every, signature.squads, signature.team)


def convert_to_rule_list(policy: Policy) -> RuleList | None:
    """Return the first member of `policy` as a rule list, or None if that would require rule extraction."""
    if isinstance(policy, Constant):
        return RuleList(policy.signature, [[Rule((), tuple(policy.values[0].tolist()))]])
    if isinstance(policy, CompositePolicy):
        return policy.flatten_to_rule_list()
    return policy if isinstance(policy, RuleList) else None


def is_exact_rule_form(rules: RuleList, policy: Policy) -> bool:
    """Return whether `rules` is the exact conversion of `policy` to a rule list."""
    exact_rules = convert_to_rule_list(policy)
    return exact_rules is not None and exact_rules.rules == rules.rules


def is_constant_policy(policy: Policy) -> bool:
    """Return whether `policy` is a `Constant`, or a single rule whose values read no input."""
    if isinstance(policy, RuleList):
        return len(policy.rules) == 1 and not any(policy.rules[0].iter_input_names())
    return isinstance(policy, Constant)


def is_view_compatible(policy: Policy, view_name: str | None) -> bool:
    """Return whether `policy` can be in one composite with policies that read the view `view_name`."""
    return policy.signature.view == view_name or not _reads_view(policy)


def can_combine_policies(first_policy: Policy, second_policy: Policy) -> bool:
    """Return whether the two policies can be in one composite, which has a single view."""
    return not _reads_view(second_policy) or is_view_compatible(first_policy, second_policy.signature.view)


def _reads_view(policy: Policy) -> bool:
    """Return whether `policy` needs its view. The inputs that select a subpolicy are the same in every view."""
    if isinstance(policy, CompositePolicy):
        return any(map(_reads_view, policy.policies))
    return bool(policy.signature.inputs)
