"""Choosing how each table is looked up, so that those that stay in memory fit there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.base import Column, Engine, IdRule
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Partition, ReadType
from gpu_etl.plan.expressions import Call, Expression, Read, bases, substituted
from gpu_etl.runtime.lookup_exchange import Question, answer
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.tables import within_budget
from gpu_etl.stats.table import Probe, Table, lookup_of

Rewritten = Mapping[Expression, Expression]


def within_memory(
    expressions: Iterable[Expression], view: View, partitions: Sequence[Partition], runner: Runner
) -> tuple[Sequence[Partition], Rewritten, Findings]:
    """The ids of the tables that do not fit are found now, and become further columns of the partitions."""
    rewritten, findings = {expression: expression for expression in expressions}, Findings()
    large = _too_large(rewritten, runner.resources.table_budget)
    # The rows are read twice, and a Dask frame need not give them in the same order again.
    if not large or runner.scratch is None or not partitions or view.source.format == "dask":
        return partitions, rewritten, findings
    answered = 0
    while calls := _innermost(rewritten.values(), large):
        questions = [
            Question(f"\0ids {answered + n}", call.base, table, rule) for n, (call, table, rule) in enumerate(calls)
        ]
        # Where each probe lies among the expressions tells this set of questions from any other.
        order = list(bases(*rewritten.values()))
        inner = runner.within("look up", answered, *(order.index(call) for call, _, _ in calls))
        partitions = answer(questions, partitions, inner, view.name, findings)
        ids = {c[0]: Read(q.name, ReadType(q.rule.dtype, "stored")) for c, q in zip(calls, questions, strict=True)}
        rewritten = dict(zip(rewritten, substituted(rewritten.values(), ids), strict=True))
        answered += len(calls)
    return partitions, rewritten, findings


def for_few_rows(expressions: Iterable[Expression], budget: int) -> Rewritten:
    """With no exchange: a table that does not fit is read through for each batch."""
    given = list(expressions)
    large = _too_large(given, budget)
    rewritten = given
    while calls := _innermost(rewritten, large):
        rewritten = substituted(rewritten, {c: replace(c, function=_Sifting(table, rule)) for c, table, rule in calls})
    return dict(zip(given, rewritten, strict=True))


def _too_large(expressions: Iterable[Expression], budget: int) -> set[Table]:
    tables = [table for _, table, _ in _probes(expressions)]
    return set(tables) - within_budget(tables, budget)


def _innermost(expressions: Iterable[Expression], tables: set[Table]) -> list[tuple[Call, Table, IdRule]]:
    """The probes of these tables whose keys need none of them."""
    return [
        (call, table, rule)
        for call, table, rule in _probes(expressions)
        if table in tables and tables.isdisjoint(inner for _, inner, _ in _probes([call.base]))
    ]


def _probes(expressions: Iterable[Expression]) -> Iterator[tuple[Call, Table, IdRule]]:
    for part in bases(*expressions):
        if isinstance(part, Call) and isinstance(probe := part.function, Probe) and probe.table:
            yield part, probe.table, probe.rule


@dataclass(frozen=True)
class _Sifting:
    """On the host."""

    table: Table
    rule: IdRule

    def __call__(self, engine: Engine, column: Column) -> Column:
        keys = engine.counter(column_schema("", column.type).dtype)
        keys.add(column)
        wanted = lookup_of([{"value": (distinct := keys.result()[0]), "id": engine.sequence(1, len(distinct))}])
        found = []
        for frame in self.table.frames():
            is_wanted = wanted.probe(frame["value"], IdRule(0, 0, 1, "int64")).cast("bool")
            found.append({name: values.filter(is_wanted) for name, values in frame.items()})
        return lookup_of(found).probe(column, self.rule)
