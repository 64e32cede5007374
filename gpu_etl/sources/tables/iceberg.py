"""Listing an Iceberg table, through pyiceberg."""

import re
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl.core.errors import DataError, OptionError
from gpu_etl.core.names import natural_key
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.tables.snapshot import (
    Alias,
    DataFile,
    Snapshot,
    aliases_of,
    field_id_of,
    library_errors,
    locate_url,
)
from gpu_etl.storage.location import Location

_METADATA_FILE = re.compile(r"v?(\d+)(-[^/]*)?(\.gz)?\.metadata\.json(\.gz)?")


def iceberg_snapshot(given: Location | str, options: ReadOptions) -> Snapshot:
    """List a table, which is given as its folder, a metadata file, or a name in the options' catalog."""
    with library_errors(given, "an Iceberg table", "iceberg"):
        from pyiceberg.io.pyarrow import schema_to_pyarrow

        table = _load_from_catalog(given, options) if isinstance(given, str) else _load_from_files(given, options)
        if options.version is not None and table.snapshot_by_id(options.version) is None:
            known = ", ".join(str(snapshot.snapshot_id) for snapshot in table.snapshots()[-5:])
            raise OptionError(f"{given} has no snapshot {options.version}. Its latest are: {known}.", ("version",))
        # Its current schema holds for its current snapshot, though a column may have been renamed since that was made.
        is_current = options.version in (None, table.metadata.current_snapshot_id)
        scan = table.scan(snapshot_id=None if is_current else options.version)
        fields = scan.projection().fields
        schema = schema_to_pyarrow(scan.projection())
        aliases = aliases_of(list(schema), partial(_alias_of, _mapped_names(table.name_mapping() or ())))
        defaults = {
            field.name: pa.array([field.initial_default], schema.field(field.name).type)
            for field in fields
            if field.initial_default is not None
        }
        files = _list_files(table, scan, schema, options)
        version = table.metadata.current_snapshot_id if is_current else options.version
        name = given if isinstance(given, str) else given.full_name
        return Snapshot("iceberg", name, version, schema, aliases, files, defaults)


def _load_from_catalog(name: str, options: ReadOptions) -> Any:
    from pyiceberg.catalog import load_catalog

    properties: dict[str, Any] = (
        {"name": options.catalog} if isinstance(options.catalog, str) else dict(options.catalog or {})
    )
    return load_catalog(**properties).load_table(name)


def _load_from_files(given: Location, options: ReadOptions) -> Any:
    """Load a table from its metadata, which is read with the storage options that its data will be."""
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io.fsspec import FsspecFileIO, FsspecInputFile
    from pyiceberg.serializers import FromInputFile
    from pyiceberg.table import StaticTable

    class Files(FsspecFileIO):  # type: ignore[misc]
        def new_input(self, location: str) -> Any:
            found = locate_url(location, options)
            return FsspecInputFile(found.path, found.fs)

    file = _current_metadata(given / "metadata") if given.is_folder() else given
    metadata = FromInputFile.table_metadata(FsspecInputFile(file.path, file.fs))
    return StaticTable((given.name,), metadata, file.full_name, Files({}), NoopCatalog("none"))


def _current_metadata(folder: Location) -> Location:
    """Choose the metadata file that the folder's hint names, or else the last of its one line of versions."""
    by_number: dict[int, list[Location]] = {}
    for child in folder.children():
        if match := _METADATA_FILE.fullmatch(child.name):
            by_number.setdefault(int(match[1]), []).append(child)
    hint = folder / "version-hint.text"
    hinted = hint.read().decode().strip() if hint.exists() else ""
    if hinted and not hinted.isdecimal():
        return folder / (hinted if hinted.endswith(".metadata.json") else f"{hinted}.metadata.json")
    rivals = by_number.get(int(hinted), []) if hinted else by_number[max(by_number)]
    # Two first versions show that a table was dropped and made again, and the old one may have the higher numbers.
    if not hinted and len(by_number.get(0, ())) > 1:
        rivals = by_number[0]
    if len(rivals) != 1:
        raise DataError(
            f"{folder.parent} is an Iceberg table whose folder does not settle which metadata file is current.\n"
            "Give that file as the path; or give the table's name, and the read option `catalog`."
        )
    return rivals[0]


def _mapped_names(mapping: Any) -> dict[int, list[str]]:
    """Give the names by which files that have no ids know each field."""
    names = {}
    for field in mapping:
        names[field.field_id] = field.names
        names |= _mapped_names(field.fields)
    return names


def _alias_of(mapped_names: Mapping[int, list[str]], field: pa.Field) -> Alias:
    field_id = field_id_of(field)
    return Alias(field_id, mapped_names.get(field_id or 0, [field.name]))


def _list_files(table: Any, scan: Any, schema: pa.Schema, options: ReadOptions) -> list[DataFile]:
    """List the live files, by their folders and then from the oldest commit on."""
    from pyiceberg.transforms import IdentityTransform

    by_id = {field_id_of(field): field for field in schema}
    read_deletes = cache(partial(_read_deletes, options))
    files = []
    for task in reversed(list(scan.plan_files())):
        data = task.file
        if data.file_format.name != "PARQUET":
            raise DataError(
                f"{data.file_path} is {data.file_format.name}. Of Iceberg's formats, gpu-etl reads Parquet."
            )
        constants = {}
        for number, partition in enumerate(table.specs()[data.spec_id].fields):
            if isinstance(partition.transform, IdentityTransform) and (field := by_id.get(partition.source_id)):
                constants[field.name] = pa.array([data.partition[number]], field.type)
        deletes = [(own.file_path, own.file_format.name) for own in task.delete_files]
        files.append(
            DataFile(
                locate_url(data.file_path, options),
                constants,
                partial(_deleted_rows, read_deletes, deletes, data.file_path),
            )
        )
    return sorted(files, key=lambda file: natural_key(file.location.parent.path))


def _deleted_rows(read_deletes: Any, deletes: list[tuple[str, str]], data_file: str) -> np.ndarray:
    found = [read_deletes(*delete_file).get(data_file, ()) for delete_file in deletes]
    return np.unique(np.concatenate([np.zeros(0, np.int64), *(np.asarray(rows, np.int64) for rows in found)]))


def _read_deletes(options: ReadOptions, url: str, file_format: str) -> dict[str, Any]:
    """Read a file of deleted positions or of deletion vectors. Gives the rows by the data file that they are in."""
    with library_errors(url, "an Iceberg delete file", "iceberg"), locate_url(url, options).open() as file:
        if file_format == "PUFFIN":
            from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
            from pyiceberg.table.puffin import PuffinFile

            vectors = deletion_vectors_from_puffin_file(PuffinFile(file.read()))
            return {vector.referenced_data_file: vector.to_vector() for vector in vectors}
        if file_format != "PARQUET":
            raise DataError(f"{url} is a delete file in {file_format}, which gpu-etl cannot honour.")
        positions = pq.read_table(file, columns=["file_path", "pos"]).group_by("file_path").aggregate([("pos", "list")])
        return {
            path.as_py(): rows.values for path, rows in zip(positions["file_path"], positions["pos_list"], strict=True)
        }
