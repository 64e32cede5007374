"""Writing a trace as an ONNX model. Only this file needs the `onnx` package."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import pyarrow as pa
from onnx import helper, numpy_helper

from gpu_etl.onnx_export.ports import Port
from gpu_etl.onnx_export.size import require_room
from gpu_etl.onnx_export.tensors import CONSTANT, INPUT, Tensor
from gpu_etl.onnx_export.tracing import Trace
from gpu_etl.version import __version__

_IR_VERSION = 9
_OPSETS = {"": 20, "ai.onnx.ml": 4, "com.microsoft": 1}
_DOMAINS = {"LabelEncoder": "ai.onnx.ml", "MurmurHash3": "com.microsoft", "Tokenizer": "com.microsoft"}
_NODE_BYTES = 200  # more than any node takes, beside its arrays
_COMPARED_BYTES = 1 << 15  # larger arrays are taken to be equal only if they are the same object


class _Node(NamedTuple):
    """A tensor under its name in the model, with the names of its inputs."""

    name: str
    tensor: Tensor
    inputs: Sequence[str]


def serialize(trace: Trace) -> bytes:
    """Give the bytes of the model's file."""
    nodes, names = _distinct_nodes(port.tensor for port in trace.outputs)
    require_room(sum(_NODE_BYTES + sum(map(_nbytes, node.tensor.attributes.values())) for node in nodes))

    domains = {"", *(_DOMAINS.get(node.tensor.op, "") for node in nodes)}
    model = helper.make_model(
        helper.make_graph([], "workflow", list(map(_describe, trace.inputs)), list(map(_describe, trace.outputs))),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, _OPSETS[domain]) for domain in sorted(domains)],
        producer_name="gpu-etl",
        producer_version=__version__,
    )
    graph = model.graph
    for port in trace.inputs:
        if port.default is not None:
            graph.initializer.append(numpy_helper.from_array(port.default, port.name))
    for name, tensor, inputs in nodes:
        if tensor.op == CONSTANT:
            graph.initializer.append(_to_proto(tensor.attributes["value"], tensor.rank))
            graph.initializer[-1].name = name
        else:
            attributes = {key: _to_attribute(value) for key, value in tensor.attributes.items()}
            graph.node.append(helper.make_node(tensor.op, inputs, [name], domain=_DOMAINS.get(tensor.op), **attributes))
    for port in trace.outputs:
        graph.node.append(helper.make_node("Identity", [names[id(port.tensor)]], [port.name]))
    return model.SerializeToString()


def _distinct_nodes(outputs: Iterable[Tensor]) -> tuple[list[_Node], dict[int, str]]:
    """List what the outputs are computed from, inputs first and equal work once, and name each tensor by its id."""
    nodes = []
    names: dict[int, str] = {}
    known: dict[Hashable, str] = {}
    waiting = list(outputs)[::-1]
    while waiting:
        tensor = waiting.pop()
        if id(tensor) in names:
            continue
        if tensor.op == INPUT:
            names[id(tensor)] = tensor.attributes["name"]
            continue
        unnamed = [given for given in tensor.inputs if id(given) not in names]
        if unnamed:
            waiting += [tensor, *unnamed]
            continue
        inputs = [names[id(given)] for given in tensor.inputs]
        attributes = [(key, _identity(value)) for key, value in tensor.attributes.items()]
        work = tensor.op, tensor.rank, *inputs, *attributes
        if work not in known:
            known[work] = f"gpu-etl/{tensor.op}/{len(known)}"
            nodes.append(_Node(known[work], tensor, inputs))
        names[id(tensor)] = known[work]
    return nodes, names


def _identity(value: Any) -> Hashable:
    """Give what two attributes have in common only if they are equal."""
    if _nbytes(value) > _COMPARED_BYTES:
        return id(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.tobytes()
    return tuple(value.to_pylist()) if isinstance(value, pa.Array) else repr(value)


def _nbytes(value: Any) -> int:
    """Give at least the bytes that an array takes in the file, and 0 for any other attribute."""
    return value.nbytes if isinstance(value, np.ndarray | pa.Array) else 0


def _to_attribute(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return helper.np_dtype_to_tensor_dtype(value)
    return _to_proto(value, rank=1) if isinstance(value, np.ndarray | pa.Array) else value


def _to_proto(array: Any, rank: int) -> onnx.TensorProto:
    """Store NumPy's numbers or Arrow's strings."""
    if isinstance(array, np.ndarray):
        return numpy_helper.from_array(array)
    texts = array.cast(pa.large_binary()).to_pylist()
    return onnx.TensorProto(data_type=onnx.TensorProto.STRING, dims=[len(texts)] if rank else [], string_data=texts)


def _describe(port: Port) -> onnx.ValueInfoProto:
    dtype = np.dtype(object if port.tensor.dtype == "string" else port.tensor.dtype)
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(dtype), [port.length])
