"""What every layer uses: traces, samples, sides, tolerance and results. It knows neither ONNX nor PyTorch."""
