"""How CUDA kernels are defined, cached and launched. No other file imports numba-cuda."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import cuda

from gpu_etl.engines.jit import source_digest

__all__ = ["Kernel", "cuda"]

# Every kernel strides over its rows, so one shape of grid serves any number of them.
GRID = 1024, 256

_KERNEL_FILES = tuple(sorted(Path(__file__).parent.glob("*.py")))


class Kernel:
    """A function that is compiled at its first launch, and kept on disk for each kind of card.

    Launches go to the default stream, in order with CuPy's and cuDF's work.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        # numba checks a cached kernel against its own file alone, and names the cache after the function.
        function.__qualname__ += f"_{source_digest(*_KERNEL_FILES)}"
        self.function = function
        self.dispatcher = cuda.jit(function)
        with suppress(RuntimeError):  # no folder is writable
            self.dispatcher.enable_caching()

    def __call__(self, *arguments: Any) -> None:
        self.dispatcher[GRID](*arguments)
