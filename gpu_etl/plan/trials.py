"""Finding the types that a user's function gives, by calling it on the first rows or on made-up ones."""

from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gpu_etl.dtypes import NULL, in_memory
from gpu_etl.engines import host_engine
from gpu_etl.engines.base import Column, frame_rows, slice_frame
from gpu_etl.engines.host.functions import Applied, made_up
from gpu_etl.errors import DataError, RowFault, WorkflowError
from gpu_etl.findings import Findings
from gpu_etl.io.partition import Restart
from gpu_etl.io.source import Source
from gpu_etl.io.whole import schema_of_frame
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Evaluator, Expression
from gpu_etl.plan.stages import Rows, StatisticKey, scheduled, source_reads
from gpu_etl.schema import ColumnSchema

SAMPLE_ROWS = 2000
_BEYOND_ITS_ROW = (
    "gives a row a value that depends on other rows. It sees a part of them at a time, so its results will change with "
    "the partitions, and in serving. Work out figures such as a minimum beforehand; or use NormalizeMinMax, "
    "JoinGroupby, DifferenceLag or Groupby."
)


class Trial(NamedTuple):
    given: list[str]
    found: list[ColumnSchema]
    warning: str = ""


# By node, and then by the function's first column.
Types = dict[int, dict[str, Trial]]


def sample(source: Source | None, columns: Sequence[Bound], rows: Rows, fitted: Set[StatisticKey]) -> dict[int, Column]:
    """The first values of those columns that take no fit and no pass, by their places."""
    known: dict[int, Expression] = {
        place: column.expression
        for place, column in enumerate(columns)
        if column.needs | rows.needs <= fitted
        and not any(stage.needs_all_rows for stage in scheduled(rows.stages, [column.expression]))
    }
    with suppress(DataError, RowFault, Restart, StopIteration, KeyError):  # the job itself will say what is wrong
        if known and source and (partition := source.sample()):
            engine, stages = host_engine(), scheduled(rows.stages, known.values())
            batches = partition.batches(engine, source_reads(stages, known.values()), Findings())
            frame = slice_frame(next(batches).frame, 0, SAMPLE_ROWS)
            for stage in stages:
                frame = stage.selection(engine, frame, list(frame))[1]
            if frame_rows(frame):
                return {place: Evaluator(engine, frame).column(expression) for place, expression in known.items()}
    return {}


def tried(
    function: Applied, columns: Sequence[Bound], real: dict[int, Column], declared: str | None
) -> tuple[list[ColumnSchema], str]:
    """The columns that it gives, and any warning."""
    problems = []
    for known in [real, {}] if real else [real]:
        rows = max(map(len, known.values()), default=6)
        try:
            given = [known[n] if n in known else made_up(column.schema, rows) for n, column in enumerate(columns)]
            found = list(schema_of_frame(function.found(*given)))
        except DataError as error:
            problems.append(error)
            continue
        warning = f"{function.owner} {_BEYOND_ITS_ROW}" if function.looks_beyond_its_row(*given) else ""
        if declared:
            return [replace(column, dtype=in_memory(declared)) for column in found], warning
        if all(column.dtype != NULL for column in found):
            return found, warning
    if declared:
        return [ColumnSchema(function.names[0], in_memory(declared), is_list=columns[0].schema.is_list)], ""
    problem = str(problems[0]).rstrip(".") if problems else f"{function.owner} gave only nulls"
    how = "It was tried on the first rows."
    if len(real) < len(columns) or not problems:
        how = "It was tried on made-up values, to learn its type. If it is right, give LambdaOp a `dtype`."
    raise WorkflowError(f"{problem}. {how}") from (problems[0].__cause__ if problems else None)


def warnings_in(types: Types) -> list[str]:
    return [trial.warning for trials in types.values() for trial in trials.values() if trial.warning]
