# Extracted from chapters/6_models/07_fine_tuning.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Packing documents into the batches of a training run."""

import itertools
from typing import Any

import torch
from torch import nn

from fla_book import lab
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.rwkv7.documents import Epochs, count_targets, cut_documents, loss_in_batches, packed_loss
from fla_book.ops.rwkv7.model import RWKV7


@lab.check(lab.case(lengths=[9, 1, 2, 30, 8, 5], T=7), lab.case(lengths=[4, 2], T=1))
def an_epoch_has_every_target_once(lengths: list[int], T: int) -> None:
    documents = torch.arange(sum(lengths)).split(lengths)
    expected, epochs = torch.cat([each[1:] for each in documents]), Epochs(cut_documents(documents, T), seed=1)
    windows = [epochs.starting_within(start, start + T) for start in range(0, 3 * len(expected), T)]
    assert all(0 < count_targets(each) < 2 * T for each in windows)
    targets = torch.cat([each[1:] for each in itertools.chain(*windows)])
    first, second, _ = targets[: 3 * len(expected)].view(3, -1)
    lab.assert_close(torch.stack([first, second]).sort().values, expected.expand(2, -1))
    assert not first.equal(second)


@lab.check(lab.case(lengths=[9, 2, 40, 5]))
def documents_are_scored_as_if_alone(lengths: list[int], loss: Any = packed_loss) -> None:
    model, documents = random_model(kind=RWKV7).cpu(), torch.randint(50, (sum(lengths),)).split(lengths)
    model.kernels = False
    nn.init.normal_(model.add_time_state())
    sums = [(len(each) - 1) * model.loss(each[None, :-1], each[None, 1:]) for each in documents]
    alone = torch.stack(sums).sum() / count_targets(documents)
    lab.assert_close(loss(model, documents), alone)
    lab.assert_close(torch.tensor(loss_in_batches(model, documents, 8)), alone)
