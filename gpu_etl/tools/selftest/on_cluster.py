"""Checks on a real LocalCUDACluster: its RMM pool, spilling to the host and to disk, and running out of memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl import ops
from gpu_etl.api.dataset import Dataset
from gpu_etl.api.workflow import Workflow
from gpu_etl.clusters.cluster import cluster
from gpu_etl.core.reporting import collected_warnings
from gpu_etl.core.sizes import format_size
from gpu_etl.engines import gpu_engine
from gpu_etl.tools.selftest import jobs
from gpu_etl.tools.selftest.checks import Check, Measured, require
from gpu_etl.tools.selftest.samples import sample

SPILL_LIMIT = 1_000_000
RESULTS = 16
RESULT_ROWS = 10_000  # a result is a little over half of SPILL_LIMIT

# Tasks return their frames inside tuples and lists, where dask-cuda must find them.
TaskResult = tuple[list[dict[str, Any]]]

# With the pool full but for this room, a partition of these rows cannot be counted in one piece.
ROOM_BYTES = 32_000_000
CROWDED_ROWS = 4_000_000


def checks(folder: Path) -> list[Check]:
    return [
        Check("gpu", "RMM pool", partial(check_pool, folder / "pool")),
        Check("gpu", "spilling", check_spilling),
        Check("gpu", "exhausting the pool", partial(check_exhaustion, folder / "exhaustion")),
    ]


def check_pool(folder: Path) -> Measured:
    """Run the stored jobs on every card, with a limit so low that their results spill."""
    with cluster(engine="gpu", device_memory_limit=SPILL_LIMIT) as running:
        pools = list(running.client.run(_pool_bytes).values())
        require(all(pools), "a worker has no RMM pool")
        for number, case in enumerate(jobs.cases()):
            jobs.check_case(case, folder / str(number))
    return Measured(f"the stored jobs ran on pools of {', '.join(map(format_size, pools))}", {"pool_bytes": pools})


def _pool_bytes() -> int:
    engine: Any = gpu_engine()
    return engine.pool_bytes()


def check_spilling() -> Measured:
    """Store far more than the device's limit, push what reached the host on to disk, and read it all back."""
    with cluster(engine="gpu", workers=1, device_memory_limit=SPILL_LIMIT) as running:
        client = running.client
        results = client.map(_task_result, range(RESULTS))
        client.gather(client.map(len, results))
        [counts] = client.run(_spill_to_disk, [result.key for result in results]).values()
        intact = client.gather(client.map(_is_intact, results, range(RESULTS)))
    require(counts["left the device"] >= RESULTS - 2, f"too few of {RESULTS} results left the device: {counts}")
    require(counts["on disk"] == counts["left the device"], f"results did not reach the disk: {counts}")
    require(all(intact), "values changed on their way to disk and back")
    return Measured(f"{counts['on disk']} of {RESULTS} results went to the host and to disk, and came back whole")


def _host_frame(number: int) -> dict[str, pa.Array]:
    """Give what the task of this number must return, as Arrow arrays."""
    kinds = "float32", "short strings", "lists of numbers", "lists of strings"
    return {kind: sample(kind, RESULT_ROWS)[number:] for kind in kinds}


def _task_result(number: int) -> TaskResult:
    """Make a frame on the device, nested as the results of real tasks are."""
    return ([{name: gpu_engine().from_arrow(array) for name, array in _host_frame(number).items()}],)


def _is_intact(result: TaskResult, number: int) -> bool:
    """Tell whether a task's result still has the values that it was made from."""
    [[frame]] = result
    return {name: gpu_engine().to_arrow(column) for name, column in frame.items()} == _host_frame(number)


def _spill_to_disk(keys: list[str], dask_worker: Any) -> dict[str, int]:
    """Do what a worker does when its host memory is nearly full."""
    store = dask_worker.data
    if not hasattr(store, "device"):  # the GPU shares the host's memory, and Dask's own store is in use
        while store.fast:
            store.evict()
        return dict.fromkeys(["left the device", "on disk"], sum(key in store.slow for key in keys))
    left = sum(key not in store.device for key in keys)
    for _ in range(len(store.host)):
        store.evict()
    return {"left the device": left, "on disk": sum(key in store.disk for key in keys)}


def check_exhaustion(folder: Path) -> Measured:
    """Fill the pool until RMM refuses, and run a job in the little room that is left."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    table = pa.table({"id": rng.integers(1000, size=CROWDED_ROWS), "x": rng.random(CROWDED_ROWS)})
    pq.write_table(table, folder / "data", row_group_size=CROWDED_ROWS)
    workflow = Workflow((["id"] >> ops.Categorify()) + (["x"] >> ops.Normalize()))

    def order_digest() -> str:
        dataset = Dataset(folder / "data", part_size="1GB")
        return workflow.fit_transform(dataset).to_parquet(folder / "out", overwrite=True)["order_digest"]

    with cluster(engine="cpu"):
        expected = order_digest()
    with cluster(engine="gpu", workers=1) as running:
        require(order_digest() == expected, "with room to spare, the output is not the CPU's")
        with _pool_filled(running.client) as filled, collected_warnings() as warnings:
            require(order_digest() == expected, "with the pool full, the output is not the CPU's")
    require(any("did not fit in GPU memory" in warning for warning in warnings), "the job never ran out of memory")
    return Measured(f"with {format_size(filled)} taken, the job went through in pieces and gave the CPU's output")


@contextmanager
def _pool_filled(client: Any) -> Iterator[int]:
    """Keep the workers' pools full but for ROOM_BYTES during the block, and give the bytes that this takes."""
    try:
        yield sum(client.run(_fill_pool, ROOM_BYTES).values())
    finally:
        client.run(_empty_pool)


def _fill_pool(room_bytes: int, dask_worker: Any) -> int:
    """Take all the device memory that there is, but for one block of this size. Returns how much was taken."""
    gc.collect()  # what the job before has left would otherwise come free later, and add to the room
    arrays = gpu_engine().arrays
    room = arrays.empty(room_bytes, "uint8")
    dask_worker.ballast = []
    size = 2**30
    while size > room_bytes // 64:
        with suppress(MemoryError):
            while True:
                dask_worker.ballast.append(arrays.empty(size, "uint8"))
        size //= 4
    del room
    return sum(map(len, dask_worker.ballast))


def _empty_pool(dask_worker: Any) -> None:
    dask_worker.ballast = []
