"""A pass that only profiles, for the report on data that is not being written."""

from collections.abc import Sequence
from typing import NamedTuple

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.execution import passes
from gpu_etl.execution.context import Execution
from gpu_etl.execution.executor import execute, with_restarts
from gpu_etl.execution.match_rates import JoinCounts, check_matches
from gpu_etl.execution.reading import compute_run
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.plan.projection import Projection
from gpu_etl.plan.view import View
from gpu_etl.sources.partition import Partition
from gpu_etl.stats.profile import Profile


class Surveyed(NamedTuple):
    profiles: dict[str, Profile]  # by output column
    joins: JoinCounts


def survey(view: View, runner: Runner) -> Surveyed:
    def attempt(view: View, runner: Runner) -> Surveyed:
        profiles = execute(Projection.of(view, watching={}), _ProfileSink(), view, runner)
        return Surveyed(profiles, check_matches(view, runner, for_report=True))

    return with_restarts(view, runner.within("survey", view.name), attempt)


class _ProfileSink:
    is_durable = True

    def consume(
        self, projection: Projection, partitions: Sequence[Partition], execution: Execution
    ) -> dict[str, Profile]:
        runs = passes.short_runs(partitions, execution.runner)
        execution.add_diagnostics(*execution.map_runs(profile_rows, (projection,), runs, "survey"))
        return execution.profiles


def profile_rows(context: Context, projection: Projection, run: Run) -> Diagnostics:
    diagnostics = Diagnostics()
    compute_run(context, run, projection, diagnostics, lambda batch: None)
    return diagnostics
