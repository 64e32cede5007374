"""Telling a text file's encoding, separator, titles, header and decimal mark from its first rows."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.engines.text_layout import Dialect
from gpu_etl.errors import DataError
from gpu_etl.io.files import InputFile, codec_of, decoded
from gpu_etl.io.headers import NUMBER, Rows, header_names, is_header, titles_above
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.recoding import MAX_ROW_BYTES, UNIT_SEPARATOR, UTF8, WINDOWS, Recoding, encoding_of
from gpu_etl.io.text_file import TextFile
from gpu_etl.names import MAX_COLUMNS, abbreviate, counted

SEPARATORS = "\t,;|"
HEAD_BYTES = 1 << 16
HEAD_ROWS = 100
_WITH_COMMA = re.compile(r" *[+-]?\d*,\d+([eE][+-]?\d+)? *")
_LIKE_THOUSANDS = re.compile(r" *[+-]?[1-9]\d{0,2},\d{3} *")
_TOTAL = re.compile(rb"\n\W?(grand )?(totals?|sum)\W[^\n]*\s*\Z", re.IGNORECASE)
_JSON = re.compile(r'\s*\{\s*("(\\.|[^"\\])*"\s*:|\}\s*$)', re.MULTILINE)


class Sniffed(NamedTuple):
    file: TextFile
    named: bool  # false where the names are made up
    warnings: Sequence[str] = ()


def sniff(file: InputFile, options: ReadOptions, learnt: str | None = None) -> Sniffed | None:
    """None for a file with no rows and no header. `learnt` is an encoding that a later part of the file has shown."""
    codec, warnings = codec_of(file), []
    recoding = _recoding(file, codec, options.encoding, learnt)
    if recoding.encoding == WINDOWS and not recoding.is_certain:
        warnings.append(
            f"{file.name} is not UTF-8, and is read as Windows-1252. Set `encoding` to confirm or change that."
        )
    head, start, is_whole = _head(file, codec, recoding, options.skip_rows or 0)
    if not (text := head[start:].decode(errors="replace")).strip():
        return None
    if options.format == "jsonl" or (not (options.format or options.sep) and _JSON.match(text)):
        dialect = Dialect(UNIT_SEPARATOR, "", 2)
        return Sniffed(
            TextFile(file, codec, dialect, (), start, count_lines(head[:start]), recoding, is_json=True), True
        )
    if not (options.format or options.sep) and re.match(r'\s*\[\s*\{\s*"', text):
        raise DataError(f"{file.name} is one JSON array. Write it as JSON Lines, with an object on each line.")
    hint = re.match(r'"?sep=(.)"?\r?\n', text)  # for Excel
    skipped, text = (options.skip_rows or 0) + bool(hint), text[hint.end() :] if hint else text
    separator = options.sep or (hint[1] if hint else "\t" if options.format == "tsv" else _separator(text, options))
    quote = "" if separator == "::" and not _is_quoted(text, options.quote) else options.quote
    is_spaced = _is_spaced(text, separator, quote) if options.skip_spaces is None else options.skip_spaces
    if is_spaced or len(separator.encode()) > 1:
        recoding = replace(recoding, separator=separator, is_spaced=is_spaced, quote=quote)
        separator = UNIT_SEPARATOR if len(separator.encode()) > 1 else separator
    head, start, _ = _head(file, codec, recoding, skipped) if recoding.separator or hint else (head, start, is_whole)

    lines = _rows(head[start:].decode(errors="replace"), separator, quote)
    places = [n for n, row in enumerate(lines) if len(row) == 2 or any(field.strip() for field in row)]
    if not (rows := [lines[place] for place in places]):
        if len(lines) > head.count(b"\n", start) // 2:
            return None
        raise DataError(
            f"Cannot make out the first row of {file.name}. If quotes mean nothing there, set `quote` to null."
        )
    if titles := 0 if options.skip_rows is not None or options.header is False else titles_above(rows, options):
        warnings.append(
            f"{counted(places[titles], 'line')} above the header of {file.name} "
            f"({separator.join(filter(None, rows[0]))!r:.60}) went unread. Set `skip_rows` to confirm or change that."
        )
    first, rest = [name.strip() for name in rows[titles]], rows[titles + 1 :]
    has_header = is_header(first, rest, options) if options.header == "infer" else bool(options.header)
    if has_header is None:
        warnings.append(
            f"Line {skipped + 1} of {file.name} ({abbreviate(first, 4)}) was taken for data, but may be a header. "
            "Set `header` to false to confirm that, or to true."
        )
    data = rest if has_header else rows
    names, width = options.names, max(map(len, data), default=len(first))
    ends_empty = all(len(row) == width > 1 and not row[-1].strip() for row in data)
    if has_header:
        start += scan_rows(head[start:] + b"\n", Dialect(separator, quote, 1), places[titles] + 1)[1]
        header = first[:-1] if ends_empty and len(first) > 1 and not first[-1] else first
        names, warning = header_names(file, header, options)
        warnings += [warning] if warning else []
    named = names is not None
    names = names or tuple(f"column_{n + 1}" for n in range(width))
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{file.name} has more than {MAX_COLUMNS:,} columns. Check `sep`, and its line ends.")
    has_spare = ends_empty and width == len(names) + 1
    dialect = Dialect(separator, quote, len(names) + has_spare, options.keep_empty_rows)
    decimal = options.decimal or _decimal_mark(file, names, data, separator, warnings)
    if is_whole and _TOTAL.search(head) and len(data) > 2 and all(NUMBER.fullmatch(row[0]) for row in data[:-1]):
        warnings.append(
            f"The last row of {file.name} looks like a total, and is read as data. If it is one, remove it."
        )
    start = min(start, len(head))
    return Sniffed(
        TextFile(file, codec, dialect, names, start, count_lines(head[:start]), recoding, decimal), named, warnings
    )


def _recoding(file: InputFile, codec: str | None, given: str | None, learnt: str | None) -> Recoding:
    with decoded(file, codec) as stream:
        raw = stream.read(HEAD_BYTES)
    encoding, is_certain = (given, True) if given else (learnt, learnt == UTF8) if learnt else encoding_of(raw)
    text = raw.decode(encoding, "replace")
    if "\0" in text.lstrip()[:1024].partition("\n")[0] or text.count("\0") > 8 + len(text) / 50:
        raise DataError(
            f"{file.name} is neither a table format that gpu-etl reads nor text. Leave it out, or convert it."
        )
    return Recoding(encoding, is_certain, text.rstrip().count("\r") > 2 * text.count("\n"))


def _head(file: InputFile, codec: str | None, recoding: Recoding, skipped: int) -> tuple[bytes, int, bool]:
    """Whole lines from the start, where the first that counts begins, and whether they are the whole file."""
    with decoded(file, codec) as raw:
        stream = recoding.stream(file, raw)
        head = stream.read(HEAD_BYTES)
        while more := stream.read(len(head)):
            if head.lstrip(b"\r\n").count(b"\n") > 1 + skipped:
                head = head[: head.rindex(b"\n") + 1]
                break
            if len(head := head + more) > MAX_ROW_BYTES:
                raise DataError(f"{file.name} does not seem to be made of lines. Leave it out of the input.")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    for _ in range(min(skipped, len(head))):
        start = head.find(b"\n", start) + 1 or len(head)
    return head, start, not more


def _rows(text: str, separator: str, quote: str) -> list[list[str]]:
    """Blank ones too."""
    text, separator = (text.replace(separator, UNIT_SEPARATOR), UNIT_SEPARATOR) if separator[1:] else (text, separator)
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    lines = io.StringIO(re.sub("\r(?!\n)", " ", text), newline="")
    rows, filled = [], 0
    try:
        for row in csv.reader(lines, delimiter=separator, quotechar=quote or None, quoting=quoting):
            rows.append(row)
            if (filled := filled + bool(row)) == HEAD_ROWS:
                break
    except csv.Error:  # a field longer than the csv module takes
        pass
    return rows


def _separator(text: str, options: ReadOptions) -> str:
    """The one that gives as many fields as there are names; or else the same number, above one, on most rows."""

    def score(separator: str) -> tuple[bool, bool, bool, float, bool]:
        rows = list(filter(None, _rows(text, separator, options.quote if len(separator) == 1 else "")))
        widths = [len(row) for row in rows] or [1]
        usual, times = Counter(widths).most_common(1)[0]
        if separator == "::" and times < 0.9 * len(widths):
            return False, False, False, 0, False
        splits = widths[0] > 1 or (usual > 1 and times > 2 and usual == widths[min(len(widths) - 1, 10)])
        with_commas = [field for row in rows for field in row if "," in field]
        leaves_decimals = bool(with_commas) and all(map(_WITH_COMMA.fullmatch, with_commas))
        is_named = splits and len(options.names or ()) in (max(widths), usual)
        return is_named, usual > 1, splits, times / len(widths), leaves_decimals

    return max((mark for mark in (*SEPARATORS, "::") if mark != options.quote), key=score)


def _is_quoted(text: str, quote: str) -> bool:
    """MovieLens has titles that only start with a quote."""
    fields = [field for line in text.splitlines()[:HEAD_ROWS] for field in line.split("::") if field.startswith(quote)]
    return bool(quote and fields) and all(len(field) > 1 and field.endswith(quote) for field in fields)


def _is_spaced(text: str, separator: str, quote: str) -> bool:
    """Whether every field after a separator starts with a space, but for empty and quoted ones."""
    bare = re.sub(f"{re.escape(quote)}[^{re.escape(quote)}]*{re.escape(quote)}", "", text) if quote else text
    lines = itertools.islice(bare.splitlines(), HEAD_ROWS)
    fields = [field for line in lines for field in line.split(separator)[1:] if field]
    return separator != " " and len(fields) > 1 and all(field[0] == " " for field in fields)


def _decimal_mark(file: InputFile, names: Sequence[str], rows: Rows, separator: str, warnings: list[str]) -> str:
    """Both, where the rows do not tell and the separator is the one that goes with decimal commas."""
    may_mix = separator == ";"  # there a point beside commas marks thousands
    columns = {name: [row[n] for row in rows if n < len(row) and row[n].strip()] for n, name in enumerate(names)}
    commas = {
        name: [field for field in fields if "," in field]
        for name, fields in columns.items()
        if all(
            _WITH_COMMA.fullmatch(field) or ((may_mix or "." not in field) and NUMBER.fullmatch(field))
            for field in fields
        )
    }
    if not (examples := [(name, field) for name, fields in commas.items() for field in fields]):
        return ".," if separator == ";" else "."
    if clear := [pair for pair in examples if not _LIKE_THOUSANDS.fullmatch(pair[1])]:
        if separator != ";":
            warnings.append(
                f"{file.name} is read with decimal commas, since {clear[0][0]} holds '{clear[0][1]}'. Set `decimal` to "
                "',' to confirm that, or to '.' if such values are text."
            )
        return ","
    warnings.append(
        f"Column {examples[0][0]} of {file.name} holds '{examples[0][1]}', whose comma may mark decimals or thousands, "
        "so it is read as text. Set `decimal` to ',' for decimals, or save the file without thousands marks."
    )
    return "."
