"""Construction of an ONNX graph, whose tensors have a leading batch axis."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

type Tensor = str
"""The name of a tensor in the graph."""


def describe_tensor(name: str, dtype: Any, shape: list[int | str] | None, doc_string: str = "") -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, doc_string)


class GraphBuilder:
    """The nodes, inputs, outputs and constants of a graph under construction.

    Attributes:
        dtype: The element type of the model's numeric inputs and outputs.
        batch_shape: A tensor that holds the batch size. It must be set before `expand_to_batch` is called.
    """

    def __init__(self, dtype: type[np.floating[Any]]) -> None:
        self.dtype = dtype
        self.batch_shape: Tensor = ""
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._constants: dict[tuple[Any, ...], Tensor] = {}
        self._name_counter = count()

    def create_name(self, prefix: str) -> Tensor:
        return f"/turnlink/{prefix}_{next(self._name_counter)}"

    def add_input(self, value_info: onnx.ValueInfoProto, default: Any = None) -> Tensor:
        """Add a graph input. It is optional if it has a `default`."""
        self._inputs.append(value_info)
        if default is not None:
            self._initializers.append(numpy_helper.from_array(default, value_info.name))
        return value_info.name

    def add_output(self, name: str, value: Tensor, doc_string: str) -> None:
        """Add the graph output `name`: `value`, cast to `dtype` and broadcast to the batch."""
        self._nodes.append(helper.make_node("Expand", [self.add_cast(value, self.dtype), self.batch_shape], [name]))
        self._outputs.append(describe_tensor(name, self.dtype, ["batch"], doc_string))

    def add_node(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Apply `operator`, and return its result. An operand is a tensor, or a NumPy value that becomes a constant."""
        return self.add_multi_output_node(operator, 1, *operands, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *operands: Any, **attributes: Any
    ) -> list[Tensor]:
        outputs = [self.create_name(operator) for _ in range(output_count)]
        self._nodes.append(helper.make_node(operator, list(map(self._to_tensor, operands)), outputs, **attributes))
        return outputs

    def _to_tensor(self, operand: Any) -> Tensor:
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = self.create_name("constant")
            self._initializers.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def add_cast(self, value: Any, dtype: Any) -> Tensor:
        return self.add_node("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def select_value(self, condition: Any, true_value: Any, false_value: Any, dtype: Any) -> Tensor:
        """Return `true_value` where `condition` holds and otherwise `false_value`. Both have the element type `dtype`.

        onnxruntime's Where turns -0 into 0 in its first branch, so each value passes through a second branch.
        """
        is_false = self.add_node("Xor", condition, np.True_)  # onnxruntime would merge Not by swapping the branches
        true_factor = self.add_node("Where", is_false, dtype(1), true_value)
        return self.add_node("Mul", true_factor, self.add_node("Where", condition, dtype(1), false_value))

    def expand_to_batch(self, value: Any) -> Tensor:
        return self.add_node("Expand", value, self.batch_shape)

    def to_column(self, value: Any) -> Tensor:
        """Convert `value`, a scalar or one number per row, to the shape [batch, 1]."""
        return self.add_node("Unsqueeze", self.expand_to_batch(value), np.array([1], np.int64))

    def reduce_any(self, flags: Any, keepdims: bool) -> Tensor:
        """Return whether any of `flags` is true along the last axis."""
        total = self.add_node(
            "ReduceSum", self.add_cast(flags, np.float32), np.array([-1], np.int64), keepdims=int(keepdims)
        )
        return self.add_node("Greater", total, np.float32(0))

    @contextmanager
    def collect_nodes(self) -> Iterator[list[onnx.NodeProto]]:
        """Yield a list that receives the nodes added in the block, for use in a subgraph."""
        outer_nodes, self._nodes = self._nodes, []
        try:
            yield self._nodes
        finally:
            self._nodes = outer_nodes

    def build_graph(self, name: str) -> onnx.GraphProto:
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._initializers)
