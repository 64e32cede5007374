"""One key with more rows than a task can hold. Its rows are kept in scratch space, and worked on a slice at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame, SortKey, concat_frames, frame_rows, slice_frame, sort_order_of, take_frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.host.tuples import key_of
from gpu_etl.shuffle.partitioning import ByRange
from gpu_etl.shuffle.reader import choose_bounds, cut_ranges
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy

BLOCKS_IN_A_RUN = 256
_SEQUENCE = "sequence"


class SortedSlices:
    """Rows sorted by some columns, with nulls last and ties in their given order. They can be read again and again."""

    def __init__(self, frames: Iterable[Frame], sort_columns: Sequence[str], policy: SpillPolicy, budget: int) -> None:
        names = [f"{column} {part}" for column in sort_columns for part in ("is null", "filled")]
        self._keys = [SortKey(name) for name in (*names, _SEQUENCE)]
        writer = ShuffleWriter(policy, {"rows": ByRange(self._keys, budget // BLOCKS_IN_A_RUN)}, budget)
        self.rows = 0
        for frame in frames:
            writer.add("rows", frame | _sort_keys(frame, sort_columns, self.rows))
            self.rows += frame_rows(frame)
        written = writer.finish()["rows"]
        self._runs, indexes = [own.output for own in written], [own.summary for own in written]
        self._ranges = cut_ranges(indexes, self._keys, choose_bounds(indexes, self._keys, budget))

    def read(self, columns: Sequence[str]) -> Iterator[Frame]:
        """Give these columns, a slice at a time."""
        engine, wanted = host_engine(), [*columns, *(key.column for key in self._keys)]
        for key_range in self._ranges:
            blocks = [
                {name: own[name] for name in wanted} for part in key_range.read(self._runs) for own in part.frames
            ]
            frame = concat_frames(engine, blocks)
            order = sort_order_of(engine, frame, self._keys)
            yield take_frame(engine, {name: frame[name] for name in columns}, order)

    def column(self, name: str) -> Iterator[pa.Array]:
        return (frame[name] for frame in self.read([name]))


def _sort_keys(frame: Frame, columns: Sequence[str], first_row: int) -> Frame:
    """Give keys with no nulls and no ties, which sort as these columns do."""
    keys = {_SEQUENCE: host_engine().sequence(first_row, frame_rows(frame))}
    for name in columns:
        column = frame[name]
        filler = "" if buffers.is_text(column) else False if column.type == pa.bool_() else 0
        keys[f"{name} is null"] = column.is_null()
        keys[f"{name} filled"] = key_of(column.fill_null(pa.scalar(filler, column.type)))
    return keys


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
            held, start = slice_frame(held, dropped, rows), rows - after - dropped
    if held and start < frame_rows(held):
        yield Overlap(held, start, frame_rows(held))
