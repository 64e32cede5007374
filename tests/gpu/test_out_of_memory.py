"""Allocations fail, and the output does not change. These run on the stand-in."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.core.reporting import Reporter, collected_warnings, reporting_to
from tests.shortcuts import parts

GRAPH = (["word"] >> ops.Categorify()) + (["x"] >> ops.LogOp(on_nonfinite="null") >> ops.Normalize())


class Silent(Reporter):
    def warn(self, message):
        pass


def store(kind, rows, path="data"):
    n = np.arange(rows)
    table = pa.table({"word": [f"w{i * i % 7}" for i in n], "x": pa.array(n % 5 - 1, mask=n % 7 == 3)})
    if kind == "parquet":
        pq.write_table(table, path)
    else:  # its last row is short
        lines = [f"{row['word']},{row['x']}" for row in table.to_pylist()]
        open(path, "w").write("\n".join(["word,x", *lines, "w1", ""]))  # noqa: SIM115


def job(part_size, **options):
    """The files, the fitted statistics, the warnings about the data, and those about memory."""
    with reporting_to(Silent()), collected_warnings() as warnings:
        dataset = ge.Dataset("data", part_size=part_size)
        workflow = ge.Workflow(GRAPH).fit(dataset)
        manifest = workflow.transform(dataset).to_parquet("out", overwrite=True, **options)
        collected = workflow.transform(dataset).to_arrow()
    about_memory = [message for message in warnings if "GPU memory" in message]
    totals = [result.totals for result in workflow._state.results.values()]
    return (parts("out"), manifest["order_digest"], collected, totals, set(warnings) - set(about_memory)), about_memory


@pytest.mark.parametrize(
    ("kind", "part_size", "options"),
    [("parquet", 130, {"output_files": 2}), ("text", "1MB", {"output_files": 2, "shuffle": "per_partition"})],
)
@pytest.mark.parametrize("stride", [pytest.param(5, marks=pytest.mark.rapids), pytest.param(1, marks=pytest.mark.slow)])
def test_a_failure_at_any_one_step_changes_nothing(device, here, kind, part_size, options, stride):
    store(kind, 11)
    with ge.cluster(engine="cpu"):
        expected, _ = job(part_size, **options)
    device.reset()
    assert job(part_size, **options) == (expected, [])
    steps, kinds_of_retry = device.allocations, set()
    for step in range(1, steps + 1, stride):
        device.reset()
        device.fail_at = {step}
        result, about_memory = job(part_size, **options)
        assert result == expected, step
        kinds_of_retry |= {message.split()[1] for message in about_memory}
    assert (steps > 100, kinds_of_retry) == (True, {"partition", "step"})


@pytest.mark.parametrize("kind", ["parquet", "text"])
def test_a_partition_larger_than_the_device_goes_through_in_pieces(device, here, kind):
    store(kind, 20_000)
    options = {"shuffle": "per_partition", "output_files": 3}
    expected, _ = job("1GB", **options)
    device.capacity = device.used + device.peak // 6
    result, about_memory = job("1GB", **options)
    assert result == expected
    assert "lower part_size" in about_memory[0]


@pytest.mark.rapids
@pytest.mark.parametrize("burst", [2, 3])
def test_failures_in_a_row_lose_no_counts(device, burst):
    def fitted():
        with reporting_to(Silent()), ge.cluster(engine="gpu", processes=False, memory_limit=100):  # it always flushes
            dataset = ge.Dataset(pa.table({"x": [5, 1, 2, 2, 3, 3, 3, 4]}), part_size=24)
            return ge.Workflow(["x"] >> ops.Categorify()).fit(dataset)

    fitted()
    steps, outcomes = device.allocations, []
    for step in range(1, steps + 1):
        device.reset()
        device.fail_at = set(range(step, step + burst))
        with suppress(ge.DataError):
            workflow = fitted()
            device.reset()
            outcomes.append(workflow.transform(pa.table({"x": [1, 2, 3, 4, 5]}))["x"].to_pylist())
    assert len(outcomes) > steps // 3
    assert outcomes == [[5, 4, 3, 6, 7]] * len(outcomes)


def test_too_many_rows_for_cudf_are_split_too(device, here):
    store("parquet", 11)
    expected, _ = job("1MB")
    device.reset()
    device.fail_at, device.error = {1}, OverflowError
    assert job("1MB")[0] == expected


def test_at_the_floor_the_job_fails_and_says_what_to_change(device, here):
    store("parquet", 20_000)
    device.capacity = device.used + 5000
    with pytest.raises(ge.DataError, match=r"(?s)no room for even 1,024 rows \(data, row 1\).*max_size"):
        job("1GB")


def test_a_fault_in_a_piece_names_its_own_row(device, here):
    pq.write_table(pa.table({"x": [1] * 4000 + [0] + [1] * 99}), "data")
    device.fail_at = {device.allocations + 1}
    with pytest.raises(ge.DataError, match=r"holds 0 \(data, row 4,001\)"):
        ge.Workflow(["x"] >> ops.LogOp(offset=0)).transform(ge.Dataset("data")).to_parquet("out", "per_partition")


@pytest.mark.rapids
def test_failures_change_no_filter_join_fold_or_group(device):
    rows = ["k", "x"] >> ops.Dropna() >> ops.JoinExternal({"k": [1, 2], "v": [5, 6]}, on="k")
    workflow = ge.Workflow(rows + (rows["k"] >> ops.TargetEncoding("x")) >> ops.Groupby("k", aggs=["list"]))
    table = pa.table({"k": [1, 2, 1, None, 3, 1], "x": [1, 2, 3, 4, 5, None]})

    def result():
        with reporting_to(Silent()):
            return workflow.fit_transform(ge.Dataset(table)).to_arrow()

    expected, steps = result(), device.allocations
    assert expected["x_list"].to_pylist() == [[1, 3], [2], [5]]
    for step in range(1, steps + 1, 3):
        device.reset()
        device.fail_at = {step}
        assert result() == expected, step


def test_a_failure_at_any_step_of_a_write_changes_nothing(device, here):
    dataset = ge.Dataset(table := pa.table({"x": [1, None, 3]}))
    device.reset()
    dataset.to_parquet("out")
    for step in range(1, device.allocations + 1):
        device.reset()
        device.fail_at = {step}
        with pytest.warns(ge.GpuEtlWarning, match="did not fit in GPU memory"):
            dataset.to_parquet("out", overwrite=True)
        assert parts("out") == [table]
