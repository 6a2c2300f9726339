"""Linear interpolation between policies, which produces new candidates without training."""

import numpy as np

from ..imitation.targets import encode_targets
from ..policies import Constant, DeepNetwork, Network, Policy
from ..policies.composite import CompositePolicy
from ..policies.network import Scaling

_LOGIT_EPSILON = 0.002  # keeps logits finite, because a sigmoid never reaches 0 or 1


def interpolate_policies(first_policy: Policy, second_policy: Policy, fraction: float) -> Policy | None:
    """Interpolate from `first_policy` (`fraction` 0) to `second_policy` (1). Return None if they are incompatible."""
    if isinstance(first_policy, Network) and isinstance(second_policy, Constant):
        return interpolate_policies(first_policy, _convert_to_network(second_policy, first_policy), fraction)
    if isinstance(first_policy, Constant) and isinstance(second_policy, Network):
        return interpolate_policies(second_policy, first_policy, 1 - fraction)
    if type(first_policy) is not type(second_policy) or first_policy.signature != second_policy.signature:
        return None
    if isinstance(first_policy, Constant) and isinstance(second_policy, Constant):
        return _interpolate_constants(first_policy, second_policy, fraction)
    if isinstance(first_policy, Network) and isinstance(second_policy, Network):
        return _interpolate_networks(first_policy, second_policy, fraction)
    if isinstance(first_policy, DeepNetwork) and isinstance(second_policy, DeepNetwork):
        return _interpolate_deep_networks(first_policy, second_policy, fraction)
    if (
        isinstance(first_policy, CompositePolicy)
        and isinstance(second_policy, CompositePolicy)
        and len(first_policy.policies) == len(second_policy.policies)
    ):
        pairs = zip(first_policy.policies, second_policy.policies, strict=True)
        interpolated = [interpolate_policies(*pair, fraction) for pair in pairs]
        nearest_policy = first_policy if fraction < 0.5 else second_policy
        if any(interpolated):
            fallback_pairs = zip(interpolated, nearest_policy.policies, strict=True)
            return nearest_policy.copy_with_policies([subpolicy or fallback for subpolicy, fallback in fallback_pairs])
    return None


def _interpolate_constants(first_policy: Constant, second_policy: Constant, fraction: float) -> Constant:
    """Interpolate the continuous outputs, and copy the categorical outputs from the policy nearer to `fraction`."""
    signature = first_policy.signature
    values = signature.at(
        (1 - fraction) * signature.to_fractions(first_policy.values)
        + fraction * signature.to_fractions(second_policy.values)
    )
    is_categorical = np.array([bool(output.choices) for output in signature.outputs.values()], bool)
    nearest_policy = first_policy if fraction < 0.5 else second_policy
    return Constant(
        signature,
        np.where(is_categorical | (first_policy.values[0] == second_policy.values[0]), nearest_policy.values, values),
    )


def _convert_to_network(constant_policy: Constant, template_network: Network) -> Policy:
    """Return a network with the shape of `template_network` that approximates `constant_policy`.

    Returns `constant_policy` unchanged if the two have different outputs.
    """
    if constant_policy.signature.outputs != template_network.signature.outputs:
        return constant_policy
    activations = encode_targets(template_network.signature, constant_policy.values.T)[0].clip(
        _LOGIT_EPSILON, 1 - _LOGIT_EPSILON
    )
    output_weights = np.zeros_like(template_network.output_weights)
    output_weights[0, :, -1] = np.log(activations / (1 - activations))
    return Network(
        template_network.signature, template_network.scaling, template_network.hidden_weights, output_weights
    )


def _interpolate_networks(first_policy: Network, second_policy: Network, fraction: float) -> Network | None:
    if first_policy.hidden_unit_count != second_policy.hidden_unit_count:
        return None
    vectors = (1 - fraction) * first_policy.weight_vectors + fraction * _convert_input_scaling(
        second_policy, first_policy.scaling
    ).weight_vectors
    return Network.from_vectors(first_policy.signature, first_policy.scaling, first_policy.hidden_unit_count, vectors)


def _interpolate_deep_networks(first_policy: DeepNetwork, second_policy: DeepNetwork, fraction: float) -> Policy | None:
    """Interpolate all arrays, which is meaningful for two stages of the same training run."""
    first_arrays, second_arrays = (
        [*policy.scaling, *policy.hidden_layers, policy.output_layer.output_weights]
        for policy in (first_policy, second_policy)
    )
    variant = first_policy.activation, first_policy.is_clipped
    has_same_shapes = list(map(np.shape, first_arrays)) == list(map(np.shape, second_arrays))
    if not has_same_shapes or variant != (second_policy.activation, second_policy.is_clipped):
        return None
    center, scale, input_ranges, *hidden_layers, output_weights = (
        (1 - fraction) * first + fraction * second for first, second in zip(first_arrays, second_arrays, strict=True)
    )
    scaling = Scaling(center, scale, input_ranges)
    return DeepNetwork(first_policy.signature, scaling, hidden_layers, output_weights, *variant)


def _convert_input_scaling(network: Network, scaling: Scaling) -> Network:
    """Return a network that is equivalent to `network` but uses the input scaling `scaling`."""
    old_scaling = network.scaling
    input_count = len(scaling.center)
    layers = [network.hidden_weights.astype(np.float64), network.output_weights.astype(np.float64)]
    for layer in layers:
        shift = (scaling.center - old_scaling.center) / old_scaling.scale
        layer[:, :, -1] += (layer[:, :, :input_count] * shift).sum(axis=2)
        layer[:, :, :input_count] *= scaling.scale / old_scaling.scale
    return Network(network.signature, scaling, layers[0], layers[1])
