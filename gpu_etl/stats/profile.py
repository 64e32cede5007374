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
    """Lists count by element, and a null list as one null."""

    rows: int = 0
    nulls: int = 0
    numbers: Histogram | None = None  # before they are filled, clipped or scaled
    written: Histogram | None = None
    ids: tuple[int, ...] | None = None  # the unknown; then each of the first TOP_IDS; then the rest
    new_ids: int = 0  # the values whose ids an update has added
    words: Mapping[str, int] | None = None
    has_many_words: bool = False
    present: int = 0

    @property
    def null_share(self) -> float | None:
        return self.nulls / (self.nulls + self.present) if self.nulls + self.present else None

    def plus(self, *others: "Profile") -> "Profile":
        """Many at once cost little more than one."""
        parts = self, *others
        worded = [Counter(own.words) for own in parts if own.words is not None]
        words = dict(sum(worded, Counter[str]())) if worded else None
        is_many = any(own.has_many_words for own in parts) or len(words or ()) > MOST_WORDS
        return Profile(
            sum(own.rows for own in parts),
            sum(own.nulls for own in parts),
            _total([own.numbers for own in parts if own.numbers]),
            _total([own.written for own in parts if own.written]),
            tuple(map(sum, zip(*(own.ids for own in parts if own.ids), strict=True))) or None,
            sum(own.new_ids for own in parts),
            None if is_many else words,
            is_many,
            sum(own.present for own in parts),
        )

    __add__ = plus

    def to_json(self) -> dict[str, Any]:
        """What later data is compared with."""
        own = self.numbers
        return {
            "rows": self.rows,
            "nulls": self.nulls,
            "present": self.present,
            **(
                {"numbers": {"shift": own.shift, "bins": own.bins.tolist(), "counts": own.counts.tolist()}}
                if own
                else {}
            ),
            **({"ids": list(self.ids)} if self.ids else {}),
            **({"words": dict(sorted(self.words.items()))} if self.words else {}),
        }

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> "Profile":
        own, ids = found.get("numbers"), found.get("ids")
        numbers = own and Histogram(own["shift"], np.array(own["bins"], np.int64), np.array(own["counts"], np.int64))
        return cls(
            found["rows"],
            found["nulls"],
            numbers,
            None,
            ids and tuple(ids),
            0,
            found.get("words"),
            False,
            found["present"],
        )


def _total(parts: list[Histogram]) -> Histogram | None:
    return Histogram.total(parts) if parts[1:] else next(iter(parts), None)


def of_nulls(engine: Engine, column: Column) -> Profile:
    present, nulls = engine.count_nulls(column)
    if engine.unlisted(column)[1] is not None:
        nulls += len(column) - int(engine.arrays.count_nonzero(engine.validity(column)))
    return Profile(len(column), nulls, present=present)


def of_values(engine: Engine, column: Column, dtype: str) -> Profile:
    values = engine.unlisted(column)[0]
    if dtype != "string":
        return Profile(numbers=engine.histogram(values, dtype))
    counter, words = engine.counter(dtype), Counter[str]()
    for part in filter(len, (values[:_SAMPLE_ROWS], values[_SAMPLE_ROWS:])):
        counter.add(part)
        if len(counter.result()[0]) > MOST_WORDS:
            return Profile(has_many_words=True)
    for word, count in zip(*(engine.to_arrow(side).to_pylist() for side in counter.result()), strict=True):
        if len(word) > WORD_LENGTH:
            return Profile(has_many_words=True)
        words[word] = count
    return Profile(words=dict(words))
