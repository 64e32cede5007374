"""Several sources as one, for a fit on more than one input. Each keeps its own format and read options."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from gpu_etl.core.dtypes import common_type
from gpu_etl.core.errors import DataError
from gpu_etl.core.schema import Schema, type_label
from gpu_etl.sources.partition import Partition, ReadType, Restart, Widen
from gpu_etl.sources.source import Source
from gpu_etl.sources.text.blocks import GUESSES


class JoinedSource(Source):
    """The rows of several named sources, one after another. The first decides which columns there are."""

    format = "mixed"

    def __init__(self, members: Mapping[str, Source], timeline: Source | None = None) -> None:
        self._timeline = timeline
        self.null_in_negatives = frozenset().union(*(member.null_in_negatives for member in members.values()))
        self.copied_columns = frozenset().union(*(member.copied_columns for member in members.values()))
        self.order_problem = next((own.order_problem for own in members.values() if own.order_problem), None)
        self.members = members
        first = next(iter(members.values()))
        # A filter leaves gaps among a member's indexes, so each member's start after the highest of the one before.
        ends = [max((file.index + 1 for file in member.files), default=0) for member in members.values()]
        self._first_indexes = [0, *accumulate(ends[:-1])]
        self.files = [
            replace(file, index=first + file.index)
            for member, first in zip(members.values(), self._first_indexes, strict=True)
            for file in member.files
        ]
        self.missing_hint = first.missing_hint
        super().__init__(first.schema, replace(first.options, dtypes={}, null_values=None, time_format={}))
        self._unify()

    @property
    def timeline(self) -> Source:
        return self._timeline or self

    @property
    def identity(self) -> Hashable:
        return tuple(member.identity for member in self.members.values())

    def _unify(self) -> None:
        """Work out the shared types again from the members' types."""
        self.schema = Schema(replace(column, dtype=self.read_type(column.name).dtype) for column in self.schema)
        self.stray_words = {name: word for own in self.members.values() for name, word in own.stray_words.items()}

    def spelling(self, name: str) -> str:
        return next(iter(self.members.values())).spelling(name)

    def expect_names(self, names: Collection[str]) -> None:
        for member in self.members.values():
            member.expect_names(names)
        self.schema = next(iter(self.members.values())).schema
        self._unify()

    def _types(self, name: str) -> list[ReadType]:
        """Give a column's type in each member that has it."""
        return [member.read_type(name) for member in self.members.values() if name in member.schema]

    def read_type(self, name: str) -> ReadType:
        """Give the members' common type. Stored and declared types overrule guesses; among guesses, the widest wins."""
        known = [kind for kind in self._types(name) if kind.origin != "guessed"]
        if not known:
            return max(self._types(name), key=lambda kind: GUESSES.index(kind.dtype))
        dtype = known[0].dtype
        for kind in known:
            dtype = common_type(dtype, kind.dtype) or dtype
        return known[0]._replace(dtype=dtype)

    def check(self, names: Iterable[str]) -> None:
        wanted = list(names)
        first = next(iter(self.members))
        for label, member in self.members.items():
            for name in wanted:
                if name not in member.schema:
                    raise DataError(f"The input {label} has no column {name}, so the workflow cannot be fitted on it.")
                column = self.schema[name]
                dtype, origin, _ = member.read_type(name)
                fits = origin == "guessed" or common_type(dtype, column.dtype)
                if not fits or member.schema[name].is_list != column.is_list:
                    raise DataError(
                        f"Column {name} is {type_label(column)} in the input {first} but "
                        f"{type_label(member.schema[name])} in {label}. Declare one type for it in `dtypes`."
                    )
            member.check(wanted)

    def cut(self, part_size: int) -> list[Partition]:
        return self.join([member.cut(part_size) for member in self.members.values()])

    def join(self, by_member: Sequence[Sequence[Partition]]) -> list[Partition]:
        """Put the members' partitions together. Finding them may have widened the members' types."""
        self._unify()
        pairs = zip(self._first_indexes, by_member, strict=True)
        return [replace(part, file_index=first + part.file_index) for first, own in pairs for part in own]

    def learn(self, restart: Restart) -> list[str]:
        warnings = []
        for member in self.members.values():
            if member.format == "text":
                warnings += member.learn(restart)
            elif isinstance(restart, Widen):
                member.learn(restart)
        self._unify()
        if not isinstance(restart, Widen) or any(own.partitioned_for is None for own in self.members.values()):
            self.partitioned_for = None
        return warnings[:1]
