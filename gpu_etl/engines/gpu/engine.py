"""The Engine protocol on a GPU. `columns.py` says what a column is."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import cupy as cp
import dask_cudf  # noqa: F401  (until it is imported, Dask takes a Series to weigh nothing, and never spills one)
import numpy as np
import pylibcudf as plc
import rmm

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Frame, Integers, frame_rows, frames_between
from gpu_etl.engines.digest import Digest, row_seed
from gpu_etl.engines.gpu import GpuHandle, columns, elementwise, parquet, tables, tallies
from gpu_etl.engines.gpu.columns import flat_elements, int64_series, unwrap, wrap
from gpu_etl.engines.gpu.kernels import flat, fused, hashes, sums, text
from gpu_etl.engines.gpu.kernels.flat import Flat, NeedsHost
from gpu_etl.engines.notes import note
from gpu_etl.engines.text_layout import ParsedText, TextLayout
from gpu_etl.names import abbreviate
from gpu_etl.schema import Schema


class GpuEngine:
    name = GpuHandle.name
    out_of_memory: tuple[type[Exception], ...] = GpuHandle.out_of_memory

    arrays = cp

    from_arrow = staticmethod(columns.from_arrow)
    to_arrow = staticmethod(columns.to_arrow)
    concat = staticmethod(columns.concat)
    nbytes = staticmethod(columns.nbytes)
    read_parquet = staticmethod(parquet.read_parquet)
    parquet_writer = staticmethod(parquet.parquet_writer)
    apply_steps = staticmethod(elementwise.apply_steps)
    counter = staticmethod(tables.GroupCounter)
    build_lookup = staticmethod(tables.DeviceLookup)
    histogram = tallies.histogram
    count_ranks = tallies.count_ranks

    def memory(self) -> int:
        """What this process can allocate: its RMM pool, if it has one, and what is free beside it."""
        resource = rmm.mr.get_current_device_resource()
        while isinstance(resource, rmm.mr.UpstreamResourceAdaptor):  # cuDF's spilling, for one, wraps the pool
            if isinstance(resource, rmm.mr.PoolMemoryResource):
                break
            resource = resource.get_upstream()
        pooled = resource.pool_size() if isinstance(resource, rmm.mr.PoolMemoryResource) else 0
        return pooled + rmm.mr.available_device_memory()[0]

    def parse_text(self, block: Any, layout: TextLayout) -> ParsedText:
        try:
            found = text.parse_block(block, layout)
        except NeedsHost:
            parsed = host_engine().parse_text(block, layout)  # raises any TextFault
            note("The host parses text that has newlines inside quotes.")
            return replace(parsed, frame={name: self.from_arrow(array) for name, array in parsed.frame.items()})
        frame = {name: wrap(columns.from_flat(flat), flat.dtype) for name, flat in found.columns.items()}
        left = tuple(column for column in layout.columns if column.name not in frame)
        parsed = ParsedText({}, found.rows, found.short_rows, found.first_short_offset, ())
        if left:
            parsed = host_engine().parse_text(block, replace(layout, columns=left))
        if parsed.frame:
            note(f"The host parses {abbreviate(parsed.frame)}: the GPU reads neither times nor very long decimals.")
        frame |= {name: self.from_arrow(array) for name, array in parsed.frame.items()}
        return replace(parsed, frame={c.name: frame[c.name] for c in layout.columns if c.name in frame})

    def is_null(self, column: Column) -> Column:
        whole = unwrap(column)
        return wrap(columns.with_elements(whole, plc.unary.is_null(columns.elements(whole))), "bool")

    def validity(self, column: Column) -> Integers:
        valid = columns.validity(unwrap(column))
        return valid != 0 if len(valid) else cp.full(len(column), True, "bool")

    def words(self, column: Column) -> Integers:
        return fused.words(flat_elements(column))

    def from_words(self, words: Integers, dtype: str, valid: Integers | None = None) -> Column:
        flags = flat.nothing("uint8") if valid is None else valid.view("uint8")
        return wrap(columns.from_flat(flat.from_words(words, dtype, flags)), dtype)

    def hashes(self, column: Column) -> Integers:
        return hashes.hash_buckets(flat_elements(column), 2**32)

    def unlisted(self, column: Column) -> tuple[Column, Integers | None]:
        if not columns.is_list(whole := unwrap(column)):
            return column, None
        return wrap(columns.elements(whole), column.name), columns.list_offsets(whole)

    def listed(self, elements: Column, edges: Integers, valid: Integers) -> Column:
        return wrap(columns.as_lists(unwrap(elements), edges, valid.view("uint8")), elements.name)

    def count_nulls(self, column: Column) -> tuple[int, int]:
        values = columns.elements(unwrap(column))
        return values.size() - values.null_count(), values.null_count()

    def count_at_least(self, column: Column, lowest: int) -> int:
        return int(cp.count_nonzero(flat_elements(column).values >= min(lowest, 2**63 - 1)))

    def exact_sums(self, column: Column, dtype: str) -> tuple[Fraction, Fraction]:
        return sums.exact_sums(flat_elements(column))

    def sequence(self, start: int, length: int) -> Column:
        return int64_series(cp.arange(length, dtype="int64") + start)

    def sort_order(self, keys: Sequence[Column], descending: Sequence[bool]) -> Column:
        directions = [plc.types.Order.DESCENDING if reverse else plc.types.Order.ASCENDING for reverse in descending]
        table, nulls = plc.Table(list(map(unwrap, keys))), [plc.types.NullOrder.AFTER] * len(keys)
        order = plc.sorting.stable_sorted_order(table, directions, nulls)
        return wrap(plc.unary.cast(order, plc.DataType(plc.TypeId.INT64)), "int64")

    def hash_order(self, column: Column, buckets: int) -> tuple[Column, list[int]]:
        bucket = hashes.hash_buckets(flat_elements(column), buckets)
        order = cp.argsort(bucket)
        edges = cp.searchsorted(bucket[order], cp.asarray(np.arange(buckets + 1)))
        return int64_series(order), cp.asnumpy(edges).tolist()

    def random_order(self, seed: int, file: int, first_row: int, rows: int) -> Column:
        # One file's rows never hash alike, so there are no ties to break.
        return int64_series(cp.argsort(hashes.random_words(seed, file, first_row, rows)))

    def take(self, column: Column, rows: Column) -> Column:
        taken = plc.copying.gather(plc.Table([unwrap(column)]), unwrap(rows), plc.copying.OutOfBoundsPolicy.DONT_CHECK)
        return wrap(taken.columns()[0], column.name)

    def decoded(self, column: Column) -> Column:
        return column

    def digests(self, frame: Frame, schema: Schema, edges: Sequence[int]) -> list[Digest]:
        return [self.digest(part, schema) for part in frames_between(frame, edges)]

    def digest(self, frame: Frame, schema: Schema) -> Digest:
        row_hashes = hashes.RowHashes(frame_rows(frame), row_seed(schema))
        for column in schema:
            whole = unwrap(frame[column.name])
            values: Flat = flat_elements(frame[column.name])
            if columns.is_list(whole):
                row_hashes.absorb(hashes.list_words(columns.list_offsets(whole), values), columns.validity(whole))
            else:
                row_hashes.absorb(hashes.words(values), values.valid)
        return row_hashes.digest()
