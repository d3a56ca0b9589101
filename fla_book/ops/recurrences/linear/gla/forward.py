# Extracted from chapters/2_linear_attention/08_gla.py. Edit there, and run `fla-book extract`.
"""GLA's intra-chunk weights, and its chain."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import find_chunk, sequence_bounds
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows, store_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.driver import Chain, plan_chunks
from fla_book.ops.recurrences.halves import allocate_tau, as_summand, crosses, fade, halves_chain_tiles
from fla_book.ops.recurrences.halves import halves_constants, level_pairs
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary, state_tile
from fla_book.runtime import jit
from fla_book.runtime.stand_ins import tl


class GlaInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor


class Faded(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    W: Tensor
    tau: Tensor


class ChunkAt(NamedTuple):
    rows: Any
    key_rows: Any  # in q and k, which have a head for each group
    number: Any  # of the boundary before the chunk
    is_empty: Any


@jit
def chunk_at(
    index: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    C: tl.constexpr,
) -> ChunkAt:
    """One of the `slots * H` pairs of a chunk and a head."""
    n, _, start, end = find_chunk(index // H, cu_seqlens, N, T, C)
    h = index % H
    rows, key_rows = chunk_rows(start, end, h, H, C), chunk_rows(start, end, h // GROUP, H // GROUP, C)
    return ChunkAt(rows, key_rows, boundary(start, n, h, H, C), start == end)


@jit(do_not_specialize=["N", "T"])
def gla_weights_kernel(
    inputs: tl.tuple,
    faded: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    LEVELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    chunk = chunk_at(tl.program_id(0).to(tl.int64), cu_seqlens, N, T, GROUP, H, C)
    if chunk.is_empty:
        return
    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    W, own = tl.zeros([C, C], ACC), tl.zeros([C], ACC)
    for column in tl.range(0, K, BK, num_stages=1, disable_licm=True):
        i = column + tl.arange(0, BK)
        q, k = load_rows(inputs.q, chunk.key_rows, i, K), load_rows(inputs.k, chunk.key_rows, i, K)
        g = clamp_decay(load_rows(inputs.g, chunk.rows, i, K).to(ACC))
        tl.store(faded.tau + chunk.number * K + i, tl.exp(tl.sum(g, axis=0)), mask=i < K)
        summands = as_summand(g, DOT)
        store_rows(faded.q, chunk.rows, i, K, scale.to(ACC) * fade(s <= t, summands, W) * q)
        store_rows(faded.k, chunk.rows, i, K, fade(s > t, summands, W) * k)

        own += tl.sum(q.to(ACC) * k, axis=1)
        for level in tl.range(0, LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
            F = fade(crosses(t, s, level), summands, W)
            W += level_pairs(F * q, F * k, level, DOT)
    W = tl.where(s < t, W, tl.where(s == t, own[:, None], 0))
    store_rows(faded.W, chunk.rows, tl.arange(0, C), C, scale.to(ACC) * W)


@jit(do_not_specialize=["given", "T"])
def gla_states_kernel(
    faded: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    COLUMNS: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    DOT: tl.constexpr = faded.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    chunks = tl.cdiv(stop - first, C)
    for c in tl.range(0, chunks, num_stages=STAGES):
        start = first + C * (chunks - 1 - c if REVERSE else c)
        rows, number = chunk_rows(start, stop, h, H, C), boundary(start, n, h, H, C)
        if outputs.states is not None:
            at, is_kept = state_tile(0, j, i, V, K)
            tl.store(outputs.states + (number + REVERSE * H) * K * V + at, St, mask=is_kept)

        vt = load_rows(faded.v, rows, j, V).T
        if outputs.o is not None:
            q, W = load_rows(faded.q, rows, i, K), load_rows(faded.W, rows, tl.arange(0, C), C)
            ot = matmul(St, q.T, DOT) + matmul(vt, W if REVERSE else W.T, DOT)
            store_rows(outputs.o, rows, j, V, ot.T)
        tau = load(faded.tau + number * K, i, i < K, ACC)
        St = tau[None, :] * St + matmul(vt, load_rows(faded.k, rows, i, K), DOT)
    store_if_wanted(outputs.final, state, St.T, inside)


def prepare_gla(
    inputs: GlaInputs, cu_seqlens: Tensor | None, scale: float, segment: int | None, group: str | None = None
) -> tuple[Chain, Plan]:
    """The forward chain, with all that it reads. The inputs must be contiguous."""
    k, v = inputs.k, inputs.v
    tiles = halves_chain_tiles(k, v)
    widths = k.shape[3], k.shape[3], tiles.C
    fq, zk, W = (v.new_empty(*v.shape[:3], width, dtype=operand_dtype(v)) for width in widths)
    faded = Faded(fq, zk, v, W, allocate_tau(k, v, cu_seqlens, tiles.C))
    chain = Chain(gla_states_kernel, faded, 1.0, tiles, {"REVERSE": False})
    plan = plan_chunks(chain, cu_seqlens, segment, group)
    gla_weights_kernel[(plan.slots(tiles.C) * v.shape[2],)](
        inputs, faded, plan.cu_seqlens, scale, plan.N, plan.T, **halves_constants(k, v, block=64)
    )
    return chain, plan
