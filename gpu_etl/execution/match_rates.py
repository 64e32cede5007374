"""Counting how many rows each join matches, and stopping where its table no longer covers the data.

A joined table is saved with its workflow. Once the data has moved on, the join still runs, and gives only nulls.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import abbreviate
from gpu_etl.execution.executor import execute
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.statistics import StatisticsSink
from gpu_etl.plan.binding import Plan
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.plan.leaks import label_joins, refuse_unmatched_labels
from gpu_etl.plan.stages import Aggregation, StatisticKey
from gpu_etl.plan.view import View
from gpu_etl.sources.frame_source import FrameSource
from gpu_etl.stats.base import Totals
from gpu_etl.stats.chance import is_far_below
from gpu_etl.stats.matches import MISSED_KEYS, match_rate

# A frame may be one request, whose rows share a user that is new. It takes this many missed keys to tell otherwise.
LEAST_MISSED_KEYS = 10

JoinCounts = Mapping[StatisticKey, Totals]


def check_matches(view: View, runner: Runner, *, for_report: bool = False) -> JoinCounts:
    """Hold the view's joins to their match rates, and give the counts of those in its last workflow.

    A join takes a pass over its keys. Unless the report needs it, one with no rate to be held to is not counted.
    """
    counts: dict[StatisticKey, Totals] = {}
    for level, fitted in enumerate(view.transforms):
        is_last = level == len(view.transforms) - 1
        if not (fitted.has_joins and ((for_report and is_last) or _has_limits(fitted, view))):
            continue
        given = replace(view, transforms=view.transforms[:level]).given()
        plan, absent = fitted.plan_on(given)
        items = [item for item in countable(plan) if item.sources.isdisjoint(absent)]
        if fitted.input_schema is None and fitted.overrides.min_match_rate is None and not (for_report and is_last):
            items = [item for item in items if item.key.node in label_joins(plan)]  # the rest have no rate to keep
        found = count_matches(items, view, runner.within("joins", level))
        for key, totals in found.items():
            _refuse_shortfall(key, totals, fitted, view)
        if fitted.overrides.min_match_rate is None:
            conclusive = {key: totals for key, totals in found.items() if not _may_be_one_request(totals, view)}
            refuse_unmatched_labels(plan, conclusive, view.name)
        counts = found if is_last else {}
    return counts


def countable(plan: Plan) -> list[Aggregation]:
    """List the match counts of the joins whose keys can be computed with what has been fitted."""
    items = (item for application in plan.applications.values() for item in application.monitors)
    return [item for item in items if item.needs <= plan.results.keys()]


def _has_limits(fitted: FittedGraph, view: View) -> bool:
    if fitted.overrides.min_match_rate is not None:
        return fitted.overrides.min_match_rate > 0
    is_tiny_frame = isinstance(view.source, FrameSource) and view.source.rows < LEAST_MISSED_KEYS
    return not is_tiny_frame


def _may_be_one_request(totals: Totals, view: View) -> bool:
    return isinstance(view.source, FrameSource) and int(totals.get(MISSED_KEYS, 0)).bit_count() < LEAST_MISSED_KEYS


def count_matches(items: Sequence[Aggregation], view: View, runner: Runner) -> dict[StatisticKey, Totals]:
    """Gather these counts. Joins that see the same rows share a pass."""
    counts: dict[StatisticKey, Totals] = {}
    for number, stages in enumerate(dict.fromkeys(item.stages for item in items)):
        together = [item for item in items if item.stages == stages]
        sink = StatisticsSink(together, verb="match")
        outcome = execute(sink.projection, sink, view, runner.within(number), quiet=True)
        counts |= {item.key: totals for item, totals in zip(together, outcome.totals, strict=True)}
    return counts


def _refuse_shortfall(key: StatisticKey, totals: Totals, fitted: FittedGraph, view: View) -> None:
    """Stop if a join matches fewer rows than the user asks for, or far fewer than it did in the fit."""
    rate = match_rate(totals)
    if rate is None:
        return
    found = f"JoinExternal on {abbreviate(key.columns)} matches {rate:.1%} of the rows of {view.name}"
    least = fitted.overrides.min_match_rate
    if least is not None:
        if rate < least:
            raise DataError(f"{found}, and min_match_rate is {least:g}.")
        return
    fitted_rate = match_rate(fitted.results[key].totals) if key in fitted.results else None
    if fitted_rate is None or not is_far_below(float(totals["matched"]), fitted_rate * totals["rows"]):
        return
    if _may_be_one_request(totals, view):
        return
    raise DataError(
        f"{found}, and matched {fitted_rate:.1%} of the fitted rows. Its table is saved with the workflow, and does "
        "not cover these keys.\nFit again with a table that does. If this rate is expected, set min_match_rate: in "
        "`checks` for a job, or as an argument of transform()."
    )
