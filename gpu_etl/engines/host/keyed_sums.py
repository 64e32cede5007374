"""Exact sums for each key, as rows of (`value`, `slot`, `amount`). docs/formats.md says what a slot is.

A number is cut into digits of 24 bits on one fixed grid, and each place's digits are added up as integers. So no order
of adding can change a sum, and later data can be added to it.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, column_schema
from gpu_etl.engines.base import Frame, IdRule, concat_frames
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.groups import changes
from gpu_etl.engines.host.tuples import from_ordered, words_of

ROWS, COUNT, SUM, SQUARES, LOWEST, HIGHEST = range(6)
BITS = 24
_DIGIT = (1 << BITS) - 1
_UNITS = 128  # the place of the digit that counts ones


def _slot(column: int, measure: int, place: int = 0) -> int:
    """Without its fold and its flag for the null key, which fill the last nine bits."""
    return column << 20 | measure << 17 | (place + _UNITS) << 9


def folds_of(seed: int | None, count: int, position: int, rows: int) -> Array:
    from gpu_etl.engines.cpu.hashes import random_words

    if count == 1:
        return np.zeros(rows, np.int64)
    if seed is None:
        return np.arange(position, position + rows) % count
    return (random_words(seed, 0, position, rows) % np.uint64(count)).view(np.int64)


def _digits(array: pa.Array) -> tuple[list[Array], Array, Array]:
    """Each value's digits from the lowest up, the place of the lowest, and its sign. A null counts as 0."""
    numbers = np.where(buffers.present(array), buffers.values(array), 0) if array.null_count else buffers.values(array)
    if numbers.dtype.kind != "f" and numbers.min(initial=0) >= 0 and numbers.max(initial=0) <= _DIGIT:
        return [numbers.astype(np.int32, copy=False)], np.zeros(1, np.int64), np.ones(1, np.int64)
    if numbers.dtype.kind == "f":
        fractions, exponents = np.frexp(np.abs(numbers.astype(np.float64)))
        sizes, (places, shifts) = np.ldexp(fractions, 53).astype(np.uint64), np.divmod(exponents - 53, BITS)
    else:
        sizes = numbers if numbers.dtype == np.uint64 else np.abs(numbers.astype(np.int64)).view(np.uint64)
        places = shifts = np.zeros(len(numbers), np.int64)
    shifts = shifts.astype(np.uint64)
    upper = sizes >> np.uint64(BITS) - shifts
    digits = [sizes << shifts, upper, upper >> np.uint64(BITS), upper >> np.uint64(2 * BITS)]
    return [digit.view(np.int64) & _DIGIT for digit in digits], places, np.where(numbers < 0, -1, 1)


def _squared(digits: Sequence[Array]) -> Iterator[Array]:
    carry, digits = np.zeros(len(digits[0]), np.int64), [digit.astype(np.int64, copy=False) for digit in digits]
    for place in range(2 * len(digits)):
        carry = carry + sum(digit * digits[place - n] for n, digit in enumerate(digits) if 0 <= place - n < len(digits))
        yield carry & _DIGIT
        carry = carry >> BITS


def copied(key: pa.Array, columns: Sequence[pa.Array], folds: Array) -> list[pa.Array]:
    """For keeping: a column may be a view of all that its partition was parsed into."""
    return [pa.concat_arrays([column]) for column in (key, *columns)] + [buffers.to_array(folds, pa.uint8())]


def partial_sums(
    key: pa.Array, columns: Sequence[pa.Array], measures: Collection[int], folds: pa.Array, fold_count: int
) -> Frame:
    """Of some rows. A key and slot may come more than once."""
    from gpu_etl.engines.cpu.tallies import cell_totals

    stand_in = pa.array([""]) if buffers.is_text(key) else buffers.to_array(np.zeros(1, np.int64), key.type)
    engine = host_engine()
    counter = engine.counter(column_schema("", key.type).dtype)
    counter.add(key)
    keys = engine.concat([distinct := counter.result()[0], stand_in]).cast(key.type)
    numbers = engine.build_lookup([(distinct, engine.sequence(0, len(distinct)))], len(distinct))
    size, found = (len(distinct) + 1) * fold_count, list[tuple[pa.Array, ...]]()
    cells = buffers.values(numbers.probe(key, IdRule(len(distinct), 0, 1, "int32" if size < 2**31 else "int64")))
    cells = cells * fold_count + buffers.values(folds) if fold_count > 1 else cells

    def keep(slot: int, amounts: Array, taken: Array | None = None) -> None:
        where = np.flatnonzero(amounts != 0 if taken is None else taken)
        codes, fold = np.divmod(where, fold_count) if fold_count > 1 else (where, 0)
        found.append(
            (keys.take(codes), pa.array(slot | fold << 1 | (codes == len(distinct))), pa.array(amounts[where]))
        )

    def add_up(number: int, measure: int, digits: Iterator[Array], places: Array) -> None:
        used = np.unique(places).tolist()
        for rank, digit in enumerate(digits):
            for place in used if digit.any() else ():
                own = np.where(places == place, digit, 0) if used[1:] else digit
                keep(_slot(number, measure, place + rank), cell_totals(cells, size, own))

    keep(_slot(0, ROWS), rows := cell_totals(cells, size))
    for number, column in enumerate(columns):
        valid = buffers.present(column)
        keep(_slot(number, COUNT), counts := cell_totals(cells[valid], size) if column.null_count else rows)
        digits, places, signs = _digits(column)
        if SUM in measures:
            add_up(number, SUM, (digit * signs if signs.min() < 0 else digit for digit in digits), places)
        if SQUARES in measures:
            add_up(number, SQUARES, _squared(digits), 2 * places)
        for measure in {LOWEST, HIGHEST}.intersection(measures):  # complemented, the lowest is a highest too
            words, best = words_of(column)[valid], np.full(size, -(2**63))
            np.maximum.at(best, cells[valid], ~words if measure == LOWEST else words)
            keep(_slot(number, measure), best, counts)
    return dict(zip(("value", "slot", "amount"), map(engine.concat, zip(*found, strict=True)), strict=True))


def no_sums(dtype: str) -> Frame:
    return {"value": pa.array([], arrow_type(dtype)), "slot": pa.array([], "int64"), "amount": pa.array([], "int64")}


def combined(frames: Sequence[Frame]) -> Frame:
    """With one row for each key and slot."""
    from gpu_etl.engines.cpu.hashes import key_words
    from gpu_etl.engines.cpu.number_slots import fold_pairs

    frame = concat_frames(host_engine(), frames)
    value, slots, amounts = frame["value"], buffers.values(frame["slot"]), np.array(buffers.values(frame["amount"]))
    keys = key_words(value.dictionary_encode().indices if buffers.is_text(value) else value)
    is_extreme, is_first = slots & 7 << 17 >= LOWEST << 17, np.empty(len(value), np.bool_)
    fold_pairs(keys, slots, amounts, is_extreme, np.full(2 * len(value) + 1, -1, np.int32), is_first)
    kept = np.flatnonzero(is_first & (is_extreme | (amounts != 0)))
    return {"value": value.take(kept), "slot": frame["slot"].take(kept), "amount": pa.array(amounts[kept])}


class Figures:
    """A finished table, by key. After the rows of `keys` come one for the null key, and one for any unseen key."""

    def __init__(self, table: Frame, folds: int) -> None:
        self._slots, self._amounts, self._folds = buffers.values(table["slot"]), buffers.values(table["amount"]), folds
        self._is_first = changes(table["value"])  # the table is in order of key
        self.keys = table["value"].take(np.flatnonzero(self._is_first))

    @cached_property
    def _rows(self) -> Array:
        return np.where(self._slots & 1, len(self.keys), np.cumsum(self._is_first) - 1)

    def _exact(self, column: int, measure: int) -> tuple[Array, int]:
        """Whole numbers, by fold and key, and the power of two that they count in."""
        own = np.flatnonzero(self._slots >> 17 == _slot(column, measure) >> 17)
        places, cells = (self._slots[own] >> 9 & 255) - _UNITS, (self._slots[own] >> 1 & 255, self._rows[own])
        lowest = min(0, int(places.min(initial=0)))
        is_small = not places.any() and (measure not in (SUM, SQUARES) or np.abs(self._amounts[own]).sum() < 2**53)
        totals = np.zeros((self._folds, len(self.keys) + 2), np.int64 if is_small else object)
        amounts = self._amounts[own].astype(totals.dtype) << (BITS * (places - lowest)).astype(totals.dtype)
        np.add.at(totals, cells, amounts)
        return totals, BITS * lowest

    def statistic(self, column: int, name: str, dtype: str) -> pa.Array:
        """Over all folds, as int64, float64 or the column's `dtype`. Raises OverflowError."""
        if name == "count":
            rows = self._exact(0, ROWS)[0].sum(axis=0)
            return buffers.to_array(rows, pa.int64(), rows > 0)
        counts = self._exact(column, COUNT)[0].sum(axis=0)
        if name in ("min", "max"):
            words = self._exact(column, LOWEST if name == "min" else HIGHEST)[0].sum(axis=0)
            return from_ordered(~words if name == "min" else words, dtype, counts > 0)
        by_fold, power = self._exact(column, SUM)
        sums = by_fold.sum(axis=0)
        if name == "sum" and "float" not in dtype:
            return buffers.to_array(sums.astype(np.int64), pa.int64(), counts > 0)
        if name in ("sum", "mean"):
            divisors = np.maximum(counts, 1) if name == "mean" else np.ones_like(counts)
            return buffers.to_array(_ratio(sums, divisors, power), pa.float64(), counts > 0)
        squares, square_power = self._exact(column, SQUARES)
        low, n, sums = min(square_power, 2 * power), counts.astype(object), sums.astype(object)
        spread = (n * squares.sum(axis=0).astype(object) << square_power - low) - (sums * sums << 2 * power - low)
        variances = _ratio(spread, np.maximum(n * (n - 1), 1), low)
        return buffers.to_array(np.sqrt(variances) if name == "std" else variances, pa.float64(), counts > 1)

    def encodings(self, column: int, smoothing: float, mean: float | None) -> pa.Array:
        """For each fold, every key's without that fold; and then every key's with them all."""
        (sums, power), counts = self._exact(column, SUM), self._exact(column, COUNT)[0]
        if mean is None:
            mean = int(sums.sum()) / (max(1, int(counts.sum())) << -power)
        sums, counts = (np.vstack([each.sum(axis=0) - each, each.sum(axis=0)]).ravel() for each in (sums, counts))
        with np.errstate(all="ignore"):
            smoothed = (_ratio(sums, np.ones_like(counts), power) + smoothing * mean) / (counts + smoothing)
        return pa.array(np.where(counts > 0, smoothed, mean))


def _ratio(numerators: Array, denominators: Array, power: int) -> Array:
    """numerators * 2 ** power / denominators, rounded once. `power` is at most 0."""
    if numerators.dtype != object:
        return numerators / denominators
    return (numerators / (denominators.astype(object) << -power)).astype(np.float64)
