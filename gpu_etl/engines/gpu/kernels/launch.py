"""How CUDA kernels are defined and launched. No other file imports numba-cuda."""

from collections.abc import Callable
from typing import Any

from numba import cuda

__all__ = ["Kernel", "cuda"]

# Every kernel strides over its rows, so one shape of grid serves any number of them.
GRID = 1024, 256


class Kernel:
    """Compiled at its first launch. Launches go to the default stream, in order with CuPy's and cuDF's work."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._compiled = cuda.jit(function)

    def __call__(self, *arguments: Any) -> None:
        self._compiled[GRID](*arguments)
