"""Dot products of the rows of sparse matrices. A matrix is a frame with the lists `columns` and `values`."""

from typing import Any

import numpy as np
import pyarrow as pa

from gpu_etl.core.errors import RowFault, WorkflowError
from gpu_etl.engines.arrow_types import list_offsets
from gpu_etl.engines.base import Frame
from gpu_etl.engines.cpu import buffers

STEP_ENTRIES = 1 << 20


def matrix_frame(given: Any) -> Frame:
    """Make a matrix frame from a SciPy or CuPy sparse matrix, or from anything that NumPy takes for a dense one."""
    given = given.get() if type(given).__module__.startswith("cupy") else given
    if hasattr(given, "tocsr"):
        sparse = given.tocsr(copy=True)
        sparse.sum_duplicates()
        sparse.eliminate_zeros()
        edges = sparse.indptr
        columns = sparse.indices
        values = sparse.data
    else:
        try:
            dense = np.asarray(given, np.float64)
            rows, columns = np.nonzero(dense)
        except (TypeError, ValueError):
            raise WorkflowError("expected a matrix of numbers, with a row for each id.") from None
        edges = np.searchsorted(rows, np.arange(len(dense) + 1))
        values = dense[rows, columns]
    if not np.isfinite(values).all():
        raise WorkflowError("the matrix holds a null or an infinity. Fill it first.")
    lists = {"columns": pa.array(columns, pa.int64()), "values": pa.array(values.astype(np.float64))}
    return {name: pa.ListArray.from_arrays(pa.array(edges, pa.int32()), array) for name, array in lists.items()}


class Matrix:
    """A matrix in CSR form, with its values weighted so that the dot product of two rows is the metric."""

    def __init__(self, frame: Frame, metric: str) -> None:
        self.edges = buffers.words(list_offsets(frame["values"]))
        self.rows = len(frame["values"])
        self.columns, self.values = (buffers.values(frame[name].flatten()) for name in ("columns", "values"))
        owners = np.repeat(np.arange(self.rows), np.diff(self.edges))
        if metric == "tfidf":
            _, which, counts = np.unique(self.columns, return_inverse=True, return_counts=True)
            self.values = self.values * np.log(self.rows / counts)[which]
        if metric != "inner":
            lengths = np.sqrt(np.bincount(owners, self.values * self.values, self.rows))
            self.values = self.values / np.where(lengths > 0, lengths, 1)[owners]
        # Each entry's row and column as one rising number, with a sentinel so that a search never runs off the end.
        self.cells = np.append(owners << 32 | self.columns, 2**63 - 1)

    def row_numbers(self, name: str, column: pa.Array) -> buffers.Array:
        """Give a column's ids as rows of the matrix. Raises RowFault for one that it lacks."""
        numbers = buffers.words(column)
        wrong = np.flatnonzero(buffers.present(column) & ((numbers < 0) | (numbers >= self.rows)))
        if len(wrong):
            before = f"ColumnSimilarity has no features for {column[wrong[0]]} in column {name}"
            raise RowFault(int(wrong[0]), before, f": its matrix has the rows 0 to {self.rows - 1:,}.")
        return numbers


def similarities(left: Matrix, right: Matrix, names: tuple[str, str], a: pa.Array, b: pa.Array) -> pa.Array:
    """Give, for each pair of ids, the dot product of row `a` of the left matrix and row `b` of the right one."""
    firsts = left.row_numbers(names[0], a)
    seconds = right.row_numbers(names[1], b)
    valid = buffers.present(a) & buffers.present(b)
    result = np.zeros(len(a))
    rows = np.flatnonzero(valid)
    step = max(1, STEP_ENTRIES // int(np.diff(left.edges).max(initial=0) + 1))
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        lengths = left.edges[firsts[some] + 1] - left.edges[firsts[some]]
        pairs = np.repeat(np.arange(len(some)), lengths)
        entries = np.arange(len(pairs)) + (left.edges[firsts[some]] - np.cumsum(lengths) + lengths)[pairs]
        # Each entry of a left row is looked up in the same column of its right row.
        cells = seconds[some][pairs] << 32 | left.columns[entries]
        offsets = np.searchsorted(right.cells, cells)
        met = right.cells[offsets] == cells
        with np.errstate(over="ignore"):
            result[some] = np.bincount(pairs[met], left.values[entries[met]] * right.values[offsets[met]], len(some))
    return buffers.to_array(np.where(np.isnan(result), np.inf, result), pa.float64(), valid)
