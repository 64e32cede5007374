"""The map side of an exchange: buffering rows, cutting them into blocks, and spilling those that memory cannot hold."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine, moved
from gpu_etl.engines.base import Engine, Frame, concat_frames, frame_rows, take_frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.fallback import on_device_or_host
from gpu_etl.shuffle.blocks import Blocks, MapOutput, frame_bytes, spill
from gpu_etl.shuffle.partitioning import ByRange, Partitioner
from gpu_etl.storage.scratch import Scratch


@dataclass(frozen=True)
class SpillPolicy:
    """Map outputs stay in memory up to `allowance` bytes, and then go to scratch space.

    With no scratch space they all stay in memory, for Dask to spill.
    """

    scratch: Scratch | None
    allowance: int = 0

    @property
    def is_durable(self) -> bool:
        """Whether every map output is in a file, where a later run of the job can find it."""
        return self.scratch is not None and not self.allowance

    def shared_by(self, tasks: int) -> "SpillPolicy":
        return replace(self, allowance=self.allowance // max(1, tasks))


class BlockIndex(NamedTuple):
    """What the client needs to know of a map output, to plan the tasks that read it."""

    rows: pa.Array  # of each block
    nbytes: int
    first_keys: Frame  # of each block of a sorted run; with no columns for any other output

    @classmethod
    def of(cls, blocks: Blocks, partitioner: Partitioner) -> "BlockIndex":
        """Describe the blocks that a partitioner has cut."""
        frame, bounds = blocks
        keys = {key.column: frame[key.column] for key in partitioner.keys} if isinstance(partitioner, ByRange) else {}
        starts = np.array([start for start, stop in bounds if start < stop], np.int64)
        first_keys = take_frame(host_engine(), moved(keys, host_engine()), starts)
        rows = np.array([stop - start for start, stop in bounds], np.int64)
        return cls(buffers.to_array(rows, pa.int64()), frame_bytes(frame), first_keys)


class Written(NamedTuple):
    """A map output, with the index by which the client plans its readers."""

    output: MapOutput
    summary: BlockIndex


Streams = Mapping[Hashable, Sequence[Written]]


class ShuffleWriter:
    """One map task's side of an exchange. It may write several named streams, each of which has its own partitioner.

    The `engine` cuts rows into blocks, which then lie on the host. If it has no room the host does so, and that is
    counted in the `diagnostics`. So adding rows never fails for want of device memory.
    """

    def __init__(
        self,
        policy: SpillPolicy,
        partitioners: Mapping[Any, Partitioner] | None = None,
        budget: int = 0,
        engine: Engine | None = None,
        diagnostics: Diagnostics | None = None,
    ) -> None:
        """Start with empty buffers. `partitioners` has one for each stream, and `budget` limits all the buffers."""
        self._scratch = policy.scratch
        self._allowance = policy.allowance
        self._partitioners = partitioners or {}
        self._budget = budget
        self._engine = engine or host_engine()
        self._diagnostics = Diagnostics() if diagnostics is None else diagnostics
        self._buffered: dict[Hashable, list[Frame]] = defaultdict(list)
        self._buffered_bytes = 0
        self._written: dict[Hashable, list[Written]] = {stream: [] for stream in self._partitioners}

    def add(self, stream: Hashable, frame: Frame) -> None:
        """Buffer a frame of either engine's columns. The buffer is flushed once it holds more than the budget.

        The caller must not use the dict again, since a flush may empty it.
        """
        if frame_rows(frame):
            self._buffered[stream].append(frame)
            self._buffered_bytes += frame_bytes(frame)
        if self._buffered_bytes > self._budget:
            self.flush()

    def flush(self) -> None:
        """Make a map output of each stream's buffered rows."""
        indexes: dict[Hashable, BlockIndex] = {}

        def partition(stream: Hashable) -> tuple[Hashable, Blocks]:
            partitioner = self._partitioners[stream]
            work = partial(_partition, partitioner, self._buffered.pop(stream))
            blocks = on_device_or_host(self._engine, self._diagnostics, work)
            indexes[stream] = BlockIndex.of(blocks, partitioner)
            return stream, blocks

        if self._buffered:
            for stream, output in self.keep(map(partition, list(self._buffered)), self._buffered_bytes).items():
                self._written[stream].append(Written(output, indexes[stream]))
        self._buffered_bytes = 0

    def finish(self) -> Streams:
        """Flush, and give every stream's map outputs in the order of their rows."""
        self.flush()
        return self._written

    def keep(self, outputs: Iterable[tuple[Hashable, Blocks]], nbytes: int) -> Mapping[Hashable, MapOutput]:
        """Hold or spill blocks that are cut already, as a combiner's are. If it fails, it has kept none of them."""
        if self._scratch is not None and not 0 < nbytes <= self._allowance:
            return spill(self._scratch, outputs)
        held = dict(outputs)
        self._allowance -= nbytes
        return held


def _partition(partitioner: Partitioner, frames: list[Frame], engine: Engine) -> Blocks:
    """Put buffered frames together and cut them into blocks, which it gives on the host.

    On an engine that cannot fail, it empties the frames as it goes, so that no row is held twice.
    """
    if engine.out_of_memory:
        frames = [dict(frame) for frame in frames]
    whole: Frame = {}
    for name in list(frames[0]):
        whole |= concat_frames(engine, [moved({name: frame.pop(name)}, engine) for frame in frames])
    arranged, bounds = partitioner.partition(engine, whole)
    return moved(arranged, host_engine()), bounds


def written_to(stream: Hashable, tasks: Iterable[Streams]) -> list[Written]:
    """Collect one stream's map outputs from all the map tasks."""
    return [written for streams in tasks for written in streams.get(stream, ())]
