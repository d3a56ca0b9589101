# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Finding a chunk
#
# **Needs:** [Packed sequences](02_packed_sequences.py).
#
# Nearly every kernel ahead cuts each sequence into *chunks* of $C$ tokens, and gives each chunk to a program. So every
# such program begins with the same question: *which tokens are mine?*
#
# In an ordinary batch the answer is a division. With packed sequences it is a real puzzle, because the host may not
# read `cu_seqlens`, and so does not even know how many programs to launch. This short chapter solves the puzzle once,
# for the whole book. It ships no operator, only the functions that the others begin with.

# %%
import itertools
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.runtime import cdiv, jit

# %% [markdown]
# ## The problem
#
# Chunks count from the start of their own sequence, so that a sequence gives the same result wherever it is packed. A
# sequence of $L$ tokens has $\lceil L / C \rceil$ chunks, and its last one may be short. We number them
# $c = 0, 1, \dots$, so $C$ is a chunk's size but $c$ says which chunk it is.
#
# From here on, operators on sequences always take a batch axis. `pack_sequence` returns `[T, ...]`, so you pass
# `packed[None]`, a batch of one, along with `cu_seqlens`. As a reference, we simply cut the tensor up, and leave out
# the tail.


# %% tags=["ops"] module="common.varlen"
def split_sequences(x: Tensor, cu_seqlens: Tensor | None) -> list[Tensor]:
    """Views of `x` along T, one for each packed sequence. An ordinary batch stays whole."""
    if cu_seqlens is None:
        return [x]
    *sequences, _tail = x.tensor_split(cu_seqlens[1:].tolist(), dim=1)
    return sequences or [x[:, :0]]  # with no sequences, a result still needs something to take its shape from


def split_chunks(x: Tensor, cu_seqlens: Tensor | None, C: int) -> list[Tensor]:
    """Views of `x` along T, one for each chunk. An empty sequence leaves an empty view."""
    return [chunk for sequence in split_sequences(x, cu_seqlens) for chunk in sequence.split(C, dim=1)]


# %% [markdown]
# A reference then joins the results of the pieces, and puts zeros where the tail was. One that computes on all the
# tokens at once must first replace the tail by zeros, since a NaN there would survive a multiplication by zero.


# %% tags=["ops"] module="common.varlen"
def join_pieces(pieces: Sequence[Tensor], T: int) -> Tensor:
    """The pieces end to end, followed by as many zeros as make T tokens."""
    B, _, *token = pieces[0].shape
    tail = pieces[0].new_zeros(B, T - sum(piece.shape[1] for piece in pieces), *token)
    with torch.autocast("cpu", enabled=False):  # under it, cat refuses the other 16-bit dtype
        return torch.cat([*pieces, tail], dim=1)


def with_zero_tail(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`x`, with zeros for the tokens after the last bound. The host does not wait."""
    if cu_seqlens is None:
        return x
    is_real = torch.arange(x.shape[1], device=x.device) < cu_seqlens[-1]
    return torch.where(is_real.view(-1, *[1] * (x.ndim - 2)), x, 0)


# %% [markdown]
# Our running example has 13 tokens, in sequences of 6, 1 and 6, with $C = 4$.

# %%
T, C, bounds = 13, 4, [0, 6, 7, 13]
print([chunk[0].tolist() for chunk in split_chunks(torch.arange(T)[None], torch.tensor(bounds), C)])

# %% [markdown]
# The obvious plan is to list these five chunks in a table on the host, and to launch five programs that look
# themselves up in it. Making the table takes a host synchronisation. To avoid paying that in every layer, one can
# *cache* the table, and reuse it whenever the same `cu_seqlens` tensor comes back. But the same tensor need not hold
# the same numbers. A data loader that refills one buffer, as CUDA graphs require, would get the last batch's chunks,
# with no error.
#
# One could instead build the table on the GPU. That costs an extra launch in every call, and the host would still need
# a number of programs that is sure to be enough. We will find such a number, and with it a way to do without the table.
#
# ## Slots
#
# The way out is to stop insisting on exactly one program for each chunk. We number the programs by *slots*, give each
# sequence enough slots for its chunks, and let any spare ones do nothing.
#
# Write $p_n$ for `cu_seqlens[n]`, the position where sequence $n$ begins. The sequences before it hold $p_n$ tokens.
# That is enough for at most $\lfloor p_n / C \rfloor$ full chunks, and each of those $n$ sequences has at most one
# short chunk besides. So let sequence $n$ begin at slot
#
# $$
# f_n = \left\lfloor \frac{p_n}{C} \right\rfloor + n ,
# $$
#
# and put its chunk $c$ in slot $f_n + c$. The point of this choice is that $f_n$ needs only *one* entry of
# `cu_seqlens`. The exact number of earlier chunks would need all of them.

# %% tags=["figure"]
lab.draw_boxes(
    "Three sequences cut into five chunks, which fall in six slots, of which slot 5 is spare",
    {
        "Tokens, in chunks of C = 4": [
            *(lab.Boxes(range(4), 0), lab.GAP, lab.Boxes([4, 5], 0), lab.GAP, lab.Boxes([6], 1), lab.GAP),
            *(lab.Boxes(range(7, 11), 2), lab.GAP, lab.Boxes([11, 12], 2)),
        ],
        "Slots: the sequences begin at f = 0, 2 and 3": [lab.Boxes([f"slot {i}" for i in range(6)], width=2.43)],
        " ": [
            lab.Boxes(["0–3", "4–5"], 0, width=2.43),
            lab.Boxes(["6"], 1, width=2.43),
            lab.Boxes(["7–10", "11–12"], 2, width=2.43),
            lab.Boxes(["spare"], width=2.43),
        ],
    },
)

# %% [markdown]
# Does each sequence get enough slots? If it has $L$ tokens, then $p_{n+1} = p_n + L$. Rounding a sum down gives at
# least as much as rounding its two parts down, so
#
# $$
# \begin{aligned}
# f_{n+1} - f_n &= \left\lfloor \frac{p_n + L}{C} \right\rfloor - \left\lfloor \frac{p_n}{C} \right\rfloor + 1 \\
# &\ge \left\lfloor \frac{L}{C} \right\rfloor + 1 \ \ge\ \left\lceil \frac{L}{C} \right\rceil .
# \end{aligned}
# $$
#
# So it does. The middle step also shows that every sequence gets at least one slot, even an empty one, so the $f_n$
# strictly increase. Let us try all small cases.

# %%
for p, L, size in itertools.product(range(20), range(20), range(1, 9)):
    slots = (p + L) // size - p // size + 1
    assert slots >= max(cdiv(L, size), 1)

# %% [markdown]
# If there were one more sequence, it would begin at slot $f_N$. Since $p_N \le T$, it is enough to have
#
# $$
# \left\lfloor \frac{T}{C} \right\rfloor + N
# $$
#
# slots, and **the host knows that from shapes alone**. An ordinary batch needs no spare slots: each of its sequences
# has $\lceil T / C \rceil$ chunks.


# %% tags=["ops"] module="common.varlen"
def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_slots(x: Tensor, cu_seqlens: Tensor | None, C: int) -> int:
    """How many programs it takes to give one to every chunk of `x`, whatever `cu_seqlens` holds."""
    N, T = count_sequences(x, cu_seqlens), x.shape[1]
    if cu_seqlens is None:
        return N * cdiv(T, C)
    return T // C + N if N > 0 else 0  # every slot must have a sequence to look up


# %% [markdown]
# ## From a slot back to its chunk
#
# A program knows its slot, and wants the sequence that owns it: the last $n$ with $f_n \le \text{slot}$. The $f_n$
# increase, so a binary search finds it. Throughout the loop, the owner is at least `low` and below `high`.
#
# A variable in a Triton loop must keep its type. A plain `0` would have 32 bits, and `middle` has 64, so `low` starts
# as a zero of the same type as `N`.


# %% tags=["ops"] module="common.varlen"
@jit
def find_sequence(slot: tl.tensor, cu_seqlens: tl.tensor, N: tl.tensor, C: tl.tensor) -> tl.tensor:
    low, high = tl.zeros_like(N), N
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(cu_seqlens + middle) // C + middle <= slot
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    return low


# %% [markdown]
# With $n$ in hand, the chunk is $c = \text{slot} - f_n$, and its tokens begin $cC$ places into the sequence. Here and
# in later chapters, `first` and `stop` bound the sequence, while `start` and `end` bound the chunk. So `first` is
# $p_n$, and `first_slot` is $f_n$. We cut the chunk off at the sequence's end. A short chunk then comes out short, and
# a spare slot comes out with `start == end`, so a loop over its tokens runs no times. Most kernels need no special case
# for either. The slots of a tail fall to the last sequence, and are spare too.


# %% tags=["ops"] module="common.varlen"
@jit
def find_chunk(
    slot: tl.tensor, cu_seqlens: tl.tensor, N: tl.tensor, T: tl.tensor, C: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The slot holds chunk c of sequence n: the tokens from `start` up to `end`, counted among all the tokens."""
    n = slot // tl.cdiv(T, C) if cu_seqlens is None else find_sequence(slot, cu_seqlens, N, C)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    first_slot = n * tl.cdiv(T, C) if cu_seqlens is None else first // C + n
    c = tl.maximum(slot - first_slot, 0)  # only bad bounds can make the difference negative
    start = tl.minimum(first + c * C, stop)
    return n, c, start, tl.minimum(start + C, stop)


# %% [markdown]
# To see it work, we launch a kernel in which each program only writes down what it found.


# %% tags=["checks"] module="common.varlen"
@jit
def report_kernel(found_ptr: tl.tensor, cu_seqlens: tl.tensor, N: tl.int64, T: tl.int64, C: tl.int64) -> None:
    slot = tl.program_id(0).to(tl.int64)
    found = find_chunk(slot, cu_seqlens, N, T, C)
    for column in tl.static_range(4):
        tl.store(found_ptr + 4 * slot + column, found[column])


def report_chunks(x: Tensor, cu_seqlens: Tensor | None, C: int) -> list[list[int]]:
    """`[n, c, start, end]` for each slot."""
    found = torch.empty(count_slots(x, cu_seqlens, C), 4, dtype=torch.int64, device=x.device)
    report_kernel[(len(found),)](found, cu_seqlens, count_sequences(x, cu_seqlens), x.shape[1], C)
    return found.tolist()


# %%
for slot, (n, c, start, end) in enumerate(report_chunks(lab.randn(1, T), torch.tensor(bounds, device=lab.DEVICE), C)):
    print(f"slot {slot}: sequence {n}, chunk {c}, tokens {list(range(start, end))}")

# %% [markdown]
# ## The cost
#
# The search takes about $\log_2 N$ loads, so ten for a thousand sequences. All programs read the same few kilobytes, of
# which the GPU keeps a copy on the chip, in its *L2 cache*. Before the tail there are at most $N$ spare slots, whose
# programs end as soon as they have searched. Neither is much beside the thousands of elements that a chunk moves. From
# the [next chapter](04_local_cumsum.py) on, the benchmarks measure what packing costs for each token.
#
# ## Checks
#
# The slots that are not spare must be exactly the chunks, in order. The cases put empty sequences at the start, in the
# middle and at the end, and try lengths on either side of a multiple of $C$.


# %% tags=["checks"] module="common.varlen"
@lab.check(
    lab.case(lengths=[6, 1, 6], C=4, packed=True),
    lab.case(lengths=[128, 0, 128], C=64, packed=True),
    lab.case(lengths=[0, 0, 16, 24, 0, 0], C=16, packed=True),
    lab.case(lengths=[63, 64, 65, 1, 127], C=64, packed=True),
    lab.case(lengths=[3, 0, 2], C=1, packed=True),
    lab.case(lengths=[10, 10, 10], C=3, packed=False),
    lab.full_size(lengths=range(2050), C=24, packed=True),
)
def every_chunk_is_found_once(lengths: list[int], C: int, packed: bool) -> None:
    expected, first = [], 0
    for n, L in enumerate(lengths):
        expected += [[n, c, first + c * C, first + min(c * C + C, L)] for c in range(cdiv(L, C))]
        first += L
    x = lab.randn(1, sum(lengths)) if packed else lab.randn(len(lengths), lengths[0])
    found = report_chunks(x, lab.bounds_of(lengths) if packed else None, C)
    assert [[n, c, start, end] for n, c, start, end in found if start < end] == expected


# %% [markdown]
# Two more promises need checking. Nonsense in `cu_seqlens` must never lead outside the tensor. And new bounds in an old
# tensor must be followed at once.


# %% tags=["checks"] module="common.varlen"
@lab.check(
    lab.case(bounds=[0, 50, 20, 64]),
    lab.case(bounds=[40, 50, 64]),
    lab.case(bounds=[-9, 30, 900]),
    lab.case(bounds=[2**63 - 1, -(2**63), 2**63 - 1, 0]),
)
def bad_bounds_stay_inside(bounds: list[int]) -> None:
    for n, _, start, end in report_chunks(lab.randn(1, 64), torch.tensor(bounds, device=lab.DEVICE), 16):
        assert 0 <= n < len(bounds) - 1
        assert 0 <= start <= end <= 64


@lab.check()
def refilled_bounds_are_followed() -> None:
    x, cu_seqlens = lab.randn(1, 64), lab.bounds_of([16, 48])
    assert report_chunks(x, cu_seqlens, 32)[0] == [0, 0, 0, 16]
    cu_seqlens.copy_(lab.bounds_of([48, 16]))
    assert report_chunks(x, cu_seqlens, 32) == report_chunks(x, lab.bounds_of([48, 16]), 32)


# %%
lab.run(every_chunk_is_found_once, bad_bounds_stay_inside, refilled_bounds_are_followed)

# %% [markdown]
# It is tempting to drop the $+\,n$ and round up instead, beginning sequence $n$ at slot $\lceil p_n / C \rceil$. That
# is right whenever the bounds are multiples of $C$, so a test with round numbers would pass it. In our example it gives
# the second sequence no slot at all.

# %%
with lab.rejected():
    for n, (p, p_next) in enumerate(itertools.pairwise(bounds)):
        slots, chunks = cdiv(p_next, C) - cdiv(p, C), cdiv(p_next - p, C)
        assert slots >= chunks, f"sequence {n} needs {chunks} and gets {slots}"

# %% [markdown]
# ## Takeaways
#
# - Launch a few programs too many, and the size of the grid follows from shapes alone.
# - Sequence $n$ begins at slot $\lfloor p_n / C \rfloor + n$, so a program finds its sequence by binary search.
# - With no table there is nothing to wait for and nothing to go stale.
#
# ## Exercises
#
# **1.** A model with position embeddings needs each token's position within its own sequence. Write a kernel that
# stores those in `positions`, `[T]`, and leaves the tail alone. The grid has a program for each slot, and $C$ is a
# power of two.
#
# Do it without `find_chunk` or a loop. There are at most `BN` sequences, so all the $f_n$ fit in one tile, and
# `tl.sum` adds up a tile.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Count the sequences that have begun by this slot. Do not count the tile's padding.")
def token_positions(kernel):
    lengths, positions = [0, 6, 1, 0, 9, 3], torch.full((25,), -1, device=lab.DEVICE)
    kernel[(25 // 4 + 6,)](positions, lab.bounds_of(lengths), 6, 25, C=4, BN=8)
    expected = [t for L in lengths for t in range(L)] + [-1] * 6
    lab.assert_close(positions, torch.tensor(expected, device=lab.DEVICE), name="positions")


# %% tags=["exercise"]
@jit
def my_positions_kernel(positions_ptr, cu_seqlens, N, T, C: tl.constexpr, BN: tl.constexpr):
    # 1. Work out every sequence's first slot, in a tile of BN.
    # 2. From those, find the sequence n that owns this program's slot, and then its bounds.
    # 3. Find the chunk c, and store the positions of its tokens. A spare slot stores nothing.
    pass


token_positions.attempt(my_positions_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The $f_n$ increase, so if $n + 1$ of them are at most `slot`, the owner is $n$. The store's mask deals with short
# chunks and spare slots alike. This takes one load in place of $\log_2 N$, but the tile grows with $N$, and each new
# `BN` is compiled afresh.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def positions_kernel(positions_ptr, cu_seqlens, N, T, C: tl.constexpr, BN: tl.constexpr):
    slot, each = tl.program_id(0).to(tl.int64), tl.arange(0, BN)
    first_slots = tl.load(cu_seqlens + each, mask=each < N, other=0) // C + each
    n = tl.sum(tl.where((each < N) & (first_slots <= slot), 1, 0)) - 1
    first, stop = sequence_bounds(cu_seqlens, n, T)
    position = (slot - (first // C + n)) * C + tl.arange(0, C)
    tl.store(positions_ptr + first + position, position, mask=first + position < stop)


token_positions.verify(positions_kernel)

# %% [markdown]
# **2.** A CUDA graph fixes every shape, including that of `cu_seqlens`. How can one graph serve batches with fewer
# sequences, or fewer tokens, than it was recorded with?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Record it with as many sequences and tokens as any batch will have. After a batch's own bounds, repeat the last of
# them until `cu_seqlens` is full. The repeats make empty sequences, which cost one spare slot each. The unused tokens
# are the tail, whose slots are spare as well.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
found = report_chunks(lab.randn(1, 16), torch.tensor([0, 5, 11, 11, 11], device=lab.DEVICE), 8)
assert [(start, end) for _, _, start, end in found if start < end] == [(0, 5), (5, 11)]

# %% [markdown]
# ## Sources
#
# - [fla](https://github.com/fla-org/flash-linear-attention) set the convention that chunks count from each sequence's
#   start. Its `fla/ops/utils/index.py` builds a table of chunks, either cached or, for CUDA graphs, on the device.
# - In [vLLM](https://github.com/vllm-project/vllm), `triton_unified_attention.py`, by Burkhard Ringlein, Jan van
#   Lunteren, Chih-Chieh Yang and Thomas Parnell, numbers its blocks of queries by the same $f_n$, and also finds their
#   sequences by binary search.
