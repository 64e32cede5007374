"""Telling how a text file's fields are separated, quoted and escaped, and which comments lie above them."""

import csv
import io
import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from gpu_etl.sources.read_options import INFER, ReadOptions
from gpu_etl.sources.text.ambiguity import ambiguous
from gpu_etl.sources.text.headers import HEAD_ROWS, has_digit, is_header
from gpu_etl.sources.text.recoding import UNIT_SEPARATOR, WHITESPACE, Recoding
from gpu_etl.sources.text.row_checks import NUMBER, split_rows
from gpu_etl.storage.files import InputFile

SEPARATORS = "\t", ",", ";", "|", "::"

# As SNAP, KONECT and NumPy put them above their rows. A row may also start with #, as a colour or a hashtag does.
_COMMENTS = r"(?:(?:#[ #\t][^\n]*|#[^\n\t,;|]*|%[ %][^\n]*|%\r?)\n)+"
_DECIMAL_COMMA = re.compile(r" *[+-]?\d*,\d+([eE][+-]?\d+)? *")
_NUMBERS_BETWEEN_COLONS = re.compile(r"[\d.]+(:[\d.]+)+")
_CLOCK = re.compile(r"\d\d?(:[0-5]\d)+(\.\d+)?")


def find_leading_comments(text: str, separator: str | None, options: ReadOptions) -> str:
    """Give the comment lines above the table. The last is left out if it is the header, as in `# from<tab>to`."""
    found = re.match(_COMMENTS, text)
    if not found or not (body := text[found.end() :]).strip():
        return ""
    if re.search(r"(?m)^#\w", found[0]) and not re.search(r"[\t,;|]|\d \d", body.lstrip().partition("\n")[0]):
        return ""  # one column of hashtags
    *above, last = found[0].splitlines(keepends=True)
    separator = separator or _likeliest_separator(body, options)
    if separator == WHITESPACE:
        return found[0]
    candidate, *rows = list(filter(None, split_rows(last + body, separator, options.quote_mark, HEAD_ROWS))) or [[]]
    is_in_table = bool(rows) and len(candidate) == len(rows[0]) > 1 and not is_header(rows[0], rows[1:], options)
    return "".join(above) if is_in_table else found[0]


def detect_field_syntax(
    file: InputFile, text: str, separator: str | None, comment: str, options: ReadOptions
) -> Recoding:
    """Work out how fields are separated, quoted and escaped. `comment` starts the comments that were above the text."""
    if options.comment:
        text = re.sub(f"(?m)^[ \t]*{re.escape(options.comment)}.*\n", "", text)
    if not separator:
        separator = _likeliest_separator(text, options)
        if len(max(split_rows(text, separator, options.quote_mark, 3), key=len, default=[])) < 2:
            separator = WHITESPACE if _has_spaced_fields(file, text, options) else separator
    quote = options.quote_mark
    if separator == "::" and options.quote == INFER and not _is_quoted(text, quote):
        quote = ""
    is_spaced = _is_spaced(text, separator, quote) if options.skip_spaces is None else options.skip_spaces
    comment = options.comment or (comment if separator == WHITESPACE else "")
    written = Recoding(separator=separator, is_spaced=is_spaced, quote=quote, comment=comment)
    return replace(written, escape=options.escape or _needed_escape(text, written))


def _likeliest_separator(text: str, options: ReadOptions) -> str:
    """Choose the one that gives as many fields as there are names; or else the same number, above one, on most rows."""

    def score(separator: str) -> tuple[bool, bool, bool, float, bool]:
        quote = options.quote_mark if len(separator) == 1 else ""
        rows = list(filter(None, split_rows(text, separator, quote, HEAD_ROWS)))
        widths = [len(row) for row in rows] or [1]
        usual, times = Counter(widths).most_common(1)[0]
        if separator == "::" and times < 0.9 * len(widths):
            return False, False, False, 0, False
        splits = widths[0] > 1 or (usual > 1 and times > 2 and usual == widths[min(len(widths) - 1, 10)])
        with_commas = [field for row in rows for field in row if "," in field]
        leaves_decimals = bool(with_commas) and all(map(_DECIMAL_COMMA.fullmatch, with_commas))
        is_named = splits and len(options.names or ()) in (max(widths), usual)
        return is_named, usual > 1, splits, times / len(widths), leaves_decimals

    return max((mark for mark in SEPARATORS if mark != options.quote_mark), key=score)


def _has_spaced_fields(file: InputFile, text: str, options: ReadOptions) -> bool:
    """Tell fields between spaces from one column, in text that no usual separator splits. Raises if it is neither."""
    plain = Recoding(separator=WHITESPACE, quote=options.quote_mark, comment=options.comment or "").rewritten(text)[0]
    rows = list(filter(None, split_rows(plain, UNIT_SEPARATOR, options.quote_mark, HEAD_ROWS)))
    widths = {len(row) for row in rows}
    if options.names:
        return len(options.names) > 1 and len(options.names) in widths
    if not rows:
        return False
    body = rows[1:] or rows
    are_times = all(re.fullmatch(r"\d+[-/.]\d+[-/.]\d+ \d+:\S+( \S+)?", " ".join(row)) for row in body)
    is_table = len(widths) == 1 and len(rows[0]) > 1 and not are_times
    if is_table and any(all(map(has_digit, column)) for column in zip(*body, strict=True)):
        return True

    lines = list(filter(None, text.splitlines()[:HEAD_ROWS]))
    are_words = is_table and len(rows) > 2 and len(rows[0]) > 2 and all(word.islower() for row in body for word in row)
    are_numbers = len(widths) > 1 and all(NUMBER.fullmatch(word) for row in rows for word in row)
    # The rows are alike, but for the first: it has their number, or it names a time that takes two fields.
    is_below_other = len({len(row) for row in body}) == 1 and 1 < len(rows[0]) != len(body[0]) > 1
    are_numbers |= is_below_other and any(all(map(NUMBER.fullmatch, column)) for column in zip(*body, strict=True))
    marks = [mark for mark in "^~\x01\x1f" if len({line.count(mark) for line in lines}) == 1 and mark in lines[0]]
    if all(_NUMBERS_BETWEEN_COLONS.fullmatch(line) for line in lines) and not all(map(_CLOCK.fullmatch, lines)):
        marks.append(":")
    if are_words or are_numbers or marks:
        raise ambiguous(
            f"{file.name} has no usual separator, but its lines seem to have fields in them ({lines[0]!r:.60}).",
            f"`sep` to {marks[0]!r} to split them" if marks else "`sep` to whitespace to split them",
            "`sep` to tab to keep each line as one value",
        )
    return False


def _is_quoted(text: str, quote: str) -> bool:
    """Tell whether fields between "::" are quoted. MovieLens has titles that only start with a quote."""
    fields = [field for line in text.splitlines()[:HEAD_ROWS] for field in line.split("::") if field.startswith(quote)]
    return bool(fields) and all(len(field) > 1 and field.endswith(quote) for field in fields)


def _is_spaced(text: str, separator: str, quote: str) -> bool:
    """Tell whether every field after a separator starts with a space, but for empty and quoted ones."""
    bare = re.sub(f"{re.escape(quote)}[^{re.escape(quote)}]*{re.escape(quote)}", "", text) if quote else text
    lines = itertools.islice(bare.splitlines(), HEAD_ROWS)
    fields = [field for line in lines for field in line.split(separator)[1:] if field]
    return separator not in (" ", WHITESPACE) and len(fields) > 1 and all(field[0] == " " for field in fields)


def _needed_escape(text: str, written: Recoding) -> str:
    """Give the backslash if the quotes make sense only when it escapes them."""

    def is_well_quoted(escape: str) -> bool:
        plain = replace(written, escape=escape).rewritten(text)[0]
        marks: dict[str, Any] = {"delimiter": written.plain_separator, "quotechar": written.quote}
        try:
            return bool(list(csv.reader(io.StringIO(plain, newline=""), strict=True, **marks)))
        except csv.Error:
            return False

    is_needed = written.quote and f"\\{written.quote}" in text and not is_well_quoted("") and is_well_quoted("\\")
    return "\\" if is_needed else ""
