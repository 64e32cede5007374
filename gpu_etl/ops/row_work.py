"""What an operator may do beyond computing a column row by row. `sources` name the columns that it takes."""

from collections.abc import Callable
from dataclasses import dataclass

from gpu_etl.engines.base import Compute, Engine, Frame
from gpu_etl.stats.content import Content


@dataclass(frozen=True, eq=False)
class Selecting:
    """Drop or repeat rows. `choose` gives their numbers as `rows`. An output `gives` the name of any other result."""

    label: str
    sources: tuple[str, ...]
    choose: Callable[[Engine, Frame], Frame]
    is_lenient: bool = False  # it can do without a label that the data lacks
    count_copies: Compute | None = None  # if it repeats rows: from its sources, about how often it gives each


@dataclass(frozen=True, eq=False)
class Keyed:
    """Bring each key's rows together, sorted by the sources after the first `keys`.

    An output `gives` a function of `Groups` and its own column. Rows with a null in their key have no group.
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


@dataclass(frozen=True, eq=False)
class Folding:
    """Tell the fitted rows from others, by `content`. An output `gives` a function of its column and the folds.

    The folds are host numbers, or None for rows that were not fitted.
    """

    label: str
    sources: tuple[str, ...]
    content: Content
    folds: int
    seed: int | None
    out_of_fold: bool | None


RowWork = Selecting | Grouping | Windowing | Folding
