"""Delimited text and JSON Lines as a source."""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from gpu_etl.core.dotted import top_key
from gpu_etl.core.errors import DataError
from gpu_etl.core.names import MAX_COLUMNS, abbreviate, folded, spellings
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.text_layout import TextFault
from gpu_etl.sources.partition import Partition, ReadType, Restart, Widen
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import SAMPLE_BYTES, Source
from gpu_etl.sources.text.blocks import GUESSES, parse_block
from gpu_etl.sources.text.file import TextFile
from gpu_etl.sources.text.headers import Sniffed
from gpu_etl.sources.text.number_marks import advice_on, stray_word
from gpu_etl.sources.text.partition import HeldText, TextPartition, WholeText
from gpu_etl.sources.text.sniff import sniff
from gpu_etl.storage.files import InputFile

SAMPLE_FILES = 4
MOST_WARNINGS = 3
MAX_PART_SIZE = 1_000_000_000  # with the longest row on top, still within the parser's 31-bit offsets
INFLATION = 4  # about how much compressed text grows


class TextSource(Source):
    """Text files, read as one table. A type that is not declared is guessed, and widens if a pass refutes it."""

    format = "text"
    _expected: object = None
    set_aside: Any = None  # the bad rows, once a pass has found them

    def __init__(self, files: Sequence[InputFile], options: ReadOptions) -> None:
        self.files = files
        self._splittable = True  # until a cut at a newline falls inside a quoted field
        self._open(options)

    def _open(self, options: ReadOptions) -> None:
        """Sniff every file, settle the columns, and guess their types from the first files."""
        self.options = options
        self._given_options = options
        found = [sniffed for file in self.files if (sniffed := sniff(file, options))]
        self.warnings = next((sniffed.warnings for sniffed in found if sniffed.warnings), ())
        self.texts = [sniffed.file for sniffed in found]
        self._header_doubt = _header_doubt(found)
        self._column_doubts = {name: doubt for own in reversed(found) for name, doubt in own.column_doubts.items()}
        if self._header_doubt:
            self.missing_hint = f"{self._header_doubt} `names` gives the columns other names."
        elif found and not found[0].is_named:
            self.missing_hint = (
                f"{self.texts[0].input.name} seems to have no header, so its columns are called "
                f"{abbreviate(self.texts[0].names)}. Name them with the read option `names`, or set `header` to true."
            )
        late_blocks: list[HeldText] = []
        columns = self._json_columns(late_blocks) if any(t.is_json for t in self.texts) else self._header_columns()
        if not columns:
            raise DataError(f"{self.files[0].name} is empty, so its columns are unknown. Name them with `names`.")
        self._spellings = spellings(column.name for column in columns)
        super().__init__(Schema(columns), options.respelt(lambda name: self._spellings.get(folded(name), name)))
        self._own = {column.name for column in columns}
        if options.on_bad_rows == "quarantine":
            self._check_for({name: self.read_type(name) for name in self.options.dtypes})
        for number, text in enumerate(self.texts):
            self._sample(text, guess=number < SAMPLE_FILES)
        for block in late_blocks:
            self._guess(replace(block, file=next(text for text in self.texts if text.input == block.input)))

    def expect_names(self, names: Collection[str]) -> None:
        if self._header_doubt and any(self.spelling(name) in self.texts[0].names for name in names):
            self._header_doubt = None
            self.missing_hint = ""
        elif self._header_doubt and any(re.fullmatch(r"column_\d+", name) for name in names):
            self._open(replace(self._given_options, header=False))

    def _header_columns(self) -> list[ColumnSchema]:
        """Collect the columns of all the headers. A later file's names are respelt as the first file has them."""
        names: dict[str, None] = dict.fromkeys(self.options.names or ())
        for number, text in enumerate(self.texts):
            if not names.keys() >= set(text.names):
                known = spellings(names)
                own = spellings(text.names)
                respelt = (known.get(folded(n), n) if folded(n) in own and n not in names else n for n in text.names)
                self.texts[number] = replace(text, names=tuple(respelt))
                names |= dict.fromkeys(self.texts[number].names)
        return [ColumnSchema(name, GUESSES[0]) for name in names]

    def _json_columns(self, late_blocks: list[HeldText]) -> list[ColumnSchema]:
        """Find the keys in every row; or, with `names`, what those hold in the sample. A missing key gives null.

        Each block past the sample in which a key first has a value is added to `late_blocks`, to guess its type from.
        """
        from gpu_etl.sources.text.json_lines import (
            NESTED,
            column_names,
            may_have_other_keys,
            shapes_in,
            without_excess_fields,
        )

        if other := next((text for text in self.texts if not text.is_json), None):
            raise DataError(f"{other.input.name} is not JSON Lines, as other files are. Name only one kind of file.")
        shapes: dict[str, set[str]] = {}
        oversized_objects: set[str] = set()
        for number, text in enumerate(self.texts):
            for block in self._whole(text, SAMPLE_BYTES).held():
                is_sample = number < SAMPLE_FILES and block.start == text.data_start
                if not is_sample and self.options.names and all(map(shapes.get, self.options.names)):
                    break
                if is_sample or may_have_other_keys(block.data, shapes):
                    found = shapes_in(block.data)
                    if not is_sample and any(own and not shapes.get(name) for name, own in found.items()):
                        late_blocks.append(block)
                    shapes |= {
                        name: own | shapes.get(name, set())
                        for name, own in found.items()
                        if is_sample or not shapes.get(name)
                    }
                if not self.options.names:
                    kept = without_excess_fields(shapes)
                    oversized_objects |= {top_key(name) for name in shapes.keys() - kept.keys()}
                    shapes = kept
                if len(shapes) > MAX_COLUMNS:
                    raise DataError(f"{self.files[0].name} has more than {MAX_COLUMNS:,} keys.")
        names = self.options.names or column_names(shapes)
        self.map_fields = frozenset(name for name in names if top_key(name) in oversized_objects)
        lists = frozenset(name for name in names if "lists" in shapes.get(name, ()))
        self.texts = [replace(text, names=names, lists=lists) for text in self.texts]
        return [
            ColumnSchema(n, NESTED if NESTED in shapes.get(n, ()) else GUESSES[0], is_list=n in lists) for n in names
        ]

    def spelling(self, name: str) -> str:
        return name if name in self.schema else self._spellings.get(folded(name), name)

    def read_type(self, name: str) -> ReadType:
        kind = super().read_type(name)
        return kind._replace(origin="guessed") if kind.origin == "stored" and name in self._own else kind

    def _check_for(self, types: Mapping[str, ReadType]) -> None:
        """Set the types that a row must have if it is not to be set aside."""
        self.texts = [
            replace(text, checked=tuple((name, kind) for name, kind in types.items() if name in text.names))
            for text in self.texts
        ]

    def expecting(self, schema: Schema) -> Self:
        """Give a source that sets rows aside by the fitted types. Without a quarantine, this one serves as it is."""
        is_declared = all(self.spelling(column.name) in self.options.dtypes for column in schema)
        if self.options.on_bad_rows != "quarantine" or is_declared:
            return self
        source = copy.copy(self)
        fitted = {self.spelling(column.name): ReadType(column.dtype, "fitted") for column in schema}
        source._check_for(fitted | {name: self.read_type(name) for name in self.options.dtypes})
        expected = [text.checked for text in source.texts]
        if source._expected == expected:
            return self
        source._expected = expected
        source.partitions = []
        source.partitioned_for = None
        source.set_aside = None
        return source

    def _sample(self, text: TextFile, guess: bool) -> None:
        """Read as far as the first block in which a row has all its fields, and guess types from that block."""
        held = None
        rows = 0
        for held in self._whole(text, SAMPLE_BYTES if guess else SAMPLE_BYTES // 64).held():
            position, data = held.clean()
            try:
                parsed = parse_block(host_engine(), data, text, held.layout({}))
            except TextFault as fault:
                raise held.malformed(fault, position, data) from None
            rows += parsed.rows
            if parsed.short_rows < parsed.rows:
                break
        else:
            if rows:
                raise DataError(
                    f"Every row of {text.input.name} has fewer than the {text.dialect.fields} fields expected "
                    f"({abbreviate(text.names)}), split at {text.dialect.separator!r}. Check `names` and `sep`."
                )
        if guess and held:
            self._guess(held)

    def _guess(self, held: HeldText) -> None:
        """Widen the guessed types until they take this block, and warn of any numbers that this leaves as text."""
        text = held.file
        position, data = held.clean()
        types = {name: self.read_type(name) for name in text.names if name not in self.options.dtypes}
        guessed = {name: kind for name, kind in types.items() if kind.dtype in GUESSES}
        self._widen(held.guessed(held.layout(guessed), position, data))
        words = {name: self.read_type(name) for name in guessed if self.schema[name].dtype == "string"}
        if text.is_json or not words:
            return
        for name, texts in parse_block(host_engine(), data, text, held.layout(words)).frame.items():
            word = None if name in self._column_doubts else stray_word(texts, text.marks)
            if word and name not in self.stray_words and len(self.warnings) < MOST_WARNINGS:
                self.warnings = [
                    *self.warnings,
                    f"Column {name} of {text.input.name} looks like numbers, but is read as text since it holds "
                    f"'{word:.40}'. {advice_on(word)}; or declare the column a string in `dtypes`.",
                ]
            if word:
                self.stray_words = {name: f"'{word:.40}' ({text.input.name})", **self.stray_words}

    def _widen(self, types: dict[str, str]) -> None:
        """Give these columns new types in the schema."""
        self.schema = Schema(replace(column, dtype=types.get(column.name, column.dtype)) for column in self.schema)

    def learn(self, restart: Restart) -> list[str]:
        """Widen the types that were guessed too narrow, or stop cutting files whose quotes hold newlines."""
        if not isinstance(restart, Widen):
            self._splittable = False
            self.partitioned_for = None
            return []
        warnings = [
            f"Column {name} looked like {self.schema[name].dtype}, but holds {evidence}. Starting again with it as "
            f"{dtype}; declare its type in `dtypes` to save that time."
            for name, (dtype, evidence) in restart.columns.items()
            if name in self.schema
        ]
        self._widen({name: dtype for name, (dtype, _) in restart.columns.items()})
        late_words = {name: evidence for name, (dtype, evidence) in restart.columns.items() if dtype == "string"}
        self.stray_words = late_words | dict(self.stray_words)
        return warnings

    def check(self, names: Iterable[str]) -> None:
        """Refuse columns that are ambiguous, that some file lacks, or that are all of an oversized object."""
        wanted = list(names)
        for name in wanted:
            if name in self._column_doubts:
                raise self._column_doubts[name]
        self._refuse_whole_maps(wanted)
        for text in self.texts:
            present = {*text.names, *dict(text.input.labels)}
            for name in wanted:
                if name not in present:
                    holder = next(other for other in self.texts if name in other.names)
                    raise DataError(
                        f"{text.input.name} has no column {name}, which {holder.input.name} has. Its columns are "
                        f"{abbreviate(text.names)}. If it has no header, give `names`."
                    )

    def _refuse_whole_maps(self, wanted: Sequence[str]) -> None:
        """Refuse to read all of an oversized object's columns, since its fields past the limit would be dropped."""
        oversized = {top_key(name) for name in self.map_fields}
        partly_wanted = {top_key(name) for name in self.map_fields.difference(wanted)}
        if wholly_wanted := oversized - partly_wanted:
            key = min(wholly_wanted)
            limit = sum(top_key(name) == key for name in self.map_fields)
            raise DataError(
                f"{abbreviate(file.name for file in self.files)} has more than {limit:,} different keys under `{key}`, "
                "which is too many to make a column of each.\nList the columns to read in the read option `names`."
            )

    def cut(self, part_size: int) -> list[Partition]:
        """Cut plain files into ranges of bytes. A file that has to be read from its start is one partition."""
        if self._header_doubt:
            raise self._header_doubt
        part_size = min(part_size, MAX_PART_SIZE)
        partitions: list[Partition] = []
        for text in self.texts:
            size = text.input.size - text.data_start
            if text.codec or text.recoding.changes_text or not self._splittable:
                partitions.append(self._whole(text, part_size))
                continue
            count = -(-size // part_size)
            for n in range(count):
                start, stop = (text.data_start + size * edge // count for edge in (n, n + 1))
                partitions.append(
                    TextPartition(
                        text, self.options, start, stop, file_index=text.input.index, estimated_bytes=stop - start
                    )
                )
        return partitions

    def stream(self, part_size: int) -> Iterator[Partition]:
        if self._header_doubt:
            raise self._header_doubt
        return (held for text in self.texts for held in self._whole(text, part_size).held())

    def _whole(self, text: TextFile, part_size: int) -> WholeText:
        """Make one partition of a whole file, which is read from its start in blocks of `part_size`."""
        size = text.input.size * (INFLATION if text.codec else 1)
        return WholeText(
            text, self.options, text.data_start, size, part_size, file_index=text.input.index, estimated_bytes=size
        )


def _header_doubt(files: Sequence[Sniffed]) -> DataError | None:
    """Give the first doubt about a header that still stands. A first line that two files share is a header."""
    first_lines = Counter(sniffed.file.names for sniffed in files)
    return next((own.header_doubt for own in files if own.header_doubt and first_lines[own.file.names] == 1), None)
