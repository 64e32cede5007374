"""Adding up batches of rows by key, by sorting them, into the rows that `keyed/sums.py` describes.

A cell is a run of sorted rows with one key and one tag. A row's tag is its slot, or the last bits of one.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import cupy as cp

from gpu_etl.engines.base import Engine, Frame, concat_frames, frame_rows
from gpu_etl.engines.gpu.columns import Array, FlatColumn
from gpu_etl.engines.gpu.kernels.segments import reduce_segments
from gpu_etl.engines.gpu.ordering import group_rows
from gpu_etl.engines.gpu.selection import take_flat
from gpu_etl.engines.gpu.tables import MERGE_ROWS
from gpu_etl.engines.keyed import sums
from gpu_etl.engines.keyed.sums import COUNT, HIGHEST, LOWEST, ROWS, SQUARES, SUM, slot_of
from gpu_etl.engines.portable import LOW_HALF, SIGN, ordered_words, zero_filled


class _Cells(NamedTuple):
    rows: Array  # the ids of all rows, cell by cell
    edges: Array  # of the cells, in `rows`
    keys: FlatColumn  # of each cell
    tags: Array


class _Totals(NamedTuple):
    """One slot's amount for each cell, and whether the cell has that slot."""

    slot: int
    amounts: Array
    is_kept: Array


def _sort_into_cells(keys: FlatColumn, tags: Array) -> _Cells:
    """Bring the rows of each key and tag together. No key is null, and a tag is below 2 ** 32."""
    rows, key_starts = group_rows(keys)
    key_numbers = cp.searchsorted(key_starts, cp.arange(len(rows), dtype="int64"), side="right")
    cells = (key_numbers << 32) | tags[rows]
    by_cell = group_rows(FlatColumn("int64", cells))
    first_rows = by_cell.rows[by_cell.starts]
    edges = cp.concatenate([by_cell.starts, cp.full(1, len(rows), "int64")])
    return _Cells(rows[by_cell.rows], edges, take_flat(keys, rows[first_rows]), cells[first_rows] & LOW_HALF)


def _as_rows(cells: _Cells, totals: _Totals) -> Frame:
    """Give a row of sums for each cell that has the slot."""
    kept = cp.flatnonzero(totals.is_kept)
    return {
        "value": take_flat(cells.keys, kept),
        "slot": FlatColumn("int64", cells.tags[kept] | totals.slot),
        "amount": FlatColumn("int64", totals.amounts[kept]),
    }


def combine_sums(engine: Engine, frames: Sequence[Frame]) -> Frame:
    """Implement `Engine.combine_sums`."""
    frame = concat_frames(engine, frames)
    cells = _sort_into_cells(frame["value"], frame["slot"].values)
    amounts = frame["amount"].values[cells.rows]
    is_extreme = sums.holds_extreme(cells.tags)
    highest = reduce_segments(amounts, cells.edges, "max")
    combined = cp.where(is_extreme, highest, reduce_segments(amounts, cells.edges, "sum"))
    return _as_rows(cells, _Totals(0, combined, is_extreme | (combined != 0)))


class SortingSummer:
    """The GPU's `Summer`. It sums each batch by itself, and combines the batches' rows whenever they have doubled."""

    def __init__(self, engine: Engine, measures: Collection[int]) -> None:
        self._engine = engine
        self._measures = measures
        self._parts: list[Frame] = []

    @property
    def nbytes(self) -> int:
        return 4 * sum(column.nbytes for part in self._parts for column in part.values())

    def add(self, key: FlatColumn, columns: Sequence[FlatColumn], folds: Array | None) -> None:
        """Sum a batch by key and fold, and combine the waiting parts once they outgrow the combined one."""
        engine = self._engine
        is_null_key = (~engine.validity(key)).astype("int64")
        tags = is_null_key if folds is None else (folds << 1) | is_null_key
        cells = _sort_into_cells(zero_filled(engine, key).without_validity(), tags)
        sizes = cells.edges[1:] - cells.edges[:-1]
        found = [_as_rows(cells, _Totals(slot_of(0, ROWS), sizes, sizes > 0))]
        for number, column in enumerate(columns):
            totals = self._sum_column(number, take_flat(column, cells.rows), cells.edges)
            found += [_as_rows(cells, own) for own in totals]
        self._parts.append(concat_frames(engine, found))

        combined_rows, *waiting_rows = map(frame_rows, self._parts)
        if sum(waiting_rows) > max(combined_rows, MERGE_ROWS):
            with suppress(MemoryError):  # the parts stay as they are, to be flushed sooner
                self._parts = [combine_sums(engine, self._parts)]

    def flush(self) -> list[Frame]:
        parts = self._parts
        self._parts = []
        return parts

    def _sum_column(self, number: int, column: FlatColumn, edges: Array) -> Iterator[_Totals]:
        """Yield the slots of the summed column with this number, whose rows lie cell by cell."""
        engine = self._engine
        valid = engine.validity(column)
        counts = reduce_segments(valid.astype("int64"), edges, "sum")
        yield _Totals(slot_of(number, COUNT), counts, counts > 0)
        for measure in {LOWEST, HIGHEST}.intersection(self._measures):  # complemented, the lowest is a highest too
            words = ordered_words(engine, column, column.dtype)
            candidates = cp.where(valid, ~words if measure == LOWEST else words, SIGN)
            yield _Totals(slot_of(number, measure), reduce_segments(candidates, edges, "max"), counts > 0)
        if SUM not in self._measures:
            return
        digits, places, signs = sums.split_digits(engine, zero_filled(engine, column))
        yield from _sum_digits(number, SUM, [digit * signs for digit in digits], places, edges)
        if SQUARES in self._measures:
            yield from _sum_digits(number, SQUARES, list(sums.square_digits(digits)), places * 2, edges)


def _sum_digits(number: int, measure: int, digits: Sequence[Array], places: Array, edges: Array) -> Iterator[_Totals]:
    """Yield a measure's sums for each place. `places` has the place of each row's lowest digit."""
    rows, starts = group_rows(FlatColumn("int64", places))
    for lowest in cp.asnumpy(places[rows[starts]]).tolist():
        is_there = places == lowest
        for place, digit in enumerate(digits, lowest):
            amounts = reduce_segments(cp.where(is_there, digit, 0), edges, "sum")
            yield _Totals(slot_of(number, measure, place), amounts, amounts != 0)
