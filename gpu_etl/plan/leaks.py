"""Refusing graphs that would run, and give a model features or labels that are wrong.

New graphs are held to these rules. A saved workflow always opens, since a trained model depends on what it gives.
"""

import math
from collections.abc import Collection, Mapping

from gpu_etl import ops
from gpu_etl.core.errors import DataError, WorkflowError
from gpu_etl.core.names import abbreviate
from gpu_etl.core.schema import LABEL_TAGS
from gpu_etl.ops.base import Operator
from gpu_etl.ops.graph import Node
from gpu_etl.ops.lists import PAD_VALUE
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.stages import StatisticKey
from gpu_etl.stats.base import Totals
from gpu_etl.stats.keyed_sums import KeyedSums
from gpu_etl.stats.matches import Matches, match_rate

_MAKE_IDS = ops.Categorify, ops.HashBucket, ops.Bucketize, ops.OffsetIds, ops.SpreadIds
_FIT_VALUES = ops.Normalize, ops.NormalizeMinMax, ops.FillMedian


def refuse_padding_as_data(plan: Plan) -> None:
    """Refuse an operator that would take the padding of a list for one of its values."""
    for node, application in plan.applications.items():
        operator = type(node.op).__name__
        for name, column in application.operands.items():
            if harm := _harm_to_padding(node.op, column):
                raise _error(
                    node,
                    f"Column {name} has been padded by ListSlice, and {operator} would {harm}. "
                    f"Put ListSlice(pad=True) after {operator}.",
                )


def _harm_to_padding(op: Operator | None, column: Bound) -> str | None:
    """Say what the operator would do to the column's padding, or give None if there is none or it stays as it is."""
    value = column.schema.properties.get(PAD_VALUE) if column.schema.is_list else None
    if value is None and not column.is_padded:
        return None
    if isinstance(op, _MAKE_IDS):
        return "turn its padding into an id"
    if isinstance(op, _FIT_VALUES):
        return "count its padding as values"
    if isinstance(value, int | float) and _changes(op, value):
        return f"change its padding of {value:g} into what looks like a value"
    return None


def _changes(op: Operator | None, value: float) -> bool:
    """Tell whether an operator turns this number into another."""
    if isinstance(op, ops.Clip):
        is_below = op.min_value is not None and value < op.min_value
        is_above = op.max_value is not None and value > op.max_value
        return is_below or is_above
    if isinstance(op, ops.LogOp):
        return value + op.offset <= 0 or math.log(value + op.offset) != value
    return False


def refuse_label_statistics(plan: Plan, named_labels: Collection[str] = ()) -> None:
    """Refuse a JoinGroupby statistic of a label, since each fitted row's own label would be part of its feature."""
    labels = list(_labels(plan, named_labels).values())
    needed = {item.key for item in plan.needed()}
    for node, application in plan.applications.items():
        if not isinstance(node.op, ops.JoinGroupby) or node.op.allow_target:
            continue
        for key, item in application.aggregations.items():
            sums = item.statistic
            if key not in needed or not isinstance(sums, KeyedSums) or not sums.measures:
                continue
            for name in sums.columns[sums.keys :]:
                if _reveals_label(application.operands[name], labels):
                    raise _error(
                        node,
                        f"JoinGroupby takes statistics of {name}, which holds the target. Each row's own target would "
                        "be part of its features, so a model would do well in training only. Use TargetEncoding, which "
                        "encodes out of fold. If the fitted rows are never trained on, set allow_target=True.",
                    )


def refuse_copied_targets(plan: Plan, copied: Collection[str]) -> None:
    """Refuse a target encoding whose key and target a step has both copied. A row's copies would lie in other folds."""
    for node, application in plan.applications.items():
        if not isinstance(node.op, ops.TargetEncoding) or node.op.kfold == 1:
            continue
        for item in application.aggregations.values():
            sums = item.statistic
            if not isinstance(sums, KeyedSums):
                continue
            are_copied = [application.operands[name].sources.issubset(copied) for name in sums.columns]
            if all(are_copied[: sums.keys]) and any(are_copied[sums.keys :]):
                raise _error(
                    node,
                    f"TargetEncoding by {abbreviate(sums.columns[: sums.keys])} follows a step that repeats rows with "
                    "their key and their target, so each row would see its own target in its copies.\nEncode the rows "
                    "before that step, in a job of their own; or use Rolling, which sees only the past.",
                )


def refuse_saved_labels(plan: Plan, named_labels: Collection[str] = ()) -> None:
    """Refuse a label that comes from a table which was saved with the workflow, and so knows nothing of later rows."""
    for name, column in _labels(plan, named_labels).items():
        if any(origin.table is not None for origin in column.origins):
            raise WorkflowError(
                f"The target {name} comes from the table of a JoinExternal, which was saved with the workflow and is "
                "not read again. New rows would get no labels, or old ones.\n"
                "If the table holds for new rows too, as an item's brand does, set `min_match_rate` in `checks` to the "
                "share of them that must match. If each night has its own labels, this workflow cannot take them: fit "
                "one without that JoinExternal, and join the labels in a `join` step of `prepare`."
            )


def label_joins(plan: Plan, named_labels: Collection[str] = ()) -> dict[int, str]:
    """Find the joins that supply a label. Give the label's name by the number of the join's node."""
    return {
        origin.table: name
        for name, column in _labels(plan, named_labels).items()
        for origin in column.origins
        if origin.table is not None
    }


def refuse_unmatched_labels(
    plan: Plan, counts: Mapping[StatisticKey, Totals], dataset: str, named_labels: Collection[str] = ()
) -> None:
    """Refuse a label from a join that matches no row of the dataset. `counts` has the totals of the joins."""
    labels = label_joins(plan, named_labels)
    for key, totals in counts.items():
        if key.kind == Matches.kind and key.node in labels and match_rate(totals) == 0:
            raise DataError(
                f"The target {labels[key.node]} comes from JoinExternal on {abbreviate(key.columns)}, which matches no "
                f"row of {dataset}, so no row would get a label from its table.\nCheck that the table is the one for "
                "this data, and that both spell their keys alike. If no match is expected, set min_match_rate to 0: "
                "in `checks` for a job, or as an argument of transform()."
            )


def _labels(plan: Plan, named: Collection[str]) -> dict[str, Bound]:
    return {name: column for name, column in plan.outputs.items() if name in named or column.schema.tags & LABEL_TAGS}


def _reveals_label(column: Bound, labels: Collection[Bound]) -> bool:
    """Tell whether a column is a label, or is made from all that a label is made from."""
    return bool(column.schema.tags & LABEL_TAGS) or any(label.origins <= column.origins for label in labels)


def _error(node: Node, message: str) -> WorkflowError:
    return WorkflowError(f"{node.origin}: {message}" if node.origin else message)
