"""Limits on settings that would keep a job busy for days, with nothing to show for it."""

from typing import Annotated

from gpu_etl.core.errors import OptionError, WorkflowError
from gpu_etl.core.sizes import format_size
from gpu_etl.core.validation import Positive, checked_by
from gpu_etl.sources.frame_source import FrameSource
from gpu_etl.sources.source import Source

MAX_FILES = 100_000  # of one output
SMALL_PART_BYTES = 1_000_000
MAX_SMALL_PARTITIONS = 10_000


def _check_file_count(count: object) -> object:
    if isinstance(count, int | float | str) and str(count).removesuffix(".0").isdigit() and float(count) > MAX_FILES:
        raise WorkflowError(f"{float(count):,.0f} files are too many: an output may have up to {MAX_FILES:,}.")
    return count


FileCount = Annotated[Positive, checked_by(_check_file_count)]


def check_part_size(source: Source, part_size: int) -> None:
    """Refuse a part size that would cut the source into a great many small partitions."""
    size = source.nbytes if isinstance(source, FrameSource) else sum(file.size for file in source.files)
    if part_size < SMALL_PART_BYTES and size // part_size > MAX_SMALL_PARTITIONS:
        raise OptionError(
            f"part_size is {format_size(part_size)}, which cuts {format_size(size)} into {size // part_size:,} "
            f"partitions. Below {format_size(SMALL_PART_BYTES)} the limit is {MAX_SMALL_PARTITIONS:,}. "
            "Give a size with its unit, such as 128MB; or a fraction of memory, such as 0.1; or leave it out.",
            ("part_size",),
        )
