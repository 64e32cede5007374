"""Arrays that hold no values: each is the result of one ONNX operator on others, and has NumPy's operators."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

INPUT = "Input"  # in place of an operator, with the attribute `name`
CONSTANT = "Constant"  # with the attribute `value`: a NumPy array, or an Arrow array of strings


class NotExportable(Exception):
    """Some work has no ONNX form. The message says why, in words that can follow "because"."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """The first result of the ONNX operator `op`. It is a single number if its rank is 0, and usually a column."""

    op: str
    inputs: tuple["Tensor", ...]
    dtype: str  # as NumPy names it, or "string"
    rank: int = 1
    attributes: Mapping[str, Any] = field(default_factory=dict)
    uniform: bool | None = None  # of booleans: the value that all are known to have, which saves operators
    bits_of: "Tensor | None" = None  # of int64: the floats whose bits they are

    __array_ufunc__ = None  # NumPy then leaves `array + tensor` to us
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise NotExportable("it branches on the data")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotExportable("it needs the data in NumPy")

    @property
    def size(self) -> "Tensor":
        return Tensor("Size", (self,), "int64", rank=0)

    def astype(self, dtype: str) -> "Tensor":
        return self if dtype == self.dtype else Tensor("Cast", (self,), dtype, self.rank, {"to": np.dtype(dtype)})

    def view(self, dtype: str) -> "Tensor":
        """Give the same bits as another type of 64 bits."""
        if dtype != "float64":
            return self.astype(dtype)  # between int64 and uint64, a cast keeps the bits
        if self.bits_of is None:
            raise NotExportable("it makes floats from their bits")
        return self.bits_of

    def __getitem__(self, index: Any) -> "Tensor":
        if isinstance(index, slice):
            start = 0 if index.start is None else index.start
            stop = 2**63 - 1 if index.stop is None else index.stop
            return Tensor("Slice", (self, as_shape(start), as_shape(stop)), self.dtype)
        offsets = tensor(index, "int64")
        return Tensor("Gather", (self, offsets), self.dtype, offsets.rank, uniform=self.uniform)

    def __neg__(self) -> "Tensor":
        return elementwise("Neg", self)

    def __abs__(self) -> "Tensor":
        return elementwise("Abs", self)

    def __add__(self, other: Any) -> "Tensor":
        return elementwise("Add", self, other)

    def __sub__(self, other: Any) -> "Tensor":
        return elementwise("Sub", self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return elementwise("Sub", other, self)

    def __mul__(self, other: Any) -> "Tensor":
        return elementwise("Mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Tensor":
        if self._is_all_ones():  # ONNX Runtime would rewrite (1 / x) * y as y / x, which rounds otherwise
            return elementwise("Reciprocal", other)
        return elementwise("Div", self, other)

    def _is_all_ones(self) -> bool:
        if self.op in ("Cast", "Expand"):
            return self.inputs[0]._is_all_ones()
        return self.op == CONSTANT and self.rank == 0 and self.attributes["value"] == 1

    def __mod__(self, other: Any) -> "Tensor":
        """Give Python's remainder of integers, and 0 for a divisor of 0."""
        return elementwise("Mod", self, _safe_divisor(other))

    def __floordiv__(self, other: Any) -> "Tensor":
        """Give Python's quotient of integers. For a divisor of 0 it is arbitrary."""
        divisor = _safe_divisor(other)
        towards_zero = elementwise("Div", self, divisor)
        was_rounded_up = (self % divisor != 0) & ((self < 0) != (divisor < 0))
        return where(other == -1, -self, where(was_rounded_up, towards_zero - 1, towards_zero))

    def __lshift__(self, bits: int) -> "Tensor":
        return self * (1 << bits)

    def __rshift__(self, bits: int) -> "Tensor":
        return elementwise("Div", self & -(1 << bits), 1 << bits)  # ONNX shifts no signed integers

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return elementwise("Equal", self, other, dtype="bool")

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return ~(self == other)

    def __lt__(self, other: Any) -> "Tensor":
        return elementwise("Less", self, other, dtype="bool")

    def __le__(self, other: Any) -> "Tensor":
        return elementwise("LessOrEqual", self, other, dtype="bool")

    def __gt__(self, other: Any) -> "Tensor":
        return elementwise("Greater", self, other, dtype="bool")

    def __ge__(self, other: Any) -> "Tensor":
        return elementwise("GreaterOrEqual", self, other, dtype="bool")

    def __invert__(self) -> "Tensor":
        if self.op == "Not":
            return self.inputs[0]
        return replace(elementwise("Not", self), uniform=None if self.uniform is None else not self.uniform)

    def __and__(self, other: Any) -> "Tensor":
        return _logic("And", self, other, deciding=False)

    def __or__(self, other: Any) -> "Tensor":
        return _logic("Or", self, other, deciding=True)

    def __xor__(self, other: Any) -> "Tensor":
        return elementwise("BitwiseXor", self, other)


def tensor(value: Any, dtype: str | None = None) -> Tensor:
    """Give a tensor as it is, and make a constant of a number, a string or an array."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, str):
        return Tensor(CONSTANT, (), "string", 0, {"value": pa.array([value])})
    if isinstance(value, pa.Array):
        return Tensor(CONSTANT, (), "string", 1, {"value": value})
    array = np.asarray(value, dtype)
    return Tensor(CONSTANT, (), array.dtype.name, array.ndim, {"value": array})


def _alike(*operands: Any) -> tuple[Tensor, ...]:
    """Make tensors of some operands. As in NumPy, a plain number takes the type of a tensor beside it."""
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Tensor)), None)
    return tuple(tensor(operand, dtype) for operand in operands)


def elementwise(op: str, *operands: Any, dtype: str | None = None, **attributes: Any) -> Tensor:
    """Apply an operator to operands of one type, which is the result's too unless `dtype` is given."""
    inputs = _alike(*operands)
    return Tensor(op, inputs, dtype or inputs[0].dtype, max(operand.rank for operand in inputs), attributes)


def where(mask: Any, chosen: Any, other: Any) -> Tensor:
    """Give `chosen` where the mask is true, and `other` elsewhere."""
    chosen, other = _alike(chosen, other)
    if not isinstance(mask, Tensor):
        return chosen if mask else other
    if mask.uniform is not None:
        taken = chosen if mask.uniform else other
        if taken.rank == mask.rank:
            return taken
    if chosen.dtype == "bool":  # ONNX Runtime has no Where for booleans
        return (mask & chosen) | (~mask & other)
    return Tensor("Where", (mask, chosen, other), chosen.dtype, max(mask.rank, chosen.rank, other.rank))


def as_shape(length: Any) -> Tensor:
    """Give one number as an array of one, which is how ONNX takes a shape or a slice's bound."""
    if not isinstance(length, Tensor):
        return tensor([length], "int64")
    return Tensor("Reshape", (length, tensor([1], "int64")), "int64")


def _logic(op: str, left: Tensor, right: Any, deciding: bool) -> Tensor:
    """Apply And or Or, to booleans or to the bits of integers. An operand of `deciding` settles the result."""
    if left.dtype != "bool":
        return elementwise(f"Bitwise{op}", left, right)
    right = tensor(right, "bool")
    if left.rank == right.rank:
        for known, other in (left, right), (right, left):
            if known.uniform is not None:
                return known if known.uniform == deciding else other
    return elementwise(op, left, right)


def _safe_divisor(divisor: Any) -> Any:
    """Put 1 in the place of the integers that a processor may trap on dividing by: 0, and a signed -1."""
    if not isinstance(divisor, Tensor):
        return 1 if divisor in (0, -1) else divisor
    words = divisor.view("int64")
    traps = words == 0
    if divisor.dtype == "int64":
        traps |= words == -1
    return where(traps, 1, words).view(divisor.dtype)
