# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The gradients of the queries, keys and gates
#
# **Needs:** [Back through the delta rule](06_delta_rule_backward.py).
#
# The two chains left $dv$, $e$, and each chunk's $S$ and $dS'$. Nothing that remains of the backward pass has to go in
# order, so this chapter's kernels take all the chunks at once.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import FP32
from fla_book.checks.recurrences.delta.backward import after_both_chains
from fla_book.checks.recurrences.delta.wy import chunk_matrices, delta_chunk
from fla_book.ops.recurrences.delta.backward import Kept
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import store_if_wanted
from fla_book.ops.common.reductions import diagonal
from fla_book.ops.common.numerics import as_operand, matmul
from fla_book.ops.recurrences.delta.factors import (
    BETA_K,
    F_K,
    F_Q,
    G_HIGH,
    G_LOW,
    FACTORS,
    RHO_K,
    RHO_Q,
    Z_K,
    Table,
    load_row,
    load_tau,
    one_token_late,
    open_table,
    pair_decays,
    store_row,
)
from fla_book.ops.recurrences.delta.gates import DeltaInputs, load_gates
from fla_book.ops.recurrences.delta.wy import (
    NORM_EPS,
    Delta,
    Prepared,
    delta_chunk_length,
    group_size,
    is_delta_tuned,
)
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary
from fla_book.ops.recurrences.tiles import Tiles, tile_side
from fla_book.ops.recurrences.windows import (
    Span,
    Window,
    open_window,
    own_span,
    read_tile,
    write_tile,
)
from fla_book.runtime import accumulator, cdiv, jit, next_power_of_2

# %% [markdown]
# ## The problem
#
# Here are [the formulas](06_delta_rule_backward.py#The-queries-and-keys) that are left, with $dW = do\, e^\top$, and
# $dA = -dv\, e^\top$ below the diagonal.
#
# $$
# \begin{aligned}
# Z &= \rho_q \odot E \odot dW \odot \beta_k^\top, \\
# Y &= \rho_k \odot E \odot dA \odot \beta_k^\top, \\[1ex]
# dq &= f_q \odot (do\, S^\top) + Z\, k, \\
# dk &= z_k \odot (e\, dS'^\top) - f_k \odot (dv\, S^\top) \\
# &\quad + Z^\top q + (Y + Y^\top)\, k .
# \end{aligned}
# $$
#
# The gates' gradients are sums of [shares](06_delta_rule_backward.py#The-gates): the *pairs* of $W$ and $A$, the
# *reads* of $f_q$ and $f_k$, and the *writes* of $z_k$. $dg$ adds up the shares that cross a token's step, and that of
# $\tau$ crosses every step. $d\beta$ adds up the token's write and its column of the pairs, and divides by $\beta$.
# With the norm, each row of $dq$ and $dk$ then loses its part along that row of $q$ or $k$.
#
# ## A first kernel
#
# For small heads, one program can do all that for a chunk of 16 tokens. We leave out the norm, so that $f_q$ and $f_k$
# are $f$, and $\beta_k$ is $\beta$. The three terms that multiply by a state get names, since their shares need them.
# `columns` is $E \odot \beta^\top$. We never make $W$ or $A$, since $dW \odot W$ is also $Z \odot q\, k^\top$, and
# $dA \odot A$ is $Y \odot k\, k^\top$.
#
# Row $r$ of `later` holds each column's sum of the pairs from row $r$ down. The columns before $r$ then cross step $r$,
# and so do the writes before $r$, and the reads from $r$ on.


# %%
@jit
def first_gradients_kernel(input_ptrs, kept_ptrs, gradient_ptrs, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, g_ptr, beta_ptr = input_ptrs
    do_ptr, dv_ptr, e_ptr, S_ptr, dS_ptr = kept_ptrs
    dq_ptr, dk_ptr, dg_ptr, dbeta_ptr = gradient_ptrs
    chunk, c, i, j = tl.program_id(0), tl.arange(0, 16), tl.arange(0, K), tl.arange(0, V)
    t, s, token = c[:, None], c[None, :], 16 * chunk + c
    keys, values, state = token[:, None] * K + i, token[:, None] * V + j, (chunk * K + i[:, None]) * V + j
    q, k, g, beta = tl.load(q_ptr + keys), tl.load(k_ptr + keys), tl.load(g_ptr + token), tl.load(beta_ptr + token)
    do, dv, e = tl.load(do_ptr + values), tl.load(dv_ptr + values), tl.load(e_ptr + values)
    S, dS = tl.load(S_ptr + state), tl.load(dS_ptr + state)
    G, whole = tl.cumsum(g, axis=0), tl.sum(g)
    f, z_k, tau = tl.exp(G)[:, None], (tl.exp(whole - G) * beta)[:, None], tl.exp(whole)
    columns = tl.exp(G[:, None] - G[None, :]) * beta[None, :]

    Z = tl.where(s <= t, columns * tl.dot(do, e.T, input_precision="ieee"), 0)
    Y = tl.where(s < t, -columns * tl.dot(dv, e.T, input_precision="ieee"), 0)
    pairs = Z * tl.dot(q, k.T, input_precision="ieee") + Y * tl.dot(k, k.T, input_precision="ieee")

    dq_read, dk_read = f * tl.dot(do, S.T, input_precision="ieee"), -f * tl.dot(dv, S.T, input_precision="ieee")
    dk_write = z_k * tl.dot(e, dS.T, input_precision="ieee")
    dk_pairs = tl.dot(Z.T, q, input_precision="ieee") + tl.dot(Y + Y.T, k, input_precision="ieee")
    tl.store(dq_ptr + keys, dq_read + tl.dot(Z, k, input_precision="ieee"))
    tl.store(dk_ptr + keys, dk_read + dk_write + dk_pairs)

    reads, writes = tl.sum(dq_read * q + dk_read * k, axis=1), tl.sum(dk_write * k, axis=1)
    later = tl.cumsum(pairs, axis=0, reverse=True)
    crossing = tl.sum(tl.where(s < t, later + writes[None, :], reads[None, :]), axis=1)
    tl.store(dg_ptr + token, crossing + tau * tl.sum(S * dS))
    tl.store(dbeta_ptr + token, (tl.sum(pairs, axis=0) + writes) / beta)


# %% [markdown]
# To test it, we give three chunks each a random $S$ and $dS'$. PyTorch stands in for the chains, and autograd goes back
# through `delta_chunk`.


# %%
def three_chunks(g, beta):
    """The inputs, what the chains would keep, and autograd's gradients of the inputs."""
    (q, k), (v, do, S, dS) = l2norm_ref(lab.randn(2, 3, 16, 16)), lab.randn(4, 3, 16, 32)
    _, back = torch.func.vjp(delta_chunk, S, q, k, v, g, beta)
    _, dq, dk, dv, dg, dbeta = back((do, dS))
    _, A = torch.vmap(chunk_matrices)(q, k, g, beta)
    e = torch.linalg.solve(torch.eye(16).to(A) + A, v - g.cumsum(1).exp() * (k @ S))
    return (q, k, g, beta), (do, dv.contiguous(), e.contiguous(), S, dS), (dq, dk, dg, dbeta)


inputs, kept, expected = three_chunks(-lab.randn(3, 16, 1).sigmoid() / 8, lab.randn(3, 16, 1).sigmoid())
gradients = tuple(lab.unwritten(*each.shape) for each in inputs)
first_gradients_kernel[(3,)](inputs, kept, gradients, K=16, V=32)
for ours, autograds in zip(gradients, expected, strict=True):
    lab.assert_close(ours.squeeze(), autograds.squeeze())

# %% [markdown]
# At full size the difficulty is room. With chunks of 64 and heads of 128, $dq$ and $dk$ alone would take half of a
# program's registers. So what follows the loads is cut at its blank lines into three kernels: for the pairs, for the
# queries and keys, and for the gates. Those take the values in blocks, add the norm and the groups, and never divide by
# $\beta$.

# %% tags=["figure"]
lab.draw_flow(
    "The pairs kernel makes Z and Y. Separate programs then make dq and dk. All leave shares for the gates' kernel",
    [
        [lab.Step("the pairs", 0, 12, 0, {5: "do, dv, e"})],
        [lab.Step("dq", 0, 4, 1, {2: "Z"}), lab.Step("dk", 4.4, 8.4, 1, {6: "Z, Y"})],
        [lab.Step("the gates: dg, dβ", 0, 12, 2, {1.5: "reads", 5: "reads, writes", 9.7: "pairs"})],
    ],
)

# %% [markdown]
# ## The kernels
#
# ### The pairs
#
# $dW$ and $dA$ sum over all the features of a value, so a program cannot take just some, as a chain did. As in the WY
# kernel, a program takes all the value heads of a group, and their gradients for the shared $q$ and $k$ add up in its
# registers. It reads the chains' results from `Kept`. `Partial` holds what one kernel leaves for the next: the group's
# sums of $Z$ and of $Y$, and a table of shares like that of the factors. $Z^\top$ is zero below its diagonal, and that
# is just where $Y$ is not, so one tile holds them both. Some of the table's rows still lack a factor, so that $d\beta$
# will need no division.
#
# | Row | Holds, for each token | Still lacks |
# |---|---|---|
# | `COLUMN_SUMS` | The shares of the pairs in which it writes | $\beta_k$ |
# | `CROSSING` | The shares of the pairs that cross its step | |
# | `Q_READS` | The share of $f_q$. The last token's also has that of $\tau$, since both cross every step. | |
# | `K_READS` | The share of $f_k$ | |
# | `WRITES` | The share of $z_k$ | $z_k$ |
#
# In these kernels, a sum of matmuls that begins at zero starts from `zeros_at_run_time`, to avoid
# [a fault in the compiler](#When-the-compiler-is-wrong).

# %% tags=["ops"] module="recurrences.delta.gradients"
COLUMN_SUMS, CROSSING, Q_READS, K_READS, WRITES, SHARES = (tl.constexpr(row) for row in range(6))


class Partial(NamedTuple):
    Zt_and_Y: Tensor
    shares: Tensor


@jit
def read_values(
    ptr: tl.tensor, chunk: Span, h: tl.tensor, column: tl.tensor, H: tl.constexpr, V: tl.constexpr, BV: tl.constexpr
) -> tl.tensor:
    """A tile of a contiguous `[B, T, H, V]` tensor."""
    return read_tile(open_window(ptr, H * V, chunk, h, V, BV), 0, column)


@jit
def zeros_at_run_time(T: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, COLUMNS], ACC) + 0 * T.to(ACC)  # see "When the compiler is wrong"


# %% [markdown]
# The pairs kernel deals with the $C \times C$ matrices, and fills `COLUMN_SUMS` and `CROSSING`. $d\beta$ needs the
# columns' sums, but [only a row's sum is cheap](../2_linear_attention/14_mamba2_backward.py#The-pairs). So we make all
# these matrices transposed. Rows are then writers, and columns are readers.
#
# The pairs that cross step $r$ take two sums. A matmul with a triangle of ones makes `written_before`, whose row $r$
# adds up the writers before $r$. We then add up that row's readers from $r$ on. When keys repeat, the crossing pairs,
# up to 32 × 32 of them, nearly cancel, and their rounding errors would swamp the sum. So a second matmul adds what the
# rounding left out.


# %% tags=["ops"] module="recurrences.delta.gradients"
@jit(do_not_specialize=["N", "T"])
def delta_rule_bwd_pairs_kernel(
    prepared: tl.tuple,
    kept: tl.tuple,
    partial: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = prepared.k.dtype.element_ty
    chunk, _, key_head = own_span(cu_seqlens, N, T, H // GROUP, C)
    if chunk.length == 0:
        return
    s, t, zeros = chunk.t[:, None], chunk.t[None, :], zeros_at_run_time(T, C, C, ACC)
    q = read_tile(open_window(prepared.q, prepared.q_stride, chunk, key_head, K, BK), 0, 0)
    k = read_tile(open_window(prepared.k, prepared.k_stride, chunk, key_head, K, BK), 0, 0)
    group_Zt, group_Yt = tl.zeros([C, C], ACC), tl.zeros([C, C], ACC)
    for member in tl.range(0, GROUP, num_stages=1, disable_licm=True):
        h = key_head * GROUP + member
        factors = open_table(prepared.factors, chunk, h, H, FACTORS)
        shares = open_table(partial.shares, chunk, h, H, SHARES)
        rho_q, rho_k, beta_k = load_row(factors, RHO_Q), load_row(factors, RHO_K), load_row(factors, BETA_K)
        dWt, dAt = zeros, zeros
        for column in tl.range(0, V, BV, num_stages=STAGES, disable_licm=True):
            e = read_values(kept.e, chunk, h, column, H, V, BV)
            dWt += matmul(e, read_values(kept.do, chunk, h, column, H, V, BV).T, DOT)
            dAt += matmul(e, read_values(kept.dv, chunk, h, column, H, V, BV).T, DOT)

        Et = pair_decays(factors, 1, GATED)
        Zt, Yt = Et * dWt * rho_q[None, :], tl.where(s < t, Et * dAt * -rho_k[None, :], 0)
        pairs = Zt * matmul(k, q.T, DOT) + Yt * matmul(k, k.T, DOT)
        store_row(shares, COLUMN_SUMS, tl.sum(pairs, axis=1))
        if GATED:
            before, written = (s > t).to(DOT), beta_k[:, None] * pairs
            written_before = matmul(before, written, DOT)
            if DOT.primitive_bitwidth == 16:
                written_before += matmul(before, written - as_operand(written, DOT), DOT)
            store_row(shares, CROSSING, tl.sum(tl.where(s <= t, written_before, 0), axis=1))
        group_Zt += beta_k[:, None] * Zt
        group_Yt += beta_k[:, None] * Yt
    write_tile(open_window(partial.Zt_and_Y, H // GROUP * C, chunk, key_head, C, C), 0, 0, group_Zt + group_Yt.T)


# %% [markdown]
# ### The queries and keys
#
# Three terms multiply by a state: $do\, S^\top$, $dv\, S^\top$ and $e\, dS'^\top$. `add_state_term` adds any of them
# to a gradient, going through the state in blocks. The term's share needs $(do\, S^\top)_t \cdot q_t$, but there are no
# registers to hold the term apart from the gradient. So we take the same number from the other side, as
# $do_t \cdot (q\, S)_t$, which needs only a block at a time. The share of $\tau$ is $\tau$ times the trace of
# $S^\top dS'$, which `states_overlap` makes. `open_head` gathers one value head's windows and tables, and
# `through_norm` takes a gradient back through the norm.


# %% tags=["ops"] module="recurrences.delta.gradients"
@jit
def open_state(
    ptr: tl.tensor, number: tl.tensor, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr
) -> Window:
    """A state was kept transposed, so it is like a span of V tokens with one head."""
    return open_window(ptr, K, Span(number * V, tl.full([], V, tl.int32), tl.arange(0, BV)), 0, K, BK)


class Head(NamedTuple):
    """Where to find all that belongs to one value head of a chunk."""

    do: Any
    dv: Any
    e: Any
    S: Any
    dS: Any
    factors: Any
    shares: Any


@jit
def open_head(
    prepared: tl.tuple,
    kept: tl.tuple,
    partial: tl.tuple,
    chunk: Span,
    n: tl.tensor,
    h: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> Head:
    number = boundary(chunk.first, n, h, H, chunk.t.shape[0])
    return Head(
        open_window(kept.do, H * V, chunk, h, V, BV),
        open_window(kept.dv, H * V, chunk, h, V, BV),
        open_window(kept.e, H * V, chunk, h, V, BV),
        open_state(kept.states, number, K, V, BK, BV),
        open_state(kept.dnext, number, K, V, BK, BV),
        open_table(prepared.factors, chunk, h, H, FACTORS),
        open_table(partial.shares, chunk, h, H, SHARES),
    )


@jit
def add_state_term(
    gradient: tl.tensor,
    own: tl.tensor,
    factor: tl.tensor,
    values: Window,
    state: Window,
    V: tl.constexpr,
    STAGES: tl.constexpr,
) -> Any:
    """`gradient + factor * (values @ S.T)`, and the dot product of each row of `values @ S.T` with that of `own`."""
    DOT: tl.constexpr = own.dtype
    dots = tl.zeros_like(factor)
    for column in tl.range(0, V, state.t.shape[0], num_stages=STAGES, disable_licm=True):
        block, St = read_tile(values, 0, column), read_tile(state, column, 0)
        dots += tl.sum(matmul(own, St.T, DOT) * block, axis=1)
        gradient += matmul(factor[:, None] * block, St, DOT)
    return gradient, dots


@jit
def states_overlap(S: Window, dS: Window, zeros: tl.tensor, V: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    """The sum of `S * dS`."""
    total = zeros
    for row in tl.range(0, V, S.t.shape[0], num_stages=2, disable_licm=True):
        total += matmul(read_tile(S, row, 0), read_tile(dS, row, 0).T, DOT)
    return tl.sum(diagonal(total))


@jit
def through_norm(gradient: tl.tensor, x: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    """Removes from each row its part along that row of x."""
    if EPS is not None:
        wide = x.to(gradient.dtype)
        gradient -= wide * (tl.sum(wide * gradient, axis=1) / (tl.sum(wide * wide, axis=1) + EPS))[:, None]
    return gradient


# %% [markdown]
# A program has no room for both $dq$ and $dk$, so even programs make one and odd programs the other. Both read the
# states. But neighbouring programs run at the same time, so the second read comes from the L2 cache.


# %% tags=["ops"] module="recurrences.delta.gradients"
@jit(do_not_specialize=["N", "T"])
def delta_rule_bwd_inputs_kernel(
    prepared: tl.tuple,
    kept: tl.tuple,
    partial: tl.tuple,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    EPS: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = prepared.k.dtype.element_ty
    chunk, n, part = own_span(cu_seqlens, N, T, 2 * H // GROUP, C)
    if chunk.length == 0:
        return
    key_head = part // 2
    queries = open_window(prepared.q, prepared.q_stride, chunk, key_head, K, BK)
    keys = open_window(prepared.k, prepared.k_stride, chunk, key_head, K, BK)
    both = read_values(partial.Zt_and_Y, chunk, key_head, 0, H // GROUP, C, C)
    row, column = chunk.t[:, None], chunk.t[None, :]
    if part % 2 == 0:
        q, Z = read_tile(queries, 0, 0), tl.where(row >= column, both.T, 0)
        dq = matmul(Z, read_tile(keys, 0, 0), DOT)
        for member in tl.range(0, GROUP, num_stages=1, disable_licm=True):
            head = open_head(prepared, kept, partial, chunk, n, key_head * GROUP + member, H, K, V, BK, BV)
            f_q = load_row(head.factors, F_Q)
            dq, reads = add_state_term(dq, q, f_q, head.do, head.S, V, STAGES)
            if GATED:
                overlap = states_overlap(head.S, head.dS, zeros_at_run_time(T, BV, BV, ACC), V, DOT)
                through = tl.where(chunk.t == chunk.length - 1, load_tau(head.factors) * overlap, 0)
                store_row(head.shares, Q_READS, f_q * reads + through)
        dq = through_norm(dq, read_tile(queries, 0, 0), EPS)
        write_tile(open_window(gradients.q, H // GROUP * K, chunk, key_head, K, BK), 0, 0, dq)
    else:
        k, Zt, Y = read_tile(keys, 0, 0), tl.where(row <= column, both, 0), tl.where(row > column, both, 0)
        dk = matmul(Zt, read_tile(queries, 0, 0), DOT) + matmul(Y + Y.T, k, DOT)
        for member in tl.range(0, GROUP, num_stages=1, disable_licm=True):
            head = open_head(prepared, kept, partial, chunk, n, key_head * GROUP + member, H, K, V, BK, BV)
            f_k, z_k = load_row(head.factors, F_K), load_row(head.factors, Z_K)
            dk, reads = add_state_term(dk, k, -f_k, head.dv, head.S, V, STAGES)
            if GATED:
                store_row(head.shares, K_READS, -f_k * reads)
            dk, writes = add_state_term(dk, k, z_k, head.e, head.dS, V, STAGES)
            store_row(head.shares, WRITES, writes)
        dk = through_norm(dk, read_tile(keys, 0, 0), EPS)
        write_tile(open_window(gradients.k, H // GROUP * K, chunk, key_head, K, BK), 0, 0, dk)


# %% [markdown]
# ### The gates
#
# A small kernel turns the shares into $dg$ and $d\beta$, and takes those back to the logits. With the missing factors,
# $d\beta$ is $\rho_k$ · (`COLUMN_SUMS` + $z$ · `WRITES`). A program takes several heads, so that its stores are wide.
# The writes that cross a step are those of earlier tokens, so it reads their row one token late.
#
# Since $g$ is proportional to the exponential of `A_log`, that parameter's gradient is the sum of $g\, dg$. The bias
# gets the sum of the logits' gradients. The kernel leaves each chunk's sums, and the host adds those up.


# %% tags=["ops"] module="recurrences.delta.gradients"
@jit(do_not_specialize=["N", "T"])
def delta_rule_bwd_gates_kernel(
    inputs: tl.tuple,
    factors_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    TOP: tl.constexpr,
    H: tl.constexpr,
    C: tl.constexpr,
    HEADS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (H + HEADS - 1) // HEADS
    span, _, part = own_span(cu_seqlens, N, T, PARTS, C)
    t, h = span.t[:, None], part * HEADS + tl.arange(0, HEADS)[None, :]
    chunk = Span(span.first, span.length, t)
    factors, shares = open_table(factors_ptr, chunk, h, H, FACTORS), open_table(shares_ptr, chunk, h, H, SHARES)
    at, live = (chunk.first + t) * H + h, factors.live
    gates = load_gates(inputs, chunk.first + t, h, live, H, TOP, ACC)

    last = Table(factors.corner, chunk.length, chunk.length - 1, (chunk.length > 0) & (h < H))
    log_z = (load_row(last, G_HIGH) - load_row(factors, G_HIGH)) + (load_row(last, G_LOW) - load_row(factors, G_LOW))
    dbeta_k = load_row(shares, COLUMN_SUMS) + tl.exp2(log_z) * load_row(shares, WRITES)
    store_if_wanted(gradients.beta, at, gates.beta_slope * load_row(factors, RHO_K) * dbeta_k, live)
    if inputs.g is not None:
        reads = load_row(shares, Q_READS) + load_row(shares, K_READS)
        writes = load_row(one_token_late(factors), Z_K) * load_row(one_token_late(shares), WRITES)
        dg = tl.cumsum(reads, axis=0, reverse=True) + tl.cumsum(writes, axis=0) + load_row(shares, CROSSING)
        dg = tl.where(live, dg, 0)
        store_if_wanted(gradients.g, at, gates.g_slope * dg, live)
        sums_at = tl.program_id(0).to(tl.int64) // PARTS * H + h
        store_if_wanted(gradients.A_log, sums_at, tl.sum(gates.g * dg, axis=0, keep_dims=True), h < H)
        store_if_wanted(gradients.dt_bias, sums_at, tl.sum(gates.g_slope * dg, axis=0, keep_dims=True), h < H)


# %% [markdown]
# ## Launching
#
# The three kernels run in turn. Keys of 256 need eight warps to hold a gradient, and `float16` has room for only two
# stages. `gradients` has a place for each gradient that is wanted, and always for $dq$ and $dk$, since the shares need
# most of their work anyway.


# %% tags=["ops"] module="recurrences.delta.gradients"
def inputs_tiles(k: Tensor, v: Tensor) -> Tiles:
    BK, C = tile_side(k.shape[3]), delta_chunk_length(k, v)
    if is_delta_tuned(k, v):
        return Tiles(C, BK, 64, stages=3 if v.dtype == torch.bfloat16 else 2, warps=4 if BK <= 128 else 8)
    return Tiles(C, BK, 16, stages=2 if BK * v.itemsize <= 512 else 1, warps=2)


def run_input_gradients(
    inputs: DeltaInputs, prepared: Prepared, kept: Kept, gradients: DeltaInputs, plan: Plan, options: Delta
) -> None:
    k, v, tiles = inputs.k, inputs.v, inputs_tiles(inputs.k, inputs.v)
    H, slots, where = v.shape[2], plan.slots(tiles.C), (plan.cu_seqlens, plan.N, plan.T)
    shares = prepared.factors.new_empty(*v.shape[:3], SHARES.value)
    partial = Partial(prepared.W.new_empty(*k.shape[:3], tiles.C), shares)
    constants = {"GATED": inputs.g is not None, "GROUP": group_size(k, v)} | tiles.constants(k, v)
    programs, eps = slots * k.shape[2], NORM_EPS if options.normalise else None
    delta_rule_bwd_pairs_kernel[(programs,)](prepared, kept, partial, *where, **constants)
    delta_rule_bwd_inputs_kernel[(2 * programs,)](prepared, kept, partial, gradients, *where, eps, **constants)

    totals = {name: total for name in ("A_log", "dt_bias") if (total := getattr(gradients, name)) is not None}
    sums = {name: shares.new_empty(slots, H) for name in totals}
    heads = min(next_power_of_2(H), 8)
    sizes = H, tiles.C, heads, accumulator(v.dtype)
    delta_rule_bwd_gates_kernel[(slots * cdiv(H, heads),)](
        inputs, prepared.factors, shares, gradients._replace(**sums), *where, options.beta_top, *sizes, num_warps=2
    )
    for name, total in totals.items():
        total.copy_(sums[name].sum(0))


# %% [markdown]
# ## Checks
#
# The [next chapter](08_gated_deltanet.py#Checks) checks every option and shape, through autograd. Here we go on from
# the last chapter's check, and launch the kernels by hand.


# %% tags=["checks"] module="recurrences.delta.gradients"
@lab.check()
def backward_kernels_match_reference() -> None:
    after = after_both_chains()
    found = {name: torch.empty_like(getattr(after.inputs, name)) for name in ("q", "k", "g", "beta")}
    gradients, plan = DeltaInputs(v=after.kept.dv, **found), Plan(after.inputs.v, None)
    run_input_gradients(after.inputs, after.prepared, after.kept, gradients, plan, after.options)
    for name, gradient in found.items():
        lab.assert_close(gradient.flatten(), after.exact[f"gradient of {name}"].flatten(), dtype=FP32, name=name)


# %%
lab.run(backward_kernels_match_reference)

# %% [markdown]
# The options must be the forward's. If we forget the norm here, $dq$ keeps its part along $q$.

# %%
after = after_both_chains()
gradients = DeltaInputs(*(torch.empty_like(each) for each in after.inputs[:5]))
forgetful = after.options._replace(normalise=False)
run_input_gradients(after.inputs, after.prepared, after.kept, gradients, Plan(after.inputs.v, None), forgetful)
with lab.rejected():
    lab.assert_close(gradients.q, after.exact["gradient of q"], dtype=FP32)

# %% [markdown]
# ### When the compiler is wrong
#
# Everything so far can be checked on a CPU, but that tests our code and not the compiler's work. The compiler's last
# stage is an *assembler*, and the one that comes with Triton 3.6 sometimes mistranslates `wgmma`, silently. Some of
# fla's gated backward passes therefore refuse to run there. It can affect us too: one way of writing our inverse is
# right on Triton 3.9, and 12% wrong on 3.6.
#
# One of the faults is easy to describe. If matmuls are added to a tile that starts as a constant, the assembler may go
# on using the constant after the tile has changed. So `invert_by_masks` and the sums in this chapter start from a float
# multiplied by zero. A compiler cannot take that for a constant, since it might be NaN, or a negative zero.
#
# For the rest we have two defences. Only the few tuned shapes use `wgmma` at all, since it needs four warps. And on a
# GPU, the next chapter's full-size cases compare every gradient with the float64 recurrence for each of those shapes,
# in each type for which it is tuned, with and without a gate. Run them again if you change a tile.
#
# [The next chapter](08_gated_deltanet.py#Performance) also times the whole backward pass.
#
# ## Takeaways
#
# - When a program has no room for two results, give each its own. Neighbours share their loads through the L2 cache.
# - Two triangles fit in one tile.
# - A kernel that is right in the interpreter can be wrong on the GPU. Check each launch configuration there.
#
# ## Exercises
#
# **1.** The first kernel finds $d\beta$ by dividing shares by $\beta$. Why do the others go to some trouble not to?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A padding token often has $\beta = 0$. The shares of all that it writes are then zero, and its gradient would be
# $0 / 0$.
#
# </details>
#
# **2.** Write a kernel for $d\beta$ alone, with no decay and no norm, that is right where $\beta = 0$. It is not even
# given $\beta$. The tensors are laid out as for the first kernel, and each chunk gets a program.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Column s of the pairs and the write of token s each hold that token's rate once. Leave it out.")
def rates_gradient(kernel):
    beta, dbeta = lab.randn(3, 16, 1).sigmoid(), lab.unwritten(3, 16)
    beta[:, 2::5] = 0
    (q, k, _, _), (do, dv, e, _, dS), expected = three_chunks(0 * beta, beta)
    kernel[(3,)](q, k, do, dv, e, dS, dbeta, K=16, V=32)
    lab.assert_close(dbeta, expected[3].squeeze(), name="dbeta")


# %% tags=["exercise"]
@jit
def my_rates_kernel(q_ptr, k_ptr, do_ptr, dv_ptr, e_ptr, dS_ptr, dbeta_ptr, K: tl.constexpr, V: tl.constexpr):
    chunk, c, i, j = tl.program_id(0), tl.arange(0, 16), tl.arange(0, K), tl.arange(0, V)
    token = 16 * chunk + c
    values, state = token[:, None] * V + j, (chunk * K + i[:, None]) * V + j
    k, e, dS = tl.load(k_ptr + token[:, None] * K + i), tl.load(e_ptr + values), tl.load(dS_ptr + state)
    dbeta = tl.sum(tl.dot(e, dS.T, input_precision="ieee") * k, axis=1)
    # That is the part from the writes. Load q, do and dv, and add the part from the pairs.
    tl.store(dbeta_ptr + token, dbeta)


rates_gradient.attempt(my_rates_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Make $Z$ and $Y$ without their factor $\beta$. The shares then lack it too, and there is nothing to divide by.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def rates_gradient_kernel(q_ptr, k_ptr, do_ptr, dv_ptr, e_ptr, dS_ptr, dbeta_ptr, K: tl.constexpr, V: tl.constexpr):
    chunk, c, i, j = tl.program_id(0), tl.arange(0, 16), tl.arange(0, K), tl.arange(0, V)
    t, s, token = c[:, None], c[None, :], 16 * chunk + c
    keys, values, state = token[:, None] * K + i, token[:, None] * V + j, (chunk * K + i[:, None]) * V + j
    q, k, e, dS = tl.load(q_ptr + keys), tl.load(k_ptr + keys), tl.load(e_ptr + values), tl.load(dS_ptr + state)
    Z = tl.where(s <= t, tl.dot(tl.load(do_ptr + values), e.T, input_precision="ieee"), 0)
    Y = tl.where(s < t, -tl.dot(tl.load(dv_ptr + values), e.T, input_precision="ieee"), 0)
    pairs = Z * tl.dot(q, k.T, input_precision="ieee") + Y * tl.dot(k, k.T, input_precision="ieee")
    writes = tl.sum(tl.dot(e, dS.T, input_precision="ieee") * k, axis=1)
    tl.store(dbeta_ptr + token, tl.sum(pairs, axis=0) + writes)


rates_gradient.verify(rates_gradient_kernel)

# %% [markdown]
# ## Sources
#
# - The rule and its gates are from [Gated Delta Networks](https://arxiv.org/abs/2412.06464), by Songlin Yang, Jan Kautz
#   and Ali Hatamizadeh.
# - Reports of the compiler's faults: [in Triton](https://github.com/triton-lang/triton/issues/11366) and
#   [in fla](https://github.com/fla-org/flash-linear-attention/issues/984). A
#   [later one](https://github.com/fla-org/flash-linear-attention/pull/1262) traces two of them to the assembler,
#   `ptxas`.
