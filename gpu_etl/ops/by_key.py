"""Operators that fit statistics for each key, and look them up."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from gpu_etl.core.dtypes import FLOATS
from gpu_etl.core.errors import DataError, OptionError, WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.core.validation import Seed, Words, checked_by
from gpu_etl.engines.base import Column, Compute, Engine, Frame
from gpu_etl.engines.host.group_statistics import without_null_key
from gpu_etl.engines.keyed.keys import joined
from gpu_etl.engines.keyed.sums import HIGHEST, LOWEST, SQUARES, SUM
from gpu_etl.engines.steps import Cast, Finite, Round, Step
from gpu_etl.ops.base import (
    Further,
    Inputs,
    LastSteps,
    OnNonfinite,
    Operator,
    Output,
    Results,
    flatten,
    new_column,
    require_numbers,
    require_single,
    round_to,
)
from gpu_etl.ops.constants import Float32, Number
from gpu_etl.ops.row_work import Folding
from gpu_etl.stats.content import OrderedContent
from gpu_etl.stats.keyed_sums import FittedSums, KeyedSums, with_null_key
from gpu_etl.stats.table import KeyedLookup, ShardLookup, Table

_MEASURES = {
    "count": (),
    "sum": (SUM,),
    "mean": (SUM,),
    "std": (SUM, SQUARES),
    "var": (SUM, SQUARES),
    "min": (LOWEST,),
    "max": (HIGHEST,),
}


def _key_groups(op: Operator, inputs: Inputs, summed: Sequence[ColumnSchema]) -> list[list[ColumnSchema]]:
    """List the groups of columns that each make a key. A lone column that is summed is no key."""
    require_single(op, require_numbers(op, list(summed)))
    groups = [require_single(op, group) for group in inputs if len(group) > 1 or group[0] not in summed]
    if not groups:
        raise WorkflowError(f"{type(op).__name__} has no key column to the left of its >>.")
    inputs.use_as_keys(flatten(groups))
    return groups


def _sum_by_key(group: Sequence[ColumnSchema], summed: Sequence[ColumnSchema], *options: Any) -> KeyedSums:
    """Make the statistic that adds up `summed` for each key. A key of several columns is joined into one string."""
    names = tuple(column.name for column in (*group, *summed))
    key_dtype = "string" if len(group) > 1 else group[0].dtype
    return KeyedSums(names, key_dtype, len(group), *options)


def _describe_lookup(schema: ColumnSchema, group: Sequence[ColumnSchema], sums: KeyedSums, **rest: Any) -> Output:
    """Describe a column that is looked up by key. `compute` gives the key, and `rest` says how to look it up."""
    first, *others = [column.name for column in group]
    return Output(schema, first, compute=joined if others else None, statistic=sums, others=others, **rest)


@dataclass(frozen=True)
class JoinGroupby(Operator):
    """Give each row its key's count of fitted rows, and statistics of `cont_cols` over those. Unseen keys give null.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> graph = ["shop"] >> JoinGroupby(["amount"], stats=["count", "mean"])
    >>> ge.Workflow(graph).fit_transform(pa.table({"shop": ["a", "b", "a"], "amount": [1, 5, 2]})).to_pydict()
    {'shop_count': [2, 1, 2], 'shop_amount_mean': [1.5, 5.0, 1.5]}
    """

    takes_fractions = True

    cont_cols: Further | None = None
    stats: Words = ("count",)
    _: KW_ONLY
    name_sep: str = "_"
    on_nonfinite: OnNonfinite = "error"
    allow_target: bool = False

    def check(self) -> None:
        for name in self.stats or [""]:
            if name not in _MEASURES:
                raise OptionError(f"'{name}' is not a statistic. {suggest(name, _MEASURES)}", ("stats",))
            if name != "count" and not self.cont_cols:
                raise OptionError(f"{name} needs cont_cols.", ("stats",))

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Describe a column for each key and statistic. A key's statistics all come from one table of sums."""
        summed = inputs.further(self.cont_cols or ())
        measures = frozenset(measure for name in self.stats for measure in _MEASURES[name])
        as_fitted = [replace(column, dtype=inputs.fitted_dtype(column.name)) for column in summed]
        outputs = []
        for group in _key_groups(self, inputs, summed):
            sums = _sum_by_key(group, summed, measures, self.on_nonfinite)
            fitted = results(sums)
            fitted_sums = FittedSums(fitted.table if fitted else None, 1)
            key_names = [column.name for column in group]
            for suffix, lookup, dtype in self._list_statistics(fitted_sums, as_fitted):
                schema = new_column(group[0], self.name_sep.join([*key_names, *suffix]), dtype, Tags.CONTINUOUS)
                steps: list[Step] = [Round(dtype), Finite(self.on_nonfinite)] if dtype in FLOATS else [Cast(dtype)]
                last_steps = LastSteps(lookup.result_dtype, steps)
                outputs.append(_describe_lookup(schema, group, sums, then=[lookup], last_steps=last_steps))
        return outputs

    def _list_statistics(self, fitted_sums: FittedSums, summed: Sequence[ColumnSchema]) -> Iterator["_StatisticColumn"]:
        """List the columns for one key: the count, and then each statistic of each summed column."""
        if "count" in self.stats:
            yield _StatisticColumn(["count"], _StatisticLookup(fitted_sums, 0, "count", "", "int64"), "int32")
        for number, column in enumerate(summed):
            for name in self.stats:
                if name == "count":
                    continue
                if name in ("min", "max"):
                    found_dtype = output_dtype = column.dtype
                elif name == "sum" and column.dtype not in FLOATS:
                    found_dtype = output_dtype = "int64"
                else:
                    found_dtype = "float64"
                    output_dtype = column.dtype if name == "sum" else "float32"
                lookup = _StatisticLookup(fitted_sums, number, name, column.dtype, found_dtype)
                yield _StatisticColumn([column.name, name], lookup, output_dtype)


@dataclass(frozen=True)
class _SumsLookup(KeyedLookup):
    """Looks each key up in a fitted table of sums. `column` is the index among the summed columns."""

    fitted_sums: FittedSums
    column: int

    @property
    def used(self) -> Table:
        return self.fitted_sums.used

    @property
    def memory_bytes(self) -> int:
        return self.fitted_sums.memory_bytes

    rows_to_shard = staticmethod(without_null_key)

    def for_shards(self) -> ShardLookup:
        """Give a function that makes this look-up for one shard of the table."""
        return partial(self.refitted(None)._on_shard, self.fitted_sums.null_key_rows())

    def _on_shard(self, null_key_rows: Frame, shard: Table) -> Compute:
        return self.refitted(with_null_key(shard, null_key_rows))

    def refitted(self, table: Table | None) -> Self:
        """Give the same function of another table of sums."""
        return replace(self, fitted_sums=replace(self.fitted_sums, table=table))

    @abstractmethod
    def __call__(self, engine: Engine, key: Column) -> Column: ...


@dataclass(frozen=True)
class _StatisticLookup(_SumsLookup):
    """Gives each key's value of the statistic named `label`."""

    label: str
    dtype: str  # of the summed column
    found_dtype: str

    @property
    def result_dtype(self) -> str:
        return self.found_dtype

    def prepare(self, engine: Engine) -> tuple[Callable[[Column], Column], Column]:
        """Give a function from keys to row numbers, and the statistic for each row number."""
        return self.fitted_sums.prepared(engine, (self.column, self.label), self._values)

    def __call__(self, engine: Engine, key: Column) -> Column:
        numbers, values = self.prepare(engine)
        return engine.take(values, numbers(key))

    def _values(self) -> Column:
        try:
            return self.fitted_sums.statistics().statistic(self.column, self.label, self.dtype)
        except OverflowError:
            raise DataError(f"JoinGroupby's {self.label} overflows. Clip or scale its cont_cols first.") from None


class _StatisticColumn(NamedTuple):
    """One column that JoinGroupby gives."""

    suffix: list[str]  # the words of its name after those of the key
    lookup: _StatisticLookup
    dtype: str


@dataclass(frozen=True)
class TargetEncoding(Operator):
    """Give `TE_<key>_<target>`: the mean target of the key, smoothed towards the mean of all rows.

    The fitted data, and any split or filter of it, is encoded out of fold. New data gets the full statistics.

    >>> import gpu_etl as ge, pyarrow as pa
    >>> workflow = ge.Workflow(["ad"] >> TargetEncoding("y", p_smooth=2))
    >>> workflow.fit(pa.table({"ad": list("aabb"), "y": [1, 1, 0, 0]})).transform(pa.table({"ad": ["a", "z"]}))[0][0]
    <pyarrow.FloatScalar: 0.75>
    """

    takes_fractions = True

    target: Further
    target_mean: Number | dict[str, Number] | None = None
    kfold: Annotated[int, Field(ge=1, le=255), checked_by(lambda value: 3 if value is None else value)] = 3
    fold_seed: Seed | None = 42
    p_smooth: Annotated[Number, Field(ge=0)] = 20
    out_col: Words | None = None
    out_dtype: Float32 = "float32"
    _: KW_ONLY
    name_sep: str = "_"
    drop_folds: bool = True
    out_of_fold: bool | None = None
    on_nonfinite: OnNonfinite = "error"

    def outputs(self, inputs: Inputs, results: Results) -> list[Output]:
        """Describe an encoding for each key and target, and the column of folds unless that is dropped."""
        targets = inputs.further(self.target)
        if not targets:
            raise WorkflowError("TargetEncoding needs a target.")
        groups = _key_groups(self, inputs, targets)
        used = {column.name: column for column in (*flatten(groups), *targets)}
        content = OrderedContent.of(list(used.values()))
        work = Folding("TargetEncoding", content.columns, content, self.kfold, self.fold_seed, self.out_of_fold)
        outputs = []
        for group in groups:
            outputs += self._encode(group, targets, work, results)
        if self.out_col:
            if len(self.out_col) != len(outputs):
                raise WorkflowError(
                    f"TargetEncoding gives {len(outputs)} columns, and out_col names {len(self.out_col)}."
                )
            named = zip(outputs, self.out_col, strict=True)
            outputs = [replace(output, schema=replace(output.schema, name=name)) for output, name in named]
        if not self.drop_folds:
            outputs.append(Output(ColumnSchema("__fold__", "uint8"), groups[0][0].name, rows=work, gives=_fold_numbers))
        return outputs

    def _encode(
        self, group: Sequence[ColumnSchema], targets: Sequence[ColumnSchema], work: Folding, results: Results
    ) -> list[Output]:
        """Describe one key's encoding by each target."""
        sums = _sum_by_key(group, targets, frozenset([SUM]), self.on_nonfinite, self.kfold, self.fold_seed)
        fitted = results(sums)
        fitted_sums = FittedSums(fitted.table if fitted else None, self.kfold)
        key_name = self.name_sep.join(column.name for column in group)
        rounding = round_to(self.out_dtype, self.on_nonfinite)
        outputs = []
        for number, target in enumerate(targets):
            schema = new_column(group[0], f"TE_{key_name}_{target.name}", self.out_dtype, Tags.CONTINUOUS)
            mean = self.target_mean.get(target.name) if isinstance(self.target_mean, dict) else self.target_mean
            encoding = _Encoding(fitted_sums, number, self.p_smooth, mean)
            outputs.append(_describe_lookup(schema, group, sums, rows=work, gives=encoding, last_steps=rounding))
        return outputs

    def explain(self, value: Any, result: float) -> tuple[str, str]:
        return "which is not finite, or too large for its type", "Put a Clip with both bounds on the target"


@dataclass(frozen=True)
class _Encoding(_SumsLookup):
    """Gives each key's smoothed mean of one target. Where `mean` is None, it smooths towards the fitted mean."""

    smoothing: float
    mean: float | None
    label = "encode"

    def prepare(self, engine: Engine) -> tuple[Callable[[Column], Column], Column]:
        """Give a function from keys to row numbers, and the encodings for each fold and row number."""
        return self.fitted_sums.prepared(engine, (self.column, self.smoothing, self.mean), self._values)

    @property
    def result_dtype(self) -> str:
        return "float64"

    def for_shards(self) -> ShardLookup:
        if self.mean is None:  # no shard can tell the mean of all rows
            return replace(self, mean=self.fitted_sums.overall().mean(self.column)).for_shards()
        return super().for_shards()

    def __call__(self, engine: Engine, key: Column, folds: Column | None = None) -> Column:
        """Encode each row by its key and fold.

        The values lie in one block for each fold, and a last block for rows with no fold, which is fitted on all rows.
        """
        numbers, values = self.prepare(engine)
        width = len(self.fitted_sums.statistics().keys) + 2
        starts = width * self.fitted_sums.folds
        if folds is None:
            return engine.take(values[starts:], numbers(key))
        starts = engine.arrays.where(engine.validity(folds), engine.words(folds) * width, starts)
        return engine.take(values, engine.from_words(engine.words(numbers(key)) + starts, "int64"))

    def _values(self) -> Column:
        try:
            return self.fitted_sums.statistics().encodings(self.column, self.smoothing, self.mean)
        except OverflowError:
            raise DataError("TargetEncoding's sums overflow float64. Clip or scale the target first.") from None


def _fold_numbers(engine: Engine, key: Column, folds: Column | None = None) -> Column:
    """Give the column `__fold__`, which is null for rows that were not fitted."""
    if folds is None:
        zeros = engine.arrays.zeros(engine.length(key), "int64")
        none_valid = engine.arrays.full(engine.length(key), False, "bool")
        return engine.from_words(zeros, "uint8", none_valid)
    return engine.from_words(engine.words(folds), "uint8", engine.validity(folds))
