"""One more back end: the forward pass and the multiplier graph, printed as standard ONNX."""
