"""Rows that lie in map outputs as partitions of their own, and the Materialize node, which copies rows there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame, frame_rows
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan import physical
from gpu_etl.shuffle.blocks import BlockRange, MapOutput, as_one_block, frame_bytes, read_blocks
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy
from gpu_etl.sources.partition import Batch, Partition, ReadType, record_rows
from gpu_etl.storage.scratch import Scratch


class StoredRows(NamedTuple):
    """Batches of rows, each a map output of one block."""

    batches: Sequence[MapOutput]
    rows: int
    nbytes: int


def store_rows(writer: ShuffleWriter, frames: Iterable[Frame]) -> StoredRows:
    """Keep each frame as a map output of one block, where the writer's policy puts it."""
    batches = []
    rows = 0
    nbytes = 0
    for frame in frames:
        batches.append(writer.keep([("rows", as_one_block(frame))], frame_bytes(frame))["rows"])
        rows += frame_rows(frame)
        nbytes += frame_bytes(frame)
    return StoredRows(batches, rows, nbytes)


def as_partitions(
    stored: Sequence[StoredRows], file_indexes: Sequence[int], label: str, scratch: Scratch | None
) -> list[Partition]:
    """Give a partition for each set of stored rows. `label` stands for their file in messages."""
    partitions: list[Partition] = [
        _StoredPartition(own.batches, label, scratch, file_index=index, estimated_bytes=own.nbytes)
        for own, index in zip(stored, file_indexes, strict=True)
    ]
    record_rows(partitions, [own.rows for own in stored])
    return partitions


@dataclass
class _StoredPartition(Partition):
    outputs: Sequence[MapOutput]
    label: str
    scratch: Scratch | None  # holding it keeps the files on disk

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        for output in self.outputs:
            [[frame]] = read_blocks([BlockRange(output, 0, 1)])
            yield Batch(moved({name: frame[name] for name in columns}, engine), frame_rows(frame))

    def locate(self, row: int) -> str:
        return f"{self.label}, row {(self.first_row or 0) + row + 1:,}"


def run_materialize(
    node: physical.Materialize, partitions: Sequence[Partition], execution: Execution
) -> list[Partition]:
    """Copy the node's columns of each partition, and give the copies as partitions."""
    return copy_partitions(partitions, node.schema, node.label, execution)


def copy_partitions(
    partitions: Sequence[Partition], columns: Mapping[str, ReadType], label: str, execution: Execution
) -> list[Partition]:
    """Copy some columns to memory or to scratch space, for the work that `label` names."""
    runs = passes.short_runs(partitions, execution.runner)
    policy = execution.spill_policy(partitions, label).shared_by(len(runs))
    copies = execution.map_runs(copy_rows, (columns, policy), runs, "copy", durable=policy.is_durable)
    stored = [own for run in copies for own in run]
    file_indexes = [partition.file_index for partition in partitions]
    return as_partitions(stored, file_indexes, "the frame", execution.runner.scratch)


def copy_rows(context: Context, columns: Mapping[str, ReadType], policy: SpillPolicy, run: Run) -> list[StoredRows]:
    """Read some partitions on the host, and keep their batches in memory or in scratch space."""
    writer = ShuffleWriter(policy)
    copies = []
    for partition in run.partitions:
        batches = partition.batches(host_engine(), columns, Diagnostics())
        frames = ({name: frame[name] for name in columns} for frame, rows in batches if rows)
        copies.append(store_rows(writer, frames))
        context.channel.advance(copies[-1].rows, partition.estimated_bytes)
    return copies
