"""Which events a row may see: those from some span before its own time."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.base import Column, Engine, Integers
from gpu_etl.engines.keyed.events import Events, Ranges, SearchableEvents, time_words
from gpu_etl.engines.portable import SIGN, first_marked, has_nulls, reals, value_at, zero_filled
from gpu_etl.engines.times import YEAR_3000, not_seconds_fault

LONGEST_SPAN = 2**63 - 1

Span = int | float  # in the unit of the time column. It is whole unless the column holds floats


@dataclass(frozen=True)
class Past:
    """The events from before a row's time less `delay`. With `reach`, none from before its time less that."""

    delay: Span = 0
    reach: Span | None = None
    # The name of the time column, if its numbers are taken for seconds though the user has not said so.
    taken_for_seconds: str | None = None

    def ranges(self, events: Events) -> Ranges:
        """Find each row's events. A row whose time is null has none."""
        if name := self.taken_for_seconds:
            events.shared("are seconds", partial(require_seconds, events.engine, events.of_rows(events.time), name))
        highs = first_since(events, self.delay)
        if self.reach is not None:
            return Ranges(first_since(events, self.reach), highs)
        has_time = events.engine.validity(events.of_rows(events.time))
        return Ranges(events.engine.arrays.where(has_time, events.of_key.lows, highs), highs)


def first_since(events: SearchableEvents, span: Span) -> Integers:
    """Give each row's first event that is not from before its time less a span.

    A row whose time is null sorts after all the events of its key, and gets the number after theirs.
    """

    def search() -> Integers:
        engine = events.engine
        times = events.of_rows(events.time)
        found = events.search(_moved_back(engine, zero_filled(engine, times), span))
        if not has_nulls(engine, times):
            return found
        return engine.arrays.where(engine.validity(times), found, events.of_key.highs)

    return events.shared(("since", span), search)


def _moved_back(engine: Engine, times: Column, span: Span) -> Integers:
    """Subtract a span from times, and give them as `ordered_words`. Integers stop at the ends of their range."""
    xp = engine.arrays
    if engine.dtype_of(times) in FLOATS:
        with np.errstate(over="ignore"):
            return time_words(engine, engine.from_reals(reals(engine, times) - float(span)))
    words = time_words(engine, times)
    return (xp.maximum(words, SIGN + span) if span >= 0 else xp.minimum(words, LONGEST_SPAN + span)) - span


def require_seconds(engine: Engine, numbers: Column, name: str) -> None:
    """Raise RowFault at a number that is too large to be seconds since 1970."""
    row = first_marked(engine, engine.validity(numbers) & (abs(reals(engine, numbers)) > YEAR_3000))
    if row is not None:
        raise not_seconds_fault(row, name, value_at(engine, numbers, row))
