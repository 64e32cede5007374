"""Keys in text that were guessed to be floats, and whether that guess merges any, as it would 1.1 and 1.10.

If one way to print a float gives every spelling in a column, no two spellings have one value. That takes no memory to
check. Whole numbers are left out of it, since 7 and 7.0 are one id to pandas and to the people who use it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import elements
from gpu_etl.sources.partition import Partition, ReadType, Widen
from gpu_etl.sources.text.number_marks import PLAIN

GUESSED_FLOAT = ReadType("float64", "guessed")

_AS_TEXT = ReadType("string", "guessed")
_WHOLE = r"^-?\d{1,15}(\.0*)?$"
_FORMATS = frozenset(["", ".15g", ".17g", *(f".{digits}{form}" for digits in range(21) for form in "fe")])


class Spellings(NamedTuple):
    """The formats that print all the numbers seen, and the first and the latest number that ruled some out."""

    formats: frozenset[str] = _FORMATS
    examples: tuple[str, ...] = ()

    def merged(self, other: "Spellings") -> "Spellings":
        """Keep the formats that suit both sets of numbers."""
        if self.formats <= other.formats:
            return self
        examples = (*self.examples, *other.examples)
        return Spellings(self.formats & other.formats, (examples[0], *examples[1:][-1:]))


def spellings_in(partitions: Iterable[Partition], names: Iterable[str]) -> dict[str, Spellings]:
    """Read these columns as text, and find which float formats print all the values of each."""
    found = dict.fromkeys(names, Spellings())
    for partition in partitions:
        for frame, _ in partition.batches(host_engine(), dict.fromkeys(found, _AS_TEXT), Diagnostics()):
            found = {name: _rule_out_formats(known, elements(frame[name])) for name, known in found.items()}
    return found


def _rule_out_formats(known: Spellings, texts: pa.Array) -> Spellings:
    """Rule out the formats that do not print every fraction among these texts."""
    distinct = pc.replace_substring(pc.utf8_trim_whitespace(pc.unique(texts).drop_null()), ",", ".")
    is_number = pc.match_substring_regex(distinct, PLAIN.pattern)
    is_fraction = pc.and_not(is_number, pc.match_substring_regex(distinct, _WHOLE))
    for text in distinct.filter(is_fraction).to_pylist():
        number = float(text)
        spelling = text.lower()
        formats = frozenset(own for own in known.formats if format(number, own) == spelling)
        known = known.merged(Spellings(formats, (text,)))
    return known


def refuse_merging(found: dict[str, Spellings]) -> None:
    """Raise Widen for the columns that have to be text to keep their keys apart."""
    evidence = {name: " beside ".join(map(repr, own.examples)) for name, own in found.items() if not own.formats}
    if evidence:
        raise Widen({name: ("string", f"keys such as {examples}") for name, examples in evidence.items()})
