"""Warnings of text columns that were probably meant as numbers."""

import re
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.text_layout import NUMBER_NULLS

_PLAIN = r"^ *[+-]?(\d+(MARK\d*)?([eE][+-]?\d+)?|MARK\d+|(?i:inf|infinity|nan)) *$"
_DRESSED = "^ *[-(\u2212]?[$€£¥]? ?\\d+([,.' \xa0\u202f]\\d{3})*([.,]\\d+)? ?[$€£¥%]?[-)]? *$"
_ID = r"^[0-9A-Za-z]*\d[0-9A-Za-z]*$"


def numbers_read_as_text(file: str, sample: Mapping[str, pa.Array], decimal: str) -> Iterator[str]:
    """Amounts with signs or marks, and numbers with a few words among them; but not ids, such as hex."""
    for name, column in sample.items():
        values = column.drop_null()
        values = values.filter(pc.invert(pc.is_in(values, pa.array(NUMBER_NULLS, values.type))))
        odd = values.filter(pc.invert(pc.match_substring_regex(values, _PLAIN.replace("MARK", f"[{decimal}]"))))
        if not len(odd) or not (
            len(odd) * 4 <= len(values) or pc.all(pc.match_substring_regex(values, _DRESSED)).as_py()
        ):
            continue
        if (word := odd[0].as_py()) == name:
            yield f"The header of {file} comes again among its rows, so {name} is read as text. Remove those lines."
        elif not pc.any(pc.match_substring_regex(odd, _ID)).as_py():
            option = (
                "set `skip_rows` if it is in the header" if word == values[0].as_py() else "list it in `null_values`"
            )
            fix = (
                "Set `decimal`, save it without thousands marks"
                if re.search(r"\d[,.]\d", word)
                else f"Correct it, {option}"
            )
            yield (
                f"Column {name} of {file} looks like numbers, but is read as text since it holds '{word:.40}'. "
                f"{fix}, or declare the column's type in `dtypes`."
            )
