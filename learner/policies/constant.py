"""The constant policy."""

from typing import Any, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array
from .base import (
    Decision,
    Policy,
    PolicyInput,
    Signature,
    build_arrays_by_itemsize,
    read_finite_array,
    validate_output_values,
)


class Constant(Policy):
    """A policy that always sets the same parameter values.

    Args:
        signature: The outputs. If None, the policy sets no parameters, and the simulator's defaults apply.
        values: The parameter values, indexed [member, output]. By default, one member with each output's default.
    """

    kind = "constant"

    def __init__(self, signature: Signature | None = None, values: Float64Array | None = None) -> None:
        self.signature = signature or Signature()
        self.values = np.atleast_2d(self.signature.defaults if values is None else values)
        if self.values.shape[1:] != (len(self.signature.outputs),):
            raise ValueError(
                f"values has the shape {self.values.shape}, but must have {len(self.signature.outputs)} columns, "
                "one per output"
            )
        validate_output_values(self.signature, self.values)
        self._values_by_itemsize = build_arrays_by_itemsize(self.values.T)

    def __len__(self) -> int:
        return len(self.values)

    def select(self, member_indices: Any) -> Self:
        return type(self)(self.signature, self.values[member_indices])

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        member_indices = policy_input.broadcast_to_rows(policy_input.member_indices)
        return Decision(self._values_by_itemsize[policy_input.inputs.itemsize].take(member_indices, axis=1))

    def compute_fingerprint(self) -> bytes:
        return self.values.tobytes()

    def lines(self) -> list[str]:
        return [f"ALWAYS {self.signature.format_values(self.values[0]) or 'the defaults'}"]

    def to_dict(self) -> dict[str, Any]:
        return {"values": dict(zip(self.signature.outputs, self.values[0].tolist(), strict=True))}

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        return cls(signature, np.array([read_finite_array(data["values"], name) for name in signature.outputs]))
