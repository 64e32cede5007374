"""Functions that take the events which lie next to each row."""

from dataclasses import dataclass

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.base import Column, Integers
from gpu_etl.engines.keyed.aggregates import real_column
from gpu_etl.engines.keyed.clocks import Past, Span, first_since
from gpu_etl.engines.keyed.events import POSITION_COLUMN, EventFunction, Events, SearchableEvents, time_words
from gpu_etl.engines.portable import differences, null_unless, running_totals, zero_filled

_LARGEST_TIME = 2**63 - 1


@dataclass(frozen=True)
class LastValues(EventFunction):
    """Lists the last `length` values of each row's past, oldest first."""

    length: int
    past: Past
    takes_ties: bool  # the past goes on to the events of the row's own time that come before it
    value_bytes: int
    label = "history"
    gives_lists = True

    @property
    def row_bytes(self) -> int:
        return 8 + self.length * self.value_bytes

    def __call__(self, events: Events, name: str) -> Column:
        engine = events.engine
        xp = engine.arrays
        lows, highs = self.past.ranges(events)
        if self.takes_ties:
            highs = events.before
        lengths = xp.minimum(highs - lows, self.length)
        edges = running_totals(engine, lengths)
        elements = events.take_runs(name, highs - lengths, edges)
        return engine.listed(elements, edges, xp.full(len(lengths), True, "bool"))


@dataclass(frozen=True)
class Elapsed(EventFunction):
    """Gives the seconds since the last event of each row's past, or null. Its column is the time."""

    past: Past
    per_second: int  # how many of its units make a second, if the column holds numbers
    label = "time since"

    def __call__(self, events: Events, name: str) -> Column:
        lows, highs = self.past.ranges(events)
        spans = differences(events.engine, events.of_rows(name), events.take(name, highs - 1))
        return real_column(events.engine, spans / self.per_second, highs > lows)


@dataclass(frozen=True)
class AsOf(EventFunction):
    """Gives the value of the last event that is at or before each row's time and within `tolerance` of it, or null."""

    tolerance: Span | None
    value_bytes: int
    gives_lists: bool = False
    label = "as of"

    @property
    def row_bytes(self) -> int:
        return self.value_bytes

    def __call__(self, events: Events, name: str) -> Column:
        last, is_found = find_latest(events, self.tolerance)
        return null_unless(events.engine, events.take(name, last), is_found)


def find_latest(events: SearchableEvents, tolerance: Span | None) -> tuple[Integers, Integers]:
    """Give the number of the last event at or before each row's time, and whether there is one within the tolerance."""
    last = events.shared("as of", lambda: _first_later(events)) - 1
    lows = events.of_key.lows if tolerance is None else first_since(events, tolerance)
    return last, events.engine.validity(events.of_rows(events.time)) & (last >= lows)


def _first_later(events: SearchableEvents) -> Integers:
    """Give each row's first event from after its time."""
    engine = events.engine
    times = events.of_rows(events.time)
    if engine.dtype_of(times) in FLOATS:  # the next float up has the next word
        return events.search(time_words(engine, zero_filled(engine, times)) + 1)
    # Adding 1 to the largest time would overflow, and no event comes after it.
    is_largest = time_words(engine, times) == _LARGEST_TIME
    return engine.arrays.where(is_largest, events.of_key.highs, first_since(events, -1))


@dataclass(frozen=True)
class Lag(EventFunction):
    """Subtracts from each value that of the event `shift` places before it, or gives null."""

    shift: int
    label = "lag"

    def __call__(self, events: Events, name: str) -> Column:
        """Take the difference to an earlier event of the key, or to a later one if the shift is negative."""
        engine = events.engine
        values = events.of_rows(name)
        if self.shift == 0:
            return real_column(engine, differences(engine, values, values), engine.validity(values))
        if self.shift > 0:
            numbers = events.before - self.shift
            is_found = numbers >= events.of_key.lows
        else:
            numbers = self._first_after(events) - self.shift - 1
            is_found = numbers < events.of_key.highs
        others = events.take(name, numbers)
        is_valid = is_found & engine.validity(values) & engine.validity(others)
        return real_column(engine, differences(engine, values, others), is_valid)

    def _first_after(self, events: Events) -> Integers:
        """Give each row's first event that sorts after it, and is not its original."""
        if not events.has_positions:
            return events.before + events.is_event
        next_positions = events.take(POSITION_COLUMN, events.before)
        return events.before + events.engine.are_equal(events.of_rows(POSITION_COLUMN), next_positions)
