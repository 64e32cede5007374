"""From a job's opened inputs to the rows that it writes: its steps, its split, and the events of each output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from gpu_etl.config.preparing import StepEntry
from gpu_etl.config.workflow_file import WorkflowFile
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.reporting import warn
from gpu_etl.execution import passes
from gpu_etl.execution.derived import DerivedSource
from gpu_etl.execution.event_sources import place_around, share_guessed_types, without_repeats
from gpu_etl.execution.prepare.sources import PreparedSource, prepared, with_read_filter
from gpu_etl.execution.prepare.step import Step
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.splits.parts import Split
from gpu_etl.ops.graph import in_order
from gpu_etl.ops.over_time import TimeOperator
from gpu_etl.plan.view import EventSource, View
from gpu_etl.sources.joined_source import JoinedSource
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.source import Source


class JobStep(NamedTuple):
    """One of the job's steps, with the item of `prepare` that it was built from."""

    number: int  # from 1
    entry: StepEntry
    step: Step


class AppliedStep(NamedTuple):
    """One of the job's steps, as it applies to one input or part."""

    number: int  # from 1
    view: View  # of its result


@dataclass(frozen=True)
class JobRows:
    """The rows that a job writes and those that it fits on, with the steps that prepare them."""

    views: Mapping[str, View]  # by output
    fit_view: View
    steps: Sequence[Step]
    applied: Sequence[AppliedStep]

    def run_steps(self, runner: Runner) -> None:
        """Make the steps' passes. They may widen types, which has to be over before any pass is planned."""
        for view in (*self.views.values(), self.fit_view):
            if isinstance(view.source, DerivedSource | JoinedSource):
                passes.settle(view, runner, counts_rows=False)

    def figures(self, runner: Runner) -> list[dict[str, Any]]:
        """Give the report's entry for each step and dataset. Rows that no pass has counted are counted now."""
        entries = []
        for number, view in sorted(self.applied, key=lambda own: own.number):
            source = view.source
            assert isinstance(source, PreparedSource)
            rows_in, rows_out = (
                sum(part.rows or 0 for part in passes.settle(own, runner)) for own in (source.view, view)
            )
            entry = {"number": number, "step": source.step.name, "input": view.name}
            entries.append(entry | {"rows_in": rows_in, "rows_out": rows_out, "match_rate": source.match_rate})
        return entries


def prepare_inputs(file: WorkflowFile, opened: Mapping[str, View], earlier: Mapping[str, View]) -> JobRows:
    """Apply the steps and the split to the inputs. `earlier` has the opened events from before each."""
    return _Preparing(file).run(opened, earlier)


class _Preparing:
    """Builds a job's steps, and applies them to its inputs."""

    def __init__(self, file: WorkflowFile) -> None:
        self._file = file
        self._steps = [JobStep(number, entry, self._build(entry)) for number, entry in enumerate(file.steps, 1)]
        self._applied: list[AppliedStep] = []

    def _build(self, entry: StepEntry) -> Step:
        with self._file.document.at(*entry.path):
            if entry.table is None:
                return entry.build(None)
            table = open_source(entry.table.locations, entry.table.read, self._file.out, self._file.versions)
            warn(*table.warnings)
            return entry.build(with_read_filter(View(table)).source)

    def run(self, opened: Mapping[str, View], earlier: Mapping[str, View]) -> JobRows:
        """Apply the filters, the steps and the split, and give the rows of each output and those to fit on."""
        file = self._file
        if any(isinstance(node.op, TimeOperator) for node in in_order(file.graph)):
            share_guessed_types([view.source for view in (*opened.values(), *earlier.values())])
        # The first steps make the timeline. All the later ones see the events of every input.
        timeline_steps = list(takewhile(lambda own: not (own.entry.only or own.step.is_seeded), self._steps))
        later_steps = self._steps[len(timeline_steps) :]
        steps_before_split = list(takewhile(lambda own: not own.entry.only, later_steps)) if file.split else []
        steps_for_each_output = later_steps[len(steps_before_split) :]

        timelines = {name: self._apply(self._filter(view, name), timeline_steps) for name, view in opened.items()}
        past = [
            self._apply(self._filter(view, name), timeline_steps, is_reported=False) for name, view in earlier.items()
        ]
        views = {name: self._with_events(view, [name], timelines, past) for name, view in timelines.items()}
        split = None
        if file.split:
            whole = self._apply(next(iter(views.values())), steps_before_split)
            with file.document.at("split"):
                split = Split(whole, file.split)
            views = {name: split.part(name) for name in file.outputs}
        views = {name: self._apply(view, steps_for_each_output) for name, view in views.items()}

        if len(file.fit_on) == 1:
            fit_view = views[file.fit_on[0]]
        elif split and not steps_for_each_output and not split.options.drop_unseen:
            fit_view = split.part(*file.fit_on)
        else:
            fit_view = self._join(views, timelines, past)

        # Events get the columns that the later steps add, as the rows' own timeline does.
        input_names = {view.source: name for name, view in (*timelines.items(), *zip(earlier, past, strict=True))}
        extended = self._extend_events([*views.values(), fit_view], input_names, later_steps)
        views = {name: _with_sources(view, extended) for name, view in views.items()}
        return JobRows(views, _with_sources(fit_view, extended), [own.step for own in self._steps], self._applied)

    def _filter(self, view: View, input_name: str) -> View:
        """Apply an input's read option `filter`. An error in it points at its line."""
        document = self._file.document
        own = "inputs", input_name, "read"
        with document.at(*(own if document.has(*own, "filter") else ["read"])):
            return with_read_filter(view)

    def _apply(self, view: View, steps: Sequence[JobStep], is_reported: bool = True) -> View:
        """Apply some of the steps to one input or part."""
        for number, entry, step in steps:
            applies = entry.only is None or view.name in entry.only
            own = step if applies else step.for_other_parts()
            if own is None:
                continue
            with self._file.document.at(*entry.path):
                try:
                    view = prepared(view, own, is_for_some_parts=entry.only is not None)
                except WorkflowError as error:
                    error.args = (f"{error} (input {view.name})",)
                    raise
            if applies and is_reported:
                self._applied.append(AppliedStep(number, view))
        return view

    def _with_events(self, view: View, own: Sequence[str], timelines: Mapping[str, View], past: Sequence[View]) -> View:
        """Give a view of the `own` inputs that has all the others, and what came before them, as its events."""
        place = min(map(list(timelines).index, own))
        seen = [timelines[name].source for name in own]
        inputs = [EventSource(other.source, name, is_earlier=False) for name, other in timelines.items()]
        before = without_repeats(inputs[:place], seen)
        after = without_repeats(inputs[place:], [*seen, *(events.source for events in inputs[:place])])
        every_input = [events.source for events in inputs]
        earlier = place_around(without_repeats((EventSource(other.source, other.name) for other in past), every_input))
        is_given = any(given.earlier is not None for given in self._file.inputs.values())
        return replace(
            view,
            events_before=(*earlier.before, *before),
            events_after=(*after, *earlier.after),
            knows_its_past=is_given,
        )

    def _join(self, views: Mapping[str, View], timelines: Mapping[str, View], past: Sequence[View]) -> View:
        """Give the view of all the rows that the workflow is fitted on."""
        names = self._file.fit_on
        members = {name: views[name].source for name in names}
        title = " + ".join(names)
        if self._file.split:
            return replace(views[names[0]], source=JoinedSource(members, members[names[0]].timeline), name=title)
        if all(source.timeline is source for source in members.values()):
            joined = JoinedSource(members)
        else:
            joined = JoinedSource(members, JoinedSource({name: own.timeline for name, own in members.items()}))
            joined.order_problem = "it is fitted on samples of several inputs. Name one of them in `fit_on`."
        return self._with_events(View(joined, title), names, timelines, past)

    def _extend_events(
        self, views: Sequence[View], input_names: Mapping[Source, str], steps: Sequence[JobStep]
    ) -> dict[Source, Source]:
        """Map each source of these views' events to one that has the columns which the steps add."""
        extended = {}
        for view in views:
            for events in (*view.events_before, *view.events_after):
                if events.source not in extended:
                    input_name = _input_behind(events.source, input_names)
                    extended[events.source] = self._add_columns(View(events.source, events.name), input_name, steps)
        return extended

    def _add_columns(self, events: View, input_name: str, steps: Sequence[JobStep]) -> Source:
        """Give the events of an input, or those from before it, with the columns that these steps add to its rows."""
        for _, entry, step in steps:
            applies = self._file.split or entry.only is None or input_name in entry.only
            if added := (step.for_events() if applies else step.for_other_parts()):
                with self._file.document.at(*entry.path):
                    events = prepared(events, added)
        return events.source


def _input_behind(events: Source, input_names: Mapping[Source, str]) -> str:
    """Name the input that some events come from. Rows that another input has too may have been filtered out of them."""
    while events not in input_names:
        assert isinstance(events, DerivedSource)
        events = events.whole
    return input_names[events]


def _with_sources(view: View, replacements: Mapping[Source, Source]) -> View:
    """Give a view with the source of each of its events replaced."""
    before, after = (
        tuple(replace(events, source=replacements[events.source]) for events in side)
        for side in (view.events_before, view.events_after)
    )
    return replace(view, events_before=before, events_after=after)
