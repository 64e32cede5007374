"""The Rebatch node: cutting batches short, to leave room for the columns that a join adds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines.base import Engine, slice_frame
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.plan import physical
from gpu_etl.sources.partition import Batch, Partition, ReadType


def run_rebatch(node: physical.Rebatch, partitions: Sequence[Partition], execution: Execution) -> list[Partition]:
    return [_Rebatched.around(partition, node.batch_rows) for partition in partitions]


@dataclass
class _Rebatched(Wrapper):
    batch_rows: int

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        for frame, rows in self.inner.batches(engine, columns, diagnostics):
            for start in range(0, rows, self.batch_rows):
                stop = min(rows, start + self.batch_rows)
                yield Batch(slice_frame(frame, start, stop), stop - start)
