"""Taking the bad rows out of a block of text.

Whether a row is bad depends on that row and on its file's checked columns, and never on which columns a pass reads.
So every pass sees the same rows.
"""

import codecs
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_etl.engines import host_engine
from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.engines.text_layout import Flaw, TextFault, TextLayout
from gpu_etl.sources.text.blocks import flaw_in_words, parse_block
from gpu_etl.sources.text.file import TextFile, Unsplittable

WINDOW_BYTES = 1 << 13  # it is parsed again after each bad row, so it starts small and grows while all is well
_BROKEN_QUOTES = Flaw.UNCLOSED_QUOTE, Flaw.TEXT_AFTER_QUOTE, Flaw.SWALLOWED_ROWS
_BLANK = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


class BadRow(NamedTuple):
    """A row that is set aside, and why."""

    line: int  # from 0, in its block
    column: str | None
    value: str | None
    reason: str
    text: str


class _Flaw(NamedTuple):
    """What is wrong at one byte offset of a block. `kind` is set if the row could not be split into fields."""

    offset: int
    reason: str
    column: str | None = None
    value: str | None = None
    kind: Flaw | None = None


def without_bad_rows(data: Any, file: TextFile, layout: TextLayout, is_cut: bool) -> tuple[Any, list[BadRow]]:
    """Take the bad rows out of a block, and give the remaining text and those rows.

    A bad row becomes blank lines, so that later rows keep their line numbers. In a file of one column a blank line is a
    row, so there it is removed. `is_cut` says that the block may end inside a row.
    """
    if _first_flaw(data, file, layout) is None:
        return data, []
    text = bytes(data)
    kept = []
    bad = []
    start = 0
    size = WINDOW_BYTES
    lines = 0
    while start < len(text):
        stop = text.find(b"\n", start + size) + 1 or len(text)
        flaw = _first_flaw(text[start:stop], file, layout)
        size *= 2
        if flaw and flaw.kind == Flaw.UNCLOSED_QUOTE and stop < len(text):
            continue
        if flaw and flaw.kind == Flaw.UNCLOSED_QUOTE and is_cut:
            raise Unsplittable
        while flaw and (before := scan_rows(text[start : start + flaw.offset], layout.dialect)[1]):
            stop = start + before  # the rows before it may hide flaws that this one kept unseen
            size = WINDOW_BYTES
            flaw = _first_flaw(text[start:stop], file, layout)
        if flaw:
            is_broken = flaw.kind in _BROKEN_QUOTES  # so where it ends is unknown
            length = 0 if is_broken else scan_rows(text[start:stop], replace(layout.dialect, fields=1), 1)[1]
            stop = start + length if length else text.index(b"\n", start) + 1
            size = WINDOW_BYTES
            row = text[start:stop].decode(errors="backslashreplace").rstrip("\r\n")
            bad.append(BadRow(lines, flaw.column, flaw.value, flaw.reason, row))
            if layout.dialect.fields > 1:
                kept.append(text[start:stop].translate(_BLANK))
        else:
            kept.append(text[start:stop])
        lines += count_lines(text[start:stop])
        start = stop
    return b"".join(kept), bad


def _first_flaw(data: Any, file: TextFile, layout: TextLayout) -> _Flaw | None:
    """Parse some text, and give the first flaw that the parser meets, or None if all its rows are good."""
    try:
        parse_errors = parse_block(host_engine(), data, file, layout).parse_errors
        codecs.utf_8_decode(data, "strict", True)
    except TextFault as fault:
        return _Flaw(fault.offset, flaw_in_words(fault.flaw, file), kind=fault.flaw)
    except UnicodeDecodeError as error:
        return _Flaw(error.start, f"the row is not {file.recoding.encoding.upper()} (see `encoding`)")
    if not parse_errors:
        return None
    first = min(parse_errors, key=lambda parse_error: parse_error.offset)
    return _Flaw(first.offset, f"the value is not {first.column.dtype}", first.column.name, first.text)
