"""The benchmark's work in Polars."""

from pathlib import Path

import polars as pl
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


def criteo(files: list[Path], out: Path) -> None:
    cats, conts = ids_and_numbers(NAMES if files[0].suffix == ".tsv" else list(pl.read_parquet_schema(files[0])))
    if files[0].suffix == ".tsv":
        schema = {c: pl.String if c in cats else pl.Int32 for c in NAMES}
        data = pl.scan_csv(files, separator="\t", has_header=False, schema=schema, quote_char=None)
        data = data.with_columns(pl.col(cats).str.to_integer(base=16).cast(pl.UInt32))
        data = data.collect(engine="streaming").lazy()  # parse once: faster than scanning for each pass
    else:
        data = pl.scan_parquet(files)
    data = data.with_columns(pl.col(conts).fill_null(0).clip(lower_bound=0).cast(pl.Float64))
    counts = [
        data.select(c).drop_nulls().group_by(c).len().sort("len", c, descending=[True, False]).head(KEPT) for c in cats
    ]
    moments = data.select(pl.col(conts).mean().name.prefix("mean_"), pl.col(conts).std().name.prefix("std_"))
    *vocabularies, moments = pl.collect_all([*counts, moments], engine="streaming")
    stats = moments.row(0, named=True)
    for c, vocabulary in zip(cats, vocabularies, strict=True):
        vocabulary.write_parquet(out / "vocab" / f"{c}.parquet")
        ids = vocabulary.select(c, id=pl.int_range(FIRST_ID, FIRST_ID + pl.len(), dtype=pl.Int32))
        data = data.join(ids.lazy().rename({"id": f"id_{c}"}), on=c, how="left", maintain_order="left")
        known = pl.col(f"id_{c}").fill_null(UNKNOWN_ID)
        data = data.with_columns(pl.when(pl.col(c).is_null()).then(NULL_ID).otherwise(known).cast(pl.Int32).alias(c))
        data = data.drop(f"id_{c}")
    scaled = [((pl.col(c) - stats[f"mean_{c}"]) / stats[f"std_{c}"]).cast(pl.Float32) for c in conts]
    data.select(*cats, *scaled, "label").sink_parquet(out / "train" / "part.parquet", compression="snappy")


def wide(files: list[Path], out: Path) -> None:
    """Hundreds of joins cost more than replacing in memory."""
    data = pl.read_parquet(files)
    cats, conts = ids_and_numbers(data.columns)
    counts = (
        data.lazy().select(c).drop_nulls().group_by(c).len().sort("len", c, descending=[True, False]) for c in cats
    )
    ids = []
    for c, vocabulary in zip(cats, pl.collect_all(counts), strict=True):
        vocabulary.write_parquet(out / "vocab" / f"{c}.parquet")
        numbers = pl.int_range(FIRST_ID, FIRST_ID + len(vocabulary), dtype=pl.Int32, eager=True)
        ids.append(pl.col(c).replace_strict(vocabulary[c], numbers, default=NULL_ID, return_dtype=pl.Int32))
    clean = pl.col(conts).fill_null(0).clip(lower_bound=0).cast(pl.Float64)
    scaled = ((clean - clean.mean()) / clean.std()).cast(pl.Float32)
    data.lazy().select(*ids, scaled, "label").collect().write_parquet(out / "train/part.parquet", compression="snappy")


def sessions(files: list[Path], out: Path) -> None:
    lists = pl.col("item").sort_by("time").alias("item_list"), pl.col("time").max().alias("time_max")
    grouped = pl.scan_parquet(files).group_by("user").agg(lists).sort("user")
    grouped.sink_parquet(out / "train/part.parquet", compression="snappy")


def target(files: list[Path], out: Path) -> None:
    data = pl.scan_parquet(files)
    mean = data.select(pl.col("click").mean()).collect().item()
    encoded = ((pl.col("click").sum() + SMOOTHING * mean) / (pl.len() + SMOOTHING)).cast(pl.Float32)
    for key in ("user", "item"):
        table = pl.scan_parquet(files).group_by(key).agg(encoded.alias(f"TE_{key}_click")).collect()
        table.write_parquet(out / "vocab" / f"{key}.parquet")
        data = data.join(table.lazy(), on=key, how="left", maintain_order="left")
    data.select("TE_user_click", "TE_item_click", "click").sink_parquet(
        out / "train/part.parquet", compression="snappy"
    )


def _save(rows: pl.LazyFrame, out: Path) -> None:
    rows.sink_parquet(out / "train/part.parquet", compression="snappy")


def _by_user_and_time(files: list[Path]) -> pl.LazyFrame:
    """Sort the events by one key, `at`, in which each user has a range of times, so that no step has to group them."""
    numbered = pl.scan_parquet(files).with_row_index("row")
    return numbered.with_columns(at=pl.col("user") * 2**32 + pl.col("time")).sort("at", maintain_order=True)


def windows(files: list[Path], out: Path) -> None:
    counts, means = [], []
    for name, seconds in WINDOW_SECONDS.items():
        window = {"by": "at", "window_size": f"{seconds}i", "closed": "left"}
        count = pl.col("click").is_not_null().cast(pl.Int32).rolling_sum_by(**window).fill_null(0)
        counts.append(count.alias(f"user_click_count_{name}"))
        mean = pl.when(count > 0).then(pl.col("click").rolling_sum_by(**window) / count)
        means.append(mean.cast(pl.Float32).alias(f"user_click_mean_{name}"))
    _save(_by_user_and_time(files).select("row", *counts, *means).sort("row").drop("row"), out)


def history(files: list[Path], out: Path) -> None:
    """Roll over each user's positions. Events of one time all take the history of the first of them."""
    position = pl.int_range(pl.len(), dtype=pl.Int64)
    first_of_time = pl.when(pl.col("at").ne_missing(pl.col("at").shift())).then(position).forward_fill()
    columns = {"position": pl.col("user") * 2**32 + position, "first_of_time": first_of_time}
    events = _by_user_and_time(files).select("row", "item", **columns).collect()
    before = events.rolling("position", period=f"{HISTORY_LENGTH}i", closed="left").agg(item_history="item")
    _save(before.select("item_history")[events.sort("row")["first_of_time"]].lazy(), out)


def as_of(files: list[Path], out: Path) -> None:
    """Both inputs are in order of time already."""
    events = pl.scan_parquet(files).select("user", "time")
    joined = events.join_asof(pl.scan_parquet(user_files(files)), on="time", by="user", check_sortedness=False)
    _save(joined.select("level"), out)


def k_core(files: list[Path], out: Path) -> None:
    events = pl.read_parquet(files)
    keys = events.select("user", "item").with_row_index("row")
    rows = None
    while rows != len(keys):
        rows = len(keys)
        keys = keys.filter((pl.len().over("user") >= CORE) & (pl.len().over("item") >= CORE))
    _save(events[keys["row"]].lazy(), out)


if __name__ == "__main__":
    run(criteo, wide, sessions, target, windows, history, as_of, k_core)
