"""The Criteo workflow in Polars, with the same values and row order: polars_peer.py INPUT_DIR OUTPUT_DIR"""

import sys
from pathlib import Path

import polars as pl

CONTS = [f"I{i}" for i in range(1, 14)]
CATS = [f"C{i}" for i in range(1, 27)]
NAMES = ["label", *CONTS, *CATS]
NULL_ID, UNKNOWN_ID, FIRST_ID = 1, 2, 3
KEPT = 10_000_000 - FIRST_ID


def run_polars(files: list[Path], out: Path) -> None:
    if files[0].suffix == ".tsv":
        schema = {c: pl.String if c in CATS else pl.Int32 for c in NAMES}
        data = pl.scan_csv(files, separator="\t", has_header=False, schema=schema, quote_char=None)
        data = data.with_columns(pl.col(CATS).str.to_integer(base=16).cast(pl.UInt32))
        data = data.collect(engine="streaming").lazy()  # parse once: faster than scanning for each pass
    else:
        data = pl.scan_parquet(files)
    data = data.with_columns(pl.col(CONTS).fill_null(0).clip(lower_bound=0).cast(pl.Float64))
    counts = [
        data.select(c).drop_nulls().group_by(c).len().sort("len", c, descending=[True, False]).head(KEPT) for c in CATS
    ]
    moments = data.select(pl.col(CONTS).mean().name.prefix("mean_"), pl.col(CONTS).std().name.prefix("std_"))
    *vocabularies, moments = pl.collect_all([*counts, moments], engine="streaming")
    stats = moments.row(0, named=True)
    for c, vocabulary in zip(CATS, vocabularies, strict=True):
        vocabulary.write_parquet(out / "vocab" / f"{c}.parquet")
        ids = vocabulary.select(c, id=pl.int_range(FIRST_ID, FIRST_ID + pl.len(), dtype=pl.Int32))
        data = data.join(ids.lazy().rename({"id": f"id_{c}"}), on=c, how="left", maintain_order="left")
        known = pl.col(f"id_{c}").fill_null(UNKNOWN_ID)
        data = data.with_columns(pl.when(pl.col(c).is_null()).then(NULL_ID).otherwise(known).cast(pl.Int32).alias(c))
        data = data.drop(f"id_{c}")
    scaled = [((pl.col(c) - stats[f"mean_{c}"]) / stats[f"std_{c}"]).cast(pl.Float32) for c in CONTS]
    data.select(*CATS, *scaled, "label").sink_parquet(out / "train" / "part.parquet", compression="snappy")


if __name__ == "__main__":
    source, target = Path(sys.argv[1]), Path(sys.argv[2])
    for folder in ("train", "vocab"):
        (target / folder).mkdir(parents=True)
    run_polars(sorted(source.iterdir()), target)
