"""The aggregates of Groupby, which give a row for each group.

A group's rows are in one fixed order, so plain floating-point sums give one answer.
"""

from dataclasses import dataclass

import numpy as np

from gpu_etl.core.dtypes import FLOATS, INTEGERS
from gpu_etl.core.errors import RowFault
from gpu_etl.engines.base import Column, Engine, Integers, Reals
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.engines.keyed.groups import Groups, changes, order_with_nulls_last
from gpu_etl.engines.portable import (
    LOW_HALF,
    SIGN,
    differences,
    first_marked,
    from_ordered_words,
    ordered_words,
    reals,
    take_rows,
)

OF_NUMBERS = ("sum", "mean", "median", "std", "var")
AGGREGATES = ("list", "first", "last", "min", "max", "count", "nunique", *OF_NUMBERS)
LARGE_INTEGER = 2.0**52  # from here on, float64 has no room for a fraction


@dataclass(frozen=True)
class Aggregate:
    """The aggregate named `label`, as a function of groups and a column. A fault's row is the group's number."""

    label: str
    column: str  # its name, for messages
    ascending: bool = True
    text_order: TextOrder | None = None  # for the lowest and the highest of text

    def __call__(self, groups: Groups, column: Column) -> Column:
        engine = groups.engine
        if self.label == "first":
            return take_rows(engine, column, groups.order[groups.starts])
        if self.label == "last":
            return take_rows(engine, column, groups.order[groups.edges[1:] - 1])
        if self.label == "list":
            elements = take_rows(engine, column, groups.order if self.ascending else groups.falling_order)
            return engine.listed(elements, groups.edges, engine.arrays.full(len(groups.starts), True, "bool"))
        with np.errstate(all="ignore"):
            return self._of_values(_Values(groups, groups.in_order(column)))

    def _of_values(self, values: "_Values") -> Column:
        """Give an aggregate that skips nulls."""
        engine = values.engine
        counts = values.counts
        match self.label:
            case "count":
                return engine.from_words(counts, "int32")
            case "nunique":
                return engine.from_words(values.count_distinct(), "int32")
            case "min" | "max" if values.dtype == "string":
                ranks = (counts - 1) * (self.label == "max")
                return values.at_ranks(values.rising(self._sort_keys(values)), ranks)
            case "min" | "max":
                return values.extremes(is_lowest=self.label == "min")
            case "sum" if values.dtype not in FLOATS:
                return engine.from_words(self._integer_sums(values), "int64", counts > 0)
            case "sum":
                return real_column(engine, values.rounded_sums(), counts > 0)
            case "mean":
                return real_column(engine, values.rounded_sums() / counts, counts > 0)
            case "median":
                return real_column(engine, values.medians(), counts > 0)
        variances = values.variances()
        return real_column(engine, engine.arrays.sqrt(variances) if self.label == "std" else variances, counts > 1)

    def _sort_keys(self, values: "_Values") -> Column:
        """Give text whose bytes sort as the values should."""
        if self.text_order is None:
            return values.column
        try:
            return OnHost("the order of text", self.text_order)(values.engine, values.column)
        except RowFault as fault:
            fault.row = int(values.groups.numbers[fault.row])
            raise

    def _integer_sums(self, values: "_Values") -> Integers:
        """Sum integers exactly, and raise RowFault for a sum that int64 cannot hold."""
        exact = values.groups.sums(values.words())
        rough = values.groups.sums(values.reals())
        # A sum that has wrapped round is about 2 ** 64 away from the same sum in floats.
        wrapped = first_marked(values.engine, abs(rough - exact.astype("float64")) > 2.0**63)
        if wrapped is not None:
            raise self.overflow_fault(wrapped)
        return exact

    def overflow_fault(self, group: int) -> RowFault:
        """Make the error for a group whose sum int64 cannot hold."""
        before = f"Groupby's sum of column {self.column} overflows int64"
        return RowFault(group, before, ".\nCast the column to float64 first.")


class _Values:
    """A column in the groups' order. Its methods give something for each group, and skip nulls."""

    def __init__(self, groups: Groups, column: Column) -> None:
        self.groups = groups
        self.engine = groups.engine
        self.column = column
        self.dtype = self.engine.dtype_of(column)
        self._valid = self.engine.validity(column)
        self.counts = groups.count(self._valid)

    def words(self) -> Integers:
        """Give each row's integer, with 0 for null."""
        return self.engine.arrays.where(self._valid, self.engine.words(self.column), 0)

    def reals(self) -> Reals:
        """Give each row's number as float64, with 0 for null."""
        return self.engine.arrays.where(self._valid, reals(self.engine, self.column), 0.0)

    def rounded_sums(self) -> Reals:
        """Sum as float64. Integers are added exactly, in two halves, and only the result is rounded."""
        if self.dtype in FLOATS:
            return self.groups.sums(self.reals())
        words = self.words()
        high_halves = (words >> 32) & LOW_HALF if self.dtype == "uint64" else words >> 32
        high = self.groups.sums(high_halves)
        low = self.groups.sums(words & LOW_HALF)
        return (high + (low >> 32)).astype("float64") * 2.0**32 + (low & LOW_HALF).astype("float64")

    def variances(self) -> Reals:
        """Give the sample variances."""
        xp = self.engine.arrays
        groups = self.groups
        numbers = self.reals()
        if self.dtype in INTEGERS:
            # Large integers are measured from one of their group, before float64 rounds their differences away.
            origin_rows = self._last_rows(self._valid)[groups.numbers]
            origins = take_rows(self.engine, self.column, origin_rows)
            is_large = self._valid & (abs(numbers[origin_rows]) >= LARGE_INTEGER)
            numbers = xp.where(is_large, differences(self.engine, self.column, origins), numbers)
        means = groups.sums(numbers) / self.counts
        deviations = xp.where(self._valid, numbers - means[groups.numbers], 0.0)
        return groups.sums(deviations * deviations) / (self.counts - 1)

    def extremes(self, is_lowest: bool) -> Column:
        """Give the lowest or the highest values of fixed width. Of 0.0 and -0.0, the earlier row's is the lower."""
        xp = self.engine.arrays
        groups = self.groups
        words = ordered_words(self.engine, self.column, self.dtype)
        # Complemented, the lowest is a highest too.
        candidates = xp.where(self._valid, ~words if is_lowest else words, SIGN)
        if self.dtype not in FLOATS:  # equal integers are the same, so it does not matter which row has the best
            best = groups.maxima(candidates)
            return from_ordered_words(self.engine, ~best if is_lowest else best, self.dtype, self.counts > 0)
        is_best = self._valid & (candidates == groups.maxima(candidates)[groups.numbers])
        rows = self._first_rows(is_best) if is_lowest else self._last_rows(is_best)
        return take_rows(self.engine, self.column, rows)

    def _first_rows(self, mask: Integers) -> Integers:
        """Give each group's first row that the mask marks, or its last row if none is."""
        xp = self.engine.arrays
        marked = xp.where(mask, xp.arange(len(mask), dtype="int64"), len(mask))
        return xp.minimum(~self.groups.maxima(~marked), self.groups.edges[1:] - 1)

    def _last_rows(self, mask: Integers) -> Integers:
        """Give each group's last row that the mask marks, or its first row if none is."""
        xp = self.engine.arrays
        marked = xp.where(mask, xp.arange(len(mask), dtype="int64"), 0)
        return xp.maximum(self.groups.maxima(marked), self.groups.starts)

    def rising(self, sort_keys: Column) -> Column:
        """Give the column with each group sorted by these keys, and its nulls last."""
        group_numbers = self.engine.from_words(self.groups.numbers, "int64")
        return take_rows(self.engine, self.column, order_with_nulls_last(self.engine, [group_numbers, sort_keys]))

    def at_ranks(self, rising: Column, ranks: Integers) -> Column:
        """Take each group's value of a rank, from what `rising` gives. A group with no value gives null."""
        return take_rows(self.engine, rising, self.groups.starts + self.engine.arrays.maximum(ranks, 0))

    def count_distinct(self) -> Integers:
        rising = self.rising(self.column)
        is_new = changes(self.engine, rising) | self.groups.is_first
        return self.groups.count(is_new & self.engine.validity(rising))

    def medians(self) -> Reals:
        engine = self.engine
        rising = self.rising(self.column)
        lower = self.at_ranks(rising, (self.counts - 1) >> 1)
        upper = self.at_ranks(rising, self.counts >> 1)
        if self.dtype in FLOATS:
            return reals(engine, lower) / 2 + reals(engine, upper) / 2
        # Integers are halved first, so that their sum is exact and cannot overflow.
        held = "uint64" if self.dtype == "uint64" else "int64"
        low = engine.words(lower).view(held)
        high = engine.words(upper).view(held)
        return ((low >> 1) + (high >> 1)).astype("float64") + ((low & 1) + (high & 1)).astype("float64") / 2


def real_column(engine: Engine, values: Reals, valid: Integers) -> Column:
    """Make a float64 column. NaN comes only from infinities, so it becomes one, and is not taken for a null."""
    return engine.from_reals(engine.arrays.where(engine.arrays.isnan(values), np.inf, values), valid)
