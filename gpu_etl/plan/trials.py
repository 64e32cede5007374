"""Calling a user's function on the first rows or on made-up ones, to learn its types and whether it goes row by row."""

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.dtypes import NULL, in_memory
from gpu_etl.core.errors import DataError, RowFault, WorkflowError
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, frame_rows, slice_frame
from gpu_etl.engines.host.functions import Applied, made_up
from gpu_etl.engines.host.row_by_row import first_change, looks_at_other_rows
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Evaluator, Expression, count_uses
from gpu_etl.plan.lookups import for_few_rows, stages_for_few_rows
from gpu_etl.plan.stages import Rows, StatisticKey, scheduled, source_reads
from gpu_etl.sources.partition import Restart
from gpu_etl.sources.source import Source
from gpu_etl.sources.whole import schema_of_frame

SAMPLE_ROWS = 2000
MADE_UP_ROWS = 6
TABLE_BYTES = 64_000_000  # larger tables are read through for the sample's keys


class Trial(NamedTuple):
    """The types that a user's function was tried with, and the columns that it then gave."""

    given: list[str]
    found: list[ColumnSchema]


# By node, and then by the function's first column.
Types = dict[int, dict[str, Trial]]


def sample(source: Source | None, columns: Sequence[Bound], rows: Rows, fitted: Set[StatisticKey]) -> dict[int, Column]:
    """Compute the first rows of the columns that need no pending statistic and no pass over the data.

    The result is by each column's index in `columns`. It is empty if there are no rows, or they cannot be read.
    """
    known: dict[int, Expression] = {
        place: column.expression
        for place, column in enumerate(columns)
        if column.needs | rows.needs <= fitted
        and not any(stage.needs_all_rows for stage in scheduled(rows.stages, [column.expression]))
    }
    with suppress(DataError, RowFault, Restart, StopIteration, KeyError):  # the job itself will say what is wrong
        if known and source and (partition := source.sample()):
            engine = host_engine()
            stages = scheduled(rows.stages, known.values())
            batches = partition.batches(engine, source_reads(stages, known.values()), Diagnostics())
            frame = slice_frame(next(batches).frame, 0, SAMPLE_ROWS)
            for stage in stages_for_few_rows(stages, TABLE_BYTES):
                frame = next(stage.select(engine, frame, list(frame), SAMPLE_ROWS)).frame
            if frame_rows(frame):
                bounded = for_few_rows(known.values(), TABLE_BYTES)
                evaluator = Evaluator(engine, frame, count_uses([bounded[own] for own in known.values()]))
                return {place: evaluator.column(bounded[expression]) for place, expression in known.items()}
    return {}


def _trial_inputs(columns: Sequence[Bound], real: dict[int, Column]) -> Iterator[list[Column]]:
    """Yield the inputs to try: first the real columns, with any others made up; and then only made-up ones."""
    for known in [real, {}] if real else [real]:
        rows = max(map(len, known.values()), default=MADE_UP_ROWS)
        yield [known[n] if n in known else made_up(column.schema, rows) for n, column in enumerate(columns)]


def tried(
    function: Applied, columns: Sequence[Bound], real: dict[int, Column], declared: str | None
) -> list[ColumnSchema]:
    """Call a user's function on trial inputs, and give the columns that it returns. `declared` overrides their type."""
    problems = []
    for given in _trial_inputs(columns, real):
        try:
            found = list(schema_of_frame(function.found(*given)))
        except DataError as error:
            problems.append(error)
            continue
        if declared:
            return [replace(column, dtype=in_memory(declared)) for column in found]
        if all(column.dtype != NULL for column in found):
            return found
    if declared:
        return [ColumnSchema(function.names[0], in_memory(declared), is_list=columns[0].schema.is_list)]
    problem = str(problems[0]).rstrip(".") if problems else f"{function.owner} gave only nulls"
    how = "It was tried on the first rows."
    if len(real) < len(columns) or not problems:
        how = "It was tried on made-up values, to learn its type. If it is right, give LambdaOp a `dtype`."
    raise WorkflowError(f"{problem}. {how}") from (problems[0].__cause__ if problems else None)


def require_row_by_row(function: Applied, columns: Sequence[Bound], real: dict[int, Column]) -> None:
    """Refuse a function whose result for a row changes with the rows around it."""
    trials = list(_trial_inputs(columns, real))
    if all(map(first_change, trials[0])):  # only a column of equal values needs made-up ones beside it
        trials = trials[:1]
    if any(looks_at_other_rows(function, given) for given in trials):
        raise WorkflowError(
            f"{function.owner} gives a row a value that depends on other rows, or on chance. It sees a part of the "
            "rows at a time, so its results would change with the partitions, and in serving.\n"
            "Work out figures such as a minimum beforehand; or use NormalizeMinMax, FillMedian, JoinGroupby, "
            "DifferenceLag or Groupby. To accept such results, set the operator's per_partition=True."
        )
