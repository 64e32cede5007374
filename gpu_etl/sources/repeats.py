"""Finding the keys and the rows that a table repeats, in this process and in bounded memory.

A workflow has to know this when it is bound, before there is any cluster. So the exchange runs here, shard by shard.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Frame, concat_frames, frame_rows, take_frame
from gpu_etl.engines.host.rows import first_of_each, spell_rows
from gpu_etl.shuffle.partitioning import HASHED, ROW_ID, ByHash
from gpu_etl.shuffle.reader import read_shard
from gpu_etl.shuffle.writer import ShuffleWriter, SpillPolicy
from gpu_etl.stats.table import Table
from gpu_etl.storage.scratch import Scratch

SHARD_BYTES = 32_000_000
_SPELT_VALUE_BYTES = 24  # what spelling adds to a value, at most
_STREAM = "rows"


def has_repeats(keys: Iterable[pa.Array], dtype: str, nbytes: int) -> bool:
    """Tell whether any key comes twice. Null is a key like any other, and the keys take about `nbytes` in all."""
    null_rows = 0

    def without_nulls() -> Iterator[Frame]:
        nonlocal null_rows
        for key in keys:
            null_rows += key.null_count
            yield {HASHED: key.drop_null()}

    return any(_shard_repeats(shard, dtype) for shard in _by_shard(without_nulls(), nbytes)) or null_rows > 1


def _shard_repeats(frames: Iterable[Frame], dtype: str) -> bool:
    counter = host_engine().counter(dtype)
    rows = 0
    for frame in frames:
        counter.add(frame[HASHED])
        rows += frame_rows(frame)
    return len(counter.result()[0]) < rows


def without_duplicates(table: Table) -> Iterator[Frame]:
    """Yield a table's frames with only the first of each set of equal rows."""
    engine = host_engine()
    columns = len(next(table.frames()))
    nbytes = 2 * table.nbytes + table.rows * columns * _SPELT_VALUE_BYTES
    is_first = np.zeros(table.rows // 8 + 1, np.uint8)  # a bit for each row
    for shard in _by_shard(_spell_frames(table), nbytes):
        if frames := list(shard):
            rows = concat_frames(engine, frames)
            firsts = engine.words(rows[ROW_ID])[first_of_each(rows[HASHED])]
            np.bitwise_or.at(is_first, firsts >> 3, (1 << (firsts & 7)).astype(np.uint8))
    start = 0
    for frame in table.frames():
        numbers = np.arange(start, start + frame_rows(frame))
        yield take_frame(engine, frame, np.flatnonzero(is_first[numbers >> 3] >> (numbers & 7) & 1))
        start += frame_rows(frame)


def _spell_frames(table: Table) -> Iterator[Frame]:
    """Yield each frame's distinct rows as text, with their numbers. A row that is very common then fills no shard."""
    engine = host_engine()
    start = 0
    for frame in table.frames():
        spelt = {HASHED: spell_rows(frame), ROW_ID: engine.sequence(start, frame_rows(frame))}
        yield take_frame(engine, spelt, first_of_each(spelt[HASHED]))
        start += frame_rows(frame)


def _by_shard(frames: Iterable[Frame], nbytes: int) -> Iterator[Iterable[Frame]]:
    """Bring equal values together. Yields the frames of each shard in turn, with their rows in the given order."""
    shards = 1 << (nbytes // SHARD_BYTES).bit_length()
    if shards == 1:
        yield frames
        return
    scratch = Scratch.temporary(None)
    try:
        writer = ShuffleWriter(SpillPolicy(scratch), {_STREAM: ByHash(shards)}, SHARD_BYTES)
        for frame in frames:
            writer.add(_STREAM, frame)
        outputs = [written.output for written in writer.finish()[_STREAM]]
        for shard in range(shards):
            yield (frame for output in outputs for frame in read_shard(host_engine(), [output], shard, shards))
    finally:
        scratch.clear()
