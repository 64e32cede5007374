"""The sink that gathers statistics: a scan, and then a merge of those that have a row for each value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.sinks.merge import Merged, TableId, merge
from gpu_etl.execution.sinks.scan import Scanned, ScanSettings, scan
from gpu_etl.execution.tables import TableStore
from gpu_etl.execution.tasks import Run
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.stages import Aggregation, StatisticKey
from gpu_etl.shuffle.writer import SpillPolicy
from gpu_etl.sources.partition import Partition, ReadType
from gpu_etl.stats.base import Fitted, KeyedStatistic, Totals
from gpu_etl.stats.table import Chunk, Table


class Gathered(NamedTuple):
    """What a pass has found, by the number of each statistic in it."""

    rows: list[int]  # of each partition
    totals: list[Totals]
    chunks: dict[TableId, list[Chunk]]

    def results(self, aggregations: Sequence[Aggregation], runner: Runner) -> dict[StatisticKey, Fitted]:
        """Give each statistic's result, and after it any remainder that a later update could use."""
        tables = {table: Table(chunks, runner.root.scratch) for table, chunks in self.chunks.items()}
        results = {}
        for number, item in enumerate(aggregations):
            statistic = item.statistic
            table = tables.get(TableId(number))
            results[item.key] = statistic.concluded(Fitted(self.totals[number], table))
            remainder = tables.get(TableId(number, is_remainder=True))
            if table and remainder and isinstance(statistic, KeyedStatistic):
                is_full = statistic.most_rows is not None and table.rows >= statistic.most_rows
                if remainder.rows and not is_full:
                    results[item.key.remainder] = Fitted({}, remainder)
        return results


@dataclass(frozen=True)
class StatisticsSink:
    """Gathers statistics that are all of the same rows."""

    aggregations: Sequence[Aggregation]
    store: TableStore | None = None
    also_read: Mapping[str, ReadType] = field(default_factory=dict)  # only to see that they have their guessed types
    earlier: Mapping[int, Table] = field(default_factory=dict)  # the tables that statistics continue, by their numbers
    verb: str = "fit"  # names the phase

    is_durable = True

    @property
    def projection(self) -> Projection:
        """The statistics' inputs, in order."""
        inputs = [expression for item in self.aggregations for expression in item.inputs]
        stages = self.aggregations[0].stages if self.aggregations else ()
        return Projection({str(place): expression for place, expression in enumerate(inputs)}, stages)

    def columns_to_read(self, projection: Projection) -> dict[str, ReadType]:
        """Give the columns that a scan reads: the projection's, and those that are only checked."""
        return {**self.also_read, **projection.reads}

    def consume(self, projection: Projection, partitions: Sequence[Partition], execution: Execution) -> Gathered:
        """Scan the partitions for all the statistics at once, and then merge the keyed ones into their tables."""
        runner = execution.runner
        name = execution.view.name
        resources = runner.resources
        estimated_bytes = passes.total_bytes(partitions)
        starts = []
        if any(item.statistic.needs_rows for item in self.aggregations):
            starts = [0, *accumulate(own.rows or 0 for own in passes.counted(partitions, runner, name))]
        runs = passes.long_runs(partitions, runner) or [Run(0, [])]
        work: dict[Any, Sequence[Any]] = {run.key: (run,) for run in runs} | self._work_on_earlier(runner)
        # A pass that is not small is worth resuming, and so leaves nothing in memory.
        nbytes = estimated_bytes + sum(table.nbytes for table in self.earlier.values())
        is_small = len(runs) <= resources.threads and nbytes <= resources.process_memory // 4
        hold = runner.scratch is None or runner.checkpointed("small", lambda: is_small)
        settings = ScanSettings(
            [(item.statistic, len(item.inputs)) for item in self.aggregations],
            projection,
            self.columns_to_read(projection),
            estimated_bytes,
            resources.counting_budget,
            resources.shard_bytes(),
            SpillPolicy(runner.scratch, resources.exchange_allowance(len(work)) if hold else 0),
            passes.batching_size(execution.view, projection.computed),
            starts,
        )
        flushes, scans = runner.produce(scan, (settings,), work, f"{self.verb} {name}", estimated_bytes, hold=hold)
        statistics = enumerate(item.statistic for item in self.aggregations)
        keyed = {number: statistic for number, statistic in statistics if isinstance(statistic, KeyedStatistic)}
        sizes = {number: sum(scanned.sent[number] for scanned in scans) for number in keyed}
        merges = merge(keyed, sizes, flushes, runner, self.store, name, hold) if keyed else []
        execution.add_diagnostics(*(own.diagnostics for own in scans), *(own.diagnostics for own in merges))
        return self._add_up(scans, merges)

    def _work_on_earlier(self, runner: Runner) -> dict[Any, Any]:
        """Share the chunks of the earlier tables out among scan tasks that have no partitions."""
        chunks = [(number, chunk) for number, table in self.earlier.items() for chunk in table.chunks]
        tasks = min(len(chunks), runner.checkpointed("earlier", lambda: 4 * runner.resources.threads)) if chunks else 0
        return {("earlier", n): (Run(0, []), chunks[n::tasks]) for n in range(tasks)}

    def _add_up(self, scans: Sequence[Scanned], merges: Sequence[Merged]) -> Gathered:
        """Merge the totals of all tasks, and list each table's chunks in order."""
        totals = [Totals() for _ in self.aggregations]
        chunks = dict[TableId, list[Chunk]]()
        from_scans = [pair for scanned in scans for pair in scanned.totals.items()]
        from_merges = [pair for merged in merges for pair in merged.totals]
        for number, more in from_scans + from_merges:
            totals[number] = self.aggregations[number].statistic.merge(totals[number], more)
        for table, chunk in (pair for merged in merges for pair in merged.chunks):
            chunks.setdefault(table, []).append(chunk)
        return Gathered([rows for scanned in scans for rows in scanned.rows], totals, chunks)
