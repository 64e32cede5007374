"""Three ways to find a target encoding's fitted rows in some data: by digest, by lineage, and by counts of keys."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpu_etl.clusters.resources import power_of_two
from gpu_etl.core.errors import DataError
from gpu_etl.engines.host.group_statistics import GroupStatistics
from gpu_etl.execution.context import Execution
from gpu_etl.execution.nodes.join import with_joins
from gpu_etl.execution.nodes.lineage import Selection
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.statistics import Gathered, StatisticsSink
from gpu_etl.plan.expressions import Call
from gpu_etl.plan.stages import Aggregation, Product, Stage
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Partition
from gpu_etl.stats.base import Fitted
from gpu_etl.stats.content import files_of, find_among
from gpu_etl.stats.dispersion import KeyCounts
from gpu_etl.stats.keyed_sums import FittedSums, KeyedSums
from gpu_etl.stats.overlap import overlaps

MOST_COMPARED_ROWS = 1 << 21  # of a table of sums. Of a larger one, a sample of the keys is compared


class Recognised(NamedTuple):
    """The files whose digests are those of fitted rows."""

    starts: dict[int, int]  # for each such file, how many fitted rows come before its own
    is_reordered: bool = False


class Traced(NamedTuple):
    """A selection that has files of the fitted rows, in their order."""

    selection: Selection
    starts: dict[int, int]
    runner: Runner  # under which its rows were counted


class Resemblance(NamedTuple):
    """What the counts of keys say of some rows."""

    overlaps: bool
    has_fitted_folds: bool  # in the order given, each key has as many rows in each fold as it had in the fit


def gather_results(
    items: Sequence[Aggregation], partitions: Sequence[Partition], view: View, runner: Runner
) -> list[Fitted]:
    """Gather statistics of these partitions, on which the statistics' stages have been run already."""
    sink = StatisticsSink(items)
    execution = Execution(view, runner)

    def gather() -> Gathered:
        return sink.consume(*with_joins(replace(sink.projection, stages=()), partitions, execution), execution)

    results = runner.checkpointed("gathered", gather).results(items, runner)
    return [results[item.key] for item in items]


def rows_by_file(partitions: Sequence[Partition]) -> dict[int, int]:
    sizes = dict.fromkeys((partition.file_index for partition in partitions), 0)
    for partition in partitions:
        sizes[partition.file_index] += partition.rows or 0
    return sizes


def count_fitted_rows(stage: Stage) -> int:
    return sum(file.rows for file in files_of(stage.known).values())


def recognise(stage: Stage, partitions: Sequence[Partition], view: View, runner: Runner) -> Recognised:
    """Compare the digests of keys and targets. That takes a pass only if the counts of rows allow a match."""
    sizes = rows_by_file(partitions).values()
    lengths = {sum(sizes), *sizes} - {0}
    ends = set(accumulate((file.rows for file in files_of(stage.known).values()), initial=0))
    if stage.content is None or not any(end + rows in ends for rows in lengths for end in ends):
        return Recognised({})
    [content] = gather_results([stage.content], partitions, view, runner.within("content"))
    return Recognised(*find_among(stage.known, content.totals))


def trace(stage: Stage, selections: Iterable[Selection], runner: Runner) -> Traced | None:
    """Find the first of these selections that has fitted rows."""
    for number, selection in enumerate(selections):
        if stage.content is None or not selection.can_compute(stage.content.inputs):
            continue
        inner = runner.within(number)
        try:
            found = recognise(stage, selection.partitions(inner), selection.view, inner)
        except DataError:  # a filter was there to keep such rows out, so the fit cannot have had them
            continue
        if found.starts and not found.is_reordered:
            return Traced(selection, found.starts, inner)
    return None


def compare_keys(
    stage: Stage, products: Iterable[Product], partitions: Sequence[Partition], view: View, runner: Runner
) -> Resemblance:
    """Count the rows of each key, which takes a pass, and compare them with the fit's."""
    has_targets = stage.content is not None
    by_key = {product.aggregation.key: product for product in products if product.aggregation}
    items = [_counting(product, has_targets) for product in by_key.values()]
    pairs = []
    has_fitted_folds = True
    for product, result in zip(by_key.values(), gather_results(items, partitions, view, runner), strict=True):
        fitted: FittedSums = product.gives.fitted_sums
        given = replace(fitted, table=result.table)
        one_in = power_of_two(max(fitted.used.rows, given.used.rows) / MOST_COMPARED_ROWS)
        before = fitted.sample(one_in)
        now = given.sample(one_in)
        pairs.append(_aligned_counts(before, now, has_targets))
        has_fitted_folds = has_fitted_folds and np.array_equal(before.rows_by_fold(), now.rows_by_fold())
    return Resemblance(overlaps(pairs), has_fitted_folds)


def _counting(product: Product, has_targets: bool) -> Aggregation:
    """Give the product's own sums by key; or, for data with no targets, only their counts of rows."""
    item = product.aggregation
    assert item is not None
    sums = item.statistic
    assert isinstance(sums, KeyedSums)
    if has_targets:
        return item
    counts = replace(sums, columns=sums.columns[:1], keys=1, measures=frozenset())
    return replace(item, statistic=counts, inputs=(Call(product.expression, counts.joint),))


def _aligned_counts(fitted: GroupStatistics, given: GroupStatistics, has_targets: bool) -> tuple[KeyCounts, KeyCounts]:
    """Give both counts over one list of keys: the fitted ones, the null key, and then the unseen ones."""
    null_place = len(fitted.keys)
    found = pc.index_in(given.keys, fitted.keys.cast(given.keys.type)).fill_null(-1).to_numpy()
    is_unseen = found < 0
    given_places = np.append(np.where(is_unseen, null_place + np.cumsum(is_unseen), found), null_place)
    size = null_place + 1 + np.count_nonzero(is_unseen)

    def counts(figures: GroupStatistics, places: np.ndarray) -> KeyCounts:
        def spread(name: str) -> np.ndarray:
            values = figures.statistic(0, name, "float64").fill_null(0).to_numpy()
            result = np.zeros(size, values.dtype)
            result[places] = values[: len(places)]
            return result

        return KeyCounts(spread("count"), spread("sum") if has_targets else None)

    before = counts(fitted, np.arange(null_place + 1))
    if has_targets:
        variances = fitted.variances_between_folds(0)[: null_place + 1]
        before = before._replace(variances=np.append(variances, np.full(size - len(variances), np.nan)))
    return before, counts(given, given_places)
