"""Train TorchRec's own DLRM on the output of pytorch.yaml. Rows count by their weights, if the output has any."""

import argparse

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.models.dlrm import DLRM

from gpu_etl.torch import Loader

WIDTH = 8  # of every embedding


def make_model(loader: Loader) -> DLRM:
    tables = [
        EmbeddingBagConfig(name=f"table_{number}", embedding_dim=WIDTH, num_embeddings=size, feature_names=[column])
        for number, (column, size) in enumerate(loader.table_sizes.items())
    ]
    return DLRM(
        EmbeddingBagCollection(tables=tables, device=torch.device("cpu")),
        dense_in_features=next(iter(loader)).dense_features.shape[1],
        dense_arch_layer_sizes=[32, WIDTH],
        over_arch_layer_sizes=[32, 1],
    )


def mean_loss(model: DLRM, loader: Loader, optimizer: torch.optim.Optimizer | None) -> float:
    """Make one pass over the loader, and train on it if there is an optimizer."""
    total_loss = 0.0
    total_weight = 0.0
    for batch in loader:
        weights = batch.weights if loader.columns["weights"] else torch.ones_like(batch.labels)
        with torch.set_grad_enabled(optimizer is not None):
            logits = model(batch.dense_features, batch.sparse_features).squeeze(1)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, weights, reduction="sum")
        if optimizer:
            optimizer.zero_grad()
            (loss / len(weights)).backward()
            optimizer.step()
        total_loss += loss.item()
        total_weight += weights.sum().item()
    return total_loss / total_weight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the job's output folder")
    parser.add_argument("--max-ind-range", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    args = parser.parse_args()
    torch.manual_seed(0)
    options = {"batch_size": args.batch_size, "max_ind_range": args.max_ind_range, "format": "torchrec"}
    train = Loader(f"{args.out}/train", shuffle=True, **options)
    valid = Loader(f"{args.out}/valid", **options)
    model = make_model(train)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(1, args.epochs + 1):
        train_loss = mean_loss(model, train, optimizer)
        print(f"epoch {epoch}: train loss {train_loss:.4f}, valid loss {mean_loss(model, valid, None):.4f}")


if __name__ == "__main__":
    main()
