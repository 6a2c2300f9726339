"""A policy wrapper that adds exploration noise, so that the critic observes alternative actions."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import BoolArray, Float64Array, FloatArray, IntArray
from ...compiled.jit import Record, compile_inline, compile_kernel
from ..policies import Decision, Policy, PolicyInput
from ..policies.sampling import sample_output_values, sample_row_uniforms
from ..policies.transient import TransientPolicy

EXPLORATION_CONFIG_DTYPE = np.dtype(
    [("epsilon", "f8"), ("min_duration", "i4"), ("max_duration", "i4"), ("noise_scale", "f8")]
)
"""The exploration settings of one episode.

A fraction `epsilon` of the decisions is random. A random action lasts n or more decisions with probability 1/n, within
`min_duration` and `max_duration`, because some effects need a sustained action. In the other decisions, each continuous
output gets Gaussian noise in its logit, multiplied by `noise_scale`.
"""

_MIN_FRACTION = 0.002  # of a range from its bounds; noise in the logit would not move a value that is any closer
_MIN_UNIFORM = 1e-7
_START, _DURATION, _FIRST_OUTPUT = range(3)  # the uses of a row's uniform numbers
_CONTINUOUS_OUTPUT_DTYPE = np.dtype(
    [("index", "i8"), ("low", "f8"), ("high", "f8"), ("is_log_scale", "i8"), ("is_integer", "i8")]
)


class ExplorationPolicy(TransientPolicy):
    """Explores around `policy`, with one member per element of `configs`.

    `noise_stds` has an element for each continuous output. After the memory of `policy`, each agent's memory holds
    the remaining duration of its random action, and the uniform numbers that define that action.
    """

    kind = "exploring"

    def __init__(self, policy: Policy, configs: np.ndarray, noise_stds: Float64Array) -> None:
        self.signature = policy.signature
        self.memory_size = policy.memory_size + 1 + len(policy.signature.outputs)
        self.shared_memory_size = policy.shared_memory_size
        self._policy = policy
        self._configs = configs
        self._noise_stds = noise_stds
        outputs = enumerate(policy.signature.outputs.values())
        self._continuous_outputs = np.array(
            [
                (index, output.low, output.high, output.scale == "log", output.whole)
                for index, output in outputs
                if not output.choices
            ],
            _CONTINUOUS_OUTPUT_DTYPE,
        )
        harmonic_numbers = np.cumsum(1 / np.arange(1, configs["max_duration"].max() + 1))
        mean_durations = (
            harmonic_numbers[configs["max_duration"] - 1]
            - harmonic_numbers[configs["min_duration"] - 1]
            + configs["min_duration"]
        )
        self._start_probabilities = configs["epsilon"] / (
            configs["epsilon"] + (1 - configs["epsilon"]) * mean_durations
        )

    def __len__(self) -> int:
        return len(self._configs)

    def select(self, member_indices: Any) -> Self:
        return type(self)(self._policy, self._configs[member_indices], self._noise_stds)

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        memory_size = self._policy.memory_size
        episodes = policy_input.episode_offsets, policy_input.member_indices
        base_input = policy_input._replace(
            member_indices=np.zeros(len(policy_input.seeds), np.int32), memory=policy_input.memory[:, :memory_size]
        )
        outputs = self._policy.compute_decisions(base_input).outputs.copy()
        uniforms = sample_row_uniforms(policy_input, _FIRST_OUTPUT + len(outputs))
        uniforms = np.minimum(np.maximum(uniforms, _MIN_UNIFORM), 1 - _MIN_UNIFORM)
        if continuous_count := len(self._continuous_outputs):
            from scipy.special import ndtri  # a third of the start-up time of a run that does not explore

            normals = ndtri(uniforms[:, _FIRST_OUTPUT : _FIRST_OUTPUT + continuous_count])
            _add_noise(*episodes, self._configs, self._continuous_outputs, self._noise_stds, normals, outputs)
        memory = policy_input.memory[:, memory_size:]
        is_random = np.empty(len(memory), bool)
        if _advance_random_actions(*episodes, self._configs, self._start_probabilities, uniforms, memory, is_random):
            action_uniforms = memory[:, 1:].astype(np.float64)
            random_outputs = sample_output_values(self.signature, action_uniforms, policy_input.action_mask)
            np.copyto(outputs, random_outputs.T, "same_kind", is_random)
        return Decision(outputs)

    def compute_fingerprint(self) -> bytes:
        return self._policy.compute_fingerprint() + self._configs.tobytes() + self._noise_stds.tobytes()


@compile_inline
def _perturb_value(value: float, noise: float, output: Record) -> Any:
    """Return `value` after adding `noise` to the logit of its fraction of the range of `output`."""
    low, high = output.low, output.high
    value = min(max(value, low), high)
    fraction = np.log(value / low) / np.log(high / low) if output.is_log_scale else (value - low) / (high - low)
    fraction = min(max(fraction, _MIN_FRACTION), 1 - _MIN_FRACTION)
    if 0.3 <= fraction <= 0.65:  # the logarithm of a ratio near 1 would lose precision
        logit = np.log1p(2 * (fraction - 0.5)) - np.log1p(-2 * (fraction - 0.5))
    else:
        logit = np.log(fraction / (1 - fraction))
    fraction = 1 / (1 + np.exp(-(logit + noise)))
    value = low * (high / low) ** fraction if output.is_log_scale else low + (high - low) * fraction
    return min(max(np.rint(value) if output.is_integer else value, low), high)


@compile_kernel
def _add_noise(
    episode_offsets: IntArray,
    member_indices: IntArray,
    configs: NDArray[Any],
    continuous_outputs: NDArray[Any],
    noise_stds: Float64Array,
    normals: Float64Array,
    outputs: FloatArray,
) -> None:
    """Perturb `outputs` ([output, row]) in place, by `normals` ([row, continuous output])."""
    for episode, member in enumerate(member_indices):
        noise_scale = configs[member].noise_scale
        for row in range(episode_offsets[episode], episode_offsets[episode + 1] if noise_scale > 0 else 0):
            for column in range(len(continuous_outputs)):
                output = continuous_outputs[column]
                noise = normals[row, column] * noise_stds[column] * noise_scale
                outputs[output.index, row] = _perturb_value(np.float64(outputs[output.index, row]), noise, output)


@compile_kernel
def _advance_random_actions(
    episode_offsets: IntArray,
    member_indices: IntArray,
    configs: NDArray[Any],
    start_probabilities: Float64Array,
    uniforms: Float64Array,
    memory: FloatArray,
    is_random: BoolArray,
) -> bool:
    """Start or continue each row's random action in `memory`, fill `is_random`, and return whether any is true."""
    has_random_action = False
    for episode, member in enumerate(member_indices):
        config = configs[member]
        for row in range(episode_offsets[episode], episode_offsets[episode + 1]):
            if memory[row, 0] < 1 and uniforms[row, _START] <= start_probabilities[member]:
                memory[row, 0] = min(max(1 // uniforms[row, _DURATION], config.min_duration), config.max_duration)
                for column in range(1, memory.shape[1]):
                    memory[row, column] = uniforms[row, _FIRST_OUTPUT + column - 1]
            is_random[row] = memory[row, 0] >= 1
            memory[row, 0] -= is_random[row]
            has_random_action |= is_random[row]
    return has_random_action
