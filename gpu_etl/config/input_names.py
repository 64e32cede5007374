"""Telling from their names which of a job's inputs, or of a split's parts, is the one to train on."""

import re
from collections.abc import Sequence
from itertools import pairwise

# Whole words are matched, so that `latest`, `devices` and `values` are not taken for held-out data.
_ENDING = "(?:data|dataset|set|split|part|file|row|df|ds)?s?"
_TRAINING = re.compile(f"(?:train(?:ing)?|trn|fit(?:ting)?|learn(?:ing)?){_ENDING}")
_HELD_OUT = re.compile(
    "(?:val|valid|validate|validation|vld|dev|eval|evaluate|evaluation|test|testing|tst|(?:hold|held|left)out|"
    f"(?:hold|held)back|oot|oos|unseen|future|scoring|predict|inference|submission){_ENDING}"
)


def training_input(names: Sequence[str]) -> str:
    """Choose the input to fit on: `train`, or else one named like it, or else the first that is not held out.

    >>> training_input(["testData", "trainData"]), training_input(["held_out", "latest", "extra"])
    ('trainData', 'latest')
    """

    def rank(name: str) -> tuple[bool, bool, bool]:
        """Give a sort key that is lowest for the likeliest name."""
        words = _words(name)
        is_held_out = any(map(_HELD_OUT.fullmatch, words))
        is_training = any(map(_TRAINING.fullmatch, words))
        return name.casefold() != "train", is_held_out, not is_training

    return min(names, key=rank)


def _words(name: str) -> list[str]:
    """List a name's words, whether marks, digits or capitals part them, and each two neighbours as one word."""
    by_capitals = [word.casefold() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    joined = [first + second for first, second in pairwise(by_capitals)]
    return [*re.findall("[a-z]+", name.casefold()), *by_capitals, *joined]
