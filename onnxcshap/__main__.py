"""`python -m onnxcshap`."""

from onnxcshap.cli.main import program

raise SystemExit(program())
