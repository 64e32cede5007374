"""Telling the folders of Delta, Iceberg, Hudi and Spark's streaming sinks from plain folders of files.

Such a folder also holds files that were replaced, deleted or never committed, and only its log says which count.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpu_etl.core.errors import DataError
from gpu_etl.storage.location import Location, at_once, unless_refused


class _TableFormat(NamedTuple):
    """How to recognise one kind of table, and what to do in place of searching it."""

    title: str
    log_folder: str  # in the table's root
    log_file: str | None  # a pattern for a file in it, where the folder's name is not enough
    own_files: str  # a pattern for the paths, from the root, that the table may have written
    advice: str


_PARTITIONS = r"([^/]+=[^/]*/)*"
_GIVE_IT_ALONE = "Give the table's own folder as the one path, and choose its rows with the read option `filter`"
_EXPORT_IT = (
    "gpu-etl does not read that log. Read the table with Spark, and write it as plain Parquet to another folder"
)
_FORMATS = (
    _TableFormat("a Delta table", "_delta_log", None, r".*\.parquet", _GIVE_IT_ALONE),
    _TableFormat(
        "an Iceberg table",
        "metadata",
        r"(v\d+|\d{5,}-[0-9a-f]{8}.*)(\.gz)?\.metadata\.json(\.gz)?",
        rf"(data|metadata)/.*|{_PARTITIONS}[^/]*\.(parquet|orc)",
        _GIVE_IT_ALONE,
    ),
    _TableFormat("a Hudi table", ".hoodie", None, r".*\.(parquet|orc)", _EXPORT_IT),
    _TableFormat("a Spark streaming sink", "_spark_metadata", None, rf"{_PARTITIONS}[^/]*", _EXPORT_IT),
)


def table_format_of(location: Location) -> str | None:
    """Give "delta" or "iceberg" for the folder of such a table or for Iceberg's metadata file, and else None."""
    if location.name.endswith((".metadata.json", ".metadata.json.gz")) and location.parent.name == "metadata":
        return "iceberg"
    if glob.has_magic(location.path) or not location.is_folder():
        return None
    readable = {"delta": _FORMATS[0], "iceberg": _FORMATS[1]}
    return next((name for name, table_format in readable.items() if _is_root(location, table_format)), None)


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
                f"and only its log tells them apart ({table_format.log_folder}).\n{table_format.advice}. "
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
