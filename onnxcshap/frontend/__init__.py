"""From an ONNX file to the primitives of one example."""
