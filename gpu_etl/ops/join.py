"""Operators that bring in a table of the user's. It is read once, held in memory, and saved with the workflow."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from gpu_etl.core.dtypes import HEX, INTEGERS, can_cast
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Names, checked_by, one_of
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.host import OnHost, on_host, similarity
from gpu_etl.engines.host.rows import KeyRows, with_null_row, without_repeats
from gpu_etl.engines.keyed.keys import joined, key_of
from gpu_etl.engines.portable import rows_below
from gpu_etl.engines.steps import Cast, Finite, StepFault
from gpu_etl.ops.base import Inputs, LastSteps, Operator, Output, Results, flatten, passed_on, require_single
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
            object.__setattr__(self, "df_ext", self._read_table())
        present = list(self.df_ext.whole())
        for name in self.on_ext or self.on:
            if name not in present:
                raise OptionError(f"the table has no column '{name}'. {suggest(name, present)}", ("on",))

    def _read_table(self) -> Table:
        """Read the wanted columns of `df_ext`, and its keys, into memory."""
        keys = self.on_ext or self.on
        names = list(dict.fromkeys([*self.columns_ext, *keys])) if self.columns_ext else None
        frame = read_whole(self.df_ext, names, keys=keys)
        return held_table(without_repeats(frame) if self.drop_duplicates_ext else frame)

    def _index(self, inputs: Inputs) -> "_Index":
        """Pair the data's key columns with the table's, and make the index that matches them."""
        data_keys = require_single(self, inputs.further(self.on))
        table = schema_of_frame(self.df_ext.whole())
        table_keys = require_single(self, [table[name] for name in self.on_ext or self.on])
        inputs.use_as_keys(data_keys)
        data_keys = [replace(key, dtype=HEX) if inputs.is_hex(key.name) else key for key in data_keys]
        pairs = tuple(_KeyPair(*pair) for pair in zip(data_keys, table_keys, strict=True))
        return _Index(self.df_ext, pairs, self.how == "inner")

    def monitors(self, inputs: Inputs) -> list[Statistic]:
        return [Matches(self.on, "", self._index(inputs).count_rows)]

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        index = self._index(inputs)
        repeats = index.rows().repeats
        added = self._added_columns(index, inputs)
        work = None
        if repeats or index.is_inner:
            work = Selecting("JoinExternal", self.on, index.choose, count_copies=index.count_rows if repeats else None)
        # Where keys repeat, choosing the rows also tells which of the table's rows each one matches.
        matching: dict[str, Any] = {"gives": "matches"} if repeats else {"compute": index, "others": self.on[1:]}
        outputs = passed_on(flatten(inputs), work)
        for column in added:
            take = _Take(self.df_ext, column.name)
            outputs.append(Output(column, self.on[0], rows=work, then=[take], from_table=True, **matching))
        return outputs

    def _added_columns(self, index: "_Index", inputs: Inputs) -> list[ColumnSchema]:
        """List the table's columns, without the keys that the data has under the same name."""
        shared_keys = {key.in_data.name for key in index.keys if key.in_data.name == key.in_table.name}
        added = [column for column in schema_of_frame(self.df_ext.whole()) if column.name not in shared_keys]
        input_names = {column.name for column in flatten(inputs)}
        for column in added:
            if column.name in input_names:
                raise WorkflowError(
                    f"JoinExternal's table and its input both have '{column.name}'. Leave one out with columns_ext, "
                    "or put a Rename before it."
                )
        return added


class _KeyPair(NamedTuple):
    """One column of a join's key."""

    in_data: ColumnSchema
    in_table: ColumnSchema


@dataclass(frozen=True)
class _Index:
    """Finds the table's first row for each key. A key with no match gets the row after the table's last."""

    table: Table
    keys: tuple[_KeyPair, ...]
    is_inner: bool
    label = "join"

    @property
    def _cache_key(self) -> tuple[Any, ...]:
        return tuple((in_data.dtype, in_table.name) for in_data, in_table in self.keys)

    def rows(self) -> KeyRows:
        """Group the table's rows by key. The table keeps the result."""

        def group() -> KeyRows:
            columns = [self._cast_table_key(key.in_data, key.in_table) for key in self.keys]
            return KeyRows(key_of(host_engine(), *columns))

        return self.table.derived(self._cache_key, group)

    def _cast_table_key(self, in_data: ColumnSchema, in_table: ColumnSchema) -> Column:
        """Cast a key column of the table to the data's type, or refuse if keys could then fail to match."""
        column = self.table.whole()[in_table.name]
        problem = ""
        is_spelling = "string" in (in_data.dtype, in_table.dtype) and in_data.dtype != in_table.dtype
        if in_data.dtype == HEX:  # another reader may have taken the id 10 for ten
            is_spelling = in_table.dtype not in ("string", "uint64")
        if host_engine().count_nulls(column)[0] == 0 or (can_cast(in_table.dtype, in_data.dtype) and not is_spelling):
            try:
                return host_engine().apply_steps(column, in_table.dtype, [Cast(in_data.dtype)])[0]
            except StepFault as fault:
                problem = f", where it holds {fault.value!r}"
        raise WorkflowError(
            f"JoinExternal's key {in_data.name} is {in_data.dtype} in the data, but {in_table.dtype} in the "
            f"table{problem}. Give them one type, with `dtypes` or a Cast."
        )

    def _number_keys(self, engine: Engine, *columns: Column) -> Column:
        """Give each row the number of its key among the table's distinct keys."""
        key = joined(engine, *columns) if columns[1:] else columns[0]
        return self.table.key_numbers(engine, self._cache_key, lambda: self.rows().keys)(key)

    def __call__(self, engine: Engine, *columns: Column) -> Column:
        first_rows = self.table.column(engine, self._cache_key, self.rows().first_rows)
        return engine.take(first_rows, self._number_keys(engine, *columns))

    def count_rows(self, engine: Engine, *columns: Column) -> Column:
        """Count the table's rows that have each key."""
        counts = self.table.column(engine, ("counts", self._cache_key), self.rows().counts)
        return engine.take(counts, self._number_keys(engine, *columns))

    def choose(self, engine: Engine, frame: Frame) -> Frame:
        """Choose the rows of the join. Where keys repeat, it also gives the table's row for each, as `matches`."""
        if not self.rows().repeats:
            return {"rows": rows_below(engine, self(engine, *frame.values()), self.table.rows)}
        [numbers] = on_host(engine, "the rows of a join on repeated keys", self._number_keys(engine, *frame.values()))
        return {name: engine.from_arrow(array) for name, array in self.rows().pairs(self.is_inner, numbers).items()}


@dataclass(frozen=True)
class _Take:
    """Takes one of the table's columns at the matched rows, and null where there is no match."""

    table: Table
    name: str
    label = "take"

    @property
    def row_bytes(self) -> int:
        """The memory for one row: the table's average value, which is held once more while it is written."""
        column_bytes = self.table.derived(("bytes", self.name), lambda: self.table.whole()[self.name].nbytes)
        return 2 * column_bytes // max(1, self.table.rows)

    def __call__(self, engine: Engine, rows: Column) -> Column:
        values = self.table.column(engine, self.name, lambda: with_null_row(self.table.whole()[self.name]))
        return engine.take(values, rows)


def _read_matrix(given: Any) -> Any:
    """Read a matrix of features, from a file or from memory, into a table."""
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

    left_features: Annotated[Table, checked_by(_read_matrix)]
    right_features: Annotated[Table | None, checked_by(_read_matrix)] = None
    metric: Annotated[str, one_of("tfidf", "cosine", "inner")] = "tfidf"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        columns = flatten(inputs)
        pairs = [columns] if len(columns) == 2 else list(inputs)
        checks = LastSteps("float64", [Finite("error")])
        outputs = []
        for pair in pairs:
            if len(pair) != 2 or any(column.dtype not in INTEGERS for column in require_single(self, pair)):
                raise WorkflowError('ColumnSimilarity takes pairs of columns of row numbers, as in [["a", "b"]].')
            a, b = (column.name for column in pair)
            schema = ColumnSchema(f"{a}_{b}_sim", "float64", tags=frozenset([Tags.CONTINUOUS]))
            compute = OnHost("ColumnSimilarity", partial(self._similarities, (a, b)))
            outputs.append(Output(schema, a, compute=compute, others=[b], last_steps=checks))
        return outputs

    def _similarities(self, names: tuple[str, str], a: Column, b: Column) -> Column:
        left = self._weigh(self.left_features)
        right = self._weigh(self.right_features or self.left_features)
        return similarity.similarities(left, right, names, a, b)

    def _weigh(self, table: Table) -> similarity.Matrix:
        """Weigh a matrix's features for the metric. The table keeps the result."""
        return table.derived(self.metric, lambda: similarity.Matrix(table.whole(), self.metric))
