"""Files as people save them give what their clean twins do."""

import gzip
import json
import lzma
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.sources.text import source as text_source
from tests.shortcuts import figures, read_text, written

pytestmark = pytest.mark.usefixtures("here")

ROWS = {"user id": ["007", "7", "08"], "city": ["Köln", "a,b", "x\ny"], "price": [1.5, None, -20.25], "n": [1, 2, 3]}
CLEAN = 'user id,city,price,n\n007,Köln,1.5,1\n7,"a,b",,2\n08,"x\ny",-20.25,3\n'
SEMICOLONS = 'user id;city;price;n\n007;Köln;1,5;1\n7;a,b;;2\n08;"x\ny";-20,25;3\n'
LINES = "".join(json.dumps(row) + "\n" for row in pa.table(ROWS).to_pylist())


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("part_size", [7, "1MB"])
@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (SEMICOLONS, None),
        ("sep=;\n" + SEMICOLONS, None),
        (CLEAN.encode("utf-16"), None),
        (("\ufeff" + CLEAN).encode("utf-16-be"), None),
        (gzip.compress(CLEAN.encode("utf-16")), None),
        (lzma.compress(CLEAN.encode()), None),
        ("Sales by user\n\n" + CLEAN, "Set `skip_rows`"),
        ("Sales by user,,,\n" + CLEAN, "Set `skip_rows`"),
        (CLEAN + ",,,\n,,,\n", "Skipped 2 rows of nothing but separators"),
        (CLEAN + "  \n", None),
        (CLEAN.replace(",", ", ").replace("a, b", "a,b"), None),
        (CLEAN.replace(",", ", ").replace("a, b", "a,b").replace(', "', ',"'), None),
        (CLEAN.replace("user id,city", " User_ID ,CITY"), None),
        (CLEAN.replace("\n", ",\n").replace("x,\n", "x\n"), None),
        (LINES, None),
        (gzip.compress(LINES.encode()), None),
    ],
    ids=range(16),
)
def test_a_variant_gives_its_clean_twin(text, warning, part_size, engine, recwarn):
    Path("data").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert ge.Workflow(list(ROWS)).transform(ge.Dataset("data", part_size=part_size)).to_arrow().to_pydict() == ROWS
    heard = [str(found.message) for found in recwarn if found.category is ge.GpuEtlWarning]
    assert [warning in message for message in heard] == [True] * bool(warning)


def test_movielens_separator_with_colons_and_quotes_in_titles(engine):
    table = read_text('01::"Great" Day: 2::A|B\n1::Up::\n', part_size=9)
    assert list(table.to_pydict().values()) == [["01", "1"], ['"Great" Day: 2', "Up"], ["A|B", None]]


@pytest.mark.parametrize("odd", ["1,234.5", "$12", "(3.5)", "\u22124", "12%", "#DIV/0!"])
def test_numbers_that_become_text_are_named(odd):
    text = "a,price\n" + "1,2.5\n" * 300 + f'2,"{odd}"\n'
    with pytest.warns(ge.GpuEtlWarning, match="Column price .* looks like numbers, but is read as text"):
        assert read_text(text)["price"][300].as_py() == odd
    assert read_text(text, null_values=[odd])["price"].to_pylist() == [2.5] * 300 + [None]


def test_years_are_a_header_and_a_nearly_empty_row_is_none():
    assert read_text("land,2019,2020\nDE,1.5,2\n").to_pylist() == [{"land": "DE", "2019": 1.5, "2020": 2}]
    assert read_text("ann,,\nbob,1,0.5\n")["column_1"].to_pylist() == ["ann", "bob"]


@pytest.mark.parametrize("write", [orc.write_table, feather.write_feather])
def test_orc_and_arrow_files(write, engine):
    table = pa.table(ROWS | {"tags": [["a"], None, []], "at": [datetime(9999, 12, 31), None, datetime(1500, 1, 2)]})
    write(table if write is feather.write_feather else (table := table.drop_columns("at")), "data")
    assert ge.Dataset("data").to_arrow().to_pydict() == table.to_pydict()
    Path("data").write_bytes(Path("data").read_bytes()[:-30])
    with pytest.raises(ge.DataError, match="data"):
        ge.Dataset("data").to_arrow()


def test_hive_folders_give_columns(engine):
    table = pa.table({"x": [1, 2, 3], "day": [9, 10, 10], "shop": ["a b/c", "007", None]})
    pq.write_to_dataset(table, "logs", partition_cols=["day", "shop"])
    assert ge.Dataset("logs").to_arrow().sort_by("x").to_pydict() == table.to_pydict()
    with pytest.raises(ge.DataError, match="has no _SUCCESS"):
        ge.Dataset("logs", require="_SUCCESS")
    Path("logs/_SUCCESS").touch()
    assert ge.Dataset("logs", require="_SUCCESS").num_rows == 3


def test_a_workflow_saved_among_its_output_is_not_read_as_data():
    workflow = ge.Workflow(["city"] >> ops.Categorify()).fit(pa.table(ROWS))
    workflow.transform(ge.Dataset(pa.table(ROWS))).to_parquet("out")
    workflow.save("out/workflow")
    assert ge.Dataset("out").to_arrow().to_pydict() == {"city": [3, 4, 5]}


def test_json_keeps_large_integers_apart_and_widens_late(monkeypatch):
    monkeypatch.setattr(text_source, "SAMPLE_BYTES", 64)
    rows = [{"id": 2**64 - 1 - n, "x": n, "tags": [n]} for n in range(20)] + [{"id": 1, "x": 0.5, "tags": None}]
    with pytest.warns(ge.GpuEtlWarning, match="x looked like int64"):
        assert read_text("".join(json.dumps(row) + "\n" for row in rows)).to_pylist() == rows


BAD = {5: "5,many", 17: "17,1,2", 30: '30,"a"b', 31: "31,1.5"}
MESSY = "".join(f"{line}\n" for line in ["key,n", *(BAD.get(n, f"{n},{n}") for n in range(2, 102))])
GOOD = [n for n in range(2, 102) if n not in BAD]


@pytest.mark.parametrize("part_size", [50, "1MB"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_quarantine_sets_rows_aside_with_their_places(pack, part_size, engine):
    Path("data").write_bytes(pack(MESSY.encode()))
    options = {"dtypes": {"n": "int32"}, "on_bad_rows": "quarantine", "part_size": part_size}
    dataset = ge.Dataset("data", max_bad_share=0.04, **options)
    with pytest.warns(ge.GpuEtlWarning, match="4 bad rows of the 100 .* line 5: column n holds 'many'"):
        dataset.to_parquet("out", output_files=2)
    aside = [json.loads(line) for line in Path("out/_quarantine.jsonl").read_text().splitlines()]
    assert (written("out")["key"].to_pylist(), {row["line"]: row["text"] for row in aside}) == (GOOD, BAD)
    assert dataset.bad_rows()["line"].tolist() == list(BAD)
    with pytest.raises(ge.DataError, match=r"4 of the 100 rows .* allows 3\.00%"):
        ge.Dataset("data", max_bad_share=0.03, **options).to_arrow()


def test_quarantine_never_excuses_a_file_that_is_cut_short():
    with pytest.raises(ge.DataError, match="cut short"):
        read_text(gzip.compress(MESSY.encode())[:-20], on_bad_rows="quarantine", max_bad_share=1)


def test_a_job_accounts_for_every_row_under_the_fitted_types(cli):
    Path("train.csv").write_text("key,n\n1,1\n2,50\n")
    Path("day.csv").write_text(MESSY)
    Path("job.yaml").write_text(
        "inputs: {train: train.csv, day: day.csv}\non_bad_rows: quarantine\nmax_bad_share: 0.1\noutput: out\n"
        "features: [{columns: [key, n], ops: [filter: n > 11]}]"
    )
    assert cli("submit", "job.yaml").exit_code == 0
    counts = {"rows_read": 100, "rows_quarantined": 4, "rows_dropped": 9, "rows": 87, "fitted": False}
    assert figures("out")["inputs"]["day"] == counts
    assert written("out/day")["n"].to_pylist() == [n for n in GOOD if n > 11]
    assert [json.loads(line)["line"] for line in Path("out/_quarantine.jsonl").read_text().splitlines()] == list(BAD)
    Path("day.csv").write_text("key,n\n3,30\n")
    assert (cli("submit", "job.yaml", "--overwrite").exit_code, Path("out/_quarantine.jsonl").exists()) == (0, False)


def test_bad_rows_are_not_lost_to_a_file_of_someone_elses():
    Path("day.csv").write_text("key,n\n1,2\n")
    Path("job.yaml").write_text(
        "inputs: {day: day.csv}\non_bad_rows: quarantine\noutput: out\nfeatures: [{columns: n}]"
    )
    Path("out").mkdir()
    Path("out/_quarantine.jsonl").write_text("mine")
    with pytest.raises(ge.OutputError, match="Move it away"):
        ge.submit("job.yaml")
