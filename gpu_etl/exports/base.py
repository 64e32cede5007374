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
        return [item.name for item in self.fields if item.role == role]

    def table_sizes(self, role: str) -> list[int]:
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
        paths = [f"{folder}/part-{number:05d}.parquet" for number in range(len(rows.spans))]
        self.parts |= {path: span.file for path, span in zip(paths, rows.spans, strict=True)}
        self.contents.append(
            {
                "splits": [split],
                "blocks": [{"rows": span.stop, "parquet": path} for path, span in zip(paths, rows.spans, strict=True)],
            }
        )
        return paths


@dataclass(frozen=True)
class Trainer(Options, ABC):
    """Its fields are the format's options."""

    name: ClassVar[str]
    paths: ClassVar[str]  # a pattern for those that it may write
    is_parquet: ClassVar[bool] = False
    shuffle: ClassVar[str] = "none"  # unless told otherwise

    @abstractmethod
    def fields(self, columns: Columns) -> list[Field]:
        """The export's columns. It is called before the fit too, and refuses what the trainer would misread."""

    def check_splits(self, splits: Collection[str], fields: Sequence[Field]) -> None:
        """There is always a TRAIN."""

    def check_sizes(self, splits: Collection[str], count_rows: Callable[[str], int]) -> None:
        """Refuse splits for their sizes, before any is written. Counting a split's rows may take a pass."""

    def renumbering(self, fields: Sequence[Field], columns: Columns) -> list[tuple[list[str], Operator]]:
        """Operators to add to the workflow, each with its columns."""
        return []

    def final_fields(self, fields: Sequence[Field], columns: Columns) -> Sequence[Field]:
        """Once the ids are fitted and renumbered."""
        return fields

    def grouping(self, fields: Sequence[Field], columns: Columns) -> RowGrouping | None:
        return None

    @property
    def least_files(self) -> int:
        return 0

    @abstractmethod
    def lay_out(self, written: Written) -> Layout: ...

    @staticmethod
    @abstractmethod
    def flags(manifest: Document, folder: str) -> str:
        """What to paste into the trainer's command or configuration."""

    @staticmethod
    def problems(manifest: Document, folder: Location) -> list[str]:
        """What `verify` should know of, although every file is as it was written."""
        return []

    def refuse(self, problem: str) -> WorkflowError:
        return WorkflowError(f"The {self.name} format {problem}")


def joined(numbers: Sequence[int], separator: str = ",") -> str:
    return separator.join(map(str, numbers))
