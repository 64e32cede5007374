"""Adding rows of items that a user has not had.

The items of all the events are counted and numbered. Each user's rows and events then meet in an exchange, where the
draws are made from what that user lacks, with no rejection. So a user who has nearly every item costs no more.
"""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from gpu_etl.core.dtypes import NUMBERS, is_supported
from gpu_etl.core.errors import DataError, RowFault
from gpu_etl.core.names import counted, internal_name
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.sizes import format_size
from gpu_etl.core.validation import Names, Seed, one_of
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame, ItemDraws
from gpu_etl.engines.keyed.events import EventFunction, Events
from gpu_etl.engines.keyed.keys import key_of
from gpu_etl.engines.portable import filled_like, first_marked, is_true, null_unless, running_totals, take_rows
from gpu_etl.execution import passes
from gpu_etl.execution.nodes.union import event_partitions
from gpu_etl.execution.prepare.known_values import ZERO_UNLESS_KNOWN, DropUnseen, count_values
from gpu_etl.execution.prepare.rows import Grouped, StepRows, Windowed, call
from gpu_etl.execution.prepare.simple import Constant
from gpu_etl.execution.prepare.sources import PreparedSource
from gpu_etl.execution.prepare.step import Step
from gpu_etl.ops.row_work import OverTime
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Call
from gpu_etl.plan.timeline import Timeline
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Partition
from gpu_etl.sources.source import Source
from gpu_etl.stats.table import Probe, Table

MOST_NEGATIVES = 10_000  # for one row. Drawing takes time in the square of their number
POOL_COPIES = 3  # of the items' table that a process holds: its look-up, its values, and its counts
SMALL_POOL_BYTES = 1 << 26  # any worker has room for this
_DRAWN = ColumnSchema(internal_name("drawn"), "int64", is_list=True)


@dataclass(frozen=True)
class Negatives(Step):
    """After each row, add `count` rows of distinct items that its user has nowhere in the whole input."""

    name = "negatives"
    is_seeded = True

    user: str
    item: str
    count: Annotated[int, Field(ge=1, le=MOST_NEGATIVES)]
    _: KW_ONLY
    label: str
    by: Annotated[str, one_of("uniform", "popularity")] = "uniform"
    copy: Names = ()
    seed: Seed = 0

    def check(self) -> None:
        if len({self.user, self.item, self.label}) < 3:
            raise self.error("label", "user, item and label have to be three different columns.")
        for name in {self.item, self.label}.intersection(self.copy):
            raise self.error("copy", f"a negative has its own {name}, so that cannot be copied.")

    @property
    def _new_label(self) -> Constant:
        return Constant(self.label, "int64", Tags.TARGET)

    def _blank_columns(self, source: Source) -> list[ColumnSchema]:
        """List the columns that are null in the new rows. A weight is copied, since a null one would spoil the loss."""
        filled = {source.spelling(name) for name in (self.user, self.item, self.label, *self.copy)}
        filled |= set(source.schema.select_by_tag(Tags.WEIGHT).column_names)
        return [own for own in source.schema if own.name not in filled and is_supported(own.dtype)]

    def changes(self, source: Source) -> list[ColumnSchema]:
        self.find_keys(source, "user", [self.user])
        [item] = self.find_keys(source, "item", [self.item])
        self.find(source, "copy", self.copy, lists=None)
        label = self._new_label.schema
        if source.spelling(self.label) in source.schema:
            [label] = self.find(source, "label", [self.label])
            if label.dtype not in NUMBERS:
                raise self.error("label", f"column {self.label} is {label.dtype}, and cannot hold a 0.")
        return [item, label, *self._blank_columns(source)]

    def origin_of(self, source: Source, name: str) -> Source | None:
        return source if name in source.schema else None

    def null_in_negatives(self, source: Source) -> frozenset[str]:
        return source.null_in_negatives | {column.name for column in self._blank_columns(source)}

    def for_other_parts(self) -> Step:
        return self._new_label

    def for_events(self) -> Step:
        return self._new_label

    def run(self, rows: StepRows) -> StepRows:
        """Count the items, draw unseen ones for each row's user, and add a row with the label 0 for each draw."""
        given = rows.given
        item, label, *blank = self.changes(given.source)
        pool = self._count_items(rows)
        if label.name not in rows.source.schema:
            rows = rows.with_constants([label], 1)
        rows, words = rows.with_random_words(self.seed)
        timeline = given.source.timeline
        rows = rows.among(None if timeline is given.source else timeline, given.events_before, given.events_after)

        user = rows.read(self.user)
        numbers = Call(Call(rows.read(self.item), Probe(pool, ZERO_UNLESS_KNOWN)), _number_from_zero)
        draw = _Draw(pool, self.count, self.by == "popularity", self.item)
        grouped = Grouped({self.user: user}, call(key_of, user), {self.item: numbers})
        rows = rows.over_events(OverTime, grouped, [Windowed(_DRAWN, draw, words)])

        stage = rows.selecting({"drawn": rows.read(_DRAWN.name)}, partial(_add_rows, self.count, self.user))
        is_real = rows.result_of(stage, "is real", "bool")
        drawn = Call(rows.result_of(stage, "number", "int64"), partial(_values_of, pool))
        columns = [
            Bound(item, call(_choose, is_real, rows.read(item.name), drawn)),
            Bound(label, call(_zero_unless, is_real, rows.read(label.name))),
            *(Bound(own, call(_null_unless, is_real, rows.read(own.name))) for own in blank),
        ]
        return rows.add(columns, [stage])

    def _partitions_to_draw_from(self, rows: StepRows) -> list[Partition]:
        """Give the rows of all the events. Where drop_unseen has kept the items of `train`, give those of `train`.

        A negative would otherwise be known by an item that no positive can have.
        """
        source = rows.given.source
        while isinstance(source, PreparedSource):
            if isinstance(source.step, DropUnseen) and self.item in source.step.columns:
                return passes.partitions_of(View(source.step.train, "train"), rows.runner)
            source = source.whole
        timeline = Timeline.of(rows.given)
        item = rows.read(self.item).name
        partitions = []
        for number, events in enumerate(timeline.sources):
            if events.source.spelling(item) in events.source.schema:
                partitions += event_partitions(timeline, number, [item], rows.runner)
        return partitions

    def _count_items(self, rows: StepRows) -> Table:
        """Count the items that may be drawn. Every process has to hold them."""
        partitions = self._partitions_to_draw_from(rows)
        everything = StepRows.of(rows.given, partitions, rows.runner.within("items"), self.name)
        pool = count_values(everything, {self.item: 1}, everything.runner)[self.item]
        memory = rows.runner.resources.process_memory
        needed = POOL_COPIES * pool.nbytes
        if needed > max(memory // 2, SMALL_POOL_BYTES):
            raise DataError(
                f"negatives draws from {counted(pool.rows, 'item')}, which take {format_size(needed)} in each worker, "
                f"and a worker has {format_size(memory)}. Raise memory_limit, or drop rare items with k_core."
            )
        return pool


def _number_from_zero(engine: Engine, ids: Column) -> Column:
    words = engine.words(ids)
    return engine.from_words(words - 1, "int64", words > 0)


def _read_whole(pool: Table, name: str) -> Column:
    return host_engine().concat([frame[name] for frame in pool.frames([name])])


def _values_of(pool: Table, engine: Engine, numbers: Column) -> Column:
    return engine.take(pool.column(engine, "value", partial(_read_whole, pool, "value")), numbers)


@dataclass(frozen=True)
class _Draw(EventFunction):
    """Gives each row a list of item numbers. Its column has the rows' random words, and its time is the item."""

    pool: Table
    count: int
    by_count: bool
    item: str  # the column's name, for messages
    label = "draw"
    gives_lists = True

    @property
    def row_bytes(self) -> int:
        return 3 * 8 * self.count  # the draws, and two words of room to make each

    def _edges(self) -> Column:
        """Lay the items along a line, each as wide as its chance."""
        host = host_engine()
        weights = host.words(_read_whole(self.pool, "count")) if self.by_count else np.ones(self.pool.rows, np.int64)
        return host.from_words(running_totals(host, weights), "int64")

    def __call__(self, events: Events, name: str) -> Column:
        """Draw from the line of items, with those that the row's user has had cut out of it.

        Raises RowFault at a user who lacks fewer than `count` items.
        """
        engine = events.engine
        xp = engine.arrays
        had, (firsts, stops) = events.distinct_times()
        left = self.pool.rows - (stops - firsts)
        row = first_marked(engine, left < self.count)
        if row is not None:
            before = f"negatives needs {counted(self.count, 'item')} that a user lacks, and finds {int(left[row]):,}"
            after = f" among the {self.pool.rows:,} of column {self.item}.\nLower `count`, or filter that user out."
            raise RowFault(row, before, "," + after)
        edges = engine.words(self.pool.column(engine, ("edges", self.by_count), self._edges))
        removed = running_totals(engine, edges[had + 1] - edges[had])
        gaps = edges[had] - removed[:-1]
        states = engine.words(events.of_rows(name))
        draws = ItemDraws(states=states, firsts=firsts, stops=stops, edges=edges, gaps=gaps, removed=removed)
        numbers = engine.from_words(engine.draw_items(draws, self.count), "int64")
        rows = len(firsts)
        return engine.listed(numbers, xp.arange(rows + 1, dtype="int64") * self.count, xp.full(rows, True, "bool"))


def _add_rows(count: int, user: str, engine: Engine, frame: Frame) -> Frame:
    """Follow each row with a copy for each of its drawn items."""
    xp = engine.arrays
    drawn = frame["drawn"]
    row = first_marked(engine, ~engine.validity(drawn))
    if row is not None:
        raise RowFault(
            row, f"Column {user} is null", ", so negatives cannot tell what that user has had. Filter it out."
        )
    places = xp.arange(len(drawn) * (count + 1), dtype="int64")
    rows = places // (count + 1)
    is_real = places % (count + 1) == 0
    # A real row has no use for its number, and takes that of its first negative.
    numbers = take_rows(engine, engine.unlisted(drawn)[0], xp.where(is_real, places - rows, places - rows - 1))
    return {"rows": engine.from_words(rows, "int64"), "is real": engine.from_words(is_real, "bool"), "number": numbers}


def _choose(engine: Engine, is_real: Column, real: Column, added: Column) -> Column:
    return engine.choose(is_true(engine, is_real), real, added)


def _zero_unless(engine: Engine, is_real: Column, labels: Column) -> Column:
    zero = False if engine.dtype_of(labels) == "bool" else 0
    return _choose(engine, is_real, labels, filled_like(engine, labels, zero, len(labels)))


def _null_unless(engine: Engine, is_real: Column, values: Column) -> Column:
    return null_unless(engine, values, is_true(engine, is_real))
