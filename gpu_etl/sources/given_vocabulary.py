"""Vocabularies that users supply: values in order, our own tables, and NVTabular's `unique.<column>.parquet`."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpu_etl.core.dtypes import FLOATS, HEX, SIGNED, can_cast, in_memory
from gpu_etl.core.errors import WorkflowError
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import column_schema, normalize
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers
from gpu_etl.engines.host.functions import from_series
from gpu_etl.engines.keyed.keys import key_of
from gpu_etl.engines.steps import Cast, StepFault
from gpu_etl.sources.frames import frame_kind
from gpu_etl.sources.whole import is_path, read_whole
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.files import list_files
from gpu_etl.storage.location import Location

_OLDER = (
    "so it may be from an NVTabular before 23.06, which numbered differently. Copy {meta} beside it; or read its "
    "values yourself, and give those that are to have the ids from 3 on."
)


class _Columns(NamedTuple):
    """The columns of a supplied vocabulary, before they are checked."""

    values: pa.Array
    counts: pa.Array | None = None
    ids: pa.Array | None = None


def read_vocabulary(given: Any) -> Frame:
    """Read a vocabulary from a frame, a path or a sequence of values.

    The result has the columns `value` and `count`, and also `id` if the source fixes where the ids start.
    """
    if frame_kind(given) or (is_path(given) and not isinstance(given, list | tuple)):
        frame = read_whole(given, as_text=["value"])
        if isinstance(given, dict) or frame_kind(given):
            return _build_vocabulary(_find_columns(frame))
        with storage_errors():
            location = Location.of(given)
            if location.name.startswith("unique."):
                return _read_nvtabular(location, frame)
        return _build_vocabulary(_find_columns(frame))
    try:
        values = normalize(given.to_arrow() if hasattr(given, "to_arrow") else from_series(given))
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise WorkflowError(f"expected a path, or values of one type in order ({error}).") from None
    return _build_vocabulary(_Columns(values))


def _find_columns(frame: Frame) -> _Columns:
    """Pick a vocabulary's columns from a table, in the order of their ids. A lone column may have any name."""
    if "value" not in frame and len(frame) > 1:
        raise WorkflowError(f"expected one column, or `value` and `id`, but the table has {', '.join(frame)}.")
    if "id" in frame and len(frame) > 1:
        order = pc.sort_indices(frame["id"])
        frame = {name: column.take(order) for name, column in frame.items()}
    own = frame if len(frame) > 1 else {"value": next(iter(frame.values()))}
    return _Columns(own["value"], own.get("count"), own.get("id"))


def _read_nvtabular(file: Location, frame: Frame) -> Frame:
    """Convert NVTabular's `unique.<column>.parquet`. The first id is in its meta file, or else in its pandas index."""
    counts = [name for name in frame if name.endswith("_size") and len(frame) > 1][-1:]
    names = [name for name in frame if name not in counts]
    if len(names) != 1:
        raise WorkflowError(f"{file} is the vocabulary of a combo, which cannot be supplied.")
    meta = file.parent / file.name.replace("unique.", "meta.", 1)
    if meta.exists():
        kinds = {name: column.to_pylist() for name, column in read_whole(meta).items()}
        first = kinds["offset"][kinds["kind"].index("unique")]
    else:
        with list_files([file])[0].location.open() as stream:
            [index, *_] = (pq.read_schema(stream).pandas_metadata or {}).get("index_columns") or [None]
        first = index.get("start", 0) if isinstance(index, dict) else 0
        if first < 3:
            raise WorkflowError(f"{file} does not say where its ids start, {_OLDER.format(meta=meta.name)}")
    return _build_vocabulary(_Columns(frame[names[0]], frame[counts[0]] if counts else None), first)


def _build_vocabulary(columns: _Columns, first: int | None = None) -> Frame:
    """Check supplied columns, and make a frame of them. `first` is the first id, where the columns have no ids."""
    values, counts, ids = columns
    if values.null_count or pa.types.is_list(values.type):
        raise WorkflowError("the vocabulary holds a null or a list. Null always has the id 1, so leave it out.")
    if ids is not None and len(ids):
        first = ids[0].as_py()
        if not isinstance(first, int) or first < 3 or ids.cast(pa.int64()) != host_engine().sequence(first, len(ids)):
            raise WorkflowError("the vocabulary's ids must go up by one, from 3 or higher.")
    frame = {"value": values, "count": pa.array(np.zeros(len(values), np.int64)) if counts is None else counts}
    frame["count"] = frame["count"].cast(pa.int64()).fill_null(0)
    return frame if first is None else frame | {"id": host_engine().sequence(first, len(values))}


def typed_vocabulary(given: Frame, name: str, dtype: str, first_id: int) -> Frame:
    """Cast a supplied vocabulary to its column's type and number it from `first_id`, as a fit would have."""
    values = given["value"]
    own = column_schema("", values.type).dtype if len(values) else "null"
    advice = "Declare the column's type in `dtypes`: `hex`, if NVTabular read it so."
    if (dtype == "string" and own not in (dtype, "null")) or not can_cast(own, in_memory(dtype)):
        raise WorkflowError(f"Column {name} is {dtype}, but its supplied vocabulary is {own}. {advice}")
    try:
        if dtype in (HEX, "uint64") and own in SIGNED + FLOATS:  # NVTabular reads hex as signed 32 bits
            words = buffers.words(host_engine().apply_steps(values, own, [Cast("int64")])[0])
            own = "int64"
            values = pa.array(np.where((words < 0) & (words >= -(2**31)), words + 2**32, words))
        values = host_engine().apply_steps(values, own, [Cast(dtype)])[0]
    except StepFault as fault:
        raise WorkflowError(f"Column {name} is {dtype}, but its vocabulary holds {fault.value!r}. {advice}") from None
    if values.null_count:
        raise WorkflowError(f"The supplied vocabulary of {name} holds a null, which always has the id 1.")
    tally = key_of(host_engine(), values).value_counts()
    if len(tally) < len(values):
        twice = tally.filter(pc.greater(tally.field("counts"), 1))[0]["values"].as_py()
        raise WorkflowError(f"The supplied vocabulary of {name} holds {twice!r} twice.")
    return {"value": values, "id": host_engine().sequence(first_id, len(values)), "count": given["count"]}
