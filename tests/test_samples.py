"""Every public sample is read with the values that DuckDB finds, and `init` suits it."""

import os
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl.core.dtypes import is_supported

DATA = Path(os.environ.get("GPU_ETL_SAMPLES", "absent")).resolve()
FILES = [file for file in sorted(DATA.glob("*/**/*.*")) if "README" not in file.name and "LICENSE" not in file.name]
each_file = pytest.mark.parametrize("file", FILES, ids=[file.name for file in FILES])


def field_in(name, types):
    """Spell a dotted name in DuckDB's SQL, where it leads through structs and lists."""

    def descend(sql, kind, path):
        if kind.id == "list" and path:
            return f"list_transform({sql}, lambda x: {descend('x', kind.child, path)})"
        if path:
            return descend(f"{sql}['{path[0]}']", dict(kind.children)[path[0]], path[1:])
        return f"{sql}::varchar" if kind.id == "decimal" else sql

    top, *path = [name] if name in types else name.split(".")
    return descend(f'"{top}"', types[top], path)


def by_duckdb(file, names):
    if file.suffix == ".parquet":
        table = duckdb.sql("from read_parquet($1, binary_as_string=true)", params=[str(file)])
        fields = [field_in(name, dict(zip(table.columns, table.types, strict=True))) for name in names]
        return table.select(
            ", ".join(f'{sql} as "{name}"' for sql, name in zip(fields, names, strict=True))
        ).to_arrow_table()
    separator = {".csv": ",", ".dat": "::"}.get(file.suffix, "\t")
    quote, header = ('"', True) if file.suffix == ".csv" else ("", False)
    options = "auto_detect=false, null_padding=true, delim=$2, quote=$3, escape=$3, header=$4, columns=$5"
    given = [str(file), separator, quote, header, dict.fromkeys(names, "varchar")]
    return duckdb.sql(f"from read_csv($1, {options})", params=given).to_arrow_table()


def plain(column):
    values = (column.cast("timestamp[us]").cast("int64") if pa.types.is_timestamp(column.type) else column).to_pylist()
    return [None if value != value else value for value in values]


@each_file
@pytest.mark.filterwarnings("ignore:498 rows had fewer")
def test_it_is_read_as_duckdb_reads_it(file):
    dataset = ge.Dataset(file)
    if file.stem == "int96_from_spark":  # DuckDB refuses it; its makers give the years
        years = dataset.to_arrow()["a"].drop_null().to_numpy().astype("datetime64[Y]").astype(int) + 1970
        assert {9999, 290000} < set(years.tolist())
        return
    names = [column.name for column in dataset.schema if is_supported(column.dtype)]
    ours, theirs = ge.Workflow(names).transform(dataset).to_arrow(), by_duckdb(file, names)
    for name in names:
        assert plain(ours[name]) == plain(theirs[name].cast(ours[name].type)), name


@pytest.mark.slow
@each_file
def test_init_and_then_submit(file, cli):
    commands = [("init", file, "-o", "job.yaml"), ("submit", "job.yaml"), ("verify", "out")]
    assert [cli(*command).exit_code for command in commands] == [0, 0, 0]
