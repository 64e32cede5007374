"""Telling a text file's separator and header from its first rows."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.engines.text_layout import NUMBER_NULLS, Dialect
from gpu_etl.errors import DataError
from gpu_etl.io.files import InputFile, codec_of, decoded
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.text_file import MAX_ROW_BYTES, TextFile
from gpu_etl.names import abbreviate, counted, repeated

SEPARATORS = "\t,;|"
HEAD_BYTES = 1 << 16
HEAD_ROWS = 100
_NUMBER = re.compile(r" *[+-]?(\d+\.?\d*([eE][+-]?\d+)?|\.\d+) *")

_LABEL = re.compile(r"[^\W\d]{2}[^\d]*")
Rows = Sequence[Sequence[str]]


class Sniffed(NamedTuple):
    file: TextFile
    named: bool  # false where the names are made up
    warning: str = ""


def sniff(file: InputFile, options: ReadOptions) -> Sniffed | None:
    """None for a file with no rows and no header."""
    codec = codec_of(file)
    head = _head(file, codec)
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    body = head[start:].lstrip(b"\r\n")
    if not body:
        return None
    text = body.decode(errors="replace")
    separator = options.sep or ("\t" if options.format == "tsv" else _separator(text, options))
    rows = _rows(text, separator, options.quote)
    if not rows:
        raise DataError(
            f"Cannot make out the first row of {file.name}. If quotes mean nothing there, set `quote` to null."
        )
    first = [name.strip() for name in rows[0]]
    has_header = _has_header(first, rows[1:], options) if options.header == "infer" else bool(options.header)

    names, warning = options.names, ""
    if has_header is None:
        warning = (
            f"Line 1 of {file.name} ({abbreviate(first, 4)}) was taken for data, but may be a header. "
            "Set `header` to false to confirm that, or to true."
        )
    if has_header:
        start = len(head) - len(body) + scan_rows(body + b"\n", Dialect(separator, options.quote, 1), 1)[1]
        names, warning = _header_names(file, first, options)
    named = names is not None
    names = names or tuple(f"column_{n + 1}" for n in range(max(map(len, rows))))
    dialect = Dialect(separator, options.quote, len(names))
    return Sniffed(
        TextFile(file, codec, dialect, names, min(start, len(head)), count_lines(head[:start])), named, warning
    )


def _head(file: InputFile, codec: str | None) -> bytes:
    """Whole lines from the start: at least two, unless the file has fewer."""
    with decoded(file, codec) as stream:
        head = stream.read(HEAD_BYTES)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DataError(f"{file.name} is UTF-16 text. Save it as UTF-8.")
        if b"\0" in head[:1024]:
            raise DataError(f"{file.name} is neither Parquet nor UTF-8 text. Leave it out of the input, or convert it.")
        if b"\n" not in head and b"\r" in head.rstrip():
            raise DataError(f"{file.name} ends its lines with a carriage return alone. Save it with LF or CRLF.")
        while more := stream.read(len(head)):
            if head.lstrip(b"\r\n").count(b"\n") > 1:
                return head[: head.rindex(b"\n") + 1]
            if len(head := head + more) > MAX_ROW_BYTES:
                raise DataError(f"{file.name} does not seem to be made of lines. Leave it out of the input.")
    return head


def _rows(text: str, separator: str, quote: str) -> Rows:
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, quotechar=quote or None, quoting=quoting)
    rows = []
    try:
        for row in itertools.islice(filter(None, reader), HEAD_ROWS):
            rows.append(row)
    except csv.Error:  # a field longer than the csv module takes
        pass
    return rows


def _separator(text: str, options: ReadOptions) -> str:
    """The one that gives as many fields as there are names; or else the same number, above one, on most rows."""

    def score(separator: str) -> tuple[bool, bool, bool, float]:
        widths = [len(row) for row in _rows(text, separator, options.quote)] or [1]
        usual, times = Counter(widths).most_common(1)[0]
        splits = widths[0] > 1
        return splits and max(widths) == len(options.names or ()), usual > 1, splits, times / len(widths)

    return max((mark for mark in SEPARATORS if mark != options.quote), key=score)


def _has_header(first: Sequence[str], rest: Rows, options: ReadOptions) -> bool | None:
    """None where `names` are given, and nothing in a file of words tells."""
    if options.names and _overlap(first, options.names) * 2 > len(first):
        return True
    nulls = {"", *NUMBER_NULLS, *(options.null_values if isinstance(options.null_values, tuple) else ())}
    if len(first) > 1 and nulls.issuperset(first):
        return False
    numbers = [field for field in first if _NUMBER.fullmatch(field)]
    titles = 0  # words that stand above a column of numbers
    for i, field in enumerate(first):
        if field not in nulls and not _NUMBER.fullmatch(field):
            below = [row[i] for row in rest if i < len(row) and row[i] not in nulls]
            is_hex = options.names and i < len(options.names) and options.dtypes.get(options.names[i]) == "hex"
            titles += bool(below) and not is_hex and all(map(_NUMBER.fullmatch, below))
    if options.names:
        in_doubt = not titles and rest and all(_LABEL.fullmatch(field) for field in first)
        in_doubt = in_doubt and not any(field in row for row in rest for field in first)
        return None if in_doubt else titles > 0 and not numbers
    numbered = titles > 0 and numbers == [str(n) for n in range(len(numbers))]  # as pandas names columns
    return not numbers or titles >= len(numbers) or numbered


def _overlap(header: Sequence[str], names: Sequence[str]) -> int:
    return len({name.casefold() for name in header} & {name.casefold() for name in names})


def _header_names(file: InputFile, header: Sequence[str], options: ReadOptions) -> tuple[tuple[str, ...], str]:
    """The file's column names, and a warning if they are a surprise."""
    if options.names is None:
        names = tuple(name or f"column_{n + 1}" for n, name in enumerate(header))
        if name := repeated(names):
            raise DataError(
                f"The first line of {file.name} has '{name}' twice. If it is a header, rename one or give `names`; "
                "if it is data, give `names` or set `header` to false."
            )
        return names, ""
    if len(header) != len(options.names):
        raise DataError(
            f"The header of {file.name} has {counted(len(header), 'column')} ({abbreviate(header)}), but `names` has "
            f"{len(options.names)} ({abbreviate(options.names)}). Leave `names` out, or name every column."
        )
    given = {name.casefold(): name for name in options.names}
    if _overlap(header, options.names) == len(header):  # the same columns, in the file's own order
        return tuple(given[name.casefold()] for name in header), ""
    if options.header != "infer":
        return options.names, ""
    return options.names, (
        f"Line 1 of {file.name} ({abbreviate(header, 4)}) was taken for a header, and its columns renamed by position. "
        "Set `header` to true to confirm that, or to false if the line is data."
    )
