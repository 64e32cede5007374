"""A value that many tasks on a cluster use. Each worker process unpacks it once, so tasks share what they cache on it.

It is not a node of the graph, because Dask would then send the tasks to the one worker that holds it.
"""

import hashlib
import pickle
import threading
import uuid
from typing import Any

from gpu_etl.errors import DataError
from gpu_etl.io.location import Location
from gpu_etl.io.scratch import Scratch

INLINE_BYTES = 100_000  # a larger value goes by way of scratch space, and not with every task

_lock = threading.Lock()
_unpacked: dict[str, Any] = {}


class Shared:
    def __init__(self, value: object, scratch: Scratch | None) -> None:
        from distributed.protocol.pickle import dumps

        self.token = uuid.uuid4().hex
        packed = dumps(value)
        self._packed: bytes | Location = packed
        self._checksum = hashlib.sha256(packed).digest()  # others may be able to write to scratch space
        if scratch and len(packed) > INLINE_BYTES:
            self._packed = scratch.new_file("shared")
            with self._packed.open("wb") as file:
                file.write(packed)

    def value(self) -> Any:
        with _lock:
            if self.token not in _unpacked:
                packed = self._packed
                if isinstance(packed, Location):
                    with packed.open() as file:
                        packed = file.read()
                    if hashlib.sha256(packed).digest() != self._checksum:
                        raise DataError(f"{self._packed!s} changed while the job ran. Start again.")
                _unpacked[self.token] = pickle.loads(packed)
            return _unpacked[self.token]


def forget(tokens: list[str]) -> None:
    for token in tokens:
        _unpacked.pop(token, None)
