"""Counting distinct values, and looking them up."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import cupy as cp
import pyarrow as pa

from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, IdRule
from gpu_etl.engines.gpu.columns import Array, DeviceColumn, FlatColumn, edges_of, from_arrow
from gpu_etl.engines.gpu.kernels import fused
from gpu_etl.engines.gpu.kernels.lookup import SortedTable
from gpu_etl.engines.gpu.ordering import group_rows
from gpu_etl.engines.gpu.selection import concat_flat, take_flat

MERGE_ROWS = 1 << 20  # fewer waiting rows than this are not worth a merge


class SortingCounter:
    """Counts each batch by sorting it, and merges the batches' counts whenever they have doubled."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._parts: list[tuple[FlatColumn, FlatColumn]] = []

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes + counts.nbytes for values, counts in self._parts)

    def add(self, values: Column, counts: Column | None = None) -> None:
        self._parts.append(_count_distinct(fused.as_keys(values.flattened)) if counts is None else (values, counts))
        merged_rows, *waiting_rows = (len(distinct) for distinct, _ in self._parts)
        if sum(waiting_rows) > max(merged_rows, MERGE_ROWS):
            with suppress(MemoryError):  # the parts stay as they are, to be flushed sooner
                self._parts = [self.result()]

    def parts(self) -> Sequence[tuple[Column, Column]]:
        if not self._parts:
            return [(pa.array([], arrow_type(self._dtype)), pa.array([], "int64"))]
        return self._parts

    def result(self) -> tuple[Column, Column]:
        if not self._parts:
            values, counts = self.parts()[0]
            return from_arrow(values), from_arrow(counts)
        if len(self._parts) == 1:
            return self._parts[0]
        values = concat_flat([values for values, _ in self._parts])
        counts = concat_flat([counts for _, counts in self._parts])
        return _count_distinct(values, counts.values)


def _count_distinct(keys: FlatColumn, weights: Array | None = None) -> tuple[FlatColumn, FlatColumn]:
    """Give the distinct keys, and for each the number of its rows or the sum of their weights."""
    rows, starts = group_rows(keys)
    totals_before = cp.concatenate([starts, cp.full(1, len(rows), "int64")])
    if weights is not None:
        totals_before = edges_of(weights[rows])[totals_before]
    distinct = take_flat(keys.without_validity(), rows[starts])
    return distinct, FlatColumn("int64", totals_before[1:] - totals_before[:-1])


class DeviceLookup:
    """A table from distinct values to their ids."""

    def __init__(self, batches: Iterable[tuple[FlatColumn, FlatColumn]], rows: int) -> None:
        values, ids = zip(*batches, strict=True)
        self._table = SortedTable(concat_flat(values), concat_flat(ids))

    def probe(self, values: DeviceColumn, rule: IdRule) -> DeviceColumn:
        return values.with_elements(self._table.probe(values.flattened, rule))
