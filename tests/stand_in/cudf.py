"""cuDF's Series."""

import pyarrow as pa
from dask.sizeof import sizeof

from tests.stand_in import cupy
from tests.stand_in.libcudf import Column, TypeId, arrow_of, column_of, size_of

__all__ = ["Series"]


def _implicit(self, *arguments, **options):
    raise TypeError("Implicit conversion to a host object is not allowed.")


def _without_buffers(column):
    children = list(map(_without_buffers, column.children()))
    return Column(column.type(), column.size(), None, None, column.null_count(), column.offset(), children)


def _from_host(array, name):
    return Series.from_pylibcudf(column_of(array), {"name": name})


class Series:
    _spilled = False  # by cuDF's own spilling

    __array__ = __iter__ = __bool__ = __arrow_array__ = tolist = _implicit

    @staticmethod
    def from_pylibcudf(col, metadata):
        assert isinstance(col, Column) and set(metadata) == {"name"}
        series = Series()
        series._column, series._name = col, metadata["name"]
        return series

    def to_pylibcudf(self):
        return _without_buffers(self._column) if self._spilled else self._column, {"name": self._name}

    @property
    def name(self):
        return self._name

    @property
    def __cuda_array_interface__(self):
        """dask-cuda knows a device object by this."""

    def __len__(self):
        return self._column.size()

    def __getitem__(self, rows):
        start, stop, step = rows.indices(len(self))
        assert step == 1
        return Series.from_pylibcudf(self._column._sliced(start, max(start, stop)), {"name": self._name})

    def __reduce__(self):
        array = arrow_of(self._column)
        return _from_host, (array.cast(pa.string()) if self._column.type().id() == TypeId.STRING else array, self._name)

    def copy(self, deep):
        function, arguments = self.__reduce__()
        return function(*arguments)

    def memory_usage(self, index):
        return size_of(self._column)

    def to_cupy(self):
        """Integers with nulls become float64."""
        return cupy.asarray(arrow_of(self._column).to_numpy(zero_copy_only=False))


sizeof.register(Series, lambda series: series.memory_usage(index=False))
