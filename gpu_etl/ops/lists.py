"""Operators on whole lists."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from gpu_etl.core.dtypes import FLOATS, NUMBERS, value_range
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import one_of
from gpu_etl.engines import portable
from gpu_etl.engines.base import Column, Engine
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten
from gpu_etl.ops.constants import finite
from gpu_etl.stats.extremes import Lengths

VALUE_COUNT = "value_count"
_PADDING_BYTES = 64
PAD_VALUE = "pad_value"  # a property, so that the padding is still known when an output is read back
MAX_PADDED_LENGTH = 100_000
_Index = Annotated[int, Field(gt=-(2**31), lt=2**31)]


def _with_lengths(column: ColumnSchema, shortest: int, longest: int) -> ColumnSchema:
    return replace(column, properties={**column.properties, VALUE_COUNT: {"min": shortest, "max": longest}})


@dataclass(frozen=True)
class ListSlice(Operator):
    """Take `[start:end]` of each list, as in Python, but a lone positive n is the first n. `pad` fills it up.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["seen"] >> ListSlice(-2, pad=True, pad_side="left")
    >>> ge.Workflow(graph).transform(pa.table({"seen": [[3, 4, 5], [6]]})).to_pydict()
    {'seen': [[4, 5], [0, 6]]}
    """

    takes_fractions = True

    start: _Index
    end: _Index | None = None
    pad: bool = False
    pad_value: Annotated[int | float | str | None, finite] = 0
    _: KW_ONLY
    pad_side: Annotated[str, one_of("right", "left")] = "right"

    def check(self) -> None:
        if self.pad and self._longest is None:
            raise OptionError("the slice has no greatest length to pad to. Count start and end from the same side.")
        if self.pad and (self._longest or 0) > MAX_PADDED_LENGTH:
            raise OptionError(
                f"every list would be padded to {self._longest:,} elements, and the limit is {MAX_PADDED_LENGTH:,}. "
                "Take a shorter slice, or leave out pad.",
                ("pad",),
            )
        if self.pad_side == "left" and not self.pad:
            raise OptionError("pad_side needs pad=True.", ("pad_side",))

    @property
    def _bounds(self) -> tuple[int, int | None]:
        """The start and end, as a Python slice takes them."""
        return (0, self.start) if self.start > 0 and self.end is None else (self.start, self.end)

    @property
    def _longest(self) -> int | None:
        """The greatest length that a slice can have, or None if that depends on the list."""
        start, end = self._bounds
        if end is None:
            return -start if start < 0 else None
        if (start < 0) == (end < 0):
            return max(0, end - start)
        return min(-start, end) if start < 0 else None

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in flatten(inputs):
            if not column.is_list:
                raise WorkflowError(
                    f"ListSlice needs lists, and {column.name} is {column.dtype}. Use Groupby or Split."
                )
            padding = self._padding(column) if self.pad else None
            compute = _Slice(self, column.dtype, padding)
            outputs.append(
                Output(self._describe(column, padding), column.name, compute=compute, pads=padding is not None)
            )
        return outputs

    def _describe(self, column: ColumnSchema, padding: Any) -> ColumnSchema:
        """Give the schema of the sliced column, with its new lengths and its padding."""
        properties = {name: value for name, value in column.properties.items() if name != VALUE_COUNT}
        schema = replace(column, properties=properties)
        longest = self._longest
        if longest is not None:
            schema = _with_lengths(schema, longest if self.pad else 0, longest)
        if padding is not None:
            schema = replace(schema, properties={**schema.properties, PAD_VALUE: padding})
        if column.table_size and not 0 <= (padding or 0) < column.table_size:
            schema = replace(schema, table_size=None)
        return schema.with_tags(Tags.LIST)

    def _padding(self, column: ColumnSchema) -> Any:
        """Give `pad_value` in the column's type, or refuse it if that would change it."""
        value = self.pad_value
        dtype = column.dtype
        if value is None:
            return None
        if isinstance(value, str):
            if dtype == "string":
                return value
        elif dtype != "string":
            low, high = value_range(dtype) if dtype in NUMBERS else (0, 0)  # times are padded only with 0
            is_in_range = low <= value <= high
            if is_in_range and dtype in FLOATS:
                return float(value)
            if is_in_range and value == int(value):
                return bool(value) if dtype == "bool" else int(value)
        raise WorkflowError(f"ListSlice cannot pad column {column.name}, of {dtype}, with {value!r}. Set pad_value.")


@dataclass(frozen=True)
class _Slice:
    """Slices and pads one column's lists."""

    op: ListSlice
    dtype: str
    value: Any
    label = "slice"

    @property
    def row_bytes(self) -> int:
        """The working memory for one row. Padding works on several words for each element that it gives."""
        return _PADDING_BYTES * (self.op._longest or 0) if self.op.pad else 0

    def __call__(self, engine: Engine, column: Column) -> Column:
        op = self.op
        lists = portable.sliced_lists(engine, column, *op._bounds)
        if not op.pad:
            return lists
        return portable.padded_lists(engine, lists, self.dtype, op._longest or 0, self.value, op.pad_side == "left")


@dataclass(frozen=True)
class ValueCount(Operator):
    """Store the lengths of the shortest and the longest fitted list as the property `value_count`.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["x"] >> ValueCount()).fit(pa.table({"x": [[1], [2, 3]]})).output_schema["x"].properties
    {'value_count': {'min': 1, 'max': 2}}
    """

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in flatten(inputs):
            schema = column
            lengths = Lengths((column.name,), column.dtype) if column.is_list else None
            fitted = results(lengths) if lengths else None
            if fitted and fitted.totals["values"]:
                schema = _with_lengths(column, int(fitted.totals["min"]), int(fitted.totals["max"]))
            outputs.append(Output(schema, column.name, statistic=lengths))
        return outputs
