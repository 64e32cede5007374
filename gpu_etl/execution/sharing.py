"""What all the tasks of one graph use. Each worker process unpacks it once, so tasks share what they cache on it.

It is not a node of the graph, because Dask would then send the tasks to the one worker that holds it.
"""

import hashlib
import pickle
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem

from gpu_etl.core.errors import DataError
from gpu_etl.execution.packing import Packed
from gpu_etl.execution.signals import Channel
from gpu_etl.sources.frame_source import FramePartition
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.stats.table import Table
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

INLINE_BYTES = 100_000  # a larger value goes by way of scratch space, and not with every task
# What may hold credentials travels with the tasks, and is never written to scratch space.
_SECRETS = (AbstractFileSystem, ReadOptions)
_ROWS_IN_MEMORY = (FramePartition, pickle.PickleBuffer)  # they hold no table, and pickling them would copy them

_lock = threading.Lock()
_unpacked: dict[Channel, Any] = {}


class Shared:
    """A value that is packed once in the client, for every task of one graph."""

    def __init__(self, value: object, channel: Channel, scratch: Scratch | None) -> None:
        self._channel = channel
        packed = Packed.of(value, _SECRETS)
        self._secrets = packed.set_aside
        self._data: bytes | Location = packed.data
        self._checksum = hashlib.sha256(packed.data).digest()  # others may be able to write to scratch space
        if scratch and len(packed.data) > INLINE_BYTES:
            self._data = scratch.new_file("shared")
            self._data.write(packed.data)

    def value(self) -> Any:
        """Give the value, which this process unpacks on first use."""
        with _lock:
            with suppress(KeyError):
                return _unpacked[self._channel]
            # The tables of another job, or of one whose client was killed, would take this one's memory.
            for channel in _unpacked.copy():
                if not channel.running:
                    forget(channel)
            data = self._data.read() if isinstance(self._data, Location) else self._data
            if hashlib.sha256(data).digest() != self._checksum:
                raise DataError(f"{self._data!s} changed while the job ran. Start again.")
            value = Packed(data, self._secrets).unpack()
            _unpacked[self._channel] = value
            return value


def forget(channel: Channel) -> None:
    """Let go of a graph's value in this process.

    A worker's event loop calls it, and must not wait for the lock. So an entry may go at any time.
    """
    _unpacked.pop(channel, None)


class _CommonTable(NamedTuple):
    """Stands in a task's arguments for a table that goes with the shared value."""

    number: int


Arguments = Sequence[Any] | Packed  # one task's own


def take_common_tables(tasks: Sequence[Sequence[Any]]) -> tuple[list[Arguments], list[Table]]:
    """Take out of the tasks' own arguments the tables that several have, as their partitions do after a join.

    Each task would otherwise build an index of its own copy. Arguments that have lost a table come back Packed.
    """
    packed = [Packed.of(arguments, (Table, *_ROWS_IN_MEMORY)) for arguments in tasks]
    uses = Counter(item for own in packed for item in own.set_aside if isinstance(item, Table))
    tables = [table for table, count in uses.items() if count > 1]
    stand_ins = {id(table): _CommonTable(number) for number, table in enumerate(tables)}
    to_send: list[Arguments] = []
    for arguments, own in zip(tasks, packed, strict=True):
        if any(id(item) in stand_ins for item in own.set_aside):
            to_send.append(replace(own, set_aside=[stand_ins.get(id(item), item) for item in own.set_aside]))
        else:
            to_send.append(arguments)
    return to_send, tables


def with_common_tables(arguments: Arguments, tables: Sequence[Table]) -> Sequence[Any]:
    """Give a task's arguments as they were before `take_common_tables`, with this process's copies of the tables."""
    if not isinstance(arguments, Packed):
        return arguments
    set_aside = [tables[item.number] if isinstance(item, _CommonTable) else item for item in arguments.set_aside]
    return replace(arguments, set_aside=set_aside).unpack()
