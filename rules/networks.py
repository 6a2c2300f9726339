"""Access to a network policy's weights and activations, for the extractors and proofs that inspect them."""

from typing import Any

import numpy as np
from scipy.special import expit

from ..bridge.protocol.step_data import Float64Array
from ..learner.imitation.dataset import ImitationDataset
from ..learner.methods.mlp import MlpMethod
from ..learner.policies import DeepNetwork, Network, Policy
from .base import UnsupportedPolicyError


def require_network(policy: Policy, method_name: str) -> Network:
    """Return `policy` if it is a network, and otherwise raise an `UnsupportedPolicyError` naming `method_name`."""
    if isinstance(policy, DeepNetwork):
        raise UnsupportedPolicyError(
            f"{method_name} needs a network with one hidden layer; train the learner with `hidden_units: 32`"
        )
    if not isinstance(policy, Network):
        raise UnsupportedPolicyError(
            f"{method_name} reads a network's weights, and this is a {policy.kind} policy; distil and rulex read any"
        )
    return policy


def obtain_network(dataset: ImitationDataset, method_name: str) -> tuple[Network, tuple[str, ...]]:
    """Return the teacher's network, and any note that must precede statements about it.

    For a deep network, return a network with one hidden layer that is fitted to its decisions.
    """
    if isinstance(dataset.teacher, DeepNetwork):
        note = (
            f"{method_name} read a network with one hidden layer that imitates the policy, and not the policy itself."
        )
        return MlpMethod().fit_student(dataset), (note,)
    return require_network(dataset.teacher, method_name), ()


def split_units_by_output(network: Network, unit_values: Any) -> list[Float64Array]:
    """Split `unit_values`, which has a row for each output unit of `network`, into one block for each output."""
    end_offsets = np.cumsum([len(output.choices) or 1 for output in network.signature.outputs.values()])
    return np.split(unit_values, end_offsets[:-1])


def compute_unscaled_weights(network: Network, layer_weights: Any) -> Float64Array:
    """Return `layer_weights` converted for inputs in the simulator's units. Each row ends with its bias."""
    weights = np.array(layer_weights, np.float64)
    input_count = len(network.signature.inputs)
    weights[:, :input_count] /= network.scaling.scale
    weights[:, -1] -= weights[:, :input_count] @ network.scaling.center
    return weights


def compute_hidden_activations(hidden_weights: Float64Array, inputs: Any) -> Float64Array:
    """Return the activations, indexed [unit, row], for unscaled `hidden_weights` and `inputs` indexed [input, row]."""
    return np.asarray(expit(hidden_weights[:, :-1] @ inputs + hidden_weights[:, -1:]))


def compute_output_preactivations(network: Network, inputs: Any) -> list[Float64Array]:
    """Return each output's preactivations, indexed [unit, row], for `inputs` indexed [input, row]."""
    standardized_inputs = np.vstack([network.scaling.standardize_inputs(inputs).T, np.ones(inputs.shape[1])])
    hidden_activations = expit(network.hidden_weights[0] @ standardized_inputs)
    activations = np.vstack([standardized_inputs[:-1], hidden_activations, standardized_inputs[-1]])
    return split_units_by_output(network, network.output_weights[0] @ activations)
