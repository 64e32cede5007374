"""Delimited text files as a source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpu_etl.engines import host_engine
from gpu_etl.engines.text_layout import TextFault
from gpu_etl.errors import DataError
from gpu_etl.io.files import InputFile
from gpu_etl.io.partition import Partition, ReadType, Restart
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.io.sniff import sniff
from gpu_etl.io.source import Source
from gpu_etl.io.text_file import TextFile
from gpu_etl.io.text_partition import GUESSES, HeldText, TextPartition, WholeText, Widen, guess_types
from gpu_etl.names import abbreviate
from gpu_etl.schema import ColumnSchema, Schema

SAMPLE_BYTES = 1 << 20
SAMPLE_FILES = 4
MAX_PART_SIZE = 1_000_000_000  # with the longest row on top, still within the parser's 31-bit offsets
INFLATION = 4  # about how much compressed text grows


class TextSource(Source):
    format = "text"

    def __init__(self, files: Sequence[InputFile], options: ReadOptions) -> None:
        self.files = files
        found = [sniffed for file in files if (sniffed := sniff(file, options))]
        self.warnings = [sniffed.warning for sniffed in found if sniffed.warning][:1]
        self.texts = [sniffed.file for sniffed in found]
        if found and not found[0].named:
            self.missing_hint = (
                f"{self.texts[0].input.name} seems to have no header, so its columns are called "
                f"{abbreviate(self.texts[0].names)}. Name them with the read option `names`, or set `header` to true."
            )
        names = dict.fromkeys(options.names or (name for text in self.texts for name in text.names))
        if not names:
            raise DataError(f"{files[0].name} is empty, so its columns are unknown. Name them with `names`.")
        super().__init__(Schema(ColumnSchema(name, GUESSES[0]) for name in names), options)
        self._splittable = True
        for number, text in enumerate(self.texts):
            self._sample(text, guess=number < SAMPLE_FILES)

    def read_type(self, name: str) -> ReadType:
        return ReadType(self.schema[name].dtype, "declared" if name in self.options.dtypes else "guessed")

    def _sample(self, text: TextFile, guess: bool) -> None:
        """Guess types from the first block, and read on only as far as the first row that has all its fields."""
        held = None
        for held in self._whole(text, SAMPLE_BYTES if guess else SAMPLE_BYTES // 64).held():
            if self._has_full_row(held):
                break
        else:
            if held and held.first_row is not None and held.first_row + (held.rows or 0):
                raise DataError(
                    f"Every row of {text.input.name} has fewer than the {text.dialect.fields} fields expected "
                    f"({abbreviate(text.names)}), split at {text.dialect.separator!r}. Check `names` and `sep`."
                )
        if guess and held:
            guessed = {name: self.read_type(name) for name in text.names if name not in self.options.dtypes}
            self._widen(guess_types(held.data, held.layout(guessed)))

    @staticmethod
    def _has_full_row(held: HeldText) -> bool:
        try:
            parsed = host_engine().parse_text(held.data, held.layout({}))
        except TextFault as fault:
            raise held.malformed(fault, *held.load()) from None
        return parsed.short_rows < parsed.rows

    def _widen(self, types: dict[str, str]) -> None:
        self.schema = Schema(replace(column, dtype=types.get(column.name, column.dtype)) for column in self.schema)

    def learn(self, restart: Restart) -> list[str]:
        if not isinstance(restart, Widen):
            self._splittable, self.partitioned_for = False, None
            return []
        warnings = [
            f"Column {name} looked like {self.schema[name].dtype}, but holds {evidence}. Starting again with it as "
            f"{dtype}; declare its type in `dtypes` to save that time."
            for name, (dtype, evidence) in restart.columns.items()
            if name in self.schema
        ]
        self._widen({name: dtype for name, (dtype, _) in restart.columns.items()})
        return warnings

    def check(self, names: Iterable[str]) -> None:
        wanted = list(names)
        for text in self.texts:
            present = set(text.names)
            for name in wanted:
                if name not in present:
                    holder = next(other for other in self.texts if name in other.names)
                    raise DataError(
                        f"{text.input.name} has no column {name}, which {holder.input.name} has. Its columns are "
                        f"{abbreviate(text.names)}. If it has no header, give `names`."
                    )

    def cut(self, part_size: int) -> list[Partition]:
        part_size = min(part_size, MAX_PART_SIZE)
        partitions: list[Partition] = []
        for text in self.texts:
            size = text.input.size - text.data_start
            if text.codec or not self._splittable:
                partitions.append(self._whole(text, part_size))
                continue
            count = -(-size // part_size)
            for n in range(count):
                start, stop = (text.data_start + size * edge // count for edge in (n, n + 1))
                partitions.append(
                    TextPartition(text, self.options, start, stop, file_index=text.input.index, weight=stop - start)
                )
        return partitions

    def stream(self, part_size: int) -> Iterator[Partition]:
        return (held for text in self.texts for held in self._whole(text, part_size).held())

    def _whole(self, text: TextFile, part_size: int) -> WholeText:
        size = text.input.size * (INFLATION if text.codec else 1)
        return WholeText(text, self.options, text.data_start, size, part_size, file_index=text.input.index, weight=size)
