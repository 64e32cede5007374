"""The memory policy: how sizes and task counts follow from the memory and the threads at hand.

A process's limit, less what Python and the libraries take, is shared out like this. While counting, each thread has a
partition and its counters. While merging, it has one shard. While transforming, the look-up tables get half,
and the threads' partitions the rest.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import psutil
import pyarrow as pa

DEFAULT_PART_SIZE = 64_000_000
DEVICE_PART_SIZE = 1_000_000_000
LEAST_BATCH_BYTES = 4_000_000
PROCESS_BYTES = 300_000_000  # before any data
DASK_SHARE = 0.7  # of its limit at which a Dask worker spills. At 0.8 it pauses, and at 0.95 it is killed
LEAST_THREAD_BYTES = 250_000_000
# Longer scans leave less to merge; shorter ones cost less when a worker is lost.
SCAN_BYTES = 4_000_000_000
TASK_BYTES = 256_000_000  # of a task that keeps nothing between partitions
TASKS_PER_THREAD = 8, 32  # the more, the closer together threads finish
_CGROUP_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def machine_memory(proc: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Give the machine's memory, or any lower limit of Slurm's or of a cgroup above this process."""
    limit = _system_limit(proc, root, second=int(time.monotonic()))
    return min(limit, _slurm_memory() or limit)


@lru_cache(maxsize=1)
def _system_limit(proc: Path, root: Path, second: int) -> int:
    """Read the machine's memory, or any lower limit of a cgroup above this process.

    Every pass asks for it several times, but a container can be resized. So it is read once in each `second`.
    """
    limits = [psutil.virtual_memory().total]
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in proc.read_text().splitlines()]
    for _, controller, path in groups:
        if controller in _CGROUP_LIMITS:
            mount, name = _CGROUP_LIMITS[controller]
            for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                with suppress(OSError, ValueError):
                    limits.append(int((root / mount / group / name).read_text()))
    return min(limits)


def _slurm_memory() -> int:
    """Return what Slurm has granted on this node, or 0 for no limit. A site need not enforce it with a cgroup."""

    def number(variable: str) -> int:
        value = os.environ.get(variable, "")
        return int(value) if value.isdecimal() else 0

    mebibytes = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    return mebibytes << 20


def below_dask_thresholds(limit: int) -> int:
    """Return how much of a Dask worker's memory limit a plan may fill, before Dask steps in."""
    return int(limit * DASK_SHARE)


def release_freed() -> None:
    """Hand freed memory back now. Arrow keeps it for a second or so, which would count against the limit."""
    pa.default_memory_pool().release_unused()


def usable(limit: int) -> int:
    """Give what a process with this memory limit has left for data, after Python and the libraries."""
    return max(limit - PROCESS_BYTES, limit // 4)


def threads_within(limit: int, cores: int) -> int:
    """Give as many threads as there are cores and memory for, and at least one."""
    return max(1, min(cores, usable(limit) // LEAST_THREAD_BYTES))


def power_of_two(least: float) -> int:
    """Give the smallest power of two, from 1 up, that is not below `least`."""
    return 1 << max(0, -int(-least // 1) - 1).bit_length()


def batch_bytes(part_size: int) -> int:
    """Give what may come out of one batch. It follows from the partitions' size alone, as the batches themselves do."""
    return max(LEAST_BATCH_BYTES, 4 * part_size)


def shard_count(size: float, shard_bytes: int, unsharded_bytes: int) -> int:
    """Give 1 for a size that need not be sharded, and else the power of two that keeps shards in `shard_bytes`."""
    return 1 if size <= unsharded_bytes else power_of_two(size / shard_bytes)


@dataclass(frozen=True)
class Resources:
    """A cluster's threads and the memory that they can use for data, from which every budget follows."""

    threads: int  # over all workers
    thread_memory: int
    process_memory: int  # of the smallest worker process
    device_memory: int = 0  # all of the smallest card's, if the GPU engine runs

    @classmethod
    def of(cls, processes: list[tuple[int, int]]) -> "Resources":
        """Sum up a cluster, from the thread count and the memory limit of each of its processes."""
        each = min(usable(limit) // threads for threads, limit in processes)
        return cls(sum(threads for threads, _ in processes), each, min(usable(limit) for _, limit in processes))

    def on_device(self, share: int, total: int) -> "Resources":
        """Limit each thread to `share` bytes of a card. The host's memory still counts: it holds what does not fit."""
        return Resources(self.threads, min(share, self.thread_memory), min(share, self.process_memory), total)

    @property
    def _efficient_size(self) -> int:
        """The partition size beyond which this engine gets no faster."""
        return DEVICE_PART_SIZE if self.device_memory else DEFAULT_PART_SIZE

    @property
    def part_size(self) -> int:
        """The size of a partition, which takes several times as much while it is parsed, transformed and encoded."""
        return max(1 << 16, min(self._efficient_size, self.thread_memory // 16))

    @property
    def counting_budget(self) -> int:
        """What one task's counters may take before they are flushed. They grow by doubling."""
        return self.thread_memory // 4

    @property
    def table_budget(self) -> int:
        """What the look-up tables that stay in a process may take together."""
        return self.process_memory // 2

    @property
    def decoded_budget(self) -> int:
        """How much decoded input may be kept on disk. More would not stay in the page cache, and save no time."""
        return self.process_memory // 4

    @property
    def largest_shard(self) -> int:
        """The most of an exchange that one task can take. Merging or sorting it needs about eight times as much."""
        return max(256, self.thread_memory // 12)

    def shard_bytes(self, total: int = 0) -> int:
        """Give the size of a shard of an exchange of `total` bytes: below the largest, if that keeps threads busy."""
        return min(self.largest_shard, max(self._efficient_size, total // (4 * self.threads)))

    def unsharded_bytes(self, total: int) -> int:
        """Give the size up to which a table is left whole.

        Shards are sorted twice, which pays only for a table of more than twice a thread's share.
        """
        return max(self.shard_bytes(total), min(self.largest_shard, 2 * total // self.threads))

    @property
    def sorting_budget(self) -> int:
        """How many bytes of whole rows one task partitions or sorts at a time. That needs about three times as much."""
        return max(1024, self.thread_memory // 8)

    @property
    def largest_group(self) -> int:
        """How many bytes of one key's rows a task can hold and sort, where it cannot work on them in slices."""
        return max(DEFAULT_PART_SIZE, self.thread_memory // 3)

    def table_shards(self, table_bytes: int) -> int:
        """Give the number of shards for a look-up table that does not stay in memory."""
        return power_of_two(table_bytes / max(1024, self.thread_memory // 4))

    @property
    def largest_table_shard(self) -> int:
        """The most of a look-up table that one task holds. Only a key with very many rows makes a shard larger."""
        return max(2048, self.thread_memory // 3)

    def exchange_allowance(self, tasks: int) -> int:
        """Give the bytes that one of so many tasks may leave in memory. Any worker may come to hold them all."""
        return self.process_memory // 8 // max(1, tasks)

    def scan_tasks(self, estimated_bytes: int) -> int:
        """Give the number of tasks for a pass that accumulates. They are few and long, to leave less to merge."""
        return self._tasks(estimated_bytes, min(SCAN_BYTES, 8 * self.thread_memory), 1)

    def short_tasks(self, estimated_bytes: int) -> int:
        """Give the number of tasks for a pass that keeps nothing between partitions.

        Beyond the fewest, there are as many as leave each half a partition of the efficient size.
        """
        fewest, most = TASKS_PER_THREAD
        halves_per_thread = 2 * estimated_bytes // self._efficient_size // self.threads
        return self._tasks(estimated_bytes, TASK_BYTES, max(fewest, min(most, halves_per_thread)))

    def _tasks(self, estimated_bytes: int, most_each: int, per_thread: int) -> int:
        """Give enough tasks that none has more than `most_each` bytes, in at least `per_thread` whole rounds."""
        return self.threads * max(per_thread, -(-estimated_bytes // max(1, most_each * self.threads)))
