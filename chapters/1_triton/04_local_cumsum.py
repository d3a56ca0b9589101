# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Cumulative sums within chunks
#
# **Needs:** [Finding a chunk](03_finding_chunks.py).
#
# A linear-attention model such as RetNet or Mamba-2 forgets by multiplying its state at every token by a factor
# $e^{g_t}$. We call the logarithm $g_t \le 0$ the *decay*. Over many tokens the factors multiply, so the decays add:
#
# $$
# e^{g_0} e^{g_1} \cdots e^{g_t} = e^{g_0 + g_1 + \dots + g_t} .
# $$
#
# The running total in the exponent is a *cumulative sum*, also called a *scan*. The fast algorithms work chunk by
# chunk, and need the decay since the start of the chunk, so they want a sum that starts afresh every $C$ tokens. That
# *local* sum is this chapter's operator. It is also our first *recurrence*, in which each result is made from the one
# before, and it brings our first two-dimensional tile.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.ops.common.varlen import clear_tail, count_sequences, count_slots, find_chunk, join_pieces, split_chunks
from fla_book.runtime import (
    FLOATS,
    Call,
    accumulator,
    cdiv,
    check_bounds,
    contiguous,
    jit,
    next_power_of_2,
    operator,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    require_sequences,
)

# %% [markdown]
# ## The problem
#
# Call the input $x$. Within one chunk, and for each channel separately, we want
#
# $$
# \begin{aligned}
# y_t &= \text{scale} \cdot \sum_{s \le t} x_s , \\
# \text{or, reversed,} \quad y_t &= \text{scale} \cdot \sum_{s \ge t} x_s .
# \end{aligned}
# $$
#
# Both sums are *inclusive*: they count token $t$ itself. The scale moves no bytes, so it costs nothing. With a scale of
# $1 / \ln 2$, for example, a later kernel can use $2^y$, which the hardware computes directly, in place of $e^y$.

# %% tags=["figure"]
lab.draw_boxes(
    "Ten numbers in chunks of four, with their sums from each chunk's start and from its end",
    {
        heading: [lab.Boxes(row[:4], 0), lab.GAP, lab.Boxes(row[4:8], 1), lab.GAP, lab.Boxes(row[8:], 2)]
        for heading, row in {
            "x, in chunks of C = 4": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3],
            "y": [3, 4, 8, 9, 5, 14, 16, 22, 5, 8],
            "y, reversed": [9, 6, 5, 1, 22, 17, 8, 6, 8, 3],
        }.items()
    },
)

# %% [markdown]
# A model has one decay for each head, `[B, T, H]`, or one for each feature, `[B, T, H, D]`. Channels never mix, so the
# two are the same problem, with $M = H$ or $M = HD$ channels.
#
# ## The backward pass
#
# The sum is linear. On one chunk and channel it is a matmul with a lower triangle of ones, and we know from
# [packing](02_packed_sequences.py) that the backward is the matmul with the transpose. For three tokens and no scale,
#
# $$
# y = \begin{pmatrix} 1 & 0 & 0 \\ 1 & 1 & 0 \\ 1 & 1 & 1 \end{pmatrix} x ,
# \qquad
# dx = \begin{pmatrix} 1 & 1 & 1 \\ 0 & 1 & 1 \\ 0 & 0 & 1 \end{pmatrix} dy .
# $$
#
# In words, $x_s$ went into every output from $s$ on, so it collects the gradients of all those outputs:
#
# $$
# dx_s = \text{scale} \cdot \sum_{t \ge s} dy_t .
# $$
#
# **The backward of a cumulative sum is the cumulative sum in the other direction.** One kernel will do for both. The
# pattern holds for every recurrence in this book: gradients flow backwards in time.

# %%
x, dy = lab.randn(6, dtype=torch.float64).requires_grad_(), lab.randn(6, dtype=torch.float64)
lower = torch.ones(6, 6).tril().to(x)
lab.assert_close(x.cumsum(0), lower @ x)

(dx,) = torch.autograd.grad(0.5 * x.cumsum(0), x, dy)
lab.assert_close(dx, 0.5 * lower.T @ dy)
lab.assert_close(dx, 0.5 * dy.flip(0).cumsum(0).flip(0))

# %% [markdown]
# ## Reference
#
# The result is `float32` by default, even for `bfloat16` input. These sums go into an exponential, where an absolute
# error becomes a relative one. Near $-40$, neighbouring `bfloat16` numbers are 0.25 apart, so rounding the sum could
# change its exponential by 13%.


# %% tags=["ops"] module="sequences.local_cumsum"
def running_sum(x: Tensor, reverse: bool, scale: float | None, output_dtype: torch.dtype | None) -> Tensor:
    """The cumulative sum along all of T, in plain PyTorch."""
    wide = x.double() if torch.float64 in (x.dtype, output_dtype) else x.float()
    y = wide.flip(1).cumsum(1).flip(1) if reverse else wide.cumsum(1)
    return (y if scale is None else scale * y).to(output_dtype or x.dtype)


# %% [markdown]
# The local sum applies that to each chunk. Its input is called `g`, after the decays that it usually holds.


# %% tags=["api"] module="sequences.local_cumsum"
def chunk_local_cumsum_ref(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """`chunk_local_cumsum` in plain PyTorch."""
    chunks = split_chunks(g, cu_seqlens, chunk_size)
    return join_pieces([running_sum(chunk, reverse, scale, output_dtype) for chunk in chunks], g.shape[1])


# %% [markdown]
# ## The cost
#
# Each element takes one addition, and moves six bytes: two in and four out. So the sum is memory-bound. For a batch of
# 8 × 4,096 tokens with 32 heads of 128 features:

# %%
least_bytes = 8 * 4096 * 32 * 128 * (2 + 4)
print(f"The floor is {least_bytes / lab.recorded('local_cumsum_speed').machine.bytes_per_second * 1e3:.3f} ms.")

# %% [markdown]
# ## The simplest kernel
#
# Think of the input as a matrix with $M$ columns, and a row for each token of each sequence. From now on, a *row* is
# one token's channels. Chunks are independent and so are channels, so a program takes one chunk and a block of `BM`
# neighbouring channels. Neighbours matter, because HBM delivers runs of consecutive bytes. When the threads of a warp
# ask for neighbouring addresses, their loads merge into a few such runs, which is called *coalescing*. And it is the
# channels of one token that are consecutive.


# %% tags=["ops"] module="common.memory"
@jit
def slot_and_channels(M: tl.constexpr, BM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share, in a grid of `slots * cdiv(M, BM)` programs."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(M, BM)
    return program // blocks, program % blocks * BM + tl.arange(0, BM)


# %% [markdown]
# The program [finds its chunk](03_finding_chunks.py), and steps through it with a running total, the `carry`. This is
# the recurrence $y_t = y_{t-1} + x_t$, as plainly as it can be written.


# %% tags=["checks"] module="sequences.local_cumsum"
@jit
def token_by_token_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.int64, T: tl.int64, C: tl.int64, M: tl.constexpr, BM: tl.constexpr
) -> None:
    slot, m = slot_and_channels(M, BM)
    _, _, start, end = find_chunk(slot, None, N, T, C)
    carry = tl.zeros([BM], tl.float32)
    for t in range(start, end):
        carry += tl.load(x_ptr + t * M + m, mask=m < M)
        tl.store(y_ptr + t * M + m, carry, mask=m < M)


def sum_token_by_token(g: Tensor, chunk_size: int) -> Tensor:
    y, M = g.new_empty(g.shape, dtype=torch.float32), math.prod(g.shape[2:])
    grid = (count_slots(g, None, chunk_size) * cdiv(M, 128),)
    token_by_token_kernel[grid](g, y, g.shape[0], g.shape[1], chunk_size, M, BM=128)
    return y


# %%
g = lab.randn(2, 10, 3)
lab.assert_close(sum_token_by_token(g, 4), chunk_local_cumsum_ref(g, 4))

# %% [markdown]
# ## The kernel that ships
#
# A load takes about half a microsecond to come back from HBM. The simple kernel asks for one row, waits, and only then
# asks for the next. In that time HBM could deliver 3 TB/s × 0.5 µs = 1.5 MB. To keep it busy, the programs together
# must always have that much *in flight*: requested, but not yet arrived. So we load a block of `BT` tokens at once, as
# a `[BT, BM]` tile. A column of token indices and a row of channel indices broadcast to a tile of addresses, just as
# they would in PyTorch.
#
# `tl.cumsum` then scans the tile down its columns, and the carry brings in the total of the tiles before. Masked places
# load as zero, so they add nothing. Two more ideas fit in the same few lines:
#
# - **Reversing is only indexing.** To sum from the end, load the rows last first, and store each where it came from.
# - **Load ahead.** With `num_stages=3` in `tl.range`, the compiler requests the next two tiles while this one is being
#   summed. This is called *software pipelining*, and the three tiles under way are its *stages*.


# %% tags=["ops"] module="sequences.local_cumsum"
@jit
def scan_rows(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    m: tl.tensor,
    carry: tl.tensor,
    scale: tl.tensor,
    M: tl.constexpr,
    BT: tl.constexpr,
    REVERSE: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    """Write the running sums of channels m over the rows from `start` up to `end`, counting on from `carry`."""
    for done in tl.range(0, end - start, BT, num_stages=3):
        step = done + tl.arange(0, BT)
        t = end - 1 - step if REVERSE else start + step
        at = t[:, None] * M + m[None, :]
        inside = (step < end - start)[:, None] & (m < M)[None, :]
        x = tl.load(x_ptr + at, mask=inside, other=0).to(ACC)
        tl.store(y_ptr + at, scale.to(ACC) * (carry.to(ACC)[None, :] + tl.cumsum(x, axis=0)), mask=inside)
        carry += tl.sum(x, axis=0)


# %% [markdown]
# The kernel itself only finds its chunk and starts the carry at zero. Thanks to the loop, a chunk can have any size.


# %% tags=["ops"] module="sequences.local_cumsum"
@jit(do_not_specialize=["N", "T", "C"])
def local_cumsum_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    C: tl.int64,
    M: tl.constexpr,
    BT: tl.constexpr,
    BM: tl.constexpr,
    REVERSE: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    slot, m = slot_and_channels(M, BM)
    _, _, start, end = find_chunk(slot, cu_seqlens, N, T, C)
    scan_rows(x_ptr, y_ptr, start, end, m, tl.zeros([BM], ACC), scale, M, BT, REVERSE, ACC)


# %% [markdown]
# ### Choosing the tile
#
# Triton deals a tile out to the threads row by row, 16 bytes to each. A row of 128 `bfloat16` channels is 256 bytes, so
# it takes 16 threads, and one warp covers two rows. When the threads run out, the deal starts again with the first.
# Here is which warp gets each of the first sixteen rows.

# %% tags=["figure"]
lab.draw_boxes(
    "With four warps the rows of a tile go to the warps in turn, two at a time; with one warp it holds them all",
    {
        "Row of the tile": [lab.Boxes(range(16))],
        "Its warp, in a program of four": [lab.Boxes([pair % 4], pair % 4, width=2) for pair in range(8)],
        "Its warp, in a program of one": [lab.Boxes([0] * 8, 0, width=2)],
    },
)

# %% [markdown]
# A scan runs down the columns, so whoever holds one row must pass running totals to whoever holds the next. Within a
# warp that is cheap. Warps, though, must wait for one another, and go through *shared memory*, a small, fast store
# inside the SM that papers often call *SRAM*. There are two ways to avoid that: use a single warp, or make the rows so
# wide that every warp has columns of its own. We take the first, which also works when there are few channels.
# [Mean pooling](06_mean_pooling.py) will take the second.
#
# The tile is up to 128 channels wide, and as tall as makes 8 KB, unless the chunk is shorter. We found these sizes by
# timing a few dozen candidates once, on an H100. Triton can also *autotune*, timing the candidates on the user's first
# call. But that call is then slow, and the winner, and with it the rounding, can change from run to run.
#
# The operator keeps the number of warps as an argument, so that we can measure four as well. The helper `contiguous` is
# the tensor method, but lets `None` through.


# %% tags=["ops"] module="sequences.local_cumsum"
@operator
def local_cumsum(
    x: Tensor, cu_seqlens: Tensor | None, C: int, reverse: bool, scale: float, dtype: torch.dtype, warps: int
) -> Tensor:
    N, T, M = count_sequences(x, cu_seqlens), x.shape[1], math.prod(x.shape[2:])
    check_bounds(cu_seqlens, total=T)
    BM = min(next_power_of_2(M), 128)
    BT = min(next_power_of_2(C), 8192 // x.itemsize // BM, 256)
    y = x.new_empty(x.shape, dtype=dtype)
    local_cumsum_kernel[(count_slots(x, cu_seqlens, C) * cdiv(M, BM),)](
        x.contiguous(),
        y,
        contiguous(cu_seqlens),
        scale,
        N,
        T,
        C,
        M,
        BT,
        BM,
        reverse,
        accumulator(x.dtype, dtype),
        num_warps=warps,
    )
    clear_tail(cu_seqlens, y)
    return y


@local_cumsum.backward(saving=["cu_seqlens"])
def local_cumsum_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"x": local_cumsum(dy, call.cu_seqlens, call.C, not call.reverse, call.scale, call.x.dtype, call.warps)}


# %% [markdown]
# The backward is the same operator with the direction flipped, writing the input's dtype. The public function checks
# the arguments, partly through a helper that the next chapter shares.


# %% tags=["ops"] module="sequences.local_cumsum"
def require_sum_options(reverse: bool, scale: float | None, output_dtype: torch.dtype | None) -> None:
    require_flag("reverse", reverse)
    if scale is not None:
        require_number("scale", scale)
    require_choice("output_dtype", output_dtype, (*FLOATS, None))


# %% tags=["api"] module="sequences.local_cumsum"
def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """The inclusive cumulative sum along T, started afresh in every chunk.

    Args:
        g: `[B, T, H]` or `[B, T, H, D]`.
        chunk_size: Tokens in a chunk, any positive number. Chunks count from each sequence's start.
        reverse: Sum from the end of each chunk.
        scale: A factor for the result.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        output_dtype: The result's dtype, or None for that of `g`.

    Returns:
        A tensor with the shape of `g`.
    """
    require_sequences("g", g, cu_seqlens)
    C = require_integer("chunk_size", chunk_size, at_least=1)
    require_sum_options(reverse, scale, output_dtype)
    scale = 1.0 if scale is None else float(scale)
    return local_cumsum(g, cu_seqlens, C, reverse, scale, output_dtype or g.dtype, 1)


# %% [markdown]
# ## Checks
#
# Each case runs in both directions. Between them they have a short last chunk, a chunk of several tiles, a chunk size
# that is no power of two, more channels than one block, and empty sequences. `lab.sequences` makes a random tensor and,
# if given lengths, its `cu_seqlens`.


# %% tags=["checks"] module="sequences.local_cumsum"
@lab.check(
    lab.case(shape=(2, 70, 3), C=16),
    lab.case(shape=(1, 150, 2, 70), C=100, scale=-0.3),
    lab.case(shape=(2, 5, 1), C=1),
    lab.case(shape=(1, 90, 2, 8), C=32, dtype=torch.bfloat16),
    lab.case(shape=(1, 90, 2, 8), C=32, dtype=torch.float16, output_dtype=None),
    lab.case(shape=(1, 256, 4), C=64, lengths=[128, 0, 128]),
    lab.case(shape=(1, 40, 2, 3), C=16, lengths=[0, 17, 23, 0, 0]),
    lab.full_size(shape=(8, 4096, 32, 128), C=64, dtype=torch.bfloat16),
    lab.full_size(shape=(1, 9000, 5, 100), C=128, lengths=[1, 4999, 0, 4000], dtype=torch.float16),
    lab.full_size(shape=(10923, 32, 6), C=16),
)
def local_cumsum_matches_reference(
    shape: tuple[int, ...], C: int, dtype: torch.dtype = torch.float32, lengths: list[int] | None = None, **options: Any
) -> None:
    g, cu_seqlens = lab.sequences(shape, dtype, lengths)
    arguments = {"g": g, "chunk_size": C, "cu_seqlens": cu_seqlens, **options}
    for reverse in (False, True):
        lab.assert_matches_reference(chunk_local_cumsum, chunk_local_cumsum_ref, reverse=reverse, **arguments)


@lab.check(lab.case(reverse=False), lab.case(reverse=True))
def local_cumsum_passes_gradcheck(reverse: bool) -> None:
    g, cu_seqlens = lab.sequences((1, 11, 2), torch.float64, [5, 6])
    lab.assert_gradcheck(
        chunk_local_cumsum, g=g, chunk_size=4, reverse=reverse, scale=0.1, cu_seqlens=cu_seqlens, output_dtype=None
    )


# %% [markdown]
# Random numbers are all of much the same size, and so they miss one kind of fault. There is a tempting shortcut for
# the reversed sum: take the total, and subtract what came before. That is exact algebra, but if large numbers come
# first, they swallow the small ones, and subtracting cannot bring those back. This is called *cancellation*. So we
# check that 32 ones, after 32 numbers of $10^8$, still count down exactly.


# %% tags=["checks"] module="sequences.local_cumsum"
def assert_small_suffix_survives(reversed_sum: Any, ones: int = 32, channels: int = 1) -> None:
    x = torch.tensor([1e8] * 32 + [1.0] * ones, device=lab.DEVICE).view(1, -1, 1).expand(1, -1, channels)
    countdown = torch.arange(float(ones), 0, -1, device=lab.DEVICE)
    lab.assert_close(reversed_sum(x)[0, 32:, 0], countdown, tolerance=0)


@lab.check()
def local_cumsum_does_not_cancel() -> None:
    assert_small_suffix_survives(lambda x: chunk_local_cumsum(x, 64, reverse=True))


# %%
lab.run(local_cumsum_matches_reference, local_cumsum_passes_gradcheck, local_cumsum_does_not_cancel)

# %% [markdown]
# The shortcut fails it outright.

# %%
with lab.rejected():
    assert_small_suffix_survives(lambda x: x.sum(1, keepdim=True) - x.cumsum(1) + x)

# %% [markdown]
# The example for the contract lets the tests pick among all the options.


# %% tags=["checks"] module="sequences.local_cumsum"
@lab.example(chunk_local_cumsum, chunk_local_cumsum_ref)
def local_cumsum_example(sample: lab.Sample) -> dict[str, Any]:
    return {
        "g": sample.tokens(*sample.choose((sample.H, sample.D), (sample.H * sample.D,))),
        "chunk_size": sample.choose(7, 64, 300),
        "reverse": sample.choose(False, True),
        "scale": sample.choose(None, 0.3),
        "cu_seqlens": sample.cu_seqlens(),
        "output_dtype": sample.choose(None, torch.promote_types(sample.dtype, torch.float32)),
    }


# %% [markdown]
# ## Performance
#
# When $C$ divides $T$, PyTorch can do the job with a reshape and one `cumsum`, so that is its entry. In one variant,
# `lab.batch` packs the same number of tokens into twelve sequences of mixed lengths. The other has a length that leaves
# a short last chunk.


# %% tags=["checks"] module="sequences.local_cumsum"
def sum_by_reshaping(g: Tensor, chunk_size: int) -> Tensor:
    return g.unflatten(1, (-1, chunk_size)).cumsum(2, dtype=torch.float32).flatten(1, 2)


@lab.benchmark(
    "Local cumulative sum, 8 × T × 32 × 128",
    sizes=[256, 1024, 4096, 16384, 40960],
    target=lab.NearFloor(1.1),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}},
)
def local_cumsum_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    g, cu_seqlens = lab.batch((8, T, 32, 128), torch.bfloat16, packed)
    return lab.Workload(
        chunk_local_cumsum,
        chunk_local_cumsum_ref,
        {"g": g, "chunk_size": 64} | ({"cu_seqlens": cu_seqlens} if packed else {}),
        least_bytes=6 * g.numel(),
        peers=lab.installed_peer("fla.ops.utils", "chunk_local_cumsum") | lab.torch_peers(sum_by_reshaping),
        alternatives={
            "token by token": sum_token_by_token,
            "four warps": lambda g, chunk_size: local_cumsum(g, None, chunk_size, False, 1.0, torch.float32, 4),
        },
    )


# %%
lab.show(local_cumsum_speed)

# %% [markdown]
# With so many independent chunks this is an easy problem, and fla and `torch.compile` also come close to the floor.
# Eager PyTorch first converts the whole input to `float32`, which more than doubles the bytes. The dashed curves show
# the worth of our two choices: loading many rows at once, and keeping a column within one warp. The search that
# packed sequences need is too cheap to see.
#
# ## Takeaways
#
# - The backward of a cumulative sum is the cumulative sum in the other direction.
# - A recurrence over tiles is a scan within the tile, plus a carry between tiles.
# - Never get a small sum by subtracting from a large one.
#
# ## Exercises
#
# **1.** Some algorithms need the *exclusive* sum, $\sum_{s < t} x_s$, which leaves token $t$ out. It is not safe to
# take $y_t - x_t$, since a factor of zero, which wipes the state, is a decay of $-\infty$. Write a kernel that never
# subtracts. `x` and `y` are one sequence, `[T, M]`, and the grid has a program for each chunk. `BM` is at least $M$,
# but a chunk is longer than `BT`.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="It is the inclusive sum of other rows. Which row must a chunk's first token not load?")
def exclusive_sum(kernel):
    x, y = -lab.randn(23, 3).abs(), lab.unwritten(23, 3)
    x[15, 1] = -torch.inf
    kernel[(cdiv(23, 10),)](x, y, 23, 10, 3, BT=4, BM=4)
    sums = [chunk[:t].sum(0) for chunk in x.split(10) for t in range(len(chunk))]
    lab.assert_close(y, torch.stack(sums), name="y")


# %% tags=["exercise"]
@jit
def my_exclusive_kernel(x_ptr, y_ptr, T, C, M, BT: tl.constexpr, BM: tl.constexpr):
    # 1. Find the chunk's start and end, by multiplying. Start a carry at zero.
    # 2. For each tile of BT tokens: load a [BT, BM] tile, scan it, store the sums, and update the carry.
    pass


exclusive_sum.attempt(my_exclusive_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Shift the load: each token takes the row before its own, and the chunk's first takes zero. The inclusive sum of those
# rows is the exclusive sum of $x$. A tile's first token does load from the tile before, so the carry must add up the
# shifted rows too.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def exclusive_kernel(x_ptr, y_ptr, T, C, M, BT: tl.constexpr, BM: tl.constexpr):
    start, m = tl.program_id(0).to(tl.int64) * C, tl.arange(0, BM)[None, :]
    end = tl.minimum(start + C, T)
    carry = tl.zeros([BM], tl.float32)
    for done in range(0, end - start, BT):
        t = start + done + tl.arange(0, BT)[:, None]
        inside = (t < end) & (m < M)
        before = tl.load(x_ptr + (t - 1) * M + m, mask=inside & (t > start), other=0)
        tl.store(y_ptr + t * M + m, carry[None, :] + tl.cumsum(before, axis=0), mask=inside)
        carry += tl.sum(before, axis=0)


exclusive_sum.verify(exclusive_kernel)

# %% [markdown]
# **2.** `tl.cumsum` does not need $C$ steps, one after another, for $C$ rows. Find a way to scan them in $\log_2 C$
# steps, each of which adds a shifted copy of the rows to the rows themselves.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Add to each element the one 1 place before it, then the one 2 places before, then 4, and so on. After $k$ steps each
# element holds the sum of the last $2^k$ inputs. This is the *Hillis–Steele scan*, by which the threads of a warp
# combine their running totals.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
x = y = lab.randn(64, dtype=torch.float64)
for shift in (1, 2, 4, 8, 16, 32):
    y = y + torch.nn.functional.pad(y[:-shift], (shift, 0))
lab.assert_close(y, x.cumsum(0))

# %% [markdown]
# ## Sources
#
# - Yang, Wang, Shen, Panda and Kim,
#   [Gated Linear Attention Transformers with Hardware-Efficient Training](https://arxiv.org/abs/2312.06635), compute a
#   model with decays chunk by chunk, and keep the decays as logarithms.
# - Sasha Rush's [Mamba: The Hard Way](https://github.com/srush/annotated-mamba) also climbs from a cumulative sum in
#   Triton to a recurrence and its gradient.
# - The operator's name and arguments are those of [fla](https://github.com/fla-org/flash-linear-attention), in
#   `fla/ops/utils/cumsum.py`.
