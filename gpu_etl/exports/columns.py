"""Picking a trainer's columns from a workflow's, and holding their values to what it can read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow.compute as pc

from gpu_etl.core.dtypes import FLOATS, INTEGERS, NUMBERS
from gpu_etl.core.errors import RowFault, WorkflowError
from gpu_etl.core.names import abbreviate, counted, repeated, suggest
from gpu_etl.core.reporting import warn
from gpu_etl.core.schema import ColumnSchema, Tags
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.steps import Log, Scale
from gpu_etl.plan.columns import Bound, Columns, schema_of
from gpu_etl.plan.expressions import Call, Chain, bases
from gpu_etl.plan.fitted import LABEL_TAGS
from gpu_etl.stats.table import Probe

LABEL, DENSE, SPARSE = "label", "dense", "sparse"
ANY = -math.inf, math.inf


class Field(NamedTuple):
    source: str  # its name in the workflow
    name: str
    dtype: str
    role: str
    bounds: tuple[float, float] | None = None  # inclusive. None for ids, which are within their tables


class Roles(NamedTuple):
    label: list[str]
    dense: list[str]
    sparse: list[str]


def is_label(column: ColumnSchema) -> bool:
    return not column.tags.isdisjoint(LABEL_TAGS)


def is_feature(column: ColumnSchema) -> bool:
    """A row's weight follows from its label as often as not, so it is no more a feature than the label is."""
    return not is_label(column) and Tags.WEIGHT not in column.tags


def picked(words: Sequence[str], columns: Columns, option: str) -> list[str]:
    """Each word is a column's name, or else a tag."""
    schema = schema_of(columns)
    for word in words:
        if word not in columns and not schema.select_by_tag(word).column_names:
            raise WorkflowError(
                f"{option} names '{word}', which is neither a column nor a tag. {suggest(word, columns)}"
            )
    return [name for word in words for name in ([word] if word in columns else schema.select_by_tag(word).column_names)]


def picked_features(words: Sequence[str], columns: Columns, option: str) -> list[str]:
    """Pick columns as `picked` does, but for the labels and weights that a tag happens to take in."""
    names = [name for name in picked(words, columns, option) if name in words or is_feature(columns[name].schema)]
    for name in names:
        if Tags.WEIGHT in columns[name].schema.tags and not columns[name].schema.is_list:
            raise WorkflowError(
                f"{option} names {name}, which is tagged `weight`, and a row's weight is never a feature. "
                "If it is something else, give it another tag."
            )
    return names


def roles_of(
    columns: Columns, label: Sequence[str] | None, dense: Sequence[str] | None, sparse: Sequence[str] | None
) -> Roles:
    """What is not named follows the tags. Where no feature is tagged continuous, all other numbers are dense."""
    given = {}
    for option, words in zip(Roles._fields, (label, dense, sparse), strict=True):
        if words is not None:
            given[option] = (picked if option == LABEL else picked_features)(words, columns, option)
    for option, tag in ((LABEL, Tags.TARGET), (SPARSE, Tags.CATEGORICAL), (DENSE, Tags.CONTINUOUS)):
        free = [column.schema for name, column in columns.items() if not any(name in names for names in given.values())]
        eligible = list(filter(is_label if option == LABEL else is_feature, free))
        tagged = [column.name for column in eligible if tag in column.tags]
        numbers = [column.name for column in eligible if column.dtype in NUMBERS and option != SPARSE]
        given.setdefault(option, tagged or numbers)
    roles = Roles(**given)
    if name := repeated([*roles.label, *roles.dense, *roles.sparse]):
        raise WorkflowError(f"Column {name} is picked twice. Give it one role among label, dense and sparse.")
    if not roles.label:
        raise WorkflowError("The export has no label. Tag one column `target`, or name it in the option `label`.")
    for name in (*roles.label, *roles.dense):
        if columns[name].schema.dtype not in NUMBERS or columns[name].schema.is_list:
            raise WorkflowError(f"Column {name} does not hold one number a row, so it cannot be a label or dense.")
    require_ids(roles.sparse, columns)
    return roles


def warn_of_unused(fields: Sequence[Field], columns: Columns) -> None:
    if unused := [name for name in columns if all(name != field.source for field in fields)]:
        warn(f"The export leaves out {abbreviate(unused)}, for which its format has no place.")


def probe_of(column: Bound) -> Probe | None:
    calls = (part.function for part in bases(column.expression) if isinstance(part, Call))
    return next((function for function in calls if isinstance(function, Probe)), None)


def require_ids(names: Sequence[str], columns: Columns) -> None:
    for name in names:
        schema = columns[name].schema
        if schema.is_list:
            raise WorkflowError(f"Column {name} is a list, and the trainer reads one id a row. Use the parquet format.")
        may_get_one = columns[name].is_pending and Tags.CATEGORICAL in schema.tags and schema.dtype in INTEGERS
        if schema.table_size is None and not may_get_one:
            raise WorkflowError(
                f"Column {name} does not hold ids with a table size. Make Categorify its last operator."
            )


def require_counts(trainer: str, roles: Roles, dense: int, sparse: int) -> None:
    for role, names, count in zip(Roles._fields, roles, (1, dense, sparse), strict=True):
        if len(names) != count:
            raise WorkflowError(
                f"The {trainer} trainer reads exactly {counted(count, f'{role} column')}, and there are {len(names)}"
                f"{f' ({abbreviate(names)})' if names else ''}. Pick them by name or tag in the option `{role}`."
            )


def require_raw(trainer: str, names: Sequence[str], columns: Columns) -> None:
    for name in names:
        for part in bases(columns[name].expression):
            for step, blame in zip(part.steps, part.blames, strict=True) if isinstance(part, Chain) else ():
                if isinstance(step, Log | Scale):
                    raise WorkflowError(
                        f"The {trainer} trainer takes ln(x + 1) itself, so it needs raw dense values, and {name} has "
                        f"been through {blame.operator}. Use only FillMissing and Clip(min_value=0)."
                    )


def shaped(fields: Sequence[Field], trainer: str, columns: Columns) -> Columns:
    """The export's columns, each checked before it is cast, so that an error shows the value as it was."""
    result = {}
    for field in fields:
        column = columns[field.source]
        column = replace(column, expression=Call(column.expression, _Check(field, trainer)))
        if field.dtype in FLOATS:  # a count above 2 ** 24 is to be rounded, as the trainer's own script does
            column = column.cast("float64")
        column = column.cast(field.dtype)
        result[field.name] = replace(column, schema=replace(column.schema, name=field.name))
    return result


@dataclass(frozen=True)
class _Check:
    label = "check"

    field: Field
    trainer: str

    def __call__(self, engine: Engine, column: Column) -> Column:
        name, bounds = self.field.source, self.field.bounds
        if engine.count_nulls(column)[1]:
            fix = {
                LABEL: "Give every row a label",
                DENSE: "Put a FillMissing on it",
            }.get(self.field.role, "The value is null or was not in the fitted data: fit on all the splits together")
            row = engine.to_arrow(column).is_null().index(True).as_py()
            raise RowFault(row, f"Column {name} is null", f", and the {self.trainer} format has no nulls.\n{fix}.")
        if bounds:
            values = engine.to_arrow(column).cast("float64", safe=False)
            within = pc.and_(pc.greater_equal(values, bounds[0]), pc.less_equal(values, bounds[1]))
            if (row := pc.and_(within, pc.is_finite(values)).index(False).as_py()) >= 0:
                needs = (
                    "finite values"
                    if bounds == ANY
                    else "0 or 1"
                    if self.field.role == LABEL
                    else "counts, of which it takes ln(x + 1)"
                )
                fix = "Put a Clip on it" if bounds == ANY else "Put Clip(min_value=0) on it"
                raise RowFault(
                    row,
                    f"Column {name} holds {values[row].as_py():g}",
                    f", and the {self.trainer} trainer needs {needs}.\n{fix}.",
                )
        return column
