"""NumPy's .npy and .npz files and headerless arrays, written and read a block at a time."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gpu_etl.core.errors import DataError
from gpu_etl.engines.cpu.buffers import Array
from gpu_etl.storage.location import STREAMING_BYTES, Location

BLOCK_ROWS = 1 << 16
_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"


class Streamed(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    blocks: Iterable[Array]  # of whole rows

    @classmethod
    def of(cls, values: Any, dtype: str) -> "Streamed":
        array = np.asarray(values, dtype)
        return cls(array.shape, array.dtype, [array])


def write_raw(file: Any, array: Streamed) -> None:
    for block in array.blocks:
        file.write(np.ascontiguousarray(block, array.dtype).reshape(-1).view(np.uint8).data)


def write_npy(file: Any, array: Streamed) -> None:
    """In version 1.0 and C order, which TorchRec's helpers assume."""
    header = {"descr": npy.dtype_to_descr(np.dtype(array.dtype)), "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(file, header)
    write_raw(file, array)


def write_npz(file: BinaryIO, arrays: Mapping[str, Streamed]) -> None:
    """Uncompressed, and with no date, so that the same arrays give the same bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                write_npy(member, array)


def array_keys(location: Location) -> list[str | None]:
    """[None] for an .npy file, and the names in an .npz."""
    head = location.read(0, 6)
    if head.startswith(_ZIP):
        with _readable(location), location.open() as file, zipfile.ZipFile(file) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    if head != _NPY:
        raise DataError(f"{location} is not a NumPy file, or is cut short.")
    return [None]


@contextmanager
def read_array(
    location: Location, key: str | None = None, raw: tuple[tuple[int, ...], str] | None = None
) -> Iterator[tuple[Streamed, bool]]:
    """The array, and whether it is in Fortran order, when its blocks are flat. `raw` stands in for a header."""
    with _readable(location), ExitStack() as stack:
        file = stack.enter_context(location.open(ahead=STREAMING_BYTES))
        if key is not None:
            file = stack.enter_context(stack.enter_context(zipfile.ZipFile(file)).open(f"{key}.npy"))
        if raw:
            shape, is_fortran, dtype = raw[0], False, np.dtype(raw[1])
        else:
            reader = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = reader(file)
        yield (
            Streamed(shape, dtype, _blocks(file, (math.prod(shape),) if is_fortran or not shape else shape, dtype)),
            is_fortran,
        )


def _blocks(file: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Array]:
    for start in range(0, shape[0], BLOCK_ROWS):
        block = (min(BLOCK_ROWS, shape[0] - start), *shape[1:])
        yield np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype).reshape(block)


@contextmanager
def _readable(location: Location) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"{location} is damaged or cut short ({error}). Write or copy it again.") from None
