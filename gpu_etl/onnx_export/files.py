"""Exporting a fitted workflow to a file, or to a Triton model repository."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_etl.core.errors import OutputError, WorkflowError
from gpu_etl.onnx_export import triton
from gpu_etl.onnx_export.tracing import Trace, trace
from gpu_etl.plan.fitted import FittedGraph
from gpu_etl.storage.failures import storage_errors
from gpu_etl.storage.location import Location


@dataclass(frozen=True)
class Export:
    """What to export of a fitted workflow. With no `outputs`, it is all but the labels and weights."""

    fitted: FittedGraph
    outputs: Sequence[str] | None
    mark_filtered: bool

    def to_file(self, file: Location, overwrite: bool) -> None:
        """Write the model to one file."""
        with storage_errors():
            _require_free(file, overwrite)
            _write(file, _serialize(self._trace()))

    def to_repository(self, repository: Location, name: str, overwrite: bool) -> None:
        """Write the model, with its configuration, as version 1 of `name`. The repository's other models stay."""
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise WorkflowError(f"'{name}' cannot name a model's folder. Use letters, digits, '_', '.' and '-'.")
        model = repository / name / triton.VERSION_FOLDER / triton.MODEL_FILE
        config = repository / name / triton.CONFIG_FILE
        with storage_errors():
            _require_free(model, overwrite)
            _require_free(config, overwrite)
            traced = self._trace()
            _write(model, _serialize(traced))
            _write(config, triton.config_text(name, traced).encode())

    def _trace(self) -> Trace:
        return trace(self.fitted, self.outputs, self.mark_filtered)


def _serialize(traced: Trace) -> bytes:
    try:
        from gpu_etl.onnx_export.model import serialize
    except ImportError as error:
        raise WorkflowError(f"An export to ONNX takes the `onnx` extra: pip install '.[onnx]' ({error}).") from None
    return serialize(traced)


def _require_free(file: Location, overwrite: bool) -> None:
    if file.is_folder():
        raise OutputError(f"{file} is a folder. Name a file, such as {file / 'workflow.onnx'}.")
    if file.exists() and not overwrite:
        raise OutputError(f"{file} exists. To replace it, give overwrite=True, or --overwrite.")


def _write(file: Location, data: bytes) -> None:
    file.parent.make_folder()
    file.write(data)
