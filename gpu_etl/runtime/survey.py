"""A pass that only profiles, for the report on data that is not being written."""

from typing import NamedTuple

from gpu_etl.findings import Findings
from gpu_etl.io.partition import Partition
from gpu_etl.runtime import passes
from gpu_etl.runtime.joins import JoinCounts, check_matches
from gpu_etl.runtime.passes import View
from gpu_etl.runtime.pieces import Piece, Reading
from gpu_etl.runtime.projection import Projection
from gpu_etl.runtime.reporting import report
from gpu_etl.runtime.runner import Runner
from gpu_etl.runtime.stage import Context, Run
from gpu_etl.runtime.tables import shipped
from gpu_etl.stats.profile import Profile


class Surveyed(NamedTuple):
    profiles: dict[str, Profile]  # by output column
    joins: JoinCounts


def survey(view: View, runner: Runner) -> Surveyed:
    view = shipped(view, runner)

    def attempt(runner: Runner) -> Surveyed:
        projection = Projection.of(view, watching={})
        given, staged = projection.partitions(view, runner)
        projection, partitions, earlier = projection.within_memory(view, given, runner)
        work, findings = {run.key: (run,) for run in passes.short_runs(partitions, runner)}, Findings()
        for found in runner.map(_survey, (projection,), work, f"survey {view.name}", passes.total_weight(partitions)):
            findings.update(found)
        runner.clear()
        report(staged, earlier, findings)
        return Surveyed(findings.profiles, check_matches(view, runner, for_report=True))

    return passes.restarting(view.source, runner.within("survey", view.name), attempt)


def _survey(context: Context, projection: Projection, run: Run) -> Findings:
    findings = Findings()
    for partition in run.partitions:

        def work(piece: Piece, partition: Partition = partition) -> None:
            with piece.locating(partition):
                projection.compute(context.engine, piece.frame, found := Findings())
            findings.update(found)

        Reading(context.engine, partition, projection.reads, findings, context.channel.advance).run(work)
    return findings
