"""The Engine protocol on the CPU. A column is a pyarrow Array."""

from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines import arrow_types, portable
from gpu_etl.engines.base import Engine
from gpu_etl.engines.cpu import (
    buffers,
    dictionaries,
    elementwise,
    parquet,
    parquet_writing,
    segments,
    sorting,
    summing,
    sums,
    tables,
    taking,
    tallies,
    text,
    tuples,
)
from gpu_etl.engines.cpu import hashes as hashing
from gpu_etl.engines.histogram import Histogram

_TRANSCENDENTAL = {"log": pc.ln, "log1p": pc.log1p, "exp": pc.exp}  # NumPy's own differ from one processor to another


class CpuEngine:
    """Computes with Arrow, NumPy and our numba kernels. `Engine` documents each method."""

    name = "cpu"
    out_of_memory: tuple[type[Exception], ...] = ()

    arrays: Any = np

    length = staticmethod(len)
    words = staticmethod(buffers.words)
    hashes = staticmethod(hashing.murmur)
    from_arrow = staticmethod(arrow_types.normalize)
    read_parquet = staticmethod(parquet.read_parquet)
    parse_text = staticmethod(text.parse_text)
    apply_steps = staticmethod(elementwise.apply_steps)
    build_lookup = staticmethod(tables.of_ids)
    parquet_writer = staticmethod(parquet_writing.Writer)
    count_ranks = staticmethod(tallies.count_ranks)
    digest = staticmethod(hashing.digest)
    digests = staticmethod(hashing.digests)
    row_hashes = staticmethod(hashing.row_hashes)
    digests_of_hashes = staticmethod(hashing.digests_of_hashes)
    decoded = staticmethod(dictionaries.decoded)
    take = staticmethod(taking.take)
    repeat = staticmethod(pa.repeat)
    random_words = staticmethod(hashing.random_words)
    seeded_words = staticmethod(hashing.seeded_words)
    reduce_segments = staticmethod(segments.reduce_segments)
    search_segments = staticmethod(segments.search_segments)
    window_maxima = staticmethod(segments.window_maxima)
    draw_items = staticmethod(segments.draw_items)
    first_fault = portable.first_marked
    joined_keys = tuples.joined_keys
    combine_sums = summing.combine_sums

    def dtype_of(self, column: pa.Array) -> str:
        return arrow_types.column_schema("", column.type).dtype

    def to_arrow(self, column: pa.Array) -> pa.Array:
        return column

    def is_null(self, column: pa.Array) -> pa.Array:
        return arrow_types.with_elements(column, arrow_types.elements(column).is_null())

    def validity(self, column: pa.Array) -> buffers.Array:
        return buffers.present(column)

    def from_words(self, words: buffers.Array, dtype: str, valid: buffers.Array | None = None) -> pa.Array:
        return buffers.to_array(words, arrow_types.arrow_type(dtype), valid)

    def from_reals(self, values: buffers.Array, valid: buffers.Array | None = None) -> pa.Array:
        return buffers.to_array(values, pa.float64(), valid)

    def transcendental(self, name: str, values: buffers.Array) -> buffers.Array:
        return buffers.values(_TRANSCENDENTAL[name](self.from_reals(values)))

    def are_equal(self, first: pa.Array, second: pa.Array) -> buffers.Array:
        return buffers.values(pc.equal(first, second)).view(np.bool_)

    def choose(self, mask: buffers.Array, chosen: pa.Array, other: pa.Array) -> pa.Array:
        return pc.if_else(buffers.to_array(mask, pa.bool_()), chosen, other)

    def unlisted(self, column: pa.Array) -> tuple[pa.Array, buffers.Array | None]:
        elements = arrow_types.elements(column)
        return elements, None if elements is column else buffers.words(arrow_types.list_offsets(column))

    def listed(self, elements: pa.Array, edges: buffers.Array, valid: buffers.Array) -> pa.Array:
        offsets = buffers.to_array(edges, pa.int64()).cast(pa.int32())
        return pa.ListArray.from_arrays(
            offsets, elements, mask=None if valid.all() else self.from_words(~valid, "bool")
        )

    def list_rows(self, edges: buffers.Array) -> buffers.Array:
        return np.repeat(np.arange(len(edges) - 1, dtype=np.int64), np.diff(edges))

    def count_nulls(self, column: pa.Array) -> tuple[int, int]:
        array = arrow_types.elements(column)
        return len(array) - array.null_count, array.null_count

    def count_at_least(self, column: pa.Array, lowest: int) -> int:
        return int(np.count_nonzero(buffers.values(column) >= lowest))

    def histogram(self, column: pa.Array, dtype: str) -> Histogram:
        return tallies.histogram(column)

    def exact_sums(self, column: pa.Array, dtype: str) -> tuple[Fraction, Fraction]:
        return sums.exact_sums(arrow_types.elements(column), dtype)

    def counter(self, dtype: str) -> tables.HashTable:
        return tables.counter(arrow_types.arrow_type(dtype))

    def summer(self: Engine, key_dtype: str, measures: Collection[int], folds: int) -> summing.HashingSummer:
        return summing.HashingSummer(self, key_dtype, measures, folds)

    def sequence(self, start: int, length: int) -> pa.Array:
        return buffers.to_array(np.arange(start, start + length, dtype=np.int64), pa.int64())

    def sort_order(self, columns: Sequence[pa.Array], descending: Sequence[bool]) -> pa.Array:
        return buffers.to_array(sorting.sort_order(columns, descending), pa.int64())

    def bucket_order(self, numbers: buffers.Array, buckets: int) -> tuple[pa.Array, list[int]]:
        edges = [0, *np.cumsum(np.bincount(numbers, minlength=buckets)).tolist()]
        return buffers.to_array(sorting.radix_order(numbers), pa.int64()), edges

    def hash_order(self, column: pa.Array, buckets: int) -> tuple[pa.Array, list[int]]:
        return self.bucket_order(hashing.murmur(column) % buckets, buckets)

    def random_order(self, seed: int, file: int, first_row: int, rows: int) -> pa.Array:
        return buffers.to_array(sorting.radix_order(hashing.random_words(seed, file, first_row, rows)), pa.int64())

    def take_runs(self: Engine, column: pa.Array, starts: buffers.Array, edges: buffers.Array) -> pa.Array:
        copied = taking.copy_runs(column, starts, edges)
        return portable.take_runs_by_id(self, column, starts, edges) if copied is None else copied

    def concat(self, columns: Sequence[pa.Array]) -> pa.Array:
        if len(set(map(type, columns))) > 1:  # strings, with offsets of both widths
            columns = [column.cast(pa.large_string()) for column in columns]
        return columns[0] if len(columns) == 1 else pa.concat_arrays(columns)

    def nbytes(self, column: pa.Array) -> int:
        return column.nbytes
