"""Train a small click model on the output of workflow.yaml, and compare it with always guessing the mean."""

import argparse
import math
from pathlib import Path

import torch
from torch import nn

from gpu_etl.torch import Batch, Loader

WIDTH = 8


class Ranker(nn.Module):
    """The item's vector meets those of the user's taste and past clicks, and all of them meet the rates."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.names = loader.columns["sparse"]
        self.tables = nn.ModuleDict({name: nn.Embedding(loader.table_sizes[name], WIDTH) for name in self.names})
        for table in self.tables.values():
            nn.init.normal_(table.weight, std=0.1)
        self.top = nn.Linear(len(loader.columns["dense"]) + WIDTH * (len(self.names) + 2), 1)

    def forward(self, batch: Batch) -> torch.Tensor:
        vectors = {name: self.tables[name](batch.sparse[:, place]) for place, name in enumerate(self.names)}
        # The history has the same ids as the item, so it takes the same table.
        ids, offsets = batch.lists["item_history"]
        past = nn.functional.embedding_bag(ids, self.tables["item"].weight, offsets, include_last_offset=True)
        products = [vectors["item"] * vectors["taste"], vectors["item"] * past]
        return self.top(torch.cat([batch.dense, *vectors.values(), *products], dim=1))


def mean_loss(model: Ranker, loader: Loader, optimizer: torch.optim.Optimizer | None = None) -> float:
    """Give the log loss of one epoch. Each row counts by its weight, which makes up for the sampling."""
    total = 0.0
    weight = 0.0
    for batch in loader:
        with torch.set_grad_enabled(optimizer is not None):
            logits = model(batch)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total += loss.item()
        weight += batch.weights.sum().item()
    return total / weight


def click_rate(loader: Loader) -> float:
    sums = sum(torch.stack([(batch.labels * batch.weights).sum(), batch.weights.sum()]) for batch in loader)
    return (sums[0] / sums[1]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=Path(__file__).parent / "out", help="the job's output")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    torch.manual_seed(0)
    train = Loader(args.out / "train", 256, shuffle=True)
    valid = Loader(args.out / "valid", 4096)

    guess = click_rate(train)
    actual = click_rate(valid)
    print(f"click rate: {guess:.4f} in train, by its weights, and {actual:.4f} in valid")
    print(f"the mean: valid loss {-actual * math.log(guess) - (1 - actual) * math.log(1 - guess):.4f}")
    model = Ranker(train)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, args.epochs + 1):
        train_loss = mean_loss(model, train, optimizer)
        print(f"epoch {epoch}: train loss {train_loss:.4f}, valid loss {mean_loss(model, valid):.4f}")


if __name__ == "__main__":
    main()
