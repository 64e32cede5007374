"""The CUDA kernels and their launches."""


class NeedsHost(Exception):
    """The device cannot give this result, or found a fault that the host will find again and describe."""
