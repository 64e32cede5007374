import bz2
import errno
import gc
import gzip
import zipfile

import pyarrow as pa
import pytest
from isal import igzip

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.sources.text import source as text_source
from tests.shortcuts import read_text

pytestmark = pytest.mark.usefixtures("engine", "here")

CLEAN = "id,word,x\n1,NA,0.5\n2,,NA\n,é,-3\n"
TABLE = pa.table({"id": [1, 2, None], "word": ["NA", None, "é"], "x": [0.5, None, -3.0]})


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(text_source, "SAMPLE_BYTES", 64)


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("part_size", [3, 16, "1MB"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "|"),
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        '"id","word","x"\n"1","NA","0.5"\n2,"",NA\n,"é",-3\n',
        gzip.compress(CLEAN[:12].encode()) + gzip.compress(CLEAN[12:].encode()),
        bz2.compress(CLEAN.encode()),
        pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    ],
    ids=range(12),
)
def test_the_format_is_told_from_the_content(text, part_size):
    assert read_text(text, "data.parquet", part_size=part_size) == TABLE


def test_names_fit_files_with_a_header_and_without(here):
    (here / "day_10").write_text(",é,-3\n")
    (here / "day_2").write_text("WORD,x,id\n,NA,2\n")
    (here / "day_1").write_text("1\tNA\t0.5\n")
    (here / "day_3").write_text("")
    (here / "_SUCCESS").write_text("{}")
    for path in (".", "day_*", "*"):
        assert ge.Dataset(path, names=["id", "word", "x"]).to_arrow() == TABLE
    assert ge.Dataset(["day_10", "day_1"], names=["id", "word", "x"]).to_arrow()["x"].to_pylist() == [-3, 0.5]


def test_a_header_with_other_names_is_not_dropped_in_silence():
    with pytest.warns(ge.GpuEtlWarning, match="was taken for a header"):
        assert read_text("p,q\n1,2\n", names=["a", "b"]).to_pydict() == {"a": [1], "b": [2]}
    assert read_text("p,q\n1,2\n", names=["a", "b"], header=False).to_pydict() == {"a": ["p", "1"], "b": ["q", "2"]}


def test_a_doubtful_first_line_is_read_by_its_evidence():
    assert read_text("NA,null\n1,2\n").to_pydict() == {"column_1": [None, 1], "column_2": [None, 2]}
    assert read_text("id,0,1\n7,0.5,0.3\n").column_names == ["id", "0", "1"]
    with pytest.warns(ge.GpuEtlWarning, match="was taken for a header"):
        assert read_text("user_id,item_id\nu1,a\n", names=["u", "i"]).to_pydict() == {"u": ["u1"], "i": ["a"]}


def test_a_file_with_no_header_says_how_to_name_its_columns():
    assert read_text("1,a\n2,b\n").column_names == ["column_1", "column_2"]
    with pytest.raises(ge.WorkflowError, match=r"no header.*`names`"):
        ge.Workflow(["label"]).fit(ge.Dataset("data.txt"))


def test_a_blank_line_of_one_column_is_null():
    assert read_text("n\n1\n\n3\n", part_size=2)["n"].to_pylist() == [1, None, 3]


def test_null_values_override_the_defaults():
    text = "a,b\n-1,NA\n5,-1\n"
    assert read_text(text, null_values=[-1]).to_pydict() == {"a": [None, 5], "b": ["NA", None]}
    assert read_text(text, null_values={"a": ["-1"]}).to_pydict() == {"a": [None, 5], "b": [None, -1]}


@pytest.mark.parametrize("part_size", [5, 13, 64, 1000])
@pytest.mark.usefixtures("small_sample")
def test_quoted_newlines_may_cross_any_edge(part_size):
    notes = ["plain"] * 30 + ['7,x\n8,y\nword,"z",1\n', "\n\n"] * 5
    quoted = (note if note == "plain" else '"' + note.replace('"', '""') + '"' for note in notes)
    text = "n,note\n" + "".join(f"{n},{note}\n" for n, note in enumerate(quoted))
    assert read_text(text, part_size=part_size).to_pydict() == {"n": list(range(40)), "note": notes}


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("part_size", [20, "1MB"])
@pytest.mark.parametrize(
    ("late", "first", "last", "dtype"),
    [
        ("0.5", 1.0, 0.5, "double"),
        (str(2**63), 1, 2**63, "uint64"),
        ("007", "1", "007", "string"),
        ("287130e0", "1", "287130e0", "string"),
        (f"{2**53 + 1},0\n0.5", "1", "0.5", "string"),
    ],
)
@pytest.mark.usefixtures("small_sample")
def test_a_late_value_widens_the_whole_column(here, part_size, late, first, last, dtype):
    (here / "data.csv").write_text("x,y\n" + "1,0\n" * 50 + f"{late},0\n")
    dataset = ge.Dataset("data.csv", part_size=part_size)
    with pytest.warns(ge.GpuEtlWarning, match=r"Column x looked like .* \(data.csv, line 5\d\)"):
        workflow = ge.Workflow((["y"] >> ops.Normalize()) + "x").fit(dataset)
    column = workflow.transform(dataset).to_arrow()["x"]
    assert (str(column.type), column[0].as_py(), column[-1].as_py()) == (dtype, first, last)


@pytest.mark.filterwarnings("ignore:Column x looked like")
@pytest.mark.usefixtures("small_sample")
@pytest.mark.filterwarnings("ignore:Column x of data.csv looks like numbers")
def test_a_late_word_in_a_number_column_is_named(here):
    (here / "data.csv").write_text("x,y\n" + "1,0\n" * 50 + "oops,0\n")
    with pytest.raises(ge.DataError, match=r"(?s)Normalize needs numbers.*'oops' \(data.csv, line 52\)"):
        ge.Workflow(["x"] >> ops.Normalize()).fit(ge.Dataset("data.csv"))


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("part_size", [30, "1MB"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,a,extra", "data.txt, line 43: the row has more than 2 fields"),
        (b"1.5,a", r"n holds '1.5' \(data.txt, line 43\), which is not its declared type, int32"),
        (b'1,"a', "line 43: a quote opens here and never closes"),
        (b'1,"a"b', "line 43: a quoted field goes on"),
        (b"1,caf\xe9", r"line 43\), which is not UTF-8"),
        (b"-1,a", r"it holds -1 \(data.txt, row 41, line 43\)"),
    ],
)
@pytest.mark.usefixtures("small_sample")
def test_a_bad_row_is_named(here, pack, part_size, row, message):
    (here / "data.txt").write_bytes(pack(b"n,w\n\n" + b"1,a\n" * 40 + row + b"\n" + b"1,a\n" * 40))
    with pytest.raises(ge.DataError, match=message):
        dataset = ge.Dataset("data.txt", dtypes={"n": "int32"}, part_size=part_size, encoding="utf-8")
        ge.Workflow((["n"] >> ops.LogOp()) + "w").transform(dataset).to_arrow()


def test_quotes_can_be_turned_off():
    assert read_text('a\tb\n"x\t1\n', quote=None).to_pydict() == {"a": ['"x'], "b": [1]}


@pytest.mark.parametrize("part_size", [4, 1000])
def test_short_rows_are_padded_and_counted(part_size):
    with pytest.warns(ge.GpuEtlWarning, match="2 rows had fewer than 3 fields.*data.txt, line 3"):
        table = read_text("a,b,c\n1,2,3\n4,5\n6\n", part_size=part_size)
    assert table.to_pydict() == {"a": [1, 4, 6], "b": [2, 5, None], "c": [3, None, None]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1,2\n3,4\n", {"names": ["a", "b", "c"]}, "Every row of data.txt has fewer than the 3 fields"),
        ("a,b\n1,2\n", {"names": ["a", "b", "c"]}, "has 2 columns"),
        ("a,a\n1,2\n", {}, "'a' twice"),
        ('[{"a": 1}]', {}, "Write it as JSON Lines"),
        ("a," * 100_001 + "\n", {"header": False}, "more than 100,000 columns"),
        (CLEAN, {"encoding": "utf-99"}, "is not an encoding"),
        (gzip.compress(CLEAN.encode() * 9)[:-9], {}, "damaged or cut short"),
        (b"PK\x03\x04....", {}, "damaged or cut short"),
        ("", {}, "is empty"),
        (CLEAN, {"dtypes": {"wrd": "string"}}, "Did you mean 'word'"),
        (CLEAN, {"dtypes": {"word": "strng"}}, "Did you mean 'string'"),
        (CLEAN, {"engine": "parquet"}, "is not Parquet"),
        (CLEAN, {"heder": True}, "Did you mean 'header'"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, options, message):
    with pytest.raises(ge.GpuEtlError, match=message):
        read_text(text, **options)


def test_a_large_gzip_file_is_unpacked_once_and_cleared_away(here):
    (here / "big.gz").write_bytes(gzip.compress(("n\n" + "".join(f"{n}\n" for n in range(3000))).encode()))
    with ge.cluster(work_dir="scratch"):
        dataset = ge.Dataset("big.gz", part_size=2000)
        assert (dataset.head(2)["n"].tolist(), (here / "scratch").exists()) == ([0, 1], False)
        assert dataset.num_rows == 3000
        (here / "big.gz").unlink()
        assert dataset.to_arrow()["n"].to_pylist() == list(range(3000))
        assert len(list(here.glob("scratch/**/text-*"))) == 7  # 13,890 bytes of rows
    del dataset
    gc.collect()
    assert list(here.glob("scratch/*")) == []


def test_a_file_that_changes_under_a_dataset_is_noticed(here):
    (here / "data.csv").write_text(CLEAN)
    dataset = ge.Dataset("data.csv")
    (here / "data.csv").write_text(CLEAN + "4,x,1\n")
    with pytest.raises(ge.DataError, match="has changed"):
        dataset.to_arrow()


def test_a_failing_disk_is_not_taken_for_a_damaged_archive(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    monkeypatch.setattr(igzip.IGzipFile, "read", fail)
    with pytest.raises(ge.DataError, match="Storage failed: Input/output error"):
        ge.Dataset(tmp_path / "rows.csv.gz").to_arrow()


def test_a_zip_that_has_lost_its_middle_is_damaged(tmp_path):
    file = tmp_path / "rows.zip"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("rows.csv", "n\n" + "1\n" * 2000)
    file.write_bytes(file.read_bytes()[:1000] + file.read_bytes()[2000:])
    with pytest.raises(ge.DataError, match=r"rows\.zip is damaged or cut short"):
        ge.Dataset(file).to_arrow()
