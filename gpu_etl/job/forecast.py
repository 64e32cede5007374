"""How many tasks and how much scratch space a job may take, from its files' sizes and a sample.

It errs on the high side: values are taken to stay as varied as they are in the sample, however many rows follow.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import frame_rows
from gpu_etl.engines.cpu.text import count_lines
from gpu_etl.errors import DataError, RowFault
from gpu_etl.exports.formats import ExportOptions
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Restart
from gpu_etl.io.text_partition import CHUNK_CODEC, WholeText
from gpu_etl.job.inputs import Inputs
from gpu_etl.ops.row_work import Keyed
from gpu_etl.plan.columns import schema_of
from gpu_etl.plan.expressions import Evaluator, reads
from gpu_etl.plan.stages import Gathering
from gpu_etl.runtime.exchange import frame_bytes
from gpu_etl.runtime.passes import View, part_size_of
from gpu_etl.runtime.reorder import row_bytes
from gpu_etl.runtime.resources import Resources, shard_count
from gpu_etl.stats.base import KeyedStatistic, Place
from gpu_etl.stats.table import lookup_bytes

SAMPLE_BYTES = 1 << 22


@dataclass
class Extent:
    """Of one input."""

    rows: int = 0
    weight: int = 0
    partitions: int = 0
    unpacked_files: int = 0
    unpacked_bytes: int = 0


@dataclass(frozen=True)
class _Keys:
    """Of one statistic."""

    per_row: float  # values
    distinct: float  # per row
    width: float  # the bytes of a value and its count
    most: int | None


def extent_of(view: View, resources: Resources) -> Extent:
    extent, part_size = Extent(), part_size_of(view.source, resources)
    data, rows = b"", 0
    if view.source.format == "text" and (held := next(view.source.stream(SAMPLE_BYTES), None)):
        data, rows = held.data, held.rows or count_lines(held.data)  # type: ignore[attr-defined]
    ratios: dict[str | None, float] = {None: 1}

    def shrinks_to(codec: str | None) -> float:
        if codec not in ratios:
            sink = pa.BufferOutputStream()
            with pa.CompressedOutputStream(sink, codec) as stream:
                stream.write(data)
            ratios[codec] = len(sink.getvalue()) / max(1, len(data))
        return ratios[codec]

    for partition in view.source.cut(part_size):
        weight, pieces = partition.weight, 1
        if isinstance(partition, WholeText):
            weight = int(partition.file.input.size / shrinks_to(partition.file.codec))
            if partition.weight > part_size:
                pieces = -(-weight // part_size)
                extent.unpacked_files += 1
                extent.unpacked_bytes += int(weight * shrinks_to(CHUNK_CODEC))
        extent.rows += weight * rows // max(1, len(data)) if partition.rows is None else partition.rows
        extent.weight += weight
        extent.partitions += pieces
    return extent


def forecast(
    inputs: Inputs, extents: Sequence[Extent], fitted: Extent, resources: Resources, output: ExportOptions
) -> tuple[int, int]:
    """Tasks, and bytes of scratch space at the peak."""
    is_split, files = inputs.views is not inputs.opened, output.files
    sampled = next(iter(inputs.opened.values())) if is_split else inputs.fit_view
    unpacked = [*extents, *([] if sampled in inputs.opened.values() else [fitted])]
    tasks, passing, tables = sum(extent.unpacked_files for extent in unpacked), 0.0, []
    for gatherings in inputs.passes or [[]]:
        keyed = [_sampled(item, sampled) for item in gatherings if isinstance(item.statistic, KeyedStatistic)]
        sent = [fitted.rows * keys.distinct * keys.width for keys in keyed]
        limits = resources.shard_bytes(total := int(sum(sent))), resources.unsharded_bytes(total)
        shards = [shard_count(size, *limits) for size in sent]
        # Scans, their reports, merges and theirs, and as many ranges as shards.
        tasks += 2 * min(fitted.partitions, resources.scan_tasks(fitted.weight)) + 3 * sum(shards)
        merged = sum(
            min(size, count * (keys.most or size) * keys.width)
            for keys, size, count in zip(keyed, sent, shards, strict=True)
            if count > 1
        )
        passing = max(passing, sum(sent) + merged if sum(sent) > resources.exchange_allowance(1) or merged else 0)
        for keys, count in zip(keyed, shards, strict=True):
            rows = int(min(fitted.rows * keys.distinct, keys.most or float("inf")))
            tables.append((lookup_bytes(rows, int(rows * (keys.width - 16))), rows, keys, count))

    room, large = resources.table_budget, []
    for table in sorted(tables, key=lambda table: table[0]):
        if (room := room - table[0]) < 0:
            large.append(table)
    dealt = (
        row_bytes(schema_of(inputs.plan.outputs)) + 8
        if output.shuffle == "full" or (output.options or {}).get("partitions")
        else 0
    )
    for extent in [*extents] * (len(inputs.views) if is_split else 1):
        tasks += (
            3 * resources.scan_tasks(extent.weight) * bool(dealt) + 2 * extent.rows * dealt // resources.sorting_budget
        )
        short = min(extent.partitions, resources.short_tasks(extent.weight))
        tasks += short + (min(files, extent.partitions) if files else short)  # with a pass that counts rows
        if large:
            scans = min(extent.partitions, resources.scan_tasks(extent.weight))
            tasks += scans + 2 * max(scans, 4 * resources.threads)
            tasks += sum(
                count + max(resources.table_shards(size), 2 * resources.threads) for size, _, _, count in large
            )
            # The tables once more; and for each key itself, its place, and its id twice.
            passing = max(
                passing, sum(rows * k.width + extent.rows * k.per_row * (k.width + 12) for _, rows, k, _ in large)
            )
    shuffled = dealt * max(extent.rows for extent in extents)
    if keyed_stages := sum(isinstance(stage.work, Keyed) for stage in inputs.plan.stages):  # rows in, and results out
        weight = max(extent.weight for extent in extents)
        tasks += (
            keyed_stages * len(extents) * (resources.scan_tasks(weight) + 2 * weight // resources.sorting_budget + 1)
        )
        shuffled += 2 * weight * keyed_stages
    return tasks, sum(extent.unpacked_bytes for extent in unpacked) + int(passing) + shuffled


def _sampled(item: Gathering, view: View) -> _Keys:
    assert isinstance(item.statistic, KeyedStatistic)
    engine, most = host_engine(), item.statistic.most_rows
    partition = None if item.needs or item.stages else next(view.source.stream(SAMPLE_BYTES), None)
    with suppress(DataError, Restart, RowFault, StopIteration):  # the job itself will say what is wrong
        if partition:
            frame, rows = next(partition.batches(engine, reads(item.inputs), Findings()))
            accumulator = item.statistic.accumulator(engine)
            for expression in item.inputs:
                accumulator.add(Evaluator(engine, frame).column(expression), Place())
            counts = item.statistic.combine_rows(engine, accumulator.flush())
            values, distinct = accumulator.totals["values"] + accumulator.totals["nulls"], frame_rows(counts)
            return _Keys(
                float(values / max(1, rows)), distinct / max(1, rows), frame_bytes(counts) / max(1, distinct), most
            )
    return _Keys(len(item.inputs), len(item.inputs), 16, most)
