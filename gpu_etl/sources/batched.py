"""Reading small partitions as one, so that the fixed cost of each column is paid once for them all."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_etl.core.diagnostics import Diagnostics
from gpu_etl.engines.base import Column, Engine, Frame, concat_frames
from gpu_etl.sources.partition import Batch, Partition, ReadType, Span


@dataclass
class Batched(Partition):
    """Several small partitions, read as one inside a task.

    `starts` has the offset of each member's first row. It fills as `batches` runs, so the other methods can answer only
    for rows that have already been read.
    """

    members: Sequence[Partition]
    starts: list[int] = field(default_factory=list)

    def batches(self, engine: Engine, columns: Mapping[str, ReadType], diagnostics: Diagnostics) -> Iterator[Batch]:
        self.starts = []
        waiting: list[Frame] = []
        rows_read = 0
        rows_yielded = 0

        def flush() -> Batch:
            nonlocal rows_yielded
            batch = Batch(concat_frames(engine, waiting), rows_read - rows_yielded)
            rows_yielded = rows_read
            waiting.clear()
            return batch

        for member in self.members:
            self.starts.append(rows_read)
            for number, (frame, rows) in enumerate(member.batches(engine, columns, diagnostics)):
                if number:  # a member with several batches is not as small as it seemed
                    yield flush()
                waiting.append({name: frame[name] for name in columns})
                rows_read += rows
            member.check_rows(rows_read - self.starts[-1])
        if waiting:
            yield flush()

    def _member(self, row: int) -> int:
        """Give the index of the member that holds this row."""
        return bisect_right(self.starts, row) - 1

    def locate(self, row: int) -> str:
        number = self._member(row)
        return self.members[number].locate(row - self.starts[number])

    def spans(self, start: int, stop: int) -> list[Span]:
        found = []
        for number in range(self._member(start), self._member(stop - 1) + 1):
            first = self.starts[number]
            low = max(start, first)
            high = min([stop, *self.starts[number + 1 : number + 2]])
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
    """Group neighbouring partitions that are at most an eighth of `part_size` each.

    A group takes up to half of `part_size`, because joining its members makes a copy of them.
    """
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
        if len(group) == 1:
            yield group[0]
            continue
        counts = [member.rows for member in group]
        rows = None if None in counts else sum(filter(None, counts))
        estimated_bytes = sum(member.estimated_bytes for member in group)
        yield Batched(group, file_index=group[0].file_index, estimated_bytes=estimated_bytes, rows=rows)
