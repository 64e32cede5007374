"""Counting with cuDF's groupby, and looking up."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa
import pylibcudf as plc

from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, IdRule
from gpu_etl.engines.gpu import columns
from gpu_etl.engines.gpu.kernels import fused
from gpu_etl.engines.gpu.kernels.lookup import SortedTable

MERGE_ROWS = 1 << 20


class GroupCounter:
    """Keeps each batch's counts, and merges them whenever they have doubled."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._parts: list[tuple[Column, Column]] = []

    @property
    def nbytes(self) -> int:
        return sum(columns.nbytes(column) for part in self._parts for column in part)

    def add(self, values: Column, counts: Column | None = None) -> None:
        if counts is None:
            keys = columns.elements(columns.unwrap(values))
            if self._dtype.startswith("float"):
                keys = columns.from_flat(fused.as_keys(columns.to_flat(keys, self._dtype)))
            values, counts = self._grouped(keys, keys, plc.aggregation.count(plc.types.NullPolicy.INCLUDE))
        self._parts.append((values, counts))
        sizes = [len(part) for part, _ in self._parts]
        if sum(sizes[1:]) > max(sizes[0], MERGE_ROWS):
            with suppress(MemoryError, OverflowError):  # the parts stay as they are, to be flushed sooner
                self._parts = [self.result()]

    def parts(self) -> Sequence[tuple[Column, Column]]:
        if not self._parts:
            return [(pa.array([], arrow_type(self._dtype)), pa.array([], "int64"))]
        return self._parts

    def result(self) -> tuple[Column, Column]:
        if not self._parts:
            values, counts = map(columns.from_arrow, self.parts()[0])
            return values, counts
        if len(self._parts) == 1:
            return self._parts[0]
        keys, counts = (columns.unwrap(columns.concat(side)) for side in zip(*self._parts, strict=True))
        return self._grouped(keys, counts, plc.aggregation.sum())

    def _grouped(self, keys: plc.Column, values: plc.Column, how: plc.aggregation.Aggregation) -> tuple[Column, Column]:
        groups = plc.groupby.GroupBy(plc.Table([keys]), null_handling=plc.types.NullPolicy.EXCLUDE)
        distinct, [totals] = groups.aggregate([plc.groupby.GroupByRequest(values, [how])])
        counts = plc.unary.cast(totals.columns()[0], plc.DataType(plc.TypeId.INT64))
        return columns.wrap(distinct.columns()[0], self._dtype), columns.wrap(counts, "int64")


class DeviceLookup:
    def __init__(self, batches: Iterable[tuple[Column, Column]], rows: int) -> None:
        values, ids = map(columns.concat, zip(*batches, strict=True))
        self._table = SortedTable(columns.flat_elements(values), columns.flat_elements(ids))

    def probe(self, values: Column, rule: IdRule) -> Column:
        return columns.shaped_like(values, self._table.probe(columns.flat_elements(values), rule))
