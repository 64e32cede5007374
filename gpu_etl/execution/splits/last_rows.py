"""A split by each key's last rows. A window over each key gives every row its part, as a further column."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.base import Column, Engine, Frame, Integers
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.engines.keyed.choosing import HeldOutPart
from gpu_etl.engines.keyed.keys import key_of
from gpu_etl.engines.portable import zero_filled
from gpu_etl.execution.prepare.rows import Grouped, StepRows, Windowed, call
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.splits.rules import SplitOptions, sort_keys
from gpu_etl.ops.row_work import OverEvents
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Partition

PART = ColumnSchema(internal_name("part"), "int64")


@dataclass(frozen=True)
class ByColumn:
    """The rule that reads each row's part. A row whose key is null has none, and goes to the first."""

    columns: Sequence[str] = (PART.name,)

    def parts_of(self, engine: Engine, partition: Partition, start: int, rows: int, frame: Frame) -> Integers:
        return engine.words(zero_filled(engine, frame[PART.name]))


def with_last_parts(
    options: SplitOptions, whole: View, partitions: Sequence[Partition], runner: Runner
) -> list[Partition]:
    """Give the whole's partitions with the column PART."""
    rows = StepRows.of(whole, partitions, runner.within("last rows"), "This split")
    key = rows.read(str(options.key))
    order = {}
    if options.column:
        column = rows.read(options.column)
        text_order = whole.source.text_order(column.name, column.type) if column.type.dtype == "string" else None
        order[f"order of {column.name}"] = call(partial(_sort_keys, column.name, text_order), column)
    sizes = [
        size if isinstance(size, int) else Fraction(str(size)).limit_denominator(10**6)
        for size in (options.last or {}).values()
    ]
    grouped = Grouped({key.name: key}, call(key_of, key), order)
    return rows.over_events(OverEvents, grouped, [Windowed(PART, HeldOutPart(sizes), grouped.key)]).partitions


def _sort_keys(name: str, text_order: TextOrder | None, engine: Engine, column: Column) -> Column:
    return sort_keys(engine, {name: column}, name, text_order)
