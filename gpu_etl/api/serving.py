"""A fitted workflow applied to a row or a few, given as dicts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpu_etl.api.dataset import view_of
from gpu_etl.api.earlier import with_earlier
from gpu_etl.core.dotted import parent_in, value_at
from gpu_etl.core.dtypes import HEX, NULL
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.schema import ColumnSchema, Schema
from gpu_etl.engines.arrow_types import arrow_type, column_schema
from gpu_etl.engines.host.functions import from_series
from gpu_etl.execution.executor import execute
from gpu_etl.execution.inline import InlineRunner
from gpu_etl.execution.sinks.frames import FrameSink
from gpu_etl.plan import one_row
from gpu_etl.plan.columns import Columns, Given
from gpu_etl.plan.fitted import FittedGraph, Overrides, placeholder
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.view import View
from gpu_etl.sources.frame_source import FrameSource
from gpu_etl.sources.read_options import ReadOptions

Row = Mapping[str, Any]
_Types = frozenset[tuple[str, str]]  # of the columns that rows have in other types than the fitted ones
_NO_OPTIONS = ReadOptions()


class Serving:
    """Transforms rows by a fitted workflow.

    It needs no lock: it changes nothing but its caches, and two threads that fill one at once put in the same.
    """

    def __init__(self, fitted: FittedGraph) -> None:
        self.fitted = fitted
        self._inputs = fitted.schema()
        self._names = frozenset(self._inputs.column_names)
        self._dotted_names = [name for name in self._names if "." in name]
        self._looks_at_past = bool(fitted.time_operators)
        self._routes: dict[tuple[frozenset[str], bool, _Types], _Route] = {}

    def row(self, row: Row, earlier: Any = None) -> dict[str, Any] | None:
        """Transform one row, or give None if it is filtered out."""
        row = self._flatten(row)
        keys = row.keys()
        self._require_earlier(earlier)
        try:
            rows = self._route(keys, is_alone=True).transform_one(row, earlier)
        except DataError:  # the fitted types refuse a value, which the operators may yet take
            rows = self._route(keys, is_alone=True, other_types=self._other_types([row])).transform_one(row, earlier)
        if len(rows) > 1:
            raise WorkflowError(
                f"This row gives {len(rows)} rows, through a join on a repeated key. Use transform_rows."
            )
        return rows[0] if rows else None

    def rows(self, given: Iterable[Row], earlier: Any = None) -> list[dict[str, Any]]:
        """Transform rows that all have the same input columns."""
        if isinstance(given, Mapping) or not isinstance(given, Iterable):
            raise WorkflowError("transform_rows takes a list of dicts. For one, use transform_row.")
        rows = list(map(self._flatten, given))
        self._require_earlier(earlier)
        present = self._names.intersection(set().union(*rows))
        for number, row in enumerate(rows, 1):
            if missing := sorted(present - row.keys()):
                raise DataError(f"Row {number} has no key '{missing[0]}', which others have. For null, give None.")
        try:
            return self._route(present, is_alone=False).batch(rows, earlier) if rows else []
        except DataError:
            return self._route(present, is_alone=False, other_types=self._other_types(rows)).batch(rows, earlier)

    def _flatten(self, row: Any) -> Row:
        """Add the values that a row has within dicts, under their dotted names."""
        _require_mapping(row)
        if not self._dotted_names:
            return row
        flat = dict(row)
        for name in self._dotted_names:
            if name not in row and (parent := parent_in(row, name)):
                if isinstance(row[parent], str | bytes | int):
                    raise DataError(f"{parent} holds {row[parent]!r:.40}, and has to be a dict that may have {name}.")
                is_empty_map = row[parent] == [] and not self._inputs[name].is_list
                flat[name] = None if is_empty_map else value_at(row, name)
        return flat

    def _require_earlier(self, earlier: Any) -> None:
        if self._looks_at_past and earlier is None:
            self.fitted.require_earlier("or `earlier=[]` if there are none")

    def _other_types(self, rows: Sequence[Row]) -> _Types:
        """Find the columns that these rows have in other types than the fitted ones."""
        found = set()
        for fitted in self._inputs:
            if fitted.name in rows[0]:
                array = _to_array(fitted, [row[fitted.name] for row in rows])
                dtype = column_schema(fitted.name, array.type).dtype
                if dtype not in (NULL, fitted.dtype):
                    found.add((fitted.name, dtype))
        return frozenset(found)

    def _route(self, keys: Iterable[str], is_alone: bool, other_types: _Types = frozenset()) -> "_Route":
        """Give the route for rows with these keys and types, which is made on first use."""
        absent = self._names.difference(keys)
        cache_key = absent, is_alone, other_types
        route = self._routes.get(cache_key)
        if route is not None:
            return route
        given = {column.name: placeholder(column) for column in self._inputs if column.name not in absent}
        given |= {key: placeholder(replace(self._inputs[key], dtype=dtype)) for key, dtype in other_types}
        given |= {key: placeholder(ColumnSchema(key, "int64")) for key in map(str, keys) if key not in self._names}
        fitted = self.fitted
        if is_alone or absent:  # one row is never the fitted data, and nor are rows that lack its target
            fitted = replace(fitted, overrides=Overrides(out_of_fold=False))
        route = self._routes[cache_key] = _Route(fitted.apply(Given(given)), self._inputs)
        return route


def _require_mapping(row: Any) -> Row:
    if type(row) is dict or isinstance(row, Mapping):
        return row
    raise WorkflowError(f"A row is a dict from column names to values, not {row!r:.80}.")


class _Route:
    """Transforms rows that have certain keys. Plain Python computes what it can, and the engine the rest."""

    def __init__(self, columns: Columns, inputs: Schema) -> None:
        self._inputs = inputs
        self._whole = Projection.of_columns(columns)
        compiled = {name: one_row.compiled(given, inputs) for name, given in self._whole.expressions.items()}
        self._in_python = [(name, function) for name, function in compiled.items() if function]
        rest = [name for name, function in compiled.items() if not function]
        if not rest:  # work on whole rows, such as a filter, runs only if the engine is asked for some column
            rest = list(columns)[: len(self._whole.stages)]
        self._rest = Projection.of_columns({name: columns[name] for name in rest}) if rest else None

    def transform_one(self, row: Row, earlier: Any) -> list[dict[str, Any]]:
        """Transform one row. A filter may leave none of it, and a join may give several."""
        try:
            values = {name: function(row) for name, function in self._in_python}
        except one_row.UNUSUAL:
            return self.batch([row], earlier)
        if self._rest is None:
            return [values]
        merged = [values | more for more in self._run_on_engine(self._rest, [row], earlier)]
        return [{name: both[name] for name in self._whole.expressions} for both in merged]

    def batch(self, rows: Sequence[Row], earlier: Any) -> list[dict[str, Any]]:
        """Transform rows together: in plain Python if that can do everything, and otherwise all on the engine."""
        if self._rest is None and len(rows) > 1:
            try:
                return [{name: function(row) for name, function in self._in_python} for row in rows]
            except one_row.UNUSUAL:
                pass
        return self._run_on_engine(self._whole, rows, earlier)

    def _run_on_engine(self, projection: Projection, rows: Sequence[Row], earlier: Any) -> list[dict[str, Any]]:
        names = [name for name in projection.source_reads if name in rows[0]]  # the others are the events' alone
        columns = {name: _to_array(self._inputs[name], [row[name] for row in rows]) for name in names}
        source = FrameSource(pa.table(columns), _NO_OPTIONS, "the given rows")
        view = with_earlier(View(source, "rows", for_training=False), earlier, view_of)
        return execute(projection, FrameSink(), view, InlineRunner()).to_pylist()


def _to_array(fitted: ColumnSchema, values: list[Any]) -> pa.Array:
    """Turn one column's values into an Arrow array, and refuse a form that the fitted column did not have."""
    try:
        array = from_series(values)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise DataError(f"Column {fitted.name} of the given rows does not have one type ({error}).") from None
    found = column_schema("", array.type)
    if found.dtype == NULL and not found.is_list:
        return pa.nulls(len(values), arrow_type(fitted.dtype, fitted.is_list))
    if found.is_list != fitted.is_list or (fitted.dtype == HEX and found.dtype not in ("string", NULL)):
        wanted = "hex text" if fitted.dtype == HEX else "one value"
        if fitted.is_list and not found.is_list:
            wanted = "a list"
        raise DataError(f"Column {fitted.name} holds {array.drop_null()[0].as_py()!r:.80}, and was fitted on {wanted}.")
    return array
