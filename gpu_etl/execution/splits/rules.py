"""The ways to split a dataset, and which part each gives a row to. The host decides, for either engine."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise
from typing import Annotated, Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from gpu_etl.core.dtypes import FLOATS, NUMBERS, in_memory
from gpu_etl.core.errors import OptionError, RowFault
from gpu_etl.core.validation import Options, Positive, Seed
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import hashes
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.engines.cpu.text import convert_strings
from gpu_etl.engines.host.text_order import TextOrder, is_iso_time
from gpu_etl.sources.partition import Partition

FIRST_PART = "train"
_SALT = 0x73706C6974  # so that a split and a shuffle with one seed are independent


@dataclass(frozen=True)
class SplitOptions(Options):
    fractions: dict[str, Annotated[float, Field(gt=0)]] | None = None
    seed: Seed = 0
    key: str | None = None
    column: str | None = None
    boundaries: dict[str, Any] | None = None
    last: dict[str, Positive] | None = None

    def check(self) -> None:
        ways = [name for name in ("fractions", "boundaries", "last") if getattr(self, name)]
        if len(ways) != 1:
            raise OptionError("a split takes exactly one of fractions, boundaries and last.")
        needed, refused = {"fractions": ("", "column"), "boundaries": ("column", "key"), "last": ("key", "")}[ways[0]]
        if needed and not getattr(self, needed):
            raise OptionError(f"a split by {ways[0]} needs `{needed}`.", (ways[0],))
        if refused and getattr(self, refused):
            raise OptionError(f"a split by {ways[0]} has no use for `{refused}`.", (refused,))
        if self.fractions and not math.isclose(total := sum(self.fractions.values()), 1):
            raise OptionError(f"the fractions add up to {total:g}, and must add up to 1.", ("fractions",))
        if not self.fractions and FIRST_PART in self.parts[1:]:
            raise OptionError(f"`{FIRST_PART}` is the rest of the rows, so leave it out of {ways[0]}.", (ways[0],))

    @property
    def parts(self) -> list[str]:
        return list(self.fractions) if self.fractions else [FIRST_PART, *(self.boundaries or self.last or ())]


class Rule(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...

    def parts_of(self, partition: Partition, start: int, rows: int, frame: Frame) -> Array:
        """The part's number for each of these rows, from the rule's columns. Raises RowFault."""


@dataclass(frozen=True)
class ByHash:
    """Of a key's value; or, with no columns, of the row's own key."""

    columns: Sequence[str]
    fractions: Sequence[float]
    seed: int

    def parts_of(self, partition: Partition, start: int, rows: int, frame: Frame) -> Array:
        if self.columns:
            words = hashes.seeded_words(self.seed ^ _SALT, _spelt(frame[self.columns[0]]))
        else:
            words = hashes.random_words(
                self.seed ^ _SALT, partition.file_index, (partition.first_row or 0) + start, rows
            )
        return np.searchsorted(np.cumsum(self.fractions)[:-1], (words >> np.uint64(11)) / 2.0**53, side="right")


@dataclass(frozen=True)
class ByBoundary:
    columns: Sequence[str]
    boundaries: Sequence[pa.Scalar]
    text_order: TextOrder | None

    @classmethod
    def of(cls, column: str, dtype: str, text_order: TextOrder | None, given: Mapping[str, Any]) -> "ByBoundary":
        boundaries = [_boundary(column, in_memory(dtype), value) for value in given.values()]
        if text_order:
            text_order = replace(text_order, is_of_times=any(is_iso_time(edge.as_py()) for edge in boundaries))
            try:
                boundaries = list(text_order.sort_keys(pa.array(boundaries)))
            except RowFault as fault:
                raise OptionError(str(fault.at("a boundary")), ("boundaries",)) from None
        if any(pc.greater_equal(earlier, later).as_py() for earlier, later in pairwise(boundaries)):
            raise OptionError("each boundary must lie after the one before it.", ("boundaries",))
        return cls([column], boundaries, text_order)

    def parts_of(self, partition: Partition, start: int, rows: int, frame: Frame) -> Array:
        values = sort_keys(frame, self.columns[0], self.text_order)
        later = [pc.greater_equal(values, edge).to_numpy(zero_copy_only=False) for edge in self.boundaries]
        return np.sum(later, axis=0)


def _spelt(keys: pa.Array) -> pa.Array:
    """Numbers as text, so that 7, 7.0 and "7" are one key, whatever type a day's files give their column."""
    if pa.types.is_floating(keys.type):
        is_whole = pc.and_(pc.equal(pc.floor(keys), keys), pc.less(pc.abs(keys), 2.0**63))
        return pc.if_else(is_whole, _spelt(keys.cast(pa.int64(), safe=False)), keys.cast(pa.string()))
    return keys.cast(pa.string()) if pa.types.is_integer(keys.type) else keys


def sort_keys(frame: Frame, name: str, text_order: TextOrder | None) -> pa.Array:
    """Give what a split orders these rows by. Raises RowFault at a row that has no place in that order."""
    if frame[name].null_count:
        row = frame[name].is_null().index(True).as_py()
        raise RowFault(row, f"Column {name} is null", ", so the split cannot place that row. Correct it, or drop it.")
    return text_order.sort_keys(frame[name]) if text_order else frame[name]


def _boundary(column: str, dtype: str, given: Any) -> pa.Scalar:
    """Give a boundary in the column's own type. A time with no offset is in the column's zone, as it is in text."""
    value = given.item() if isinstance(given, np.number) else given
    value = value.isoformat() if isinstance(value, date) else value
    if dtype in NUMBERS and isinstance(value, int | float) and math.isfinite(value):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.scalar(value if dtype in FLOATS else math.ceil(value), arrow_type(dtype))
    if dtype not in NUMBERS and isinstance(value, str):
        converted = convert_strings(pa.array([value]), dtype)[0]
        if converted is not None and converted[0].is_valid:
            return converted[0]
    hint = (
        " If it holds times, give their pattern in `time_format`, which is '%s' for seconds since 1970."
        if dtype in NUMBERS
        else ""
    )
    raise OptionError(
        f"the boundary {given!r} cannot be compared with column {column}, which is {dtype}.{hint}", ("boundaries",)
    )
