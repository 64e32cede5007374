"""What the nodes and the sink of one plan share while it runs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gpu_etl.clusters.resources import batch_bytes
from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.core.errors import ClusterError
from gpu_etl.execution import passes
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Run
from gpu_etl.plan.lowering import Limits
from gpu_etl.plan.view import View
from gpu_etl.shuffle.writer import SpillPolicy
from gpu_etl.sources.partition import Partition
from gpu_etl.stats.profile import Profile

T = TypeVar("T")

UNSHARED_BYTES = 64_000_000  # with no scratch space, so much may pass through the client


@dataclass(frozen=True)
class Execution:
    """One run of a plan: the view that it reads, the runner for its tasks, and what those have found."""

    view: View
    runner: Runner
    # One for each time that the rows are read. They are kept apart, since each reading finds the same faults again.
    diagnostics: list[Diagnostics] = field(default_factory=list)

    def within(self, *name: Hashable) -> "Execution":
        """Give the same execution for one part of the work, which has its own checkpoints and scratch space."""
        return replace(self, runner=self.runner.within(*name))

    @property
    def limits(self) -> Limits:
        source = self.view.source
        runner = self.runner
        table_bytes = None if runner.scratch is None else runner.resources.table_budget
        part_size = source.part_size or runner.resources.part_size
        is_repeatable = source.format != "dask"
        return Limits(batch_bytes(part_size), table_bytes, is_repeatable, runner.resources.process_memory)

    def map_runs(
        self, task: Callable[..., T], shared: Sequence[Any], runs: Sequence[Run], verb: str, *, durable: bool = True
    ) -> list[T]:
        """Call `task(context, *shared, run)` for each run of partitions. `verb` names the phase for the user."""
        estimated_bytes = sum(passes.total_bytes(run.partitions) for run in runs)
        work = {run.key: (run,) for run in runs}
        return self.runner.map(task, shared, work, f"{verb} {self.view.name}", estimated_bytes, durable=durable)

    def add_diagnostics(self, *found: Diagnostics) -> None:
        """Take in what the tasks of one reading of the rows have found."""
        total = Diagnostics()
        total.update(*found)
        self.diagnostics.append(total)

    @property
    def profiles(self) -> dict[str, Profile]:
        """The profiles of the watched columns, which the reading that computed the output has gathered."""
        return {name: profile for found in self.diagnostics for name, profile in found.profiles.items()}

    def spill_policy(self, partitions: Sequence[Partition], label: str) -> SpillPolicy:
        """Choose where an exchange of these rows lies: in this process while it is small, and else in scratch space."""
        runner = self.runner
        estimated_bytes = passes.total_bytes(partitions)
        is_known = all(partition.dependency is None for partition in partitions)
        if not runner.in_process and is_known and estimated_bytes > UNSHARED_BYTES:
            self.spill_to_disk(label)
        allowance = runner.resources.exchange_allowance(1)
        return SpillPolicy(runner.scratch, allowance if runner.in_process and estimated_bytes <= allowance else 0)

    def spill_to_disk(self, label: str) -> SpillPolicy:
        """Give the policy that keeps nothing in memory. `label` names the work, should there be no scratch space."""
        if self.runner.scratch is None:
            raise ClusterError(
                f"{label} takes scratch space that all workers see. Name it with ge.cluster(work_dir=...)."
            )
        return SpillPolicy(self.runner.scratch)
