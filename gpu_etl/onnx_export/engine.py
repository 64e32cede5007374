"""The primitives of the Engine protocol that work row by row, as ONNX operators."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NoReturn, cast

import pyarrow as pa

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines import host_engine
from gpu_etl.engines.arrow_types import column_schema, normalize
from gpu_etl.engines.base import Column, Engine, IdRule
from gpu_etl.engines.portable import SIGN, lists_of_runs, ordered_words, running_totals, take_runs_by_id
from gpu_etl.engines.steps import Step
from gpu_etl.onnx_export import arrays, steps, text
from gpu_etl.onnx_export.columns import (
    Lists,
    Traced,
    Values,
    all_valid,
    held_as,
    host_data,
    traced,
    with_elements,
    zero_of,
)
from gpu_etl.onnx_export.tensors import NotExportable, Tensor, elementwise, where

_MISSING = -1
_ESCAPED_IN_KEYS = r"(?s).*[\x00\x01].*"


def _or_host(method: Callable[..., Any]) -> Callable[..., Any]:
    """Have the CPU engine's method of the same name do the work if no argument is traced, as for a table's own rows."""

    @wraps(method)
    def either(engine: "OnnxEngine", *arguments: Any) -> Any:
        if any(isinstance(argument, Traced | Tensor) for argument in arguments):
            return method(engine, *arguments)
        return getattr(host_engine(), method.__name__)(*arguments)

    return either


class OnnxEngine:
    """Records what is computed, where the other engines compute it. `Engine` documents each method.

    A column is `Traced`, or else an Arrow array of fitted values, which becomes a constant where it meets a traced one.
    Where the other engines would stop at a row, this one adds a mask of such rows to `faults`.
    """

    name = "onnx"
    out_of_memory: tuple[type[Exception], ...] = ()

    arrays = arrays

    from_arrow = staticmethod(normalize)

    def __init__(self) -> None:
        self.faults: list[Tensor] = []

    @property
    def as_engine(self) -> Engine:
        """Itself, for code that takes any engine. What such code calls beyond these methods needs all the rows."""
        return cast(Engine, self)

    @_or_host
    def to_arrow(self, column: Traced) -> NoReturn:
        raise NotExportable("its work is Arrow's or Python's, and has no form in ONNX")

    def first_fault(self, mask: Tensor) -> None:
        self.faults.append(mask)

    def note_faults(self, column: Traced, is_wrong: Tensor) -> None:
        """Flag the rows that hold the marked values of a column, or the marked elements of its lists."""
        if isinstance(column, Values):
            self.faults.append(is_wrong)
        elif is_wrong.uniform is not False:
            wrong_before = running_totals(self.as_engine, is_wrong.astype("int64"))[column.edges]
            self.faults.append(wrong_before[1:] > wrong_before[:-1])

    def decoded(self, column: Column) -> Column:
        return column

    @_or_host
    def dtype_of(self, column: Traced) -> str:
        return self.unlisted(column)[0].dtype

    @_or_host
    def length(self, column: Traced) -> Tensor:
        return column.data.size if isinstance(column, Values) else column.edges.size - 1

    @_or_host
    def count_nulls(self, column: Traced) -> tuple[int, int]:
        """Tell only whether there may be values, and nulls."""
        known = self.unlisted(column)[0].valid.uniform
        return int(known is not False), int(known is not True)

    def sequence(self, start: int, length: int) -> pa.Array:
        return host_engine().sequence(start, length)

    def repeat(self, value: pa.Scalar, rows: Tensor) -> Traced:
        kind = column_schema("", value.type)
        valid = arrays.full(rows, value.is_valid, "bool")
        if kind.is_list:
            return self.take(pa.repeat(value, 1), self.from_words(arrays.zeros(rows, "int64"), "int64"))
        constant = zero_of(kind.dtype)
        if value.is_valid:
            constant = value.as_py() if kind.dtype == "string" else host_data(pa.repeat(value, 1))[0]
        return Values(kind.dtype, arrays.full(rows, constant, held_as(kind.dtype)), valid)

    def apply_steps(self, column: Traced, dtype: str, chain: Sequence[Step]) -> tuple[Traced, list[int]]:
        elements, is_wrong = steps.apply_steps(self.unlisted(column)[0], chain)
        self.note_faults(column, is_wrong)
        return with_elements(column, elements), [0] * len(chain)

    def is_null(self, column: Traced) -> Traced:
        return with_elements(column, self.from_words(~self.unlisted(column)[0].valid, "bool"))

    @_or_host
    def validity(self, column: Traced) -> Tensor:
        return column.valid

    @_or_host
    def words(self, column: Values) -> Tensor:
        return arrays.float_bits(column.data) if column.dtype in FLOATS else column.data

    @_or_host
    def from_words(self, words: Tensor, dtype: str, valid: Tensor | None = None) -> Values:
        return Values(dtype, words.astype("int64"), all_valid(words) if valid is None else valid)

    def from_reals(self, values: Tensor, valid: Tensor | None = None) -> Values:
        return Values("float64", values, all_valid(values) if valid is None else valid)

    def transcendental(self, name: str, values: Tensor) -> Tensor:
        return getattr(arrays, name)(values)

    def are_equal(self, first: Values, second: Values) -> Tensor:
        return first.data == second.data

    def choose(self, mask: Tensor, chosen: Traced, other: Traced) -> Traced:
        if isinstance(chosen, Values) and isinstance(other, Values):
            return Values(chosen.dtype, where(mask, chosen.data, other.data), where(mask, chosen.valid, other.valid))
        rows = arrays.arange(mask.size, "int64")
        return self.take(self.concat([chosen, other]), self.from_words(where(mask, rows, rows + mask.size), "int64"))

    def hashes(self, column: Values) -> Tensor:
        return _murmur(column)

    def joined_keys(self, members: Sequence[Values]) -> Values:
        """Spell keys as docs/formats.md says. ONNX cannot escape the bytes 0 and 1, so a text with one is flagged."""
        parts: list[Any] = []
        for member in members:
            if member.dtype == "string":
                spelt = member.data
                self.faults.append(member.valid & text.matches(spelt, _ESCAPED_IN_KEYS))
            else:
                spelt = text.spell_words(ordered_words(self.as_engine, member, member.dtype) ^ SIGN)
            parts += ["\0", where(member.valid, text.concatenate(["+", spelt]), "")]
        keys = text.concatenate(parts[1:])
        return Values("string", keys, all_valid(keys))

    @_or_host
    def unlisted(self, column: Traced) -> tuple[Values, Tensor | None]:
        return (column.elements, column.edges) if isinstance(column, Lists) else (column, None)

    def listed(self, elements: Values, edges: Tensor, valid: Tensor) -> Lists:
        return Lists(elements, edges, valid)

    def list_rows(self, edges: Tensor) -> Tensor:
        lists_ending_at = arrays.tally(edges[1:], edges[-1] + 1)
        return arrays.cumsum(lists_ending_at)[:-1]

    @_or_host
    def take(self, column: Column, rows: Values) -> Traced:
        column = traced(column)
        valid = column.valid[rows.data]
        if isinstance(column, Values):
            return Values(column.dtype, column.data[rows.data], valid)
        starts = column.edges[rows.data]
        return lists_of_runs(self.as_engine, column.elements, starts, column.edges[rows.data + 1] - starts, valid)

    def take_runs(self, column: Values, starts: Tensor, edges: Tensor) -> Values:
        return take_runs_by_id(self.as_engine, column, starts, edges)

    def concat(self, columns: Sequence[Column]) -> Traced:
        parts = list(map(traced, columns))
        valid = arrays.concatenate([part.valid for part in parts])
        if isinstance(parts[0], Values):
            return Values(parts[0].dtype, arrays.concatenate([part.data for part in parts]), valid)
        lengths = arrays.concatenate([part.edges[1:] - part.edges[:-1] for part in parts])
        elements = cast(Values, self.concat([part.elements for part in parts]))
        return Lists(elements, running_totals(self.as_engine, lengths), valid)

    def build_lookup(self, batches: Iterable[tuple[pa.Array, pa.Array]], rows: int) -> "_Lookup":
        keys, ids = (host_engine().concat(parts) for parts in zip(*batches, strict=True))
        return _Lookup(host_data(keys), host_data(ids))


@dataclass(frozen=True, eq=False)
class _Lookup:
    """The engine's Lookup: distinct keys and their ids, as `host_data` gives them."""

    keys: Any
    ids: Any

    def probe(self, column: Traced, rule: IdRule) -> Traced:
        values = column.elements if isinstance(column, Lists) else column
        default = rule.unknown if rule.buckets == 1 else _MISSING
        if len(self.keys):
            ids = text.encode_labels(values.data, self.keys, self.ids, default)
        else:  # a table with no keys may have another type than the values
            ids = arrays.full(values.data.size, default, "int64")
        if rule.buckets > 1:
            ids = where(ids == _MISSING, rule.unknown + _murmur(values) % rule.buckets, ids)
        return with_elements(column, Values(rule.dtype, where(values.valid, ids, rule.null), all_valid(ids)))


def _murmur(column: Values) -> Tensor:
    """Give each value's MurmurHash3. A whole float hashes as its integer does, and any other as its bits."""
    data = column.data
    if column.dtype in FLOATS:
        is_whole = (arrays.floor(data) == data) & (data >= -(2.0**63)) & (data < 2.0**63)
        data = where(is_whole, data.astype("int64"), arrays.float_bits(data))
    return elementwise("MurmurHash3", data, dtype="uint32", seed=0, positive=1).astype("int64")
