"""The fused kernel: a number column's whole chain of steps, a thread for each value."""

from collections.abc import Sequence
from dataclasses import replace

import cupy as cp
import numpy as np
from numba import float64, int32, int64

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines import chain
from gpu_etl.engines.gpu.columns import Array, FlatColumn, from_words, nothing
from gpu_etl.engines.gpu.kernels import NeedsHost
from gpu_etl.engines.gpu.kernels.launch import Kernel, cuda
from gpu_etl.engines.jit import scalar
from gpu_etl.engines.scalars import arithmetic as math
from gpu_etl.engines.steps import Cast, Step, dtype_after


def run_steps(column: FlatColumn, steps: Sequence[Step]) -> tuple[FlatColumn, list[int]]:
    """Run steps that go from numbers to numbers. Gives the result and each step's count; a fault raises NeedsHost."""
    program = chain.encode(column.dtype, steps)
    after = dtype_after(column.dtype, steps)
    counts = [0] * len(steps)
    codes = program.ints[:, 0].tolist()
    if not codes and after == column.dtype:
        return column, counts
    nullable = len(column.valid) > 0
    for code in codes:
        nullable = code == chain.FINITE_OR_NULL or (nullable and code not in (chain.FILL_INT, chain.FILL_FLOAT))
    source = chain.layout(column.dtype)
    target = chain.layout(after)
    rows = len(column)
    data = column.values if column.dtype in chain.LAYOUT_TYPES else words(column)
    out = cp.empty(rows, "int32" if target in (chain.INT32, chain.FLOAT32) else "int64")
    valid = cp.empty(rows * nullable, "uint8")
    tallies = cp.zeros(len(codes), "int64")
    instructions = cp.asarray(np.hstack([program.ints, program.floats.view(np.int64)]))  # one copy to the device
    _run(rows, *_by_width(data), source, column.valid, instructions, *_by_width(out), target, valid, tallies)
    if max(codes, default=0) >= chain.FINITE_OR_NULL:  # only these count anything, so others need not wait
        for code, step, tally in zip(codes, program.steps, cp.asnumpy(tallies).tolist(), strict=True):
            if tally and code >= chain.REQUIRE_FINITE:
                raise NeedsHost
            counts[step] += tally
    return from_words(out, after, valid), counts


def words(column: FlatColumn) -> Array:
    """Give each value as an int64: an integer widened (a uint64 as its bits), a float as its float64's bits."""
    if column.dtype == "float32":
        column = run_steps(column.without_validity(), [Cast("float64")])[0]
    return column.values.view("int64") if column.values.dtype.itemsize == 8 else column.values.astype("int64")


def as_keys(column: FlatColumn) -> FlatColumn:
    """Give the column with bits that are equal exactly when the values are, by making -0.0 into 0.0."""
    if column.dtype not in FLOATS:
        return column
    bits = column.values
    negative_zero = np.iinfo(bits.dtype).min
    return replace(column, values=bits * (bits != negative_zero))


def _by_width(bits: Array) -> tuple[Array, Array]:
    """Give an array as a kernel's pair of int32 and int64 arguments, of which the other is empty.

    Columns travel as integers of their width, so that one compiled kernel serves every type.
    """
    return (bits, nothing("int64")) if bits.dtype.itemsize == 4 else (nothing("int32"), bits)


@scalar
def _load(narrow: Array, wide: Array, layout: int, row: int) -> tuple[int, float]:
    """Read one value into both registers, as an integer and as a float. Its layout says which of them is right."""
    if layout == chain.INT32 or layout == chain.FLOAT32:
        return int64(narrow[row]), float64(np.int32(narrow[row]).view(np.float32))
    return wide[row], np.int64(wide[row]).view(np.float64)


@scalar
def _store(narrow: Array, wide: Array, layout: int, row: int, whole: int, real: float) -> None:
    """Write one row's `whole` or `real` to the array of 32-bit or of 64-bit words. A float is stored as its bits."""
    if layout == chain.INT32:
        narrow[row] = int32(whole)
    elif layout == chain.INT64:
        wide[row] = whole
    elif layout == chain.FLOAT32:
        narrow[row] = np.float32(real).view(np.int32)
    else:
        wide[row] = np.float64(real).view(np.int64)


@scalar
def _instruction(codes: Array, k: int, whole: int, real: float, present: bool) -> tuple[int, float, bool, bool]:
    """Run instruction `k` on one value. Gives both registers, its validity, and whether it was counted or refused."""
    code = codes[k, 0]
    a = codes[k, 1]
    b = codes[k, 2]
    flip = codes[k, 3]
    x, y = np.int64(codes[k, 4]).view(np.float64), np.int64(codes[k, 5]).view(np.float64)
    if not present:
        return a, x, code == chain.FILL_INT or code == chain.FILL_FLOAT, False
    if code == chain.CLAMP_INT:
        whole = math.clamp_int(whole, a, b, flip)
    elif code == chain.CLAMP_FLOAT:
        real = math.clamp_float(real, x, y)
    elif code == chain.TO_FLOAT:
        real = math.to_float(whole, flip)
    elif code == chain.DISTANCE:
        real = math.distance(whole, a, flip)
    elif code == chain.TO_INT:
        whole = math.to_int(real, flip)
    elif code == chain.LOG:
        real = math.log(real, x)
    elif code == chain.SCALE:
        real = math.scale(real, x, y)
    elif code == chain.ROUND:
        real = math.round_to_float32(real)
    elif code >= chain.REQUIRE_FINITE:
        return whole, real, True, not math.holds(code, whole, real, a, b, flip, x, y)
    elif code >= chain.FINITE_OR_NULL and not math.is_finite(real):
        return whole, real, code == chain.COUNT_NONFINITE, True
    return whole, real, True, False


@Kernel
def _run(
    rows: int,
    narrow: Array,
    wide: Array,
    source: int,
    valid: Array,
    codes: Array,
    narrow_out: Array,
    wide_out: Array,
    target: int,
    valid_out: Array,
    tallies: Array,
) -> None:
    """Run a chain over every row, and count in `tallies` the values that each instruction counts or refuses.

    A row of `codes` is an instruction's four integers and then the bits of its two floats. `valid` and `valid_out` are
    empty where there can be no nulls.
    """
    for row in range(cuda.grid(1), rows, cuda.gridsize(1)):
        whole, real = _load(narrow, wide, source, row)
        present = len(valid) == 0 or valid[row] != 0
        for k in range(len(tallies)):
            whole, real, present, counted = _instruction(codes, k, whole, real, present)
            if counted:
                cuda.atomic.add(tallies, k, 1)
        _store(narrow_out, wide_out, target, row, whole, real)
        if len(valid_out):
            valid_out[row] = present
