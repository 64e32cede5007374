"""Rows a second from gpu_etl.torch, beside a DataLoader over a dataset that gives the same arrays a row at a time."""

import argparse
import statistics
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from measuring import HERE, generate, measure, our_command
from torch.utils.data import DataLoader, Dataset

from gpu_etl.torch import Loader


class PerRow(Dataset):
    """It has all rows in memory before the clock starts; the loader reads its Parquet within the time."""

    def __init__(self, folder: Path, columns: dict[str, list[str]]) -> None:
        table = pq.read_table(folder)
        kinds = {"dense": "float32", "sparse": "int64", "labels": "float32"}
        self.arrays = [np.stack([table[c].to_numpy() for c in columns[k]], axis=1).astype(t) for k, t in kinds.items()]

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, row: int) -> tuple[np.ndarray, ...]:
        return self.arrays[0][row], self.arrays[1][row], self.arrays[2][row]


def epoch(batches: Iterable) -> tuple[float, int, int]:
    started, rows, total = time.perf_counter(), 0, 0
    for batch in batches:
        rows, total = rows + len(batch[1]), total + int(batch[1][:, 2].sum())
    return time.perf_counter() - started, rows, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for data and outputs")
    args = parser.parse_args()
    out = args.folder.resolve() / "out-loader"
    measure(our_command(generate(args.folder.resolve(), args.rows, "parquet"), out), out)
    ours = Loader(out / "train", args.batch_size, shuffle=True)
    rows = PerRow(out / "train", ours.columns)
    contenders = {"gpu_etl.torch": ours} | {
        f"DataLoader, num_workers={n}": DataLoader(rows, args.batch_size, shuffle=True, num_workers=n) for n in (0, 2)
    }
    turns = [[epoch(batches) for batches in contenders.values()] for _ in range(3)]
    assert len({run[1:] for turn in turns for run in turn}) == 1, "the loaders give different rows"
    times = [statistics.median(run[0] for run in runs) for runs in zip(*turns, strict=True)]
    print(f"{args.rows:,} generated rows, shuffled, in batches of {args.batch_size}; median of 3")
    print("| Loader | Rows a second | Times as long |", "|---|---|---|", sep="\n")
    for name, seconds in zip(contenders, times, strict=True):
        print(f"| {name} | {args.rows / seconds:,.0f} | {seconds / times[0]:.1f} |")


if __name__ == "__main__":
    main()
