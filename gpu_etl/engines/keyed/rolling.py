"""Aggregates of the events in a window of time.

Numbers are cut into digits on one fixed grid, and each place's digits are added up as integers. So a sum follows from
the values in its window alone: it does not drift along a key, or depend on how much of the past a job was given.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.core.errors import RowFault
from gpu_etl.engines.base import Column, Engine, Integers, Reals
from gpu_etl.engines.keyed.aggregates import real_column
from gpu_etl.engines.keyed.clocks import Past
from gpu_etl.engines.keyed.events import HIGHEST, EventFunction, Events, Measure, Terms
from gpu_etl.engines.keyed.sums import BITS, split_digits
from gpu_etl.engines.portable import (
    LOW_HALF,
    SIGN,
    first_marked,
    from_ordered_words,
    has_nulls,
    ordered_words,
    reals,
    zero_filled,
)

ROLLING_AGGREGATES = ("count", "sum", "mean", "min", "max")
_NULLS = "nulls"
_INFINITIES = "infinities"
_LOW = "low half"
_HIGH = "high half"


@dataclass(frozen=True)
class RollingAggregate(EventFunction):
    """The aggregate named `label`, of the values in each row's past. Nulls are skipped."""

    label: str
    column: str  # its name, for messages
    past: Past

    def __call__(self, events: Events, name: str) -> Column:
        """Aggregate each row's window. Where it has no value, a count or a sum is 0, and any other result is null."""
        engine = events.engine
        dtype = engine.dtype_of(events.of_rows(name))
        counts = events.shared((name, "counts", self.past), partial(self._count_values, events, name))
        if self.label == "count":
            return engine.from_words(counts, "int32")
        if self.label in ("min", "max"):
            highest = self._totals(events, name, _falling if self.label == "min" else _rising)[HIGHEST]
            return from_ordered_words(engine, ~highest if self.label == "min" else highest, dtype, counts > 0)
        if dtype not in FLOATS:
            halves = self._totals(events, name, _halves)
            if self.label == "sum":
                return self._integer_sums(engine, *_carry(halves))
            return engine.from_reals(_rounded(halves) / engine.arrays.maximum(counts, 1), counts > 0)
        with np.errstate(all="ignore"):
            sums = events.shared((name, "sums", self.past), partial(self._real_sums, events, name))
            if self.label == "sum":
                return real_column(engine, sums, counts >= 0)
            return real_column(engine, sums / counts, counts > 0)

    def _count_values(self, events: Events, name: str) -> Integers:
        """Count each row's events, less any that are null."""
        ranges = self.past.ranges(events)
        counts = ranges.highs - ranges.lows
        totals = events.totals(name, _mark_nulls, ranges)
        return counts - totals[_NULLS] if _NULLS in totals else counts

    def _totals(self, events: Events, name: str, measure: Measure) -> Terms:
        totals = partial(events.totals, name, measure, self.past.ranges(events))
        return events.shared((name, measure, self.past), totals)

    def _real_sums(self, events: Events, name: str) -> Reals:
        """Sum floats. Their totals are not kept, since there may be dozens of places."""
        totals = events.totals(name, _digits, self.past.ranges(events))
        return _add_digits(events.engine, totals, len(events.before))

    def _integer_sums(self, engine: Engine, high: Integers, low: Integers) -> Column:
        """Put the halves of exact sums together, and raise RowFault for one that int64 cannot hold."""
        row = first_marked(engine, (high < -(2**31)) | (high >= 2**31))
        if row is not None:
            before = f"Rolling's sum of column {self.column} overflows int64"
            raise RowFault(row, before, ".\nCast the column to float64 first.")
        return engine.from_words((high << 32) + low, "int64")


def _mark_nulls(engine: Engine, values: Column) -> Terms:
    """Give the term that counts nulls, or no term if there are none."""
    if not has_nulls(engine, values):
        return {}
    return {_NULLS: (~engine.validity(values)).astype("int64")}


def _rising(engine: Engine, values: Column) -> Terms:
    """Give the term whose maximum is the highest value. A null gets the lowest word, so that it never counts."""
    words = ordered_words(engine, values, engine.dtype_of(values))
    return {HIGHEST: engine.arrays.where(engine.validity(values), words, SIGN)}


def _falling(engine: Engine, values: Column) -> Terms:
    """Complement the values, so that the lowest is a highest too."""
    words = ordered_words(engine, values, engine.dtype_of(values))
    return {HIGHEST: engine.arrays.where(engine.validity(values), ~words, SIGN)}


def _halves(engine: Engine, integers: Column) -> Terms:
    """Cut integers into halves, whose sums cannot overflow."""
    words = engine.words(zero_filled(engine, integers))
    high = (words >> 32) & LOW_HALF if engine.dtype_of(integers) == "uint64" else words >> 32
    return {_LOW: words & LOW_HALF} | ({_HIGH: high} if int(engine.arrays.count_nonzero(high)) else {})


def _carry(totals: Terms) -> tuple[Integers, Integers]:
    """Give the high and the low halves of sums, from the sums of the halves."""
    return (totals[_LOW] >> 32) + totals.get(_HIGH, 0), totals[_LOW] & LOW_HALF


def _rounded(totals: Terms) -> Reals:
    """Give sums as floats, from the sums of their halves. Each is rounded once."""
    if _HIGH not in totals:
        return totals[_LOW].astype("float64")
    high, low = _carry(totals)
    return high.astype("float64") * 2.0**32 + low.astype("float64")


def _digits(engine: Engine, floats: Column) -> Terms:
    """Cut floats into signed digits. Each term is named by its place, and infinities are only counted."""
    xp = engine.arrays
    numbers = reals(engine, zero_filled(engine, floats))
    if len(numbers) == 0:
        return {}
    is_finite = xp.isfinite(numbers)
    digits, places, signs = split_digits(engine, engine.from_reals(xp.where(is_finite, numbers, 0.0)))
    terms: Terms = {}
    for place in range(int(xp.amin(places)), int(xp.amax(places)) + len(digits)):
        at_place = sum(xp.where(places == place - rank, digit, 0) for rank, digit in enumerate(digits))
        if int(xp.count_nonzero(at_place)):
            terms[place] = at_place * signs
    if int(xp.count_nonzero(is_finite)) < len(numbers):
        terms[_INFINITIES] = (~is_finite).astype("int64")
    return terms


def _add_digits(engine: Engine, totals: Terms, rows: int) -> Reals:
    """Turn the sums of each place into floats. The highest place comes first, so that large values cancel exactly."""
    xp = engine.arrays
    sums = xp.zeros(rows, "float64")
    for place in sorted((name for name in totals if isinstance(name, int)), reverse=True):
        root = math.ldexp(1.0, place * BITS // 2)  # the lowest place's own unit is too small for a float
        sums = sums + totals[place].astype("float64") * root * root
    return xp.where(totals[_INFINITIES] > 0, np.inf, sums) if _INFINITIES in totals else sums
