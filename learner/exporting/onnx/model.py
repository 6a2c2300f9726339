"""The interface of an exported ONNX model: its named inputs and outputs, masks, history and metadata."""

import json
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from onnx import helper

from ....bridge.errors import TurnlinkError
from ....bridge.protocol.field_documentation import FieldDocumentation
from ...policies import DeepNetwork, Network, Policy, Signature
from ...policies.input_encoding import EncodedInput
from ..ir.builder import ProgramBuilder, find_default_choice_index
from ..ir.program import LaggedInput, PolicyProgram
from .decisions import DecisionContext, translate_decision
from .graph import GraphBuilder, Tensor, describe_tensor

# These are older than the latest versions, because runtimes reject a model with a version that they do not know.
_OPSET_VERSION = 17
_IR_VERSION = 8


def build_model(program: PolicyProgram, meanings: Mapping[str, FieldDocumentation]) -> bytes:
    """Return the serialized ONNX model of `program`, with `meanings` as metadata (see `to_onnx`)."""
    policy, signature, is_float32 = program.policy, program.signature, program.builder.is_float32
    graph = GraphBuilder(np.float32 if is_float32 else np.float64)
    lagged_inputs = program.lagged_inputs
    input_names = list(dict.fromkeys([*signature.inputs, *(lag.name for lag in lagged_inputs)]))
    input_entries = _describe_inputs(policy, input_names, meanings)
    output_entries = _describe_outputs(signature, meanings)
    inputs = {
        name: graph.add_input(describe_tensor(name, graph.dtype, ["batch"], json.dumps(entry)))
        for name, entry in input_entries.items()
    }
    if inputs:
        graph.batch_shape = graph.add_node("Shape", input_names[0])
    else:
        graph.batch_shape = graph.add_input(describe_tensor("batch_size", np.int64, [1]), np.array([1], np.int64))
    inputs = _initialize_history(graph, signature, lagged_inputs, inputs)
    masks = {name: _add_mask(graph, signature, name) for name in program.declared_choices}
    builder = ProgramBuilder(policy.signature, is_float32)
    outputs = translate_decision(policy, DecisionContext(graph, builder, inputs, masks))
    for name, entry in output_entries.items():
        graph.add_output(f"next.{name}" if name in inputs else name, outputs[name], json.dumps(entry))
    for name, source_name in lagged_inputs:
        graph.add_output(f"next.{name}", (inputs | outputs)[source_name], f"The input {name} of the next decision.")
    model = helper.make_model(
        graph.build_graph("policy"),
        opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
        ir_version=_IR_VERSION,
        producer_name="turnlink",
        producer_version=version("turnlink"),
    )
    name_counts = Counter(value.name for value in (*model.graph.input, *model.graph.output))
    if duplicate_names := [name for name, name_count in name_counts.items() if name_count > 1]:
        raise TurnlinkError(f"cannot export to ONNX: two inputs or outputs would have the name {duplicate_names[0]!r}")
    metadata = {
        "view": signature.view,
        "decide_every": signature.decide_every or 1,
        "squads": signature.squads,
        "inputs": input_entries,
        "outputs": output_entries,
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return bytes(model.SerializeToString())


def _describe_inputs(
    policy: Policy, input_names: list[str], meanings: Mapping[str, FieldDocumentation]
) -> dict[str, dict[str, Any]]:
    """Return the metadata of each of `input_names`: its documentation, and a network's range during training."""
    entries = {name: meanings.get(name, FieldDocumentation()).to_dict() for name in input_names}
    if isinstance(policy, Network | DeepNetwork):
        source_inputs = map(EncodedInput.from_name, policy.signature.inputs)
        for source_input, input_range in zip(source_inputs, policy.scaling.input_ranges.tolist(), strict=True):
            if not source_input.is_indicator:
                entries[source_input.source_name]["training_range"] = input_range
    return entries


def _describe_outputs(signature: Signature, meanings: Mapping[str, FieldDocumentation]) -> dict[str, dict[str, Any]]:
    """Return the metadata of each output: its documentation, and its declaration if that is known."""
    entries = {}
    for name, output in signature.outputs.items():
        entries[name] = (meanings.get(f"parameters.{name}") or meanings.get(name, FieldDocumentation())).to_dict()
        if name not in signature.inferred_outputs:
            entries[name] |= output.to_dict()
        elif output.choices:
            entries[name]["choices"] = output.choices
    return entries


def _initialize_history(
    graph: GraphBuilder, signature: Signature, lagged_inputs: list[LaggedInput], inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return `inputs` with the initial value of each lagged input in the rows that `episode.start` flags."""
    if not lagged_inputs:
        return inputs
    doc_string = "Whether this is the agent's first decision, at which the previous_ inputs are ignored."
    is_start = graph.add_input(describe_tensor("episode.start", bool, ["start_batch"], doc_string), np.zeros(1, bool))
    inputs = dict(inputs)
    for name, source_name in lagged_inputs:
        output = signature.outputs.get(source_name)
        initial_value = graph.dtype(output.default) if output else inputs[source_name]
        inputs[name] = graph.select_value(is_start, initial_value, inputs[name], graph.dtype)
    return inputs


def _add_mask(graph: GraphBuilder, signature: Signature, output_name: str) -> Tensor:
    """Add the optional mask input of `output_name`, and return it with the default choice allowed in empty rows."""
    output = signature.outputs[output_name]
    choice_count = len(output.choices)
    doc_string = f"Whether each of the choices {list(output.choices)} is allowed."
    value_info = describe_tensor(f"allowed.{output_name}", bool, [f"{output_name}_batch", choice_count], doc_string)
    mask = graph.add_input(value_info, np.ones((1, choice_count), bool))
    is_empty = graph.add_node("Not", graph.reduce_any(mask, keepdims=True))
    is_default = np.arange(choice_count) == find_default_choice_index(output)
    return graph.add_node("Or", mask, graph.add_node("And", is_empty, is_default))
