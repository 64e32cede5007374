"""Each trainer's layout, read with NumPy, pyarrow and YAML alone, against the definitions."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import gpu_etl as ge
from gpu_etl import ops
from tests import reference as ref
from tests.shortcuts import snapshot, written

pytestmark = pytest.mark.usefixtures("here")

DENSE, SPARSE = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
LABEL, IDS = ["label"] >> ops.AddMetadata(tags=["target"]), SPARSE >> ops.Categorify()
RAW = DENSE >> ops.FillMissing() >> ops.Clip(min_value=0)

WORD_AMONG_IDS = pytest.mark.filterwarnings("ignore:Column src of valid.csv looks like numbers")


def clicks(seed, rows):
    rng = random.Random(seed)
    counts = {name: [rng.choice([None, -3, 0, 7, 2**24 + 1]) for _ in range(rows)] for name in DENSE}
    keys = {name: [rng.choice([None, f"k{rng.randrange(n)}"]) for _ in range(rows)] for n, name in enumerate(SPARSE, 2)}
    return {"label": [rng.randrange(2) for _ in range(rows)], **counts, **keys}


DATA = {"train": clicks(0, 100), "valid": clicks(1, 10), "test": clicks(2, 10)}


def export(graph, format, splits=tuple(DATA), part_size=9000, **options):
    workflow = ge.Workflow(graph).fit(pa.table(DATA["train"]))
    datasets = {name: workflow.transform(ge.Dataset(pa.table(DATA[name]), part_size=part_size)) for name in splits}
    return ge.export(datasets, "out", format, **options)


def rows_of(column, names, splits):
    return [
        list(row) for split in splits for row in zip(*(column(name, DATA[split][name]) for name in names), strict=True)
    ]


def ids(*splits, names=SPARSE):
    return rows_of(lambda name, values: ref.categorify(DATA["train"][name], values), names, splits)


def raw(*splits):
    return rows_of(lambda name, values: [max(0, value or 0) for value in values], DENSE, splits)


def labels(*splits):
    return [label for split in splits for label in DATA[split]["label"]]


def sizes(names=SPARSE):
    return [3 + len(set(DATA["train"][name]) - {None}) for name in names]


def flags(cli):
    verdict = cli("verify", "out")
    assert verdict.exit_code == 0, verdict.output
    return json.loads(cli("inspect", "out", "--json").stdout)[0]["flags"]


def test_torchrec(engine, cli, here):
    export(LABEL + IDS + (RAW >> ops.LogOp()), "torchrec")
    days = {kind: [np.load(f"out/day_{n}_{kind}.npy") for n in range(24)] for kind in ("dense", "sparse", "labels")}
    assert [len(day) for day in days["dense"]] == [5] * 8 + [4] * 15 + [20]
    dense, sparse, label = map(np.concatenate, days.values())
    assert (dense.dtype, sparse.dtype, label.dtype, label.shape) == ("float32", "int32", "int32", (120, 1))
    assert (sparse.tolist(), label[:, 0].tolist()) == (ids(*DATA), labels(*DATA))
    assert dense.tolist() == [[ref.float32(math.log(value + 1)) for value in row] for row in raw(*DATA)]
    assert (here / "out/day_0_dense.npy").read_bytes()[:8] == b"\x93NUMPY\x01\x00"
    assert flags(cli).split() == [
        *("--in_memory_binary_criteo_path", str(here / "out"), "--dataset_name", "criteo_1t"),
        *("--num_embeddings_per_feature", ",".join(map(str, sizes()))),
    ]


def test_torchrec_with_nothing_held_out_replaces_the_days(here):
    export(LABEL + IDS + RAW, "torchrec")
    with pytest.raises(ge.WorkflowError, match=r"evaluate on rows that it trains on.*dataset_name: criteo_kaggle"):
        export(LABEL + IDS + RAW, "torchrec", ["train"], overwrite=True)
    export(LABEL + IDS + RAW, "torchrec", ["train"], overwrite=True, dataset_name="criteo_kaggle")
    assert sorted(path.name for path in here.glob("out/*.npy")) == [
        f"train_{k}.npy" for k in ("dense", "labels", "sparse")
    ]
    assert np.load("out/train_sparse.npy").tolist() == ids("train")


@pytest.mark.parametrize("format", ["torchrec", "dlrm"])
def test_halves_that_the_trainer_would_cut_elsewhere_are_refused_unless_asked_for(monkeypatch, format):
    monkeypatch.setitem(DATA, "valid", clicks(1, 16))
    with pytest.raises(ge.DataError, match=r"(?s)take 3 rows of valid for test.*halve_held_out"):
        export(LABEL + IDS + RAW, format)
    summary = export(LABEL + IDS + RAW, format, halve_held_out=True)
    assert [(name, split["rows"]) for name, split in summary.items()] == [("train", 100), ("valid", 16), ("test", 10)]


def test_hugectr_is_not_told_to_evaluate_on_its_training_rows(cli):
    export(LABEL + IDS, "hugectr", ["train"])
    assert "eval_source=" not in flags(cli)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dense": "continuous"}, {"label": "label"}])
@pytest.mark.parametrize("tag", ["weight", "regression"])
def test_weights_and_other_labels_are_no_features(tag, options):
    dense = RAW >> ops.LogOp() if options.get("dense") else RAW
    graph = LABEL + IDS + dense["I1"] + (dense["I2"] >> ops.AddTags(tag))
    with pytest.warns(ge.GpuEtlWarning, match="leaves out I2"):
        export(graph, "hugectr", **options)
    assert written("out/train").column_names == ["label", "I1", *SPARSE]


def test_a_weight_cannot_be_named_as_a_feature():
    with pytest.raises(ge.WorkflowError, match="weight is never a feature"):
        export(LABEL + IDS + (RAW >> ops.AddTags("weight")), "hugectr", dense=["I1"])


@pytest.mark.parametrize(
    ("data_set", "count", "stem", "day", "processed"),
    [("kaggle", 7, "train", "train_day", "kaggleAdDisplayChallenge"), ("terabyte", 24, "day", "day", "terabyte")],
)
def test_dlrm(cli, data_set, count, stem, day, processed):
    export(LABEL + IDS + RAW, "dlrm", data_set=data_set, shuffle="none")
    whole, days = (
        np.load(f"out/{processed}_processed.npz"),
        [np.load(f"out/{day}_{n}_reordered.npz") for n in range(count)],
    )
    order = "train", "test", "valid"
    for key, expected in {"X_int": raw(*order), "X_cat": ids(*order), "y": labels(*order)}.items():
        assert whole[key].tolist() == np.concatenate([day[key] for day in days]).tolist() == expected
        assert whole[key].dtype == "int32"
    assert whole["counts"].tolist() == np.load(f"out/{stem}_fea_count.npz")["counts"].tolist() == sizes()
    assert np.load(f"out/{stem}_day_count.npz")["total_per_file"].tolist() == [len(day["y"]) for day in days]
    assert (len(days[-1]["y"]), f"--data-set {data_set} --raw-data-file /" in flags(cli)) == (20, True)


def test_dlrm_shuffles_unless_told_not_to_and_keeps_the_splits_apart(here):
    export(LABEL + IDS + RAW, "dlrm", memory_map=True)
    train = [row for n in range(6) for row in np.load(f"out/train_day_{n}_reordered.npz")["X_cat"].tolist()]
    assert (train != ids("train"), sorted(train), list(here.glob("out/*processed*"))) == (
        True,
        sorted(ids("train")),
        [],
    )


@pytest.mark.parametrize("dense_as_ids", [True, False])
def test_oneflow(cli, dense_as_ids):
    names = [*DENSE, *SPARSE] if dense_as_ids else SPARSE
    export(IDS + (DENSE >> ops.Categorify() if dense_as_ids else RAW) + LABEL, "oneflow", ranks=4)
    offsets = np.cumsum([0, *sizes(names)[:-1]])
    for split, folder in {"train": "train", "valid": "val", "test": "test"}.items():
        table = written(f"out/{folder}")
        assert table.schema == pa.schema({n: "int64" if n in names else "float32" for n in ["label", *DENSE, *SPARSE]})
        assert (np.stack([table[name] for name in names], axis=1) - offsets).tolist() == ids(split, names=names)
        assert (table["label"].to_pylist(), len(list(Path("out", folder).iterdir()))) == (labels(split), 4)
    assert dense_as_ids or table["I1"].to_pylist() == [ref.float32(row[0]) for row in raw("test")]
    served = ge.Workflow.load("out/workflow").transform(pa.table(DATA["test"]))
    assert served.select(names) == table.select(names)
    assert (
        f"--table_size_array {','.join(map(str, sizes(names)))} --num_train_samples 100 --num_val_samples 10"
        in flags(cli)
    )


def test_hugectr(cli, here):
    export((["C2", "C1"] >> ops.Categorify(dtype="int32")) + RAW["I1"] + LABEL, "hugectr", ["train", "valid"], gpus=3)
    count, *paths = (here / "out/train/_file_list.txt").read_text().splitlines()
    metadata = json.loads((here / "out/train/_metadata.json").read_text())
    assert (count, paths) == ("3", [str(here / f"out/train/part-0000{n}.parquet") for n in range(3)])
    assert metadata.pop("file_stats") == [
        {"file_name": Path(p).name, "num_rows": pq.read_metadata(p).num_rows} for p in paths
    ]
    table = written("out/train")
    found = {
        key: [(c["col_name"], table.field(c["index"]).name, table.field(c["index"]).type) for c in cs]
        for key, cs in metadata.items()
    }
    assert found == {
        "cats": [("C2", "C2", "int64"), ("C1", "C1", "int64")],
        "conts": [("I1", "I1", "float32")],
        "labels": [("label", "label", "float32")],
    }
    assert np.stack([table["C2"], table["C1"]], axis=1).tolist() == ids("train", names=["C2", "C1"])
    assert f"num_samples=100, eval_num_samples=10, slot_size_array={sizes(['C2', 'C1'])}" in flags(cli)


GRAPH = """\
inputs: {train: train.csv, valid: valid.csv}
read: {part_size: 2000, header: true}
features: [{columns: [[src, dst], rel], ops: [categorify]}]
output: {path: out, format: marius, options: {partitions: 4}}
"""


def write_graph(relations):
    rng = random.Random(0)
    edges = [
        (f"{int(50 ** rng.random()):03d}", f"r{rng.randrange(relations)}", f"{rng.randrange(50):03d}")
        for _ in range(900)
    ]
    splits = {"train": edges[:800], "valid": [*edges[800:], ("only, here", "r0", "001")]}
    for name, rows in splits.items():
        Path(f"{name}.csv").write_text("src,rel,dst\n" + "".join('"{}",{},{}\n'.format(*row) for row in rows))
    Path("job.yaml").write_text(GRAPH)
    return splits


def mapping(path):
    return {
        int(line.rpartition(",")[2]): line.rpartition(",")[0].strip('"') for line in Path(path).read_text().splitlines()
    }


@WORD_AMONG_IDS
def test_marius(engine, cli, here):
    splits = write_graph(relations=3)
    ge.submit("job.yaml")
    nodes, relations = mapping("out/nodes/node_mapping.txt"), mapping("out/edges/relation_mapping.txt")
    assert (sorted(nodes), sorted(relations)) == (list(range(51)), [0, 1, 2])
    number = {name: id for id, name in nodes.items()}
    for split, stem in {"train": "train", "valid": "validation"}.items():
        edges = np.fromfile(f"out/edges/{stem}_edges.bin", np.int32).reshape(-1, 3).tolist()
        expected = sorted(splits[split], key=lambda edge: (number[edge[0]] // 13, number[edge[2]] // 13))
        assert [(nodes[s], relations[r], nodes[d]) for s, r, d in edges] == expected
        buckets = Counter(s // 13 * 4 + d // 13 for s, _, d in edges)
        assert np.loadtxt(f"out/edges/{stem}_partition_offsets.txt").tolist() == [buckets[n] for n in range(16)]
    hubs = Counter(node for s, _, d in splits["train"] + splits["valid"] for node in (s, d)).most_common(4)
    assert sorted(number[hub] // 13 for hub, _ in hubs) == [0, 1, 2, 3]
    described = yaml.safe_load((here / "out/dataset.yaml").read_text())
    counts = {"num_edges": 800, "num_nodes": 51, "num_relations": 3, "num_train": 800, "num_valid": 101, "num_test": -1}
    assert described.items() >= counts.items()
    served = ge.Workflow.load("out/workflow").transform(
        pa.table({"src": ["001", "?"], "rel": ["r2"] * 2, "dst": ["002"] * 2})
    )
    assert served["src"].to_pylist() == [number["001"], None]
    assert yaml.safe_load(flags(cli))["storage"]["embeddings"]["options"] == {"num_partitions": 4}
    assert (ge.submit("job.yaml")["status"], ge.status("out")["rows"]) == ("already done", 901)


@WORD_AMONG_IDS
def test_marius_gives_the_same_bytes_in_little_memory_and_on_a_cluster(here, scheduler):
    write_graph(relations=1)
    ge.submit("job.yaml")
    ge.submit("job.yaml", output="tight", workers=1, memory_limit="40kB")
    ge.submit("job.yaml", output="far", scheduler=scheduler)
    assert snapshot(here / "out/edges") == snapshot(here / "tight/edges") == snapshot(here / "far/edges")
    assert snapshot(here / "out/nodes") == snapshot(here / "tight/nodes")
    assert (here / "out/edges/train_edges.bin").stat().st_size == 800 * 2 * 4  # one relation: two columns
    assert not (here / "out/edges/relation_mapping.txt").exists()


PAIR = [["C1", "C2"]]


@pytest.mark.parametrize(
    ("graph", "format", "options", "message"),
    [
        (LABEL + IDS + (RAW >> ops.LogOp()), "dlrm", {}, "I1 has been through LogOp"),
        (LABEL + IDS + (RAW >> ops.Normalize()), "oneflow", {}, "I1 has been through Normalize"),
        (LABEL + IDS + RAW, "dlrm", {"splits": ["train"]}, "keeps its last day for evaluation"),
        (LABEL + IDS + RAW, "torchrec", {"dataset_name": "criteo_kaggle"}, "would train on the held-out rows"),
        (LABEL + IDS + RAW, "oneflow", {"splits": ["train", "valid"]}, "named test"),
        (LABEL + IDS + RAW, "hugectr", {"splits": ["valid"]}, "needs train"),
        (LABEL + IDS + (RAW - "I1"), "torchrec", {}, "exactly 13 dense columns, and there are 12"),
        (IDS + RAW + ["label"], "torchrec", {}, "has no label"),
        (LABEL + RAW + SPARSE, "torchrec", {"sparse": "C1..C26"}, "C1 does not hold ids"),
        (LABEL + IDS + RAW, "torchrec", {"dense": ["I1", "contnuous"]}, "neither a column nor a tag"),
        (LABEL + IDS + RAW, "torchrec", {"files": 3}, "fixes its files"),
        (LABEL + IDS + RAW, "oneflow", {"files": 3}, "each of 8 ranks"),
        (LABEL + IDS + RAW, "dlrm", {"dataset": "kaggle"}, "Did you mean 'data_set'"),
        (["C1", "C2"] >> ops.Categorify(), "marius", {}, "share one vocabulary"),
        (PAIR >> ops.Categorify(max_size=9), "marius", {}, "no id for unknown values"),
    ],
)
def test_what_the_trainer_would_misread_is_refused_first(here, graph, format, options, message):
    with pytest.raises(ge.WorkflowError, match=message):
        export(graph, format, **options)
    assert not (here / "out").exists()


def test_a_job_is_refused_at_its_line_before_any_pass(cli, here, stages):
    pq.write_table(pa.table(DATA["train"]), "data")
    features = [{"columns": ["C1..C26"], "ops": ["categorify"]}, {"columns": ["I1..I13"], "ops": ["normalize"]}]
    (here / "job.yaml").write_text(
        f"inputs: {{all: data}}\nsplit: {{fractions: {{train: 0.9, test: 0.1}}}}\n"
        f"features: {[*features, {'columns': ['label'], 'tags': ['target']}]}\noutput:\n  path: out\n  format: dlrm\n"
    )
    result = cli("submit", "job.yaml")
    assert (result.exit_code, "line 6: The dlrm trainer takes ln(x + 1) itself" in result.stderr, stages) == (
        2,
        True,
        [],
    )


def first(column, value):
    return DATA["train"][column].index(value) + 1


@pytest.mark.parametrize(
    ("graph", "format", "message"),
    [
        (
            LABEL + IDS + (DENSE >> ops.FillMissing() >> ops.LogOp(offset=3)),
            "torchrec",
            "-inf to column I1: it holds -3",
        ),
        (LABEL + IDS + (DENSE >> ops.FillMissing()), "dlrm", f"I1 holds -3 .the frame, row {first('I1', -3)}.,"),
        (LABEL + IDS + DENSE, "hugectr", f"(?s)I1 is null .the frame, row {first('I1', None)}.,.*FillMissing"),
        (PAIR >> ops.Categorify(), "marius", "C1 is null"),
    ],
)
def test_a_value_that_the_trainer_would_misread_stops_it(here, graph, format, message):
    with pytest.raises(ge.DataError, match=message):
        export(graph, format, part_size="1MB")
    assert not (here / "out").exists()


def test_datasets_from_two_fits_are_refused():
    one, other = (
        ge.Workflow(LABEL + IDS).fit_transform(ge.Dataset(pa.table(DATA[name]))) for name in ("train", "test")
    )
    with pytest.raises(ge.WorkflowError, match="different fits"):
        ge.export({"train": one, "test": other}, "out", "hugectr")


def test_an_export_that_would_serve_other_ids_or_leak_rows_is_refused():
    ids = ge.Workflow(IDS + "label").fit_transform(ge.Dataset(pa.table(DATA["train"])))
    with pytest.raises(ge.WorkflowError, match="went through 2 workflows"):
        ge.export(ge.Workflow(LABEL + SPARSE).fit_transform(ids), "out", "hugectr")
    with pytest.raises(ge.WorkflowError, match="valid has rows that train has too"):
        ge.export({"train": ids, "valid": ids}, "out", "hugectr", label="label")


@pytest.mark.parametrize("format", ["parquet", "hugectr"])
def test_an_output_is_not_exported_over_its_own_workflow(format):
    export(LABEL + IDS, format, ["train"])
    with pytest.raises(ge.OutputError, match="whose workflow this would replace"):
        ge.export({"train": "out/train"}, "out", format, overwrite=True)


def test_a_trainers_folder_has_its_schema_and_notices_a_move(cli, here):
    export(LABEL + IDS, "hugectr", ["train"])
    assert list(ge.Dataset("out/train").schema.table_sizes.values()) == sizes()
    with pytest.raises(ge.OutputError, match="holds a trainer's format"):
        ge.Dataset(pa.table({"x": [1]})).to_parquet("out", overwrite=True)
    assert "where this folder was written" in cli("verify", (here / "out").rename("moved")).stdout


def test_a_stored_output_can_be_exported_and_columns_picked_by_name(here):
    export(LABEL + IDS + RAW, "parquet")
    (here / "out").rename("stored")
    with pytest.warns(ge.GpuEtlWarning, match=r"leaves out C2\.\.C26, I2\.\.I13"):
        ge.export({"train": "stored/train"}, "out", "hugectr", sparse=["C1"], dense=["I1"], label="target")
    assert written("out/train").column_names == ["label", "I1", "C1"]


def test_files_of_others_and_other_layouts_are_never_replaced(here, stages):
    (here / "out").mkdir()
    (here / "out/day_3_dense.npy").write_text("mine")
    with pytest.raises(ge.OutputError, match=r"day_3_dense\.npy is not part of an output"):
        export(LABEL + IDS + RAW, "torchrec")
    assert [stage._function.__name__ for stage in stages] == ["scan", "merge_shards"]  # the fit, and no more
    export(LABEL + IDS + RAW, "hugectr")
    export(LABEL + IDS + RAW, "dlrm", overwrite=True)
    assert ((here / "out/day_3_dense.npy").read_text(), (here / "out/train").exists()) == ("mine", False)
    with pytest.raises(ge.OutputError, match="another format's layout"):
        export(LABEL + IDS + RAW, "parquet", overwrite=True)


def test_verify_checks_the_arrays_and_a_trainers_table_sizes(cli, here):
    export(LABEL + IDS + RAW, "torchrec")
    assert cli("verify", "out", "--table-sizes", str(sizes())).exit_code == 0
    small = cli("verify", "out", "--table-sizes", sizes()[0])
    assert small.exit_code == 1
    assert f"C26 needs a table of {sizes()[-1]}, and --table-sizes gives {sizes()[0]}" in small.stdout
    assert "has 2 sizes, and the data has 26 tables" in cli("verify", "out", "--table-sizes", "9,9").stdout
    manifest = json.loads((here / "out/_manifest.json").read_text())
    manifest["contents"][0]["blocks"].reverse()
    (here / "out/_manifest.json").write_text(json.dumps(manifest))
    assert "are not those that the manifest's digests describe" in cli("verify", "out").stdout
    np.save("out/day_1_sparse.npy", np.load("out/day_1_sparse.npy") + 1)
    assert "day_1_sparse.npy has changed" in cli("verify", "out").stdout


@pytest.mark.parametrize("order", "CF")
def test_inspect_finds_trouble_in_arrays_that_others_wrote(cli, order):
    dense = np.ones((70_000, 3), np.float32, order)
    dense[69_000, 1] = -np.inf
    np.save("dense.npy", dense)
    np.savez_compressed("day.npz", X_cat=np.array([[0.0, 9], [4, 2]], order=order), note=np.array([{}]))
    assert (
        "PROBLEM: column 1 has 1 non-finite value; the first is -inf at row 69,000"
        in cli("inspect", "dense.npy").stdout
    )
    [[ids, note]] = [found["arrays"] for found in json.loads(cli("inspect", "day.npz", "--json").stdout)]
    assert (ids["min"], ids["table_sizes"], note["dtype"]) == ([0, 2], [5, 10], "object")
    Path("dense.npy").write_bytes(Path("dense.npy").read_bytes()[:-5])
    assert "dense.npy is damaged or cut short" in cli("inspect", ".").stderr
