"""The primitives of one example's computation. Nothing here imports the rest of onnxcshap."""
