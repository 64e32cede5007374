"""What all the tasks of one graph use. Each worker process unpacks it once, so tasks share what they cache on it.

It is not a node of the graph, because Dask would then send the tasks to the one worker that holds it.
"""

import hashlib
import io
import pickle
import threading
from typing import Any

import cloudpickle
from fsspec import AbstractFileSystem

from gpu_etl.core.errors import DataError
from gpu_etl.execution.signals import Channel
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

INLINE_BYTES = 100_000  # a larger value goes by way of scratch space, and not with every task

_lock = threading.Lock()
_unpacked: dict[Channel, Any] = {}


class Shared:
    """A value that is packed once in the client, for every task of one graph."""

    def __init__(self, value: object, channel: Channel, scratch: Scratch | None) -> None:
        self._channel = channel
        buffer = io.BytesIO()
        (packer := _Packer(buffer)).dump(value)
        self._secrets = list(packer.secrets.values())
        self._packed: bytes | Location = buffer.getvalue()
        self._checksum = hashlib.sha256(self._packed).digest()  # others may be able to write to scratch space
        if scratch and len(self._packed) > INLINE_BYTES:
            self._packed = scratch.new_file("shared")
            self._packed.write(buffer.getvalue())

    def value(self) -> Any:
        """Give the value, which this process unpacks on first use."""
        with _lock:
            if self._channel not in _unpacked:
                # The tables of another job, or of one whose client was killed, would take this one's memory.
                for idle in [channel for channel in _unpacked if not channel.running]:
                    del _unpacked[idle]
                packed = self._packed.read() if isinstance(self._packed, Location) else self._packed
                if hashlib.sha256(packed).digest() != self._checksum:
                    raise DataError(f"{self._packed!s} changed while the job ran. Start again.")
                _unpacked[self._channel] = _Unpacker(packed, self._secrets).load()
            return _unpacked[self._channel]


def forget(channel: Channel) -> None:
    _unpacked.pop(channel, None)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets aside what may hold credentials. That travels with the tasks, and is never written to scratch space."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.secrets: dict[int, object] = {}

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, AbstractFileSystem | ReadOptions):
            return None
        self.secrets[id(value)] = value
        return list(self.secrets).index(id(value))


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, secrets: list[object]) -> None:
        super().__init__(io.BytesIO(packed))
        self._secrets = secrets

    def persistent_load(self, number: int) -> object:
        return self._secrets[number]
