"""The steps that keep the rows whose values are common enough: k_core, and a split's drop_unseen.

They count values as a vocabulary does, and look them up as one is, so their tables may be of any size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count
from operator import and_
from typing import Annotated

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.core.validation import Names, Positive, by_column
from gpu_etl.engines.base import Column, Engine, IdRule
from gpu_etl.execution import passes
from gpu_etl.execution.executor import execute
from gpu_etl.execution.prepare.rows import StepRows, call
from gpu_etl.execution.prepare.step import Step
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.statistics import StatisticsSink
from gpu_etl.plan.application import aggregation
from gpu_etl.plan.expressions import Call, Expression
from gpu_etl.plan.stages import Aggregation, Rows, Stage, StatisticKey
from gpu_etl.plan.view import View
from gpu_etl.sources.source import Source
from gpu_etl.stats.table import Probe, Table
from gpu_etl.stats.vocabulary import Vocabulary

ZERO_UNLESS_KNOWN = IdRule(null=0, unknown=0, buckets=1, dtype="int64")


def count_values(
    rows: StepRows, least: Mapping[str, int], runner: Runner, stages: Sequence[Stage] = ()
) -> dict[str, Table]:
    """Give the values that each column has at least so often, in the rows that the stages leave.

    Each table has `value`, `count`, and an `id` from 1, by falling count and then rising value.
    """
    vocabularies = {}
    items: list[Aggregation] = []
    for name, least_count in least.items():
        column = rows.column(name)
        vocabulary = vocabularies[name] = Vocabulary((column.schema.name,), column.schema.dtype, 1, least_count)
        key = StatisticKey(len(items), vocabulary.kind, vocabulary.columns)
        items.append(aggregation(key, vocabulary, [column], Rows(tuple(stages)), None))
    sink = StatisticsSink(items, verb=f"{rows.label}: count")
    results = execute(sink.projection, sink, rows.view, runner).results(items, runner)
    return {
        name: result.table if result.table and result.table.rows else vocabulary.empty_table()
        for (name, vocabulary), result in zip(vocabularies.items(), results.values(), strict=True)
    }


def _is_known(rows: StepRows, tables: Mapping[str, Table]) -> Expression:
    """Give the condition that each of these columns' values is in its table."""
    return call(_are_all_known, *(Call(rows.read(name), Probe(own, ZERO_UNLESS_KNOWN)) for name, own in tables.items()))


def _are_all_known(engine: Engine, *ids: Column) -> Column:
    return engine.from_words(reduce(and_, (engine.words(own) > 0 for own in ids)), "bool")


@dataclass(frozen=True)
class KCore(Step):
    """Drop rows until every value of each column has at least so many. A row with a null in one is dropped."""

    name = "k_core"

    least: Annotated[dict[str, Positive], by_column]

    def check(self) -> None:
        if not self.least:
            raise self.error("least", "give at least one column, as in {user: 5, item: 5}.")

    def changes(self, source: Source) -> list[ColumnSchema]:
        self.find_keys(source, "least", self.least)
        return []

    def run(self, rows: StepRows) -> StepRows:
        """Count one column at a time, among the rows whose other values passed their last counts, until none changes.

        A row is in the core exactly when all its values are, so the passes need nothing but the key columns. The column
        that is counted needs no look-up of its own: counts only fall, so a value that has failed once fails again.
        """
        keys = rows.copy(list(self.least))
        tables: dict[str, Table] = {}
        names = list(self.least)
        outdated = names.copy()  # the columns that have to be counted, in turn
        pass_numbers = count()
        while outdated:
            name = outdated.pop(0)
            others = {other: table for other, table in tables.items() if other != name}
            stages = [keys.keeping(_is_known(keys, others))] if others else []
            runner = keys.runner.within("count", next(pass_numbers))
            table = count_values(keys, {name: self.least[name]}, runner, stages)[name]
            if not table.rows:
                raise DataError(self._explain_emptiness(rows.view.name, name, has_dropped=bool(others)))
            if name not in tables or table.rows < tables[name].rows:
                place = names.index(name)
                outdated = names[place + 1 :] + names[:place]
            tables[name] = table
        return rows.keep(_is_known(rows, tables))

    def _explain_emptiness(self, dataset: str, name: str, has_dropped: bool) -> str:
        cause = f"no {name} has {counted(self.least[name], 'row')}"
        if has_dropped:
            cause += " among those that the other columns keep"
        return f"k_core leaves no row of {dataset}: {cause}. Lower the counts, or give it more data."


@dataclass(frozen=True)
class DropUnseen(Step):
    """Drop the rows that have a value which `train` lacks, in any of these columns."""

    name = "drop_unseen"

    columns: Names
    train: Source

    def changes(self, source: Source) -> list[ColumnSchema]:
        self.find_keys(source, "drop_unseen", self.columns)
        return []

    def run(self, rows: StepRows) -> StepRows:
        view = View(self.train, "train")
        train = StepRows.of(view, passes.partitions_of(view, rows.runner), rows.runner.within("train"), self.name)
        kept = rows.keep(_is_known(rows, count_values(train, dict.fromkeys(self.columns, 1), train.runner)))
        if rows.count("all") and not kept.count("kept"):
            warn(f"drop_unseen leaves no rows for {rows.view.name}.")
        return kept
