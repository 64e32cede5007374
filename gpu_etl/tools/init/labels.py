"""Finding the label, and the other outcomes, which would give it away as features."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from gpu_etl.tools.init import values as sampled
from gpu_etl.tools.init.names import LABELS, Name
from gpu_etl.tools.init.roles import TIMES, Guess, Role

_BY_CHANCE = 1e-6


def guess_outcomes(sample: Mapping[str, pa.Array], features: Mapping[str, Guess]) -> dict[str, Guess]:
    """Give the roles of the label and of any other outcome. Only its name makes a column the label."""
    names = {name: Name(name) for name in sample}
    not_labels = (Role.EMPTY, Role.FREE_TEXT, Role.JOINED_IDS, *TIMES)
    candidates = [
        name
        for name, column in sample.items()
        if names[name].subject in LABELS and not column.type.num_fields and features[name].role not in not_labels
    ]
    # Beside a `source`, a `target` is the other end of an edge.
    if any(name.subject in ("source", "src") for name in names.values()):
        candidates = [name for name in candidates if names[name].subject != "target" or _is_binary(sample[name])]
    if not candidates:
        return {}
    label = min(candidates, key=lambda name: LABELS.index(names[name].subject))
    outcomes = {
        name: Guess(Role.OUTCOME)
        for name in sample
        if names[name].is_outcome_beside(names[label]) or _gives_away(sample[name], sample[label])
    }
    return outcomes | {label: Guess(_label_role(sample[label]))}


def _is_binary(column: pa.Array) -> bool:
    return sampled.is_binary(column.drop_null())


def _label_role(column: pa.Array) -> Role:
    if _is_binary(column):
        return Role.BINARY_LABEL
    return Role.CLASS_LABEL if sampled.is_text(column) else Role.NUMBER_LABEL


def _gives_away(column: pa.Array, label: pa.Array) -> bool:
    """Tell whether a column is set, or a flag is unset, only in rows whose label is 1, and too often for chance."""
    if not _is_binary(label):
        return False
    is_positive = _is_set(label)
    is_set = _is_set(column)
    suspects = [is_set, ~is_set] if _is_binary(column) else [is_set]
    return any(is_positive[rows].all() and is_positive.mean() ** rows.sum() < _BY_CHANCE for rows in suspects)


def _is_set(column: pa.Array) -> np.ndarray:
    """Mark the values that are neither null nor zero."""
    if sampled.is_number(column) or column.type == pa.bool_():
        return column.cast("bool").fill_null(False).to_numpy(zero_copy_only=False)
    return column.is_valid().to_numpy(zero_copy_only=False)
