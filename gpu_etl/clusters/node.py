"""`gpu-etl cluster`: this machine's part of a cluster, kept up until a signal or the loss of its scheduler."""

import asyncio
import ipaddress
import logging
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from dask.system import CPU_COUNT

from gpu_etl.clusters import local_workers, preflight, tls
from gpu_etl.clusters.engine_choice import HERE, choose, wanted_engine
from gpu_etl.clusters.options import ClusterOptions
from gpu_etl.clusters.resources import below_dask_thresholds, threads_within
from gpu_etl.core.errors import ClusterError, WorkflowError
from gpu_etl.core.reporting import notify, warn
from gpu_etl.engines.gpu.hardware import Card

LOOPBACK = "127.0.0.1"
JOIN_SECONDS = 60
LOST_WORKERS = 10  # that one task, such as a detached job's driver, outlives. Dask's 3 is few under pre-emption


@dataclass(frozen=True)
class Node:
    """The flags of `gpu-etl cluster`: what to start on this machine."""

    options: ClusterOptions  # with `scheduler`, it joins that one
    host: str | None = None
    port: int = 8786
    has_workers: bool = True
    threads: int | None = None
    http_address: str | None = None
    name: str | None = None
    preload: Sequence[str] = ()


def serve(node: Node, ready: Callable[[dict[str, Any]], None]) -> None:
    """Run a scheduler, workers or both until a signal stops them. `ready` gets their description once they are up."""
    security = tls.security_of(node.options)
    address = node.options.scheduler and tls.scheduler_address(node.options.scheduler, security)
    if address and not node.has_workers:
        raise WorkflowError("With --scheduler and --workers 0 there is nothing to start.")
    # Workers that join another machine must be reachable from it, and Dask picks the interface that leads there.
    joins_another_machine = address and not _is_loopback(urlsplit(address).hostname or "")
    host = node.host or (None if joins_another_machine else LOOPBACK)
    is_private = host and _is_loopback(host)
    has_tls = address.startswith("tls:") if address else security
    if not is_private and not has_tls:
        warn(
            f"The cluster listens on {host or 'the network'} without TLS, so anyone who can reach it can run code "
            "here. Give --tls-ca-file, --tls-cert and --tls-key, or let only trusted machines reach it."
        )
    cards = _choose_cards(node.options) if node.has_workers else ()
    if address:
        preflight.reach(address, security, node.options.timeout or JOIN_SECONDS, "worker")
    asyncio.run(_serve(node, address, host, security, cards, ready))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _choose_cards(options: ClusterOptions) -> Sequence[Card]:
    """Choose the cards to start workers on. None means CPU workers."""
    wanted = wanted_engine(options.engine)
    if wanted == "cpu":
        return ()
    verdict = local_workers.tried_for_workers(options)
    if reason := choose(wanted, {HERE: verdict}).reason:
        notify(f"Starting CPU workers: {reason}. `gpu-etl doctor` says more.")
    return verdict.cards[: options.workers]


async def _serve(
    node: Node,
    address: str | None,
    host: str | None,
    security: Any,
    cards: Sequence[Card],
    ready: Callable[[dict[str, Any]], None],
) -> None:
    """Start the workers, and a scheduler if there is no `address` to join. Wait until they end or are stopped."""
    from distributed import Scheduler

    task = asyncio.current_task()
    loop = asyncio.get_running_loop()
    servers = []
    assert task is not None
    http = node.http_address or f"{LOOPBACK}:0"

    def stop(number: int, frame: object) -> None:
        if number == signal.SIGINT or not task.cancelling():  # a repeated SIGTERM must not cut the closing short
            loop.call_soon_threadsafe(task.cancel)

    with suppress(asyncio.CancelledError):
        async with AsyncExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.signal(number, stop)
                stack.callback(signal.signal, number, handler)
            if address is None:
                protocol = "tls" if security else "tcp"
                scheduler = Scheduler(
                    host=host,
                    port=node.port,
                    protocol=protocol,
                    allowed_failures=LOST_WORKERS,
                    security=security,
                    dashboard_address=http,
                    dashboard=bool(node.http_address),
                )
                try:
                    servers.append(await stack.enter_async_context(scheduler))
                except (OSError, RuntimeError) as error:
                    cause = error.__cause__ or error
                    raise ClusterError(f"The scheduler cannot listen on {host}:{node.port} ({cause}).") from None
                address = scheduler.address
                http = f"{LOOPBACK}:0"  # the scheduler has taken the given one
            nannies = _make_nannies(node, address, host, security, cards, http) if node.has_workers else []
            stack.push_async_callback(lambda: asyncio.gather(*(nanny.close() for nanny in nannies)))
            try:
                await asyncio.gather(*nannies)
            except (OSError, RuntimeError) as error:
                raise ClusterError(
                    f"The workers could not start and join {address}: {error.__cause__ or error}"
                ) from None
            threads = sum(nanny.nthreads for nanny in nannies)
            ready(
                {"scheduler": address, "workers": len(nannies), "threads": threads, "engine": "gpu" if cards else "cpu"}
            )
            await asyncio.gather(*(server.finished() for server in servers or nannies))
            raise ClusterError(f"The scheduler at {address} has gone, or has sent these workers away.")


def _make_nannies(
    node: Node, address: str, host: str | None, security: Any, cards: Sequence[Card], http: str
) -> list[Any]:
    """Make the nannies of this machine's workers: one for each card, or else those for the CPU.

    A CPU worker's threads share its look-up tables, so by default there is one, with a thread for each core.
    """
    from distributed import Nanny

    options = node.options
    count = len(cards) or options.workers or 1
    if count > 1 and not http.endswith(":0"):
        warn(f"Only one of the workers can answer at {http}.")
    shared = {
        "host": host,
        "security": security,
        "memory_limit": local_workers.worker_memory(options, count, cards),
        "local_directory": options.local_directory,
        "dashboard": False,
        "dashboard_address": http,
        "preload": list(node.preload),
        "death_timeout": options.timeout or JOIN_SECONDS,
        "silence_logs": logging.WARNING,
    }
    if not cards:
        memory = below_dask_thresholds(local_workers.worker_memory(options, count))
        threads = node.threads or threads_within(memory, CPU_COUNT // count)
        names = [node.name and (f"{node.name}-{n}" if count > 1 else node.name) for n in range(count)]
        return [Nanny(address, nthreads=threads, name=name, **shared) for name in names]
    from dask_cuda import CUDAWorker

    on_device = local_workers.device_arguments(options, cards)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(card.device for card in cards)  # its only way to be given cards
    with local_workers.numbering_cards_as_nvml():
        return CUDAWorker(address, name=node.name, **on_device, **shared).nannies
