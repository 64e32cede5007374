"""Taking rows from a device column, filling its nulls, and joining columns end to end."""

from collections.abc import Sequence

import cupy as cp
import pyarrow as pa

from gpu_etl.engines.gpu.columns import Array, DeviceColumn, FlatColumn, ListColumn, edges_of, from_arrow, nothing
from gpu_etl.engines.gpu.kernels import strings


def take(column: DeviceColumn, rows: Array) -> DeviceColumn:
    """Give the rows with these numbers, in this order."""
    if not isinstance(column, ListColumn):
        return take_flat(column.flattened, rows)
    old_edges = column.edges
    starts = old_edges[rows]
    edges = edges_of(old_edges[1:][rows] - starts)
    positions = cp.arange(int(edges[-1]), dtype="int64")
    owners = cp.searchsorted(edges, positions, side="right") - 1
    elements = take_flat(column.elements, positions + (starts - edges[:-1])[owners])
    return ListColumn(elements, edges, valid=_take_validity(column, rows))


def take_flat(column: FlatColumn, rows: Array) -> FlatColumn:
    """Gather these rows of a column that has no lists."""
    valid = _take_validity(column, rows)
    if not column.is_text:
        return FlatColumn(column.dtype, column.values[rows], valid=valid)
    starts = column.offsets[rows]
    offsets = edges_of(column.offsets[1:][rows] - starts)
    return FlatColumn(column.dtype, strings.gather_bytes(column.values, starts, offsets), offsets, valid=valid)


def _take_validity(column: DeviceColumn, rows: Array) -> Array:
    return column.valid[rows] if len(column.valid) else column.valid


def take_or_default(column: FlatColumn, rows: Array, wanted: Array, default: FlatColumn) -> FlatColumn:
    """Take `rows` where `wanted` is not 0, and the one value of `default` elsewhere."""
    choices = concat_flat([column, default])
    return take_flat(choices, cp.where(wanted != 0, rows, len(column)))


def choose(mask: Array, chosen: DeviceColumn, other: DeviceColumn) -> DeviceColumn:
    """Implement `Engine.choose`."""
    rows = cp.arange(len(chosen), dtype="int64")
    return take(concat([chosen, other]), cp.where(mask, rows, rows + len(chosen)))


def repeat(value: pa.Scalar, rows: int) -> DeviceColumn:
    """Implement `Engine.repeat`."""
    return take(from_arrow(pa.repeat(value, 1)), cp.zeros(rows, "int64"))


def fill_nulls(column: FlatColumn, value: FlatColumn) -> FlatColumn:
    """Put the one value of `value` in the place of each null."""
    if not len(column.valid):
        return column
    return take_or_default(column.without_validity(), cp.arange(len(column), dtype="int64"), column.valid, value)


def concat(columns: Sequence[DeviceColumn]) -> DeviceColumn:
    """Join columns of one type end to end."""
    if len(columns) == 1:
        return columns[0]
    elements = concat_flat([column.flattened for column in columns])
    offsets = [column.offsets for column in columns if isinstance(column, ListColumn)]
    if not offsets:
        return elements
    return ListColumn(elements, _concat_offsets(offsets), valid=_concat_validity(columns))


def concat_flat(columns: Sequence[FlatColumn]) -> FlatColumn:
    """Join columns of one type, without lists, end to end."""
    first = columns[0]
    if len(columns) == 1:
        return first
    values = cp.concatenate([column.own_values for column in columns])
    offsets = _concat_offsets([column.offsets for column in columns]) if first.is_text else first.offsets
    return FlatColumn(first.dtype, values, offsets, valid=_concat_validity(columns))


def _concat_offsets(parts: Sequence[Array]) -> Array:
    """Give the offsets of several columns' strings or lists, once they are joined end to end."""
    return edges_of(cp.concatenate([offsets[1:] - offsets[:-1] for offsets in parts]))


def _concat_validity(columns: Sequence[DeviceColumn]) -> Array:
    if not any(len(column.valid) for column in columns):
        return nothing("uint8")
    return cp.concatenate([column.valid_flags() for column in columns])
