"""Listing a Delta table, through deltalake."""

import os
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import natural_key
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.tables.snapshot import Alias, DataFile, Snapshot, aliases_of, library_errors, locate_url
from gpu_etl.storage.location import Location

# The features that a reader has to know of. With the last ones, only a column of their type cannot be read.
_HONOURED = frozenset(
    [
        *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
        *("typeWidening", "typeWidening-preview"),
        *("variantType", "variantType-preview"),
    ]
)
# fsspec's names for options, and those of the store that deltalake reads its log with.
_STORE_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "aws_access_key_id": "aws_access_key_id",
    "aws_secret_access_key": "aws_secret_access_key",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "skip_signature",
    "account_name": "azure_storage_account_name",
    "account_key": "azure_storage_account_key",
    "sas_token": "azure_storage_sas_token",
    "client_id": "azure_client_id",
    "client_secret": "azure_client_secret",
    "tenant_id": "azure_tenant_id",
}


def delta_snapshot(root: Location, options: ReadOptions) -> Snapshot:
    """List the version of the table that the options name, or its latest."""
    with library_errors(root, "a Delta table", "delta"):
        from deltalake import DeltaTable

        url = root.path if root.is_local else root.fs.unstrip_protocol(root.path)
        table = DeltaTable(url, options.version, _store_options(root))
        if unknown := sorted(set(table.protocol().reader_features or ()) - _HONOURED):
            raise DataError(f"{root} uses the Delta feature {unknown[0]}, which gpu-etl cannot honour.")
        schema = pa.schema(table.schema().to_arrow())
        mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        aliases = aliases_of(list(schema), partial(_alias_of, mapping))
        return Snapshot(
            "delta", root.full_name, table.version(), schema, aliases, _list_files(table, root, options), {}
        )


def _store_options(root: Location) -> dict[str, str]:
    """Translate the options of a location's file system."""
    if root.is_local:
        return {}
    given = {**root.fs.storage_options, **(root.fs.storage_options.get("client_kwargs") or {})}
    options = {ours: str(given[theirs]) for theirs, ours in _STORE_OPTIONS.items() if given.get(theirs)}
    endpoint = options.get("aws_endpoint_url") or os.environ.get("AWS_ENDPOINT_URL", "")
    return options | ({"allow_http": "true"} if endpoint.startswith("http://") else {})


def _alias_of(mapping: str, field: pa.Field) -> Alias:
    metadata = field.metadata or {}
    if mapping == "none":
        return Alias(None, [field.name])
    field_id = int(metadata[b"delta.columnMapping.id"]) if mapping == "id" else None
    return Alias(field_id, [metadata[b"delta.columnMapping.physicalName"].decode()])


def _list_files(table: Any, root: Location, options: ReadOptions) -> list[DataFile]:
    """List the live files, by their partition's values and then in the order in which they were written."""
    actions = pa.table(table.get_add_actions(flatten=False))
    names = table.metadata().partition_columns
    deleted = _deleted_rows(table, root, options)
    ranked = []
    paths = actions["path"].to_pylist()
    write_times = actions["modification_time"].to_pylist()
    for row, (path, written) in enumerate(zip(paths, write_times, strict=True)):
        location = _locate(root, path, options)
        constants = {name: pa.repeat(actions["partition"][row][name], 1) for name in names}
        deleted_here = deleted.pop(location.real().path, np.zeros(0, np.int64))
        file = DataFile(location, constants, deleted_here.copy)
        rank = [natural_key(str(value[0])) for value in constants.values()], written, path
        ranked.append((rank, file))
    if deleted:
        raise DataError(f"{root} has a deletion vector for {next(iter(deleted))}, which is not among its files.")
    return [file for _, file in sorted(ranked, key=lambda pair: pair[0])]


def _locate(root: Location, uri: str, options: ReadOptions) -> Location:
    """Locate a file by its URI in the log, which starts from the table's folder unless the table is a clone."""
    is_absolute = uri.startswith("file:") or "://" in uri
    return locate_url(unquote(uri), options) if is_absolute else root / unquote(uri)


def _deleted_rows(table: Any, root: Location, options: ReadOptions) -> dict[str, np.ndarray]:
    """Give the deleted rows of each file that has a deletion vector, by the file's path."""
    deleted = {}
    if "deletionVectors" in (table.protocol().reader_features or ()):
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for uri, is_kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
                deleted[_locate(root, uri, options).real().path] = np.flatnonzero(~np.array(is_kept.values, bool))
    return deleted
