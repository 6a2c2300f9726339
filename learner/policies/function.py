"""A policy that calls a user-defined Python function."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ...bridge.errors import TurnlinkError, format_suggestion
from ...common.plugins import format_user_traceback
from .base import Decision, Policy, PolicyInput, Signature, format_number, validate_output_values
from .user_function import FunctionReference, UserFunction


class FunctionPolicy(Policy):
    """A policy that calls a user's function once per row, with Python floats as inputs.

    The function returns a mapping from parameter names to values, one value per output, or None. Omitted outputs get
    their defaults, and out-of-bounds values are clipped.

    Args:
        signature: The inputs and outputs.
        reference: The identity of the function, which is all that a policy file stores of it.
        function: The loaded function. By default, `reference` is resolved at the first decision, so that opening and
            describing a policy run no code.
        arguments: For each member, the values of the keyword arguments that replace the function's defaults.
    """

    kind = "function"

    def __init__(
        self,
        signature: Signature,
        reference: FunctionReference,
        function: UserFunction | None = None,
        arguments: Sequence[Mapping[str, float]] = ({},),
    ) -> None:
        self.signature = signature
        self._reference = reference
        self._function = function
        self.arguments = arguments

    @classmethod
    def from_function(cls, function: UserFunction, target_signature: Signature) -> Self:
        """Return the policy that sets the outputs of `target_signature` from the inputs that `function` takes."""
        signature = replace(target_signature, inputs=function.select_inputs(target_signature.inputs))
        return cls(signature, function.reference, function)

    def __len__(self) -> int:
        return len(self.arguments)

    def select(self, member_indices: Any) -> Self:
        if len(self) == 1:
            return self
        arguments = [self.arguments[index] for index in member_indices]
        return type(self)(self.signature, self._reference, self._function, arguments)

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        signature = self.signature
        function = self._function = self._function or self._reference.load_function()
        values = np.tile(signature.defaults, (policy_input.row_count, 1))
        input_rows = policy_input.inputs[:, : policy_input.row_count].T.tolist()
        member_indices = policy_input.broadcast_to_rows(policy_input.member_indices % len(self)).tolist()
        for row, input_values, member_index in zip(values, input_rows, member_indices, strict=True):
            arguments = self.arguments[member_index]
            inputs = dict(zip(signature.inputs, input_values, strict=False))
            try:
                return_value = (
                    function.function(inputs, **arguments)
                    if function.accepts_input_dict
                    else function.function(**inputs, **arguments)
                )
            except Exception as error:
                raise TurnlinkError(
                    f"{function.reference} raised an exception for the inputs {inputs | dict(arguments)}:"
                    f"{format_user_traceback(error)}"
                ) from error
            try:
                row[:] = self._parse_return_value(return_value)
            except (TypeError, ValueError) as error:
                raise TurnlinkError(f"{function.reference} returned {return_value!r}: {error}") from None
        for column, output in zip(values.T, signature.outputs.values(), strict=True):
            if not output.choices:
                column[:] = np.where(column == output.default, column, column.clip(output.low, output.high))
            if output.whole:
                column[:] = np.rint(column)
        try:
            validate_output_values(signature, values)
        except ValueError as error:
            raise TurnlinkError(f"{function.reference}: {error}") from None
        return Decision(policy_input.to_output_array(values))

    def _parse_return_value(self, return_value: Any) -> list[float]:
        """Convert the function's `return_value` to one float per output."""
        outputs = self.signature.outputs
        if return_value is None:
            return_value = {}
        if not isinstance(return_value, Mapping):
            if np.size(return_value) != len(outputs):
                raise ValueError(f"expected a dictionary with values for any of {', '.join(outputs)}")
            return_value = dict(zip(outputs, np.ravel(return_value), strict=True))
        for name in return_value:
            if name not in outputs:
                raise ValueError(f"unknown parameter {name!r}; {format_suggestion(name, outputs)}")
        return [float(return_value.get(name, output.default)) for name, output in outputs.items()]

    def lines(self) -> list[str]:
        input_names = ", ".join(self.signature.inputs) or "nothing"
        output_names = ", ".join(self.signature.outputs)
        arguments = ", ".join(f"{name}={format_number(value)}" for name, value in self.arguments[0].items())
        function_text = f"{self._reference} with {arguments}" if arguments else str(self._reference)
        return [f"The Python function {function_text}, which sets {output_names} from {input_names}."]

    def to_dict(self) -> dict[str, Any]:
        return {"function": self._reference.to_dict()} | (
            {"arguments": dict(self.arguments[0])} if self.arguments[0] else {}
        )

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        arguments = data.get("arguments", {})
        if not all(type(value) in (int, float) and math.isfinite(value) for value in arguments.values()):
            raise ValueError(f"arguments must contain only finite numbers, not {arguments!r}")
        return cls(signature, FunctionReference.from_dict(data["function"]), arguments=[arguments])
