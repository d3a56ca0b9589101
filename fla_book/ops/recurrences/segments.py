# Extracted from chapters/2_linear_attention/05_segments.py, chapters/4_dplr/06_dplr_backward.py. Edit there, and run
# `fla-book extract`.
"""Plans: cutting long sequences into segments that run side by side, and joining them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import count_sequences, count_slots, find_chunk, sequence_bounds
from fla_book.ops.recurrences.states import state_tile, states_or_none
from fla_book.ops.recurrences.tiles import Tiles, tile_side
from fla_book.runtime import accumulator, cdiv, jit, next_power_of_2, rank_and_count
from fla_book.runtime.stand_ins import tl


class Plan(NamedTuple):
    """The runs of tokens that get programs of their own: whole sequences, or segments of at most L tokens."""

    v: Tensor
    cu_seqlens: Tensor | None
    cut_from: "Plan | None" = None
    L: int = 0
    group: str | None = None  # the name of the ranks that hold the other slices of these sequences

    @property
    def alone(self) -> "Plan":
        """For a chain whose initial states already take account of the other ranks."""
        return self if self.group is None else self._replace(group=None)

    @property
    def N(self) -> int:
        return count_sequences(self.v, self.cu_seqlens)

    @property
    def T(self) -> int:
        return self.v.shape[1]

    def slots(self, C: int) -> int:
        return count_slots(self.v, self.cu_seqlens, C)


@jit(do_not_specialize=["N", "T", "L"])
def segment_bounds_kernel(bounds_ptr: tl.tensor, cu_seqlens: tl.tensor, N: tl.int64, T: tl.int64, L: tl.int64) -> None:
    slot = tl.program_id(0).to(tl.int64)
    _, _, start, _ = find_chunk(slot, cu_seqlens, N, T, L)
    tl.store(bounds_ptr + slot, start)


def cut(plan: Plan, L: int) -> Plan:
    """The segments, as the packed sequences of one long row. Some may be empty."""
    bounds = plan.v.new_empty(plan.slots(L) + 1, dtype=torch.int64)
    segment_bounds_kernel[(len(bounds),)](bounds, plan.cu_seqlens, plan.N, plan.T, L)
    return Plan(plan.v.flatten(0, 1)[None], bounds, cut_from=plan, L=L, group=plan.group)


@jit(do_not_specialize=["given", "T", "L", "reverse"])
def join_columns_kernel(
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
        at = ((first_slot + tl.where(reverse == 1, count - 1 - step, step)) * H + h) * K + i
        tl.store(starts_ptr + at * V + j, column, mask=i < K)
        Psi = load(maps_ptr, at * (V + K) + j, i < K, ACC)
        Phi = load(maps_ptr + V, at[:, None] * (V + K) + i[None, :], (i[:, None] < K) & (i[None, :] < K), ACC)
        column = tl.sum(Phi * column[None, :], axis=1) + Psi
    store_if_wanted(final_ptr, (head * K + i) * V + j, column, i < K)


@jit(do_not_specialize=["given", "T", "L", "reverse"])
def join_blocks_kernel(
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
    BLOCK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, 16)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    count = tl.cdiv(stop - first, L)
    first_slot = n * count if cu_seqlens is None else first // L + n
    state, inside = state_tile(head, i, j, K, V)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    for step in range(count):
        segment = (first_slot + tl.where(reverse == 1, count - 1 - step, step)) * H + h
        tl.store(starts_ptr + state_tile(segment, i, j, K, V)[0], St.T, mask=inside)
        tl.debug_barrier()
        St = load(maps_ptr, state_tile(segment, i, j, K, V + K)[0], inside, ACC).T  # Ψ
        for block in tl.static_range((K + BLOCK - 1) // BLOCK):
            m = block * BLOCK + tl.arange(0, BLOCK)
            Phi_at, Phi_inside = state_tile(segment, i, V + m, K, V + K)
            S_at, S_inside = state_tile(segment, m, j, K, V)
            St += matmul(load(starts_ptr, S_at, S_inside, ACC).T, load(maps_ptr, Phi_at, Phi_inside, ACC).T, ACC)
    store_if_wanted(final_ptr, state, St.T, inside)


def join_segments(
    maps: Tensor, plan: Plan, L: int, initial: Tensor | None, final: Tensor | None, reverse: bool
) -> Tensor:
    """The state with which each segment starts. `plan` is that of the whole sequences."""
    segments, H, K, columns = maps.shape
    V = columns - K
    starts = maps.new_zeros(segments, H, K, V)  # an empty segment may keep its start among the states
    initial, given = states_or_none(initial, plan.v)
    arguments = maps, initial, starts, final, plan.cu_seqlens, given, plan.T, L, int(reverse), H, K, V
    if K <= 64:
        join_columns_kernel[(plan.N * H * V,)](*arguments, next_power_of_2(K), accumulator(maps.dtype))
    else:
        join_blocks_kernel[(plan.N * H * cdiv(V, 16),)](*arguments, tile_side(K), 32, accumulator(maps.dtype))
    return starts


PROGRAMS = 256  # about what an H100 runs at once
SHORTEST = 256  # or joining would take longer than the segments do


def segment_length(plan: Plan, K: int, tiles: Tiles, fewest: int) -> int:
    """Zero if the sequences are better left whole."""
    B, T, H, V = plan.v.shape
    programs = plan.N * H * cdiv(V, tiles.BV)
    has_room = 0 < programs <= PROGRAMS // (fewest if plan.group is None else 4)  # a slice needs its map anyway
    is_long = B * T >= plan.N * max(4096, 128 * tiles.C)
    if not (has_room and is_long and K <= 128):
        return 0
    segments = PROGRAMS // programs * plan.N
    return max(cdiv(B * T, segments * tiles.C) * tiles.C, SHORTEST)


def is_first_rank(plan: Plan, reverse: bool) -> bool:
    rank, ranks = rank_and_count(plan.group)
    return rank == (ranks - 1 if reverse else 0)


def leaving(plan: Plan, reverse: bool) -> slice:
    """The sequences that go on to the next rank: every row of a batch, or the last of a packed row."""
    if (plan.cut_from or plan).cu_seqlens is None:
        return slice(None)
    return slice(0, 1) if reverse else slice(-1, None)


def only_leaving(plan: Plan, reverse: bool) -> Plan:
    """The other sequences are emptied. They keep their numbers, since a rule's tables may go by those."""
    bounds = plan.cu_seqlens
    if bounds is None or plan.N == 1:
        return plan
    return plan._replace(cu_seqlens=bounds.clamp(max=bounds[1]) if reverse else bounds.clamp(min=bounds[-2]))


def compose_segments(maps: Tensor, whole: Plan, L: int, before: Tensor, reverse: bool) -> Tensor:
    """For each sequence, the map `before` followed by its segments' maps. A map is joined as a wider state is."""
    K = maps.shape[2]
    Psi, Phi = maps.tensor_split([maps.shape[3] - K], dim=3)
    after = torch.empty_like(before)
    join_segments(torch.cat([Psi, torch.zeros_like(Phi), Phi], dim=3), whole, L, before, after, reverse)
    return after


def join_slices(maps: Tensor, is_packed: bool) -> Tensor:
    """The `[B, H, K, V]` states after the slices whose `[ranks, B, H, K, V + K]` maps these are."""
    ranks, B, H, K, columns = maps.shape
    bounds, states = None, maps.new_empty(B, H, K, columns - K)
    if is_packed:  # start at the last Φ of zeros, which would not erase an earlier sequence's NaN
        numbers, forgets = torch.arange(ranks + 1, device=maps.device), ~maps[..., columns - K :].any((1, 2, 3, 4))
        bounds = torch.stack([(numbers[:-1] * forgets).max(), numbers[-1]])
    as_tokens = Plan(maps.new_empty(B, ranks, 0, 0), bounds)
    join_segments(maps.transpose(0, 1).contiguous().flatten(0, 1), as_tokens, 1, None, states, reverse=False)
    return states


def most_cuts(v: Tensor, segment: int | None) -> Any:
    """How many more segments than sequences a plan can have."""
    B, T, H, _ = v.shape
    return B * T // segment if segment else torch.sym_min(PROGRAMS // max(H, 1), B * T // SHORTEST)
