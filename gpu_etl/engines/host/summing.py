"""Adding up batches of rows by key, into the rows that `keyed_sums.py` describes.

Keys are numbered as they come, with null as 0. A cell is a key's number and a fold, and each slot has a total by cell.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers, tables, tallies
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.keyed_sums import BITS, COUNT, HIGHEST, LOWEST, ROWS, SQUARES, SUM, slot_of
from gpu_etl.engines.host.tuples import words_of

_DIGIT = (1 << BITS) - 1


class Summer:
    """Accumulates counts, exact sums and extremes by key and fold.

    A sum is kept as digits of BITS bits, with a total for each digit's place, so that nothing is ever rounded.
    """

    def __init__(self, kind: pa.DataType, columns: int, measures: Collection[int], folds: int) -> None:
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

    def add(self, key: pa.Array, columns: Sequence[pa.Array], folds: Array) -> None:
        """Add a batch: each row's key, its values, and its fold."""
        cells = self._numbering.of(key)
        if self._folds > 1:
            cells = cells * self._folds + folds.astype(np.int32)
        self._totals_of(0, ROWS).add(cells, None, self.cells)
        for number, column in enumerate(columns):
            own = cells
            if column.null_count:  # they are what is tallied for a count, since most columns have none
                valid = buffers.present(column)
                self._totals_of(number, COUNT).add(cells[~valid], None, self.cells)
                own = cells[valid]
                column = column.drop_null()
            if len(column) and self._measures:
                self._add_values(number, own, column)

    def _add_values(self, number: int, cells: Array, column: pa.Array) -> None:
        """Add the values of column `number`, which has no nulls, to each wanted measure of their cells."""
        for measure in {LOWEST, HIGHEST}.intersection(self._measures):  # complemented, the lowest is a highest too
            self._totals_of(number, measure).add(
                cells, ~words_of(column) if measure == LOWEST else words_of(column), self.cells
            )
        if SUM not in self._measures:
            return
        digits, places, signs = _split_digits(buffers.values(column))
        used = (np.flatnonzero(np.bincount(places - places.min())) + places.min()).tolist()
        signed = [digit * signs for digit in digits] if signs.min() < 0 else digits
        for place in used:
            rows = np.flatnonzero(places == place) if len(used) > 1 else slice(None)
            terms: list[tuple[int, int, Iterator[Array]]] = [(SUM, place, (digit[rows] for digit in signed))]
            if SQUARES in self._measures:
                terms.append((SQUARES, 2 * place, _square([digit[rows] for digit in digits])))
            own = cells[rows]
            for measure, lowest, amounts in terms:
                for rank, digit in enumerate(amounts, lowest):
                    if digit.any():
                        self._totals_of(number, measure, rank).add(own, digit, self.cells)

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
            slots[span] = slot | folds << 1
            amounts[span] = own
            slots[span][: np.searchsorted(codes, 1)] |= 1  # the lowest bit marks the null key, whose number is 0
        value = host_engine().take(self._numbering.keys(), numbers)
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
        if self._waiting_rows < size - len(self._totals):  # they may be a view of a whole partition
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


def _split_digits(numbers: Array) -> tuple[list[Array], Array, Array]:
    """Split numbers into digits of BITS bits. Gives those from the lowest up, the lowest's place, and the signs."""
    if numbers.dtype.kind != "f" and numbers.min(initial=0) >= 0 and numbers.max(initial=0) <= _DIGIT:
        return [numbers.astype(np.int32, copy=False)], np.zeros(1, np.int64), np.ones(1, np.int64)
    if numbers.dtype.kind == "f":
        fractions, exponents = np.frexp(np.abs(numbers.astype(np.float64)))
        sizes = np.ldexp(fractions, 53).astype(np.uint64)
        places, shifts = np.divmod(exponents - 53, BITS)
    else:
        sizes = numbers if numbers.dtype == np.uint64 else np.abs(numbers.astype(np.int64)).view(np.uint64)
        places = shifts = np.zeros(len(numbers), np.int64)
    shifts = shifts.astype(np.uint64)
    upper = sizes >> np.uint64(BITS) - shifts
    digits = [sizes << shifts, upper, upper >> np.uint64(BITS), upper >> np.uint64(2 * BITS)]
    return [digit.view(np.int64) & _DIGIT for digit in digits], places, np.where(numbers < 0, -1, 1)


def _square(digits: Sequence[Array]) -> Iterator[Array]:
    """Yield the digits of each number's square, from the lowest up, by long multiplication."""
    carry = np.zeros(len(digits[0]), np.int64)
    digits = [digit.astype(np.int64, copy=False) for digit in digits]
    for place in range(2 * len(digits)):
        carry = carry + sum(digit * digits[place - n] for n, digit in enumerate(digits) if 0 <= place - n < len(digits))
        yield carry & _DIGIT
        carry = carry >> BITS
