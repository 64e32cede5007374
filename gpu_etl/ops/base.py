"""What an operator is: frozen options, and a description of each column that it gives."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal

from gpu_etl.dtypes import NUMBERS
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.steps import Step, dtype_after
from gpu_etl.errors import WorkflowError
from gpu_etl.graph import Node, as_node
from gpu_etl.schema import ColumnSchema
from gpu_etl.stats.base import Fitted, Statistic
from gpu_etl.validation import Options, checked_by, one_of, refuse_unknown

# YAML reads a bare `null` as None.
OnNonfinite = Annotated[
    Literal["error", "null"], one_of("error", "null"), checked_by(lambda value: "null" if value is None else value)
]
# An operator's input: its columns in order, each alone or in a group.
Inputs = Sequence[Sequence[ColumnSchema]]
# A statistic's result, or None until it is fitted.
Results = Callable[[Statistic], Fitted | None]


@dataclass(frozen=True)
class Output:
    """How one column is made from the input column `source`: by `steps`, and then by `compute`.

    The plan fuses the steps of neighbouring operators, and leaves out the columns and statistics that nothing uses.
    """

    schema: ColumnSchema
    source: str
    steps: Sequence[Step] = ()
    compute: Callable[[Engine, Column], Column] | None = None
    statistic: Statistic | None = None


class _OperatorType(ABCMeta):
    def __call__(cls, *args: Any, **options: Any) -> Any:
        refuse_unknown(options, (field.name for field in fields(cls)), cls.__name__)  # type: ignore[arg-type]
        try:
            return super().__call__(*args, **options)
        except TypeError as error:
            raise WorkflowError(str(error).replace(".__init__", "")) from error

    def __rrshift__(cls, columns: object) -> Node:
        """An operator that needs no options may be written without brackets."""
        return columns >> cls()


@dataclass(frozen=True)
class Operator(Options, metaclass=_OperatorType):
    """The base of all operators. Its fields are its options: in Python, in YAML and in a saved workflow."""

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except WorkflowError as error:
            error.args = (f"{type(self).__name__}: {error}",)
            raise

    def __rrshift__(self, columns: object) -> Node:
        return Node("apply", (as_node(columns),), op=self)

    def __add__(self, other: object) -> Node:
        raise WorkflowError("+ binds tighter than >>, so put each branch in brackets: (a >> op) + (b >> op).")

    @abstractmethod
    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Called before any data is read, and again as statistics are fitted. Raises WorkflowError."""

    def explain(self, value: Any, result: float) -> tuple[str, str]:
        """Why `value` gave a result that is not finite, and what to do about it."""
        return "which is not finite", "Put a Clip with both bounds before it"

    def savable(self, names: Sequence[str]) -> "Operator":
        """An operator that does the same to these columns, with options that JSON can hold."""
        return self


@dataclass(frozen=True)
class ElementwiseOp(Operator):
    """An operator that turns each number into a number, by steps."""

    tags: ClassVar[tuple[str, ...]] = ()

    def statistic(self, column: ColumnSchema) -> Statistic | None:
        return None

    @abstractmethod
    def steps(self, column: ColumnSchema, fitted: Fitted | None) -> list[Step]: ...

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in flatten(inputs):
            if column.dtype not in NUMBERS:
                raise WorkflowError(
                    f"{type(self).__name__} needs numbers, but column {column.name} is {column.dtype}. "
                    "If it should hold numbers, declare its type in `dtypes`, and the first bad value will be named."
                )
            statistic = self.statistic(column)
            steps = self.steps(column, results(statistic) if statistic else None)
            schema = replace(column, dtype=dtype_after(column.dtype, steps), table_size=None).with_tags(self.tags)
            outputs.append(Output(schema, column.name, steps, statistic=statistic))
        return outputs


def flatten(inputs: Inputs) -> list[ColumnSchema]:
    return [column for group in inputs for column in group]
