"""cuDF's frames. A test makes one with `frame_of` and reads one with `table_of`, which are not counted as copies."""

from functools import cache

import pandas as pd
import pyarrow as pa

from tests.stand_in.device import device
from tests.stand_in.libcudf import Column, arrow_of, column_of, size_of

__all__ = ["CategoricalDtype", "DataFrame", "Index", "Series", "concat", "core"]


def _implicit(self, *arguments, **options):
    raise TypeError("Implicit conversion to a host object is not allowed.")


def _without_buffers(column):
    children = list(map(_without_buffers, column.children()))
    return Column(column.type(), column.size(), None, None, column.null_count(), column.offset(), children)


class CategoricalDtype:
    pass


class Series:
    """Its `_type` is Arrow's. A categorical one holds unsigned codes, and has `_categories`."""

    _spilled = False  # by cuDF's own spilling
    _categories = None

    __array__ = __iter__ = __bool__ = __arrow_array__ = tolist = _implicit

    @staticmethod
    def from_pylibcudf(col):
        return _series(col, arrow_of(col).type)

    def to_pylibcudf(self):
        return _without_buffers(self._column) if self._spilled else self._column, {}

    @property
    def dtype(self):
        return pd.ArrowDtype(self._type) if self._categories is None else CategoricalDtype()

    @property
    def cat(self):
        accessor = core.accessors.categorical.CategoricalAccessor()
        accessor._categories = self._categories
        return accessor

    @property
    def dt(self):
        accessor = core.series.DatetimeProperties()
        accessor._series = self
        return accessor

    @property
    def iloc(self):
        return _Rows(self)

    def __len__(self):
        return self._column.size()

    def __reduce__(self):
        device.to_host(self._array().nbytes)
        return series_of, (self._array(),)

    def copy(self, deep):
        return series_of(self._array())

    def memory_usage(self, index):
        return size_of(self._column)

    def _array(self):
        array = arrow_of(self._column)
        if self._categories is not None:
            return pa.DictionaryArray.from_arrays(array.cast("int32"), self._categories._array())
        return array.cast(self._type)


class _Rows:
    def __init__(self, series):
        self._series = series

    def __getitem__(self, rows):
        start, stop, _ = rows.indices(len(self._series))
        part = Series()
        vars(part).update(vars(self._series), _column=self._series._column._sliced(start, stop))
        return part


def _series(column, kind):
    series = Series()
    series._column, series._type = column, kind
    return series


def series_of(array):
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if not pa.types.is_dictionary(array.type):
        return _series(column_of(array), array.type)
    series = series_of(array.indices.cast("uint8"))
    series._categories = series_of(array.dictionary)
    return series


class Index:
    def to_series(self):
        return self._series

    def take(self, indices):
        return _index(series_of(self._series._array().take(indices._array())))


def _index(series):
    index = Index()
    index._series = series
    return index


class core:
    class accessors:
        class categorical:
            class CategoricalAccessor:
                @property
                def categories(self):
                    return _index(self._categories)

    class series:
        class DatetimeProperties:
            def tz_localize(self, tz):
                assert (tz, self._series._type.tz) == ("UTC", None)
                return _series(self._series._column, pa.timestamp(self._series._type.unit, tz))

            def tz_convert(self, tz):
                assert self._series._type.tz
                return _series(self._series._column, pa.timestamp(self._series._type.unit, tz))


class DataFrame:
    __array__ = __bool__ = _implicit
    groupby = head = merge = mean = dtypes = _implicit  # Dask knows a frame by these

    @staticmethod
    def from_pylibcudf(table, metadata):
        assert set(metadata) == {"columns"}
        return _frame(dict(zip(metadata["columns"], map(Series.from_pylibcudf, table.columns()), strict=True)))

    @staticmethod
    def from_arrow(table):
        device.to_device(table.nbytes)
        return frame_of(table)

    def to_arrow(self, preserve_index):
        table = table_of(self)
        device.to_host(table.nbytes)
        return table

    @property
    def columns(self):
        return pd.Index(list(self._series))

    @property
    def iloc(self):
        return _FrameRows(self)

    @property
    def index(self):
        return self._index

    @index.setter
    def index(self, index):
        assert isinstance(index, Index) and len(index._series) == len(self)
        self._index = index

    def items(self):
        return self._series.items()

    def pop(self, item):
        return self._series.pop(item)

    def copy(self, deep):
        return _frame(dict(self._series), self._index)

    def __len__(self):
        return len(next(iter(self._series.values())))

    def __getitem__(self, name):
        return self._series[name]

    def __setitem__(self, name, series):
        self._series[name] = series


class _FrameRows:
    def __init__(self, frame):
        self._frame = frame

    def __getitem__(self, rows):
        series = {name: column.iloc[rows] for name, column in self._frame.items()}
        return _frame(series, _index(self._frame._index._series.iloc[rows]))


def _frame(series, index=None):
    frame = DataFrame()
    frame._series = series
    frame._index = index or _index(series_of(pa.array(range(len(frame)), pa.int64())))
    return frame


def concat(objs, ignore_index):
    assert isinstance(objs, list) and ignore_index
    return frame_of(pa.concat_tables(map(table_of, objs)))


def frame_of(table, index=None):
    series = {name: series_of(table[name]) for name in table.column_names}
    return _frame(series, None if index is None else _index(series_of(pa.array(index, pa.int64()))))


def table_of(frame):
    return pa.table({name: series._array() for name, series in frame._series.items()})


def index_of(frame):
    return frame._index._series._array().to_pylist()


@cache
def register_with_dask():
    """Do what importing dask-cudf does: tell Dask how to describe and join these frames."""
    import dask.dataframe as dd
    from dask.dataframe import dispatch

    def concat_with_index(frames, *arguments, **options):
        return frame_of(pa.concat_tables(map(table_of, frames)), [row for frame in frames for row in index_of(frame)])

    dispatch.make_meta_dispatch.register(DataFrame, lambda frame, index=None: frame.iloc[:0])
    dispatch.concat_dispatch.register(DataFrame, concat_with_index)
    for collection_of in dd.get_collection_type, dispatch.get_parallel_type:
        collection_of.register(DataFrame, lambda frame: dd.DataFrame)
