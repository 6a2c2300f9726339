"""Execution of exported ONNX models."""

import json

import numpy as np
import onnx
import pytest


def run_model(model, inputs):
    """Validate the serialized `model`, run it with onnxruntime, and return its outputs by name.

    Each of `inputs` is cast to the element type that the model declares.
    """
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for this Python")
    onnx.checker.check_model(model, full_check=True)
    dtypes = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        for value in onnx.load_from_string(model).graph.input
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    outputs = session.run(None, {name: np.asarray(values, dtypes[name]) for name, values in inputs.items()})
    return {value.name: values for value, values in zip(session.get_outputs(), outputs, strict=True)}


def read_metadata(model):
    return {entry.key: json.loads(entry.value) for entry in onnx.load_from_string(model).metadata_props}
