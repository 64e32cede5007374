"""Where fitted tables live. On a cluster, large ones go by way of scratch space and not through the scheduler."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Frame, frame_rows
from gpu_etl.io.location import Location
from gpu_etl.io.scratch import Scratch
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.runtime import exchange
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.runner import Runner
from gpu_etl.stats.base import Table

SMALL_ROWS = 5_000


@dataclass(frozen=True)
class _InScratch:
    location: Location
    scratch: Scratch  # holding it keeps the file on disk

    def __call__(self) -> Frame:
        return next(exchange.receive([self.location], 0))[1](host_engine())[0]


def keep_table(frame: Frame, scratch: Scratch | None) -> Table:
    rows = frame_rows(frame)
    if scratch is None or rows <= SMALL_ROWS:
        return Table(rows, moved(frame, host_engine()))
    return Table(rows, _InScratch(exchange.write_parcel(scratch, {0: exchange.in_bucket(frame, 0)}), scratch))


def in_memory(fitted: FittedGraph) -> FittedGraph:
    """A workflow that outlives its cluster and its scratch space."""
    return _with_tables(fitted, lambda table: table if table.in_memory else Table(table.rows, table.columns()))


def shipped(view: View, runner: Runner) -> View:
    """The same view, cheap to send to the workers."""
    if runner.in_process:
        return view

    def ship(table: Table) -> Table:
        stays = not table.in_memory or table.rows <= SMALL_ROWS
        return table if stays else keep_table(table.columns(), runner.scratch)

    return replace(view, transforms=tuple(_with_tables(transform, ship) for transform in view.transforms))


def _with_tables(fitted: FittedGraph, move: Callable[[Table], Table]) -> FittedGraph:
    results = {key: replace(r, table=move(r.table)) if r.table else r for key, r in fitted.results.items()}
    return replace(fitted, results=results)
