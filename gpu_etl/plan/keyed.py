"""Planning work on groups, so that operators on one key share an exchange, and those with one order share a sort."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_etl.engines.keyed.events import POSITION_COLUMN, EventFunction
from gpu_etl.engines.keyed.windows import Sessions
from gpu_etl.ops.row_work import Grouping, Keyed, OverEvents, OverTime
from gpu_etl.plan.expressions import Call, Expression, Read, are_same, arguments, bases, goes_by_row, reads, substituted
from gpu_etl.plan.physical import GroupFunction
from gpu_etl.plan.stages import GROUP_KEY, IS_EVENT, Stage
from gpu_etl.plan.timeline import POSITION
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.table import TableUser


class SortedWork(NamedTuple):
    """What is done to the groups of a range while they are in one order."""

    label: str
    sort_names: tuple[str, ...]  # as the user calls them
    columns: tuple[str, ...]  # as the exchange does
    functions: dict[str, GroupFunction]
    is_grouping: bool


class Layout(NamedTuple):
    """The columns that go through an exchange, and the work that is then done on them."""

    columns: Mapping[str, Expression]
    key: str
    key_members: Sequence[str]
    sorts: Sequence[SortedWork]

    @property
    def result_bytes(self) -> int:
        """The memory that the functions of events take for the results of one row."""
        functions = (own.function for work in self.sorts for own in work.functions.values())
        return sum(function.row_bytes for function in functions if isinstance(function, EventFunction))


def _keyed(stage: Stage) -> Keyed:
    assert isinstance(stage.work, Keyed)
    return stage.work


def _key_names(stage: Stage) -> tuple[str, ...]:
    return stage.work.sources[: _keyed(stage).keys]


def _sort_names(stage: Stage) -> tuple[str, ...]:
    return stage.work.sources[_keyed(stage).keys :]


@dataclass(frozen=True)
class KeyedWork:
    """Stages on one key, in the order in which they run. Only the last may be a grouping."""

    stages: tuple[Stage, ...]

    @property
    def label(self) -> str:
        return self.stages[-1].work.label

    @property
    def key_names(self) -> tuple[str, ...]:
        return _key_names(self.stages[0])

    @property
    def products(self) -> set[str]:
        return {name for stage in self.stages for name in stage.products}

    def can_take(self, stage: Stage) -> bool:
        """Tell whether a later stage can be done within these stages' ranges of keys."""
        first, last = self.stages[0], self.stages[-1]
        if last.changes_rows or not are_same(first.inputs[GROUP_KEY], stage.inputs[GROUP_KEY]):
            return False
        if stage.takes_events != first.takes_events or not self.products.isdisjoint(reads(stage.inputs.values())):
            return False
        # A step that takes another's results has to hold a hot key whole, and needs them for every event.
        if any(own.takes_events or isinstance(own.work, OverTime) for own in (*self.stages, stage)):
            return self.products.isdisjoint(reads(stage.expressions(stage.products)))
        return all(self._can_compute(product.expression) for product in stage.products.values())

    def _can_compute(self, expression: Expression) -> bool:
        """Tell whether an expression can be computed inside a range's task, where it uses these stages' results."""
        # Sessions get their final numbers only once all the ranges are done.
        unfinished = {
            name for stage in self.stages for name, own in stage.products.items() if isinstance(own.gives, Sessions)
        }
        if not unfinished.isdisjoint(reads([expression])):
            return False
        dependent = [part for part in bases(expression) if not self.products.isdisjoint(reads([part]))]
        uses_tables = any(isinstance(part, Call) and isinstance(part.function, TableUser) for part in dependent)
        return not dependent or (goes_by_row([expression]) and not uses_tables)

    def lay_out(self, wanted_after: Mapping[Stage, Collection[str]]) -> Layout:
        """Choose the columns to exchange, given what is still wanted after each stage."""
        columns = _ExchangedColumns(self.products)
        first = self.stages[0]
        has_positions = any(POSITION.name in stage.inputs for stage in self.stages)
        if has_positions:
            columns.by_name[POSITION_COLUMN] = POSITION
        sorts: list[SortedWork] = []
        for stage in self.stages:
            # Even where only its rows are counted, a grouping has to give some column.
            names = [name for name in stage.products if name in wanted_after[stage]] or list(stage.products)[:1]
            is_event = columns.name_of(stage.inputs[IS_EVENT]) if IS_EVENT in stage.inputs else None
            goes_by_time = isinstance(stage.work, OverTime)
            products = {name: stage.products[name] for name in names}
            functions = {
                name: GroupFunction(product.gives, columns.within_range(product.expression), is_event, goes_by_time)
                for name, product in products.items()
            }
            order = tuple(columns.name_of(stage.inputs[name]) for name in _sort_names(stage))
            if has_positions and isinstance(stage.work, OverEvents):
                order = (*order, POSITION_COLUMN)
            work = SortedWork(stage.work.label, _sort_names(stage), order, functions, isinstance(stage.work, Grouping))
            if sorts and sorts[-1].columns == order and not work.is_grouping:
                sorts[-1].functions.update(functions)
            else:
                sorts.append(work)
        members = [columns.name_of(first.inputs[name]) for name in self.key_names]
        return Layout(columns.by_name, columns.name_of(first.inputs[GROUP_KEY]), members, sorts)


class _ExchangedColumns:
    """Names the expressions that are computed before an exchange, each of them once."""

    def __init__(self, products: Collection[str]) -> None:
        self._products = set(products)
        self.by_name: dict[str, Expression] = {}

    def name_of(self, expression: Expression) -> str:
        """Give an expression's name among the exchanged columns, adding it if it is new."""
        for name, known in self.by_name.items():
            if are_same(known, expression):
                return name
        name = f"column {len(self.by_name)}"
        self.by_name[name] = expression
        return name

    def within_range(self, expression: Expression) -> Expression:
        """Rewrite an expression for a range's task. The parts that need none of its results are computed beforehand."""
        changes: dict[Expression, Expression] = {}
        waiting = [expression]
        while waiting:
            part = waiting.pop()
            if self._products.isdisjoint(reads([part])):
                changes[part] = Read(self.name_of(part), ReadType("", "stored"))
            else:
                waiting += arguments(part)
        return substituted([expression], changes)[0]


def gather_keyed_work(stages: Sequence[Stage]) -> list[Stage | KeyedWork]:
    """Give the stages in an order in which they can run, with those that can share an exchange put together."""
    steps: list[Stage | KeyedWork] = []
    for stage in stages:
        if not isinstance(stage.work, Keyed):
            steps.append(stage)
        elif (place := _place_to_share(stage, steps)) is None:
            steps.append(KeyedWork((stage,)))
        else:
            steps[place] = KeyedWork((*stages_of(steps[place]), stage))
    return steps


def stages_of(step: Stage | KeyedWork) -> tuple[Stage, ...]:
    return step.stages if isinstance(step, KeyedWork) else (step,)


def _place_to_share(stage: Stage, steps: Sequence[Stage | KeyedWork]) -> int | None:
    """Find the index of earlier keyed work whose exchange this stage can share, or give None.

    A window may move ahead of the steps in between, if they neither change the rows nor give it a column.
    """
    needed = reads(stage.expressions(stage.products))
    for place, step in reversed(list(enumerate(steps))):
        if isinstance(step, KeyedWork) and step.can_take(stage):
            return place
        passed = stages_of(step)
        if stage.changes_rows or any(own.changes_rows or not needed.keys().isdisjoint(own.products) for own in passed):
            return None
    return None
