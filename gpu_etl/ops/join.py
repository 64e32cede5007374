"""Operators that bring in a table of the user's. It is read once, held in memory, and saved with the workflow."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from gpu_etl.core.dtypes import HEX, INTEGERS, can_cast
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Names, checked_by, one_of
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.host import OnHost, on_host, similarity
from gpu_etl.engines.host.rows import KeyRows, with_null_row, without_repeats
from gpu_etl.engines.host.tuples import JOINED, key_of
from gpu_etl.engines.portable import rows_below
from gpu_etl.engines.steps import Cast, Finite, StepFault
from gpu_etl.ops.base import Inputs, Operator, Output, Results, flatten, passed_on, require_single
from gpu_etl.ops.row_work import Selecting
from gpu_etl.sources.whole import is_path, read_whole, schema_of_frame
from gpu_etl.stats.base import Statistic
from gpu_etl.stats.matches import Matches
from gpu_etl.stats.table import Table, held_table


@dataclass(frozen=True)
class JoinExternal(Operator):
    """Add the columns of a table, by key. Null matches null, and a key that the table repeats multiplies its rows.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["item"] >> JoinExternal(pa.table({"item": [1, 2], "brand": ["acme", "bolt"]}), on="item")
    >>> ge.Workflow(graph).transform(pa.table({"item": [2, 9]})).to_pydict()
    {'item': [2, 9], 'brand': ['bolt', None]}
    """

    path_options = ("df_ext",)

    df_ext: Any
    on: Names
    how: Annotated[str, one_of("left", "inner")] = "left"
    on_ext: Names | None = None
    columns_ext: Names | None = None
    drop_duplicates_ext: bool | None = None

    def check(self) -> None:
        if not self.on or len(self.on_ext or self.on) != len(self.on):
            raise OptionError("on needs at least one column, and on_ext as many.", ("on",))
        if not isinstance(self.df_ext, Table):
            names = self.columns_ext and list(dict.fromkeys([*self.columns_ext, *(self.on_ext or self.on)]))
            frame = read_whole(self.df_ext, names or None, keys=self.on_ext or self.on)
            object.__setattr__(
                self, "df_ext", held_table(without_repeats(frame) if self.drop_duplicates_ext else frame)
            )
        present = list(self.df_ext.whole())
        for name in self.on_ext or self.on:
            if name not in present:
                raise OptionError(f"the table has no column '{name}'. {suggest(name, present)}", ("on",))

    def _index(self, inputs: Inputs) -> "_Index":
        keys, table = require_single(self, inputs.further(self.on)), schema_of_frame(self.df_ext.whole())
        theirs = require_single(self, [table[name] for name in self.on_ext or self.on])
        inputs.use_as_keys(keys)
        keys = [replace(key, dtype=HEX) if inputs.is_hex(key.name) else key for key in keys]
        return _Index(self.df_ext, tuple(zip(keys, theirs, strict=True)), self.how == "inner")

    def monitors(self, inputs: Inputs) -> list[Statistic]:
        return [Matches(self.on, "", self._index(inputs).count_rows)]

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        index, table = self._index(inputs), schema_of_frame(self.df_ext.whole())
        shared = {ours.name for ours, other in index.keys if ours.name == other.name}
        added, repeats = [column for column in table if column.name not in shared], index.rows().repeats
        own = {column.name for column in flatten(inputs)}
        for column in added:
            if column.name in own:
                raise WorkflowError(
                    f"JoinExternal's table and its input both have '{column.name}'. Leave one out with columns_ext, "
                    "or put a Rename before it."
                )
        work = Selecting("JoinExternal", self.on, index.choose, count_copies=index.count_rows if repeats else None)
        rows = work if repeats or index.is_inner else None
        how: dict[str, Any] = {"gives": "matches"} if repeats else {"compute": index, "others": self.on[1:]}
        joined = [
            Output(c, self.on[0], rows=rows, then=[_Take(self.df_ext, c.name)], from_table=True, **how) for c in added
        ]
        return passed_on(flatten(inputs), rows) + joined


@dataclass(frozen=True)
class _Index:
    """Gives the table's first row for each key, or the one after its last."""

    table: Table
    keys: tuple[tuple[ColumnSchema, ColumnSchema], ...]  # the data's, and the table's
    is_inner: bool
    label = "join"

    @property
    def _name(self) -> tuple[Any, ...]:
        return tuple((ours.dtype, theirs.name) for ours, theirs in self.keys)

    def rows(self) -> KeyRows:
        return self.table.derived(self._name, lambda: KeyRows(key_of(*(self._typed(*pair) for pair in self.keys))))

    def _typed(self, ours: ColumnSchema, theirs: ColumnSchema) -> Column:
        """The table's key, in the data's type."""
        column, problem = self.table.whole()[theirs.name], ""
        is_spelling = "string" in (ours.dtype, theirs.dtype) and ours.dtype != theirs.dtype
        if ours.dtype == HEX:  # another reader may have taken the id 10 for ten
            is_spelling = theirs.dtype not in ("string", "uint64")
        if host_engine().count_nulls(column)[0] == 0 or (can_cast(theirs.dtype, ours.dtype) and not is_spelling):
            try:
                return host_engine().apply_steps(column, theirs.dtype, [Cast(ours.dtype)])[0]
            except StepFault as fault:
                problem = f", where it holds {fault.value!r}"
        raise WorkflowError(
            f"JoinExternal's key {ours.name} is {ours.dtype} in the data, but {theirs.dtype} in the table{problem}. "
            "Give them one type, with `dtypes` or a Cast."
        )

    def _numbers(self, engine: Engine, *columns: Column) -> Column:
        key = JOINED(engine, *columns) if columns[1:] else columns[0]
        return self.table.key_numbers(engine, self._name, lambda: self.rows().keys)(key)

    def __call__(self, engine: Engine, *columns: Column) -> Column:
        return engine.take(
            self.table.column(engine, self._name, self.rows().first_rows), self._numbers(engine, *columns)
        )

    def count_rows(self, engine: Engine, *columns: Column) -> Column:
        """Count the table's rows that have each key."""
        counts = self.table.column(engine, ("counts", self._name), self.rows().counts)
        return engine.take(counts, self._numbers(engine, *columns))

    def choose(self, engine: Engine, frame: Frame) -> Frame:
        if not self.rows().repeats:
            return {"rows": rows_below(engine, self(engine, *frame.values()), self.table.rows)}
        [numbers] = on_host(engine, "the rows of a join on repeated keys", self._numbers(engine, *frame.values()))
        return {name: engine.from_arrow(array) for name, array in self.rows().pairs(self.is_inner, numbers).items()}


@dataclass(frozen=True)
class _Take:
    table: Table
    name: str
    label = "take"

    @property
    def row_bytes(self) -> int:
        """A row is taken to match an average row of the table. Its value is held once more while it is written."""
        column_bytes = self.table.derived(("bytes", self.name), lambda: self.table.whole()[self.name].nbytes)
        return 2 * column_bytes // max(1, self.table.rows)

    def __call__(self, engine: Engine, rows: Column) -> Column:
        values = self.table.column(engine, self.name, lambda: with_null_row(self.table.whole()[self.name]))
        return engine.take(values, rows)


def _matrix(given: Any) -> Any:
    if given is None or isinstance(given, Table):
        return given
    if is_path(given):
        given = list(zip(*(column.to_pylist() for column in read_whole(given).values()), strict=True))
    return held_table(similarity.matrix_frame(given))


@dataclass(frozen=True)
class ColumnSimilarity(Operator):
    """For each pair `[a, b]` of columns, give `a_b_sim`: how alike rows a and b of a matrix of features are.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = [["a", "b"]] >> ColumnSimilarity([[1, 2], [3, 0]], metric="inner")
    >>> ge.Workflow(graph).transform(pa.table({"a": [0, 0], "b": [1, None]})).to_pydict()
    {'a_b_sim': [3.0, None]}
    """

    path_options = ("left_features", "right_features")

    left_features: Annotated[Table, checked_by(_matrix)]
    right_features: Annotated[Table | None, checked_by(_matrix)] = None
    metric: Annotated[str, one_of("tfidf", "cosine", "inner")] = "tfidf"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        outputs, groups = [], list(inputs)
        for pair in [flatten(groups)] if len(flatten(groups)) == 2 else groups:
            if len(pair) != 2 or any(column.dtype not in INTEGERS for column in require_single(self, pair)):
                raise WorkflowError('ColumnSimilarity takes pairs of columns of row numbers, as in [["a", "b"]].')
            a, b = (column.name for column in pair)
            schema = ColumnSchema(f"{a}_{b}_sim", "float64", tags=frozenset([Tags.CONTINUOUS]))
            compute = OnHost("ColumnSimilarity", partial(self._similarities, (a, b)))
            outputs.append(Output(schema, a, compute=compute, others=[b], last_steps=("float64", [Finite("error")])))
        return outputs

    def _similarities(self, names: tuple[str, str], a: Column, b: Column) -> Column:
        left, right = map(self._weighted, (self.left_features, self.right_features or self.left_features))
        return similarity.similarities(left, right, names, a, b)

    def _weighted(self, table: Table) -> similarity.Matrix:
        return table.derived(self.metric, lambda: similarity.Matrix(table.whole(), self.metric))
