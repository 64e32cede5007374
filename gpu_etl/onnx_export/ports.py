"""How columns enter and leave the model. docs/onnx.md describes the names and types for users."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_etl.core.dtypes import FLOATS, HEX, timestamp_parts
from gpu_etl.core.schema import ColumnSchema
from gpu_etl.engines.portable import lists_of_runs
from gpu_etl.engines.steps import Cast
from gpu_etl.onnx_export import arrays
from gpu_etl.onnx_export.columns import Lists, Traced, Values, held_as, zero_of
from gpu_etl.onnx_export.engine import OnnxEngine
from gpu_etl.onnx_export.tensors import INPUT, Tensor, elementwise, where

ROWS = "rows"
EDGES = "rows + 1"
FAULT = "__fault"
KEPT = "__kept"


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output of the model. It has one dimension, which `length` names."""

    name: str
    tensor: Tensor
    length: str = ROWS
    default: Any = None  # of an input that may be left out


class InputColumn(NamedTuple):
    column: Traced
    ports: list[Port]


def port_type(dtype: str) -> str:
    """Name the type in which the model takes or gives a column. Times are their integers, as in Arrow."""
    if timestamp_parts(dtype):
        return "int64"
    return {HEX: "string", "date": "int32"}.get(dtype, dtype)


def input_column(engine: OnnxEngine, schema: ColumnSchema) -> InputColumn:
    """Make the inputs for one column, and the column that the workflow reads from them."""
    name = schema.name
    length = f"elements of {name}" if schema.is_list else ROWS
    data = _input(name, port_type(schema.dtype), length)
    valid = _input(f"{name}__valid", "bool")
    ports = [data, valid]
    column: Traced
    if schema.is_list:
        offsets = _input(f"{name}__offsets", "int64", EDGES)
        elements_valid = _input(f"{name}__elements_valid", "bool", f"flags of {name}", default=np.empty(0, bool))
        ports += [offsets, elements_valid]
        flags = _flags_of_elements(engine, elements_valid.tensor, data.tensor.size)
        column = _checked_lists(engine, _values(schema, data.tensor, flags), offsets.tensor, valid.tensor)
    else:
        column = _values(schema, data.tensor, valid.tensor)
    if schema.dtype == HEX:
        column, _ = engine.apply_steps(column, "string", [Cast(HEX)])
    return InputColumn(column, ports)


def _input(name: str, dtype: str, length: str = ROWS, default: Any = None) -> Port:
    return Port(name, Tensor(INPUT, (), dtype, attributes={"name": name}), length, default)


def _values(schema: ColumnSchema, data: Tensor, valid: Tensor) -> Values:
    """Make a column from its inputs. NaN is null, as it is everywhere."""
    dtype = "string" if schema.dtype == HEX else schema.dtype
    if dtype in FLOATS:
        valid &= ~elementwise("IsNaN", data, dtype="bool")
    return Values(dtype, data.astype(held_as(dtype)), valid)


def _flags_of_elements(engine: OnnxEngine, given: Tensor, elements: Tensor) -> Tensor:
    """Give a validity flag for each element. If none is given, all are valid; and any other number flags every row."""
    engine.faults.append((given.size != 0) & (given.size != elements))
    return arrays.concatenate([given, arrays.full(elements, True, "bool")])[:elements]


def _checked_lists(engine: OnnxEngine, elements: Values, offsets: Tensor, valid: Tensor) -> Lists:
    """Make lists from a caller's offsets. A row whose offsets fall, or lie outside the elements, is flagged."""
    starts = offsets[:-1]
    stops = offsets[1:]
    is_wrong = valid & ((starts < 0) | (stops < starts) | (stops > elements.data.size))
    engine.faults.append(is_wrong)
    lengths = where(valid & ~is_wrong, stops - starts, 0)
    return lists_of_runs(engine.as_engine, elements, starts, lengths, valid)


def have_other_lengths(ports: list[Port], rows: Tensor) -> Tensor:
    """Tell whether any input that goes by the rows has another length. ONNX would spread one of length 1 silently."""
    shapes = []
    for port in ports:
        shape = Tensor("Shape", (port.tensor,), "int64")
        if port.length in (ROWS, EDGES):
            shapes.append(shape if port.length == ROWS else shape - 1)
    return arrays.flatnonzero(arrays.concatenate(shapes) != rows).size > 0


def output_ports(name: str, column: Traced) -> list[Port]:
    """Make the outputs for one column. It has flags only if it can be null, and has zero under each null."""
    out = f"{name}__out"
    values = column.elements if isinstance(column, Lists) else column
    length = f"elements of {out}" if isinstance(column, Lists) else ROWS
    data = where(values.valid, values.data, zero_of(values.dtype))
    ports = [Port(out, data.astype(port_type(values.dtype)), length)]
    if not column.valid.uniform:
        ports.append(Port(f"{out}_valid", column.valid))
    if isinstance(column, Lists):
        ports.append(Port(f"{out}__offsets", column.edges, EDGES))
        if not values.valid.uniform:
            ports.append(Port(f"{out}_elements_valid", values.valid, length))
    return ports
