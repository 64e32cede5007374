"""The ways to split a dataset, and which part each gives a row to."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import accumulate, pairwise
from typing import Annotated, Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from gpu_etl.core.dtypes import FLOATS, INTEGERS, NUMBERS, in_memory
from gpu_etl.core.errors import OptionError, RowFault
from gpu_etl.core.validation import Names, Options, Positive, Seed
from gpu_etl.engines.arrow_types import arrow_type
from gpu_etl.engines.base import Column, Engine, Frame, Integers
from gpu_etl.engines.cpu.text import convert_strings
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.text_order import TextOrder, is_iso_time
from gpu_etl.engines.portable import first_marked, ordered_words
from gpu_etl.engines.steps import Cast
from gpu_etl.sources.partition import Partition

FIRST_PART = "train"
_SALT = 0x73706C6974  # so that a split and a shuffle with one seed are independent
_RowsOrShare = Annotated[float, Field(gt=0, lt=1)] | Positive


@dataclass(frozen=True)
class SplitOptions(Options):
    fractions: dict[str, Annotated[float, Field(gt=0)]] | None = None
    seed: Seed = 0
    key: str | None = None
    column: str | None = None
    boundaries: dict[str, Any] | None = None
    last: dict[str, _RowsOrShare] | None = None
    drop_unseen: Names | None = None

    def check(self) -> None:
        ways = [name for name in ("fractions", "boundaries", "last") if getattr(self, name)]
        if len(ways) != 1:
            raise OptionError("a split takes exactly one of fractions, boundaries and last.")
        needed, refused = {"fractions": ("", "column"), "boundaries": ("column", "key"), "last": ("key", "")}[ways[0]]
        if needed and not getattr(self, needed):
            raise OptionError(f"a split by {ways[0]} needs `{needed}`.", (ways[0],))
        if refused and getattr(self, refused):
            raise OptionError(f"a split by {ways[0]} has no use for `{refused}`.", (refused,))
        total = sum((self.fractions or {}).values())
        if self.fractions and not math.isclose(total, 1):
            raise OptionError(f"the fractions add up to {total:g}, and must add up to 1.", ("fractions",))
        if not self.fractions and FIRST_PART in self.parts[1:]:
            raise OptionError(f"`{FIRST_PART}` is the rest of the rows, so leave it out of {ways[0]}.", (ways[0],))
        shares = [size for size in (self.last or {}).values() if isinstance(size, float)]
        if shares and (len(shares) < len(self.last or ()) or sum(shares) > 1 or math.isclose(sum(shares), 1)):
            raise OptionError("last takes numbers of rows, or else shares that add up to less than 1.", ("last",))
        if self.drop_unseen and FIRST_PART not in self.parts:
            raise OptionError(
                f"drop_unseen keeps what `{FIRST_PART}` has, and no part has that name.", ("drop_unseen",)
            )

    @property
    def parts(self) -> list[str]:
        return list(self.fractions) if self.fractions else [FIRST_PART, *(self.boundaries or self.last or ())]


class Rule(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...

    def parts_of(self, engine: Engine, partition: Partition, start: int, rows: int, frame: Frame) -> Integers:
        """Give the part's number for each of these rows, from the rule's columns. Raises RowFault."""


@dataclass(frozen=True)
class ByHash:
    """Shares rows out by the hash of a column's value; or, with no columns, of the row key."""

    columns: Sequence[str]
    fractions: Sequence[float]
    seed: int

    def parts_of(self, engine: Engine, partition: Partition, start: int, rows: int, frame: Frame) -> Integers:
        seed = self.seed ^ _SALT
        if self.columns:
            words = engine.seeded_words(seed, _spell_numbers(engine, frame[self.columns[0]]))
        else:
            words = engine.random_words(seed, partition.file_index, (partition.first_row or 0) + start, rows)
        draws = (words >> 11).astype("float64") / 2.0**53  # from 0 to below 1
        return _count_marks(engine, rows, (draws >= edge for edge in accumulate(self.fractions[:-1])))


@dataclass(frozen=True)
class ByBoundary:
    """Starts a new part at each of some rising values of one column."""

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

    def parts_of(self, engine: Engine, partition: Partition, start: int, rows: int, frame: Frame) -> Integers:
        values = sort_keys(engine, frame, self.columns[0], self.text_order)
        return _count_marks(engine, rows, (_is_at_least(engine, values, edge) for edge in self.boundaries))


def _count_marks(engine: Engine, rows: int, masks: Iterable[Integers]) -> Integers:
    """Count, for each row, the masks that mark it."""
    return sum((mask.astype("int64") for mask in masks), engine.arrays.zeros(rows, "int64"))


def _is_at_least(engine: Engine, values: Column, boundary: pa.Scalar) -> Integers:
    """Mark the values that are not below a boundary of their own type."""
    dtype = engine.dtype_of(values)
    if dtype == "string":
        return engine.words(OnHost("the order of text", partial(pc.less_equal, boundary))(engine, values)) != 0
    return ordered_words(engine, values, dtype) >= ordered_words(engine, engine.repeat(boundary, 1), dtype)


def _spell_numbers(engine: Engine, keys: Column) -> Column:
    """Give numbers as text, so that 7, 7.0 and "7" are one key, whatever type a day's files give their column."""
    dtype = engine.dtype_of(keys)
    if dtype in FLOATS:
        return OnHost("floats as text", _spell_floats)(engine, keys)
    return engine.apply_steps(keys, dtype, [Cast("string")])[0] if dtype in INTEGERS else keys


def _spell_floats(keys: pa.Array) -> pa.Array:
    is_whole = pc.and_(pc.equal(pc.floor(keys), keys), pc.less(pc.abs(keys), 2.0**63))
    return pc.if_else(is_whole, keys.cast(pa.int64(), safe=False).cast(pa.string()), keys.cast(pa.string()))


def sort_keys(engine: Engine, frame: Frame, name: str, text_order: TextOrder | None) -> Column:
    """Give what a split orders these rows by. Raises RowFault at a row that has no place in that order."""
    row = first_marked(engine, ~engine.validity(frame[name]))
    if row is not None:
        raise RowFault(row, f"Column {name} is null", ", so the split cannot place that row. Correct it, or drop it.")
    return OnHost("the order of text", text_order)(engine, frame[name]) if text_order else frame[name]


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
