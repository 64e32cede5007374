"""Operators that renumber Categorify's ids. Exports add them to the workflow that they save."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from operator import add
from typing import Any

from gpu_etl.core.dtypes import FLOATS, INTEGERS
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Count, Positive
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.renumbering import renumbered, spread_in_turn
from gpu_etl.engines.steps import Cast
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten
from gpu_etl.stats.decoding import Decoder

OFFSET = "id_offset"


@dataclass(frozen=True)
class OffsetIds(Operator):
    """Make ids unique across columns, by adding to each the table sizes of the columns before it.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["a", "b"] >> ge.ops.Categorify() >> OffsetIds()
    >>> ge.Workflow(graph).fit_transform(pa.table({"a": ["x"], "b": ["x"]})).to_pydict()
    {'a': [3], 'b': [7]}
    """

    fixes_table_sizes = True

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        offset = 0
        for column in _require_ids(self, inputs):
            outputs.append(offset_ids(Output(column, column.name), offset))
            offset += column.table_size or 0
        return outputs


def offset_ids(output: Output, offset: int) -> Output:
    """Add `offset` to the ids that an output gives, which makes them int64."""
    ids = output.schema
    renumbering = _Renumbering(ids, reserved=0, offset=offset, partitions=0)
    table_size = ids.table_size and offset + ids.table_size
    schema = replace(ids, dtype="int64", table_size=table_size, properties={**ids.properties, OFFSET: offset})

    def decoder(of_source: Decoder | None) -> Decoder | None:
        return renumbering.decoder(output.decoder(of_source))

    return replace(output, schema=schema, then=[*output.then, renumbering], decoder=decoder)


@dataclass(frozen=True)
class SpreadIds(Operator):
    """Number the vocabulary from 0, and spread its values round-robin over equal ranges. Reserved ids become null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["node"] >> ge.ops.Categorify() >> SpreadIds(partitions=2)
    >>> ge.Workflow(graph).fit_transform(pa.table({"node": ["a", "b", "c", "d", None]})).to_pydict()
    {'node': [0, 2, 1, 3, None]}
    """

    fixes_table_sizes = True

    partitions: Positive = 1
    _: KW_ONLY
    reserved: Count = 3

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in _require_ids(self, inputs):
            change = _Renumbering(column, self.reserved, offset=0, partitions=self.partitions)
            schema = replace(column, dtype="int64", table_size=column.table_size and column.table_size - self.reserved)
            outputs.append(Output(schema, column.name, compute=change, decoder=change.decoder))
        return outputs


@dataclass(frozen=True)
class Decode(Operator):
    """Turn ids back into their values. Only `inverse_transform` uses it."""

    decoders: Any  # by name: the schema that a column of ids was given, and its decoder

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        taken_names = [column.name for column in flatten(inputs)]
        if self.decoders.keys().isdisjoint(taken_names):
            raise WorkflowError(f"The data has none of the workflow's columns of ids ({abbreviate(self.decoders)}).")
        outputs = []
        for column in flatten(inputs):
            if column.name not in self.decoders:
                outputs.append(Output(column, column.name))
                continue
            ids, decoder = self.decoders[column.name]
            if column.dtype not in INTEGERS + FLOATS:
                raise WorkflowError(f"Column {column.name} is {column.dtype}, so it does not hold ids.")
            is_combo = len(decoder.members) > 1
            for number, member in enumerate(decoder.members):
                name = member.name if is_combo else column.name
                if is_combo and name in taken_names:
                    name = f"{column.name}.{name}"
                taken_names.append(name)
                schema = ColumnSchema(name, member.dtype, is_list=column.is_list)
                outputs.append(Output(schema, column.name, [Cast("int64")], decoder.compute(ids, number)))
        return outputs


def _require_ids(op: Operator, inputs: Inputs) -> list[ColumnSchema]:
    for column in flatten(inputs):
        if Tags.CATEGORICAL not in column.tags or column.dtype not in INTEGERS:
            raise WorkflowError(f"{type(op).__name__} needs ids, and {column.name} is not. Put a Categorify before it.")
    return flatten(inputs)


@dataclass(frozen=True)
class _Renumbering:
    """Moves ids up by `offset`, or spreads them over `partitions` ranges. Ids below `reserved` become null."""

    label = "renumber"

    given: ColumnSchema
    reserved: int
    offset: int
    partitions: int  # 0: they stay in order

    def decoder(self, earlier: Decoder | None) -> Decoder | None:
        """Extend the decoder of the given ids, so that it undoes this renumbering first."""
        return earlier and replace(earlier, changes=(*earlier.changes, self))

    def __call__(self, engine: Engine, column: Column) -> Column:
        if self.given.table_size is None:
            raise WorkflowError(f"Column {self.given.name} has no table size. Put its Categorify last before this.")
        count = self.given.table_size - self.reserved
        spread = partial(spread_in_turn, engine.arrays, count=count, partitions=self.partitions)
        return renumbered(engine, column, spread if self.partitions else partial(add, self.offset), self.reserved)
