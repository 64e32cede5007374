"""The loader's tensors, and the example model."""

import math
import os
import re
import sys
import threading
import time
from pathlib import Path

import pytest

import gpu_etl as ge
from tests.test_batches import ROWS, order, write_output
from tests.test_docs import examples
from tests.test_install import ROOT, call

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("here")]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_each_pass_is_the_next_epoch(prefetch):
    import torch

    from gpu_etl.torch import Loader

    write_output()
    loader = Loader("out", 100, shuffle=True, prefetch=prefetch)
    first, second = order(loader), order(loader)
    loader.set_epoch(0)
    assert (order(loader) == first != second, sorted(second), len(loader)) == (True, list(range(ROWS)), 11)
    batch = next(iter(loader))
    assert (batch.sparse.dtype, batch.lists["seen"][1].shape, batch.vectors["v"].dtype) == (
        torch.int64,
        (101,),
        torch.float32,
    )
    while any(
        thread.name == "gpu-etl-loader" for thread in threading.enumerate()
    ):  # a loop that is left ends its thread
        time.sleep(0.01)
    Path("out/part-00003.parquet").unlink()
    with pytest.raises(ge.DataError, match="has changed or gone"):
        order(loader)


def test_ranks_come_from_the_process_group(monkeypatch):
    import torch

    from gpu_etl.torch import Loader

    write_output()
    early, alone = Loader("out", 100), Loader("out", 100, world_size=1)
    with pytest.raises(ge.WorkflowError, match="Give `rank`"):
        iter(Loader("out", 100, world_size=2))
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert order(Loader("out", 100)) == order(early) == list(range(500, 1000))
    assert (len(early), order(alone)) == (5, list(range(ROWS)))


def test_a_look_at_one_ranks_batches_leaves_the_ranks_in_step():
    from gpu_etl.torch import Loader

    write_output()
    ranks = [Loader("out", 100, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    next(iter(ranks[0]))
    first = order(ranks[0])
    assert len({*first, *order(ranks[1])}) == 1000
    for loader in ranks:
        loader.set_epoch(1)
    assert order(ranks[0]) != first
    assert len({*order(ranks[0]), *order(ranks[1])}) == 1000


def test_device_0_is_the_first_accelerator(monkeypatch):
    import torch

    from gpu_etl.torch import Loader

    write_output()
    asked = []
    monkeypatch.setattr(torch, "device", asked.append)
    Loader("out", 100, device=0)
    Loader("out", 100)
    assert asked == [0, "cpu"]


@pytest.mark.parametrize("rows", ["generated", "real"])
def test_the_example_trains_under_two_ranges_from_one_output(here, rows):
    workflow = (ROOT / "examples/pytorch.yaml").read_text()
    if rows == "generated":
        call(sys.executable, ROOT / "benchmarks/make_data.py", "data", 2000, "--kinds", "tsv")
    elif samples := os.environ.get("GPU_ETL_SAMPLES"):
        workflow = workflow.replace("data/tsv/day_*.tsv", f"{samples}/criteo/kaggle_train_1k.tsv")
    else:
        pytest.skip("GPU_ETL_SAMPLES is not set")
    (here / "job.yaml").write_text(workflow)
    sizes = ge.submit("job.yaml")["outputs"]["train"]["table_sizes"].values()
    for most in (50, 10**6):
        printed = call(sys.executable, ROOT / "examples/train_dlrm.py", "out-pytorch", "--max-ind-range", most)
        losses = list(map(float, re.findall(r"train loss ([^,]+)", printed)))
        assert math.inf > losses[0] > losses[1] > losses[2] > 0
        assert printed.startswith(f"{sum(min(size, most) for size in sizes):,} rows")


def test_the_manuals_example_runs(here):
    call(sys.executable, ROOT / "benchmarks/make_data.py", "data", 2000, "--kinds", "tsv")
    (here / "job.yaml").write_text((ROOT / "examples/pytorch.yaml").read_text())
    ge.submit("job.yaml")
    [(_, plain), (_, for_torchrec)] = examples(ROOT / "docs/loader.md")
    names = {}
    exec(plain, names)
    assert names["batch"].sparse.shape[1] == 26
    exec(for_torchrec, names)
    assert len(names["batch"].sparse_features.keys()) == 26


def test_torchrec_gets_its_own_batch_with_ids_and_lists_together():
    from torchrec.datasets.utils import Batch

    from gpu_etl.torch import Loader

    write_output()
    with pytest.raises(ge.WorkflowError, match="lists only of ids, and column seen"):
        Loader("out", 4, format="torchrec")
    batch = next(iter(Loader("out", 4, format="torchrec", lists=["seen"])))
    ids = batch.sparse_features
    assert (type(batch), ids.keys(), batch.labels.tolist()) == (Batch, ["id", "seen"], [0, 1, 0, 1])
    assert (ids["id"].values().tolist(), ids["id"].lengths().tolist()) == ([3, 4, 5, 6], [1] * 4)
    assert [row.tolist() for row in ids["seen"].to_dense()] == [[], [1], [2, 2], []]
    assert batch.dense_features.tolist() == [[n, n, 0.5] for n in range(4)]

    weighted = next(iter(Loader("out", 4, format="torchrec", lists=[], weights=["x"]))).to("cpu")
    assert isinstance(weighted, Batch)
    assert (weighted.weights.tolist(), weighted.dense_features.shape) == ([0, 1, 2, 3], (4, 2))


def test_torchrecs_dlrm_trains_on_weighted_rows(here):
    workflow = (ROOT / "examples/pytorch.yaml").read_text()
    if samples := os.environ.get("GPU_ETL_SAMPLES"):
        workflow = workflow.replace("data/tsv/day_*.tsv", f"{samples}/criteo/kaggle_train_1k.tsv")
    else:
        call(sys.executable, ROOT / "benchmarks/make_data.py", "data", 2000, "--kinds", "tsv")
    sampling = "prepare: [sample: {fraction: 0.5, where: label == 0, weight: w}]\nfeatures:\n  - columns: [w]"
    (here / "job.yaml").write_text(workflow.replace("features:", sampling))
    ge.submit("job.yaml")
    printed = call(sys.executable, ROOT / "examples/train_torchrec.py", "out-pytorch", "--batch-size", 32)
    losses = list(map(float, re.findall(r"train loss ([^,]+)", printed)))
    assert math.inf > losses[0] > losses[1] > losses[2] > 0
