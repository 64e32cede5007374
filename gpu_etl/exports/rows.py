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
    """The rows from `start` to `stop` of one Parquet file."""

    file: Location
    start: int
    stop: int


@dataclass(frozen=True)
class Rows:
    """A sequence of rows that lies in spans of files. Adding and cutting such sequences reads nothing."""

    spans: tuple[Span, ...] = ()

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def __add__(self, later: "Rows") -> "Rows":
        return Rows(self.spans + later.spans)

    def between(self, start: int, stop: int) -> "Rows":
        """Give the rows from `start` to `stop` of this sequence."""
        spans = []
        rows_before = 0
        for span in self.spans:
            length = span.stop - span.start
            first = max(0, start - rows_before)
            end = min(length, stop - rows_before)
            if first < end:
                spans.append(Span(span.file, span.start + first, span.start + end))
            rows_before += length
        return Rows(tuple(spans))

    def split_into_days(self, count: int) -> list["Rows"]:
        """Cut the rows into `count` runs, one for each of a trainer's files, whose sizes differ by at most one."""
        size, extra = divmod(len(self), count)
        if not size:
            raise DataError(
                f"The trainer reads {count} files of training rows, and there are only {counted(len(self), 'row')}."
            )
        return [self.between(n * size + min(n, extra), (n + 1) * size + min(n + 1, extra)) for n in range(count)]

    def blocks(self, columns: Sequence[str]) -> Iterator[Array]:
        """Read these columns as a series of arrays of shape (rows, columns)."""
        for span in self.spans:
            yield from _read_span(span, columns)


def _read_span(span: Span, columns: Sequence[str]) -> Iterator[Array]:
    """Read a span's rows block by block, and skip the row groups outside it."""
    with span.file.open() as stream:
        parquet = open_parquet(stream, pre_buffer=False)
        group_stop = 0
        for group in range(parquet.num_row_groups):
            next_row = group_stop
            group_stop += parquet.metadata.row_group(group).num_rows
            if next_row >= span.stop or group_stop <= span.start:
                continue
            for batch in parquet.iter_batches(BLOCK_ROWS, [group], list(columns), use_threads=False):
                wanted = batch[max(0, span.start - next_row) : max(0, span.stop - next_row)]
                next_row += len(batch)
                signals.check_running()
                yield np.stack([wanted[name].to_numpy() for name in columns], axis=1)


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
        """Describe the matrix for the manifest."""
        return {"path": path, "columns": list(self.columns), **more}
