"""Runs of rows in staged Parquet parts, and arrays streamed from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.parquet import open_parquet
from gpu_etl.execution import signals
from gpu_etl.storage.arrays import BLOCK_ROWS, Streamed
from gpu_etl.storage.location import Location


class Span(NamedTuple):
    file: Location
    start: int
    stop: int


@dataclass(frozen=True)
class Rows:
    spans: tuple[Span, ...] = ()

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def __add__(self, later: "Rows") -> "Rows":
        return Rows(self.spans + later.spans)

    def between(self, start: int, stop: int) -> "Rows":
        spans, first = [], 0
        for file, low, high in self.spans:
            if max(start, first) < min(stop, first + high - low):
                spans.append(Span(file, low + max(0, start - first), min(high, low + stop - first)))
            first += high - low
        return Rows(tuple(spans))

    def days(self, count: int) -> list["Rows"]:
        """Their sizes differ by at most one."""
        size, extra = divmod(len(self), count)
        if not size:
            raise DataError(
                f"The trainer reads {count} files of training rows, and there are only {counted(len(self), 'row')}."
            )
        return [self.between(n * size + min(n, extra), (n + 1) * size + min(n + 1, extra)) for n in range(count)]

    def blocks(self, columns: Sequence[str]) -> Iterator[Array]:
        """Of shape (rows, columns)."""
        for file, start, stop in self.spans:
            with file.open() as stream:
                parquet, first = open_parquet(stream, pre_buffer=False), 0
                for group in range(parquet.num_row_groups):
                    end = first + parquet.metadata.row_group(group).num_rows
                    batches = parquet.iter_batches(BLOCK_ROWS, [group], list(columns), use_threads=False)
                    for batch in batches if first < stop and start < end else ():
                        wanted = batch[max(0, start - first) : max(0, stop - first)]
                        first += len(batch)
                        signals.check_running()
                        yield np.stack([wanted[name].to_numpy() for name in columns], axis=1)
                    first = end


class Matrix(NamedTuple):
    """Some columns of some rows. A flat one has a single column, and one dimension."""

    rows: Rows
    columns: Sequence[str]
    dtype: str
    is_flat: bool = False

    def streamed(self) -> Streamed:
        shape = (len(self.rows),) if self.is_flat else (len(self.rows), len(self.columns))
        return Streamed(shape, self.dtype, self.rows.blocks(self.columns))

    def entry(self, path: str, **more: Any) -> dict[str, Any]:
        return {"path": path, "columns": list(self.columns), **more}
