"""Profiling outputs for the report, from the columns that a pass computes anyway."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpu_etl.core.dtypes import NUMBERS, in_memory
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.ops.categorify import UNKNOWN_ID
from gpu_etl.plan.columns import Bound, Columns
from gpu_etl.plan.expressions import Call, Chain, Evaluator, Expression, Read, bases
from gpu_etl.stats.base import BatchOrigin, Statistic, Totals, together
from gpu_etl.stats.profile import TOP_IDS, Profile, of_nulls, of_values
from gpu_etl.stats.table import Probe


@dataclass(frozen=True)
class Watch:
    """The expressions from which one output is profiled: `raw` for its nulls, and `values` for its distribution.

    If `first_id` is set, the values are ids, and the vocabulary's start there. Those from `first_new_id` on were
    unknown before an update.
    """

    raw: Expression
    values: Expression | None
    dtype: str
    first_id: int | None = None
    first_new_id: int | None = None
    written: str | None = None  # the type of an output that differs from the values

    @property
    def expressions(self) -> list[Expression]:
        return [self.raw, self.values] if self.values else [self.raw]

    def rewritten(self, changes: Mapping[Expression, Expression]) -> "Watch":
        return replace(self, raw=changes[self.raw], values=self.values and changes[self.values])

    def profile(self, engine: Engine, raw: Column, values: Column | None = None) -> Profile:
        """Profile one batch, from the columns that `expressions` gave."""
        found = of_nulls(engine, raw)
        if values is None:
            return found
        if self.first_id is None:
            return found + of_values(engine, values, self.dtype)
        ids = engine.unlisted(values)[0]
        new = 0 if self.first_new_id is None else engine.count_at_least(ids, self.first_new_id)
        return replace(found, ids=tuple(engine.count_ranks(ids, UNKNOWN_ID, self.first_id, TOP_IDS)), new_ids=new)


def _line(expression: Expression) -> Iterator[Expression]:
    """Follow an expression's first arguments, and yield each call on the way and then the read at the end."""
    while not isinstance(expression, Read):
        if isinstance(expression, Call):
            yield expression
        expression = expression.base
    yield expression


def _raw(expression: Expression) -> Expression:
    """Choose the expression whose nulls are counted.

    It is the column that is read, or the outermost call if the expression combines several columns.
    """
    line = list(_line(expression))
    return line[0] if any(isinstance(part, Call) and part.others for part in line) else line[-1]


def watch_of(column: Bound, earlier: Bound | None = None) -> Watch:
    """Choose the expressions by which to profile an output. `earlier` is the same column before an update."""
    line = list(_line(column.expression))
    decoder = column.decoder
    schema = column.schema
    for part in line:
        if (
            decoder
            and isinstance(part, Call)
            and isinstance(probe := part.function, Probe)
            and probe.table is decoder.table
        ):
            return _of_ids(_raw(part.base), part, probe.rule.unknown + probe.rule.buckets, column, earlier)
    if decoder and schema.table_size and not decoder.changes:
        return _of_ids(_raw(line[0]), line[0], schema.table_size - decoder.table.rows, column, earlier)
    chain = column.expression if isinstance(column.expression, Chain) else None
    dtype = in_memory(chain.dtype if chain else schema.dtype)
    written = schema.dtype if chain and schema.dtype in NUMBERS else None
    return Watch(_raw(line[0]), None if decoder else line[0], dtype, written=written)


def _of_ids(raw: Expression, ids: Expression, first: int, column: Bound, earlier: Bound | None) -> Watch:
    """Make the watch of a column of ids. If its vocabulary has grown since `earlier`, the added ids count as new."""
    rows = [own.decoder.table.rows for own in (column, earlier) if own and own.decoder]
    return Watch(raw, ids, "", first, first + rows[-1] if rows[-1] < rows[0] else None)


def watches(columns: Columns, earlier: Columns, computed: Iterable[Expression]) -> dict[str, Watch]:
    """Give the watch of each output that can be profiled from the `computed` expressions, with no further work."""
    among = set(bases(*computed))
    found = {name: watch_of(column, earlier.get(name)) for name, column in columns.items()}
    return {name: watch for name, watch in found.items() if among.issuperset(watch.expressions)}


def profiles(watched: Mapping[str, Watch], engine: Engine, evaluator: Evaluator, written: Frame) -> dict[str, Profile]:
    """Profile the watched outputs in one batch. `written` has the batch's output columns."""
    found = {}
    for name, watch in watched.items():
        found[name] = watch.profile(engine, *(evaluator.column(own, True) for own in watch.expressions))
        if watch.written and name in written:
            found[name] = replace(
                found[name], written=engine.histogram(engine.unlisted(written[name])[0], watch.written)
            )
    return found


@dataclass(frozen=True)
class Profiling(Statistic):
    """Gathers a column's profile as a statistic, in a pass of a fit. The profile is the one entry of its totals."""

    kind = "profile"

    watch: Watch

    @property
    def input(self) -> Expression:
        return Call(self.watch.raw, together, tuple(self.watch.expressions[1:]))

    def accumulator(self, engine: Engine) -> "_Profiles":
        return _Profiles(engine, self.watch)

    def merge(self, a: Totals, b: Totals) -> Totals:
        return super().merge(a, b) if a and b else a or b


class _Profiles:
    """The accumulator of a Profiling, which adds up the profiles of batches."""

    nbytes = 0

    def __init__(self, engine: Engine, watch: Watch) -> None:
        self._engine = engine
        self._watch = watch
        self.totals: Any = {Profiling.kind: Profile()}

    def add(self, columns: Column, origin: BatchOrigin) -> None:
        self.totals[Profiling.kind] += self._watch.profile(self._engine, *columns)

    def flush(self) -> list[Frame]:
        return []
