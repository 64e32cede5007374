"""Writing one Parquet file, and taking its checksum on the way out."""

import hashlib
import io
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from gpu_etl.core.schema import Schema
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.digest import Digest
from gpu_etl.storage.location import Location


@dataclass(frozen=True)
class Part:
    staged: Location
    size: int
    sha256: str
    digest: Digest

    def to_json(self, name: str) -> dict[str, Any]:
        return {"path": name, "rows": self.digest.rows, "bytes": self.size, "sha256": self.sha256}


class _ChecksummedFile(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file, self.sha256, self.size = file, hashlib.sha256(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.sha256.update(data)
        self._file.write(data)
        self.size += len(data)
        return len(data)

    def tell(self) -> int:
        return self.size


def staged_name() -> str:
    """A fresh one, so that a task that is run twice never writes where its twin does."""
    return f"{uuid.uuid4().hex}.tmp"


class PartWriter:
    def __init__(self, engine: Engine, staging: Location, schema: Schema) -> None:
        self._engine, self._schema, self._digest = engine, schema, Digest()
        self._location = staging / staged_name()
        self._file = self._location.open("wb")
        self._finished = False
        self._sink = _ChecksummedFile(self._file)
        self._writer = engine.parquet_writer(self._sink, schema)  # type: ignore[arg-type]

    @property
    def rows(self) -> int:
        return self._digest.rows

    def write(self, frame: Frame, digest: Digest | None = None) -> None:
        digest = digest or self._engine.digest(frame, self._schema)
        self._writer.write(frame)
        self._digest += digest  # last, so that a write that failed to allocate can be tried again

    def finish(self) -> Part:
        """Close the file and sync it, so that no record or manifest can name a part that a power cut would take."""
        self._close()
        self._location.sync()
        self._finished = True
        return Part(self._location, self._sink.size, self._sink.sha256.hexdigest(), self._digest)

    def _close(self) -> None:
        with self._file:
            self._writer.close()

    def __enter__(self) -> "PartWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()

    def abandon(self) -> None:
        """Remove a file that was left unfinished by an error, which a second one must not hide."""
        if not self._finished:
            with suppress(Exception):
                self._close()
            with suppress(Exception):
                self._location.remove()


def write_file(staging: Location, write: Callable[[BinaryIO], None]) -> Part:
    """Any other kind of file."""
    location = staging / staged_name()
    try:
        with location.open("wb") as file:
            write(sink := _ChecksummedFile(file))  # type: ignore[arg-type]
        location.sync()
    except BaseException:
        location.remove()
        raise
    return Part(location, sink.size, sink.sha256.hexdigest(), Digest())
