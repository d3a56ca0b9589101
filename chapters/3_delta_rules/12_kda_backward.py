# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # KDA's backward pass
#
# **Needs:** [KDA's chain](11_kda_chain.py).
#
# The two chains give $e$, $dv$, and both states at every boundary. From those, each chunk can find the gradients of its
# queries, keys and gates alone. This is [GLA's backward pass](../2_linear_attention/09_gla_backward.py) with a second
# kind of reader.

# %%
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.recurrences.delta.kda.wy import kda_chunk, kda_inputs, kda_matrices
from fla_book.checks.recurrences.halves import level_masks, weights_by_halves
from fla_book.checks.recurrences.linear.forward import DECAYS, with_decays
from fla_book.ops.common.memory import load, store_if_wanted
from fla_book.ops.common.numerics import as_operand, matmul, operand_dtype
from fla_book.ops.common.reductions import diagonal
from fla_book.ops.common.varlen import clear_tail
from fla_book.ops.recurrences.delta.backward import Kept
from fla_book.ops.recurrences.delta.factors import FACTORS, RHO_K, RHO_Q, load_row, open_table
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.gradients import open_state, read_values, through_norm, zeros_at_run_time
from fla_book.ops.recurrences.delta.kda.chain import plan_kda
from fla_book.ops.recurrences.delta.kda.reference import chunk_kda_ref
from fla_book.ops.recurrences.delta.kda.wy import (
    SUB_CHUNK,
    Kda,
    KdaTensors,
    allocate_kda_wy,
    from_middle,
    gate_constants,
    kda_tensors,
    rate_gate,
    read_decays,
    run_kda_wy,
    takes_shortcut,
)
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks, run_together
from fla_book.ops.recurrences.halves import (
    as_matrix,
    as_summand,
    beside,
    crosses,
    fade,
    halves_backward_constants,
    is_reader,
    mirror,
    shares_of_steps,
    through_level,
)
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_states, boundary
from fla_book.ops.recurrences.tiles import tile_side
from fla_book.ops.recurrences.windows import open_window, own_span, read_tile, token_stride, with_windows, write_tile
from fla_book.runtime import allocate_gradients, cdiv, is_traced, jit, operator, unless_empty

# %% [markdown]
# ## The derivation
#
# Write $b = \beta \odot k$ for the writers, and treat them for now as an input of their own. Each tile that the chain
# reads has a gradient that is one matmul:
#
# $$
# \begin{aligned}
# d\mathit{fq} &= do\, S^\top, & d\mathit{fk} &= -dv\, S^\top, & d\mathit{zk} &= e\, dS'^\top, \\
# dW &= do\, e^\top, & dA &= -dv\, e^\top .
# \end{aligned}
# $$
#
# The last needs no $X$, since $e = v - \mathit{fk}\, S - A e$ shows that $A e$ enters just as $-v$ does. From there we
# go back through the factors and the levels as in GLA, once for the pairs of $q$ and $b$, and once for those of $k$ and
# $b$. At the end, $b$ hands $\beta \odot db$ to the key, and the row sums of $k \odot db$ to the rate. Nothing divides
# by $\beta$, which may be zero.
#
# To check the five formulas, we let autograd take them the rest of the way.

# %%
example = kda_inputs((1, 11, 1, 6, 4), torch.float64)
(q, k, v, g), beta = (example[name][0, :, 0] for name in "qkvg"), example["beta"][0]
S, dnext, do = example["initial_state"][0, 0], lab.randn(6, 4, dtype=torch.float64), torch.randn_like(v)
_, exact_dq, exact_dk, dv, exact_dg, exact_dbeta = torch.func.vjp(kda_chunk, S, q, k, v, g, beta)[1]((do, dnext))


def tiles_of(q, k, g, beta):
    fq, fk, zk, _, W = kda_matrices(q, k, g, beta).values()
    return fq, fk, zk, W, weights_by_halves(k, beta * k, g).tril(-1), g.sum(0).exp()


tiles, go_back = torch.func.vjp(tiles_of, q, k, g, beta)
e = kda_matrices(q, k, g, beta)["X"] @ (v - tiles[1] @ S)
found = go_back((do @ S.T, -dv @ S.T, e @ dnext.T, do @ e.T, -dv @ e.T, (S * dnext).sum(1)))
for ours, exact in zip(found, (exact_dq, exact_dk, exact_dg, exact_dbeta), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# At one level, two tiles go through a mirrored matrix. `dx` goes back through $W$: it is $dq$ in a reader's row, and
# $db$ in a writer's. `dy` goes back through $A$, and takes over the writers' rows of `dx`. So it is $dk$ for a reader,
# and all of $db$ for a writer.

# %%
dW, dA = lab.randn(2, 11, 11, dtype=torch.float64).tril(-1)
(reads, M, served), b = level_masks(1, g), beta * k
F = (M @ g).exp()
dx = F * (((dW + dW.T) * served) @ (F * torch.where(reads, q, b)))
dy = F * (((dA + dA.T) * served) @ (F * torch.where(reads, k, b))) + ~reads * dx
level_back = torch.func.vjp(lambda q, k, b: (weights_by_halves(q, b, g), weights_by_halves(k, b, g)), q, k, b)[1]
for ours, exact in zip((reads * dx, reads * dy, ~reads * dy), level_back((served * dW, served * dA)), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# ## The cost
#
# With heads of 128, the forward chain moves 6.5 passes, and the reverse chain 8. Then a *features kernel* goes back
# through the tiles, a block of features at a time. It reads six tensors and both sets of states, and writes three,
# which is 13. A *rows kernel*, for the norm and the gates, takes 9 more. That is 36.5, or 0.81 ms, for a floor of 9.
# The features kernel also has four matmuls and an exponential at each of six levels, and those take longer than its
# bytes do. So the bounded gate's shortcut is worth having here too.
#
# ## The kernels
#
# ### Back through the shortcut
#
# Levels 0 to 4 serve just the pairs that lie in one [sub-chunk](10_kda.py#The-bounded-gate's-shortcut) of 32 tokens.
# Going back, the shortcut replaces those five, and we leave the pairs between the two sub-chunks to level 5. Give each
# token the factor $F_t = e^{G_t - G_m}$, where $m$ is the middle of its own sub-chunk. Then the weights within the
# sub-chunks are one plain matmul, $(F \odot q)\, (b / F)^\top$. So their gradients are plain matmuls too. With $dW$
# masked to the pairs $s < t$ that share a sub-chunk,
#
# $$
# dq = F \odot \big(dW\, (b / F)\big), \qquad db = \big(dW^\top (F \odot q)\big) / F .
# $$
#
# The same goes for $dA$, with $k$ as the reader. Two things need care.
#
# The first is the range. A factor of $e^{80}$ leaves no room for a large gradient, and its inverse none for a small
# one. So we divide $dW$ and $dA$ by `unit`, a power of two near their largest entry, and multiply the results by it.
#
# The second is $dg$. A step $r$ is crossed by the pairs with $s < r \le t$. Those are all the pairs with a reader from
# $r$ on, less those with a writer from $r$ on. So give each token a net share, $q \odot dq + k \odot dk - b \odot db$,
# where $dk$ is the key's gradient as a reader. Then $dg_r$ is the sum of the shares from $r$ to the sub-chunk's end. We
# check that for $W$ on one short sub-chunk. On paper any $m$ will do, so we measure from its start.

# %%
dW, f = lab.randn(11, 11, dtype=torch.float64).tril(-1), g.cumsum(0).exp()
shares = f * q * (dW @ (b / f)) - b / f * (dW.T @ (f * q))
exact = torch.func.vjp(lambda g: weights_by_halves(q, b, g), g)[1](dW)[0]
lab.assert_close(shares.flip(0).cumsum(0).flip(0), exact)

# %% [markdown]
# That is the subtraction that [failed in GLA](../2_linear_attention/09_gla_backward.py#Through-a-level). It is safe
# here for two reasons. The diagonal of $dW$, which is by far the largest term under a strong decay, is left out. It
# crosses no step, and the features kernel adds it to $dq$ and $db$ separately, as `own`. And we form the shares from
# the *rounded* operands, so that a pair is the same number at its reader as at its writer, and cancels in `float32`.
# The sum over the tokens is a matmul with a mask, which would round the shares to `bfloat16` again. So we take two: one
# for the rounded shares, and one for what the rounding lost.
#
# In the code, `Z` is $1 / F$. So `Fq`, `Fk` and `Zb` are the matmuls' operands. $dW$ and $dA$ arrive mirrored, so the
# mask `earlier` picks out the matrix itself, and `later` its transpose.


# %% tags=["ops"] module="recurrences.delta.kda.backward"
class Sums(NamedTuple):
    """A block's gradients so far."""

    q: Any
    k: Any
    beta: Any
    g: Any


@jit
def add_through_sub_chunks(
    sums: Sums, dW: tl.tensor, dA: tl.tensor, q: tl.tensor, k: tl.tensor, beta: tl.tensor, summands: tl.tensor
) -> Sums:
    """With the pairs that share a sub-chunk added, in bfloat16. dW and dA are mirrored."""
    DOT: tl.constexpr = tl.bfloat16
    t, s = tl.arange(0, k.shape[0])[:, None], tl.arange(0, k.shape[0])[None, :]
    largest = tl.max(tl.maximum(tl.abs(dW.to(tl.float32)), tl.abs(dA.to(tl.float32))))
    unit = tl.exp2(tl.clamp(tl.ceil(tl.log2(largest)), -126, 126))
    together = t // SUB_CHUNK == s // SUB_CHUNK
    dW, dA = dW * (1 / unit).to(DOT), dA * (1 / unit).to(DOT)

    from_own = from_middle(t // SUB_CHUNK * SUB_CHUNK, summands, dW)
    F = tl.exp2(from_own)
    Fq, Fk, later = as_operand(F * q, DOT), as_operand(F * k, DOT), as_matrix(together & (s > t), dW, DOT)
    dZb = matmul(dW * later, Fq, DOT) + matmul(dA * later, Fk, DOT)
    Z = tl.exp2(-from_own)
    Zb, db = as_operand(Z * k * beta, DOT), unit * (Z * dZb)
    dk, dbeta, shares = sums.k + beta * db, sums.beta + tl.sum(k * db, axis=1, keep_dims=True), -Zb * dZb

    earlier = as_matrix(together & (s < t), dW, DOT)
    dFq = matmul(dW * earlier, Zb, DOT)
    dq, shares = sums.q + unit * (F * dFq), shares + Fq * dFq
    dFk = matmul(dA * earlier, Zb, DOT)
    dk, shares = dk + unit * (F * dFk), shares + Fk * dFk

    rounded, from_here = as_operand(shares, DOT), together & (s >= t)
    dg = shares_of_steps(from_here, rounded, dW, DOT) + shares_of_steps(from_here, shares - rounded, dW, DOT)
    return Sums(dq, dk, dbeta, sums.g + unit * dg)


# %% [markdown]
# ### A block of features
#
# As in GLA, a program takes one chunk, one head and 32 features. It has no registers to spare, so it leaves the norm
# and the gates to the rows kernel. With the shortcut it starts at level 5, whose halves are the sub-chunks. To save
# registers too, $db$ has no running total: each level adds its part to $dk$ and $d\beta$ at once. Each block leaves a
# partial sum of $d\beta$.


# %% tags=["ops"] module="recurrences.delta.kda.backward"
class Partials(NamedTuple):
    """What the features kernel leaves for the rows kernel."""

    dq: Tensor  # these two are for each head of v, and not yet through the norm
    dk: Tensor
    dg: Tensor | None  # not yet through its gate
    dbeta: Tensor  # for each block of features


class TileGradients(NamedTuple):
    fq: Any
    fk: Any
    zk: Any
    W: Any
    A: Any
    tau: Any


@jit
def tile_gradients(
    kept: tl.tuple,
    chunk: tl.tuple,
    number: tl.tensor,
    h: tl.tensor,
    column: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    ACC: tl.constexpr,
) -> TileGradients:
    """For the block of features from this column on."""
    DOT: tl.constexpr = kept.do.dtype.element_ty
    C: tl.constexpr = chunk.t.shape[0]
    S, dS = open_state(kept.states, number, K, V, BK, BV), open_state(kept.dnext, number, K, V, BK, BV)
    features, pairs = zeros_at_run_time(T, C, BK, ACC), zeros_at_run_time(T, C, C, ACC)
    dfq, dfk, dzk, dW, dA, dtau = features, features, features, pairs, pairs, tl.zeros([BV, BK], ACC)
    for j in tl.range(0, V, BV, num_stages=2):
        do, dv = read_values(kept.do, chunk, h, j, H, V, BV), read_values(kept.dv, chunk, h, j, H, V, BV)
        e = read_values(kept.e, chunk, h, j, H, V, BV)
        St, dSt = read_tile(S, j, column), read_tile(dS, j, column)
        dfq += matmul(do, St, DOT)
        dfk += matmul(dv, St, DOT)
        dzk += matmul(e, dSt, DOT)
        dW += matmul(do, e.T, DOT)
        dA += matmul(dv, e.T, DOT)
        dtau += St.to(ACC) * dSt
    return TileGradients(dfq, -dfk, dzk, dW, -dA, tl.sum(dtau, axis=0))


@jit(do_not_specialize=["N", "T"])
def kda_bwd_features_kernel(
    tensors: tl.tuple,
    kept: tl.tuple,
    partials: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    SHORTCUT: tl.constexpr,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    LEVELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tensors.v.dtype.element_ty
    BLOCKS: tl.constexpr = (K + BK - 1) // BK
    chunk, n, part = own_span(cu_seqlens, N, T, H * BLOCKS, C)
    if chunk.length == 0:
        return
    h, block, t, s = part // BLOCKS, part % BLOCKS, chunk.t[:, None], chunk.t[None, :]
    column, at, number = block * BK, (chunk.first + chunk.t) * H + h, boundary(chunk.first, n, h, H, C)
    d = tile_gradients(kept, chunk, number, h, column, T, H, K, V, BK, BV, ACC)
    own, dW, dA = scale.to(ACC) * diagonal(d.W)[:, None], mirror(scale.to(ACC) * d.W, DOT), mirror(d.A, DOT)

    table = open_table(tensors.factors, chunk, h, H, FACTORS)
    rho_q, rho_k = load_row(table, RHO_Q)[:, None], load_row(table, RHO_K)[:, None]
    beta = rate_gate(tensors.beta, at, table.live, TOP, ACC).value[:, None]
    q = rho_q * beside(read_tile(open_window(tensors.q, tensors.q_stride, chunk, h // GROUP, K, BK), 0, column), d.fq)
    k = rho_k * beside(read_tile(open_window(tensors.k, tensors.k_stride, chunk, h // GROUP, K, BK), 0, column), d.fq)
    g = read_decays(tensors, open_window(tensors.g, H * K, chunk, h, K, BK), column, h, LOWER).value
    summands, i = as_summand(g, DOT), column + tl.arange(0, BK)
    tau = load(tensors.tau + number * K, i, i < K, ACC)

    f = fade(s <= t, summands, dW)
    dq, dk, db = scale.to(ACC) * f * d.fq, f * d.fk, fade(s > t, summands, dW) * d.zk
    dg = (tau * d.tau)[None, :] + shares_of_steps(s >= t, q * dq + k * dk, dW, DOT)
    dg += shares_of_steps(s < t, beta * k * db, dW, DOT)
    dq += own * beta * k
    db += own * q
    dk += beta * db
    dbeta = tl.sum(k * db, axis=1, keep_dims=True)
    for level in tl.range(5 if SHORTCUT else 0, LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
        reads, F = tl.where(is_reader(t, level), 1.0, 0.0), fade(crosses(t, s, level), summands, dW)
        writes = 1 - reads
        weight = reads + writes * beta  # so that weight * k is k for a reader, and b for a writer
        dx = through_level(dW, reads * q + writes * beta * k, F, level, DOT)
        dy = through_level(dA, weight * k, F, level, DOT) + writes * dx
        dq += reads * dx
        dk += weight * dy
        dbeta += writes * tl.sum(k * dy, axis=1, keep_dims=True)
        dg += shares_of_steps(crosses(s, t, level), q * (reads * dx) + weight * (k * dy), dW, DOT)
    if SHORTCUT:
        dq, dk, dbeta, dg = add_through_sub_chunks(Sums(dq, dk, dbeta, dg), dW, dA, q, k, beta, summands)

    write_tile(open_window(partials.dq, H * K, chunk, h, K, BK), 0, column, rho_q * dq)
    write_tile(open_window(partials.dk, H * K, chunk, h, K, BK), 0, column, rho_k * dk)
    tl.store(partials.dbeta + at[:, None] * BLOCKS + block, dbeta, mask=t < chunk.length)
    if partials.dg is not None:
        write_tile(open_window(partials.dg, H * K, chunk, h, K, BK), 0, column, dg)


# %% [markdown]
# ### Whole rows
#
# What remains needs all of a token's features, or all the heads of a group, but no other token. So the rows kernel
# takes a few tokens at a time. It adds up the partial sums, and takes them through the gates and
# [the norm](07_delta_gradients.py#The-queries-and-keys). Each program leaves its own sums for the gate's parameters.


# %% tags=["ops"] module="recurrences.delta.kda.backward"
@jit(do_not_specialize=["N", "T"])
def kda_bwd_rows_kernel(
    tensors: tl.tuple,
    partials: tl.tuple,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCKS: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    BT: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    span, _, key_head = own_span(cu_seqlens, N, T, H // GROUP, BT)
    dq, dk, live = tl.zeros([BT, BK], ACC), tl.zeros([BT, BK], ACC), span.t < span.length
    for member in tl.range(0, GROUP):
        h = key_head * GROUP + member
        dq += read_values(partials.dq, span, h, 0, H, K, BK)
        dk += read_values(partials.dk, span, h, 0, H, K, BK)
        at, dbeta = (span.first + span.t) * H + h, tl.zeros([BT], ACC)
        for block in tl.static_range(BLOCKS):
            dbeta += load(partials.dbeta, at * BLOCKS + block, live, ACC)
        store_if_wanted(gradients.beta, at, rate_gate(tensors.beta, at, live, TOP, ACC).slope * dbeta, live)
        if tensors.A_log is not None:
            gate = read_decays(tensors, open_window(tensors.g, H * K, span, h, K, BK), 0, h, LOWER)
            dg, i = read_values(partials.dg, span, h, 0, H, K, BK), tl.arange(0, BK)
            if gradients.g is not None:
                write_tile(open_window(gradients.g, H * K, span, h, K, BK), 0, 0, gate.slope * dg)
            sums_at = (tl.program_id(0).to(tl.int64) * GROUP + member) * K + i
            store_if_wanted(gradients.A_log, sums_at, tl.sum(gate.by_A_log * dg, axis=0), i < K)
            store_if_wanted(gradients.dt_bias, sums_at, tl.sum(gate.slope * dg, axis=0), i < K)
    q = read_tile(open_window(tensors.q, tensors.q_stride, span, key_head, K, BK), 0, 0)
    k = read_tile(open_window(tensors.k, tensors.k_stride, span, key_head, K, BK), 0, 0)
    write_tile(open_window(gradients.q, H // GROUP * K, span, key_head, K, BK), 0, 0, through_norm(dq, q, EPS))
    write_tile(open_window(gradients.k, H // GROUP * K, span, key_head, K, BK), 0, 0, through_norm(dk, k, EPS))


# %% [markdown]
# ## Launching
#
# With no gate, the features kernel's $dg$ is final, and goes straight to its place. PyTorch adds up the parameters'
# sums, in an order that does not change from run to run.


# %% tags=["ops"] module="recurrences.delta.kda.backward"
def run_kda_gradients(tensors: KdaTensors, kept: Kept, gradients: DeltaInputs, plan: Plan, options: Kda) -> None:
    k, v, where = tensors.k, tensors.v, (plan.N, plan.T)
    (B, T, H, K), constants = tensors.g.shape, halves_backward_constants(k, v)
    blocks = cdiv(K, constants["BK"])
    dq, dk = torch.empty_like(tensors.fq), torch.empty_like(tensors.fq)
    dg = gradients.g if tensors.A_log is None else torch.empty_like(tensors.fq)
    partials = Partials(dq, dk, dg, tensors.tau.new_empty(B, T, H, blocks))
    choices = {"TOP": options.beta_top, "LOWER": options.lower_bound, "SHORTCUT": takes_shortcut(options, v)}
    kda_bwd_features_kernel[(plan.slots(constants["C"]) * H * blocks,)](
        tensors, kept, partials, plan.cu_seqlens, options.scale, *where, **choices, **constants
    )

    tokens = min(max(4096 // tile_side(K), 16), 32)
    wanted = [name for name in ("A_log", "dt_bias") if getattr(gradients, name) is not None]
    sums = {name: tensors.tau.new_empty(plan.slots(tokens), H, K) for name in wanted}
    sizes = {"GROUP": constants["GROUP"], "BLOCKS": blocks, "H": H, "K": K, "BT": tokens, "BK": tile_side(K)}
    choices = {"ACC": constants["ACC"]} | gate_constants(options)
    kda_bwd_rows_kernel[(plan.slots(tokens) * k.shape[2],)](
        tensors, partials, gradients._replace(**sums), plan.cu_seqlens, *where, **sizes, **choices
    )
    if gradients.A_log is not None:
        gradients.A_log.copy_(sums["A_log"].sum(0).sum(1))
    if gradients.dt_bias is not None:
        gradients.dt_bias.copy_(sums["dt_bias"].sum(0).flatten())


# %% [markdown]
# `kda_backward` takes the seven tensors that the forward pass saved. Decoding saves none, so it then makes them again.
# The features kernel multiplies by $dv$, so in `float16` the chain leaves it in `float32`, for the range, and we round
# it afterwards.


# %% tags=["ops"] module="recurrences.delta.kda.backward"
def reversed_kda(forward: Chain, do: Tensor) -> Chain:
    inputs = forward.inputs._replace(v=do, v_stride=token_stride(do))
    tiles = forward.tiles._replace(stages=min(forward.tiles.stages, 2))  # for the room to keep states
    return forward._replace(inputs=inputs, tiles=tiles, constants=forward.constants | {"REVERSE": True}, reverse=True)


def run_kda_chains(
    forward: Chain, plan: Plan, initial: Tensor | None, do: Tensor, dfinal: Tensor | None, into: Outputs
) -> Kept:
    """`into` has the places for dv and for the initial state's gradient."""
    k, v = forward.inputs.k, forward.inputs.v
    e = v.new_empty(v.shape, dtype=operand_dtype(v))
    dv = into.o if into.o is not None and into.o.dtype == e.dtype else torch.empty_like(e)
    states, dstates = (allocate_states(k, v, plan.N, forward.tiles.C) for _ in range(2))
    back, forth = into._replace(o=dv, states=dstates), Outputs(u=e, states=states)
    go_back = functools.partial(run_chunks, reversed_kda(forward, do), plan, initial=dfinal, into=back)
    run_together(plan, go_back, functools.partial(run_chunks, forward, plan.alone, initial=initial, into=forth))
    if into.o is not None and into.o is not dv:
        into.o.copy_(dv)
    return Kept(do, dv, e, states, dnext=dstates[1:])


@operator
def kda_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    fq: Tensor | None,
    fk: Tensor | None,
    zk: Tensor | None,
    X: Tensor | None,
    W: Tensor | None,
    tau: Tensor | None,
    factors: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Kda,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    wants_q, wants_k, wants_v, *wants_gates, wants_initial = wanted
    needs_states = wants_q or wants_k or any(wants_gates)
    made = [needs_states, needs_states, wants_v, *wants_gates, wants_initial]
    dq, dk, dv, dg, dbeta, dA_log, ddt_bias, dinitial = allocate_gradients([*inputs, initial], made)
    if not is_traced(v):
        saved = [each.contiguous() for each in (fq, fk, zk, X, W, tau, factors) if each is not None]
        tensors = kda_tensors(inputs, *(saved or allocate_kda_wy(k, v, cu_seqlens)))
        forward, plan = plan_kda(tensors, cu_seqlens, options)
        if not saved:
            run_kda_wy(tensors, plan, options)
        do, into = with_windows(do.contiguous()), Outputs(*unless_empty(dv, dinitial))
        if needs_states:
            kept = run_kda_chains(forward, plan, initial, do, dfinal, into)
            gradients = DeltaInputs._make([dq, dk, dv, *unless_empty(dg, dbeta, dA_log, ddt_bias)])
            run_kda_gradients(tensors, kept, gradients, plan, options)
        else:
            run_chunks(reversed_kda(forward, do), plan, initial=dfinal, into=into)
        clear_tail(cu_seqlens, dq, dk, dv, dg, dbeta)
    return dq, dk, dv, dg, dbeta, dA_log, ddt_bias, dinitial


# %% [markdown]
# ## Checks
#
# Here we try the decays, with a rate of zero on every third token. [The next chapter](13_kda_operators.py#Checks) tries
# the gates and the shapes.


# %% tags=["checks"] module="recurrences.delta.kda.backward"
@lab.check(*(lab.case(decays=each) for each in DECAYS), lab.case(decays=(-5,), dtype=BF16))
def kda_gradients_take_any_decay(decays: tuple[float, ...], dtype: torch.dtype = FP32) -> None:
    inputs = with_decays(kda_inputs((1, 36, 1, 16, 5), dtype), decays)
    inputs["beta"][:, ::3] = 0
    names = *DeltaInputs._fields, "initial_state"
    do, dfinal = torch.randn_like(inputs["v"]), torch.randn_like(inputs["initial_state"])
    arguments: Any = [*map(inputs.get, names), *[None] * 8, do, dfinal, [name in inputs for name in names], Kda(0.25)]
    exact = lab.evaluate_exactly(chunk_kda_ref, inputs, [do, dfinal])
    for name, ours in zip(names, kda_backward(*arguments), strict=True):
        if name in inputs:
            expected, tolerance = exact[f"gradient of {name}"].to(ours.dtype), 2 * lab.TOLERANCES[dtype]
            lab.assert_close(ours.flatten(), expected.flatten(), tolerance=tolerance, name=name)


# %% [markdown]
# The shortcut is at its hardest when every gate is saturated, and the upstream gradient is far from 1. A bound of −5
# with a logit of 4 still leaves the gate a slope, so that $dg$ shows.


# %% tags=["checks"] module="recurrences.delta.kda.backward"
@lab.check(
    lab.case(T=64, K=64, logit=4, size=1e20),
    lab.case(T=64, K=64, logit=4, size=1e-20),
    lab.case(T=32, K=16, logit=-4, size=1),
    lab.case(T=16, K=130, logit=4, size=1),
)
def the_shortcut_takes_any_gradient(T: int, K: int, logit: float, size: float) -> None:
    inputs = kda_inputs((1, T, 1, K, 64), BF16, initial_state=None, use_qk_l2norm_in_kernel=True)
    inputs |= {"g": logit + lab.randn(1, T, 1, K) / 4, "A_log": 0 * lab.randn(1)}
    inputs |= {"use_gate_in_kernel": True, "lower_bound": -5, "output_final_state": False}
    do, names = size * torch.randn_like(inputs["v"]), DeltaInputs._fields[:5]
    options = Kda(K**-0.5, normalise=True, lower_bound=-5.0)
    arguments: Any = [*map(inputs.get, DeltaInputs._fields), *[None] * 9, do, None, [True] * 5 + [False] * 3, options]
    exact = lab.evaluate_exactly(chunk_kda_ref, inputs, [do])
    for name, ours in zip(names, kda_backward(*arguments), strict=False):
        expected, tolerance = exact[f"gradient of {name}"].flatten() / size, 2 * lab.TOLERANCES[BF16]
        lab.assert_close(ours.double().flatten() / size, expected, tolerance=tolerance, name=name)


# %%
lab.run(kda_gradients_take_any_decay, the_shortcut_takes_any_gradient)

# %% [markdown]
# A key has three roles: it reads the state, it reads its chunk's earlier writes, and it writes. Forget the second, and
# the gradient is wrong.

# %%
without_A = go_back((do @ S.T, -dv @ S.T, e @ dnext.T, do @ e.T, 0 * tiles[4], (S * dnext).sum(1)))
with lab.rejected():
    lab.assert_close(without_A[1], exact_dk)

# %% [markdown]
# ## Takeaways
#
# - Give each role of an input a gradient of its own, and join them at the end.
# - Cut the work along the axis on which it is independent. What crosses that axis can wait for a second, simple kernel.
#
# ## Exercises
#
# **1.** Write the backward pass of the bounded gate $g = -5\, \sigma(c\, x)$, with $c$ = `exp(A_log)`, for 16 tokens
# and 32 features of one head. Store the gradients of `x` and of `A_log`.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The derivative of c by A_log is c itself, and every logit of the head depends on it.")
def through_the_gate(kernel):
    logits, log_rate, upstream = lab.randn(16, 32), lab.randn(1), lab.randn(16, 32)
    results = lab.unwritten(16, 32), lab.unwritten(1)
    kernel[(1,)](logits, log_rate, upstream, *results)
    expected = torch.func.vjp(lambda a, b: -5 * (b.exp() * a).sigmoid(), logits, log_rate)[1](upstream)
    for name, result, right in zip(("dx", "dA_log"), results, expected, strict=True):
        lab.assert_close(result, right, tolerance=1e-3, name=name)


# %% tags=["exercise"]
@jit
def my_gate_kernel(x_ptr, A_log_ptr, dg_ptr, dx_ptr, dA_log_ptr):
    at = tl.arange(0, 512)
    # Find the sigmoid's slope at c x, and from it both gradients.
    tl.store(dx_ptr + at, tl.load(dg_ptr + at))
    tl.store(dA_log_ptr, 0.0)


through_the_gate.attempt(my_gate_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The slope $\sigma(y)\, \sigma(-y)$ keeps its digits where the gate saturates. $\sigma(y)\, (1 - \sigma(y))$ does not.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def gate_backward_kernel(x_ptr, A_log_ptr, dg_ptr, dx_ptr, dA_log_ptr):
    at = tl.arange(0, 512)
    x, c = tl.load(x_ptr + at), tl.exp(tl.load(A_log_ptr))
    dx = -5 * c * tl.sigmoid(c * x) * tl.sigmoid(-c * x) * tl.load(dg_ptr + at)
    tl.store(dx_ptr + at, dx)
    tl.store(dA_log_ptr, tl.sum(x * dx))


through_the_gate.verify(gate_backward_kernel)

# %% [markdown]
# ## Sources
#
# - [fla's KDA](https://github.com/fla-org/flash-linear-attention/tree/main/fla/ops/kda) has the same gradients, and
#   takes the gate's in a kernel of its own.
