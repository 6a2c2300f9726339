"""The deep network policy: several hidden layers, followed by a linear output layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ...bridge.protocol.step_data import FloatArray
from ...compiled.jit import compile_kernel
from ...compiled.simd import LANE_COUNT
from .base import Decision, Policy, PolicyInput, Signature, read_finite_array
from .network import Network, Scaling, count_output_units

RMS_EPSILON = 1e-6
"""Added to the mean square of a layer's preactivations, so that the normalization never divides by 0."""

type Activation = Literal["normalized-relu", "relu", "tanh"]
_ACTIVATIONS: tuple[Activation, ...] = ("normalized-relu", "relu", "tanh")
_NORMALIZED_RELU, _RELU, _TANH = range(len(_ACTIVATIONS))


class DeepNetwork(Policy):
    """A multilayer perceptron whose hidden layers have equal width.

    An input that is missing or infinite counts as its center.

    Args:
        signature: The inputs and outputs.
        scaling: The input standardization.
        hidden_layers: The weights of each hidden layer, which all members share. Each is indexed [unit, weight], and
            its last axis holds the weights of the previous layer's units and then the bias.
        output_weights: Indexed [member, output unit, weight], with the same last axis.
        activation: The activation function of the hidden layers. The default is a ReLU after RMS normalization.
        is_clipped: As in `Network`.

    Attributes:
        output_layer: A network without hidden units, whose inputs are the activations of the last hidden layer.
    """

    kind = "deep-network"

    def __init__(
        self,
        signature: Signature,
        scaling: Scaling,
        hidden_layers: Sequence[NDArray[Any]],
        output_weights: NDArray[Any],
        activation: Activation = "normalized-relu",
        is_clipped: bool = False,
    ) -> None:
        self.activation = activation
        self.is_clipped = is_clipped
        self.signature = signature
        self.scaling = scaling
        self.hidden_layers = [np.asarray(weights, np.float32) for weights in hidden_layers]
        self.width = len(hidden_layers[0])
        self.output_layer = Network(
            replace(signature, inputs=tuple(f"unit_{index}" for index in range(self.width))),
            Scaling.create_identity(self.width),
            np.empty((len(output_weights), 0, self.width + 1)),
            output_weights,
            is_clipped,
        )
        self._stacked_weights = np.ascontiguousarray(np.hstack(self.hidden_layers).T)

    def __len__(self) -> int:
        return len(self.output_layer)

    def select(self, member_indices: Any) -> Self:
        output_weights = self.output_layer.output_weights[member_indices]
        return type(self)(
            self.signature, self.scaling, self.hidden_layers, output_weights, self.activation, self.is_clipped
        )

    def _compute_activations(self, inputs: FloatArray, row_count: int) -> FloatArray:
        """Return the last hidden layer for the first `row_count` rows of `inputs`, padded as `PolicyInput.inputs`."""
        activations = np.zeros((self.width, row_count + LANE_COUNT), inputs.dtype)
        _run_hidden_layers(
            np.ascontiguousarray(inputs),
            self.scaling.center,
            self.scaling.scale,
            self._stacked_weights,
            _ACTIVATIONS.index(self.activation),
            np.empty(max(self.width, len(inputs)), np.float32),
            np.empty(self.width, np.float32),
            activations,
        )
        return activations

    def compute_decisions(self, policy_input: PolicyInput) -> Decision:
        activations = self._compute_activations(policy_input.inputs, policy_input.row_count)
        return self.output_layer.compute_decisions(policy_input._replace(inputs=activations))

    def compute_fingerprint(self) -> bytes:
        arrays = (*self.scaling[:2], self._stacked_weights, self.output_layer.output_weights)
        return b"".join(array.tobytes() for array in arrays) + repr((self.activation, self.is_clipped)).encode()

    def to_dict(self) -> dict[str, Any]:
        variant = {} if self.activation == "normalized-relu" else {"activation": self.activation}
        variant_flags = {"clipped": True} if self.is_clipped else {}
        return (
            self.scaling.to_dict()
            | variant
            | variant_flags
            | {
                "layers": [weights.tolist() for weights in self.hidden_layers],
                "output": self.output_layer.output_weights[0].tolist(),
            }
        )

    @classmethod
    def from_dict(cls, signature: Signature, data: dict[str, Any]) -> Self:
        layers = {f"layers[{index}]": weights for index, weights in enumerate(data["layers"])}
        if not layers or not (width := len(data["layers"][0])):
            raise ValueError("layers must contain at least one layer with at least one unit")
        hidden_layers = [
            read_finite_array(layers, key, width, (width if index else len(signature.inputs)) + 1)
            for index, key in enumerate(layers)
        ]
        output_weights = read_finite_array(data, "output", count_output_units(signature), width + 1)
        if (activation := data.get("activation", "normalized-relu")) not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}")
        if not isinstance(is_clipped := data.get("clipped", False), bool):
            raise TypeError(f"clipped must be true or false, not {is_clipped!r}")
        scaling = Scaling.from_dict(data, len(signature.inputs))
        return cls(signature, scaling, hidden_layers, output_weights[None], activation, is_clipped)


@compile_kernel
def _run_hidden_layers(
    inputs: FloatArray,
    center: NDArray[np.float64],
    scale: NDArray[np.float64],
    weights: FloatArray,
    activation_index: int,
    layer_inputs: FloatArray,
    preactivations: FloatArray,
    activations: FloatArray,
) -> None:
    """Fill `activations` ([unit, row]). `layer_inputs` and `preactivations` are scratch buffers.

    `weights` has a column per unit. For each layer in turn, it has a row per layer input and then a row of biases.
    The inner loops run over units, so they vectorize without changing the order of any sum.
    """
    width = weights.shape[1]
    for row in range(activations.shape[1] - LANE_COUNT):
        input_count = len(inputs)
        for index in range(input_count):
            reading = inputs[index, row]
            layer_inputs[index] = (reading - center[index]) / scale[index] if np.isfinite(reading) else 0
        offset = 0
        while offset < len(weights):
            biases = weights[offset + input_count]
            for unit in range(width):
                preactivations[unit] = biases[unit]
            for index in range(input_count):
                value = layer_inputs[index]
                if value != 0:
                    unit_weights = weights[offset + index]
                    for unit in range(width):
                        preactivations[unit] += value * unit_weights[unit]
            gain = np.float32(1)
            if activation_index == _NORMALIZED_RELU:
                square_sum = 0.0
                for unit in range(width):
                    square_sum += np.float64(preactivations[unit]) ** 2
                gain = np.float32(1 / np.sqrt(square_sum / width + RMS_EPSILON))
            if activation_index == _TANH:
                for unit in range(width):
                    layer_inputs[unit] = np.tanh(preactivations[unit])
            else:
                for unit in range(width):
                    layer_inputs[unit] = max(preactivations[unit] * gain, np.float32(0))
            offset += input_count + 1
            input_count = width
        for unit in range(width):
            activations[unit, row] = layer_inputs[unit]
