"""Dropping rows that repeat a key."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import pyarrow as pa

from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.core.validation import Names, one_of
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.rows import spell_rows
from gpu_etl.engines.keyed.choosing import IsAtEnd
from gpu_etl.engines.keyed.keys import joined
from gpu_etl.execution.prepare.rows import Grouped, StepRows, Windowed, call
from gpu_etl.execution.prepare.step import Step
from gpu_etl.ops.row_work import OverEvents
from gpu_etl.sources.source import Source

_IS_KEPT = ColumnSchema(internal_name("is kept"), "bool")


@dataclass(frozen=True)
class DropDuplicates(Step):
    """Keep one row for each key: its first or its last, by `order_by` and then by input order. Null equals null."""

    name = "drop_duplicates"

    on: Names | None = None
    _: KW_ONLY
    keep: Annotated[str, one_of("first", "last")] = "first"
    order_by: Names | None = None

    def check(self) -> None:
        if self.on == ():
            raise self.error("on", "name at least one column, or leave it out to compare whole rows.")

    def _keys(self, source: Source) -> list[ColumnSchema]:
        return self.find(source, "on", self.on or source.schema.column_names, lists=None)

    def changes(self, source: Source) -> list[ColumnSchema]:
        self.find_keys(source, "on", [column.name for column in self._keys(source) if self.on and not column.is_list])
        for column in self.find(source, "order_by", self.order_by or ()):
            if column.dtype == "string":  # it refuses numbers that a stray word has made text
                source.text_order(column.name, source.read_type(column.name))
        return []

    def run(self, rows: StepRows) -> StepRows:
        keys = self._keys(rows.source)
        members = [rows.read(column.name) for column in keys]
        spell = OnHost("keys that hold lists", _spell_members) if any(own.is_list for own in keys) else joined
        key = call(spell, *members)
        order = {f"order of {name}": rows.sort_key(name) for name in self.order_by or ()}
        is_kept = Windowed(_IS_KEPT, IsAtEnd(is_first=self.keep == "first"), key)
        rows = rows.over_events(OverEvents, Grouped({", ".join(own.name for own in keys): key}, key, order), [is_kept])
        return rows.keep(rows.read(_IS_KEPT.name))


def _spell_members(*members: pa.Array) -> pa.Array:
    return spell_rows({str(place): member for place, member in enumerate(members)})
