"""From ids back to the values that they stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.cpu.tuples import members_of
from gpu_etl.engines.host import OnHost, rows
from gpu_etl.stats.table import Table


@dataclass(frozen=True, eq=False)
class Decoder:
    """Turns the ids of a vocabulary back into values.

    `members` are the columns of a combo, or the one column. `changes` are the functions that have renumbered the
    table's ids since the fit.
    """

    table: Table
    members: tuple[ColumnSchema, ...]
    changes: tuple[Callable[[Engine, Column], Column], ...] = ()

    def vocabulary(self) -> Frame:
        """Give the whole vocabulary on the host: a column for each member, then `id` and `count`."""
        frame = self.table.whole()
        engine = host_engine()
        for change in self.changes:
            frame["id"] = change(engine, frame["id"])
        if len(self.members) <= 1:
            return frame
        values = members_of(frame.pop("value"), [member.dtype for member in self.members])
        names = [f"{m.name}_value" if m.name in frame else m.name for m in self.members]
        return dict(zip(names, values, strict=True)) | frame

    def first_values(self, rows: int) -> list[Column]:
        """Give the values of the lowest `rows` ids, as a host column for each member."""
        heads = []
        for frame in (frame for chunk in self.table.chunks for frame in chunk.frames(rows)):
            heads.append(frame["value"])
            if sum(map(len, heads)) >= rows:
                break
        values = host_engine().concat(heads)[:rows]
        if len(self.members) <= 1:
            return [values]
        return list(members_of(values, [member.dtype for member in self.members]))

    def compute(self, column: ColumnSchema, member: int) -> OnHost:
        """Give the function from a column of ids to the values of one member."""
        return OnHost("the values of ids", partial(self._values, column, member))

    def _values(self, column: ColumnSchema, member: int, ids: Column) -> Column:
        lowest = column.properties.get("id_offset", 0)

        def build() -> tuple[Column, list[Column]]:
            *values, table_ids, _ = self.vocabulary().values()
            row_of_id = rows.offsets_by_id(host_engine().words(table_ids) - lowest, (column.table_size or 0) - lowest)
            return row_of_id, list(map(rows.with_null_row, values))

        row_of_id, values = self.table.derived(("decoded", self.changes, column.table_size), build)
        return rows.decoded(column.name, row_of_id, lowest, values[member], ids)
