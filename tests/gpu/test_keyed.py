"""Keyed work runs on the device, and survives a failure to allocate at any step. These run on the stand-in."""

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import cluster as clusters
from gpu_etl.core.reporting import Reporter, collected_warnings, reporting_to
from gpu_etl.engines.cpu.engine import CpuEngine
from gpu_etl.engines.keyed import sums
from gpu_etl.execution.nodes import ranges
from gpu_etl.execution.prepare import held_as_of

TABLE = pa.table(
    {
        "user": ["b", "a", "b", "b", "a", "b"],
        "shop": [1, 1, 1, 2, 1, 1],
        "ts": [5, 0, 1, 70, 90, 2],
        "price": [1.0, 2.0, 4.0, 8.0, None, 32.0],
    }
)


def applying(graph):
    return lambda data: ge.Workflow(graph).fit_transform(data).to_arrow().columns[-1].to_pylist()


def held_out(**options):
    return lambda data: data.split(**options)["test"].to_arrow()["ts"].to_pylist()


WORK = {
    "Groupby": (applying(["price"] >> ops.Groupby(["user", "shop"], "ts", "list")), [[2, None], [4, 32, 1], [8]]),
    "a mean": (applying(["price"] >> ops.Groupby("user", aggs="mean")), [2, 11.25]),
    "DifferenceLag": (applying(["price"] >> ops.DifferenceLag("user", sort_cols="ts")), [-31, None, None, 7, None, 28]),
    "Rolling": (applying(["price"] >> ops.Rolling("user", "ts", 4, "sum")), [36, 0, 0, 0, 0, 4]),
    "History": (applying(["shop"] >> ops.History("user", "ts", 1, where="price > 1")), [[1], [], [], [1], [1], [1]]),
    "a join as of a time": (
        lambda data: data.join({"user": ["b"], "ts": [5], "v": [9]}, "user", time="ts").to_arrow()["v"].to_pylist(),
        [9, None, None, 9, None, None],
    ),
    "Sessionize": (applying(["ts"] >> ops.Sessionize("user", "ts", 60)), [2, 0, 2, 3, 1, 2]),
    "JoinGroupby": (applying([["user", "shop"]] >> ops.JoinGroupby("price", "sum")), [37, 2, 37, 8, 2, 37]),
    "TargetEncoding": (
        applying(["user"] >> ops.TargetEncoding("ts", kfold=1, p_smooth=0)),
        [19.5, 45, 19.5, 19.5, 45, 19.5],
    ),
    "Filter": (applying(["ts"] >> ops.Filter("user == 'b' and price // 3 >= 1")), [1, 70, 2]),
    "Expression": (applying(["ts"] >> ops.Expression("ts % 7 + shop")), [6, 1, 2, 2, 7, 3]),
    "a split by time": (held_out(column="ts", boundaries={"test": 5}), [5, 70, 90]),
    "a split by last rows": (held_out(key="user", column="ts", last={"test": 1}), [70, 90]),
}


class Silent(Reporter):
    def warn(self, message):
        pass


def run(name):
    """Do some work on two partitions. Gives its result, what was logged, and its warnings."""
    with reporting_to(reporter := Silent()), collected_warnings() as warnings:
        result = WORK[name][0](ge.Dataset(TABLE, part_size=TABLE.nbytes // 2))
    return result, reporter.notified, warnings


@pytest.mark.parametrize("name", WORK)
def test_the_host_does_none_of_it(device, name, monkeypatch):
    for primitive in "reduce_segments", "joined_keys", "summer", "bucket_order", "choose", "random_words":
        monkeypatch.setattr(CpuEngine, primitive, None)
    result, notes, warnings = run(name)
    assert (result, [note for note in notes if "host" in note], list(warnings)) == (WORK[name][1], [], [])


def fail_at_every(stride, device, name):
    """Fail one allocation in each run, and count the runs that said so."""
    run(name)
    steps = range(1, device.allocations + 1, stride)
    noticed = 0
    for step in steps:
        device.reset()
        device.fail_at = {step}
        result, _, warnings = run(name)
        assert result == WORK[name][1], step
        noticed += any("GPU memory" in message for message in warnings)
    return noticed / len(steps)


@pytest.mark.rapids
@pytest.mark.parametrize("name", WORK)
def test_a_failure_at_any_one_step_changes_nothing(device, name, monkeypatch):
    monkeypatch.setattr(held_as_of, "BUDGET_DIVISOR", 2**62)  # so that the join's table is exchanged
    assert fail_at_every(37, device, name) >= 0.5


@pytest.mark.rapids
def test_nor_does_one_in_a_held_table(device):
    """The index is built in the pass that counts the matches. That gives no warnings, so fewer failures are noticed."""
    assert fail_at_every(13, device, "a join as of a time") > 0.25


@pytest.mark.rapids
@pytest.mark.parametrize("name", ["a mean", "DifferenceLag", "Sessionize", "Rolling"])
def test_nor_does_one_in_the_slices_of_a_hot_key(device, name, monkeypatch):
    monkeypatch.setattr(ranges, "HOT_RANGE", 0)
    assert fail_at_every(13, device, name) > 0.5


def test_a_summer_combines_its_batches_once_they_have_doubled(device, monkeypatch):
    monkeypatch.setattr("gpu_etl.engines.gpu.summing.MERGE_ROWS", 0)
    engine = clusters.current()._engine
    summer = engine.summer("int64", {sums.HIGHEST}, 1)
    for value in (4, 9, 6):
        summer.add(engine.from_arrow(pa.array([7])), [engine.from_arrow(pa.array([value]))], None)
    [rows] = summer.flush()
    amounts = dict(zip(*(engine.to_arrow(rows[name]).to_pylist() for name in ("slot", "amount")), strict=True))
    assert amounts == {sums.slot_of(0, sums.ROWS): 3, sums.slot_of(0, sums.COUNT): 3, sums.slot_of(0, sums.HIGHEST): 9}
