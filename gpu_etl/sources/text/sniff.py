"""Working out how to read a text file, from its first rows.

This file finds its format. `separators.py` finds how its fields are split, and `headers.py` its titles and header.

A guess is made only where the rows bear it out. Anything else is `ambiguous`, and names the option that settles it.
"""

import codecs
import re
from dataclasses import replace

from gpu_etl.core.errors import DataError
from gpu_etl.engines.cpu.text import count_lines
from gpu_etl.engines.text_layout import Dialect
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.text.compression import codec_of, inflated
from gpu_etl.sources.text.file import TextFile
from gpu_etl.sources.text.headers import Head, Sniffed, find_columns
from gpu_etl.sources.text.recoding import MAX_ROW_BYTES, UNIT_SEPARATOR, Recoding, encoding_of
from gpu_etl.sources.text.separators import detect_field_syntax, find_leading_comments
from gpu_etl.storage.files import InputFile

HEAD_BYTES = 1 << 16

_JSON = re.compile(r'\s*\{\s*("(\\.|[^"\\])*"\s*:|\}\s*$)', re.MULTILINE)
_NOT_TABLES = {
    r'\s*\[\s*\{\s*"': "one JSON array. Write it as JSON Lines, with an object on each line",
    r"\s*\[?\{\s*u?'[^']*'\s*:": "not JSON, but Python's dictionaries. Write each line with json.dumps",
    r"(\s*[\[(][^])\n]*,[^])\n]*[])],?\r?\n){2}": "a list on each line, and no table. Save it as CSV or JSON Lines",
    r"(?i)\s*<(\?xml|!doctype|html)": "XML or a web page, and no table. Download or export the data itself",
}


def sniff(file: InputFile, options: ReadOptions) -> Sniffed | None:
    """Work out how to read a file. Gives None if it has neither rows nor a header."""
    codec = codec_of(file)
    recoding = _decoding_of(file, codec, options)
    skipped = options.skip_rows or 0
    if options.ragged:
        names = tuple(options.names or ())
        recoding = replace(recoding, separator=str(options.sep), comment=options.comment or "", ragged_names=names)
        skipped += options.header is True
    head = _read_head(file, codec, recoding, skipped)
    text = head.text
    if not text.strip():
        return None
    is_open = not (options.format or options.sep)
    if options.ragged or options.format == "jsonl" or (is_open and _JSON.match(text)):
        dialect = Dialect(UNIT_SEPARATOR, "", 2)
        lines = count_lines(head.data[: head.start])
        return Sniffed(TextFile(file, codec, dialect, (), head.start, lines, recoding, is_json=True))
    for pattern, what in _NOT_TABLES.items():
        if is_open and re.match(pattern, text):
            raise DataError(f"{file.name} is {what}.")

    if hint := re.match(r'"?sep=(.)"?\r?\n', text):  # for Excel
        skipped += 1
        text = text[hint.end() :]
    separator = options.sep
    if not separator and hint:
        separator = hint[1]
    elif not separator and options.format == "tsv":
        separator = "\t"
    comments = (
        "" if options.comment or options.skip_rows is not None else find_leading_comments(text, separator, options)
    )
    skipped += comments.count("\n")
    text = text[len(comments) :]
    written = detect_field_syntax(file, text, separator, comments[:1], options)
    if written.is_spaced or written.escape or written.comment or written.plain_separator != written.separator:
        recoding = replace(
            written,
            encoding=recoding.encoding,
            has_lone_returns=recoding.has_lone_returns,
            footer_lines=recoding.footer_lines,
        )
    head = _read_head(file, codec, recoding, skipped)
    unnamed = TextFile(file, codec, Dialect(written.plain_separator, written.quote, 1), (), 0, 0, recoding)
    return find_columns(unnamed, head, options)


def _decoding_of(file: InputFile, codec: str | None, options: ReadOptions) -> Recoding:
    """Give a file's marked or given encoding, and its line ends. It refuses a file that is not text."""
    with inflated(file, codec) as stream:
        raw = stream.read(HEAD_BYTES)
    encoding = encoding_of(raw, options.encoding)
    text = raw.decode(encoding, "replace")
    if "\0" in text.lstrip()[:1024].partition("\n")[0] or text.count("\0") > 8 + len(text) / 50:
        raise DataError(
            f"{file.name} is neither a table format that gpu-etl reads nor {encoding} text (line 1). "
            "Set `encoding`, such as to utf-16-le, or leave the file out."
        )
    has_lone_returns = text.rstrip().count("\r") > 2 * text.count("\n")
    return Recoding(encoding, has_lone_returns, footer_lines=options.skip_footer or 0)


def _read_head(file: InputFile, codec: str | None, recoding: Recoding, skipped: int) -> Head:
    """Read the first lines of a file, with at least two after the `skipped` ones if it has so many."""
    with inflated(file, codec) as raw:
        stream = recoding.stream(file, raw)
        head = stream.read(HEAD_BYTES)
        while more := stream.read(len(head)):
            if head.lstrip(b"\r\n").count(b"\n") > 1 + skipped:
                head = head[: head.rindex(b"\n") + 1]
                break
            head += more
            if len(head) > MAX_ROW_BYTES:
                raise DataError(f"{file.name} does not seem to be made of lines. Leave it out of the input.")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    for _ in range(min(skipped, len(head))):
        start = head.find(b"\n", start) + 1 or len(head)
    return Head(head, start)
