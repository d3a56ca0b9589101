# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Dropout without a mask
#
# **Needs:** [Start here](../1_triton/01_start_here.py).
#
# A model is more than its recurrence. This part builds the layers around it, and the loss. You can come straight from
# the first part to [the norms](02_normalisation.py), [the losses](05_log_sum_exp.py) or
# [the convolution](14_causal_conv.py).
#
# The first four chapters make the step that stands between any two layers of a deep model: drop some of a layer's
# output, add the rest to a running sum, and normalise. This one is about the dropping. Its arithmetic is trivial. The
# interest lies in how thousands of programs can draw random numbers at once, and draw the very same ones again later.
#
# GPT-2 and BERT drop part of every layer's output. Llama and RWKV-7 do not, so in our fused norm it will be an option.

# %%
import math

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.runtime import cdiv, jit

# %% [markdown]
# ## The problem
#
# From here on we often flatten the batch, and see a tensor as a matrix with a row for each token. So $T$ now counts the
# whole batch, and $D$ counts all of a token's features, which is the model's *width*. During training, *dropout* sets
# each element to zero with probability $p$. It enlarges the survivors, so that on average nothing changes. With a *keep
# mask* $k$ of zeros and ones,
#
# $$
# y_{td} = \frac{k_{td}}{1 - p}\, x_{td}, \qquad dx_{td} = \frac{k_{td}}{1 - p}\, dy_{td} .
# $$
#
# Once the mask is drawn, dropout multiplies each element by a constant, so the backward is the same operation. It must
# use **the same mask**. PyTorch stores the mask, at a byte for each element. Beside 2-byte data that is half a pass to
# write, half a pass to read, and half a tensor of memory, held in every layer until the backward pass comes.
#
# We would rather compute the mask twice. An ordinary random generator makes that hard. It has a state, and each number
# that it gives moves the state on, so what a program gets depends on how many numbers were drawn before. But programs
# run in no fixed order.
#
# ## Random numbers with no state
#
# A *counter-based* generator is a plain function:
#
# $$
# \text{bits} = f(\text{seed}, \text{counter}) .
# $$
#
# It scrambles its inputs so thoroughly that the results for counters 0, 1, 2, … pass for independent random numbers. If
# the counter is an element's position, then any program can compute any element's number, at any time.
#
# The usual choice of $f$ is *Philox*. Its counter is four *words* of 32 bits, and so is its result. It does its
# scrambling by multiplication. The product of two words has 64 bits, and its high half depends on every bit of both.
# Such a product could overflow PyTorch's `int64`, which spends a bit on the sign, so we multiply by 16 bits of the
# constant at a time.


# %% tags=["ops"] module="layers.dropout"
WORD = 2**32 - 1


def multiply_words(word: Tensor, constant: int) -> tuple[Tensor, Tensor]:
    """The high and the low half of the 64-bit product."""
    lower = word * (constant & 0xFFFF)
    upper = word * (constant >> 16) + (lower >> 16)
    return upper >> 16, (upper & 0xFFFF) << 16 | lower & 0xFFFF


# %% [markdown]
# One *round* multiplies two of the four words by fixed constants. It mixes the high halves with the other two words and
# with the seed, by exclusive or (`^`), and shuffles the results. The seed's two words, `key0` and `key1`, change from
# round to round.


# %% tags=["ops"] module="layers.dropout"
def philox(seed: Tensor, counter: list[Tensor], rounds: int = 10) -> list[Tensor]:
    """Four words of random bits, from a 64-bit seed and four words of counter."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed & WORD, seed >> 32 & WORD
    for _ in range(rounds):
        high0, low0 = multiply_words(c0, 0xD2511F53)
        high2, low2 = multiply_words(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B9) & WORD, (key1 + 0xBB67AE85) & WORD
    return [c0, c1, c2, c3]


# %% [markdown]
# Every implementation of Philox gives the same well-known answer when all its inputs are zero, and so does ours.

# %%
zero = torch.tensor(0)
assert [int(word) for word in philox(zero, [zero] * 4)] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]

# %% [markdown]
# Why ten rounds? If the results look random, then two neighbouring counters should give results that differ in half of
# their 128 bits. Let us count, after each number of rounds.

# %%
counters = torch.arange(1000)
for rounds in (1, 2, 3, 4, 5, 10):
    words = torch.stack(philox(torch.tensor(7), [counters, *[0 * counters] * 3], rounds))
    changed = words[:, 1:] ^ words[:, :-1]
    bits = sum((changed >> i & 1).sum() for i in range(32)) / 999
    print(f"after {rounds:2} rounds, {bits:4.1f} bits differ")

# %% [markdown]
# This crude test is passed after about five rounds. Subtler ones need more, and ten leaves a margin.
#
# ## From bits to a mask
#
# Arithmetic is free only up to a point. Outside its tensor cores, an H100 can carry out about ten instructions in the
# time that one byte moves, and only half as many on integers. Reading and writing a 2-byte element therefore leaves
# time for about twenty integer instructions, and ten rounds take about sixty.
#
# But one element does not need 128 bits. We cut the result into eight *draws* of 16 bits, so that a call serves eight
# neighbouring columns. The counter's four words are $\lfloor d / 8 \rfloor$, the low and the high half of $t$, and a
# zero.

# %% tags=["figure"]
lab.draw_boxes(
    "Each call of Philox gives four words, and each word gives a draw to two columns",
    {
        "In row t, one call": [lab.Boxes([f"counter ({g}, t)"], g, width=8) for g in range(2)],
        "gives four words,": [lab.Boxes([f"w{i}" for i in range(4)], g, width=2) for g in range(2)],
        "whose halves are the draws of eight columns.": [lab.Boxes(range(8 * g, 8 * g + 8), g) for g in range(2)],
    },
)

# %% [markdown]
# A draw is a whole number below $2^{16}$, and we drop the element if it is below the threshold $p \cdot 2^{16}$. That
# rounds the probability to a multiple of $2^{-16}$, which moves it by less than $10^{-5}$. At $p = 1$ nothing survives,
# and we define the survivors' gain $1 / (1 - p)$ to be zero.


# %% tags=["ops"] module="layers.dropout"
def threshold_and_gain(p: float) -> tuple[int, float]:
    return round(p * 2**16), 0.0 if p == 1 else 1 / (1 - p)


def keep_mask_ref(seed: Tensor, T: int, D: int, p: float) -> Tensor:
    """`[T, D]`, True where an element is kept."""
    t, group = torch.arange(T, device=seed.device)[:, None], torch.arange(cdiv(D, 8), device=seed.device)
    words = philox(seed, [group, t & WORD, t >> 32, 0 * group])
    draws = torch.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], dim=-1)
    return draws.flatten(1)[:, :D] >= threshold_and_gain(p)[0]


# %% [markdown]
# ## Where the seed comes from
#
# Each call needs a new seed, and users expect it to follow `torch.manual_seed`. So we ask PyTorch's own generator for
# one random integer. We leave it on the device, as a tensor, for the kernel to load. This one decision gets three
# things right:
#
# - The host never waits, since it never reads the seed.
# - A [CUDA graph](../1_triton/02_packed_sequences.py), which replays a series of launches, records the drawing of the
#   seed, so each replay gets a new mask. A Python number would be frozen into the graph, and every step would drop the
#   same elements.
# - *Activation checkpointing* saves memory by running a forward pass a second time, just before its backward. It first
#   rewinds the generator of each device that its positional arguments are on, so our second run gets the same seed.


# %% tags=["ops"] module="layers.dropout"
def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=device)


# %% [markdown]
# ## In a kernel
#
# Triton has Philox built in, and its integers can be unsigned. We write the mask as a small function of a column of row
# numbers `t` and a row of column numbers `d`, which
# [broadcast to a tile](../2_linear_attention/01_recurrent_form.py#Tiles-with-two-axes). Any kernel can call it.
#
# As written, every element calls Philox and then picks its own draw: of the last three bits of $d$, the upper two
# choose the word, and the lowest chooses its half. That looks eight times too costly, but it is not. With `bfloat16`
# data a thread holds eight neighbouring columns, the compiler can see that `d // 8` is the same for them all, and it
# makes the call once.


# %% tags=["ops"] module="layers.dropout"
@jit
def keep_mask(seed_ptr: tl.tensor, t: tl.tensor, d: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    t, d = tl.broadcast(t, d)
    group = (d // 8).to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(tl.load(seed_ptr), group, t.to(tl.uint32), (t >> 32).to(tl.uint32), 0 * group)
    word = tl.where(d & 4 == 0, tl.where(d & 2 == 0, w0, w1), tl.where(d & 2 == 0, w2, w3))
    draw = tl.where(d & 1 == 0, word & 0xFFFF, word >> 16)
    return draw.to(tl.int32) >= threshold


# %% [markdown]
# Dropout alone would waste a pass over HBM, so the package ships it only [fused with the norm](03_add_norm_forward.py).
# To test the mask, here is a kernel that does nothing else. It serves as its own backward. Its grid has a second axis,
# for the blocks of columns.


# %% tags=["checks"] module="layers.dropout"
@jit
def dropout_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.int32,
    gain: tl.float32,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    d = tl.program_id(1) * BD + tl.arange(0, BD)[None, :]
    inside = (t < T) & (d < D)
    x = tl.load(x_ptr + t * D + d, mask=inside).to(tl.float32)
    tl.store(y_ptr + t * D + d, x * tl.where(keep_mask(seed_ptr, t, d, threshold), gain, 0), mask=inside)


def dropout(x: Tensor, seed: Tensor, p: float, tile: tuple[int, int] = (32, 128)) -> Tensor:
    y, (T, D) = torch.empty_like(x), x.shape
    dropout_kernel[(cdiv(T, tile[0]), cdiv(D, tile[1]))](x, y, seed, *threshold_and_gain(p), T, D, *tile)
    return y


# %% [markdown]
# ## Checks
#
# The mask depends on the seed and the position alone. So it must equal the reference's, bit for bit, whatever the tile.
# That is what lets a backward kernel cut up the work differently from the forward.


# %% tags=["checks"] module="layers.dropout"
@lab.check(
    lab.case(T=9, D=45, tile=(4, 16)),
    lab.case(T=9, D=45, tile=(16, 64)),
    lab.case(T=3, D=10, tile=(2, 4)),
    lab.full_size(T=4099, D=3000, tile=(1, 4096)),
)
def mask_is_the_same_for_any_tile(T: int, D: int, tile: tuple[int, int]) -> None:
    x, seed = lab.randn(T, D), draw_seed(lab.DEVICE)
    lab.assert_close(dropout(x, seed, 0.3, tile), x * keep_mask_ref(seed, T, D, 0.3) / 0.7)


# %% [markdown]
# But we wrote both sides of that comparison, and both could be wrong in the same way. A mask must also be tested as the
# random thing that it claims to be. Of $n$ independent events with chance $q$, about $nq$ happen, give or take
# $\sqrt{nq(1 - q)}$. We allow five times that. An element should be dropped with chance $p$, and two elements together
# with chance $p^2$, whether they are neighbours, in different groups of eight, or in different rows.


# %% fold=false tags=["checks"] module="layers.dropout"
def assert_rate(events: Tensor, q: float, name: str) -> None:
    rate = events.double().mean().item()
    assert abs(rate - q) <= 5 * math.sqrt(q * (1 - q) / events.numel()), f"{name} at a rate of {rate:.3g}, not {q:.3g}"


def assert_random_mask(kept: Tensor, p: float) -> None:
    dropped = kept == 0
    assert_rate(dropped, p, "elements are dropped")
    for axis, name, gap in [(1, "columns", 1), (1, "columns", 2), (1, "columns", 4), (1, "columns", 8), (0, "rows", 1)]:
        first, second = dropped.unflatten(axis, (-1, 2, gap)).unbind(axis + 1)
        assert_rate(first & second, p * p, f"{name} {gap} apart are dropped together")


@lab.check(lab.case(p=0), lab.case(p=0.1), lab.case(p=0.5), lab.case(p=1), lab.full_size(p=0.001, T=32768))
def mask_is_random(p: float, T: int = 128) -> None:
    assert_random_mask(dropout(torch.ones(T, 256, device=lab.DEVICE), draw_seed(lab.DEVICE), p), p)


# %%
lab.run(mask_is_the_same_for_any_tile, mask_is_random)

# %% [markdown]
# No test of rates could notice a threshold that is off by one part in 65,536. So we set the threshold equal to a known
# draw.


# %% tags=["checks"] module="layers.dropout"
@lab.check()
def a_draw_at_the_threshold_is_kept() -> None:
    seed, zero = draw_seed(lab.DEVICE), torch.zeros(1, dtype=torch.int64, device=lab.DEVICE)
    draw = int(philox(seed, [zero] * 4)[0]) & 0xFFFF
    kept = [bool(dropout(lab.randn(1, 1), seed, threshold / 2**16, (1, 1))) for threshold in (draw, draw + 1)]
    assert kept == [True, False]


# %%
lab.run(a_draw_at_the_threshold_is_kept)

# %% [markdown]
# An easy slip is to leave the row out of the counter. The mask still looks random along a row, and its rate is nearly
# right, but every token loses the same features.

# %%
one_row = keep_mask_ref(torch.tensor(7), 1, 4096, 0.5)
with lab.rejected():
    assert_random_mask(one_row.expand(2, 4096), 0.5)

# %% [markdown]
# ## Takeaways
#
# - A counter-based generator is a function of a seed and a position, so a mask can be recomputed instead of stored.
# - Keep the seed on the device, and draw it from PyTorch's generator.
# - Test randomness by counting, not only by comparing with a reference.
#
# ## Exercises
#
# **1.** A model has 48 dropouts, each on 32,768 tokens of 4,096 features. How much memory do PyTorch's masks hold, and
# how much do our seeds?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The masks hold $48 \cdot 32768 \cdot 4096$ bytes, which is 6.4 GB. The seeds hold $48 \cdot 8 = 384$ bytes.
#
# </details>
#
# **2.** With one seed, how are the masks for $p = 0.1$ and $p = 0.5$ related?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# They compare the same draws with two thresholds, so whatever the first drops, the second drops too. That is one reason
# why every call draws a seed of its own.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
seed = draw_seed(lab.DEVICE)
assert (keep_mask_ref(seed, 50, 50, 0.5) <= keep_mask_ref(seed, 50, 50, 0.1)).all()

# %% [markdown]
# **3.** The same generator serves *stochastic rounding*, which rounds 2.3 up with chance 0.3, and otherwise down. So it
# is right on average. Write a kernel that rounds a flat tensor to whole numbers in this way, on a grid of
# `cdiv(size, BLOCK)` programs.
#
# Element $i$ takes the first word that Philox gives for the counter $(i, 0, 0, 0)$. That word's top 24 bits, divided by
# $2^{24}$, are a number $u$ between 0 and 1. Round up if $u < x - \lfloor x \rfloor$.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="The counter is the place in the tensor, not in the tile. `tl.philox` takes words of `tl.uint32`.")
def stochastic_rounding(kernel):
    x, seed, i = 3 * lab.randn(100), draw_seed(lab.DEVICE), torch.arange(100, device=lab.DEVICE)
    u = (philox(seed, [i, 0 * i, 0 * i, 0 * i])[0] >> 8) / 2**24
    for BLOCK in (32, 64):
        y = lab.unwritten(100)
        kernel[(cdiv(100, BLOCK),)](x, seed, y, 100, BLOCK)
        lab.assert_close(y, x.floor() + (u < x - x.floor()), name="y")


# %% tags=["exercise"]
@jit
def my_rounding_kernel(x_ptr, seed_ptr, y_ptr, size, BLOCK: tl.constexpr):
    # Find this program's indices, and load x and the seed.
    # Call tl.philox, and make u from its first word.
    # Store tl.floor(x), or one more.
    pass


stochastic_rounding.attempt(my_rounding_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# A `float32` holds 24 bits exactly, so $u$ is never rounded up to 1. This kernel spends a whole call of Philox on each
# element. To reach its floor, it would have to share the calls as `keep_mask` does.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def rounding_kernel(x_ptr, seed_ptr, y_ptr, size, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, counter = tl.load(x_ptr + i, mask=i < size, other=0), i.to(tl.uint32)
    word, _, _, _ = tl.philox(tl.load(seed_ptr), counter, 0 * counter, 0 * counter, 0 * counter)
    u, below = (word >> 8).to(tl.float32) / 2**24, tl.floor(x)
    tl.store(y_ptr + i, tl.where(u < x - below, below + 1, below), mask=i < size)


stochastic_rounding.verify(rounding_kernel)

# %% [markdown]
# ## Sources
#
# - Triton's [tutorial](https://github.com/triton-lang/triton/blob/main/python/tutorials/04-low-memory-dropout.py) on
#   low-memory dropout replaces the mask by a seed. It credits dropout itself to Srivastava, Hinton, Krizhevsky,
#   Sutskever and Salakhutdinov, *Dropout: A Simple Way to Prevent Neural Networks from Overfitting*.
# - Philox is from Salmon, Moraes, Dror and Shaw, *Parallel Random Numbers: As Easy as 1, 2, 3*.
#   [Random123](https://github.com/DEShawResearch/random123) is the code of that paper.
# - What this part says of other models than RWKV-7 is from their code in
#   [transformers](https://github.com/huggingface/transformers) or in
#   [fla](https://github.com/fla-org/flash-linear-attention).
