# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Back through the DPLR recurrence
#
# **Needs:** [The DPLR rule, token by token](01_dplr_recurrent.py).
#
# The DPLR rule's backward is a second recurrence, which runs from the last token to the first. The formulas are short.
# But they need the forward's states, in reverse order, and there are far too many to keep. We keep a few, and make the
# rest again, which is called *gradient checkpointing*, or *recomputation*.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.dplr.recurrent import rwkv7_inputs
from fla_book.checks.recurrences.linear.forward import with_decays
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import has_pool
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.dplr.recurrent import Recurrent, Tuning, by_columns, checked_recurrent
from fla_book.ops.recurrences.dplr.recurrent import dplr_recurrent_kernel, load_keys, place_at, run_recurrent
from fla_book.ops.recurrences.dplr.reference import fused_mul_recurrent_rwkv7_ref, fused_recurrent_dplr_delta_rule_ref
from fla_book.ops.recurrences.states import (
    own_states,
    pooled_states,
    require_state_pool,
    returned_state,
    state_tile,
    states_or_none,
    turned,
    upstream_of,
)
from fla_book.runtime import (
    Call,
    accumulator_dtype,
    all_contiguous,
    allocate_gradients,
    by_narrow_heads,
    cdiv,
    pool_operator,
)
from fla_book.runtime import contiguous, is_traced, jit, next_power_of_2, operator, unless_empty

# %% [markdown]
# ## The gradients
#
# A step is made of reads and writes, and the backward of each is the other. A read $o = S^\top q$ has
# $o_j = \sum_i S_{ij}\, q_i$, so it adds $q\, do^\top$ to the state's gradient, and gives $dq = S\, do$. A write adds
# $k_i\, v_j$ to $S_{ij}$, so it gives $dk = dS\, v$ and $dv = dS^\top k$. Now take
# [the rule's three lines](01_dplr_recurrent.py#From-the-delta-rule-to-DPLR) from last to first, with the scale as part
# of $do$.
#
# **The output.** We carry a matrix $dS$, which starts as the upstream gradient of the final state, or as zero. When we
# arrive at step $t$ it holds what the later steps have handed back. Adding this step's read completes $dS_t$:
#
# $$
# dS_t = dS + q_t\, do_t^\top, \qquad dq_t = S_t\, do_t .
# $$
#
# **The update** has two writes, and the decay. Row $i$ was multiplied by $e^{w_i}$, which is its own derivative:
#
# $$
# \begin{aligned}
# dk_t &= dS_t\, v_t, & dv_t &= dS_t^\top\, k_t, \\
# db_t &= dS_t\, u_t, & du_t &= dS_t^\top\, b_t, \\
# dw_{t,i} &= e^{w_{t,i}} \sum_j dS_{t,ij}\, S_{t-1,ij} .
# \end{aligned}
# $$
#
# **The old value** is another read. It and the decay are the two uses of $S_{t-1}$, so together they make what we hand
# back to the step before:
#
# $$
# da_t = S_{t-1}\, du_t, \qquad dS = \operatorname{diag}(e^{w_t})\, dS_t + a_t\, du_t^\top .
# $$
#
# What is left in $dS$ at the end is the gradient of the initial state. Notice that $dS$ obeys a DPLR rule of its own,
# with $a$ and $b$ exchanged, and with $q$ and $do$ as its key and value. Only the timing differs: here the write comes
# first in a step.
#
# ## A first kernel
#
# Suppose that we are handed every state, as `[T + 1, K, V]`, with the initial one first. Then one program can go back
# through one head, with the formulas as they stand. $dS\, v$ is a sum along the rows, and $dS^\top k$ one down the
# columns. The test makes the states in PyTorch, and asks autograd for all seven gradients.


# %%
@jit
def first_backward_kernel(inputs, states_ptr, do_ptr, dfinal_ptr, gradients, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = inputs
    dq_ptr, dk_ptr, dv_ptr, da_ptr, db_ptr, dw_ptr, dinitial_ptr = gradients
    i, j = tl.arange(0, K)[:, None], tl.arange(0, V)[None, :]
    dS = tl.load(dfinal_ptr + i * V + j)
    for t in range(T - 1, -1, -1):
        key, value = t * K + i, t * V + j
        q, k, v, do = tl.load(q_ptr + key), tl.load(k_ptr + key), tl.load(v_ptr + value), tl.load(do_ptr + value)
        a, b, factor = tl.load(a_ptr + key), tl.load(b_ptr + key), tl.exp(tl.load(w_ptr + key))
        before, after = tl.load(states_ptr + key * V + j), tl.load(states_ptr + (key + K) * V + j)
        dS += q * do
        u, du = tl.sum(a * before, axis=0, keep_dims=True), tl.sum(b * dS, axis=0, keep_dims=True)
        tl.store(dq_ptr + key, tl.sum(after * do, axis=1, keep_dims=True))
        tl.store(dk_ptr + key, tl.sum(dS * v, axis=1, keep_dims=True))
        tl.store(dv_ptr + value, tl.sum(k * dS, axis=0, keep_dims=True))
        tl.store(db_ptr + key, tl.sum(dS * u, axis=1, keep_dims=True))
        tl.store(dw_ptr + key, factor * tl.sum(dS * before, axis=1, keep_dims=True))
        tl.store(da_ptr + key, tl.sum(before * du, axis=1, keep_dims=True))
        dS = factor * dS + a * du
    tl.store(dinitial_ptr + i * V + j, dS)


(q, k, a, b, w), (v, do), (initial, dfinal) = lab.randn(5, 6, 8) / 3, lab.randn(2, 6, 4), lab.randn(2, 8, 4)
inputs = q, k, v, a, b, w, initial = [each.clone().requires_grad_() for each in (q, k, v, a, b, -w.abs(), initial)]
S, gradients = [initial], tuple(lab.unwritten(*each.shape) for each in inputs)
for t in range(6):
    S.append((w[t].exp().diag() + b[t].outer(a[t])) @ S[t] + k[t].outer(v[t]))
first_backward_kernel[(1,)]((q, k, v, a, b, w), torch.stack(S), do, dfinal, gradients, T=6, K=8, V=4)
o = torch.stack([S[t + 1].T @ q[t] for t in range(6)])
for ours, exact in zip(gradients, torch.autograd.grad((o, S[-1]), inputs, (do, dfinal)), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# The kernels that ship add two tricks: *replay*, so as not to keep the states, and *columns, then rows*, so that
# several programs can share a head.
#
# ## Getting the states back
#
# For 8 × 4,096 tokens with 64 heads of 64 × 64, all the states come to 34 GB a layer. A tempting way out is to run the
# update backwards: subtract the two writes, and divide by the decay. But the subtraction leaves a rounding error, and
# every division magnifies it. With $w = -\infty$ the old state is simply gone. Here is a single element of a state,
# taken forward 16 steps and back again in `float32`.

# %%
for w in (-0.1, -0.6, -5.0):
    element, factor, writes = torch.tensor(1.0), math.exp(w), torch.arange(16.0).sin()
    for write in writes:
        element = factor * element + write
    for write in writes.flip(0):
        element = (element - write) / factor
    print(f"With w = {w}, the 1 comes back as {element.item():.6g}")

# %% [markdown]
# So we only ever go forwards. Cut the sequence into chunks of $C$ tokens, and keep the state at the start of each, as a
# *checkpoint*. To go back through a chunk, first *replay* it from its checkpoint, writing its $C$ states to a *scratch*
# buffer, and then read those in reverse. The next chunk reuses the buffer.

# %% tags=["figure"]
lab.draw_boxes(
    "Twelve states, of which three are checkpoints; each chunk of four is replayed in turn, starting with the last",
    {
        "Keep the state before tokens 0, 4 and 8": [
            part for c in range(3) for part in (lab.Boxes([4 * c], 0), lab.Boxes(["", "", ""]))
        ],
        "Replay the last chunk, and go back through it": [lab.Boxes([""] * 8), lab.Boxes(range(8, 12), 1)],
        "Then the one before, in that scratch": [lab.Boxes([""] * 4), lab.Boxes(range(4, 8), 1), lab.Boxes([""] * 4)],
    },
)

# %% [markdown]
# A sequence of $L$ tokens then needs $L / C + C$ states. That is least when $C = \sqrt{L}$, so 4,096 tokens take 128
# states, a thirty-second of what we began with. $N$ packed sequences with $T$ tokens in all need $T / C + N C$ states,
# so for them $L$ is the average length, which the host knows. We make $C$ a power of two, so that a kernel can test for
# its multiples with a bit mask. Rounding $\sqrt{L / 2}$ up gives the one nearest to $\sqrt{L}$.


# %% tags=["ops"] module="recurrences.dplr.recurrent_backward"
def checkpoint_interval(tokens: int, N: int) -> int:
    return next_power_of_2(math.isqrt(tokens // max(2 * N, 1)))


# %% [markdown]
# ## Columns, then rows
#
# The forward gave each program some columns of a state. That suits $dv$ and $du$, which sum down a column. But $dq$,
# $dk$, $da$, $db$ and $dw$ sum along a row, so every program would hold only a share of each.
#
# Look at what ties the rows together. In the update of $S$ it is only $u$, and in that of $dS$ only $du$. Once those
# two are known for every token, *the rows are independent*. So the backward is three recurrent kernels, and each sum
# stays within one program.
#
# | Kernel | A program holds | It writes |
# |---|---|---|
# | 1. Forwards, with the last chapter's kernel | Columns of $S$ | $u$ and the checkpoints |
# | 2. Backwards | Columns of $dS$ | $du$, $dv$ and the initial state's gradient |
# | 3. Backwards by chunks, with replays | Rows of $S$ and $dS$ | $dq$, $dk$, $da$, $db$ and $dw$ |
#
# For each token, $u$ and $du$ are each the size of one row of a state. With $K = 64$ and 4,096 tokens, that adds up to
# another 128 states. So the backward works in a sixteenth of the memory that autograd would hold.
#
# Kernel 1 repeats the forward, so a layer holds nothing but its inputs until its backward begins. Kernel 2 never
# mentions $S$, so the two can run in either order. It is our first kernel, less every sum along a row.


# %% tags=["ops"] module="recurrences.dplr.recurrent_backward"
@jit(do_not_specialize=["given", "T"])
def dplr_recurrent_bwd_columns_kernel(
    key_ptrs: tl.tuple,
    do_ptr: tl.tensor,
    dfinal_ptr: tl.tensor,
    du_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    dinitial_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    RATE: tl.constexpr,
    REVERSE: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    dS = load(dfinal_ptr, state, inside & (n < given), ACC)
    for step in tl.range(0, stop - first, num_stages=STAGES):
        place = place_at(step, first, stop, h, H, not REVERSE)
        value = place * V + j
        q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)
        dS += q * (scale.to(ACC) * load(do_ptr, value, j < V, ACC))[None, :]
        du = tl.sum(b * dS, axis=0)
        store_if_wanted(du_ptr, value, du, j < V)
        store_if_wanted(dv_ptr, value, tl.sum(k * dS, axis=0), j < V)
        dS = factor * dS + a * du[None, :]
    store_if_wanted(dinitial_ptr, state, dS, inside)


# %% [markdown]
# For RWKV-7, where $a = -\kappa$ and $b = \kappa\, \alpha$, one more step gives $d\kappa = \alpha\, db - da$ and
# $d\alpha = \kappa\, db$. The third kernel's helper takes that step if `RATE` is set.


# %% tags=["ops"] module="recurrences.dplr.recurrent_backward"
@jit
def store_erasure(
    key_ptrs: tl.tuple,
    gradient_ptrs: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    da: tl.tensor,
    db: tl.tensor,
    RATE: tl.constexpr,
) -> None:
    if RATE:
        kappa, alpha = load(key_ptrs[2], at, inside, da.dtype), load(key_ptrs[3], at, inside, da.dtype)
        da, db = alpha * db - da, kappa * db
    store_if_wanted(gradient_ptrs[2], at, da, inside)
    store_if_wanted(gradient_ptrs[3], at, db, inside)


# %% [markdown]
# A program of the third kernel has `BK` rows and all the columns. For each chunk it runs two loops: the replay, which
# also yields $dq$, and the way back. A program writes the scratch and reads it again, and nothing says that the same
# thread does both. So a [barrier](../2_linear_attention/05_segments.py#Joining) follows each loop.
#
# Two addresses need a word. Both build on `state`, which already skips $nH + h$ whole states. Checkpoints are numbered
# like [slots](../1_triton/03_finding_chunks.py), so chunk $c$ has the number `first // C + c + n`, of which only
# `first // C + c` is left to add. The scratch is `[N · H, C, K, V]`, so a head's part begins after `head * C` states,
# and `head * (C - 1)` are left to add. As for the $e^w$ in $dw$, it comes from `dS *= factor`.


# %% tags=["ops"] module="recurrences.dplr.recurrent_backward"
@jit(do_not_specialize=["given", "T", "C"])
def dplr_recurrent_bwd_rows_kernel(
    key_ptrs: tl.tuple,
    value_ptrs: tl.tuple,
    dfinal_ptr: tl.tensor,
    checkpoints_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    gradient_ptrs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    C: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    RATE: tl.constexpr,
    REVERSE: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    v_ptr, u_ptr, do_ptr, du_ptr = value_ptrs
    dq_ptr, dk_ptr, _, _, dw_ptr = gradient_ptrs
    head, i = slot_and_channels(K, BK)
    n, h, j = head // H, head % H, tl.arange(0, BV)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    scratch = state + head * (C - 1) * K * V
    dS = load(dfinal_ptr, state, inside & (n < given), ACC)
    for c in tl.range(tl.cdiv(stop - first, C) - 1, -1, -1):
        L = tl.minimum(C, stop - first - c * C)
        S = load(checkpoints_ptr, state + (first // C + c) * H * K * V, inside, ACC)
        for s in tl.range(0, L, num_stages=STAGES):
            tl.store(scratch_ptr + scratch + s * K * V, S, mask=inside)
            place = place_at(c * C + s, first, stop, h, H, REVERSE)
            value = (place * V + j)[None, :]
            q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)
            S = factor * S + b * load(u_ptr, value, j < V, ACC) + k * load(v_ptr, value, j < V, ACC)
            dq = scale.to(ACC) * tl.sum(S * load(do_ptr, value, j < V, ACC), axis=1)
            store_if_wanted(dq_ptr, place * K + i, dq, i < K)
        tl.debug_barrier()
        for back in tl.range(0, L, num_stages=STAGES):
            s = L - 1 - back
            S = load(scratch_ptr, scratch + s * K * V, inside, ACC)
            place = place_at(c * C + s, first, stop, h, H, REVERSE)
            key, value = place * K + i, (place * V + j)[None, :]
            q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)
            u, du = load(u_ptr, value, j < V, ACC), load(du_ptr, value, j < V, ACC)
            dS += q * (scale.to(ACC) * load(do_ptr, value, j < V, ACC))
            store_if_wanted(dk_ptr, key, tl.sum(dS * load(v_ptr, value, j < V, ACC), axis=1), i < K)
            store_erasure(key_ptrs, gradient_ptrs, key, i < K, tl.sum(S * du, axis=1), tl.sum(dS * u, axis=1), RATE)
            dS *= factor
            store_if_wanted(dw_ptr, key, tl.sum(dS * S, axis=1), i < K)
            dS += a * du
        tl.debug_barrier()


# %% [markdown]
# ### Joining PyTorch
#
# The host can size the buffers without reading the bounds. If only the values or the initial state need a gradient,
# kernel 2 is enough. That is so in the first layer under *state tuning*, which trains only a model's initial states.


# %% tags=["ops"] module="recurrences.dplr.recurrent_backward"
BY_ROWS = Tuning(1024, 1, 3)


@operator
def dplr_recurrent(
    q: Tensor,
    k: Tensor,
    a: Tensor,
    b: Tensor,
    w: Tensor,
    v: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Recurrent,
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, v_first=False)
    return run_recurrent((q, k, a, b, w), v, states, cu_seqlens, options), states.final


@pool_operator
def dplr_in_pool(
    inputs: list[Tensor], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Recurrent
) -> Tensor:
    return run_recurrent(inputs[:5], inputs[5], pooled_states(pool, indices), cu_seqlens, options)


@operator
def dplr_recurrent_backward(
    q: Tensor,
    k: Tensor,
    a: Tensor,
    b: Tensor,
    w: Tensor,
    v: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Recurrent,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    (initial, given), (dfinal, dgiven) = states_or_none(initial, v), states_or_none(dfinal, v)
    dq, dk, da, db, dw, dv, dinitial = allocate_gradients([q, k, a, b, w, v, initial], wanted)
    if not is_traced(v):
        keys, v, do, bounds = all_contiguous((q, k, a, b, w)), v.contiguous(), do.contiguous(), contiguous(cu_seqlens)
        N, (B, T, H, K), V, wide = count_sequences(v, bounds), k.shape, v.shape[3], accumulator_dtype(v.dtype)
        du = torch.empty_like(v, dtype=wide) if any(wanted[:5]) else None
        grid, constants = by_columns(k, v, N, options)
        pointers = keys, do, dfinal, du, *unless_empty(dv, dinitial), bounds
        dplr_recurrent_bwd_columns_kernel[grid](*pointers, options.scale, dgiven, T, **constants)
        if du is not None:
            C, u = checkpoint_interval(B * T, N), torch.empty_like(du)
            checkpoints, scratch = u.new_empty(B * T // C + N, H, K, V), u.new_empty(N, H, C, K, V)
            dplr_recurrent_kernel[grid](
                keys, v, initial, None, None, u, checkpoints, bounds, 1.0, given, T, C, **constants
            )

            BK = min(next_power_of_2(K), BY_ROWS.elements // next_power_of_2(V))
            constants |= {"BK": BK, "BV": next_power_of_2(V), "STAGES": BY_ROWS.stages, "num_warps": BY_ROWS.warps}
            pointers = (
                keys,
                (v, u, do, du),
                dfinal,
                checkpoints,
                scratch,
                tuple(unless_empty(dq, dk, da, db, dw)),
                bounds,
            )
            dplr_recurrent_bwd_rows_kernel[(N * H * cdiv(K, BK),)](*pointers, options.scale, dgiven, T, C, **constants)
        clear_tail(bounds, dq, dk, da, db, dw, dv)
    return dq, dk, da, db, dw, dv, dinitial


RECURRENT_INPUTS = "q", "k", "a", "b", "w", "v", "initial"


@dplr_recurrent.backward(saving=[*RECURRENT_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def dplr_recurrent_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, do, dfinal, call.options.keep_final)
    inputs = call.values(*RECURRENT_INPUTS)
    arguments: Any = *inputs, call.cu_seqlens, *upstream, call.wants(*RECURRENT_INPUTS), call.options
    return dict(zip(RECURRENT_INPUTS, dplr_recurrent_backward(*arguments), strict=True))


def recur(
    keys: dict[str, Tensor], v: Tensor, states: Any, cu_seqlens: Tensor | None, *asked: Any, v_first: bool
) -> Any:
    initial, pool, indices = states
    options = checked_recurrent(keys, v, initial, cu_seqlens, Recurrent(*asked), v_first)
    if has_pool(pool, indices, initial):
        require_state_pool(pool, indices, keys["k"], v, cu_seqlens, v_first)
        return dplr_in_pool([*keys.values(), v], pool, indices, cu_seqlens, options._replace(v_first=v_first)), None

    def recurrence(*tensors: Any) -> Any:
        arguments: Any = *tensors, cu_seqlens, options
        return dplr_recurrent(*arguments)

    o, final = by_narrow_heads(recurrence, list(keys.values()), v, turned(initial, v_first))
    return o, returned_state(final, options.keep_final, v_first)


# %% [markdown]
# The three public functions have fla's names, arguments and defaults, with two exceptions. They take `state_v_first`
# and [a pool](../2_linear_attention/10_gla_operators.py#Where-the-states-are), as all our recurrent functions do.
# And every function that is named after RWKV-7 defaults to a scale of 1, so that a model can read its prompt with one,
# and go on with another. Values of more than 256 features are cut into narrower heads by
# [`by_narrow_heads`](../2_linear_attention/07_linear_attention_backward.py).


# %% tags=["api"] module="recurrences.dplr.recurrent_backward"
def fused_recurrent_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each token in turn, `S ← diag(exp gk) S + b (aᵀS) + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H, K]`, with K at most 256. So are `k`, `a`, `b` and `gk`, each in any floating dtype.
        v: `[B, T, H, V]`.
        gk: The natural logarithm of the decay factor, from 0 to −inf.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        reverse: Take each sequence from its last token to its first.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        state_v_first: Both states are `[N, H, V, K]`.
        state_pool: In place of `initial_state`, any number of states. Sequence n starts from row `state_indices[n]`,
            and overwrites it. The call then returns no state, and has no gradient.
        state_indices: `[N]` integers. A negative one marks padding, which gets zeros and touches no row.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    keys = {"q": q, "k": k, "a": a, "b": b, "gk": gk}
    states = initial_state, state_pool, state_indices
    return recur(keys, v, states, cu_seqlens, scale, False, reverse, output_final_state, v_first=state_v_first)


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_dplr_delta_rule(r, k, v, -kk, kk * a, w, ...)`, with a default scale of 1.

    `kk` should have length one in each head, and `a` is the rate. `w` is the logarithm of the decay factor.
    """
    keys = {"r": r, "k": k, "kk": kk, "a": a, "w": w}
    states = initial_state, state_pool, state_indices
    return recur(keys, v, states, cu_seqlens, scale, True, reverse, output_final_state, v_first=state_v_first)


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_dplr_delta_rule(r, k, v, a, b, w, ...)`, with a default scale of 1.

    By default it returns the final state. `w` is the logarithm of the decay factor.
    """
    keys = {"r": r, "k": k, "a": a, "b": b, "w": w}
    states = initial_state, state_pool, state_indices
    return recur(keys, v, states, cu_seqlens, scale, False, False, output_final_state, v_first=state_v_first)


# %% fold="The third function's reference" tags=["api"] module="recurrences.dplr.reference"
def fused_recurrent_rwkv7_ref(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_rwkv7` in plain PyTorch."""
    return fused_recurrent_dplr_delta_rule_ref(
        r, k, v, a, b, w, scale, initial_state, output_final_state, False, cu_seqlens, state_v_first=state_v_first
    )


# %% [markdown]
# ## Checks
#
# The cases have the last chapter's slow decays, a random initial state with $K \ne V$, and a random gradient for the
# final state. Each runs in both forms, with `RATE` and without.


# %% tags=["checks"] module="recurrences.dplr.recurrent_backward"
def as_dplr(r: Tensor, w: Tensor, kk: Tensor, a: Tensor, **others: Any) -> dict[str, Any]:
    return {"q": r, "a": -kk, "b": kk * a, "gk": w} | others


def assert_both_forms_match(inputs: dict[str, Any]) -> None:
    lab.assert_matches_reference(fused_mul_recurrent_rwkv7, fused_mul_recurrent_rwkv7_ref, **inputs)
    lab.assert_matches_reference(
        fused_recurrent_dplr_delta_rule, fused_recurrent_dplr_delta_rule_ref, **as_dplr(**inputs)
    )


@lab.check(
    lab.case(shape=(2, 21, 2, 20, 7), scale=0.3),
    lab.case(shape=(1, 3, 1, 64, 40), dtype=BF16),
    lab.case(shape=(1, 40, 1, 8, 12), lengths=[0, 16, 1, 23, 0], reverse=True),
    lab.case(shape=(1, 9, 2, 8, 8), dtype=FP16, initial_state=None, output_final_state=False),
    lab.full_size(shape=(2, 4096, 4, 64, 64), dtype=BF16),
    lab.full_size(shape=(1, 780, 40, 64, 64), lengths=range(40), dtype=BF16, reverse=True),
    *(lab.full_size(shape=(3, 130, 3, K, V)) for K, V in [(16, 16), (64, 64), (128, 128), (256, 256), (100, 201)]),
    *(
        lab.full_size(shape=(3, 70, H, K, K), dtype=BF16)
        for H, K in [(500, 16), (40, 64), (40, 128), (2, 256), (9, 256)]
    ),
)
def recurrence_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    assert_both_forms_match(rwkv7_inputs(shape, dtype, lengths) | changes)


@lab.check(lab.case(lengths=None), lab.case(lengths=[2, 0, 3]))
def recurrence_passes_gradcheck(lengths: list[int] | None) -> None:
    lab.assert_gradcheck(fused_mul_recurrent_rwkv7, **rwkv7_inputs((1, 5, 1, 3, 2), torch.float64, lengths))


@lab.check()
def recurrence_streams() -> None:
    streamed = in_pieces(fused_mul_recurrent_rwkv7, [5, 1, 0, 6], ["r", "w", "k", "v", "kk", "a"], "initial_state")
    lab.assert_matches_reference(streamed, fused_mul_recurrent_rwkv7_ref, **rwkv7_inputs((2, 12, 1, 8, 5)))


# %% [markdown]
# Strong decays get a check of their own. The comparison is relative, so at $w = -27$ it holds $dw$ to five digits even
# though $dw$ is about $10^{-12}$. The last case mixes all the strengths at random.


# %% tags=["checks"] module="recurrences.dplr.recurrent_backward"
@lab.check(*(lab.case(decays=each) for each in [(-5,), (-27,), (-math.inf,), (0, -0.01, -5, -27, -math.inf)]))
def recurrence_takes_any_decay(decays: tuple[float, ...]) -> None:
    inputs = with_decays(rwkv7_inputs((1, 64, 1, 8, 5)), decays, "w")
    lab.assert_matches_reference(fused_mul_recurrent_rwkv7, fused_mul_recurrent_rwkv7_ref, **inputs)


# %%
lab.run(recurrence_matches_reference, recurrence_passes_gradcheck, recurrence_streams, recurrence_takes_any_decay)

# %% [markdown]
# It is easy to forget that the final state has a gradient too. The outputs are then right, and so is training on whole
# sequences. But a long text that is fed in pieces would never learn to remember across a cut.


# %%
def drops_state_gradient(**arguments):
    o, S = fused_mul_recurrent_rwkv7_ref(**arguments)
    return o, S.detach() + 0 * S


with lab.rejected():
    lab.assert_matches_reference(drops_state_gradient, fused_mul_recurrent_rwkv7_ref, **rwkv7_inputs((1, 12, 1, 8, 5)))


# %% tags=["checks"] module="recurrences.dplr.recurrent_backward"
@lab.example(fused_mul_recurrent_rwkv7, fused_mul_recurrent_rwkv7_ref, stepwise=True)
def mul_recurrent_example(sample: lab.Sample) -> dict[str, Any]:
    H, (K, V) = sample.H, sample.choose((sample.D, sample.D // 4 + 1), (sample.D // 4 + 1, sample.D))
    ranges: dict[str, Any] = {"w": lambda x: -x.sigmoid() / 8, "kk": l2norm_ref, "a": torch.sigmoid}
    keys = {
        name: sample.adjusted(sample.tokens(H, K), ranges.get(name, torch.neg)) for name in ("r", "w", "k", "kk", "a")
    }
    flags = {name: sample.choose(False, True) for name in ("output_final_state", "reverse")}
    state = {"initial_state": sample.choose(None, sample.per_sequence(H, K, V)), "cu_seqlens": sample.cu_seqlens()}
    return keys | {"v": sample.tokens(H, V), "scale": sample.choose(None, 0.5)} | state | flags


@lab.example(fused_recurrent_dplr_delta_rule, fused_recurrent_dplr_delta_rule_ref, stepwise=True)
def dplr_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = mul_recurrent_example.arguments(sample)
    kk, alpha = arguments.pop("kk"), arguments.pop("a")
    erasure = {"a": sample.adjusted(kk, torch.neg), "b": sample.adjusted(alpha, kk.mul)}
    return {"q": arguments.pop("r"), "gk": arguments.pop("w")} | erasure | arguments


@lab.example(fused_recurrent_rwkv7, fused_recurrent_rwkv7_ref, stepwise=True)
def recurrent_rwkv7_example(sample: lab.Sample) -> dict[str, Any]:
    arguments, names = dplr_example.arguments(sample), {"q": "r", "gk": "w"}
    return {names.get(name, name): value for name, value in arguments.items() if name != "reverse"}


# %% [markdown]
# ## Performance
#
# The scratch keeps the memory small, but not the traffic to HBM: every state is still written once and read once. For
# 8 × 1,024 tokens, we predict:

# %%
scratch_bytes = 2 * 8 * 1024 * 64 * (64 * 64 * 4)
print(f"{scratch_bytes / lab.recorded('squared_relu_speed').machine.bytes_per_second * 1e3:.1f} ms for the scratch")

# %% [markdown]
# fla's recurrent kernels have no backward, so the only peer is autograd through the reference. The floor counts 20
# passes: seven forward, and seven reads and six writes backward.


# %% tags=["checks"] module="recurrences.dplr.recurrent_backward"
@lab.benchmark(
    "The recurrence, forward and backward, 8 × T × 64 × 64",
    sizes=[64, 256, 1024, 4096, 10240],
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 1027}},
)
def walk_backward_speed(T: int = 1024, packed: bool = False) -> lab.Workload:
    shape, lengths = ((1, 8 * T, 64, 64, 64), lab.mixed_lengths(8 * T)) if packed else ((8, T, 64, 64, 64), None)
    inputs = rwkv7_inputs(shape, BF16, lengths, slowest=1)
    inputs |= {"initial_state": None, "output_final_state": False}
    peers = {"eager": fused_mul_recurrent_rwkv7_ref} if T <= 1024 else {}
    operators = fused_mul_recurrent_rwkv7, fused_mul_recurrent_rwkv7_ref
    return lab.Workload(*operators, inputs, least_bytes=20 * inputs["v"].nbytes, backward=True, peers=peers)


# %%
lab.show(walk_backward_speed)

# %% [markdown]
# By our prediction, the scratch takes about two thirds of the time. The rest is the forward, and the backward's first
# two kernels. The time grows in proportion to the length, so the curve is flat. Autograd through the reference is
# dozens of times slower, and at the table's length takes eight times the memory. Its states grow with $T$, and our
# checkpoints only with $\sqrt{T}$.
#
# So this backward is exact and small, for any decay. But it takes about twenty times the floor, because it still
# touches every state. It suits short sequences, and serves as a yardstick for the chunked form, which comes
# [next](03_dplr_weights.py).
#
# ## Takeaways
#
# - The backward of a read is a write, and of a write a read. So a state's gradient is a recurrence too, run in reverse.
# - Never undo a decay. Keep $\sqrt{L}$ checkpoints and replay forwards.
# - If sums run both ways through a matrix, find what couples it, store that, and let each kernel sum one way.
#
# ## Exercises
#
# **1.** $dq_t = S_t\, do_t$ needs no $dS$, so all the chunks can be replayed at once. Write that kernel for one head.
# $k$, $b$, $w$ and $dq$ are `[T, K]`, and $u$, $v$ and $do$ are `[T, V]`. Checkpoint $c$ of `[chunks, K, V]` is the
# state before token $cC$, and the last chunk is short. The grid is `(chunks, K // BK)`. Why is $a$ not an input?


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="With u given, a row's update needs no other row. Which state does a token's q read?")
def dq_by_replay(kernel):
    (k, a, b, w), (v, do), dq = lab.randn(4, 11, 8) / 3, lab.randn(2, 11, 16), lab.unwritten(11, 8)
    S, w = [lab.randn(8, 16)], -w.abs()
    for t in range(11):
        S.append((w[t].exp().diag() + b[t].outer(a[t])) @ S[t] + k[t].outer(v[t]))
    u = (a[..., None] * torch.stack(S[:-1])).sum(1)
    kernel[(3, 2)]((k, b, w, u, v, do), torch.stack(S[::4]), dq, 11, K=8, V=16, C=4, BK=4)
    lab.assert_close(dq, (torch.stack(S[1:]) * do[:, None]).sum(2), name="dq")


# %% tags=["exercise"]
@jit
def my_replay(inputs, checkpoints_ptr, dq_ptr, T, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr):
    k_ptr, b_ptr, w_ptr, u_ptr, v_ptr, do_ptr = inputs
    # Load this program's BK rows of its checkpoint. For each token of the chunk, update them and store dq.


dq_by_replay.attempt(my_replay)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# $a$ serves only to read $u$. That is a sum over all the rows, which this program could not make.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def replay(inputs, checkpoints_ptr, dq_ptr, T, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, BK: tl.constexpr):
    k_ptr, b_ptr, w_ptr, u_ptr, v_ptr, do_ptr = inputs
    c, i, j = tl.program_id(0), tl.program_id(1) * BK + tl.arange(0, BK)[:, None], tl.arange(0, V)[None, :]
    S = tl.load(checkpoints_ptr + (c * K + i) * V + j)
    for t in range(c * C, tl.minimum(c * C + C, T)):
        key, value = t * K + i, t * V + j
        S *= tl.exp(tl.load(w_ptr + key))
        S += tl.load(b_ptr + key) * tl.load(u_ptr + value) + tl.load(k_ptr + key) * tl.load(v_ptr + value)
        tl.store(dq_ptr + key, tl.sum(S * tl.load(do_ptr + value), axis=1, keep_dims=True))


dq_by_replay.verify(replay)

# %% [markdown]
# ## Sources
#
# - Tianqi Chen, Bing Xu, Chiyuan Zhang and Carlos Guestrin,
#   [Training Deep Nets with Sublinear Memory Cost](https://arxiv.org/abs/1604.06174), train $n$ layers in memory that
#   grows as $\sqrt n$, for one more forward pass. We do the same with tokens.
# - RWKV-LM's [CUDA kernel](https://github.com/BlinkDL/RWKV-LM/blob/main/RWKV-v7/train_temp/cuda/wkv7_cuda_fp32.cu) also
#   keeps $u$ and checkpoints. Between checkpoints it divides by the decay, which suits RWKV-7's own, as those are never
#   below −0.61.
