# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Long sequences with few heads
#
# [Our kernel](04_dplr_rule.py) gives each head of each sequence one program, which takes the chunks in turn. An H100
# can run 264 of those at once, two on each multiprocessor. So one sequence with 16 heads uses a sixteenth of the card,
# however long it is, and that is just the shape of training on long texts. This chapter cuts a sequence into stretches
# that run side by side.

# %%
import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16
from fla_book.checks.recurrences.dplr.forward import dplr_forward, dplr_inputs, dplr_workload, rwkv7_speed_inputs
from fla_book.checks.recurrences.dplr.weights import chunk_example
from fla_book.checks.recurrences.linear.forward import assert_outputs_match
from fla_book.ops.common.memory import load, store_if_wanted
from fla_book.ops.common.varlen import count_sequences, count_slots, find_chunk, sequence_bounds
from fla_book.ops.recurrences.dplr.forward import Dplr, carry_dplr, dplr_tiles
from fla_book.ops.recurrences.dplr.reference import chunk_rwkv7_ref
from fla_book.ops.recurrences.dplr.weights import dplr_chunk, weights_by_definition
from fla_book.ops.recurrences.states import states_or_none
from fla_book.runtime import accumulator, accumulator_dtype, cdiv, jit, next_power_of_2


# %% [markdown]
# ## A stretch is an affine map
#
# We did this for [cumulative sums](../1_triton/05_global_cumsum.py): sum each stretch alone, add up the totals to learn
# where each one starts, and run them all again from there. It worked because one number says all that a stretch does to
# the running sum. What is the like of that number for a state?
#
# Put $u_t$ into the rule for one token:
#
# $$
# S_t = \big(\operatorname{diag}(e^{w_t}) + b_t\, a_t^\top\big)\, S_{t-1} + k_t\, v_t^\top .
# $$
#
# The state is multiplied by one matrix, and another is added. That is an *affine* map, and one affine map after another
# is affine too:
#
# $$
# \begin{aligned}
# &\Phi_2\, (\Phi_1 S + \Psi_1) + \Psi_2 \\
# &\quad = (\Phi_2\, \Phi_1)\, S + (\Phi_2\, \Psi_1 + \Psi_2) .
# \end{aligned}
# $$
#
# So a stretch of any length turns $S$ into $\Phi\, S + \Psi$, where $\Phi$ is $K \times K$ and $\Psi$ is $K \times V$.
# Neither depends on $S$.
#
# We need no new formula for them, since we can find them by experiment. Start from $S = 0$, and the stretch ends at
# $\Psi$. Start from $S = I$ with all the values zero, and it ends at $\Phi$. And since the columns of a state never
# meet, the two experiments can be one, on a state with $V + K$ columns:
#
# $$
# \begin{bmatrix} 0 & I \end{bmatrix} \quad \longmapsto \quad \begin{bmatrix} \Psi & \Phi \end{bmatrix},
# $$
#
# where the values are padded with zeros to the same width.

# %%
S, q_hat, k_hat, v, w = chunk_example(12)
probe, padded_v = torch.cat([0 * S, torch.eye(4).to(S)], dim=1), torch.cat([v, v.new_zeros(12, 4)], dim=1)
Psi, Phi = dplr_chunk(probe, q_hat, k_hat, padded_v, w, weights_by_definition)[1].split([3, 4], dim=1)
lab.assert_close(Phi @ S + Psi, dplr_chunk(S, q_hat, k_hat, v, w, weights_by_definition)[1])

# %% [markdown]
# That gives three phases. Only the second goes through the sequence in order, and it takes a whole stretch at a time.

# %% jupyter={"source_hidden": true} tags=["figure"]
lab.draw_boxes(
    "Find each stretch's map, join the maps to get the state at each start, and run every stretch from its start",
    {
        "1. Find the maps, side by side": [lab.Boxes(["Φ, Ψ"] * 4, 0, width=3)],
        "2. Join them, in turn": [box for i in "₀₁₂₃" for box in (lab.Boxes([f"S{i}"], 3), lab.Boxes(["→"], width=2))],
        "3. Make the outputs, side by side": [lab.Boxes([f"o, from S{i}" for i in "₀₁₂₃"], 1, width=3)],
    },
)

# %% [markdown]
# ## The cost
#
# With $K = V$, the first phase has twice the columns of an ordinary run, so it costs two runs. The third phase is one
# more. So stretches triple the work, and a sequence in twelve stretches takes about 3/12 of the time. They pay only if
# the card has room for more than three stretches of every sequence at once. The second phase hardly counts, as it is
# one small product for each stretch.
#
# ## The kernels
#
# ### Cutting
#
# Our kernel already runs pieces of a row side by side, each from its own state: it calls them packed sequences. So all
# that it needs is finer bounds. A stretch is a long chunk, whose length we call $L$, since $C$ is taken. So
# [`find_chunk`](../1_triton/03_finding_chunks.py) says where each one starts, without the host seeing `cu_seqlens`. A
# slot that holds no stretch becomes an empty sequence, and one slot more gives the last bound.


# %% tags=["ops"] module="recurrences.segments"
@jit(do_not_specialize=["N", "T", "L"])
def segment_bounds_kernel(bounds_ptr: tl.tensor, cu_seqlens: tl.tensor, N: tl.int64, T: tl.int64, L: tl.int64) -> None:
    slot = tl.program_id(0).to(tl.int64)
    _, _, start, _ = find_chunk(slot, cu_seqlens, N, T, L)
    tl.store(bounds_ptr + slot, start)


def cut(v: Tensor, cu_seqlens: Tensor | None, L: int) -> Tensor:
    """The bounds of stretches of at most L tokens, counted among all the tokens. Some stretches may be empty."""
    bounds = v.new_empty(count_slots(v, cu_seqlens, L) + 1, dtype=torch.int64)
    segment_bounds_kernel[(len(bounds),)](bounds, cu_seqlens, count_sequences(v, cu_seqlens), v.shape[1], L)
    return bounds


# %% [markdown]
# ### Joining
#
# A program takes one column of one state through the stretches of its sequence, and writes it down before each. This is
# so little work that we do it in `float32`, and multiply by $\Phi$ with `tl.sum` in place of the tensor cores. With
# `reverse` it begins at the last stretch, for [the backward pass](05_dplr_backward.py).


# %% tags=["ops"] module="recurrences.segments"
@jit(do_not_specialize=["given", "T", "L", "reverse"])
def join_segments_kernel(
    maps_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    final_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    given: tl.int64,
    T: tl.int64,
    L: tl.int64,
    reverse: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program, i = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    head, j = program // V, program % V
    n, h = head // H, head % H
    first, stop = sequence_bounds(cu_seqlens, n, T)
    count = tl.cdiv(stop - first, L)
    first_slot = n * count if cu_seqlens is None else first // L + n
    column = load(initial_ptr, (head * K + i) * V + j, (i < K) & (n < given), ACC)
    for step in range(count):
        rows = ((first_slot + tl.where(reverse == 1, count - 1 - step, step)) * H + h) * K + i
        tl.store(starts_ptr + rows * V + j, column, mask=i < K)
        Psi = load(maps_ptr, rows * (V + K) + j, i < K, ACC)
        Phi = load(maps_ptr + V, rows[:, None] * (V + K) + i[None, :], (i[:, None] < K) & (i[None, :] < K), ACC)
        column = tl.sum(Phi * column[None, :], axis=1) + Psi
    store_if_wanted(final_ptr, (head * K + i) * V + j, column, i < K)


# %% [markdown]
# ### Choosing
#
# The host chooses from the shapes alone. It aims at about 256 programs, and leaves the sequences whole unless each can
# have at least five stretches. Below an average of 4,096 tokens a sequence, the extra launches would take longer than
# they save. And keys above 128 are left out, because $\Phi$ would not fit in a program's registers.

# %% tags=["ops"] module="recurrences.segments"
PROGRAMS = 256  # about what an H100 runs at once
SHORTEST = 256  # or joining would take longer than the stretches do


def segment_length(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> int:
    """Zero if the sequences are better left whole."""
    N, (B, T, H, V), tiles = count_sequences(v, cu_seqlens), v.shape, dplr_tiles(k, v)
    programs = N * H * cdiv(V, tiles.BV)
    if not 0 < programs <= PROGRAMS // 5 or B * T < 4096 * N or k.shape[3] > 128:
        return 0
    return max(cdiv(B * T, PROGRAMS // programs * N * tiles.C) * tiles.C, SHORTEST)


# %% [markdown]
# ### All three phases
#
# The first phase is the ordinary kernel, with a state of $V + K$ columns, which is what `COLUMNS` is for. The tensor
# `maps` starts as $[\,0 \;\; I\,]$, and the kernel's only output is to write the final state over it. The values need
# no padding, since a load beyond their width gives zeros.


# %% tags=["ops"] module="recurrences.segments"
def in_one_row(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.flatten(0, 1)[None] for each in tensors)


def carry_in_stretches(
    inputs: tuple[Tensor, ...],
    X: Tensor | None,
    initial: Tensor | None,
    outputs: tuple[Tensor | None, ...],
    cu_seqlens: Tensor | None,
    options: Dplr,
    reverse: bool = False,
) -> Tensor | None:
    """As `carry_dplr`. Returns the bounds of the pieces that it took as sequences."""
    k, v = inputs[1:3]
    L = segment_length(k, v, cu_seqlens) if options.segment is None else options.segment
    if L == 0:
        carry_dplr(inputs, X, initial, outputs, cu_seqlens, options, reverse)
        return cu_seqlens
    N, (_, T, H, V), K, (o, final, *kept) = count_sequences(v, cu_seqlens), v.shape, k.shape[3], outputs
    bounds, inputs = cut(v, cu_seqlens, L), in_one_row(inputs)

    maps = v.new_zeros(len(bounds) - 1, H, K, V + K, dtype=accumulator_dtype(v.dtype))
    maps.diagonal(V, -2, -1).fill_(1)
    carry_dplr(inputs, X if reverse else None, maps, (None, maps, None, None), bounds, options, reverse)

    starts, (initial, given) = maps.new_zeros(len(maps), H, K, V), states_or_none(initial, v)
    sizes = H, K, V, next_power_of_2(K), accumulator(v.dtype)
    join_segments_kernel[(N * H * V,)](maps, initial, starts, final, cu_seqlens, given, T, L, int(reverse), *sizes)
    carry_dplr(inputs, X, starts, (o, None, *kept), bounds, options, reverse)
    return bounds


# %% [markdown]
# ## Checks
#
# `Dplr.stretch` overrides the choice, so that short inputs can be cut too. The decays must be slow, or $\Phi$ would be
# nearly zero, and an error in it would go unseen. In the packed case, some sequences are shorter than a stretch, and
# some slots are empty.

# %% tags=["checks"] module="recurrences.segments"
segmented_forward = functools.partial(dplr_forward, carry=carry_in_stretches)


@lab.check(
    lab.case(shape=(2, 40, 1, 8, 5), segment=16),
    lab.case(shape=(1, 32, 2, 6, 4), segment=16),
    lab.case(shape=(1, 70, 1, 12, 4), segment=32, lengths=[0, 3, 65, 0, 2], initial_state=None),
    lab.full_size(shape=(1, 32768, 16, 64, 64), dtype=BF16, lower_bound=-0.61, segment=None),
    lab.full_size(shape=(1, 20000, 2, 64, 64), lengths=[15000, 0, 5000], segment=None),
)
def segments_match_reference(segment: int | None, **options: Any) -> None:
    assert_outputs_match(functools.partial(segmented_forward, segment=segment), chunk_rwkv7_ref, dplr_inputs(**options))


# %%
lab.run(segments_match_reference)

# %% [markdown]
# The stretches must end where the sequences do, or the last of them would run on through the tail.


# %% tags=["checks"] module="recurrences.segments"
@lab.check()
def segments_leave_the_tail_out() -> None:
    assert cut(lab.randn(1, 40, 1, 1), lab.bounds_of([20]), 16).tolist() == [0, 16, 20, 20]


# %%
lab.run(segments_leave_the_tail_out)

# %% [markdown]
# It is tempting to take the total decay for $\Phi$, as one could in plain linear attention. But that forgets what the
# stretch erases.

# %%
with lab.rejected():
    lab.assert_close(w.sum(0).exp()[:, None] * S + Psi, Phi @ S + Psi)

# %% [markdown]
# ## Performance
#
# We keep the length at 32,768 and the heads at four, and let the batch grow, so that whole sequences would give from 4
# to 256 programs. The alternatives never cut, and always cut.


# %% tags=["checks"] module="recurrences.segments"
@lab.benchmark("The DPLR rule, forward, B × 32,768 × 4 × 64", sizes=[1, 2, 4, 8, 12, 16, 32, 64])
def stretch_speed(B: int = 4) -> lab.Workload:
    alternatives: Any = {"whole": dplr_forward, "always cut": functools.partial(segmented_forward, segment=2048)}
    return dplr_workload(segmented_forward, rwkv7_speed_inputs(B, 32768, H=4), alternatives=alternatives)


# %%
lab.show(stretch_speed)

# %% [markdown]
# Whole sequences take the same time for 4 programs as for 128, so their curve is a ramp. Stretches fill the card even
# at a small batch, but with triple the work, so their curve levels off at a third of the ramp's top. The two cross
# between $B = 12$ and 16, which is where our rule changes sides.
#
# ## Takeaways
#
# - A recurrence that is linear in its state acts on it as an affine map, over any stretch.
# - To find the map, run the recurrence on the identity. The kernel that you have can do that.
# - Parallelism that costs extra work pays only on a card that would otherwise be idle.
#
# ## Exercises
#
# **1.** Suppose that every decay of one token is $-\infty$. Is that enough to make its stretch forget the past, so that
# $\Phi = 0$?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# No. That token's $a$ reads before the state fades, and its $b$ writes the result back. So its matrix is $b\, a^\top$,
# and $\Phi$, the product of all the tokens' matrices, can still have rank one. That is why a reset needs $a = 0$ as
# well.
#
# </details>

# %% jupyter={"source_hidden": true} tags=["solution"]
# The solution to exercise 1, in code
w[5] = -800
Phi = dplr_chunk(probe, q_hat, k_hat, padded_v, w, weights_by_definition)[1][:, 3:]
assert torch.linalg.matrix_rank(Phi) == 1

# %% [markdown]
# **2.** Suppose that each stretch is on another GPU. What must they send each other?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Only the maps, which are $K\, (K + V)$ numbers for each head, however long the stretch. Each GPU then joins the maps
# of those before it. This is called *context parallelism*.
#
# </details>
#
# ## Sources
#
# - [fla](https://github.com/fla-org/flash-linear-attention) uses the same maps to share a sequence between GPUs, in
#   `fla/ops/cp`.
