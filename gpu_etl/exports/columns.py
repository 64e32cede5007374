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
from gpu_etl.core.schema import LABEL_TAGS, ColumnSchema, Tags
from gpu_etl.engines.base import Column, Engine
from gpu_etl.engines.steps import Log, Scale
from gpu_etl.plan.columns import Bound, Columns, schema_of
from gpu_etl.plan.expressions import Call, Chain, bases
from gpu_etl.stats.table import Probe

LABEL, DENSE, SPARSE = "label", "dense", "sparse"
ANY = -math.inf, math.inf


class Field(NamedTuple):
    """One column of an export."""

    source: str  # its name in the workflow
    name: str
    dtype: str
    role: str
    bounds: tuple[float, float] | None = None  # inclusive. None for ids, which are within their tables


class Roles(NamedTuple):
    """The names of the columns in each role."""

    label: list[str]
    dense: list[str]
    sparse: list[str]


def is_label(column: ColumnSchema) -> bool:
    return not column.tags.isdisjoint(LABEL_TAGS)


def is_feature(column: ColumnSchema) -> bool:
    """Tell whether a column is neither a label nor a row's weight, which often follows from the label."""
    return not is_label(column) and Tags.WEIGHT not in column.tags


def pick_columns(words: Sequence[str], columns: Columns, option: str) -> list[str]:
    """Name the columns that an option picks. Each word is a column's name, or else a tag."""
    schema = schema_of(columns)
    names = []
    for word in words:
        found = [word] if word in columns else schema.select_by_tag(word).column_names
        if not found:
            raise WorkflowError(
                f"{option} names '{word}', which is neither a column nor a tag. {suggest(word, columns)}"
            )
        names += found
    return names


def pick_features(words: Sequence[str], columns: Columns, option: str) -> list[str]:
    """Pick columns as `pick_columns` does, without the labels and weights that a tag happens to take in."""
    names = [name for name in pick_columns(words, columns, option) if name in words or is_feature(columns[name].schema)]
    for name in names:
        if Tags.WEIGHT in columns[name].schema.tags and not columns[name].schema.is_list:
            raise WorkflowError(
                f"{option} names {name}, which is tagged `weight`, and a row's weight is never a feature. "
                "If it is something else, give it another tag."
            )
    return names


def assign_roles(
    columns: Columns, label: Sequence[str] | None, dense: Sequence[str] | None, sparse: Sequence[str] | None
) -> Roles:
    """Give each role the columns that its option picks, or else those that the tags suggest."""
    given = {}
    if label is not None:
        given[LABEL] = pick_columns(label, columns, LABEL)
    if dense is not None:
        given[DENSE] = pick_features(dense, columns, DENSE)
    if sparse is not None:
        given[SPARSE] = pick_features(sparse, columns, SPARSE)
    for role in (LABEL, SPARSE, DENSE):  # dense comes last, since it may take whatever is left
        if role not in given:
            taken = {name for names in given.values() for name in names}
            given[role] = _pick_by_tags(role, [column.schema for name, column in columns.items() if name not in taken])
    roles = Roles(**given)
    _check_roles(roles, columns)
    return roles


def _pick_by_tags(role: str, free: Sequence[ColumnSchema]) -> list[str]:
    """Pick the columns with a role's tag. If none has it, a label or dense role takes all eligible numbers."""
    tag = {LABEL: Tags.TARGET, SPARSE: Tags.CATEGORICAL, DENSE: Tags.CONTINUOUS}[role]
    eligible = list(filter(is_label if role == LABEL else is_feature, free))
    tagged = [column.name for column in eligible if tag in column.tags]
    if tagged or role == SPARSE:
        return tagged
    return [column.name for column in eligible if column.dtype in NUMBERS]


def _check_roles(roles: Roles, columns: Columns) -> None:
    if name := repeated([*roles.label, *roles.dense, *roles.sparse]):
        raise WorkflowError(f"Column {name} is picked twice. Give it one role among label, dense and sparse.")
    if not roles.label:
        raise WorkflowError("The export has no label. Tag one column `target`, or name it in the option `label`.")
    for name in (*roles.label, *roles.dense):
        if columns[name].schema.dtype not in NUMBERS or columns[name].schema.is_list:
            raise WorkflowError(f"Column {name} does not hold one number a row, so it cannot be a label or dense.")
    require_ids(roles.sparse, columns)


def warn_of_unused(fields: Sequence[Field], columns: Columns) -> None:
    """Warn of the workflow's outputs that the export leaves out."""
    if unused := [name for name in columns if all(name != field.source for field in fields)]:
        warn(f"The export leaves out {abbreviate(unused)}, for which its format has no place.")


def probe_of(column: Bound) -> Probe | None:
    """Find the look-up in a vocabulary that a column's values come from, if there is one."""
    calls = (part.function for part in bases(column.expression) if isinstance(part, Call))
    return next((function for function in calls if isinstance(function, Probe)), None)


def require_ids(names: Sequence[str], columns: Columns) -> None:
    """Refuse a column that does not hold one id a row, with a table size now or after the fit."""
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
    """Refuse anything but one label, and exactly this many dense and sparse columns."""
    for role, names, count in zip(Roles._fields, roles, (1, dense, sparse), strict=True):
        if len(names) != count:
            raise WorkflowError(
                f"The {trainer} trainer reads exactly {counted(count, f'{role} column')}, and there are {len(names)}"
                f"{f' ({abbreviate(names)})' if names else ''}. Pick them by name or tag in the option `{role}`."
            )


def require_raw(trainer: str, names: Sequence[str], columns: Columns) -> None:
    """Refuse columns that have been through a logarithm or a scaling, for a trainer that takes its own logarithm."""
    for name in names:
        chains = [part for part in bases(columns[name].expression) if isinstance(part, Chain)]
        for chain in chains:
            for step, blame in zip(chain.steps, chain.blames, strict=True):
                if isinstance(step, Log | Scale):
                    raise WorkflowError(
                        f"The {trainer} trainer takes ln(x + 1) itself, so it needs raw dense values, and {name} has "
                        f"been through {blame.operator}. Use only FillMissing and Clip(min_value=0)."
                    )


def shape_columns(fields: Sequence[Field], trainer: str, columns: Columns) -> Columns:
    """Make the export's columns. Each is checked before it is cast, so that an error shows the value as it was."""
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
    """Passes a column on, unless it has a null or a value outside its field's bounds."""

    label = "check"

    field: Field
    trainer: str

    def __call__(self, engine: Engine, column: Column) -> Column:
        self._refuse_nulls(engine, column)
        if self.field.bounds:
            self._refuse_outside(engine, column, self.field.bounds)
        return column

    def _refuse_nulls(self, engine: Engine, column: Column) -> None:
        """Raise RowFault at the first null, with advice that suits the column's role."""
        if not engine.count_nulls(column)[1]:
            return
        if self.field.role == LABEL:
            fix = "Give every row a label"
        elif self.field.role == DENSE:
            fix = "Put a FillMissing on it"
        else:
            fix = "The value is null or was not in the fitted data: fit on all the splits together"
        row = engine.to_arrow(column).is_null().index(True).as_py()
        raise RowFault(
            row, f"Column {self.field.source} is null", f", and the {self.trainer} format has no nulls.\n{fix}."
        )

    def _refuse_outside(self, engine: Engine, column: Column, bounds: tuple[float, float]) -> None:
        """Raise RowFault at the first value that is not finite, or lies outside the bounds."""
        low, high = bounds
        values = engine.to_arrow(column).cast("float64", safe=False)
        within = pc.and_(pc.greater_equal(values, low), pc.less_equal(values, high))
        row = pc.and_(within, pc.is_finite(values)).index(False).as_py()
        if row < 0:
            return
        if bounds == ANY:
            needs = "finite values"
            fix = "Put a Clip on it"
        else:
            needs = "0 or 1" if self.field.role == LABEL else "counts, of which it takes ln(x + 1)"
            fix = "Put Clip(min_value=0) on it"
        found = f"Column {self.field.source} holds {values[row].as_py():g}"
        raise RowFault(row, found, f", and the {self.trainer} trainer needs {needs}.\n{fix}.")
