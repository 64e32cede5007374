"""The limit on a model's size."""

from collections.abc import Iterable

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.sizes import format_size
from gpu_etl.plan.expressions import Expression
from gpu_etl.plan.lookups import lookups_in
from gpu_etl.stats.table import Probe

MAX_MODEL_BYTES = 2**31 - 1  # Protocol Buffers' limit on one message
_NUMBER_ENTRY_BYTES = 16  # a key and its id
_TEXT_ENTRY_BYTES = 10  # an id, and the tag and length before a key's bytes


def require_room(nbytes: int) -> None:
    """Refuse a model that is estimated to take this many bytes, if ONNX cannot hold them."""
    if nbytes > MAX_MODEL_BYTES:
        raise WorkflowError(
            f"The model would take about {format_size(nbytes)}, and an ONNX file holds {format_size(MAX_MODEL_BYTES)}."
            "\nMake the largest vocabularies smaller with max_size or freq_threshold, or export the outputs in "
            "several models, by choosing some for each."
        )


def require_room_for_vocabularies(expressions: Iterable[Expression]) -> None:
    """Refuse at once, before any is read, vocabularies that are too large. A shared one is stored for each column."""
    nbytes = 0
    for call in lookups_in(expressions):
        if isinstance(call.function, Probe):
            table = call.function.used
            text_bytes = sum(chunk.text_bytes for chunk in table.chunks)
            nbytes += table.rows * (_TEXT_ENTRY_BYTES if text_bytes else _NUMBER_ENTRY_BYTES) + text_bytes
    require_room(nbytes)
