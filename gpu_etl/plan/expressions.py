"""How a column is computed from a partition's columns."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import FLOATS
from gpu_etl.engines.base import Column, Compute, Counted, Engine, Frame
from gpu_etl.engines.host.functions import Applied
from gpu_etl.engines.steps import Cast, Fill, Finite, Step, StepFault, dtype_after
from gpu_etl.plan.faults import Blame, NonFinite, explain_fault
from gpu_etl.sources.partition import ReadType
from gpu_etl.stats.base import together
from gpu_etl.stats.table import Probe, RowLookup

WORD_BYTES = 8


@dataclass(frozen=True, eq=False)
class Read:
    """A column of the partition: one of the source's, or one that the work named in `added_by` has added."""

    name: str
    type: ReadType
    added_by: str | None = None


@dataclass(frozen=True, eq=False)
class Chain:
    """Steps that run as one pass over `base`, each with the operator that answers for it."""

    base: "Expression"
    dtype: str
    steps: tuple[Step, ...]
    blames: tuple[Blame, ...]


@dataclass(frozen=True, eq=False)
class Call:
    """A function of one or more expressions."""

    base: "Expression"
    function: Compute
    others: tuple["Expression", ...] = ()  # its further arguments
    blame: Blame | None = None


Expression = Read | Chain | Call


def extend(expression: Expression, dtype: str, steps: Sequence[Step], blame: Blame) -> Expression:
    """Follow an expression, whose type is `dtype`, with more steps."""
    if not steps:
        return expression
    chain = expression if isinstance(expression, Chain) else Chain(expression, dtype, (), ())
    return Chain(chain.base, chain.dtype, (*chain.steps, *steps), (*chain.blames, *[blame] * len(steps)))


def guard(expression: Expression, dtype: str, name: str) -> Expression:
    """Add a check for infinities to a column of floats, unless it has one.

    An infinity is an error if an operator's steps produced it, and otherwise it is counted for a warning.
    """
    if dtype not in FLOATS:
        return expression
    if isinstance(expression, Chain):
        for step, blame in zip(reversed(expression.steps), reversed(expression.blames), strict=True):
            if isinstance(step, Finite):
                return expression
            if blame.op is not None:
                return extend(expression, dtype, [Finite("error")], blame)
    return extend(expression, dtype, [Finite("count")], Blame(name))


def arguments(expression: Expression) -> tuple[Expression, ...]:
    """Give the expressions that this one is directly computed from."""
    if isinstance(expression, Read):
        return ()
    return (expression.base, *expression.others) if isinstance(expression, Call) else (expression.base,)


def bases(*expressions: Expression) -> Iterator[Expression]:
    """Yield the expressions, and all that they are computed from, each once."""
    seen = set[Expression]()
    waiting = list(reversed(expressions))
    while waiting:
        if (part := waiting.pop()) not in seen:
            seen.add(part)
            waiting += reversed(arguments(part))
            yield part


def substituted(expressions: Iterable[Expression], changes: Mapping[Any, Expression]) -> list[Expression]:
    """Give the expressions with some parts replaced. What they shared, they still share."""
    known = dict(changes)

    def change(part: Expression) -> Expression:
        if part not in known and isinstance(part, Call):
            known[part] = replace(part, base=change(part.base), others=tuple(map(change, part.others)))
        elif part not in known:
            known[part] = part if isinstance(part, Read) else replace(part, base=change(part.base))
        return known[part]

    return list(map(change, expressions))


def reads(expressions: Iterable[Expression]) -> dict[str, ReadType]:
    """Give the name and type of each column of the partition that these expressions read."""
    return {part.name: part.type for part in bases(*expressions) if isinstance(part, Read)}


def read_behind(expression: Expression) -> Read | None:
    """Give the column that an expression reads, if it does no more than fill its nulls or hold it in another type."""
    if isinstance(expression, Chain) and all(isinstance(step, Fill | Cast) for step in expression.steps):
        expression = expression.base
    return expression if isinstance(expression, Read) else None


def goes_by_row(expressions: Iterable[Expression]) -> bool:
    """Tell whether these expressions give the same results wherever the batches end.

    They do unless they call a user's function, which may look at its whole batch.
    """
    functions = (getattr(part.function, "function", None) for part in bases(*expressions) if isinstance(part, Call))
    return not any(isinstance(function, Applied) for function in functions)


def are_same(first: Expression, second: Expression) -> bool:
    """Tell whether two expressions compute the same, though different operators may have made them."""
    if isinstance(first, Read) or isinstance(second, Read):
        return isinstance(first, Read) and isinstance(second, Read) and vars(first) == vars(second)
    if first is second:
        return True
    first_work, second_work = (own.function if isinstance(own, Call) else own.steps for own in (first, second))
    given = arguments(first), arguments(second)
    return first_work == second_work and len(given[0]) == len(given[1]) and all(map(are_same, *given))


def count_uses(wanted: Collection[Expression]) -> Counter[Expression]:
    """Count how often each expression is needed, if each of the wanted ones is asked for once."""
    return Counter([*wanted, *(argument for part in bases(*wanted) for argument in arguments(part))])


def estimate_row_bytes(wanted: Collection[Expression]) -> int:
    """Estimate the memory that one row takes while these are computed."""
    return WORD_BYTES * len(wanted) + estimate_extra_bytes(wanted)


def estimate_extra_bytes(wanted: Collection[Expression]) -> int:
    """Add up the `row_bytes` of the functions that give more than one word a row, as padding does."""
    return sum(getattr(part.function, "row_bytes", 0) for part in bases(*wanted) if isinstance(part, Call))


class Evaluator:
    """Computes expressions over one batch of rows, whose strings may be dictionary-encoded. Raises RowFault.

    `uses` counts how often each expression will be needed. Its column is kept until then, and no longer.
    """

    def __init__(self, engine: Engine, frame: Frame, uses: Counter[Expression] | None = None) -> None:
        self._engine = engine
        self._frame = dict(frame)
        self._uses_left = Counter(uses)
        self._kept: dict[Expression, Column] = {}
        self._found_rows: dict[tuple[Any, ...], Column] = {}  # of tables, by the function and its arguments
        # Two outputs may share the start of a chain, and what it counts must be counted once.
        self._nonfinite: dict[NonFinite, int] = {}

    def frame(self, expressions: Mapping[str, Expression], diagnostics: Diagnostics) -> Frame:
        """Compute these columns, and add what they have counted to the diagnostics."""
        self._uses_left = self._uses_left or count_uses(expressions.values())
        frame = {name: self.column(expression) for name, expression in expressions.items()}
        for diagnostic, count in self._nonfinite.items():
            diagnostics.add(diagnostic, count)
        return frame

    def column(self, expression: Expression, takes_dictionaries: bool = False) -> Column:
        """Give an expression's column. With `takes_dictionaries`, strings that are read may stay dictionary-encoded."""
        if isinstance(expression, Read):
            if not takes_dictionaries:
                self._frame[expression.name] = self._engine.decoded(self._frame[expression.name])
            return self._frame[expression.name]
        if expression not in self._uses_left:
            self._uses_left.update(count_uses([expression]))
        column = self._kept.pop(expression) if expression in self._kept else self._compute(expression)
        self._uses_left[expression] -= 1
        if self._uses_left[expression] > 0:
            self._kept[expression] = column
        return column

    def _compute(self, expression: Chain | Call) -> Column:
        """Compute a chain or a call from its arguments."""
        if isinstance(expression, Chain):
            return self._apply_steps(expression, self.column(expression.base))
        if isinstance(expression.function, RowLookup):
            return self._look_up(expression.function, arguments(expression))
        takes_dictionaries = expression.function is together or isinstance(expression.function, Probe)
        result = expression.function(
            self._engine, *[self.column(own, takes_dictionaries) for own in arguments(expression)]
        )
        if not isinstance(result, Counted):
            return result
        if result.nonfinite and expression.blame:
            self._nonfinite[NonFinite(expression.blame.column, expression.blame.operator)] = result.nonfinite
        return result.column

    def _look_up(self, lookup: RowLookup, given: Sequence[Expression]) -> Column:
        """Take a column of a table. Its rows are found once for all the columns that have these arguments."""
        columns = [self.column(own) for own in given]
        name = (lookup.find_rows, *given)
        if name not in self._found_rows:
            self._found_rows[name] = lookup.find_rows(self._engine, *columns)
        return lookup.take(self._engine, self._found_rows[name])

    def _apply_steps(self, chain: Chain, base: Column) -> Column:
        """Run a chain, and turn any fault into one that names its operator."""
        try:
            column, counts = self._engine.apply_steps(base, chain.dtype, chain.steps)
        except StepFault as fault:
            raise explain_fault(fault, chain.dtype, chain.steps, chain.blames) from None
        for blame, count in zip(chain.blames, counts, strict=True):
            if count:
                self._nonfinite[NonFinite(blame.column, blame.operator)] = count
        return column


def describe(expression: Expression) -> str:
    """Name the kernels that a column goes through, with fused steps in brackets, for `--dry-run`."""
    if isinstance(expression, Read):
        return expression.added_by or f"read {expression.type.dtype}"
    if isinstance(expression, Call):
        return f"{describe(expression.base)} > {getattr(expression.function, 'label', 'compute')}"
    steps = ", ".join(type(step).__name__.lower() for step in expression.steps)
    return f"{describe(expression.base)} > [{steps}] {dtype_after(expression.dtype, expression.steps)}"
