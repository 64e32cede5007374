"""The CUDA kernels and their launches. They need CuPy and numba-cuda, and nothing of RAPIDS."""
