"""A pass that gathers statistics: a scan, and then a merge of those that have a row for each value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from gpu_etl.findings import Findings
from gpu_etl.io.partition import Partition, ReadType
from gpu_etl.plan.expressions import reads
from gpu_etl.plan.stages import Gathering
from gpu_etl.runtime import lookups, passes
from gpu_etl.runtime.merge import merge
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.scan import ScanSettings, scan
from gpu_etl.runtime.stage import Run
from gpu_etl.runtime.tables import TableStore
from gpu_etl.stats.base import Fitted, KeyedStatistic, Totals
from gpu_etl.stats.table import Chunk, Table


@dataclass(frozen=True)
class Outcome:
    """Once it is recorded, the pass's scratch files can go."""

    rows: list[int]
    totals: list[Totals]
    chunks: dict[int, list[Chunk]]
    findings: Findings

    def results(self, gatherings: Sequence[Gathering], runner: Runner) -> list[Fitted]:
        tables = {number: Table(chunks, runner.root.scratch) for number, chunks in self.chunks.items()}
        return [item.statistic.concluded(Fitted(self.totals[n], tables.get(n))) for n, item in enumerate(gatherings)]


def gather(
    gatherings: Sequence[Gathering],
    partitions: Sequence[Partition],
    view: View,
    runner: Runner,
    store: TableStore | None = None,
    also_read: Mapping[str, ReadType] | None = None,
    earlier: Mapping[int, Table] | None = None,
    *,
    verb: str = "fit",
) -> Outcome:
    """`earlier` has the tables that statistics continue, by their numbers in the pass. `verb` names the phase."""
    starts = []
    if any(item.statistic.needs_rows for item in gatherings):
        starts = [0, *accumulate(p.rows or 0 for p in passes.counted(partitions, runner, view.name))]
    inputs = [expression for item in gatherings for expression in item.inputs]
    partitions, rewritten, _ = lookups.within_memory(inputs, view, partitions, runner)
    gatherings = [replace(item, inputs=tuple(rewritten[e] for e in item.inputs), stages=()) for item in gatherings]
    resources, weight = runner.resources, passes.total_weight(partitions)
    runs = passes.long_runs(partitions, runner) or [Run(0, [])]
    work: dict[Any, Sequence[Any]] = {run.key: (run,) for run in runs}
    chunks = [(number, chunk) for number, table in (earlier or {}).items() for chunk in table.chunks]
    tasks = min(len(chunks), runner.remembered("earlier", lambda: 4 * resources.threads)) if chunks else 0
    work |= {("earlier", n): (Run(0, []), chunks[n::tasks]) for n in range(tasks)}
    # A pass that is not small is worth resuming, and so leaves nothing in memory.
    size = weight + sum(table.nbytes for table in (earlier or {}).values())
    is_small = len(runs) <= resources.threads and size <= resources.process_memory // 4
    hold = runner.scratch is None or runner.remembered("small", lambda: is_small)
    settings = ScanSettings(
        gatherings,
        {**(also_read or {}), **reads(rewritten.values())},
        weight,
        resources.counting_budget,
        resources.shard_bytes(),
        resources.exchange_allowance(len(work)) if hold else 0,
        runner.scratch,
        passes.batching_size(view, rewritten.values()),
        starts,
    )
    parcels, scans = runner.produce(scan, (settings,), work, f"{verb} {view.name}", weight, hold=hold)
    keyed = {n: item.statistic for n, item in enumerate(gatherings) if isinstance(item.statistic, KeyedStatistic)}
    sizes = {number: sum(scanned.sent[number] for scanned in scans) for number in keyed}
    merges = merge(keyed, sizes, parcels, runner, store, view.name, hold) if keyed else []

    rows = [rows for scanned in scans for rows in scanned.rows]
    outcome = Outcome(rows, [Totals() for _ in gatherings], {number: [] for number in keyed}, Findings())
    for number, more in [*(t for s in scans for t in s.totals.items()), *(t for m in merges for t in m.totals)]:
        outcome.totals[number] = gatherings[number].statistic.merge(outcome.totals[number], more)
    for number, chunk in (pair for merged in merges for pair in merged.chunks):
        outcome.chunks[number].append(chunk)
    for findings in [*(s.findings for s in scans), *(m.findings for m in merges)]:
        outcome.findings.update(findings)
    return outcome
