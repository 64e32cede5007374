"""The memory policy: how sizes and task counts follow from the memory and the threads at hand."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

DEFAULT_PART_SIZE = 64_000_000
DEVICE_PART_SIZE = 1_000_000_000
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> int:
    """The machine's memory, or the container's limit."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


@dataclass(frozen=True)
class Resources:
    threads: int  # over all workers
    thread_memory: int
    process_memory: int  # of the smallest worker process
    device_memory: int = 0  # all of the smallest card's, if the GPU engine runs

    def on_device(self, share: int, total: int) -> "Resources":
        """With `share` bytes of a card for each thread. The host's memory still counts: it holds what does not fit."""
        return Resources(self.threads, min(share, self.thread_memory), min(share, self.process_memory), total)

    @property
    def part_size(self) -> int:
        """A partition takes several times its size while it is parsed, transformed and encoded."""
        return max(
            1 << 16, min(DEVICE_PART_SIZE if self.device_memory else DEFAULT_PART_SIZE, self.thread_memory // 16)
        )

    @property
    def counting_budget(self) -> int:
        """What one task's counters may take before they are flushed to the exchange."""
        return self.thread_memory // 4

    def exchange_allowance(self, tasks: int) -> int:
        """What one task may leave in memory. Any worker may come to hold the results of all of them."""
        return self.process_memory // 4 // max(1, tasks)

    def tasks(self, weight: int, most_each: int, per_thread: int = 1) -> int:
        """Enough tasks that none has more than `most_each`, in whole rounds of the threads."""
        return self.threads * max(per_thread, -(-weight // (most_each * self.threads)))

    def shards(self, weight: int) -> int:
        """Even if every value is distinct, one shard's counts should fit a thread's memory."""
        return self.tasks(weight, max(1 << 20, self.thread_memory // 4))
