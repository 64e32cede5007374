"""Refusing graphs that would run, and give a model features or labels that are wrong.

New graphs are held to these rules. A saved workflow always opens, since a trained model depends on what it gives.
"""

from collections.abc import Collection

from gpu_etl import ops
from gpu_etl.errors import WorkflowError
from gpu_etl.graph import Node
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.fitted import LABEL_TAGS
from gpu_etl.stats.keyed_sums import KeyedSums

_MAKE_IDS = ops.Categorify, ops.HashBucket, ops.Bucketize, ops.OffsetIds, ops.SpreadIds
_FIT_VALUES = ops.Normalize, ops.NormalizeMinMax, ops.FillMedian


def refuse_padding_as_data(plan: Plan) -> None:
    """Refuse an operator that would take the padding of a list for one of its values."""
    for node, application in plan.applications.items():
        if not isinstance(node.op, _MAKE_IDS + _FIT_VALUES):
            continue
        operator = type(node.op).__name__
        harm = "turn its padding into an id" if isinstance(node.op, _MAKE_IDS) else "count its padding as values"
        for name, column in application.operands.items():
            if column.is_padded:
                raise _error(
                    node,
                    f"Column {name} has been padded by ListSlice, and {operator} would {harm}. "
                    f"Put ListSlice(pad=True) after {operator}.",
                )


def refuse_label_statistics(plan: Plan, named_labels: Collection[str] = ()) -> None:
    """Refuse a JoinGroupby statistic of a label, since each fitted row's own label would be part of its feature."""
    labels = list(_labels(plan, named_labels).values())
    needed = {item.key for item in plan.needed()}
    for node, application in plan.applications.items():
        if not isinstance(node.op, ops.JoinGroupby) or node.op.allow_target:
            continue
        for key, item in application.gatherings.items():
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


def refuse_saved_labels(plan: Plan, named_labels: Collection[str] = ()) -> None:
    """Refuse a label that comes from a table which was saved with the workflow, and so knows nothing of later rows."""
    for name, column in _labels(plan, named_labels).items():
        if any(origin.table is not None for origin in column.origins):
            raise WorkflowError(
                f"The target {name} comes from the table of a JoinExternal, which was saved with the workflow and is "
                "not read again. New rows would get no labels, or old ones. Join the labels to the input beforehand. "
                "If the saved table holds for new rows too, say how many must match, with `min_match_rate` in `checks`."
            )


def _labels(plan: Plan, named: Collection[str]) -> dict[str, Bound]:
    return {name: column for name, column in plan.outputs.items() if name in named or column.schema.tags & LABEL_TAGS}


def _reveals_label(column: Bound, labels: Collection[Bound]) -> bool:
    """Tell whether a column is a label, or is made from all that a label is made from."""
    return bool(column.schema.tags & LABEL_TAGS) or any(label.origins <= column.origins for label in labels)


def _error(node: Node, message: str) -> WorkflowError:
    return WorkflowError(f"{node.origin}: {message}" if node.origin else message)
