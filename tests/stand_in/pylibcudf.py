"""pylibcudf."""

import random
from enum import Enum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tests.stand_in import parquet as _parquet
from tests.stand_in.libcudf import (
    ARROW,
    Column,
    DataType,
    ListsColumnView,
    Table,
    TypeId,
    arrow_of,
    column_of,
    gpumemoryview,
    mask_of,
)

__all__ = ["Column", "DataType", "Scalar", "Table", "TypeId", "aggregation", "column", "concatenate", "copying"]
__all__ += ["gpumemoryview", "groupby", "io", "join", "replace", "sorting", "transform", "types", "unary"]

_random = random.Random(0)


def _typed(column):
    """An empty column of strings comes out of libcudf with no type."""
    array = arrow_of(column)
    if column.type().id() == TypeId.STRING:
        return array.cast(pa.string())
    if column.type().id() == TypeId.LIST and column.child(1).type().id() == TypeId.STRING:
        return array.cast(pa.list_(pa.string()))
    return array


def _shuffled(items):
    return _random.sample(list(items), len(items))


class Scalar:
    @staticmethod
    def from_py(py_val):
        scalar = Scalar()
        scalar._value = pa.scalar(py_val)
        return scalar


class column:
    ListsColumnView = ListsColumnView


class types:
    NullPolicy = Enum("NullPolicy", "EXCLUDE INCLUDE", module=__name__)
    NullEquality = Enum("NullEquality", "EQUAL", module=__name__)
    NullOrder = Enum("NullOrder", "AFTER", module=__name__)
    Order = Enum("Order", "ASCENDING DESCENDING", module=__name__)


class aggregation:
    class Aggregation:
        pass

    def count(null_handling):
        assert null_handling == types.NullPolicy.INCLUDE
        return len, pa.int32()

    def sum():
        return sum, pa.int64()


class groupby:
    class GroupByRequest:
        def __init__(self, values, aggregations):
            self._values, [self._aggregation] = values, aggregations

    class GroupBy:
        def __init__(self, keys, null_handling):
            assert null_handling == types.NullPolicy.EXCLUDE
            [self._keys] = map(_typed, keys.columns())

        def aggregate(self, requests):
            """0.0 and -0.0 are one group, which either may stand for."""
            [request], groups = requests, {}
            for key, value in zip(self._keys.to_pylist(), arrow_of(request._values).to_pylist(), strict=True):
                if key is not None:
                    groups.setdefault(key, []).append(value)
            keys, (function, kind) = _shuffled(groups), request._aggregation
            totals = pa.array([function(groups[key]) for key in keys], kind)
            return Table([column_of(pa.array(keys, self._keys.type))]), [Table([column_of(totals)])]


class join:
    def inner_join(left_keys, right_keys, nulls_equal):
        left, right = (arrow_of(table.columns()[0]).to_pylist() for table in (left_keys, right_keys))
        pairs = _shuffled([(i, j) for i, a in enumerate(left) for j, b in enumerate(right) if a == b])
        return tuple(column_of(pa.array([pair[side] for pair in pairs], pa.int32())) for side in (0, 1))


class concatenate:
    def concatenate(objects):
        assert isinstance(objects, list)
        return column_of(pa.concat_arrays(list(map(_typed, objects))))


class copying:
    OutOfBoundsPolicy = Enum("OutOfBoundsPolicy", "DONT_CHECK", module=__name__)

    def gather(source_table, gather_map, bounds_policy):
        assert gather_map.null_count() == 0
        return Table([column_of(_typed(column).take(arrow_of(gather_map))) for column in source_table.columns()])


class replace:
    def replace_nulls(source_column, replacement):
        assert _typed(source_column).type == replacement._value.type
        return column_of(_typed(source_column).fill_null(replacement._value))


class sorting:
    def stable_sorted_order(source_table, column_order, null_precedence):
        table = pa.table({str(n): _typed(column) for n, column in enumerate(source_table.columns())})
        keys = zip(table.column_names, column_order, null_precedence, strict=True)
        return column_of(pc.sort_indices(table, [(name, order.name.lower()) for name, order, _ in keys]).cast("int32"))


class transform:
    def bools_to_mask(input):
        assert input.type().id() == TypeId.BOOL8
        return mask_of(arrow_of(input).to_numpy(zero_copy_only=False))

    def column_nans_to_nulls(input):
        array = arrow_of(input)
        assert pa.types.is_floating(array.type)
        return column_of(pc.if_else(pc.is_nan(array), None, array))


class unary:
    def is_valid(input):
        return column_of(pa.array(input._valid()))

    def is_null(input):
        return column_of(pa.array(~input._valid()))

    def cast(input, data_type):
        """Nothing is checked."""
        array, kind = arrow_of(input), ARROW[data_type.id()]
        with np.errstate(invalid="ignore"):
            values = array.fill_null(0).to_numpy().astype(kind.to_pandas_dtype())
        return column_of(pa.array(values, mask=~input._valid()))


class io:
    SourceInfo, SinkInfo, TableWithMetadata = _parquet.SourceInfo, _parquet.SinkInfo, _parquet.TableWithMetadata

    class types:
        ColumnEncoding, CompressionType = _parquet.ColumnEncoding, _parquet.CompressionType
        ColumnInMetadata, TableInputMetadata = _parquet.ColumnInMetadata, _parquet.TableInputMetadata

    class parquet:
        read_parquet = _parquet.read_parquet
        ParquetReaderOptions = _parquet.ParquetReaderOptions
        ParquetReaderOptionsBuilder = _parquet.ParquetReaderOptionsBuilder
        ChunkedParquetWriter = _parquet.ChunkedParquetWriter
        ChunkedParquetWriterOptions = _parquet.ChunkedParquetWriterOptions
        ChunkedParquetWriterOptionsBuilder = _parquet.ChunkedParquetWriterOptionsBuilder
