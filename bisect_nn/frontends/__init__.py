"""Ways to start from a framework's own model, before there is an ONNX file."""
