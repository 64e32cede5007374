"""Text that is rewritten as it is read, into the plain form that the parsers take. It keeps its lines.

That form is UTF-8 with newlines, a separator of one byte, doubled quotes, and no comments.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import webencodings

from gpu_etl.core.errors import DataError
from gpu_etl.storage.files import InputFile

UTF8 = "utf-8"
WHITESPACE = "whitespace"  # as a separator, any run of spaces and tabs
UNIT_SEPARATOR = "\x1f"  # in place of a separator of several characters
CHUNK = 1 << 20
MAX_ROW_BYTES = 256_000_000
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")

# Bytes that are not in the encoding become 0xFF, which is never UTF-8. The parser then names their line and column.
_MARK_INVALID = "gpu_etl.mark_invalid"
codecs.register_error(_MARK_INVALID, lambda error: ("\udcff", getattr(error, "end", 0)))


def encoding_of(head: bytes, given: str | None) -> str:
    """Give the encoding that a byte-order mark names, or else the given one, or else UTF-8."""
    if given and given.startswith("utf-32"):  # its mark begins with that of UTF-16
        return given
    fallback = webencodings.Encoding(given or UTF8, codecs.lookup(given or UTF8))
    return webencodings.decode(head[:4], fallback, "ignore")[1].codec_info.name if head else UTF8


@dataclass(frozen=True)
class Recoding:
    """How to rewrite a file's text into what the parsers read: UTF-8, with newlines and a separator of one byte."""

    encoding: str = UTF8
    has_lone_returns: bool = False
    separator: str = ""  # as the file has it; empty if its fields need no rewriting
    is_spaced: bool = False
    quote: str = ""
    escape: str = ""
    comment: str = ""
    footer_lines: int = 0
    ragged_names: tuple[str, ...] = ()  # if given, each row becomes a JSON object, and the last of these a list

    @property
    def changes_text(self) -> bool:
        """Whether positions in the recoded text differ from those in the file, so that it cannot be read by range."""
        return self.encoding != UTF8 or self.has_lone_returns or bool(self.separator or self.footer_lines)

    @property
    def plain_separator(self) -> str:
        """The separator of the recoded text."""
        return UNIT_SEPARATOR if len(self.separator.encode()) > 1 else self.separator

    def stream(self, file: InputFile, raw: Any) -> Any:
        """Wrap a stream of the file's bytes in one that gives the recoded text."""
        if not self.changes_text:
            return raw
        chunks = self._rewrite_chunks(self._drop_footer(self._decode(file, raw)))
        return io.BufferedReader(_Chunks(chunk.encode(UTF8, "surrogateescape") for chunk in chunks))

    def _decode(self, file: InputFile, raw: Any) -> Iterator[str]:
        """Give the text in chunks of whole lines."""
        text = io.TextIOWrapper(raw, self.encoding, _MARK_INVALID, None if self.has_lone_returns else "")
        try:
            while chunk := text.read(CHUNK) + text.readline(MAX_ROW_BYTES):
                yield chunk
        except UnicodeError as error:
            raise DataError(f"{file.name} is not {self.encoding} ({error}). Check `encoding`.") from None
        finally:
            with suppress(ValueError):  # its owner has closed the file
                text.detach()

    def _drop_footer(self, chunks: Iterator[str]) -> Iterator[str]:
        """Pass text on, always holding back its last `footer_lines` lines."""
        held = ""
        for chunk in chunks:
            text = held + chunk
            cut = len(text.rstrip("\r\n")) if self.footer_lines else len(text) - 1
            for _ in range(min(self.footer_lines, len(text))):
                cut = text.rfind("\n", 0, max(cut, 0))
            yield text[: cut + 1]
            held = text[cut + 1 :]

    def _rewrite_chunks(self, chunks: Iterator[str]) -> Iterator[str]:
        """Rewrite the fields of each chunk, carrying a row with an open quote over to the next."""
        waiting = ""
        least = 0
        for chunk in chunks:
            waiting += chunk
            if len(waiting) >= least:  # an open quote is tried again only when its text has doubled
                done, waiting = self.rewritten(waiting) if len(waiting) < MAX_ROW_BYTES else (waiting, "")
                least = 2 * len(waiting)
                yield done
        yield "".join(self.rewritten(waiting))

    def rewritten(self, text: str) -> tuple[str, str]:
        """Rewrite whole lines. Gives them up to a row with a quote that is still open at their end, and the rest."""
        if not self.separator:
            return text, ""
        if self.ragged_names:
            return "\n".join(map(self._as_json, text.split("\n"))), ""
        if not any(mark and mark in text for mark in (self.quote, self.escape, self.comment)):
            return self._rewrite_unmarked(text), ""
        rows = []
        at = 0
        while at < len(text) and (found := self._rewrite_row(text, at)):
            row, at = found
            rows.append(row)
        return "".join(rows), text[at:]

    def _as_json(self, line: str) -> str:
        """Rewrite a ragged row, in which nothing is quoted. A separator at its end starts no further field."""
        text = line.removeprefix("\ufeff").rstrip()
        if not text or (self.comment and text.startswith(self.comment)):
            return ""
        fields = self._separators.split(text.lstrip(" ").removesuffix(self.separator.replace(WHITESPACE, "")))
        values = [
            field if _JSON_NUMBER.fullmatch(field) else json.dumps(field or None, ensure_ascii=False)
            for field in fields
        ]
        *firsts, last = map(json.dumps, self.ragged_names)
        members = [f"{name}:{value}" for name, value in zip(firsts, values, strict=False)]
        members.append(f"{last}:[{','.join(values[len(firsts) :])}]")
        return "{" + ",".join(members) + "}"

    def _rewrite_unmarked(self, text: str) -> str:
        """Rewrite text that has no quote, escape or comment, in which only the separators change."""
        if self.separator == WHITESPACE:
            text = re.sub(r"(?m)^[ \t]+|[ \t]+(?=\r?$)", "", text)
        return self._separators.sub(lambda match: self.plain_separator, text)

    @cached_property
    def _separators(self) -> re.Pattern[str]:
        if self.separator == WHITESPACE:
            return re.compile(r"[ \t]++")
        return re.compile(re.escape(self.separator) + " *+" * self.is_spaced)

    @cached_property
    def _fields(self) -> re.Pattern[str]:
        """Matches a field: any quoted text, its closing quote, bare text, and then a separator or the line's end."""
        quote, escape, comment = (re.escape(mark) or "(?!)" for mark in (self.quote, self.escape, self.comment))
        padding = r"[ \t]*+" if self.separator == WHITESPACE else ""
        line_end = rf"{padding}(?:[ \t]*+{comment}[^\n]*+|\r)?(?:\n|\Z)"
        ending = f"{line_end}|{self._separators.pattern}"
        quoted = f"(?:{quote}(?P<quoted>(?:{escape}.|{quote}{quote}|(?!{quote}).)*+)(?P<closed>{quote})?)?"
        bare = f"(?P<bare>(?:{escape}.|(?!{ending}).)*+)"
        return re.compile(f"{padding}{quoted}{bare}(?:(?P<end>{line_end})|{self._separators.pattern})", re.DOTALL)

    def _rewrite_row(self, text: str, at: int) -> tuple[str, int] | None:
        """Rewrite the row that starts here, and say where it ends. Gives None if it has a quote that is not closed."""
        fields = []
        while (field := self._fields.match(text, at)) and (field["quoted"] is None or field["closed"]):
            fields.append(self._rewrite_field(field["quoted"], field["bare"]))
            at = field.end()
            if field["end"] is not None:
                return self.plain_separator.join(fields) + "\n" * field["end"].endswith("\n"), at
        return None

    def _rewrite_field(self, quoted: str | None, bare: str) -> str:
        """Rewrite one field, with quoting in place of its escapes."""
        quote = self.quote
        if quoted is not None:
            return f"{quote}{self._unescape(quoted, quote * 2)}{quote}{bare}"
        if not (self.escape and self.escape in bare):
            return bare
        value = self._unescape(bare, quote)
        return quote + value.replace(quote, quote * 2) + quote if quote else value

    def _unescape(self, text: str, for_quote: str) -> str:
        """Remove the escape characters. An escaped quote becomes `for_quote`."""
        if not self.escape:
            return text
        return re.sub(f"(?s){re.escape(self.escape)}(.)", lambda it: for_quote if it[1] == self.quote else it[1], text)


class _Chunks(io.RawIOBase):
    """A readable stream over an iterator of bytes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count
