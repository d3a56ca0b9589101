# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Training
#
# **Needs:** [Generating](04_generating.py).
#
# The last test of a kernel is whether a model learns through it. A gradient that is a little biased can pass every
# check, and still spoil a run of many steps. So we now train our model on real text, with the kernels and
# without. The text is this book. The command `fla-book train` is made of the functions that we write here.

# %%
import copy
import hashlib
import math
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.ops.rwkv7.generating import GeneratingModel
from fla_book.ops.rwkv7.language_model import LanguageModel
from fla_book.runtime import jit, operator

# %% [markdown]
# ## The text
#
# Each byte is a token, so the vocabulary has 256 of them and we need no tokenizer. A model can learn a small text by
# heart, so we *hold out* the last tenth, and never train on it. The loss there tells us what was really learned.


# %% tags=["ops"] module="rwkv7.training"
def split_text(text: bytes) -> tuple[Tensor, Tensor]:
    """The bytes to train on, and those held out."""
    tokens, cut = torch.frombuffer(bytearray(text), dtype=torch.uint8), len(text) - len(text) // 10
    return tokens[:cut], tokens[cut:]


# %% [markdown]
# What loss is good? A blind guess has $\ln 256 = 5.55$ nats for each byte. A better mark to beat is a table that
# predicts each byte from the one before. If byte $j$ follows byte $i$ in $n_{ij}$ places, out of $n$ in all, then the
# best such table has the loss
#
# $$
# -\frac{1}{n} \sum_{i, j} n_{ij} \ln \frac{n_{ij}}{\sum_k n_{ik}} .
# $$
#
# This is the text's *bigram entropy*. A model that does better on the same text must be looking further back.


# %% tags=["ops"] module="rwkv7.training"
def bigram_entropy(*texts: Tensor) -> float:
    n, piece = torch.zeros(256 * 256, dtype=torch.float64), 2**24
    for text in texts:
        for i, j in zip(text[:-1].split(piece), text[1:].split(piece), strict=True):
            n += (256 * i.long() + j).bincount(minlength=256 * 256)
    n = n.view(256, 256)
    return abs(torch.xlogy(n, n / n.sum(1, keepdim=True).clamp(min=1)).sum().item()) / n.sum().item()


# %%
training, held_out = split_text(lab.book_text())
print(f"{len(training):,} bytes to train on. The bigram entropy is {bigram_entropy(training, held_out):.2f} nats.")

# %% [markdown]
# A batch is $B$ windows of $T + 1$ bytes, from random places. Its tokens are all but the last byte of each, and its
# targets are all but the first. The places depend only on a seed and the number of the training step. So a run that is
# stopped and resumed sees the same batches, with no random state to save.

# %% tags=["figure"]
lab.draw_boxes(
    "A window of seven bytes gives six tokens, and as their targets the six bytes that follow them",
    {
        "A window": [lab.Boxes("kernels")],
        "Its tokens": [lab.Boxes("kernel", 0)],
        "Their targets": [lab.Boxes("ernels", 1)],
    },
)


# %% tags=["ops"] module="rwkv7.training"
def draw_windows(text: Tensor, B: int, T: int, seed: int, step: int) -> Tensor:
    starts = np.random.default_rng([seed, step]).integers(len(text) - T, size=B)
    return text.unfold(0, T + 1, 1)[torch.from_numpy(starts)]


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    windows = windows.to(next(model.parameters()).device).long()
    with torch.autocast("cuda", torch.bfloat16, enabled=has_bfloat16(windows.device)):
        return model(windows[:, :-1], targets=windows[:, 1:])[0]


def held_out_loss(model: nn.Module, text: Tensor, B: int, T: int) -> float:
    """Always on the same windows: up to 16 batches, evenly spread over the text."""
    windows = text.unfold(0, T + 1, T)
    windows = windows[:: math.ceil(len(windows) / (16 * B))]
    with torch.no_grad():
        return sum(len(batch) * loss_on(model, batch).item() for batch in windows.split(B)) / len(windows)


# %% [markdown]
# On a GPU, `loss_on` uses autocast. The weights stay in `float32`, because a small update would be lost in the rounding
# of a `bfloat16` weight. The matmuls and our kernels work in `bfloat16`. A GPU older than the A100, such as the T4,
# cannot multiply in that type, so there all stays in `float32`.
#
# ## A step
#
# The optimiser is AdamW, with the model's own [groups](02_language_model.py#The-model) of weights. *Weight decay*, no
# relation of the decay $w$, pulls a weight towards zero. Only the large matrices get it, since it would undo the
# careful start of the rows. The decays' bias $w_0$ gets twice the learning rate. AdamW divides each update by the size
# of its gradient plus `eps`. Ours is far below PyTorch's default, so that it does not damp the many weights whose
# gradients begin near zero.
#
# The learning rate rises for ten steps, while the optimiser learns the sizes of the gradients. Then it falls along a
# cosine to a tenth of its peak. A gradient whose length is above 1 is scaled down to that, so that one odd batch cannot
# do much harm.


# %% tags=["ops"] module="rwkv7.training"
def make_optimiser(model: LanguageModel, lr: float) -> torch.optim.Optimizer:
    groups = []
    for group in model.parameter_groups(lr):
        if trained := [each for each in group["params"] if each.requires_grad]:
            groups.append(group | {"params": trained, "peak_lr": group["lr"]})
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-18, fused=model.emb.weight.is_cuda)


def share_of_peak(step: int, steps: int) -> float:
    return min((step + 1) / 10, 1) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train_step(model: nn.Module, optimiser: torch.optim.Optimizer, loss: Tensor, share: float) -> Tensor:
    """Updates the weights, and returns the loss from before that."""
    for group in optimiser.param_groups:
        group["lr"] = share * group["peak_lr"]
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()


# %% [markdown]
# Here are a few steps through the real kernels, on whatever machine you have. The model and the batch are tiny, for the
# interpreter's sake, and we use the same batch each time. The plain model starts from the same weights, and must have
# the same loss at every step. After that check, we print the losses of another such run, on a window of the book.


# %% tags=["checks"] module="rwkv7.training"
def losses_on_one_batch(model: LanguageModel, windows: Tensor, steps: int) -> Tensor:
    optimiser = make_optimiser(model, 3e-3)
    return torch.stack([train_step(model, optimiser, loss_on(model, windows), 1) for _ in range(steps)])


@lab.check()
def kernels_train_like_the_reference() -> None:
    model = LanguageModel(256, 16, 2, 16).to(lab.DEVICE)
    plain, windows = copy.deepcopy(model), torch.tensor([list(b"kernels, kernels")])
    plain.kernels = False
    losses, expected = losses_on_one_batch(model, windows, 4), losses_on_one_batch(plain, windows, 4)
    lab.assert_close(losses, expected, tolerance=5e-3 if losses.is_cuda else 1e-4)
    assert (losses.diff() < -0.01).all(), losses


@lab.check(lab.case(text=b"abababab", nats=0), lab.case(text=b"aabbaabba", nats=math.log(2)))
def bigram_entropy_is_right(text: bytes, nats: float) -> None:
    assert math.isclose(bigram_entropy(torch.tensor(list(text), dtype=torch.uint8)), nats, abs_tol=1e-12)


# %%
lab.run(kernels_train_like_the_reference, bigram_entropy_is_right)
model = LanguageModel(256, 16, 1, 16).to(lab.DEVICE)
losses = losses_on_one_batch(model, draw_windows(training, 1, 15, seed=0, step=0), 4)
print("Losses:", *(f"{each:.2f}" for each in losses))

# %% [markdown]
# ## A run on a GPU
#
# Now a real run, of a model with four layers and 3.6 million weights. It is made twice, from the same start and on the
# same batches. At the end, the model from the kernels goes on from a few prompts.


# %% tags=["checks"] module="rwkv7.training"
def train(
    model: LanguageModel, training: Tensor, held_out: Tensor, steps: int, B: int, T: int, lr: float
) -> dict[str, Any]:
    optimiser = make_optimiser(model, lr)
    curves: dict[str, Any] = {"training": [], "held out": []}
    for step in range(steps):
        windows = draw_windows(training, B, T, 0, step)
        loss = train_step(model, optimiser, loss_on(model, windows), share_of_peak(step, steps))
        curves["training"].append([step, round(loss.item(), 4)])
        if (step + 1) % 50 == 0:
            curves["held out"].append([step + 1, round(held_out_loss(model, held_out, B, T), 4)])
    return curves


@lab.experiment("Training on the book's text, with the kernels and without")
def training_run() -> dict[str, Any]:
    text, model = lab.book_text(), GeneratingModel(256, 256, 4).to(lab.DEVICE)
    plain, parts = copy.deepcopy(model), split_text(text)
    plain.kernels = False
    runs = {name: train(each, *parts, 400, 32, 256, 3e-3) for name, each in {"plain": plain, "kernels": model}.items()}
    prompts = b"# The backward pass ", b"@jit\ndef "
    written = [model.bfloat16().generate(each, 240, temperature=0.8, top_p=0.9).tolist() for each in prompts]
    return {
        "text": {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()},
        "bigram entropy": round(bigram_entropy(*parts), 4),
        "bigram entropy, held out": round(bigram_entropy(parts[1]), 4),
        "runs": runs,
        "samples": [bytes(each).decode(errors="replace") for each in written],
    }


# %%
found = lab.findings(training_run)  # on a GPU, add measure=True to run it yourself
for name, run in found["runs"].items():
    print(f"{name}: held-out loss {run['held out'][-1][1]:.3f}")
lab.plot_losses("Training on this book", found["runs"], found["bigram entropy"])

# %% [markdown]
# In both runs the training loss passes the bigram entropy within the first twenty steps, and the held-out loss ends at
# under half of it. The two runs stay together throughout. They are not identical, since each rounds in its own way and
# training magnifies small differences. From step 100 on, their held-out losses stay within about 1% of each other.
#
# Towards the end the held-out loss falls slowly, while the training loss goes on down, to about two thirds of it. By
# then the model has seen each byte about twice, and is starting to learn the text by heart. What it needs now is more
# text, not more steps. Here is what it writes.

# %%
print(*found["samples"], sep="\n\n- - -\n\n")

# %% [markdown]
# It has learned to spell, to begin each line of prose with `#`, and what this book's code looks like. It has not
# learned to make sense. That takes a larger model and far more text, but no other kernels.
#
# ## Several GPUs
#
# To train faster, each GPU is run by a [rank](../5_layers_and_losses/05_log_sum_exp.py#Across-devices) of its own, and
# takes a share of the batch. This is *data parallelism*. If the shares have equally many targets, the loss of the whole
# batch is the mean of their losses. So its gradient is the mean of their gradients.

# %%
model, windows = LanguageModel(256, 32, 2, 16, kernels=False), draw_windows(training, 4, 20, seed=0, step=0)
whole, *shares = (
    torch.autograd.grad(loss_on(model, each), model.head.weight)[0] for each in (windows, *windows.chunk(2))
)
lab.assert_close(sum(shares) / 2, whole)

# %% [markdown]
# PyTorch has two ways to arrange that. With `DistributedDataParallel`, or DDP, every rank has the whole model, and the
# gradients are averaged as the backward makes them. With `fully_shard`, or FSDP2, a rank keeps only a slice of each
# weight, and of its gradient and its optimiser's state. The ranks put a block's weights together just before it runs,
# and drop them after.
#
# Our kernels need no change for either, since inside a block's `forward` its weights are whole. A module whose weights
# are put together when it is called is a *unit*, and the *mesh* lists the ranks that share them. The head stays with
# the outermost unit, the model. As a unit of its own it would have to be called, and the loss would hold all the
# logits.


# %% tags=["ops"] module="rwkv7.training"
def spread_over_ranks(model: LanguageModel, shard: bool) -> nn.Module:
    """The module to call. Make the optimiser after this, since sharding replaces the weights."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    if not shard:
        return nn.parallel.DistributedDataParallel(model)
    ranks = torch.distributed.get_world_size()
    mesh = torch.distributed.device_mesh.init_device_mesh(model.emb.weight.device.type, (ranks,))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    return model


# %% [markdown]
# The test `tests/model/test_scaling_out.py` runs both ways with two processes on a CPU, through the kernels. Every
# gradient equals that of one process on the whole batch. Neither way has been run on more than one GPU.
#
# ## Your turn
#
# ```sh
# fla-book train                    # on this book, or name your own text files
# fla-book generate rwkv7-run --prompt "The kernel"
# torchrun --standalone --nproc-per-node 2 -m fla_book train --out two-gpus
# ```
#
# With no GPU, the command trains a smaller model in plain PyTorch. It can be stopped at any moment, and goes on from
# there when it is run again. As a model can get worse by learning its text by heart, the command keeps the one with the
# lowest held-out loss. `fla-book train --help` lists its options. It can also
# [fine-tune a released model](07_fine_tuning.py). In the last line, PyTorch's `torchrun` starts a rank for each GPU.
#
# ## Takeaways
#
# - Judge a loss against a simple predictor, and on text that the model has not seen.
# - Train once with the reference. Curves that stay together check the gradients over hundreds of steps.
# - Make each batch a function of the step, and a run is easy to resume.
#
# ## Exercises
#
# **1.** We replace the text by random bytes. What will the training loss and the held-out loss do?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Nothing can be predicted, so the held-out loss cannot go below $\ln 256$. The training loss can, as the model learns
# its bytes by heart, and the held-out loss then rises. Even the bigram entropy is fooled by a short text, since its
# table is fitted to the very bytes that it is scored on.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
assert bigram_entropy(torch.randint(256, (5_000,))) < 3.5
assert bigram_entropy(torch.randint(256, (5_000_000,))) > 5.5

# %% [markdown]
# **2.** With packed sequences, the ranks may have different numbers of targets. What goes wrong, and what is the cure?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The mean of the ranks' means gives more weight to a token in a small share. If a rank has $n$ targets, and the ranks
# have $\bar n$ on average, let it multiply its loss by $n / \bar n$.
#
# </details>
#
# **3.** The embedding is the one layer whose kernels we have not written. Write the whole operator. It takes a `[V, D]`
# table and `[T]` tokens, and returns each token's row, as `[T, D]`. $D$ is a power of two, and the forward has a
# program for each token. In the backward, many tokens may share a row, and some rows have none. It must give the same
# bits on every run, so do not use `tl.atomic_add`. Instead, it has a program for each row of the table, which reads the
# tokens `BT` at a time. What does that cost when $V$ is 65,536?


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="A row's gradient is the sum of dx over the tokens that chose it. A mask can depend on loaded data.")
def embedding_matches_reference(embedding):
    tokens = torch.tensor(list(b"a kernel a day keeps the bytes at bay"), device=lab.DEVICE) % 8
    lab.assert_matches_reference(embedding, lambda table, tokens: table[tokens], table=lab.randn(10, 32), tokens=tokens)


# %% tags=["exercise"]
@jit
def my_forward_kernel(table_ptr, tokens_ptr, x_ptr, D: tl.constexpr):
    # Load this program's token, and copy its row of the table.
    pass


@jit
def my_backward_kernel(tokens_ptr, dx_ptr, dtable_ptr, T, D: tl.constexpr, BT: tl.constexpr):
    # Go through the tokens, whose last tile is short, and add up this row's gradient. Store it, even if it is zero.
    pass


@operator
def my_embedding(table: Tensor, tokens: Tensor) -> Tensor:
    T, D = len(tokens), table.shape[1]
    x = table.new_empty(T, D)
    my_forward_kernel[(T,)](table.contiguous(), tokens.contiguous(), x, D)
    return x


@my_embedding.backward(saving=["tokens"])
def my_embedding_gradients(call, dx):
    (V, D), dtable = call.table.shape, dx.new_empty(call.table.shape)
    my_backward_kernel[(V,)](call.tokens.contiguous(), dx.contiguous(), dtable, len(dx), D, BT=16)
    return {"table": dtable}


embedding_matches_reference.attempt(my_embedding)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Each row has one owner, so the order of its sum is fixed. A masked load moves nothing, so $dx$ is read only once in
# all. But every program goes through all the tokens, which makes $V T$ comparisons. That suits 256 bytes. For a large
# vocabulary, sort the tokens first, so that each row's are together, like a packed sequence.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def embedding_kernel(table_ptr, tokens_ptr, x_ptr, D: tl.constexpr):
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    tl.store(x_ptr + t * D + d, tl.load(table_ptr + tl.load(tokens_ptr + t) * D + d))


@jit
def embedding_backward_kernel(tokens_ptr, dx_ptr, dtable_ptr, T, D: tl.constexpr, BT: tl.constexpr):
    v, d, total = tl.program_id(0).to(tl.int64), tl.arange(0, D), tl.zeros([D], tl.float32)
    for start in range(0, T, BT):
        t = start + tl.arange(0, BT)[:, None].to(tl.int64)
        is_mine = tl.load(tokens_ptr + t, mask=t < T, other=-1) == v
        total += tl.sum(tl.load(dx_ptr + t * D + d, mask=is_mine, other=0).to(tl.float32), axis=0)
    tl.store(dtable_ptr + v * D + d, total)


@operator
def embedding(table: Tensor, tokens: Tensor) -> Tensor:
    T, D = len(tokens), table.shape[1]
    x = table.new_empty(T, D)
    embedding_kernel[(T,)](table.contiguous(), tokens.contiguous(), x, D)
    return x


@embedding.backward(saving=["tokens"])
def embedding_gradients(call, dx):
    (V, D), dtable = call.table.shape, dx.new_empty(call.table.shape)
    embedding_backward_kernel[(V,)](call.tokens.contiguous(), dx.contiguous(), dtable, len(dx), D, BT=16)
    return {"table": dtable}


embedding_matches_reference.verify(embedding)

# %% [markdown]
# ## Sources
#
# - AdamW is from Ilya Loshchilov and Frank Hutter,
#   [Decoupled Weight Decay Regularization](https://arxiv.org/abs/1711.05101).
# - The optimiser's groups, its `betas` and `eps`, the ten steps of warm-up and the fall to a tenth are those of the
#   [training code](https://github.com/BlinkDL/RWKV-LM/tree/main/RWKV-v7/train_temp) in RWKV-LM. Its example run has a
#   weight decay of 0.001. Ours is 0.1, as a text this small is seen several times.
# - Sharding the weights, the gradients and the optimiser's state is the third stage of
#   [DeepSpeed's ZeRO](https://github.com/microsoft/DeepSpeed/blob/master/docs/_tutorials/zero.md), the code of *ZeRO:
#   Memory Optimizations Toward Training Trillion Parameter Models* by Samyam Rajbhandari and others. Our units follow
#   the advice in PyTorch's notes on
#   [`fully_shard`](https://github.com/pytorch/pytorch/blob/main/docs/source/distributed.fsdp.fully_shard.md).
