"""Open-loop baseline policies, which read no inputs."""

from typing import Any, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .base import Decision, Policy, PolicyInput, Signature, read_finite_array, validate_output_values
from .sampling import sample_output_values, sample_row_uniforms


class RandomPolicy(Policy):
    """A policy that samples each output uniformly within its bounds or allowed choices at every decision."""

    kind = "random"

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def __len__(self) -> int:
        return 1

    def select(self, member_indices: Any) -> Self:
        return self

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        uniforms = sample_row_uniforms(policy_input, len(self.signature.outputs))
        values = sample_output_values(self.signature, uniforms, policy_input.action_mask)
        return Decision(policy_input.to_output_array(values))

    def lines(self) -> list[str]:
        return [f"ALWAYS draw {', '.join(self.signature.outputs)} at random"]

    def to_dict(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        return cls(signature)


class CyclicPolicy(Policy):
    """A policy that repeats a fixed sequence of outputs, advancing one step per decision of an agent.

    Args:
        signature: The outputs.
        step_values: The output values of each step, indexed [member, step, output].
    """

    kind = "cycle"
    memory_size = 1

    def __init__(self, signature: Signature, step_values: Float64Array) -> None:
        self.signature = signature
        self.step_values = step_values

    def __len__(self) -> int:
        return len(self.step_values)

    def select(self, member_indices: Any) -> Self:
        return type(self)(self.signature, self.step_values[member_indices])

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        step_indices = policy_input.memory[:, 0].astype(np.int32)
        policy_input.memory[:, 0] = (step_indices + 1) % self.step_values.shape[1]
        values = self.step_values[policy_input.broadcast_to_rows(policy_input.member_indices), step_indices]
        return Decision(policy_input.to_output_array(values), step_indices)

    def lines(self) -> list[str]:
        return [
            f"STEP {step_number}: {self.signature.format_values(values)}"
            for step_number, values in enumerate(self.step_values[0], 1)
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"steps": self.step_values[0].tolist()}

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        steps = read_finite_array(data, "steps", -1, len(signature.outputs))
        if not len(steps):
            raise ValueError("steps is empty; expected at least one list of output values")
        validate_output_values(signature, steps)
        return cls(signature, steps[None])
