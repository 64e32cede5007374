"""Which rows a set of columns has, and the work on whole rows that it takes to get there.

Stages run one after another, each on the partitions that the last one left, and add their products as columns. An
expression is computed after them all, so a row that one branch drops is dropped from every branch.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import internal_name
from gpu_etl.engines.base import Column, Engine, Frame, slice_frame, take_frame
from gpu_etl.engines.joining import repeat_rows
from gpu_etl.ops.row_work import COPIES, COPY_NUMBER, Grouping, RowWork, Selecting
from gpu_etl.plan.expressions import Evaluator, Expression, reads
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.base import Statistic, Totals

LEAST_PART_ROWS = 1 << 14  # chosen rows come out in parts as long as their batch, or of this many
_REMAINDER = "_rare"

# Among the inputs of keyed work.
GROUP_KEY = internal_name("key")
IS_EVENT = internal_name("is event")


class StatisticKey(NamedTuple):
    """Names one statistic of a graph: by its operator's node number, its kind and its columns."""

    node: int
    kind: str
    columns: tuple[str, ...]

    @property
    def remainder(self) -> "StatisticKey":
        """The key of the statistic's second table, which is a result beside it: a vocabulary's rare values."""
        return self._replace(kind=f"{self.kind}{_REMAINDER}")

    @property
    def is_remainder(self) -> bool:
        return self.kind.endswith(_REMAINDER)


@dataclass(frozen=True)
class Aggregation:
    """A statistic to gather, and the expressions that feed it."""

    key: StatisticKey
    statistic: Statistic
    inputs: tuple[Expression, ...]
    needs: frozenset[StatisticKey]
    operator: str
    sources: frozenset[str] = frozenset()
    stages: tuple["Stage", ...] = ()  # as scheduled


class Product(NamedTuple):
    """A column that a stage adds. `gives` is its output's part in the work, which is applied to `expression`."""

    gives: Any
    expression: Expression
    aggregation: Aggregation | None = None


class Selected(NamedTuple):
    """Rows that a Selecting has chosen from a batch."""

    rows: Column  # their numbers in the batch
    frame: Frame  # the columns that are kept, and the stage's products


@dataclass(frozen=True, eq=False)
class Stage:
    """One operator's work on whole rows, with the expressions that it takes and the columns that it adds."""

    work: RowWork
    inputs: Mapping[str, Expression]
    before: tuple["Stage", ...]
    products: dict[str, Product] = field(default_factory=dict)  # by the name that they are read under
    content: Aggregation | None = None  # the digest by which a Folding recognises its fitted rows
    known: Totals = field(default_factory=dict)  # what the fit found for that digest
    inherited: tuple["Stage", ...] = ()  # those before it that belong to earlier workflows
    # The operators on each key's past that depend on it. They add their names as they are bound.
    feeds: set[str] = field(default_factory=set)
    takes_events: bool = False  # once it is lowered: it works on events from outside as well as on the view's rows

    @property
    def changes_rows(self) -> bool:
        return isinstance(self.work, Selecting | Grouping)

    @property
    def needs_all_rows(self) -> bool:
        return not isinstance(self.work, Selecting)

    def select(self, engine: Engine, frame: Frame, kept: Iterable[str], most_copies: int) -> Iterator[Selected]:
        """Drop or repeat the rows of one batch, as a Selecting says, and yield them with the `kept` columns.

        The rows come in parts, since they may multiply. Where the work gives COPIES, a part has up to `most_copies`.
        """
        assert isinstance(self.work, Selecting)
        found = self.work.choose(engine, Evaluator(engine, frame).frame(self.inputs, Diagnostics()))
        columns = {name: frame[name] for name in kept}

        def selected(rows: Column, results: Frame) -> Selected:
            products = {name: results[product.gives] for name, product in self.products.items()}
            return Selected(rows, take_frame(engine, columns, rows) | products)

        if COPIES not in found:
            step = max(LEAST_PART_ROWS, *map(len, frame.values()))
            for start in range(0, len(found["rows"]) or 1, step):
                part = slice_frame(found, start, start + step)
                yield selected(part["rows"], part)
            return
        for copies in repeat_rows(engine, found.pop(COPIES), most_copies):
            yield selected(copies.rows, take_frame(engine, found, copies.rows) | {COPY_NUMBER: copies.numbers})

    def expressions(self, wanted: Iterable[str]) -> list[Expression]:
        """List the expressions that the stage computes to give these products."""
        own = [] if isinstance(self.work, Selecting) else [self.products[n] for n in wanted if n in self.products]
        return [*self.inputs.values(), *(product.expression for product in own)]

    def upstream(self) -> tuple["Stage", ...]:
        """List the stages that decide its rows, or give it columns."""
        return scheduled(self.before, self.expressions(self.products))


@dataclass(frozen=True)
class Rows:
    """Which rows a column has, as the stages that lead to them. A Grouping stands for all that came before it."""

    stages: tuple[Stage, ...] = ()
    needs: frozenset[StatisticKey] = frozenset()
    sources: frozenset[str] = frozenset()  # the dataset's columns that decide which rows there are
    skipped: frozenset[str] = frozenset()  # absent ones that would have had a say

    @property
    def grouping(self) -> Stage | None:
        return self.stages[0] if self.stages and isinstance(self.stages[0].work, Grouping) else None

    def __or__(self, other: "Rows") -> "Rows":
        if self is other:
            return self
        if self.grouping is not other.grouping:
            raise WorkflowError(
                "Groupby gives a row for each group, so its columns cannot stand beside those of other rows. "
                "Pass all the columns through one Groupby."
            )
        stages = tuple(dict.fromkeys([*self.stages, *other.stages]))
        return Rows(stages, self.needs | other.needs, self.sources | other.sources, self.skipped | other.skipped)

    def after(self, stage: Stage, needs: frozenset[StatisticKey], sources: frozenset[str]) -> "Rows":
        """Give the rows after one more stage, which takes these statistics and these columns of the dataset."""
        if not stage.changes_rows:
            return replace(self, stages=(*self.stages, stage))
        stages = (stage,) if isinstance(stage.work, Grouping) else (*self.stages, stage)
        return Rows(stages, self.needs | needs, self.sources | sources, self.skipped)


def _unrolled(stages: Sequence[Stage]) -> list[Stage]:
    """List all the stages, with those that a leading Grouping stands for spelt out before it."""
    is_grouped = stages and isinstance(stages[0].work, Grouping)
    return [*_unrolled(stages[0].before), *stages] if is_grouped else list(stages)


def wanted_columns(stages: Sequence[Stage], final: Mapping[str, ReadType]) -> list[dict[str, ReadType]]:
    """List the columns that are read from the source, and then from each stage. A needless stage reads none."""
    wanted = [dict(final)]
    for stage in reversed(stages):
        kept = {name: kind for name, kind in wanted[-1].items() if name not in stage.products}
        is_needed = stage.changes_rows or len(kept) < len(wanted[-1])
        wanted.append(kept | reads(stage.expressions(wanted[-1]) if is_needed else ()))
    return wanted[::-1]


def source_reads(stages: Sequence[Stage], expressions: Iterable[Expression]) -> dict[str, ReadType]:
    """Give the columns that these stages and expressions read from the source."""
    return wanted_columns(stages, reads(expressions))[0]


def scheduled(stages: Sequence[Stage], expressions: Iterable[Expression]) -> tuple[Stage, ...]:
    """Choose the stages that these expressions need, in an order in which each sees just the rows of its own branch."""
    if not (everything := _unrolled(stages)):
        return ()
    pairs = zip(everything, wanted_columns(everything, reads(expressions))[1:], strict=True)
    needed = [stage for stage, wanted in pairs if stage.changes_rows or not wanted.keys().isdisjoint(stage.products)]

    def changes_before(stage: Stage) -> list[Stage]:
        return [earlier for earlier in _unrolled(stage.before) if earlier.changes_rows]

    order: dict[Stage, None] = {}
    for stage in sorted(
        (s for s in needed if s.needs_all_rows), key=lambda s: (len(changes_before(s)), s.changes_rows)
    ):
        order |= dict.fromkeys(changes_before(stage))
        if other := [done for done in order if done.changes_rows and done not in changes_before(stage)]:
            raise WorkflowError(
                f"{stage.work.label} looks at all the rows of its branch, and so does an operator after another "
                f"branch's {other[0].work.label}. Drop the rows once, before both."
            )
        order[stage] = None
    return tuple(order | dict.fromkeys(needed))
