"""Translation of each supported policy class to ONNX nodes that compute its outputs."""

from collections.abc import Callable, Mapping
from functools import partial, reduce, singledispatch
from typing import Any, NamedTuple

import numpy as np

from ....bridge.errors import TurnlinkError
from ....bridge.protocol.description import Parameter
from ...policies import DeepNetwork, Network, Policy, RuleList
from ...policies.deep_network import RMS_EPSILON
from ..ir.builder import ProgramBuilder, format_denormalization
from ..ir.rule_lists import list_required_choices, translate_condition, translate_rule_value
from .graph import GraphBuilder, Tensor
from .ir_translator import IrTranslator


class DecisionContext(NamedTuple):
    """The graph under construction, and the tensors that a decision reads.

    Attributes:
        graph: The graph that receives the nodes.
        builder: The source of IR code for the policy's inputs, conditions and values.
        inputs: Each input before its encoding, by name.
        masks: For each output with declared choices, whether each choice is allowed, indexed [row, choice].
    """

    graph: GraphBuilder
    builder: ProgramBuilder
    inputs: Mapping[str, Tensor]
    masks: Mapping[str, Tensor]

    def create_translator(self, dtype: Any) -> IrTranslator:
        return IrTranslator(self.graph, self.builder, self.inputs, dtype)


@singledispatch
def translate_decision(policy: Policy, context: DecisionContext) -> dict[str, Tensor]:
    """Add the nodes that evaluate `policy`, and return the tensor of each output, by name."""
    raise TurnlinkError(
        f"a {policy.kind} policy cannot be exported to ONNX; expected a network, a rule list or a constant. "
        "Run `turnlink extract` and export the rules, or export it as source code, as with --out policy.c"
    )


@translate_decision.register
def _translate_network(policy: Network, context: DecisionContext) -> dict[str, Tensor]:
    graph = context.graph
    translator = context.create_translator(graph.dtype)
    activations = _standardize_inputs(policy, context, translator)
    if policy.hidden_unit_count:
        hidden_units = graph.add_node("Sigmoid", _apply_linear_layer(graph, policy.hidden_weights[0], activations))
        activations = graph.add_node("Concat", activations, hidden_units, axis=1)
    return _apply_output_layer(policy, context, translator, activations)


@translate_decision.register
def _translate_deep_network(policy: DeepNetwork, context: DecisionContext) -> dict[str, Tensor]:
    graph = context.graph
    translator = context.create_translator(graph.dtype)
    activations = _standardize_inputs(policy, context, translator)
    apply_activation = _ACTIVATIONS[policy.activation]
    for weights in policy.hidden_layers:
        activations = apply_activation(graph, _apply_linear_layer(graph, weights, activations))
    return _apply_output_layer(policy.output_layer, context, translator, activations)


def _apply_normalized_relu(graph: GraphBuilder, sums: Tensor) -> Tensor:
    mean_square = graph.add_node("ReduceMean", graph.add_node("Mul", sums, sums), axes=[1])
    norm = graph.add_node("Sqrt", graph.add_node("Add", mean_square, np.float32(RMS_EPSILON)))
    return graph.add_node("Relu", graph.add_node("Div", sums, norm))


_ACTIVATIONS: dict[str, Callable[[GraphBuilder, Tensor], Tensor]] = {
    "normalized-relu": _apply_normalized_relu,
    "relu": lambda graph, sums: graph.add_node("Relu", sums),
    "tanh": lambda graph, sums: graph.add_node("Tanh", sums),
}


def _standardize_inputs(policy: Network | DeepNetwork, context: DecisionContext, translator: IrTranslator) -> Tensor:
    """Return the encoded and standardized inputs of `policy`, as float32, indexed [row, input]."""
    graph = context.graph
    if not policy.signature.inputs:
        return graph.add_node(
            "Slice",
            graph.to_column(np.float32(0)),
            np.array([0], np.int64),
            np.array([0], np.int64),
            np.array([1], np.int64),
        )
    inputs = (translator.translate_code(context.builder.format_input(name)) for name in policy.signature.inputs)
    matrix = graph.add_node("Concat", *map(graph.to_column, inputs), axis=1)
    center, scale = (values.astype(graph.dtype) for values in policy.scaling[:2])
    standardized = translator.translate_code("standardize(x, center, scale)", x=matrix, center=center, scale=scale)
    return graph.add_cast(standardized, np.float32)


def _apply_linear_layer(graph: GraphBuilder, weights: Any, activations: Tensor) -> Tensor:
    """Apply `weights`, which are indexed [unit, weight] and end with the bias, to `activations` ([row, input])."""
    return graph.add_node("Gemm", activations, weights[:, :-1], weights[:, -1], transB=1)


def _apply_output_layer(
    network: Network, context: DecisionContext, translator: IrTranslator, activations: Tensor
) -> dict[str, Tensor]:
    graph = context.graph
    preactivations = _apply_linear_layer(graph, network.output_weights[0], activations)
    outputs = {}
    unit_offset = 0
    for name, output in network.signature.outputs.items():
        unit_indices = unit_offset + np.arange(len(output.choices), dtype=np.int64) if output.choices else unit_offset
        logits = graph.add_node("Gather", preactivations, np.int64(unit_indices), axis=1)
        if output.choices:
            logits = graph.add_node("Where", context.masks[name], logits, np.float32(-np.inf))
            outputs[name] = _select_best_choice(graph, output, logits, graph.dtype)
        else:
            if network.is_clipped:
                fraction = graph.add_node("Clip", logits, np.float32(0), np.float32(1))
            else:
                fraction = graph.add_node("Sigmoid", logits)
            code = format_denormalization(context.builder, name, output, "fraction")
            outputs[name] = translator.translate_code(code, fraction=graph.add_cast(fraction, graph.dtype))
        unit_offset += len(output.choices) or 1
    return outputs


def _select_best_choice(graph: GraphBuilder, output: Parameter, scores: Tensor, dtype: Any) -> Tensor:
    """Return the choice of `output` with the highest of `scores` ([row, choice]). Ties resolve to the lowest index."""
    best_indices = graph.add_node("ArgMax", scores, axis=1, keepdims=0)
    return graph.add_node("Gather", np.array(output.choices, dtype), best_indices)


def _select_nearest_choice(graph: GraphBuilder, output: Parameter, value: Any, mask: Any = np.True_) -> Tensor:
    """Return the choice of `output` that is nearest to the float64 `value`, among those that `mask` allows."""
    differences = graph.add_node("Sub", np.array(output.choices, np.float64), graph.to_column(value))
    scores = graph.add_node("Neg", graph.add_node("Abs", differences))
    return _select_best_choice(graph, output, graph.add_node("Where", mask, scores, np.float64(-np.inf)), np.float64)


@translate_decision.register
def _translate_rule_list(policy: RuleList, context: DecisionContext) -> dict[str, Tensor]:
    graph, builder = context.graph, context.builder
    outputs = policy.signature.outputs
    translator = context.create_translator(np.float64)
    values: dict[str, Any] = {}
    for rule_index, rule in reversed(list(enumerate(policy.rules))):
        conditions = [translator.translate_code(translate_condition(builder, clause)) for clause in rule.conditions]
        conditions += [
            graph.add_node("Gather", context.masks[name], np.int64(outputs[name].choices.index(choice)), axis=1)
            for name, choice in list_required_choices(policy, rule_index)
            if name in context.masks
        ]
        is_match = reduce(partial(graph.add_node, "And"), conditions) if conditions else None
        for (name, output), rule_value in zip(outputs.items(), rule.values, strict=True):
            value = translator.translate_code(translate_rule_value(builder, output, rule_value))
            values[name] = value if is_match is None else graph.select_value(is_match, value, values[name], np.float64)
    for name, mask in context.masks.items():
        choice = _select_nearest_choice(graph, outputs[name], values[name])
        values[name] = _select_nearest_choice(graph, outputs[name], choice, mask)
    return values
