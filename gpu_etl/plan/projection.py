"""The columns that a pass computes from each batch of rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import NUMBERS
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import Schema
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.plan.columns import Bound, Columns, rows_of, schema_of, usable
from gpu_etl.plan.expressions import Call, Evaluator, Expression, bases, count_uses, estimate_row_bytes, guard, reads
from gpu_etl.plan.stages import Stage, scheduled, source_reads
from gpu_etl.plan.timeline import plan_events
from gpu_etl.plan.view import View
from gpu_etl.plan.watching import Watch, profiles, watches
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.table import TableUser
from gpu_etl.storage.stored_times import has_nanoseconds, stored_dtype, to_microseconds

DEFAULT_BATCH_BYTES = 256_000_000


@dataclass(frozen=True)
class Projection:
    """Named expressions, and the work on whole rows that has to come before them.

    With that work it is a logical plan. Once it is lowered, the work is in the nodes below it.
    """

    expressions: Mapping[str, Expression]
    stages: Sequence[Stage] = ()
    schema: Schema = field(default_factory=lambda: Schema([]))  # of an output; nodes within a plan need none
    watched: Mapping[str, Watch] = field(default_factory=dict)  # the columns that it also profiles
    batch_bytes: int = DEFAULT_BATCH_BYTES  # what may come out of one batch

    @classmethod
    def of(
        cls,
        view: View,
        dtypes: Mapping[str, str] | None = None,
        shape: Callable[[Columns], Columns] = dict,
        watching: Columns | None = None,
    ) -> "Projection":
        """Make the projection of a view's output columns.

        `shape` may rearrange the columns, and `dtypes` then casts some. If `watching` is given, the columns are also
        profiled. It holds them as they were before an update, and is empty if there was none.
        """
        given = view.columns()
        columns = with_dtypes({name: usable(column) for name, column in shape(given).items()}, dtypes or {})
        expressions = {name: guard(column.expression, column.schema.dtype, name) for name, column in columns.items()}
        stages = scheduled(rows_of(columns).stages, expressions.values())
        watched = {} if watching is None else watches(given, watching, expressions.values())
        for name, watch in watched.items():
            own = columns[name].schema.dtype if name in columns and shape is dict else None
            watched[name] = replace(watch, written=own if watch.written and own in NUMBERS else None)
        projection = cls(expressions, stages, schema_of(columns), watched)
        view.source.check(name for name in projection.source_reads if name in view.source.schema)
        plan_events(stages, view)  # so that events which cannot be used are refused before any pass
        return projection

    @classmethod
    def of_columns(cls, columns: Columns) -> "Projection":
        """Give some of a workflow's output columns, for rows that come from no dataset."""
        expressions = {name: guard(column.expression, column.schema.dtype, name) for name, column in columns.items()}
        return cls(expressions, scheduled(rows_of(columns).stages, expressions.values()), schema_of(columns))

    @cached_property
    def computed(self) -> list[Expression]:
        """All that it computes, which includes what it only profiles."""
        return [*self.expressions.values(), *(own for watch in self.watched.values() for own in watch.expressions)]

    @cached_property
    def reads(self) -> dict[str, ReadType]:
        """The columns that it takes from a batch."""
        return reads(self.computed)

    @property
    def source_reads(self) -> dict[str, ReadType]:
        """The columns that it and its stages take from the source."""
        return source_reads(self.stages, self.expressions.values())

    @cached_property
    def batch_rows(self) -> int:
        """The most rows to compute at a time."""
        return max(1, self.batch_bytes // max(1, estimate_row_bytes(self.expressions.values())))

    @cached_property
    def uses(self) -> Counter[Expression]:
        return count_uses(self.computed)

    def rewritten(self, changes: Mapping[Expression, Expression]) -> "Projection":
        """Give the projection with each expression that it computes replaced."""
        expressions = {name: changes[expression] for name, expression in self.expressions.items()}
        watched = {name: watch.rewritten(changes) for name, watch in self.watched.items()}
        return replace(self, expressions=expressions, watched=watched)

    @cached_property
    def _unprepared(self) -> list[TableUser]:
        """One function for each table that no thread of this process has begun to build, the largest last."""
        functions: list[object] = [part.function for part in bases(*self.computed) if isinstance(part, Call)]
        users = {own.used: own for own in functions if isinstance(own, TableUser)}
        return sorted(users.values(), key=lambda own: own.used.rows)

    def compute(self, engine: Engine, frame: Frame, diagnostics: Diagnostics) -> Frame:
        """Compute the columns of one batch. Raises RowFault."""
        while self._unprepared:  # threads would otherwise queue for each table in turn
            with suppress(IndexError):
                self._unprepared.pop().prepare(engine)
        evaluator = Evaluator(engine, frame, self.uses)
        computed = evaluator.frame(self.expressions, diagnostics)
        diagnostics.add_profiles(profiles(self.watched, engine, evaluator, computed))
        return computed


def with_dtypes(columns: Columns, dtypes: Mapping[str, str]) -> Columns:
    """Cast some output columns to the types that the user has asked for."""
    cast = dict(columns)
    for name, dtype in dtypes.items():
        try:
            if name not in columns:
                raise WorkflowError(f"There is no output column '{name}'. {suggest(name, columns)}")
            cast[name] = _as_asked(columns[name], dtype)
        except WorkflowError as error:
            raise OptionError(f"dtypes: {error}", ("dtypes", name)) from None
    return cast


def _as_asked(column: Bound, dtype: str) -> Bound:
    """Cast an output column. Only a time that is asked for in microseconds may lose digits."""
    if has_nanoseconds(column.schema.dtype) and dtype.startswith("timestamp[us"):
        coarser = stored_dtype(column.schema.dtype)
        rounded_down = Call(column.expression, partial(to_microseconds, coarser))
        column = replace(column, schema=replace(column.schema, dtype=coarser), expression=rounded_down)
    return column.cast(dtype)
