"""An ensemble of specialist policies, one of which is selected per episode from its initial inputs."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from .base import Decision, Policy, PolicyInput, Signature, format_number, read_finite_array, round_value_for_range
from .delegation import SubpolicyAdapter
from .serialization import deserialize_policy, serialize_policy


def compute_initial_input_means(inputs: FloatArray, first_row_indices: IntArray, row_count: int) -> Float64Array:
    """Return the mean of `inputs` ([input, row]) per episode, indexed [episode, input].

    `first_row_indices` holds the first row of each episode, and the last episode ends at `row_count`.
    """
    with np.errstate(invalid="ignore"):  # infinities of both signs give NaN
        sums = np.add.reduceat(inputs[:, :row_count].astype(np.float64), first_row_indices, axis=1)
    return np.asarray((sums / np.diff(first_row_indices, append=row_count)).T)


def find_nearest_centroids(points: Float64Array, centroids: Float64Array, axis_scales: Float64Array) -> IntArray:
    """Return the index of the nearest centroid to each point, after multiplying each axis by `axis_scales`.

    A missing or infinite coordinate is ignored.
    """
    differences = (
        np.where(np.isfinite(points[:, [i]]), points[:, [i]] - centroids[:, i], 0) for i in range(len(axis_scales))
    )
    distances = sum((difference * scale) ** 2 for difference, scale in zip(differences, axis_scales, strict=True))
    return np.asarray(np.argmin(distances + np.zeros((len(points), len(centroids))), axis=1), np.int32)


class SpecialistEnsemblePolicy(Policy):
    """A policy that assigns each episode to the specialist with the nearest centroid.

    The distance is measured from the mean inputs of the episode's first decision. The rule index of a decision is the
    index of its specialist.

    Args:
        signature: The inputs and outputs.
        centroids: The centroid of each specialist, indexed [specialist, input].
        input_scales: The factor by which each input is multiplied before distances are measured.
        policies: The specialists.
    """

    kind = "specialists"
    shared_memory_size = 1

    def __init__(
        self, signature: Signature, centroids: Float64Array, input_scales: Float64Array, policies: Sequence[Policy]
    ) -> None:
        self.signature = signature
        self.centroids = centroids
        self.input_scales = input_scales
        self.policies = list(policies)
        self.memory_size = 1 + max(policy.memory_size for policy in policies)
        if any(list(policy.signature.outputs) != list(signature.outputs) for policy in policies):
            actual_outputs = [list(policy.signature.outputs) for policy in policies]
            raise ValueError(f"every specialist must have the outputs {list(signature.outputs)}, got {actual_outputs}")
        self._adapters = [
            SubpolicyAdapter(specialist, signature, np.arange(1, 1 + specialist.memory_size, dtype=np.int32))
            for specialist in policies
        ]

    def __len__(self) -> int:
        return 1

    def select(self, member_indices: Any) -> Self:
        return self

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        outputs = np.empty((len(self.signature.outputs), policy_input.row_count), policy_input.inputs.dtype)
        row_counts = np.diff(policy_input.episode_offsets)
        if not policy_input.row_count:
            return Decision(outputs)
        first_rows = policy_input.episode_offsets[:-1][row_counts > 0]
        specialist_indices = np.full(len(row_counts), -1)
        # Memory column 0 holds the specialist index plus 1, so that 0 means not yet selected.
        active_indices = np.maximum.reduceat(policy_input.memory[:, 0], first_rows).astype(int) - 1
        if (active_indices < 0).any():
            input_means = compute_initial_input_means(policy_input.inputs, first_rows, policy_input.row_count)
            nearest_indices = find_nearest_centroids(input_means, self.centroids, self.input_scales)
            active_indices = np.where(active_indices < 0, nearest_indices, active_indices)
        specialist_indices[row_counts > 0] = active_indices
        policy_input.memory[:, 0] = row_specialist_numbers = policy_input.broadcast_to_rows(specialist_indices + 1)
        for index in np.unique(active_indices):
            row_indices = np.flatnonzero(row_specialist_numbers == index + 1).astype(np.int32)
            self._adapters[index].fill_outputs(policy_input, row_indices, outputs)
        return Decision(outputs, (row_specialist_numbers - 1).astype(np.int32))

    def lines(self) -> list[str]:
        used_inputs = [(index, name) for index, name in enumerate(self.signature.inputs) if self.input_scales[index]]
        centroid_texts = (
            ", ".join(
                f"{name} = {format_number(round_value_for_range(centroid[index], 1 / self.input_scales[index]))}"
                for index, name in used_inputs
            )
            for centroid in self.centroids
        )
        return [
            f"SPECIALIST {specialist_number} for openings near {centroid_text}"
            for specialist_number, centroid_text in enumerate(centroid_texts, 1)
        ]

    def to_dict(self) -> dict[str, Any]:
        policies = list(map(serialize_policy, self.policies))
        return {"centres": self.centroids.tolist(), "scale": self.input_scales.tolist(), "policies": policies}

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        policies = list(map(deserialize_policy, data["policies"]))
        input_count = len(signature.inputs)
        return cls(
            signature,
            read_finite_array(data, "centres", len(policies), input_count),
            read_finite_array(data, "scale", input_count),
            policies,
        )
