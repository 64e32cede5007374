"""Every public sample is read with the values that DuckDB finds, or refused with its cause; and `init` suits it."""

import os
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

import gpu_etl as ge
from gpu_etl.core.dtypes import is_supported

DATA = Path(os.environ.get("GPU_ETL_SAMPLES", "absent")).resolve()
FILES = [file for file in sorted(DATA.glob("*/**/*.*")) if "README" not in file.name and "LICENSE" not in file.name]
REFUSED = {"fixed_length_decimal": "decimal", "int64_decimal": "decimal", "nested_structs.rust": "struct"}
each_file = pytest.mark.parametrize("file", FILES, ids=[file.name for file in FILES])


def by_duckdb(file, names):
    if file.suffix == ".parquet":
        return (
            duckdb.sql("from read_parquet($1, binary_as_string=true)", params=[str(file)])
            .to_arrow_table()
            .select(names)
        )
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
    if file.stem in REFUSED:
        with pytest.raises(ge.DataError, match=f"is stored as {REFUSED[file.stem]}"):
            dataset.to_arrow()
        return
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
    result = cli("init", file, "-o", "job.yaml")
    if file.stem in REFUSED:
        assert (result.exit_code, REFUSED[file.stem] in result.stderr) == (1, True)
    else:
        assert (result.exit_code, cli("submit", "job.yaml").exit_code, cli("verify", "out").exit_code) == (0, 0, 0)
