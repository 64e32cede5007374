"""Matching as of a time in a table that this process can hold. Each batch searches it, and no row is exchanged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame, concat_frames, frame_rows, take_frame
from gpu_etl.engines.host.rows import with_null_row
from gpu_etl.engines.keyed.clocks import Span
from gpu_etl.engines.keyed.indexed import EVENT_INDEX_BYTES, EventIndex, IndexedEvents
from gpu_etl.engines.keyed.recent import find_latest
from gpu_etl.engines.portable import complete_rows, take_rows
from gpu_etl.execution import passes
from gpu_etl.execution.derived import computed
from gpu_etl.execution.prepare.matching import KEY, TIME
from gpu_etl.execution.prepare.rows import StepRows
from gpu_etl.plan.lowering import NARROW_ROW_BYTES
from gpu_etl.shuffle.blocks import frame_bytes
from gpu_etl.stats.table import Table, TableUser, held_table

BUDGET_DIVISOR = 8  # the plan does not count a held table, so that gets only a part of the budget for tables
COPIES = 2  # the table is held as it was read, and its values once more in sorted order
QUICKLY_SORTED_BYTES = 16_000_000  # sorting so little takes less time than setting up an exchange


def hold(table: StepRows, value_bytes: Mapping[str, int], rows: StepRows) -> Table | None:
    """Read the table's KEY, TIME and these columns of values, or give None if an exchange suits the join better."""
    resources = rows.runner.resources
    # One thread sorts a held table, which pays only while that is within a thread's share of the rows' work.
    thread_share = passes.total_bytes(rows.partitions) // resources.threads
    is_small = passes.total_bytes(table.partitions) <= max(QUICKLY_SORTED_BYTES, thread_share)
    # On a cluster, each worker would have to sort it again in each pass.
    is_local = rows.runner.in_process
    # Only an exchange cuts the batches to make room for wide values.
    is_narrow = sum(value_bytes.values()) <= NARROW_ROW_BYTES
    if not (is_small and is_local and is_narrow):
        return None
    return _keep_within(resources.table_budget // BUDGET_DIVISOR, _read(table, [KEY, TIME, *value_bytes]))


def _read(table: StepRows, names: Sequence[str]) -> Iterator[Frame]:
    """Yield these columns of each batch, on the host."""
    columns = {name: table.source.read_type(name) for name in names}
    for partition in table.partitions:
        for batch in computed(partition).batches(host_engine(), columns, Diagnostics()):
            yield {name: batch.frame[name] for name in names}


def _keep_within(budget: int, given: Iterator[Frame]) -> Table | None:
    """Make a table of the rows that have a key and a time, unless there are none or they outgrow the budget."""
    host = host_engine()
    kept = []
    for frame in given:
        budget -= COPIES * frame_bytes(frame) + EVENT_INDEX_BYTES * frame_rows(frame)
        if budget < 0:
            return None
        kept.append(take_frame(host, frame, complete_rows(host, [frame[KEY], frame[TIME]])))
    return held_table(concat_frames(host, kept)) if any(map(frame_rows, kept)) else None


def _index_of(table: Table, engine: Engine) -> EventIndex:
    """Give the table's index on this engine. The table keeps it."""

    def build() -> EventIndex:
        frame = table.whole()
        return EventIndex(engine, engine.from_arrow(frame[KEY]), engine.from_arrow(frame[TIME]))

    return table.derived(("event index", engine.name), build)


@dataclass(frozen=True)
class FindEvents(TableUser):
    """Gives the number of each row's event, from its key and its time.

    A row with none gets `table.rows`, which is the offset of the null that `fetch_values` adds.
    """

    label = "as of"

    table: Table
    tolerance: Span | None

    @property
    def used(self) -> Table:
        return self.table

    def prepare(self, engine: Engine) -> EventIndex:
        return _index_of(self.table, engine)

    def __call__(self, engine: Engine, key: Column, time: Column) -> Column:
        numbers, is_found = find_latest(IndexedEvents(self.prepare(engine), key, time), self.tolerance)
        return engine.from_words(engine.arrays.where(is_found, numbers, self.table.rows), "int64")


def count_matches(table: Table, engine: Engine, numbers: Column) -> Column:
    """Give 1 where FindEvents has found an event, and else 0."""
    return engine.from_words((engine.words(numbers) < table.rows).astype("int64"), "int64")


def fetch_values(table: Table, name: str, engine: Engine, numbers: Column) -> Column:
    """Give one of the table's columns at the events that FindEvents has found, and null where it has found none."""

    def in_order() -> Column:
        xp = engine.arrays
        order = xp.concatenate([_index_of(table, engine).order, xp.full(1, table.rows, "int64")])
        return take_rows(engine, engine.from_arrow(with_null_row(table.whole()[name])), order)

    return engine.take(table.derived(("in order", name, engine.name), in_order), numbers)
