"""Operators that renumber Categorify's ids. Exports add them to the workflow that they save."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from operator import add

from gpu_etl.dtypes import INTEGERS
from gpu_etl.engines.base import Column, Engine
from gpu_etl.errors import WorkflowError
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten
from gpu_etl.schema import ColumnSchema, Tags
from gpu_etl.validation import Count, Positive

OFFSET = "id_offset"


@dataclass(frozen=True)
class OffsetIds(Operator):
    """Make ids unique across columns, by adding to each the table sizes of the columns before it.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["a", "b"] >> ge.ops.Categorify() >> OffsetIds()
    >>> ge.Workflow(graph).fit_transform(pa.table({"a": ["x"], "b": ["x"]})).to_pydict()
    {'a': [3], 'b': [7]}
    """

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs, offset = [], 0
        for column in _ids(self, inputs):
            end = offset + (column.table_size or 0)
            properties = {**column.properties, OFFSET: offset}
            schema = replace(column, dtype="int64", table_size=column.table_size and end, properties=properties)
            outputs.append(Output(schema, column.name, compute=_Renumbering(column, 0, offset, 0)))
            offset = end
        return outputs


@dataclass(frozen=True)
class SpreadIds(Operator):
    """Number the vocabulary from 0, and deal its values in turn into equal ranges. Reserved ids become null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["node"] >> ge.ops.Categorify() >> SpreadIds(partitions=2)
    >>> ge.Workflow(graph).fit_transform(pa.table({"node": ["a", "b", "c", "d", None]})).to_pydict()
    {'node': [0, 2, 1, 3, None]}
    """

    partitions: Positive = 1
    _: KW_ONLY
    reserved: Count = 3

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        return [
            Output(
                replace(column, dtype="int64", table_size=column.table_size and column.table_size - self.reserved),
                column.name,
                compute=_Renumbering(column, self.reserved, 0, self.partitions),
            )
            for column in _ids(self, inputs)
        ]


def _ids(op: Operator, inputs: Inputs) -> list[ColumnSchema]:
    for column in flatten(inputs):
        if Tags.CATEGORICAL not in column.tags or column.dtype not in INTEGERS:
            raise WorkflowError(f"{type(op).__name__} needs ids, and {column.name} is not. Put a Categorify before it.")
    return flatten(inputs)


@dataclass(frozen=True)
class _Renumbering:
    label = "renumber"

    given: ColumnSchema
    reserved: int
    offset: int
    partitions: int  # 0: they stay in order

    def __call__(self, engine: Engine, column: Column) -> Column:
        from gpu_etl.engines.renumbering import dealt, renumbered

        if self.given.table_size is None:
            raise WorkflowError(f"Column {self.given.name} has no table size. Put its Categorify last before this.")
        spread = partial(dealt, count=self.given.table_size - self.reserved, partitions=self.partitions)
        return renumbered(engine, column, spread if self.partitions else partial(add, self.offset), self.reserved)
