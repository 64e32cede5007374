"""Small jobs on the rows of tables, on the host."""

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


def with_null_row(*parts: pa.Array) -> pa.Array:
    """Join the parts of a column, and append one null for a take to point at where there is no value."""
    if buffers.is_text(parts[0]) and sum(part.nbytes for part in parts) >= 2**31:
        parts = tuple(part.cast(pa.large_string()) for part in parts)
    return host_engine().concat([*parts, pa.nulls(1, parts[0].type)])


def value_bytes(column: pa.Array) -> int:
    """Give the size of a column's values and offsets. Unlike `nbytes`, it adds up over the column's slices."""
    values = elements(column)
    if values is not column:
        return 4 * len(column) + value_bytes(values)
    if buffers.is_text(column):
        return 4 * len(column) + (pc.sum(pc.binary_length(column)).as_py() or 0)
    return 0 if pa.types.is_null(column.type) else len(column) * max(1, column.type.bit_width // 8)


def spell_rows(frame: Frame) -> pa.Array:
    """Spell each row as one string, so that two are equal exactly when their rows are."""
    members = [pa.array(map(repr, c.to_pylist()), pa.string()) if elements(c) is not c else c for c in frame.values()]
    return host_engine().joined_keys(members)


def first_of_each(column: pa.Array) -> Array:
    """Give the first row of each distinct value of a column that has no nulls, in rising order."""
    codes = buffers.values(column.dictionary_encode().indices)
    # Values are numbered as they first come, so a new one is where the highest code so far rises.
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def rows_among(frame: Frame, name: str, wanted: pa.Array) -> Frame:
    """Keep the rows whose value in this column is one of the wanted ones."""
    is_wanted = pc.is_in(frame[name], key_of(host_engine(), wanted))
    return {own: column.filter(is_wanted) for own, column in frame.items()}


def offsets_by_id(ids: Array, size: int) -> Array:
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
    """What `values_at_ranks` finds in one frame."""

    by_rank: dict[int, int | float]
    values_so_far: int  # up to the end of the frame


def values_at_ranks(frame: Frame, before: int, ranks: Sequence[int]) -> RankedValues:
    """Find those of the ranks that fall in a frame of rising `value` and `count`, which `before` values precede."""
    ends = before + np.cumsum(buffers.values(frame["count"]))
    after = int(ends[-1]) if len(ends) else before
    inside = [rank for rank in ranks if before <= rank < after]
    return RankedValues({rank: frame["value"][np.searchsorted(ends, rank, "right")].as_py() for rank in inside}, after)


def squeezed_into(dtype: str, column: pa.Array) -> pa.Array:
    """Give a column as a narrower type, for a digest. A value that the type cannot hold is replaced by its hash."""
    values = elements(column)
    kind = arrow_type(dtype)
    if values.null_count == len(values):
        return with_elements(column, pa.nulls(len(values), kind))
    squeezed = pa.array(host_engine().hashes(values), mask=~buffers.present(values)).cast(kind, safe=False)
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        narrowed = values.cast(kind, safe=False)
        squeezed = pc.if_else(pc.equal(narrowed.cast(values.type, safe=False), values), narrowed, squeezed)
    return with_elements(column, squeezed)
