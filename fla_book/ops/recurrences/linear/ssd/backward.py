# Extracted from chapters/2_linear_attention/14_mamba2_backward.py. Edit there, and run `fla-book extract`.
"""The gradients that are summed over a group of heads, and those of the gates."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype, scaled_matmul
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks, run_together
from fla_book.ops.recurrences.linear.ssd.chain import open_states
from fla_book.ops.recurrences.linear.ssd.factors import G_HIGH, STEP, TABLE_ROWS, Z_STEP, F, Ssd, SsdInputs, Z
from fla_book.ops.recurrences.linear.ssd.factors import decays_between, load_pair, load_steps, rate_at
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary, count_boundaries
from fla_book.ops.recurrences.windows import open_window, own_span, read_tile, token_stride, write_tile
from fla_book.runtime import accumulator, cdiv, jit, next_power_of_2
from fla_book.runtime.stand_ins import tl

BEGUN, CROSSING, READS, WRITES, THROUGH = (tl.constexpr(row) for row in range(5))


class Summed(NamedTuple):
    """What the chunks' kernels read, and leave for each other. The last two are None if no gradient needs them."""

    do: Tensor
    states: Tensor
    dstates: Tensor
    Zt: Tensor
    shares: Tensor | None
    dskips: Tensor | None


@jit
def shares_of(ptr: tl.tensor, piece: tl.tensor, block: tl.tensor, K: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Where to count rows from, for this block of the keys. The pieces are numbered through all the boundaries."""
    return ptr + (piece * (2 + 3 * ((K + C - 1) // C)) + 3 * block) * C


@jit
def row_dots(a: tl.tensor, b: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    if a.dtype == DOT:
        t = tl.arange(0, a.shape[0])
        dots = tl.sum(tl.where(t[:, None] == t[None, :], matmul(a, b.T, DOT), 0), axis=1)
    else:
        dots = tl.sum(a * b, axis=1)
    return dots


@jit(do_not_specialize=["N", "T"])
def ssd_bwd_pairs_kernel(
    tabled: tl.tuple,
    summed: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tabled.k.dtype.element_ty
    PIECES: tl.constexpr = (V + C - 1) // C
    chunk, n, group = own_span(cu_seqlens, N, T, H // GROUP, C)
    if chunk.length == 0:
        return
    s, t, number = chunk.t[:, None], chunk.t[None, :], boundary(chunk.first, n, group * GROUP, H, C)
    q = read_tile(open_window(tabled.q, tabled.q_stride, chunk, group, K, BK), 0, 0)
    k = read_tile(open_window(tabled.k, tabled.k_stride, chunk, group, K, BK), 0, 0)
    kq, Zt = matmul(k, q.T, DOT), tl.zeros([C, C], ACC)
    for piece in tl.range(0, GROUP * PIECES, num_stages=STAGES):
        member, column = piece // PIECES, piece % PIECES * C
        v = read_tile(open_window(tabled.v, tabled.v_stride, chunk, group * GROUP + member, V, C), 0, column)
        do = read_tile(open_window(summed.do, H * V, chunk, group * GROUP + member, V, C), 0, column)
        table = tabled.tables + (number + member) * TABLE_ROWS * C
        step, _ = load_pair(table, STEP, C)

        faded = decays_between(table, 1, C) * matmul(v, do.T, DOT)
        Zt += step[:, None] * faded
        if summed.shares is not None:
            shares, pairs = shares_of(summed.shares, number * PIECES + piece, 0, K, C) + chunk.t, faded * kq
            written_before = matmul((t < s).to(DOT), step[:, None] * pairs, DOT)
            tl.store(shares + BEGUN * C, tl.sum(pairs, axis=1))
            tl.store(shares + CROSSING * C, tl.sum(tl.where(s <= t, written_before, 0), axis=1))
        if summed.dskips is not None:
            tl.store(summed.dskips + (number * PIECES + piece) * C + chunk.t, row_dots(do.T, v.T, DOT))
    write_tile(open_window(summed.Zt, H // GROUP * C, chunk, group, C, C), 0, 0, Zt)


@jit(do_not_specialize=["N", "T"])
def ssd_bwd_keys_kernel(
    tabled: tl.tuple,
    summed: tl.tuple,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tabled.k.dtype.element_ty
    PIECES: tl.constexpr = (V + C - 1) // C
    BLOCKS: tl.constexpr = (K + C - 1) // C
    chunk, n, part = own_span(cu_seqlens, N, T, H // GROUP * BLOCKS, C)
    if chunk.length == 0:
        return
    group, block = part // BLOCKS, (part % BLOCKS).to(tl.int32)
    number, count = boundary(chunk.first, n, group * GROUP, H, C), tl.full([], GROUP, tl.int32)
    states = open_states(summed.states, number, count, K, PIECES * C, C, C)
    dstates = open_states(summed.dstates, number, count, K, PIECES * C, C, C)
    q = read_tile(open_window(tabled.q, tabled.q_stride, chunk, group, K, C), 0, block * C)
    k = read_tile(open_window(tabled.k, tabled.k_stride, chunk, group, K, C), 0, block * C)
    Zt = read_tile(open_window(summed.Zt, H // GROUP * C, chunk, group, C, C), 0, 0)
    dq, dk = matmul(Zt.T, k, DOT), matmul(Zt, q, DOT)
    for piece in tl.range(0, GROUP * PIECES, num_stages=STAGES):
        member, column = piece // PIECES, piece % PIECES * C
        v = read_tile(open_window(tabled.v, tabled.v_stride, chunk, group * GROUP + member, V, C), 0, column)
        do = read_tile(open_window(summed.do, H * V, chunk, group * GROUP + member, V, C), 0, column)
        St, dSt = read_tile(states, piece * C, block * C), read_tile(dstates, piece * C, block * C)
        f, z_step = load_pair(tabled.tables + (number + member) * TABLE_ROWS * C, F, C)

        from_S, from_dS = scaled_matmul(do, St, DOT), scaled_matmul(v, dSt, DOT)
        dq += f[:, None] * from_S
        dk += z_step[:, None] * from_dS
        if summed.shares is not None:
            shares = shares_of(summed.shares, number * PIECES + piece, block, K, C) + chunk.t
            tl.store(shares + READS * C, tl.sum(from_S * q, axis=1))
            tl.store(shares + WRITES * C, tl.sum(from_dS * k, axis=1))
            tl.store(shares + THROUGH * C, row_dots(St, dSt, DOT))
    if dq_ptr is not None:
        write_tile(open_window(dq_ptr, H // GROUP * K, chunk, group, K, C), 0, block * C, dq)
    if dk_ptr is not None:
        write_tile(open_window(dk_ptr, H // GROUP * K, chunk, group, K, C), 0, block * C, dk)


@jit(do_not_specialize=["N", "T"])
def ssd_bwd_steps_kernel(
    inputs: tl.tuple,
    tables_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    shortest: tl.float64,
    longest: tl.float64,
    N: tl.int64,
    T: tl.int64,
    SOFTPLUS: tl.constexpr,
    H: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (H + HEADS - 1) // HEADS
    PIECES: tl.constexpr = (V + C - 1) // C
    chunk, n, part = own_span(cu_seqlens, N, T, PARTS, C)
    h, t = part * HEADS + tl.arange(0, HEADS)[:, None], chunk.t[None, :]
    exists, number = (h < H) & (chunk.length > 0), boundary(chunk.first, n, h, H, C)
    at, live, has_earlier = (chunk.first + t) * H + h, exists & (t < chunk.length), exists & (t > 0)
    zeros = tl.zeros([HEADS, C], ACC)
    begun, crossing, reads, writes, earlier_writes, through = zeros, zeros, zeros, zeros, zeros, zeros
    for piece in tl.range(0, PIECES):
        shares = shares_of(shares_ptr, number * PIECES + piece, 0, K, C) + t
        begun += load(shares, BEGUN * C, live, ACC)
        crossing += load(shares, CROSSING * C, live, ACC)
        for block in tl.range(0, (K + C - 1) // C):
            shares = shares_of(shares_ptr, number * PIECES + piece, block, K, C) + t
            reads += load(shares, READS * C, exists, ACC)
            writes += load(shares, WRITES * C, exists, ACC)
            earlier_writes += load(shares, WRITES * C - 1, has_earlier, ACC)
            through += load(shares, THROUGH * C, exists, ACC)

    table = tables_ptr + number * TABLE_ROWS * C
    tau = tl.exp2(load(table, G_HIGH * C + C - 1, exists, ACC))
    dg = crossing + tau * tl.sum(through, axis=1, keep_dims=True)
    dg += tl.cumsum(load(table + t, F * C, exists, ACC) * reads, axis=1, reverse=True)
    dg += tl.cumsum(load(table + t, Z_STEP * C - 1, has_earlier, ACC) * earlier_writes, axis=1)
    if inputs.A is None:
        tl.store(gradients.g + at, dg, mask=live)
    else:
        step, slope = load_steps(inputs, at, h, live, shortest, longest, H, SOFTPLUS, ACC)
        by_decay = tl.where(dg == 0, 0, rate_at(step, load(inputs.A, h, exists, ACC)) * dg)
        dstep = by_decay + begun + load(table + t, Z * C, exists, ACC) * writes
        dlogits = tl.where(slope == 0, 0, slope * dstep)
        store_if_wanted(gradients.g, at, dlogits, live)
        sums_at = tl.program_id(0).to(tl.int64) // PARTS * H + h
        store_if_wanted(gradients.A, sums_at, tl.sum(tl.where(live, step * dg, 0), axis=1, keep_dims=True), h < H)
        store_if_wanted(gradients.dt_bias, sums_at, tl.sum(dlogits, axis=1, keep_dims=True), h < H)


@jit(do_not_specialize=["tokens"])
def ssd_bwd_gate_kernel(
    gate_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    o_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    gate_stride: tl.tensor,
    tokens: tl.int64,
    M: tl.constexpr,
    BT: tl.constexpr,
    BM: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    tile, m = slot_and_channels(M, BM)
    token = tile * BT + tl.arange(0, BT)[:, None]
    at, inside = token * M + m, (token < tokens) & (m < M)
    gate, dy = load(gate_ptr, token * gate_stride + m, inside, ACC), load(dy_ptr, at, inside, ACC)
    sigma = tl.sigmoid(gate)
    store_if_wanted(dgate_ptr, at, dy * load(o_ptr, at, inside, ACC) * sigma * (1 + gate * (1 - sigma)), inside)
    tl.debug_barrier()  # two threads may hold the same element
    tl.store(o_ptr + at, dy * gate * sigma, mask=inside)


def through_gate(gate: Tensor, dy: Tensor, o: Tensor, dgate: Tensor | None) -> None:
    B, T, H, V = o.shape
    BM = min(next_power_of_2(H * V), 512)
    BT = 2048 // BM
    ssd_bwd_gate_kernel[(cdiv(B * T, BT) * cdiv(H * V, BM),)](
        gate, dy, o, dgate, token_stride(gate), B * T, H * V, BT, BM, accumulator(o.dtype)
    )


def run_ssd_chains(
    forward: Chain,
    plan: Plan,
    initial: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    into: Outputs,
    *,
    states: Tensor | None,
    dgate: Tensor | None,
) -> Tensor:
    """Fills `into` going back, and `states` and `dgate`, where those are not None, going forth. Returns do."""
    v, gate = forward.inputs.v, forward.inputs.gate
    do = dy if gate is None else torch.empty_like(dy, dtype=operand_dtype(v))
    ungated = forward._replace(inputs=forward.inputs._replace(gate=None, gate_stride=0))
    inputs = ungated.inputs._replace(v=do, v_stride=token_stride(do))
    backward = forward._replace(inputs=inputs, constants=forward.constants | {"REVERSE": True}, reverse=True)
    again = Outputs(o=None if gate is None else do, states=states)
    go_forth = functools.partial(run_chunks, ungated, plan.alone, initial=initial, into=again)
    go_back = functools.partial(run_chunks, backward, plan, initial=dfinal, into=into)
    if gate is not None:
        go_forth()
        through_gate(gate, dy, do, dgate)
        go_back()
    elif states is None:
        go_back()
    else:
        run_together(plan, go_back, go_forth)
    return do


def allocate_summed(chain: Chain, plan: Plan, dy: Tensor, gradients: SsdInputs) -> Summed:
    k, v, tables, C = chain.inputs.k, chain.inputs.v, chain.inputs.tables, chain.tiles.C
    (H, V), K = v.shape[2:], k.shape[3]
    pieces = count_boundaries(v, plan.N, C), H, cdiv(V, C)
    states, dstates = (v.new_empty(*pieces, C, K, dtype=operand_dtype(v)) for _ in range(2))
    wants_steps = any(each is not None for each in (gradients.g, gradients.A, gradients.dt_bias))
    shares = tables.new_empty(*pieces, 2 + 3 * cdiv(K, C), C) if wants_steps else None
    dskips = None if gradients.skip is None else tables.new_zeros(*pieces, C)  # some boundaries have no chunk
    return Summed(dy, states, dstates, states.new_empty(*k.shape[:3], C), shares, dskips)


def run_group_gradients(chain: Chain, plan: Plan, summed: Summed, gradients: SsdInputs) -> None:
    tabled, tiles, group = chain.inputs, chain.tiles, chain.constants["GROUP"]
    (H, V), K, C = tabled.v.shape[2:], tabled.k.shape[3], tiles.C
    programs, where, sizes = plan.slots(C) * (H // group), (plan.cu_seqlens, plan.N, plan.T), (H, group, K, V, C)
    tuning = {"STAGES": 3 if tabled.v.dtype == torch.bfloat16 else 2, "num_warps": tiles.warps}
    ssd_bwd_pairs_kernel[(programs,)](
        tabled, summed, *where, *sizes, tiles.BK, ACC=accumulator(tabled.v.dtype), **tuning
    )
    ssd_bwd_keys_kernel[(programs * cdiv(K, C),)](tabled, summed, gradients.q, gradients.k, *where, *sizes, **tuning)
    if gradients.skip is not None and summed.dskips is not None:
        by_feature = summed.dskips.sum(0).flatten(1)[:, :V]
        gradients.skip.copy_(by_feature if gradients.skip.ndim == 2 else by_feature.sum(1))


def run_step_gradients(
    inputs: SsdInputs, tables: Tensor, shares: Tensor, gradients: SsdInputs, plan: Plan, options: Ssd
) -> None:
    (H, V), K, C = inputs.v.shape[2:], inputs.k.shape[3], tables.shape[3]
    slots, heads = plan.slots(C), min(next_power_of_2(H), 8)
    totals = {name: total for name in ("A", "dt_bias") if (total := getattr(gradients, name)) is not None}
    sums: Any = {name: shares.new_empty(slots, H) for name in totals}
    pointers = inputs, tables, shares, gradients._replace(**sums), plan.cu_seqlens
    numbers = options.shortest, options.longest, plan.N, plan.T
    ssd_bwd_steps_kernel[(slots * cdiv(H, heads),)](
        *pointers, *numbers, options.softplus, H, heads, K, V, C, accumulator(inputs.v.dtype)
    )
    for name, total in totals.items():
        total.copy_(sums[name].sum(0))
