"""What the report knows of one column's values. Profiles add up exactly, in any order."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.histogram import Histogram

TOP_IDS = 32
MOST_WORDS = 256
WORD_LENGTH = 80
_SAMPLE_ROWS = 1 << 12


@dataclass(frozen=True)
class Profile:
    """Counts that describe one column. Lists count by element, and a null list as one null."""

    rows: int = 0
    nulls: int = 0
    numbers: Histogram | None = None  # before they are filled, clipped or scaled
    written: Histogram | None = None
    ids: tuple[int, ...] | None = None  # the unknown; then each of the first TOP_IDS; then the rest
    new_ids: int = 0  # the values whose ids an update has added
    words: Mapping[str, int] | None = None
    has_many_words: bool = False
    present: int = 0  # the values that are not null

    @property
    def null_share(self) -> float | None:
        total = self.nulls + self.present
        return self.nulls / total if total else None

    def plus(self, *others: "Profile") -> "Profile":
        """Add other profiles to this one. Adding many at once costs little more than adding one."""
        parts = self, *others
        worded = [Counter(part.words) for part in parts if part.words is not None]
        words = dict(sum(worded, Counter[str]())) if worded else None
        is_many = any(part.has_many_words for part in parts) or len(words or ()) > MOST_WORDS
        id_counts = [part.ids for part in parts if part.ids]
        return Profile(
            rows=sum(part.rows for part in parts),
            nulls=sum(part.nulls for part in parts),
            numbers=_total([part.numbers for part in parts if part.numbers]),
            written=_total([part.written for part in parts if part.written]),
            ids=tuple(map(sum, zip(*id_counts, strict=True))) or None,
            new_ids=sum(part.new_ids for part in parts),
            words=None if is_many else words,
            has_many_words=is_many,
            present=sum(part.present for part in parts),
        )

    __add__ = plus

    def to_json(self) -> dict[str, Any]:
        """Give the fields that later data is compared with, which are the only ones saved."""
        document: dict[str, Any] = {"rows": self.rows, "nulls": self.nulls, "present": self.present}
        if self.numbers:
            document["numbers"] = {
                "shift": self.numbers.shift,
                "bins": self.numbers.bins.tolist(),
                "counts": self.numbers.counts.tolist(),
            }
        if self.ids:
            document["ids"] = list(self.ids)
        if self.words:
            document["words"] = dict(sorted(self.words.items()))
        return document

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> "Profile":
        saved = found.get("numbers")
        numbers = saved and Histogram(
            saved["shift"], np.array(saved["bins"], np.int64), np.array(saved["counts"], np.int64)
        )
        ids = found.get("ids")
        return cls(
            rows=found["rows"],
            nulls=found["nulls"],
            numbers=numbers,
            ids=ids and tuple(ids),
            words=found.get("words"),
            present=found["present"],
        )


def _total(parts: list[Histogram]) -> Histogram | None:
    """Add histograms up, or give None if there are none."""
    if len(parts) > 1:
        return Histogram.total(parts)
    return parts[0] if parts else None


def of_nulls(engine: Engine, column: Column) -> Profile:
    """Profile a column's rows, nulls and present values."""
    present, nulls = engine.count_nulls(column)
    if engine.unlisted(column)[1] is not None:
        nulls += len(column) - int(engine.arrays.count_nonzero(engine.validity(column)))
    return Profile(len(column), nulls, present=present)


def of_values(engine: Engine, column: Column, dtype: str) -> Profile:
    """Profile a column's values: a histogram of numbers, or the count of each word if they are few and short."""
    values = engine.unlisted(column)[0]
    if dtype != "string":
        return Profile(numbers=engine.histogram(values, dtype))
    counter = engine.counter(dtype)
    words = Counter[str]()
    # The first rows mostly show that there are too many words, which saves counting the rest.
    for part in filter(len, (values[:_SAMPLE_ROWS], values[_SAMPLE_ROWS:])):
        counter.add(part)
        if len(counter.result()[0]) > MOST_WORDS:
            return Profile(has_many_words=True)
    for word, count in zip(*(engine.to_arrow(side).to_pylist() for side in counter.result()), strict=True):
        if len(word) > WORD_LENGTH:
            return Profile(has_many_words=True)
        words[word] = count
    return Profile(words=dict(words))
