"""Planning the events of operators that look beyond the rows which are being written.

The events are the rows' timeline, the job's other inputs, and what was given as `earlier`. Their partitions join the
view's own at the bottom of the plan, and go through every stage that such an operator depends on. Two further columns
tell each row's source, and its position in the timeline.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.names import abbreviate, internal_name
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import type_label
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.portable import is_true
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
    lacks_columns = any(_lacking(view.source, _event_columns(stage)) for stage in in_time)
    if not (timeline.reaches_outside or lacks_columns):
        return EventPlan(stages, None)

    taking = {own for stage in lookers for own in (stage, *stage.upstream())}
    for stage in taking:
        _refuse_work_on_own_rows(stage)
    for stage in in_time:
        _refuse_rows_without_past(stage, timeline, view)
    for events in timeline.sources:
        _check_source(events, in_time, view.source)
    return EventPlan([_with_events(stage, timeline) if stage in taking else stage for stage in stages], timeline)


def _sees_other_inputs(stage: Stage) -> bool:
    return isinstance(stage.work, OverTime) or bool(stage.feeds)


def _looks_outside(stage: Stage) -> bool:
    """Tell whether a stage works on the timeline. A lag of groups or of sessions keeps to the rows that made those."""
    if _sees_other_inputs(stage):
        return stage.needs_all_rows
    earlier = (own for own in stage.upstream() if own.needs_all_rows)
    return isinstance(stage.work, OverEvents) and all(map(_looks_outside, earlier))


def _event_columns(stage: Stage) -> set[str]:
    """Name the source's columns that a row must have to be one of a stage's events."""
    return _raw_columns(stage.expressions(stage.products), stage.upstream())


def _raw_columns(expressions: Iterable[Expression], upstream: Sequence[Stage]) -> set[str]:
    """Name the source's columns that a row must have for these expressions. For its past, it needs a key and a time."""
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


def _lacking(source: Source, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if source.spelling(name) not in source.schema)


def _refuse_work_on_own_rows(stage: Stage) -> None:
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
    if not view.knows_its_past and all(_lacking(events.source, needed) for events in timeline.sources):
        lacking = _lacking(timeline.sources[timeline.own].source, needed)
        raise WorkflowError(
            f"{label} needs {abbreviate(lacking)} of its events, and {view.name} has no such column.\n"
            "Give the events as `earlier`. An empty list says that there are none."
        )
    times = _raw_columns([stage.inputs[stage.work.sources[-1]]], stage.upstream())
    if blank := sorted(times & view.source.null_in_negatives):
        raise WorkflowError(
            f"{label} needs each row's {blank[0]}, which is null in the negatives. They alone would have no past, "
            f"which gives the label away. Add {blank[0]} to the `copy` of negatives."
        )


def _check_source(events: EventSource, in_time: Sequence[Stage], rows: Source) -> None:
    """Refuse events whose columns do not suit the rows', and warn of `earlier` ones that no operator can use."""
    source = events.source
    needed = [_event_columns(stage) for stage in in_time]
    present = {name: source.spelling(name) for name in set().union(*needed) if not _lacking(source, [name])}
    source.check(present.values())
    for name, spelt in present.items():
        if name in rows.schema and rows.schema[name].is_list != source.schema[spelt].is_list:
            raise DataError(
                f"Column {name} is {type_label(rows.schema[name])}, but {type_label(source.schema[spelt])} in "
                f"{events.name}. Prepare both in the same way."
            )
    if events.is_earlier and needed and all(_lacking(source, names) for names in needed):
        message = f"{events.name} lacks {abbreviate(_lacking(source, needed[0]))}, so it has no events for "
        message += f"{in_time[0].work.label}."
        if all(_lacking(source, _raw_columns([own.inputs[own.work.sources[-1]]], own.upstream())) for own in in_time):
            raise WorkflowError(f"{message} Give it the columns that the data has.")
        warn(message)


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
            and not _lacking(events.source, needed)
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
