"""A detector as one ONNX file. Needs the `onnx` extra."""
