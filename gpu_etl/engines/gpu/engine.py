"""The Engine protocol on a GPU. `columns.py` says what a column is."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import Any

import cupy as cp
import pyarrow as pa

from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Engine, Frame, Integers, Reals, frame_rows, frames_between
from gpu_etl.engines.digest import Digest, row_seed
from gpu_etl.engines.gpu import (
    GpuHandle,
    columns,
    elementwise,
    host_parquet,
    memory,
    ordering,
    selection,
    summing,
    tables,
    tallies,
)
from gpu_etl.engines.gpu.columns import DeviceColumn, FlatColumn, ListColumn
from gpu_etl.engines.gpu.kernels import NeedsHost, fused, hashes, segments, spelling, strings, sums, text
from gpu_etl.engines.gpu.kernels.hashes import RowHashes
from gpu_etl.engines.notes import note
from gpu_etl.engines.portable import first_marked, take_runs_by_id
from gpu_etl.engines.text_layout import ParsedText, TextLayout


class GpuEngine:
    """Computes with our kernels and CuPy; `Engine` documents each method. The host does Parquet until `use_cudf`."""

    name = GpuHandle.name
    out_of_memory: tuple[type[Exception], ...] = GpuHandle.out_of_memory

    arrays = cp

    length = staticmethod(len)
    from_arrow = staticmethod(columns.from_arrow)
    from_words = staticmethod(columns.from_words)
    words = staticmethod(fused.words)
    concat = staticmethod(selection.concat)
    apply_steps = staticmethod(elementwise.apply_steps)
    counter = staticmethod(tables.SortingCounter)
    build_lookup = staticmethod(tables.DeviceLookup)
    repeat = staticmethod(selection.repeat)
    choose = staticmethod(selection.choose)
    random_words = staticmethod(hashes.random_words)
    reduce_segments = staticmethod(segments.reduce_segments)
    search_segments = staticmethod(segments.search_segments)
    window_maxima = staticmethod(segments.window_maxima)
    draw_items = staticmethod(segments.draw_items)
    first_fault = first_marked
    take_runs = take_runs_by_id
    joined_keys = spelling.joined_keys
    combine_sums = summing.combine_sums
    histogram = tallies.histogram
    count_ranks = tallies.count_ranks

    available_bytes = staticmethod(memory.available_bytes)
    pool_bytes = staticmethod(memory.pool_bytes)

    def __init__(self) -> None:
        memory.allocate_from_rmm()
        self.read_parquet = host_parquet.read_parquet
        self.parquet_writer: Any = host_parquet.HostWriter

    def use_cudf(self) -> None:
        """Have cuDF decode and encode Parquet from now on. If cuDF does not work, this raises and changes nothing."""
        from gpu_etl.engines.gpu import cudf_parquet

        cudf_parquet.try_round_trip()
        self.read_parquet = cudf_parquet.read_parquet
        self.parquet_writer = cudf_parquet.parquet_writer

    def to_arrow(self, column: DeviceColumn) -> pa.Array:
        return column.to_arrow()

    def nbytes(self, column: DeviceColumn) -> int:
        return column.nbytes

    def dtype_of(self, column: DeviceColumn) -> str:
        return column.flattened.dtype

    def decoded(self, column: DeviceColumn) -> DeviceColumn:
        return column

    def parse_text(self, block: Any, layout: TextLayout) -> ParsedText:
        """Parse on the device, and have the host parse the columns, or the whole block, that the device cannot."""
        try:
            found = text.parse_block(block, layout)
        except NeedsHost:
            parsed = host_engine().parse_text(block, layout)  # raises any TextFault
            note("The host parses text that has newlines inside quotes.")
            return replace(parsed, frame={name: self.from_arrow(array) for name, array in parsed.frame.items()})
        frame: Frame = dict(found.columns)
        left = tuple(column for column in layout.columns if column.name not in frame)
        parsed = ParsedText({}, found.rows, found.short_rows, found.first_short_offset, ())
        if left:
            parsed = host_engine().parse_text(block, replace(layout, columns=left))
        if parsed.frame:
            note(f"The host parses {abbreviate(parsed.frame)}: the GPU reads neither times nor very long decimals.")
        frame |= {name: self.from_arrow(array) for name, array in parsed.frame.items()}
        return replace(parsed, frame={c.name: frame[c.name] for c in layout.columns if c.name in frame})

    def is_null(self, column: DeviceColumn) -> DeviceColumn:
        return column.with_elements(FlatColumn("bool", column.flattened.valid_flags() ^ 1))

    def validity(self, column: DeviceColumn) -> Integers:
        return column.valid_flags() != 0

    def from_reals(self, values: Reals, valid: Integers | None = None) -> FlatColumn:
        return columns.from_words(values.view("int64"), "float64", valid)

    def transcendental(self, name: str, values: Reals) -> Reals:
        return getattr(cp, name)(values)

    def are_equal(self, first: FlatColumn, second: FlatColumn) -> Integers:
        if first.is_text:
            return strings.are_equal(first, second)
        return fused.as_keys(first).values == fused.as_keys(second).values

    def seeded_words(self, seed: int, column: FlatColumn) -> Integers:
        states = RowHashes(len(column), seed)
        states.absorb(column)
        return states.words().view("uint64")

    def hashes(self, column: FlatColumn) -> Integers:
        return hashes.hash_buckets(column, 2**32)

    def unlisted(self, column: DeviceColumn) -> tuple[FlatColumn, Integers | None]:
        return column.flattened, column.edges if isinstance(column, ListColumn) else None

    def listed(self, elements: FlatColumn, edges: Integers, valid: Integers) -> ListColumn:
        return ListColumn(elements, edges, valid=valid.view("uint8"))

    def list_rows(self, edges: Integers) -> Integers:
        return cp.searchsorted(edges, cp.arange(int(edges[-1]), dtype="int64"), side="right") - 1

    def count_nulls(self, column: DeviceColumn) -> tuple[int, int]:
        values = column.flattened
        return len(values) - values.null_count, values.null_count

    def count_at_least(self, column: FlatColumn, lowest: int) -> int:
        return int(cp.count_nonzero(column.values >= min(lowest, 2**63 - 1)))

    def exact_sums(self, column: DeviceColumn, dtype: str) -> tuple[Fraction, Fraction]:
        return sums.exact_sums(column.flattened)

    def summer(self: Engine, key_dtype: str, measures: Collection[int], folds: int) -> summing.SortingSummer:
        return summing.SortingSummer(self, measures)

    def sequence(self, start: int, length: int) -> FlatColumn:
        return FlatColumn("int64", cp.arange(length, dtype="int64") + start)

    def sort_order(self: Engine, keys: Sequence[FlatColumn], descending: Sequence[bool]) -> FlatColumn:
        return FlatColumn("int64", ordering.sort_order(self, keys, descending))

    def bucket_order(self, numbers: Integers, buckets: int) -> tuple[FlatColumn, list[int]]:
        order = cp.argsort(numbers, kind="stable")
        edges = cp.searchsorted(numbers[order], cp.arange(buckets + 1, dtype="int64"))
        return FlatColumn("int64", order), cp.asnumpy(edges).tolist()

    def hash_order(self, column: FlatColumn, buckets: int) -> tuple[FlatColumn, list[int]]:
        return self.bucket_order(hashes.hash_buckets(column, buckets), buckets)

    def random_order(self, seed: int, file: int, first_row: int, rows: int) -> FlatColumn:
        # One file's rows never hash alike, so there are no ties to break.
        return FlatColumn("int64", cp.argsort(hashes.random_words(seed, file, first_row, rows)))

    def take(self, column: DeviceColumn, rows: FlatColumn) -> DeviceColumn:
        return selection.take(column, rows.values)

    def digests(self, frame: Frame, schema: Schema, edges: Sequence[int]) -> list[Digest]:
        return [self.digest(part, schema) for part in frames_between(frame, edges)]

    def digest(self, frame: Frame, schema: Schema) -> Digest:
        return self._hash_rows(frame, schema).digest()

    def row_hashes(self, frame: Frame, schema: Schema) -> Integers:
        return self._hash_rows(frame, schema).words()

    def digests_of_hashes(self, row_hashes: Integers, edges: Sequence[int]) -> list[Digest]:
        return [hashes.digest_of(row_hashes[start:stop]) for start, stop in pairwise(edges)]

    def _hash_rows(self, frame: Frame, schema: Schema) -> RowHashes:
        row_hashes = RowHashes(frame_rows(frame), row_seed(schema))
        for name in schema.column_names:
            row_hashes.absorb(frame[name])
        return row_hashes
