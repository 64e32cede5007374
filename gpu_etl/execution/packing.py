"""Pickling a value without some of the objects in it, which can then travel by another way."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle


@dataclass(frozen=True)
class Packed:
    """A pickle, and the objects in it that were set aside and not pickled."""

    data: bytes
    set_aside: Sequence[object]

    @classmethod
    def of(cls, value: object, kinds: tuple[type, ...]) -> "Packed":
        """Pickle a value, and set aside each object in it that is of one of these kinds."""
        buffer = io.BytesIO()
        packer = _Packer(buffer, kinds)
        packer.dump(value)
        return cls(buffer.getvalue(), packer.set_aside)

    def unpack(self) -> Any:
        return _Unpacker(self).load()


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffer: io.BytesIO, kinds: tuple[type, ...]) -> None:
        super().__init__(buffer)
        self._kinds = kinds
        self._places: dict[int, int] = {}
        self.set_aside: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, self._kinds):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self.set_aside)
            self.set_aside.append(value)
        return self._places[id(value)]


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: Packed) -> None:
        super().__init__(io.BytesIO(packed.data))
        self._set_aside = packed.set_aside

    def persistent_load(self, place: int) -> object:
        return self._set_aside[place]
