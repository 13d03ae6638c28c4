"""The search between two runtimes in one ONNX graph: cut, probe, locate, diagnose and shrink."""
