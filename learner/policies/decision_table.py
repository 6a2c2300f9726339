"""The decision table policy: inputs are discretized into bins, and each combination of bins (cell) has an action."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from .base import (
    Decision,
    Policy,
    PolicyInput,
    Signature,
    build_arrays_by_itemsize,
    format_number,
    read_finite_array,
    validate_output_values,
)


def compute_cell_indices(bin_edges: Sequence[Float64Array], inputs: FloatArray) -> IntArray:
    """Return the row-major cell index of each row of `inputs` ([input, row]). Bins include their upper edge."""
    cell_indices = np.zeros(inputs.shape[1], np.int32)
    for input_edges, values in zip(bin_edges, inputs, strict=True):
        cell_indices *= len(input_edges) + 1
        for edge in input_edges.astype(inputs.dtype):
            cell_indices += values > edge
    return cell_indices


class DecisionTablePolicy(Policy):
    """A lookup table from cells to actions. The rule index of a decision is its cell index.

    Args:
        signature: The inputs and outputs.
        bin_edges: For each input, the ascending boundaries between its bins.
        actions: The output values of each action, indexed [action, output].
        action_indices: The action of each cell, indexed [member, cell].
    """

    kind = "table"

    def __init__(
        self, signature: Signature, bin_edges: Sequence[Float64Array], actions: Float64Array, action_indices: Any
    ) -> None:
        self.signature = signature
        self.bin_edges = bin_edges
        self.actions = actions
        self.action_indices = action_indices
        self._actions_by_itemsize = build_arrays_by_itemsize(actions.T)

    def __len__(self) -> int:
        return len(self.action_indices)

    def select(self, member_indices: Any) -> Self:
        return type(self)(self.signature, self.bin_edges, self.actions, self.action_indices[member_indices])

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        cell_indices = compute_cell_indices(self.bin_edges, policy_input.inputs[:, : policy_input.row_count])
        member_offsets = policy_input.broadcast_to_rows(policy_input.member_indices * self.action_indices.shape[1])
        action_indices = self.action_indices.take(member_offsets + cell_indices)
        outputs = self._actions_by_itemsize[policy_input.inputs.itemsize].take(action_indices, axis=1)
        return Decision(outputs, cell_indices)

    def lines(self) -> list[str]:
        def format_bins(name: str, edges: list[str]) -> list[str]:
            bounds = zip(["", *edges], [*edges, ""], strict=True)
            return [
                f"{low} < {name} <= {high}" if low and high else f"{name} > {low}" if low else f"{name} <= {high}"
                for low, high in bounds
            ]

        bin_labels = (
            format_bins(name, list(map(format_number, edges)))
            for name, edges in zip(self.signature.inputs, self.bin_edges, strict=True)
        )
        cells = zip(itertools.product(*bin_labels), self.actions[self.action_indices[0]], strict=True)
        return [
            f"IF {' AND '.join(cell) or 'anything'} THEN {self.signature.format_values(values)}"
            for cell, values in cells
        ]

    def to_dict(self) -> dict[str, Any]:
        bin_edges = {name: edges.tolist() for name, edges in zip(self.signature.inputs, self.bin_edges, strict=True)}
        return {"cuts": bin_edges, "cells": self.actions[self.action_indices[0]].tolist()}

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        bin_edges = [np.sort(read_finite_array(data["cuts"], name, -1)) for name in signature.inputs]
        cell_count = math.prod(len(edges) + 1 for edges in bin_edges)
        cell_values = read_finite_array(data, "cells", cell_count, len(signature.outputs))
        validate_output_values(signature, cell_values)
        return cls(signature, bin_edges, cell_values, np.arange(len(cell_values))[None])
