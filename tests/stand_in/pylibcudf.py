"""The part of pylibcudf that the engine uses: columns, their masks, and Parquet."""

import pyarrow as pa
import pyarrow.compute as pc

from tests.stand_in import parquet as _parquet
from tests.stand_in.libcudf import (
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

__all__ = ["Column", "DataType", "Table", "TypeId", "column", "gpumemoryview", "io", "transform", "unary"]


class column:
    ListsColumnView = ListsColumnView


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
