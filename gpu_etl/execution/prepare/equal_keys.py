"""Matching a table on equal keys, with JoinExternal's look-ups: broadcast while they fit, and else through a Join."""

from collections.abc import Iterator, Sequence
from functools import partial

from gpu_etl.core.errors import RowFault
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame, take_frame
from gpu_etl.engines.portable import complete_rows, first_marked, value_at
from gpu_etl.execution.checkpoints import digest_of
from gpu_etl.execution.prepare.matching import MATCHES, TABLE_NAME, TO_COMMON_TYPE, Matched, Pairing
from gpu_etl.execution.prepare.rows import StepRows, call
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks import frames
from gpu_etl.execution.tables import broadcast_table
from gpu_etl.ops.join_lookups import KeyPair, TableJoin
from gpu_etl.ops.row_work import COPIES, COPY_NUMBER
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Call, Expression
from gpu_etl.plan.view import View
from gpu_etl.sources.given_table import GivenTable, table_of


def read_table(pairing: Pairing, runner: Runner) -> GivenTable:
    """Read the table's wanted columns, without the rows that have a null in their key. Its types may widen."""
    keys = [key.in_table for key in pairing.keys]

    def keep(given: Iterator[Frame]) -> GivenTable:
        host = host_engine()
        with_keys = (take_frame(host, own, complete_rows(host, [own[name] for name in keys])) for own in given)
        return table_of(with_keys, may_spill=True)

    own = runner.root.within("table", digest_of((pairing.table.identity, pairing.table_columns)))
    table = frames.stream(View(pairing.table, TABLE_NAME), own, pairing.table_columns, keep)
    for_workers = table if runner.in_process else broadcast_table(runner, table)
    assert isinstance(for_workers, GivenTable)
    return for_workers


def match(rows: StepRows, pairing: Pairing, table: GivenTable, may_repeat: bool) -> Matched:
    """Count each row's matches. Unless a key `may_repeat`, the first row that has several stops the job."""
    names = [key.in_data for key in pairing.keys]
    pairs = [
        KeyPair(ColumnSchema(key.in_data, key.dtype), table.schema[key.in_table], "The join") for key in pairing.keys
    ]
    join = TableJoin(table, pairs, f"the join on {abbreviate(names)}")
    members = [rows.column(key.in_data).cast(key.dtype, TO_COMMON_TYPE).expression for key in pairing.keys]
    make_key, count = join.matching
    key = call(make_key, *members) if make_key else members[0]
    matches = Call(key, count)
    if join.has_repeats and not may_repeat:
        matches = call(partial(_refuse_repeats, names), matches, *members)

    def fetch(kept: StepRows) -> StepRows:
        stages = []
        copy: tuple[Expression, ...] = ()
        if join.has_repeats and pairing.added:
            stages = [kept.selecting({"matches": kept.read(MATCHES.name)}, _copy_for_matches)]
            copy = (kept.result_of(stages[0], COPY_NUMBER, "int64"),)
        added = [Bound(own, Call(key, join.fetch(table.schema[own.name]), copy)) for own in pairing.added]
        return kept.add(added, stages)

    return Matched(rows.add([Bound(MATCHES, matches)]), fetch)


def _refuse_repeats(names: Sequence[str], engine: Engine, matches: Column, *members: Column) -> Column:
    row = first_marked(engine, engine.words(matches) > 1)
    if row is None:
        return matches
    key = ", ".join(f"{name} {value_at(engine, own, row)}" for name, own in zip(names, members, strict=True))
    raise RowFault(
        row,
        f"The join would multiply rows: its table has {value_at(engine, matches, row)} rows for {key}",
        ".\nAdd columns to `on`, give a `time`, or drop the table's duplicates. "
        "To get a row for each match, set `many`.",
    )


def _copy_for_matches(engine: Engine, frame: Frame) -> Frame:
    """Give each row once for each of its matches, and once if it has none."""
    return {COPIES: engine.from_words(engine.arrays.maximum(engine.words(frame["matches"]), 1), "int64")}
