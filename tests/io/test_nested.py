"""Structs, maps, lists of structs and decimals, in every format that has them."""

import json
from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

import gpu_etl as ge
from gpu_etl import ops
from tests.shortcuts import read_text

pytestmark = pytest.mark.usefixtures("here")

ROWS = [
    {"geo": {"city": "Oslo", "at": {"lat": 59.9}}, "cart": [{"sku": 1, "n": 2}, {"sku": 3, "n": None}]},
    {"geo": None, "cart": None},
    {"geo": {"city": None, "at": None}, "cart": []},
]
FIELDS = {
    "geo.city": ["Oslo", None, None],
    "geo.at.lat": [59.9, None, None],
    "cart.sku": [[1, 3], None, []],
    "cart.n": [[2, None], None, []],
}
WRITERS = {
    "parquet": pq.write_table,
    "orc": orc.write_table,
    "arrow": feather.write_feather,
    "jsonl": lambda table, path: Path(path).write_text("\n".join(map(json.dumps, table.to_pylist()))),
}


def values(data, *names):
    return ge.Workflow(list(names)).transform(ge.Dataset(data)).to_arrow().to_pydict()


@pytest.mark.parametrize("kind", [*WRITERS, "frame"])
def test_fields_have_dotted_names(kind, engine):
    data = pa.Table.from_pylist(ROWS)
    if kind in WRITERS:
        WRITERS[kind](data, "in")
        data = "in"
    assert ge.Dataset(data).to_arrow().to_pydict() == FIELDS
    assert ge.Dataset(data).filter("geo.at.lat > 50").to_arrow()["geo.city"].to_pylist() == ["Oslo"]


def test_a_key_of_a_map_is_a_column():
    kind = pa.map_(pa.string(), pa.struct([("n", pa.int64())]))
    pq.write_table(pa.table({"by": pa.array([[("a", {"n": 1}), ("b.c", {"n": 2})], [], None], kind)}), "in.parquet")
    assert values("in.parquet", "by.a.n", "by.b.c.n") == {"by.a.n": [1, None, None], "by.b.c.n": [2, None, None]}
    served = (
        ge.Workflow(["by.a.n"]).fit(ge.Dataset("in.parquet")).transform_rows(pq.read_table("in.parquet").to_pylist())
    )
    assert served == [{"by.a.n": n} for n in (1, None, None)]


def test_only_the_fields_in_use_are_read():
    pq.write_table(pa.Table.from_pylist(ROWS), "in.parquet")
    unused = pq.read_metadata("in.parquet").row_group(0).column(0)
    with Path("in.parquet").open("r+b") as file:
        file.seek(unused.dictionary_page_offset)
        file.write(b"\xff" * unused.total_compressed_size)
    assert values("in.parquet", "geo.at.lat") == {"geo.at.lat": FIELDS["geo.at.lat"]}
    with pytest.raises(ge.DataError, match="not readable Parquet"):
        values("in.parquet", "geo.city")


def test_a_served_row_may_be_nested_or_flat():
    workflow = ge.Workflow(["geo.city", "cart.sku"] >> ops.Categorify()).fit(pa.Table.from_pylist(ROWS))
    in_batch = workflow.transform(ge.Dataset(pa.Table.from_pylist(ROWS))).to_arrow().to_pylist()
    assert [workflow.transform_row(row) for row in ROWS] == workflow.transform_rows(ROWS) == in_batch
    assert workflow.transform_row({"geo.city": "Oslo", "cart.sku": [1, 3]}) == in_batch[0]
    with pytest.raises(ge.DataError, match="geo holds 'Oslo'"):
        workflow.transform_row({"geo": "Oslo", "cart": []})


def test_inspect_lists_the_fields(cli):
    pq.write_table(pa.Table.from_pylist(ROWS), "in.parquet")
    assert all(name in cli("inspect", "in.parquet").stdout for name in FIELDS)


def test_decimals_are_numbers(engine):
    columns = {
        "price": pa.array([Decimal("19.99"), None], pa.decimal128(10, 2)),
        "id": pa.array([Decimal(10**18 - 1), Decimal(1)], pa.decimal128(18, 0)),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    assert ge.Dataset("in.parquet").to_arrow().to_pydict() == {"price": [19.99, None], "id": [10**18 - 1, 1]}
    assert ge.Dataset("in.parquet", dtypes={"price": "string"}).to_arrow()["price"].to_pylist() == ["19.99", None]


@pytest.mark.parametrize("scale", [0, 2, 18])
@pytest.mark.parametrize("base", [2**53, 10**19])
def test_a_decimal_key_never_merges_two_values(scale, base):
    keys = pa.array([Decimal(base), Decimal(base + 1), Decimal(base)], pa.decimal128(38, scale))
    pq.write_table(pa.table({"key": keys}), "in.parquet")
    ids = ge.Workflow(["key"] >> ops.Categorify()).fit_transform(ge.Dataset("in.parquet")).to_arrow()["key"]
    assert ids[0] == ids[2] != ids[1]


def test_whole_decimals_above_2_to_the_53_stay_exact(engine):
    ids = [2**53 + n for n in range(4)]
    rows = pa.table({"id": pa.array(map(Decimal, ids), pa.decimal128(38, 0)), "n": range(4)})
    assert ge.Dataset(rows).to_arrow()["id"].to_pylist() == ids
    assert ge.Dataset(rows, filter=f"id == {ids[1]}").to_arrow()["n"].to_pylist() == [1]
    assert ge.Dataset(rows.select(["id"])).drop_duplicates().num_rows == 4
    table = rows.rename_columns(["id", "m"])
    assert ge.Dataset(rows).join(table, "id").to_arrow()["m"].to_pylist() == [0, 1, 2, 3]
    workflow = ge.Workflow(["id"] >> ops.Categorify()).fit(rows)
    assert [workflow.transform_row({"id": value})["id"] for value in (ids[0], Decimal(ids[1]), Decimal(5))] == [3, 4, 2]
    small = pa.table({"id": pa.array([Decimal(1)], pa.decimal128(38, 0))})
    with pytest.raises(ge.DataError, match="declared int64"):
        ge.Workflow(["id"] >> ops.Categorify()).fit(small).transform(ge.Dataset(rows)).to_arrow()


def test_sparks_markers_are_skipped_and_its_folders_read():
    Path("logs/_day=1").mkdir(parents=True)
    Path("logs/_day=1_$folder$").touch()
    Path("logs/day_$folder$").write_text("marker")
    pq.write_table(pa.table({"n": [5]}), "logs/_day=1/part-0.parquet")
    assert ge.Dataset("logs").to_arrow().to_pydict() == {"n": [5], "_day": [1]}


def test_dates_in_sparks_legacy_calendar_are_right_or_refused():
    marks = {"org.apache.spark.version": "3.5.0", "org.apache.spark.legacyDateTime": ""}
    for name, day in {"new": date(1600, 1, 1), "old": date(1500, 1, 1)}.items():
        pq.write_table(pa.table({"day": [day]}, metadata=marks), name)
    assert values("new", "day") == {"day": [date(1600, 1, 1)]}
    with pytest.raises(ge.DataError, match="legacy calendar"):
        values("old", "day")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1 5 6\n2\n3 7 8 9\n", {"sep": " "}),
        ("\ufeff1 5 6 \r\n\r\n2 \r\n3 7 8 9", {"sep": " "}),
        ("# users\n1\t5  6\n2\n3 7 8\t9\n", {"sep": "whitespace", "comment": "#"}),
        ("user,items\n1,5,6,\n2\n3,7,8,9\n", {"sep": ",", "header": True}),
    ],
)
def test_ragged_rows_end_in_a_list(text, options):
    Path("in.txt").write_bytes(text.encode())
    found = ge.Dataset("in.txt", names=["user", "items"], ragged=True, **options).to_arrow()
    assert found.to_pydict() == {"user": [1, 2, 3], "items": [[5, 6], [], [7, 8, 9]]}


def test_ragged_rows_keep_their_text():
    Path("in.txt").write_text('ann 007 7\nbob "x\\ 7\n')
    found = ge.Dataset("in.txt", names=["user", "items"], sep=" ", ragged=True).to_arrow()
    assert found["items"].to_pylist() == [["007", "7"], ['"x\\', "7"]]
    with pytest.raises(ge.DataError, match="`ragged`"):
        read_text("1 5 6\n" * 200 + "2 5 6 7\n", sep=" ")


def test_no_field_of_an_object_that_serves_as_a_map_is_dropped_unseen(cli):
    Path("map.jsonl").write_text(
        "\n".join(json.dumps({"id": n, "click": n % 2, "seen": {f"k{n}": 1}}) for n in range(1001))
    )
    with pytest.raises(ge.DataError, match=r"map\.jsonl has more than 1,000 different keys under `seen`"):
        ge.Dataset("map.jsonl").to_parquet("out")
    assert values("map.jsonl", "id", "seen.k0") == {"id": list(range(1001)), "seen.k0": [1] + [None] * 1000}
    assert ge.Dataset("map.jsonl", names=["seen.k1000"]).to_arrow()["seen.k1000"].to_pylist() == [None] * 1000 + [1]
    assert cli("inspect", "map.jsonl").exit_code == 0
    assert cli("init", "map.jsonl").exit_code == 0
