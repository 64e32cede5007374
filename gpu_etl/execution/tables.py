"""Where a workflow's tables live: in memory while that is cheap, and otherwise as files that workers read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from gpu_etl.clusters import preflight
from gpu_etl.engines.base import Frame
from gpu_etl.execution.runner import Runner
from gpu_etl.ops.graph import Node
from gpu_etl.ops.join import joined_tables, with_joined_tables
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.stages import StatisticKey
from gpu_etl.plan.view import View
from gpu_etl.shuffle.blocks import frame_bytes
from gpu_etl.sources.given_table import GivenTable
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.table import Chunk, Table, within_budget
from gpu_etl.storage.scratch import Scratch
from gpu_etl.storage.table_file import TableFile, held_chunk, write_chunk

SMALL_BYTES = 80_000  # what may pass through the scheduler


@dataclass(frozen=True)
class TableStore:
    """Where tasks leave finished chunks. One of up to `held_bytes` goes back to the client in memory."""

    folder: Scratch | None
    held_bytes: int

    @classmethod
    def of(cls, runner: Runner, chunks: int) -> "TableStore":
        scratch = runner.root.scratch and runner.root.scratch.part("tables")
        return cls(scratch, runner.resources.exchange_allowance(chunks) if runner.in_process else SMALL_BYTES)

    def keep(self, frame: Frame) -> Chunk:
        chunk = held_chunk(frame)
        if self.folder is None or frame_bytes(frame) <= self.held_bytes:
            return chunk
        return write_chunk(chunk, self.folder.made())


def tables_of(fitted: FittedGraph) -> list[Table]:
    """List the tables that a transform reads: the fitted ones, and those that the workflow joins."""
    tables = [result.table for key, result in fitted.results.items() if result.table and not key.is_remainder]
    return [*tables, *joined_tables(fitted.graph)]


def hold_small_tables(fitted: FittedGraph, memory: int) -> FittedGraph:
    """Bring the smaller tables into memory, where they need neither their cluster nor their files.

    Remainders, which no transform reads, get only the room that the others leave.
    """
    remainders = [result.table for key, result in fitted.results.items() if result.table and key.is_remainder]
    budget = memory // 4
    held = within_budget({table: table.nbytes for table in tables_of(fitted)}, budget)
    budget -= sum(table.nbytes for table in held)
    held |= within_budget({table: table.nbytes for table in remainders}, budget)
    return _with_tables(fitted, lambda table: _held(table) if table in held else table)


def hold_joined_tables(fitted: FittedGraph) -> FittedGraph:
    """Bring all the joined tables into memory, for a copy that may outlive their files."""
    return replace(fitted, graph=with_joined_tables(fitted.graph, _held))


def broadcast_tables(view: View, runner: Runner) -> View:
    """Give the same view, with tables that are cheap to send to the workers, and that they can read."""
    if runner.in_process:
        return view
    remainders = {result.table for own in view.transforms for key, result in own.results.items() if key.is_remainder}

    def broadcast(table: Table) -> Table:
        return table if table in remainders else broadcast_table(runner, table)

    return replace(view, transforms=tuple(_with_tables(own, broadcast) for own in view.transforms))


def broadcast_results(results: Mapping[StatisticKey, Fitted], runner: Runner) -> dict[StatisticKey, Fitted]:
    """Give the same results, with tables that are cheap to send to the workers, and that they can read."""
    return dict(results) if runner.in_process else _with_moved_tables(results, partial(broadcast_table, runner))


def broadcast_joined_tables(graph: Node, runner: Runner) -> Node:
    """Give the same graph, with joined tables that are cheap to send to the workers, and that they can read."""
    return graph if runner.in_process else with_joined_tables(graph, partial(broadcast_table, runner))


def broadcast_table(runner: Runner, table: Table) -> Table:
    """Give a table as the workers can read it: as it is if it is small or they see its files, and else copied."""
    files = [chunk.location for chunk in table.chunks if isinstance(chunk, TableFile)]
    if table.nbytes <= 16 * SMALL_BYTES and not files:
        return table
    # A job has checked that its workers see its folders, but a joined table may lie in the client's temporary one.
    is_known_to_be_seen = runner.checkpoints and not isinstance(table, GivenTable)
    if files and (is_known_to_be_seen or preflight.all_see(runner.cluster.client, files[0])):
        return table
    scratch = runner.root.scratch
    if scratch is None:
        return _held(table)
    if isinstance(table, GivenTable):
        return table.in_files(scratch.part("tables"))
    return Table([write_chunk(chunk, scratch.part("tables").made()) for chunk in table.chunks], scratch)


def _held(table: Table) -> Table:
    if any(isinstance(chunk, TableFile) for chunk in table.chunks):
        return table.moved_to([held_chunk(frame) for chunk in table.chunks for frame in chunk.frames(chunk.rows or 1)])
    return table if isinstance(table, GivenTable) else Table(table.chunks)


def _with_tables(fitted: FittedGraph, move: Callable[[Table], Table]) -> FittedGraph:
    results = _with_moved_tables(fitted.results, move)
    return replace(fitted, graph=with_joined_tables(fitted.graph, move), results=results)


def _with_moved_tables(
    results: Mapping[StatisticKey, Fitted], move: Callable[[Table], Table]
) -> dict[StatisticKey, Fitted]:
    return {key: replace(own, table=move(own.table)) if own.table else own for key, own in results.items()}
