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
from gpu_etl.engines.steps import Step, dtype_after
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


def _named(value: Any) -> Any:
    if isinstance(value, Parent):
        return value
    is_graph = isinstance(value, Node) or (isinstance(value, list) and any(isinstance(v, Node) for v in value))
    return as_node(value) if is_graph else tuple(expand(as_words(value)))


# Columns that an operator uses beside its input. A name is looked for in its input, and then in the dataset.
Further = Annotated[Any, checked_by(_named)]


class Inputs(Protocol):
    """An operator's input: its columns in order, each alone or in a group."""

    def __iter__(self) -> Iterator[Sequence[ColumnSchema]]: ...

    def further(self, option: Further) -> list[ColumnSchema]:
        """Outputs may then use them too."""

    def is_absent(self, name: str) -> bool:
        """Whether the data lacks what the column is made from, as it may a label."""

    def is_hex(self, name: str) -> bool: ...

    def use_as_keys(self, columns: Iterable[ColumnSchema]) -> None:
        """Say that these columns' values are ids, which no guessed or widened type may merge or change."""

    def text_order(self, name: str) -> TextOrder | None:
        """Give the way to sort a column, if it is text. It refuses numbers that a stray word has made text."""

    def first_numbers(self, name: str) -> list[float]:
        """Give the numbers in the first rows of a column that comes straight from the data, and none of any other."""

    def fitted_dtype(self, name: str) -> str:
        """Give the type that a column had in the fit, which later data may have widened."""

    def types_from(
        self, function: Applied, declared: str | None = None, *, per_partition: bool = False
    ) -> list[ColumnSchema]:
        """The columns that a user's function gives. Only with `per_partition` may it look at other rows."""


def _same(decoder: Decoder | None) -> Decoder | None:
    return decoder


@dataclass(frozen=True)
class Output:
    """How one column is made from the input column `source`: by `steps`, `compute`, `gives` and `then`, in that order.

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
    gives: Any = None  # its part in `rows`
    then: Sequence[Compute] = ()
    last_steps: tuple[str, Sequence[Step]] = ("", ())  # and the type that they start from
    decoder: Callable[[Decoder | None], Decoder | None] = _same  # from its source's. It counts if there is a table size
    from_table: bool = False  # its values are those of a joined table's column
    pads: bool = False  # it fills lists up with a value that is no data
    is_always_whole: bool = False  # it is an integer even where its source has fractions, as a count is

    @property
    def changes_values(self) -> bool:
        return bool(self.steps or self.compute or self.gives is not None or self.then or self.last_steps[1])

    @property
    def uses(self) -> list[str]:
        """The input columns that it does more with than pass them on."""
        computed = [self.source, *self.others] if self.changes_values else []
        return [
            *computed,
            *(self.rows.sources if self.rows else ()),
            *(self.statistic.columns if self.statistic else ()),
        ]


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
        nodes = {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), Node)}
        numbered: dict[str, Any] = {name: Parent(number) for number, name in enumerate(nodes, 1)}
        return Node("apply", (as_node(columns), *nodes.values()), op=replace(self, **numbered) if nodes else self)

    def __add__(self, other: object) -> Node:
        raise WorkflowError("+ binds tighter than >>, so put each branch in brackets: (a >> op) + (b >> op).")

    @abstractmethod
    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Called before any data is read, and again as statistics are fitted. Raises WorkflowError."""

    def monitors(self, inputs: Inputs) -> list[Statistic]:
        """List the statistics that no output needs, by which later data is compared with the fitted data."""
        return []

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
    cast_advice = WHOLE_OPTIONS
    takes_fractions = True

    def statistic(self, column: ColumnSchema) -> Statistic | None:
        return None

    @abstractmethod
    def steps(self, column: ColumnSchema, fitted: Fitted | None) -> list[Step]: ...

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs = []
        for column in require_numbers(self, flatten(inputs)):
            statistic = self.statistic(column)
            steps = self.steps(column, results(statistic) if statistic else None)
            schema = replace(column, dtype=dtype_after(column.dtype, steps), table_size=None).with_tags(self.tags)
            outputs.append(Output(schema, column.name, steps, statistic=statistic))
        return outputs


def flatten(inputs: Iterable[Sequence[ColumnSchema]]) -> list[ColumnSchema]:
    return [column for group in inputs for column in group]


def passed_on(columns: Iterable[ColumnSchema], rows: RowWork | None = None) -> list[Output]:
    return [Output(column, column.name, rows=rows) for column in columns]


def new_column(source: ColumnSchema, name: str, dtype: str, *tags: str) -> ColumnSchema:
    """One number a row. It keeps what its source's tags say about its subject, but not about its form."""
    kept = source.tags - {"categorical", "id", "list", "text", "tokenized", "embedding"}
    return ColumnSchema(name, dtype, tags=kept).with_tags(tags)


def require_numbers(op: Operator, columns: list[ColumnSchema]) -> list[ColumnSchema]:
    for column in columns:
        if column.dtype not in NUMBERS:
            raise WorkflowError(
                f"{type(op).__name__} needs numbers, but column {column.name} is {column.dtype}. "
                "If it should hold numbers, declare its type in `dtypes`, and the first bad value will be named."
            )
    return columns


def require_single(op: Operator, columns: Sequence[ColumnSchema]) -> list[ColumnSchema]:
    for column in columns:
        if column.is_list:
            raise WorkflowError(
                f"{type(op).__name__} needs one value a row, but {column.name} is {type_label(column)}."
            )
    return list(columns)


def refuse_strangers(op: Operator, option: str, names: Sequence[str]) -> None:
    """For an option that may be a mapping by column."""
    for name in given if isinstance(given := getattr(op, option), Mapping) else ():
        if name not in names:
            raise WorkflowError(f"{type(op).__name__}'s {option} names '{name}', not its input. {suggest(name, names)}")


def for_column(op: Operator, option: str, name: str) -> Any:
    if not isinstance(given := getattr(op, option), Mapping):
        return given
    if name not in given:
        raise WorkflowError(f"{type(op).__name__}'s {option} has no entry for column {name}.")
    return given[name]
