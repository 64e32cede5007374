"""A source: rows with one schema, cut into partitions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

from gpu_etl.errors import OptionError
from gpu_etl.io.files import InputFile
from gpu_etl.io.folder_columns import folder_columns
from gpu_etl.io.partition import Partition, ReadType, Restart
from gpu_etl.io.read_options import ReadOptions
from gpu_etl.names import suggest
from gpu_etl.schema import ColumnSchema, Schema, described

SAMPLE_BYTES = 1 << 20


class Source(ABC):
    format: str
    files: Sequence[InputFile] = ()
    warnings: Sequence[str] = ()  # about how it was opened
    missing_hint = ""  # what to say, in place of a suggestion, about a column that is not there

    def __init__(self, found: Schema, options: ReadOptions) -> None:
        self.options = options
        found = Schema([*found, *(column for column in folder_columns(self.files) if column.name not in found)])
        for option in ("dtypes", "null_values"):
            for name in named if isinstance(named := getattr(options, option), dict) else ():
                if name not in found:
                    hint = self.missing_hint or suggest(name, found.column_names)
                    raise OptionError(f"{option} names '{name}', which is not a column. {hint}", (option, name))
        self.schema = Schema(replace(column, dtype=options.dtypes.get(column.name, column.dtype)) for column in found)
        # The partitions last cut, with the row counts that passes have found, and the settings that they suit.
        self.partitions: list[Partition] = []
        self.partitioned_for: object = None
        self.part_size = 0

    def spelling(self, name: str) -> str:
        """The column that a workflow means by this name."""
        return name

    def expecting(self, schema: Schema) -> Self:
        """If bad rows are set aside: the same files, with the rows that do not have these types among the bad."""
        return self

    def describe(self, columns: Mapping[str, ColumnSchema]) -> None:
        self.schema = Schema(described(self.schema, columns))

    def read_type(self, name: str) -> ReadType:
        return ReadType(self.schema[name].dtype, "declared" if name in self.options.dtypes else "stored")

    @abstractmethod
    def cut(self, part_size: int) -> list[Partition]: ...

    @abstractmethod
    def check(self, names: Iterable[str]) -> None:
        """Refuse columns that cannot be read from every file."""

    def stream(self, part_size: int) -> Iterator[Partition]:
        """Partitions to read one after another in this process, with no scratch space."""
        return iter(self.cut(part_size))

    def sample(self) -> Partition | None:
        """The first rows."""
        return next(self.stream(SAMPLE_BYTES), None)

    def learn(self, restart: Restart) -> list[str]:
        """Take in what a task found, and return the warnings that it deserves."""
        raise restart
