"""One key with more rows than a task can hold. Its rows are kept in scratch space, and worked on a slice at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import (
    Column,
    Engine,
    Frame,
    SortKey,
    concat_frames,
    frame_rows,
    slice_frame,
    sort_order_of,
    take_frame,
)
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.engines.keyed.keys import key_of
from gpu_etl.engines.portable import zero_filled
from gpu_etl.shuffle.partitioning import ByRange
from gpu_etl.shuffle.reader import choose_bounds, cut_ranges
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy

BLOCKS_IN_A_RUN = 256
_SEQUENCE = "sequence"


class SortedSlices:
    """Host rows that an engine sorts by some columns, with nulls last and ties in their given order.

    They can be read again and again.
    """

    def __init__(
        self,
        frames: Iterable[Frame],
        sort_columns: Sequence[str],
        policy: SpillPolicy,
        budget: int,
        engine: Engine,
        diagnostics: Diagnostics,
    ) -> None:
        self._on_engine = partial(on_device_or_host, engine, diagnostics)
        names = [f"{column} {part}" for column in sort_columns for part in ("is null", "filled")]
        self._keys = [SortKey(name) for name in (*names, _SEQUENCE)]
        partitioner = ByRange(self._keys, budget // BLOCKS_IN_A_RUN)
        writer = ShuffleWriter(policy, {"rows": partitioner}, budget, engine, diagnostics)
        self.rows = 0
        for frame in frames:
            writer.add("rows", self._on_engine(partial(_with_sort_keys, frame, sort_columns, self.rows)))
            self.rows += frame_rows(frame)
        written = writer.finish()["rows"]
        self._runs = [own.output for own in written]
        indexes = [own.summary for own in written]
        self._ranges = cut_ranges(indexes, self._keys, choose_bounds(indexes, self._keys, budget))

    def read(self, columns: Sequence[str]) -> Iterator[Frame]:
        """Give these columns on the host, a slice at a time."""
        wanted = [*columns, *(key.column for key in self._keys)]
        for key_range in self._ranges:
            blocks = [block for part in key_range.read(self._runs) for block in part.frames]
            frame = concat_frames(host_engine(), [{name: block[name] for name in wanted} for block in blocks])
            yield self._on_engine(partial(self._sorted, frame, columns))

    def column(self, engine: Engine, name: str) -> Iterator[Column]:
        """Give one column on an engine, a slice at a time."""
        return (moved(frame, engine)[name] for frame in self.read([name]))

    def _sorted(self, frame: Frame, columns: Sequence[str], engine: Engine) -> Frame:
        frame = moved(frame, engine)
        order = sort_order_of(engine, frame, self._keys)
        return moved(take_frame(engine, {name: frame[name] for name in columns}, order), host_engine())


def _with_sort_keys(frame: Frame, columns: Sequence[str], first_row: int, engine: Engine) -> Frame:
    """Add keys with no nulls and no ties, which sort as these columns do."""
    frame = moved(frame, engine)
    keys = {_SEQUENCE: engine.sequence(first_row, frame_rows(frame))}
    for name in columns:
        keys[f"{name} is null"] = engine.is_null(frame[name])
        keys[f"{name} filled"] = key_of(engine, zero_filled(engine, frame[name]))
    return frame | keys


class Overlap(NamedTuple):
    """A slice of a group with the rows around it. Its own rows are those from `start` up to `stop`."""

    frame: Frame
    start: int
    stop: int


def with_neighbours(slices: Iterable[Frame], before: int, after: int) -> Iterator[Overlap]:
    """Cut the rows anew, so that each slice comes with this many rows before and after it, where there are any."""
    held: Frame | None = None
    start = 0
    for frame in slices:
        held = concat_frames(host_engine(), [held, frame]) if held else frame
        rows = frame_rows(held)
        if start < rows - after:
            yield Overlap(held, start, rows - after)
            dropped = max(0, rows - after - before)
            held = slice_frame(held, dropped, rows)
            start = rows - after - dropped
    if held and start < frame_rows(held):
        yield Overlap(held, start, frame_rows(held))
