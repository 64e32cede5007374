import json
import random
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import gpu_etl as ge
from gpu_etl.config.json_schema import json_schema
from tests.test_docs import PAGES, ROOT, examples


def started(cli, data, *flags):
    """The output's schema."""
    assert (result := cli("init", data, "-o", "job/first.yaml", *flags)).exit_code == 0, result.output
    jsonschema.validate(yaml.safe_load(Path("job/first.yaml").read_text()), json_schema())
    assert (result := cli("submit", "job/first.yaml")).exit_code == 0, result.output
    return ge.Dataset("job/out/train").schema


def test_it_tells_columns_apart(cli):
    rng, rows = random.Random(0), range(200)
    columns = {
        "id": list(rows),
        "userId": [rng.randrange(9) for _ in rows],
        "no": [rng.choice("ab") for _ in rows],
        "${x}: #\n'y": [rng.random() for _ in rows],
        "ratio": [float("inf"), *rows[1:]],
        "views": [int(rng.lognormvariate(1, 3)) for _ in rows],
        "genres": [rng.choice(["a|b", "b"]) for _ in rows],
        "seen": [[rng.randrange(5)] for _ in rows],
        "title": [f"film {n}" for n in rows],
        "at": [datetime(2026, 3, 2, n % 24) for n in rows],
        "created_ms": [1_700_000_000_000] * 200,
        "empty": [None] * 200,
        "nested": [{"a": 1}] * 200,
        "Clicked": [n % 2 for n in rows],
    }
    pq.write_table(pa.table(columns), "my data.parquet")
    schema = started(cli, "my data.parquet")
    times = [f"{name}_{part}" for name in ("at", "created_ms") for part in ("month", "weekday", "hour")]
    assert list(schema.table_sizes) == ["userId", "no", "seen", "genres", *times]
    assert schema.select_by_tag("continuous").column_names == ["${x}: #\n'y", "views", "ratio"]
    assert (schema.select_by_tag("target").column_names, len(schema), schema["genres"].is_list) == (
        ["Clicked"],
        14,
        True,
    )


def test_it_knows_raw_criteo(cli, here):
    subprocess.run([sys.executable, ROOT / "benchmarks/make_data.py", here, "300", "--kinds", "gzip"], check=True)
    schema = started(cli, "gzip")
    assert (list(schema.table_sizes), len(schema)) == ([f"C{n}" for n in range(1, 27)], 40)
    assert "dtypes: {C1..C26: hex}" in cli("init", "gzip").stdout


def test_it_knows_movielens_and_keeps_what_it_is_told(cli, here):
    (here / "ratings.dat").write_text("1::07::5::978300760\n2::7::3::978302109\n")
    assert started(cli, "ratings.dat").table_sizes["movie_id"] == 5
    assert cli("init", "ratings.dat", "-o", "job/first.yaml").exit_code == 2
    text = cli("init", "ratings.dat", "--read", "names=[a, b, c, d]", "--read", "sep=::").stdout
    assert yaml.safe_load(text)["read"] == {"names": list("abcd"), "sep": "::"}


def test_the_shipped_schema_is_current_and_takes_every_example(cli):
    assert json.loads(cli("schema").stdout) == json_schema()
    texts = [file.read_text() for file in [*ROOT.glob("examples/*.yaml"), *ROOT.glob("deploy/**/workflow.yaml")]]
    texts += [code for page in PAGES for language, code in examples(page) if language == "yaml"]
    validator = jsonschema.Draft7Validator(json_schema())
    validator.check_schema(json_schema())
    assert [error.message for text in texts for error in validator.iter_errors(yaml.safe_load(text))] == []


@pytest.mark.parametrize(
    "mistake",
    [
        "input: {}",
        "read: {seperator: x}",
        "features: [ops: [categorfy]]",
        "features: [ops: [clip: {min: 0}]]",
        "checks: {on_fail: stop}",
    ],
)
def test_the_schema_marks_a_mistake(mistake):
    assert not jsonschema.Draft7Validator(json_schema()).is_valid(yaml.safe_load("inputs: {a: b}\n" + mistake))
