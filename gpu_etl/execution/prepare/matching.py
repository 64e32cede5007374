"""What the two ways to match a table share: on equal keys, and as of a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpu_etl.core.names import internal_name
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.execution.prepare.rows import StepRows
from gpu_etl.ops.dates import TIME_TEXT_ADVICE
from gpu_etl.ops.durations import Clock
from gpu_etl.plan.faults import Conversion
from gpu_etl.sources.source import Source

MATCHES = ColumnSchema(internal_name("matches"), "int64")  # how many of the table's rows each row matches
TABLE_NAME = "the joined table"
# A join as of a time gives both sides these columns, in the types in which they are compared.
KEY = internal_name("key")
TIME = internal_name("time")

_CANNOT_COMPARE = "The join cannot compare"
TO_COMMON_TYPE = Conversion(_CANNOT_COMPARE, "Give it one type in the data and in the table, with `dtypes`")
TO_TIMES = Conversion(_CANNOT_COMPARE, TIME_TEXT_ADVICE)


class JoinKey(NamedTuple):
    """One column of a key: its name on each side, and the type in which they are compared."""

    in_data: str
    in_table: str
    dtype: str


class JoinTimes(NamedTuple):
    """The time on each side, and the clock by which they are compared."""

    in_data: str
    in_table: str
    clock: Clock
    are_taken_for_seconds: bool  # they are numbers, and the user has given them no unit


class Pairing(NamedTuple):
    """How a table's columns stand to those of the rows."""

    table: Source
    keys: Sequence[JoinKey]
    times: JoinTimes | None
    added: Sequence[ColumnSchema]

    @property
    def table_columns(self) -> list[str]:
        """The names of all that is read of the table."""
        names = [*(key.in_table for key in self.keys), *(column.name for column in self.added)]
        return list(dict.fromkeys([*names, self.times.in_table] if self.times else names))


class Matched(NamedTuple):
    """Rows that have the column MATCHES. `fetch` adds the table's columns to any of them."""

    rows: StepRows
    fetch: Callable[[StepRows], StepRows]
