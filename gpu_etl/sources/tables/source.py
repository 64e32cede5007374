"""One version of a table as a source. Its files are Parquet, with the table's names, partition values and deletes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import in_memory
from gpu_etl.core.errors import DataError
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import normalize
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.fields import StoredFields
from gpu_etl.engines.portable import null_rows, take_rows
from gpu_etl.sources.parquet_source import (
    ParquetPartition,
    RowGroup,
    cut_file,
    filtered_columns,
    read_footer,
    wanted_row_groups,
)
from gpu_etl.sources.partition import Batch, Partition, ReadType
from gpu_etl.sources.pruning import Bounds, may_match
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import TableVersion
from gpu_etl.sources.stored_columns import StoredSource
from gpu_etl.sources.tables.snapshot import Alias, DataFile, Snapshot, children_of, field_id_of
from gpu_etl.storage.files import InputFile, describe_files
from gpu_etl.storage.location import at_once


@dataclass(frozen=True, eq=False)
class _Columns:
    """A table's columns, and how to find them in its files."""

    fields: StoredFields
    aliases: Mapping[tuple[str, ...], Alias]
    defaults: Mapping[str, pa.Array]

    def stored_name(self, file: InputFile, name: str) -> str | None:
        """Give a file's own name for a column, or None if the column was added after the file was written."""
        candidates = list(read_footer(file).stored)
        logical: list[str] = []
        stored: list[str] = []
        for hop in self.fields[name].path:
            if hop.is_key:
                stored.append(hop.name)
                continue
            logical.append(hop.name)
            found = _find_field(candidates, self.aliases[tuple(logical)])
            if found is None:
                return None
            stored.append(found.name)
            candidates = children_of(found.type)
        return ".".join(stored)


def _find_field(candidates: Sequence[pa.Field], alias: Alias) -> pa.Field | None:
    if alias.field_id is not None and any(field_id_of(field) is not None for field in candidates):
        return next((field for field in candidates if field_id_of(field) == alias.field_id), None)
    by_name = {field.name.casefold(): field for field in candidates} | {field.name: field for field in candidates}
    spellings = [*alias.names, *(name.casefold() for name in alias.names)]
    return next((by_name[name] for name in spellings if name in by_name), None)


class _LiveRows(NamedTuple):
    """What is to be read of one file."""

    row_groups: list[RowGroup]
    constants: Mapping[str, pa.Array]
    deleted_rows: np.ndarray


class TableSource(StoredSource):
    """The live rows of one version of a table. A file that cannot match the `filter` is never opened."""

    format = "parquet"

    def __init__(self, snapshot: Snapshot, options: ReadOptions) -> None:
        """Choose the snapshot's files that may pass the filter, and find the live rows of each."""
        is_latest = options.version is None
        columns = repr([snapshot.schema.types, snapshot.aliases])
        self.table_version = TableVersion(snapshot.format, snapshot.name, snapshot.version, is_latest, columns)
        self._columns = _Columns(StoredFields(snapshot.schema), snapshot.aliases, snapshot.defaults)
        wanted = dict(compress(enumerate(snapshot.files), _may_match(snapshot, options)))
        try:
            self.files = describe_files({index: (own.location, own.location) for index, own in wanted.items()})
        except FileNotFoundError as error:
            raise DataError(
                f"Version {snapshot.version} of {snapshot.name} has a file that is gone ({error}). If the table has "
                "been vacuumed, read a later version."
            ) from None
        pairs = list(zip(self.files, wanted.values(), strict=True))
        read = partial(self._find_live_rows, options)
        self._live = at_once(read, pairs, self.files[0].location) if pairs else []
        pinned = replace(options, version=snapshot.version)
        super().__init__(self._columns.fields.schema, pinned, [self._columns.fields])

    def _find_live_rows(self, options: ReadOptions, pair: tuple[InputFile, DataFile]) -> _LiveRows:
        file, listed = pair
        known = (name for name in filtered_columns(options) if self._columns.fields.find(name))
        found = {name: self._columns.stored_name(file, name) for name in known if name not in listed.constants}
        stored_names = {name: stored for name, stored in found.items() if stored}
        return _LiveRows(wanted_row_groups(file, options, stored_names), listed.constants, listed.deleted_rows())

    def cut(self, part_size: int) -> list[Partition]:
        partitions: list[Partition] = []
        for file, (groups, constants, deleted) in zip(self.files, self._live, strict=True):
            for whole in cut_file(file, groups, part_size):
                stored = whole.stored_rows
                low, high = np.searchsorted(deleted, [stored.start, stored.stop]).tolist()
                counts = {"rows": len(stored) - (high - low), "first_row": stored.start - low}
                own = {field.name: getattr(whole, field.name) for field in fields(whole)} | counts
                deleted_here = deleted[low:high] - stored.start
                partitions.append(TablePartition(**own, table=self._columns, constants=constants, deleted=deleted_here))
        return partitions


def _may_match(snapshot: Snapshot, options: ReadOptions) -> Sequence[bool]:
    """Mark the files whose partition's values may pass the `filter`."""
    files = snapshot.files
    if not (options.filter and files):
        return [True] * len(files)
    names = [name for name in filtered_columns(options) if all(name in file.constants for file in files)]
    bounds = {name: Bounds.of_values(pa.concat_arrays([file.constants[name] for file in files])) for name in names}
    return may_match(options.filter, bounds, len(files)).tolist()


@dataclass
class TablePartition(ParquetPartition):
    """A run of the row groups of a table's file, without the rows that have been deleted."""

    table: _Columns
    constants: Mapping[str, pa.Array]
    deleted: np.ndarray  # among its stored rows, from 0

    @property
    def cache_key(self) -> Hashable:
        key = super().cache_key
        return key and (key, self.table)

    def own_batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        """Read the stored columns under the table's names, drop the deleted rows, and fill in what the file lacks."""
        found = {name: self.table.stored_name(self.file, name) for name in columns if name not in self.constants}
        stored_names = {name: stored for name, stored in found.items() if stored}
        read = {stored: columns[name] for name, stored in stored_names.items()}
        as_stored = ParquetPartition(
            self.file, self.row_groups, self.batch_rows, self.stored_rows, file_index=0, estimated_bytes=0
        )
        start = 0
        for batch in as_stored.own_batches(engine, read, diagnostics):
            kept = self._live_rows(start, batch.rows)
            rows = batch.rows if kept is None else len(kept)
            frame = {name: batch.frame[stored] for name, stored in stored_names.items()}
            if kept is not None:
                offsets = engine.arrays.asarray(kept)
                frame = {name: take_rows(engine, engine.decoded(column), offsets) for name, column in frame.items()}
            frame |= {
                name: self._repeat(engine, name, kind, rows) for name, kind in columns.items() if name not in frame
            }
            if rows:
                yield Batch(frame, rows)
            start += batch.rows

    def _live_rows(self, start: int, count: int) -> np.ndarray | None:
        """Give the offsets of the live rows among these stored ones, or None if all are."""
        low, high = np.searchsorted(self.deleted, [start, start + count])
        return np.delete(np.arange(count), self.deleted[low:high] - start) if low < high else None

    def _repeat(self, engine: Engine, name: str, wanted: ReadType, rows: int) -> Column:
        """Make a column that the file does not store: from its partition's value, its default, or nulls."""
        field = self.table.fields[name]
        value = self.constants.get(name, self.table.defaults.get(name))
        if value is None:
            return null_rows(engine, in_memory(wanted.dtype), field.schema.is_list, rows)
        one = self.convert(host_engine(), normalize(field.take(value)), name, field.taken_dtype, wanted, 0)
        return engine.repeat(one[0], rows)

    def locate(self, row: int) -> str:
        deleted_before = np.searchsorted(self.deleted - np.arange(len(self.deleted)), row, side="right")
        return super().locate(row + int(deleted_before))
