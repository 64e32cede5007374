"""Choosing the source for what the user gave."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpu_etl.core.errors import DataError, OptionError, WorkflowError
from gpu_etl.sources.arrow_source import ArrowSource
from gpu_etl.sources.folder_columns import FolderPruning
from gpu_etl.sources.frame_source import DaskSource, FrameSource
from gpu_etl.sources.frames import frame_kind
from gpu_etl.sources.parquet_source import ParquetSource
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.sources.stored_columns import StoredSource
from gpu_etl.sources.tables.delta import delta_snapshot
from gpu_etl.sources.tables.iceberg import iceberg_snapshot
from gpu_etl.sources.tables.snapshot import Snapshot
from gpu_etl.sources.tables.source import TableSource
from gpu_etl.sources.text.source import TextSource
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.files import InputFile, format_of, list_files
from gpu_etl.storage.location import Location, at_once
from gpu_etl.storage.manifest import partition_dtypes
from gpu_etl.storage.table_formats import table_format_of

_TITLES = {"parquet": "Parquet", "orc": "ORC", "arrow": "Arrow", "text": "text"}


def open_source(
    data: object, options: ReadOptions, output: Location | None = None, versions: Mapping[str, int] | None = None
) -> Source:
    """Open a frame, a table or some paths as a source. It leaves out files by the `filter`, but no single rows.

    `output` is the folder that the job writes, which is no input. `versions` pins tables, by their names.
    """
    source = _choose_source(data, options, output, versions or {})
    if isinstance(source, StoredSource):
        with storage_errors(), suppress(DataError):  # the pass that needs the column will say what is wrong
            source.widen_by_sample()
    return source


def _choose_source(data: object, options: ReadOptions, output: Location | None, versions: Mapping[str, int]) -> Source:
    """Make the source that suits the data: a frame's, a table's, or that of the files which the `filter` leaves."""
    kind = frame_kind(data)
    if kind:
        return DaskSource(data, options) if kind == "dask" else FrameSource(data, options)
    paths = list(data) if isinstance(data, list | tuple) else [data]
    if not paths or not all(isinstance(path, str | os.PathLike | Location) for path in paths):
        hint = " Call its collect() first." if hasattr(data, "collect") else ""
        given = f"a {type(data).__name__}" if hint or "\n" in repr(data) else f"{data!r:.80}"
        raise WorkflowError(
            f"A dataset is made from paths, or from a frame such as pandas' or Arrow's, not {given}.{hint}"
        )
    with storage_errors():
        if snapshot := _list_table(paths, options, versions):
            return TableSource(snapshot, options)
        if options.version is not None:
            raise OptionError(f"version is that of a Delta or an Iceberg table, which {paths[0]} is not.", ("version",))
        locations = [Location.of(path, options.storage_options) for path in paths]
        if len(locations) == 1 and (written := partition_dtypes(locations[0])):
            options = replace(options, dtypes=written | options.dtypes)
        if options.filter:
            pruning = FolderPruning(options)
            files = list_files(locations, output, options.require, pruning.choose)
            source = _open_files(files, replace(options, dtypes=pruning.text_columns | options.dtypes))
            # Where the files store a column that the folders name too, the folders do not tell its values.
            if source.stored_names.isdisjoint(pruning.used_columns):
                return source
        return _open_files(list_files(locations, output, options.require), options)


def _open_files(files: Sequence[InputFile], options: ReadOptions) -> Source:
    filled = [file for file in files if file.size]
    kind = _detect_format(filled, options.format)
    if kind == "text":
        return TextSource(files, options)
    for file in files:
        if not file.size and any(word in file.location.name for word in ("parq", ".orc", ".arrow", ".feather")):
            raise DataError(f"{file.name} has no bytes, so it was cut short. Write it again, or remove it.")
    return ParquetSource(filled, options) if kind == "parquet" else ArrowSource(filled, kind, options)


def _list_table(paths: Sequence[Any], options: ReadOptions, versions: Mapping[str, int]) -> Snapshot | None:
    """List the table that the one path names, or give None if it names none."""
    if options.catalog and len(paths) > 1:
        raise OptionError("with a catalog, give the name of one table.", ("catalog",))
    if len(paths) > 1:
        return None
    table = str(paths[0]) if options.catalog else Location.of(paths[0], options.storage_options)
    if options.version is None:
        options = replace(options, version=versions.get(table if isinstance(table, str) else table.full_name))
    if isinstance(table, str):
        return iceberg_snapshot(table, options)
    readers = {"delta": delta_snapshot, "iceberg": iceberg_snapshot}
    table_format = table_format_of(table)
    return readers[table_format](table, options) if table_format else None


def _detect_format(files: Sequence[InputFile], given: str | None) -> str:
    """Tell the files' format. Raises if they have several, or if it is not the `given` one."""
    firsts: dict[str, InputFile] = {}  # the first file of each format
    if files:
        for file, kind in zip(files, at_once(format_of, files, files[0].location), strict=True):
            firsts.setdefault(kind, file)
    kind, *others = sorted(firsts, key=list(_TITLES).index) or ["text"]
    if others:
        raise DataError(
            f"{firsts[kind].name} is {_TITLES[kind]}, but {firsts[others[0]].name} is not. Name only one kind of file."
        )
    if files and given and kind != (given if given in _TITLES else "text"):
        found = f"is not {_TITLES[given]}" if given in _TITLES else f"is {_TITLES[kind]}"
        raise OptionError(f"The format is given as {given}, but {files[0].name} {found}.", ("format",))
    return kind
