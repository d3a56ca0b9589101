# Extracted from chapters/3_delta_rules/12_kda_backward.py. Edit there, and run `fla-book extract`.
"""KDA's backward pass."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, store_if_wanted
from fla_book.ops.common.numerics import as_operand, matmul, operand_dtype
from fla_book.ops.common.reductions import diagonal
from fla_book.ops.common.varlen import clear_tail
from fla_book.ops.recurrences.delta.backward import Kept
from fla_book.ops.recurrences.delta.factors import FACTORS, RHO_K, RHO_Q, load_row, open_table
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.gradients import open_state, read_values, through_norm, zeros_at_run_time
from fla_book.ops.recurrences.delta.kda.chain import plan_kda
from fla_book.ops.recurrences.delta.kda.wy import SUB_CHUNK, Kda, KdaTensors, allocate_kda_wy, from_middle
from fla_book.ops.recurrences.delta.kda.wy import gate_constants, kda_tensors, rate_gate, read_decays, run_kda_wy
from fla_book.ops.recurrences.delta.kda.wy import takes_shortcut
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks, run_together
from fla_book.ops.recurrences.halves import as_matrix, as_summand, beside, crosses, fade, halves_backward_constants
from fla_book.ops.recurrences.halves import is_reader, mirror, shares_of_steps, through_level
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_states, boundary
from fla_book.ops.recurrences.tiles import tile_side
from fla_book.ops.recurrences.windows import open_window, own_span, read_tile, token_stride, with_windows, write_tile
from fla_book.runtime import allocate_gradients, cdiv, is_traced, jit, operator, unless_empty
from fla_book.runtime.stand_ins import tl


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
