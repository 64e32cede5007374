"""CuPy. It refuses what the real one computes otherwise than NumPy: anything on float32, whose subnormals it flushes,
and the sums, quotients and remainders of float64.
"""

import ctypes
import operator
from functools import partial

import numpy as np

from tests.stand_in.device import device

__all__ = [
    *("amax", "amin", "arange", "argsort", "asarray", "asnumpy", "concatenate", "count_nonzero", "cuda", "cumsum"),
    *("copy", "dtype", "empty", "flatnonzero", "full", "ndarray", "searchsorted", "where", "zeros"),
    *("ceil", "copysign", "exp", "floor", "fmod", "isfinite", "isnan", "log", "log1p", "maximum", "minimum", "rint"),
    "sqrt",
]


dtype = np.dtype


def _wrap(memory):
    array = object.__new__(ndarray)
    array._memory = memory
    return array


def _new(values):
    return _wrap(device.upload(values))


def _numbers(value):
    if isinstance(value, int | float | np.integer):
        return value
    if not isinstance(value, ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    assert value.dtype != "float32", "CuPy must not compute on float32"
    return value._memory


def _integers(value):
    numbers = _numbers(value)
    assert np.result_type(numbers).kind != "f", "CuPy would not give NumPy's result for floats"
    return numbers


def _compute(function, operand, *arguments):
    with np.errstate(all="ignore"):
        return _new(function(*map(operand, arguments)))


def _elementwise(function, operand=_numbers):
    return lambda *arguments: _compute(function, operand, *arguments)


def _reflected(function):
    return lambda self, other: _compute(function, _numbers, other, self)


# Like CuPy's own, these have no signature.
ceil, copysign, exp, floor, fmod, isfinite, isnan, log, log1p, maximum, minimum, rint, sqrt = (
    partial(_compute, getattr(np, name), _numbers) for name in __all__[__all__.index("ceil") :]
)


def _implicit(self, *arguments, **options):
    raise TypeError("Implicit conversion to a NumPy array is not allowed.")


class ndarray:
    def __init__(self, shape, dtype, memptr):
        memory = memptr._memory
        assert shape * np.dtype(dtype).itemsize <= memory._size
        raw = (ctypes.c_uint8 * memory._size).from_address(memory._ptr)
        raw.owner = memory._owner
        self._memory = np.frombuffer(raw, dtype, shape)

    __array__ = __iter__ = __bool__ = _implicit
    __add__, __sub__, __mul__ = map(_elementwise, (operator.add, operator.sub, operator.mul))
    __ne__, __gt__, __ge__ = map(_elementwise, (operator.ne, operator.gt, operator.ge))
    __eq__, __lt__, __le__ = map(_elementwise, (operator.eq, operator.lt, operator.le))
    __and__, __or__, __xor__ = map(_elementwise, (operator.and_, operator.or_, operator.xor))
    __truediv__, __neg__, __abs__ = map(_elementwise, (operator.truediv, operator.neg, operator.abs))
    __radd__, __rsub__, __rmul__ = map(_reflected, (operator.add, operator.sub, operator.mul))
    __floordiv__, __mod__ = _elementwise(operator.floordiv, _integers), _elementwise(operator.mod, _integers)
    __lshift__, __rshift__ = map(_elementwise, (operator.lshift, operator.rshift))

    @property
    def dtype(self):
        return self._memory.dtype

    @property
    def nbytes(self):
        return self._memory.nbytes

    @property
    def size(self):
        return self._memory.size

    def __invert__(self):
        return _new(~_integers(self))

    def __len__(self):
        return len(self._memory)

    def __int__(self):
        device.to_host(self._memory.nbytes)
        return int(self._memory[()])

    def __getitem__(self, index):
        if isinstance(index, ndarray):
            return _new(self._memory[_integers(index)])
        assert isinstance(index, int | slice)
        return _wrap(self._memory[index, ...])

    def __setitem__(self, index, value):
        device.step()
        self._memory[_integers(index) if isinstance(index, ndarray) else index] = _numbers(value)

    def view(self, dtype):
        assert self._memory.ctypes.data % np.dtype(dtype).itemsize == 0, "misaligned"
        return _wrap(self._memory.view(dtype))

    def astype(self, dtype, copy=True):
        assert np.dtype(dtype) != "float32", "CuPy must not compute on float32"
        return self if not copy and self.dtype == dtype else _new(_integers(self).astype(dtype))

    def set(self, arr):
        assert isinstance(arr, np.ndarray) and (arr.dtype, arr.shape) == (self.dtype, self._memory.shape)
        device.to_device(arr.nbytes)
        self._memory[...] = arr

    def sum(self):
        return _new(_integers(self).sum())


class cuda:
    def set_allocator(allocator):
        device.allocator = allocator

    class UnownedMemory:
        def __init__(self, ptr, size, owner):
            assert ptr, "a null pointer needs a device id"
            self._ptr, self._size, self._owner = ptr, size, owner

    class MemoryPointer:
        def __init__(self, mem, offset):
            assert offset == 0
            self._memory = mem


def empty(shape, dtype):
    return _wrap(device.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape))


def zeros(shape, dtype):
    return _new(np.zeros(shape, dtype))


def full(shape, fill_value, dtype):
    return _new(np.full(shape, fill_value, dtype))


def arange(start, dtype):
    return _new(np.arange(start, dtype=dtype))


def asarray(a):
    assert isinstance(a, np.ndarray)
    device.to_device(a.nbytes)
    return _new(a)


def copy(a):
    return _new(a._memory)


def asnumpy(a):
    device.to_host(a._memory.nbytes)
    return a._memory.copy()


def argsort(a, kind=None):
    """Ties come out backwards, unless the caller has said that it depends on their order."""
    if kind == "stable":
        return _new(np.argsort(_integers(a), kind="stable"))
    return _new(len(a) - 1 - np.argsort(_integers(a)[::-1], kind="stable"))


def searchsorted(a, v, side="left"):
    return _new(np.searchsorted(_integers(a), _integers(v), side))


def where(condition, x, y):
    return _new(np.where(*map(_numbers, (condition, x, y))))


def flatnonzero(a):
    return _new(np.flatnonzero(_integers(a)))


def concatenate(tup):
    return _new(np.concatenate(list(map(_numbers, tup))))


def amin(a):
    return _new(_integers(a).min())


def amax(a):
    return _new(_integers(a).max())


def cumsum(a):
    return _new(np.cumsum(_integers(a)))


def count_nonzero(a):
    return _new(np.count_nonzero(_integers(a)))
