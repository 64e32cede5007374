"""A source as it is seen through fitted workflows."""

from dataclasses import dataclass, replace

from gpu_etl.ops.graph import Node, named_columns
from gpu_etl.plan.columns import Columns, Given
from gpu_etl.plan.fitted import NO_OVERRIDES, FittedGraph, Overrides, source_columns
from gpu_etl.sources.source import Source


@dataclass(frozen=True)
class EventSource:
    """Rows that are events for the operators on each key's past, and are not written."""

    source: Source
    name: str
    is_earlier: bool = True  # False for another input of the job
    skipped_files: frozenset[int] = frozenset()  # by index, those whose rows another source has too
    problem: str | None = None  # the error, should an operator look at these events


@dataclass(frozen=True)
class View:
    """A source seen through workflows. Its columns are derived anew each time, since the source's types may widen."""

    source: Source
    name: str = "data"
    transforms: tuple[FittedGraph, ...] = ()
    overrides: Overrides = NO_OVERRIDES  # for the workflow that a job or an export is about to apply
    for_training: bool = True  # False for rows that are served or only described, where no target can leak
    # The events beside those of the source's own timeline, which come between these two in the input's order.
    events_before: tuple[EventSource, ...] = ()
    events_after: tuple[EventSource, ...] = ()
    knows_its_past: bool = False  # the user has given `earlier`, even if it is empty

    def through(self, fitted: FittedGraph) -> "View":
        """Give the view of these rows as one more workflow transforms them."""
        self.expect(fitted.graph)
        is_first = fitted.input_schema is not None and not self.transforms
        source = expecting_types(self.source, fitted) if is_first else self.source
        transforms = (*self.transforms, fitted)
        return replace(self, source=source, transforms=transforms, overrides=NO_OVERRIDES, for_training=True)

    def expect(self, graph: Node) -> None:
        """Let the source know the columns that this graph is about to ask for."""
        if not self.transforms:
            for source in (self.source, *(events.source for events in (*self.events_before, *self.events_after))):
                source.expect_names(named_columns(graph))

    def given(self) -> Given:
        """Give the view's columns as the input of one more workflow."""
        return Given(self.columns(), self.source, len(self.transforms))

    def columns(self) -> Columns:
        columns = source_columns(self.source)
        for number, transform in enumerate(self.transforms):
            columns = transform.apply(Given(columns, self.source, number))
        return columns


def expecting_types(source: Source, fitted: FittedGraph) -> Source:
    """Give the source with any rows set aside that this workflow cannot take, if it sets bad rows aside at all."""
    return source.expecting(fitted.widest_schema()) if source.options.on_bad_rows == "quarantine" else source
