"""What one more partition of a job costs on the stand-in, for each kind of column. docs/gpu.md gives these budgets."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge

COLUMNS = 4
SHARED = 0, 1, 0, 0  # what a partition takes whatever its columns: one wait, for the sample of its rows' hashes


def counts(device, operators, partitions, rows):
    Path(folder := f"data-{partitions}-{rows}").mkdir()
    for number in range(partitions):
        values = pa.array([n % 7 or None for n in range(rows)], "int32")
        pq.write_table(pa.table({f"x{n}": values for n in range(COLUMNS)}), f"{folder}/{number}")
    Path("job.yaml").write_text(
        f"inputs: {{train: {folder}}}\nfeatures: [{{columns: '*', ops: {operators}}}]\ncluster: {{processes: false}}"
        "\nread: {part_size: 400kB}"  # each file is one partition, and too large to be batched
    )
    device.reset()
    ge.submit("job.yaml", output=f"out-{folder}", engine="gpu")
    return device.launches, device.syncs, device.bytes_to_host, device.uploads


@pytest.mark.parametrize(
    ("operators", "budget"),
    [
        ("[categorify: {dtype: int32}]", (4, 5, 1000, 0)),
        ("[fill_missing, clip: {min_value: 0}, normalize: {out_dtype: float32}]", (9, 11, 40_000, 5)),
    ],
    ids=["ids", "numbers"],
)
def test_a_partition_keeps_to_its_budget_whatever_its_rows(device, here, operators, budget):
    few, more, longer = (counts(device, operators, *shape) for shape in [(2, 5000), (4, 5000), (4, 15_000)])
    assert longer == more
    each = [((b - a) / 2 - shared) / COLUMNS for a, b, shared in zip(few, more, SHARED, strict=True)]
    assert all(own <= most for own, most in zip(each, budget, strict=True)), each
