"""What a trainer's format is: its options, the columns that it takes, and where their rows go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar, NamedTuple

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import Schema
from gpu_etl.core.validation import Options
from gpu_etl.exports.columns import Field
from gpu_etl.exports.rows import Rows
from gpu_etl.ops.base import Operator
from gpu_etl.plan.columns import Columns
from gpu_etl.plan.physical import RowGrouping
from gpu_etl.storage.location import Location

TRAIN, VALID, TEST = "train", "valid", "test"
Document = Mapping[str, Any]


class Written(NamedTuple):
    """The splits, as the Parquet parts that every export starts from."""

    splits: Mapping[str, Rows]  # by TRAIN, VALID and TEST
    fields: Sequence[Field]
    schema: Schema
    columns: Columns  # the workflow's
    out: Location

    def names(self, role: str) -> list[str]:
        """Name the columns that have this role."""
        return [item.name for item in self.fields if item.role == role]

    def table_sizes(self, role: str) -> list[int]:
        """List the table sizes of the columns that have this role."""
        return [self.schema[name].table_size or 0 for name in self.names(role)]


@dataclass
class Layout:
    """An export's files, by their paths in its folder."""

    parts: dict[str, Location] = field(default_factory=dict)  # Parquet parts that go in as they are
    texts: dict[str, str] = field(default_factory=dict)
    built: dict[str, Callable[[BinaryIO], None]] = field(default_factory=dict)  # a task writes each
    # For `verify`: the splits that a series of blocks holds, in order. docs/formats.md describes a block.
    contents: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # for the manifest, and from there for `flags`

    def add_parquet(self, split: str, folder: str, rows: Rows) -> list[str]:
        """Put a split's parts into a folder as they are, and give their paths."""
        paths = []
        blocks = []
        for number, span in enumerate(rows.spans):
            path = f"{folder}/part-{number:05d}.parquet"
            self.parts[path] = span.file
            paths.append(path)
            blocks.append({"rows": span.stop, "parquet": path})
        self.contents.append({"splits": [split], "blocks": blocks})
        return paths


@dataclass(frozen=True)
class Trainer(Options, ABC):
    """The base of the trainers' formats. Its fields are the format's options."""

    name: ClassVar[str]
    paths: ClassVar[str]  # a pattern for those that it may write
    is_parquet: ClassVar[bool] = False
    shuffle: ClassVar[str] = "none"  # unless told otherwise

    @abstractmethod
    def fields(self, columns: Columns) -> list[Field]:
        """Pick the export's columns, and refuse what the trainer would misread. It is called before the fit too."""

    def check_splits(self, splits: Collection[str], fields: Sequence[Field]) -> None:
        """Refuse a set of splits that the trainer cannot use. TRAIN is always among them."""

    def check_sizes(self, splits: Collection[str], count_rows: Callable[[str], int]) -> None:
        """Refuse splits for their sizes, before any is written. Counting a split's rows may take a pass."""

    def renumbering(self, fields: Sequence[Field], columns: Columns) -> list[tuple[list[str], Operator]]:
        """List the operators to add to the workflow, each with the columns that it renumbers."""
        return []

    def final_fields(self, fields: Sequence[Field], columns: Columns) -> Sequence[Field]:
        """Revise the export's columns, once the ids are fitted and renumbered."""
        return fields

    def grouping(self, fields: Sequence[Field], columns: Columns) -> RowGrouping | None:
        """Say how the rows have to be grouped in the files, if at all."""
        return None

    @property
    def least_files(self) -> int:
        """The fewest files that each split needs."""
        return 0

    @abstractmethod
    def lay_out(self, written: Written) -> Layout:
        """Say which files the export has, and how each is made from the written parts."""

    @staticmethod
    @abstractmethod
    def flags(manifest: Document, folder: str) -> str:
        """Word what to paste into the trainer's command or configuration."""

    @staticmethod
    def problems(manifest: Document, folder: Location) -> list[str]:
        """List what `verify` should report, although every file is as it was written."""
        return []

    def refuse(self, problem: str) -> WorkflowError:
        """Make an error whose sentence starts with this format's name."""
        return WorkflowError(f"The {self.name} format {problem}")


def join_numbers(numbers: Sequence[int], separator: str = ",") -> str:
    return separator.join(map(str, numbers))
