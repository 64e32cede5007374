"""Sources whose rows come from another's, and take passes to find: the parts of a split, and prepared rows."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import Schema
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.execution.nodes.columns import with_row_ids
from gpu_etl.execution.runner import Runner
from gpu_etl.plan.timeline import POSITION
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Partition, ReadType, Restart
from gpu_etl.sources.source import Source

ORIGINAL_ROW = internal_name("original row")  # the id of the row that was first read, which a row comes from


class DerivedSource(Source):
    """Some of the rows of another source, `whole`. Unless a subclass says otherwise, it has that source's columns.

    `description` tells it from the others that are derived from that source.
    """

    # Whether its rows can be traced to those of `whole`.
    has_lineage = True

    def __init__(self, whole: Source, description: Hashable) -> None:
        self.whole = whole
        self.format = whole.format
        self.files = whole.files
        self.options = whole.options
        self.table_version = whole.table_version
        self.missing_hint = whole.missing_hint
        self.null_in_negatives = whole.null_in_negatives
        self.order_problem = whole.order_problem
        self.copied_columns = whole.copied_columns
        # The names of the parts and the seeded steps that have led to it, so that no two make the same draws.
        self.choices: tuple[str, ...] = whole.choices if isinstance(whole, DerivedSource) else ()
        self.prepared: WeakSet[DerivedSource] = WeakSet()  # the sources that steps have made from it
        self.partitions = []
        self.partitioned_for = None
        self.part_size = 0
        self._description = description

    @abstractmethod
    def derive(self, runner: Runner) -> list[Partition]:
        """Find this source's partitions, with whatever passes over the other that takes."""

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self.whole.schema

    @property
    def timeline(self) -> Source:
        return self.whole.timeline

    @property
    def identity(self) -> Hashable:
        return self.whole.identity, self._description

    @property
    def row_choice(self) -> Hashable | None:
        """What tells its choice among the rows of `whole` from any other, or None if it has each of them once."""
        return self._description

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prepared"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, prepared=WeakSet())

    def containing_views(self) -> Sequence[View]:
        """List the views that have all its rows with the same values, and end with that of `whole`; or list none."""
        return []

    def disjoint_views(self) -> Sequence[View]:
        """List the views of `whole` that are known to share no row with it."""
        return []

    def read_type(self, name: str) -> ReadType:
        return self.whole.read_type(name)

    def check(self, names: Iterable[str]) -> None:
        self.whole.check(names)

    def spelling(self, name: str) -> str:
        return self.whole.spelling(name)

    def expect_names(self, names: Collection[str]) -> None:
        self.whole.expect_names(names)

    def use_as_key(self, name: str, read_as: ReadType) -> None:
        self.whole.use_as_key(name, read_as)

    def text_order(self, name: str, read_as: ReadType) -> TextOrder:
        return self.whole.text_order(name, read_as)

    def sample(self) -> Partition | None:
        return self.whole.sample()

    def learn(self, restart: Restart) -> list[str]:
        self.partitioned_for = None
        return self.whole.learn(restart)

    def cut(self, part_size: int) -> list[Partition]:
        return self.derive(Runner())

    def stream(self, part_size: int) -> Iterator[Partition]:
        return map(computed, self.cut(part_size))


def computed(partition: Partition) -> Partition:
    """Compute the part of a Dask frame that a partition stands for, so that this process can read it."""
    return partition if partition.dependency is None else replace(partition, dependency=partition.dependency.compute())


def traceable(source: Source, partitions: Sequence[Partition]) -> list[Partition]:
    """Give a source's partitions with the ids that rows keep through whatever is derived from them."""
    names = []
    if not (isinstance(source, DerivedSource) and source.has_lineage):
        names.append(ORIGINAL_ROW)
    if source.timeline is source:
        names.append(POSITION.name)
    return with_row_ids(partitions, names) if names else list(partitions)
