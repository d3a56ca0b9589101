# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The delta rule, by chunks
#
# **Needs:** [The delta rule and its WY representation](01_wy_representation.py). Only the shipped code, from "The WY
# kernel" on, also needs [The UT transform](02_ut_transform.py) and
# [Windows](../2_linear_attention/11_windows.py).
#
# We have [a first kernel](01_wy_representation.py#A-first-kernel) for the gated delta rule. The forward pass that ships
# is that kernel with five changes. This chapter makes the first three.
#
# 1. **Two kernels.** All that does not involve the state moves to a kernel that takes every chunk at once.
# 2. **Factors.** The norm of $q$ and $k$, and the rate, are applied after the matmuls, which can then take 16 bits.
# 3. **[A faster inverse](02_ut_transform.py#A-cheaper-inverse)**, made of matmuls, for chunks of 64.
# 4. **[A way out](04_conditioning.py)** for the rare chunk in which 16 bits are too few.
# 5. **[A transposed chain](05_delta_chain.py)**, which waits less between its matmuls.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.recurrences.linear.forward import by_chunks, factors, linear_chunk
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import count_sequences, count_slots, each_sequence, with_zero_tail
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.decay import clamp_decay, softplus, sums_in_base_two
from fla_book.ops.recurrences.states import starting_state, turned
from fla_book.ops.recurrences.tiles import chunk_length, is_tuned, tile_side
from fla_book.ops.recurrences.triangular.inverse import invert, invert_by_blocks
from fla_book.ops.recurrences.windows import (
    Span,
    open_window,
    own_span,
    read_tile,
    token_stride,
    with_windows,
    write_tile,
)
from fla_book.runtime import (
    accumulator,
    accumulator_dtype,
    all_contiguous,
    architecture,
    contiguous,
    jit,
    next_power_of_2,
)

# %% [markdown]
# ## The whole chunk
#
# In the first kernel's loop, $W$, $A$ and $X$ came from the inputs alone, and only $u$, $o$ and $S'$ needed the state.
# But the state waited for all six. So we cut the loop in two. The *WY kernel* makes the intra-chunk matrices, with a
# program for each chunk. Only the *chain* takes the chunks in order.

# %% tags=["figure"]
lab.draw_flow(
    "The WY kernel makes X, W and the factors for all chunks at once. The chain uses them, one chunk after another",
    [
        [lab.Step("the inputs", 0, 12)],
        [lab.Step("the WY kernel: all chunks at once", 0, 8, 0, {1.5: "q, k", 5: "g, β"})],
        [lab.Step("the chain: S goes from chunk to chunk", 0, 12, 1, {1.5: "X, W", 5: "factors", 9.5: "q, k, v"})],
        [lab.Step("the results", 0, 12, inputs={1.5: "o", 5: "the last S"})],
    ],
)

# %% [markdown]
# We will want a chunk in PyTorch too. Once it has $u$, the rest is linear attention's `linear_chunk`.


# %% tags=["checks"] module="recurrences.delta.wy"
def delta_chunk(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    f, E, _, _ = factors(g)
    A, y = (beta * E * (k @ k.mT)).tril(-1), beta * (v - f * (k @ S))
    u = torch.linalg.solve_triangular(A, y, upper=False, unitriangular=True)  # this puts ones on the diagonal
    return linear_chunk(S, q, k, u, g)


def delta_by_matrices(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor | None = None) -> Tensor:
    return by_chunks(delta_chunk, q, k, v, g, beta)


# %% [markdown]
# ## Reference
#
# The reference takes single steps, as before, but for a batch of sequences and heads.


# %% tags=["ops"] module="recurrences.delta.reference"
def delta_steps(v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    tokens = zip(*(each.unbind(1) for each in (q, k, v, g, beta)), strict=True)
    outputs = []
    for q_t, k_t, v_t, g_t, beta_t in tokens:
        factor = g_t[..., None].exp()
        held = factor * (k_t[..., None] * S).sum(-2)
        u = beta_t[..., None] * (v_t - held)
        S = factor[..., None] * S + k_t[..., None] * u[..., None, :]
        outputs.append((q_t[..., None] * S).sum(-2))
    return torch.stack(outputs, dim=1) if outputs else v, S


# %% [markdown]
# Models ask for more.
#
# - **The norm.** They want $q$ and $k$ [brought to length one](../1_triton/07_l2_norm.py) as a part of the call.
# - **Groups.** Neighbouring value heads may [share one $q$ and $k$](../2_linear_attention/03_states.py#Reference). Each
#   still has its own $g$, $\beta$ and state, so $H$ counts the value heads.
# - **The gates.** A projection gives any real number, or *logit*, where the rule needs $g \le 0$ and a $\beta$ from 0
#   to 1. So the decay is $-e^{\text{A\_log}} \operatorname{softplus}(\text{logit} + \text{dt\_bias})$, with two
#   parameters for each head, where the softplus is $\log(1 + e^x)$. And $\beta$ is the sigmoid of its logit. Some
#   models double that, so that a token can reverse what its key holds. The step then has a negative eigenvalue.
# - **A transposed state**, $V \times K$, since some caches keep it that way.
#
# [`each_sequence`](../2_linear_attention/03_states.py) runs the steps on each
# [packed sequence](../1_triton/02_packed_sequences.py), from its own state.


# %% tags=["api"] module="recurrences.delta.reference"
def chunk_gated_delta_rule_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Any,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Any = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` in plain PyTorch, one token at a time."""
    S = starting_state(k, v, turned(initial_state, state_v_first), cu_seqlens)
    g = torch.zeros_like(beta) if g is None else g
    q, k, g, beta = (with_zero_tail(each, cu_seqlens).to(S.dtype) for each in (q, k, g, beta))
    q, k = (each.repeat_interleave(v.shape[2] // max(k.shape[2], 1), dim=2) for each in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = l2norm_ref(q), l2norm_ref(k)
    if use_gate_in_kernel:
        logit = g if dt_bias is None else g + dt_bias.to(S.dtype)
        g = A_log.to(S.dtype).exp() * torch.nn.functional.logsigmoid(-logit)  # which is −softplus(logit)
    if use_beta_sigmoid_in_kernel:
        beta = (2 if allow_neg_eigval else 1) * beta.sigmoid()
    o, S = each_sequence(delta_steps, [v.to(S.dtype), q, k, g, beta], S, cu_seqlens)
    return (default_scale(scale, k.shape[3]) * o).to(v.dtype), turned(S, state_v_first) if output_final_state else None


def chunk_delta_rule_ref(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`chunk_delta_rule` in plain PyTorch, one token at a time."""
    return chunk_gated_delta_rule_ref(q, k, v, None, beta, *args, **kwargs)


# %%
q, k, v = l2norm_ref(lab.randn(3, 2, 150, 3, 4, dtype=torch.float64))
beta, rate_of_fading = lab.randn(2, 2, 150, 3, dtype=torch.float64).sigmoid()
g = -rate_of_fading / 8
lab.assert_close(delta_by_matrices(q, k, v, beta, g), chunk_gated_delta_rule_ref(q, k, v, g, beta)[0])

# %% [markdown]
# ## The norm is a factor
#
# We could normalise $q$ and $k$ in a pass of their own. But that would round the unit keys to `bfloat16`, after which
# their length is only nearly one. With $\beta$ near 2 the rule is at the edge of stability, and a key that is a little
# too long pushes it over.
#
# So we leave $q$ and $k$ as they are. The norm multiplies each row by a number, $\rho_k = 1 / \lVert k \rVert$, and a
# row's factor can be applied after a matmul, in `float32`, just as $f$ is. The query's factor $\rho_q$ includes the
# scale. With no norm, $\rho_k$ is 1 and $\rho_q$ is the scale alone.
#
# We treat $\beta$ in the same way. Write $u = \beta \odot e$, where $e$ is a token's *error*: its value, less what the
# state held under its key. (This $e$ is a matrix with a row for each token, and not the $e$ of $e^g$.) Put that into
# row $t$ of the system, $u_t = y_t - \sum_s A_{ts}\, u_s$, and $\beta_t$ cancels:
#
# $$
# e_t = v_t - f_t\, S^\top k_t - \sum_{s < t} E_{ts}\, (k_t \cdot k_s)\, \beta_s\, e_s .
# $$
#
# So $\beta$ has moved from the reader to the writer. Now put $\rho_k\, k$ for each $k$. Wherever a token writes, it
# brings the factor $\beta_k = \beta\, \rho_k$, which scales a *column* of $W$ and of $A$. Wherever it reads, it brings
# $\rho_q$ or $\rho_k$, which scales a row. From here on, $W$, $A$ and $X$ mean these matrices:
#
# $$
# \begin{aligned}
# W &= \rho_q \odot E \odot q\, k^\top \odot \beta_k^\top, \\
# A &= \rho_k \odot E \odot k\, k^\top \odot \beta_k^\top, \\
# X &= (I + A)^{-1}, \\[1ex]
# e &= X\, (v - f_k \odot (k\, S)), \\
# o &= f_q \odot (q\, S) + W e, \\
# S' &= \tau\, S + k^\top (z_k \odot e) .
# \end{aligned}
# $$
#
# The last three lines need just three numbers for each token: $f_k = f\, \rho_k$, $f_q = f\, \rho_q$ and
# $z_k = z\, \beta_k$. They are the same lines with or without a norm or a gate.


# %% tags=["checks"] module="recurrences.delta.wy"
def chunk_matrices(q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """W and A for one chunk and head, with the norm, and a scale of 1."""
    rho_q, rho_k = (1 / x.norm(dim=1, keepdim=True) for x in (q, k))
    columns = factors(g)[1] * (beta * rho_k).T
    return rho_q * columns * (q @ k.T), (rho_k * columns * (k @ k.T)).tril(-1)


# %%
q, k, v, S = lab.randn(4, 5, 5, dtype=torch.float64)
beta, g = beta[0, :5, :1], g[0, :5, :1]
(W, A), (f, _, z, tau) = chunk_matrices(q, k, g, beta), factors(g)
rho_q, rho_k = 1 / q.norm(dim=1, keepdim=True), 1 / k.norm(dim=1, keepdim=True)
e = torch.linalg.solve(torch.eye(5).to(A) + A, v - f * rho_k * (k @ S))
o, S_next = delta_chunk(S, rho_q * q, rho_k * k, v, g, beta)
lab.assert_close(f * rho_q * (q @ S) + W @ e, o)
lab.assert_close(tau * S + k.T @ (z * beta * rho_k * e), S_next)

# %% [markdown]
# ## The cost
#
# The cut costs some traffic. With $C = 64$ and heads of 128, $X$ and $W$ together are the size of one $q$. The WY
# kernel reads $q$ and $k$ and writes $X$ and $W$: three passes. The chain reads those four and $v$, and writes $o$:
# five passes. For 8 × 4,096 tokens and 16 heads:

# %%
machine, places, size = lab.recorded("squared_relu_speed").machine, 8 * 4096 * 16, 128
one_pass = places * size * 2 / machine.bytes_per_second * 1e3
print(f"The floor: {4 * one_pass:.2f} ms. Our eight passes: {8 * one_pass:.2f} ms.")

# %% [markdown]
# ## The WY kernel
#
# ### The gates
#
# One function reads $g$ and $\beta$, and applies whichever gates were asked for. `TOP` is the sigmoid's multiple, or 0
# for no sigmoid. We take [Mamba-2's softplus](../2_linear_attention/13_mamba2_chain.py#The-step-sizes), which is
# accurate at both ends.


# %% tags=["ops"] module="recurrences.delta.gates"
class DeltaInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None


class Gates(NamedTuple):
    g: Any
    beta: Any
    g_slope: Any  # the derivatives by the logits, for the backward pass
    beta_slope: Any


@jit
def load_gates(
    inputs: tl.tuple,
    token: tl.tensor,
    h: tl.tensor,
    live: tl.tensor,
    H: tl.constexpr,
    TOP: tl.constexpr,
    ACC: tl.constexpr,
) -> Gates:
    """Where `live` is false, both gates are zero."""
    beta = load(inputs.beta, token * H + h, live, ACC)
    g, g_slope, beta_slope = tl.zeros_like(beta), tl.full([], 1, ACC), tl.full([], 1, ACC)
    if inputs.g is not None:
        g = load(inputs.g, token * H + h, live, ACC)
    if inputs.dt_bias is not None:
        g += load(inputs.dt_bias, h, h < H, ACC)
    if inputs.A_log is not None:
        rate = tl.exp(load(inputs.A_log, h, h < H, ACC))
        g, g_slope = tl.where(live, -rate * softplus(g), 0), -rate * tl.sigmoid(g)
    if TOP:
        beta, beta_slope = tl.where(live, TOP * tl.sigmoid(beta), 0), TOP * tl.sigmoid(beta) * tl.sigmoid(-beta)
    return Gates(clamp_decay(g), beta, g_slope, beta_slope)


# %% [markdown]
# ### A table of factors
#
# [As for Mamba-2](../2_linear_attention/13_mamba2_chain.py#The-factors), we work out every factor once, and leave them
# in a table for the other kernels. A table has a row for each kind of factor and a column for each of the chunk's
# tokens, so that a row is contiguous. The tables of all the chunks and heads fill a `[B, T, H, rows]` tensor. That
# shape only reserves the room: within a chunk, the order is head, row, token.


# %% tags=["ops"] module="recurrences.delta.factors"
class Table(NamedTuple):
    corner: Any
    length: Any
    t: Any
    live: Any


@jit
def open_table(ptr: tl.tensor, chunk: Span, h: tl.tensor, H: tl.constexpr, ROWS: tl.constexpr) -> Table:
    """h is one head, or a row of them if the chunk's t is a column."""
    corner = ptr + (chunk.first * H + h * chunk.length) * ROWS
    return Table(corner, chunk.length, chunk.t, (chunk.t < chunk.length) & (h < H))


@jit
def load_row(table: Table, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(table.corner + ROW * table.length + table.t, mask=table.live, other=0)


@jit
def store_row(table: Table, ROW: tl.constexpr, row: tl.tensor) -> None:
    tl.store(table.corner + ROW * table.length + table.t, row, mask=table.live)


# %% [markdown]
# The chain multiplies by the first three rows. Most of the others give $W$ and $A$, and serve the backward pass.
# `RATE`, which is $\beta$ times the squared length of the key, and `GAIN` are for
# [the next chapter](04_conditioning.py). `FACTORS` counts the rows. As in linear attention, the running sum $G$ is made
# in `float64` and kept in a high and a low part, so that $E$ stays accurate after a strong decay. We keep it in units
# of $\ln 2$, since the GPU's own exponential is $2^x$. Its last entry gives $\tau$.

# %% tags=["ops"] module="recurrences.delta.factors"
F_K, F_Q, Z_K, G_HIGH, G_LOW, BETA_K, RHO_K, RHO_Q, RATE, GAIN, FACTORS = (tl.constexpr(row) for row in range(11))


@jit
def store_factors(table: Table, gates: Gates, rho_q: tl.tensor, rho_k: tl.tensor) -> None:
    """Each argument has a row for each token, and a column for each head or one for all."""
    ACC: tl.constexpr = gates.g.dtype
    G, after = sums_in_base_two(gates.g)
    high, z = G.to(ACC), tl.exp2(after.to(ACC))
    store_row(table, F_K, tl.exp2(high) * rho_k)
    store_row(table, F_Q, tl.exp2(high) * rho_q)
    store_row(table, Z_K, z * gates.beta * rho_k)
    store_row(table, G_HIGH, high)
    store_row(table, G_LOW, (G - high).to(ACC))
    store_row(table, BETA_K, gates.beta * rho_k)
    store_row(table, RHO_K, rho_k)
    store_row(table, RHO_Q, rho_q)
    store_row(table, GAIN, z)  # overwritten later. With only one use of z, Triton 3.6 fails to compile the cumsum.


@jit
def load_tau(table: Table) -> tl.tensor:
    return tl.exp2(tl.load(table.corner + G_HIGH * table.length + (table.length - 1)))


@jit
def pair_decays(table: Table, READERS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """E, with its readers along the axis `READERS`, and its writers along the other."""
    high, low = load_row(table, G_HIGH), load_row(table, G_LOW)
    t, s = tl.expand_dims(table.t, 1 - READERS), tl.expand_dims(table.t, READERS)
    between = tl.expand_dims(high, 1 - READERS) - tl.expand_dims(high, READERS)
    between += tl.expand_dims(low, 1 - READERS) - tl.expand_dims(low, READERS)
    return tl.where((s <= t) & (t < table.length), tl.exp2(between) if GATED else 1, 0).to(high.dtype)


# %% [markdown]
# ### Rounding the inverse
#
# We store $X$ in the inputs' dtype. Rounding errors usually average out, but here they may not. When a token repeats,
# its keys are identical, and $X$ has the same number all along each diagonal. So it has the same *error* all along, and
# $S'$ adds up 64 copies of each. In `bfloat16`, with a $\beta$ of 1.5, that can put the output off by several percent.
#
# The cure is to round each row differently, which is called *dithering*. `bfloat16` is the upper half of a `float32`.
# To round to the nearest, we would add half of $2^{16}$ to the bits, and clear the lower half. Instead we add a number
# below $2^{16}$ that depends on the row. For row $t$ it is $40503\, t$, wrapped around at $2^{16}$. The constant is
# $2^{16}$ divided by the golden ratio, which spreads those numbers very evenly. So a diagonal is rounded up in just the
# right fraction of its rows, and its sum stays right. Text that repeats makes whole chunks alike too, so we add the
# chunk's number to $t$. Each entry is then rounded up in the right fraction of the chunks.


# %% tags=["ops"] module="common.numerics"
@jit
def dither_to_bfloat16(X: tl.tensor, count: tl.tensor) -> tl.tensor:
    offsets = ((tl.arange(0, X.shape[0])[:, None] + tl.cast(count, tl.int32)) * 40503) & 0xFFFF
    rounded = ((X.to(tl.int32, bitcast=True) + offsets) & -0x10000).to(tl.float32, bitcast=True)
    return tl.where(X == X, rounded, X)  # the bits of a NaN could wrap around to zero


@jit
def round_inverse(X: tl.tensor, count: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`count` is the number of chunks before this one."""
    return (dither_to_bfloat16(X, count) if DOT == tl.bfloat16 else X).to(DOT)


# %% [markdown]
# ### The kernel
#
# This is the top half of the first kernel's loop. `own_span` [finds](../1_triton/03_finding_chunks.py) its chunk.
#
# A program takes one chunk of one head of the *keys*. So the value heads of a group share the loads, $q\, k^\top$,
# $k\, k^\top$ and the lengths, whose squares lie along the diagonals of $q\, q^\top$ and $k\, k^\top$. It first writes
# the tables of the whole group. After a barrier, it takes the heads in turn. The gates come as a tile with a column for
# each head. Its width, `HEADS`, is the group's size rounded up to a power of two. A spare column gets the head number
# $H$, which every mask leaves out. `EPS` is `None` if there is no norm.
#
# The loop has no registers to spare. So [as in GLA](../2_linear_attention/08_gla.py#All-that-needs-no-state),
# `disable_licm` stops the compiler from *hoisting* its masks and addresses out, and holding them in registers.


# %% tags=["ops"] module="common.reductions"
@jit
def diagonal(tile: tl.tensor) -> tl.tensor:
    t = tl.arange(0, tile.shape[0])
    return tl.sum(tl.where(t[:, None] == t[None, :], tile, 0), axis=1)


# %% tags=["ops"] module="recurrences.delta.wy"
class Prepared(NamedTuple):
    """All that the chain reads."""

    q: Tensor
    k: Tensor
    v: Tensor
    X: Tensor
    W: Tensor
    factors: Tensor
    q_stride: int
    k_stride: int
    v_stride: int


NORM_EPS = 1e-6


@jit(do_not_specialize=["N", "T"])
def delta_rule_wy_kernel(
    inputs: tl.tuple,
    prepared: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.k.dtype.element_ty
    chunk, n, key_head = own_span(cu_seqlens, N, T, H // GROUP, C)
    if chunk.length == 0:
        return
    t, s, member = chunk.t[:, None], chunk.t[None, :], tl.arange(0, HEADS)[None, :]
    heads = tl.where(member < GROUP, key_head * GROUP + member, H)
    tables = open_table(prepared.factors, Span(chunk.first, chunk.length, t), heads, H, FACTORS)
    gates = load_gates(inputs, chunk.first + t, heads, tables.live, H, TOP, ACC)
    q = read_tile(open_window(inputs.q, prepared.q_stride, chunk, key_head, K, BK), 0, 0)
    k = read_tile(open_window(inputs.k, prepared.k_stride, chunk, key_head, K, BK), 0, 0)

    kk = matmul(k, k.T, DOT)
    rho_q, rho_k = tl.full([C, 1], 1, ACC) * scale.to(ACC), tl.full([C, 1], 1, ACC)
    squared_lengths = diagonal(kk)[:, None]
    if EPS is not None:
        rho_q /= tl.sqrt(diagonal(matmul(q, q.T, DOT)) + EPS)[:, None]
        rho_k /= tl.sqrt(squared_lengths + EPS)
    store_factors(tables, gates, rho_q, rho_k)
    store_row(tables, RATE, gates.beta * squared_lengths if EPS is None else gates.beta)
    qk, kk = rho_q * matmul(q, k.T, DOT), rho_k * kk
    count = (chunk.first - sequence_bounds(cu_seqlens, n, T)[0]) // C
    tl.debug_barrier()

    for index in tl.range(0, GROUP, num_stages=1, disable_licm=True):
        h = key_head * GROUP + index
        table = open_table(prepared.factors, chunk, h, H, FACTORS)
        columns = pair_decays(table, 0, inputs.g is not None) * load_row(table, BETA_K)[None, :]
        write_tile(open_window(prepared.W, H * C, chunk, h, C, C), 0, 0, columns * qk)
        A = tl.where(t > s, columns * kk, 0)
        X = invert_by_blocks(A) if C == 64 else invert(A, DOT)
        write_tile(open_window(prepared.X, H * C, chunk, h, C, C), 0, 0, round_inverse(X, count, DOT))
        store_row(table, GAIN, tl.sum(X * X) / C)


# %% [markdown]
# ### Launching
#
# The shapes that we tuned are those of linear attention, and the heads of 96 and 192 that OLMo's hybrid has. A tile's
# sides are powers of two, so keys of 96 take a tile of 128, with zeros in the rest.


# %% tags=["ops"] module="recurrences.delta.wy"
def is_delta_tuned(k: Tensor, v: Tensor) -> bool:
    if is_tuned(k, v):
        return True
    has_odd_heads = (k.shape[3], v.shape[3]) in ((96, 96), (96, 192), (192, 192))
    return has_odd_heads and v.dtype == torch.bfloat16 and architecture(v) == "sm90"


def delta_chunk_length(k: Tensor, v: Tensor) -> int:
    return 64 if is_delta_tuned(k, v) else chunk_length(k, v)


def group_size(k: Tensor, v: Tensor) -> int:
    return max(v.shape[2] // max(k.shape[2], 1), 1)


# %% [markdown]
# `Delta` holds the options of a call. `run_wy` limits the registers, so that three programs fit on an SM in place of
# two. That higher occupancy matters, because each of the inverse's matmuls waits for the one before.


# %% tags=["ops"] module="recurrences.delta.wy"
class Delta(NamedTuple):
    scale: float
    normalise: bool = False
    keep_final: bool = False
    beta_top: int = 0  # β is this multiple of its logit's sigmoid. With 0 it is given as it is.
    v_first: bool = False
    segment: int | None = None
    group: str | None = None


def for_kernels(inputs: DeltaInputs) -> DeltaInputs:
    q, k, v, *gates = inputs
    return DeltaInputs._make([with_windows(q), with_windows(k), with_windows(v), *all_contiguous(gates)])


def allocate_wy(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """X, W and the factors."""
    (B, T, H, _), C = v.shape, delta_chunk_length(k, v)
    X, W = v.new_empty(B, T, H, C), v.new_empty(B, T, H, C, dtype=operand_dtype(v))
    return X, W, v.new_empty(B, T, H, FACTORS.value, dtype=accumulator_dtype(v.dtype))


def prepared_from(inputs: DeltaInputs, X: Tensor, W: Tensor, factors: Tensor) -> Prepared:
    q, k, v = inputs.q, inputs.k, inputs.v
    return Prepared(q, k, v, X, W, factors, token_stride(q), token_stride(k), token_stride(v))


def run_wy(inputs: DeltaInputs, prepared: Prepared, cu_seqlens: Tensor | None, options: Delta) -> None:
    k, v = inputs.k, inputs.v
    (_, T, H, C), K, group = prepared.X.shape, k.shape[3], group_size(k, v)
    N, eps = count_sequences(v, cu_seqlens), NORM_EPS if options.normalise else None
    sizes = {"H": H, "GROUP": group, "HEADS": next_power_of_2(group), "K": K, "C": C, "BK": tile_side(K)}
    tuning = {"num_warps": 4, "maxnreg": 168} if C == 64 else {"num_warps": 2}
    arguments = inputs, prepared, contiguous(cu_seqlens), options.scale, N, T, eps, options.beta_top
    delta_rule_wy_kernel[(count_slots(v, cu_seqlens, C) * (H // group),)](
        *arguments, ACC=accumulator(v.dtype), **sizes, **tuning
    )


# %% [markdown]
# ## Checks
#
# We compare $W$ and $X$ with their formulas, for the last head of a group of three. The second case has the tuned
# tiles, and so the cheaper inverse. The logits range widely, to try both ends of the softplus.


# %% tags=["checks"] module="recurrences.delta.wy"
@lab.check(lab.case(T=30, K=20, dtype=FP32), lab.case(T=60, K=64, dtype=BF16))
def wy_matches_its_formulas(T: int, K: int, dtype: torch.dtype) -> None:
    q, k = lab.randn(2, 1, T, 1, K, dtype=dtype) + 1
    v, logits, (A_log, dt_bias) = lab.randn(1, T, 3, K, dtype=dtype), 8 * lab.randn(2, 1, T, 3), lab.randn(2, 3) - 4
    inputs = for_kernels(DeltaInputs(q, k, v, logits[0], logits[1], A_log, dt_bias))
    prepared = prepared_from(inputs, *allocate_wy(k, v))
    run_wy(inputs, prepared, None, Delta(1.0, normalise=True, beta_top=2))

    g_logit, beta_logit = logits[:, 0, :, 2:].double()
    g = -A_log[2].double().exp() * torch.nn.functional.softplus(g_logit + dt_bias[2])
    W, A = chunk_matrices(q[0, :, 0].double(), k[0, :, 0].double(), g, 2 * beta_logit.sigmoid())
    lab.assert_close(prepared.W[0, :, 2, :T].flatten(), W.flatten(), dtype=dtype)
    lab.assert_close(prepared.X[0, :, 2, :T], torch.linalg.inv(torch.eye(T).to(A) + A), dtype=dtype)


@lab.check()
def like_chunks_round_differently() -> None:
    k, v = lab.randn(1, 32, 1, 64, dtype=BF16).repeat(1, 13, 1, 1), lab.randn(1, 13 * 32, 1, 16, dtype=BF16)
    inputs = DeltaInputs(k, k, v, None, torch.ones_like(v[..., 0]))
    prepared = prepared_from(inputs, *allocate_wy(k, v))
    run_wy(inputs, prepared, None, Delta(1.0, normalise=True))
    keys, rates = k[0, :32, 0].double(), inputs.beta[0, :32].double()
    _, A = chunk_matrices(keys, keys, 0 * rates, rates)
    errors = prepared.X.view(13, 32, 32) - torch.linalg.inv(torch.eye(32).to(A) + A)
    assert errors.mean(0).norm() < errors[0].norm() / 3


# %%
lab.run(wy_matches_its_formulas, like_chunks_round_differently)

# %% [markdown]
# An easy mistake is to move $\beta$ to the columns of $A$, and still multiply the system's right-hand side by it. That
# applies it twice.

# %%
with lab.rejected():
    twice = torch.linalg.solve(torch.eye(5).to(A) + A, beta * (v - f * rho_k * (k @ S)))
    lab.assert_close(f * rho_q * (q @ S) + W @ twice, o)

# %% [markdown]
# [The chain's chapter](05_delta_chain.py#Performance) times the two kernels together.
#
# ## Takeaways
#
# - A number that scales a row or a column can wait until after the matmul, where it costs no pass and no rounding.
# - Move all that does not involve the state into a kernel that takes every chunk at once.
# - Give a program the heads that share their inputs.
#
# ## Exercises
#
# **1.** Find the $\Phi$ and $\Psi$ of one chunk's [affine map](../2_linear_attention/05_segments.py),
# $S' = \Phi\, S + \Psi$.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# In [the first kernel's formulas](01_wy_representation.py#A-first-kernel), put $u$ into the last line. With
# $R = k^\top (z \odot X)$, we get $\Phi = \tau I - R\, (\beta \odot f \odot k)$ and $\Psi = R\, (\beta \odot v)$.
# Unlike linear attention's, this $\Phi$ is a full matrix, which is why the driver allows for one.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
k, v, S = l2norm_ref(torch.randn(3, 4, 4, dtype=torch.float64))
beta, g = torch.rand(4, 1, dtype=torch.float64), -torch.rand(4, 1, dtype=torch.float64)
f, E, z, tau = factors(g)
R = k.T @ (z * torch.linalg.inv(torch.eye(4) + (beta * E * (k @ k.T)).tril(-1)))
lab.assert_close((tau * torch.eye(4) - R @ (beta * f * k)) @ S + R @ (beta * v), delta_chunk(S, k, k, v, g, beta)[1])

# %% [markdown]
# **2.** Write a kernel for $W = \rho_q \odot E \odot q\, k^\top \odot \beta_k^\top$, for one chunk of 16 tokens, with
# the norm, no decay and a scale of 1. `q` and `k` are `[16, H / GROUP, K]`, `beta` is `[16, H]`, and `W` is
# `[16, H, 16]`. Each head of the keys gets a program, which should need only one matmul for its whole group.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Row t reads, so it takes the query's length. Column s writes, so it takes the key's, and its rate.")
def weights_of_a_group(kernel):
    (q, k), beta, W = lab.randn(2, 16, 2, 32), lab.randn(16, 6).sigmoid(), lab.unwritten(16, 6, 16)
    kernel[(2,)](q, k, beta, W, H=6, GROUP=3, K=32)
    unit_q, unit_k = (l2norm_ref(x).repeat_interleave(3, dim=1) for x in (q, k))
    lab.assert_close(W, torch.einsum("thi,shi,sh->hts", unit_q, unit_k, beta).tril().transpose(0, 1), name="W")


# %% tags=["exercise"]
@jit
def my_weights_kernel(q_ptr, k_ptr, beta_ptr, W_ptr, H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr):
    key_head, t, s = tl.program_id(0), tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    at = (t * (H // GROUP) + key_head) * K + tl.arange(0, K)
    shared = tl.dot(tl.load(q_ptr + at), tl.load(k_ptr + at).T, input_precision="ieee")
    # Apply the factors that the whole group shares.
    for h in tl.range(key_head * GROUP, (key_head + 1) * GROUP):
        # Apply this head's own.
        tl.store(W_ptr + (t * H + h) * 16 + s, shared)


weights_of_a_group.attempt(my_weights_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The group shares the matmul and both lengths. Each head has its own $\beta$, and with a decay its own $E$. So it has
# its own $A$ too, and the group cannot share an inverse.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def group_weights_kernel(q_ptr, k_ptr, beta_ptr, W_ptr, H: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr):
    key_head, t, s = tl.program_id(0), tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    at = (t * (H // GROUP) + key_head) * K + tl.arange(0, K)
    q, k = tl.load(q_ptr + at), tl.load(k_ptr + at)
    rho_q, rho_k = 1 / tl.sqrt(tl.sum(q * q, axis=1)), 1 / tl.sqrt(tl.sum(k * k, axis=1))
    shared = tl.where(s <= t, rho_q[:, None] * tl.dot(q, k.T, input_precision="ieee") * rho_k[None, :], 0)
    for h in tl.range(key_head * GROUP, (key_head + 1) * GROUP):
        tl.store(W_ptr + (t * H + h) * 16 + s, shared * tl.load(beta_ptr + s * H + h))


weights_of_a_group.verify(group_weights_kernel)

# %% [markdown]
# ## Sources
#
# - The chunked gated delta rule is from [Gated Delta Networks](https://arxiv.org/abs/2412.06464), by Songlin Yang, Jan
#   Kautz and Ali Hatamizadeh. The arguments are those of [fla](https://github.com/fla-org/flash-linear-attention).
# - The doubled rate is from Riccardo Grazzi and others,
#   [Unlocking State-Tracking in Linear RNNs Through Negative Eigenvalues](https://arxiv.org/abs/2411.12537).
