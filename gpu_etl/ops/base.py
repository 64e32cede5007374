"""What an operator is: frozen options, and a description of each column that it gives."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

from gpu_etl.core.dtypes import NUMBERS
from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import expand, suggest
from gpu_etl.core.schema import ColumnSchema, type_label
from gpu_etl.core.validation import Options, as_words, checked_by, one_of, refuse_unknown
from gpu_etl.engines.base import Compute
from gpu_etl.engines.host.functions import Applied
from gpu_etl.engines.host.text_order import TextOrder
from gpu_etl.engines.steps import Finite, Round, Step, dtype_after
from gpu_etl.ops.graph import Node, as_node
from gpu_etl.ops.row_work import RowWork
from gpu_etl.stats.base import Fitted, Statistic
from gpu_etl.stats.decoding import Decoder

# YAML reads a bare `null` as None.
OnNonfinite = Annotated[
    Literal["error", "null"], one_of("error", "null"), checked_by(lambda value: "null" if value is None else value)
]
# A statistic's result, or None until it is fitted.
Results = Callable[[Statistic], Fitted | None]
WHOLE_OPTIONS = "Use whole numbers in its options"


class Parent(NamedTuple):
    """An option that was given as a node: the number of that node among its operator's parents."""

    number: int


def _parse_columns(value: Any) -> Any:
    """Turn an option that names columns into a node if it holds any, and otherwise into a tuple of names."""
    if isinstance(value, Parent):
        return value
    has_nodes = isinstance(value, list) and any(isinstance(item, Node) for item in value)
    if isinstance(value, Node) or has_nodes:
        return as_node(value)
    return tuple(expand(as_words(value)))


# Columns that an operator uses beside its input. A name is looked for in its input, and then in the dataset.
Further = Annotated[Any, checked_by(_parse_columns)]


class Inputs(Protocol):
    """An operator's input: its columns in order, each alone or in a group."""

    def __iter__(self) -> Iterator[Sequence[ColumnSchema]]: ...

    def further(self, option: Further) -> list[ColumnSchema]:
        """Find the columns that an option names. Outputs may then use them too."""

    def is_absent(self, name: str) -> bool:
        """Tell whether the data lacks what the column is made from, as it may a label."""

    def is_hex(self, name: str) -> bool:
        """Tell whether the column's numbers were read from hexadecimal text."""

    def use_as_keys(self, columns: Iterable[ColumnSchema]) -> None:
        """Say that these columns' values are ids, which no guessed or widened type may merge or change."""

    def text_order(self, name: str) -> TextOrder | None:
        """Give the way to sort a column, if it is text. It refuses numbers that a stray word has made text."""

    def first_numbers(self, name: str) -> list[float]:
        """Give the numbers in the first rows of a column that comes straight from the data, and none of any other."""

    def estimate_bytes(self, name: str) -> int:
        """Estimate the size of one of a column's values. Text that comes straight from the data is measured."""

    def fitted_dtype(self, name: str) -> str:
        """Give the type that a column had in the fit, which later data may have widened."""

    def types_from(
        self, function: Applied, declared: str | None = None, *, per_partition: bool = False
    ) -> list[ColumnSchema]:
        """Try a user's function, to find the columns that it gives. It may look at other rows if `per_partition`."""


def _keep_decoder(decoder: Decoder | None) -> Decoder | None:
    return decoder


class LastSteps(NamedTuple):
    """The steps that end the making of a column, such as rounding its values."""

    from_dtype: str  # the type of the values that they are given
    steps: Sequence[Step]


NO_LAST_STEPS = LastSteps("", ())


def round_to(dtype: str, on_nonfinite: Any) -> LastSteps:
    """Give the steps that round float64 results to this type, and deal with any that are not finite."""
    return LastSteps("float64", [Round(dtype), Finite(on_nonfinite)])


@dataclass(frozen=True)
class Output:
    """Describes one column that an operator gives.

    It is made from the input column `source` by `steps`, `compute`, `gives`, `then` and `last_steps`, in that order.
    The plan fuses the steps of neighbouring operators, and leaves out the columns and statistics that nothing uses.
    Outputs that have one `compute` and the same inputs share its result.
    """

    schema: ColumnSchema
    source: str
    steps: Sequence[Step] = ()
    compute: Compute | None = None
    statistic: Statistic | None = None
    _: KW_ONLY
    others: Sequence[str] = ()  # further arguments of `compute`
    rows: RowWork | None = None
    gives: Any = None  # what `rows` computes for it; each kind of RowWork says what that is
    then: Sequence[Compute] = ()
    then_also: str | None = None  # a further result of `rows`, of integers, which `then` takes as its second argument
    last_steps: LastSteps = NO_LAST_STEPS
    # Makes its decoder from its source's. The result is used only if the column has a table size.
    decoder: Callable[[Decoder | None], Decoder | None] = _keep_decoder
    from_table: bool = False  # its values are those of a joined table's column
    pads: bool = False  # it fills lists up with a value that is no data
    is_always_whole: bool = False  # it is an integer even where its source has fractions, as a count is

    @property
    def changes_values(self) -> bool:
        return bool(self.steps or self.compute or self.gives is not None or self.then or self.last_steps.steps)

    @property
    def uses(self) -> list[str]:
        """The input columns that it computes with, as opposed to one that it only passes on."""
        names = []
        if self.changes_values:
            names += [self.source, *self.others]
        if self.rows:
            names += self.rows.sources
        if self.statistic:
            names += self.statistic.columns
        return names


class OperatorType(ABCMeta):
    """Turns a wrong call of an operator's class into a WorkflowError."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        refuse_unknown(options, (field.name for field in fields(cls)), cls.__name__)  # type: ignore[arg-type]
        try:
            return super().__call__(*args, **options)
        except TypeError as error:
            raise WorkflowError(str(error).replace(".__init__", "")) from error

    def __rrshift__(cls, columns: object) -> Node:
        """Apply an operator that needs no options, and was written without brackets."""
        return columns >> cls()


@dataclass(frozen=True)
class Operator(Options, metaclass=OperatorType):
    """The base of all operators. Its fields are its options: in Python, in YAML and in a saved workflow."""

    path_options: ClassVar[tuple[str, ...]] = ()  # those that a workflow file may give paths in
    cast_advice: ClassVar[str] = "Choose a type that holds it"
    fixes_table_sizes: ClassVar[bool] = False  # a vocabulary before it cannot grow
    takes_fractions: ClassVar[bool] = False  # it does to floats what it does to the integers that it was fitted on

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except WorkflowError as error:
            error.args = (f"{type(self).__name__}: {error}",)
            raise

    def __rrshift__(self, columns: object) -> Node:
        """Make the node of `columns >> self`. An option that is a node becomes a further parent of it."""
        parents = [as_node(columns)]
        references: dict[str, Any] = {}
        for option in fields(self):
            value = getattr(self, option.name)
            if isinstance(value, Node):
                references[option.name] = Parent(len(parents))
                parents.append(value)
        op = replace(self, **references) if references else self
        return Node("apply", tuple(parents), op=op)

    def __add__(self, other: object) -> Node:
        raise WorkflowError("+ binds tighter than >>, so put each branch in brackets: (a >> op) + (b >> op).")

    @abstractmethod
    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Describe each column that the operator gives, or raise WorkflowError if the inputs do not suit it.

        It is called before any data is read, and again as statistics are fitted.
        """

    def monitors(self, inputs: Inputs) -> list[Statistic]:
        """List the statistics that no output needs, by which later data is compared with the fitted data."""
        return []

    def explain(self, value: Any, result: float) -> tuple[str, str]:
        """Give two parts of an error: why `value` gave a result that is not finite, and what to do about it."""
        return "which is not finite", "Put a Clip with both bounds before it"

    def savable(self, names: Sequence[str]) -> "Operator":
        """Give an operator that does the same to these columns, with options that JSON can hold."""
        return self


@dataclass(frozen=True)
class ElementwiseOp(Operator):
    """An operator that turns each number into a number, by steps."""

    tags: ClassVar[tuple[str, ...]] = ()
    cast_advice = WHOLE_OPTIONS
    takes_fractions = True

    def statistic(self, column: ColumnSchema) -> Statistic | None:
        """Say what has to be fitted for this column, if anything."""
        return None

    @abstractmethod
    def steps(self, column: ColumnSchema, fitted: Fitted | None) -> list[Step]:
        """List the steps for one column. `fitted` is the result of its statistic, once there is one."""

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in require_numbers(self, flatten(inputs)):
            statistic = self.statistic(column)
            steps = self.steps(column, results(statistic) if statistic else None)
            schema = replace(column, dtype=dtype_after(column.dtype, steps), table_size=None).with_tags(self.tags)
            outputs.append(Output(schema, column.name, steps, statistic=statistic))
        return outputs


def flatten(inputs: Iterable[Sequence[ColumnSchema]]) -> list[ColumnSchema]:
    """List the columns of all groups, in order."""
    return [column for group in inputs for column in group]


def passed_on(columns: Iterable[ColumnSchema], rows: RowWork | None = None) -> list[Output]:
    """Describe outputs that keep their inputs' values, in the rows that `rows` leaves."""
    return [Output(column, column.name, rows=rows) for column in columns]


def new_column(source: ColumnSchema, name: str, dtype: str, *tags: str) -> ColumnSchema:
    """Describe a new column that has one value a row.

    It keeps the tags of its source that say what the values are about, such as `user`. It drops those that say what
    form they have, such as `list`.
    """
    kept = source.tags - {"categorical", "id", "list", "text", "tokenized", "embedding"}
    return ColumnSchema(name, dtype, tags=kept).with_tags(tags)


def require_numbers(op: Operator, columns: list[ColumnSchema]) -> list[ColumnSchema]:
    """Give the columns back, or refuse the first that does not hold numbers."""
    for column in columns:
        if column.dtype not in NUMBERS:
            raise WorkflowError(
                f"{type(op).__name__} needs numbers, but column {column.name} is {column.dtype}. "
                "If it should hold numbers, declare its type in `dtypes`, and the first bad value will be named."
            )
    return columns


def require_single(op: Operator, columns: Sequence[ColumnSchema]) -> list[ColumnSchema]:
    """Give the columns back, or refuse the first that holds lists."""
    for column in columns:
        if column.is_list:
            raise WorkflowError(
                f"{type(op).__name__} needs one value a row, but {column.name} is {type_label(column)}."
            )
    return list(columns)


def refuse_unknown_columns(op: Operator, option: str, names: Sequence[str]) -> None:
    """Refuse an option that is a mapping by column, if it has a key that is not among `names`."""
    given = getattr(op, option)
    if not isinstance(given, Mapping):
        return
    for name in given:
        if name not in names:
            raise WorkflowError(f"{type(op).__name__}'s {option} names '{name}', not its input. {suggest(name, names)}")


def for_column(op: Operator, option: str, name: str) -> Any:
    """Give an option's value for one column. The option is one value for all, or a mapping by column."""
    given = getattr(op, option)
    if not isinstance(given, Mapping):
        return given
    if name not in given:
        raise WorkflowError(f"{type(op).__name__}'s {option} has no entry for column {name}.")
    return given[name]
