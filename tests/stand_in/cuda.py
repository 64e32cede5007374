"""numba-cuda. Kernels are compiled for the CPU with bounds checks, and three threads run in turn, the last first.

In a process with NUMBA_ENABLE_CUDASIM=1, numba's own simulator runs them instead.
"""

import os
import threading
from functools import wraps
from pathlib import Path
from types import FunctionType, ModuleType

import numba
import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic

from gpu_etl.engines.jit import source_digest
from tests.stand_in.cupy import ndarray
from tests.stand_in.device import device

THREADS = 3
launched = {}  # for each kernel's module and name, host arguments of the types that it was launched with

_thread = np.zeros(1, np.int64)
_THREAD_SYMBOL = "stand_in_thread"
_lock = threading.Lock()


def _host_arguments(function, arguments):
    device.step()
    device.launches += 1
    assert all(isinstance(a, ndarray | int | np.integer) for a in arguments), "a host array would be copied to and fro"
    host = [a._memory if isinstance(a, ndarray) else a for a in arguments]
    first = launched.setdefault((function.__module__, function.__name__), [_example(a) for a in host])
    assert list(map(numba.typeof, host)) == list(map(numba.typeof, first)), "each kernel must compile only once"
    return host


def _example(argument):
    return np.zeros((2,) * argument.ndim, argument.dtype) if isinstance(argument, np.ndarray) else argument


class _Launcher:
    def __init__(self, function, run):
        self._function, self._run = function, run

    def enable_caching(self):
        """Do nothing: the stand-in keeps its kernels by itself, under names that no real kernel has."""

    def __getitem__(self, grid):
        return lambda *arguments: self._run(_host_arguments(self._function, arguments))


@intrinsic
def _thread_number(context):
    """Read `_thread` by its symbol. A kernel that held its address could not be loaded by another process."""

    def read(context, builder, signature, arguments):
        known = builder.module.globals.get(_THREAD_SYMBOL)
        return builder.load(known or ir.GlobalVariable(builder.module, ir.IntType(64), _THREAD_SYMBOL))

    return numba.int64(), read


def _cached(function):
    """Compile a kernel for the CPU at its first call, and keep it on disk until its source or this file changes."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__qualname__ = f"{function.__qualname__}_stand_in_{source_digest(Path(__file__))}"
    return numba.njit(copy, boundscheck=True, cache=True, no_cfunc_wrapper=True)


def _compiled():
    cuda, atomic = ModuleType("cuda"), ModuleType("atomic")
    # This is not done on import, because the search for doctests imports a second copy of this file.
    binding.add_symbol(_THREAD_SYMBOL, _thread.ctypes.data)

    def jit(function):
        compiled = _cached(function)

        def run(arguments):
            with _lock:
                for _thread[0] in reversed(range(THREADS)):
                    compiled(*arguments)

        return _Launcher(function, run)

    def add(array, index, value):
        array[index] += value

    def minimum(array, index, value):
        array[index] = min(array[index], value)

    def grid(dimensions):
        return _thread_number()

    def gridsize(dimensions):
        return THREADS

    atomic.add, atomic.min = numba.njit(add, boundscheck=True), numba.njit(minimum, boundscheck=True)
    cuda.jit, cuda.atomic = jit, atomic
    cuda.grid, cuda.gridsize = numba.njit(grid), numba.njit(gridsize)
    return cuda


def _simulated():
    """The simulator runs a kernel as Python, so the compiled helpers that it calls need an entry from Python."""
    from numba import cuda as simulator

    def callable_from_python(helper):
        compiled = numba.njit(helper.py_func, error_model="numpy")

        @wraps(helper.py_func)
        def call(*arguments):
            return compiled(*(a._item._ary if hasattr(a, "_item") else a for a in arguments))

        return call

    def adapted(value):
        if isinstance(value, ModuleType) and value.__name__.startswith("gpu_etl."):
            copy = ModuleType(value.__name__)
            vars(copy).update({k: v if isinstance(v, ModuleType) else adapted(v) for k, v in vars(value).items()})
            return copy
        return callable_from_python(value) if hasattr(value, "py_func") else value

    def jit(function):
        kernels = []

        def run(arguments):
            if not kernels:
                names = {name: adapted(value) for name, value in function.__globals__.items()} | {"cuda": simulator}
                kernels.append(simulator.jit(type(function)(function.__code__, names)))
            kernels[0][2, 3](*arguments)

        return _Launcher(function, run)

    cuda = ModuleType("cuda")
    cuda.jit = jit
    return cuda


def module():
    return _simulated() if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1" else _compiled()
