"""What a job learns of its inputs while it writes them."""

from dataclasses import dataclass, field
from functools import cached_property

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.execution.match_rates import JoinCounts
from gpu_etl.execution.quarantine import SetAside
from gpu_etl.plan.columns import Columns
from gpu_etl.stats.profile import Profile


@dataclass(frozen=True)
class Watcher:
    """Collects what the report needs, by the name of each view."""

    earlier: Columns = field(default_factory=dict)  # the workflow's outputs, before any update
    fitted_on: tuple[str, ...] = ()
    profiles: dict[str, dict[str, Profile]] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)  # before any are filtered or grouped
    joins: dict[str, JoinCounts] = field(default_factory=dict)
    set_aside: dict[str, SetAside | None] = field(default_factory=dict)

    @cached_property
    def baseline(self) -> dict[str, Profile]:
        """The profiles of all the fitted inputs together. It may be read only once those are written."""
        total = Diagnostics()
        total.add_profiles(*(self.profiles[name] for name in self.fitted_on))
        return total.profiles
