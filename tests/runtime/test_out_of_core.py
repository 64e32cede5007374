"""A tiny budget forces every path through the disk, and changes no output."""

import gzip
import random
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.clusters import resources
from gpu_etl.clusters.resources import Resources
from gpu_etl.engines import host_engine
from gpu_etl.shuffle.blocks import spill
from gpu_etl.shuffle.partitioning import ByHash
from gpu_etl.shuffle.reader import read_shard
from gpu_etl.stats import keyed_sums
from gpu_etl.storage.scratch import Scratch
from tests import reference as ref
from tests.shortcuts import written

pytestmark = pytest.mark.usefixtures("here")

TINY = {"workers": 2, "memory_limit": "100kB", "processes": False}
DISK_PATHS = {"scan", "merge_shards", "number_range", "partition_table", "partition_keys", "probe_shard"}


def keys(seed, rows, dtype):
    rng = random.Random(seed)
    numbers = [int(rows ** rng.random()) - 9 for _ in range(rows)]
    spell = {"int64": lambda n: n << 40, "float64": lambda n: n / 4, "string": lambda n: f"{n}é" * (1 + n % 4)}[dtype]
    return [None if rng.random() < 0.05 else spell(n) for n in numbers]


def functions(stages):
    return {stage._function.__name__ for stage in stages}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("int64", {}), ("float64", {"max_size": 400}), ("string", {"freq_threshold": 2, "num_buckets": 3})],
)
def test_ids_are_those_of_the_definition(engine, stages, dtype, options):
    fitted, new = keys(0, 4000, dtype), keys(1, 3000, dtype)
    with ge.cluster(engine=engine.name, **TINY | {"workers": 1, "memory_limit": "150kB"}):
        workflow = ge.Workflow(["x"] >> ops.Categorify(**options)).fit(
            ge.Dataset(pa.table({"x": fitted}), part_size=4000)
        )
        ids = workflow.transform(ge.Dataset(pa.table({"x": new}), part_size=4000)).to_arrow()
    assert ids["x"].to_pylist() == ref.categorify(fitted, new, **options)
    assert functions(stages) >= DISK_PATHS


def test_a_table_may_be_cut_to_nothing():
    with ge.cluster(**TINY):
        workflow = ge.Workflow(["x"] >> ops.Categorify(freq_threshold=2)).fit(pa.table({"x": range(3000)}))
        assert workflow.transform(pa.table({"x": [1, None]}))["x"].to_pylist() == [2, 1]


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        pytest.param("gzip", None, marks=pytest.mark.slow),
        pytest.param("gzip", 3, marks=pytest.mark.slow),
        pytest.param("parquet", None, marks=pytest.mark.slow),
        ("parquet", 3),
    ],
)
def test_a_whole_job_is_the_same(cli, here, stages, kind, files):
    table = pa.table({"a": keys(0, 3000, "string"), "b": keys(1, 3000, "string"), "n": keys(2, 3000, "int64")})
    if kind == "parquet":  # one row group, which is read in batches
        pq.write_table(table, "data")
    else:
        with gzip.open("data", "wb") as file:
            csv.write_csv(table, file)
    (here / "job.yaml").write_text(
        f"""
        inputs: {{train: data}}
        read: {{part_size: 5000}}
        features:
          - {{columns: [[a, b]], ops: [categorify, categorify]}}
          - {{columns: [n], ops: [categorify, normalize]}}
        output: {{path: roomy, shuffle: per_partition, files: {files or "null"}}}
        """
    )
    roomy = ge.submit("job.yaml")["outputs"]["train"]
    assert functions(stages) & DISK_PATHS == {"scan", "merge_shards"}
    tight = ge.submit("job.yaml", output="tight", workers=2, memory_limit="200kB")["outputs"]["train"]
    assert functions(stages) >= DISK_PATHS | ({"_stage_file"} if kind == "gzip" else set())
    assert (tight["order_digest"], written("tight/train")) == (roomy["order_digest"], written("roomy/train"))
    assert cli("verify", "tight").exit_code == 0
    assert ge.Workflow.load("tight/workflow").transform(table) == ge.Workflow.load("roomy/workflow").transform(table)


def test_lists_keep_their_shape():
    values = keys(0, 6000, "int64")
    ids = ref.categorify(values, values)

    def in_lists(flat):
        return [None, [], *(flat[n : n + 3] for n in range(0, 6000, 3)), None]

    with ge.cluster(**TINY):
        dataset = ge.Dataset(pa.table({"x": in_lists(values)}), part_size=3000)
        result = ge.Workflow(["x"] >> ops.Categorify()).fit_transform(dataset)
        assert result.to_arrow()["x"].to_pylist() == in_lists(ids)
        assert result.head(3)["x"].tolist()[1:] == [[], ids[:3]]


@pytest.mark.slow
def test_a_large_table_stays_on_disk_and_serves_every_reader(here, scheduler):
    table, expected = pa.table({"x": range(4000, 0, -1)}), list(range(4002, 2, -1))
    with ge.cluster(**TINY):
        ge.Workflow(["x"] >> ops.Categorify()).fit(table).save("saved")
        workflow = ge.Workflow.load("saved")
        workflow.save("saved", overwrite=True)
        result = workflow.transform(ge.Dataset(table, part_size=4000))
        assert result.head(2)["x"].tolist() == expected[:2]
        lazy = result.to_ddf()
    [table] = [result.table for result in workflow._state.results.values() if result.table]
    assert (len(list(here.glob("saved/*.parquet"))) > 5, table._derived) == (True, {})
    assert lazy.compute()["x"].tolist() == expected
    with ge.cluster(scheduler=scheduler):
        assert result.to_arrow()["x"].to_pylist() == expected
    ge.Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": [1]})).save("saved", overwrite=True)
    with pytest.raises(ge.DataError, match="vocabulary-000-x-00000"):
        result.head()


@pytest.mark.parametrize("shared_scratch", [True, False])
def test_on_worker_processes(scheduler, monkeypatch, stages, shared_scratch):
    values = keys(0, 3000, "string")
    monkeypatch.setattr(resources, "usable", lambda limit: 40_000)
    with ge.cluster(scheduler=scheduler) as cluster:
        if not shared_scratch:
            cluster._new_scratch = lambda: None
        result = ge.Workflow(["x"] >> ops.Categorify()).fit_transform(
            ge.Dataset(pa.table({"x": values}), part_size=4000)
        )
        assert result.to_arrow()["x"].to_pylist() == ref.categorify(values, values)
    assert functions(stages) & DISK_PATHS == (
        DISK_PATHS if shared_scratch else {"scan", "merge_shards", "number_range"}
    )


@pytest.mark.parametrize("buckets", [1, 4, 16])
def test_a_shard_gets_its_values_however_finely_they_were_cut(buckets):
    engine, scratch = host_engine(), Scratch.temporary(None)
    bundle = ByHash(buckets).partition(engine, {"value": pa.array(range(200))})
    stored = spill(scratch, [("x", bundle)])["x"]
    for shard in range(4):
        found = [v for frame in read_shard(engine, [bundle, stored], shard, 4) for v in frame["value"].to_pylist()]
        assert sorted(found) == sorted([n for n in range(200) if ref.murmur(n) % 4 == shard] * 2)


def test_the_limit_is_that_of_the_tightest_group(here):
    (here / "cgroup").write_text("0::/slurm/job/step\n")
    (here / "slurm/job/step").mkdir(parents=True)
    (here / "slurm/job/step/memory.max").write_text("max\n")
    (here / "slurm/job/memory.max").write_text("5000000\n")
    assert resources.machine_memory(here / "cgroup", here) == 5_000_000


def test_a_limit_that_is_changed_counts_from_the_next_second(here, monkeypatch):
    (here / "cgroup").write_text("0::/\n")
    for second, limit in enumerate([5_000_000, 9_000_000]):
        (here / "memory.max").write_text(f"{limit}\n")
        monkeypatch.setattr(resources, "time", SimpleNamespace(monotonic=lambda second=second: second))
        assert resources.machine_memory(here / "cgroup", here) == limit


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [({"SLURM_MEM_PER_NODE": "64"}, 64), ({"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4"}, 40)],
)
def test_slurms_grant_is_a_limit_where_no_group_enforces_it(here, monkeypatch, variables, mebibytes):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")  # as --mem=0 sets it, for all of the node
    assert resources.machine_memory(here / "cgroup", here) > 2**30
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resources.machine_memory(here / "cgroup", here) == mebibytes * 2**20


def test_threads_and_partitions_follow_the_memory():
    assert [resources.threads_within(limit * 10**8, 16) for limit in (2, 13, 990)] == [1, 4, 16]
    assert Resources.of([(4, 1_580_000_000)]).part_size == 20_000_000


def test_sums_by_distinct_keys_are_flushed_within_a_partition(monkeypatch):
    added = []
    add = keyed_sums._Sums.add

    def watched(self, columns, origin):
        added.append(self.nbytes)
        add(self, columns, origin)

    monkeypatch.setattr(keyed_sums._Sums, "add", watched)
    rows = 140_000
    table = pa.table({"key": range(rows), "x": [n / 3 for n in range(rows)]})
    workflow = ge.Workflow(["key"] >> ops.JoinGroupby(cont_cols=["x"], stats=["std"]))
    with ge.cluster(engine="cpu", workers=1, memory_limit="40MB"):
        workflow.fit(ge.Dataset(table, part_size="10MB"))
    assert added == [0, 0, 0]  # two slices of 65,536 rows and the rest, each into an empty accumulator
