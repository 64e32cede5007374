"""Map outputs: frames that are cut into blocks, in memory or in a file.

A file holds one or more map outputs. Each is an Arrow stream for every block, and then the offsets of those streams.
"""

import struct
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from gpu_etl.engines import engine_of, host_engine, moved
from gpu_etl.engines.base import Frame, frame_rows, slice_frame
from gpu_etl.storage.location import Location, at_once
from gpu_etl.storage.scratch import Scratch

_OFFSET_BYTES = 8

# A frame, and where each block's rows start and stop in it. It is a plain tuple, so that dask-cuda can spill it.
Blocks = tuple[Frame, Sequence[tuple[int, int]]]


@dataclass(frozen=True)
class SpilledBlocks:
    """A map output in a file. Its streams lie from `start` to `index`, where their offsets begin."""

    file: Location
    start: int
    index: int
    count: int

    def read(self, first: int, stop: int) -> list[Frame]:
        """Read the blocks from `first` up to `stop`."""
        if stop - first == self.count:
            low, high = self.start, self.index
        else:
            offsets = self.file.read(self.index + _OFFSET_BYTES * first, self.index + _OFFSET_BYTES * (stop + 1))
            low, high = struct.unpack("<2q", offsets[:_OFFSET_BYTES] + offsets[-_OFFSET_BYTES:])
        source = pa.BufferReader(self.file.read(low, high))
        return [_read_stream(source) for _ in range(first, stop)]


MapOutput = Blocks | SpilledBlocks


class BlockRange(NamedTuple):
    """The blocks of one map output from `first` up to `stop`."""

    output: MapOutput
    first: int
    stop: int


def _read_stream(source: pa.BufferReader) -> Frame:
    [batch] = pa.ipc.open_stream(source)
    return dict(zip(batch.column_names, batch.columns, strict=True))


def count_blocks(output: MapOutput) -> int:
    return output.count if isinstance(output, SpilledBlocks) else len(output[1])


def frame_bytes(frame: Frame) -> int:
    """Estimate the memory that a frame takes. In a hash table, no row takes less than two words."""
    return max(16 * frame_rows(frame), sum(engine_of(column).nbytes(column) for column in frame.values()))


def as_one_block(frame: Frame) -> Blocks:
    return frame, [(0, frame_rows(frame))]


def host_blocks(blocks: Blocks) -> Iterator[Frame]:
    """Give each block as a frame on the host."""
    frame, bounds = blocks
    frame = moved(frame, host_engine())
    return (slice_frame(frame, start, stop) for start, stop in bounds)


def spill(scratch: Scratch, outputs: Iterable[tuple[Hashable, Blocks]]) -> dict[Hashable, SpilledBlocks]:
    """Write named map outputs to one new file. It takes them one at a time, and leaves no file if it fails."""
    location = scratch.new_file("blocks")
    spilled = {}
    try:
        with location.open("wb") as file:
            for name, blocks in outputs:
                offsets = [file.tell()]
                for frame in host_blocks(blocks):
                    batch = pa.record_batch(frame)
                    with pa.ipc.new_stream(file, batch.schema) as stream:
                        stream.write_batch(batch)
                    offsets.append(file.tell())
                file.write(struct.pack(f"<{len(offsets)}q", *offsets))
                spilled[name] = SpilledBlocks(location, offsets[0], offsets[-1], len(offsets) - 1)
    except BaseException:
        location.remove()
        raise
    return spilled


def read_blocks(ranges: Sequence[BlockRange]) -> list[list[Frame]]:
    """Read each range's blocks. Those in remote files are fetched together."""
    files = [own.output.file for own in ranges if isinstance(own.output, SpilledBlocks)]
    return at_once(_read_range, ranges, files[0]) if files else list(map(_read_range, ranges))


def _read_range(wanted: BlockRange) -> list[Frame]:
    output, first, stop = wanted
    if isinstance(output, SpilledBlocks):
        return output.read(first, stop)
    frame, bounds = output
    return [slice_frame(frame, *own) for own in bounds[first:stop]]
