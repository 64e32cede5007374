"""Reading a table that an operator is given, whole and in this process."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import in_memory, is_supported
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import Schema, type_label
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, column_schema
from gpu_etl.engines.base import Frame, concat_frames
from gpu_etl.sources.opening import open_source
from gpu_etl.sources.partition import Restart
from gpu_etl.sources.read_options import ReadOptions
from gpu_etl.sources.source import Source
from gpu_etl.sources.text.float_keys import GUESSED_FLOAT, refuse_merging, spellings_in
from gpu_etl.storage.location import Location, storage_errors

PART_BYTES = 1 << 26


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
    options = ReadOptions()
    if isinstance(given, Mapping) and is_path(given):
        options = ReadOptions.from_mapping(given.get("read") or {}, "read")
        given = given["path"]
    elif isinstance(given, Mapping):
        try:
            given = pa.table(dict(given))
        except (pa.ArrowException, TypeError) as error:
            raise WorkflowError(f"expected `path`, or columns of one length and one type each ({error}).") from None
    elif hasattr(given, "to_ddf"):
        given = given.to_arrow()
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
                return _read(source, names or source.schema.column_names)
            except Restart as restart:
                source.learn(restart)


def _read(source: Source, names: Sequence[str]) -> Frame:
    """Read these columns of every partition into one frame."""
    columns = list(source.schema.select_by_name(names))
    for column in columns:
        if not is_supported(column.dtype):
            raise WorkflowError(
                f"The table's column {column.name} is {type_label(column)}. Leave it out, or convert it."
            )
    source.check(names)
    types = {name: source.read_type(name) for name in names}
    frames = [
        batch.frame
        for partition in source.stream(PART_BYTES)
        for batch in partition.batches(host_engine(), types, Diagnostics())
    ]
    empty = {c.name: pa.array([], arrow_type(in_memory(c.dtype), c.is_list)) for c in columns}
    return concat_frames(host_engine(), frames or [empty])


def schema_of_frame(frame: Frame) -> Schema:
    """Give the schema of a frame of Arrow arrays."""
    return Schema(column_schema(name, column.type) for name, column in frame.items())
