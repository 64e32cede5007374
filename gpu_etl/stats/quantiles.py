"""Exact medians and quantiles: every distinct value is counted and sorted, and the wanted ones are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from gpu_etl.engines.base import Engine, Frame, SortKey, take_frame
from gpu_etl.engines.host.rows import values_at_ranks
from gpu_etl.engines.steps import Finite, Step
from gpu_etl.stats.base import Fitted, MergedRows, Totals
from gpu_etl.stats.vocabulary import ValueCounts


@dataclass(frozen=True)
class Quantiles(ValueCounts):
    """The values at some ranks.

    Of n sorted values, numbered from 0, the total `cut k` is number floor(n * k / `parts`), and `middle` is the lower
    middle one.
    """

    kind = "quantiles"
    sort_keys = (SortKey("value"),)

    parts: int
    on_nonfinite: Literal["error", "null"]

    def steps(self, column: str) -> list[Step]:
        return [Finite(self.on_nonfinite)]

    def continuing(self, earlier: Fitted) -> None:
        return None

    def merge_rows(self, engine: Engine, frames: Sequence[Frame]) -> MergedRows:
        merged = self.combine_rows(engine, frames)
        return MergedRows(take_frame(engine, merged, self.order(engine, merged)), {})

    def concluded(self, gathered: Fitted) -> Fitted:
        assert gathered.table is not None
        count = int(gathered.totals["values"])
        before = 0  # the values in the frames so far
        found: dict[int, int | float] = {}  # by rank
        ranks = {f"cut {k}": count * k // self.parts for k in range(1, self.parts)} | {"middle": (count - 1) // 2}
        for frame in gathered.table.frames():
            more, before = values_at_ranks(frame, before, list(ranks.values()))
            found |= more
        return Fitted(gathered.totals | {name: Fraction(found[rank]) for name, rank in ranks.items() if count})


def cuts_of(totals: Totals) -> list[Fraction]:
    """Give the cuts among the totals of Quantiles, rising and with no repeats."""
    return sorted({Fraction(value) for name, value in totals.items() if name.startswith("cut ")})
