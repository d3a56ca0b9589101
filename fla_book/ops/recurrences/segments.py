# Extracted from chapters/4_dplr/04_segments.py. Edit there, and run `fla-book extract`.
"""Cutting long sequences into segments that run side by side, for any rule."""

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, store_if_wanted
from fla_book.ops.common.varlen import count_sequences, count_slots, find_chunk, sequence_bounds
from fla_book.ops.recurrences.dplr.forward import Dplr, carry_dplr, dplr_tiles
from fla_book.ops.recurrences.states import states_or_none
from fla_book.runtime import accumulator, accumulator_dtype, cdiv, jit, next_power_of_2
from fla_book.runtime.stand_ins import tl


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


PROGRAMS = 256  # about what an H100 runs at once
SHORTEST = 256  # or joining would take longer than the stretches do


def segment_length(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> int:
    """Zero if the sequences are better left whole."""
    N, (B, T, H, V), tiles = count_sequences(v, cu_seqlens), v.shape, dplr_tiles(k, v)
    programs = N * H * cdiv(V, tiles.BV)
    if not 0 < programs <= PROGRAMS // 5 or B * T < 4096 * N or k.shape[3] > 128:
        return 0
    return max(cdiv(B * T, PROGRAMS // programs * N * tiles.C) * tiles.C, SHORTEST)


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
