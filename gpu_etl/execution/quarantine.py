"""The pass that finds a text source's bad rows, counts the good ones, and holds the bad to their share."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple

from gpu_etl.core.errors import DataError
from gpu_etl.core.names import counted
from gpu_etl.core.reporting import warn
from gpu_etl.engines.cpu.text import count_lines, scan_rows
from gpu_etl.execution.runner import Runner
from gpu_etl.execution.tasks import Context, Run
from gpu_etl.sources.partition import record_rows
from gpu_etl.sources.text.partition import TextPartition, WholeText
from gpu_etl.storage.location import Location
from gpu_etl.storage.scratch import Scratch

INLINE_BYTES = 1 << 14  # a partition with more bytes of bad rows leaves them in scratch space
FIELDS = "file", "line", "column", "value", "reason", "text"


class _CheckedRows(NamedTuple):
    good: int
    bad: int
    lines: int
    rows: bytes | Location  # JSON Lines, numbered from the partition's first line


@dataclass(frozen=True)
class SetAside:
    """A source's bad rows: `count` of them, out of `of` rows in all."""

    count: int
    of: int
    parts: Sequence[tuple[str, int, bytes | Location]]  # the file, the lines before the part, and its rows
    scratch: Scratch | None  # holding it keeps the files on disk

    def rows(self) -> Iterator[dict[str, Any]]:
        for name, before, rows in self.parts:
            for line, *rest in map(json.loads, (rows if isinstance(rows, bytes) else rows.read()).splitlines()):
                yield dict(zip(FIELDS, (name, before + line + 1, *rest), strict=True))

    def write(self, file: BinaryIO, first: Mapping[str, str] | None = None) -> None:
        for row in self.rows():
            file.write(json.dumps({**(first or {}), **row}, ensure_ascii=False).encode() + b"\n")


def set_aside(partitions: Sequence[Any], runs: Sequence[Run], runner: Runner, name: str, most: float) -> SetAside:
    """Find the bad rows of these partitions of text, and refuse them if their share is more than `most`."""
    work = {run.key: (run,) for run in runs}
    estimated_bytes = sum(partition.estimated_bytes for partition in partitions)
    by_run = runner.map(_check_rows, (runner.scratch,), work, f"check {name}", estimated_bytes)
    results = [result for run in by_run for result in run]
    record_rows(partitions, [result.good for result in results])
    parts = []
    lines = dict[int, int]()
    for partition, result in zip(partitions, results, strict=True):
        before = lines.get(partition.file_index, partition.file.header_lines)
        lines[partition.file_index] = before + result.lines
        if result.bad:
            parts.append((partition.file.input.name, before, result.rows))
        else:  # later passes need not look again
            partition.file = replace(partition.file, checked=None)
    count = sum(result.bad for result in results)
    found = SetAside(count, count + sum(result.good for result in results), parts, runner.scratch)
    if count:
        first = next(found.rows())
        what = f"column {first['column']} holds '{first['value']}', and " if first["column"] else ""
        example = f"The first is {first['file']}, line {first['line']:,}: {what}{first['reason']}."
        if count > most * found.of:
            raise DataError(
                f"{count:,} of the {found.of:,} rows of {name} are bad ({count / found.of:.2%}), and max_bad_share "
                f"allows {most:.2%}. {example}\nCorrect the input or its read options, or raise max_bad_share."
            )
        warn(f"{counted(count, 'bad row')} of the {found.of:,} in {name} went into quarantine. {example}")
    return found


def _check_rows(context: Context, scratch: Scratch | None, run: Run) -> list[_CheckedRows]:
    """Count the good rows of each of some partitions, and describe the bad ones."""
    results = []
    for partition in run.partitions:
        assert isinstance(partition, TextPartition)
        good = 0
        lines = 0
        rows = list[str]()
        for block in partition.held() if isinstance(partition, WholeText) else [partition]:
            data = block.load()[1]
            clean, bad = block.without_bad_rows(data)
            rows += [json.dumps([lines + row.line, *row[1:]]) for row in bad]
            good += scan_rows(clean, partition.file.dialect)[0]
            lines += count_lines(data)
        text = "\n".join(rows).encode()
        kept: bytes | Location = text
        if scratch and len(text) > INLINE_BYTES:
            kept = scratch.new_file("bad-rows")
            kept.write(text)
        results.append(_CheckedRows(good, len(rows), lines, kept))
        context.channel.advance(good + len(rows), partition.estimated_bytes)
    return results
