"""The benchmark's work in DuckDB."""

from pathlib import Path

import duckdb
from workload import (
    CORE,
    FIRST_ID,
    HISTORY_LENGTH,
    KEPT,
    NAMES,
    NULL_ID,
    SMOOTHING,
    UNKNOWN_ID,
    WINDOW_SECONDS,
    ids_and_numbers,
    run,
    user_files,
)

db = duckdb.connect(config={"max_expression_depth": 10_000})


def _source(files: list[Path]) -> str:
    paths = list(map(str, files))
    if files[0].suffix != ".tsv":
        return f"from read_parquet({paths})"
    types = {name: "varchar" if name[0] == "C" else "integer" for name in NAMES}
    columns = ", ".join(f"('0x' || {name})::uinteger {name}" if name[0] == "C" else name for name in NAMES)
    return f"select {columns} from read_csv({paths}, columns={types}, sep='\t', header=false, auto_detect=false)"


def _save(query: str, file: Path) -> None:
    db.execute(f"copy ({query}) to '{file}' (compression snappy)")


def criteo(files: list[Path], out: Path) -> None:
    db.execute(f"create table logs as {_source(files)}")
    cats, conts = ids_and_numbers(db.table("logs").columns)
    columns, joins = [], []
    for name in cats:
        counts = f"select {name} as value, count(*) as n from logs where value is not null group by value"
        rank = f"row_number() over (order by n desc, value)::integer - 1 + {FIRST_ID}"
        db.execute(f"create table of_{name} as select *, {rank} as id from ({counts}) qualify id < {FIRST_ID + KEPT}")
        _save(f"from of_{name}", out / "vocab" / f"{name}.parquet")
        columns.append(f"if({name} is null, {NULL_ID}, ifnull(of_{name}.id, {UNKNOWN_ID})) as {name}")
        joins.append(f"left join of_{name} on of_{name}.value = {name}")
    clean = [f"greatest(ifnull({name}, 0), 0)::double" for name in conts]
    [moments] = db.sql(f"select {', '.join(f'(avg({x}), stddev({x}))' for x in clean)} from logs").fetchall()
    for name, x, (mean, std) in zip(conts, clean, moments, strict=True):
        columns.append(f"(({x} - {mean:.17e}) / {std:.17e})::float as {name}")
    _save(
        f"select {', '.join(columns)}, label from logs {' '.join(joins)} order by logs.rowid",
        out / "train/part.parquet",
    )


def wide(files: list[Path], out: Path) -> None:
    criteo(files, out)


def sessions(files: list[Path], out: Path) -> None:
    items = "list_transform(list_sort(list((time, item))), lambda event: event[2]) as item_list"
    query = f"select user, {items}, max(time) as time_max from ({_source(files)}) group by user order by user"
    _save(query, out / "train/part.parquet")


def target(files: list[Path], out: Path) -> None:
    db.execute(f"create table events as select user, item, click from ({_source(files)})")
    [(mean,)] = db.sql("select avg(click) from events").fetchall()
    for key in ("user", "item"):
        encoded = f"((sum(click) + {SMOOTHING * mean:.17e}) / (count(*) + {SMOOTHING}))::float as TE_{key}_click"
        db.execute(f"create table of_{key} as select {key}, {encoded} from events group by {key}")
        _save(f"from of_{key}", out / "vocab" / f"{key}.parquet")
    joined = "events join of_user using (user) join of_item using (item)"
    _save(f"select TE_user_click, TE_item_click, click from {joined} order by events.rowid", out / "train/part.parquet")


def windows(files: list[Path], out: Path) -> None:
    db.execute(f"create table events as select user, time, click from ({_source(files)})")
    counts, means = [], []
    for name, seconds in WINDOW_SECONDS.items():
        window = f"(partition by user order by time range between {seconds} preceding and 1 preceding)"
        counts.append(f"(count(click) over {window})::integer as user_click_count_{name}")
        means.append(f"(avg(click) over {window})::float as user_click_mean_{name}")
    _save(f"select {', '.join(counts + means)} from events order by rowid", out / "train/part.parquet")


def history(files: list[Path], out: Path) -> None:
    """Each row takes a slice of its user's one list, which is faster than a list for each window."""
    db.execute(f"create table events as select user, time, item from ({_source(files)})")
    lists = "select user, list(item order by time, rowid) as items from events group by user"
    counted = "select rowid as row, user, rank() over (partition by user order by time) - 1 as past from events"
    items = f"items[greatest(1, past - {HISTORY_LENGTH - 1}) : past] as item_history"
    _save(f"select {items} from ({counted}) join ({lists}) using (user) order by row", out / "train/part.parquet")


def as_of(files: list[Path], out: Path) -> None:
    db.execute(f"create table events as select user, time from ({_source(files)})")
    db.execute(f"create table users as {_source(user_files(files))}")
    latest = "select user, time, arg_max(level, rowid) as level from users group by all"
    joined = f"events asof left join ({latest}) using (user, time)"
    _save(f"select level from {joined} order by events.rowid", out / "train/part.parquet")


def k_core(files: list[Path], out: Path) -> None:
    db.execute(f"create table events as {_source(files)}")
    rare = [f"{key} in (select {key} from events group by {key} having count(*) < {CORE})" for key in ("user", "item")]
    while db.execute(f"delete from events where {' or '.join(rare)}").fetchone()[0]:
        pass
    _save("from events", out / "train/part.parquet")


if __name__ == "__main__":
    run(criteo, wide, sessions, target, windows, history, as_of, k_core)
