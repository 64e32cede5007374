"""The manifest of an output folder. docs/formats.md describes it."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import Schema, schema_from_json, schema_to_json
from gpu_etl.engines.digest import Digest
from gpu_etl.storage.commit import MANIFEST, listed_files, read_marker
from gpu_etl.storage.hive import possible_roots
from gpu_etl.storage.location import Location, unless_refused
from gpu_etl.storage.part_writer import Part
from gpu_etl.version import __version__

if TYPE_CHECKING:
    from gpu_etl.storage.files import InputFile

FORMAT = "gpu-etl manifest"
PLAIN_VERSION = 1
PARTITIONED_VERSION = 2
EXPORT_FORMAT = "gpu-etl export"
EXPORT_VERSION = 1


class Manifest(NamedTuple):
    """A manifest that has been read: its JSON, and the schema in it."""

    document: dict[str, Any]
    schema: Schema


def header(kind: str, version: int) -> dict[str, Any]:
    """Give the keys with which each of our JSON documents begins."""
    return {"format": kind, "format_version": version, "written_by": f"gpu-etl {__version__}"}


def build_manifest(schema: Schema, parts: Sequence[Part], details: Mapping[str, Any]) -> dict[str, Any]:
    """Make the manifest of these parts, which also gives each its final name. `details` are further keys."""
    digits = max(5, len(str(len(parts) - 1)))  # so that the names also sort as text
    return {
        **header(FORMAT, PARTITIONED_VERSION if "partition_by" in details else PLAIN_VERSION),
        **sum((part.digest for part in parts), Digest()).to_json(),
        **details,
        "table_sizes": schema.table_sizes,
        "schema": schema_to_json(schema),
        "files": [part.to_json(f"part-{n:0{digits}d}.parquet") for n, part in enumerate(parts)],
    }


def read_document(file: Location, kind: str, newest: int) -> dict[str, Any]:
    """Read a JSON document of this `kind`, and refuse it if its format version is above `newest`."""
    document = file.read_json()
    if not isinstance(document, dict) or document.get("format") != kind:
        raise DataError(f"{file} is not a {kind}.")
    with damage_in(file):
        if document["format_version"] > newest:
            raise DataError(
                f"{file} has format version {document['format_version']}, and this gpu-etl ({__version__}) reads up "
                f"to {newest}. Upgrade gpu-etl."
            )
    listed_files(document, file)
    return document


@contextmanager
def damage_in(file: Location) -> Iterator[None]:
    """Report a document that lacks what its format promises."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise DataError(f"{file} is damaged ({type(error).__name__}: {error}). Restore it from a copy.") from error


def read_manifest(folder: Location) -> Manifest:
    """Read the manifest of a folder of Parquet parts."""
    document = read_document(folder / MANIFEST, FORMAT, PARTITIONED_VERSION)
    with damage_in(folder / MANIFEST):
        return Manifest(document, schema_from_json(document["schema"]))


def read_export(folder: Location) -> Manifest | None:
    """Read the manifest of a folder in a trainer's format, or give None if the folder is not one."""
    if (read_marker(folder / MANIFEST) or {}).get("format") != EXPORT_FORMAT:
        return None
    document = read_document(folder / MANIFEST, EXPORT_FORMAT, EXPORT_VERSION)
    with damage_in(folder / MANIFEST):
        return Manifest(document, schema_from_json(document["schema"]))


def _has_manifest(folder: Location) -> bool:
    with unless_refused():  # the reader may have been given the files alone, as by signed URLs
        return (read_marker(folder / MANIFEST) or {}).get("format") == FORMAT
    return False


def _export_above(folder: Location) -> Manifest | None:
    """Read the manifest of the export that this folder is a split of, if there is one and it may be read."""
    with unless_refused():  # the reader may have been given this folder alone
        return read_export(folder.parent)
    return None


def partition_dtypes(location: Location) -> dict[str, str]:
    """Give the types of the columns that are in the folders' names, if this is the root of a partitioned output."""
    if glob.has_magic(location.path) or not (location.is_folder() and _has_manifest(location)):
        return {}
    document, schema = read_manifest(location)
    with damage_in(location / MANIFEST):
        return {name: schema[name].dtype for name in document.get("partition_by", ()) if document["rows"]}


def schema_beside(files: Sequence["InputFile"]) -> Schema:
    """Give the schema, with tags and table sizes, of the output that lists all these files; or an empty one."""
    folder = files[0].location.parent
    root = next(filter(_has_manifest, possible_roots(folder)), None)
    if root:
        manifest: Manifest | None = read_manifest(root)
    else:
        root = folder.parent
        manifest = _export_above(folder) if folder.name in ("train", "val", "valid", "test") else None
    if manifest is None:
        return Schema()
    listed = {(root / name).path for name in listed_files(manifest.document, root)}
    return manifest.schema if all(file.location.path in listed for file in files) else Schema()
