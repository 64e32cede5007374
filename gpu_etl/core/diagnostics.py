"""Things that tasks notice and count, which become warnings once a pass is over."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol


class Diagnostic(Protocol):
    """One kind of thing that tasks count, such as short rows in a file."""

    @property
    def topic(self) -> Hashable:
        """Diagnostics with one topic add up to one warning."""

    @property
    def position(self) -> tuple[int, ...]:
        """Of the diagnostics with one topic, the one with the lowest position words the warning."""

    def message(self, count: int) -> str:
        """Word the warning, for this many cases."""


class Diagnostics:
    """A mergeable tally, whose messages do not depend on how the rows were shared out."""

    def __init__(self) -> None:
        self._by_topic: dict[Hashable, tuple[Diagnostic, int]] = {}
        self.notes: set[str] = set()  # for the log only: they are about the run, and not about the data
        self.profiles: dict[str, Any] = {}  # for the report, by column

    def add(self, diagnostic: Diagnostic, count: int) -> None:
        """Count further cases of a diagnostic's topic."""
        if not count:
            return
        earlier, total = self._by_topic.get(diagnostic.topic, (diagnostic, 0))
        first = diagnostic if diagnostic.position < earlier.position else earlier
        self._by_topic[diagnostic.topic] = first, total + count

    def add_profiles(self, *more: Mapping[str, Any]) -> None:
        """Merge further profiles into those of the same columns."""
        for name in dict.fromkeys(name for profiles in more for name in profiles):
            first, *rest = (profiles[name] for profiles in (self.profiles, *more) if name in profiles)
            self.profiles[name] = first.plus(*rest) if rest else first

    def update(self, *others: "Diagnostics") -> None:
        """Add all that other tallies hold to this one."""
        self.add_profiles(*(other.profiles for other in others))
        for other in others:
            self.notes |= other.notes
            for diagnostic, count in other._by_topic.values():
                self.add(diagnostic, count)

    def messages(self) -> list[str]:
        """Word one warning for each topic."""
        return sorted(diagnostic.message(count) for diagnostic, count in self._by_topic.values())
