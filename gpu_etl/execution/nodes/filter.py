"""The Filter node: dropping and repeating rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame, slice_frame
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.ops.row_work import Selecting
from gpu_etl.plan import physical
from gpu_etl.plan.expressions import Evaluator, reads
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
    """Its rows are numbered among those that are kept of their file."""

    stage: Stage
    batch_rows: int

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        return (Batch(own.frame, len(own.rows)) for own in self._choose(engine, columns, diagnostics) if len(own.rows))

    def place(self, row: int) -> str:
        for chosen in self._choose(host_engine(), {}, Diagnostics()):
            if row < len(chosen.rows):
                return self.inner.place(chosen.start + chosen.rows[row].as_py())
            row -= len(chosen.rows)
        return self.inner.place(0)

    def _choose(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[_Chosen]:
        kept, start = {name: kind for name, kind in columns.items() if name not in self.stage.products}, 0
        for frame, rows in self.inner.batches(engine, kept | reads(self.stage.inputs.values()), diagnostics):
            with self.locating(start):
                edges = self._edges(engine, frame, rows) if rows else []
            for low, high in pairwise(edges):
                part = frame if high - low == rows else slice_frame(frame, low, high)
                with self.locating(start + low):
                    chosen = _Chosen(start + low, *self.stage.selection(engine, part, kept))
                yield chosen
            start += rows

    def _edges(self, engine: Engine, frame: Frame, rows: int) -> list[int]:
        """Say where to cut a batch, so that the copies of each part's rows make about one batch."""
        work = self.stage.work
        assert isinstance(work, Selecting)
        if work.count_copies is None:
            return [0, rows]
        sources = Evaluator(engine, frame).frame(self.stage.inputs, Diagnostics())
        copies = np.maximum(1, engine.to_arrow(work.count_copies(engine, *sources.values())).to_numpy())
        batch_numbers = (np.cumsum(copies) - copies) // self.batch_rows
        return [*np.flatnonzero(np.diff(batch_numbers, prepend=-1)).tolist(), rows]
