"""Nodes that work batch by batch run as wrappers around partitions, inside whichever task reads those."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from gpu_etl.core.errors import RowFault
from gpu_etl.sources.partition import Partition


@dataclass
class Wrapper(Partition):
    """A partition that stands for another, with other rows or further columns."""

    wrapped: Partition

    @classmethod
    def around(cls, inner: Partition, *own: Any) -> Self:
        """Wrap a partition, whose rows and size the wrapper takes over. `own` are the wrapper's further fields."""
        extent = {
            name: getattr(inner, name) for name in ("file_index", "estimated_bytes", "rows", "first_row", "dependency")
        }
        return cls(replace(inner, dependency=None), *own, **extent)

    @property
    def inner(self) -> Partition:
        return self.wrapped if self.dependency is None else replace(self.wrapped, dependency=self.dependency)

    def locate(self, row: int) -> str:
        return self.inner.locate(row)

    @contextmanager
    def locating(self, start: int) -> Iterator[None]:
        """Name the file and row of any fault in work on the inner batch that starts at this row."""
        try:
            yield
        except RowFault as fault:
            raise fault.at(self.inner.locate(start + fault.row)) from None
