"""A fitted workflow applied to a request: a row or a few as dicts, or a batch of columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from gpu_etl.api.given_columns import to_array, to_frame, to_numpy
from gpu_etl.api.routes import Route, Row
from gpu_etl.core.dotted import parent_in, value_at
from gpu_etl.core.dtypes import NULL
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.arrow_types import column_schema
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.plan.columns import Given
from gpu_etl.plan.fitted import FittedGraph, Overrides, placeholder

_Types = frozenset[tuple[str, str]]  # of the columns that rows have in other types than the fitted ones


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
        self._routes: dict[tuple[frozenset[str], bool, _Types], Route] = {}

    def row(self, row: Row, earlier: Any = None) -> dict[str, Any] | None:
        """Transform one row, or give None if it is filtered out."""
        row = self._flatten(row)
        keys = row.keys()
        self._require_earlier(earlier)
        try:
            rows = self._route(keys, is_alone=True).transform_one(row, earlier)
        except DataError:  # the fitted types refuse a value, which the operators may yet take
            other_types = self._other_types(self._as_frame([row]))
            rows = self._route(keys, is_alone=True, other_types=other_types).transform_one(row, earlier)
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
            return self._route(present, is_alone=False).transform_rows(rows, earlier) if rows else []
        except DataError:
            other_types = self._other_types(self._as_frame(rows))
            return self._route(present, is_alone=False, other_types=other_types).transform_rows(rows, earlier)

    def batch(self, columns: Any, earlier: Any = None) -> dict[str, Array]:
        """Transform a mapping of columns into NumPy arrays."""
        if isinstance(columns, pa.Table | pa.RecordBatch):
            columns = _columns_of(pa.table(columns))
        if not isinstance(columns, Mapping):
            raise WorkflowError(
                f"transform_batch takes a dict from column names to arrays, not {type(columns).__name__}. "
                "For a list of dicts use transform_rows, and for a frame transform."
            )
        self._require_earlier(earlier)
        route = self._route(columns, is_alone=False).whole
        frame = to_frame(columns, self._inputs)
        try:
            computed = route.transform(frame, earlier)
        except DataError:
            route = self._route(columns, is_alone=False, other_types=self._other_types(frame)).whole
            computed = route.transform(frame, earlier)
        return {column.name: to_numpy(computed[column.name], column) for column in route.projection.schema}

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

    def _as_frame(self, rows: Sequence[Row]) -> Frame:
        present = [fitted for fitted in self._inputs if fitted.name in rows[0]]
        return {fitted.name: to_array(fitted, [row[fitted.name] for row in rows]) for fitted in present}

    def _other_types(self, frame: Frame) -> _Types:
        """Find the columns that a frame has in other types than the fitted ones."""
        dtypes = {name: column_schema(name, array.type).dtype for name, array in frame.items()}
        return frozenset((name, own) for name, own in dtypes.items() if own not in (NULL, self._inputs[name].dtype))

    def _route(self, keys: Iterable[str], is_alone: bool, other_types: _Types = frozenset()) -> Route:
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
        route = self._routes[cache_key] = Route(fitted.apply(Given(given)), self._inputs)
        return route


def _columns_of(table: pa.Table) -> dict[str, Any]:
    """Give a table's columns by name, with the fields of its structs under their dotted names."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return dict(zip(table.column_names, table.columns, strict=True))


def _require_mapping(row: Any) -> None:
    if type(row) is not dict and not isinstance(row, Mapping):
        raise WorkflowError(f"A row is a dict from column names to values, not {row!r:.80}.")
