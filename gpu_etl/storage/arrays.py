"""NumPy's .npy and .npz files and headerless arrays, written and read a block at a time."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gpu_etl.core.errors import DataError
from gpu_etl.core.python_parser import PARSER_LOCK
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.storage.location import STREAMING_BYTES, Location

BLOCK_ROWS = 1 << 16
_NPY = b"\x93NUMPY"
_ZIP = b"PK\x03\x04"


class Streamed(NamedTuple):
    """An array that is never whole in memory."""

    shape: tuple[int, ...]
    dtype: Any
    blocks: Iterable[Array]  # of whole rows

    @classmethod
    def of(cls, values: Any, dtype: str) -> "Streamed":
        """Wrap values that are already in memory, as one block."""
        array = np.asarray(values, dtype)
        return cls(array.shape, array.dtype, [array])


class OpenArray(NamedTuple):
    """An array that is being read from a file."""

    array: Streamed
    is_fortran: bool  # if so, its blocks are flat, and run down one column after another


def write_raw(file: Any, array: Streamed) -> None:
    """Write an array's values in C order, with no header."""
    for block in array.blocks:
        file.write(np.ascontiguousarray(block, array.dtype).reshape(-1).view(np.uint8).data)


def write_npy(file: Any, array: Streamed) -> None:
    """Write an .npy file, in version 1.0 and C order, which TorchRec's helpers assume."""
    header = {"descr": npy.dtype_to_descr(np.dtype(array.dtype)), "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(file, header)
    write_raw(file, array)


def write_npz(file: BinaryIO, arrays: Mapping[str, Streamed]) -> None:
    """Write an .npz file, uncompressed and with no date, so that the same arrays give the same bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                write_npy(member, array)


def array_keys(location: Location) -> list[str | None]:
    """Give the names of the arrays in an .npz file, or [None] for an .npy file."""
    head = location.read(0, 6)
    if head.startswith(_ZIP):
        with _reporting_damage(location), location.open() as file, zipfile.ZipFile(file) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    if head != _NPY:
        raise DataError(f"{location} is not a NumPy file, or is cut short.")
    return [None]


@contextmanager
def read_array(
    location: Location, key: str | None = None, raw: tuple[tuple[int, ...], str] | None = None
) -> Iterator[OpenArray]:
    """Open an .npy file, or the array `key` of an .npz. `raw` gives the shape and type of a file with no header."""
    with _reporting_damage(location), ExitStack() as stack:
        file = stack.enter_context(location.open(ahead=STREAMING_BYTES))
        if key is not None:
            file = stack.enter_context(stack.enter_context(zipfile.ZipFile(file)).open(f"{key}.npy"))
        if raw:
            shape = raw[0]
            dtype = np.dtype(raw[1])
            is_fortran = False
        else:
            reader = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            with PARSER_LOCK:  # the header is a Python literal
                shape, is_fortran, dtype = reader(file)
        block_shape = (math.prod(shape),) if is_fortran or not shape else shape
        yield OpenArray(Streamed(shape, dtype, _read_blocks(file, block_shape, dtype)), is_fortran)


def _read_blocks(file: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Array]:
    """Read an array of this shape from a stream, BLOCK_ROWS rows at a time."""
    for start in range(0, shape[0], BLOCK_ROWS):
        block = (min(BLOCK_ROWS, shape[0] - start), *shape[1:])
        yield np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype).reshape(block)


@contextmanager
def _reporting_damage(location: Location) -> Iterator[None]:
    """Report what NumPy or zipfile raise on a damaged file as a DataError."""
    try:
        yield
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"{location} is damaged or cut short ({error}). Write or copy it again.") from None
