"""The Criteo workflow against DuckDB, on generated rows and, where there is a copy, on the real samples."""

import json
import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest
import yaml

import gpu_etl as ge
from tests import reference, stand_in
from tests.onnx_models import Model
from tests.shortcuts import written

ROOT = Path(__file__).parent.parent
CONTS, CATS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]

with_samples = pytest.mark.skipif(
    "GPU_ETL_SAMPLES" not in os.environ, reason="GPU_ETL_SAMPLES names no copy of the public samples"
)


def write_job(path, header, label="label"):
    workflow = yaml.safe_load((ROOT / "examples/criteo.yaml").read_text())
    workflow["inputs"]["train"], workflow["features"][2]["columns"] = str(path), [label]
    if header:
        workflow["read"] = {"dtypes": {"C1..C26": "hex"}}
    Path("job.yaml").write_text(yaml.safe_dump(workflow))


def check(path, header, label="label"):
    write_job(path, header, label)
    summary = ge.submit("job.yaml")

    layout = "header=true" if header else f"header=false, delim='\t', names={[label, *CONTS, *CATS]}"
    db = duckdb.connect()
    db.execute(f"CREATE TABLE t AS FROM read_csv('{path}', {layout}, all_varchar=true, null_padding=true)")

    def column(sql):
        return [value for (value,) in db.execute(f"{sql} ORDER BY t.rowid").fetchall()]

    result = written("out/train")
    assert result.column_names == [*CATS, *CONTS, label]
    assert result.schema.types[:39] == [pa.int32()] * 26 + [pa.float32()] * 13
    for c in CATS:
        rank = f"2 + row_number() OVER (ORDER BY count(*) DESC, ('0x' || {c})::UBIGINT)"
        ids = f"SELECT {c} AS key, {rank} AS rank FROM t WHERE {c} IS NOT NULL GROUP BY {c}"
        expected = column(f"SELECT coalesce(rank, 1) FROM t LEFT JOIN ({ids}) ON {c} = key")
        assert result[c].to_pylist() == expected
        assert summary["outputs"]["train"]["table_sizes"][c] == max(*expected, 2) + 1
    for c in CONTS:
        values = column(f"SELECT greatest(coalesce({c}::DOUBLE, 0), 0) FROM t")
        assert result[c].to_pylist() == list(map(reference.float32, reference.normalize(values, values)))
    assert result[label].to_pylist() == column(f"SELECT {label}::INTEGER FROM t")
    check_serving(db.sql("FROM t").to_arrow_table(), result.drop_columns([label]))
    return summary


def check_serving(texts, expected):
    """The raw rows give the job's values in ONNX Runtime, and from transform_batch."""
    workflow = ge.Workflow.load("out/workflow")
    numbers = {c: texts[c].cast(pa.float64()).cast(workflow.input_schema[c].dtype) for c in CONTS}
    rows = pa.table(numbers | {c: texts[c] for c in CATS})
    assert Model(workflow).transform(rows).to_pydict() == expected.to_pydict()
    assert {name: array.tolist() for name, array in workflow.transform_batch(rows).items()} == expected.to_pydict()


@pytest.mark.twin_on_rapids
def test_generated_rows(engine, here):
    generator = [sys.executable, ROOT / "benchmarks/make_data.py", here, "3000", "--files", "1", "--kinds", "tsv"]
    subprocess.run(generator, check=True)
    assert check(here / "tsv/day_0000.tsv", header=False)["outputs"]["train"]["rows"] == 3000


@with_samples
@pytest.mark.filterwarnings("ignore:498 rows had fewer")
@pytest.mark.parametrize(
    ("name", "label", "rows"),
    [
        ("kaggle_train_2k.csv", "Label", 1999),
        ("kaggle_sample_200.csv", "label", 200),
        ("kaggle_train_1k.tsv", "label", 1000),
        ("kaggle_train_1k_ragged.tsv", "label", 1000),
        ("terabyte_day0_1k.tsv", "label", 1000),
    ],
)
@pytest.mark.twin_on_rapids
def test_real_rows(engine, here, name, label, rows):
    summary = check(Path(os.environ["GPU_ETL_SAMPLES"], "criteo", name), name.endswith(".csv"), label)
    assert summary["outputs"]["train"]["rows"] == rows
    assert [warning.endswith(f"{name}, line 3.") for warning in summary["warnings"]] == [True] * ("ragged" in name)


@pytest.mark.rapids
@with_samples
@pytest.mark.parametrize("packages", [stand_in.RAPIDS, stand_in.WITHOUT_CUDF], ids=["with cuDF", "without"])
@pytest.mark.parametrize("name", ["kaggle_train_1k.tsv", "terabyte_day0_1k.tsv"])
def test_real_rows_have_the_cpus_fingerprint_on_the_stand_in(here, name, packages):
    def digests(engine):
        with ge.cluster(engine=engine, processes=False):
            ge.submit("job.yaml", output=engine)
        manifest = json.loads((here / engine / "train/_manifest.json").read_text())
        assert (manifest["engine"], manifest["rows"]) == (engine, 1000)
        return manifest["fingerprint"], manifest["order_digest"]

    write_job(Path(os.environ["GPU_ETL_SAMPLES"], "criteo", name), header=False)
    with stand_in.installed(packages):
        assert digests("gpu") == digests("cpu")
