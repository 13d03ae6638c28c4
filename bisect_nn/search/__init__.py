"""What holds for any two sides: vary, pair, effect, rounding, stages and verdict. It knows no ONNX or PyTorch."""
