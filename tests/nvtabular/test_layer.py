import json
import os
import shutil

import numpy as np
import pandas as pd
import pyarrow.dataset as pads
import pytest

import gpu_etl as ge
import gpu_etl.nvtabular as nvt
from gpu_etl.nvtabular import Tags, ops
from tests.shortcuts import parts, written

FRAME = pd.DataFrame({"u": list("abab"), "g": [[1, 2], [3], [1], [1]], "x": [1.0, 2, 4, 5], "y": [0, 1, 0, 1]})


@pytest.fixture
def workflow(here):
    user = ["u"] >> ops.Categorify(0, "stats", "host", np.int32, split_out={"u": 2}) >> ops.TagAsUserID()
    label = ["y"] >> ops.AddMetadata(tags=[str(Tags.BINARY_CLASSIFICATION), "target"], properties={"é": ['"', None]})
    lists = nvt.Subgraph("lists", ["g"] >> ops.Categorify() >> ops.ValueCount())
    return nvt.Workflow(user + lists + (nvt.ColumnGroup(["x"]) >> ops.NormalizeMinMax()) + label).fit(
        nvt.Dataset(FRAME)
    )


def test_the_habits_of_scripts(workflow, here, cli):
    (here / "out").mkdir()
    workflow.transform(nvt.Dataset(FRAME, npartitions=2)).to_parquet(
        output_files=0,
        output_path="out",
        shuffle=nvt.io.Shuffle.PER_PARTITION,
        dtypes={"u": np.int64, "x": np.float32, "y": np.float32},
        cats=["u", "g"],
        conts=["x"],
        labels=["y"],
        write_hugectr_keyset=True,
    )
    metadata = json.loads((here / "out/_metadata.json").read_text())
    assert metadata["file_stats"] == [{"file_name": f"part_{n}.parquet", "num_rows": 2} for n in range(2)]
    assert metadata["labels"] == [{"col_name": "y", "index": 3}]
    assert np.fromfile("out/_hugectr.keyset", ">u4").tolist() == [*range(6), *range(7)]
    assert sorted(written("out")["x"].to_pylist()) == [0, 0.25, 0.75, 1]
    assert Tags.BINARY_CLASSIFICATION in nvt.Dataset("out", engine="parquet").schema["y"].tags
    assert cli("verify", "out").exit_code == 0
    ge.Dataset(FRAME).to_parquet("out", overwrite=True)
    assert sorted(os.listdir("out")) == ["_manifest.json", "part-00000.parquet"]


def test_merlins_schema_files_hold_the_whole_schema(workflow, here):
    workflow.transform(nvt.Dataset(FRAME)).to_parquet("out")
    user = json.loads((here / "out/.merlin/schema.json").read_text())["feature"][0]
    assert user["intDomain"] == {"min": 0, "max": 4, "name": "u", "isCategorical": True}
    assert user["annotation"]["tag"] == ["categorical", "id", "user"]
    (here / "out/_manifest.json").unlink()
    assert nvt.Dataset("out").schema == workflow.output_schema
    shutil.rmtree("out/.merlin")
    assert nvt.Dataset("out").schema == workflow.output_schema
    (here / "out/schema.pbtxt").write_text("feature { name")
    with pytest.raises(ge.DataError, match="pbtxt is damaged"):
        nvt.Dataset("out")


def test_schemas_have_merlins_members(workflow):
    schema = workflow.output_schema
    assert (schema.first.dtype == np.int32, schema.first.dtype.to_numpy, schema["u"].int_domain.max) == (True, "i4", 4)
    assert (schema["g"].is_ragged, schema["g"].value_count.max, schema["x"].int_domain) == (True, 2, None)
    assert schema["g"].properties["embedding_sizes"] == {"cardinality": 6, "dimension": 16}
    assert schema.without("g").excluding_by_tag(Tags.TARGET).column_names == ["u", "x"]
    assert (schema - schema.select_by_tag(Tags.USER_ID) + nvt.Schema(["z"])).to_pandas()["name"].tolist() == list(
        "gxyz"
    )
    assert ops.get_embedding_sizes(workflow) == ({"u": (5, 16)}, {"g": (6, 16)})
    assert workflow.input_dtypes == {"u": "string", "g": np.int64, "x": np.float64, "y": np.int64}


def test_workflows_have_nvtabulars_members(workflow):
    workflow.save("saved")
    loaded = nvt.Workflow.load("saved")
    assert loaded.get_subworkflow("lists").transform(FRAME[["g"]])["g"].tolist() == [[3, 4], [5], [3], [3]]
    assert loaded.remove_inputs(["x", "g"]).input_schema.column_names == ["u", "y"]
    assert loaded.transform_row({"u": "b"}) == {"u": 4}
    workflow.clear_stats()
    assert workflow.fit_schema(nvt.Dataset(FRAME).schema).output_dtypes["u"] == "int32"
    with pytest.raises(ge.WorkflowError, match=r"call fit\(\)"):
        workflow.transform(FRAME)


def test_datasets_have_nvtabulars_members(here):
    tagged = nvt.Schema([nvt.ColumnSchema("x", [Tags.CONTINUOUS])])
    data = nvt.Dataset(FRAME.drop(columns="g"), npartitions=4, cpu=True, schema=tagged)
    assert (data.npartitions, data.num_rows, data.tail(2)["x"].tolist()) == (4, 4, [4, 5])
    assert [len(part) for part in data.repartition(npartitions=2).to_iter()] == [2, 2]
    assert sorted(data.to_ddf(["x"], shuffle=True, seed=1).compute()["x"]) == [1, 2, 4, 5]
    assert data.persist().to_cpu().schema["x"].tags == {"continuous"}
    assert data.shuffle_by_keys("u").compute()["x"].tolist() == [1, 4, 2, 5]
    merged = nvt.Dataset.merge(data, pd.DataFrame({"y": [1], "v": [9]}), on="y")
    assert (sorted(merged.compute()["x"]), merged.schema["x"].tags) == ([2, 5], {"continuous"})
    nvt.Dataset(FRAME, columns=["x", "y"]).to_npy("a.npy")
    assert np.load("a.npy").tolist() == FRAME[["x", "y"]].values.tolist()


def test_the_files_can_be_named_kept_or_partitioned(here):
    for day in 2, 10:
        (here / f"day_{day}.tsv").write_text(f"{day}\tff\n{day + 1}\t\n")
    text = nvt.Dataset("day_*", "csv", names=["n", "c"], sep="\t", part_mem_fraction=0.1, dtypes={"c": "hex"})
    text.to_parquet("kept", preserve_files=True)
    assert pd.read_parquet("kept/day_10.parquet")["n"].tolist() == [10, 11]
    text.to_parquet("named", nvt.Shuffle.PER_WORKER, output_files=["a", "b.pq"], suffix=".pq")
    assert sorted(file.name for file in here.glob("named/*.pq")) == ["a.pq", "b.pq"]
    text.to_parquet("each", False, out_files_per_proc=4)
    assert [len(part) for part in parts("each")] == [1] * 4
    files = text.to_parquet("hive", partition_on="c", out_files_per_proc=2)["files"]
    assert {entry["path"].partition("/")[0] for entry in files} == {"c=__HIVE_DEFAULT_PARTITION__", "c=255"}
    table = pads.dataset("hive", partitioning="hive", exclude_invalid_files=True).to_table().sort_by("n")
    assert table.to_pydict() == {"n": [2, 3, 10, 11], "c": [255, None, 255, None]}


class Share(ops.StatOperator):
    dependencies = ("y",)
    output_dtype, output_tags = np.float32, (Tags.CONTINUOUS,)

    def fit(self, col_selector, ddf):
        return {name: ddf[name].sum() for name in col_selector.names}

    def fit_finalize(self, dask_stats):
        self.sums = dask_stats

    def transform(self, col_selector, df):
        for name in col_selector.names:
            df[f"{name}_share"] = df[name] / self.sums[name] * df["y"]
        return df

    def column_mapping(self, col_selector):
        return {f"{name}_share": [name] for name in col_selector.names}


def test_operators_in_nvtabulars_style_fit_and_save(tmp_path):
    nvt.Workflow(["x"] >> ops.Clip(max_value=2.5) >> Share()).fit(nvt.Dataset(FRAME, npartitions=2)).save(tmp_path)
    loaded = nvt.Workflow.load(tmp_path, functions={"Share": Share})
    assert loaded.transform(FRAME)["x_share"].tolist() == [0, 0.25, 0, 0.3125]
    assert loaded.output_dtypes == {"x_share": "float32"}


class Frequency(ops.StatOperator):
    def fit(self, col_selector, ddf):
        return ddf["y"].value_counts()

    def fit_finalize(self, dask_stats):
        self.series, self.pairs, self.more = dask_stats, {(1, "a"): np.arange(2.0)}, [{3}, float("inf")]

    def transform(self, col_selector, df):
        return df.assign(count=df["y"].map(self.series) + self.pairs[1, "a"][1])

    def output_column_names(self, col_selector):
        return nvt.ColumnSelector(["count"])


def test_what_an_operator_learns_is_its_workflows_own_and_is_never_lost(tmp_path):
    graph = ["y"] >> Frequency
    first, second = (nvt.Workflow(graph).fit(FRAME[:rows]) for rows in (3, 4))
    first.save(tmp_path)
    loaded = nvt.Workflow.load(tmp_path, trust_code=True)
    assert [w.transform(FRAME)["count"].tolist() for w in (first, loaded, second)] == [[3, 2, 3, 2]] * 2 + [[3] * 4]
    assert loaded.output_node.op.state["more"] == [{3}, float("inf")]
    second.output_node.op.state["frame"] = FRAME
    with pytest.raises(ge.WorkflowError, match="holds a DataFrame, which cannot be saved"):
        second.save(tmp_path / "second")


def test_a_cluster_can_be_chosen_and_left(scheduler, stages):
    from distributed import Client

    with Client(scheduler, set_as_default=False) as client, nvt.Distributed(client):
        nvt.Dataset(FRAME).compute()
        with nvt.Serial():
            nvt.Dataset(FRAME).compute()
    assert [stage._client for stage in stages] == [client, None]
    assert nvt.utils.get_rmm_size(0.8 * nvt.utils.device_mem_size()) % 256 == 0


@pytest.mark.parametrize(
    ("call", "way"),
    [
        (lambda: ops.Categorify(start_index=1), "Padding is always 0"),
        (lambda: ops.DataStats(), "gpu-etl inspect"),
        (lambda: nvt.loader, "gpu_etl.torch.Loader"),
        (lambda: nvt.Dataset("x", engine="avro"), "read_avro"),
        (lambda: nvt.Dataset(FRAME).to_hugectr("out"), "format='hugectr'"),
        (lambda: nvt.Dataset(FRAME).to_parquet("out", cats=["U"]), "Did you mean 'u'"),
        (lambda: nvt.Workflow.load("."), r"Categorify\(vocabs="),
    ],
)
def test_what_is_not_supported_names_the_way(call, way, here):
    (here / "workflow.pkl").touch()
    with pytest.raises(ge.WorkflowError, match=way):
        call()


def test_only_this_layer_takes_nvtabulars_arguments():
    op = ops.Categorify(2, "stats", cat_cache="host")
    assert op == ge.ops.Categorify(2)
    assert isinstance(op, ops.Categorify)
    assert (["u"] >> ops.Categorify).op == ge.ops.Categorify()
    with pytest.raises(ge.WorkflowError, match="has no option 'out_path'"):
        ge.ops.Categorify(out_path="stats")


def test_a_subclass_of_an_operator_keeps_nvtabulars_arguments():
    class Own(ops.Categorify):
        pass

    op = Own(2, out_path="stats")
    assert type(op) is Own
    assert op.freq_threshold == 2
    assert not isinstance(ops.Categorify(), Own)


def test_a_job_writes_merlins_schema_on_request(here, cli):
    (here / "data.csv").write_text("item,n\na,1\nb,2\n")
    features = "[{columns: [item], ops: [categorify], tags: [item_id]}, {columns: [n]}]"
    (here / "job.yaml").write_text(
        f"inputs: {{train: data.csv}}\nfeatures: {features}\noutput: {{merlin_schema: true}}"
    )
    assert cli("submit", "job.yaml", "--output", "out").exit_code == cli("verify", "out").exit_code == 0
    text = " ".join((here / "out/train/schema.pbtxt").read_text().split())
    assert text.startswith('feature { name: "item" type: INT int_domain {')
    assert "max: 4" in text and "is_categorical: true" in text and 'tag: "categorical"' in text
    assert cli("submit", "job.yaml", "--output", "out", "--overwrite").exit_code == 0


def test_the_report_has_the_phases_of_the_fit(workflow):
    assert any(phase["name"].startswith("fit") for phase in workflow.report().to_dict()["phases"])
