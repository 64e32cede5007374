"""How numba functions are compiled and cached."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event

# `_nrt=False`: kernels allocate nothing, and without reference counts an array costs nothing to pass on.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_NEWEST_KNOWN = 0, 68  # numba whose private cache methods have been tried


def scalar(function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
    """Compile a helper that kernels call, on any device."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS, **options)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper of an inner loop, and force it inline where the compiler would find it too long."""
    return scalar(function, forceinline=True)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a CPU loop that Python calls. It releases the GIL, and is compiled once per install."""
    # numba checks a cached kernel against its own file alone, and names the cache after the function.
    function.__qualname__ += f"_{source_digest()}"
    compiled = numba.njit(function, no_cfunc_wrapper=True, **_OPTIONS)
    if numba.config.DISABLE_JIT:
        return compiled
    with suppress(RuntimeError):  # no folder is writable
        if numba.version_info.short <= _NEWEST_KNOWN:
            compiled._cache = _QuickCache(function)
        else:
            compiled.enable_caching()
    return compiled


class _QuickCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache that loads a kernel without readying numba's compiler.

    Readying it takes a third of a second, and our kernels call none of it.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


@cache
def source_digest(*more: Path) -> str:
    """Digest every file whose code or constants a kernel in another file compiles in, and any more that are given."""
    here = Path(__file__).parent
    shared = ["jit.py", "chain.py", "digest.py", "histogram.py", "text_layout.py", "cpu/intrinsics.py"]
    shared += ["cpu/number_slots.py", "cpu/plain_rows.py"]
    files = [*(here / name for name in shared), *sorted((here / "scalars").glob("*.py")), *more]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Calls back when numba starts to compile one of our functions."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"].py_func.__module__.startswith("gpu_etl."):
            self._callback()

    def on_end(self, compiling: Any) -> None:
        pass


def on_compile(callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` whenever a kernel has to be compiled instead of loaded, until the result is called."""
    listener = _CompileListener(callback)
    event.register("numba:compile", listener)
    return lambda: event.unregister("numba:compile", listener)
