# Extracted from chapters/4_dplr/04_dplr_tiles.py, chapters/4_dplr/05_dplr_rule.py. Edit there, and run `fla-book
# extract`.
"""The DPLR rule's chunked forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import quick_exp, round_inverse
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.dplr.parts import in_parts, merged, multiply, transposed
from fla_book.ops.recurrences.dplr.stacks import load_stack, scale_queries, stack_index, stack_rows, store_stack
from fla_book.ops.recurrences.dplr.steps import Notes, dplr_steps, needs_steps, take_notes
from fla_book.ops.recurrences.dplr.weights import as_summands, causal_pairs, mask_layout, pairs_by_halves
from fla_book.ops.recurrences.dplr.weights import stack_factors, total_decay
from fla_book.ops.recurrences.driver import Chain
from fla_book.ops.recurrences.states import boundary, keep_state, state_tile
from fla_book.ops.recurrences.tiles import Tiles, is_tuned, tile_side
from fla_book.ops.recurrences.triangular.inverse import invert
from fla_book.runtime import jit
from fla_book.runtime.stand_ins import tl


@jit
def top_left(W: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    C: tl.constexpr = W.shape[0] // 2
    narrow = W.to(tl.float16) if DOT.primitive_bitwidth == 16 else W
    left, _ = tl.split(narrow.reshape(2, C, 2, C).permute(1, 3, 0, 2))
    corner, _ = tl.split(left)
    return corner.to(W.dtype)


@jit
def invert_corner(corner: tl.tensor, HINTED: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    if not HINTED:  # `invert` ignores the diagonal, unless one strong decay has made it overflow
        t = tl.arange(0, corner.shape[0])
        corner = tl.where(t[:, None] != t[None, :], corner, 0)
    return invert(-corner, DOT)


@jit
def in_corner(X: tl.tensor) -> tl.tensor:
    """A tile like W, with X in its top left quarter and zeros in the others."""
    C: tl.constexpr = X.shape[0]
    zeros = tl.zeros_like(X)
    return tl.join(tl.join(X, zeros), tl.join(zeros, zeros)).permute(2, 0, 3, 1).reshape(2 * C, 2 * C)


class Dplr(NamedTuple):
    scale: float
    limit: float
    hinted: bool
    keep_final: bool = False
    saving: bool = False
    segment: int | None = None
    group: str | None = None


def limit_and_hint(lower_bound: float | None) -> tuple[float, bool]:
    limit = -1.25
    return limit, lower_bound is not None and lower_bound >= 0.8 * limit


@jit
def is_bounded(total: tl.tensor, start: tl.tensor, stop: tl.tensor, C: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """For each feature. A NaN is not bounded."""
    return total >= LIMIT * tl.minimum(stop - start, C).to(tl.float32)


@jit
def root_if_bounded(total: tl.tensor, bounded: tl.tensor) -> tl.tensor:
    return tl.where(bounded, quick_exp(total / 2), float("nan"))


class DplrInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    w: Tensor
    X: Tensor | None = None


@jit(do_not_specialize=["given", "T"])
def dplr_chunk_kernel(
    inputs: tl.tuple,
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
    LIMIT: tl.constexpr,
    HINTED: tl.constexpr,
    HOIST: tl.constexpr = False,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    FINDS_MAP: tl.constexpr = COLUMNS > V
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    chunks, top = tl.cdiv(stop - first, C), stack_index(C)[1]
    notes = Notes(squares=tl.zeros([C], ACC), lowest=tl.zeros([C], ACC))
    layout = mask_layout(C)
    if not REVERSE:
        for spare in range(first // C + chunks, stop // C + 2):
            keep_state(outputs.states, boundary(spare * C, n, h, H, C), St, j, K, V)
    for c in tl.range(0, chunks, num_stages=STAGES, disable_licm=not HOIST):
        start = first + (chunks - 1 - c if REVERSE else c) * C
        rows = stack_rows(start, stop, h, H, C)
        q_hat = load_stack(inputs.a, None if FINDS_MAP and not REVERSE else inputs.q, rows, i, K)
        k_hat = load_stack(inputs.b, None if FINDS_MAP and REVERSE else inputs.k, rows, i, K)
        v, w = load_stack(None, inputs.v, rows, j, V), load_rows(inputs.w, chunk_rows(start, stop, h, H, C), i, K)
        keep_state(outputs.states, boundary(start, n, h, H, C) + REVERSE * H, St, j, K, V)

        if not HINTED:
            w = clamp_decay(w)
        total, summands = total_decay(w, DOT, ACC), as_summands(w, DOT)
        bounded = is_bounded(total, start, stop, C, LIMIT)
        splits_once = True if HINTED else tl.min(bounded) != 0
        root = tl.where(splits_once, root_if_bounded(total, bounded), 1)
        f, z = stack_factors(summands, layout, tl.where(splits_once, 0.5, 0.0))
        fq, zk = in_parts(scale_queries(f * q_hat, scale), DOT), in_parts(z * k_hat, DOT)
        if HINTED or splits_once:
            pairs = multiply(fq, transposed(zk))
        else:  # only the reverse, which makes no inverse, has the registers to unroll
            pairs = scale_queries(pairs_by_halves(q_hat, k_hat, summands, layout, REVERSE and C == 32), scale)
        W = tl.where(causal_pairs(C, SPARE=True), pairs, 0)
        if REVERSE:
            readers, writers, Wt = zk, fq, in_parts(W, DOT)
            Xt = in_parts(load_stack(inputs.X, None, rows, tl.arange(0, 2 * C), C), DOT)
        else:
            readers, writers, Wt = fq, zk, transposed(in_parts(W, DOT))
            corner = top_left(W, DOT)
            inverse = invert_corner(corner, HINTED, DOT)
            notes = take_notes(notes, corner, inverse)
            X = in_corner(round_inverse(inverse, c, DOT))
            store_stack(outputs.X, None, rows, tl.arange(0, 2 * C), C, X)
            Xt = transposed(in_parts(X, DOT))

        vt = in_parts(v.T, DOT)
        ot = multiply(in_parts(root[None, :] * St, DOT, PRECISE=FINDS_MAP), transposed(readers))
        ot = multiply(vt, Wt, onto=ot)
        ut = multiply(in_parts(ot, DOT), Xt)
        ut_parts = in_parts(ut, DOT)
        ot = multiply(ut_parts, Wt, onto=ot)
        store_stack(outputs.u, outputs.o, rows, j, V, tl.where(top[None, :], ut, ot).T)
        St = quick_exp(total)[None, :] * St + root[None, :] * multiply(merged(ut_parts, vt), writers)
    mark = (first * H + h) * C
    if REVERSE:
        starts_again = tl.load(inputs.X + mark, mask=first < stop, other=1) == 0
    else:
        starts_again = needs_steps(notes, inputs, first, stop, h, i, H, K)
    if starts_again:
        tl.debug_barrier()  # so that every warp's first results are stored before any is overwritten
        store_if_wanted(outputs.X, mark, 0, first < stop)
        St = load(initial_ptr, state, inside & (n < given), ACC).T
        for c in range(chunks):
            start = first + (chunks - 1 - c if REVERSE else c) * C
            keep_state(outputs.states, boundary(start, n, h, H, C) + REVERSE * H, St, j, K, V)
            St = dplr_steps(St, inputs, outputs, start, tl.minimum(start + C, stop), h, j, scale, H, K, V, REVERSE)
    if REVERSE:
        keep_state(outputs.states, boundary(first, n, h, H, C), St, j, K, V)
    store_if_wanted(outputs.final, state, St.T, inside)


def dplr_tiles(k: Tensor, v: Tensor, reverse: bool = False) -> Tiles:
    BK = tile_side(k.shape[3])
    if is_tuned(k, v) and BK <= 128:
        stages = 2 if reverse or v.dtype == torch.float16 else 3
        return Tiles(32, BK, 64, stages=1 if BK == 128 else stages, warps=4)
    row_bytes = BK * v.itemsize
    stages, warps = 2 if row_bytes <= 256 else 1, min(max(row_bytes // 64, 2), 8)
    return Tiles(16, BK, tile_side(v.shape[3], 32), stages, warps)


def dplr_chain(inputs: DplrInputs, options: Dplr, reverse: bool = False) -> Chain:
    constants = {"REVERSE": reverse, "LIMIT": options.limit, "HINTED": options.hinted}
    k, v, map_tiles = inputs.k, inputs.v, None
    tiles = dplr_tiles(k, v, reverse)
    if options.hinted and tiles.C == 32 and k.shape[3] == v.shape[3] == 64 and v.dtype == torch.bfloat16:
        map_tiles = tiles._replace(BV=128, stages=2)
    return Chain(dplr_chunk_kernel, inputs, options.scale, tiles, constants, reverse, map_tiles)
