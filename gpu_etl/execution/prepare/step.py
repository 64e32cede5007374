"""What a step is: frozen options, the columns that it changes, and its work on the rows."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from gpu_etl.core.dtypes import is_supported
from gpu_etl.core.errors import OptionError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import ColumnSchema, type_label
from gpu_etl.core.validation import Options
from gpu_etl.execution.prepare.rows import StepRows
from gpu_etl.sources.source import Source


@dataclass(frozen=True)
class Step(Options, ABC):
    """The base of all steps. Its fields are its options, in Python and in YAML."""

    name: ClassVar[str]
    # It draws its rows by a seed. They are then no timeline: the operators on events see those from before it.
    is_seeded: ClassVar[bool] = False
    # Each row keeps the values that it came with, so it can be known again among the rows from before the step.
    keeps_values: ClassVar[bool] = True

    @abstractmethod
    def changes(self, source: Source) -> list[ColumnSchema]:
        """List the columns that the step adds or alters, or raise if it does not suit the source. It makes no pass."""

    @abstractmethod
    def run(self, rows: StepRows) -> StepRows:
        """Make whatever passes the step takes, and give the rows that it leaves. It may raise Restart."""

    @property
    def tables(self) -> Sequence[Source]:
        """The other sources that it reads."""
        return [value for field in fields(self) if isinstance(value := getattr(self, field.name), Source)]

    @property
    def identity(self) -> Hashable:
        """What tells it from any other step."""
        values = (getattr(self, field.name) for field in fields(self))
        return self.name, *(value.identity if isinstance(value, Source) else repr(value) for value in values)

    @property
    def keeps_order(self) -> bool:
        """Whether each of its rows has the place of one row before it, and no two the same."""
        return True

    @property
    def keeps_rows(self) -> bool:
        """Whether it gives each row once, and only adds columns."""
        return False

    def copied_columns(self, source: Source) -> frozenset[str]:
        """Name the columns whose values are repeated for the copies of one row, once the step is done."""
        return source.copied_columns

    def origin_of(self, source: Source, name: str) -> Source | None:
        """Give the source that has the values of a column which the step changes, under the same name."""
        return None

    def null_in_negatives(self, source: Source) -> frozenset[str]:
        """Name the columns in which negatives have no values, once the step is done."""
        return source.null_in_negatives

    def for_events(self) -> "Step | None":
        """Give the step that adds the same columns to the timeline, if this one comes after a split or a sample."""
        return None

    def for_other_parts(self) -> "Step | None":
        """Give the step that adds its columns to the parts which `only` leaves out, if they can have them."""
        return None

    def find(
        self, source: Source, option: str, names: Iterable[str], *, lists: bool | None = False
    ) -> list[ColumnSchema]:
        """Find the columns that an option names. `lists` says whether they hold lists, and None allows either."""
        names = list(names)
        source.expect_names(names)
        columns = []
        for name in names:
            if source.spelling(name) not in source.schema:
                hint = source.missing_hint or suggest(name, source.schema.column_names)
                raise self.error(option, f"there is no column '{name}'. {hint}")
            column = source.schema[source.spelling(name)]
            if not is_supported(column.dtype):
                raise self.error(option, f"column {name} is {type_label(column)}, which gpu-etl cannot read.")
            if lists is not None and column.is_list != lists:
                wanted = "a list" if lists else "one value"
                raise self.error(option, f"column {name} is {type_label(column)}, and it takes {wanted} a row.")
            columns.append(column)
        source.check(column.name for column in columns)
        return columns

    def find_keys(self, source: Source, option: str, names: Iterable[str]) -> list[ColumnSchema]:
        """Find columns of ids, which no guessed type may merge."""
        columns = self.find(source, option, names)
        for column in columns:
            source.use_as_key(column.name, source.read_type(column.name))
        return columns

    def refuse_taken(self, source: Source, option: str, name: str, advice: str = "Choose another name") -> None:
        if name in source.schema:
            raise self.error(option, f"there is a column '{name}' already. {advice}.")

    def error(self, option: str, problem: str) -> OptionError:
        return OptionError(f"{self.name}'s `{option}`: {problem}", (option,))
