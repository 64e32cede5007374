"""Starting worker processes on this machine: Dask's for the CPU, and dask-cuda's with one for each card."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.clusters.resources import machine_memory, threads_within
from gpu_etl.core.errors import ClusterError, WorkflowError
from gpu_etl.core.reporting import warn
from gpu_etl.core.sizes import format_size, in_bytes
from gpu_etl.engines.gpu import trial
from gpu_etl.engines.gpu.hardware import Card
from gpu_etl.engines.gpu.survey import MODULES, Verdict, is_importable, survey

POOL_SHARE = 0.8  # of a card, for the RMM pool
STORED_SHARE = 0.7  # of a card, for results before they spill
TAKEN_WARNING = 10**9  # the bytes of a card that others may use without a warning
# What is left outside the pool, for the worker's CUDA context and loaded kernels. Those grow with the card.
CONTEXT_BYTES = 750_000_000
CONTEXT_SHARE = 0.02
LEAST_POOL = 250_000_000


class CpuShape(NamedTuple):
    workers: int
    memory: int  # of each


class DeviceSizes(NamedTuple):
    pool: int  # the RMM pool's first size
    spill_limit: int


def worker_memory(options: ClusterOptions, workers: int, cards: Sequence[Card] = ()) -> int:
    """Give each worker's host memory: by default, an equal share of what these cards do not take for themselves."""
    whole = machine_memory()
    if options.memory_limit:
        return in_bytes(options.memory_limit, whole)
    taken = sum(card.total for card in cards if card.shares_host_memory)
    return max(whole - taken, whole // 2) // workers


def cpu_shape(options: ClusterOptions) -> CpuShape:
    """Choose the CPU workers and their memory: by default, one for each core that there is memory for."""
    from dask.system import CPU_COUNT

    cores = threads_within(machine_memory(), CPU_COUNT)
    if options.memory_limit:
        cores = max(1, min(CPU_COUNT, machine_memory() // worker_memory(options, 1)))
    workers = options.workers or cores
    return CpuShape(workers, worker_memory(options, workers))


def survey_for_workers(options: ClusterOptions) -> Verdict:
    """Find the cards that workers could use, without touching CUDA.

    Without `devices`, cards that others are using are passed over: every worker gets the fullest card's pool.
    """
    verdict = survey(options.devices or (), modules=MODULES | {"dask_cuda": "dask-cuda"})
    if not options.devices:
        most = max((card.free for card in verdict.cards), default=0)
        busy = [card for card in verdict.cards if card.free < min(most, card.total) // 2]
        warn(*(f"{card} is passed over, with only {format_size(card.free)} free." for card in busy))
        verdict = replace(verdict, cards=tuple(card for card in verdict.cards if card not in busy))
    for card in verdict.cards[: options.workers]:
        if _largest_pool([card]) < LEAST_POOL:
            fix = "stop what nvidia-smi shows to be using it, or choose other cards with `devices`"
            return verdict.failed(f"{card} has only {format_size(card.free)} free", fix)
    return verdict


def tried_for_workers(options: ClusterOptions) -> Verdict:
    """Find the cards for workers, and try the engine on them in another process.

    This process uses only NVML. A worker with a broken install could hang the start, so the trial goes first.
    """
    verdict = survey_for_workers(options)
    if verdict.problem:
        return verdict
    _check_gpu_settings(options, verdict.cards)
    return trial.verdict_apart(verdict)


def _check_gpu_settings(options: ClusterOptions, cards: Sequence[Card]) -> None:
    """Refuse settings that cannot work on these cards, and warn of those that will have no effect."""
    check_protocol(options, gpu=True)
    total = min(card.total for card in cards)
    pool = in_bytes(options.rmm_pool_size or POOL_SHARE, total)
    if pool < LEAST_POOL:
        raise WorkflowError(
            f"rmm_pool_size is {format_size(pool)}, and a pool needs {format_size(LEAST_POOL)}. "
            "Give a fraction such as 0.8, or a size with its unit."
        )
    if options.device_memory_limit and any(card.shares_host_memory for card in cards):
        warn("The GPU shares the host's memory, so results spill straight to disk: device_memory_limit is ignored.")
    elif in_bytes(options.device_memory_limit or STORED_SHARE, total) > total:
        warn(f"device_memory_limit is more than the card's {format_size(total)}, so nothing will spill.")
    if (options.workers or 0) > len(cards):
        warn(f"workers is {options.workers}, but each needs a GPU of its own, so there will be {len(cards)}.")


def _largest_pool(cards: Sequence[Card]) -> int:
    """Give the largest pool that each of these cards has room for, beside a CUDA context."""
    return min(card.free - max(CONTEXT_BYTES, int(card.total * CONTEXT_SHARE)) for card in cards)


def device_sizes(options: ClusterOptions, cards: Sequence[Card]) -> DeviceSizes:
    """Give the sizes in bytes, since dask-cuda would take a fraction of card 0, whichever card a worker has."""
    total = min(card.total for card in cards)
    wanted = in_bytes(options.rmm_pool_size or POOL_SHARE, total)
    pool = min(wanted, _largest_pool(cards))
    limit = in_bytes(options.device_memory_limit or STORED_SHARE, total)
    if pool < wanted:
        limit = min(limit, int(pool * STORED_SHARE / POOL_SHARE))
    crowded = [card for card in cards if card.total - card.free > TAKEN_WARNING]
    for card in crowded:
        warn(
            f"{format_size(card.total - card.free)} of {card} is already taken. Each RMM pool gets {format_size(pool)}."
        )
    if pool < wanted and options.rmm_pool_size and not crowded:
        warn(f"rmm_pool_size is more than the card can give. Each RMM pool gets {format_size(pool)}.")
    return DeviceSizes(pool // 256 * 256, limit)  # RMM takes only multiples of 256


def cuda_arguments(options: ClusterOptions, cards: Sequence[Card]) -> dict[str, Any]:
    """Give LocalCUDACluster's arguments, which hold only inside `numbering_cards_as_nvml`."""
    visible = {"CUDA_VISIBLE_DEVICES": [card.device for card in cards]}
    return visible | device_arguments(options, cards) | _shared_arguments(options, len(cards), cards)


@contextmanager
def numbering_cards_as_nvml() -> Iterator[None]:
    """Have CUDA number the cards as NVML does, in the workers that are made inside, and in those that replace them.

    UUIDs would need no such care, but dask-cuda fails on them where NVML knows no CPU affinity, as on WSL2.
    """
    import dask

    variable = "CUDA_DEVICE_ORDER"
    order = "PCI_BUS_ID"
    own = os.environ.pop(variable, None)  # Dask would prefer this process's value to its configuration
    try:
        environment = {**dask.config.get("distributed.nanny.environ", {}), variable: order}
        with dask.config.set({"distributed.nanny.environ": environment}):
            yield
    finally:
        if own is not None:
            os.environ[variable] = own


def device_arguments(options: ClusterOptions, cards: Sequence[Card]) -> dict[str, Any]:
    """Give dask-cuda's arguments for device memory."""
    pool, limit = device_sizes(options, cards)
    return {
        "rmm_pool_size": pool,
        "rmm_maximum_pool_size": _largest_pool(cards) // 256 * 256,
        "rmm_allocator_external_lib_list": ["cupy"],
        # dask-cuda refuses a limit for a GPU that has no memory of its own.
        "device_memory_limit": None if any(card.shares_host_memory for card in cards) else limit,
    }


def start_gpu_workers(options: ClusterOptions, cards: Sequence[Card]) -> Any:
    """Start a LocalCUDACluster with one worker on each card."""
    from dask_cuda import LocalCUDACluster

    with numbering_cards_as_nvml():
        started = LocalCUDACluster(**cuda_arguments(options, cards))
    # A worker whose set-up fails, as when its pool cannot be allocated, just goes away.
    failed = len(cards) - len(started.scheduler.workers)
    if failed:
        started.close()
        raise ClusterError(f"{failed} of {len(cards)} failed in their set-up, and logged why")
    return started


def start_cpu_workers(options: ClusterOptions, workers: int) -> Any:
    """Start a LocalCluster of so many worker processes."""
    from distributed import LocalCluster

    protocol = "tcp" if options.protocol == "ucx" else options.protocol  # UCX is there to move device memory
    return LocalCluster(**_shared_arguments(options, workers) | {"protocol": protocol})


def check_protocol(options: ClusterOptions, gpu: bool) -> None:
    """Raise if the protocol's package is missing. A worker without it would fail to start, and say nothing."""
    if options.protocol == "tls" and not is_importable("cryptography"):
        raise ClusterError("protocol tls makes its own certificates, which takes: pip install cryptography")
    if options.protocol == "ucx" and gpu and not is_importable("distributed_ucxx"):
        raise WorkflowError("protocol ucx takes distributed-ucxx-cu12, or -cu13 for CUDA 13. Install it, or use tcp.")


def _shared_arguments(options: ClusterOptions, workers: int, cards: Sequence[Card] = ()) -> dict[str, Any]:
    """Give the arguments that LocalCluster and LocalCUDACluster have in common."""
    return {
        "n_workers": workers,
        "threads_per_worker": 1,
        "memory_limit": worker_memory(options, workers, cards),
        "local_directory": options.local_directory,
        "protocol": options.protocol or "tcp",
        "security": options.protocol == "tls" or None,  # temporary certificates
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
    }
