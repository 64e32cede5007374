import json
import random
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import jsonschema
import numpy as np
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
        "nested": [{"city": "Oslo"}] * 200,
        "Clicked": [n % 2 for n in rows],
    }
    pq.write_table(pa.table(columns), "my data.parquet")
    schema = started(cli, "my data.parquet")
    times = [f"{name}_{part}" for name in ("at", "created_ms") for part in ("month", "weekday", "hour")]
    assert list(schema.table_sizes) == ["userId", "no", "seen", "nested.city", "genres", *times]
    assert schema.select_by_tag("continuous").column_names == ["${x}: #\n'y", "views", "ratio"]
    assert (schema.select_by_tag("target").column_names, len(schema), schema["genres"].is_list) == (
        ["Clicked"],
        15,
        True,
    )


def guessed(cli, columns):
    """The first operator of each column that `init` uses, or `target`."""
    pq.write_table(pa.table(columns), "in.parquet")
    branches = yaml.safe_load(cli("init", "in.parquet").stdout)["features"]
    firsts = [(branch["columns"], (branch.get("ops") or branch["tags"])[0]) for branch in branches]
    return {name: first if isinstance(first, str) else next(iter(first)) for names, first in firsts for name in names}


def test_it_tells_ids_from_amounts_by_how_they_repeat(cli):
    rng = np.random.default_rng(0)
    rows = 20_000
    popularity = rng.lognormal(0, 1.5, 800)
    ids = {
        "scattered": rng.choice(rng.integers(0, 10**7, 500), rows),
        "skewed": rng.choice(800, rows, p=popularity / popularity.sum()),
        "even": rng.integers(0, 500, rows),
        "few": rng.integers(0, 5, rows),
    }
    amounts = {
        "bell": rng.poisson(40, rows),
        "decaying": rng.geometric(0.05, rows),
        "rounded": rng.geometric(0.1, rows) * 50,
        "mostly_zero": rng.geometric(0.02, rows) * (rng.random(rows) < 0.2),
        "wide": rng.integers(1000, 10**6, rows),
    }
    found = guessed(cli, ids | amounts)
    assert {name for name, operator in found.items() if operator == "categorify"} == ids.keys()


def test_no_outcome_becomes_a_feature_and_no_label_is_invented(cli):
    rng = np.random.default_rng(0)
    click, chance, is_mobile = rng.random((3, 500)) < 0.4
    features = {"user": rng.integers(0, 9, 500), "past_clicks": rng.poisson(3, 500), "is_mobile": is_mobile}
    outcomes = {
        "is_purchase": chance,
        "wished": click & chance,
        "skipped": ~click,
        "landing_page": pa.array(["a"] * 500, mask=~click),
        "secs": click * rng.integers(1, 99, 500),
    }
    found = guessed(cli, features | outcomes | {"clk": click})
    assert (found.pop("clk"), found.keys()) == ("target", features.keys())
    assert "target" not in guessed(cli, features).values()
    review = {"asin": ["a", "b"], "overall": [1.0, 5.0], "summary": ["One star", "Five stars"]}
    assert guessed(cli, review) == {"asin": "categorify", "overall": "target"}


@pytest.mark.parametrize(
    ("text", "lists"),
    [
        ("user,history\n1,N1 N2\n2,N2\n", "history"),
        ("user,clicked_ads\n1,1^2\n2,2\n", "clicked_ads"),
        ('user,seen\n1,"1,2"\n2,"2,1,1"\n', "seen"),
        ("user_id:token\tclass:token_seq\n1\tWar Drama\n2\tWar\n", "class:token_seq"),
        ("1 1 2\n" * 200 + "2 2 1 1 2\n", "item_ids"),
        ("1 1 2 2\n2 2\n3 1 2\n", "item_ids"),
    ],
    ids=range(6),
)
def test_it_splits_sequences(cli, here, text, lists):
    (here / "in.txt").write_text(text)
    column = started(cli, "in.txt")[lists]
    assert (column.is_list, column.table_size) == (True, 5)


@pytest.mark.parametrize(
    "spell",
    [
        lambda time: int(time.timestamp()),
        lambda time: int(time.timestamp()) * 10**6,
        lambda time: time.strftime("%Y-%m-%dT%H:%M:%S.000Z"),
        lambda time: time.strftime("%d/%m/%Y %H:%M"),
        lambda time: time.strftime("%Y%m%d%H"),
    ],
    ids=["seconds", "microseconds", "iso", "day first", "digits"],
)
def test_a_log_with_no_header_is_offered_a_time_split_and_a_history(cli, here, spell):
    times = [datetime(2026, 3, 1 + n, 5, tzinfo=UTC) for n in range(30)]
    (here / "log.csv").write_text(
        "".join(f"{100 + n % 2},{200 + n},{1 + n % 5},{spell(times[n])}\n" for n in range(30))
    )
    text = cli("init", "log.csv").stdout
    (here / "job.yaml").write_text(re.sub(r"# (split:|- columns|  ops)", r"\1", text))
    assert (result := cli("submit", "job.yaml")).exit_code == 0, result.output
    valid = ge.Dataset("out/valid")
    assert valid.schema.select_by_tag("target").column_names == ["rating"]
    assert valid.to_arrow()["rating"].to_pylist() == [4, 5]
    assert list(map(len, valid.to_arrow()["item_id_history"].to_pylist())) == [14, 14]


def test_it_says_what_it_is_unsure_of(cli, here):
    (here / "in.csv").write_text("user,seen_on\n1,01/02/2026\n2,03/02/2026\n")
    comments = " ".join(cli("init", "in.csv").stdout.replace("#", "").split())
    assert "give its `time_format` under `read`: seen_on." in comments
    assert "No column is named like a label" in comments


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
    texts = [re.sub(r"\bon:", '"on":', text) for text in texts]  # editors read YAML 1.2, in which `on` is a word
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
