"""Reading text through its compression, which is told from a file's first bytes."""

import errno
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from isal import igzip, isal_zlib

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import abbreviate
from gpu_etl.storage.files import InputFile
from gpu_etl.storage.location import SEEKING_BYTES

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"PK\x03\x04": "zip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
}
_DAMAGE: Any = (  # the stubs of isal take its error for an instance
    OSError,
    EOFError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
    isal_zlib.error,
)


def codec_of(file: InputFile) -> str | None:
    """Name a file's compression, or give None if it has none."""
    head = file.head()
    return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)


@contextmanager
def inflated(file: InputFile, codec: str | None, ahead: int = SEEKING_BYTES) -> Iterator[Any]:
    """Give the file's bytes as a stream, inflated if it is compressed."""
    with file.location.open(ahead=ahead) as raw:
        if codec is None:
            yield raw
            return
        try:
            with _open_stream(file, raw, codec) as stream:
                yield stream
        except _DAMAGE as error:
            # A failure of the disk or the network has a number. So has a seek by a damaged zip's wrong offset.
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise DataError(f"{file.name} is damaged or cut short ({error}). Copy or download it again.") from None


def _open_stream(file: InputFile, raw: Any, codec: str) -> Any:
    """Wrap a file's raw bytes in the decompressor for this codec."""
    if codec == "zip":
        return _open_only_member(file, zipfile.ZipFile(raw))
    if codec == "gzip":  # ISA-L inflates about three times as fast as the zlib in Arrow
        return igzip.IGzipFile(fileobj=raw, mode="rb")
    return lzma.LZMAFile(raw) if codec == "xz" else pa.CompressedInputStream(raw, codec)


def _open_only_member(file: InputFile, archive: zipfile.ZipFile) -> Any:
    """Open the one data file in a zip archive, and refuse any other kind of archive."""
    if not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist()):
        raise DataError(f"{file.name} is a spreadsheet, which gpu-etl does not read. Save it as CSV.")
    names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]  # macOS adds those
    if len(names) != 1:
        raise DataError(
            f"{file.name} is a zip archive of {len(names)} files ({abbreviate(names)}). Unpack it, and name the data."
        )
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # it has a password, or a method that Python lacks
        raise DataError(f"{file.name} cannot be unpacked ({error}). Unpack it with another tool.") from None
