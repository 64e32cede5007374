"""One version of a table, as either library lists it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.core.errors import DataError, GpuEtlError, WorkflowError
from gpu_etl.core.redaction import redacted
from gpu_etl.engines.fields import without_lists
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.storage.location import Location

FIELD_ID = b"PARQUET:field_id"


class Alias(NamedTuple):
    """How data files know one of a table's fields, whatever it has been renamed to since."""

    field_id: int | None  # it counts wherever a file has ids
    names: Sequence[str]


class DataFile(NamedTuple):
    location: Location
    constants: Mapping[str, pa.Array]  # its partition's values, each as one row
    deleted_rows: Callable[[], np.ndarray]  # reads the rising numbers of its rows that have been deleted


class Snapshot(NamedTuple):
    format: str
    name: str  # its folder, or its name in a catalog
    version: int | None  # None for an Iceberg table that has no snapshot yet
    schema: pa.Schema
    aliases: Mapping[tuple[str, ...], Alias]  # by the names that lead to each field
    files: Sequence[DataFile]
    defaults: Mapping[str, pa.Array]  # the values of columns in the files from before they were added, unless null


def children_of(kind: pa.DataType) -> list[pa.Field]:
    """List the fields of a struct, which may lie within lists and the values of maps."""
    inner = without_lists(kind)
    if pa.types.is_map(inner):
        return children_of(inner.item_type)
    return list(inner) if pa.types.is_struct(inner) else []


def aliases_of(
    fields: Sequence[pa.Field], alias_of: Callable[[pa.Field], Alias], parents: tuple[str, ...] = ()
) -> dict[tuple[str, ...], Alias]:
    """Give the alias of each field, and of all those within it."""
    aliases = {}
    for field in fields:
        path = (*parents, field.name)
        aliases[path] = alias_of(field)
        aliases |= aliases_of(children_of(field.type), alias_of, path)
    return aliases


def field_id_of(field: pa.Field) -> int | None:
    number = int((field.metadata or {}).get(FIELD_ID, -1))
    return number if number >= 0 else None


def locate_url(url: str, options: ReadOptions) -> Location:
    """Locate a file as a table's log names it. Hadoop has its own spellings of a local path and of S3."""
    if url.startswith("file:"):
        return Location.of("/" + url.removeprefix("file:").lstrip("/"))
    return Location.of(re.sub("^s3[an]:", "s3:", url), options.storage_options)


@contextmanager
def library_errors(table: object, title: str, extra: str) -> Iterator[None]:
    """Name the extra if a table's library is missing, and report whatever that library raises as a DataError."""
    try:
        yield
    except ImportError as error:
        raise WorkflowError(
            f"{table} is {title}, which takes the `{extra}` extra: pip install '.[{extra}]' ({error})."
        ) from None
    except (GpuEtlError, MemoryError):
        raise
    except Exception as error:
        reason = redacted(str(error).partition("\n   0:")[0].strip())  # without Rust's backtrace
        raise DataError(f"{table} is {title} that cannot be read: {reason:.600}") from None
