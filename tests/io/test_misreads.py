"""Text that could be misread is read rightly, or is refused with an option that settles it."""

import gzip
import io
import json
import zipfile
from datetime import date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.sources.text import source as text_source
from tests.shortcuts import read_text

pytestmark = pytest.mark.usefixtures("here")

PAIRS = [(1, 10), (1, 11), (2, 10)]


def rows(text, **options):
    return [tuple(row.values()) for row in read_text(text, **options).to_pylist()]


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


READABLE = {
    "spaces": ("1 10\n1 11\n2 10\n", {}, PAIRS),
    "spaces and a header": ("user item\n1 10\n1 11\n2 10\n", {}, PAIRS),
    "aligned columns": ("  1   10\n  1   11 \n  2 \t10\n", {}, PAIRS),
    "a space after each row": ("1 10 \n1 11 \n2 10\n", {"sep": " "}, PAIRS),
    "comments above spaces": ("# A graph\n# from to\n1 10\n1 11\n2 10\n", {}, PAIRS),
    "comments above tabs": ("# A graph\n# Nodes: 4\n# from\tto\n1\t10\n1\t11\n2\t10\n", {}, PAIRS),
    "comments anywhere": ("a,b\n1,10 # first\n# none\n1,11\n2,10\n", {"comment": "#"}, PAIRS),
    "words between spaces": (
        'ann "New York"\nbo  Oslo\n',
        {"sep": "whitespace", "header": False},
        [("ann", "New York"), ("bo", "Oslo")],
    ),
    "one column of sentences": ("title\nThe Big Sleep\nUp\n", {}, [("The Big Sleep",), ("Up",)]),
    "one column of times": (
        "ts\n2026-03-01 10:00\n2026-03-02 11:00\n",
        {},
        [("2026-03-01 10:00",), ("2026-03-02 11:00",)],
    ),
    "triples": ("/m/1\t/r/a\t/m/2\n/m/2\t/r/a\t/m/3\n", {}, [("/m/1", "/r/a", "/m/2"), ("/m/2", "/r/a", "/m/3")]),
    "words that come again": ("ann,oslo\nbo,lima\nann,lima\n", {}, [("ann", "oslo"), ("bo", "lima"), ("ann", "lima")]),
    "words under a header": ("user,city\nann,oslo\nbo,lima\n", {}, [("ann", "oslo"), ("bo", "lima")]),
    "a header with numbers": ("click,buy,101,121,122\n0,0,1,2,3\n1,0,4,5,6\n", {}, [(0, 0, 1, 2, 3), (1, 0, 4, 5, 6)]),
    "null words": ("a,b\n1,NULL\n2,n/a\n3,\\N\n4,18\n", {}, [(1, None), (2, None), (3, None), (4, 18)]),
    "null words among text": ("a,b\n1,NULL\n2,x\n", {}, [(1, "NULL"), (2, "x")]),
    "backslashes before quotes": ('a;b\n1;"A \\"plain\\" tale"\n', {}, [(1, 'A "plain" tale')]),
    "backslashes before separators": ("a,b\n1,x\\,y\n2,\\\\\n", {"escape": "\\"}, [(1, "x,y"), (2, "\\")]),
    "a backslash that ends a path": ('a,b\n1,"C:\\"\n', {}, [(1, "C:\\")]),
    "plain thousands": ('a,b\n1,"1,219.5"\n2,7.25\n', {}, [(1, 1219.5), (2, 7.25)]),
    "thousands with decimal commas": ("a;b\nx;999,50\ny;1.250\n", {}, [("x", 999.5), ("y", 1250)]),
    "thousands as in French": ("a;b\nx;1\xa0219,25\n", {}, [("x", 1219.25)]),
    "thousands between spaces": ("a;b\nx;1 250 000\n", {"thousands": " "}, [("x", 1_250_000)]),
    "zip": (zipped(data="a,b\n1,10\n1,11\n2,10\n", **{"__MACOSX/._data": "?"}), {}, PAIRS),
    "a review over several lines": (
        'a,b,c\n1,"Good, cheap, fast\nWell, yes, no",2\n',
        {},
        [(1, "Good, cheap, fast\nWell, yes, no", 2)],
    ),
    "comments with no space": ("#Directed graph\n#Nodes: 4\n1 10\n1 11\n2 10\n", {}, PAIRS),
    "colours": ("#fff,1\n#000,2\nred,3\n", {}, [("#fff", 1), ("#000", 2), ("red", 3)]),
    "columns that pandas numbered": ("0,1\n0.5,1.5\n", {}, [(0.5, 1.5)]),
    "rows and columns that pandas numbered": (",0,1\n0,5,6\n", {}, [(0, 5, 6)]),
    "a whole last row with no line end": ("a,b\n1,10\n1,11\n2,10", {}, PAIRS),
    "a brand called Total": ("brand,n\nShell,7\nEsso,9\nTotal,3\n", {}, [("Shell", 7), ("Esso", 9), ("Total", 3)]),
}


@pytest.mark.parametrize("part_size", [9, "1MB"])
@pytest.mark.parametrize("case", READABLE)
def test_text_is_read_as_it_was_meant(case, part_size, engine):
    text, options, expected = READABLE[case]
    assert rows(text, part_size=part_size, **options) == expected


SWALLOWING = 'id\ttitle\tp\n1\t"Open\t2\n2\tplain\t3\n3\tdisc 12"\t4\n'
CYRILLIC = "n,city\n1,Oslo\n2,Москва\n"
# The text, what its refusal says, the options that settle it, and the rows that it then gives.
AMBIGUOUS = {
    "stray quotes": (
        SWALLOWING,
        "line 2: .* whole rows.*\n.*`quote`",
        {"quote": None},
        [(1, '"Open', 2), (2, "plain", 3), (3, 'disc 12"', 4)],
    ),
    "true quotes": (SWALLOWING, "`quote`", {"quote": '"'}, [(1, "Open\t2\n2\tplain\t3\n3\tdisc 12", 4)]),
    "another separator": ("1^10\n1^11\n2^10\n", r"`sep` to '\^'", {"sep": "^"}, PAIRS),
    "ragged numbers": ("1 2 3\n4 5\n", "`sep` to whitespace", {"sep": "tab", "header": False}, [("1 2 3",), ("4 5",)]),
    "words alone": ("ann,oslo\nbo,lima\n", "`header` to true", {"header": False}, [("ann", "oslo"), ("bo", "lima")]),
    "Cyrillic": (CYRILLIC.encode("cp1251"), "line 3.*`encoding`", {"encoding": "cp1251"}, [(1, "Oslo"), (2, "Москва")]),
    "Chinese": ("n,city\n1,北京\n".encode("gbk"), "line 2.*`encoding`", {"encoding": "gbk"}, [(1, "北京")]),
    "a header in Latin-1": ("n,Größe\n1,2\n".encode("cp1252"), "line 1.*`encoding`", {"encoding": "cp1252"}, [(1, 2)]),
    "a header of two lines": (
        'n,"Größe\nin cm"\n1,2\n'.encode("cp1252"),
        "line 1.*`encoding`",
        {"encoding": "cp1252"},
        [(1, 2)],
    ),
    "UTF-16 with no mark": ("a,b\n1,2\n".encode("utf-16-le"), "`encoding`", {"encoding": "utf-16-le"}, [(1, 2)]),
    "cut off": ("a,b,c\n1,10,5\n2,1", "cut short", {"skip_footer": 1}, [(1, 10, 5)]),
    "cut off and compressed": (gzip.compress(b"a,b,c\n1,10,5\n2,1"), "cut short", {"skip_footer": 1}, [(1, 10, 5)]),
    "a total": ("a,b\n1,10\n1,11\n2,10\nTotal,31\n", "looks like a total", {"skip_footer": 1}, PAIRS),
    "a count of rows": ("a|b\nx|1\ny|2\n(2 rows)\n", "a note", {"skip_footer": 1}, [("x", 1), ("y", 2)]),
    "a note": ("a,b\n1,10\n1,11\n2,10\n\nBy the shop,\n", "a note", {"skip_footer": 1}, PAIRS),
    "lists of ids": ('a,b\n1,"101,205,317"\n', "string in `dtypes`", {"dtypes": {"b": "string"}}, [(1, "101,205,317")]),
    "a count above vectors": (
        "2 2\nw1 0.5 1\nw2 2 3\n",
        "`sep` to whitespace",
        {"sep": "whitespace", "skip_rows": 1},
        [("w1", 0.5, 1), ("w2", 2, 3)],
    ),
    "several footers": (
        "a,b\nx,1\ny,3\nAll,4\nAverage,2\n\nGenerated on Monday,\n",
        "`skip_footer` to 4",
        {"skip_footer": 4},
        [("x", 1), ("y", 3)],
    ),
    "a total with no name": ("a,b\n" + "x,2\n" * 5 + ",10\n", "a total", {"skip_footer": 1}, [("x", 2)] * 5),
    "a total of names": ("a,b\nx,1\ny,2\nTOTAL,3\n", "`skip_footer`", {"skip_footer": 1}, [("x", 1), ("y", 2)]),
    "a wide title": ("Sales,March\nuser,item\n1,10\n1,11\n2,10\n", "`skip_rows` to 1", {"skip_rows": 1}, PAIRS),
    "a wide title below a comment, and a blank line": (
        "# exported\nSales,March\n\nuser,item\n1,10\n1,11\n2,10\n",
        "`skip_rows` to 3",
        {"skip_rows": 3},
        PAIRS,
    ),
    "a wide title of two lines": (
        '"Sales\nin all",March\nuser,item\n1,10\n1,11\n2,10\n',
        "`skip_rows` to 2",
        {"skip_rows": 2},
        PAIRS,
    ),
    "a title with a year": ("Sales,2026\nuser,item\n1,10\n1,11\n2,10\n", "`skip_rows` to 1", {"skip_rows": 1}, PAIRS),
    "a title above words": (
        "Exported,today\nuser,city\nann,oslo\n",
        "`skip_rows`",
        {"skip_rows": 1},
        [("ann", "oslo")],
    ),
    "colons": ("1:10\n1:11\n2:100\n", "`sep` to ':'", {"sep": ":"}, [(1, 10), (1, 11), (2, 100)]),
    "thousands": ("a;b\n1,234;x\n", "`thousands` to ','", {"thousands": ","}, [(1234, "x")]),
    "decimals": ("a;b\n1,234;x\n", "`decimal` to ','", {"decimal": ","}, [(1.234, "x")]),
    "a late mark": (
        "a;b\n" + "x;9\n" * 300 + "x;1,250\n",
        "line 302",
        {"decimal": ","},
        [("x", 9)] * 300 + [("x", 1.25)],
    ),
}


@pytest.mark.twin_on_rapids
@pytest.mark.parametrize("case", AMBIGUOUS)
def test_ambiguous_text_stops_and_its_option_settles_it(case, engine):
    text, message, options, expected = AMBIGUOUS[case]
    with pytest.raises(ge.DataError, match=message):
        rows(text)
    assert rows(text, **options) == expected


@pytest.mark.parametrize("part_size", [2000, "1MB"])
def test_quotes_far_apart_do_not_swallow_the_rows_between(part_size, engine):
    titles = dict.fromkeys(range(10_000), "plain") | {500: '"Open', 9500: 'disc 12"'}
    text = "id\ttitle\tclick\n" + "".join(f"{n}\t{title}\t{n % 2}\n" for n, title in titles.items())
    with pytest.raises(ge.DataError, match="line 502"):
        read_text(text, part_size=part_size)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'asin': 'A1', 'price': 3.5}\n{'asin': 'A2', 'price': 4.5}\n", "not JSON"),
        ("[1, 2, 3]\n[4, 5, 6]\n", "a list on each line"),
        ("<!DOCTYPE html>\n<p>Sign in, please</p>\n", "web page"),
        (("a,b\n" + "x,9\n" * 9) * 2, "line 11: the header comes again"),
        (zipped(train="a\n1\n", test="a\n2\n"), "zip archive of 2 files"),
        (b"n,w\n" + b"1,a\n" * 300_000 + b"2,caf\xe9\n", "line 300,002.*`encoding`"),
    ],
    ids=range(6),
)
def test_what_is_not_one_table_is_refused(text, message):
    with pytest.raises(ge.DataError, match=message):
        read_text(text)


def test_the_names_in_a_workflow_settle_whether_there_is_a_header():
    Path("words.csv").write_text("ann,oslo\nbo,lima\n")
    assert ge.Workflow(["oslo"]).transform(ge.Dataset("words.csv")).to_arrow().to_pydict() == {"oslo": ["lima"]}
    unnamed = ge.Workflow(["column_1"] >> ops.Categorify()).fit(ge.Dataset("words.csv"))
    assert unnamed.vocabulary("column_1")["value"].tolist() == ["ann", "bo"]
    with pytest.raises(ge.WorkflowError, match="`header`"):
        ge.Workflow(["city"]).fit(ge.Dataset("words.csv"))


def test_a_json_key_is_found_wherever_it_first_comes(monkeypatch):
    monkeypatch.setattr(text_source, "SAMPLE_BYTES", 64)
    files = [[{"a": 1}] * 20 + [{"a": 1, "b": 0.5}], *[[{"a": 2}]] * 4, [{"a": 3, "c": ["x"]}]]
    Path("logs").mkdir()
    for number, objects in enumerate(files):
        Path(f"logs/{number}.json").write_text("".join(json.dumps(own) + "\n" for own in objects))
    expected = [dict.fromkeys("abc") | own for objects in files for own in objects]
    assert ge.Dataset("logs").to_arrow().to_pylist() == expected


VERSIONS = "version,n\n1.1,1\n" + "2,1\n" * 50 + "1.10,1\n"


@pytest.mark.parametrize("part_size", [40, "1MB"])
@pytest.mark.parametrize(
    "graph",
    [
        ["version"] >> ops.Categorify(),
        ["version"] >> ops.HashBucket(2**30),
        ["version", "n"] >> ops.HashedCross(2**30),
        ["version", "n"] >> ops.Groupby("version", aggs="count"),
    ],
    ids=lambda graph: type(graph.op).__name__,
)
def test_a_guessed_type_never_merges_keys(graph, part_size):
    Path("data.csv").write_text(VERSIONS)
    with pytest.warns(ge.GpuEtlWarning, match=r"keys such as '1.1' beside '1.10'"):
        table = ge.Workflow(graph).fit_transform(ge.Dataset("data.csv", part_size=part_size)).to_arrow()
    assert len(table[0].unique()) == 3


@pytest.mark.parametrize("keys", [["7", "7.0", "8.0"], ["0.5", "0.5", "0.25"], ["9.90", "9.90", "10.25"]])
def test_keys_that_are_all_printed_alike_stay_numbers(keys):
    Path("data.csv").write_text("\n".join(["key", *keys]))
    workflow = ge.Workflow(["key"] >> ops.Categorify()).fit(ge.Dataset("data.csv"))
    assert workflow.vocabulary("key")["value"].tolist() == [float(keys[0]), float(keys[2])]


def test_a_fitted_type_merges_no_later_keys():
    workflow = ge.Workflow(["version"] >> ops.Categorify()).fit(pa.table({"version": [1.1, 2.5]}))
    Path("data.csv").write_text(VERSIONS)
    with pytest.warns(ge.GpuEtlWarning), pytest.raises(ge.DataError, match="would merge"):
        workflow.transform(ge.Dataset("data.csv")).to_arrow()


def test_addresses_are_no_numbers():
    with pytest.warns(ge.GpuEtlWarning, match="read as text"):
        assert rows("user,ip\n1,192.168.100.101\n") == [(1, "192.168.100.101")]


def test_a_join_keeps_such_keys_apart():
    Path("data.csv").write_text(VERSIONS)
    Path("names.csv").write_text("version,name\n1.1,old\n1.10,new\n")
    graph = ["n"] >> ops.JoinExternal("names.csv", on="version")
    table = ge.Workflow(graph).fit_transform(ge.Dataset("data.csv", dtypes={"version": "string"})).to_arrow()
    assert table["name"].to_pylist() == ["old", *[None] * 50, "new"]


def test_amounts_may_be_spelt_in_any_way():
    Path("data.csv").write_text(VERSIONS)
    clipped = ge.Workflow(["version"] >> ops.Clip(max_value=1.5)).transform(ge.Dataset("data.csv")).to_arrow()
    assert clipped["version"].to_pylist() == [1.1, *[1.5] * 50, 1.1]


@pytest.mark.parametrize(
    ("value", "pattern", "dtype", "expected"),
    [
        ("11/9/2019 9:05:58 PM", "%m/%d/%Y %I:%M:%S %p", "timestamp", datetime(2019, 11, 9, 21, 5, 58)),
        ("14102100", "%y%m%d%H", "timestamp", datetime(2014, 10, 21)),
        ("86401", "%s", "timestamp", datetime(1970, 1, 2, 0, 0, 1)),
        ("09.11.2019", "%d.%m.%Y", "date", date(2019, 11, 9)),
        (
            "2026/3/12 9",
            "%Y/%m/%d %H",
            "timestamp[s, tz=Asia/Tokyo]",
            datetime(2026, 3, 12, 9, tzinfo=ZoneInfo("Asia/Tokyo")),
        ),
        ("9/Nov/2019:10:00 +0200", "%d/%b/%Y:%H:%M %z", "timestamp", datetime(2019, 11, 9, 8)),
    ],
)
def test_time_format_reads_text_json_and_stored_columns(value, pattern, dtype, expected, engine):
    options = {"time_format": {"ts": pattern}, "dtypes": {"ts": dtype}}
    stored = [int(value) if value.isdigit() else value, None]
    tables = [
        read_text(f"n,ts\n1,{value}\n2,\n", **options),
        read_text("".join(json.dumps({"ts": own}) + "\n" for own in stored), **options),
        ge.Dataset(pa.table({"ts": stored}), **options).to_arrow(),
    ]
    assert [table["ts"].to_pylist() for table in tables] == [[expected, None]] * 3
    with pytest.raises(ge.DataError, match=r"'soon' .*line 3.*`time_format`"):
        read_text(f"n,ts\n1,{value}\n2,soon\n", **options)
