"""`onnxcshap.validate`: checks of an exported model, a file for each family."""
