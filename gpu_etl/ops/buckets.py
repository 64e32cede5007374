"""Operators that deal values into numbered buckets, by size or by hash."""

from collections.abc import Callable, Mapping, Sequence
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
    refuse_strangers,
    require_numbers,
    require_single,
)
from gpu_etl.ops.constants import Number
from gpu_etl.stats.quantiles import Quantiles, cuts_of

BucketCount = Annotated[int, Field(ge=1, le=2**31)]
_Edges = tuple[Number, ...]


def _edges(value: Any) -> Any:
    if isinstance(value, Mapping):
        return expand_keys({str(name): _edges(edges) for name, edges in value.items()})
    if value is None or callable(value):
        return value
    edges = validate(_Edges, value.tolist() if hasattr(value, "tolist") else value, "edges")
    if not edges or any(low > high for low, high in pairwise(edges)):
        raise WorkflowError(f"expected one or more edges in rising order, but got {value!r:.80}.")
    return edges


def _ids(column: ColumnSchema, count: int | None) -> ColumnSchema:
    return replace(column, dtype="int32", table_size=count).with_tags(Tags.CATEGORICAL)


def _undecodable(decoder: object) -> None:
    return None


@dataclass(frozen=True)
class Bucketize(Operator):
    """The number of edges at or below each value, as int32. Give the edges, or fit `quantiles` buckets of equal size.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["age"] >> Bucketize([18, 65])).transform(pa.table({"age": [3, 18, 90, None]})).to_pydict()
    {'age': [0, 1, 2, None]}
    """

    takes_fractions = True

    boundaries: Annotated[Any, checked_by(_edges)] = None
    _: KW_ONLY
    quantiles: Annotated[int, Field(ge=2, le=100_000)] | None = None
    on_nonfinite: OnNonfinite = "error"

    def check(self) -> None:
        if (self.boundaries is None) == (self.quantiles is None):
            raise OptionError("give either boundaries or quantiles.")

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        columns, outputs = require_numbers(self, flatten(inputs)), []
        own = self.savable([column.name for column in columns])
        for column in columns:
            statistic = None
            if self.quantiles:
                statistic = Quantiles((column.name,), column.dtype, self.quantiles, self.on_nonfinite)
                edges: Any = cuts_of(fitted.totals) if (fitted := results(statistic)) else None
            else:
                edges = for_column(own, "boundaries", column.name)
            schema, steps = _ids(column, None if edges is None else len(edges) + 1), []
            if self.on_nonfinite == "null":
                steps.append(Finite("null"))
            compute = _Buckets(column.dtype, edges or ())
            output = Output(schema, column.name, steps, compute, statistic, decoder=_undecodable, is_always_whole=True)
            outputs.append(output)
        return outputs

    def savable(self, names: Sequence[str]) -> Operator:
        of_name: Callable[[str], Any] | None = self.boundaries if callable(self.boundaries) else None
        return replace(self, boundaries={name: of_name(name) for name in names}) if of_name else self


@dataclass(frozen=True)
class _Buckets:
    dtype: str
    edges: Sequence[Any]
    label = "bucketize"

    def __call__(self, engine: Engine, column: Column) -> Column:
        return portable.buckets(engine, column, self.dtype, self.edges)


@dataclass(frozen=True)
class _Hashes:
    count: int
    label = "hash"

    def __call__(self, engine: Engine, column: Column, *others: Column) -> Column:
        return portable.by_element(engine, column, lambda c: portable.hash_buckets(engine, [c, *others], self.count))


@dataclass(frozen=True)
class HashBucket(Operator):
    """Each value's hash mod `num_buckets`, as int32. Null is hashed too.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["id"] >> HashBucket(1000)).transform(pa.table({"id": [10, 120]})).to_pydict()
    {'id': [76, 778]}
    """

    num_buckets: Annotated[BucketCount | dict[str, BucketCount], by_column]

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        refuse_strangers(self, "num_buckets", [column.name for column in flatten(inputs)])
        inputs.use_as_keys(flatten(inputs))
        counts = [(column, for_column(self, "num_buckets", column.name)) for column in flatten(inputs)]
        return [Output(_ids(c, count), c.name, compute=_Hashes(count), decoder=_undecodable) for c, count in counts]


def _by_cross(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {"_X_".join(name) if isinstance(name, tuple) else name: count for name, count in value.items()}


@dataclass(frozen=True)
class HashedCross(Operator):
    """The hash of several columns together mod `num_buckets`, as int32, named `a_X_b`. Nulls are hashed too.

    Each inner list is a cross, and the columns that stand alone make one together.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["a", "b"] >> HashedCross(100)).fit(pa.table({"a": [1], "b": ["x"]})).output_schema.table_sizes
    {'a_X_b': 100}
    """

    num_buckets: Annotated[BucketCount | dict[str, BucketCount], checked_by(_by_cross)]

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        inputs.use_as_keys(flatten(inputs))
        alone, outputs = flatten(group for group in inputs if len(group) == 1), []
        if len(alone) == 1:
            raise WorkflowError(
                f"HashedCross has nothing to cross {alone[0].name} with. For one column, use HashBucket."
            )
        for cross in filter(None, [alone, *(group for group in inputs if len(group) > 1)]):
            first, *others = names = [column.name for column in require_single(self, cross)]
            count = for_column(self, "num_buckets", name := "_X_".join(names))
            schema = _ids(ColumnSchema(name, "int32"), count)
            outputs.append(Output(schema, first, compute=_Hashes(count), others=others, decoder=_undecodable))
        return outputs
