"""Partitions that stand for another, with other rows or further columns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.errors import RowFault
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Batch, Partition, ReadType
from gpu_etl.plan.expressions import reads
from gpu_etl.plan.stages import Stage


@dataclass
class Wrapper(Partition):
    wrapped: Partition

    @classmethod
    def around(cls, inner: Partition, *own: Any) -> Self:
        place = {name: getattr(inner, name) for name in ("file_index", "weight", "rows", "first_row", "dependency")}
        return cls(replace(inner, dependency=None), *own, **place)

    @property
    def inner(self) -> Partition:
        return self.wrapped if self.dependency is None else replace(self.wrapped, dependency=self.dependency)

    def place(self, row: int) -> str:
        return self.inner.place(row)

    @contextmanager
    def locating(self, start: int) -> Iterator[None]:
        """For work on the inner batch that starts at this row."""
        try:
            yield
        except RowFault as fault:
            raise fault.at(self.inner.place(start + fault.row)) from None


def selected(partition: Partition, stages: Sequence[Stage]) -> Partition:
    for stage in stages:
        partition = replace(_Selected.around(partition, stage), rows=None, first_row=None)
    return partition


@dataclass
class _Selected(Wrapper):
    """Its rows are numbered among those that are kept of their file."""

    stage: Stage

    def _chosen(
        self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings
    ) -> Iterator[tuple[int, Column, Frame]]:
        kept, start = {name: kind for name, kind in columns.items() if name not in self.stage.products}, 0
        for frame, rows in self.inner.batches(engine, kept | reads(self.stage.inputs.values()), findings):
            if rows:
                with self.locating(start):
                    numbers, frame = self.stage.selection(engine, frame, kept)
                yield start, numbers, frame
            start += rows

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], findings: Findings) -> Iterator[Batch]:
        return (Batch(frame, len(rows)) for _, rows, frame in self._chosen(engine, columns, findings) if len(rows))

    def place(self, row: int) -> str:
        for start, numbers, _ in self._chosen(host_engine(), {}, Findings()):
            if row < len(numbers):
                return self.inner.place(start + numbers[row].as_py())
            row -= len(numbers)
        return self.inner.place(0)
