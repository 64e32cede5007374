"""The checks that only make sense on a GPU: spilling, and speed."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl import ops
from gpu_etl.dataset import Dataset
from gpu_etl.engines import gpu_engine
from gpu_etl.runtime.clusters import cluster
from gpu_etl.workflow import Workflow

SPILL_LIMIT = 1_000_000
SPEED_ROWS = 4_000_000


def check_spilling(client: Any) -> str:
    """Store eight times the device's limit, in the shape of the exchange's parcels, and read it all back."""
    rows, count = SPILL_LIMIT // 8 // 2, 16
    parcels = client.map(_parcel, [n * rows for n in range(count)], rows=rows)
    total = sum(client.gather(client.map(_total, parcels)))
    kept = sum(client.run(_on_device, [parcel.key for parcel in parcels]).values())
    if total != sum(range(rows * count)):
        raise AssertionError("values changed on their way to the host and back")
    if kept > 2:
        raise AssertionError(f"{kept} of {count} results stayed on a device whose limit has room for 2")
    return f"{count - kept} of {count} results left the device, and came back whole"


def _parcel(start: int, rows: int) -> tuple[None, list[dict[int, Any]]]:
    return None, [{0: ({"value": gpu_engine().sequence(start, rows)}, {0: (0, rows)})}]


def _total(parcel: tuple[None, list[dict[int, Any]]]) -> int:
    return int(gpu_engine().exact_sums(parcel[1][0][0][0]["value"], "int64")[0])


def _on_device(keys: list[str], dask_worker: Any) -> int:
    return sum(key in dask_worker.data.device for key in keys)


def compare_speed(folder: Path) -> str:
    """Each engine's second run of one Criteo-shaped job, so that neither is timed while it compiles."""
    rng, data = np.random.default_rng(0), folder / "speed"
    data.mkdir()
    for day in range(8):
        ids = {f"C{n}": (rng.random(SPEED_ROWS // 8) ** 4 * 10 ** (1 + n % 6)).astype("int32") for n in range(1, 27)}
        counts = {f"I{n}": rng.integers(-2, 1000, SPEED_ROWS // 8, "int32") for n in range(1, 14)}
        pq.write_table(pa.table(ids | counts), data / f"day_{day}.parquet")
    scaled = ["I1..I13"] >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.Normalize(out_dtype="float32")
    workflow = Workflow((["C1..C26"] >> ops.Categorify(dtype="int32")) + scaled)
    seconds, digests = {}, {}
    for engine in ("cpu", "gpu"):
        with cluster(engine=engine):
            for _ in range(2):
                started = time.perf_counter()
                manifest = workflow.fit_transform(Dataset(data)).to_parquet(folder / "timed", overwrite=True)
                seconds[engine], digests[engine] = time.perf_counter() - started, manifest["order_digest"]
    if digests["cpu"] != digests["gpu"]:
        raise AssertionError(f"the engines' outputs differ: {digests}")
    return (
        f"{SPEED_ROWS:,} generated rows took {seconds['gpu']:.2f} s on the GPU and {seconds['cpu']:.2f} s on the CPU "
        f"({seconds['cpu'] / seconds['gpu']:.1f} times as fast), with the same output"
    )
