"""Small jobs on the rows of tables that are held in memory."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, elements, row_of_element, with_elements
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.tuples import key_of


def with_null_row(array: pa.Array) -> pa.Array:
    return pa.concat_arrays([array, pa.nulls(1, array.type)])


def without_repeats(frame: Frame) -> Frame:
    """The first of each set of equal rows."""
    members = [pa.array(map(repr, c.to_pylist()), pa.string()) if elements(c) is not c else c for c in frame.values()]
    codes = key_of(*members).dictionary_encode(null_encoding="encode").indices
    firsts = np.sort(np.unique(buffers.values(codes), return_index=True)[1])
    return {name: column.take(firsts) for name, column in frame.items()}


class KeyRows:
    """A table's rows by key. Key number `len(keys)` is the null key, and the next is any key that it lacks."""

    def __init__(self, key: pa.Array) -> None:
        encoded = key_of(key).dictionary_encode()
        self.keys = encoded.dictionary
        codes = buffers.words(encoded.indices.fill_null(len(self.keys)))
        self._order = np.append(np.argsort(codes, kind="stable"), len(key))
        self._counts = np.bincount(codes, minlength=len(self.keys) + 2)
        self._starts = np.where(self._counts > 0, np.cumsum(self._counts) - self._counts, len(key))
        self.repeats = bool(self._counts.max() > 1)

    def first_rows(self) -> pa.Array:
        """For each key number. Where there is none, it is the row after the table's last."""
        return pa.array(self._order[self._starts])

    def counts(self) -> pa.Array:
        """Give, for each key number, how many rows have it."""
        return pa.array(self._counts, pa.int64())

    def pairs(self, is_inner: bool, numbers: pa.Array) -> Frame:
        """Each of the batch's `rows`, once for each of the table's rows that it `matches`."""
        codes = buffers.words(numbers)
        counts = self._counts[codes] if is_inner else np.maximum(self._counts[codes], 1)
        rows = np.repeat(np.arange(len(codes)), counts)
        places = np.arange(len(rows)) + (self._starts[codes] - np.cumsum(counts) + counts)[rows]
        return {"rows": pa.array(rows), "matches": pa.array(self._order[places])}


def places_of(ids: Array, size: int) -> Array:
    """For each id below `size`, its place among `ids`, or else their count."""
    places = np.full(size, len(ids))
    places[ids] = np.arange(len(ids))
    return places


def decoded(name: str, places: Array, lowest: int, values: pa.Array, column: pa.Array) -> pa.Array:
    """`places` starts at the id `lowest`, and `values` ends with a null."""
    array = elements(column)
    ids = np.where(buffers.present(array), buffers.words(array) - lowest, 0)
    if len(wrong := np.flatnonzero(buffers.present(array) & ((ids < 0) | (ids >= len(places))))):
        raise RowFault(
            row_of_element(column, int(wrong[0])),
            f"Column {name} holds {array[wrong[0]]}",
            f", and this workflow gives it the ids {lowest:,} to {lowest + len(places) - 1:,}.",
        )
    ids[~buffers.present(array)] = len(places)
    return with_elements(column, values.take(np.append(places, len(values) - 1)[ids]))


def values_at_ranks(frame: Frame, before: int, ranks: Sequence[int]) -> tuple[dict[int, int | float], int]:
    """From a run of rising values with their counts, which `before` values precede. Also how many precede the next."""
    ends = before + np.cumsum(buffers.values(frame["count"]))
    after = int(ends[-1]) if len(ends) else before
    return {r: frame["value"][np.searchsorted(ends, r, "right")].as_py() for r in ranks if before <= r < after}, after


def squeezed_into(dtype: str, column: pa.Array) -> pa.Array:
    """Give a column as a narrower type, for a digest. A value that the type lacks becomes some of its hash."""
    values, kind = elements(column), arrow_type(dtype)
    if values.null_count == len(values):
        return with_elements(column, pa.nulls(len(values), kind))
    squeezed = pa.array(host_engine().hashes(values), mask=~buffers.present(values)).cast(kind, safe=False)
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        narrowed = values.cast(kind, safe=False)
        squeezed = pc.if_else(pc.equal(narrowed.cast(values.type, safe=False), values), narrowed, squeezed)
    return with_elements(column, squeezed)
