"""The CUDA back end: fused kernels and layers as CUDA C, compiled and launched through CuPy."""
