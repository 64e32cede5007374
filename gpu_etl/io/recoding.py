"""Text that is rewritten as it is read, into UTF-8 with newlines and a separator of one byte. It keeps its lines."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpu_etl.errors import DataError
from gpu_etl.io.files import InputFile
from gpu_etl.io.partition import Restart

UTF8, WINDOWS = "utf-8", "cp1252"
UNIT_SEPARATOR = "\x1f"  # in place of a separator of several characters
CHUNK = 1 << 20
MAX_ROW_BYTES = 256_000_000
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_SEQUENCE = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")


class OtherEncoding(Restart):
    """A file is not in the encoding that its start suggested."""

    def __init__(self, path: str, encoding: str) -> None:
        super().__init__(path, encoding)
        self.path, self.encoding = path, encoding


def is_utf8(data: Any) -> bool:
    try:
        codecs.utf_8_decode(data, "strict", True)
    except UnicodeDecodeError:
        return False
    return True


def _shows_utf8(data: bytes) -> bool:
    """Whether some line goes beyond ASCII and is UTF-8, which one in another encoding hardly ever is."""
    return bool(_SEQUENCE.search(data)) and any(not line.isascii() and is_utf8(line) for line in data.splitlines())


def encoding_of(head: bytes) -> tuple[str, bool]:
    """Also whether that is certain. ASCII may yet turn out to be Windows-1252."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, True
    even, odd = head[:200:2], head[1:200:2]
    for zeros, text, encoding in (odd, even, "utf-16-le"), (even, odd, "utf-16-be"):
        if len(zeros) > 1 and zeros.count(0) > len(zeros) / 2 and 0 not in text:
            return encoding, True
    if head.startswith(codecs.BOM_UTF8) or _shows_utf8(head):
        return UTF8, True
    return UTF8 if is_utf8(head.rstrip(bytes(range(128, 256)))) else WINDOWS, False


@dataclass(frozen=True)
class Recoding:
    encoding: str = UTF8
    is_certain: bool = True
    has_lone_returns: bool = False
    separator: str = ""  # if it has several characters, or has spaces after it
    is_spaced: bool = False
    quote: str = ""

    @property
    def changes_text(self) -> bool:
        return self.encoding != UTF8 or self.has_lone_returns or bool(self.separator)

    def stream(self, file: InputFile, raw: Any) -> Any:
        return io.BufferedReader(_Chunks(self._chunks(file, raw))) if self.changes_text else raw

    def _chunks(self, file: InputFile, raw: Any) -> Iterator[bytes]:
        errors = "surrogateescape" if self.encoding == UTF8 else "strict"  # the parser names the line
        text, carry = io.TextIOWrapper(raw, self.encoding, errors, None if self.has_lone_returns else ""), ""
        try:
            while more := text.read(max(CHUNK, len(carry))) + text.readline(MAX_ROW_BYTES):
                if self.encoding == WINDOWS and not self.is_certain and _shows_utf8(more.encode(WINDOWS)):
                    raise OtherEncoding(file.location.path, UTF8)
                done, carry = self._separated(carry + more) if len(carry) < MAX_ROW_BYTES else (carry + more, "")
                yield done.encode(UTF8, errors)
            yield carry.encode(UTF8, errors)
        except UnicodeError as error:
            if not self.is_certain:
                raise OtherEncoding(file.location.path, UTF8) from None
            raise DataError(f"{file.name} is not all {self.encoding} ({error}). Check `encoding`.") from None
        finally:
            with suppress(ValueError):  # its owner has closed the file
                text.detach()

    def _separated(self, text: str) -> tuple[str, str]:
        """The text up to any quoted field that is still open at its end, and the rest."""
        if not self.separator:
            return text, ""
        new, rest = UNIT_SEPARATOR if len(self.separator.encode()) > 1 else self.separator, ""
        old, quote = re.escape(self.separator) + " *" * self.is_spaced, re.escape(self.quote)
        if not self.quote or self.quote not in text:
            return re.sub(old, lambda match: new, text) if self.is_spaced else text.replace(self.separator, new), ""

        def replacement(match: re.Match[str]) -> str:
            nonlocal rest
            rest = match[0] if match[2] and not match[3] else ""
            return "" if rest else (match[1] and new) + (match[2] or "")

        return re.sub(f"({old}|^)({quote}(?:[^{quote}]|{quote * 2})*+({quote})?)?", replacement, text, flags=re.M), rest


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count
