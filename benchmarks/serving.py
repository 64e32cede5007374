"""`transform_row` on the 40 Criteo columns, beside a fitted scikit-learn ColumnTransformer on one row."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.tools.selftest.click_logs import make_tables

CATS, CONTS = [f"C{n}" for n in range(1, 27)], [f"I{n}" for n in range(1, 14)]
NAMES = [*CATS, *CONTS, "label"]


def seconds_each(call: Callable, rows: Sequence) -> float:
    started = time.perf_counter()
    for row in rows:
        call(row)
    return (time.perf_counter() - started) / len(rows)


def compare(fitted_rows: int, served_rows: int) -> tuple[float, float]:
    train, new = (make_tables(np.random.default_rng(n), rows)[0] for n, rows in enumerate([fitted_rows, served_rows]))
    cats = CATS >> ops.Categorify(dtype="int32")
    conts = CONTS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.Normalize(out_dtype="float32")
    workflow = ge.Workflow(cats + conts + "label").fit(train)

    # It gets its quickest input: NumPy rows of numbers, made before the clock starts.
    dense = make_pipeline(
        SimpleImputer(strategy="constant", fill_value=0), FunctionTransformer(lambda x: x.clip(0)), StandardScaler()
    )
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    peer = ColumnTransformer([("cats", encoder, slice(26)), ("conts", dense, slice(26, 39))], remainder="passthrough")
    peer.fit(train.select(NAMES).to_pandas().to_numpy(float))
    matrix, rows = new.select(NAMES).to_pandas().to_numpy(float), new.to_pylist()

    ours, theirs = np.array([list(workflow.transform_row(row).values()) for row in rows]), peer.transform(matrix)
    known = ~np.isnan(matrix[:, :26])
    assert np.array_equal((ours[:, :26] == 2)[known], (theirs[:, :26] == -1)[known]), "other values are unknown"
    ddof = np.r_[[(1 - 1 / fitted_rows) ** 0.5] * 13, 1]
    assert np.allclose(ours[:, 26:], theirs[:, 26:] * ddof, 1e-5, 1e-6), "the numbers differ"
    turns = [
        (seconds_each(workflow.transform_row, rows), seconds_each(peer.transform, matrix[:100, None])) for _ in range(5)
    ]
    return statistics.median(ours for ours, _ in turns), statistics.median(theirs for _, theirs in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitted-rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--rows", type=int, default=5000)
    args = parser.parse_args()
    print("| Fitted rows | gpu-etl | scikit-learn | Times faster |", "|---|---|---|---|", sep="\n")
    with ge.cluster(engine="cpu"):
        for fitted_rows in args.fitted_rows:
            ours, theirs = compare(fitted_rows, args.rows)
            print(f"| {fitted_rows:,} | {ours * 1e6:,.0f} µs | {theirs * 1e6:,.0f} µs | {theirs / ours:,.0f} |")


if __name__ == "__main__":
    main()
