"""The fused kernel: a number column's whole chain of steps, in one pass over memory."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpu_etl.engines import chain
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.chain import FLOAT32, INT32, INT64
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.intrinsics import wide_vectors
from gpu_etl.engines.jit import kernel, scalar
from gpu_etl.engines.scalars import arithmetic as math
from gpu_etl.engines.steps import Step, StepFault

# Values go through the chain a block at a time: the block stays in the first-level cache, and each step is a
# plain loop that the compiler vectorizes.
BLOCK = 1024


def run_steps(array: pa.Array, dtype: str, steps: Sequence[Step]) -> tuple[pa.Array, list[int]]:
    """Run steps that go from numbers to numbers. Gives the result and each step's count, or raises StepFault."""
    program = chain.encode(dtype, steps)
    rows = len(array)
    after = program.dtype
    counts = [0] * len(steps)
    if not program.steps and after == dtype:
        return array, counts
    source = chain.layout(dtype)
    target = chain.layout(after)
    data = buffers.words(array) if source == INT64 else buffers.values(array)
    valid = np.array(buffers.validity(array)) if array.null_count else np.ones(rows, np.uint8)
    out = buffers.allocate(rows, chain.LAYOUT_TYPES[target])
    tallies = np.zeros(len(program.steps), np.int64)
    registers = np.zeros(BLOCK, np.int64), np.zeros(BLOCK, np.float64)
    raw = data.view(np.uint8)
    raw_out = out.view(np.uint8)
    row, failed = _run(raw, source, raw_out, target, valid, program.ints, program.floats, tallies, *registers)
    if row >= 0:
        raise StepFault(program.steps[failed], row, array[row].as_py())
    for step, tally in zip(program.steps, tallies.tolist(), strict=True):
        counts[step] += tally
    return buffers.to_array(out, arrow_type(after), valid), counts


@scalar
def _copy(source: Array, target: Array) -> None:
    """Copy numbers into the start of `target`, converting them to its type."""
    wide_vectors()
    for i in range(len(source)):
        target[i] = source[i]


@scalar
def _change(code: int, ints: Array, reals: Array, valid: Array, a: int, b: int, flip: int, x: float, y: float) -> int:
    """Run one instruction over a block, and return how many values it counted."""
    wide_vectors()
    n = len(valid)
    counted = 0
    if code == chain.FILL_INT:
        for i in range(n):
            ints[i] = ints[i] if valid[i] else a
            valid[i] = 1
    elif code == chain.FILL_FLOAT:
        for i in range(n):
            reals[i] = reals[i] if valid[i] else x
            valid[i] = 1
    elif code == chain.CLAMP_INT:
        for i in range(n):
            ints[i] = math.clamp_int(ints[i], a, b, flip)
    elif code == chain.CLAMP_FLOAT:
        for i in range(n):
            reals[i] = math.clamp_float(reals[i], x, y)
    elif code == chain.TO_FLOAT:
        for i in range(n):
            reals[i] = math.to_float(ints[i], flip)
    elif code == chain.DISTANCE:
        for i in range(n):
            reals[i] = math.distance(ints[i], a, flip)
    elif code == chain.TO_INT:
        for i in range(n):
            ints[i] = math.to_int(reals[i], flip) if valid[i] else 0
    elif code == chain.LOG:
        for i in range(n):
            reals[i] = math.log(reals[i], x) if valid[i] else 0.0
    elif code == chain.SCALE:
        for i in range(n):
            reals[i] = math.scale(reals[i], x, y)
    elif code == chain.ROUND:
        for i in range(n):
            reals[i] = math.round_to_float32(reals[i])
    else:
        for i in range(n):
            counted += (valid[i] != 0) & (not math.is_finite(reals[i]))
        if counted and code == chain.FINITE_OR_NULL:
            for i in range(n):
                valid[i] &= math.is_finite(reals[i])
    return counted


@kernel
def _run(
    data: Array,
    source: int,
    out: Array,
    target: int,
    valid: Array,
    codes: Array,
    constants: Array,
    tallies: Array,
    ints: Array,
    reals: Array,
) -> tuple[int, int]:
    """Run a chain over a column. Returns the first row that fails and its instruction, or -1 for both.

    `data` and `out` are raw bytes in the layouts `source` and `target`, so that one compiled kernel serves every type.
    `valid` has a byte for every row, and is updated in place. `codes` and `constants` are the arrays of a Chain, and
    `tallies` gets each instruction's count. `ints` and `reals` are the registers, of BLOCK values each.
    """
    wide_vectors()
    for start in range(0, len(valid), BLOCK):
        stop = min(start + BLOCK, len(valid))
        present = valid[start:stop]
        if source == INT32:
            _copy(data.view(np.int32)[start:stop], ints)
        elif source == INT64:
            _copy(data.view(np.int64)[start:stop], ints)
        elif source == FLOAT32:
            _copy(data.view(np.float32)[start:stop], reals)
        else:
            _copy(data.view(np.float64)[start:stop], reals)

        failed = -1
        for k in range(len(codes)):
            code = codes[k, 0]
            a = codes[k, 1]
            b = codes[k, 2]
            flip = codes[k, 3]
            x, y = constants[k, 0], constants[k, 1]
            if code < chain.REQUIRE_FINITE:
                tallies[k] += _change(code, ints, reals, present, a, b, flip, x, y)
            elif code != chain.REQUIRE_FINITE or _change(code, ints, reals, present, a, b, flip, x, y):
                for i in range(len(present)):
                    if present[i] and not math.holds(code, ints[i], reals[i], a, b, flip, x, y):
                        present, failed = present[:i], k  # a later instruction may yet fail on an earlier row
                        break
        if failed >= 0:
            return start + len(present), failed

        n = stop - start
        if target == INT32:
            _copy(ints[:n], out.view(np.int32)[start:stop])
        elif target == INT64:
            _copy(ints[:n], out.view(np.int64)[start:stop])
        elif target == FLOAT32:
            _copy(reals[:n], out.view(np.float32)[start:stop])
        else:
            _copy(reals[:n], out.view(np.float64)[start:stop])
    return -1, -1
