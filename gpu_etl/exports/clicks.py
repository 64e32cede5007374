"""What the trainers of click models share: a label, dense columns and ids."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted
from gpu_etl.core.validation import Names
from gpu_etl.exports.base import Trainer, Written
from gpu_etl.exports.columns import DENSE, LABEL, SPARSE, Field, Roles, assign_roles
from gpu_etl.exports.rows import Rows
from gpu_etl.plan.columns import Columns

CRITEO_DENSE = 13
CRITEO_SPARSE = 26
CLICK = 0.0, 1.0  # the bounds of a label


@dataclass(frozen=True, kw_only=True)
class ClickTrainer(Trainer):
    """A trainer of click models. Each option picks the columns of one role, by name or by tag."""

    label: Names | None = None
    dense: Names | None = None
    sparse: Names | None = None

    def roles(self, columns: Columns) -> Roles:
        return assign_roles(columns, self.label, self.dense, self.sparse)


@dataclass(frozen=True, kw_only=True)
class LastDayTrainer(ClickTrainer):
    """A trainer that takes its validation rows from one half of its last file, and its test rows from the other."""

    halves: ClassVar[tuple[str, str]]  # the splits, in the file's order

    halve_held_out: bool = False

    def check_sizes(self, splits: Collection[str], count_rows: Callable[[str], int]) -> None:
        if self.halve_held_out or not all(name in splits for name in self.halves):
            return
        first, second = map(count_rows, self.halves)
        crossing = first - (first + second + 1) // 2  # the rows between our cut and the trainer's
        if crossing:
            source, target = self.halves if crossing > 0 else self.halves[::-1]
            raise DataError(
                f"The {self.name} trainer halves its last file, so it would take {counted(abs(crossing), 'row')} of "
                f"{source} for {target}.\nGive the two equal sizes; or hold out one split, for the trainer to halve; "
                "or accept its cut, with the format's option halve_held_out: true."
            )

    def last_day(self, written: Written) -> tuple[list[str], Rows]:
        """Give the splits that share the last file, and its rows."""
        present = [name for name in self.halves if name in written.splits]
        return present, sum((written.splits[name] for name in present), Rows())


def click_fields(
    roles: Roles, dtypes: tuple[str, str, str], dense: tuple[float, float], label: tuple[float, float] = CLICK
) -> list[Field]:
    """Describe the label, the dense columns and the ids, in `dtypes` of that order. `dense` and `label` are bounds."""
    label_dtype, dense_dtype, sparse_dtype = dtypes
    return [
        *(Field(name, name, label_dtype, LABEL, label) for name in roles.label),
        *(Field(name, name, dense_dtype, DENSE, dense) for name in roles.dense),
        *(Field(name, name, sparse_dtype, SPARSE) for name in roles.sparse),
    ]
