"""The neural network policy: one sigmoid hidden layer, with skip connections from the inputs to the outputs."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import Float64Array, FloatArray, IntArray
from ...compiled.jit import compile_inline, compile_kernel
from ...compiled.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    cast_to_array_dtype,
    compute_exp2,
    compute_maximum,
    compute_minimum,
    load_vector,
    multiply_add,
    round_lanes,
    select_lanes,
    store_vector,
)
from .base import Decision, Policy, PolicyInput, Signature, build_arrays_by_itemsize, read_finite_array

_OUTPUT_DTYPE = np.dtype(
    [
        ("choice_count", "i8"),  # 0 for a continuous output
        ("is_log_scale", "i8"),
        ("is_integer", "i8"),
        ("is_clipped", "i8"),
        ("range_start", "f8"),  # this and `range_width` are in log2 units if `is_log_scale`
        ("range_width", "f8"),
        ("low", "f8"),
        ("high", "f8"),
    ]
)
_LOG2_E = math.log2(math.e)
# An input that varies by at most this many units in the last place is constant except for rounding error.
_CONSTANT_TOLERANCE_ULPS = 8.4


class Scaling(NamedTuple):
    """The input standardization of a network: `(value - center) / scale`.

    Attributes:
        center: The mean of each input.
        scale: The divisor of each input, normally its standard deviation.
        input_ranges: The minimum and maximum of each input during training.
    """

    center: Float64Array
    scale: Float64Array
    input_ranges: Float64Array  # shape (input_count, 2)

    @classmethod
    def create_identity(cls, input_count: int) -> Self:
        """Return a scaling that leaves `input_count` inputs unchanged."""
        return cls(np.zeros(input_count), np.ones(input_count), np.zeros((input_count, 2)))

    @classmethod
    def of(cls, inputs: FloatArray) -> Self:
        """Fit a scaling to the samples `inputs`, indexed [input, row].

        The scale is the standard deviation, but at least 1/8 of the range, which bounds standardized outliers.
        """
        if not inputs.shape[1]:
            return cls.create_identity(len(inputs))
        input_ranges = np.column_stack([inputs.min(axis=1), inputs.max(axis=1)])
        center, deviation = inputs.mean(axis=1, dtype=np.float64), inputs.std(axis=1, dtype=np.float64)
        return cls.from_statistics(center, deviation, input_ranges, inputs.dtype)

    @classmethod
    def from_statistics(
        cls, center: Float64Array, deviation: Float64Array, input_ranges: FloatArray, dtype: np.dtype[Any]
    ) -> Self:
        """Return the result of `of` for samples of `dtype` with the given means, standard deviations and extremes."""
        value_range = np.ptp(input_ranges, axis=1)
        is_varying = value_range > _CONSTANT_TOLERANCE_ULPS * np.finfo(dtype).eps * np.abs(center)
        scale = np.where(is_varying, np.maximum(deviation, value_range / 8), np.maximum(np.abs(center), 1))
        return cls(center, scale, input_ranges.astype(np.float64))

    def standardize_inputs(self, inputs: FloatArray) -> Float64Array:
        """Standardize `inputs` ([input, row]) and return them transposed, indexed [row, input]."""
        return (inputs.T - self.center) / self.scale

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of a policy file."""
        return {"centre": self.center.tolist(), "spread": self.scale.tolist(), "seen": self.input_ranges.tolist()}

    @classmethod
    def from_dict(cls, data: dict[str, Any], input_count: int) -> Self:
        """Read the scaling of `input_count` inputs from the entries of a policy file. This inverts `to_dict`."""
        scaling = cls(
            read_finite_array(data, "centre", input_count),
            read_finite_array(data, "spread", input_count),
            read_finite_array(data, "seen", input_count, 2),
        )
        if (scaling.scale < np.finfo(np.float64).tiny).any():
            raise ValueError(f"spread must be positive, but contains {scaling.scale.min():g}")
        return scaling


def count_output_units(signature: Signature) -> int:
    """Return the size of the output layer: one unit per continuous output, and one per discrete choice."""
    return sum(len(output.choices) or 1 for output in signature.outputs.values())


class Network(Policy):
    """A multilayer perceptron with one hidden layer and skip connections.

    A discrete output takes the allowed choice with the highest logit. Recurrence is expressed through `previous_`
    inputs. Activations are float32, while input and output scaling use the simulator's precision. An input that
    is missing or infinite counts as its center.

    Args:
        signature: The inputs and outputs.
        scaling: The input standardization, which all members share.
        hidden_weights: Indexed [member, hidden unit, weight]. The last axis holds the input weights and then the bias.
        output_weights: Indexed [member, output unit, weight]. The last axis holds the input weights, the hidden unit
            weights and then the bias.
        is_clipped: Whether a continuous output's fraction of its range is its preactivation clipped to [0, 1], instead
            of the sigmoid of it. Only the output layer of a `DeepNetwork`, which stores the flag, may set it.
    """

    kind = "network"

    def __init__(
        self,
        signature: Signature,
        scaling: Scaling,
        hidden_weights: NDArray[Any],
        output_weights: NDArray[Any],
        is_clipped: bool = False,
    ) -> None:
        self.is_clipped = is_clipped
        self.signature = signature
        self.scaling = scaling
        self.hidden_weights = np.ascontiguousarray(hidden_weights, np.float32)
        self.output_weights = np.ascontiguousarray(output_weights, np.float32)
        # A reciprocal scale that overflows float32 is only used with float64 inputs.
        with np.errstate(over="ignore"):
            self._scaling_by_itemsize = build_arrays_by_itemsize([scaling.center, 1 / scaling.scale])
        self._choice_values = np.array([choice for _, choice in signature.choices], np.float64)
        self._output_specs = np.zeros(len(signature.outputs), _OUTPUT_DTYPE)
        for index, output in enumerate(signature.outputs.values()):
            start, end = (math.log2(bound) if output.scale == "log" else bound for bound in (output.low, output.high))
            self._output_specs[index] = (
                len(output.choices),
                output.scale == "log",
                output.whole,
                is_clipped,
                start,
                end - start,
                output.low,
                output.high,
            )

    @staticmethod
    def weight_count(signature: Signature, hidden_units: int) -> int:
        """Return the number of weights and biases of one member with `hidden_units` hidden units."""
        input_count = len(signature.inputs)
        return hidden_units * (input_count + 1) + count_output_units(signature) * (input_count + hidden_units + 1)

    @classmethod
    def from_vectors(cls, signature: Signature, scaling: Scaling, hidden_units: int, vectors: NDArray[Any]) -> Self:
        """Create a population from flat weight vectors.

        Args:
            signature: The inputs and outputs.
            scaling: The input standardization.
            hidden_units: The size of the hidden layer, which may be 0.
            vectors: One row of `weight_count(signature, hidden_units)` values per member, or a single such vector.
        """
        vectors = np.atleast_2d(vectors)
        input_count = len(signature.inputs)
        hidden_weights, output_weights = np.split(vectors, [hidden_units * (input_count + 1)], axis=1)
        hidden_shape = (len(vectors), hidden_units, input_count + 1)
        output_shape = (len(vectors), count_output_units(signature), -1)
        return cls(signature, scaling, hidden_weights.reshape(hidden_shape), output_weights.reshape(output_shape))

    @property
    def weight_vectors(self) -> Float64Array:
        """The flat weight vector of each member, in the layout that `from_vectors` takes."""
        return np.hstack(
            [weights.reshape(len(self), -1) for weights in (self.hidden_weights, self.output_weights)], dtype=np.float64
        )

    @property
    def hidden_unit_count(self) -> int:
        return int(self.hidden_weights.shape[1])

    def __len__(self) -> int:
        return len(self.output_weights)

    def select(self, member_indices: Any) -> Self:
        return type(self)(
            self.signature, self.scaling, self.hidden_weights[member_indices], self.output_weights[member_indices]
        )

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        values = np.empty((len(self._output_specs), policy_input.row_count + LANE_COUNT), policy_input.inputs.dtype)
        activations = np.empty(self.output_weights.shape[2] * LANE_COUNT, np.float32)
        kernel_arrays = (
            self._scaling_by_itemsize[values.itemsize],
            self.hidden_weights,
            self.output_weights,
            self._output_specs,
            self._choice_values,
        )
        action_mask = (
            None
            if policy_input.action_mask is None
            else np.pad(policy_input.action_mask, ((0, 0), (0, LANE_COUNT))).astype(np.float32, order="C")
        )
        _run_forward_pass(
            policy_input.inputs,
            policy_input.episode_offsets,
            policy_input.member_indices,
            action_mask,
            *kernel_arrays,
            activations,
            values,
        )
        return Decision(values[:, : policy_input.row_count].copy())

    def assign_members(self, member_slice: slice, population: Self) -> None:
        """Overwrite the members in `member_slice` with those of `population`, which has the same architecture."""
        self.hidden_weights[member_slice] = population.hidden_weights
        self.output_weights[member_slice] = population.output_weights

    def compute_fingerprint(self) -> bytes:
        return b"".join(array.tobytes() for array in (*self.scaling[:2], self.hidden_weights, self.output_weights))

    def to_dict(self) -> dict[str, Any]:
        return self.scaling.to_dict() | {
            "hidden": self.hidden_weights[0].tolist(),
            "output": self.output_weights[0].tolist(),
        }

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        input_count = len(signature.inputs)
        scaling = Scaling.from_dict(data, input_count)
        hidden_weights = read_finite_array(data, "hidden", -1, input_count + 1)
        output_weights = read_finite_array(
            data, "output", count_output_units(signature), input_count + len(hidden_weights) + 1
        )
        return cls(signature, scaling, hidden_weights[None], output_weights[None])


@compile_inline
def _compute_preactivation(
    weights: FloatArray, member_index: Any, unit_index: int, activations: FloatArray
) -> SimdVector:
    """Return the bias of `unit_index` plus the weighted sum of `activations`, for `LANE_COUNT` rows."""
    input_count = weights.shape[2] - 1
    total = broadcast_scalar(weights[member_index, unit_index, np.uint64(input_count)])
    for index in range(input_count):
        total = multiply_add(
            weights[member_index, unit_index, index], load_vector(activations, index * LANE_COUNT), total
        )
    return total


@compile_inline
def _compute_sigmoid(preactivation: SimdVector) -> SimdVector:
    return 1 / (1 + compute_exp2(compute_maximum(compute_minimum(preactivation * -_LOG2_E, 60), -60)))


@compile_inline
def _mask_logit(logit: SimdVector, action_mask: FloatArray | None, choice_index: int, row_index: int) -> SimdVector:
    """Return `logit`, with -inf in the lanes where `action_mask` forbids the choice `choice_index`."""
    if action_mask is None:
        return logit
    return select_lanes(load_vector(action_mask, choice_index * action_mask.shape[1] + row_index) > 0, logit, -np.inf)


@compile_inline
def _denormalize_output(
    fraction: SimdVector,
    output_spec: Any,
    activations: FloatArray,
    outputs: FloatArray,
    output_index: int,
    row_index: int,
) -> SimdVector:
    """Map `fraction`, in [0, 1], to the output range that `output_spec` describes.

    `activations` only supplies the dtype for `exp2`. The destination of the result in `outputs` serves as scratch.
    """
    value = multiply_add(cast_to_array_dtype(outputs, fraction), output_spec.range_width, output_spec.range_start)
    offset = output_index * outputs.shape[1] + row_index
    if output_spec.is_log_scale and outputs.itemsize == 4:
        value = cast_to_array_dtype(outputs, compute_exp2(cast_to_array_dtype(activations, value)))
    elif output_spec.is_log_scale:
        store_vector(outputs, offset, value)
        for lane in range(row_index, row_index + LANE_COUNT):
            outputs[output_index, lane] = 2.0 ** outputs[output_index, lane]
        value = load_vector(outputs, offset)
    return compute_minimum(
        compute_maximum(round_lanes(value) if output_spec.is_integer else value, output_spec.low), output_spec.high
    )


@compile_kernel
def _run_forward_pass(
    inputs: FloatArray,
    episode_offsets: IntArray,
    member_indices: IntArray,
    action_mask: FloatArray | None,
    scaling: FloatArray,
    hidden_weights: FloatArray,
    output_weights: FloatArray,
    output_specs: NDArray[Any],
    choice_values: Float64Array,
    activations: FloatArray,
    outputs: FloatArray,
) -> None:
    """Compute `outputs` ([output, row]) for `LANE_COUNT` rows at a time. `activations` is a scratch buffer."""
    for episode in range(len(member_indices)):
        member = np.uint32(member_indices[episode])
        for row in range(episode_offsets[episode], episode_offsets[episode + 1], LANE_COUNT):
            for index in range(len(inputs)):
                raw_input = load_vector(inputs, index * inputs.shape[1] + row)
                standardized_input = (raw_input - scaling[0, index]) * scaling[1, index]
                store_vector(activations, index * LANE_COUNT, select_lanes(raw_input * 0 == 0, standardized_input, 0))
            for unit in range(hidden_weights.shape[1]):
                preactivation = _compute_preactivation(hidden_weights, member, unit, activations)
                store_vector(activations, (len(inputs) + unit) * LANE_COUNT, _compute_sigmoid(preactivation))
            unit = choice_offset = 0
            for index in range(len(output_specs)):
                output_spec = output_specs[index]
                best_logit = _compute_preactivation(output_weights, member, unit, activations)
                if output_spec.choice_count:
                    value = cast_to_array_dtype(outputs, broadcast_scalar(0)) + choice_values[choice_offset]
                    best_logit = _mask_logit(best_logit, action_mask, choice_offset, row)
                    for choice_index in range(1, output_spec.choice_count):
                        logit = _compute_preactivation(output_weights, member, unit + choice_index, activations)
                        logit = _mask_logit(logit, action_mask, choice_offset + choice_index, row)
                        value = select_lanes(logit > best_logit, choice_values[choice_offset + choice_index], value)
                        best_logit = compute_maximum(logit, best_logit)
                else:
                    fraction = (
                        compute_minimum(compute_maximum(best_logit, 0), 1)
                        if output_spec.is_clipped
                        else _compute_sigmoid(best_logit)
                    )
                    value = _denormalize_output(fraction, output_spec, activations, outputs, index, row)
                store_vector(outputs, index * outputs.shape[1] + row, value)
                unit = unit + max(output_spec.choice_count, 1)
                choice_offset = choice_offset + output_spec.choice_count
