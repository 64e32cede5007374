"""Running an exported model in ONNX Runtime on Arrow tables, by the names that docs/onnx.md gives."""

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc

from gpu_etl.engines.arrow_types import arrow_type

OPTIONS = onnxruntime.SessionOptions()
OPTIONS.intra_op_num_threads = 1
OPTIONS.log_severity_level = 3


class Model:
    def __init__(self, workflow, path="model.onnx", **options):
        workflow.to_onnx(path, overwrite=True, **options)
        onnx.checker.check_model(path, full_check=True)
        self.schema = workflow.output_schema
        self.session = onnxruntime.InferenceSession(path, OPTIONS)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]

    def feed(self, table):
        arrays = {}
        for name in filter(self.inputs.__contains__, table.column_names):
            column = table[name].combine_chunks()
            arrays[f"{name}__valid"] = to_numpy(column.is_valid())
            if pa.types.is_list(column.type):
                lengths = pc.list_value_length(column).fill_null(0).to_pylist()
                arrays[f"{name}__offsets"] = np.cumsum([0, *lengths], dtype=np.int64)
                column = column.flatten()
                if column.null_count:
                    arrays[f"{name}__elements_valid"] = to_numpy(column.is_valid())
            arrays[name] = to_numpy(column)
        return arrays

    def run(self, arrays):
        return dict(zip(self.outputs, self.session.run(None, arrays), strict=True))

    def faults(self, table):
        return self.run(self.feed(table))["__fault"].tolist()

    def transform(self, table):
        """The kept rows, of which none may be flagged."""
        results = self.run(self.feed(table))
        assert not results["__fault"].any()
        columns = {own.name: column_of(own, results) for own in self.schema if f"{own.name}__out" in results}
        return pa.table(columns).filter(pa.array(results.get("__kept", [True] * len(table)), pa.bool_()))


def to_numpy(array):
    if pa.types.is_temporal(array.type):
        array = array.view(pa.int32() if pa.types.is_date(array.type) else pa.int64())
    filler = "ignored" if pa.types.is_string(array.type) else pa.scalar(1).cast(array.type)
    return array.fill_null(filler).to_numpy(zero_copy_only=False)


def column_of(schema, results):
    def nulls(name):
        return ~results[name] if name in results else None

    out = f"{schema.name}__out"
    values = pa.array(results[out], mask=nulls(f"{out}_elements_valid" if schema.is_list else f"{out}_valid"))
    values = values.cast(pa.string()) if schema.dtype == "string" else values.view(arrow_type(schema.dtype))
    if not schema.is_list:
        return values
    null_rows = nulls(f"{out}_valid")
    offsets = pa.array(results[f"{out}__offsets"], pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=None if null_rows is None else pa.array(null_rows))


def assert_same(workflow, table, **options):
    """The model gives the batch path's table, types included."""
    expected = workflow.transform(table, out_of_fold=False, min_match_rate=0)
    found = Model(workflow, **options).transform(table)
    assert found.schema.types == expected.select(found.column_names).schema.types
    assert found.to_pydict() == expected.select(found.column_names).to_pydict()
    return found
