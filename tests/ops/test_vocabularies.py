"""Supplied vocabularies, and ids back to values."""

import pandas as pd
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from tests import reference as ref

TABLE = pa.table({"a": ["x", "y\0", "x", None], "b": [-5, 7, -5, 7], "f": [0.5, -0.0, 0.5, 0.0], "n": [1, 2, 3, 4]})


def nvtabular_files(values, first=3, meta=True):
    frame = pd.DataFrame({"C1": values, "C1_size": range(len(values), 0, -1)})
    frame.set_axis(pd.RangeIndex(first, first + len(values))).to_parquet("unique.C1.parquet")
    if meta:
        kinds = {"kind": ["pad", "null", "oov", "unique"], "offset": [0, 1, 2, first]}
        pd.DataFrame(kinds).to_parquet("meta.C1.parquet")
    return ge.Workflow(["C1"] >> ops.Categorify(vocabs={"C1": "unique.C1.parquet"}))


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_nvtabulars_signed_hex_keys_keep_their_ids(here, dtype):
    data = ge.Dataset(pa.table({"C1": ["0a", "ffffffff", "80000000", "77", None]}), dtypes={"C1": "hex"})
    nvtabular_files(pd.Series([-1, 10, -(2**31)], dtype=dtype)).fit(data).save("saved")
    (here / "unique.C1.parquet").unlink()
    loaded = ge.Workflow.load("saved")
    assert loaded.transform(data).to_arrow()[0].to_pylist() == [4, 3, 5, 2, 1]
    assert loaded.vocabulary("C1").values.tolist() == [[2**32 - 1, 3, 3], [10, 4, 2], [2**31, 5, 1]]


@pytest.mark.parametrize("meta", [True, False])
def test_nvtabulars_buckets_are_taken_over(here, meta):
    workflow = nvtabular_files(["b", "a"], first=6, meta=meta)
    assert workflow.transform(pa.table({"C1": ["a", "q"]}))[0].to_pylist() == [7, 2 + ref.murmur("q") % 4]


def test_files_that_could_give_other_ids_are_refused(here):
    with pytest.raises(ge.WorkflowError, match="does not say where its ids start"):
        nvtabular_files([None, "a"], first=0, meta=False)
    with pytest.raises(ge.WorkflowError, match=r"C1 is string, but its supplied vocabulary is int64.*hex"):
        nvtabular_files([10]).transform(pa.table({"C1": ["0a"]}))


@pytest.mark.parametrize(
    ("given", "message"),
    [(["x", "x"], "holds 'x' twice"), (["x", None], "holds a null"), (pa.table({"value": ["x"], "id": [0]}), "from 3")],
)
def test_a_wrong_vocabulary_is_refused(given, message):
    with pytest.raises(ge.WorkflowError, match=message):
        ge.Workflow(["a"] >> ops.Categorify(vocabs={"a": given})).fit(TABLE)


def test_our_own_vocabulary_can_be_supplied():
    known = ge.Workflow(["a"] >> ops.Categorify(num_buckets=2)).fit(TABLE).vocabulary("a")
    workflow = ge.Workflow(["a", "b"] >> ops.Categorify(vocabs={"a": known[::-1]})).fit(TABLE[1:2])
    assert workflow.transform_row({"a": "x", "b": 7}) == {"a": 4, "b": 3}


IDS = ["a", "b"] >> ops.Categorify()


@pytest.mark.parametrize(
    "graph",
    [
        IDS,
        IDS >> ops.OffsetIds(),
        IDS >> ops.SpreadIds(2) >> ops.Cast("int8"),
        ["a", "b"] >> ops.Categorify(single_table=True, dtype="int16"),
        [["a", "b", "f"]] >> ops.Categorify(encode_type="combo"),
    ],
)
def test_ids_turn_back_into_their_values(graph, tmp_path, engine):
    ge.Workflow(graph + "n").fit(TABLE).save(tmp_path)
    workflow = ge.Workflow.load(tmp_path)
    ids = workflow.transform(ge.Dataset(TABLE))
    back = workflow.inverse_transform(ids).to_arrow()
    assert back.to_pydict() == TABLE.select(back.column_names).to_pydict()
    name = ids.schema.column_names[-2]
    assert set(workflow.vocabulary(name)["id"]) == set(ids.to_arrow()[name].to_pylist())


def test_one_table_gives_each_column_its_own_reserved_ids():
    workflow = ge.Workflow(["a", "b"] >> ops.Categorify(single_table=True)).fit(TABLE)
    assert workflow.transform_rows([{"a": None, "b": None}, {"a": "x", "b": 7}]) == [{"a": 1, "b": 6}, {"a": 3, "b": 9}]


def test_padded_sessions_turn_back_too():
    graph = IDS >> ops.Groupby("b", aggs="list") >> ops.Rename(names={"a_list": "seen"})
    workflow = ge.Workflow(graph["seen"] >> ops.ListSlice(3, pad=True)).fit(TABLE)
    back = workflow.inverse_transform(workflow.transform(TABLE.to_pandas()))
    assert back["seen"].tolist() == [["x", "x", None], ["y\0", None, None]]
    assert ops.get_embedding_sizes(workflow) == {"seen": (5, 16)}
    with pytest.raises(ge.DataError, match=r"seen holds 5 \(the frame, row 2\)"):
        workflow.inverse_transform(pa.table({"seen": [[3], [4, 5]]}))


def test_only_categorifys_ids_have_a_vocabulary():
    workflow = ge.Workflow(IDS >> ops.HashBucket(5)).fit(TABLE)
    with pytest.raises(ge.WorkflowError, match="No output column 'a' holds Categorify's ids"):
        workflow.vocabulary("a")


def test_columns_are_chosen_by_tag(here):
    tagged = ge.Workflow((["n", "b"] >> ops.TagAsUserFeatures()) + "a").transform(ge.Dataset(TABLE))
    tagged.to_parquet("data")
    user = ge.ColumnSelector(tags=[ge.Tags.USER])
    everything = ge.ColumnSelector("*") >> ops.Rename(postfix="_")
    ge.Workflow(["b"] + (everything - user) + (user >> ops.Rename(postfix="2"))).fit(ge.Dataset("data")).save("saved")
    assert ge.Workflow.load("saved").transform(TABLE).column_names == ["b", "a_", "n2", "b2"]
    (here / "job.yaml").write_text("{inputs: {a: data}, features: [tagged: user], output: out}")
    ge.submit("job.yaml")
    assert ge.Dataset("out/a").schema.column_names == ["n", "b"]
    with pytest.raises(ge.WorkflowError, match="No column has the tag user"):
        ge.Workflow(user).fit(TABLE)


def test_hex_ids_in_other_tables_are_never_taken_for_decimals(here):
    data = ge.Dataset(pa.table({"a": ["10", "16"]}), dtypes={"a": "hex"})
    (here / "known.csv").write_text("a\n16\n10\n")
    for known in "known.csv", ["16", "10"]:
        assert ge.Workflow(["a"] >> ops.Categorify(vocabs={"a": known})).transform(data).to_arrow()[0].to_pylist() == [
            4,
            3,
        ]
    joined = ge.Workflow(["a"] >> ops.JoinExternal({"a": ["10"], "v": [1]}, on="a")).transform(data)
    assert joined.to_arrow()["v"].to_pylist() == [1, None]
    with pytest.raises(ge.WorkflowError, match="a is hex in the data, but int64 in the table"):
        ge.Workflow(["a"] >> ops.JoinExternal("known.csv", on="a")).fit(data)
