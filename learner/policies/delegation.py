"""Evaluation of a subpolicy on a subset of its parent policy's rows."""

import numpy as np

from ...bridge.protocol.step_data import FloatArray, IntArray
from ...compiled.jit import compile_kernel, to_uint64
from ...compiled.simd import LANE_COUNT, load_vector, store_vector
from .base import Policy, PolicyInput, Signature


class SubpolicyAdapter:
    """Maps a parent policy's inputs, outputs, action mask and memory to those of a subpolicy.

    Args:
        policy: The subpolicy.
        parent_signature: The parent's signature, which must include the subpolicy's inputs and outputs.
        memory_columns: The columns of the parent's memory that belong to the subpolicy.
    """

    def __init__(self, policy: Policy, parent_signature: Signature, memory_columns: IntArray) -> None:
        child_signature = policy.signature
        self._policy = policy
        self._memory_columns = memory_columns
        self.has_outputs = bool(child_signature.outputs)
        self._input_indices = np.array(
            [parent_signature.inputs.index(name) for name in child_signature.inputs], np.int32
        )
        self._output_indices = np.array(
            [list(parent_signature.outputs).index(name) for name in child_signature.outputs], np.int32
        )
        self._choice_indices = np.array(
            [parent_signature.choices.index(choice) for choice in child_signature.choices], np.int32
        )

    def fill_outputs(self, policy_input: PolicyInput, row_indices: IntArray, outputs: FloatArray) -> IntArray | None:
        """Evaluate the subpolicy on the ascending `row_indices`, and write its values into the parent's `outputs`.

        Return the subpolicy's rule indices for those rows, or None if it has no rules.
        """
        policy = self._policy
        inputs = np.empty((len(self._input_indices), len(row_indices) + LANE_COUNT), policy_input.inputs.dtype)
        _gather_rows(np.ascontiguousarray(policy_input.inputs), self._input_indices, row_indices, inputs)
        action_mask = (
            policy_input.action_mask[np.ix_(self._choice_indices, row_indices)]
            if policy_input.action_mask is not None and len(self._choice_indices)
            else None
        )
        episode_offsets = row_indices.searchsorted(policy_input.episode_offsets).astype(np.int32)
        memory = (
            policy_input.memory[np.ix_(row_indices, self._memory_columns)]
            if policy.memory_size
            else policy_input.memory[: len(row_indices), :0]
        )
        child_input = policy_input._replace(
            inputs=inputs,
            episode_offsets=episode_offsets,
            agent_ids=policy_input.agent_ids.take(row_indices),
            memory=memory,
            action_mask=action_mask,
        )
        decision = policy.compute_decisions(child_input)
        scatter_rows(np.ascontiguousarray(decision.outputs, outputs.dtype), self._output_indices, row_indices, outputs)
        if policy.memory_size:
            policy_input.memory[np.ix_(row_indices, self._memory_columns)] = memory
        if policy.shared_memory_size:
            # Shared memory is read from an episode's first row, even if another subpolicy decides for that row.
            has_rows = np.diff(episode_offsets) > 0
            shared_columns = slice(policy.shared_memory_size)
            shared_values = memory[episode_offsets[:-1][has_rows], shared_columns]
            first_rows = policy_input.episode_offsets[:-1][has_rows]
            policy_input.memory[np.ix_(first_rows, self._memory_columns[shared_columns])] = shared_values
        return decision.rule_indices


@compile_kernel
def _gather_rows(source: FloatArray, column_indices: IntArray, row_indices: IntArray, target: FloatArray) -> None:
    """Copy `source[np.ix_(column_indices, row_indices)]` to the start of `target`, and zero its padding.

    Each run of up to `LANE_COUNT` consecutive rows takes one SIMD store, whose excess lanes are overwritten later.
    """
    copied_count = 0
    while copied_count < len(row_indices):
        run_length = 1
        while (
            run_length < LANE_COUNT
            and copied_count + run_length < len(row_indices)
            and row_indices[copied_count + run_length] == row_indices[copied_count] + run_length
        ):
            run_length += 1
        for column in range(len(column_indices)):
            source_offset = column_indices[column] * source.shape[1] + row_indices[copied_count]
            store_vector(target, column * target.shape[1] + copied_count, load_vector(source, source_offset))
        copied_count += run_length
    for column in range(len(column_indices)):
        for row in range(len(row_indices), target.shape[1]):
            target[column, row] = 0


@compile_kernel
def scatter_rows(source: FloatArray, column_indices: IntArray, row_indices: IntArray, target: FloatArray) -> None:
    """Assign `source` to `target[np.ix_(column_indices, row_indices)]`."""
    for column in range(len(column_indices)):
        for row in range(len(row_indices)):
            target[to_uint64(column_indices[column]), to_uint64(row_indices[row])] = source[column, row]
