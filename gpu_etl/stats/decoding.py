"""From ids back to the values that they stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.host import OnHost, rows
from gpu_etl.engines.host.tuples import members_of
from gpu_etl.stats.table import Table


@dataclass(frozen=True, eq=False)
class Decoder:
    """`members` are the columns of a combo, or the one column. `changes` have renumbered the table's ids since."""

    table: Table
    members: tuple[ColumnSchema, ...]
    changes: tuple[Callable[[Engine, Column], Column], ...] = ()

    def vocabulary(self) -> Frame:
        """On the host: a column for each member, then `id` and `count`."""
        frame, engine = self.table.whole(), host_engine()
        for change in self.changes:
            frame["id"] = change(engine, frame["id"])
        if not self.members[1:]:
            return frame
        values = members_of(frame.pop("value"), [member.dtype for member in self.members])
        names = [f"{m.name}_value" if m.name in frame else m.name for m in self.members]
        return dict(zip(names, values, strict=True)) | frame

    def first_values(self, rows: int) -> list[Column]:
        """Those of the lowest ids, as a host column for each member."""
        heads = []
        for frame in (frame for chunk in self.table.chunks for frame in chunk.frames(rows)):
            heads.append(frame["value"])
            if sum(map(len, heads)) >= rows:
                break
        values = host_engine().concat(heads)[:rows]
        return list(members_of(values, [member.dtype for member in self.members])) if self.members[1:] else [values]

    def compute(self, column: ColumnSchema, member: int) -> OnHost:
        return OnHost("the values of ids", partial(self._values, column, member))

    def _values(self, column: ColumnSchema, member: int, ids: Column) -> Column:
        lowest = column.properties.get("id_offset", 0)

        def build() -> tuple[Column, list[Column]]:
            *values, own, _ = self.vocabulary().values()
            places = rows.places_of(host_engine().words(own) - lowest, (column.table_size or 0) - lowest)
            return places, list(map(rows.with_null_row, values))

        places, values = self.table.derived(("decoded", self.changes, column.table_size), build)
        return rows.decoded(column.name, places, lowest, values[member], ids)
