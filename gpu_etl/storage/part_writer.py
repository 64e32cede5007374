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
    """A finished file that waits in a staging folder to be committed."""

    staged: Location
    size: int
    sha256: str
    digest: Digest
    folders: str = ""  # those of a partitioned output that it goes in, each with its slash

    def to_json(self, name: str) -> dict[str, Any]:
        """Give its entry in a manifest, under its final name."""
        return {"path": self.folders + name, "rows": self.digest.rows, "bytes": self.size, "sha256": self.sha256}


class _ChecksummedFile(io.RawIOBase):
    """A file that counts and hashes the bytes as they are written."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.sha256 = hashlib.sha256()
        self.size = 0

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
    """Give a fresh file name, so that a task that is run twice never writes where its twin does."""
    return f"{uuid.uuid4().hex}.tmp"


class PartWriter:
    """Writes one Parquet file in a staging folder. As a context manager, it removes the file unless finished."""

    def __init__(self, engine: Engine, staging: Location, schema: Schema) -> None:
        self._engine = engine
        self._schema = schema
        self._digest = Digest()
        self._location = staging / staged_name()
        self._file = self._location.open("wb")
        self._finished = False
        self._sink = _ChecksummedFile(self._file)
        self._writer = engine.parquet_writer(self._sink, schema)  # type: ignore[arg-type]

    @property
    def rows(self) -> int:
        return self._digest.rows

    def write(self, frame: Frame, digest: Digest | None = None) -> None:
        """Append a frame's rows. A caller that already has their digest passes it, to save computing it again."""
        digest = digest or self._engine.digest(frame, self._schema)
        self._writer.write(frame)
        self._digest += digest  # last, so that a write that failed to allocate can be tried again

    def finish(self) -> Part:
        """Close the file and sync it, so that no checkpoint or manifest can name a part that a power cut would take."""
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
    """Stage a file of any other kind, whose bytes come from `write`. Its Part has an empty digest."""
    location = staging / staged_name()
    try:
        with location.open("wb") as file:
            sink = _ChecksummedFile(file)
            write(sink)  # type: ignore[arg-type]
        location.sync()
    except BaseException:
        location.remove()
        raise
    return Part(location, sink.size, sink.sha256.hexdigest(), Digest())


def write_text(staging: Location, text: str) -> Part:
    """Stage a file of text."""

    def write(file: BinaryIO) -> None:
        file.write(text.encode())

    return write_file(staging, write)
