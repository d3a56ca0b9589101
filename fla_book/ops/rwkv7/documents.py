# Extracted from chapters/6_models/07_fine_tuning.py. Edit there, and run `fla-book extract`.
"""Packing documents into the batches of a training run."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fla_book.ops.rwkv7.generating import end_to_end
from fla_book.ops.rwkv7.training import has_bfloat16
from fla_book.runtime import cdiv


def cut_documents(documents: Iterable[Tensor], T: int) -> list[Tensor]:
    """Sequences of 2 to T + 1 tokens. Each token but a document's first is a target in just one of them."""
    sequences = []
    for document in documents:
        targets = len(document) - 1
        parts = cdiv(targets, T)
        sequences += [document[n * targets // parts : (n + 1) * targets // parts + 1] for n in range(parts)]
    return sequences


def split_sequences(sequences: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Those to train on, and those held out, which include the last."""
    last = (len(sequences) - 1) % 10
    return [each for n, each in enumerate(sequences) if n % 10 != last], list(sequences[last::10])


def count_targets(sequences: Iterable[Tensor]) -> int:
    return sum(len(each) - 1 for each in sequences)


class Epochs:
    """The sequences without end, in a new order each time round."""

    def __init__(self, sequences: Sequence[Tensor], seed: int) -> None:
        self.sequences, self.seed = sequences, seed
        self.lengths = np.array([len(each) - 1 for each in sequences], dtype=np.int64)
        self.targets = int(self.lengths.sum())
        self.shuffled = functools.lru_cache(maxsize=1)(self.shuffle)

    def shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's order, and the number of each sequence's first target."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.sequences))
        lengths = self.lengths[order]
        return order, epoch * self.targets + lengths.cumsum() - lengths

    def starting_within(self, start: int, end: int) -> list[Tensor]:
        found = []
        for epoch in range(start // self.targets, cdiv(end, self.targets)):
            order, starts = self.shuffled(epoch)
            first, last = starts.searchsorted([start, end])
            found += [self.sequences[n] for n in order[first:last]]
        return found


def packed_loss(model: nn.Module, sequences: Sequence[Tensor]) -> Tensor:
    device = next(model.parameters()).device
    tokens, cu_seqlens = end_to_end([each[:-1] for each in sequences])
    targets, _ = end_to_end([each[1:] for each in sequences])
    tokens, targets, cu_seqlens = (each.to(device, torch.int64) for each in (tokens, targets, cu_seqlens))
    with torch.autocast("cuda", torch.bfloat16, enabled=has_bfloat16(device)):
        return model(tokens, None, cu_seqlens, targets=targets)[0]


def loss_in_batches(model: nn.Module, sequences: Sequence[Tensor], batch_targets: int) -> float:
    epoch, total = Epochs(sequences, seed=0), 0.0
    with torch.no_grad():
        for start in range(0, epoch.targets, batch_targets):
            if batch := epoch.starting_within(start, min(start + batch_targets, epoch.targets)):
                total += count_targets(batch) * packed_loss(model, batch).item()
    return total / epoch.targets
