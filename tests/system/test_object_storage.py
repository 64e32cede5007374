"""Inputs, outputs, scratch space and saved workflows on a real S3 server, on loopback."""

import json
import random
import re
import sys
import uuid
from contextlib import suppress

import deltalake
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog import load_catalog

import gpu_etl as ge
from gpu_etl.execution import sharing
from tests.jobs import WORKFLOW, make_job
from tests.runtime.test_out_of_core import DISK_PATHS, functions
from tests.shortcuts import written
from tests.storage_contract import StorageContract, Store
from tests.system.processes import CREDENTIALS, Processes, free_ports, s3_server, wait_for
from tests.system.reader import watching
from tests.system.test_faults import SEED, saboteur
from tests.test_install import ROOT, call

KEY, SECRET = CREDENTIALS.values()


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("s3"), free_ports(4)
    options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{ports[-1]}"}

    def is_ready():
        with suppress(Exception):
            fs = fsspec.filesystem("s3", **options)
            fs.makedirs("data", exist_ok=True)
            return fs.pipe_file("data/ready", b"!")

    with Processes(folder) as running:
        running.start(*s3_server(folder / "disk", "127.0.0.1", ports), env=CREDENTIALS)
        wait_for(is_ready)
        yield options


class Bucket:
    def __init__(self, options, here):
        self.fs, self.path = fsspec.filesystem("s3", use_listings_cache=False, **options), f"data/{uuid.uuid4().hex}"
        self._options, self._here = options, here
        self.flags = [word for pair in options.items() for word in ("--storage-option", "=".join(pair))]

    def make_job(self, **more):
        """With the output inside the input's folder."""
        expected = make_job(**more)
        for name in ("day_0", "day_1"):
            self.fs.pipe_file(f"{self.path}/{name}", (self._here / "data" / name).read_bytes())
        workflow = WORKFLOW.replace(": data", f": s3://{self.path}").replace(": out", f": s3://{self.path}/out")
        (self._here / "job.yaml").write_text(
            workflow.replace("3000}", f"3000, storage_options: {json.dumps(self._options)}}}")
        )
        return expected

    def secrets_in_files(self):
        return [
            path for path in self.fs.find(self.path) if any(s.encode() in self.fs.cat_file(path) for s in (KEY, SECRET))
        ]


@pytest.fixture
def bucket(options, here):
    return Bucket(options, here)


def test_every_disk_path_works_through_the_bucket(bucket, cli, stages):
    expected = bucket.make_job()
    train = ge.submit("job.yaml", workers=1, memory_limit="400kB")["outputs"]["train"]
    assert functions(stages) >= DISK_PATHS | {"_stage_file"}
    assert (train["fingerprint"], train["order_digest"]) == expected
    assert ge.submit("job.yaml")["status"] == "already done"
    for command in ("verify", "inspect", "status"):
        assert cli(command, f"s3://{bucket.path}/out", *bucket.flags).exit_code == 0
    assert not any("_work" in path for path in bucket.fs.find(bucket.path))


class TestS3(StorageContract):
    @pytest.fixture
    def store(self, bucket, options):
        return Store(f"s3://{bucket.path}", bucket.fs, bucket.path, options)


@pytest.mark.parametrize("turn", range(3))
def test_an_overwrite_that_is_killed_while_it_commits_resumes(bucket, processes, turn):
    old = bucket.make_job(seed=1)
    ge.submit("job.yaml")
    new, step = bucket.make_job(), 10 * turn + random.Random(f"{SEED} {turn}").randrange(10)
    with watching(bucket.fs, f"{bucket.path}/out/train", [old, new]) as look:
        saboteur(processes, "commit", step, "SIGKILL", 0, "submit", "job.yaml", "--overwrite").ends_with(-9)
        look()
        again = processes.gpu_etl("submit", "job.yaml", "--overwrite").ends_with(0)
        look()
    assert (new[0] in again.stdout, "write train" in again.stderr) == (True, False)
    assert not any("/_work" in path or "unfinished" in path for path in bucket.fs.find(bucket.path))


def test_credentials_reach_no_log_and_no_file(bucket, processes, here, monkeypatch):
    bucket.make_job()
    job = (here / "job.yaml").read_text()
    (here / "job.yaml").write_text(job.replace("normalize", "log: {offset: 0}"))
    _, address = processes.cluster("--debug")
    monkeypatch.setattr(sharing, "INLINE_BYTES", 0)
    with pytest.raises(ge.DataError, match="-inf"):
        ge.submit("job.yaml", scheduler=address)
    assert any("/shared-" in path for path in bucket.fs.find(bucket.path))
    processes.gpu_etl("submit", "job.yaml", "--scheduler", address, "--detach", "--debug").ends_with(0, 1)
    processes.gpu_etl("status", f"s3://{bucket.path}/out", "--watch", *bucket.flags).ends_with(1)
    assert bucket.secrets_in_files() == []

    (here / "job.yaml").write_text(job)
    processes.gpu_etl("submit", "job.yaml", "--json", "--debug").ends_with(0)
    for text, status, message in [
        (job.replace(SECRET, SECRET + "x"), 1, "Storage failed"),
        (job.replace("read: {", "read: [{").replace("}}\n", "}}]\n", 1), 2, "read: expected a mapping"),
        (job.replace("s3://", f"s3://{KEY}:{SECRET}@"), 2, "not the URL"),
    ]:
        (here / "job.yaml").write_text(text)
        assert message in processes.gpu_etl("submit", "job.yaml").ends_with(status).stderr
    logs = "".join(process.stdout + process.stderr for process in processes.started)
    assert (bucket.secrets_in_files(), SECRET in logs, KEY in logs) == ([], False, False)


def test_the_ranking_example_reads_a_partitioned_delta_table_with_a_struct(bucket, options, here):
    example = ROOT / "examples/ranking"
    call(sys.executable, example / "make_data.py", here / "data", "--requests", "100")
    workflow = (example / "workflow.yaml").read_text()
    (here / "job.yaml").write_text(workflow)
    from_files = ge.submit("job.yaml", output="plain")["outputs"]

    flat = pq.read_table("data/impressions")
    visit = pa.StructArray.from_arrays([flat["ts"].combine_chunks()], ["ts"])
    nested = flat.drop_columns("ts").append_column("visit", visit).append_column("day", flat["ts"].cast("date32"))
    url = f"s3://{bucket.path}/impressions"
    store = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "aws_endpoint_url": options["endpoint_url"]}
    store |= {"aws_region": "us-east-1", "allow_http": "true", "aws_s3_allow_unsafe_rename": "true"}
    deltalake.write_deltalake(url, nested[:50], partition_by="day", storage_options=store)
    deltalake.write_deltalake(url, nested, mode="overwrite", storage_options=store)

    table = json.dumps({"path": url, "read": {"storage_options": options}})
    (here / "job.yaml").write_text(re.sub(r"\bts\b", "visit.ts", workflow).replace("data/impressions", table))
    from_table = ge.submit("job.yaml", output="from-table")["outputs"]
    assert from_table["valid"]["rows"] == from_files["valid"]["rows"] == 3 * 100 * 6
    for name in ("train", "valid"):
        assert written(f"from-table/{name}").columns == written(f"plain/{name}").columns
    assert json.loads((here / "from-table/valid/_manifest.json").read_text())["source"]["version"] == 1


def test_an_iceberg_table_is_read_from_the_bucket(bucket, options, here):
    store = {"s3.endpoint": options["endpoint_url"], "s3.access-key-id": KEY, "s3.secret-access-key": SECRET}
    store |= {"s3.region": "us-east-1", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    catalog = load_catalog("s3", type="sql", uri=f"sqlite:///{here}/db", warehouse=f"s3://{bucket.path}", **store)
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.clicks", pa.schema({"n": pa.int64()}))
    table.append(pa.table({"n": [1, 2, 3]}))
    table.delete("n = 2")
    assert ge.Dataset(table.location(), storage_options=options).to_arrow()["n"].to_pylist() == [1, 3]


def test_a_partitioned_output_is_replaced_whole_in_the_bucket(bucket, options):
    out = f"s3://{bucket.path}/out"
    for sites in (["a/b", "c"], ["c", "d e"]):
        rows = pa.table({"n": [1, 2], "site": sites})
        ge.Dataset(rows).to_parquet(out, partition_by="site", overwrite=True, storage_options=options)
        assert ge.Dataset(out, storage_options=options).to_arrow() == rows
