"""The three ways in which a request is computed, from the quickest to the most general.

Plain Python does one row. The engine does a batch in one step. The executor does whatever needs a plan, and words
every error: the quicker ways give up at anything unusual, and leave it to the next.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa

from gpu_etl.api.dataset import view_of
from gpu_etl.api.earlier import with_earlier
from gpu_etl.api.given_columns import to_array
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import HEX, is_supported
from gpu_etl.core.errors import DataError, RowFault
from gpu_etl.core.reporting import report
from gpu_etl.core.schema import Schema
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import arrow_type, elements
from gpu_etl.engines.base import Frame, concat_frames, frame_rows
from gpu_etl.engines.portable import null_rows
from gpu_etl.execution.executor import execute
from gpu_etl.execution.inline import InlineRunner
from gpu_etl.execution.sinks.frames import FrameSink
from gpu_etl.plan import one_row
from gpu_etl.plan.columns import Columns
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.view import View
from gpu_etl.sources.frame_source import FramePartition, FrameSource
from gpu_etl.sources.read_options import ReadOptions

Row = Mapping[str, Any]
_LABEL = "the given rows"
_NO_OPTIONS = ReadOptions()
_CONVERTER = FramePartition(None, _LABEL, file_index=0, estimated_bytes=0)
_MOST_COPIES = 1 << 20  # of rows that a join repeats, at a time


class Route:
    """Transforms requests that have certain columns, in certain types."""

    def __init__(self, columns: Columns, inputs: Schema) -> None:
        self._columns = columns
        self._inputs = inputs
        self.whole = BatchRoute(columns)

    @cached_property
    def _in_python(self) -> list[tuple[str, one_row.OfRow]]:
        """The outputs that plain Python can compute, with their functions."""
        expressions = self.whole.projection.expressions
        compiled = {name: one_row.compiled(expression, self._inputs) for name, expression in expressions.items()}
        return [(name, function) for name, function in compiled.items() if function]

    @cached_property
    def _rest(self) -> "BatchRoute | None":
        """The route for what the engine has to add to that."""
        in_python = dict(self._in_python)
        names = [name for name in self._columns if name not in in_python]
        if not names and self.whole.projection.stages:  # a filter runs only if the engine is asked for some column
            names = [next(iter(self._columns))]
        return BatchRoute({name: self._columns[name] for name in names}) if names else None

    def transform_one(self, row: Row, earlier: Any) -> list[dict[str, Any]]:
        """Transform one row. A filter may leave none of it, and a join may give several."""
        try:
            values = {name: function(row) for name, function in self._in_python}
        except one_row.UNUSUAL:
            return self._run_on_engine(self.whole, [row], earlier)
        if self._rest is None:
            return [values]
        merged = [values | more for more in self._run_on_engine(self._rest, [row], earlier)]
        return [{name: both[name] for name in self._columns} for both in merged]

    def transform_rows(self, rows: Sequence[Row], earlier: Any) -> list[dict[str, Any]]:
        """Transform rows together: in plain Python if that can do everything, and otherwise all on the engine."""
        if self._rest is None and len(rows) > 1:
            with suppress(*one_row.UNUSUAL):
                return [{name: function(row) for name, function in self._in_python} for row in rows]
        return self._run_on_engine(self.whole, rows, earlier)

    def _run_on_engine(self, route: "BatchRoute", rows: Sequence[Row], earlier: Any) -> list[dict[str, Any]]:
        names = [name for name in route.reads if name in rows[0]]  # the others are the events' alone
        frame = {name: to_array(self._inputs[name], [row[name] for row in rows]) for name in names}
        return pa.table(route.transform(frame, earlier)).to_pylist()


class BatchRoute:
    """Computes some output columns from a frame of Arrow arrays."""

    def __init__(self, columns: Columns) -> None:
        self.projection = Projection.of_columns(columns)
        self.reads = self.projection.source_reads
        self._engine = host_engine()
        self._needs_plan = any(stage.needs_all_rows for stage in self.projection.stages)

    def transform(self, frame: Frame, earlier: Any) -> Frame:
        if not self._needs_plan:
            with suppress(RowFault, DataError, pa.ArrowException):
                return self._compute(frame)
        table = pa.table({name: frame[name] for name in self.reads if name in frame})
        view = View(FrameSource(table, _NO_OPTIONS, _LABEL), "rows", for_training=False)
        result = execute(self.projection, FrameSink(), with_earlier(view, earlier, view_of), InlineRunner())
        return {name: result[name].combine_chunks() for name in result.column_names}

    def _compute(self, given: Frame) -> Frame:
        """Compute the columns in one step, after any filters and joins."""
        engine = self._engine
        frame = {name: self._convert(name, given[name]) for name in self.reads}
        for stage in self.projection.stages:
            if frame_rows(frame):
                frame = concat_frames(engine, [part.frame for part in stage.select(engine, frame, frame, _MOST_COPIES)])
        if not frame_rows(frame):  # a user's function is never called with no rows
            return {own.name: null_rows(engine, own.dtype, own.is_list, 0) for own in self.projection.schema}
        diagnostics = Diagnostics()
        computed = self.projection.compute(engine, frame, diagnostics)
        report(diagnostics)
        return computed

    def _convert(self, name: str, array: pa.Array) -> pa.Array:
        """Bring an array to the type that its column is read as."""
        wanted = self.reads[name]
        if wanted.dtype != HEX and array.type == arrow_type(wanted.dtype):
            return self._engine.from_arrow(array)
        stored = self._engine.dtype_of(array)
        values = elements(array).type
        if not is_supported(stored) or pa.types.is_decimal(values) or pa.types.is_dictionary(values):
            raise DataError(f"Only a source knows how to read {array.type}.")
        return _CONVERTER.convert(self._engine, self._engine.from_arrow(array), name, stored, wanted, 0)
