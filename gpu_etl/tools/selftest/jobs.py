"""Whole jobs, from file to file, against stored digests. The tests derive each stored digest anew, in plain Python."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpu_etl import ops
from gpu_etl.api.dataset import Dataset
from gpu_etl.api.workflow import Workflow
from gpu_etl.clusters.cluster import cluster
from gpu_etl.core.errors import DataError
from gpu_etl.tools.selftest.checks import Check, require
from gpu_etl.tools.verification import verify_path

ROWS = 3000
_WORDS = ["é", "e", "日本語", "\U0001f600", "NA", "007", "a,b", 'say "hi"', "longer than eight bytes"]


@dataclass(frozen=True)
class Case:
    """One job, and what it must give: `digests`, values that are `near`, or an `error`.

    `data` is stored as Parquet if it is a table, and else as text.
    """

    name: str
    graph: Any
    data: pa.Table | str
    read: Mapping[str, Any] = field(default_factory=lambda: {"part_size": 20_000})
    write: Mapping[str, Any] = field(default_factory=dict)
    digests: tuple[str, str] | None = None  # the fingerprint and the order digest
    near: list[float | None] | None = None  # the one column's float32 values, to a unit in the last place
    error: str | None = None


def generated() -> pa.Table:
    """Generate the jobs' input. Only `random()` is used, since Python promises that its sequence stays."""
    draw = random.Random(0).random

    def pick(choices: Any) -> Any:
        return choices[int(draw() * draw() * len(choices))]

    def row() -> dict[str, Any]:
        values = {
            "id": pick([2**53, -(2**62), 0]) + pick(range(300)),
            "src": pick(_WORDS) + str(pick(range(20))),
            "dst": pick([*_WORDS, ""]),
            "items": [pick([*range(40), None]) for _ in range(pick(range(5)))],
            "n": pick(range(-3, 900)),
            "x": pick([draw(), math.nan, 1e16, -1e16, 1e-310]),
            "tiny": pick([0.0, -0.0, 2.0**-140, 2.0**-149, 1.5]),  # subnormal as float32
            "when": pick(range(10**15, 2 * 10**15)),
        }
        return {name: None if draw() < 0.1 else value for name, value in values.items()}

    types = {"id": "int64", "src": "string", "dst": "string", "items": pa.list_(pa.int32()), "n": "int32"}
    types |= {"x": "float64", "tiny": "float32", "when": pa.timestamp("us", "UTC")}
    return pa.Table.from_pylist([row() for _ in range(ROWS)], pa.schema(types))


def as_text(table: pa.Table) -> str:
    """Write some columns of the generated table as CSV, with hex keys, quotes and Windows line ends."""
    lines = ["key,src,n,x"]
    for row in table.select(["id", "src", "n", "x"]).to_pylist():
        key = "" if row["id"] is None else f"{row['id'] % 2**64:x}"
        quoted = "" if row["src"] is None else '"' + row["src"].replace('"', '""') + '"'
        lines.append(f"{key},{quoted},{row['n']},{row['x']!r}")
    return "\r\n".join(lines)


def cases() -> list[Case]:
    """List the jobs, with their stored results."""
    table = generated()
    scaled = ["n"] >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.Normalize(out_dtype="float32")
    return [
        Case(
            "integer ids",
            ["id"] >> ops.Categorify(max_size=200, num_buckets=7, dtype="int32"),
            table,
            digests=("3f2b78fe52070332", "bdca8fa19d2cf48a"),
        ),
        Case(
            "string ids",
            [["src", "dst"]] >> ops.Categorify(freq_threshold=9, num_buckets=3),
            table,
            digests=("cb71564def6fbaff", "03201194f06c993f"),
        ),
        Case(
            "lists and float ids",
            ["items", "tiny"] >> ops.Categorify(),
            table,
            digests=("a1d8a6cc296a05a7", "6953b32a2380eb9b"),
        ),
        Case(
            "scaling",
            scaled + (["x", "tiny"] >> ops.Normalize()),
            table,
            digests=("83fe01a4c7f1d24b", "4b8b40d93ca7987f"),
        ),
        Case(
            "text",
            (["key", "src"] >> ops.Categorify()) + scaled + "x",
            as_text(table),
            read={"part_size": 20_000, "dtypes": {"key": "hex"}},
            digests=("05e4106a83548e52", "4bff2da03cae1b72"),
        ),
        Case(
            "times and filled text",
            (["dst"] >> ops.FillMissing("?")) + "when",
            table,
            digests=("87345dbd1f1bff5a", "2559a23bc6ddbcee"),
        ),
        Case(
            "shuffle",
            ["id", "src", "items", "tiny"],
            table,
            read={"part_size": "100MB"},
            write={"shuffle": "per_partition", "seed": 7, "output_files": 3},
            digests=("149370ff3c13dfb1", "79906e9bf96025b1"),
        ),
        Case(
            "logarithms",
            ["x"] >> ops.LogOp(),
            pa.table({"x": [0, 1, None, 9, 1e-20, 1e300]}),
            near=[0, 0.6931471805599453, None, 2.302585092994046, 1e-20, 690.7755278982137],
        ),
        Case(
            "an infinite result fails",
            ["x"] >> ops.LogOp(offset=3),
            pa.table({"x": [5, None, -3]}),
            error="would write -inf to column x: it holds -3 (data, row 3)",
        ),
        Case(
            "a lossy cast fails",
            ["x"],
            pa.table({"x": [1, 2**31]}),
            write={"dtypes": {"x": "int32"}},
            error="it holds 2147483648 (data, row 2)",
        ),
    ]


def checks(engine: str, folder: Path) -> list[Check]:
    """List a check for each job on this engine."""
    return [
        Check(engine, case.name, partial(_check_in_process, engine, case, folder / str(number)))
        for number, case in enumerate(cases())
    ]


def _check_in_process(engine: str, case: Case, folder: Path) -> None:
    with cluster(engine=engine, processes=False):
        check_case(case, folder)


def check_case(case: Case, folder: Path) -> None:
    """Run one job on the cluster in use."""
    folder.mkdir(parents=True)
    if isinstance(case.data, str):
        (folder / "data").write_bytes(case.data.encode())
    else:
        pq.write_table(case.data, folder / "data", row_group_size=None if case.write else 400)
    try:
        result = Workflow(case.graph).fit_transform(Dataset(folder / "data", **case.read))
        manifest = result.to_parquet(folder / "out", **case.write)
    except DataError as error:
        if case.error and case.error in str(error):
            return
        raise
    require(not case.error, f"expected the error '{case.error}'")
    # This reads the files back on the CPU, and so shows that they hold what the digests were taken of.
    problems = verify_path(str(folder / "out"))[0]["problems"]
    require(not problems, " ".join(problems))
    digests = manifest["fingerprint"], manifest["order_digest"]
    require(case.digests in (None, digests), f"the digests are {digests}, and should be {case.digests}")
    if case.near:
        values = pq.read_table(folder / "out")[0].to_pylist()
        for value, expected in zip(values, case.near, strict=True):
            is_close = value == expected
            if not is_close and value is not None and expected is not None:
                is_close = math.isclose(value, expected, rel_tol=2**-23)
            require(is_close, f"got {value}, and expected {expected}")
