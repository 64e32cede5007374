"""The CPU engine: numba kernels over Arrow buffers. Buffers are little-endian."""
