"""Counter-based random numbers for policies, which depend only on the episode seed, the turn and the agent id."""

import numpy as np

from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray
from ...compiled.jit import compile_kernel, to_int64
from ...compiled.random import draw_bits, to_uniform
from .action_masks import iter_output_masks
from .base import PolicyInput, Signature

_POLICY_STREAM_ID = 0x706F6C696379  # makes the stream independent of the simulator's


def sample_row_uniforms(policy_input: PolicyInput, sample_count: int) -> Float64Array:
    """Return `sample_count` uniform random numbers in [0, 1) per row, indexed [row, sample]."""
    uniforms = np.empty((policy_input.row_count, sample_count))
    _fill_uniforms(
        policy_input.episode_offsets, policy_input.seeds, policy_input.turn_indices, policy_input.agent_ids, uniforms
    )
    return uniforms


def sample_episode_uniforms(seeds: IntArray, assignment_index: int) -> Float64Array:
    """Return one uniform random number in [0, 1) per episode seed.

    Each `assignment_index` has its own stream, and all are independent of `sample_row_uniforms`.
    """
    uniforms = np.empty((len(seeds), 1))
    episode_offsets = np.arange(len(seeds) + 1, dtype=np.int32)
    sentinel_turns = np.full(len(seeds), -1, np.int32)
    stream_ids = np.full(len(seeds), assignment_index, np.float32)
    _fill_uniforms(episode_offsets, np.array(seeds, np.int32), sentinel_turns, stream_ids, uniforms)
    return uniforms[:, 0]


def sample_output_values(signature: Signature, uniforms: Float64Array, action_mask: BoolArray | None) -> Float64Array:
    """Map `uniforms` to uniformly distributed allowed output values. Both are indexed [row, output]."""
    values = signature.at(uniforms)
    for index, output in enumerate(signature.outputs.values()):
        if output.whole and output.scale == "linear":
            # Rounding to the nearest integer would halve the probability of the two endpoints.
            values[:, index] = output.low + np.floor(uniforms[:, index] * (output.high - output.low + 1))
    for index, output, output_mask in () if action_mask is None else iter_output_masks(signature, action_mask):
        cumulative_counts = np.cumsum(output_mask, axis=0)
        choice_indices = (cumulative_counts > uniforms[:, index] * cumulative_counts[-1]).argmax(axis=0)
        values[:, index] = np.array(output.choices, np.float64)[choice_indices]
    return values


@compile_kernel
def _fill_uniforms(
    episode_offsets: IntArray, seeds: IntArray, turn_indices: IntArray, agent_ids: FloatArray, uniforms: Float64Array
) -> None:
    """Fill `uniforms` ([row, sample]) with random numbers derived from the seed, turn index and agent id."""
    for episode in range(len(seeds)):
        turn_key = draw_bits(draw_bits(_POLICY_STREAM_ID, seeds[episode]), turn_indices[episode])
        for row in range(episode_offsets[episode], episode_offsets[episode + 1]):
            agent_key = draw_bits(turn_key, to_int64(agent_ids[row]))
            for index in range(uniforms.shape[1]):
                uniforms[row, index] = to_uniform(draw_bits(agent_key, index))
