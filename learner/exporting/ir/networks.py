"""Translation of network policies to IR functions."""

from ...policies import DeepNetwork, Network
from ...policies.deep_network import RMS_EPSILON
from .builder import ProgramBuilder, add_gaussian_samples, emit_array, format_denormalization, format_number


def translate_network(policy: Network, builder: ProgramBuilder) -> str:
    input_count = len(policy.signature.inputs)
    hidden_count = policy.hidden_unit_count
    body = _emit_standardized_inputs(policy, builder, hidden_count)
    if hidden_count:
        description = "For each hidden unit: the input weights, then the bias."
        weights_table = builder.add_table("HIDDEN_WEIGHTS", description, policy.hidden_weights[0])
        preactivation = f"compute_weighted_sum({weights_table}[i], activations, {input_count})"
        body += [f"for i in range({hidden_count}):", f"    activations[{input_count} + i] = sigmoid({preactivation})"]
    body += _emit_output_layer(policy, builder, "the input weights, the hidden unit weights")
    description = "Evaluate a network of sigmoid units on the standardized inputs."
    return builder.add_function("evaluate_network", description, [*body, "return -1"])


def translate_deep_network(policy: DeepNetwork, builder: ProgramBuilder) -> str:
    width = policy.width
    body = _emit_standardized_inputs(policy, builder, max(width - len(policy.signature.inputs), 0))
    body.append(f"sums: DoubleArray = zeros({width})")
    activation_statements = {
        "normalized-relu": [f"apply_normalized_relu(sums, {width}, {format_number(RMS_EPSILON)}, activations)"],
        "relu": [f"for i in range({width}):", "    activations[i] = maximum(sums[i], 0.0)"],
        "tanh": [f"for i in range({width}):", "    activations[i] = 2.0 * sigmoid(2.0 * sums[i]) - 1.0"],
    }[policy.activation]
    for number, weights in enumerate(policy.hidden_layers, 1):
        description = f"For each unit of hidden layer {number}: the weights of the layer before, then the bias."
        weights_table = builder.add_table(f"LAYER_{number}_WEIGHTS", description, weights)
        body += [
            f"for i in range({width}):",
            f"    sums[i] = compute_weighted_sum({weights_table}[i], activations, {weights.shape[1] - 1})",
            *activation_statements,
        ]
    body += _emit_output_layer(policy.output_layer, builder, "the weights of the last hidden layer")
    description = f"Evaluate a network of {policy.activation} layers on the standardized inputs."
    return builder.add_function("evaluate_deep_network", description, [*body, "return -1"])


def _emit_standardized_inputs(policy: Network | DeepNetwork, builder: ProgramBuilder, spare_count: int) -> list[str]:
    """Return statements that declare the array `activations`, with the inputs and `spare_count` more elements."""
    input_names = policy.signature.inputs
    centers, scales, _ = policy.scaling
    builder.check_input_precision(centers, scales)
    builder.is_approximate = True
    add_gaussian_samples(builder, input_names, centers[:, None], scales)
    standardized_inputs = (
        f"standardize({builder.format_input(name)}, to_real({format_number(center)}), {format_number(scale)})"
        for name, center, scale in zip(input_names, centers, scales, strict=True)
    )
    return emit_array("activations", standardized_inputs, spare_count)


def _emit_output_layer(network: Network, builder: ProgramBuilder, weights_description: str) -> list[str]:
    """Return statements that set the outputs from the array `activations`."""
    description = f"For each output unit: {weights_description}, then the bias."
    weights_table = builder.add_table("OUTPUT_WEIGHTS", description, network.output_weights[0])
    unit_count, weight_count = network.output_weights.shape[1:]
    body = [
        f"preactivations: DoubleArray = zeros({unit_count})",
        f"for i in range({unit_count}):",
        f"    preactivations[i] = compute_weighted_sum({weights_table}[i], activations, {weight_count - 1})",
    ]
    unit_offset = 0
    for name, output in network.signature.outputs.items():
        if output.choices:
            choice_range = builder.format_choice_range(name, output)
            value = f"CHOICES[find_best_choice(preactivations, {unit_offset}, choice_mask, {choice_range})]"
        else:
            preactivation = f"preactivations[{unit_offset}]"
            fraction = f"clip({preactivation}, 0.0, 1.0)" if network.is_clipped else f"sigmoid({preactivation})"
            value = format_denormalization(builder, name, output, fraction)
        body.append(builder.format_output_assignment(name, value))
        unit_offset += len(output.choices) or 1
    return body
