"""Running one computation on both engines, and requiring the same bits.

The columns have more rows than a launch has threads, so each thread loops. They are sliced on the device before use.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pyarrow as pa
from dask.system import CPU_COUNT

from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine, portable
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.notes import noting
from gpu_etl.tools.selftest.checks import is_identical, require
from gpu_etl.tools.selftest.samples import sample

MOST_THREADS = 6  # each takes up to a gigabyte
SLICE = slice(3, -2)  # it starts inside a byte of Arrow's validity bitmap

# Computes on one engine, from a column and its description, and gives host values that can be compared.
Computation = Callable[[Engine, Column, ColumnSchema], Any]


def _untried_engine() -> Any:
    """Make the engine without its trial, so that these checks can say more where the trial fails."""
    from gpu_etl.engines.gpu.engine import GpuEngine

    return GpuEngine()


def compare(cases: Sequence[tuple[str, Computation]], rows: int) -> None:
    """Run each computation on its kind of column with both engines, and name every kind on which they differ."""
    runs = [partial(_compute, computation, kind, rows) for kind, computation in cases]
    with ThreadPoolExecutor(min(CPU_COUNT, MOST_THREADS)) as pool:  # the CPU's half would take most of the time
        expected = pool.map(lambda run: run(host_engine()), runs)
        agreement = [is_identical(on_cpu, on_device(run)) for on_cpu, run in zip(expected, runs, strict=True)]
    differing = [kind for (kind, _), agrees in zip(cases, agreement, strict=True) if not agrees]
    require(not differing, f"the GPU's values differ from the CPU's for {', '.join(differing)}")


def _compute(computation: Computation, kind: str, rows: int, engine: Engine) -> Any:
    """Run a computation on a slice of the sample column of this kind."""
    array = sample(kind, rows)
    return computation(engine, engine.from_arrow(array)[SLICE], column_schema("x", array.type))


def on_device(compute: Callable[[Engine], Any]) -> Any:
    """Compute with the GPU engine, which must not leave the work to the host."""
    notes: set[str] = set()
    with noting(notes):
        result = compute(_untried_engine())
    require(not notes, " ".join(sorted(notes)))
    return result


def to_host(engine: Engine, *columns: Column) -> list[pa.Array]:
    """Bring columns to the host, in the CPU engine's form, so that they can be compared."""
    return [host_engine().from_arrow(engine.to_arrow(column)) for column in columns]


def without_nulls(engine: Engine, column: Column) -> Column:
    """Drop a column's nulls."""
    return engine.take(column, portable.complete_rows(engine, [column]))
