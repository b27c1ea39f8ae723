"""The lowering of each ONNX operator, a file for each family."""
