"""Operators that put values into numbered buckets, by size or by hash."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Annotated, Any

from pydantic import Field

from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import expand_keys
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import by_column, checked_by, validate
from gpu_etl.engines import portable
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.steps import Finite
from gpu_etl.ops.base import (
    Inputs,
    OnNonfinite,
    Operator,
    Output,
    Results,
    flatten,
    for_column,
    refuse_unknown_columns,
    require_numbers,
    require_single,
)
from gpu_etl.ops.constants import Number
from gpu_etl.stats.quantiles import Quantiles, cuts_of

BucketCount = Annotated[int, Field(ge=1, le=2**31)]
_Edges = tuple[Number, ...]


def _parse_edges(value: Any) -> Any:
    """Check `boundaries`: a list of edges, a mapping of such lists by column, or a function of a column's name."""
    if isinstance(value, Mapping):
        return expand_keys({str(name): _parse_edges(edges) for name, edges in value.items()})
    if value is None or callable(value):
        return value
    edges = validate(_Edges, value.tolist() if hasattr(value, "tolist") else value, "edges")
    if not edges or any(low > high for low, high in pairwise(edges)):
        raise WorkflowError(f"expected one or more edges in rising order, but got {value!r:.80}.")
    return edges


def _bucket_schema(column: ColumnSchema, count: int | None) -> ColumnSchema:
    return replace(column, dtype="int32", table_size=count).with_tags(Tags.CATEGORICAL)


def _drop_decoder(decoder: object) -> None:
    """Give no decoder, since a bucket cannot be turned back into a value."""
    return None


@dataclass(frozen=True)
class Bucketize(Operator):
    """Count the edges at or below each value, as int32. Give the edges, or fit `quantiles` buckets of equal size.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["age"] >> Bucketize([18, 65])).transform(pa.table({"age": [3, 18, 90, None]})).to_pydict()
    {'age': [0, 1, 2, None]}
    """

    takes_fractions = True

    boundaries: Annotated[Any, checked_by(_parse_edges)] = None
    _: KW_ONLY
    quantiles: Annotated[int, Field(ge=2, le=100_000)] | None = None
    on_nonfinite: OnNonfinite = "error"

    def check(self) -> None:
        if (self.boundaries is None) == (self.quantiles is None):
            raise OptionError("give either boundaries or quantiles.")

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        columns = require_numbers(self, flatten(inputs))
        with_listed_edges = self.savable([column.name for column in columns])
        steps = [Finite("null")] if self.on_nonfinite == "null" else []
        outputs = []
        for column in columns:
            statistic = None
            if self.quantiles:
                statistic = Quantiles((column.name,), column.dtype, self.quantiles, self.on_nonfinite)
                fitted = results(statistic)
                edges: Any = cuts_of(fitted.totals) if fitted else None
            else:
                edges = for_column(with_listed_edges, "boundaries", column.name)
            schema = _bucket_schema(column, None if edges is None else len(edges) + 1)
            compute = _Buckets(column.dtype, edges or ())
            output = Output(schema, column.name, steps, compute, statistic, decoder=_drop_decoder, is_always_whole=True)
            outputs.append(output)
        return outputs

    def savable(self, names: Sequence[str]) -> Operator:
        if not callable(self.boundaries):
            return self
        return replace(self, boundaries={name: self.boundaries(name) for name in names})


@dataclass(frozen=True)
class _Buckets:
    """Finds each value's bucket among the edges."""

    dtype: str
    edges: Sequence[Any]
    label = "bucketize"

    def __call__(self, engine: Engine, column: Column) -> Column:
        return portable.buckets(engine, column, self.dtype, self.edges)


@dataclass(frozen=True)
class _Hashes:
    """Hashes one or more columns together into `count` buckets."""

    count: int
    label = "hash"

    def __call__(self, engine: Engine, column: Column, *others: Column) -> Column:
        return portable.by_element(engine, column, lambda c: portable.hash_buckets(engine, [c, *others], self.count))


@dataclass(frozen=True)
class HashBucket(Operator):
    """Give each value's hash mod `num_buckets`, as int32. Null is hashed too.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["id"] >> HashBucket(1000)).transform(pa.table({"id": [10, 120]})).to_pydict()
    {'id': [76, 778]}
    """

    num_buckets: Annotated[BucketCount | dict[str, BucketCount], by_column]

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        columns = flatten(inputs)
        refuse_unknown_columns(self, "num_buckets", [column.name for column in columns])
        inputs.use_as_keys(columns)
        outputs = []
        for column in columns:
            count = for_column(self, "num_buckets", column.name)
            schema = _bucket_schema(column, count)
            outputs.append(Output(schema, column.name, compute=_Hashes(count), decoder=_drop_decoder))
        return outputs


def _name_crosses(value: Any) -> Any:
    """Turn a mapping's keys such as `("a", "b")` into the names of their crosses."""
    if not isinstance(value, Mapping):
        return value
    return {"_X_".join(name) if isinstance(name, tuple) else name: count for name, count in value.items()}


@dataclass(frozen=True)
class HashedCross(Operator):
    """Hash several columns together mod `num_buckets`, into an int32 column named `a_X_b`. Nulls are hashed too.

    Each inner list is a cross, and the columns that stand alone make one together.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["a", "b"] >> HashedCross(100)).fit(pa.table({"a": [1], "b": ["x"]})).output_schema.table_sizes
    {'a_X_b': 100}
    """

    num_buckets: Annotated[BucketCount | dict[str, BucketCount], checked_by(_name_crosses)]

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        inputs.use_as_keys(flatten(inputs))
        alone = flatten(group for group in inputs if len(group) == 1)
        if len(alone) == 1:
            raise WorkflowError(
                f"HashedCross has nothing to cross {alone[0].name} with. For one column, use HashBucket."
            )
        crosses = [group for group in inputs if len(group) > 1]
        if alone:
            crosses.insert(0, alone)
        outputs = []
        for cross in crosses:
            names = [column.name for column in require_single(self, cross)]
            name = "_X_".join(names)
            count = for_column(self, "num_buckets", name)
            schema = _bucket_schema(ColumnSchema(name, "int32"), count)
            outputs.append(Output(schema, names[0], compute=_Hashes(count), others=names[1:], decoder=_drop_decoder))
        return outputs
