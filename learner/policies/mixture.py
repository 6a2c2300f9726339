"""The mixture policy (mixed strategy), which samples one subpolicy per episode."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ...bridge.protocol.step_data import IntArray
from .base import Policy, PolicyInput, Signature, read_finite_array
from .composite import EPISODE_DRAW_INPUT, CompositePolicy
from .rule_list import Condition
from .serialization import deserialize_policy

# Cumulative weights are rounded because they appear as thresholds in printed rules.
_THRESHOLD_DECIMALS = 6


class MixturePolicy(CompositePolicy):
    """A mixed strategy over `policies`, with the probabilities `weights`.

    An episode uses the first subpolicy whose cumulative weight exceeds the episode's `EPISODE_DRAW_INPUT`.
    """

    kind = "mixture"

    def __init__(self, policies: Sequence[Policy], weights: Any) -> None:
        self.weights = np.array(weights, np.float64)
        if not len(policies) or self.weights.min() < 0 or not np.isclose(self.weights.sum(), 1):
            raise ValueError(f"weights must be probabilities that sum to 1, not {self.weights.tolist()}")
        self.cumulative_weights = np.cumsum(self.weights)[:-1].round(_THRESHOLD_DECIMALS)
        super().__init__(policies, [EPISODE_DRAW_INPUT], allows_unassigned_rows=False)

    def select_policy_indices(self, policy_input: PolicyInput) -> IntArray:
        draws = self.get_input_column(policy_input, EPISODE_DRAW_INPUT)
        if not policy_input.row_count:
            return np.empty(0, np.int32)
        # An episode without rows gets an arbitrary draw, which is then repeated zero times.
        episode_draws = draws.take(policy_input.episode_offsets[:-1], mode="clip")
        thresholds = self.cumulative_weights.astype(draws.dtype)
        policy_indices = np.asarray(thresholds.searchsorted(episode_draws, "right"), np.int32)
        return policy_indices.repeat(policy_input.episode_offsets[1:] - policy_input.episode_offsets[:-1])

    def get_selection_conditions(self, policy_index: int) -> tuple[Condition, ...]:
        return tuple(
            Condition.on(EPISODE_DRAW_INPUT, "<", float(threshold))
            for threshold in self.cumulative_weights[policy_index : policy_index + 1]
        )

    def copy_with_policies(self, policies: Sequence[Policy]) -> Self:
        return type(self)(policies, self.weights)

    def to_dict(self) -> dict[str, Any]:
        return {"weights": self.weights.tolist()} | super().to_dict()

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        policies = list(map(deserialize_policy, data["policies"]))
        return cls(policies, read_finite_array(data, "weights", len(policies))).apply_stored_signature(signature)


def build_mixture(policies: Sequence[Policy], weights: Any) -> Policy:
    """Return the mixture of the `policies` with positive `weights`, in order of decreasing weight.

    If only one policy has a positive weight, return that policy itself.
    """
    order = [index for index in np.argsort(-weights, kind="stable") if weights[index] > 0]
    return MixturePolicy([policies[index] for index in order], weights[order]) if len(order) > 1 else policies[order[0]]
