"""A job that is stopped anywhere resumes, redoes nothing that it finished, and ends with the right output."""

import errno
import gc
import itertools
import os
import pickle
import random
import shutil
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from gpu_etl.clusters import preflight
from gpu_etl.clusters.resources import Resources
from gpu_etl.execution import tasks as stage
from gpu_etl.execution.checkpoints import MISSING, Checkpoints
from gpu_etl.job import detach
from gpu_etl.job.execution import Job
from gpu_etl.ops.join import joined_tables
from gpu_etl.sources import given_table
from gpu_etl.storage import part_writer
from gpu_etl.storage.location import Location
from gpu_etl.tools.verification import verify_path
from tests import reference
from tests.jobs import WORKFLOW, digests, make_job
from tests.shortcuts import committed, figures, snapshot, written

# Tight enough that every kind of stage records its work. A run takes time with the square of its shards.
TIGHT = {"workers": 1, "memory_limit": "200kB"}


@pytest.fixture
def expected(here):
    return make_job()


class Tasks:
    """The functions of the tasks that have run to their end. Once there are `limit`, the next one is interrupted."""

    def __init__(self, monkeypatch):
        self.finished, self.limit, run = [], None, stage._run_task

        def counted(context, slot, function, *arguments):
            if len(self.finished) == self.limit:
                raise KeyboardInterrupt
            result = run(context, slot, function, *arguments)
            self.finished.append(function.__name__)
            return result

        monkeypatch.setattr(stage, "_run_task", counted)
        self.stop_counting = lambda: monkeypatch.setattr(stage, "_run_task", run)

    def stop_after(self, count, **options):
        self.finished, self.limit = [], count
        with pytest.raises(KeyboardInterrupt):
            ge.submit("job.yaml", **TIGHT | options)
        self.finished, self.limit = [], None

    def of_a_whole_run(self):
        ge.submit("job.yaml", output="whole", **TIGHT)
        whole, self.finished = self.finished, []
        return whole


@pytest.fixture
def tasks(monkeypatch):
    return Tasks(monkeypatch)


@pytest.fixture(scope="module")
def all_tasks(tmp_path_factory):
    """The functions of the tasks that the usual job runs if nothing stops it, in their order."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("whole"))
        patch.setenv("GPU_ETL_ENGINE", "cpu")
        make_job()
        return Tasks(patch).of_a_whole_run()


@pytest.mark.slow
def test_only_the_unfinished_tasks_run_again(expected, tasks, here):
    whole = tasks.of_a_whole_run()
    firsts = [whole.index(name) + 1 for name in dict.fromkeys(whole)]
    for count in [*firsts, *random.Random(0).sample(range(len(whole)), 3)]:
        tasks.stop_after(count)
        assert (ge.status("out")["state"], committed(here / "out")) == ("stopped", {})
        ge.submit("job.yaml", **TIGHT)
        assert (digests(), tasks.finished) == (expected, whole[count:])
        assert committed(here / "out") == committed(here / "whole")
        assert figures(here / "out") == figures(here / "whole")
        shutil.rmtree("out")
    assert len(firsts) == 8


@pytest.mark.parametrize("stage_name", ["scan", "merge_shards", "number_range", "probe_shard", "_write_partitions"])
@pytest.mark.parametrize(
    "later",
    [pytest.param({"workers": 3, "memory_limit": "140kB"}, marks=pytest.mark.slow), {}],
    ids=["smaller", "larger"],
)
def test_another_cluster_finishes_it(expected, tasks, all_tasks, stage_name, later):
    tasks.stop_after(all_tasks.index(stage_name) + 1)
    ge.submit("job.yaml", **later)
    assert (digests(), "_stage_file" in tasks.finished) == (expected, False)
    assert [verdict["problems"] for verdict in verify_path("out")] == [[]] * 3


def test_a_split_and_shuffled_export_resumes_in_any_stage(here, tasks):
    (here / "data").write_text("src,dst\n" + "".join(f"{n % 37},{n * n % 101}\n" for n in range(6000)))
    (here / "job.yaml").write_text(
        "inputs: {all: data}\nread: {part_size: 6000}\nsplit: {key: src, last: {test: 2}}\n"
        "features: [{columns: [[src, dst]], ops: [categorify]}]\n"
        "output: {path: out, format: marius, shuffle: full, options: {partitions: 3}}"
    )
    whole = tasks.of_a_whole_run()
    for name in ("work_on_range", "_count_parts", "shuffle_rows", "_write_files", "_build"):
        tasks.stop_after(whole.index(name) + 1)
        ge.submit("job.yaml", workers=2, memory_limit="100kB")
        assert snapshot(here / "out/edges") == snapshot(here / "whole/edges")
        assert "write_sorted_runs" not in tasks.finished or name == "work_on_range"
        shutil.rmtree("out")


def test_partitions_stay_as_they_were_first_cut(here, tasks, scheduler):
    """They decide the order under `per_partition`, and by default they follow the memory."""
    pq.write_table(pa.table({"n": range(40_000)}), "data", row_group_size=1000)
    (here / "job.yaml").write_text(
        "inputs: {train: data}\nfeatures: [{columns: [n]}]\noutput: {path: out, shuffle: per_partition}"
    )
    tasks.of_a_whole_run()
    tasks.stop_after(2)
    tasks.stop_counting()
    ge.submit("job.yaml", scheduler=scheduler)
    ge.submit("job.yaml", scheduler=scheduler, output="fresh")
    assert digests() == digests("whole") != digests("fresh")


def test_a_widened_column_is_not_found_out_again(here, tasks, monkeypatch):
    monkeypatch.setattr("gpu_etl.sources.text.source.SAMPLE_BYTES", 128)
    (here / "data").write_text("key,n\n" + "1,1\n" * 3000 + "x,3\n")
    (here / "job.yaml").write_text(WORKFLOW.replace(", valid: data/day_1", ""))
    with pytest.warns(ge.GpuEtlWarning, match="Starting again with it as string"):
        whole = tasks.of_a_whole_run()
        tasks.stop_after(len(whole) - 1)
    with pytest.warns(ge.GpuEtlWarning, match="Starting again with it as string"):
        ge.submit("job.yaml", **TIGHT)
    assert (tasks.finished, written("out/train")["key"].to_pylist()) == (whole[-1:], [3] * 3000 + [4])


def same_size_and_time(here):
    path = here / "data/day_1"
    before = path.stat()
    path.write_text(path.read_text()[:-2] + ("1\n" if path.read_text()[-2] == "0" else "0\n"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda here: make_job(seed=1),
        lambda here: (here / "data/day_2").write_text("key,n\n1,1\n"),
        lambda here: (here / "job.yaml").write_text(WORKFLOW.replace("categorify", "categorify: {max_size: 9}")),
        same_size_and_time,
    ],
)
def test_a_change_is_noticed_and_no_old_part_is_used(expected, tasks, all_tasks, here, change):
    tasks.stop_after(len(all_tasks) - 1)
    change(here)
    with pytest.warns(ge.GpuEtlWarning, match="have changed since the unfinished run"):
        ge.submit("job.yaml")
    ge.submit("job.yaml", output="fresh")
    assert (digests() == digests("fresh") != expected, sorted(os.listdir("out"))) == (
        True,
        ["report.html", "report.json", "train", "valid", "workflow"],
    )


def test_an_input_that_changes_during_the_run_is_never_committed(expected, here, monkeypatch):
    finish = part_writer.PartWriter.finish
    monkeypatch.setattr(part_writer.PartWriter, "finish", lambda self: os.utime("data/day_0") or finish(self))
    with pytest.raises(ge.DataError, match="day_0 changed while the job ran"):
        ge.submit("job.yaml")
    assert list(snapshot(here / "out")) == ["_work/run-0.json"]  # no work is kept, in case the file is put back


def test_no_task_records_work_on_a_file_that_has_been_swapped(expected, tasks, here, monkeypatch):
    monkeypatch.setattr(Job, "check_cluster", lambda job, cluster: os.utime("data/day_0", (1, 1)))
    with pytest.raises(ge.DataError, match="day_0 changed while the job ran"):
        ge.submit("job.yaml")
    assert tasks.finished == []


def test_a_file_that_two_inputs_share_is_unpacked_once(expected, tasks, here):
    (here / "job.yaml").write_text(WORKFLOW + "fit_on: [train, valid]\n")
    assert tasks.of_a_whole_run().count("_stage_file") == 1


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_files_that_a_power_cut_emptied_are_made_again(expected, tasks, all_tasks, here, seed):
    rng = random.Random(seed)
    tasks.stop_after(rng.randrange(10, len(all_tasks)))
    files = sorted(path for path in here.glob("out/_work/gpu-etl-*/**/*") if path.is_file())
    for path in rng.sample(files, len(files) // 4):
        path.write_bytes(b"")
    ge.submit("job.yaml", **TIGHT)
    assert (digests(), [verdict["problems"] for verdict in verify_path("out")]) == (expected, [[]] * 3)


@pytest.mark.filterwarnings("ignore:.*goes with the old job")
@pytest.mark.parametrize("out", ["out", "memory://commits/out"])
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
def test_a_commit_that_replaces_an_output_resumes_from_any_step(here, tasks, monkeypatch, out, stride):
    folder, old = Location.of(out), make_job(here / "old", seed=1, rows=9)
    new = make_job(rows=9)
    (here / "old/job.yaml").write_text(WORKFLOW.replace("valid:", "retired:"))
    for allowed in itertools.count(0, stride):
        ge.submit("old/job.yaml", output=out, overwrite=True)
        steps = itertools.count()

        def dying(step, steps=steps, allowed=allowed):
            def call(self, *target, **options):
                touches_output = "/_work/" not in (target or [self])[0].path or options
                if touches_output and folder.holds(self) and next(steps) >= allowed:
                    raise KeyboardInterrupt
                step(self, *target, **options)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Location, "move_to", dying(Location.move_to))
            patch.setattr(Location, "remove", dying(Location.remove))
            try:
                ge.submit("job.yaml", output=out, overwrite=True)
                break
            except KeyboardInterrupt:
                pass
        if (folder / "train/_manifest.json").exists():
            manifest = (folder / "train/_manifest.json").read_json()
            assert manifest["fingerprint"] in (old[0], new[0])
            assert verify_path(folder / "train")[0]["problems"] == []
        tasks.finished, was_committing = [], (folder / "train/_unfinished.json").exists()
        summary = ge.submit("job.yaml", output=out, overwrite=True)
        assert summary["outputs"]["train"]["fingerprint"] == new[0]
        assert not (tasks.finished and was_committing)
        assert [child.name for child in folder.children()] == [
            "report.html",
            "report.json",
            "train",
            "valid",
            "workflow",
        ]
        assert [verdict["problems"] for verdict in verify_path(folder)] == [[]] * 3
    assert allowed > 25
    folder.remove(recursive=True)


def test_ctrl_c_lets_a_commit_finish(expected, monkeypatch):
    move, signals = Location.move_to, iter([signal.SIGINT])

    def interrupted(self, target):
        if target.name == "part-00000.parquet":
            list(map(signal.raise_signal, signals))
        move(self, target)

    monkeypatch.setattr(Location, "move_to", interrupted)
    assert (ge.submit("job.yaml")["status"], digests(), list(signals)) == ("done", expected, [])


def test_a_full_disk_leaves_the_earlier_output_and_the_finished_work(expected, tasks, here, monkeypatch):
    ge.submit("job.yaml")
    before, new, write = committed(here / "out"), make_job(seed=1), part_writer._ChecksummedFile.write

    def full(self, data):
        if "_write_partitions" in tasks.finished:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, data)

    tasks.finished = []
    with monkeypatch.context() as patch, pytest.raises(ge.DataError, match=r"(?s)No space left.*Free some space"):
        patch.setattr(part_writer._ChecksummedFile, "write", full)
        ge.submit("job.yaml", overwrite=True, workers=1)
    assert (committed(here / "out"), ge.status("out")["error"][:13]) == (before, "No space left")
    tasks.finished = []
    ge.submit("job.yaml", overwrite=True)
    assert (digests(), set(tasks.finished)) == (new, {"_write_partitions"})


def test_work_dir_is_shared_by_jobs_and_left_as_it_was(expected, tasks, here):
    (here / "job.yaml").write_text(WORKFLOW + "work_dir: scratch\n")
    tasks.stop_after(5)
    (here / "scratch/notes").write_text("mine")
    ge.submit("job.yaml", output="other", **TIGHT)
    tasks.finished = []
    ge.submit("job.yaml", **TIGHT)
    assert (digests(), "_stage_file" in tasks.finished, os.listdir("scratch")) == (expected, False, ["notes"])


@pytest.mark.parametrize(("source", "out"), [("data", "data/out"), ("'data/**'", "data/out"), ("data", "data")])
def test_output_inside_the_input_is_not_read_back(here, source, out):
    (here / "data").mkdir()
    pq.write_table(pa.table({"n": [1, 2]}), "data/a.parquet")
    (here / "job.yaml").write_text(f"inputs: {{train: {source}}}\nfeatures: [{{columns: [n]}}]\noutput: {out}")
    assert [ge.submit("job.yaml")["status"] for _ in range(2)] == ["done", "already done"]
    assert ge.submit("job.yaml", overwrite=True)["outputs"]["train"]["rows"] == 2


@pytest.mark.parametrize("setting", ["output: data/2025", "output: out\nwork_dir: data/2025"])
def test_the_users_own_files_in_there_are_still_read(here, setting):
    for year in ("2024", "2025"):
        (here / "data" / year).mkdir(parents=True)
        (here / "data" / year / "x.csv").write_text("n\n1\n2\n")
    (here / "job.yaml").write_text(f"inputs: {{train: data}}\nfeatures: [{{columns: [n]}}]\n{setting}")
    assert [ge.submit("job.yaml", overwrite=True)["outputs"]["train"]["rows"] for _ in range(2)] == [4, 4]


def test_python_refuses_to_write_over_what_its_search_took_in(here):
    (here / "data").mkdir()
    pq.write_table(pa.table({"n": [1, 2]}), "data/a.parquet")
    ge.Dataset("data").to_parquet("data/out")
    with pytest.raises(ge.DataError, match="data/out is an output of gpu-etl"):
        ge.Dataset("data")
    assert ge.Dataset(["data/*.parquet", "data/out"]).to_arrow()["n"].to_pylist() == [1, 2, 1, 2]
    (here / "data/a.parquet").unlink()
    again = ge.Dataset("data")
    with pytest.raises(ge.OutputError, match="rows would be doubled"):
        again.to_parquet("data/out", overwrite=True)


class _RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_record_can_neither_run_code_nor_name_a_foreign_file(here):
    folder = Location.of(here / "work")
    records = Checkpoints(folder, [folder], [])
    records.slot("code").file.write(pickle.dumps(_RunsCode()))
    records.slot("path").write(folder / "../secret")
    records.slot("plain").write({"a": [1, pa.array(["é"])]})
    found = Checkpoints(folder, [folder], []).load(["code", "path", "plain"], with_files=False)
    assert (found, os.listdir(here)) == ([MISSING, MISSING, {"a": [1, pa.array(["é"])]}], ["work"])


def test_a_job_that_folds_and_groups_resumes_under_another_limit(here, tasks):
    pq.write_table(pa.table({"k": [n * n % 50 for n in range(600)], "y": range(600)}), "data", row_group_size=200)
    (here / "job.yaml").write_text("""
inputs: {train: data}
features:
  - {name: lag, keep: false, columns: y, ops: [filter: y > 9, difference_lag: k]}
  - {name: te, keep: false, from: lag, ops: [target_encoding: y]}
  - {from: [lag, te], ops: [groupby: k]}
output: out
""")
    whole = tasks.of_a_whole_run()
    for name in "write_sorted_runs", "work_on_range", "_write_partitions":
        tasks.stop_after(len(whole) - whole[::-1].index(name) - 1)
        ge.submit("job.yaml", **TIGHT | {"memory_limit": "140kB"})
        assert (digests(), len(tasks.finished) < len(whole) / 2) == (digests("whole"), True)
        shutil.rmtree("out")


@pytest.fixture
def joined(here, monkeypatch):
    """A job whose table lies in temporary files, and has two rows for each even key. Gives the job's digests."""
    monkeypatch.setattr(given_table, "HELD_BYTES", 0)
    monkeypatch.setattr(given_table, "CHUNK_BYTES", 4000)
    pq.write_table(pa.table({"k": range(500)}), "data", row_group_size=200)
    pq.write_table(pa.table({"k": [n * 2 % 600 for n in range(600)], "v": range(600)}), "table")
    features = "[{columns: k, ops: [join_external: {df_ext: table, on: k, how: inner}]}]"
    (here / "job.yaml").write_text(f"inputs: {{train: data}}\nfeatures: {features}\noutput: out\n")
    rows = [{"k": k, "v": k // 2 + later} for k in range(0, 500, 2) for later in (0, 300)]
    return reference.digests({"k": "int64", "v": "int64"}, rows)


def test_a_join_to_a_large_table_resumes_under_another_limit(joined, tasks):
    whole = tasks.of_a_whole_run()
    for name in "partition_table", "partition_keys", "probe_shard", "_write_partitions":
        tasks.stop_after(len(whole) - whole[::-1].index(name) - 1)
        ge.submit("job.yaml", **TIGHT | {"memory_limit": "190kB"})
        assert (digests(), len(tasks.finished) < len(whole) / 2) == (joined, True)
        shutil.rmtree("out")
    tasks.stop_after(whole.index("probe_shard") + 1)
    ge.submit("job.yaml", workers=1)
    assert digests() == joined


def test_workers_that_cannot_see_the_clients_temporary_files_are_sent_the_table(joined, scheduler, monkeypatch):
    monkeypatch.setattr(Resources, "table_budget", 0)
    monkeypatch.setattr(preflight, "all_see", lambda client, file: False)
    ge.submit("job.yaml", scheduler=scheduler)
    assert digests() == joined
    assert ge.Workflow.load("out/workflow").transform_rows([{"k": 2}]) == [{"k": 2, "v": 1}, {"k": 2, "v": 301}]


def test_a_detached_job_does_not_need_the_clients_temporary_files(joined, monkeypatch):
    orders = []
    monkeypatch.setattr(detach, "_start_here", lambda order: orders.append(pickle.dumps(order)))
    ge.submit("job.yaml", detach=True)
    gc.collect()
    order = pickle.loads(orders[0])
    assert not joined_tables(order.file.graph)[0].chunks[0].location.exists()
    assert order.carry_out(lambda: ge.cluster(workers=1)) is None
    assert digests() == joined
