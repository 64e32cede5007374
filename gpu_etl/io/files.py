"""Finding the files that paths, globs and folders name, and telling their format from their first bytes."""

import glob
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from gpu_etl.errors import DataError, WorkflowError
from gpu_etl.io.commit import refuse_unfinished
from gpu_etl.io.location import Location
from gpu_etl.names import natural_key

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"} | {b"BZh%d1AY" % n: "bz2" for n in range(1, 10)}
_FOREIGN = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\xfd7zXZ": "xz-compressed", b"ARROW1": "an Arrow file"}


@dataclass(frozen=True)
class InputFile:
    location: Location
    index: int  # the first half of its rows' keys
    name: str  # for messages: its path from the folder that all the dataset's files share
    size: int
    version: str  # changes when the file does

    def head(self) -> bytes:
        with self.location.open() as file:
            return file.read(8)

    def check_unchanged(self) -> None:
        if self.location.size() != self.size:
            raise DataError(f"{self.name} has changed or gone since the dataset was opened. Start again.")


def list_files(locations: Sequence[Location]) -> list[InputFile]:
    """A list is taken as given, and the files of each glob or folder in natural order."""
    found = [match for location in locations for match in _matches(location)]
    folder = posixpath.commonprefix([posixpath.dirname(location.path) + "/" for location, _ in found])
    skip = folder.rfind("/") + 1
    return [
        InputFile(location, index, location.path[skip:], info["size"], str(info.get("ETag") or info.get("mtime")))
        for index, (location, info) in enumerate(found)
    ]


def _matches(location: Location) -> list[tuple[Location, dict[str, Any]]]:
    fs, path = location.fs, location.path
    fs.invalidate_cache()
    if fs.isfile(path):
        return [(location, _info(location))]
    if location.is_folder():
        refuse_unfinished(location)
        paths = _walk(location)
    elif glob.has_magic(path):
        fixed = location
        while glob.has_magic(fixed.path) and not fixed.is_folder():
            fixed = fixed.parent
        pattern = path[len(fixed.path) :]
        paths = []
        for match in fs.glob(glob.escape(fixed.path) + pattern):
            if _is_hidden(pattern) or not _is_hidden(match[len(fixed.path) :]):
                paths += _walk(replace(location, path=match))
        for folder in {posixpath.dirname(p) for p in paths}:
            refuse_unfinished(replace(location, path=folder))
    else:
        paths = []
    if not paths:
        raise WorkflowError(f"No file matches {location}. Check the path.")
    files = [replace(location, path=p) for p in sorted(set(paths), key=natural_key)]
    return [(file, _info(file)) for file in files]


def _walk(location: Location) -> list[str]:
    if not location.is_folder():
        return [location.path]
    return [path for child in location.children() if not _is_hidden(child.name) for path in _walk(child)]


def _info(location: Location) -> dict[str, Any]:
    return location.fs.info(location.path) | {"size": location.size() or 0}  # `size` follows links


def _is_hidden(relative: str) -> bool:
    """Manifests, markers and checksum files, which Spark and pandas skip too."""
    return any(part.startswith(("_", ".")) for part in relative.split("/"))


def is_parquet(file: InputFile) -> bool:
    head = file.head()
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise DataError(f"{file.name} is {what}. gpu-etl reads Parquet, and text that is plain, gzip, bz2 or zstd.")
    return head.startswith(b"PAR1") and any(byte < 32 and byte not in b"\t\r\n" for byte in head)  # not a header


def codec_of(file: InputFile) -> str | None:
    head = file.head()
    return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)


@contextmanager
def decoded(file: InputFile, codec: str | None) -> Iterator[Any]:
    """The file's bytes as a stream, inflated if it is compressed."""
    with file.location.open() as raw:
        if codec is None:
            yield raw
            return
        try:
            with pa.CompressedInputStream(raw, codec) as stream:
                yield stream
        except OSError as error:
            raise DataError(f"{file.name} is damaged or cut short ({error}). Copy or download it again.") from None
