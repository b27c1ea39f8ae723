"""The CUDA back end: the same kernels printed as CUDA C, and cuBLAS, through CuPy."""
