"""Steps on any column: numbers go to the fused kernel, text to the parser, and the casts that are left to the host."""

from collections.abc import Sequence

import pyarrow as pa
import pylibcudf as plc

from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column
from gpu_etl.engines.gpu import columns
from gpu_etl.engines.gpu.kernels import fused, text
from gpu_etl.engines.gpu.kernels.flat import NeedsHost
from gpu_etl.engines.notes import note
from gpu_etl.engines.steps import Cast, Fill, Step, dtype_after, number_steps


def apply_steps(series: Column, dtype: str, steps: Sequence[Step]) -> tuple[Column, list[int]]:
    try:
        return _on_device(series, dtype, steps)
    except NeedsHost:
        result, counts = host_engine().apply_steps(columns.to_arrow(series), dtype, steps)  # raises any StepFault
        note(f"The host converts {dtype} to {dtype_after(dtype, steps)}, which the GPU cannot do with the same result.")
        return columns.from_arrow(result), counts


def _on_device(series: Column, dtype: str, steps: Sequence[Step]) -> tuple[Column, list[int]]:
    whole = columns.unwrap(series)
    column = columns.elements(whole)
    counts: list[int] = []
    while len(counts) < len(steps):
        if run := number_steps(dtype, steps[len(counts) :]):
            flat = columns.to_flat(column, dtype)
            result, counted = fused.run_steps(flat, run)
            column = column if result is flat else columns.from_flat(result)
        else:
            run, counted = [steps[len(counts)]], [0]
            column = _other_step(column, dtype, run[0])
        counts += counted
        dtype = dtype_after(dtype, run)
    return columns.wrap(columns.with_elements(whole, column), dtype), counts


def _other_step(column: plc.Column, dtype: str, step: Step) -> plc.Column:
    if isinstance(step, Fill):
        return plc.replace.replace_nulls(column, plc.Scalar.from_py(step.value))
    if not isinstance(step, Cast) or step.dtype == dtype:
        return column
    if column.null_count() == column.size():
        return columns.unwrap(columns.from_arrow(pa.nulls(column.size(), arrow_type(step.dtype))))
    if dtype != "string":
        raise NeedsHost
    return columns.from_flat(text.convert_strings(columns.to_flat(column, dtype), step.dtype))
