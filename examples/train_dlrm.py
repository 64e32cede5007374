"""Train a small DLRM-style model on the output of pytorch.yaml. One output serves every --max-ind-range."""

import argparse

import torch
from torch import nn

from gpu_etl.torch import Batch, Loader


class Model(nn.Module):
    """The dense values and each id become vectors, whose dot products in pairs feed the prediction."""

    def __init__(self, dense: int, table_sizes: list[int], width: int = 8) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, width, sparse=True) for size in table_sizes)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(dense, 32), nn.ReLU(), nn.Linear(32, width))
        self.pairs = torch.triu_indices(len(table_sizes) + 1, len(table_sizes) + 1, offset=1)
        self.top = nn.Sequential(nn.Linear(width + self.pairs.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: Batch) -> torch.Tensor:
        dense = self.bottom(batch.dense)
        vectors = torch.stack([dense, *(table(batch.sparse[:, n]) for n, table in enumerate(self.tables))], dim=1)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1))


def mean_loss(model: Model, loader: Loader, optimizer: torch.optim.Optimizer | None) -> float:
    total, rows = 0.0, 0
    for batch in loader:
        with torch.set_grad_enabled(optimizer is not None):
            loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.labels)
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total, rows = total + loss.item() * len(batch.labels), rows + len(batch.labels)
    return total / rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the job's output folder")
    parser.add_argument("--max-ind-range", type=int)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    args = parser.parse_args()
    torch.manual_seed(0)
    train = Loader(f"{args.out}/train", args.batch_size, shuffle=True, max_ind_range=args.max_ind_range)
    valid = Loader(f"{args.out}/valid", args.batch_size, max_ind_range=args.max_ind_range)
    model = Model(len(train.columns["dense"]), [train.table_sizes[name] for name in train.columns["sparse"]])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    print(f"{sum(train.table_sizes.values()):,} rows of embeddings")
    for epoch in range(1, args.epochs + 1):
        losses = mean_loss(model, train, optimizer), mean_loss(model, valid, None)
        print(f"epoch {epoch}: train loss {losses[0]:.4f}, valid loss {losses[1]:.4f}")


if __name__ == "__main__":
    main()
