"""The profile of the fitted data, gathered in the passes that a fit makes anyway."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpu_etl.plan.binding import Plan
from gpu_etl.plan.columns import Bound
from gpu_etl.plan.expressions import Read
from gpu_etl.plan.fitted import WHOLE_GRAPH
from gpu_etl.plan.stages import Aggregation, StatisticKey, scheduled
from gpu_etl.plan.watching import Profiling, watch_of
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.profile import TOP_IDS, Profile
from gpu_etl.stats.vocabulary import Vocabulary


def _key(name: str) -> StatisticKey:
    return StatisticKey(WHOLE_GRAPH, Profiling.kind, (name,))


def with_profiles(aggregations: Sequence[Aggregation], plan: Plan, skipped: Collection[str]) -> list[Aggregation]:
    """Add to a pass the profiles of the output columns that it can read, if it is over the output's rows."""
    items = list(aggregations)
    if not items or not plan.rows.needs <= plan.results.keys():
        return items
    for name, column in plan.outputs.items():
        if name in skipped:
            continue
        watch = watch_of(column)
        if not isinstance(watch.values, Read) or watch.first_id is not None or column.schema.table_size:
            watch = replace(watch, values=None)
        statistic = Profiling((name,), "", watch)
        is_raw = isinstance(watch.raw, Read) and not watch.raw.added_by
        if is_raw and _key(name) not in plan.results and scheduled(plan.rows.stages, [watch.raw]) == items[0].stages:
            items.append(
                Aggregation(_key(name), statistic, (statistic.input,), frozenset(), "", frozenset(), items[0].stages)
            )
    return items


def taken_from(results: dict[StatisticKey, Fitted], plan: Plan) -> dict[str, Profile]:
    """Take the profiles out of a fit's results, and give them by output column."""
    found: dict[str, Any] = {
        name: results.pop(_key(name), Fitted({})).totals.get(Profiling.kind) for name in plan.outputs
    }
    return {name: replace(own, ids=_ids(plan.outputs[name], plan, results)) for name, own in found.items() if own}


def _ids(column: Bound, plan: Plan, results: Mapping[StatisticKey, Fitted]) -> tuple[int, ...] | None:
    """Give the counts of a column's ids, if a vocabulary has counted this column alone, in the same rows."""
    for key in column.needs:
        item = plan.aggregations[key]
        result = results.get(key)
        own = item.statistic
        if isinstance(own, Vocabulary) and result and column.decoder and result.table is column.decoder.table:
            if (
                own.given
                or (own.columns[1:] and not own.is_combo)
                or item.stages != scheduled(plan.rows.stages, item.inputs)
            ):
                return None
            top = list[int]()
            known = 0
            for frame in result.table.frames():
                top += frame["count"][: TOP_IDS - len(top)].to_pylist()
                known += int(frame["count"].to_numpy().sum())
            return int(result.totals["values"]) - known, *top, *[0] * (TOP_IDS - len(top)), known - sum(top)
    return None
