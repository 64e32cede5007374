"""Functions of events by which rows are chosen: kept among duplicates, or held out by a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from gpu_etl.engines.base import Column
from gpu_etl.engines.keyed.events import EventFunction, Events


@dataclass(frozen=True)
class IsAtEnd(EventFunction):
    """Marks each key's first row, or its last. All the rows are events."""

    is_first: bool
    label = "first or last"

    def __call__(self, events: Events, name: str) -> Column:
        ends = events.of_key.lows if self.is_first else events.of_key.highs - 1
        return events.engine.from_words(events.before == ends, "bool")


@dataclass(frozen=True)
class HeldOutPart(EventFunction):
    """Gives the number of each row's part in a split by last rows, where 0 is the rest. All the rows are events.

    Each of `sizes` is a number of rows, or a share of the key's rows that is rounded down. A key that would have no row
    left keeps them all.
    """

    sizes: Sequence[int | Fraction]
    label = "last rows"

    def __call__(self, events: Events, name: str) -> Column:
        xp = events.engine.arrays
        key_rows = events.of_key.highs - events.of_key.lows
        following = events.of_key.highs - 1 - events.before
        parts = xp.zeros(len(key_rows), "int64")
        held = xp.zeros(len(key_rows), "int64")
        # A key's very last rows go to the last part, those before them to the part before it, and so on.
        for size in reversed(self.sizes):
            held = held + (size if isinstance(size, int) else key_rows * size.numerator // size.denominator)
            parts = parts + (following < held)
        return events.engine.from_words(xp.where(key_rows > held, parts, 0), "int64")
