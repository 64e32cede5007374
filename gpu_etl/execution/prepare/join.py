"""Joining a table to the rows: its options, its checks, and what becomes of the rows that match or do not."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from gpu_etl.core.dtypes import HEX, INTEGERS, NUMBERS, common_type, in_memory
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.names import abbreviate, suggest
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.core.validation import Names, Share, by_column, one_of
from gpu_etl.engines.base import Column, Engine
from gpu_etl.execution.prepare import as_of, equal_keys
from gpu_etl.execution.prepare.matching import MATCHES, JoinKey, Pairing
from gpu_etl.execution.prepare.rows import StepRows, call
from gpu_etl.execution.prepare.step import Step
from gpu_etl.ops.dates import Unit
from gpu_etl.ops.durations import Duration
from gpu_etl.ops.graph import Node, join
from gpu_etl.ops.missing import FillMissing
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Given
from gpu_etl.plan.fitted import placeholder
from gpu_etl.sources.source import Source


@dataclass(frozen=True)
class Join(Step):
    """Add the columns of a table by key, or keep the rows that it has or lacks. Null matches nothing.

    With `time`, a row matches its key's latest row of the table at or before that time.
    """

    name = "join"

    table: Source
    on: Names
    _: KW_ONLY
    on_ext: Names | None = None
    how: Annotated[str, one_of("left", "inner", "semi", "anti")] = "left"
    columns: Names | None = None
    fill: Annotated[dict[str, bool | int | float | str] | None, by_column] = None
    many: bool = False
    time: str | None = None
    time_ext: str | None = None
    tolerance: Duration | None = None
    unit: Unit | None = None
    min_match_rate: Share | None = None

    def check(self) -> None:
        if not self.on or len(self.on_ext or self.on) != len(self.on):
            raise self.error("on", "name at least one column, and as many in `on_ext`.")
        for option in ("time_ext", "tolerance", "unit"):
            if getattr(self, option) is not None and not self.time:
                raise self.error(option, "it belongs to a join as of a time. Name the rows' own time in `time`.")
        if self.time and self.many:
            raise self.error("many", "a join as of a time matches at most one row.")
        for option in ("columns", "fill"):
            if getattr(self, option) and not self._adds_columns:
                raise self.error(option, f"a {self.how} join only chooses rows, and adds no column.")

    @property
    def _adds_columns(self) -> bool:
        return self.how in ("left", "inner")

    @property
    def keeps_order(self) -> bool:
        return not (self.many and self._adds_columns)

    @property
    def keeps_rows(self) -> bool:
        return self.how == "left" and not self.many

    def copied_columns(self, source: Source) -> frozenset[str]:
        if not self.keeps_order:
            return frozenset(source.schema.column_names)
        is_same_for_copies = self._matched_by(source) <= source.copied_columns
        return source.copied_columns | {column.name for column in self._added_columns(source) if is_same_for_copies}

    def _matched_by(self, source: Source) -> set[str]:
        return {source.spelling(name) for name in (*self.on, self.time) if name}

    def for_events(self) -> Step | None:
        return replace(self, how="left", min_match_rate=0) if self._adds_columns else None

    def origin_of(self, source: Source, name: str) -> Source:
        return self.table

    def null_in_negatives(self, source: Source) -> frozenset[str]:
        added = self._added_columns(source) if self._matched_by(source) & source.null_in_negatives else []
        return source.null_in_negatives | {column.name for column in added}

    def changes(self, source: Source) -> list[ColumnSchema]:
        added = self._pair(source).added
        if not self.fill:
            return list(added)
        given = Given({column.name: placeholder(column) for column in added})
        try:
            filled = Plan(self._filling(), given, {}, {}).outputs
        except WorkflowError as error:
            raise self.error("fill", str(error).replace("FillMissing", "it").replace("fill_val=", "")) from None
        return [filled[column.name].schema if column.name in filled else column for column in added]

    def _pair(self, source: Source) -> Pairing:
        """Find the columns of both sides, and refuse any that cannot be compared."""
        in_data = self.find_keys(source, "on", self.on)
        in_table = self._in_table(self.find_keys, "on_ext" if self.on_ext else "on", self.on_ext or self.on)
        keys = [
            JoinKey(own.name, other.name, self._key_type(own, other))
            for own, other in zip(in_data, in_table, strict=True)
        ]
        times = None
        if self.time:
            [own] = self.find(source, "time", [self.time])
            if own.name in source.null_in_negatives:
                problem = f"{own.name} is null in the negatives, so they alone would match nothing."
                raise self.error("time", f"{problem} Add it to the `copy` of negatives.")
            [other] = self._in_table(self.find, "time_ext" if self.time_ext else "time", [self.time_ext or self.time])
            times = as_of.pair_times(source, own, self.table, other, self.tolerance, self.unit)
        return Pairing(self.table, keys, times, self._added_columns(source))

    def _in_table(self, find: Any, option: str, names: Sequence[str], **options: Any) -> list[ColumnSchema]:
        try:
            return find(self.table, option, names, **options)
        except WorkflowError as error:
            error.args = (str(error).replace("there is no column", "the table has no column"),)
            raise

    def _key_type(self, in_data: ColumnSchema, in_table: ColumnSchema) -> str:
        """Find the type in which two columns of keys are compared."""
        dtypes = {in_data.dtype, in_table.dtype}
        if dtype := common_type(in_memory(in_data.dtype), in_memory(in_table.dtype)):
            if HEX not in dtypes or dtypes <= {HEX, "uint64"}:
                return dtype
        elif dtypes <= set(NUMBERS) - {"bool"}:
            return "int64" if dtypes <= set(INTEGERS) else "float64"
        raise self.error(
            "on",
            f"{in_data.name} is {in_data.dtype} in the data, but {in_table.name} is {in_table.dtype} in the table. "
            "Declare one type for both in `dtypes`.",
        )

    def _added_columns(self, source: Source) -> list[ColumnSchema]:
        """List the table's columns that the rows get: those named, or all but its key and a time that they have too."""
        if not self._adds_columns:
            return []
        names = self.columns
        if names is None:
            left_out = {self.table.spelling(name) for name in self.on_ext or self.on}
            if (self.time_ext or self.time or "") in source.schema:
                left_out.add(self.table.spelling(self.time_ext or self.time or ""))
            names = tuple(name for name in self.table.schema.column_names if name not in left_out)
        added = self._in_table(self.find, "columns", names, lists=None)
        for column in added:
            self.refuse_taken(source, "columns", column.name, "List the table's columns to add, without that one")
        present = [column.name for column in added]
        for name in self.fill or ():
            if name not in present:
                raise self.error("fill", f"the join adds no column '{name}'. {suggest(name, present)}")
        return added

    def _filling(self) -> Node:
        return join(Node("columns", (), ((name,),)) >> FillMissing(value) for name, value in (self.fill or {}).items())

    def run(self, rows: StepRows) -> StepRows:
        """Match the rows, check the share that has matched, keep those that `how` asks for, and add the columns."""
        # Reading the table may widen its types, so the columns are paired again afterwards.
        if self.time:
            as_of.check_table_types(self.table, rows.runner, self._pair(rows.given.source))
            matched = as_of.match(rows, self._pair(rows.given.source), self.tolerance)
        else:
            table = equal_keys.read_table(self._pair(rows.given.source), rows.runner)
            may_repeat = self.many or not self._adds_columns
            matched = equal_keys.match(rows, self._pair(rows.given.source), table, may_repeat)

        matches = matched.rows.read(MATCHES.name)
        found = matched.rows.keep(call(_is_positive, matches))
        found_rows = found.count("matches")
        all_rows = rows.count("rows")
        rate = found_rows / all_rows if all_rows else None
        self._refuse_shortfall(rate, rows.view.name)

        kept = matched.rows if self.how == "left" else found
        if self.how == "anti":
            kept = matched.rows.keep(call(_is_zero, matches))
        joined = matched.fetch(kept)
        return replace(joined.apply(self._filling()) if self.fill else joined, match_rate=rate)

    def _refuse_shortfall(self, rate: float | None, dataset: str) -> None:
        """Refuse a match rate below `min_match_rate`; or, if that is not set, a join that matches no row."""
        found = f"The join on {abbreviate(self.on)} matches"
        if rate is None:
            return
        if self.min_match_rate is not None and rate < self.min_match_rate:
            raise DataError(
                f"{found} {rate:.1%} of the rows of {dataset}, and min_match_rate is {self.min_match_rate:g}."
            )
        if self.min_match_rate is None and rate == 0 and self.how != "anti":
            times = f", that its {self.time_ext or self.time} is early enough" if self.time else ""
            if self.tolerance is not None:
                times += f" and within the tolerance of {self.tolerance}"
            raise DataError(
                f"{found} no row of {dataset}.\nCheck that the table is the one for this data{times}, and that both "
                "spell their keys alike. If no match is expected, give the join min_match_rate 0."
            )


def _is_positive(engine: Engine, matches: Column) -> Column:
    return engine.from_words(engine.words(matches) > 0, "bool")


def _is_zero(engine: Engine, matches: Column) -> Column:
    return engine.from_words(engine.words(matches) == 0, "bool")
