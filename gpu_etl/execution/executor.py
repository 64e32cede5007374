"""The executor. It lowers a projection, runs the plan's nodes from the bottom up, and hands their rows to a sink.

It also owns what every pass needs: broadcast tables, restarts, the checkpoint of a finished pass, and its diagnostics.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.reporting import collected_warnings, report
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes import filter as filtering
from gpu_etl.execution.nodes import fold, join, keyed, rebatch, sort, stored, union
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tables import broadcast_tables
from gpu_etl.plan import physical
from gpu_etl.plan.lowering import RowOrder, lower
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Partition

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# Each takes its node, what the node below gave, and the execution. Most give partitions.
_RUN_NODE: Mapping[type, Callable[[Any, Any, Execution], Any]] = {
    physical.Union: union.run_union,
    physical.Filter: filtering.run_filter,
    physical.Rebatch: rebatch.run_rebatch,
    physical.Materialize: stored.run_materialize,
    physical.Fold: fold.run_fold,
    physical.Join: join.run_join,
    physical.Exchange: keyed.run_exchange,
    physical.Window: keyed.run_window,
    physical.Aggregate: keyed.run_aggregate,
    physical.Restore: keyed.run_restore,
    physical.Sort: sort.run_sort,
}


class Sink(Protocol[T_co]):
    """What becomes of a plan's rows."""

    @property
    def is_durable(self) -> bool:
        """Whether its result stands without the pass's scratch files, so that those can go."""

    def consume(self, projection: Projection, partitions: Sequence[Partition], execution: Execution) -> T_co:
        """Compute the projection over the partitions, and do the sink's work on it."""


class Executed(NamedTuple, Generic[T]):
    result: T
    diagnostics: list[Diagnostics]


def execute(
    projection: Projection,
    sink: Sink[T],
    view: View,
    runner: Runner,
    *,
    order: RowOrder | None = None,
    quiet: bool = False,
) -> T:
    """Make one pass over a view's source, and warn of what it finds unless `quiet`. It may raise Restart."""
    runner = runner.within(passes.job_part_size(view, runner))

    def run_pass() -> Executed[T]:
        partitions = passes.partitions_of(view, runner)
        execution = Execution(view, runner)
        plan = lower(projection, view, execution.limits, order)
        result = sink.consume(plan.columns, _run_nodes(plan.child, partitions, execution), execution)
        return Executed(result, execution.diagnostics)

    executed = runner.checkpointed("pass", run_pass) if sink.is_durable else run_pass()
    if sink.is_durable:
        runner.clear()
    if not quiet:
        with collected_warnings():  # so that each is given once
            for found in executed.diagnostics:
                report(found)
    return executed.result


def _run_nodes(top: physical.Node, source: Sequence[Partition], execution: Execution) -> Sequence[Partition]:
    """Run a plan from its scan up to this node. Events from outside wait aside while a node does not take them."""
    nodes = [node for node in physical.nodes_of(top) if isinstance(node, physical.UnaryNode)]
    rows: Any = source
    events = union.NO_EVENTS
    for node in reversed(nodes):
        if node.takes_events and not isinstance(rows, keyed.KeyRanges):
            rows = [*events.before, *rows, *events.after]
        rows = _RUN_NODE[type(node)](node, rows, execution.within(node.name))
        if node.takes_events and not isinstance(rows, keyed.KeyRanges):
            events = union.events_among(rows)
            rows = rows[len(events.before) : len(rows) - len(events.after)]
    return rows


def with_restarts(view: View, runner: Runner, passes_over: Callable[[View, Runner], T]) -> T:
    """Run passes over a view, whose tables the workers can read, until none finds its source other than it seemed."""
    view = broadcast_tables(view, runner)
    return passes.restarting(view.source, runner, lambda attempt: passes_over(view, attempt))


class Prepared(NamedTuple):
    projection: Projection
    partitions: Sequence[Partition]


class _Lazy:
    """The sink for a caller that reads the partitions itself, later."""

    is_durable = False

    def consume(self, projection: Projection, partitions: Sequence[Partition], execution: Execution) -> Prepared:
        return Prepared(projection, partitions)


def prepare(projection: Projection, view: View, runner: Runner, *, quiet: bool = False) -> Prepared:
    """Do all the work that needs the whole dataset, and give what is left to compute from each partition."""
    return execute(projection, _Lazy(), view, runner, quiet=quiet)
