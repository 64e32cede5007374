"""A PyTorch loader for gpu-etl's Parquet outputs. It needs the `torch` extra."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.prefetch import prefetched
from gpu_etl.core.validation import Count, Positive, one_of, validate
from gpu_etl.exports.batches import MATRICES, Batch, Batches, BatchOptions

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gpu_etl.torch needs PyTorch. Install it with: pip install torch") from error

__all__ = ["Batch", "Loader"]


class Loader:
    """Gives an output's rows as batches of tensors, in place of a DataLoader. docs/loader.md lists the options."""

    def __init__(
        self,
        path: Any,
        batch_size: int,
        *,
        format: str = "tensors",
        device: Any = None,
        prefetch: int = 64,
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._rank = validate(Count | None, options.pop("rank", None), "rank")
        self._world_size = validate(Positive | None, options.pop("world_size", None), "world_size")
        checked = BatchOptions.from_mapping({"batch_size": batch_size, **options}, "Loader")
        self._batches = Batches(path, checked, storage_options)
        self._for_torchrec = None
        if validate(Annotated[str, one_of("tensors", "torchrec")], format, "format") == "torchrec":
            self._batches.require_lists_of_ids()
            self._for_torchrec = _import_torchrec_batches().for_torchrec
        self._prefetch = validate(Count, prefetch, "prefetch")
        self._device = torch.device("cpu" if device is None else device)
        self._epoch = 0
        if self._rank is not None and self._world_size is not None:
            self._own_batches()  # so that a wrong pair is refused at once

    def _own_batches(self) -> Batches:
        """Give this rank's share. The process group is asked each time, since it may start after the loader is made."""
        rank = self._rank
        world_size = self._world_size
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            world_size = world_size or torch.distributed.get_world_size()
            if rank is None and world_size > 1:
                rank = torch.distributed.get_rank()
        if rank is None and (world_size or 1) > 1:
            raise WorkflowError(
                f"world_size is {world_size}, and there is no process group to tell the rank. Give `rank`."
            )
        return self._batches.for_rank(rank or 0, world_size or 1)

    @property
    def columns(self) -> dict[str, list[str]]:
        """The names of the columns in each member of a Batch, in their order."""
        return self._batches.columns

    @property
    def table_sizes(self) -> dict[str, int]:
        """The rows that each embedding table needs, under `max_ind_range`."""
        return self._batches.table_sizes

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. Several ranks each call it before every epoch, as for DistributedSampler."""
        self._epoch = validate(Count, epoch, "epoch")

    def __len__(self) -> int:
        return len(self._own_batches())

    def __iter__(self) -> Iterator[Any]:
        own = self._own_batches()
        batches = own.epoch(self._epoch)
        # Ranks share out the rows by the epoch, so a pass that only one of them makes must not move it.
        if own.options.world_size == 1:
            self._epoch += 1
        made = map(self._to_tensors, batches)
        ready = prefetched(made, self._prefetch, "gpu-etl-loader") if self._prefetch else made
        return map(self._to_device, ready)

    @property
    def _is_pinned(self) -> bool:
        return self._device.type == "cuda"

    def _to_tensors(self, arrays: Batch) -> Any:
        """Make a batch in the loader's format, in host memory."""
        batch = _map_arrays(arrays, torch.from_numpy)
        if self._for_torchrec is None:
            return _map_arrays(batch, torch.Tensor.pin_memory) if self._is_pinned else batch
        rearranged = self._for_torchrec(batch, self.columns)
        return rearranged.pin_memory() if self._is_pinned else rearranged

    def _to_device(self, batch: Any) -> Any:
        def move(value: Any) -> Any:
            return value.to(self._device, non_blocking=self._is_pinned)

        return _map_arrays(batch, move) if isinstance(batch, Batch) else move(batch)


def _import_torchrec_batches() -> Any:
    try:
        from gpu_etl.exports import torchrec_batches
    except ImportError as error:
        raise WorkflowError(
            f'format="torchrec" needs TorchRec, which docs/loader.md says how to install ({error}).'
        ) from None
    return torchrec_batches


def _map_arrays(batch: Batch, change: Any) -> Batch:
    """Apply `change` to every array of a batch."""
    lists = {name: (change(values), change(offsets)) for name, (values, offsets) in batch.lists.items()}
    vectors = {name: change(matrix) for name, matrix in batch.vectors.items()}
    matrices = {kind: change(getattr(batch, kind)) for kind in MATRICES}
    return Batch(**matrices, lists=lists, vectors=vectors)
