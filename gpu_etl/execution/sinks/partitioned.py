"""Writing an output with `partition_by`: a folder for each value, in the one pass that writes any output."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date

from gpu_etl.core.dtypes import INTEGERS
from gpu_etl.core.errors import DataError, OptionError
from gpu_etl.core.names import natural_key, repeated, suggest
from gpu_etl.core.schema import Schema, type_label
from gpu_etl.engines.base import Engine, Frame, frame_rows, frames_between, take_frame
from gpu_etl.engines.portable import marked_rows
from gpu_etl.storage.hive import HIVE_NULL, folders_for
from gpu_etl.storage.location import Location
from gpu_etl.storage.part_writer import Part, PartWriter
from gpu_etl.storage.stored_times import as_stored

MOST_FOLDERS = 10_000
_LONGEST_NAME = 255  # in bytes, on most file systems
_DTYPES = (*INTEGERS, "string", "bool", "date")


def check_partition_columns(names: Sequence[str], schema: Schema) -> None:
    """Refuse columns that an output of this schema cannot be partitioned by."""
    problem = None
    for name in names:
        if name not in schema:
            problem = f"there is no output column '{name}'. {suggest(name, schema.column_names)}"
        elif type_label(schema[name]) not in _DTYPES:
            problem = f"{name} is {type_label(schema[name])}, and a folder's name holds an integer, text or a date."
        elif name.startswith("."):
            problem = f"readers would skip the folders of {name}, since it starts with a dot. Rename it."
    if name_twice := repeated(names):
        problem = f"it has '{name_twice}' twice."
    elif names and set(names) == set(schema.column_names):
        problem = "it takes every column, which leaves none for the files."
    if problem:
        raise OptionError(f"partition_by: {problem}", ("partition_by",))


def in_folder_order(parts: Sequence[Part]) -> list[Part]:
    """Put the parts of each folder together, in the order in which they were written."""
    _require_few(len({part.folders for part in parts}))
    return sorted(parts, key=lambda part: (natural_key(part.folders), part.folders))


def _require_few(folders: int) -> None:
    if folders > MOST_FOLDERS:
        raise DataError(
            f"partition_by would make more than {MOST_FOLDERS:,} folders. Choose a column with fewer values, "
            "such as a day or a hash bucket."
        )


@dataclass(frozen=True)
class FolderWriter:
    """Writes each frame as one file for each combination of values that it has."""

    names: Sequence[str]
    schema: Schema
    stored: Schema  # of the files, which lack the columns that are in the folders' names
    staging: Location

    def write(self, engine: Engine, frame: Frame) -> list[Part]:
        """Write all of a frame's files or, if that fails, none. So the frame can be tried again in smaller pieces."""
        if not frame_rows(frame):
            return []
        order = engine.sort_order([frame[name] for name in self.names], [False] * len(self.names))
        frame = take_frame(engine, frame, order)
        starts, folders = zip(*self._find_groups(engine, frame), strict=True)
        edges = [*starts, frame_rows(frame)]
        digests = engine.digests(frame, self.schema, edges)
        pieces = frames_between(as_stored(engine, frame, self.schema, self.stored), edges)
        parts = []
        with ExitStack() as undo:
            for piece, digest, own_folders in zip(pieces, digests, folders, strict=True):
                with PartWriter(engine, self.staging, self.stored) as writer:
                    writer.write(piece, digest)
                    parts.append(replace(writer.finish(), folders=own_folders))
                undo.callback(parts[-1].staged.remove)
            undo.pop_all()
        return parts

    def _find_groups(self, engine: Engine, frame: Frame) -> Iterator[tuple[int, str]]:
        """Yield the first row and the folders of each run of rows that have the same values."""
        keys = engine.joined_keys([frame[name] for name in self.names])
        is_first = engine.arrays.full(len(keys), True, "bool")
        is_first[1:] = ~engine.are_equal(keys[1:], keys[: len(keys) - 1])
        firsts = marked_rows(engine, is_first)
        _require_few(len(firsts))
        values = [engine.to_arrow(engine.take(frame[name], firsts)).to_pylist() for name in self.names]
        for row, *own in zip(engine.to_arrow(firsts).to_pylist(), *values, strict=True):
            yield row, "".join(map(_folder_for, self.names, own))


def _folder_for(name: str, value: int | str | date | None) -> str:
    """Spell one folder, or refuse a value that would not be read back from it."""
    text = None if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    folder = folders_for([(name, text)])
    if text in ("", HIVE_NULL) or len(folder.rstrip("/").encode()) > _LONGEST_NAME:
        raise DataError(
            f"Column {name} has the value '{text:.40}', which a folder's name cannot hold: it is empty, too long or "
            "the word for null. Replace that value, or partition by another column."
        )
    return folder
