"""Bringing transformed rows to the caller, as one frame or as a lazy Dask frame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from gpu_etl.clusters.cluster import own_memory
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.reporting import report
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import normalize
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.gpu.trial import verdict_here
from gpu_etl.execution import match_rates, passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.derived import computed
from gpu_etl.execution.executor import Prepared, execute, prepare, with_restarts
from gpu_etl.execution.nodes.filter import filtered
from gpu_etl.execution.reading import ALL_ROWS, BatchSlice, Enough, Reading
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan.columns import Columns, rows_of, schema_of
from gpu_etl.plan.lookups import for_few_rows, stages_for_few_rows
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.stages import scheduled
from gpu_etl.plan.view import View
from gpu_etl.sources.frames import ARROW, Output, as_kind_of, output_for
from gpu_etl.sources.partition import Partition

HEAD_BYTES = 1 << 20


def collect(view: View, runner: Runner, output: Output = ARROW, shape: Callable[[Columns], Columns] = dict) -> Any:
    """Give all of a view's rows as one frame."""

    def attempt(view: View, runner: Runner) -> Any:
        projection = Projection.of(view, None, shape)
        match_rates.check_matches(view, runner)
        return execute(projection, FrameSink(output), view, runner)

    return with_restarts(view, runner, attempt)


@dataclass(frozen=True)
class FrameSink:
    """Brings the rows to the calling process, as one frame."""

    output: Output = ARROW

    is_durable = True

    def consume(self, projection: Projection, partitions: Sequence[Partition], execution: Execution) -> Any:
        runs = passes.short_runs(partitions, execution.runner)
        results = execution.map_runs(collect_rows, (projection, self.output), runs, "transform")
        execution.add_diagnostics(*(found for _, found in results))
        return self.output.concat([part for part, _ in results], projection.schema)


def stream(view: View, runner: Runner, names: Sequence[str] | None, consume: Callable[[Iterator[Frame]], Any]) -> Any:
    """Hand a view's columns to `consume` as host frames, which this process computes one partition at a time."""

    def choose(columns: Columns) -> Columns:
        return {name: columns[name] for name in schema_of(columns).select_by_name(names or columns).column_names}

    def attempt(view: View, runner: Runner) -> Any:
        projection = Projection.of(view, None, choose)
        match_rates.check_matches(view, runner)
        return consume(_host_frames(prepare(projection, view, runner)))

    if names and not view.transforms:
        view.source.expect_names(names)
    return with_restarts(view, runner, attempt)


def _host_frames(prepared: Prepared) -> Iterator[Frame]:
    """Yield a frame for each partition, or an empty one if there is no partition."""
    projection, partitions = prepared
    diagnostics = Diagnostics()

    def as_frame(parts: list[pa.Table]) -> Frame:
        table = ARROW.concat(parts, projection.schema)
        return {name: normalize(table[name]) for name in table.column_names}

    for partition in partitions:
        yield as_frame(_transformed(host_engine(), projection, ARROW, computed(partition), diagnostics))
    if not partitions:
        yield as_frame([])
    report(diagnostics)


def count_rows(view: View, runner: Runner) -> int:
    """Count a view's rows, computing only what decides which there are."""

    def attempt(view: View, runner: Runner) -> int:
        no_columns = Projection({}, scheduled(rows_of(view.columns()).stages, ()))
        partitions = prepare(no_columns, view, runner, quiet=True).partitions
        return sum(partition.rows or 0 for partition in passes.counted(partitions, runner, view.name))

    return with_restarts(view, runner, attempt)


def head(view: View, rows: int) -> pa.Table:
    """Give a view's first rows. It reads no further than it takes, after any work that needs the whole dataset."""
    needs_all = any(stage.needs_all_rows for stage in Projection.of(view).stages)

    def attempt(runner: Runner | None) -> pa.Table:
        """Read partitions until there are enough rows. A runner is given only if some work needs all the rows."""
        projection = Projection.of(view)
        tables = []
        missing = rows
        table_budget = own_memory() // 4
        if runner:
            projection, prepared = prepare(projection, view, runner, quiet=True)
            partitions = (computed(partition) for partition in prepared)
        else:
            stages = stages_for_few_rows(projection.stages, table_budget)
            partitions = (filtered(p, stages) for p in view.source.stream(HEAD_BYTES))
        projection = projection.rewritten(for_few_rows(projection.computed, table_budget))
        for partition in partitions:
            tables += _transformed(host_engine(), projection, ARROW, partition, Diagnostics(), missing)
            if not (missing := rows - sum(map(len, tables))):
                break
        return ARROW.concat(tables, projection.schema)

    return passes.restarting(view.source, Runner() if needs_all else None, attempt)


def to_dask_frame(view: View, runner: Runner, like: Any = None) -> Any:
    """Give the rows as a lazy frame. `like` is the Dask frame that the view reads, whose kind and index it keeps."""
    import dask
    import dask.dataframe as dd
    import pandas as pd

    def settle(runner: Runner) -> Prepared:
        """Do all the work that needs a pass. A lazy frame cannot start again, so text is checked to its end now."""
        projection = Projection.of(view)
        if view.source.format == "text":
            passes.measure(view, runner, passes.guessed(projection.source_reads))
        match_rates.check_matches(view, runner)
        return prepare(projection, view, runner)

    example = pd.DataFrame() if like is None else like._meta
    keeps_index = like is not None and not any(stage.changes_rows for stage in Projection.of(view).stages)
    projection, partitions = passes.restarting(view.source, runner, settle)
    meta = as_kind_of(example, output_for(example).concat([], projection.schema))
    shared = dask.delayed(_Opaque((projection, example)), traverse=False)
    parts = [
        dask.delayed(_dask_part)(runner.engine, shared, _Opaque(replace(p, dependency=None)), p.dependency)
        for p in partitions
    ]
    if keeps_index:
        meta = _with_index(meta, example)
        pairs = zip(parts, view.source.partitions, strict=True)
        parts = [dask.delayed(_with_index)(part, given.dependency) for part, given in pairs]
    divisions = like.divisions if keeps_index and like.known_divisions else None
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(parts, meta, divisions, verify_meta=False) if parts else dd.from_pandas(meta, 1)


def _with_index(result: Any, given: Any) -> Any:
    result = result.copy(deep=False)
    result.index = given.index
    return result


class _Opaque:
    """Keeps `dask.delayed` from taking a dataclass apart."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _dask_part(engine: Engine, shared: _Opaque, partition: _Opaque, dependency: Any) -> Any:
    """Compute one partition of a lazy frame. By now its cluster may have gone, and this process may have no GPU."""
    projection, example = shared.value
    output = output_for(example)
    diagnostics = Diagnostics()
    if engine.name == "gpu" and verdict_here().problem:
        engine = host_engine()
    parts = _transformed(engine, projection, output, replace(partition.value, dependency=dependency), diagnostics)
    report(diagnostics)
    return as_kind_of(example, output.concat(parts, projection.schema))


def collect_rows(context: Context, projection: Projection, output: Output, run: Run) -> tuple[Any, Diagnostics]:
    """Transform some partitions, and give their rows as one frame."""
    parts = []
    diagnostics = Diagnostics()
    for partition in run.partitions:
        new = _transformed(context.engine, projection, output, partition, diagnostics)
        context.channel.advance(sum(map(len, new)), partition.estimated_bytes)
        parts += new
    return output.concat(parts, projection.schema), diagnostics


def _transformed(
    engine: Engine,
    projection: Projection,
    output: Output,
    partition: Partition,
    diagnostics: Diagnostics,
    most: int = ALL_ROWS.stop,
) -> list[Any]:
    """Transform the partition's first `most` rows, and give them as parts of the output."""
    parts = []

    def work(batch: BatchSlice) -> None:
        found = Diagnostics()
        with batch.locating(partition):
            frame = projection.compute(engine, batch.frame, found)
        parts.append(output.build(engine, frame, projection.schema))
        diagnostics.update(found)
        if batch.stop == most:
            raise Enough

    reading = Reading(
        engine, partition, projection.reads, diagnostics, wanted=range(most), batch_rows=projection.batch_rows
    )
    reading.run(work)
    return parts
