"""Train a small next-item model on the output of workflow.yaml, and score it and popularity by hit rate at 10."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from gpu_etl.torch import Batch, Loader

CANDIDATES = 100  # each held-out row, and then its negatives
TOP = 10
WIDTH = 32
HISTORY = 20


class NextItem(nn.Module):
    """The user is a weighted sum of their last items. The weight of each place in the history is learnt."""

    def __init__(self, items: int) -> None:
        super().__init__()
        self.seen = nn.EmbeddingBag(items, WIDTH, mode="sum", include_last_offset=True)
        nn.init.normal_(self.seen.weight, std=0.1)
        self.recency = nn.Parameter(1 / torch.arange(2.0, HISTORY + 2))
        self.next = nn.Linear(WIDTH, items)

    def users(self, batch: Batch) -> torch.Tensor:
        ids, offsets = batch.lists["movieId_history"]
        ages = offsets[1:].repeat_interleave(offsets.diff()) - 1 - torch.arange(len(ids))
        return self.seen(ids, offsets, self.recency[ages])

    def score(self, batch: Batch) -> torch.Tensor:
        items = batch.sparse[:, 0]
        return (self.users(batch) * self.next.weight[items]).sum(dim=1) + self.next.bias[items]


@torch.no_grad()
def hit_rate(score: Callable[[Batch], torch.Tensor], held_out: Loader) -> float:
    """Give the share of the held-out items that are among the ten best of their candidates. A tie counts against."""
    scores = torch.cat([score(batch) for batch in held_out]).view(-1, CANDIDATES)
    at_least_as_good = (scores[:, 1:] >= scores[:, :1]).sum(dim=1)
    return (at_least_as_good < TOP).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=Path(__file__).parent / "out", help="the job's output")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    train = Loader(args.out / "train", 256, shuffle=True)
    valid = Loader(args.out / "valid", 4096)
    test = Loader(args.out / "test", 4096)
    items = train.table_sizes["movieId"]

    model = NextItem(items)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, args.epochs + 1):
        for batch in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.next(model.users(batch)), batch.sparse[:, 0]).backward()
            optimizer.step()
        print(f"epoch {epoch}: valid hit rate {hit_rate(model.score, valid):.3f}")

    counts = torch.bincount(torch.cat([batch.sparse[:, 0] for batch in train]), minlength=items)
    print(f"popularity: test hit rate {hit_rate(lambda batch: counts[batch.sparse[:, 0]], test):.3f}")
    print(f"the model: test hit rate {hit_rate(model.score, test):.3f}")


if __name__ == "__main__":
    main()
