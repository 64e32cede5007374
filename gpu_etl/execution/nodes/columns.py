"""Wrappers that add columns to a partition: computed ones, constants, and the numbers of its rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines.base import Engine
from gpu_etl.execution.nodes.wrapper import Wrapper
from gpu_etl.plan.projection import Projection
from gpu_etl.sources.partition import Batch, Partition, ReadType

ROW_BITS = 40  # a row's id has its number in its partition in these low bits, and its partition's number above them


@dataclass
class WithColumns(Wrapper):
    """Adds the columns of a projection. They hide any that the inner partition has under the same names."""

    projection: Projection

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        added = Projection({name: own for name, own in self.projection.expressions.items() if name in columns})
        kept = {name: kind for name, kind in columns.items() if name not in added.expressions}
        start = 0
        for frame, rows in self.inner.batches(engine, kept | added.reads, diagnostics):
            with self.locating(start):
                computed = added.compute(engine, frame, diagnostics)
            yield Batch(frame | computed, rows)
            start += rows


@dataclass
class WithConstants(Wrapper):
    """Adds columns that have one value in every row."""

    values: Mapping[str, pa.Scalar]

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        stored = {name: kind for name, kind in columns.items() if name not in self.values}
        for frame, rows in self.inner.batches(engine, stored, diagnostics):
            added = {name: engine.repeat(value, rows) for name, value in self.values.items() if name in columns}
            yield Batch(frame | added, rows)


@dataclass
class Numbered(Wrapper):
    """Adds columns with these names, which count the rows from `first` on."""

    names: Collection[str]
    first: int

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        stored = {name: kind for name, kind in columns.items() if name not in self.names}
        start = self.first
        for frame, rows in self.inner.batches(engine, stored, diagnostics):
            yield Batch(frame | {name: engine.sequence(start, rows) for name in columns if name in self.names}, rows)
            start += rows


def with_row_ids(partitions: Sequence[Partition], names: Collection[str]) -> list[Partition]:
    """Give the partitions with their rows' ids as further columns, under these names."""
    return [Numbered.around(partition, names, number << ROW_BITS) for number, partition in enumerate(partitions)]
