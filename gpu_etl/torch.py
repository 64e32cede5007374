"""A PyTorch loader for gpu-etl's Parquet outputs. It needs the `torch` extra."""

import queue
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from gpu_etl.batches import Batch, Batches, BatchOptions
from gpu_etl.validation import Count, validate

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gpu_etl.torch needs PyTorch. Install it with: pip install torch") from error

__all__ = ["Batch", "Loader"]


class Loader:
    """Iterate over it directly: it takes the place of a DataLoader. docs/loader.md lists the options."""

    def __init__(
        self,
        path: Any,
        batch_size: int,
        *,
        device: Any = None,
        prefetch: int = 64,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            options = {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()} | options
        checked = BatchOptions.from_mapping({"batch_size": batch_size, **options}, "Loader")
        self._batches, self._prefetch = Batches(path, checked, storage_options), validate(Count, prefetch, "prefetch")
        self._device, self._epoch = torch.device(device or "cpu"), 0

    @property
    def columns(self) -> dict[str, list[str]]:
        """The names of the columns in each member of a Batch, in their order."""
        return self._batches.columns

    @property
    def table_sizes(self) -> dict[str, int]:
        """The rows that each embedding table needs, under `max_ind_range`."""
        return self._batches.table_sizes

    def set_epoch(self, epoch: int) -> None:
        """The next pass's. Without it, each pass is the epoch after the last."""
        self._epoch = validate(Count, epoch, "epoch")

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        batches, self._epoch = self._batches.epoch(self._epoch), self._epoch + 1
        is_pinned = self._device.type == "cuda"
        tensors = (
            _mapped(batch, lambda a: torch.from_numpy(a).pin_memory() if is_pinned else torch.from_numpy(a))
            for batch in batches
        )
        ready = _ahead(tensors, self._prefetch) if self._prefetch else tensors
        return (_mapped(batch, lambda tensor: tensor.to(self._device, non_blocking=is_pinned)) for batch in ready)


def _mapped(batch: Batch, change: Any) -> Batch:
    lists = {name: (change(values), change(offsets)) for name, (values, offsets) in batch.lists.items()}
    vectors = {name: change(matrix) for name, matrix in batch.vectors.items()}
    return Batch(change(batch.dense), change(batch.sparse), change(batch.labels), lists, vectors)


def _ahead(batches: Iterator[Batch], most: int) -> Iterator[Batch]:
    """Made by a thread, which ends when the loop over them does."""
    ready, over = queue.Queue[Batch | Exception | None](most), threading.Event()

    def offer(item: Batch | Exception | None) -> bool:
        while not over.is_set():
            with suppress(queue.Full):
                ready.put(item, timeout=0.1)
                return True
        return False

    def make() -> None:
        try:
            if all(map(offer, batches)):
                offer(None)
        except Exception as error:
            offer(error)

    threading.Thread(target=make, name="gpu-etl-loader", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        over.set()
