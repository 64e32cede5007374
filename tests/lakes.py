"""Delta and Iceberg tables that their own libraries write, behind one interface."""

from pathlib import Path

import deltalake
import pyarrow as pa
from pyiceberg.catalog import load_catalog


class Delta:
    def __init__(self, rows, partition_by=None, path="lake", **options):
        self.path = path
        deltalake.write_deltalake(path, rows, partition_by=partition_by, **options)

    @property
    def table(self):
        return deltalake.DeltaTable(self.path)

    def append(self, rows):
        deltalake.write_deltalake(self.path, rows, mode="append", schema_mode="merge")

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self):
        self.table.optimize.compact()

    def version(self):
        return self.table.version()

    def rows(self, version=None):
        query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(self.path, version))
        return pa.table(query.execute("select * from t").read_all()).to_pylist()


class Iceberg:
    def __init__(self, rows, partition_by=None):
        here = Path.cwd()
        self.catalog = {"type": "sql", "uri": f"sqlite:///{here}/catalog.db", "warehouse": f"file://{here}"}
        catalog = load_catalog("test", **self.catalog)
        self.catalog["name"] = "test"
        catalog.create_namespace("shop")
        self.path = "lake"
        self.table = catalog.create_table("shop.clicks", rows.schema, location=f"file://{here}/lake")
        for name in partition_by or ():
            self.table.update_spec().add_identity(name).commit()
        if len(rows):
            self.table.append(rows)

    def append(self, rows):
        self.table.update_schema().union_by_name(rows.schema).commit()
        self.table.append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self):
        self.table.overwrite(self.table.scan().to_arrow())

    def version(self):
        return self.table.current_snapshot().snapshot_id

    def rows(self, version=None):
        return self.table.scan(snapshot_id=version).to_arrow().to_pylist()
