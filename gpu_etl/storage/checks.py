"""What `verify` asks of every file and every value."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.core.dtypes import FLOATS, timestamp_parts
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, column_schema, elements, normalize
from gpu_etl.engines.cpu.parquet import open_parquet
from gpu_etl.engines.digest import Digest
from gpu_etl.storage.hive import Labels
from gpu_etl.storage.location import Location
from gpu_etl.storage.stored_times import stored_dtype

BATCH_ROWS = 1 << 17
_SECONDS = "timestamp[s"  # with or without a zone


def file_problem(file: Location, entry: Mapping[str, Any]) -> str | None:
    """Say how a file differs from its entry in a manifest, or give None if it does not."""
    name = entry["path"]
    size = file.size()
    if size is None:
        return f"{name} is missing."
    if size != entry["bytes"]:
        return f"{name} has {size:,} bytes, not {entry['bytes']:,}."
    if file.sha256() != entry["sha256"]:
        return f"{name} has changed: its checksum differs from the manifest's."
    return None


def parquet_batches(file: Location, schema: Schema, labels: Labels = ()) -> Iterator[dict[str, pa.Array]]:
    """Read a Parquet file's values with any NaN, and add those of its folders. Raises unless it has this schema."""
    constants = {name: pa.scalar(text, pa.string()).cast(arrow_type(schema[name].dtype)) for name, text in labels}
    in_file = [column for column in schema if column.name not in constants]
    with file.open() as stream:
        parquet = open_parquet(stream)
        found = [column_schema(field.name, field.type) for field in parquet.schema_arrow]
        if list(map(_as_stored, found)) != list(map(_as_stored, in_file)):
            raise DataError(f"{file.name} does not have the manifest's columns and types.")
        for batch in parquet.iter_batches(BATCH_ROWS, use_threads=False):
            columns = dict(zip(batch.column_names, batch.columns, strict=True))
            for column in in_file:
                if timestamp_parts(column.dtype):
                    columns[column.name] = columns[column.name].cast(arrow_type(column.dtype, column.is_list))
            yield columns | {name: pa.repeat(value, len(batch)) for name, value in constants.items()}


def _as_stored(column: ColumnSchema) -> ColumnSchema:
    """Give a column's name and type as Parquet has them. It has no unit of seconds, and stores milliseconds."""
    dtype = stored_dtype(column.dtype).replace(_SECONDS, "timestamp[ms")
    return ColumnSchema(column.name, dtype, is_list=column.is_list)


class Examination:
    """The digest of the batches that it is shown, and each column's first bad value."""

    def __init__(self, name: str, schema: Schema) -> None:
        self._name = name
        self._schema = schema
        self.digest = Digest()
        self.problems: dict[str, str] = {}

    def add(self, batch: Mapping[str, pa.Array]) -> int:
        """Digest and check a batch, and return its number of rows."""
        more = host_engine().digest({name: normalize(batch[name]) for name in self._schema.column_names}, self._schema)
        self.digest += more
        for column in self._schema:
            if problem := _value_problem(column, elements(batch[column.name])):
                self.problems.setdefault(column.name, f"{self._name}: column {column.name} {problem}.")
        return more.rows


def _value_problem(column: ColumnSchema, values: pa.Array) -> str | None:
    """Describe a value that is not finite, or an id outside its table. Gives None if there is neither."""
    if column.dtype in FLOATS:
        finite = pc.is_finite(values)
        if pc.all(finite).as_py() is False:
            return f"holds {values.filter(pc.invert(finite))[0].as_py()}, which is not finite"
    # Null is no damage: Bucketize and SpreadIds give it, and a join or a lag may too.
    if column.table_size is not None and values.null_count < len(values):
        for bound in pc.min_max(values).as_py().values():
            if not 0 <= bound < column.table_size:
                return f"holds the id {bound}, outside its table of {column.table_size:,}"
    return None
