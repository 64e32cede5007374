"""The Engine protocol on the CPU. A column is a pyarrow Array."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.engines import arrow_types
from gpu_etl.engines.cpu import buffers, codes, elementwise, parquet, sorting, sums, tables, taking, tallies, text
from gpu_etl.engines.cpu import hashes as hashing
from gpu_etl.engines.histogram import Histogram


class CpuEngine:
    """Computes with Arrow, NumPy and our numba kernels. `Engine` documents each method."""

    name = "cpu"
    out_of_memory: tuple[type[Exception], ...] = ()

    arrays: Any = np

    words = staticmethod(buffers.words)
    hashes = staticmethod(hashing.murmur)
    from_arrow = staticmethod(arrow_types.normalize)
    read_parquet = staticmethod(parquet.read_parquet)
    parse_text = staticmethod(text.parse_text)
    apply_steps = staticmethod(elementwise.apply_steps)
    build_lookup = staticmethod(tables.of_ids)
    parquet_writer = staticmethod(parquet.Writer)
    count_ranks = staticmethod(tallies.count_ranks)
    digest = staticmethod(hashing.digest)
    digests = staticmethod(hashing.digests)
    row_hashes = staticmethod(hashing.row_hashes)
    digests_of_hashes = staticmethod(hashing.digests_of_hashes)
    decoded = staticmethod(codes.decoded)
    take = staticmethod(taking.take)

    def to_arrow(self, column: pa.Array) -> pa.Array:
        return column

    def is_null(self, column: pa.Array) -> pa.Array:
        return arrow_types.with_elements(column, arrow_types.elements(column).is_null())

    def validity(self, column: pa.Array) -> buffers.Array:
        return buffers.present(column)

    def from_words(self, words: buffers.Array, dtype: str, valid: buffers.Array | None = None) -> pa.Array:
        return buffers.to_array(words, arrow_types.arrow_type(dtype), valid)

    def unlisted(self, column: pa.Array) -> tuple[pa.Array, buffers.Array | None]:
        elements = arrow_types.elements(column)
        return elements, None if elements is column else buffers.words(arrow_types.list_offsets(column))

    def listed(self, elements: pa.Array, edges: buffers.Array, valid: buffers.Array) -> pa.Array:
        return pa.ListArray.from_arrays(pa.array(edges, pa.int32()), elements, mask=pa.array(~valid))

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

    def sequence(self, start: int, length: int) -> pa.Array:
        return buffers.to_array(np.arange(start, start + length, dtype=np.int64), pa.int64())

    def sort_order(self, columns: Sequence[pa.Array], descending: Sequence[bool]) -> pa.Array:
        return buffers.to_array(sorting.sort_order(columns, descending), pa.int64())

    def hash_order(self, column: pa.Array, buckets: int) -> tuple[pa.Array, list[int]]:
        bucket = hashing.murmur(column) % buckets
        edges = [0, *np.cumsum(np.bincount(bucket, minlength=buckets)).tolist()]
        return buffers.to_array(sorting.radix_order(bucket), pa.int64()), edges

    def random_order(self, seed: int, file: int, first_row: int, rows: int) -> pa.Array:
        return buffers.to_array(sorting.radix_order(hashing.random_words(seed, file, first_row, rows)), pa.int64())

    def concat(self, columns: Sequence[pa.Array]) -> pa.Array:
        if len(set(map(type, columns))) > 1:  # strings, with offsets of both widths
            columns = [column.cast(pa.large_string()) for column in columns]
        return columns[0] if len(columns) == 1 else pa.concat_arrays(columns)

    def nbytes(self, column: pa.Array) -> int:
        return column.nbytes
