"""Adding up batches of rows by key, into the rows that `keyed/sums.py` describes.

Keys are numbered as they come, with null as 0. A cell is a key's number and a fold, and each slot has a total by cell.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Engine, Frame, concat_frames, frame_rows
from gpu_etl.engines.cpu import buffers, tables, taking, tallies
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.hashes import key_words
from gpu_etl.engines.cpu.number_slots import fold_pairs
from gpu_etl.engines.keyed import sums
from gpu_etl.engines.keyed.sums import COUNT, HIGHEST, LOWEST, ROWS, SQUARES, SUM, slot_of
from gpu_etl.engines.portable import ordered_words, rows_where

COMBINE_ROWS = 1 << 23  # fewer waiting rows than this are not worth combining
MOST_CELLS = 1 << 23  # of keys times folds, before they are turned into rows
STEP_ROWS = 1 << 18  # rows that are added at a time, so that their digits stay in the cache
ROW_BYTES = 24  # of a row of sums: its value, slot and amount


def combine_sums(engine: Engine, frames: Sequence[Frame]) -> Frame:
    """Implement `Engine.combine_sums`, with a hash table of keys and slots."""
    frame = concat_frames(engine, frames)
    value = frame["value"]
    slots = buffers.values(frame["slot"])
    amounts = np.array(buffers.values(frame["amount"]))
    keys = key_words(value.dictionary_encode().indices if buffers.is_text(value) else value)
    is_extreme = sums.holds_extreme(slots)
    is_first = np.empty(len(value), np.bool_)
    fold_pairs(keys, slots, amounts, is_extreme, np.full(2 * len(value) + 1, -1, np.int32), is_first)
    combined = frame | {"amount": buffers.to_array(amounts, pa.int64())}
    return rows_where(engine, combined, is_first & (is_extreme | (amounts != 0)))


class HashingSummer:
    """The CPU's `Summer`. It sums into cells, and turns those into rows when they are many."""

    def __init__(self, engine: Engine, key_dtype: str, measures: Collection[int], folds: int) -> None:
        self._engine = engine
        self._key_type = arrow_type(key_dtype)
        self._measures = measures
        self._folds = folds
        self._parts: list[Frame] = []
        self._cells: _Cells | None = None

    @property
    def nbytes(self) -> int:
        in_rows = 4 * sum(column.nbytes for part in self._parts for column in part.values())
        if not self._cells:
            return in_rows
        return in_rows + self._cells.nbytes + 2 * ROW_BYTES * self._cells.most_rows

    def add(self, key: pa.Array, columns: Sequence[pa.Array], folds: Array | None) -> None:
        step = min(STEP_ROWS, MOST_CELLS // self._folds)
        for start in range(0, len(key), step):
            if not self._cells:
                self._cells = _Cells(self._engine, self._key_type, len(columns), self._measures, self._folds)
            rows = slice(start, start + step)
            self._cells.add(key[rows], [column[rows] for column in columns], None if folds is None else folds[rows])
            if self._cells.cells > MOST_CELLS:
                self._turn_into_rows()

    def flush(self) -> list[Frame]:
        self._turn_into_rows()
        parts = self._parts
        self._parts = []
        return parts

    def _turn_into_rows(self) -> None:
        """Turn the cells into a part, and combine the parts once the later ones outgrow the first."""
        if self._cells:
            self._parts.append(self._cells.rows())
            self._cells = None
        if self._parts and sum(map(frame_rows, self._parts[1:])) > max(frame_rows(self._parts[0]), COMBINE_ROWS):
            self._parts = [combine_sums(self._engine, self._parts)]


class _Cells:
    """Counts, exact sums and extremes by key and fold, with a total for each place that a sum has digits in."""

    def __init__(self, engine: Engine, kind: pa.DataType, columns: int, measures: Collection[int], folds: int) -> None:
        self._engine = engine
        self._numbering = tables.Numbering(kind)
        self._columns = columns
        self._measures = measures
        self._folds = folds
        self._totals: dict[tuple[int, int, int], _Totals] = {}  # by column, measure and place

    @property
    def cells(self) -> int:
        return self._numbering.count * self._folds

    @property
    def most_rows(self) -> int:
        """An upper bound on the rows that `rows` would give."""
        return (1 + self._columns) * self._totals_of(0, ROWS).filled + sum(own.filled for own in self._totals.values())

    @property
    def nbytes(self) -> int:
        return self._numbering.nbytes + sum(own.nbytes for own in self._totals.values())

    def add(self, key: pa.Array, columns: Sequence[pa.Array], folds: Array | None) -> None:
        """Add a batch: each row's key, its values, and its fold."""
        cells = self._numbering.of(key)
        if folds is not None:
            cells = cells * self._folds + folds.astype(np.int32)
        self._totals_of(0, ROWS).add(cells, None, self.cells)
        for number, column in enumerate(columns):
            own = cells
            if column.null_count:  # COUNT tallies the nulls, which are few, and `_slots` takes them from the rows
                valid = buffers.present(column)
                self._totals_of(number, COUNT).add(cells[~valid], None, self.cells)
                own = cells[valid]
                column = column.drop_null()
            if len(column) and self._measures:
                self._add_values(number, own, column)

    def _add_values(self, number: int, cells: Array, column: pa.Array) -> None:
        """Add the values of column `number`, which has no nulls, to each wanted measure of their cells."""
        for measure in {LOWEST, HIGHEST}.intersection(self._measures):  # complemented, the lowest is a highest too
            words = ordered_words(self._engine, column, self._engine.dtype_of(column))
            self._totals_of(number, measure).add(cells, ~words if measure == LOWEST else words, self.cells)
        if SUM not in self._measures:
            return
        digits, places, signs = self._split_digits(column)
        used = (np.flatnonzero(np.bincount(places - places.min())) + places.min()).tolist()
        signed = [digit * signs for digit in digits] if signs.min() < 0 else digits
        for place in used:
            rows = np.flatnonzero(places == place) if len(used) > 1 else slice(None)
            terms: list[tuple[int, int, Iterator[Array]]] = [(SUM, place, (digit[rows] for digit in signed))]
            if SQUARES in self._measures:
                wide_digits = [digit[rows].astype(np.int64, copy=False) for digit in digits]
                terms.append((SQUARES, 2 * place, sums.square_digits(wide_digits)))
            own = cells[rows]
            for measure, lowest, amounts in terms:
                for rank, digit in enumerate(amounts, lowest):
                    if digit.any():
                        self._totals_of(number, measure, rank).add(own, digit, self.cells)

    def _split_digits(self, column: pa.Array) -> sums.Digits:
        """Split numbers into digits. Small integers, such as labels, are their own, with one place and sign for all."""
        numbers = buffers.values(column)
        if numbers.dtype.kind != "f" and numbers.min() >= 0 and numbers.max() <= sums.DIGIT:
            return sums.Digits([numbers.astype(np.int32, copy=False)], np.zeros(1, np.int64), np.ones(1, np.int64))
        return sums.split_digits(self._engine, column)

    def _totals_of(self, column: int, measure: int, place: int = 0) -> "_Totals":
        """Give the totals of one slot, making them on first use."""
        name = (column, measure, place)
        if name not in self._totals:
            self._totals[name] = _Totals(measure in (LOWEST, HIGHEST))
        return self._totals[name]

    def rows(self) -> Frame:
        """Give the totals as a row for each key and slot. This uses them up."""
        found = [(slot, where, amounts[where]) for slot, where, amounts in self._slots()]
        numbers, slots, amounts = (buffers.allocate(sum(len(own[1]) for own in found), np.int64) for _ in range(3))
        stop = 0
        while found:
            slot, cells, own = found.pop()
            span = slice(stop, stop + len(cells))
            stop = span.stop
            codes, folds = np.divmod(cells, self._folds) if self._folds > 1 else (cells, 0)
            numbers[span] = codes
            slots[span] = slot | (folds << 1)
            amounts[span] = own
            slots[span][: np.searchsorted(codes, 1)] |= 1  # the lowest bit marks the null key, whose number is 0
        value = taking.take(self._numbering.keys(), numbers)
        return {
            "value": value,
            "slot": buffers.to_array(slots, pa.int64()),
            "amount": buffers.to_array(amounts, pa.int64()),
        }

    def _slots(self) -> Iterator[tuple[int, Array, Array]]:
        """Yield each slot, with the cells that have it and every cell's amount. Totals are dropped as they are read."""
        rows = self._totals.pop((0, ROWS, 0)).whole(self.cells)
        seen = np.flatnonzero(rows != 0)
        yield slot_of(0, ROWS), seen, rows
        for column in range(self._columns):
            nulls = self._totals.pop((column, COUNT, 0), None)
            counts = rows - nulls.whole(self.cells) if nulls else rows
            counted = np.flatnonzero(counts != 0) if nulls else seen
            yield slot_of(column, COUNT), counted, counts
            for name in [name for name in self._totals if name[0] == column]:
                totals = self._totals.pop(name)
                amounts = totals.whole(self.cells)
                yield slot_of(*name), counted if totals.is_highest else np.flatnonzero(amounts != 0), amounts


class _Totals:
    """One slot's sum, or maximum, for each cell.

    Rows wait until they outnumber the cells that would have to be added for them, so a rare slot takes little room.
    """

    def __init__(self, is_highest: bool) -> None:
        self.is_highest = is_highest
        self._totals = np.empty(0, np.int64)
        self._waiting: list[tuple[Array, Array | None]] = []
        self._waiting_rows = 0
        self.filled = 0  # at most so many cells have an amount

    @property
    def nbytes(self) -> int:
        return self._totals.nbytes + 12 * self._waiting_rows

    def add(self, cells: Array, amounts: Array | None, size: int) -> None:
        """Add an amount to each of these cells, or 1 if there are no amounts. `size` is the number of all cells."""
        self._waiting_rows += len(cells)
        self.filled = min(size, self.filled + len(cells))
        if self._waiting_rows < size - len(self._totals):
            # The amounts are copied, since they may be a view that would keep a whole partition in memory.
            self._waiting.append((cells, None if amounts is None else amounts.copy()))
        else:
            self._waiting.append((cells, amounts))
            self._settle(size if size <= len(self._totals) else 3 * size // 2)

    def whole(self, size: int) -> Array:
        """Give the totals of all `size` cells."""
        self._settle(size)
        return self._totals[:size]

    def _settle(self, size: int) -> None:
        """Grow to at least `size` cells, and add the waiting rows to them."""
        old = self._totals
        if size > len(old):
            self._totals = np.empty(size, np.int64)
            self._totals[: len(old)] = old
            self._totals[len(old) :] = -(2**63) if self.is_highest else 0
        for cells, amounts in self._waiting:
            if amounts is not None and self.is_highest:
                np.maximum.at(self._totals, cells, amounts)
            else:
                tallies.add_to_cells(self._totals, cells, amounts)
        self._waiting = []
        self._waiting_rows = 0
