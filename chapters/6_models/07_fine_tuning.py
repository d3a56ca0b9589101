# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Fine-tuning on documents
#
# **Needs:** [Packed sequences](../1_triton/02_packed_sequences.py); [Training](05_training.py);
# [Checkpoints, and tuned states](06_checkpoints.py).
#
# To *fine-tune* is to go on training a checkpoint, on a text of your own. That text is seldom one long stream. It is a
# heap of *documents*, such as conversations, which have nothing to do with each other. So far we have trained on
# windows from random places. Such a window would begin in the middle of one document, and run on into the next. The
# model would then never train as it is used: from its initial state, at the start of a document. For a
# [tuned state](06_checkpoints.py#A-tuned-state), that start is all that there is to learn.
#
# So in this chapter we pack whole documents, and keep them apart with `cu_seqlens`. The command
# `fla-book train --from` is made of these functions.

# %%
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.rwkv7.generating import end_to_end
from fla_book.ops.rwkv7.model import RWKV7
from fla_book.ops.rwkv7.training import has_bfloat16, make_optimiser, share_of_peak, train_step
from fla_book.runtime import cdiv

# %% [markdown]
# ## From documents to sequences
#
# The released models read the *World* vocabulary, whose 65,536 tokens are mostly words and parts of words. Its token 0
# ends a document. The command puts one after each as it reads them, so that the model learns when to stop.
#
# Each document then becomes a sequence. But a sequence may have at most $T$ targets, which bounds the memory of a step.
# So a longer document is cut into several, of nearly equal length, and each starts afresh. Neighbours share a token,
# which is the last target of one and the first input of the next. We hold out every tenth sequence this time, since the
# last tenth of a sorted file would not be typical of it.

# %% tags=["figure"]
lab.draw_boxes(
    "A long document is cut in two, and the parts are packed with a short one; no target lies across a bound",
    {
        "Two documents, each with its end": [lab.Boxes("kernel0", 0), lab.Boxes("dot0", 2)],
        "Their packed tokens, for T = 4": [lab.Boxes("ker", 0), lab.Boxes("nel", 1), lab.Boxes("dot", 2)],
        "The targets": [lab.Boxes("ern", 0), lab.Boxes("el0", 1), lab.Boxes("ot0", 2)],
    },
)


# %% tags=["ops"] module="rwkv7.documents"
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


# %% [markdown]
# ## A batch for each step
#
# An *epoch* is one pass over all the sequences, in a random order. [As before](05_training.py#The-text), we want each
# batch to follow from the seed and the step alone, so that a resumed run needs no other record.
#
# Lay the epochs end to end, and number their targets. Mark that line off in windows of $T$ targets. These windows cut
# nothing: each takes, whole, the sequences that *start* in it, which `starting_within` finds. A step takes the next $B$
# windows. It then has $B T$ targets, give or take less than $T$, and no padding. No sequence is longer than a window,
# so every window has at least one. Several ranks can therefore share out a step's windows, and none is left with
# nothing.

# %% tags=["figure"]
lab.draw_boxes(
    "Five sequences lie along three windows, and each goes whole to the window in which it starts",
    {
        "Windows of four targets": [lab.Boxes([n], n, width=4) for n in range(3)],
        "The sequences, in the colour of the window that takes them": [
            lab.Boxes([name], window, width=length)
            for name, window, length in zip("abcde", [0, 0, 1, 2, 2], [3, 3, 3, 1, 4], strict=True)
        ],
    },
)


# %% tags=["ops"] module="rwkv7.documents"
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


# %% [markdown]
# We split each sequence into tokens and targets before `end_to_end` [packs them](04_generating.py#Several-prompts), so
# no token is asked to predict the next sequence. `loss_in_batches` gives the held-out loss. That is a mean over
# targets, so each batch counts by how many it has.


# %% tags=["ops"] module="rwkv7.documents"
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


# %% [markdown]
# ## Checks
#
# Each epoch must have every target of every document just once, and no window may be empty. Here all the tokens are
# different, so a target names its place.


# %% tags=["checks"] module="rwkv7.documents"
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


# %% [markdown]
# And the loss of a packed batch must be that of its documents, each read alone.


# %% tags=["checks"] module="rwkv7.documents"
@lab.check(lab.case(lengths=[9, 2, 40, 5]))
def documents_are_scored_as_if_alone(lengths: list[int], loss: Any = packed_loss) -> None:
    model, documents = random_model(kind=RWKV7).cpu(), torch.randint(50, (sum(lengths),)).split(lengths)
    model.kernels = False
    nn.init.normal_(model.add_time_state())
    sums = [(len(each) - 1) * model.loss(each[None, :-1], each[None, 1:]) for each in documents]
    alone = torch.stack(sums).sum() / count_targets(documents)
    lab.assert_close(loss(model, documents), alone)
    lab.assert_close(torch.tensor(loss_in_batches(model, documents, 8)), alone)


# %%
lab.run(an_epoch_has_every_target_once, documents_are_scored_as_if_alone)

# %% [markdown]
# Merely joining the documents lets each one read those before it.

# %%
with lab.rejected():
    documents_are_scored_as_if_alone.function([9, 2, 40, 5], lambda model, each: packed_loss(model, [torch.cat(each)]))

# %% [markdown]
# ## Tuning only the state
#
# With no released model at hand, we make a tiny one, in plain PyTorch. Its documents begin with a word, `up` or `down`,
# and then count in that direction, as in `down 2,1,0,9,8,7,`. So it learns to keep the direction in its state.


# %%
def counting(word, step):
    texts = [word + "".join(f"{(first + step * n) % 10}," for n in range(6)) for first in range(10)]
    return [torch.tensor(list(each.encode())) for each in texts]


def tune(model, sequences, steps, lr):
    epochs, optimiser = Epochs(sequences, seed=0), make_optimiser(model, lr)
    for step in range(steps):
        batch = epochs.starting_within(128 * step, 128 * (step + 1))
        train_step(model, optimiser, packed_loss(model, batch), share_of_peak(step, steps))


def written(model):
    return [bytes(each.tolist()).decode() for each in model.generate_batch([b"3,", b"7,"], 8, temperature=0)]


torch.manual_seed(0)
model = RWKV7(128, 32, 1, 16, kernels=False)
tune(model, counting("up ", 1) + counting("down ", -1), steps=200, lr=1e-2)

# %% [markdown]
# Now we freeze it, and tune its state on documents that count with no word before them: once upwards, and once
# downwards. A state starts at zero and has far to go, so it takes a far higher learning rate than trained weights do.

# %%
for name, step in {"up": 1, "down": -1}.items():
    model.time_state, documents = None, counting("", step)
    model.requires_grad_(False).add_time_state().requires_grad_()
    before = loss_in_batches(model, documents, 128)
    tune(model, documents, steps=40, lr=0.1)
    after = loss_in_batches(model, documents, 128)
    print(f"Tuned to count {name}: the loss falls from {before:.2f} to {after:.2f}, and it writes", *written(model))
    assert after < before / 2

# %% [markdown]
# Both lines come from the same weights, and the same prompts, `3,` and `7,`. Each state has taken the place of the
# missing word.
#
# ## The cost
#
# A weight that is trained takes 16 bytes: itself, its gradient and AdamW's two averages, all in `float32`. A frozen one
# takes 4. It also spares one of the two matmuls of its backward pass. But the gradient must still go back through every
# layer, to reach the first layer's state, so the blocks hold their activations as before.
#
# Packing has a cost of its own. Every sequence has a state in every layer, however short it is. With heads of 64, that
# is as large as 128 tokens of one activation in `bfloat16`. So for very short documents, lower the batch.
#
# ## Your turn
#
# You need a released checkpoint, here `rwkv7.pth`, and a file with a document on each line, as `{"text": "..."}`. The
# first command tunes all the weights. The second tunes only the state, and the third writes from that.
#
# ```sh
# fla-book train chats.jsonl --from rwkv7.pth --out tuned
# fla-book train chats.jsonl --from rwkv7.pth --state-only --out style
# fla-book generate rwkv7.pth --state style --prompt "User: Hello"
# ```
#
# ## Takeaways
#
# - Train a model as it will be used: each document from the initial state, and up to its end.
# - Give a sequence to the window in which it starts. Batches then need no padding, and follow from the step alone.
# - A tuned state is a prompt that was found by gradient descent.
#
# ## Exercises
#
# **1.** The ranks' windows do not have equally many targets. Show that weighting each rank's loss, as in
# [an earlier exercise](05_training.py#Exercises), gives the loss of the whole step.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A rank with $n$ targets has the mean of their losses, and the ranks have $\bar n$ targets on average. Times
# $n / \bar n$, its loss is their sum over $\bar n$. The mean of this over the ranks is the sum of all the losses,
# divided by the number of all the targets.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
scorer, stream = RWKV7(50, 32, 1, 16, kernels=False), Epochs(torch.randint(50, (40,)).split([3, 9, 7, 2, 11, 8]), 0)
shares = [stream.starting_within(10 * rank, 10 * (rank + 1)) for rank in range(2)]
mean_count = sum(map(count_targets, shares)) / 2
weighted = [packed_loss(scorer, each) * count_targets(each) / mean_count for each in shares]
lab.assert_close(sum(weighted) / 2, packed_loss(scorer, stream.starting_within(0, 20)))

# %% [markdown]
# **2.** Why does a tuned state do less and less as a text goes on?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It is only the first $S$. Every token decays it, and erases a part of it. What lasts is what lies in the features that
# [remember for long](01_block.py#Where-training-starts), and whatever the model has written because of it.
#
# </details>
#
# ## Sources
#
# - JSONL files with a `text` on each line, the token 0 after each document, and the learning rate of $10^{-5}$ that the
#   command takes for the weights, follow [RWKV-LM](https://github.com/BlinkDL/RWKV-LM)'s README and its `make_data.py`.
# - State tuning is from RWKV-LM too. [RWKV-PEFT](https://github.com/Joluck/RWKV-PEFT) has it for RWKV-7.
