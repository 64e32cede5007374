"""Operators that drop rows."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.schema import ColumnSchema, type_label
from gpu_etl.engines.base import Engine, Frame
from gpu_etl.engines.formulas.evaluation import Formula, type_of
from gpu_etl.engines.formulas.syntax import columns_in
from gpu_etl.engines.host import OnHost
from gpu_etl.engines.host.functions import Applied, passing_mask, passing_rows
from gpu_etl.engines.portable import complete_rows
from gpu_etl.ops.base import Inputs, OnNonfinite, Operator, Output, Results, flatten, passed_on
from gpu_etl.ops.row_work import Selecting


@dataclass(frozen=True)
class Dropna(Operator):
    """Drop the rows that have a null in any of these columns, from all the workflow's branches.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow((["x"] >> Dropna()) + "y").transform(pa.table({"x": [1, None], "y": ["a", "b"]})).to_pydict()
    {'x': [1], 'y': ['a']}
    """

    takes_fractions = True

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        names = tuple(column.name for column in flatten(inputs))
        return passed_on(flatten(inputs), Selecting("Dropna", names, _choose_complete_rows, is_lenient=True))


def _choose_complete_rows(engine: Engine, frame: Frame) -> Frame:
    return {"rows": complete_rows(engine, list(frame.values()))}


@dataclass(frozen=True)
class Filter(Operator):
    """Keep the rows for which `f` holds, in all the workflow's branches. Null does not pass.

    `f` is an expression, or a function from a pandas frame to a mask or to the rows that pass.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> ge.Workflow(["x"] >> Filter("x != 1")).transform(pa.table({"x": [1, 2, None]})).to_pydict()
    {'x': [2]}
    """

    takes_fractions = True

    f: str | Callable[[Any], Any]
    _: KW_ONLY
    label: str | None = None
    on_nonfinite: OnNonfinite = "error"
    per_partition: bool = False

    def check(self) -> None:
        if isinstance(self.f, str):
            columns_in(self.f)

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        columns = flatten(inputs)
        if isinstance(self.f, str):
            names = require_condition("Filter", self.f, inputs.further(tuple(columns_in(self.f))))
        else:
            names = tuple(column.name for column in columns)
            if not any(map(inputs.is_absent, names)):
                # The trial refuses a function that does not go row by row.
                function = Applied("Filter's function", partial(passing_mask, self.f), names)
                inputs.types_from(function, "bool", per_partition=self.per_partition)
        return passed_on(columns, Selecting("Filter", names, self._choose, is_lenient=callable(self.f)))

    def _choose(self, engine: Engine, frame: Frame) -> Frame:
        """Give the numbers of the rows that pass."""
        if callable(self.f):
            find_rows = OnHost("Filter's function", partial(passing_rows, self.f, list(frame)))
            return {"rows": find_rows(engine, *frame.values())}
        formula = Formula(self.f, list(frame), "Filter", self.on_nonfinite)
        return {"rows": formula.true_rows(engine, *frame.values())}


def require_condition(owner: str, expression: str, used: Sequence[ColumnSchema]) -> tuple[str, ...]:
    """Refuse an expression that does not give booleans from the columns that it uses, and name those."""
    kind = type_label(type_of(expression, used))
    if kind != "bool":
        raise WorkflowError(f"{owner} needs true or false, and {expression!r} gives {kind}. Compare it with a value.")
    return tuple(column.name for column in used)
