"""Steps on any column: numbers go to the fused kernel, text to the parser, and the casts that are left to the host."""

from collections.abc import Sequence

import pyarrow as pa

from gpu_etl.core.dtypes import INTEGERS, in_memory
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.gpu.columns import DeviceColumn, FlatColumn, from_arrow, null_column
from gpu_etl.engines.gpu.kernels import NeedsHost, fused, spelling, text
from gpu_etl.engines.gpu.selection import fill_nulls
from gpu_etl.engines.notes import note
from gpu_etl.engines.steps import Cast, Fill, Step, dtype_after, number_steps


def apply_steps(column: DeviceColumn, dtype: str, steps: Sequence[Step]) -> tuple[DeviceColumn, list[int]]:
    """Implement `Engine.apply_steps`. If the device cannot, the host runs the whole chain and reports any fault."""
    try:
        elements, counts = _on_device(column.flattened, dtype, steps)
    except NeedsHost:
        result, counts = host_engine().apply_steps(column.to_arrow(), dtype, steps)  # raises any StepFault
        note(f"The host converts {dtype} to {dtype_after(dtype, steps)}, which the GPU cannot do with the same result.")
        return from_arrow(result), counts
    return column.with_elements(elements), counts


def _on_device(column: FlatColumn, dtype: str, steps: Sequence[Step]) -> tuple[FlatColumn, list[int]]:
    """Fuse each run of steps on numbers, and run any other step alone. Raises NeedsHost."""
    counts: list[int] = []
    while remaining := steps[len(counts) :]:
        if run := number_steps(dtype, remaining):
            column, counted = fused.run_steps(column, run)
        else:
            run = remaining[:1]
            counted = [0]
            column = _other_step(column, dtype, remaining[0])
        counts += counted
        dtype = dtype_after(dtype, run)
    return column, counts


def _other_step(column: FlatColumn, dtype: str, step: Step) -> FlatColumn:
    """Run a step that does not go from numbers to numbers."""
    if isinstance(step, Fill):
        return fill_nulls(column, from_arrow(pa.array([step.value], arrow_type(dtype))).flattened)
    if not isinstance(step, Cast) or step.dtype == dtype:
        return column
    if column.null_count == len(column):
        return null_column(in_memory(step.dtype), len(column))
    if dtype in INTEGERS and step.dtype == "string":
        return spelling.spell_integers(column)
    if dtype != "string":
        raise NeedsHost
    return text.convert_strings(column, step.dtype)
