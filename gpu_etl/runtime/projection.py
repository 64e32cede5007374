"""The columns that a pass gives out."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpu_etl.dtypes import NUMBERS
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.errors import OptionError, WorkflowError
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Partition, ReadType
from gpu_etl.names import suggest
from gpu_etl.plan.columns import Columns, rows_of, schema_of, usable
from gpu_etl.plan.expressions import Call, Evaluator, Expression, bases, guard, reads
from gpu_etl.plan.stages import Stage, scheduled, source_reads
from gpu_etl.plan.watching import Watch, profiles, watches
from gpu_etl.runtime import lookups, row_stages
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.runner import Runner
from gpu_etl.schema import Schema
from gpu_etl.stats.table import TableUser


@dataclass(frozen=True)
class Projection:
    schema: Schema
    reads: Mapping[str, ReadType]
    expressions: Mapping[str, Expression]
    stages: Sequence[Stage] = ()
    watched: Mapping[str, Watch] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        view: View,
        dtypes: Mapping[str, str] | None = None,
        shape: Callable[[Columns], Columns] = dict,
        watching: Columns | None = None,
    ) -> "Projection":
        """With `watching`, the columns before any update, it also profiles what it computes."""
        given = view.columns()
        columns = with_dtypes({name: usable(column) for name, column in shape(given).items()}, dtypes or {})
        expressions = {name: guard(column.expression, column.schema.dtype, name) for name, column in columns.items()}
        stages = scheduled(rows_of(columns).stages, expressions.values())
        watched = {} if watching is None else watches(given, watching, expressions.values())
        for name, watch in watched.items():
            own = columns[name].schema.dtype if name in columns and shape is dict else None
            watched[name] = replace(watch, written=own if watch.written and own in NUMBERS else None)
        projection = cls(schema_of(columns), reads(expressions.values()), expressions, stages, watched)
        view.source.check(projection.source_reads)
        return projection

    @property
    def source_reads(self) -> dict[str, ReadType]:
        return source_reads(self.stages, self.expressions.values())

    def partitions(self, view: View, runner: Runner) -> tuple[Sequence[Partition], Findings]:
        """Those that have the columns in `reads`."""
        return row_stages.prepared(self.stages, self.reads, view, runner)

    def rewritten(self, changes: Mapping[Expression, Expression]) -> "Projection":
        expressions = {name: changes[expression] for name, expression in self.expressions.items()}
        watched = {name: watch.rewritten(changes) for name, watch in self.watched.items()}
        return Projection(self.schema, reads(changes.values()), expressions, self.stages, watched)

    def within_memory(
        self, view: View, partitions: Sequence[Partition], runner: Runner
    ) -> tuple["Projection", Sequence[Partition], Findings]:
        wanted = [*self.expressions.values(), *(own for watch in self.watched.values() for own in watch.expressions)]
        partitions, changes, findings = lookups.within_memory(wanted, view, partitions, runner)
        return self.rewritten(changes), partitions, findings

    @cached_property
    def _unprepared(self) -> list[TableUser]:
        """One for each table that no thread of this process has begun to build, the largest last."""
        functions: list[object] = [
            part.function for part in bases(*self.expressions.values()) if isinstance(part, Call)
        ]
        users = {own.used: own for own in functions if isinstance(own, TableUser)}
        return sorted(users.values(), key=lambda own: own.used.rows)

    def compute(self, engine: Engine, frame: Frame, findings: Findings) -> Frame:
        while self._unprepared:  # threads would otherwise queue for each table in turn
            with suppress(IndexError):
                self._unprepared.pop().prepare(engine)
        evaluator = Evaluator(engine, frame)
        for watch in self.watched.values():
            evaluator.keep(watch.expressions)
        computed = evaluator.frame(self.expressions, findings)
        findings.add_profiles(profiles(self.watched, engine, evaluator, computed))
        return computed


def with_dtypes(columns: Columns, dtypes: Mapping[str, str]) -> Columns:
    cast = dict(columns)
    for name, dtype in dtypes.items():
        try:
            if name not in columns:
                raise WorkflowError(f"There is no output column '{name}'. {suggest(name, columns)}")
            cast[name] = columns[name].cast(dtype)
        except WorkflowError as error:
            raise OptionError(f"dtypes: {error}", ("dtypes", name)) from None
    return cast
