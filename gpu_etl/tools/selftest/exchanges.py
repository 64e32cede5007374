"""Whole passes whose rows go through an exchange or a split, on the GPU engine against the CPU's."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from gpu_etl import ops
from gpu_etl.api.dataset import Dataset
from gpu_etl.api.workflow import Workflow
from gpu_etl.clusters.cluster import cluster
from gpu_etl.tools.selftest.checks import Check, require
from gpu_etl.tools.selftest.jobs import generated

PARTITION_BYTES = 60_000


def _split(data: Dataset, **options: Any) -> Any:
    known_times = Workflow((["when"] >> ops.Dropna()) + "id" + "src").transform(data).to_arrow()
    parts = Dataset(known_times, part_size=PARTITION_BYTES // 4).split(**options)
    return [part.to_arrow() for part in parts.values()]


def _shuffle(data: Dataset) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return data.to_parquet(f"{folder}/out", shuffle="full", seed=3)["order_digest"]


def _apply(graph: Any, data: Dataset) -> Any:
    return Workflow(graph).fit_transform(data).to_arrow()


def _prepare(data: Dataset) -> Any:
    """Take the rows through every step, and then give them features from their past."""
    rows = (
        data.filter("id is not None and when is not None").drop_duplicates(["id", "when"]).k_core({"id": 2, "src": 2})
    )
    latest = Workflow(["src", "when"] + (["n"] >> ops.Rename(name="latest"))).transform(data)
    rows = rows.join(latest, "src", time="when").explode("items", position="position").sample(0.5, weight="weight")
    rows = rows.negatives("id", "src", 2, label="label", by="popularity", copy=["when"])
    rates = ["label", "tiny"] >> ops.Rolling("src", "when", ["300d", "all"], ["count", "mean", "max"])
    return _apply(rates + (["dst"] >> ops.History("id", "when", 3, ties="order")) + "latest" + "position", rows)


def _passes() -> dict[str, Callable[[Dataset], Any]]:
    lags = ["n"] >> ops.DifferenceLag(["src", "dst"], (1, -1), sort_cols="when")
    sessions = ["id"] >> ops.Sessionize("src", "when", "30d")
    group_statistics = [["src", "dst"]] >> ops.JoinGroupby(["tiny"], ("count", "mean", "std", "min"))
    return {
        "a split by key": partial(_split, fractions={"train": 0.7, "test": 0.3}, key="id"),
        "a split by time": partial(_split, column="when", boundaries={"test": "2010-01-01"}),
        "a split by last rows": partial(_split, key="src", column="when", last={"valid": 2, "test": 1}),
        "the full shuffle": _shuffle,
        "windows": partial(_apply, lags + sessions),
        "steps and features over time": _prepare,
        "statistics by key": partial(_apply, group_statistics + (["id"] >> ops.TargetEncoding("n"))),
    }


def checks() -> list[Check]:
    """List a check for each kind of pass."""
    return [Check("gpu", name, partial(check_pass, name)) for name in _passes()]


def check_pass(name: str) -> None:
    """Run one pass over a few partitions with each engine, and compare what they give."""
    results = []
    for engine in "cpu", "gpu":
        with cluster(engine=engine, processes=False):
            results.append(_passes()[name](Dataset(generated(), part_size=PARTITION_BYTES)))
    require(results[0] == results[1], "the GPU's rows differ from the CPU's")
