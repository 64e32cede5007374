"""The storage contract on the stores that need no server installed, and the ways in which stores misbehave."""

import errno
import functools
import http.server
import itertools
import os
import re
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.memory import MemoryFileSystem

import gpu_etl as ge
from gpu_etl.storage import location
from gpu_etl.storage.location import Location
from tests.storage_contract import ReadingContract, StorageContract, Store, csv_of, parquet_of

pytestmark = pytest.mark.usefixtures("here")


class OverArrow(ArrowFSWrapper):
    """What `hdfs://` is, with a disk in place of HDFS."""

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


class Bucket(MemoryFileSystem):
    """An object store under a name that gpu-etl has never heard of."""

    protocol = "bucket"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))


fsspec.register_implementation("overarrow", OverArrow, clobber=True)
fsspec.register_implementation("bucket", Bucket, clobber=True)


def on_disk(here, prefix=""):
    (here / "store").mkdir()
    return Store(f"{prefix}{here}/store", fsspec.filesystem("file"), f"{here}/store")


@pytest.fixture
def arrow(here):
    return on_disk(here, "overarrow://")


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(location, "RETRY_SECONDS", (0, 0))
    name = uuid.uuid4().hex
    return Store(f"bucket://{name}", MemoryFileSystem(), f"/{name}")


class TestDisk(StorageContract):
    @pytest.fixture
    def store(self, here):
        return on_disk(here)


class TestArrow(StorageContract):
    @pytest.fixture
    def store(self, arrow):
        return arrow


class Handler(http.server.SimpleHTTPRequestHandler):
    """It serves a folder, with only the features that its server has."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        features, file = self.server.features, Path(self.translate_path(self.path))
        if "signed" in features and not self.path.endswith("?sig=1"):
            return self.send_error(403)
        if "home" in features and not file.exists():
            self.send_response(302)
            self.send_header("Location", "/")
            return self.end_headers()
        if "strict" in features and not file.exists():
            return self.send_error(400)
        if not file.is_file():
            return super().do_GET()
        data, headers, status = file.read_bytes(), {}, 200
        edition = self.server.editions.setdefault(data, len(self.server.editions))
        if "ranges" in features and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        self.server.downloads += "Range" not in self.headers
        offered = {"Content-Length": len(data), "ETag": f'"{edition}"', "Last-Modified": self.date_time_string(edition)}
        self.send_response(status)
        for name, value in (headers | {name: offered[name] for name in features & offered.keys()}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def web_store(here, features):
    store = on_disk(here)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=here)) as server:
        server.features, server.editions, server.downloads = set(features.split()), {}, 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        store.url = f"http://127.0.0.1:{server.server_port}/store"
        try:
            yield store, server
        finally:
            server.shutdown()


class TestWeb(ReadingContract):
    @pytest.fixture(
        params=[
            "ranges Content-Length ETag",
            pytest.param("ranges Content-Length Last-Modified", marks=pytest.mark.slow),
            pytest.param("ranges Content-Length", marks=pytest.mark.slow),
            pytest.param("Content-Length Last-Modified", marks=pytest.mark.slow),
            "nothing",
        ]
    )
    def store(self, here, request):
        with web_store(here, request.param) as (store, _):
            yield store


@pytest.mark.parametrize(("features", "downloads"), [("ranges Content-Length ETag", 0), ("ETag", 1), ("nothing", 1)])
def test_a_file_is_downloaded_at_most_once_for_all_its_partitions(here, features, downloads):
    with web_store(here, features) as (store, server):
        store.put("a.csv", csv_of(range(1000)))
        assert (store.read("a.csv", part_size=300), server.downloads) == (list(range(1000)), downloads)


def test_workers_download_for_themselves(here, scheduler):
    with web_store(here, "nothing") as (store, _), ge.cluster(scheduler=scheduler):
        for numbers in (range(1000, 2000), range(2000, 3000)):
            store.put("a.csv", csv_of(numbers))
            assert store.read("a.csv", part_size=2000) == list(numbers)


def test_a_signed_url_needs_no_other_file_and_a_refusal_is_no_missing_input(here):
    with web_store(here, "signed ranges Content-Length ETag") as (store, _):
        store.put("a.parquet", parquet_of([1, 2]))
        assert store.read("a.parquet?sig=1") == [1, 2]
        for name in ("a.parquet", "a.parquet?sig=expired"):
            with pytest.raises(ge.DataError, match="Storage failed: 403"):
                store.read(name)


@pytest.mark.parametrize("features", ["home", "strict"])
def test_a_server_need_not_answer_404_for_an_unknown_path(here, features):
    with web_store(here, features) as (store, _):
        store.put("data/a.parquet", parquet_of([1]))
        assert store.read("data") == store.read("data/*.parquet") == store.read("data/a.parquet") == [1]
        with pytest.raises(ge.InputNotReady, match="has no _SUCCESS"):
            store.read("data", require="_SUCCESS")


def test_an_index_page_may_link_to_more_than_files(here):
    with web_store(here, "nothing") as (store, _):
        store.put("data/a.csv", csv_of([1]))
        links = "/", "?C=N", "a.csv", "mailto:admin@example.invalid"
        store.put("data/index.html", "".join(f'<a href="{link}">link</a>' for link in links).encode())
        assert store.read("data") == [1]


def test_a_web_server_is_no_place_for_output(here):
    with web_store(here, "nothing") as (store, _), pytest.raises(ge.DataError, match="can only be read"):
        store.write("out", [1])


def test_a_file_that_lands_as_an_empty_folder_is_removed_stays(arrow, monkeypatch):
    arrow.fs.mkdir(f"{arrow.path}/folder")
    move, latecomers = Location.move_to, ["folder/late"]

    def moving(self, target):
        while latecomers:
            arrow.put(latecomers.pop(), b"mine")
        move(self, target)

    monkeypatch.setattr(Location, "move_to", moving)
    arrow.location("folder").remove_if_empty()
    assert arrow.get("folder/late") == b"mine"


def test_a_claim_left_by_a_dead_process_does_not_block_the_lease(arrow, monkeypatch):
    monkeypatch.setattr(location, "CLAIM_SECONDS", 0.1)
    arrow.put(f"work/.{'0' * 32}.claim", b"dead")
    assert (arrow.location("work/lease").create(b"ours"), arrow.names("work")) == (True, ["lease"])


def test_any_store_is_opened_without_a_cache_of_listings(bucket):
    assert not bucket.location("a").fs.dircache.use_listings_cache


def test_a_password_in_a_url_is_refused_where_it_would_be_taken_for_a_path():
    with pytest.raises(ge.WorkflowError, match="not the URL"):
        Location.of("bucket://me:hunter2@data/a.csv", {"secret": "hunter2"})
    assert Location.of("overarrow://node:8020/home/me@work/a.csv").path == "/home/me@work/a.csv"


def test_a_copy_that_the_store_has_only_begun_is_waited_for(bucket, monkeypatch):
    copy = Bucket.cp_file
    monkeypatch.setattr(Bucket, "cp_file", lambda *paths: threading.Timer(0.05, copy, paths).start())
    bucket.put("new", b"new")
    bucket.put("target", b"old")
    bucket.location("new").move_to(bucket.location("target"))
    assert (bucket.get("target"), bucket.location("new").exists()) == (b"new", False)


def test_a_copy_that_never_ends_keeps_its_source(bucket, monkeypatch):
    monkeypatch.setattr(location, "COPY_SECONDS", 0)
    bucket.put("data/day.csv", csv_of(range(5)))
    copy = Bucket.cp_file

    def stuck(fs, source, target):
        return fs.pipe_file(target, b"") if target.endswith(".parquet") else copy(fs, source, target)

    with monkeypatch.context() as patch, pytest.raises(ge.DataError, match="did not finish its copy"):
        patch.setattr(Bucket, "cp_file", stuck)
        bucket.submit(f"{bucket.url}/out")
    assert "_manifest.json" not in bucket.names("out/train")
    monkeypatch.setattr("gpu_etl.job.execution.Job._produce", None)
    bucket.submit(f"{bucket.url}/out")
    assert bucket.numbers("out/train") == list(range(5))


@pytest.mark.parametrize("mode", ["create", "overwrite"])
@pytest.mark.parametrize(
    ("is_stored", "error"),
    [(False, OSError(errno.EBUSY, "409")), (True, OSError(errno.EIO, "500")), (True, OSError(errno.EINVAL, "412"))],
    ids=["conflict", "stored but answered 500", "stored and then sent again"],
)
def test_one_bad_answer_about_the_lease_does_not_fail_the_job(bucket, monkeypatch, mode, is_stored, error):
    bucket.put("data/day.csv", csv_of(range(5)))
    put, faults, faulty_mode = Bucket.pipe_file, itertools.count(), mode

    def faltering(fs, path, data, mode="overwrite"):
        is_fault = os.path.basename(path) == "run-0.json" and mode == faulty_mode and next(faults) == 0
        if is_stored or not is_fault:
            put(fs, path, data, mode=mode)
        if is_fault:
            raise error

    monkeypatch.setattr(Bucket, "pipe_file", faltering)
    assert (bucket.submit(f"{bucket.url}/out")["status"], bucket.numbers("out/train")) == ("done", list(range(5)))
    assert next(faults) > 0
