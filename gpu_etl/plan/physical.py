"""The physical plan: a chain of immutable nodes, from a scan of the source to the projection that a sink computes.

A node says what is done to rows, and how they then lie. The executor has a function for each kind of node.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gpu_etl.core.dtypes import value_bytes
from gpu_etl.core.names import abbreviate
from gpu_etl.engines.base import Engine, Frame, Integers
from gpu_etl.plan.expressions import Expression
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.stages import Stage
from gpu_etl.plan.timeline import Timeline
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.table import KeyedLookup


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    schema: Mapping[str, ReadType]  # the columns that the next node reads from it
    partitioning: tuple[str, ...] = ()  # the keys by whose ranges its rows lie; with none, they lie as the input's do
    ordering: tuple[str, ...] = ()  # the columns that they are sorted by; with none, they are in input order

    @property
    def row_bytes(self) -> int:
        """Estimate the size of one of its rows."""
        return sum(value_bytes(kind.dtype) for kind in self.schema.values())

    def describe(self) -> str:
        """Say in one line what the node does."""
        return type(self).__name__


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Node):
    """Reads the source's partitions."""

    def describe(self) -> str:
        return f"Scan {abbreviate(self.schema)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class UnaryNode(Node):
    child: Node
    # It tells the node's work from any other's in the same pass, whichever joins the memory at hand makes necessary.
    name: Hashable
    takes_events: bool = False  # it works on the partitions that a Union has added, as well as on the view's own


@dataclass(frozen=True, eq=False, kw_only=True)
class Union(UnaryNode):
    """Adds the partitions of events from outside the view's rows. They go only to the nodes that take events."""

    timeline: Timeline

    def describe(self) -> str:
        timeline = self.timeline
        names = [events.name for events in timeline.sources]
        if timeline.rows_are_events:
            del names[timeline.own]
        else:
            names[timeline.own] = "the whole timeline"
        return f"Union with the events of {', '.join(names) or 'no other rows'}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Filter(UnaryNode):
    """Drops or repeats rows, batch by batch."""

    stage: Stage
    batch_rows: int  # the most that may come out of one batch, if rows are repeated

    def describe(self) -> str:
        return f"Filter for {self.stage.work.label} on {abbreviate(self.stage.work.sources)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Rebatch(UnaryNode):
    """Cuts batches short, because a join or a window is about to add wide columns to them."""

    batch_rows: int

    def describe(self) -> str:
        return f"Rebatch to at most {self.batch_rows:,} rows"


@dataclass(frozen=True, eq=False, kw_only=True)
class Materialize(UnaryNode):
    """Copies a Dask frame, which need not give its rows in the same order twice, for a node that reads them twice."""

    label: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Fold(UnaryNode):
    """Adds target encodings, which are out of fold in the rows that they were fitted on."""

    stage: Stage

    def describe(self) -> str:
        return f"Fold for {self.stage.work.label}"


class Lookup(NamedTuple):
    """A function of a table, and its arguments. The first is the key."""

    function: KeyedLookup
    arguments: Sequence[Expression]


@dataclass(frozen=True, eq=False, kw_only=True)
class Join(UnaryNode):
    """Adds columns from tables that do not fit in memory. Keys and tables go by hash, and the results back by row id.

    A table that fits is broadcast. That takes no node, since its look-ups are part of an expression.
    """

    lookups: Mapping[str, Lookup]  # by the column that each gives

    def describe(self) -> str:
        rows = {lookup.function.used: lookup.function.used.rows for lookup in self.lookups.values()}
        return f"Join by hash to {sum(rows.values()):,} rows of tables, and back by row id"


@dataclass(frozen=True, eq=False, kw_only=True)
class Exchange(UnaryNode):
    """Computes some columns, and brings the rows of each key together, in ranges of rising keys.

    Rows with a null key are left out. The nodes above it then work on one range at a time.
    """

    label: str
    columns: Projection
    key: str  # the column that stands for all of `key_members`
    key_members: Sequence[str]
    returns_rows: bool  # its rows carry their ids, so that results can go back to where they were
    returns_events: bool = False  # results go back to the events too, and not to the view's rows alone
    result_bytes: int = 0  # of all that the functions of events give for one row

    def describe(self) -> str:
        return f"Exchange by range of {abbreviate(self.partitioning)}"


class GroupFunction(NamedTuple):
    """A function of sorted groups and a column, such as a lag or a sum."""

    function: Any
    argument: Expression  # over the exchange's columns, and the results of the windows below
    is_event: str | None = None  # the exchange's column that marks its events, unless all rows are
    goes_by_time: bool = False  # a row whose first sort column is null is then no event


@dataclass(frozen=True, eq=False, kw_only=True)
class OverGroups(UnaryNode):
    """Sorts each key's rows, and applies functions to them. Its child is an Exchange or a Window on the same key."""

    label: str
    sort_columns: tuple[str, ...]  # among the exchange's
    functions: Mapping[str, GroupFunction]  # by the column that each gives

    def describe(self) -> str:
        order = f", sorted by {abbreviate(self.ordering)}" if self.ordering else ""
        return f"{type(self).__name__} for {self.label}{order}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Window(OverGroups):
    """Gives a value for each row."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Aggregate(OverGroups):
    """Gives rows that take the place of each group's."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Restore(UnaryNode):
    """Takes the results of the windows below back to their rows, and adds them to the rows that were exchanged."""

    def describe(self) -> str:
        return "Exchange by row id, back to input order"


class RowGrouping(Protocol):
    """An order that a trainer wants: rows come out by rising group."""

    @property
    def groups(self) -> int: ...

    @property
    def skew(self) -> int:
        """How many times its fair share a run of groups may hold."""

    def of(self, engine: Engine, frame: Frame) -> Integers:
        """Give each row's group, as int64."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Sort(UnaryNode):
    """Computes the output, and puts all of it in a new order: a seeded random one, a trainer's, or both."""

    columns: Projection
    seed: int | None  # with none, rows keep their order within a group
    grouping: RowGrouping | None

    def describe(self) -> str:
        return f"Exchange by new row id, in {'input' if self.seed is None else 'random'} order"


@dataclass(frozen=True, eq=False, kw_only=True)
class Project(UnaryNode):
    """The top of every plan: the columns that the sink computes from each batch."""

    columns: Projection

    def describe(self) -> str:
        return f"Project {abbreviate(self.columns.schema.column_names)}"


def nodes_of(plan: Node) -> Iterator[Node]:
    """Give a node and all those below it, from the top down."""
    yield plan
    if isinstance(plan, UnaryNode):
        yield from nodes_of(plan.child)
