"""`python -m onnxcshap`."""

from onnxcshap.cli.main import main

raise SystemExit(main())
