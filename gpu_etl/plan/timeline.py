"""Planning the events of operators that look beyond the rows which are being written.

The events are the rows' timeline, the job's other inputs, and what was given as `earlier`. Their partitions join the
view's own at the bottom of the plan, and go through every stage that such an operator depends on. Two further columns
tell each row's source, and its position in the timeline.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.names import abbreviate, internal_name, suggest
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import type_label
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.portable import is_true
from gpu_etl.ops.dates import describe_times
from gpu_etl.ops.row_work import Folding, Grouping, OverEvents, OverTime
from gpu_etl.plan.expressions import Call, Expression, Read, bases
from gpu_etl.plan.stages import IS_EVENT, Stage
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.partition import ReadType
from gpu_etl.sources.source import Source

SOURCE_NUMBER = Read(internal_name("source number"), ReadType("int64", "stored"), "the timeline")
POSITION = Read(internal_name("position"), ReadType("int64", "stored"), "the timeline")
ONLY_ROWS = -1  # the source number of rows that are no events themselves, since their timeline has them too


@dataclass(frozen=True)
class Timeline:
    """The sources of a view's events, in the input's order. The one numbered `own` is the timeline of its rows."""

    sources: Sequence[EventSource]
    own: int
    rows: Source

    @classmethod
    def of(cls, view: View, *, with_other_inputs: bool = True) -> "Timeline":
        before, after = (
            [events for events in side if with_other_inputs or events.is_earlier]
            for side in (view.events_before, view.events_after)
        )
        own = EventSource(view.source.timeline, view.name, is_earlier=False)
        return cls([*before, own, *after], len(before), view.source)

    @property
    def rows_are_events(self) -> bool:
        """Whether the rows are all of their timeline, which then need not be read beside them."""
        return self.sources[self.own].source is self.rows

    @property
    def list_columns(self) -> frozenset[str]:
        return frozenset(column.name for events in self.sources for column in events.source.schema if column.is_list)

    @property
    def reaches_outside(self) -> bool:
        return len(self.sources) > 1 or not self.rows_are_events


class EventPlan(NamedTuple):
    """Stages that know their events. There is no `timeline` if the rows as they are read are all that they need."""

    stages: Sequence[Stage]
    timeline: Timeline | None


def plan_events(stages: Sequence[Stage], view: View) -> EventPlan:
    """Find the stages that events have to go through, and give them what tells events from rows."""
    lookers = [stage for stage in stages if _looks_outside(stage)]
    if not lookers:
        return EventPlan(stages, None)
    timeline = Timeline.of(view, with_other_inputs=any(map(_sees_other_inputs, lookers)))
    in_time = [stage for stage in lookers if isinstance(stage.work, OverTime)]
    lacks_columns = any(_missing_columns(view.source, _event_columns(stage)) for stage in in_time)
    if not (timeline.reaches_outside or lacks_columns):
        return EventPlan(stages, None)

    taking = {own for stage in lookers for own in (stage, *stage.upstream())}
    for stage in taking:
        _refuse_work_on_own_rows(stage)
    for stage in in_time:
        _refuse_rows_without_past(stage, timeline, view)
    over_events = [stage for stage in lookers if isinstance(stage.work, OverEvents)]
    for events in timeline.sources:
        _check_source(events, over_events, view.source)
        if events.is_earlier:
            _check_earlier(events, over_events)
    return EventPlan([_with_events(stage, timeline) if stage in taking else stage for stage in stages], timeline)


def _sees_other_inputs(stage: Stage) -> bool:
    """Tell whether a stage is an operator on each key's past, or gives such an operator its columns or its rows."""
    feeds_time_operator = bool(stage.feeds)
    return isinstance(stage.work, OverTime) or feeds_time_operator


def _looks_outside(stage: Stage) -> bool:
    """Tell whether a stage works on the timeline. A lag of groups or of sessions keeps to the rows that made those."""
    if _sees_other_inputs(stage):
        return stage.needs_all_rows
    keyed_upstream = (other for other in stage.upstream() if other.needs_all_rows)
    return isinstance(stage.work, OverEvents) and all(map(_looks_outside, keyed_upstream))


def _sort_columns(stage: Stage, first: int = 0) -> set[str]:
    """Name the source's columns behind a stage's key and its order, from the `first` of those on."""
    return _raw_columns([stage.inputs[name] for name in stage.work.sources[first:]], stage.upstream())


def _event_columns(stage: Stage) -> set[str]:
    """Name the source's columns that a row must have to be one of a stage's events."""
    return _raw_columns(stage.expressions(stage.products), stage.upstream())


def _raw_columns(expressions: Iterable[Expression], upstream: Sequence[Stage]) -> set[str]:
    """Name the source's columns that a row must have for these expressions.

    Where one reads a feature of the row's past, the row needs only that feature's key and time.
    """
    owners = {name: stage for stage in upstream for name in stage.products}
    names = set()
    for read in (part for part in bases(*expressions) if isinstance(part, Read)):
        owner = owners.get(read.name)
        if read.added_by is None:
            names.add(read.name)
        elif owner and isinstance(owner.work, OverTime):
            names |= _raw_columns([owner.inputs[own] for own in owner.work.sources], upstream)
        elif owner:
            names |= _raw_columns(owner.expressions([read.name]), upstream)
    return names


def _missing_columns(source: Source, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if source.spelling(name) not in source.schema)


def _refuse_work_on_own_rows(stage: Stage) -> None:
    """Refuse a grouping or a target encoding that events from beyond the rows would have to go through."""
    if isinstance(stage.work, Grouping | Folding):
        owner = min(stage.feeds)
        raise WorkflowError(
            f"{owner} takes its events from beyond these rows, but follows {stage.work.label}, whose results hold for "
            f"these rows alone.\nPut {owner} first; or transform all the rows, write them, and apply {owner} to that."
        )


def _refuse_rows_without_past(stage: Stage, timeline: Timeline, view: View) -> None:
    """Refuse an operator that would give some rows an empty past, for want of a column."""
    label = stage.work.label
    needed = _event_columns(stage)
    if not view.knows_its_past and all(_missing_columns(events.source, needed) for events in timeline.sources):
        lacking = _missing_columns(timeline.sources[timeline.own].source, needed)
        raise WorkflowError(
            f"{label} needs {abbreviate(lacking)} of its events, and {view.name} has no such column.\n"
            "Give the events as `earlier`. An empty list says that there are none."
        )
    if blank := sorted(_sort_columns(stage) & view.source.null_in_negatives):
        raise WorkflowError(
            f"{label} needs each row's {blank[0]}, which is null in the negatives. They alone would have no past, "
            f"which gives the label away.\nAdd {blank[0]} to the `copy` of negatives; or, if it is the item's own, "
            "join it after them."
        )


def _check_source(events: EventSource, stages: Sequence[Stage], rows: Source) -> None:
    """Refuse events whose columns do not suit the rows'. `stages` are those that look at them."""
    if events.problem:
        raise WorkflowError(events.problem)
    source = events.source
    needed = set().union(*map(_event_columns, stages))
    present = {name: source.spelling(name) for name in needed if not _missing_columns(source, [name])}
    source.check(present.values())
    times = set().union(*(_sort_columns(stage, -1) for stage in stages if isinstance(stage.work, OverTime)))
    for name in present.keys() & rows.schema.column_names:
        if rows.schema[name].is_list != source.schema[present[name]].is_list:
            kinds = [type_label(rows.schema[name]), type_label(source.schema[present[name]])]
        elif name in times and source is not rows.timeline:
            kinds = [describe_times(own.first_numbers(own.spelling(name))) or "" for own in (rows, source)]
        else:
            continue
        if all(kinds) and kinds[0] != kinds[1]:
            raise DataError(f"Column {name} holds {kinds[0]}, but {kinds[1]} in {events.name}. Give both in one form.")


def _check_earlier(events: EventSource, stages: Sequence[Stage]) -> None:
    """Refuse `earlier` events that lack a key or a time, and warn of those that no operator can use."""
    for stage in stages:
        if missing := _missing_columns(events.source, _sort_columns(stage)):
            raise WorkflowError(
                f"{events.name} lacks {abbreviate(missing)}, by which {stage.work.label} finds a row's events. "
                f"{suggest(missing[0], events.source.schema.column_names)}"
            )
    missing_for_each = [_missing_columns(events.source, _event_columns(stage)) for stage in stages]
    if missing_for_each and all(missing_for_each):
        warn(f"{events.name} lacks {abbreviate(missing_for_each[0])}, so it has no events for {stages[0].work.label}.")


def _with_events(stage: Stage, timeline: Timeline) -> Stage:
    """Give a stage that works on rows and events together."""
    work = stage.work
    inputs = dict(stage.inputs)
    if isinstance(work, OverEvents):
        needed = _event_columns(stage)
        numbers = tuple(
            number
            for number, events in enumerate(timeline.sources)
            if (_sees_other_inputs(stage) or events.is_earlier or number == timeline.own)
            and not _missing_columns(events.source, needed)
        )
        if len(numbers) < len(timeline.sources) or not timeline.rows_are_events:
            conditions = (inputs[IS_EVENT],) if IS_EVENT in inputs else ()
            inputs[IS_EVENT] = Call(SOURCE_NUMBER, _FromSources(numbers), conditions)
        if work.goes_by_order and not timeline.rows_are_events:
            if problem := timeline.rows.order_problem:
                raise WorkflowError(f"{work.label} goes by the order of the input, but {problem}")
            inputs[POSITION.name] = POSITION
    return replace(stage, inputs=inputs, takes_events=True)


@dataclass(frozen=True)
class _FromSources:
    """Marks the rows that come from one of these sources, and meet any condition."""

    numbers: tuple[int, ...]
    label = "events"

    def __call__(self, engine: Engine, source_numbers: Column, condition: Column | None = None) -> Column:
        words = engine.words(source_numbers)
        is_event = engine.arrays.zeros(len(words), "bool")
        for number in self.numbers:
            is_event = is_event | (words == number)
        return engine.from_words(is_event if condition is None else is_event & is_true(engine, condition), "bool")
