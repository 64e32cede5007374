"""Starting worker processes on this machine: Dask's for the CPU, and dask-cuda's with one for each card."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpu_etl.engines.gpu import trial
from gpu_etl.engines.gpu.hardware import Card
from gpu_etl.engines.gpu.survey import MODULES, Verdict, is_importable, survey
from gpu_etl.errors import ClusterError, WorkflowError
from gpu_etl.runtime.cluster_options import ClusterOptions
from gpu_etl.runtime.reporting import warn
from gpu_etl.runtime.resources import machine_memory, threads_within
from gpu_etl.sizes import format_size, in_bytes

POOL_SHARE, STORED_SHARE = 0.8, 0.7
TAKEN_WARNING = 10**9
CONTEXT_BYTES = 750_000_000  # left outside the pool, for the worker's CUDA context and loaded kernels
LEAST_POOL = 250_000_000


def worker_memory(options: ClusterOptions, workers: int) -> int:
    return in_bytes(options.memory_limit, machine_memory()) if options.memory_limit else machine_memory() // workers


def cpu_shape(options: ClusterOptions) -> tuple[int, int]:
    """The number of CPU workers and the memory of each: by default, one for each core that there is memory for."""
    from dask.system import CPU_COUNT

    cores = threads_within(machine_memory(), CPU_COUNT)
    if options.memory_limit:
        cores = max(1, min(CPU_COUNT, machine_memory() // worker_memory(options, 1)))
    workers = options.workers or cores
    return workers, worker_memory(options, workers)


def survey_for_workers(options: ClusterOptions) -> Verdict:
    """Without `devices`, cards that others are using are passed over: every worker gets the fullest card's pool."""
    verdict = survey(options.devices or (), modules=MODULES | {"dask_cuda": "dask-cuda"})
    if not options.devices:
        most = max((card.free for card in verdict.cards), default=0)
        busy = [card for card in verdict.cards if card.free < min(most, card.total) // 2]
        warn(*(f"{card} is passed over, with only {format_size(card.free)} free." for card in busy))
        verdict = replace(verdict, cards=tuple(card for card in verdict.cards if card not in busy))
    for card in verdict.cards[: options.workers]:
        if card.free < CONTEXT_BYTES + LEAST_POOL:
            fix = "stop what nvidia-smi shows to be using it, or choose other cards with `devices`"
            return verdict.failed(f"{card} has only {format_size(card.free)} free", fix)
    return verdict


def tried_for_workers(options: ClusterOptions) -> Verdict:
    """This process uses only NVML. A worker with a broken cuDF could hang the start, so a trial goes first."""
    if (verdict := survey_for_workers(options)).problem:
        return verdict
    _check_gpu_settings(options, verdict.cards)
    return trial.verdict_apart(verdict)


def _check_gpu_settings(options: ClusterOptions, cards: Sequence[Card]) -> None:
    check_protocol(options, gpu=True)
    total = min(card.total for card in cards)
    if (pool := in_bytes(options.rmm_pool_size or POOL_SHARE, total)) < LEAST_POOL:
        raise WorkflowError(
            f"rmm_pool_size is {format_size(pool)}, and a pool needs {format_size(LEAST_POOL)}. "
            "Give a fraction such as 0.8, or a size with its unit."
        )
    if options.device_memory_limit and options.enable_cudf_spill:
        warn("Under enable_cudf_spill, cuDF alone decides what leaves the device: device_memory_limit is ignored.")
    elif in_bytes(options.device_memory_limit or STORED_SHARE, total) > total:
        warn(f"device_memory_limit is more than the card's {format_size(total)}, so nothing will spill.")
    if (options.workers or 0) > len(cards):
        warn(f"workers is {options.workers}, but each needs a GPU of its own, so there will be {len(cards)}.")


def device_sizes(options: ClusterOptions, cards: Sequence[Card]) -> tuple[int, int]:
    """The pool and the spill limit, in bytes: dask-cuda would take a fraction of card 0, whichever a worker has."""
    total, free = min(card.total for card in cards), min(card.free for card in cards)
    wanted = in_bytes(options.rmm_pool_size or POOL_SHARE, total)
    pool = min(wanted, free - CONTEXT_BYTES)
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
    return pool // 256 * 256, limit


def cuda_arguments(options: ClusterOptions, cards: Sequence[Card]) -> dict[str, Any]:
    """Cards go by UUID, since CUDA and NVML may number them differently."""
    visible = {"CUDA_VISIBLE_DEVICES": [card.uuid for card in cards]}
    return visible | device_arguments(options, cards) | _shared_arguments(options, len(cards))


def device_arguments(options: ClusterOptions, cards: Sequence[Card]) -> dict[str, Any]:
    pool, limit = device_sizes(options, cards)
    return {
        "rmm_pool_size": pool,
        "rmm_maximum_pool_size": (min(card.free for card in cards) - CONTEXT_BYTES) // 256 * 256,
        "rmm_allocator_external_lib_list": ["cupy"],  # importing cuDF, as every worker does, sees to numba
        "device_memory_limit": limit,
        "enable_cudf_spill": bool(options.enable_cudf_spill),
        "pre_import": "dask_cudf",
    }


def start_gpu_workers(options: ClusterOptions, cards: Sequence[Card]) -> Any:
    from dask_cuda import LocalCUDACluster

    started = LocalCUDACluster(**cuda_arguments(options, cards))
    # A worker whose set-up fails, as when its pool cannot be allocated, just goes away.
    if failed := len(cards) - len(started.scheduler.workers):
        started.close()
        raise ClusterError(f"{failed} of {len(cards)} failed in their set-up, and logged why")
    return started


def start_cpu_workers(options: ClusterOptions, workers: int) -> Any:
    from distributed import LocalCluster

    protocol = "tcp" if options.protocol == "ucx" else options.protocol  # UCX is there to move device memory
    return LocalCluster(**_shared_arguments(options, workers) | {"protocol": protocol})


def check_protocol(options: ClusterOptions, gpu: bool) -> None:
    """A worker that lacks its protocol's package would fail to start, and say nothing."""
    if options.protocol == "tls" and not is_importable("cryptography"):
        raise ClusterError("protocol tls makes its own certificates, which takes: pip install cryptography")
    if options.protocol == "ucx" and gpu and not is_importable("distributed_ucxx"):
        raise WorkflowError("protocol ucx takes distributed-ucxx-cu12, or -cu13 for CUDA 13. Install it, or use tcp.")


def _shared_arguments(options: ClusterOptions, workers: int) -> dict[str, Any]:
    return {
        "n_workers": workers,
        "threads_per_worker": 1,
        "memory_limit": worker_memory(options, workers),
        "local_directory": options.local_directory,
        "protocol": options.protocol or "tcp",
        "security": options.protocol == "tls" or None,  # temporary certificates
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
    }
