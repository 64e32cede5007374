"""Bringing transformed rows to the caller, as an Arrow table or as a lazy Dask frame."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_schema
from gpu_etl.engines.base import Engine
from gpu_etl.engines.gpu.trial import verdict_here
from gpu_etl.engines.host.functions import to_pandas
from gpu_etl.findings import Findings
from gpu_etl.io.frame_source import frame_kind
from gpu_etl.io.partition import Partition
from gpu_etl.plan.columns import Columns, rows_of
from gpu_etl.plan.stages import scheduled
from gpu_etl.runtime import lookups, passes, row_stages
from gpu_etl.runtime.clusters import own_memory
from gpu_etl.runtime.passes import View, computed
from gpu_etl.runtime.pieces import ALL_ROWS, Enough, Piece, Reading
from gpu_etl.runtime.projection import Projection
from gpu_etl.runtime.reporting import collected_warnings, report
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.selected import selected
from gpu_etl.runtime.stage import Context, Run
from gpu_etl.runtime.tables import shipped

HEAD_BYTES = 1 << 20


def collect(view: View, runner: Runner, shape: Callable[[Columns], Columns] = dict) -> pa.Table:
    view = shipped(view, runner)
    return passes.restarting(view.source, runner, lambda inner: gathered(Projection.of(view, None, shape), view, inner))


def gathered(projection: Projection, view: View, runner: Runner) -> pa.Table:
    projection, partitions, earlier = _prepared(projection, view, runner)
    work = {run.key: (run,) for run in passes.short_runs(partitions, runner)}
    results = runner.map(_collect, (projection,), work, f"transform {view.name}", passes.total_weight(partitions))
    runner.clear()
    with collected_warnings():
        report(earlier)
        report(*(found for _, found in results))
    return _concat(projection, [table for table, _ in results])


def _prepared(projection: Projection, view: View, runner: Runner) -> tuple[Projection, Sequence[Partition], Findings]:
    partitions, findings = projection.partitions(view, runner)
    projection, partitions, more = projection.within_memory(view, partitions, runner)
    findings.update(more)
    return replace(projection, stages=()), partitions, findings


def count_rows(view: View, runner: Runner) -> int:
    view = shipped(view, runner)

    def attempt(runner: Runner) -> int:
        stages = scheduled(rows_of(view.columns()).stages, ())
        partitions = passes.counted(row_stages.prepared(stages, {}, view, runner)[0], runner, view.name)
        return sum(partition.rows or 0 for partition in partitions)

    return passes.restarting(view.source, runner, attempt)


def head(view: View, rows: int) -> pa.Table:
    """Read in this process, and no further than it takes; but what needs the whole dataset comes first."""
    needs_all = any(stage.needs_all_rows for stage in Projection.of(view).stages)

    def attempt(runner: Runner | None) -> pa.Table:
        projection, tables, missing = Projection.of(view), [], rows
        if runner:
            partitions = (computed(partition) for partition in projection.partitions(view, runner)[0])
        else:
            partitions = (selected(p, projection.stages) for p in view.source.stream(HEAD_BYTES))
        projection = projection.rewritten(lookups.for_few_rows(projection.expressions.values(), own_memory() // 4))
        for partition in partitions:
            tables += _tables(host_engine(), projection, partition, Findings(), missing)
            if not (missing := rows - sum(map(len, tables))):
                break
        return _concat(projection, tables)

    return passes.restarting(view.source, Runner() if needs_all else None, attempt)


def to_dask_frame(view: View, runner: Runner, like: Any = None) -> Any:
    """`like` is the Dask frame that the view reads, if the result is to keep its index."""
    import dask
    import dask.dataframe as dd

    def settle(runner: Runner) -> tuple[Projection, Sequence[Partition], Findings]:
        """A lazy frame cannot start again, so text is checked to the end now."""
        projection = Projection.of(view)
        if view.source.format == "text":
            passes.measure(view, runner, passes.guessed(projection.source_reads))
        return _prepared(projection, view, runner)

    like = None if any(stage.changes_rows for stage in Projection.of(view).stages) else like
    projection, partitions, findings = passes.restarting(view.source, runner, settle)
    report(findings)
    meta = to_pandas(_concat(projection, []))
    shared = dask.delayed(_Opaque(projection), traverse=False)
    parts = [
        dask.delayed(_pandas_part)(runner.engine, shared, _Opaque(replace(p, dependency=None)), p.dependency)
        for p in partitions
    ]
    if like is not None:
        meta = _with_index(meta, like._meta)
        pairs = zip(parts, view.source.partitions, strict=True)
        parts = [dask.delayed(_with_index)(part, given.dependency) for part, given in pairs]
    divisions = like.divisions if like is not None and like.known_divisions else None
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(parts, meta, divisions, verify_meta=False) if parts else dd.from_pandas(meta, 1)


def _with_index(result: Any, given: Any) -> Any:
    return result.set_axis(given.index.to_pandas() if frame_kind(given) == "cudf" else given.index)


class _Opaque:
    """Keeps `dask.delayed` from taking a dataclass apart."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _pandas_part(engine: Engine, projection: _Opaque, partition: _Opaque, dependency: Any) -> Any:
    """The frame may be computed after its cluster has gone, in a process that has no GPU."""
    findings = Findings()
    if engine.name == "gpu" and verdict_here().problem:
        engine = host_engine()
    tables = _tables(engine, projection.value, replace(partition.value, dependency=dependency), findings)
    report(findings)
    return to_pandas(_concat(projection.value, tables))


def _collect(context: Context, projection: Projection, run: Run) -> tuple[pa.Table, Findings]:
    tables, findings = [], Findings()
    for partition in run.partitions:
        new = _tables(context.engine, projection, partition, findings)
        context.channel.advance(sum(map(len, new)), partition.weight)
        tables += new
    return _concat(projection, tables), findings


def _tables(
    engine: Engine, projection: Projection, partition: Partition, findings: Findings, most: int = ALL_ROWS.stop
) -> list[pa.Table]:
    """The partition's first `most` rows, transformed."""
    tables, schema = [], arrow_schema(projection.schema)

    def work(piece: Piece) -> None:
        found = Findings()
        with piece.locating(partition):
            frame = projection.compute(engine, piece.frame, found)
        tables.append(pa.table([engine.to_arrow(column) for column in frame.values()], schema=schema))
        findings.update(found)
        if piece.stop == most:
            raise Enough

    Reading(engine, partition, projection.reads, findings, wanted=range(most)).run(work)
    return tables


def _concat(projection: Projection, tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables) if tables else arrow_schema(projection.schema).empty_table()
