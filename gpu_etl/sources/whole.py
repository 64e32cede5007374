"""Reading a table that an operator is given, from start to end and in this process."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import in_memory, is_supported
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import Schema, type_label
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, column_schema
from gpu_etl.engines.base import Frame, concat_frames
from gpu_etl.engines.digest import Digest
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.partition import Restart
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.sources.text.float_keys import GUESSED_FLOAT, refuse_merging, spellings_in
from gpu_etl.stats.table import Table
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location

T = TypeVar("T")

PART_BYTES = 1 << 25


def is_path(given: object) -> bool:
    """Tell whether this is a path, a list of them, or a mapping with `path` and perhaps `read`."""
    if isinstance(given, Mapping):
        return "path" in given and given.keys() <= {"path", "read"}
    paths = given if isinstance(given, list | tuple) and given else [given]
    return all(isinstance(path, str | os.PathLike | Location) for path in paths)


def read_whole(
    given: Any, names: Sequence[str] | None = None, as_text: Sequence[str] = (), keys: Sequence[str] = ()
) -> Frame:
    """Read a frame, a Dataset, a dict of lists or what `is_path` takes, onto the host. `names` picks columns.

    With `as_text`, no type is guessed for those columns of a text file, or for its only one. No guessed type
    merges two values of the `keys`.
    """
    data, options = parse_given(given)
    return read_frames(data, options, lambda frames: concat_frames(host_engine(), list(frames)), names, as_text, keys)


def parse_given(given: Any) -> tuple[Any, ReadOptions]:
    """Split what `read_whole` takes into a frame, a Dataset or paths, and the options to read it with."""
    if not isinstance(given, Mapping):
        return given, ReadOptions()
    if is_path(given):
        return given["path"], ReadOptions.from_mapping(given.get("read") or {}, "read")
    try:
        return pa.table(dict(given)), ReadOptions()
    except (pa.ArrowException, TypeError) as error:
        raise WorkflowError(f"expected `path`, or columns of one length and one type each ({error}).") from None


def read_frames(
    given: Any,
    options: ReadOptions,
    consume: Callable[[Iterator[Frame]], T],
    names: Sequence[str] | None = None,
    as_text: Sequence[str] = (),
    keys: Sequence[str] = (),
) -> T:
    """Hand a table's host frames, of which there is at least one, to `consume`, and give what it returns.

    If text turns out to have other types than it seemed to, `consume` is called again from the start.
    """
    if hasattr(given, "to_ddf"):  # a Dataset, which runs its own workflows
        return given._read_frames(names, consume)
    if options.filter:
        raise WorkflowError("this table takes no `filter`. Give it as a Dataset, or join it in `prepare`.")
    with storage_errors():
        source = open_source(given, options)
        source.expect_names([*(names or ()), *as_text, *keys])
        if as_text and source.format == "text":
            plain = [name for name in source.schema.column_names if name in as_text or len(source.schema) == 1]
            source = open_source(given, replace(options, dtypes=dict.fromkeys(plain, "string") | options.dtypes))
            source.expect_names(as_text)
        while True:
            try:
                floats = [name for name in keys if name in source.schema and source.read_type(name) == GUESSED_FLOAT]
                if floats:
                    refuse_merging(spellings_in(source.stream(PART_BYTES), floats))
                return consume(_read(source, names or source.schema.column_names))
            except Restart as restart:
                source.learn(restart)


def _read(source: Source, names: Sequence[str]) -> Iterator[Frame]:
    """Yield these columns of every batch, or an empty frame if there is none."""
    columns = list(source.schema.select_by_name(names))
    for column in columns:
        if not is_supported(column.dtype):
            raise WorkflowError(
                f"The table's column {column.name} is {type_label(column)}. Leave it out, or convert it."
            )
    source.check(names)
    types = {name: source.read_type(name) for name in names}
    is_empty = True
    for partition in source.stream(PART_BYTES):
        for batch in partition.batches(host_engine(), types, Diagnostics()):
            is_empty = False
            yield {name: batch.frame[name] for name in names}
    if is_empty:
        yield {c.name: pa.array([], arrow_type(in_memory(c.dtype), c.is_list)) for c in columns}


def schema_of_frame(frame: Frame) -> Schema:
    """Give the schema of a frame of Arrow arrays."""
    return Schema(column_schema(name, column.type) for name, column in frame.items())


def table_digest(table: Table) -> Digest:
    """Digest the rows of a table that the user has given."""
    schema = schema_of_frame(next(table.frames()))
    return sum((host_engine().digest(frame, schema) for frame in table.frames()), Digest())
