"""Functions that look along each group, and give a value for each of its sorted rows.

A function's `reach` is how many rows before and after a row its result depends on, so that a hot key can be cut.
"""

from dataclasses import dataclass

from gpu_etl.engines.base import Column
from gpu_etl.engines.keyed.groups import Groups
from gpu_etl.engines.portable import differences


@dataclass(frozen=True)
class Sessions:
    """Numbers sessions from 0, through all the groups. A group begins one, and so does a pause of more than `gap`."""

    gap: float
    label = "sessions"
    reach = 1, 0

    def __call__(self, groups: Groups, column: Column) -> Column:
        engine = groups.engine
        times = groups.in_order(column)
        is_present = engine.validity(times)
        is_after_pause = is_present[:-1] & (differences(engine, times[1:], times[:-1]) > float(self.gap))
        begins = engine.arrays.concatenate([groups.is_first[:1], groups.is_first[1:] | is_after_pause])
        return engine.from_words(engine.arrays.cumsum(begins & is_present) - 1, "int64", is_present)


@dataclass(frozen=True)
class InOrder:
    """Gives each sorted row as it is."""

    label = "sort"

    def __call__(self, groups: Groups, column: Column) -> Column:
        return groups.in_order(column)
