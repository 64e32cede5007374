"""What an operator may do beyond computing a column row by row. `sources` name the columns that it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_etl.engines.base import Compute, Engine, Frame
from gpu_etl.engines.steps import Step
from gpu_etl.stats.content import Content
from gpu_etl.stats.table import Matching

# What the `choose` of a Selecting with a `matching` takes: each row's key, and how many rows of the table have it.
KEY = "key"
MATCHES = "matches"
# What a `choose` gives to repeat rows: how often each comes out. Its outputs may then ask which copy a row is, from 0.
COPIES = "copies"
COPY_NUMBER = "copy number"


@dataclass(frozen=True, eq=False)
class Selecting:
    """Drop or repeat rows. `choose` gives their numbers as `rows`, or else the number of COPIES of each.

    An output `gives` the name of any other result. Beside COPIES, such a result is repeated with its rows.
    """

    label: str
    sources: tuple[str, ...]
    choose: Callable[[Engine, Frame], Frame]
    is_lenient: bool = False  # it can do without a label that the data lacks
    matching: Matching | None = None  # of a join, whose `choose` takes KEY and MATCHES in place of the sources
    repeats_rows: bool = False  # it is a join whose table has some key more than once


@dataclass(frozen=True, eq=False)
class Keyed:
    """Bring each key's rows together. The first `keys` sources are the key, and the rest give the order within it.

    What an output `gives` depends on the subclass. Rows with a null in their key have no group.
    """

    label: str
    sources: tuple[str, ...]
    keys: int


@dataclass(frozen=True, eq=False)
class Grouping(Keyed):
    """Reduce each key's rows to one. What the outputs give takes the place of the rows."""

    keeps_null_keys: bool = False


@dataclass(frozen=True, eq=False)
class Windowing(Keyed):
    """Compute a value for each row from its key's sorted rows, and put it back where that row was."""


class Condition(NamedTuple):
    """A function of some columns that gives true, false or null."""

    columns: Sequence[str]
    compute: Compute


@dataclass(frozen=True, eq=False)
class OverEvents(Windowing):
    """A Windowing whose outputs each give an `EventFunction`. The events are the rows from before any split."""

    goes_by_order: bool = True  # of events that sort alike, a row sees those that come before it in the input


@dataclass(frozen=True, eq=False)
class OverTime(OverEvents):
    """Give each row a value from its key's past, in all of a job's inputs. The last of the sources is the time.

    Only the events need the outputs' own columns, and those of `where`.
    """

    time_steps: Sequence[Step] = ()  # that turn the time into what is sorted
    where: Condition | None = None  # chooses the events


@dataclass(frozen=True, eq=False)
class Folding:
    """Tell the fitted rows from others by their `content`, and give each its fold.

    An output `gives` a function of its column and a column of folds, which is null in rows that were not fitted. Where
    no row is encoded out of fold, the function may be called without the folds.
    """

    label: str
    sources: tuple[str, ...]
    content: Content
    folds: int
    seed: int | None
    out_of_fold: bool | None


RowWork = Selecting | Grouping | Windowing | Folding
