"""The floor computes nothing: pyarrow reads the Parquet, and writes as many values with no encoding."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from workload import run


def criteo(files: list[Path], out: Path) -> None:
    def rewrite(file: Path) -> None:
        rows = pq.ParquetFile(file).read(use_threads=False)
        pq.write_table(rows, out / "train" / file.name, compression=None, use_dictionary=False, write_statistics=False)

    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        list(threads.map(rewrite, files))


if __name__ == "__main__":
    run(criteo)
