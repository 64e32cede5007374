"""Finished work, kept as small files so that a job can resume.

A checkpoint is a pickle that may hold only plain values and our own data classes, so loading one runs no foreign code.
Files are named from the job's own folders, and inputs by a hash, so it holds no credentials and cannot lead elsewhere.
"""

import hashlib
import io
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from fractions import Fraction
from typing import Any

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.validation import Options
from gpu_etl.sources.partition import Restart
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import Location, Sizes, at_once

MISSING: Any = object()


def digest_of(value: object) -> str:
    """Give a short, stable hash of numbers, text and tuples of them."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _is_plain(kind: Any) -> bool:
    """Tell whether a checkpoint may hold instances of this class."""
    if not isinstance(kind, type) or issubclass(kind, Options | Location):
        return False
    is_data = is_dataclass(kind) or issubclass(kind, tuple | Enum | Restart | Diagnostics)
    return kind is Fraction or (is_data and kind.__module__.startswith("gpu_etl."))


@dataclass(frozen=True)
class Encoded:
    """A checkpoint as a worker found it. Only the client knows the inputs that it may name."""

    data: bytes


@dataclass(frozen=True)
class Slot:
    """The file in which one result is to be saved."""

    file: Location
    roots: tuple[Location, ...]

    def write(self, value: object) -> None:
        buffer = io.BytesIO()
        _Writer(buffer, self.roots).dump(value)
        self.file.write(buffer.getvalue(), durable=False)  # a torn checkpoint only has its work done again

    def read(self) -> Encoded | None:
        try:
            return Encoded(self.file.read())
        except FileNotFoundError:
            return None


class Checkpoints:
    """The checkpoints of one job. `roots` are the folders that its files lie in."""

    def __init__(self, folder: Location, roots: Sequence[Location], inputs: Sequence[InputFile]) -> None:
        folder.make_folder()
        self._folder = folder
        self._roots = tuple(roots)
        self._inputs = {_input_name(file): file for file in inputs}
        self._names = {child.name for child in folder.children()}  # of the checkpoints that may exist
        self._sizes = Sizes()

    def slot(self, name: object) -> Slot:
        self._names.add(digest_of(name))
        return Slot(self._folder / digest_of(name), self._roots)

    def load(self, names: Sequence[object], *, with_files: bool = True) -> list[Any]:
        """Give the value saved under each name, or MISSING. One is dropped if a file that it names is gone or short."""
        slots = [Slot(self._folder / digest_of(name), self._roots) for name in names]
        earlier = [slot for slot in slots if slot.file.name in self._names]
        values = {}
        for slot, found in zip(earlier, at_once(Slot.read, earlier, self._folder), strict=True):
            try:
                values[slot] = self.decode(found, with_files=with_files) if found else MISSING
            except Exception:  # a machine that lost power may have left any rubbish
                slot.file.remove()
        return [values.get(slot, MISSING) for slot in slots]

    def decode(self, found: Encoded, *, with_files: bool = False) -> Any:
        """Unpickle a checkpoint. With `with_files`, each file that it names must still have its size."""

        def resolve(kind: str, *parts: Any) -> Any:
            if kind == "input":
                return self._inputs[parts[0]]
            if kind == "array":
                return pa.ipc.open_stream(parts[0]).read_next_batch()[0]
            root, path, size = parts
            file = self._roots[root] / path
            if ".." in path or not self._roots[root].holds(file) or (with_files and self._sizes.of(file) != size):
                raise pickle.UnpicklingError(f"{file} is not as it was")
            return file

        reader = _Reader(io.BytesIO(found.data))
        reader.resolve = resolve
        return reader.load()


def _input_name(file: InputFile) -> str:
    return digest_of((file.location.path, file.index))


class _Writer(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, roots: Sequence[Location]) -> None:
        super().__init__(buffer, protocol=5)
        self._roots = roots
        self._sizes = Sizes()

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        """Give what stands for an input, a file or an Arrow array in a checkpoint, and None for any other value."""
        if isinstance(value, InputFile):
            return "input", _input_name(value)
        if isinstance(value, Location):
            root = next(number for number, root in enumerate(self._roots) if root.holds(value))
            return "file", root, value.path[len(self._roots[root].path) :].lstrip("/"), self._sizes.of(value)
        if isinstance(value, pa.Array):
            sink = io.BytesIO()
            batch = pa.record_batch({"": value})
            with pa.ipc.new_stream(sink, batch.schema) as stream:
                stream.write_batch(batch)
            return "array", sink.getvalue()
        assert not isinstance(value, type) or _is_plain(value), value
        return None


class _Reader(pickle.Unpickler):
    resolve: Any

    def persistent_load(self, name: Any) -> Any:
        return self.resolve(*name)

    def find_class(self, module: str, name: str) -> Any:
        kind = getattr(sys.modules.get(module), name, None)
        if not _is_plain(kind):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint")
        return kind
