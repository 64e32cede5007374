"""A chain of steps in ONNX. It interprets the instructions that the kernels do, as `scalars/arithmetic.py` has them.

An instruction has the integer operands `a` and `b`, and the float operands `x` and `y`. `flip` is the sign bit for a
uint64, which is held as an int64, and else 0.
"""

import math
from collections.abc import Sequence

from gpu_etl.core.dtypes import HEX, INTEGERS, NUMBERS
from gpu_etl.engines import chain
from gpu_etl.engines.steps import Cast, Fill, Step, dtype_after, number_steps
from gpu_etl.onnx_export import arrays, text
from gpu_etl.onnx_export.columns import Values, all_valid
from gpu_etl.onnx_export.tensors import NotExportable, Tensor, where
from gpu_etl.onnx_export.text import Checked

_TWO_63 = 2.0**63


class StepNotExportable(NotExportable):
    """The step with this number in its chain has no ONNX form."""

    def __init__(self, reason: str, step: int) -> None:
        super().__init__(reason)
        self.step = step


def apply_steps(column: Values, steps: Sequence[Step]) -> Checked:
    """Run a chain of steps, and mark the values at which an engine would have stopped."""
    is_wrong = arrays.full(column.data.size, False, "bool")
    for number, step in enumerate(steps):
        is_on_numbers = bool(number_steps(column.dtype, [step]))
        column, refused = _number_step(column, step) if is_on_numbers else _other_step(column, step, number)
        is_wrong |= refused
    return Checked(column, is_wrong)


def _other_step(column: Values, step: Step, number: int) -> Checked:
    """Run a step that does not go from numbers to numbers."""
    never = arrays.full(column.data.size, False, "bool")
    if isinstance(step, Fill):
        return Checked(Values(column.dtype, where(column.valid, column.data, step.value), all_valid(never)), never)
    if not isinstance(step, Cast) or step.dtype == column.dtype:
        return Checked(column, never)
    if column.dtype == "string" and step.dtype == HEX:
        return text.read_hex(column)
    if column.dtype in INTEGERS and step.dtype == "string":
        return Checked(text.spell_integers(column), never)
    kind = "numbers" if step.dtype in NUMBERS else "times"
    raise StepNotExportable(f"ONNX does not turn {column.dtype} into {kind} as the engines do", number)


def _number_step(column: Values, step: Step) -> Checked:
    """Run the instructions of one step on numbers."""
    data = column.data
    valid = column.valid
    is_wrong = arrays.full(data.size, False, "bool")
    program = chain.encode(column.dtype, [step])
    for (code, a, b, flip), (x, y) in zip(program.ints.tolist(), program.floats.tolist(), strict=True):
        instruction = chain.Instruction(code, a, b, x, y)
        if code >= chain.REQUIRE_FINITE:
            is_wrong |= valid & ~_holds(instruction, data, flip)
        elif code in (chain.FILL_INT, chain.FILL_FLOAT):
            data = where(valid, data, a if code == chain.FILL_INT else x)
            valid = all_valid(valid)
        elif code == chain.FINITE_OR_NULL:
            valid &= arrays.isfinite(data)
        elif code != chain.COUNT_NONFINITE:
            data = _change(instruction, data, flip)
    return Checked(Values(dtype_after(column.dtype, [step]), data, valid), is_wrong)


def _change(instruction: chain.Instruction, data: Tensor, flip: int) -> Tensor:
    """Run an instruction that changes each value by itself."""
    code, a, b, x, y = instruction
    match code:
        case chain.CLAMP_INT:
            return _flipped(_clamp(_flipped(data, flip), a ^ flip, b ^ flip), flip)
        case chain.CLAMP_FLOAT:
            return _clamp(data, x, y)
        case chain.TO_FLOAT:
            return (data.view("uint64") if flip else data).astype("float64")
        case chain.DISTANCE:
            is_below = _flipped(data, flip) < a ^ flip
            sizes = where(is_below, a - data, data - a).view("uint64").astype("float64")
            return where(is_below, -sizes, sizes)
        case chain.TO_INT:
            return where(data >= _TWO_63, (data - _TWO_63).astype("int64") ^ flip, data.astype("int64"))
        case chain.LOG if x == 1:
            return where(abs(data) < chain.LOG1P_BELOW, arrays.log1p(data), arrays.log(data + x))
        case chain.LOG:
            return arrays.log(data + x)
        case chain.SCALE:
            return (data - x) / y
    assert code == chain.ROUND
    return _round_to_float32(data)


def _holds(instruction: chain.Instruction, data: Tensor, flip: int) -> Tensor:
    """Mark the values that pass one of the REQUIRE instructions."""
    code, a, b, x, y = instruction
    match code:
        case chain.REQUIRE_FINITE:
            return arrays.isfinite(data)
        case chain.REQUIRE_RANGE:
            ordered = _flipped(data, flip)
            return (ordered >= a ^ flip) & (ordered <= b ^ flip)
        case chain.REQUIRE_WHOLE:
            return (data >= x) & (data < y) & (arrays.floor(data) == data)
        case chain.REQUIRE_EXACT:
            sizes = data if flip else abs(data)
            lowest_bits = sizes & -sizes
            high_parts = (sizes >> a) & ((1 << 64 - a) - 1)  # the mask makes the shift an unsigned one
            return (high_parts < lowest_bits) | (lowest_bits <= 0)
    assert code == chain.REQUIRE_FLOAT32_RANGE
    return arrays.isfinite(_round_to_float32(data)) | ~arrays.isfinite(data)


def _flipped(words: Tensor, flip: int) -> Tensor:
    return words ^ flip if flip else words


def _clamp(values: Tensor, low: float, high: float) -> Tensor:
    """Limit values to inclusive bounds, with no operator for a bound that nothing can pass."""
    least, most = (-(2**63), 2**63 - 1) if values.dtype == "int64" else (-math.inf, math.inf)
    if low > least:
        values = arrays.maximum(values, low)
    return arrays.minimum(values, high) if high < most else values


def _round_to_float32(values: Tensor) -> Tensor:
    return values.astype("float32").astype("float64")
