"""The Filter node: dropping and repeating rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import reads
from gpu_etl.plan.stages import Stage
from gpu_etl.sources.partition import Batch, Partition, ReadType

DEFAULT_BATCH_ROWS = 1 << 20


def run_filter(node: physical.Filter, partitions: Sequence[Partition], execution: Execution) -> list[Partition]:
    return [filtered(partition, [node.stage], node.batch_rows) for partition in partitions]


def filtered(partition: Partition, stages: Sequence[Stage], batch_rows: int = DEFAULT_BATCH_ROWS) -> Partition:
    """Give the partition that has the rows which these stages choose. They have yet to be counted."""
    for stage in stages:
        partition = replace(_Filtered.around(partition, stage, batch_rows), rows=None, first_row=None)
    return partition


class _Chosen(NamedTuple):
    start: int  # the row of the inner partition that `rows` count from
    rows: Column
    frame: Frame


@dataclass
class _Filtered(Wrapper):
    """The rows of a partition that a stage chooses. They are numbered among those that are kept of their file."""

    stage: Stage
    batch_rows: int

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        return (Batch(own.frame, len(own.rows)) for own in self._choose(engine, columns, diagnostics) if len(own.rows))

    def locate(self, row: int) -> str:
        for chosen in self._choose(host_engine(), {}, Diagnostics()):
            if row < len(chosen.rows):
                return self.inner.locate(chosen.start + chosen.rows[row].as_py())
            row -= len(chosen.rows)
        return self.inner.locate(0)

    def _choose(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[_Chosen]:
        """Yield the chosen rows of each batch, with their numbers in the inner partition."""
        kept = {name: kind for name, kind in columns.items() if name not in self.stage.products}
        start = 0
        for frame, rows in self.inner.batches(engine, kept | reads(self.stage.inputs.values()), diagnostics):
            if rows:
                with self.locating(start):
                    for selected in self.stage.select(engine, frame, kept, self.batch_rows):
                        yield _Chosen(start, *selected)
            start += rows
