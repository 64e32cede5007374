"""The configuration of the model in a repository of NVIDIA's Triton Inference Server."""

import json

from gpu_etl.onnx_export.ports import Port
from gpu_etl.onnx_export.tracing import Trace

CONFIG_FILE = "config.pbtxt"
VERSION_FOLDER = "1"
MODEL_FILE = "model.onnx"
_TYPE_NAMES = {"float32": "FP32", "float64": "FP64"}  # the others are ours, in capitals


def config_text(name: str, trace: Trace) -> str:
    """Give the text of config.pbtxt.

    Triton does no batching: a request is a batch already, and the offsets of lists could not be joined end to end.
    The model runs on the CPU, which alone has ONNX Runtime's look-ups and strings.
    """
    lines = [f"name: {_quote(name)}", 'backend: "onnxruntime"', "max_batch_size: 0"]
    lines += [f"input {{ {_describe(port)} }}" for port in trace.inputs]
    lines += [f"output {{ {_describe(port)} }}" for port in trace.outputs]
    lines.append("instance_group { kind: KIND_CPU }")
    return "\n".join(lines) + "\n"


def _describe(port: Port) -> str:
    dtype = port.tensor.dtype
    fields = f"name: {_quote(port.name)} data_type: TYPE_{_TYPE_NAMES.get(dtype, dtype.upper())} dims: -1"
    return fields if port.default is None else f"{fields} optional: true"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
