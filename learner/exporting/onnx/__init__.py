"""Export of a policy as an ONNX model. Start at `model.py`."""
