"""Operators that bring in a table of the user's. It is read once, and saved with the workflow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from gpu_etl.core.dtypes import HEX, INTEGERS
from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.names import abbreviate, suggest
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Names, checked_by, one_of
from gpu_etl.engines.base import Column, Engine, Frame
from gpu_etl.engines.host import OnHost, similarity
from gpu_etl.engines.steps import Finite
from gpu_etl.ops.base import Inputs, LastSteps, Operator, Output, Results, flatten, passed_on, require_single
from gpu_etl.ops.graph import Node, in_order, with_operators
from gpu_etl.ops.join_lookups import KeyPair, TableJoin
from gpu_etl.ops.row_work import COPIES, COPY_NUMBER, KEY, MATCHES, Selecting
from gpu_etl.sources.given_table import GivenTable, read_table
from gpu_etl.sources.whole import is_path, read_whole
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
        if not isinstance(self.df_ext, GivenTable):
            object.__setattr__(self, "df_ext", self._read_table())
        present = self.df_ext.schema.column_names
        for name in self.on_ext or self.on:
            if name not in present:
                raise OptionError(f"the table has no column '{name}'. {suggest(name, present)}", ("on",))

    def _read_table(self) -> GivenTable:
        """Read the wanted columns of `df_ext`, and its keys."""
        if isinstance(self.df_ext, Table):  # a saved workflow's, which has been through this already
            return GivenTable(self.df_ext.chunks)
        keys = self.on_ext or self.on
        names = list(dict.fromkeys([*self.columns_ext, *keys])) if self.columns_ext else None
        return read_table(self.df_ext, names, keys, bool(self.drop_duplicates_ext))

    def _join(self, inputs: Inputs) -> TableJoin:
        """Pair the data's key columns with the table's."""
        data_keys = require_single(self, inputs.further(self.on))
        table_keys = require_single(self, [self.df_ext.schema[name] for name in self.on_ext or self.on])
        inputs.use_as_keys(data_keys)
        data_keys = [replace(key, dtype=HEX) if inputs.is_hex(key.name) else key for key in data_keys]
        pairs = [KeyPair(*pair) for pair in zip(data_keys, table_keys, strict=True)]
        return TableJoin(self.df_ext, pairs, f"JoinExternal on {abbreviate(self.on)}")

    def monitors(self, inputs: Inputs) -> list[Statistic]:
        return [Matches(self.on, "", self._join(inputs).matching)]

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        join = self._join(inputs)
        work = None
        arguments: dict[str, Any] = {"compute": join.matching.make_key, "others": self.on[1:]}
        if join.has_repeats:
            choose = _copy_for_matches if self.how == "inner" else _copy_at_least_once
            work = Selecting("JoinExternal", self.on, choose, matching=join.matching, repeats_rows=True)
            arguments = {"gives": KEY, "then_also": COPY_NUMBER}
        elif self.how == "inner":
            work = Selecting("JoinExternal", self.on, _choose_matched, matching=join.matching)
        outputs = passed_on(flatten(inputs), work)
        for column in self._added_columns(inputs):
            fetch = join.fetch(column)
            outputs.append(Output(column, self.on[0], rows=work, then=[fetch], from_table=True, **arguments))
        return outputs

    def _added_columns(self, inputs: Inputs) -> list[ColumnSchema]:
        """List the table's columns, without the keys that the data has under the same name."""
        shared_keys = {name for name, in_table in zip(self.on, self.on_ext or self.on, strict=True) if name == in_table}
        added = [column for column in self.df_ext.schema if column.name not in shared_keys]
        input_names = {column.name for column in flatten(inputs)}
        for column in added:
            if column.name in input_names:
                raise WorkflowError(
                    f"JoinExternal's table and its input both have '{column.name}'. Leave one out with columns_ext, "
                    "or put a Rename before it."
                )
        return added


def joined_tables(graph: Node) -> list[GivenTable]:
    """List the tables that a graph joins."""
    return [node.op.df_ext for node in in_order(graph) if isinstance(node.op, JoinExternal)]


def with_joined_tables(graph: Node, move: Callable[[GivenTable], Table]) -> Node:
    """Give the graph with each table that it joins replaced by what `move` makes of it."""
    moved = {table: move(table) for table in dict.fromkeys(joined_tables(graph))}

    def change(op: Operator) -> Operator:
        if isinstance(op, JoinExternal) and moved[op.df_ext] is not op.df_ext:
            return replace(op, df_ext=moved[op.df_ext])
        return op

    return with_operators(graph, change)


def _choose_matched(engine: Engine, frame: Frame) -> Frame:
    """Choose the rows of an inner join on keys that do not repeat."""
    return {"rows": engine.from_words(engine.arrays.flatnonzero(engine.words(frame[MATCHES])), "int64")}


def _copy_for_matches(engine: Engine, frame: Frame) -> Frame:
    """Give each row once for each of its matches, as an inner join does."""
    return {COPIES: frame[MATCHES], KEY: frame[KEY]}


def _copy_at_least_once(engine: Engine, frame: Frame) -> Frame:
    """Give each row once for each of its matches, and once if it has none, as a left join does."""
    matches = engine.words(frame[MATCHES])
    return {COPIES: engine.from_words(engine.arrays.where(matches > 0, matches, 1), "int64"), KEY: frame[KEY]}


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
