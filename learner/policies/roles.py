"""The role-based policy, which has one subpolicy per squad or type of agent."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ...bridge.expressions import Expression
from ...bridge.protocol.step_data import IntArray
from .base import Policy, PolicyInput, Signature
from .composite import CompositePolicy
from .rule_list import Condition
from .serialization import deserialize_policy


class RoleBasedPolicy(CompositePolicy):
    """A policy that assigns each agent to the first role for which it has a label.

    Args:
        policies: One subpolicy per role.
        labels_by_role: The labels of each role, by role name. A label is a boolean input such as `squad_is_scouts`.
    """

    kind = "roles"

    def __init__(self, policies: Sequence[Policy], labels_by_role: Mapping[str, Sequence[str]]) -> None:
        self.roles = {name: list(labels) for name, labels in labels_by_role.items()}
        if not 0 < len(labels_by_role) == len(policies) or not all(self.roles.values()):
            raise ValueError(
                "each role must have one policy and at least one label; "
                f"got {len(policies)} policies for the roles {self.roles}"
            )
        all_labels = [label for labels in labels_by_role.values() for label in labels]
        super().__init__(policies, all_labels, allows_unassigned_rows=True)

    def select_policy_indices(self, policy_input: PolicyInput) -> IntArray:
        role_masks = [
            np.any([self.get_input_column(policy_input, label) for label in labels], axis=0)
            for labels in self.roles.values()
        ]
        return np.asarray(np.argmax([*role_masks, np.ones(policy_input.row_count, bool)], axis=0), np.int32)

    def get_selection_conditions(self, policy_index: int) -> tuple[Condition | Expression, ...]:
        labels = list(self.roles.values())[policy_index]
        if len(labels) == 1:
            return (Condition.on(labels[0], "==", 1),)
        return (Expression(" or ".join(f"`{label}` == 1" for label in labels)),)

    def copy_with_policies(self, policies: Sequence[Policy]) -> Self:
        return type(self)(policies, self.roles)

    def to_dict(self) -> dict[str, Any]:
        return {"roles": self.roles} | super().to_dict()

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        return cls(list(map(deserialize_policy, data["policies"])), data["roles"]).apply_stored_signature(signature)
