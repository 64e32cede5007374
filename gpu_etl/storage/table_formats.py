"""Telling the folders of Delta, Iceberg, Hudi and Spark's streaming sinks from plain folders of files.

Such a folder also holds files that were replaced, deleted or never committed, and only its log says which count.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpu_etl.core.errors import DataError
from gpu_etl.storage.location import Location, at_once, unless_refused


class _TableFormat(NamedTuple):
    """How to recognise one kind of table, and what to read it with instead."""

    title: str
    log_folder: str  # in the table's root
    log_file: str | None  # a pattern for a file in it, where the folder's name is not enough
    own_files: str  # a pattern for the paths, from the root, that the table may have written
    reader: str


_PARTITIONS = r"([^/]+=[^/]*/)*"
_FORMATS = (
    _TableFormat("a Delta table", "_delta_log", None, r".*\.parquet", "Spark, DuckDB or deltalake"),
    _TableFormat(
        "an Iceberg table",
        "metadata",
        r"(v\d+|\d{5,}-[0-9a-f]{8}.*)(\.gz)?\.metadata\.json(\.gz)?",
        rf"(data|metadata)/.*|{_PARTITIONS}[^/]*\.(parquet|orc)",
        "Spark, DuckDB or pyiceberg",
    ),
    _TableFormat("a Hudi table", ".hoodie", None, r".*\.(parquet|orc)", "Spark"),
    _TableFormat("a Spark streaming sink", "_spark_metadata", None, rf"{_PARTITIONS}[^/]*", "Spark"),
)


def refuse_tables(files: Sequence[Location]) -> None:
    """Stop if a search has found files of a table, whether it began above the table's root or below it."""
    files_under = _files_under_each_folder(files)
    candidates = [
        (root, table_format)
        for root, paths in files_under.items()
        for table_format in _FORMATS
        if any(re.fullmatch(table_format.own_files, path) for path in paths)
    ]
    answers = at_once(lambda candidate: _is_root(*candidate), candidates, files[0])
    for (root, table_format), is_root in zip(candidates, answers, strict=True):
        if is_root:
            raise DataError(
                f"{root} is {table_format.title}. Its folder may hold rows that were deleted or never committed, "
                f"and gpu-etl does not read the log that tells them apart ({table_format.log_folder}).\n"
                f"Read the table with {table_format.reader}, and write it as plain Parquet to another folder. "
                "Or give the files that count as a list of paths, which is read as it is."
            )


def _files_under_each_folder(files: Sequence[Location]) -> dict[Location, list[str]]:
    """Give each folder above the files their paths from it. Above a link, that is on both of its sides."""
    found = defaultdict[Location, list[str]](list)
    names_in = defaultdict(list)
    for file in files:
        names_in[file.parent].append(file.name)
    for folder, names in names_in.items():
        for place in dict.fromkeys([folder, folder.real()]):
            for root in (place, *place.parents):
                between = f"{place.path}/"[len(root.path) :].lstrip("/")
                found[root] += [between + name for name in names]
    return found


def _is_root(folder: Location, table_format: _TableFormat) -> bool:
    """Tell whether a folder has this format's log in it."""
    log = folder / table_format.log_folder
    with unless_refused():  # the reader may have been given only a folder below this one
        if not log.is_folder():
            return False
        pattern = table_format.log_file
        return pattern is None or any(re.fullmatch(pattern, child.name) for child in log.children())
    return False
