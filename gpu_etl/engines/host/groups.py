"""Rows sorted into groups, what sums a group up, and what looks along it.

A group is always whole, and its rows in one fixed order, so plain floating-point sums give one answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.errors import RowFault
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.host.text_and_times import ticks_per_second
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.engines.host.tuples import words_of

OF_NUMBERS = ("sum", "mean", "median", "std", "var")
AGGREGATES = ("list", "first", "last", "min", "max", "count", "nunique", *OF_NUMBERS)
LARGE_INTEGER = 2.0**52  # from here on, float64 has no room for a fraction
_LOW_HALF = 2**32 - 1


def _order(columns: Sequence[pa.Array], descending: bool = False) -> Array:
    """Stable, with nulls last. The first column always rises."""
    from gpu_etl.engines.cpu.sorting import sort_order

    keys: list[tuple[pa.Array, bool]] = []
    for number, column in enumerate(columns):
        if column.null_count:
            keys.append((column.is_null(), False))
            column = column.fill_null(column.drop_null()[0]) if column.null_count < len(column) else column.is_null()
        keys.append((column, descending and number > 0))
    return sort_order(*zip(*keys, strict=True))


def _take(column: pa.Array, rows: Array) -> pa.Array:
    return host_engine().take(column, rows)


def changes(column: pa.Array) -> Array:
    """True for the first row, and for each that differs from the one before."""
    unequal = pc.not_equal(column[1:], column[:-1])
    differs = (buffers.values(unequal) != 0) | ~buffers.present(unequal)
    return np.concatenate([np.ones(min(1, len(column)), np.bool_), differs])


class Groups:
    """By rising key, which is never null; then by the `sort` columns; then as the rows came."""

    def __init__(self, key: pa.Array, sort: Sequence[pa.Array]) -> None:
        self._columns = [key, *sort]
        self.order = _order(self._columns)
        self.is_first = changes(_take(key, self.order))
        self.starts = np.flatnonzero(self.is_first)
        self.edges = np.append(self.starts, len(key))
        self._last_sorted: tuple[pa.Array, pa.Array] | None = None

    def in_order(self, column: pa.Array) -> pa.Array:
        """Give a column's values in the groups' order. The last is kept, since functions often share a column."""
        if self._last_sorted is None or self._last_sorted[0] is not column:
            self._last_sorted = column, _take(column, self.order)
        return self._last_sorted[1]

    @cached_property
    def numbers(self) -> Array:
        """Of each sorted row's group."""
        return np.cumsum(self.is_first) - 1

    @cached_property
    def falling_order(self) -> Array:
        return _order(self._columns, descending=True)

    def sums(self, values: Array) -> Array:
        if values.dtype.kind == "f":  # strictly from the left, which NumPy's other sums are not
            return np.bincount(self.numbers, values, len(self.starts))
        return np.add.reduceat(values, self.starts, dtype=np.int64)

    def rounded_sums(self, values: Array) -> Array:
        """Sum each group as float64. Integers are added exactly, in two halves, and only the result is rounded."""
        if values.dtype.kind == "f":
            return self.sums(values.astype(np.float64))
        words = values if values.dtype == np.uint64 else values.astype(np.int64)
        high, low = (self.sums(half.astype(np.int64)) for half in (words >> 32, words & _LOW_HALF))
        return (high + (low >> 32)) * 2.0**32 + (low & _LOW_HALF)


@dataclass(frozen=True)
class Aggregate:
    """Gives a row for each group. A fault's row is the group's number."""

    label: str
    column: str
    ascending: bool = True
    text_order: TextOrder | None = None  # for the lowest and the highest of text

    def __call__(self, groups: Groups, column: pa.Array) -> Column:
        if self.label in ("first", "last"):
            return _take(column, groups.order[groups.starts if self.label == "first" else groups.edges[1:] - 1])
        if self.label == "list":
            elements = _take(column, groups.order if self.ascending else groups.falling_order)
            return pa.ListArray.from_arrays(buffers.to_array(groups.edges, pa.int64()).cast(pa.int32()), elements)
        values = groups.in_order(column)
        counts = groups.sums(buffers.present(values)) if values.null_count else np.diff(groups.edges)
        if self.label == "count":
            return buffers.to_array(counts, pa.int32())
        if self.label in ("min", "max") and _has_no_twins(values):
            return self._extreme(groups, values, counts)
        if self.label in ("min", "max", "median", "nunique"):
            rising = _order([pa.array(groups.numbers), self._sort_keys(groups, values)])
            return self._by_rank(groups, _take(values, rising), counts)
        numbers = np.where(buffers.present(values), buffers.values(values), 0)
        if self.label == "sum" and numbers.dtype.kind != "f":
            exact = groups.sums(numbers.astype(np.int64))
            if len(wrapped := np.flatnonzero(np.abs(groups.sums(numbers.astype(np.float64)) - exact) > 2.0**63)):
                before = f"Groupby's sum of column {self.column} overflows int64"
                raise RowFault(int(wrapped[0]), before, ".\nCast the column to float64 first.")
            return buffers.to_array(exact, pa.int64(), counts > 0)
        with np.errstate(all="ignore"):
            if self.label == "sum":
                return reals(groups.rounded_sums(numbers), counts > 0)
            if self.label == "mean":
                return reals(groups.rounded_sums(numbers) / counts, counts > 0)
            variance = _variances(groups, values, counts)
            return reals(np.sqrt(variance) if self.label == "std" else variance, counts > 1)

    def _sort_keys(self, groups: Groups, values: pa.Array) -> pa.Array:
        try:
            return self.text_order.sort_keys(values) if self.text_order else values
        except RowFault as fault:
            fault.row = int(groups.numbers[fault.row])
            raise

    def _extreme(self, groups: Groups, values: pa.Array, counts: Array) -> Column:
        numbers = buffers.values(values)
        best, worst = (np.minimum, np.max) if self.label == "min" else (np.maximum, np.min)
        if values.null_count:
            valid = buffers.present(values)
            numbers = np.where(valid, numbers, worst(numbers[valid]))
        return buffers.to_array(best.reduceat(numbers, groups.starts), values.type, counts > 0)

    def _by_rank(self, groups: Groups, rising: pa.Array, counts: Array) -> Column:
        def at(ranks: Array) -> pa.Array:
            return _take(rising, groups.starts + np.maximum(ranks, 0))

        if self.label == "nunique":
            return pa.array(groups.sums((changes(rising) | groups.is_first) & buffers.present(rising)), pa.int32())
        if self.label != "median":
            return at((counts - 1) * (self.label == "max"))
        low, high = (buffers.values(at(rank)) for rank in ((counts - 1) // 2, counts // 2))
        if low.dtype.kind != "f":  # halved first, so that the sum is exact and cannot overflow
            return reals(low // 2 + high // 2 + (low % 2 + high % 2) / 2, counts > 0)
        with np.errstate(all="ignore"):
            return reals(low.astype(np.float64) / 2 + high.astype(np.float64) / 2, counts > 0)


def _variances(groups: Groups, values: pa.Array, counts: Array) -> Array:
    """Give each group's sample variance. `values` are in the groups' order."""
    is_present = buffers.present(values)
    numbers = np.where(is_present, buffers.values(values), 0).astype(np.float64)
    if pa.types.is_integer(values.type):
        # Large integers are measured from one of their group, before float64 rounds their differences away.
        last_present = np.maximum.reduceat(np.where(is_present, np.arange(len(values)), 0), groups.starts)
        origin_rows = last_present[groups.numbers]
        is_large = is_present & (np.abs(numbers[origin_rows]) >= LARGE_INTEGER)
        numbers = np.where(is_large, differences(values, _take(values, origin_rows)), numbers)
    means = groups.sums(numbers) / counts
    deviations = np.where(is_present, numbers - means[groups.numbers], 0)
    return groups.sums(deviations * deviations) / (counts - 1)


def _has_no_twins(values: pa.Array) -> bool:
    """Whether it has numbers, and equal ones are the same. Between 0.0 and -0.0, the order of rows chooses."""
    if not isinstance(values, pa.NumericArray) or values.null_count == len(values):
        return False
    return not pa.types.is_floating(values.type) or not (buffers.words(values) == -(2**63)).any()


def reals(values: Array, valid: Array) -> pa.Array:
    """NaN comes only from infinities. It stays one, so that it is not taken for a null."""
    return buffers.to_array(np.where(np.isnan(values), np.inf, values), pa.float64(), valid)


def differences(later: pa.Array, earlier: pa.Array) -> Array:
    """As float64. Integers are subtracted exactly, and then rounded; times give seconds."""
    if pa.types.is_floating(later.type):
        with np.errstate(all="ignore"):
            return buffers.values(later).astype(np.float64) - buffers.values(earlier)
    a, b = words_of(later), words_of(earlier)
    spans = (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64).astype(np.float64) * np.where(a < b, -1, 1)
    if pa.types.is_date(later.type):
        return spans * 86400
    return spans / ticks_per_second(later.type) if pa.types.is_temporal(later.type) else spans


@dataclass(frozen=True)
class Lag:
    """Gives a row for each sorted row."""

    shift: int
    label = "lag"

    @property
    def reach(self) -> tuple[int, int]:
        """How many rows before and after a row its result depends on."""
        return max(0, self.shift), max(0, -self.shift)

    def __call__(self, groups: Groups, column: pa.Array) -> Column:
        values, rows = groups.in_order(column), len(column)
        pairs = max(0, rows - abs(self.shift))
        # The rows that have a row `shift` places before them, and those rows.
        own, other = slice(rows - pairs, rows), slice(0, pairs)
        own, other = (own, other) if self.shift >= 0 else (other, own)
        is_present = buffers.present(values)
        spans, valid = np.zeros(rows), np.zeros(rows, np.bool_)
        spans[own] = differences(values[own], values[other])
        valid[own] = (groups.numbers[own] == groups.numbers[other]) & is_present[own] & is_present[other]
        return reals(spans, valid)


@dataclass(frozen=True)
class Sessions:
    """Numbers the sessions from 0, for each sorted row. Among many ranges of keys, each goes on from the last."""

    gap: float
    label = "sessions"
    reach = 1, 0

    def __call__(self, groups: Groups, column: pa.Array) -> Column:
        times, begins = groups.in_order(column), groups.is_first.copy()
        begins[1:] |= differences(times[1:], times[:-1]) > self.gap
        return buffers.to_array(np.cumsum(begins & buffers.present(times)) - 1, pa.int64(), buffers.present(times))


@dataclass(frozen=True)
class InOrder:
    """Gives each sorted row as it is."""

    label = "sort"

    def __call__(self, groups: Groups, column: pa.Array) -> Column:
        return groups.in_order(column)
