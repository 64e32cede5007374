"""Lowering: from a projection and its stages, to a physical plan.

It adds an exchange only where the rows do not lie as they are needed, and a join only for a table that does not fit.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import internal_name
from gpu_etl.core.sizes import format_size
from gpu_etl.ops.row_work import Folding, Grouping, Selecting
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Expression, Read, arguments, bases, estimate_row_bytes, reads, substituted
from gpu_etl.plan.keyed import KeyedWork, gather_keyed_work, stages_of
from gpu_etl.plan.lookups import function_of, innermost_lookups, lookups_in, tables_beyond
from gpu_etl.plan.physical import Node, RowGrouping
from gpu_etl.plan.projection import DEFAULT_BATCH_BYTES, Projection
from gpu_etl.plan.stages import Stage, wanted_columns
from gpu_etl.plan.timeline import plan_events
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import ReadType

Columns = Mapping[str, ReadType]

NARROW_ROW_BYTES = 64  # a batch has room for look-ups and windows that add no more than this to each row


@dataclass(frozen=True)
class Limits:
    """What lowering has to know of the source and the cluster."""

    batch_bytes: int = DEFAULT_BATCH_BYTES  # what may come out of one batch
    table_bytes: int | None = None  # what broadcast tables may take together; with None, every table is broadcast
    is_repeatable: bool = True  # the source gives its rows in the same order each time
    process_bytes: int | None = None  # all that a process has, beyond which a joined table is not broadcast


class RowOrder(NamedTuple):
    """A new order for all the rows of an output."""

    seed: int | None
    grouping: RowGrouping | None


def lower(projection: Projection, view: View, limits: Limits, order: RowOrder | None = None) -> physical.Project:
    """Give the physical plan that computes this projection from a view's source."""
    return _Lowering(projection, view, limits).plan(order)


class _Lowering:
    """Builds a plan from the bottom up. `_top` is the node that has been added last."""

    def __init__(self, projection: Projection, view: View, limits: Limits) -> None:
        """Put the stages in order, and start the plan with its scan, and a Union if there are events from outside."""
        self._projection = replace(projection, stages=(), batch_bytes=limits.batch_bytes)
        self._limits = limits
        events = plan_events(projection.stages, view)
        self._steps = gather_keyed_work(events.stages)
        stages = [stage for step in self._steps for stage in stages_of(step)]
        source_columns, *later_columns = wanted_columns(stages, projection.reads)
        self._wanted_after = dict(zip(stages, later_columns, strict=True))
        self._is_repeatable = limits.is_repeatable
        self._takes_events = False  # of the nodes that are being added
        self._top: Node = physical.Scan(schema=source_columns)
        if events.timeline:
            scan = physical.Scan(
                schema={name: kind for name, kind in source_columns.items() if name in view.source.schema}
            )
            self._top = physical.Union(
                child=scan, name="union", schema=source_columns, takes_events=True, timeline=events.timeline
            )

    def plan(self, order: RowOrder | None) -> physical.Project:
        """Add the nodes of every stage, then any sort of the whole output, and last the projection."""
        for number, step in enumerate(self._steps):
            self._takes_events = stages_of(step)[0].takes_events
            if isinstance(step, KeyedWork):
                self._add_keyed(step, number)
            elif isinstance(step.work, Selecting):
                self._add_filter(step, number)
            else:
                self._add_fold(step, number)
        self._takes_events = False
        columns = self._projection.rewritten(self._add_joins(self._projection.computed, "output"))
        schema = {column.name: ReadType(column.dtype, "stored") for column in columns.schema}
        if order:
            seed, grouping = order
            self._top = physical.Sort(
                child=self._top, name="sort", schema=schema, columns=columns, seed=seed, grouping=grouping
            )
            passed_on = {name: Read(name, kind) for name, kind in schema.items()}
            columns = Projection(passed_on, schema=columns.schema, batch_bytes=columns.batch_bytes)
        return physical.Project(**self._above("output", schema), columns=columns)

    def _above(self, name: Hashable, schema: Columns, **changes: Any) -> dict[str, Any]:
        """Give the fields of a node on top of the plan so far, which leaves its rows where they are."""
        top = self._top
        return {
            "child": top,
            "name": name,
            "schema": schema,
            "partitioning": top.partitioning,
            "ordering": top.ordering,
            "takes_events": self._takes_events,
            **changes,
        }

    def _add_filter(self, stage: Stage, number: int) -> None:
        """Add the node that drops or repeats rows, above any joins that it needs."""
        # This comes before any join, so that batches end at the same rows whether or not a table fits.
        row_bytes = estimate_row_bytes(self._projection.computed) + self._top.row_bytes
        changes = self._add_joins(stage.inputs.values(), number)
        inputs = {name: changes[expression] for name, expression in stage.inputs.items()}
        fields = self._above(("filter", number), self._wanted_after[stage])
        batch_rows = max(1, self._limits.batch_bytes // max(1, 2 * row_bytes))
        self._top = physical.Filter(**fields, stage=replace(stage, inputs=inputs, before=()), batch_rows=batch_rows)

    def _add_fold(self, stage: Stage, number: int) -> None:
        assert isinstance(stage.work, Folding)
        self._make_repeatable(stage.work.label, number)
        self._top = physical.Fold(**self._above(("fold", number), self._wanted_after[stage]), stage=stage)

    def _add_keyed(self, work: KeyedWork, number: int) -> None:
        """Add an exchange, a node for each order of its groups, and the way back to input order unless it groups."""
        wanted = self._wanted_after[work.stages[-1]]
        is_grouping = isinstance(work.stages[-1].work, Grouping)
        if not is_grouping:
            self._make_repeatable(work.label, number)
        layout = work.lay_out(self._wanted_after)
        changes = self._add_joins(layout.columns.values(), number)
        self._make_room(layout.result_bytes, ("results", number))
        later = (stage for step in self._steps[number + 1 :] for stage in stages_of(step) if stage.takes_events)
        read_by_events = reads(expression for stage in later for expression in stage.expressions(stage.products))
        below = self._top
        columns = {name: changes[expression] for name, expression in layout.columns.items()}
        self._top = physical.Exchange(
            child=below,
            name=("exchange", number),
            schema=reads(layout.columns.values()),
            partitioning=work.key_names,
            label=work.label,
            columns=Projection(columns, batch_bytes=self._limits.batch_bytes),
            key=layout.key,
            key_members=layout.key_members,
            takes_events=self._takes_events,
            returns_rows=not is_grouping,
            returns_events=not work.products.isdisjoint(read_by_events),
            result_bytes=layout.result_bytes,
        )
        for sorted_work in layout.sorts:
            kind = physical.Aggregate if sorted_work.is_grouping else physical.Window
            schema = {name: own for name, own in wanted.items() if name in sorted_work.functions}
            fields = self._above(("groups", number), schema, ordering=sorted_work.sort_names)
            self._top = kind(
                **fields, label=sorted_work.label, sort_columns=sorted_work.columns, functions=sorted_work.functions
            )
        if is_grouping:
            self._is_repeatable = True
        else:
            as_before = {"partitioning": below.partitioning, "ordering": below.ordering}
            self._top = physical.Restore(**self._above(("restore", number), wanted, **as_before))

    def _make_repeatable(self, label: str, number: int) -> None:
        """Add a node that copies the rows, unless they already come in the same order each time that they are read."""
        if not self._is_repeatable:
            fields = self._above(("copy", number), self._top.schema, takes_events=False)
            self._top = physical.Materialize(**fields, label=label)
            self._is_repeatable = True

    def _make_room(self, row_bytes: int, site: Hashable) -> None:
        """Cut the batches if much is about to be added to each row."""
        if row_bytes > NARROW_ROW_BYTES:
            batch_rows = max(1, self._limits.batch_bytes // row_bytes)
            self._top = physical.Rebatch(**self._above(("rebatch", site), self._top.schema), batch_rows=batch_rows)

    def _refuse_large_tables(self, expressions: Iterable[Expression]) -> None:
        """Refuse a joined table that no process can hold, in a plan that cannot shard it."""
        memory = self._limits.process_bytes
        for function in map(function_of, lookups_in(expressions)):
            if function.owner and memory is not None and function.memory_bytes > memory:
                advice = "name scratch space that all workers see with ge.cluster(work_dir=...)"
                if not self._is_repeatable:
                    advice = "write the Dask frame to Parquet, and give those files as the data"
                raise DataError(
                    f"The table of {function.owner} would take {format_size(function.memory_bytes)} in each worker, "
                    f"which has {format_size(memory)}. To join it in parts, {advice}. Or raise memory_limit."
                )

    def _add_joins(self, expressions: Iterable[Expression], site: Hashable) -> dict[Expression, Expression]:
        """Add Join nodes for the tables that do not fit in memory.

        The result maps each expression to its replacement, which reads the joined columns.
        """
        rewritten = {expression: expression for expression in expressions}
        # This is done whether or not the tables fit, because a shuffle within partitions goes batch by batch.
        self._make_room(sum(function_of(call).row_bytes for call in lookups_in(rewritten)), site)
        if self._limits.table_bytes is None or not self._is_repeatable:
            self._refuse_large_tables(rewritten)
            return rewritten
        large = tables_beyond(rewritten, self._limits.table_bytes)
        joined = 0
        while calls := innermost_lookups(rewritten.values(), large):
            lookups = {internal_name(f"join {site} {joined + n}"): call for n, call in enumerate(calls)}
            results = {
                call: Read(name, ReadType(function_of(call).result_dtype, "stored"), "a join")
                for name, call in lookups.items()
            }
            # Where each look-up lies among the expressions tells this join from any other.
            places = {part: place for place, part in enumerate(bases(*rewritten.values()))}
            name = "join", site, joined, *(places[call] for call in calls)
            fields = self._above(name, {**self._top.schema, **reads(results.values())})
            wanted = {name: physical.Lookup(function_of(call), arguments(call)) for name, call in lookups.items()}
            self._top = physical.Join(**fields, lookups=wanted)
            rewritten = dict(zip(rewritten, substituted(rewritten.values(), results), strict=True))
            joined += len(calls)
        return rewritten
