"""What the trainers of click models share: a label, dense columns and ids."""

from dataclasses import dataclass

from gpu_etl.exports.base import Trainer, Written
from gpu_etl.exports.columns import DENSE, LABEL, SPARSE, Field, Roles, roles_of
from gpu_etl.exports.rows import Rows
from gpu_etl.names import counted
from gpu_etl.plan.columns import Columns
from gpu_etl.runtime.reporting import warn
from gpu_etl.validation import Names

CRITEO_DENSE, CRITEO_SPARSE = 13, 26
CLICK = 0.0, 1.0


@dataclass(frozen=True, kw_only=True)
class ClickTrainer(Trainer):
    label: Names | None = None
    dense: Names | None = None
    sparse: Names | None = None

    def roles(self, columns: Columns) -> Roles:
        return roles_of(columns, self.label, self.dense, self.sparse)

    def last_day(self, written: Written, halves: tuple[str, str]) -> tuple[list[str], Rows]:
        """The splits that share the last file, and its rows. The trainer cuts it in the middle, whatever they are."""
        present = [name for name in halves if name in written.splits]
        rows = sum((written.splits[name] for name in present), Rows())
        if len(present) == 2 and (crossing := len(written.splits[halves[0]]) - (len(rows) + 1) // 2):
            source, target = halves if crossing > 0 else halves[::-1]
            warn(
                f"The {self.name} trainer halves its last file, so it will take {counted(abs(crossing), 'row')} of "
                f"{source} for {target}. None reaches training."
            )
        return present, rows


def click_fields(
    roles: Roles, dtypes: tuple[str, str, str], dense: tuple[float, float], label: tuple[float, float] = CLICK
) -> list[Field]:
    kinds = zip((LABEL, DENSE, SPARSE), roles, dtypes, (label, dense, None), strict=True)
    return [Field(name, name, dtype, role, bounds) for role, names, dtype, bounds in kinds for name in names]
