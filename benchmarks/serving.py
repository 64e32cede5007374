"""Serving the 40 Criteo columns: one row beside scikit-learn, and a batch of candidates beside ONNX Runtime."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler

import gpu_etl as ge
from gpu_etl import ops
from gpu_etl.tools.selftest.click_logs import make_tables

CATS, CONTS = [f"C{n}" for n in range(1, 27)], [f"I{n}" for n in range(1, 14)]
NAMES = [*CATS, *CONTS, "label"]
WARM_UP = 3  # requests, which build the look-up tables


def seconds_each(call: Callable, rows: Sequence) -> float:
    started = time.perf_counter()
    for row in rows:
        call(row)
    return (time.perf_counter() - started) / len(rows)


def fit_criteo(train: pa.Table) -> ge.Workflow:
    cats = CATS >> ops.Categorify(dtype="int32")
    conts = CONTS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.Normalize(out_dtype="float32")
    return ge.Workflow(cats + conts + "label").fit(train)


def compare_rows(fitted_rows: int, served_rows: int) -> tuple[float, float]:
    """Give the seconds that one row takes us, and a fitted ColumnTransformer."""
    train, new = (make_tables(np.random.default_rng(n), rows)[0] for n, rows in enumerate([fitted_rows, served_rows]))
    workflow = fit_criteo(train)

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


def as_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """Give strings as objects with None, and numbers under a mask."""
    if column.type == pa.string():
        return column.to_numpy()
    return np.ma.MaskedArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())


def onnx_inputs(request: pa.Table) -> dict[str, np.ndarray]:
    inputs = {}
    for name, column in zip(request.column_names, request.columns, strict=True):
        inputs[name] = column.fill_null("" if column.type == pa.string() else 0).to_numpy()
        inputs[f"{name}__valid"] = column.is_valid().to_numpy()
    return inputs


def open_in_onnx_runtime(workflow: ge.Workflow) -> onnxruntime.InferenceSession:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "criteo.onnx")
        workflow.to_onnx(path)
        return onnxruntime.InferenceSession(path)


def compare_batches(fitted_rows: int, candidates: int, requests: int) -> dict[str, list[float]]:
    """Time each way on the same requests, with string keys. Each gets its inputs made before the clock starts."""
    workflow = fit_criteo(make_tables(np.random.default_rng(0), fitted_rows)[1])
    session = open_in_onnx_runtime(workflow)
    onnx_outputs = [f"{name}__out" for name in NAMES]
    ways: dict[str, tuple[Callable, Callable]] = {
        "transform_batch, from Arrow": (
            lambda request: {name: request[name].chunk(0) for name in NAMES},
            workflow.transform_batch,
        ),
        "transform_batch, from NumPy": (
            lambda request: {name: as_numpy(request[name]) for name in NAMES},
            workflow.transform_batch,
        ),
        "ONNX Runtime": (onnx_inputs, lambda inputs: session.run([*onnx_outputs, "__fault"], inputs)),
        "transform_row for each": (pa.Table.to_pylist, lambda rows: [workflow.transform_row(row) for row in rows]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    rng = np.random.default_rng(1)
    for _ in range(WARM_UP + requests):
        request = make_tables(rng, candidates)[1]
        results = []
        for name, (prepare, call) in ways.items():
            inputs = prepare(request)
            started = time.perf_counter()
            results.append(call(inputs))
            seconds[name].append(time.perf_counter() - started)
        from_arrow, from_numpy, from_onnx, by_row = results
        for name, expected in zip(NAMES, from_onnx, strict=False):
            for found in from_arrow[name], from_numpy[name], [row[name] for row in by_row]:
                assert np.array_equal(found, expected), f"{name} differs"
    return {name: timings[WARM_UP:] for name, timings in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitted-rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--rows", type=int, default=5000, help="single rows to time")
    parser.add_argument("--candidates", type=int, default=500, help="rows in a request")
    parser.add_argument("--requests", type=int, default=500)
    args = parser.parse_args()
    with ge.cluster(engine="cpu"):
        print("| Fitted rows | gpu-etl | scikit-learn | Times faster |", "|---|---|---|---|", sep="\n")
        for fitted_rows in args.fitted_rows:
            ours, theirs = compare_rows(fitted_rows, args.rows)
            print(f"| {fitted_rows:,} | {ours * 1e6:,.0f} µs | {theirs * 1e6:,.0f} µs | {theirs / ours:,.0f} |")

        print(f"\n| Fitted rows | {args.candidates} candidates | Median | 99th percentile | Times faster than by row |")
        print("|---|---|---|---|---|")
        for fitted_rows in args.fitted_rows:
            seconds = compare_batches(fitted_rows, args.candidates, args.requests)
            by_row = statistics.median(seconds["transform_row for each"])
            for name, timings in seconds.items():
                median, high = np.percentile(timings, [50, 99])
                times = f"{median * 1e3:.2f} ms | {high * 1e3:.2f} ms"
                print(f"| {fitted_rows:,} | {name} | {times} | {by_row / median:.1f} |")


if __name__ == "__main__":
    main()
