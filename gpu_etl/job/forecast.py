"""How many tasks and how much scratch space a job may take, from its plan, its files' sizes and a sample.

It errs on the high side: values are taken to stay as varied as they are in the sample, however many rows follow.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.clusters.resources import Resources, shard_count
from gpu_etl.config.workflow_file import WorkflowFile
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import DataError, RowFault
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame, frame_rows
from gpu_etl.engines.cpu.text import count_lines
from gpu_etl.execution.nodes.row_order import MOST_BLOCKS
from gpu_etl.execution.nodes.sort import ID_BYTES
from gpu_etl.execution.passes import part_size_of
from gpu_etl.job.inputs import Inputs
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Evaluator, reads
from gpu_etl.plan.lowering import Limits, RowOrder, lower
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.stages import Aggregation, StatisticKey
from gpu_etl.plan.view import View
from gpu_etl.shuffle.blocks import frame_bytes
from gpu_etl.sources.partition import Restart
from gpu_etl.sources.text.partition import WholeText
from gpu_etl.stats.base import BatchOrigin, Fitted, KeyedStatistic
from gpu_etl.stats.quantiles import Quantiles
from gpu_etl.stats.table import Table

SAMPLE_BYTES = 1 << 22


@dataclass
class Extent:
    """The estimated size of one input."""

    rows: int = 0
    estimated_bytes: int = 0
    partitions: int = 0
    unpacked_files: int = 0
    unpacked_bytes: int = 0


@dataclass(frozen=True)
class _Keys:
    """How many keys one statistic has, and how wide they are."""

    distinct: float  # keys for each row of the input
    width: float  # the bytes of a value and its count
    most: int | None  # the limit on the rows of its table

    def as_result(self, input_rows: int) -> Fitted:
        """Make a stand-in for the fitted statistic, whose table has the size that so many rows would give it."""
        rows = max(1, int(min(input_rows * self.distinct, self.most or math.inf)))
        chunk = _EstimatedChunk(rows, max(0, int(rows * (self.width - 16))))
        return Fitted({"values": input_rows or 1, "nulls": 0}, Table([chunk]))


def extent_of(view: View, resources: Resources) -> Extent:
    """Estimate an input's rows, bytes and partitions, from its files' sizes and a sample."""
    extent = Extent()
    part_size = part_size_of(view.source, resources)
    data = b""
    rows = 0
    if view.source.format == "text" and (held := next(view.source.stream(SAMPLE_BYTES), None)):
        data, rows = held.data, held.rows or count_lines(held.data)  # type: ignore[attr-defined]
    ratios: dict[str | None, float] = {None: 1}

    def compression_ratio(codec: str | None) -> float:
        if codec not in ratios:
            sink = pa.BufferOutputStream()
            with pa.CompressedOutputStream(sink, codec) as stream:
                stream.write(data)
            ratios[codec] = len(sink.getvalue()) / max(1, len(data))
        return ratios[codec]

    for partition in view.source.cut(part_size):
        estimated_bytes = partition.estimated_bytes
        chunks = 1
        if isinstance(partition, WholeText):
            estimated_bytes = int(partition.file.input.size / compression_ratio(partition.file.codec))
            if partition.estimated_bytes > part_size:
                chunks = -(-estimated_bytes // part_size)
                extent.unpacked_files += 1
                extent.unpacked_bytes += estimated_bytes
        extent.rows += estimated_bytes * rows // max(1, len(data)) if partition.rows is None else partition.rows
        extent.estimated_bytes += estimated_bytes
        extent.partitions += chunks
    return extent


class Cost(NamedTuple):
    """The tasks and the scratch space that some work is estimated to take."""

    tasks: int = 0
    scratch_bytes: int = 0


class Forecast(NamedTuple):
    """The estimated cost of a job, by node and in all."""

    nodes: list[tuple[physical.Node, Cost]]  # of the plan that writes the largest input, from its scan up
    total: Cost  # with the scratch space at its peak


@dataclass(frozen=True)
class _EstimatedChunk:
    """Stands for a table that has yet to be fitted."""

    rows: int
    text_bytes: int

    def frames(self, rows: int, names: Sequence[str] | None = None) -> Iterator[Frame]:
        raise AssertionError("a forecast reads no table")


def forecast(
    file: WorkflowFile, inputs: Inputs, extents: Sequence[Extent], fitted: Extent, resources: Resources
) -> Forecast:
    """Estimate the tasks and the scratch space of a job. `fitted` is the extent of the inputs that it fits on."""
    sampled = next(iter(inputs.opened.values())) if file.split or file.steps else inputs.fit_view
    unpacked = [*extents, *([] if sampled in inputs.opened.values() else [fitted])]
    passes = []
    estimates = dict[StatisticKey, Fitted]()
    for aggregations in inputs.passes or [[]]:
        keys = {
            item.key: _sampled(item, sampled, inputs.fit_view)
            for item in aggregations
            if isinstance(item.statistic, KeyedStatistic)
        }
        passes.append(_cost_of_pass(list(keys.values()), fitted, resources))
        estimates |= {key: own.as_result(fitted.rows) for key, own in keys.items() if key.kind != Quantiles.kind}

    nodes = list(physical.nodes_of(_plan_to_write(file, inputs, estimates, resources)))[::-1]
    written = [*extents] * (len(inputs.views) if file.split else 1)
    costs = [[_cost_of_node(node, extent, resources, file.output.files) for node in nodes] for extent in written]
    largest = max(costs, key=lambda own: sum(cost.scratch_bytes for cost in own))
    tasks = sum(cost.tasks for cost in chain(passes, *costs)) + sum(extent.unpacked_files for extent in unpacked)
    peak = max(sum(cost.scratch_bytes for cost in largest), *(cost.scratch_bytes for cost in passes))
    total = Cost(tasks, peak + sum(extent.unpacked_bytes for extent in unpacked))
    return Forecast(list(zip(nodes, largest, strict=True)), total)


def _cost_of_pass(keyed: Sequence[_Keys], extent: Extent, resources: Resources) -> Cost:
    """Estimate one pass of the fit, from the keys of its keyed statistics."""
    sent = [extent.rows * keys.distinct * keys.width for keys in keyed]
    total = int(sum(sent))
    shards = [shard_count(size, resources.shard_bytes(total), resources.unsharded_bytes(total)) for size in sent]
    sharded = [(keys, size, count) for keys, size, count in zip(keyed, sent, shards, strict=True) if count > 1]
    merged = int(sum(min(size, count * (keys.most or size) * keys.width) for keys, size, count in sharded))
    # Scans and their reports, merges and theirs, and as many ranges as shards.
    tasks = 2 * min(extent.partitions, resources.scan_tasks(extent.estimated_bytes)) + 3 * sum(shards)
    return Cost(tasks, total + merged if total > resources.exchange_allowance(1) or merged else 0)


def _plan_to_write(
    file: WorkflowFile, inputs: Inputs, estimates: Mapping[StatisticKey, Fitted], resources: Resources
) -> physical.Node:
    """Lower the workflow as the job will, with tables of the estimated sizes."""
    view = next(iter(inputs.views.values()))
    output = file.output
    is_reordered = output.shuffle == "full" or (output.options or {}).get("partitions")
    order = RowOrder(None if output.shuffle == "none" else output.seed, None) if is_reordered else None
    estimated = file.fitted or replace(inputs.checked, results={**inputs.kept.results, **estimates})
    try:
        projection = Projection.of(replace(view, transforms=(estimated,)))
        table_bytes = resources.table_budget
    except DataError:  # the estimates are high, and may be more ids than their type holds
        return lower(Projection.of(replace(view, transforms=(inputs.checked,))), view, Limits(), order)
    return lower(projection, view, Limits(table_bytes=table_bytes), order)


def _cost_of_node(node: physical.Node, extent: Extent, resources: Resources, files: int | None) -> Cost:
    """Estimate one node of the plan that writes an input."""
    map_tasks = min(extent.partitions, resources.scan_tasks(extent.estimated_bytes))
    second_hop = MOST_BLOCKS if extent.partitions > MOST_BLOCKS else 0
    match node:
        case physical.Exchange() | physical.Sort():
            nbytes = extent.rows * (node.row_bytes + ID_BYTES)
            return Cost(map_tasks + 2 * nbytes // resources.sorting_budget + 1, nbytes)
        case physical.Window() | physical.Aggregate():
            return Cost(0, extent.rows * (node.row_bytes + ID_BYTES))
        case physical.Restore():
            return Cost(second_hop)
        case physical.Join(lookups=lookups):
            sizes = {own.function.used: own.function.memory_bytes for own in lookups.values()}
            shards = sum(max(resources.table_shards(size), resources.threads) for size in sizes.values())
            # Each key goes out with its row's id, and its result comes back with it.
            keys_bytes = extent.rows * sum(4 * ID_BYTES + own.function.row_bytes for own in lookups.values())
            return Cost(map_tasks + 2 * shards + second_hop, sum(table.nbytes for table in sizes) + keys_bytes)
        case physical.Fold():
            return Cost(3 * map_tasks)  # the passes that tell the fitted rows from others
        case physical.Project():
            short = min(extent.partitions, resources.short_tasks(extent.estimated_bytes))
            return Cost(short + (min(files, extent.partitions) if files else short))  # with a pass that counts rows
    return Cost()


def _sampled(item: Aggregation, view: View, fitted: View) -> _Keys:
    """Measure a statistic's keys on the first rows, or take every value to be distinct if that cannot be done."""
    assert isinstance(item.statistic, KeyedStatistic)
    engine = host_engine()
    most = item.statistic.most_rows
    raw = view.source.schema
    is_prepared = any(
        name not in raw or raw[name] != fitted.source.schema[name]
        for name in reads(item.inputs)
        if name in fitted.source.schema
    )
    is_raw = not (item.needs or item.stages or is_prepared)
    partition = next(view.source.stream(SAMPLE_BYTES), None) if is_raw else None
    with suppress(DataError, Restart, RowFault, StopIteration):  # the job itself will say what is wrong
        if partition:
            frame, rows = next(partition.batches(engine, reads(item.inputs), Diagnostics()))
            accumulator = item.statistic.accumulator(engine)
            for expression in item.inputs:
                accumulator.add(Evaluator(engine, frame).column(expression), BatchOrigin())
            counts = item.statistic.combine_rows(engine, accumulator.flush())
            distinct = frame_rows(counts)
            return _Keys(distinct / max(1, rows), frame_bytes(counts) / max(1, distinct), most)
    return _Keys(len(item.inputs), 16, most)
