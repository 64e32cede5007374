"""The loader's batches as TorchRec's own. This module needs the `torchrec` package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrec.datasets.utils import Batch as TorchRecBatch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from gpu_etl.exports.batches import Batch


@dataclass
class WeightedBatch(TorchRecBatch):  # type: ignore[misc]
    """TorchRec's Batch with each row's weights, which move with it through TorchRec's training pipelines."""

    weights: Any

    def to(self, device: Any, non_blocking: bool = False) -> "WeightedBatch":
        weights = self.weights.to(device=device, non_blocking=non_blocking)
        return WeightedBatch(**vars(super().to(device, non_blocking)), weights=weights)

    def record_stream(self, stream: Any) -> None:
        super().record_stream(stream)
        self.weights.record_stream(stream)

    def pin_memory(self) -> "WeightedBatch":
        return WeightedBatch(**vars(super().pin_memory()), weights=self.weights.pin_memory())


def for_torchrec(batch: Batch, columns: Mapping[str, Sequence[str]]) -> TorchRecBatch:
    """Rearrange a batch of tensors. A KeyedJaggedTensor holds its ids key by key, and each key's row by row."""
    rows = len(batch.dense)
    lists = [batch.lists[name] for name in columns["lists"]]
    single_lengths = torch.ones(batch.sparse.numel(), dtype=torch.int32)
    ids = KeyedJaggedTensor(
        keys=[*columns["sparse"], *columns["lists"]],
        values=torch.cat([batch.sparse.T.flatten(), *(values for values, _ in lists)]),
        lengths=torch.cat([single_lengths, *(offsets.diff().int() for _, offsets in lists)]),
        stride=rows,
    )
    ids.sync()  # it counts each key's ids now, which on a GPU would make the training step wait
    dense = torch.cat([batch.dense, *batch.vectors.values()], dim=1)
    labels = batch.labels.squeeze(1)  # TorchRec's models take one label as a vector, and several stay a matrix
    if not columns["weights"]:
        return TorchRecBatch(dense, ids, labels)
    return WeightedBatch(dense, ids, labels, batch.weights.squeeze(1))
