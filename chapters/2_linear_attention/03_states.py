# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # States for any input
#
# **Needs:** [Linear attention, token by token](01_recurrent_form.py);
# [Cumulative sums within chunks](../1_triton/04_local_cumsum.py); [The l2 norm](../1_triton/07_l2_norm.py).
#
# Our first kernels took one kind of input: a batch of equal lengths, in `float32`, with heads whose sizes are powers of
# two. A library must also take [packed sequences](../1_triton/02_packed_sequences.py), 16-bit numbers and heads of
# other sizes, with an initial state or without. Every recurrence in the book needs the same few helpers for that. We
# build them here, and try them on the recurrent kernel, where nothing else is in the way.

# %%
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import FP32
from fla_book.ops.common.memory import load, slot_and_channels
from fla_book.ops.common.varlen import (
    clear_tail,
    count_sequences,
    join_pieces,
    sequence_bounds,
    split_sequences,
    with_zero_tail,
)
from fla_book.ops.recurrences.linear.reference import linear_steps
from fla_book.runtime import (
    LARGEST_HEAD,
    accumulator,
    accumulator_dtype,
    all_contiguous,
    allocate,
    cdiv,
    check_bounds,
    contiguous,
    jit,
    next_power_of_2,
    require_flag,
    require_number,
    require_sequences,
    require_shape,
    require_tensor,
)

# %% [markdown]
# ## Reference
#
# There are $N$ sequences: the $B$ of a batch, or those whose bounds are in `cu_seqlens`. Each has a state for each
# head, so the states are `[N, H, K, V]`. They are kept in `float32` even for 16-bit inputs, because they gather
# thousands of small changes. `starting_state` makes them, from the initial state or from zeros.


# %% tags=["ops"] module="recurrences.states"
def starting_state(k: Tensor, v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    wide = accumulator_dtype(v.dtype)
    shape = count_sequences(v, cu_seqlens), v.shape[2], k.shape[3], v.shape[3]
    return v.new_zeros(shape, dtype=wide) if initial_state is None else initial_state.to(wide, copy=True)


# %% [markdown]
# Some callers keep their states transposed, as `[N, H, V, K]`, and say so with `state_v_first`. The rule need not know.
# `turned` gives it a transposed view of the initial state, and `returned_state` transposes the final one back.


# %% tags=["ops"] module="recurrences.states"
def turned(state: Any, is_wanted: bool) -> Any:
    """A view of `[N, H, K, V]` states as `[N, H, V, K]`, or the other way. A state that is absent stays so."""
    return state.mT if is_wanted and state is not None and state.ndim == 4 else state


def returned_state(final: Tensor, is_wanted: bool, v_first: bool) -> Tensor | None:
    if not is_wanted:
        return None
    return final.mT.contiguous() if v_first else final


# %% [markdown]
# `each_sequence` extends a loop such as `linear_steps` to packed sequences, by giving it one at a time, together with
# that sequence's own state. It takes the output's shape from the first tensor.


# %% tags=["ops"] module="common.varlen"
def each_sequence(
    function: Callable[..., tuple[Tensor, Tensor]], tensors: Sequence[Tensor], state: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`function(*tensors, state)` returns an output shaped like `tensors[0]`, and the new state."""
    if cu_seqlens is None:
        return function(*tensors, state)
    if len(state) == 0:
        return with_zero_tail(tensors[0], cu_seqlens), state
    pieces = [split_sequences(each, cu_seqlens) for each in tensors]
    outputs, states = zip(*map(function, *pieces, state.split(1)), strict=True)
    return join_pieces(outputs, tensors[0].shape[1]), torch.cat(states)


# %% [markdown]
# Every recurrence also checks its arguments in the same way, with `require_recurrence`. A key has at most
# `LARGEST_HEAD` features, which is 256, so that a column of the state fits in a tile. And the scale that we have been
# leaving out is $K^{-1/2}$, unless the caller gives another.


# %% tags=["ops"] module="recurrences.arguments"
def default_scale(scale: float | None, K: int) -> float:
    return max(K, 1) ** -0.5 if scale is None else require_number("scale", scale)


# %% tags=["ops"] module="common.arguments"
def require_heads(name: str, value: Tensor, layout: str, device: torch.device | None = None) -> None:
    require_tensor(name, value, layout, device=device)
    if value.shape[-1] > LARGEST_HEAD:
        raise ValueError(f"{name} has heads of {value.shape[-1]} features; expected at most {LARGEST_HEAD}")


# %% tags=["ops"] module="recurrences.arguments"
def require_recurrence(
    keys: dict[str, Tensor],
    v: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    grouped: bool = False,
    v_first: bool = False,
) -> None:
    """If `grouped`, several heads of v may share one of the keys, as later chapters allow."""
    (query, q), *others = keys.items()
    require_heads(query, q, "B T H K")
    if cu_seqlens is not None:
        require_sequences(query, q, cu_seqlens)
    shape, device = q.shape, q.device
    for name, tensor in others:
        require_shape(name, tensor, shape, f"like {query}", device)
    require_tensor("v", v, "B T H V", device=device)
    (B, T, H, K), (_, _, heads, V) = shape, v.shape
    if grouped and H > 0 and heads > 0:
        if heads % H:
            raise ValueError(f"v has {heads} heads; expected a multiple of {query}'s {H}")
        H = heads
    require_shape("v", v, (B, T, H, V), f"to match {query}", device)
    require_flag("state_v_first", v_first)
    if initial_state is not None:
        N = count_sequences(q, cu_seqlens)
        sizes, layout = ((N, H, V, K), "which is [N, H, V, K]") if v_first else ((N, H, K, V), "which is [N, H, K, V]")
        require_shape("initial_state", initial_state, sizes, layout, device)


# %% [markdown]
# The public reference puts those pieces together, with fla's arguments. It is named after the fast operator that we
# are building, `chunk_simple_gla`. There may be fewer heads of $q$ and $k$ than of $v$. Each then serves a *group* of
# neighbouring heads of $v$. The operator will allow that when we come to [Mamba-2](12_mamba2.py).


# %% tags=["api"] module="recurrences.linear.reference"
def chunk_simple_gla_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_simple_gla` in plain PyTorch, one token at a time."""
    S = starting_state(k, v, turned(initial_state, state_v_first), cu_seqlens)
    g = v.new_zeros(v.shape[:3]) if g is None else g
    group = max(v.shape[2] // max(k.shape[2], 1), 1)
    q, k = (each.to(S.dtype).repeat_interleave(group, dim=2) for each in (q, k))
    o, S = each_sequence(linear_steps, [v.to(S.dtype), q, k, g.to(S.dtype)], S, cu_seqlens)
    return (default_scale(scale, k.shape[3]) * o).to(v.dtype), returned_state(S, output_final_state, state_v_first)


# %% [markdown]
# ## The kernel
#
# The first kernel gave a program a whole state. With heads of 256 that is 256 KB, which is all the registers of an SM.
# And a few heads would make too few programs to fill a GPU. What else can run in parallel?
#
# *The columns of a state never meet*: $o_j$ and the update of column $j$ use only $v_j$ and column $j$. A program
# therefore takes all $K$ rows and `BV` of the columns, and never hears from another.

# %% tags=["figure"]
lab.draw_boxes(
    "A state of three rows and six columns, shared among three programs that take two columns each",
    {
        "Each element's program, for K = 3, V = 6 and BV = 2" if i == 0 else " " * i: [
            lab.Boxes([program] * 2, program, width=2) for program in range(3)
        ]
        for i in range(3)
    },
)

# %% [markdown]
# The states lie one after another, so head $h$ of sequence $n$ has the state numbered $nH + h$, which the code calls
# `head`. `state_tile` gives the offsets and the mask of its rows `i` and columns `j`.
#
# Two functions serve the host. `allocate_outputs` makes room for $o$, and for the final state if it is wanted. An
# `operator` cannot return `None`, so for a result that is not wanted, `allocate` is given no dtype and makes an empty
# tensor.
#
# `states_or_none` lets one kernel serve with an initial state and without. It returns a tensor to load from, and the
# number of sequences whose states are `given` there. The kernel masks that load with `n < given`. With no initial state
# the number is 0, so the tile is zero.


# %% tags=["ops"] module="recurrences.states"
@jit
def state_tile(head: tl.tensor, i: tl.tensor, j: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> Any:
    return (head * K + i[:, None]) * V + j[None, :], (i[:, None] < K) & (j[None, :] < V)


def allocate_outputs(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, keep_final: bool) -> tuple[Tensor, Tensor]:
    B, T, H, V = v.shape
    shape = count_sequences(v, cu_seqlens), H, k.shape[3], V
    return v.new_empty(B, T, H, V), allocate(v, shape, accumulator_dtype(v.dtype) if keep_final else None)


def states_or_none(states: Tensor | None, v: Tensor) -> tuple[Tensor, int]:
    """A pointer that a kernel can always load from, and how many sequences' states lie there."""
    if states is None:
        return v.new_empty(0, dtype=accumulator_dtype(v.dtype)), 0
    return states.contiguous(), states.shape[0]


# %% [markdown]
# Packed or not, we now count the tokens through the whole batch, so head $h$ of token $t$ has the place $tH + h$.
# `sequence_bounds` says which of them belong to sequence $n$.
#
# `slot_and_channels`, from the [sums within chunks](../1_triton/04_local_cumsum.py), turns a program's id into a number
# and a block of indices. Here those are its state and its columns. The loop's last two statements are still the
# rule. In fla, the names of such kernels begin with `fused_recurrent`. Ours is only for learning from, so we neither
# ship it nor time it.


# %%
@jit(do_not_specialize=["given", "T"])
def linear_recurrent_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    o_ptr: tl.tensor,
    final_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    for step in range(0, stop - first):
        place = (first + step) * H + h
        q = load(q_ptr, place * K + i, i < K, ACC)
        k = load(k_ptr, place * K + i, i < K, ACC)
        v = load(v_ptr, place * V + j, j < V, ACC)
        g = tl.load(g_ptr + place).to(ACC)

        S = tl.exp(g) * S + k[:, None] * v[None, :]
        tl.store(o_ptr + place * V + j, scale.to(ACC) * tl.sum(q[:, None] * S, axis=0), mask=j < V)
    tl.store(final_ptr + state, S, mask=inside)


# %% [markdown]
# The grid has a program for each sequence, head and block of 16 columns. `all_contiguous` is `contiguous` for a tuple
# of tensors. The bounds are checked and the tail is cleared, as for any packed input.


# %%
def linear_recurrent(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens)
    require_shape("g", g, v.shape[:3], "one number for each token and head of v", v.device)
    T = v.shape[1]
    check_bounds(cu_seqlens, total=T)
    o, final = allocate_outputs(k, v, cu_seqlens, keep_final=True)
    initial, given = states_or_none(initial_state, v)
    N, H, K, V = final.shape
    pointers = *all_contiguous((q, k, v, g)), initial, o, final, contiguous(cu_seqlens)
    linear_recurrent_kernel[(N * H * cdiv(V, 16),)](
        *pointers, default_scale(None, K), given, T, H, K, V, BK=next_power_of_2(K), BV=16, ACC=accumulator(v.dtype)
    )
    clear_tail(cu_seqlens, o)
    return o, final


# %% [markdown]
# ## Checks
#
# An operator with a state has one more thing to prove: that a stream fed in pieces equals the whole. `in_pieces` cuts
# the named tensors along $T$, and hands each call's state to the next.


# %% fold="The function that feeds a stream in pieces" tags=["checks"] module="common.inputs"
def in_pieces(function: Any, lengths: list[int], cut: Sequence[str], state: str) -> Any:
    def streamed(**arguments: Any) -> tuple[Tensor, Tensor]:
        outputs = []
        for piece in zip(*(arguments[name].split(lengths, dim=1) for name in cut), strict=True):
            output, arguments[state] = function(**arguments | dict(zip(cut, piece, strict=True)))
            outputs.append(output)
        return torch.cat(outputs, dim=1), arguments[state]

    return streamed


# %% [markdown]
# `assert_steps_match` compares a function with the reference, which `lab.evaluate_exactly` runs in `float64`. Its
# decays are slow, so that the first token still matters at the last. Its values are wider than one program's columns.


# %% fold="The inputs, and their comparison with the reference"
def assert_steps_match(function: Any, lengths: list[int] | None = None, **changes: Any) -> None:
    B, T, H, K, V = 2 if lengths is None else 1, 9, 2, 6, 20
    q, k = lab.randn(2, B, T, H, K)
    v, cu_seqlens = lab.sequences((B, T, H, V), FP32, lengths)
    g = -lab.randn(B, T, H).sigmoid() / 8
    S = lab.randn(count_sequences(v, cu_seqlens), H, K, V)
    inputs = {"q": q, "k": k, "v": v, "g": g, "initial_state": S, "cu_seqlens": cu_seqlens} | changes
    o, final = function(**inputs)
    exact = lab.evaluate_exactly(chunk_simple_gla_ref, inputs | {"output_final_state": True}, None)
    exact_o, exact_final = exact.values()
    lab.assert_close(o, exact_o, dtype=FP32, name="o")
    lab.assert_close(final, exact_final, dtype=FP32, name="the final state")


# %%
assert_steps_match(linear_recurrent)
assert_steps_match(linear_recurrent, lengths=[4, 0, 5])
assert_steps_match(linear_recurrent, lengths=[4, 5], initial_state=None)
assert_steps_match(in_pieces(linear_recurrent, [5, 1, 0, 3], ["q", "k", "v", "g"], "initial_state"))

# %% [markdown]
# A tempting shortcut is to run a packed row as one long sequence. But then each sequence starts from the state of the
# one before, and only the first is right.


# %%
def ignores_the_bounds(q, k, v, g, initial_state, cu_seqlens):
    return linear_recurrent(q, k, v, g, initial_state[:1])


with lab.rejected():
    assert_steps_match(ignores_the_bounds, lengths=[4, 5])

# %% [markdown]
# ## Takeaways
#
# - Each sequence has a state for each head, in `float32`, whether or not the sequences are packed.
# - The columns of a state never meet, so they can go to separate programs.
# - A state that goes in and comes out lets a sequence arrive in pieces.
#
# ## Exercises
#
# **1.** Write a kernel that finds only the final states of packed sequences, and that shares out each state's *rows*. A
# program takes `BK` rows, and all the columns, which `BV` covers. The grid is `(N * H * cdiv(K, BK),)`, and the tensors
# are laid out as above, with $k$ and $v$ in `bfloat16`. Every sequence has an initial state, and one has no tokens. Why
# could `linear_recurrent_kernel` not be split this way?


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="`slot_and_channels` can share out any axis. Both sides of the tile need a mask.")
def final_states(kernel):
    lengths, H, K, V = [4, 0, 3], 2, 12, 10
    k, v = lab.randn(1, 7, H, K, dtype=torch.bfloat16), lab.randn(1, 7, H, V, dtype=torch.bfloat16)
    g, initial, final = -lab.randn(1, 7, H).sigmoid() / 8, lab.randn(3, H, K, V), lab.unwritten(3, H, K, V)
    cu_seqlens = lab.bounds_of(lengths)
    kernel[(3 * H * cdiv(K, 8),)](k, v, g, initial, final, cu_seqlens, 7, H, K, V, BK=8, BV=16)
    _, expected = chunk_simple_gla_ref(
        k, k, v, g, initial_state=initial, output_final_state=True, cu_seqlens=cu_seqlens
    )
    lab.assert_close(final, expected, name="final")


# %% tags=["exercise"]
@jit
def my_final_kernel(
    k_ptr, v_ptr, g_ptr, initial_ptr, final_ptr, cu_seqlens, T: tl.int64, H, K, V, BK: tl.constexpr, BV: tl.constexpr
):
    # 1. Find this program's state and rows, and from those its sequence and head.
    # 2. Find the sequence's bounds, and load this part of its initial state.
    # 3. Fade and write for each token, in float32. Store the final state.
    pass


final_states.attempt(my_final_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Row $i$ is updated from $k_i$ and itself, so the rows of a state do not meet in the write. They meet in the read,
# which sums over them. Programs that shared the rows would each hold only a part of every output.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def final_states_kernel(
    k_ptr, v_ptr, g_ptr, initial_ptr, final_ptr, cu_seqlens, T: tl.int64, H, K, V, BK: tl.constexpr, BV: tl.constexpr
):
    head, i = slot_and_channels(K, BK)
    n, h, j = head // H, head % H, tl.arange(0, BV)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    S = load(initial_ptr, state, inside, tl.float32)
    for t in range(first, stop):
        place = t * H + h
        k, v = load(k_ptr, place * K + i, i < K, tl.float32), load(v_ptr, place * V + j, j < V, tl.float32)
        S = tl.exp(tl.load(g_ptr + place)) * S + k[:, None] * v[None, :]
    tl.store(final_ptr + state, S, mask=inside)


final_states.verify(final_states_kernel)

# %% [markdown]
# ## Sources
#
# - The reference's name and arguments, and the layout of the states, are those of
#   [fla](https://github.com/fla-org/flash-linear-attention), by Songlin Yang, Yu Zhang and contributors.
