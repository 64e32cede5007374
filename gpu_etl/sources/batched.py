"""Small partitions read as one, so that a task pays once for each column what it would pay for each of them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines.base import Column, Engine, Frame, concat_frames
from gpu_etl.sources.partition import Batch, Partition, ReadType, Span


@dataclass
class Batched(Partition):
    """It is made inside a task. What it says of its members' rows holds for the batches that it has given."""

    members: Sequence[Partition]
    starts: list[int] = field(default_factory=list)

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        self.starts, waiting, done = [], list[Frame](), 0
        given = 0  # rows, of those that are done

        def joined() -> Batch:
            nonlocal given
            frame, rows, given = concat_frames(engine, waiting), done - given, done
            waiting.clear()
            return Batch(frame, rows)

        for member in self.members:
            self.starts.append(done)
            for number, (frame, rows) in enumerate(member.batches(engine, columns, diagnostics)):
                if number:  # it is not as small as it seemed
                    yield joined()
                waiting.append({name: frame[name] for name in columns})
                done += rows
            member.check_rows(done - self.starts[-1])
        if waiting:
            yield joined()

    def _member(self, row: int) -> int:
        return bisect_right(self.starts, row) - 1

    def place(self, row: int) -> str:
        number = self._member(row)
        return self.members[number].place(row - self.starts[number])

    def spans(self, start: int, stop: int) -> list[Span]:
        found = []
        for number in range(self._member(start), self._member(stop - 1) + 1):
            first = self.starts[number]
            low, high = max(start, first), min([stop, *self.starts[number + 1 : number + 2]])
            if low < high:
                found += [span._replace(start=low) for span in self.members[number].spans(low - first, high - first)]
        return found

    def random_order(self, engine: Engine, seed: int, start: int, stop: int) -> Column:
        spans = self.spans(start, stop)
        ends = [*(span.start for span in spans[1:]), stop]
        orders = [
            engine.words(engine.random_order(seed, span.file, span.row, end - span.start)) + (span.start - start)
            for span, end in zip(spans, ends, strict=True)
        ]
        return engine.from_words(engine.arrays.concatenate(orders), "int64")

    def counts(self, rows: int) -> list[int]:
        return [stop - start for start, stop in zip(self.starts, [*self.starts[1:], rows], strict=True)]


def batched(partitions: Sequence[Partition], part_size: int) -> Iterator[Partition]:
    """Neighbours of up to an eighth of `part_size` are put together, up to half of it: joining them makes a copy."""
    groups: list[list[Partition]] = []
    room = 0
    for partition in partitions:
        is_small = 0 < partition.estimated_bytes <= part_size // 8
        if not is_small or partition.estimated_bytes > room:
            groups.append([])
            room = part_size // 2 if is_small else 0
        groups[-1].append(partition)
        room -= partition.estimated_bytes
    for group in groups:
        counts = [member.rows for member in group]
        rows, estimated_bytes = (
            None if None in counts else sum(filter(None, counts)),
            sum(member.estimated_bytes for member in group),
        )
        yield (
            Batched(group, file_index=group[0].file_index, estimated_bytes=estimated_bytes, rows=rows)
            if group[1:]
            else group[0]
        )
