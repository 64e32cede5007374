"""Small jobs on the rows of tables that are held in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, elements, row_of_element, with_elements
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.keyed.keys import key_of


def with_null_row(array: pa.Array) -> pa.Array:
    """Append one null, for a take to point at where there is no value."""
    return pa.concat_arrays([array, pa.nulls(1, array.type)])


def without_repeats(frame: Frame) -> Frame:
    """Keep the first of each set of equal rows."""
    members = [pa.array(map(repr, c.to_pylist()), pa.string()) if elements(c) is not c else c for c in frame.values()]
    codes = key_of(host_engine(), *members).dictionary_encode(null_encoding="encode").indices
    firsts = np.sort(np.unique(buffers.values(codes), return_index=True)[1])
    return {name: column.take(firsts) for name, column in frame.items()}


class KeyRows:
    """A table's rows by key. Key number `len(keys)` is the null key, and the next is any key that it lacks."""

    def __init__(self, key: pa.Array) -> None:
        encoded = key_of(host_engine(), key).dictionary_encode()
        self.keys = encoded.dictionary
        codes = buffers.words(encoded.indices.fill_null(len(self.keys)))
        self._order = np.append(np.argsort(codes, kind="stable"), len(key))
        self._counts = np.bincount(codes, minlength=len(self.keys) + 2)
        self._starts = np.where(self._counts > 0, np.cumsum(self._counts) - self._counts, len(key))
        self.repeats = bool(self._counts.max() > 1)

    def first_rows(self) -> pa.Array:
        """Give the first row of each key number. Where there is none, it is the row after the table's last."""
        return pa.array(self._order[self._starts])

    def counts(self) -> pa.Array:
        """Give, for each key number, how many rows have it."""
        return pa.array(self._counts, pa.int64())

    def pairs(self, is_inner: bool, numbers: pa.Array) -> Frame:
        """Join a batch's key numbers to the table. Gives the ids of the batch's `rows`, and of their `matches`."""
        codes = buffers.words(numbers)
        counts = self._counts[codes] if is_inner else np.maximum(self._counts[codes], 1)
        rows = np.repeat(np.arange(len(codes)), counts)
        offsets = np.arange(len(rows)) + (self._starts[codes] - np.cumsum(counts) + counts)[rows]
        return {"rows": pa.array(rows), "matches": pa.array(self._order[offsets])}


def places_of(ids: Array, size: int) -> Array:
    """Invert `ids`: give, for each id below `size`, its offset in them, or `len(ids)` if it is not there."""
    offsets = np.full(size, len(ids))
    offsets[ids] = np.arange(len(ids))
    return offsets


def decoded(name: str, row_of_id: Array, lowest: int, values: pa.Array, column: pa.Array) -> pa.Array:
    """Turn a column of ids into their values. Raises RowFault for an id outside the table.

    `row_of_id` has the offset in `values` of each id from `lowest` on, and `values` ends with a null.
    """
    array = elements(column)
    ids = np.where(buffers.present(array), buffers.words(array) - lowest, 0)
    wrong = np.flatnonzero(buffers.present(array) & ((ids < 0) | (ids >= len(row_of_id))))
    if len(wrong):
        raise RowFault(
            row_of_element(column, int(wrong[0])),
            f"Column {name} holds {array[wrong[0]]}",
            f", and this workflow gives it the ids {lowest:,} to {lowest + len(row_of_id) - 1:,}.",
        )
    ids[~buffers.present(array)] = len(row_of_id)
    return with_elements(column, values.take(np.append(row_of_id, len(values) - 1)[ids]))


class RankedValues(NamedTuple):
    by_rank: dict[int, int | float]
    values_so_far: int  # up to the end of the frame


def values_at_ranks(frame: Frame, before: int, ranks: Sequence[int]) -> RankedValues:
    """Find those of the ranks that fall in a frame of rising `value` and `count`, which `before` values precede."""
    ends = before + np.cumsum(buffers.values(frame["count"]))
    after = int(ends[-1]) if len(ends) else before
    inside = [rank for rank in ranks if before <= rank < after]
    return RankedValues({rank: frame["value"][np.searchsorted(ends, rank, "right")].as_py() for rank in inside}, after)


def squeezed_into(dtype: str, column: pa.Array) -> pa.Array:
    """Give a column as a narrower type, for a digest. A value that the type lacks becomes some of its hash."""
    values = elements(column)
    kind = arrow_type(dtype)
    if values.null_count == len(values):
        return with_elements(column, pa.nulls(len(values), kind))
    squeezed = pa.array(host_engine().hashes(values), mask=~buffers.present(values)).cast(kind, safe=False)
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        narrowed = values.cast(kind, safe=False)
        squeezed = pc.if_else(pc.equal(narrowed.cast(values.type, safe=False), values), narrowed, squeezed)
    return with_elements(column, squeezed)
