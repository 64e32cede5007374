import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_etl as ge
from tests.shortcuts import written

GOOD = """\
version: 1
inputs:
  train: data.csv
read:
  dtypes: {C1..C2: hex}
features:
  - columns: [C1..C2]
    ops:
      - categorify:
          max_size: 100
  - columns: [n]
    ops:
      - fill_missing
      - clip: {min_value: 0}
output:
  path: out
  shuffle: none
"""


@pytest.fixture
def job(here):
    (here / "data.csv").write_text("C1,C2,n\nff,0a,-1\n0a,0a,\n0a,,7\n")

    def submit(text, **options):
        (here / "job.yaml").write_text(text)
        return ge.submit("job.yaml", **options)

    return submit


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("features:", "feature:", 6, "no option 'feature'. Did you mean 'features'"),
        ("version: 1", "version: 2", 1, "reads version 1"),
        ("categorify:", "categorise:", 9, "no operator 'categorise'. Did you mean 'categorify'"),
        ("max_size:", "maxsize:", 10, "no option 'maxsize'. Did you mean 'max_size'"),
        ("100", "lots", 10, "max_size: expected a whole number, but got 'lots'"),
        ("100", "2", 10, "max_size is 2"),
        ("          max_size", "        max_size", 9, "Indent 'max_size'"),
        ("{min_value: 0}", "{}", 14, "min_value, max_value or both"),
        ("{min_value: 0}", "0", 14, "clip takes a mapping"),
        ("hex}", "hexx}", 5, "Did you mean 'hex'"),
        ("{C1..C2: hex}", "{C1..C3: hex}", 5, "names 'C3', which is not a column"),
        ("  dtypes:", "  dtype:", 5, "Did you mean 'dtypes'"),
        ("[C1..C2]", "[C2..C1]", 7, "runs backwards"),
        ("columns: [n]", "columns: [nn]", 11, "no column 'nn'. Did you mean 'n'"),
        ("columns: [n]", "colums: [n]", 11, "Did you mean 'columns'"),
        ("columns: [n]", "from: nowhere", 11, "no earlier branch"),
        ("columns: [n]", "columns: [C1]", 6, "Rename"),
        ("- fill_missing", "- fill_missing: {fill_val: x}", 13, "Give a number"),
        ("shuffle: none", "shuffle: per_partion", 17, "Did you mean 'per_partition'"),
        ("shuffle: none", "files: 0", 17, "files: expected greater than or equal to 1"),
        ("shuffle: none", "dtypes: {m: int32}", 17, "no output column 'm'"),
        ("shuffle: none", "path: again", 17, "'path' is given twice"),
        ("  path: out\n", "", 15, "needs the key 'path'"),
        ("data.csv", "dta.csv", 3, "No file matches dta.csv"),
        ("data.csv", "${DAY}.csv", 3, "Pass --var DAY=VALUE"),
        ("train:", "workflow:", 3, "cannot be one"),
        ("version: 1", "fit_on: [trian]", 1, "Did you mean 'train'"),
        ("version: 1", "cluster: {engine: cuda}", 1, "Choose from: auto, gpu, cpu"),
        ("version: 1", "cluster: {memory_limit: big}", 1, "not a size"),
        ("  path: out", "\tpath: out", 16, "not valid YAML"),
        ("path: out", "path: !!python/name:os.system", 16, "has no meaning"),
    ],
)
def test_a_mistake_is_refused_with_its_line(job, here, old, new, line, message):
    assert old in GOOD
    with pytest.raises(ge.WorkflowError) as error:
        job(GOOD.replace(old, new))
    assert str(error.value).startswith(f"job.yaml, line {line}: ")
    assert message in str(error.value)
    assert not (here / "out").exists()


def test_the_file_is_checked_before_its_inputs_are_looked_for(job):
    with pytest.raises(ge.WorkflowError, match="no operator 'fill'"):
        job(GOOD.replace("data.csv", "absent.csv").replace("fill_missing", "fill"))


def test_variables_stand_anywhere_and_cannot_change_the_structure(job):
    text = GOOD.replace("min_value: 0", "min_value: ${LOW}").replace("path: out", "path: ${OUT}/$${x}  # ${NOT_SET}")
    job(text, variables={"LOW": 2, "OUT": "a, b #c"})
    assert written("a, b #c/${x}/train")["n"].to_pylist() == [2, 2, 7]


def test_paths_start_from_the_file_and_names_stay_text(here):
    (here / "jobs").mkdir()
    (here / "jobs/data.csv").write_text("no,007,1,on\na,b,c,d\n")
    text = "inputs: {a: data.csv}\nread: {header: true}\nfeatures: [{columns: [on, no, 007, 1]}]\noutput: {path: out}"
    (here / "jobs/job.yaml").write_text(text)
    ge.submit("jobs/job.yaml")
    assert written("jobs/out/a").to_pydict() == {"on": ["d"], "no": ["a"], "007": ["b"], "1": ["c"]}


def test_other_inputs_have_their_own_options_and_may_lack_the_target(job, here):
    (here / "test.tsv").write_text("0A\t77\n")
    text = """
        inputs:
          train: data.csv
          test: {path: test.tsv, read: {names: [C1..C2]}}
        read: {dtypes: {C1..C2: hex, n: int32}}
        features: [{columns: [C1..C2], ops: [categorify]}, {columns: [n], tags: [target]}]
        output: {path: out, dtypes: {n: float32, C1..C2: int16}}
    """
    job(text)
    assert written("out/test") == pa.table({"C1": pa.array([3], "int16"), "C2": pa.array([2], "int16")})
    assert written("out/train")["n"] == pa.chunked_array([[-1, None, 7]], "float32")


def test_a_fit_may_cover_several_inputs_in_any_format(job):
    pq.write_table(pa.table({"n": pa.array([7, 9, 9, 9], "int32")}), "more.parquet")
    job("""
        inputs: {a: data.csv, b: more.parquet}
        fit_on: [a, b]
        features: [{columns: [n], ops: [categorify]}]
        output: {path: out}
    """)
    assert (written("out/a")["n"].to_pylist(), written("out/b")["n"].to_pylist()) == ([5, 1, 4], [4, 3, 3, 3])


BOMB = "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else 'x'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "more than 1,000,000 values"),
        ("version: &a [*a]", "more than 1,000,000 values"),
        ("a: [" + "C1..C99999, " * 20 + "]", "more than 1,000,000 values"),
        ("a: " + "[" * 100_000, "levels"),
        ("#" * 2_000_001, "2 MB|2,000,000"),
        (GOOD.replace("columns: [n]", "columns: [n1..n999999999999]"), "more than 100,000 columns"),
    ],
    ids=range(6),
)
def test_what_is_past_a_limit_is_refused(job, text, message):
    with pytest.raises(ge.WorkflowError, match=message):
        job(text)
