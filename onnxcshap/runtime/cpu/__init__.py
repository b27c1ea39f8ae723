"""The CPU back end: kernels printed as LLVM IR, with explicit vectors."""
