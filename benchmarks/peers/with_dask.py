"""Criteo from Parquet in Dask DataFrame."""

from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from workload import FIRST_ID, KEPT, NULL_ID, UNKNOWN_ID, ids_and_numbers, run


def criteo(files: list[Path], out: Path) -> None:
    data = dd.read_parquet(files)
    cats, conts = ids_and_numbers(list(data.columns))
    clean = data[conts].astype("float64").fillna(0).clip(lower=0)
    mean, std, *counts = dask.compute(clean.mean(), clean.std(), *(data[c].value_counts(sort=False) for c in cats))
    indexes = {}
    for name, own in zip(cats, counts, strict=True):
        vocabulary = own.sort_index().sort_values(ascending=False, kind="stable").head(KEPT)
        vocabulary.to_frame().to_parquet(out / "vocab" / f"{name}.parquet")
        indexes[name] = vocabulary.index
        indexes[name].get_indexer(vocabulary.index[:1])  # builds its hash table before threads share it

    def encoded(part: pd.DataFrame) -> pd.DataFrame:
        ids = {}
        for name, index in indexes.items():
            places = index.get_indexer(part[name])
            missing = np.where(part[name].isna(), NULL_ID, UNKNOWN_ID)
            ids[name] = np.where(places < 0, missing, places + FIRST_ID).astype("int32")
        scaled = ((part[conts].astype("float64").fillna(0).clip(lower=0) - mean) / std).astype("float32")
        return pd.concat([pd.DataFrame(ids, part.index), scaled, part["label"]], axis=1)

    with dask.config.set({"tokenize.ensure-deterministic": False}):
        result = data.map_partitions(encoded, meta=encoded(data._meta))
        result.to_parquet(out / "train", write_index=False, name_function="part-{:05d}.parquet".format)


if __name__ == "__main__":
    run(criteo)
